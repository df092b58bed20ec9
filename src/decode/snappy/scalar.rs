//! One tag at a time, on any processor.

use super::{CORRUPT, Fault};

/// The most bytes that a copy makes.
pub(super) const MAX_COPY: usize = 64;

/// A boundary between tags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Cursor {
    /// Bytes of tags before it.
    pub input: usize,
    /// Bytes that those stand for.
    pub output: usize,
}

/// One element of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tag {
    /// The tag's own last `len` bytes.
    Literal { len: usize },
    /// `len` bytes that each repeat the one `offset` before it. The offset is not checked.
    Copy { len: usize, offset: usize },
}

impl Tag {
    /// Returns the tag at `at` and its end, which is within `src`.
    #[inline(always)]
    pub fn read(src: &[u8], at: usize) -> Result<(Self, usize), Fault> {
        let (&first, rest) = src.get(at..).and_then(<[u8]>::split_first).ok_or(CORRUPT)?;
        let word = match rest.first_chunk() {
            Some(&word) => u32::from_le_bytes(word) as usize,
            None => rest.iter().rfold(0, |word, &byte| word << 8 | usize::from(byte)),
        };
        let high = usize::from(first >> 2);
        let copy = |len, offset| Self::Copy { len, offset };
        let (tag, size) = match first & 3 {
            0 if high < 60 => (Self::Literal { len: high + 1 }, high + 1),
            0 => {
                let len = (word & (u32::MAX >> (8 * (63 - high))) as usize).saturating_add(1);
                (Self::Literal { len }, len.saturating_add(high - 59))
            }
            1 => (copy(4 + (high & 7), high >> 3 << 8 | word & 0xff), 1),
            2 => (copy(high + 1, word & 0xffff), 2),
            _ => (copy(high + 1, word), 4),
        };
        if size > rest.len() {
            return Err(CORRUPT);
        }
        Ok((tag, at + 1 + size))
    }

    /// Bytes that the tag stands for.
    pub fn len(self) -> usize {
        let (Self::Literal { len } | Self::Copy { len, .. }) = self;
        len
    }
}

/// Decodes from `at` to the first boundary at or after `want` bytes of output, and returns it.
/// What does not fit in `out`, which holds at least `want` bytes, is dropped.
pub(super) fn run(
    src: &[u8],
    out: &mut [u8],
    mut at: Cursor,
    want: usize,
) -> Result<Cursor, Fault> {
    loop {
        at = run_short(src, out, at, want)?;
        if at.output >= want {
            return Ok(at);
        }
        let (tag, input) = Tag::read(src, at.input)?;
        let output = at.output.checked_add(tag.len()).ok_or(CORRUPT)?;
        let kept = at.output..output.min(out.len());
        match tag {
            Tag::Literal { len } => {
                let literal = &src[input - len..][..kept.len()];
                out[kept].copy_from_slice(literal);
            }
            Tag::Copy { offset, .. } if offset == 0 || offset > at.output => return Err(CORRUPT),
            Tag::Copy { offset, .. } => kept.for_each(|to| out[to] = out[to - offset]),
        }
        at = Cursor { input, output };
    }
}

/// Walks from `at` to the first boundary at or after `until` bytes of output or `input_end` bytes
/// of input, and returns it. Offsets are not checked.
pub(super) fn skim(
    src: &[u8],
    mut at: Cursor,
    until: usize,
    input_end: usize,
) -> Result<Cursor, Fault> {
    while at.output < until && at.input < input_end {
        let (len, size) = match src.get(at.input..at.input + MAX_COPY) {
            Some(&[first, ..]) if first & 3 != 0 => {
                (COPIES[usize::from(first)].0.into(), copy_size(first.into()))
            }
            Some(&[first, ..]) if first >> 2 < 60 => {
                (usize::from(first >> 2) + 1, usize::from(first >> 2) + 2)
            }
            _ => Tag::read(src, at.input).map(|(tag, end)| (tag.len(), end - at.input))?,
        };
        at.input += size;
        at.output = at.output.checked_add(len).ok_or(CORRUPT)?;
    }
    Ok(at)
}

/// The bytes that a copy takes, by its first.
#[inline(always)]
fn copy_size(first: usize) -> usize {
    if first & 3 == 3 { 5 } else { 1 + (first & 3) }
}

