//! The pages that a pass has on the device. Each is uploaded, decompressed and indexed once.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Zeroable, cast_slice};

use super::codec::{self, Job};
use super::memory::Lifetime;
use super::pinned::Pinned;
use super::queue::Queue;
use super::stage::{self, DeviceColumn, DevicePage, Extent, PageTable, Runs};
use super::upload::{Stored, Uploads};
use crate::decode::{Chunk, Codec, Encoding, Fault, FileId, Origin, Page, PageKind, Physical};
use crate::{Error, Result};

/// Which kernel a page needs after its runs and levels, in the order of the page table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    PlainBytes,
    Delta,
    Ready,
}

impl Class {
    fn of(physical: Physical, encoding: Encoding) -> Self {
        use Encoding::*;
        match encoding {
            Plain if physical == Physical::ByteArray => Self::PlainBytes,
            DeltaBinaryPacked | DeltaLengthByteArray | DeltaByteArray => Self::Delta,
            _ => Self::Ready,
        }
    }
}

/// A pass's pages.
pub struct Pages {
    uploads: Uploads,
    /// The address of each page's [`DevicePage`], by file and offset.
    known: HashMap<Arc<FileId>, HashMap<u64, u64>>,
    /// By the label that the kernels report a page under.
    origins: Vec<Origin>,
}

impl Pages {
    /// No pages yet.
    pub fn new(uploads: Uploads) -> Self {
        Self { uploads, known: HashMap::new(), origins: Vec::new() }
    }

    /// Ends a call. Unless it `succeeded`, pages may be half indexed, so all are forgotten.
    pub fn settle(&mut self, queue: &Queue, succeeded: bool) {
        self.uploads.settle(queue, succeeded);
        if !succeeded {
            self.known.clear();
        }
    }

    /// The error for a kernel's report.
    pub fn error(&self, label: u32, fault: Fault) -> Error {
        match self.origins.get(label as usize) {
            Some(origin) => origin.error(fault),
            None => {
                Error::Device(format!("a kernel reported on page {label}, which does not exist"))
            }
        }
    }

    /// Queues all that makes the chunks' data pages readable, and their dictionaries where the
    /// flag is set.
    pub fn load(&mut self, queue: &mut Queue, chunks: &[(&Chunk, bool)]) -> Result<()> {
        let (mut new, mut labels) = (Vec::new(), Vec::new());
        for &(chunk, with_dictionary) in chunks {
            if chunk.pages.is_empty() || !chunk.is_covered() {
                return Err(chunk
                    .origin
                    .error("the kernels were given pages that they do not cover"));
            }
            let known = self.known.entry(chunk.origin.file.clone()).or_default();
            let dictionary = chunk.dictionary.as_ref().filter(|_| with_dictionary);
            for page in dictionary.into_iter().chain(&chunk.pages) {
                if page.header.is_data() && page.first_use() {
                    queue.counters.gpu_pages.fetch_add(1, Relaxed);
                }
                known.entry(page.offset).or_insert_with(|| {
                    new.push((chunk, &**page));
                    0
                });
            }
            labels.resize(new.len(), self.origins.len() as u32);
            self.origins.push(chunk.origin.clone());
        }
        if new.is_empty() {
            return Ok(());
        }
        let mut stored = self.uploads.upload(queue, &new)?;
        decompress(queue, &new, &labels, &mut stored)?;

        let class =
            |index: usize| Class::of(new[index].0.column.physical, new[index].1.header.encoding);
        let mut order: Vec<_> = (0..new.len()).collect();
        // Blocks start roughly in order, and a large page that starts late holds up the launch.
        order.sort_by_key(|&index| (class(index), Reverse(stored[index].len)));
        let len = order.len() * size_of::<DevicePage>();
        let address = queue.take(len, Lifetime::Pass)?;
        let mut pages = Vec::with_capacity(order.len());
        for &index in &order {
            let (chunk, page) = new[index];
            let own = address + size_of_val(&pages[..]) as u64;
            (self.known.entry(chunk.origin.file.clone()).or_default()).insert(page.offset, own);
            pages.push(describe(queue, chunk, page, stored[index], labels[index])?);
        }
        let mut staging = Pinned::take(queue.device().context, len)?;
        staging.as_mut().copy_from_slice(cast_slice(&pages));
        queue.upload_staged(address, staging)?;

        let all = PageTable { address, pages: &pages };
        let start = |wanted| order.partition_point(|&index| class(index) < wanted);
        stage::runs::launch(queue, all)?;
        stage::levels::launch(queue, all)?;
        stage::plain::launch(queue, all.slice(0..start(Class::Delta)))?;
        stage::delta::launch(queue, all.slice(start(Class::Delta)..start(Class::Ready)))
    }

    /// The address of a page's [`DevicePage`], or zero if it has not been loaded.
    fn address(&self, chunk: &Chunk, page: &Page) -> u64 {
        let known = self.known.get(&chunk.origin.file);
        known.and_then(|known| known.get(&page.offset)).copied().unwrap_or(0)
    }

