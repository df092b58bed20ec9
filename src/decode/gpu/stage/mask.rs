//! Launches `kernels/mask.cu`, and packs and unpacks masks on the host in the same way.

use arrow::util::bit_iterator::BitIndexIterator;
use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use super::module;
use crate::Result;
use crate::decode::gpu::memory::Lifetime;
use crate::decode::gpu::queue::{Landing, Queue};
use crate::decode::{RowMask, Slice};

const UNPACK: &str = "mask_unpack";
const PACK: &str = "mask_pack";
module!("mask": UNPACK, PACK);

const SEGMENT_ROWS: usize = 1 << 15;
/// A segment's count and its bits, in whole lines.
const PACKED_STRIDE: usize = SEGMENT_ROWS / 8 + 128;

/// The twin of `Segment` in `kernels/mask.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Segment {
    packed: u64,
    bits: u64,
    rows: u64,
    len: u32,
    count: u32,
    first_row: u32,
    is_bits: u32,
}

const _: () = assert!(size_of::<Segment>() == 40);

/// The first row and the length of each segment of `rows`.
fn segments(rows: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..rows).step_by(SEGMENT_ROWS).map(move |first| (first, SEGMENT_ROWS.min(rows - first)))
}

/// If a segment with `count` of `len` rows is a list: its length, and whether it has the set rows.
fn listed(count: usize, len: usize) -> Option<(usize, bool)> {
    let fewer = count.min(len - count);
    (fewer * 16 < len).then_some((fewer, fewer == count))
}

/// Bytes of a bitmap on the device.
pub fn bits_len(rows: usize) -> usize {
    rows.div_ceil(32) * 4
}

/// The form in which a kernel wants a mask.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unpacked {
    /// One bit a row.
    Bits,
    /// The number of each set row in its row group.
    Rows,
}

/// The masks that the last filter returned, and their bits on the device. They need not go up again.
#[derive(Default)]
pub struct Masks(Vec<(RowMask, u64)>);

impl Masks {
    /// Puts each slice's mask on the device. A full one gets the address zero.
    pub fn unpack<'a>(
        &self,
        queue: &mut Queue,
        slices: impl Iterator<Item = &'a Slice>,
        form: Unpacked,
    ) -> Result<Vec<u64>> {
        let mut jobs = Vec::new();
        // Slices come back in the order that they were filtered in, so each search starts where
        // the last one ended.
        let mut next = 0;
        let addresses = slices.map(|slice| {
            let mut kept = (next..self.0.len()).chain(0..next);
            let found = kept.find(|&index| self.0[index].0 == slice.mask);
            next = found.map_or(next, |index| index + 1);
            Self::plan(queue, slice, form, found.map(|index| self.0[index].1), &mut jobs)
        });
        let addresses = addresses.collect::<Result<_>>()?;
        queue.timed_bytes = jobs.iter().map(|job| job.len as usize / 8).sum();
        queue.run(UNPACK, &jobs, jobs.len())?;
        Ok(addresses)
    }

    /// `resident` is the address of the mask's bits, if they are on the device already.
    fn plan(
        queue: &mut Queue,
        slice: &Slice,
        form: Unpacked,
        resident: Option<u64>,
        jobs: &mut Vec<Segment>,
    ) -> Result<u64> {
        let (mask, total) = (&slice.mask, slice.mask.count());
        if total == mask.len() {
            return Ok(0);
        }
        let address = match (form, resident) {
            (Unpacked::Bits, Some(bits)) => return Ok(bits),
            (Unpacked::Bits, None) => queue.take(bits_len(mask.len()), Lifetime::Call)?,
            (Unpacked::Rows, _) => queue.take(total * 4, Lifetime::Call)?,
        };
        let mut before = 0;
        for (first, len) in segments(mask.len()) {
            let words = &mask.words()[first / 64..][..len.div_ceil(64)];
            let count: usize = words.iter().map(|word| word.count_ones() as usize).sum();
            let mut job = Segment {
                packed: match resident {
                    Some(bits) => bits + first as u64 / 8,
                    None => put_packed(queue, words, count, len)?,
                },
                len: len as u32,
                count: count as u32,
                first_row: slice.first_row + first as u32,
                is_bits: resident.is_some().into(),
                ..Segment::zeroed()
            };
            match form {
                Unpacked::Bits => job.bits = address + first as u64 / 8,
                Unpacked::Rows if count == 0 => continue,
                Unpacked::Rows => job.rows = address + before as u64 * 4,
            }
            jobs.push(job);
            before += count;
        }
        Ok(address)
    }

    /// Reads what [`pack`] wrote, once the call has finished, and remembers it.
    pub fn collect(&mut self, queue: &mut Queue, packed: Vec<Packed>) -> Vec<RowMask> {
        self.0 = packed.iter().map(|packed| (packed.read(queue), packed.bits)).collect();
        self.0.iter().map(|(mask, _)| mask.clone()).collect()
    }
}

fn put_packed(queue: &mut Queue, words: &[u64], count: usize, len: usize) -> Result<u64> {
    let list = |words: &[u64]| -> Vec<u16> {
        BitIndexIterator::new(cast_slice(words), 0, len).map(|row| row as u16).collect()
    };
    match listed(count, len) {
        None => queue.put(words),
        Some((_, true)) => queue.put(&list(words)),
        Some((_, false)) => queue.put(&list(&words.iter().map(|word| !word).collect::<Vec<_>>())),
    }
}

/// A mask on its way to the host.
pub struct Packed {
    bits: u64,
    rows: usize,
    landing: Landing,
}

impl Packed {
    fn read(&self, queue: &mut Queue) -> RowMask {
        let landed = queue.landed(self.landing);
        let mut words = vec![0u64; self.rows.div_ceil(64)];
        for ((first, len), packed) in segments(self.rows).zip(landed.as_ref().chunks(PACKED_STRIDE))
        {
            let words = &mut words[first / 64..][..len.div_ceil(64)];
            let (count, packed) = packed.split_at(4);
            let Some((entries, are_set)) = listed(cast_slice::<u8, u32>(count)[0] as usize, len)
            else {
                cast_slice_mut(words)[..bits_len(len)].copy_from_slice(&packed[..bits_len(len)]);
                queue.count_download(4 + bits_len(len));
                continue;
            };
            if !are_set {
                words.fill(!0);
            }
            for &row in cast_slice::<u8, u16>(&packed[..entries * 2]) {
                words[usize::from(row / 64)] ^= 1 << (row % 64);
            }
            queue.count_download(4 + entries * 2);
        }
        RowMask::from_words(words, self.rows)
    }
}

/// Sends masks to the host, given the address of their bits and their lengths.
pub fn pack(queue: &mut Queue, masks: &[(u64, usize)]) -> Result<Vec<Packed>> {
    let (mut jobs, mut packed) = (Vec::new(), Vec::new());
    for &(bits, rows) in masks {
        let landing = queue.landing(rows.div_ceil(SEGMENT_ROWS) * PACKED_STRIDE)?;
        jobs.extend(segments(rows).map(|(first, len)| Segment {
            packed: landing.address + (first / SEGMENT_ROWS * PACKED_STRIDE) as u64,
            bits: bits + first as u64 / 8,
            len: len as u32,
            ..Segment::zeroed()
        }));
        packed.push(Packed { bits, rows, landing });
    }
    queue.timed_bytes = masks.iter().map(|(_, rows)| rows / 8).sum();
    queue.run(PACK, &jobs, jobs.len())?;
    Ok(packed)
}
