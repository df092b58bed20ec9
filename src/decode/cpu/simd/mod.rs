//! Bit and vector primitives, in the best instructions that this processor has.

/// Returns from the caller with a form of a function that needs some features, if they are there.
macro_rules! prefer {
    ($is_there:expr, $call:expr) => {
        #[cfg(target_arch = "x86_64")]
        if $is_there {
            // SAFETY: the condition holds only where the processor has the features.
            return unsafe { $call };
        }
    };
}

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
mod members;

use std::mem::MaybeUninit;

use arrow::buffer::MutableBuffer;
use arrow::datatypes::ArrowNativeType;

use crate::decode::RowMask;
use crate::decode::mask::low_bits;

/// The instructions in use. Only [`vectorized`] and [`widest`] make one that is not portable.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    avx2: bool,
    /// Whether it also has `pdep` and `pext`, and they are fast.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    moves_bits: bool,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    avx512: bool,
}

/// Runs `work` compiled for this processor. That reaches only code inlined into it, so the
/// closure and what it calls in a loop are `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce(Isa) -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if *avx2::AVAILABLE {
        // SAFETY: the processor has the features.
        return unsafe { avx2::enable(work) };
    }
    work(Isa::PORTABLE)
}

/// The same as [`vectorized`], with AVX-512 if that is there. It is for unpacking, and for plain loops
/// over 64-bit numbers: AVX2 cannot multiply those, convert them or take their minimum.
#[inline(always)]
pub fn widest<R>(work: impl FnOnce(Isa) -> R) -> R {
    prefer!(*avx512::AVAILABLE, avx512::enable(work));
    vectorized(work)
}

impl Isa {
    const PORTABLE: Self = Self { avx2: false, moves_bits: false, avx512: false };

    /// Spreads the low bits of `bits` over the set bits of `mask`.
    #[inline(always)]
    fn deposit(self, bits: u64, mask: u64) -> u64 {
        prefer!(self.moves_bits, std::arch::x86_64::_pdep_u64(bits, mask));
        runs(mask).fold(0, |out, (run, gap)| out | bits << gap & run)
    }

    /// Packs the bits of `bits` that `mask` has.
    #[inline(always)]
    fn extract(self, bits: u64, mask: u64) -> u64 {
        prefer!(self.moves_bits, std::arch::x86_64::_pext_u64(bits, mask));
        runs(mask).fold(0, |out, (run, gap)| out | (bits & run) >> gap)
    }

    /// One bit for each of up to 64 `values`.
    #[inline(always)]
    pub fn test_word<T: Copy>(self, values: &[T], test: impl Fn(T) -> bool) -> u64 {
        // A loop over bytes vectorizes, and one over bits does not.
        let mut flags = [0u8; 64];
        match <&[T; 64]>::try_from(values) {
            Ok(values) => (0..64).for_each(|i| flags[i] = u8::from(test(values[i])).wrapping_neg()),
            Err(_) => (flags.iter_mut().zip(values))
                .for_each(|(flag, &value)| *flag = u8::from(test(value)).wrapping_neg()),
        }
        prefer!(self.avx2, avx2::pack(&flags));
        let bytes = flags.as_chunks::<8>().0.iter().map(|eight| {
            let bits = u64::from_le_bytes(*eight) & 0x8040_2010_0804_0201;
            bits.wrapping_mul(0x0101_0101_0101_0101) >> 56
        });
        bytes.rev().fold(0, |word, byte| word << 8 | byte)
    }

    /// Unpacks values of `width` bits, up to 32, from the start of `packed` into all of `out`.
    /// Bits past the end of `packed` are zero.
    #[inline(always)]
    pub fn unpack(self, packed: &[u8], width: usize, out: &mut [[u32; 8]]) {
        let done = self.unpack_leading(packed, width, out);
        for (index, value) in out.as_flattened_mut().iter_mut().enumerate().skip(done * 8) {
            *value = unpack_one(packed, width, index);
        }
    }

    /// Returns how many groups of eight it did.
    #[inline(always)]
    fn unpack_leading(self, _packed: &[u8], _width: usize, _out: &mut [[u32; 8]]) -> usize {
        prefer!(self.avx512 && _out.len().is_multiple_of(8), avx512::unpack(_packed, _width, _out));
        prefer!(self.avx2, avx2::unpack(_packed, _width, _out));
        0
    }
}

/// Each run of set bits of `mask`, and how many bits below it are not set. Masks of nulls and of
/// selected rows are mostly nearly full or nearly empty, and then have few runs.
#[inline(always)]
fn runs(mut mask: u64) -> impl Iterator<Item = (u64, u32)> {
    let mut passed = 0;
    std::iter::from_fn(move || {
        let lowest = Some(mask & mask.wrapping_neg()).filter(|&bit| bit != 0)?;
        let run = mask & !mask.wrapping_add(lowest);
        let gap = run.trailing_zeros() - passed;
        (mask, passed) = (mask ^ run, passed + run.count_ones());
        Some((run, gap))
    })
}

