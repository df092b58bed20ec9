//! The primitives that the compiler does not vectorize well by itself.

use std::arch::x86_64::*;
use std::sync::LazyLock;

use bytemuck::{cast, pod_read_unaligned};

use super::Isa;

pub static AVAILABLE: LazyLock<bool> = LazyLock::new(|| {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("bmi2")
        && is_x86_feature_detected!("lzcnt")
        && is_x86_feature_detected!("popcnt")
});

/// Before Zen 3, which is family 0x19, AMD's `pdep` and `pext` are microcode that takes several cycles
/// for each set bit. Hygon's processors are Zen 1.
static MOVES_BITS: LazyLock<bool> = LazyLock::new(|| {
    let (vendor, signature) = (__cpuid(0).ebx.to_le_bytes(), __cpuid(1).eax);
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    !matches!(&vendor, b"Auth" | b"Hygo") || family >= 0x19
});

#[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,popcnt")]
pub fn enable<R>(work: impl FnOnce(Isa) -> R) -> R {
    work(Isa { avx2: true, moves_bits: *MOVES_BITS, avx512: *super::avx512::AVAILABLE })
}

/// The top bit of each byte.
#[inline]
#[target_feature(enable = "avx2")]
pub fn pack(flags: &[u8; 64]) -> u64 {
    let [low, high]: [__m256i; 2] = cast(*flags);
    u64::from(_mm256_movemask_epi8(low) as u32) | u64::from(_mm256_movemask_epi8(high) as u32) << 32
}

/// Wider values can straddle five bytes.
const MAX_WIDTH: usize = 25;

/// For each width, the four bytes that hold each of eight values, and the shift that remains.
/// The second four values are loaded from byte `width / 2`.
static LAYOUTS: [([u32; 8], [u32; 8]); MAX_WIDTH + 1] = {
    let mut layouts = [([0; 8], [0; 8]); MAX_WIDTH + 1];
    let mut slot = 0;
    while slot < 8 * (MAX_WIDTH + 1) {
        let (width, lane) = (slot / 8, slot % 8);
        let bit = (lane * width - lane / 4 * (width / 2 * 8)) as u32;
        layouts[width].0[lane] = bit / 8 * 0x0101_0101 + 0x0302_0100;
        layouts[width].1[lane] = bit % 8;
        slot += 1;
    }
    layouts
};

/// Unpacks groups of eight for as long as whole vectors can be loaded, and returns how many.
#[inline]
#[target_feature(enable = "avx2")]
pub fn unpack(packed: &[u8], width: usize, out: &mut [[u32; 8]]) -> usize {
    let Some(&(bytes, shifts)) = LAYOUTS.get(width) else {
        return 0;
    };
    let reach = width / 2 + 16;
    let groups = match packed.len().checked_sub(reach) {
        None => 0,
        Some(room) if out.len() * width <= room => out.len(),
        Some(room) => room / width,
    };
    let keep = _mm256_set1_epi32((1 << width) - 1);
    for (group, out) in out[..groups].iter_mut().enumerate() {
        let low = packed.as_ptr().wrapping_add(group * width);
        super::prefetch(packed, group * width + 2048);
        // SAFETY: `group * width + reach` is within `packed`, by the choice of `groups`.
        let loaded = unsafe { _mm256_loadu2_m128i(low.add(width / 2).cast(), low.cast()) };
        let placed = _mm256_srlv_epi32(_mm256_shuffle_epi8(loaded, cast(bytes)), cast(shifts));
        *out = cast(_mm256_and_si256(placed, keep));
    }
    groups
}

#[inline]
#[target_feature(enable = "avx2")]
pub fn test_codes(codes: &[u32; 64], set: &[u64]) -> u64 {
    let halves: &[u32] = bytemuck::cast_slice(set);
    let last =
        u32::try_from(halves.len()).unwrap_or(u32::MAX).checked_sub(1).expect("a set is not empty");
    let small = (set.len() <= 4).then(|| {
        let words: [u64; 4] = std::array::from_fn(|i| set.get(i).copied().unwrap_or(0));
        cast::<_, __m256i>(words)
    });
    let mut loaded = [0; 64];
    if small.is_none() {
        (0..64).for_each(|at| loaded[at] = (codes[at] / 32).min(last));
        // Plain loads are quicker than a gather, which the compiler would make of any but volatile ones.
        for own in std::hint::black_box(&mut loaded) {
            // SAFETY: every index is at most that of the last half.
            *own = unsafe { halves.as_ptr().add(*own as usize).read_volatile() };
        }
    }
    let mut result = 0;
    for (group, codes) in codes.as_chunks::<8>().0.iter().enumerate() {
        let codes: __m256i = pod_read_unaligned(bytemuck::bytes_of(codes));
        let words = match small {
            Some(set) => _mm256_permutevar8x32_epi32(set, _mm256_srli_epi32::<5>(codes)),
            None => cast(loaded.as_chunks::<8>().0[group]),
        };
        let on_top = _mm256_sllv_epi32(words, _mm256_andnot_si256(codes, _mm256_set1_epi32(31)));
        result |= (_mm256_movemask_ps(_mm256_castsi256_ps(on_top)) as u64) << (group * 8);
    }
    result
}
