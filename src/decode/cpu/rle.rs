//! The RLE and bit-packing hybrid, which holds levels, dictionary codes and booleans.

use bytes::Bytes;

use super::Picks;
use super::simd::{self, Isa, widest};
use crate::decode::mask::low_bits;
use crate::decode::thrift::Compact;
use crate::decode::{Fault, RowMask};

/// How far past the values asked for a decode may write. It writes this many at a time, so that most
/// short runs take one step: a wrong guess at the end of a loop costs more than the needless values.
pub const SLACK: usize = 64;
/// Values decoded at a time, so that they stay in the first-level cache.
const BLOCK: usize = 2048;
/// With one value wanted in this many, unpacking them all beats picking.
const DENSE: usize = 8;
/// How many bytes ahead of a pick its input is fetched. It was read a whole pass earlier.
const AHEAD: usize = 2048;

#[derive(Clone, Copy, Debug)]
enum Run {
    Repeated(u32),
    /// The offset of the first value's byte.
    Packed(usize),
}

/// A cursor over runs. It only moves forward.
#[derive(Clone, Debug)]
pub struct Runs {
    data: Bytes,
    width: usize,
    at: Position,
}

#[derive(Clone, Copy, Debug)]
struct Position {
    run: Run,
    /// The indices of the run's values.
    start: usize,
    end: usize,
    next_header: usize,
}

impl Position {
    /// Moves to the run that holds `index`.
    #[inline(always)]
    fn seek(&mut self, data: &[u8], width: usize, index: usize) -> Result<(), Fault> {
        while index >= self.end {
            let mut input = Compact(&data[self.next_header..]);
            let header = input.varint()?;
            let count = (header >> 1).min(u32::MAX.into()) as usize;
            let offset = data.len() - input.0.len();
            self.start = self.end;
            if header & 1 == 0 {
                let len = input.take(width.div_ceil(8))?.len();
                let value = u64::from_le_bytes(simd::load(data, offset)) & low_bits(len * 8);
                self.run = Run::Repeated(value as u32);
                self.end += count;
                self.next_header = offset + len;
            } else if count * width <= input.0.len() {
                self.run = Run::Packed(offset);
                self.end += count * 8;
                self.next_header = offset + count * width;
            } else {
                // Some writers leave out the padding of the last run.
                self.run = Run::Packed(offset);
                self.end += input.0.len() * 8 / width;
                self.next_header = data.len();
            }
        }
        Ok(())
    }
}

impl Runs {
    /// Runs of values of `width` bits.
    pub fn try_new(data: Bytes, width: u8) -> Result<Self, Fault> {
        if width > 32 {
            return Err(Fault("dictionary codes are wider than 32 bits"));
        }
        let at = Position {
            run: Run::Repeated(0),
            start: 0,
            end: if width == 0 { usize::MAX } else { 0 },
            next_header: 0,
        };
        let width = width.into();
        Ok(Self { data, width, at })
    }

    /// Runs of levels up to `max`, which is not zero.
    pub fn of_levels(data: Bytes, max: u8) -> Result<Self, Fault> {
        Self::try_new(data, max.ilog2() as u8 + 1)
    }

    /// For each level below `max`, which of the first `count` values are above it.
    pub fn above_each(mut self, max: u8, count: usize) -> Result<Vec<RowMask>, Fault> {
        if self.width == 1 {
            return Ok(vec![self.bits(count)?]);
        }
        let mut masks = vec![RowMask::filled(count, false); max.into()];
        let (mut done, mut levels) = (0, [0; BLOCK + SLACK]);
        widest(
            #[inline(always)]
            |isa| {
                while done < count {
                    self.at.seek(&self.data, self.width, done)?;
                    let end = self.at.end.min(count);
                    if let (Run::Repeated(level), 256..) = (self.at.run, end - done) {
                        let reached = masks.get_mut(..level as usize).ok_or(Fault::BAD_LEVEL)?;
                        reached.iter_mut().for_each(|mask| mask.fill(done..end, true));
                        done = end;
                        continue;
                    }
                    let len = (count - done).min(BLOCK);
                    self.decode(isa, done, len, &mut levels)?;
                    check_codes(&levels[..len], usize::from(max) + 1).or(Err(Fault::BAD_LEVEL))?;
                    for (below, mask) in (0..).zip(&mut masks) {
                        for (index, levels) in levels[..len].chunks(64).enumerate() {
                            mask.add_word(
                                done + index * 64,
                                isa.test_word(levels, |own| own > below),
                            );
                        }
                    }
                    done += len;
                }
                Ok(())
            },
        )?;
        Ok(masks)
    }