/// Copies the values of `block` at the ascending `indices`, each less `first`, to `out`.
#[inline(always)]
pub fn pick(block: &[u32], indices: &[u32], first: u32, out: &mut [u32]) {
    let mut done = 0;
    #[cfg(target_arch = "x86_64")]
    if *avx512::AVAILABLE {
        // SAFETY: the processor has the features.
        done += unsafe { avx512::pick(block, indices, first, out) };
    }
    pick_each(block, &indices[done..], first, &mut out[done..]);
}

#[inline(always)]
fn pick_each(block: &[u32], indices: &[u32], first: u32, out: &mut [u32]) {
    let last = block.len() - 1;
    (indices.iter().zip(out)).for_each(|(&at, out)| *out = block[last.min((at - first) as usize)]);
}

/// The positions of the set bits.
#[inline(always)]
pub fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (word != 0).then_some(word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        position
    })
}

/// The `N` bytes at `offset`, with zeros past the end.
#[inline(always)]
pub fn load<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    #[cold]
    fn padded<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
        std::array::from_fn(|i| bytes.get(offset + i).copied().unwrap_or(0))
    }
    match bytes.get(offset..offset + N).and_then(<[u8]>::first_chunk) {
        Some(found) => *found,
        None => padded(bytes, offset),
    }
}

/// Asks for the byte at `offset` to be brought into the cache. It may lie past the end.
#[inline(always)]
pub fn prefetch(_bytes: &[u8], _offset: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has the instruction.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_bytes.as_ptr().wrapping_add(_offset).cast());
    }
}

/// The value at `index` among those of `width` bits, up to 32.
#[inline(always)]
pub fn unpack_one(packed: &[u8], width: usize, index: usize) -> u32 {
    let bit = index * width;
    (u64::from_le_bytes(load(packed, bit / 8)) >> (bit % 8) & low_bits(width)) as u32
}

/// Appends `convert` of each of `inputs`, without zeroing the space first.
#[inline(always)]
pub fn append<I, T: ArrowNativeType>(
    out: &mut MutableBuffer,
    inputs: &[I],
    mut convert: impl FnMut(&I) -> T,
) {
    let (start, added) = (out.len(), inputs.len() * size_of::<T>());
    assert!(start.is_multiple_of(size_of::<T>()));
    out.reserve(added);
    let first = out.as_mut_ptr().wrapping_add(start).cast::<MaybeUninit<T>>();
    assert!(first.is_aligned());
    // SAFETY: the space was just reserved, is aligned, and nothing else refers to it.
    let spare = unsafe { std::slice::from_raw_parts_mut(first, inputs.len()) };
    for (slot, input) in spare.iter_mut().zip(inputs) {
        slot.write(convert(input));
    }
    // SAFETY: the loop wrote every added byte.
    unsafe { out.set_len(start + added) };
}

/// Appends as many of `values` as `out` has room for, without checking for room at each.
#[inline(always)]
pub fn fill_spare<T>(out: &mut Vec<T>, values: impl Iterator<Item = T>) {
    let mut added = 0;
    for (slot, value) in out.spare_capacity_mut().iter_mut().zip(values) {
        slot.write(value);
        added += 1;
    }
    // SAFETY: the loop wrote that many of the spare slots, from the first on.
    unsafe { out.set_len(out.len() + added) };
}

/// How many bits are set.
pub fn count_ones(words: &[u64]) -> usize {
    vectorized(
        #[inline(always)]
        |_| words.iter().map(|word| word.count_ones() as usize).sum(),
    )
}

/// Keeps the nth set bit of `words` if `bits` has `n`.
pub fn deposit(bits: &RowMask, words: &mut [u64]) {
    vectorized(
        #[inline(always)]
        |isa| {
            let mut used = 0;
            for word in words.iter_mut().filter(|word| **word != 0) {
                let count = word.count_ones() as usize;
                *word = isa.deposit(bits.word_at(used), *word);
                used += count;
            }
        },
    )
}

/// Adds to `out` the bits of `words` that `mask` has, packed.
pub fn extract(words: &[u64], mask: &[u64], out: &mut RowMask) {
    vectorized(
        #[inline(always)]
        |isa| {
            let mut used = 0;
            for (&word, &mask) in words.iter().zip(mask) {
                if word & mask != 0 {
                    out.add_word(used, isa.extract(word, mask));
                }
                used += mask.count_ones() as usize;
            }
        },
    )
}

/// For each byte, the positions of its set bits.
static POSITIONS: [[u8; 8]; 256] = {
    let mut table = [[0; 8]; 256];
    let mut byte = 0;
    while byte < 256 {
        let (mut rest, mut slot) = (byte, 0);
        while rest != 0 {
            table[byte][slot] = rest.trailing_zeros() as u8;
            rest &= rest - 1;
            slot += 1;
        }
        byte += 1;
    }
    table
};

