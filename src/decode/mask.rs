//! One bit a row.

use std::ops::Range;

use arrow::array::{Array, BooleanArray};
use arrow::buffer::{BooleanBuffer, Buffer};

/// A set of rows, or of dictionary codes. Bit `i % 64` of word `i / 64` stands for `i`, and the
/// bits past the length are zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RowMask {
    words: Vec<u64>,
    len: usize,
}

/// A word whose low `count` bits are set, for `count` up to 64.
#[inline]
pub(super) fn low_bits(count: usize) -> u64 {
    u64::MAX.unbounded_shr(64 - count as u32)
}

impl RowMask {
    /// `len` rows, all in the set or none.
    pub fn filled(len: usize, value: bool) -> Self {
        Self::from_words(vec![if value { !0 } else { 0 }; len.div_ceil(64)], len)
    }

    /// The first `len` bits of `words`, padded with zeros.
    pub fn from_words(mut words: Vec<u64>, len: usize) -> Self {
        words.resize(len.div_ceil(64), 0);
        if let Some(last) = words.last_mut() {
            *last &= low_bits((len - 1) % 64 + 1);
        }
        Self { words, len }
    }

    /// The same bits as an Arrow bitmap has.
    pub fn from_bitmap(bits: &BooleanBuffer) -> Self {
        Self::from_words(bits.bit_chunks().iter_padded().collect(), bits.len())
    }

    /// The rows for which a predicate is true, and not false or null.
    pub fn from_selection(results: &BooleanArray) -> Self {
        match results.nulls() {
            Some(nulls) => Self::from_bitmap(&(results.values() & nulls.inner())),
            None => Self::from_bitmap(results.values()),
        }
    }

    /// The first `len` rows.
    pub fn truncated(self, len: usize) -> Self {
        Self::from_words(self.words, len)
    }

    /// The same bits as an Arrow bitmap.
    pub fn into_bitmap(self) -> BooleanBuffer {
        BooleanBuffer::new(Buffer::from_vec(self.words), 0, self.len)
    }

    /// How many rows there are, in the set or not.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no rows at all.
    #[cfg(feature = "internals")]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bits.
    pub fn words(&self) -> &[u64] {
        &self.words
    }

    /// Whether `row` is in the set.
    #[inline]
    pub fn get(&self, row: usize) -> bool {
        self.words[row / 64] >> (row % 64) & 1 == 1
    }

    /// Adds `row`.
    #[inline]
    pub fn set(&mut self, row: usize) {
        debug_assert!(row < self.len);
        self.words[row / 64] |= 1 << (row % 64);
    }

    /// How many rows are in the set.
    pub fn count(&self) -> usize {
        super::cpu::simd::count_ones(&self.words)
    }

    /// Whether any row is in the set.
    pub fn any(&self) -> bool {
        self.words.iter().any(|&word| word != 0)
    }

    /// Whether any of `rows` is in the set.
    pub fn any_in(&self, rows: Range<usize>) -> bool {
        let (head, whole, tail) = split(rows);
        let any_of = |rows| spans(rows).any(|(word, bits)| self.words[word] & bits != 0);
        let any_word = |words: &[u64]| words.iter().fold(0, |any, word| any | word) != 0;
        any_of(head) || self.words[whole].chunks(16).any(any_word) || any_of(tail)
    }

    /// The first of `rows` that is in the set.
    #[inline]
    pub fn first_in(&self, rows: Range<usize>) -> Option<usize> {
        let (mut start, mut word) = (rows.start, self.word_at(rows.start));
        while word == 0 && start + 64 < rows.end {
            start += 64;
            word = self.word_at(start);
        }
        Some(start + word.trailing_zeros() as usize).filter(|&row| word != 0 && row < rows.end)
    }

    /// The row of the set that has `count` others between `from` and itself.
    pub fn nth_from(&self, from: usize, mut count: usize) -> Option<usize> {
        let mut skipped = low_bits(from % 64);
        for (index, &word) in self.words.iter().enumerate().skip(from / 64) {
            let mut word = word & !std::mem::take(&mut skipped);
            if count < word.count_ones() as usize {
                (0..count).for_each(|_| word &= word - 1);
                return Some(index * 64 + word.trailing_zeros() as usize);
            }
            count -= word.count_ones() as usize;
        }
        None
    }

    /// Replaces each of the ascending `rows` with how many of the set precede it.
    pub fn rank_all(&self, rows: &mut [u32]) {
        let (mut word, mut before) = (0, 0);
        super::cpu::simd::vectorized(
            #[inline(always)]
            |_| {
                for row in rows {
                    let own = *row as usize / 64;
                    before +=
                        self.words[word..own].iter().map(|word| word.count_ones()).sum::<u32>();
                    word = own;
                    let within =
                        self.words.get(own).map_or(0, |word| word & low_bits(*row as usize % 64));
                    *row = before + within.count_ones();
                }
            },
        );
    }

    /// The rows that are not in the set.
    pub fn complement(&self) -> Self {
        Self::from_words(self.words.iter().map(|word| !word).collect(), self.len)
    }

    /// Adds rows that are not in the set, until there are at least `len`.
    pub fn grow(&mut self, len: usize) {
        self.len = self.len.max(len);
        self.words.resize(self.len.div_ceil(64), 0);
    }

