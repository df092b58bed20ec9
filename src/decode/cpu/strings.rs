//! Located byte arrays, and Arrow views of them.

use std::ops::Range;
use std::sync::Arc;

use arrow::buffer::{Buffer, MutableBuffer};
use bytes::Bytes;

use super::simd::{self, vectorized};
use super::{Picks, walk};
use crate::decode::{Fault, RowMask};

/// The longest value that a view holds itself.
const INLINE: usize = 12;

/// Byte arrays in one buffer of less than 2 GiB.
#[derive(Clone, Debug)]
pub struct Strings {
    data: Bytes,
    /// Value `i` runs from `gap` past `offsets[i]` to `offsets[i + 1]`.
    offsets: Arc<Vec<u32>>,
    gap: usize,
}

impl Strings {
    /// Locates the first `count` values of a `PLAIN` page.
    pub fn walk(data: Bytes, count: usize) -> Result<Self, Fault> {
        if count > data.len() / 4 {
            return Err(Fault::TRUNCATED);
        }
        let offsets = walk::offsets(&data, count);
        let end = offsets[count] as usize;
        if end > data.len() {
            return Err(Fault::TRUNCATED);
        }
        Ok(Self { data: data.slice(..end), offsets: Arc::new(offsets), gap: 4 })
    }

    /// Values with nothing between them. `offsets` ascend from 0, within `data`.
    pub fn adjoining(data: Bytes, offsets: Vec<u32>) -> Self {
        Self {
            data: data.slice(..offsets[offsets.len() - 1] as usize),
            offsets: Arc::new(offsets),
            gap: 0,
        }
    }

    /// The buffer, up to the last value's end.
    pub fn data(&self) -> &Bytes {
        &self.data
    }

    /// Where a value is in the buffer.
    #[inline(always)]
    pub fn range(&self, index: usize) -> Range<usize> {
        self.offsets[index] as usize + self.gap..self.offsets[index + 1] as usize
    }

    /// One value.
    #[inline(always)]
    pub fn get(&self, index: usize) -> &[u8] {
        &self.data[self.range(index)]
    }

    /// Those of the `wanted` values that have `len` bytes.
    pub fn with_len(&self, len: usize, wanted: &RowMask) -> RowMask {
        let stride = u32::try_from(len + self.gap).unwrap_or(u32::MAX);
        let mut words = wanted.words().to_vec();
        vectorized(
            #[inline(always)]
            |isa| {
                for (index, word) in words.iter_mut().enumerate().filter(|(_, word)| **word != 0) {
                    let (offsets, mut strides) = (&self.offsets[index * 64..], [0; 64]);
                    for (own, (start, end)) in
                        strides.iter_mut().zip(offsets.iter().zip(&offsets[1..]))
                    {
                        *own = end - start;
                    }
                    *word &= isa.test_word(&strides, |own| own == stride);
                }
            },
        );
        RowMask::from_words(words, wanted.len())
    }

    /// The first value from `from` on that ends after byte `offset` of the buffer.
    pub fn index_at(&self, offset: usize, from: usize) -> usize {
        let ends = &self.offsets[from + 1..];
        let before = |&end: &u32| end as usize <= offset;
        match ends.iter().take(8).position(|end| !before(end)) {
            Some(near) => from + near,
            None => from + ends.partition_point(before),
        }
    }

    /// A copy of some values, which frees the rest.
    pub fn subset(&self, picks: &Picks) -> Self {
        let mut data = Vec::new();
        let mut offsets = Vec::with_capacity(picks.len() + 1);
        offsets.push(0);
        picks.for_each(|index| {
            data.extend_from_slice(self.get(index));
            offsets.push(data.len() as u32);
        });
        Self::adjoining(data.into(), offsets)
    }

    /// Appends a view of each of `picks`, and what they point into to `buffers`.
    pub fn append_views(
        &self,
        picks: &Picks,
        utf8: bool,
        views: &mut MutableBuffer,
        buffers: &mut Vec<Buffer>,
    ) -> Result<(), Fault> {
        let span = picks.span();
        if picks.len() * 8 < span.len() {
            // Few values should not keep a whole page alive.
            let mut start = 0;
            while start < picks.len() {
                // Codes can repeat a long value, and a buffer must stay under 2 GiB.
                let most = (i32::MAX as usize / self.data.len().max(1)).max(1);
                let part = picks.part(start..picks.len().min(start + most));
                let copy = self.subset(&part);
                copy.append_views(&Picks::Range(0..part.len()), utf8, views, buffers)?;
                start += most;
            }
            return Ok(());
        }
        let bytes = self.offsets[span.start] as usize..self.offsets[span.end] as usize;
        if utf8 {
            self.check_utf8(picks, &self.data[bytes.clone()], bytes.start)?;
        }
        let location = (buffers.len() as u64).wrapping_sub((bytes.start as u64) << 32);
        let longest = vectorized(
            #[inline(always)]
            |_| {
                let (data, gap, offsets) = (&*self.data, self.gap, &self.offsets[..]);
                let mut maker = ViewMaker { data, gap, location, longest: 0 };
                match *picks {
                    Picks::Range(ref range) => {
                        let mut start = offsets[range.start];
                        simd::append(views, &offsets[range.start + 1..=range.end], |&end| {
                            maker.view(std::mem::replace(&mut start, end), end)
                        });
                    }
                    Picks::At(indices, base) => simd::append(views, indices, |&index| {
                        let index = (index - base) as usize;
                        maker.view(offsets[index], offsets[index + 1])
                    }),
                }
                maker.longest
            },
        );
        if longest > INLINE {
            buffers.push(self.data.slice(bytes).into());
        }
        Ok(())
    }

    /// `text` is the part of the buffer from `start` on that holds all of `picks`.
    fn check_utf8(&self, picks: &Picks, text: &[u8], start: usize) -> Result<(), Fault> {
        if text.is_ascii() {
            return Ok(());
        }
        // A length of 128 or more is itself likely to spoil the whole, which proves nothing.
        let whole = simdutf8::basic::from_utf8(text).ok();
        let mut valid = true;
        picks.for_each(|index| {
            let range = self.range(index);
            let within = range.start - start..range.end - start;
            valid &= whole.is_some_and(|whole| whole.get(within).is_some())
                || simdutf8::basic::from_utf8(&self.data[range]).is_ok();
        });
        valid.then_some(()).ok_or(Fault::BAD_UTF8)
    }
}

struct ViewMaker<'a> {
    data: &'a [u8],
    gap: usize,
    /// The upper half of a view of the buffer's first byte.
    location: u64,
    longest: usize,
}

impl ViewMaker<'_> {
    /// Makes both forms of a view and picks one, since lengths are too mixed to predict.
    #[inline(always)]
    fn view(&mut self, start: u32, end: u32) -> u128 {
        let start = start as usize + self.gap;
        let len = end as usize - start;
        self.longest = self.longest.max(len);
        let text = u128::from_le_bytes(simd::load(self.data, start)) << 32 & KEEP[len.min(INLINE)];
        let far = self.location.wrapping_add((start as u64) << 32);
        let high = std::hint::select_unpredictable(len <= INLINE, (text >> 64) as u64, far);
        u128::from(text as u64 | len as u64) | u128::from(high) << 64
    }
}

/// For each length, the bits of a view that hold text.
static KEEP: [u128; INLINE + 1] = {
    let mut masks = [0; INLINE + 1];
    let mut len = 0;
    while len <= INLINE {
        masks[len] = ((1 << (8 * len)) - 1) << 32;
        len += 1;
    }
    masks
};