    /// Each data page of a loaded chunk, with its rows.
    pub fn rows(&self, chunk: &Chunk) -> Vec<Extent> {
        let known = &self.known[&chunk.origin.file];
        let extent = |page: &Arc<Page>| Extent {
            page: known[&page.offset],
            first: page.rows.start,
            end: page.rows.end,
        };
        chunk.pages.iter().map(extent).collect()
    }

    /// Describes a loaded chunk to the kernels.
    pub fn column(&self, queue: &mut Queue, chunk: &Chunk) -> Result<DeviceColumn> {
        let mut extents = self.rows(chunk);
        let mut levels = 0u32;
        for (extent, page) in extents.iter_mut().zip(&chunk.pages) {
            let values = page.header.values;
            if chunk.column.list.is_some() {
                let end = levels.checked_add(values).filter(|&end| end <= i32::MAX as u32);
                let end =
                    end.ok_or_else(|| Error::Device("a pass has 2^31 list elements".into()))?;
                (extent.first, extent.end, levels) = (levels, end, end);
            } else {
                extent.end = extent.end.min(extent.first.saturating_add(values));
            }
        }
        let dictionary = chunk.dictionary.as_ref();
        Ok(DeviceColumn {
            extents: queue.put(&extents)?,
            extent_count: extents.len() as u32,
            dictionary: dictionary.map_or(0, |page| self.address(chunk, page)),
            entries: dictionary.map_or(0, |page| page.header.values),
            ..DeviceColumn::converting(&chunk.column)
        })
    }
}

/// Queues the decompression of what is compressed, and points `stored` at the outcome.
fn decompress(
    queue: &mut Queue,
    pages: &[(&Chunk, &Page)],
    labels: &[u32],
    stored: &mut [Stored],
) -> Result<()> {
    let mut jobs: HashMap<Codec, Vec<Job>> = HashMap::new();
    for ((stored, (_, page)), &label) in stored.iter_mut().zip(pages).zip(labels) {
        if let Some(codec) = stored.codec.take() {
            let len = page.plain_len();
            let plain = queue.take(len, Lifetime::Pass)?;
            let job = Job::new(stored.payload, stored.len, plain, len as u32, label);
            jobs.entry(codec).or_default().push(job);
            (stored.payload, stored.len) = (plain, len as u32);
        }
    }
    for (codec, jobs) in jobs {
        queue.timed_bytes = jobs.iter().map(|job| job.dst_len as usize).sum();
        codec::decompress(queue, codec, jobs, queue.codec_word())?;
    }
    Ok(())
}

/// Describes a decompressed page, and takes the memory for its indexes.
fn describe(
    queue: &mut Queue,
    chunk: &Chunk,
    page: &Page,
    stored: Stored,
    label: u32,
) -> Result<DevicePage> {
    let (column, header) = (&chunk.column, &page.header);
    let (values, width) = (header.values as usize, column.physical.width());
    // No footer vouches for a dictionary's count, so it is checked before it sizes anything.
    if !header.is_data() && values * width.unwrap_or(4) > stored.len as usize {
        return Err(chunk.origin.error(Fault::TRUNCATED));
    }
    let mut take = |wanted: bool, len| {
        if wanted { queue.take(len, Lifetime::Pass) } else { Ok(0) }
    };
    let index_len = values.div_ceil(32) * 8;
    let has_levels = header.is_data() && column.max_level > 0;
    let is_list = header.is_data() && column.list.is_some();
    let (repetition_len, definition_len) = match header.kind {
        PageKind::V2 { repetition_len, definition_len, .. } => (repetition_len, definition_len),
        _ => (0, 0),
    };
    let offsets_len = match header.encoding {
        Encoding::DeltaBinaryPacked => values * width.unwrap_or(8),
        Encoding::DeltaByteArray => (3 * values + 1) * 4,
        _ => (values + 1) * 4,
    };
    Ok(DevicePage {
        repetition: Runs {
            data: stored.levels,
            index: take(is_list, index_len)?,
            len: repetition_len,
            width: 1,
        },
        definition: Runs {
            data: stored.levels + u64::from(repetition_len),
            index: take(has_levels, index_len)?,
            len: definition_len,
            width: u8::BITS - column.max_level.leading_zeros(),
        },
        codes: Runs {
            index: take(
                matches!(header.encoding, Encoding::Dictionary | Encoding::Rle),
                index_len,
            )?,
            width: 1,
            ..Runs::zeroed()
        },
        data: stored.payload,
        valid: take(has_levels, index_len)?,
        starts: take(is_list, index_len)?,
        offsets: take(Class::of(column.physical, header.encoding) != Class::Ready, offsets_len)?,
        len: stored.len,
        values: header.values,
        present: header.values,
        label,
        width: width.unwrap_or(0) as u32,
        encoding: stage::encoding(header.encoding),
        max_level: column.max_level,
        is_v1: matches!(header.kind, PageKind::V1 { .. }).into(),
        ..DevicePage::zeroed()
    })
}
