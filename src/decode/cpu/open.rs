//! Decompresses as little of a page as its wanted rows need, and locates their values.

use std::sync::Arc;

use bytes::Bytes;

use super::plain::Plain;
use super::rle::Runs;
use super::simd::{self, vectorized};
use super::strings::Strings;
use super::{Picks, delta};
use crate::decode::mask::low_bits;
use crate::decode::{Codec, Column, Encoding, Fault, Page, PageKind, Physical, RowMask, snappy};

/// A set of rows that also tells how many of them precede any row.
#[derive(Debug)]
pub struct Ranked {
    pub rows: RowMask,
    before_word: Vec<u32>,
}

impl Ranked {
    fn new(rows: RowMask) -> Arc<Self> {
        let mut before_word = vec![0; rows.words().len() + 1];
        vectorized(
            #[inline(always)]
            |_| {
                for (index, word) in rows.words().iter().enumerate() {
                    before_word[index + 1] = before_word[index] + word.count_ones();
                }
            },
        );
        Arc::new(Self { rows, before_word })
    }

    /// How many rows of the set precede `row`, and 1 if that is itself in the set.
    #[inline(always)]
    pub fn rank_and_bit(&self, row: usize) -> (u32, u64) {
        let word = self.rows.words()[row / 64];
        let before = (word & ((1 << (row % 64)) - 1)).count_ones();
        (self.before_word[row / 64] + before, word >> (row % 64) & 1)
    }

    /// How many rows of the set precede `row`, which may be one past the end.
    #[inline(always)]
    pub fn rank(&self, row: usize) -> usize {
        let word = self.rows.words().get(row / 64).copied().unwrap_or(0);
        (self.before_word[row / 64] + (word & low_bits(row % 64)).count_ones()) as usize
    }
}

/// A data page's values.
#[derive(Clone, Debug)]
pub enum Encoded {
    Codes(Runs),
    Plain(Plain),
}

/// A data page, ready for the rows that it was opened for.
#[derive(Clone, Debug)]
pub struct Opened {
    /// The rows that have a value in `values`; with `None`, all. The other rows that the page
    /// was opened for are null.
    pub stored: Option<Arc<Ranked>>,
    pub values: Encoded,
}

/// A page's payload, decompressed as far as has been needed.
pub struct Body<'a> {
    page: &'a Page,
    plain: Option<Bytes>,
    /// How far to go at least, since going further means starting again.
    expected: usize,
    /// Where a V1 page's definition levels start.
    repetition_end: usize,
}

impl<'a> Body<'a> {
    /// One that expects to be asked only for levels.
    pub fn new(page: &'a Page) -> Self {
        let expected = page.header.values as usize / 4 + SHORT_PREFIX;
        Self { page, plain: None, expected, repetition_end: 0 }
    }

    /// Everything from `start` on that has been decompressed, which reaches `end`.
    fn from(&mut self, start: usize, end: usize) -> Result<Bytes, Fault> {
        if end > self.page.plain_len() {
            return Err(Fault::TRUNCATED);
        }
        let plain = match self.plain.take() {
            Some(plain) if plain.len() >= end => plain,
            _ => self.page.decompress(end.max(self.expected))?,
        };
        Ok(self.plain.insert(plain).slice(start..))
    }

    fn rest(&mut self, start: usize) -> Result<Bytes, Fault> {
        self.from(start, self.page.plain_len().max(start))
    }

    /// The bytes behind the 4-byte length at `start`.
    fn prefixed(&mut self, start: usize) -> Result<Bytes, Fault> {
        let len = u32::from_le_bytes(simd::load(&self.from(start, start + 4)?, 0)) as usize;
        Ok(self.from(start + 4, start + 4 + len)?.slice(..len))
    }

    /// Which of the first `rows` have a definition level of at least `least`, with `None` for
    /// all, and where the values start.
    fn levels(
        &mut self,
        max: u8,
        least: u8,
        rows: usize,
    ) -> Result<(Option<RowMask>, usize), Fault> {
        if max == 0 {
            return Ok((None, 0));
        }
        let (runs, start) = self.definition_runs(max)?;
        Ok((runs.at_least(least, max, rows)?, start))
    }

    fn definition_runs(&mut self, max: u8) -> Result<(Runs, usize), Fault> {
        let (levels, start) = match self.page.header.kind {
            PageKind::V2 { repetition_len, .. } => {
                let levels = &self.page.levels()[repetition_len as usize..];
                (self.page.raw.slice_ref(levels), 0)
            }
            _ => {
                let levels = self.prefixed(self.repetition_end)?;
                (levels.clone(), self.repetition_end + 4 + levels.len())
            }
        };
        Ok((Runs::of_levels(levels, max)?, start))
    }