    /// Adds the rows of `other` at the end.
    pub fn append(&mut self, other: &Self) {
        let start = self.len;
        self.grow(start + other.len);
        self.add_at(start, other);
    }

    /// The last row in the set.
    pub fn last(&self) -> Option<usize> {
        let word = self.words.iter().rposition(|&word| word != 0)?;
        Some(word * 64 + self.words[word].ilog2() as usize)
    }

    /// The rows in the set, in order.
    pub fn iter(&self) -> impl Iterator<Item = usize> + '_ {
        arrow::util::bit_iterator::BitIndexIterator::new(
            bytemuck::cast_slice(&self.words),
            0,
            self.len,
        )
    }

    /// Adds or removes all of `rows`.
    #[inline]
    pub fn fill(&mut self, rows: Range<usize>, value: bool) {
        debug_assert!(rows.is_empty() || rows.end <= self.len);
        let (head, whole, tail) = split(rows);
        self.words[whole].fill(if value { !0 } else { 0 });
        for (word, bits) in spans(head).chain(spans(tail)) {
            self.words[word] = self.words[word] & !bits | if value { bits } else { 0 };
        }
    }

    /// The 64 bits from `row` on.
    #[inline]
    pub fn word_at(&self, row: usize) -> u64 {
        let word = |index| u128::from(self.words.get(index).copied().unwrap_or(0));
        ((word(row / 64) | word(row / 64 + 1) << 64) >> (row % 64)) as u64
    }

    /// Adds the rows that `bits` holds, from `row` on. They must all exist.
    #[inline]
    pub fn add_word(&mut self, row: usize, bits: u64) {
        let wide = u128::from(bits) << (row % 64);
        self.words[row / 64] |= wide as u64;
        if let Some(next) = self.words.get_mut(row / 64 + 1) {
            *next |= (wide >> 64) as u64;
        }
    }

    /// A copy of `rows`, which may reach past the end.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        let (count, shift) = (rows.len().div_ceil(64), rows.start as u32 % 64);
        let from = self.words.get(rows.start / 64..).unwrap_or_default();
        let mut words = from[..count.min(from.len())].to_vec();
        if shift > 0 {
            words.iter_mut().for_each(|word| *word >>= shift);
            for (word, next) in words.iter_mut().zip(from.iter().skip(1)) {
                *word |= next << (64 - shift);
            }
        }
        Self::from_words(words, rows.len())
    }

    /// Adds the rows of `other`, whose first is `row` here. They must all exist.
    pub fn add_at(&mut self, row: usize, other: &Self) {
        for (index, &bits) in other.words.iter().enumerate() {
            if bits != 0 {
                self.add_word(row + index * 64, bits);
            }
        }
    }

    /// Keeps the rows that `other` has too.
    pub fn intersect(&mut self, other: &Self) {
        self.combine(other, |own, other| own & other);
    }

    /// Adds the rows of `other`.
    pub fn union(&mut self, other: &Self) {
        self.combine(other, |own, other| own | other);
    }

    /// Removes the rows of `other`.
    pub fn subtract(&mut self, other: &Self) {
        self.combine(other, |own, other| own & !other);
    }

    fn combine(&mut self, other: &Self, combine: impl Fn(u64, u64) -> u64) {
        assert_eq!(self.len, other.len);
        for (own, &other) in self.words.iter_mut().zip(&other.words) {
            *own = combine(*own, other);
        }
    }

    /// Keeps the nth row of the set if `passed` has `n`.
    pub fn retain(&mut self, passed: &Self) {
        super::cpu::simd::deposit(passed, &mut self.words);
    }

    /// One bit for each row of `rows`: whether this set has it. It undoes [`retain`](Self::retain).
    pub fn among(&self, rows: &Self) -> Self {
        let mut packed = Self::filled(rows.count(), false);
        super::cpu::simd::extract(&self.words, &rows.words, &mut packed);
        packed
    }

    /// Appends `base + row` to `out` for the next `limit` rows of the set from `*next` on, or for
    /// all that remain, and moves `*next` past them.
    pub fn positions(&self, next: &mut usize, limit: usize, base: u32, out: &mut Vec<u32>) {
        *next = super::cpu::simd::positions(&self.words, *next, limit, base, out).min(self.len);
    }

    /// Removes all but the first `count` rows of the set, and returns those removed.
    pub fn split_off(&mut self, count: usize) -> Self {
        let mut rest = self.clone();
        let cut = self.nth_from(0, count).unwrap_or(self.len);
        self.fill(cut..self.len, false);
        rest.fill(0..cut, false);
        rest
    }
}

/// The rows before the whole words that `rows` cover, those words, and the rows after them.
#[inline]
fn split(rows: Range<usize>) -> (Range<usize>, Range<usize>, Range<usize>) {
    let whole = rows.start.div_ceil(64)..rows.end / 64;
    if whole.is_empty() {
        return (rows, 0..0, 0..0);
    }
    (rows.start..whole.start * 64, whole.clone(), whole.end * 64..rows.end)
}

/// The words that `rows` touch, each with the bits touched.
#[inline]
fn spans(rows: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    let end = if rows.is_empty() { 0 } else { rows.end.div_ceil(64) };
    (rows.start / 64..end).map(move |word| {
        let below = low_bits(rows.start.saturating_sub(word * 64));
        (word, low_bits((rows.end - word * 64).min(64)) & !below)
    })
}
