//! The primitives that the compiler does not vectorize well by itself.

use std::arch::x86_64::*;
use std::sync::LazyLock;

use bytemuck::cast;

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
pub const MAX_WIDTH: usize = 25;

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

/// The bits of `window`, whose first is for the code `first`, at the `codes`, if it has all those.
#[inline]
#[target_feature(enable = "avx2")]
pub fn test_window(codes: &[u32; 64], window: &[u32; 8], first: u32) -> Option<u64> {
    let (mut reach, mut result) = (_mm256_setzero_si256(), 0);
    for (group, &codes) in codes.as_chunks::<8>().0.iter().enumerate() {
        let within = _mm256_sub_epi32(cast(codes), _mm256_set1_epi32(first as i32));
        reach = _mm256_or_si256(reach, within);
        let values = _mm256_permutevar8x32_epi32(cast(*window), _mm256_srli_epi32::<5>(within));
        result |= chosen_bits(values, within) << (group * 8);
    }
    (_mm256_testz_si256(reach, _mm256_set1_epi32(!255)) != 0).then_some(result)
}

/// Does [`Isa::bits_at`].
#[inline]
#[target_feature(enable = "avx2")]
pub fn bits_at(values: &[u32; 64], codes: &[u32; 64]) -> u64 {
    let (values, codes) = (values.as_chunks::<8>().0, codes.as_chunks::<8>().0);
    let mut result = 0;
    for at in 0..8 {
        result |= chosen_bits(cast(values[at]), cast(codes[at])) << (at * 8);
    }
    result
}

#[inline]
#[target_feature(enable = "avx2")]
fn chosen_bits(values: __m256i, codes: __m256i) -> u64 {
    let on_top = _mm256_sllv_epi32(values, _mm256_andnot_si256(codes, _mm256_set1_epi32(31)));
    _mm256_movemask_ps(_mm256_castsi256_ps(on_top)) as u64
}