/// For a copy's first byte: its length, the offset bits that it holds, and a mask of the rest.
static COPIES: [(u8, u16, u32); 256] = {
    let mut table = [(0, 0, 0); 256];
    let mut first = 0;
    while first < 256 {
        let high = first as u8 >> 2;
        table[first] = match first & 3 {
            1 => (4 + (high & 7), (high as u16 >> 3) << 8, 0xff),
            2 => (high + 1, 0, 0xffff),
            _ => (high + 1, 0, u32::MAX),
        };
        first += 1;
    }
    table
};

/// Like [`run`], but stops at a long literal or near the end of either buffer, so that it can
/// move whole words and let them overshoot.
#[inline(always)]
fn run_short(src: &[u8], out: &mut [u8], at: Cursor, want: usize) -> Result<Cursor, Fault> {
    let Cursor { mut input, mut output } = at;
    let input_end = src.len().saturating_sub(MAX_COPY);
    let output_end = want.min(out.len().saturating_sub(MAX_COPY + 16));
    while input < input_end && output < output_end {
        // SAFETY: more than `MAX_COPY` bytes follow `input`.
        let bytes = unsafe { &*src.as_ptr().add(input).cast::<[u8; 1 + MAX_COPY]>() };
        let first = usize::from(bytes[0]);
        if first & 3 == 0 {
            let len = (first >> 2) + 1;
            // SAFETY: more than `MAX_COPY` bytes follow `output`.
            let to = unsafe { &mut *out.as_mut_ptr().add(output).cast::<[u8; MAX_COPY]>() };
            to[..16].copy_from_slice(&bytes[1..17]);
            if len > 16 {
                if len > 60 {
                    break;
                }
                to[16..].copy_from_slice(&bytes[17..]);
            }
            input += 1 + len;
            output += len;
        } else {
            let (len, high, mask) = COPIES[first];
            let word = u32::from_le_bytes([bytes[1], bytes[2], bytes[3], bytes[4]]);
            let offset = (word & mask | u32::from(high)) as usize;
            if offset.wrapping_sub(1) >= output {
                return Err(CORRUPT);
            }
            // SAFETY: the offset is in `1..=output`, and `MAX_COPY + 16` bytes follow `output`.
            unsafe { repeat(out.as_mut_ptr().add(output), offset, len.into()) };
            input += copy_size(first);
            output += usize::from(len);
        }
    }
    Ok(Cursor { input, output })
}

/// Makes a copy of at most [`MAX_COPY`] bytes.
///
/// # Safety
/// `offset` is not zero, and `to - offset..to + MAX_COPY + 16` may be read and written.
#[inline(always)]
unsafe fn repeat(to: *mut u8, offset: usize, len: usize) {
    // SAFETY: each access is of at most 16 bytes, and starts from `to - offset` to `to + MAX_COPY`.
    unsafe {
        let from = to.sub(offset);
        if offset >= len && len <= 16 {
            if offset <= 32 && len <= 8 {
                // A wider load would wait for the latest stores.
                from.copy_to(to, 8);
            } else {
                from.copy_to(to, 16);
            }
        } else if offset >= 16 {
            for at in (0..MAX_COPY).step_by(16) {
                from.add(at).copy_to(to.add(at), 16);
            }
        } else if offset > 8 {
            let period = from.cast::<[u8; 16]>().read();
            let mut at = 0;
            while at < len {
                to.add(at).cast::<[u8; 16]>().write(period);
                at += offset;
            }
        } else {
            // Spread the period over a word, since loading bytes that were just stored stalls.
            const SPREAD: [(u64, usize); 8] = [
                (0x0101_0101_0101_0101, 8),
                (0x0001_0001_0001_0001, 8),
                (0x0001_0000_0100_0001, 6),
                (1 << 32 | 1, 8),
                (1, 5),
                (1, 6),
                (1, 7),
                (1, 8),
            ];
            let (factor, step) = SPREAD[(offset - 1) % 8];
            let period =
                u64::from_le_bytes(from.cast::<[u8; 8]>().read()) & u64::MAX >> (64 - 8 * offset);
            let word = period.wrapping_mul(factor).to_le_bytes();
            for at in 0..8 {
                to.add(at * step).cast::<[u8; 8]>().write(word);
            }
            for at in (8 * step..len).step_by(step) {
                to.add(at).cast::<[u8; 8]>().write(word);
            }
        }
    }
}
