//! A few values from a stream, without making most of its output.
//!
//! The usual compressors start afresh every 64 KiB, so the stream is taken a block at a time.
//! Only the wanted part of a block is decompressed, and the rest is skimmed to find the next one.
//! A stream whose blocks turn out to depend on each other is decompressed from its start.
//!
//! Tracing single values back through their copies does not pay: in a page of random integers a
//! value is about a hundred copies from its literals, which costs as much as the block does.

use std::ops::Range;

use super::scalar::Cursor;
use super::{CORRUPT, Fault, Path, capacity, first_tag};
use crate::decode::PooledBuffer;

pub(super) const BLOCK: usize = 64 << 10;

/// See [`super::extract()`].
pub(super) fn extract(
    path: Path,
    src: &[u8],
    len: usize,
    base: usize,
    width: usize,
    indices: &[u32],
    out: &mut [u8],
) -> Result<(), Fault> {
    let tags = &src[first_tag(src, len)?..];
    if !indices.is_sorted_by(|a, b| a < b) || indices.len().saturating_mul(width) > out.len() {
        return Err(Fault("values to extract are out of order or have no room"));
    }
    let Some(&last) = indices.last().filter(|_| width > 0) else {
        return Ok(());
    };
    let end = (last as usize)
        .checked_add(1)
        .and_then(|count| count.checked_mul(width)?.checked_add(base));
    let end = end.filter(|&end| end <= len).ok_or(Fault::TRUNCATED)?;
    let wanted = WantedValues { base, width, indices, end };
    if by_blocks(path, tags, len, &wanted, out).is_err() {
        let mut plain = PooledBuffer::try_new(capacity(len, end))?;
        path.decompress(src, plain.as_mut(), len, end)?;
        for (from, to) in wanted.pieces(0..end) {
            out[to].copy_from_slice(&plain.as_ref()[from]);
        }
    }
    Ok(())
}

/// Ascending values of at least one byte, the last of which ends at `end`.
struct WantedValues<'a> {
    base: usize,
    width: usize,
    indices: &'a [u32],
    end: usize,
}

impl WantedValues<'_> {
    /// The part in `block` of each value that has one: its place there, and in the result.
    fn pieces(
        &self,
        block: Range<usize>,
    ) -> impl DoubleEndedIterator<Item = (Range<usize>, Range<usize>)> + Clone {
        let start_of = |index: u32| self.base + index as usize * self.width;
        let first =
            self.indices.partition_point(|&index| start_of(index) + self.width <= block.start);
        let end = self.indices.partition_point(|&index| start_of(index) < block.end);
        (first..end).map(move |value| {
            let start = start_of(self.indices[value]);
            let kept = start.max(block.start)..(start + self.width).min(block.end);
            let to = value * self.width + (kept.start - start);
            (kept.start - block.start..kept.end - block.start, to..to + kept.len())
        })
    }
}

/// Fails if the stream is damaged, or if the wanted blocks do not stand alone.
fn by_blocks(
    path: Path,
    mut tags: &[u8],
    len: usize,
    wanted: &WantedValues,
    out: &mut [u8],
) -> Result<(), Fault> {
    let mut buffer = PooledBuffer::try_new(capacity(BLOCK, BLOCK))?;
    let plain = buffer.as_mut();
    for start in (0..wanted.end).step_by(BLOCK) {
        let pieces = wanted.pieces(start..start.saturating_add(BLOCK));
        let mut at = Cursor::default();
        if let Some((last, _)) = pieces.clone().next_back() {
            at = path.fill(tags, plain, last.end)?;
            pieces.for_each(|(from, to)| out[to].copy_from_slice(&plain[from]));
        }
        if wanted.end - start > BLOCK {
            at = path.skim(tags, at, BLOCK)?;
        }
        tags = &tags[at.input..];
        let left = len - start;
        if at.output > left.min(BLOCK) || at.output == left && !tags.is_empty() {
            return Err(CORRUPT);
        }
    }
    Ok(())
}