/// Appends `base` plus the position of up to `limit` set bits from bit `from` on, and returns
/// the bit to go on from.
pub fn positions(words: &[u64], from: usize, limit: usize, base: u32, out: &mut Vec<u32>) -> usize {
    vectorized(
        #[inline(always)]
        |_| {
            let end = out.len().saturating_add(limit);
            let mut skipped = low_bits(from % 64);
            for (index, &word) in words.iter().enumerate().skip(from / 64) {
                let word = word & !std::mem::take(&mut skipped);
                if word == 0 {
                    continue;
                }
                append_positions(word, base + index as u32 * 64, out);
                if out.len() > end {
                    let next = (out[end] - base) as usize;
                    out.truncate(end);
                    return next;
                }
            }
            words.len() * 64
        },
    )
}

/// Writes whole groups and then corrects the length, since a loop over the bits would mispredict.
#[inline(always)]
fn append_positions(mut word: u64, first: u32, out: &mut Vec<u32>) {
    let count = word.count_ones() as usize;
    out.reserve(72);
    let spare = &mut out.spare_capacity_mut()[..72];
    if count <= 4 {
        for slot in &mut spare[..4] {
            slot.write(first + word.trailing_zeros());
            word &= word.wrapping_sub(1);
        }
    } else {
        let mut used = 0;
        for (index, byte) in word.to_le_bytes().into_iter().enumerate() {
            let group = POSITIONS[byte as usize].map(|bit| first + index as u32 * 8 + bit as u32);
            spare[used & 63..][..8].write_copy_of_slice(&group);
            used += byte.count_ones() as usize;
        }
    }
    // SAFETY: both branches wrote at least the first `count` spare slots.
    unsafe { out.set_len(out.len() + count) };
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bit(bytes: &[u8], index: usize) -> u32 {
        bytes.get(index / 8).map_or(0, |byte| u32::from(byte >> (index % 8) & 1))
    }

    #[test]
    fn every_instruction_set_matches_the_definitions() {
        let mut rng = fastrand::Rng::with_seed(1);
        let best = vectorized(|isa| isa);
        for isa in [Isa::PORTABLE, Isa { moves_bits: false, avx512: false, ..best }, best] {
            for (width, groups) in itertools::iproduct!(0..=32, [12, 24]) {
                let packed: Vec<u8> = (0..rng.usize(..700)).map(|_| rng.u8(..)).collect();
                let mut out = vec![[0; 8]; groups];
                isa.unpack(&packed, width, &mut out);
                for (index, &value) in out.as_flattened().iter().enumerate() {
                    let bits = (0..width).map(|i| bit(&packed, index * width + i) << i);
                    assert_eq!(value, bits.sum::<u32>(), "{isa:?}, width {width}");
                }
            }
            for len in [1, 31, 64, 65, 256, 257, 1024, 1025, 2526, 4096, 4097, 50_000] {
                let set = RowMask::from_words((0..800).map(|_| rng.u64(..)).collect(), len);
                // The first groups' codes are near each other, and each later one's less so.
                let mut group = |at: u32| -> [u32; 64] {
                    let (first, reach) = (rng.u32(..len as u32), 1 + at * at * at);
                    let code = |lane| first + if lane == 0 { 0 } else { rng.u32(..reach) };
                    std::array::from_fn(code).map(|code| code.min(len as u32 - 1))
                };
                let groups = Vec::from_iter((0..40).map(&mut group));
                let before = Vec::from_iter((0..40).map(|_| rng.u64(..) | rng.u64(..)));
                let mut words = before.clone();
                isa.keep_members(&groups, &set, &mut words);
                for ((word, before), codes) in words.into_iter().zip(before).zip(groups) {
                    let members = (0..64).map(|i| u64::from(set.get(codes[i] as usize)) << i);
                    assert_eq!(word, before & members.sum::<u64>(), "{isa:?}, {len} entries");
                }

                let (bits, mask) = (rng.u64(..), rng.u64(..));
                let packed = isa.extract(bits, mask);
                assert_eq!(packed, Isa::PORTABLE.extract(bits, mask));
                assert_eq!(isa.deposit(packed, mask), bits & mask);
                assert_eq!(isa.deposit(bits, mask), Isa::PORTABLE.deposit(bits, mask));
            }
        }
    }

    #[test]
    fn picks_are_the_values_at_their_indices() {
        let mut rng = fastrand::Rng::with_seed(3);
        let block = Vec::from_iter((0..700).map(|_| rng.u32(..)));
        for density in [0.1, 0.3, 0.6, 0.98, 1.0] {
            let indices = Vec::from_iter((5..705).filter(|_| rng.f64() < density));
            let mut out = vec![0; indices.len()];
            pick(&block, &indices, 5, &mut out);
            assert_eq!(out, Vec::from_iter(indices.iter().map(|&at| block[at as usize - 5])));
        }
    }

    #[test]
    fn positions_resume_where_they_stopped() {
        let mut rng = fastrand::Rng::with_seed(2);
        for density in [0.01, 0.1, 0.6, 1.0] {
            let mut mask = RowMask::filled(1000, false);
            (0..1000).filter(|_| rng.f64() < density).for_each(|row| mask.set(row));
            let (mut next, mut found) = (0, Vec::new());
            while next < mask.len() {
                mask.positions(&mut next, 37, 5, &mut found);
            }
            assert_eq!(found, mask.iter().map(|row| row as u32 + 5).collect::<Vec<_>>());
        }
    }
}
