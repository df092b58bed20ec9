//! Runs of rows with equal keys, which are folded without any table.

use arrow::array::UInt32Array;
use arrow::compute::kernels::cmp::distinct;

use super::keys::Key;
use crate::decode::RowMask;
use crate::decode::cpu::simd::vectorized;
use crate::formula::Values;

/// A batch as runs.
pub(super) struct Runs {
    /// The first row of each.
    pub starts: UInt32Array,
    /// For each row, the position of its run.
    pub slots: Vec<u32>,
}

/// Whether a key is of integers that never fall, and so are unlikely to come back.
pub(super) fn is_ascending(key: &Key) -> bool {
    matches!(key, Key::Words(words) if words.nulls.is_none() && {
        let values = words.values();
        // Most keys that are out of order show it at once.
        values[..values.len().min(16)].is_sorted() && vectorized(
            #[inline(always)]
            |_| values.iter().zip(&values[1..]).fold(true, |all, (a, b)| all & (a <= b)),
        )
    })
}

fn changes<T: Copy + PartialEq>(values: &[T]) -> RowMask {
    let mut words = Vec::with_capacity(values.len().div_ceil(64));
    vectorized(
        #[inline(always)]
        |isa| {
            for (before, after) in values.chunks(64).zip(values[1..].chunks(64)) {
                let mut differ = [false; 64];
                (differ.iter_mut().zip(before).zip(after)).for_each(|((own, a), b)| *own = a != b);
                words.push(isa.test_word(&differ, |own| own));
            }
        },
    );
    RowMask::from_words(words, values.len() - 1)
}

impl Runs {
    /// `None` if the keys cannot be compared. There is at least one row.
    pub fn of(keys: &[Key], rows: usize) -> Option<Self> {
        // Bit `i` is set if row `i + 1` starts a run.
        let mut ends = RowMask::filled(rows - 1, false);
        for key in keys {
            match key {
                Key::Words(words) => {
                    ends.union(&changes(&words.or(0)));
                    if let Some(valid) = words.nulls.as_ref().map(|valid| valid.inner()) {
                        let differ = &valid.slice(0, rows - 1) ^ &valid.slice(1, rows - 1);
                        ends.union(&RowMask::from_bitmap(&differ));
                    }
                }
                Key::Values(Values::Coded(codes, _)) => ends.union(&changes(codes)),
                Key::Values(Values::Flat(array)) => {
                    let differ = distinct(&array.slice(0, rows - 1), &array.slice(1, rows - 1));
                    ends.union(&RowMask::from_selection(&differ.ok()?));
                }
            }
        }
        let (mut starts, mut slots, mut run) = (vec![0], vec![0; rows], 0);
        ends.positions(&mut 0, rows, 1, &mut starts);
        for (slots, mut word) in slots[1..].chunks_mut(64).zip(ends.words().iter().copied()) {
            for slot in slots {
                run += word as u32 & 1;
                (*slot, word) = (run, word >> 1);
            }
        }
        Some(Self { starts: starts.into(), slots })
    }
}
