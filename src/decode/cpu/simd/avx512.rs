//! Compiles plain loops for AVX-512, and has the primitives that need its permutes.

use std::arch::x86_64::*;
use std::sync::LazyLock;

/// VBMI2 is not used. It tells the processors that keep their clock speed, from Ice Lake and Zen 4 on.
pub static AVAILABLE: LazyLock<bool> = LazyLock::new(|| {
    *super::avx2::AVAILABLE
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512vbmi")
        && is_x86_feature_detected!("avx512vbmi2")
});

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi1,bmi2,lzcnt,popcnt")]
pub fn enable<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[inline(always)]
fn load(lanes: &[u32; 16]) -> __m512i {
    // SAFETY: both types are 64 bytes that may have any value.
    unsafe { std::mem::transmute(*lanes) }
}

/// Does [`pick`](super::pick) for the whole groups of 16 indices, and returns how many those are.
#[target_feature(enable = "avx512f")]
pub fn pick(block: &[u32], indices: &[u32], first: u32, out: &mut [u32]) -> usize {
    let groups = indices.as_chunks::<16>().0;
    for (indices, out) in groups.iter().zip(out.as_chunks_mut::<16>().0) {
        let window =
            block.get((indices[0] - first) as usize..).and_then(<[u32]>::first_chunk::<64>);
        let Some(window) = window.filter(|_| indices[15] - indices[0] < 64) else {
            super::pick_each(block, indices, first, out);
            continue;
        };
        let [a, b, c, d] = [0, 1, 2, 3].map(|part| load(&window.as_chunks().0[part]));
        let within = _mm512_sub_epi32(load(indices), _mm512_set1_epi32(indices[0] as i32));
        let halves =
            [_mm512_permutex2var_epi32(a, within, b), _mm512_permutex2var_epi32(c, within, d)];
        let is_second = _mm512_test_epi32_mask(within, _mm512_set1_epi32(32));
        let picked = _mm512_mask_blend_epi32(is_second, halves[0], halves[1]);
        // SAFETY: `out` is as long as a vector.
        unsafe { _mm512_storeu_si512(out.as_mut_ptr().cast(), picked) };
    }
    groups.len() * 16
}

/// The longest set that [`test_codes`] takes, in words. A column of dates has about so many entries.
pub const SET_WORDS: usize = 64;

/// Does [`test_codes`](super::Isa::test_codes) with the set in registers, 16 bits to a lane.
#[target_feature(enable = "avx512f,avx512bw,bmi2")]
pub fn test_codes(codes: &[u32; 64], set: &[u64]) -> u64 {
    let present = u64::MAX.unbounded_shr(64 - set.len().min(SET_WORDS) as u32);
    let part = |at: usize| {
        // SAFETY: the mask lets it read only words of the set.
        unsafe {
            _mm512_maskz_loadu_epi64(
                (present >> (8 * at)) as u8,
                set.as_ptr().wrapping_add(8 * at).cast(),
            )
        }
    };
    let parts = [part(0), part(1), part(2), part(3), part(4), part(5), part(6), part(7)];
    let low_halves = load(&std::array::from_fn(|lane| (4 * lane as u32) * 0x1_0001 + 0x2_0000));
    let (groups, mut result) = (codes.as_chunks::<16>().0, 0);
    for half in 0..2 {
        let codes = _mm512_permutex2var_epi16(
            load(&groups[2 * half]),
            low_halves,
            load(&groups[2 * half + 1]),
        );
        let lane = _mm512_srli_epi16::<4>(codes);
        let quarter = |at: usize| _mm512_permutex2var_epi16(parts[2 * at], lane, parts[2 * at + 1]);
        let has = |bit: i16| _mm512_test_epi16_mask(lane, _mm512_set1_epi16(bit));
        let first = _mm512_mask_blend_epi16(has(64), quarter(0), quarter(1));
        let second = _mm512_mask_blend_epi16(has(64), quarter(2), quarter(3));
        let bits = _mm512_mask_blend_epi16(has(128), first, second);
        let own = _mm512_srlv_epi16(bits, _mm512_and_si512(codes, _mm512_set1_epi16(15)));
        result |= u64::from(_mm512_test_epi16_mask(own, _mm512_set1_epi16(1))) << (32 * half);
    }
    result
}
