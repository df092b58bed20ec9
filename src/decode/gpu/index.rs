//! Makes uploaded pages readable: decompresses them, and resolves whatever is serial about them.

use std::cmp::Reverse;
use std::collections::HashMap;

use bytemuck::Zeroable;

use super::codec::{self, Job};
use super::memory::Lifetime;
use super::queue::Queue;
use super::stage::copy::{Copies, UNIT};
use super::stage::{self, DevicePage, PageTable, Runs};
use super::upload::{DeviceBody, upload};
use crate::Result;
use crate::decode::{Chunk, Codec, Encoding, Fault, Page, PageKind, Physical};

/// Which kernel a page needs after its runs and levels, in the order of the page table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    PlainBytes,
    Delta,
    Ready,
}

impl Class {
    fn of(chunk: &Chunk, page: &Page) -> Self {
        use Encoding::*;
        match page.header.encoding {
            Plain if chunk.column.physical == Physical::ByteArray => Self::PlainBytes,
            DeltaBinaryPacked | DeltaLengthByteArray | DeltaByteArray => Self::Delta,
            _ => Self::Ready,
        }
    }
}

/// Where a page's decompressed bytes and its indexes go.
#[derive(Clone, Copy)]
pub enum Home {
    /// Into the pass's memory.
    Pass,
    /// Into the cache, from this address on. [`cached_len`] bytes are free there.
    Cache(u64),
}

impl Home {
    fn take(&mut self, queue: &mut Queue, len: usize) -> Result<u64> {
        match self {
            Self::Pass => queue.take(len, Lifetime::Pass),
            Self::Cache(next) => Ok(std::mem::replace(next, *next + padded(len) as u64)),
        }
    }

    /// Where the `len` bytes at `from` will be, once `copies` have brought them home. The pass's
    /// own memory is home already.
    pub fn bring(&mut self, copies: &mut Copies, from: u64, len: usize) -> u64 {
        let Self::Cache(next) = self else {
            return from;
        };
        let (to, skew) = (*next, from % UNIT as u64);
        if len > 0 {
            copies.add(from - skew, to, skew as usize + len);
        }
        *next += brought_len(len) as u64;
        to + skew
    }
}

fn padded(len: usize) -> usize {
    len.max(1).next_multiple_of(UNIT)
}

/// What [`Home::bring`] takes for `len` bytes. Whole units are copied, so the bytes keep their
/// place within the first unit, which can push them into one more.
pub fn brought_len(len: usize) -> usize {
    padded(len) + UNIT
}

/// Bytes of each index that a page needs.
struct IndexLens {
    repetition: Option<usize>,
    definition: Option<usize>,
    codes: Option<usize>,
    valid: Option<usize>,
    starts: Option<usize>,
    offsets: Option<usize>,
}

impl IndexLens {
    fn of(chunk: &Chunk, page: &Page) -> Result<Self> {
        let (column, header) = (&chunk.column, &page.header);
        let (values, width) = (header.values as usize, column.physical.width());
        // No footer vouches for a dictionary's count, so it is checked before it sizes anything.
        if !header.is_data() && values * width.unwrap_or(4) > page.plain_len() {
            return Err(chunk.origin.error(Fault::TRUNCATED));
        }
        let eight_bytes_for_32_values = |wanted: bool| wanted.then_some(values.div_ceil(32) * 8);
        let of_levels = eight_bytes_for_32_values(header.is_data() && column.max_level > 0);
        let of_lists = eight_bytes_for_32_values(header.is_data() && column.list.is_some());
        // Entries that may be null need a bitmap of their own, which follows the rows' starts.
        let has_entries = column.list.is_some_and(|list| list.element_level != column.max_level);
        let has_codes = matches!(header.encoding, Encoding::Dictionary | Encoding::Rle);
        let offsets = match header.encoding {
            Encoding::DeltaBinaryPacked => values * width.unwrap_or(8),
            Encoding::DeltaByteArray => (3 * values + 1) * 4,
            _ => (values + 1) * 4,
        };
        Ok(Self {
            repetition: of_lists,
            definition: of_levels,
            codes: eight_bytes_for_32_values(has_codes),
            valid: of_levels,
            starts: of_lists.map(|len| if has_entries { 2 * len } else { len }),
            offsets: (Class::of(chunk, page) != Class::Ready).then_some(offsets),
        })
    }
}

/// Bytes of the cache that a page takes.
pub fn cached_len(chunk: &Chunk, page: &Page) -> Result<usize> {
    let IndexLens { repetition, definition, codes, valid, starts, offsets } =
        IndexLens::of(chunk, page)?;
    let indexes = [repetition, definition, codes, valid, starts, offsets];
    let brought = [page.header.levels_len(), page.plain_len(), size_of::<DevicePage>()];
    Ok(indexes.into_iter().flatten().map(padded).chain(brought.map(brought_len)).sum())
}

