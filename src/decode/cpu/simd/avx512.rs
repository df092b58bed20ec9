//! Compiles plain loops for AVX-512, and has the primitives that need its permutes.
//!
//! A closure here has its function's features, and `array::map` or `Iterator::fold` do not. They could
//! not inline it, and in some builds stay calls themselves. So these functions use plain loops.

use std::arch::x86_64::*;
use std::sync::LazyLock;

use super::Isa;
use super::avx2::MAX_WIDTH;
use crate::decode::mask::low_bits;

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

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,bmi1,bmi2,lzcnt,popcnt")]
pub fn enable<R>(work: impl FnOnce(Isa) -> R) -> R {
    work(Isa { avx2: true, moves_bits: true, avx512: true })
}

#[inline(always)]
fn load(lanes: &[u32; 16]) -> __m512i {
    // SAFETY: both types are 64 bytes that may have any value.
    unsafe { std::mem::transmute(*lanes) }
}

/// `N` vectors, of which `lanes` has just so many.
#[inline(always)]
fn vectors<const N: usize>(lanes: &[u32]) -> [__m512i; N] {
    assert_eq!(lanes.len(), 16 * N);
    // SAFETY: it reads all of `lanes`, and any 64 bytes are a vector.
    unsafe { lanes.as_ptr().cast::<[__m512i; N]>().read_unaligned() }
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
        let [a, b, c, d] = vectors(window);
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

/// Does [`unpack`](super::avx2::unpack) for the whole steps of 64 values.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
pub fn unpack(packed: &[u8], width: usize, out: &mut [[u32; 8]]) -> usize {
    let Some((bytes, shifts)) = LAYOUTS.get(width) else {
        return 0;
    };
    let (bytes, shifts, keep) = (load(bytes), load(shifts), _mm512_set1_epi32((1 << width) - 1));
    let place = |loaded, out: &mut [u32; 16]| {
        let values = _mm512_srlv_epi32(_mm512_permutexvar_epi8(bytes, loaded), shifts);
        // SAFETY: `out` is as long as a vector.
        unsafe { _mm512_storeu_si512(out.as_mut_ptr().cast(), _mm512_and_si512(values, keep)) };
    };
    let (steps, start) = (out.as_flattened_mut().as_chunks_mut::<64>().0, packed.as_ptr());
    for (step, out) in steps.iter_mut().enumerate() {
        let first = 8 * step * width;
        let offsets = [first, first + 2 * width, first + 4 * width, first + 6 * width];
        super::prefetch(packed, offsets[0] + 2048);
        super::prefetch(packed, offsets[2] + 2048);
        let parts = offsets.into_iter().zip(out.as_chunks_mut().0);
        if offsets[3] + 64 <= packed.len() {
            for (at, out) in parts {
                // SAFETY: each load ends within `packed`.
                place(unsafe { _mm512_loadu_si512(start.add(at).cast()) }, out);
            }
            continue;
        }
        for (at, out) in parts {
            let present = low_bits(packed.len().saturating_sub(at).min(64));
            // SAFETY: the mask lets it read only bytes of `packed`.
            place(unsafe { _mm512_maskz_loadu_epi8(present, start.wrapping_add(at).cast()) }, out);
        }
    }
    steps.len() * 8
}

/// For each width, the four bytes that hold each of 16 values, and the shift that remains.
static LAYOUTS: [([u32; 16], [u32; 16]); MAX_WIDTH + 1] = {
    let mut layouts = [([0; 16], [0; 16]); MAX_WIDTH + 1];
    let mut slot = 0;
    while slot < 16 * (MAX_WIDTH + 1) {
        let (width, lane) = (slot / 16, slot % 16);
        let bit = (lane * width) as u32;
        layouts[width].0[lane] = bit / 8 * 0x0101_0101 + 0x0302_0100;
        layouts[width].1[lane] = bit % 8;
        slot += 1;
    }
    layouts
};

/// The length of a window of a set, which two vectors hold.
pub const WINDOW: usize = 32;

/// Does [`test_window`](super::avx2::test_window) for a longer one.
#[inline]
#[target_feature(enable = "avx512f")]
pub fn test_window(codes: &[u32; 64], window: &[u32; WINDOW], first: u32) -> Option<u64> {
    let [low, high] = vectors(window);
    let (mut reach, mut result) = (_mm512_setzero_si512(), 0);
    for (group, codes) in codes.as_chunks().0.iter().enumerate() {
        let within = _mm512_sub_epi32(load(codes), _mm512_set1_epi32(first as i32));
        reach = _mm512_or_si512(reach, within);
        let values = _mm512_permutex2var_epi32(low, _mm512_srli_epi32::<5>(within), high);
        result |= chosen_bits(values, within) << (group * 16);
    }
    (_mm512_cmpge_epu32_mask(reach, _mm512_set1_epi32(32 * WINDOW as i32)) == 0).then_some(result)
}

/// Does [`Isa::bits_at`].
#[inline]
#[target_feature(enable = "avx512f")]
pub fn bits_at(values: &[u32; 64], codes: &[u32; 64]) -> u64 {
    let (values, codes) = (values.as_chunks().0, codes.as_chunks().0);
    let mut result = 0;
    for at in 0..4 {
        result |= chosen_bits(load(&values[at]), load(&codes[at])) << (at * 16);
    }
    result
}

#[inline]
#[target_feature(enable = "avx512f")]
fn chosen_bits(values: __m512i, codes: __m512i) -> u64 {
    _mm512_test_epi32_mask(_mm512_rorv_epi32(values, codes), _mm512_set1_epi32(1)).into()
}

/// The longest set that [`keep_members`] takes. A column of dates has about so many times 32 entries.
pub const LONGEST_SET: usize = 128;

/// Does [`Isa::keep_members`] with the whole set in registers, 16 bits to a lane. Returns how many
/// groups there are.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
pub fn keep_members(codes: &[[u32; 64]], set: &[u32], words: &mut [u64]) -> usize {
    let mut padded = [0; LONGEST_SET];
    padded[..set.len()].copy_from_slice(set);
    let parts: [_; 8] = vectors(&padded);
    let lanes = load(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]);
    let low_halves = _mm512_mullo_epi32(lanes, _mm512_set1_epi32(4 * 0x1_0001));
    let low_halves = _mm512_add_epi32(low_halves, _mm512_set1_epi32(0x2_0000));
    let test = |first: &[u32; 16], second: &[u32; 16]| {
        let codes = _mm512_permutex2var_epi16(load(first), low_halves, load(second));
        let lane = _mm512_srli_epi16::<4>(codes);
        let quarter = |at: usize| _mm512_permutex2var_epi16(parts[2 * at], lane, parts[2 * at + 1]);
        let has = |bit: i16| _mm512_test_epi16_mask(lane, _mm512_set1_epi16(bit));
        let first = _mm512_mask_blend_epi16(has(64), quarter(0), quarter(1));
        let second = _mm512_mask_blend_epi16(has(64), quarter(2), quarter(3));
        let bits = _mm512_mask_blend_epi16(has(128), first, second);
        let own = _mm512_srlv_epi16(bits, _mm512_and_si512(codes, _mm512_set1_epi16(15)));
        u64::from(_mm512_test_epi16_mask(own, _mm512_set1_epi16(1)))
    };
    for (word, codes) in words.iter_mut().zip(codes) {
        let parts = codes.as_chunks().0;
        *word &= test(&parts[0], &parts[1]) | test(&parts[2], &parts[3]) << 32;
    }
    codes.len()
}
