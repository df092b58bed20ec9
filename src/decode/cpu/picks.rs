//! Which values of a page to read.

use std::ops::Range;

use arrow::buffer::MutableBuffer;
use arrow::datatypes::ArrowNativeType;

use super::simd::{self, vectorized};

/// Indices of values.
#[derive(Clone, Debug)]
pub enum Picks<'a> {
    /// Consecutive ones.
    Range(Range<usize>),
    /// These, each less the second field.
    At(&'a [u32], u32),
}

impl<'a> Picks<'a> {
    /// The strictly ascending `indices`, each less `base`.
    pub fn ascending(indices: &'a [u32], base: u32) -> Self {
        match *indices {
            [] => Self::Range(0..0),
            [first, ..] if (indices[indices.len() - 1] - first) as usize + 1 == indices.len() => {
                let start = (first - base) as usize;
                Self::Range(start..start + indices.len())
            }
            _ => Self::At(indices, base),
        }
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        match self {
            Self::Range(range) => range.len(),
            Self::At(indices, _) => indices.len(),
        }
    }

    /// Some of them, by position.
    pub fn part(&self, part: Range<usize>) -> Self {
        match *self {
            Self::Range(ref range) => Self::Range(range.start + part.start..range.start + part.end),
            Self::At(indices, base) => Self::At(&indices[part], base),
        }
    }

    /// From the lowest to the highest. There must be at least one.
    pub fn span(&self) -> Range<usize> {
        match *self {
            Self::Range(ref range) => range.clone(),
            Self::At(indices, base) => vectorized(
                #[inline(always)]
                |_| {
                    let widen = |(low, high): (u32, u32), &i: &u32| (low.min(i), high.max(i));
                    let (low, high) = indices.iter().fold((u32::MAX, 0), widen);
                    (low - base) as usize..(high - base) as usize + 1
                },
            ),
        }
    }

    /// Visits each in order.
    #[inline(always)]
    pub fn for_each(&self, mut visit: impl FnMut(usize)) {
        match *self {
            Self::Range(ref range) => range.clone().for_each(visit),
            Self::At(indices, base) => indices.iter().for_each(|&i| visit((i - base) as usize)),
        }
    }

    /// Appends the `value` at each.
    pub fn append<T: ArrowNativeType>(&self, out: &mut MutableBuffer, value: impl Fn(usize) -> T) {
        vectorized(
            #[inline(always)]
            |_| match *self {
                Self::Range(ref range) => {
                    let mut next = range.start;
                    simd::append(out, &vec![(); range.len()], |()| {
                        next += 1;
                        value(next - 1)
                    });
                }
                Self::At(indices, base) => {
                    simd::append(out, indices, |&index| value((index - base) as usize));
                }
            },
        );
    }
}