/// A page that is to be made readable.
pub struct NewPage<'a> {
    pub chunk: &'a Chunk,
    pub page: &'a Page,
    /// What the kernels report its faults under.
    pub label: u32,
    pub home: Home,
}

/// Queues all that makes `pages` readable, and returns the address of each one's [`DevicePage`].
/// Those in the cache are there only once the caller has launched `last_copies`.
pub fn index(
    queue: &mut Queue,
    mut pages: Vec<NewPage>,
    last_copies: &mut Copies,
) -> Result<Vec<u64>> {
    let stored: Vec<_> = pages.iter().map(|new| (new.chunk, new.page)).collect();
    let mut bodies = upload(&mut queue.staging, &stored)?;
    decompress(queue, &mut pages, &mut bodies)?;

    let class = |new: &NewPage| Class::of(new.chunk, new.page);
    let mut order: Vec<_> = (0..pages.len()).collect();
    // Blocks start roughly in order, and a large page that starts late holds up the launch.
    order.sort_by_key(|&index| (class(&pages[index]), Reverse(bodies[index].len)));
    let described = order.iter().map(|&index| describe(queue, &mut pages[index], &bodies[index]));
    let described = described.collect::<Result<Vec<_>>>()?;

    let all = PageTable { address: queue.put(&described)?, pages: &described };
    let start = |wanted| order.partition_point(|&index| class(&pages[index]) < wanted);
    stage::runs::launch(queue, all)?;
    stage::levels::launch(queue, all)?;
    stage::plain::launch(queue, all.slice(0..start(Class::Delta)))?;
    stage::delta::launch(queue, all.slice(start(Class::Delta)..start(Class::Ready)))?;

    let mut addresses = vec![0; pages.len()];
    for (position, &index) in order.iter().enumerate() {
        let indexed = all.slice(position..position + 1).address;
        addresses[index] = pages[index].home.bring(last_copies, indexed, size_of::<DevicePage>());
    }
    Ok(addresses)
}

/// Queues whatever puts each page's decompressed bytes in its home, and points `bodies` at them.
fn decompress(queue: &mut Queue, pages: &mut [NewPage], bodies: &mut [DeviceBody]) -> Result<()> {
    let (mut jobs, mut copies) = (HashMap::<Codec, Vec<(Job, &[u8])>>::new(), Copies::default());
    for (NewPage { page, label, home, .. }, body) in pages.iter_mut().zip(bodies) {
        body.levels = home.bring(&mut copies, body.levels, page.header.levels_len());
        let Some((codec, stored)) = &body.compressed else {
            body.payload = home.bring(&mut copies, body.payload, body.len as usize);
            continue;
        };
        let len = page.plain_len() as u32;
        let plain = home.take(queue, len as usize)?;
        jobs.entry(*codec)
            .or_default()
            .push((Job::new(body.payload, body.len, plain, len, *label), stored));
        (body.payload, body.len) = (plain, len);
    }
    for (codec, jobs) in jobs {
        queue.timed_bytes = jobs.iter().map(|(job, _)| job.dst_len as usize).sum();
        codec::decompress(queue, codec, jobs, queue.codec_word())?;
    }
    copies.launch(queue)
}

/// Describes a decompressed page, and takes the memory for its indexes.
fn describe(queue: &mut Queue, new: &mut NewPage, body: &DeviceBody) -> Result<DevicePage> {
    let (column, header) = (&new.chunk.column, &new.page.header);
    let lens = IndexLens::of(new.chunk, new.page)?;
    let mut take = |len: Option<usize>| len.map_or(Ok(0), |len| new.home.take(queue, len));
    let (repetition_len, definition_len) = match header.kind {
        PageKind::V2 { repetition_len, definition_len, .. } => (repetition_len, definition_len),
        _ => (0, 0),
    };
    let list = column.list.unwrap_or_default();
    Ok(DevicePage {
        repetition: Runs {
            data: body.levels,
            index: take(lens.repetition)?,
            len: repetition_len,
            width: u8::BITS - list.depth.leading_zeros(),
        },
        definition: Runs {
            data: body.levels + u64::from(repetition_len),
            index: take(lens.definition)?,
            len: definition_len,
            width: u8::BITS - column.max_level.leading_zeros(),
        },
        codes: Runs { index: take(lens.codes)?, width: 1, ..Runs::zeroed() },
        data: body.payload,
        valid: take(lens.valid)?,
        starts: take(lens.starts)?,
        offsets: take(lens.offsets)?,
        len: body.len,
        values: header.values,
        present: header.values,
        label: new.label,
        width: column.physical.width().unwrap_or(0) as u32,
        encoding: stage::encoding(header.encoding),
        max_level: column.max_level,
        element_level: list.element_level,
        is_v1: matches!(header.kind, PageKind::V1 { .. }).into(),
        ..DevicePage::zeroed()
    })
}