    /// For each repetition level below `max`, which of the page's levels are above it.
    pub fn repetition(&mut self, max: u8) -> Result<Vec<RowMask>, Fault> {
        let levels = match self.page.header.kind {
            PageKind::V2 { repetition_len, .. } => {
                self.page.raw.slice_ref(&self.page.levels()[..repetition_len as usize])
            }
            _ => self.prefixed(0).inspect(|levels| self.repetition_end = 4 + levels.len())?,
        };
        Runs::of_levels(levels, max)?.above_each(max, self.page.header.values as usize)
    }

    /// After that, the same for its first `count` definition levels, and where the values start.
    pub fn definition(&mut self, max: u8, count: usize) -> Result<(Vec<RowMask>, usize), Fault> {
        let (runs, start) = self.definition_runs(max)?;
        Ok((runs.above_each(max, count)?, start))
    }

    /// The first `count` `PLAIN` values from `start` on.
    fn plain(&mut self, physical: Physical, start: usize, count: usize) -> Result<Plain, Fault> {
        Ok(match physical.width() {
            Some(width) => Plain::Fixed(self.from(start, start + count * width)?, width),
            None if physical == Physical::Boolean => {
                let bytes = self.from(start, start + count.div_ceil(8))?;
                let word = |index| u64::from_le_bytes(simd::load(&bytes, index * 8));
                let words = (0..count.div_ceil(64)).map(word).collect();
                Plain::Bits(RowMask::from_words(words, count))
            }
            None => Plain::Strings(match Strings::walk(self.from(start, start)?, count) {
                Err(Fault::TRUNCATED) => Strings::walk(self.rest(start)?, count),
                walked => walked,
            }?),
        })
    }
}

/// Enough for the levels of a page without nulls.
const SHORT_PREFIX: usize = 64;

/// How much of a `PLAIN` page likely holds its first `count` values and its levels.
fn expected_len(page: &Page, count: usize) -> usize {
    let (len, values) = (page.plain_len(), page.header.values.max(1) as usize);
    len * count / values + len / 32 + values / 8 + SHORT_PREFIX
}

/// The width of a page's values, if resolving just `count` of them beats decompressing `want` bytes.
fn extractable(page: &Page, physical: Physical, count: usize, want: usize) -> Option<usize> {
    physical.width().filter(|&width| {
        page.codec == Codec::Snappy
            && page.header.encoding == Encoding::Plain
            && !page.is_kept()
            && snappy::extract_pays(count, width, want.min(page.plain_len()))
            && snappy::literal_start(&page.payload(), page.plain_len()).is_none()
    })
}

fn extract(page: &Page, start: usize, width: usize, indices: &[u32]) -> Result<Plain, Fault> {
    let end = indices.last().map_or(0, |&last| last as usize + 1);
    if start + end * width > page.plain_len() {
        return Err(Fault::TRUNCATED);
    }
    let mut out = vec![0; indices.len() * width];
    if !indices.is_empty() {
        snappy::extract(&page.payload(), page.plain_len(), start, width, indices, &mut out)?;
    }
    Ok(Plain::Fixed(out.into(), width))
}

/// Which of a page's first `rows` have a definition level of at least `least`.
pub fn levels(column: &Column, page: &Page, least: u8, rows: usize) -> Result<RowMask, Fault> {
    let mut body = Body { expected: rows / 8 + SHORT_PREFIX, ..Body::new(page) };
    let (reached, _) = body.levels(column.max_level, least, rows)?;
    Ok(reached.unwrap_or_else(|| RowMask::filled(rows, true)))
}

/// Opens a data page for the `wanted` rows, the last of which ends the mask.
pub fn data_page(column: &Column, page: &Page, wanted: &RowMask) -> Result<Opened, Fault> {
    let mut body = Body::new(page);
    body.expect(column, wanted);
    let (valid, start) = body.levels(column.max_level, column.max_level, wanted.len())?;
    body.values(column, start, valid, wanted)
}