    /// Decodes `count` values from `from` on. `out` has [`SLACK`] more slots.
    #[inline(always)]
    fn decode(
        &mut self,
        isa: Isa,
        from: usize,
        count: usize,
        out: &mut [u32],
    ) -> Result<(), Fault> {
        let (data, width, mut at) = (&*self.data, self.width, self.at);
        let mut done = 0;
        while done < count {
            let index = from + done;
            at.seek(data, width, index)?;
            let mut len = (at.end - index).min(count - done);
            let out = &mut out[done..];
            let within = index - at.start;
            match at.run {
                Run::Repeated(value) => {
                    out.as_chunks_mut().0[..len.div_ceil(SLACK)].fill([value; SLACK]);
                }
                Run::Packed(offset) if within.is_multiple_of(8) => {
                    let groups = out[..len.next_multiple_of(SLACK)].as_chunks_mut().0;
                    isa.unpack(&data[offset + within / 8 * width..], width, groups);
                }
                Run::Packed(offset) => {
                    len = len.min(8 - within % 8);
                    for (i, out) in out[..len].iter_mut().enumerate() {
                        *out = simd::unpack_one(&data[offset..], width, within + i);
                    }
                }
            }
            done += len;
        }
        self.at = at;
        Ok(())
    }

    /// Decodes only the values at the ascending `indices`, less `base`.
    #[inline(always)]
    fn pick(&mut self, indices: &[u32], base: u32, out: &mut [u32]) -> Result<(), Fault> {
        let (data, width, mut at) = (&*self.data, self.width, self.at);
        let (mask, out) = (low_bits(width), &mut out[..indices.len()]);
        let mut done = 0;
        while let Some(&first) = indices.get(done) {
            at.seek(data, width, (first - base) as usize)?;
            let end = at.end.saturating_add(base as usize);
            let within = indices[done..].iter().take_while(|&&index| (index as usize) < end);
            let slots = within.zip(&mut out[done..]);
            done += match at.run {
                Run::Repeated(value) => slots.map(|(_, out)| *out = value).count(),
                Run::Packed(offset) => {
                    let origin = (offset * 8).wrapping_sub((at.start + base as usize) * width);
                    let unpack = |(&index, out): (&u32, &mut u32)| {
                        let bit = origin.wrapping_add(index as usize * width);
                        simd::prefetch(data, bit / 8 + AHEAD);
                        let word = u64::from_le_bytes(simd::load(data, bit / 8));
                        *out = (word >> (bit % 8) & mask) as u32;
                    };
                    slots.map(unpack).count()
                }
            };
        }
        self.at = at;
        Ok(())
    }

    /// Decodes the values at ascending `picks`. `out` has [`SLACK`] more slots.
    pub fn take(&mut self, picks: &Picks, out: &mut [u32]) -> Result<(), Fault> {
        widest(
            #[inline(always)]
            |isa| match *picks {
                Picks::Range(ref range) => self.decode(isa, range.start, range.len(), out),
                Picks::At(indices, base) => {
                    let (mut rest, mut out, mut block) = (indices, out, None);
                    while let Some(&first) = rest.first() {
                        let near = &rest[..rest.len().min(BLOCK)];
                        let count = near.partition_point(|&index| index - first < BLOCK as u32);
                        let span = (near[count - 1] - first) as usize + 1;
                        let is_dense = count >= 32 && count * DENSE >= span;
                        let count = if is_dense { count } else { rest.len().min(256) };
                        let (indices, own);
                        (indices, rest) = rest.split_at(count);
                        (own, out) = out.split_at_mut(count);
                        if !is_dense {
                            self.pick(indices, base, own)?;
                            continue;
                        }
                        let block = match &mut block {
                            Some(block) => block,
                            none => none.insert([0; BLOCK + SLACK]),
                        };
                        self.decode(isa, (first - base) as usize, span, block)?;
                        simd::pick(block, indices, first, own);
                    }
                    Ok(())
                }
            },
        )
    }

