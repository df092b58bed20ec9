//! Adds a batch's words to the [`Totals`] of its rows' slots.

use super::Words;
use super::simd::widest;
use crate::decode::{Measure, Total, Totals};

/// With up to this many slots, neighbouring rows often share one, and each would wait for the store
/// of the one before. So they take turns at several copies of the table.
const FEW_SLOTS: usize = 256;
const COPIES: usize = 4;
/// In a larger table, so many neighbouring rows are combined first if they all have one slot, as they
/// do where a file is in the order of a key.
const BLOCK: usize = 32;

/// The slots of a batch's rows.
#[derive(Clone, Copy, Debug)]
pub enum Slots<'a> {
    /// So many rows, all in the first.
    First(usize),
    /// One for each row.
    Each(&'a [u32]),
}

impl Measure {
    /// The word that leaves a total as it is.
    fn neutral(self) -> i64 {
        match self {
            Self::Count | Self::Sum | Self::FloatSum => 0,
            Self::Min => i64::MAX,
            Self::Max => i64::MIN,
        }
    }
}

impl Totals {
    /// Adds empty slots until there are `slots`.
    pub fn grow(&mut self, slots: usize, measures: &[Measure]) {
        fn grow<T: Clone>(values: &mut Vec<T>, len: usize, value: T) {
            // Fresh zeros come from the allocator, without a write.
            if values.is_empty() { *values = vec![value; len] } else { values.resize(len, value) }
        }
        grow(&mut self.rows, slots, 0);
        self.measures.resize_with(measures.len(), Total::default);
        for (total, measure) in self.measures.iter_mut().zip(measures) {
            match measure {
                Measure::Count => {}
                Measure::Sum => grow(&mut total.sums, slots, 0),
                _ => grow(&mut total.words, slots, measure.neutral()),
            }
            if !total.nulls.is_empty() {
                total.nulls.resize(slots, 0);
            }
        }
    }

    /// A slot for each of a batch's `rows`, with the words of each measure that has them.
    pub fn of_rows<'a>(
        rows: usize,
        measures: impl Iterator<Item = (&'a Measure, &'a Option<Words>)>,
    ) -> Self {
        let total = |(measure, words): (&Measure, &Option<Words>)| {
            let mut total = Total::default();
            let Some(words) = words else {
                return total;
            };
            total.nulls.extend(words.nulls.iter().flatten().map(|is_valid| u64::from(!is_valid)));
            match measure {
                Measure::Count => {}
                Measure::Sum => {
                    total.sums.extend(words.values().iter().map(|&own| i128::from(own)))
                }
                _ => total.words = words.values().into(),
            }
            total
        };
        Self { rows: vec![1; rows], measures: measures.map(total).collect() }
    }

    /// The bytes that they take.
    pub fn bytes(&self) -> usize {
        let words =
            |own: &Total| own.nulls.capacity() + own.words.capacity() + 2 * own.sums.capacity();
        8 * (self.rows.capacity() + self.measures.iter().map(words).sum::<usize>())
    }

    /// Counts a batch's rows.
    pub fn count(&mut self, slots: Slots) {
        match slots {
            Slots::First(rows) => self.rows[0] += rows as u64,
            Slots::Each(slots) if self.rows.len() <= FEW_SLOTS => {
                let counts = in_copies(slots, slots, 0, |count, _| count + 1);
                merge(&counts, &mut self.rows, |rows, more| *rows += more as u64);
            }
            Slots::Each(slots) => {
                in_blocks(slots, slots, |slot, same| self.rows[slot] += same.len() as u64)
            }
        }
    }

    /// Adds the `words` of a batch's rows to the measure at `position`.
    pub fn add(&mut self, position: usize, measure: Measure, slots: Slots, words: &Words) {
        let total = &mut self.measures[position];
        if let Some(valid) = words.nulls.as_ref().filter(|valid| valid.null_count() > 0) {
            total.nulls.resize(self.rows.len(), 0);
            match slots {
                Slots::First(_) => total.nulls[0] += valid.null_count() as u64,
                Slots::Each(slots) => (!valid.inner())
                    .set_indices()
                    .for_each(|at| total.nulls[slots[at] as usize] += 1),
            }
        }
        if measure == Measure::Count {
            return;
        }
        let (neutral, values) = (measure.neutral(), words.or(measure.neutral()));
        let add_floats =
            |a: i64, b: i64| (f64::from_bits(a as u64) + f64::from_bits(b as u64)).to_bits() as i64;
        match measure {
            Measure::Count => {}
            Measure::Sum => sum(&mut total.sums, slots, &values, words),
            Measure::FloatSum if matches!(slots, Slots::First(_)) => {
                total.words[0] = add_floats(total.words[0], sum_floats(&values));
            }
            Measure::FloatSum => reduce(&mut total.words, slots, &values, neutral, add_floats),
            Measure::Min => reduce(&mut total.words, slots, &values, neutral, i64::min),
            Measure::Max => reduce(&mut total.words, slots, &values, neutral, i64::max),
        }
    }
}