impl Body<'_> {
    /// Prepares to decompress what the `wanted` levels need. Returns their values' width if it is
    /// best to extract just those.
    fn expect(&mut self, column: &Column, wanted: &RowMask) -> Option<usize> {
        let expected = match self.page.header.encoding {
            Encoding::Plain => expected_len(self.page, wanted.len()),
            _ => usize::MAX,
        };
        let sparse_width = extractable(self.page, column.physical, wanted.count(), expected);
        self.expected = sparse_width.map_or(expected, |_| SHORT_PREFIX);
        sparse_width
    }

    /// Locates the values of the `wanted` levels. They begin at `start`, and the `valid` levels have
    /// one, or all do.
    pub fn values(
        mut self,
        column: &Column,
        start: usize,
        valid: Option<RowMask>,
        wanted: &RowMask,
    ) -> Result<Opened, Fault> {
        let (page, sparse_width) = (self.page, self.expect(column, wanted));
        let (physical, encoding, rows) = (column.physical, page.header.encoding, wanted.len());
        let count = valid.as_ref().map_or(rows, RowMask::count);

        let plain = match encoding {
            _ if count == 0 => Plain::Fixed(Bytes::new(), 1),
            _ if let Some(width) = sparse_width => {
                let (mut stored, mut indices) = (wanted.clone(), Vec::new());
                match &valid {
                    Some(valid) => {
                        stored.intersect(valid);
                        wanted.among(valid).positions(&mut 0, rows, 0, &mut indices);
                    }
                    None => wanted.positions(&mut 0, rows, 0, &mut indices),
                }
                return Ok(Opened {
                    stored: Some(Ranked::new(stored)),
                    values: Encoded::Plain(extract(page, start, width, &indices)?),
                });
            }
            Encoding::Dictionary => {
                let data = self.rest(start)?;
                let width = *data.first().ok_or(Fault::TRUNCATED)?;
                return Ok(Opened {
                    stored: valid.map(Ranked::new),
                    values: Encoded::Codes(Runs::try_new(data.slice(1..), width)?),
                });
            }
            Encoding::Plain => self.plain(physical, start, count)?,
            Encoding::Rle => {
                let bits = Runs::try_new(self.prefixed(start)?, 1)?.at_least(1, 1, count)?;
                Plain::Bits(bits.unwrap_or_else(|| RowMask::filled(count, true)))
            }
            _ => decode(physical, encoding, self.rest(start)?, count)?,
        };
        Ok(Opened { stored: valid.map(Ranked::new), values: Encoded::Plain(plain) })
    }
}

/// The first `count` values, in an encoding that must be decoded to reach any.
fn decode(
    physical: Physical,
    encoding: Encoding,
    data: Bytes,
    count: usize,
) -> Result<Plain, Fault> {
    Ok(match (encoding, physical.width()) {
        (Encoding::ByteStreamSplit, Some(width)) => Plain::from_streams(&data, width, count)?,
        (Encoding::DeltaBinaryPacked, Some(width)) => {
            Plain::Fixed(delta::integers(&data, width, count)?, width)
        }
        (Encoding::DeltaLengthByteArray, None) => {
            Plain::Strings(delta::length_byte_array(data, count)?)
        }
        (Encoding::DeltaByteArray, None) => Plain::Strings(delta::byte_array(data, count)?),
        (Encoding::DeltaByteArray, Some(width)) => {
            let strings = delta::byte_array(data, count)?;
            if (0..count).any(|index| strings.range(index).len() != width) {
                return Err(Fault("fixed-length value has another length"));
            }
            Plain::Fixed(strings.data().clone(), width)
        }
        _ => return Err(Fault("encoding does not suit the column's type")),
    })
}

/// A dictionary's first `count` entries. With `keep`, the page keeps all of it decompressed.
pub fn dictionary(column: &Column, page: &Page, count: usize, keep: bool) -> Result<Plain, Fault> {
    let mut body = Body {
        plain: keep.then(|| page.decompress_and_keep()).transpose()?,
        expected: expected_len(page, count),
        ..Body::new(page)
    };
    body.plain(column.physical, 0, count)
}

/// Enough of a dictionary for `codes`, which are in range and are renumbered to suit.
pub fn dictionary_for(column: &Column, page: &Page, codes: &mut [u32]) -> Result<Plain, Fault> {
    let count = Picks::At(codes, 0).span().end;
    let Some(width) = extractable(page, column.physical, codes.len(), expected_len(page, count))
    else {
        return dictionary(column, page, count, false);
    };
    let mut distinct = codes.to_vec();
    distinct.sort_unstable();
    distinct.dedup();
    for code in codes {
        *code = distinct.partition_point(|other| other < code) as u32;
    }
    extract(page, 0, width, &distinct)
}

impl Opened {
    /// Which values the `rows` have. The mask may end before the last value.
    pub fn values_of(&self, rows: &RowMask) -> RowMask {
        match &self.stored {
            Some(stored) => rows.among(&stored.rows.slice(0..rows.len())),
            None => rows.clone(),
        }
    }

    /// The same page holding only the values of `rows`, which frees its decompressed body.
    pub fn narrowed(&self, rows: &RowMask) -> Self {
        let Encoded::Plain(plain) = &self.values else {
            return self.clone();
        };
        let mut indices = Vec::new();
        self.values_of(rows).positions(&mut 0, rows.len(), 0, &mut indices);
        let mut kept = rows.clone();
        if let Some(stored) = &self.stored {
            kept.intersect(&stored.rows.slice(0..rows.len()));
        }
        Self {
            stored: Some(Ranked::new(kept)),
            values: Encoded::Plain(plain.subset(&Picks::At(&indices, 0))),
        }
    }
}
