//! The filter program: the part of a predicate that runs on encoded pages.
//!
//! A program only says whether a row is TRUE. Negation has been pushed into the column tests, and
//! each knows its answer for NULL, which is all that three-valued logic then needs.

use std::sync::Arc;

use super::{RowMask, Sifted};

/// A predicate over the chunks of a [`Slice`](super::Slice).
#[derive(Clone, Debug)]
pub enum Program {
    /// Passes the rows that every part passes; with no parts, all rows.
    All(Vec<Program>),
    /// Passes the rows that any part passes; with no parts, none.
    Any(Vec<Program>),
    /// Tests one column.
    Column(ColumnTest),
    /// Compares two columns of the same Arrow type by their keys, or their bytes if they have
    /// none. A row fails if either is null.
    Compare(usize, Comparison, usize),
}

/// How the left value must relate to the right one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    /// `=`
    Equal,
    /// `<>`
    NotEqual,
    /// `<`
    Less,
    /// `<=`
    LessOrEqual,
}

/// A predicate on one column. It has `codes` if the chunk [is all codes](super::Chunk::is_all_codes)
/// and the scan has evaluated the dictionary; otherwise it has `test`.
#[derive(Clone, Debug)]
pub struct ColumnTest {
    /// The column's position among the slice's chunks.
    pub column: usize,
    /// Whether a null passes.
    pub null_passes: bool,
    /// Which values pass.
    pub test: Option<Arc<Test>>,
    /// Which dictionary entries pass, one bit each.
    pub codes: Option<Arc<RowMask>>,
}

/// A set of values that are not null.
#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    /// All values or none, so that only the levels matter.
    Always(bool),
    /// For a column with a [`number`](super::Column::number).
    Keys(KeySet),
    /// For strings and binary: sorted ranges that do not touch.
    Bytes(Vec<ByteRange>),
    /// For strings: a `LIKE` pattern whose only wildcard is `%`.
    Like(Pattern),
    /// A large set of keys or, if its sieve is a bloom filter, of strings.
    Sifted(Sifted),
}

/// The key of a float, given as its `width` bytes: the IEEE 754 total order, in which a NaN lies
/// beyond the infinity of its sign, except that both zeros are 0.
#[inline]
pub fn float_key(bits: u64, width: usize) -> i64 {
    let sign = 1 << (width * 8 - 1);
    let magnitude = (bits & (sign - 1)) as i64;
    if bits & sign == 0 { magnitude } else { -magnitude }
}

/// A set of keys. An integer's, date's or decimal's key is its Arrow value.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeySet {
    ranges: Vec<(i128, i128)>,
}

impl KeySet {
    /// The union of inclusive `ranges`, in any order. Those that end before they start are empty.
    pub fn new(mut ranges: Vec<(i128, i128)>) -> Self {
        ranges.retain(|(low, high)| low <= high);
        ranges.sort_unstable();
        ranges.dedup_by(|next, last| {
            let touches = next.0 <= last.1.saturating_add(1);
            if touches {
                last.1 = last.1.max(next.1);
            }
            touches
        });
        Self { ranges }
    }

    /// Sorted, inclusive ranges that do not touch. They may reach past a column's type.
    pub fn ranges(&self) -> &[(i128, i128)] {
        &self.ranges
    }

    /// Whether the set has any key from `low` to `high`.
    #[inline]
    pub fn overlaps(&self, low: i128, high: i128) -> bool {
        let index = self.ranges.partition_point(|range| range.1 < low);
        self.ranges.get(index).is_some_and(|range| range.0 <= high)
    }

    /// Whether the set has every key from `low` to `high`.
    pub fn covers(&self, low: i128, high: i128) -> bool {
        let index = self.ranges.partition_point(|range| range.1 < high);
        self.ranges.get(index).is_some_and(|range| range.0 <= low)
    }
}

/// The byte strings from `start` up to but excluding `end`, in unsigned lexicographic order.
/// A single value `v` is `v` up to `v` with a zero byte appended.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByteRange {
    /// The first string in the range.
    pub start: Vec<u8>,
    /// The first string past it, if any is.
    pub end: Option<Vec<u8>>,
}

impl ByteRange {
    /// Its string, if it has just one.
    pub fn only_value(&self) -> Option<&[u8]> {
        (self.end.as_ref()?.split_last() == Some((&0, &self.start))).then_some(&self.start)
    }

    /// The first of the sorted `ranges` that does not end at or before `value`.
    #[inline]
    pub fn first_reaching<'a>(ranges: &'a [Self], value: &[u8]) -> Option<&'a Self> {
        let ended = |range: &Self| range.end.as_deref().is_some_and(|end| end <= value);
        ranges.get(ranges.partition_point(ended))
    }
}

/// The pattern `prefix%middle%...%suffix`, matched on bytes. No two parts may overlap in a value.
#[derive(Clone, Debug, PartialEq)]
pub struct Pattern {
    /// What a value starts with.
    pub prefix: Vec<u8>,
    /// What follows, in order, with anything between. None is empty.
    pub middle: Vec<Vec<u8>>,
    /// What a value ends with.
    pub suffix: Vec<u8>,
    /// Whether the values that do not match are the ones that pass.
    pub negated: bool,
}