fn sum(sums: &mut [i128], slots: Slots, values: &[i64], words: &Words) {
    let largest = words.bounds.0.unsigned_abs().max(words.bounds.1.unsigned_abs());
    let fits = largest.saturating_mul(values.len() as u64) <= i64::MAX as u64;
    match slots {
        Slots::First(_) if fits => sums[0] += i128::from(reduce_all(values, 0, i64::wrapping_add)),
        Slots::First(_) => sums[0] += values.iter().map(|&value| i128::from(value)).sum::<i128>(),
        Slots::Each(slots) if fits && sums.len() <= FEW_SLOTS => {
            let partial = in_copies(slots, values, 0, i64::wrapping_add);
            merge(&partial, sums, |sum, more| *sum += i128::from(more));
        }
        Slots::Each(slots) if fits => in_blocks(slots, values, |slot, same| {
            sums[slot] += i128::from(same.iter().sum::<i64>());
        }),
        Slots::Each(slots) => (slots.iter().zip(values))
            .for_each(|(&slot, &value)| sums[slot as usize] += i128::from(value)),
    }
}

fn reduce(
    totals: &mut [i64],
    slots: Slots,
    values: &[i64],
    neutral: i64,
    combine: impl Fn(i64, i64) -> i64 + Copy,
) {
    let add = |total: &mut i64, more| *total = combine(*total, more);
    match slots {
        Slots::First(_) => add(&mut totals[0], reduce_all(values, neutral, combine)),
        Slots::Each(slots) if totals.len() <= FEW_SLOTS => {
            merge(&in_copies(slots, values, neutral, combine), totals, add)
        }
        Slots::Each(slots) => in_blocks(slots, values, |slot, same| {
            add(&mut totals[slot], same[1..].iter().copied().fold(same[0], combine));
        }),
    }
}

/// Calls `add` with a slot and the values of some of its rows: a whole block's, or else one row's.
#[inline(always)]
fn in_blocks<T>(slots: &[u32], values: &[T], mut add: impl FnMut(usize, &[T])) {
    for (slots, values) in slots.chunks(BLOCK).zip(values.chunks(BLOCK)) {
        let first = slots[0];
        if slots.last() == Some(&first) && slots.iter().fold(true, |all, &own| all & (own == first))
        {
            add(first as usize, values);
        } else {
            (slots.iter().zip(values))
                .for_each(|(&slot, own)| add(slot as usize, std::slice::from_ref(own)));
        }
    }
}

/// Combines all `values`. The compiler spreads integers over vector lanes by itself.
fn reduce_all(values: &[i64], neutral: i64, combine: impl Fn(i64, i64) -> i64) -> i64 {
    widest(
        #[inline(always)]
        |_| values.iter().fold(neutral, |total, &value| combine(total, value)),
    )
}

/// The sum of floats, in lanes that do not wait for each other.
fn sum_floats(values: &[i64]) -> i64 {
    let (groups, rest) = bytemuck::cast_slice::<_, f64>(values).as_chunks::<8>();
    let mut lanes = [0.0; 8];
    for group in groups {
        (0..8).for_each(|lane| lanes[lane] += group[lane]);
    }
    lanes.iter().chain(rest).sum::<f64>().to_bits() as i64
}

type Copies = [[i64; COPIES]; FEW_SLOTS];

#[inline(always)]
fn in_copies<T: Copy>(
    slots: &[u32],
    values: &[T],
    neutral: i64,
    combine: impl Fn(i64, T) -> i64,
) -> Copies {
    let mut copies = [[neutral; COPIES]; FEW_SLOTS];
    let mut add = |copy: usize, slot: u32, value| {
        let total = &mut copies[slot as usize % FEW_SLOTS][copy];
        *total = combine(*total, value);
    };
    let ((slots, last_slots), (values, last_values)) =
        (slots.as_chunks::<COPIES>(), values.as_chunks::<COPIES>());
    for (slots, values) in slots.iter().zip(values) {
        (0..COPIES).for_each(|copy| add(copy, slots[copy], values[copy]));
    }
    last_slots.iter().zip(last_values).for_each(|(&slot, &value)| add(0, slot, value));
    copies
}

fn merge<T>(copies: &Copies, totals: &mut [T], add: impl Fn(&mut T, i64)) {
    for (total, copies) in totals.iter_mut().zip(copies) {
        copies.iter().for_each(|&more| add(total, more));
    }
}