    /// Keeps the values in `wanted` whose code is in `passing`, which has a bit for each entry.
    pub fn test(mut self, passing: &RowMask, wanted: &RowMask) -> Result<RowMask, Fault> {
        let mut words = wanted.words().to_vec();
        let end = wanted.last().map_or(0, |last| last + 1);
        let mut codes = [0; BLOCK + SLACK];
        let mut indices = Vec::new();
        widest(
            #[inline(always)]
            |isa| {
                for (block, words) in words.chunks_mut(BLOCK / 64).enumerate() {
                    let first = block * BLOCK;
                    let count: usize = words.iter().map(|word| word.count_ones() as usize).sum();
                    if count == 0 {
                        continue;
                    }
                    let len = (end - first).min(BLOCK);
                    if count * DENSE * 2 < len {
                        indices.clear();
                        simd::positions(words, 0, BLOCK, first as u32, &mut indices);
                        self.pick(&indices, 0, &mut codes)?;
                        check_codes(&codes[..count], passing.len())?;
                        for (&index, &code) in indices.iter().zip(&codes) {
                            let fails = u64::from(!passing.get(code as usize));
                            words[(index as usize - first) / 64] ^= fails << (index % 64);
                        }
                        continue;
                    }
                    self.decode(isa, first, len, &mut codes)?;
                    check_codes(&codes[..len], passing.len())?;
                    isa.keep_members(&codes.as_chunks().0[..len.div_ceil(64)], passing, words);
                }
                Ok(())
            },
        )?;
        Ok(RowMask::from_words(words, wanted.len()))
    }

    /// Which of the first `count` values are at least `least`, or `None` if all are.
    /// A value above `max` is an error.
    pub fn at_least(mut self, least: u8, max: u8, count: usize) -> Result<Option<RowMask>, Fault> {
        let (least, max) = (u32::from(least), u32::from(max));
        if count == 0 {
            return Ok(None);
        }
        self.at.seek(&self.data, self.width, 0)?;
        if matches!(self.at.run, Run::Repeated(value) if (least..=max).contains(&value))
            && self.at.end >= count
        {
            return Ok(None);
        }
        let bits = if self.width == 1 && least == 1 {
            self.bits(count)?
        } else {
            let mut bits = RowMask::filled(count, false);
            let mut levels = [0; BLOCK + SLACK];
            widest(
                #[inline(always)]
                |isa| {
                    for first in (0..count).step_by(BLOCK) {
                        let len = (count - first).min(BLOCK);
                        self.decode(isa, first, len, &mut levels)?;
                        check_codes(&levels[..len], max as usize + 1).or(Err(Fault::BAD_LEVEL))?;
                        for (index, levels) in levels[..len].chunks(64).enumerate() {
                            let word = isa.test_word(levels, |level| level >= least);
                            bits.add_word(first + index * 64, word);
                        }
                    }
                    Ok(())
                },
            )?;
            bits
        };
        Ok((bits.count() < count).then_some(bits))
    }

    /// The first `count` of these values, which have one bit each. It marks the zeros, so that the
    /// runs between a column's NULLs take no work.
    fn bits(&mut self, count: usize) -> Result<RowMask, Fault> {
        let mut zeros = RowMask::filled(count, false);
        let mut done = 0;
        while done < count {
            self.at.seek(&self.data, 1, done)?;
            let end = self.at.end.min(count);
            match self.at.run {
                Run::Repeated(1) => {}
                Run::Repeated(0) if end - done <= 64 => zeros.add_word(done, low_bits(end - done)),
                Run::Repeated(0) => zeros.fill(done..end, true),
                Run::Repeated(_) => return Err(Fault::BAD_LEVEL),
                Run::Packed(offset) => {
                    for row in (done..end).step_by(64) {
                        let word = simd::load(&self.data, offset + (row - done) / 8);
                        let word = !u64::from_le_bytes(word) & low_bits((end - row).min(64));
                        zeros.add_word(row, word);
                    }
                }
            }
            done = end;
        }
        Ok(zeros.complement())
    }
}

/// Fails unless every code is below `entries`.
#[inline(always)]
pub fn check_codes(codes: &[u32], entries: usize) -> Result<(), Fault> {
    let highest = codes.iter().fold(0, |highest, &code| code.max(highest));
    if highest as usize >= entries && !codes.is_empty() {
        return Err(Fault::BAD_CODE);
    }
    Ok(())
}
