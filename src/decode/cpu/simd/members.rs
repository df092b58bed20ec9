//! Which of many codes a set has.
//!
//! A permute looks bits up in a *window* of the set that registers hold. That serves a short set, and
//! also a long one if the codes are close to each other, as sorted keys are. Other codes each take a
//! load.

use std::mem::MaybeUninit;

use super::Isa;
#[cfg(target_arch = "x86_64")]
use super::{avx2, avx512};
use crate::decode::RowMask;

/// Groups of 64 codes whose loads are made in one loop. By its end the first have been stored, so that
/// a vector of them can be read back without waiting.
const LOADED_GROUPS: usize = 16;

impl Isa {
    /// For each group of `codes`, clears the bits of its word for those that `set` lacks. The set is
    /// not empty. A code past its end gets an arbitrary answer.
    #[inline(always)]
    pub fn keep_members(self, codes: &[[u32; 64]], set: &RowMask, words: &mut [u64]) {
        let set: &[u32] = bytemuck::cast_slice(set.words());
        let done = self.keep_in_registers(codes, set, words);
        let rest = codes[done..].chunks(LOADED_GROUPS).zip(words[done..].chunks_mut(LOADED_GROUPS));
        for (codes, words) in rest {
            self.keep_by_loads(codes, set, words);
        }
    }

    /// Returns how many groups it did.
    #[inline(always)]
    fn keep_in_registers(self, _codes: &[[u32; 64]], _set: &[u32], _words: &mut [u64]) -> usize {
        prefer!(
            self.avx512 && (avx512::WINDOW + 1..=avx512::LONGEST_SET).contains(&_set.len()),
            avx512::keep_members(_codes, _set, _words)
        );
        prefer!(self.avx512, by_windows(_codes, _set, _words, avx512::test_window));
        prefer!(self.avx2, by_windows(_codes, _set, _words, avx2::test_window));
        0
    }

    #[inline(always)]
    fn keep_by_loads(self, codes: &[[u32; 64]], set: &[u32], words: &mut [u64]) {
        let last = u32::try_from(set.len()).unwrap_or(u32::MAX).checked_sub(1);
        let last = last.expect("a set is not empty");
        let mut room = [MaybeUninit::uninit(); LOADED_GROUPS * 64];
        let loaded = &mut room[..codes.len() * 64];
        for (slot, code) in loaded.iter_mut().zip(codes.as_flattened()) {
            slot.write((code / 32).min(last));
        }
        // SAFETY: the loop wrote every slot.
        let loaded = unsafe { loaded.assume_init_mut() }.as_chunks_mut::<64>().0;
        // Plain loads are quicker than a gather, which the compiler would make of any but volatile ones.
        for group in std::hint::black_box(&mut *loaded) {
            for own in group {
                // SAFETY: every index is at most the last.
                *own = unsafe { set.as_ptr().add(*own as usize).read_volatile() };
            }
        }
        for ((word, codes), loaded) in words.iter_mut().zip(codes).zip(loaded) {
            *word &= self.bits_at(loaded, codes);
        }
    }

    /// Of each of the `values`, the bit that the low five bits of its code choose.
    #[inline(always)]
    fn bits_at(self, values: &[u32; 64], codes: &[u32; 64]) -> u64 {
        prefer!(self.avx512, avx512::bits_at(values, codes));
        prefer!(self.avx2, avx2::bits_at(values, codes));
        let bits: [u32; 64] = std::array::from_fn(|at| values[at] >> (codes[at] % 32));
        self.test_word(&bits, |own| own & 1 == 1)
    }
}

/// Does the first groups, up to one whose codes no window holds, and returns how many. `test` is given
/// the codes, the window and its first code, and has no answer if one is outside.
///
/// # Safety
/// The processor has the features of `test`.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn by_windows<const LEN: usize>(
    codes: &[[u32; 64]],
    set: &[u32],
    words: &mut [u64],
    test: unsafe fn(&[u32; 64], &[u32; LEN], u32) -> Option<u64>,
) -> usize {
    let mut padded = [0; LEN];
    let set = if set.len() < LEN {
        padded[..set.len()].copy_from_slice(set);
        &padded
    } else {
        set
    };
    for (group, (codes, word)) in codes.iter().zip(words).enumerate() {
        let start = (codes[0] as usize / 32).min(set.len() - LEN);
        let window = set[start..].first_chunk().expect("it starts a window before the end");
        // SAFETY: the caller's promise.
        match unsafe { test(codes, window, start as u32 * 32) } {
            Some(members) => *word &= members,
            None => return group,
        }
    }
    codes.len()
}
