//! Page indexes and bloom filters, read a chunk at a time as scans need them.

use std::any::Any;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use parquet::DecodeResult;
use parquet::bloom_filter::{Sbbf, SbbfPushDecoder};
use parquet::file::metadata::page_index::PageIndexProvider;
use parquet::file::metadata::{ColumnIndexBuilder, ParquetMetaData};
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use parquet::file::page_index::index_reader::{decode_column_index, decode_offset_index};
use parquet::file::page_index::offset_index::{OffsetIndexMetaData, PageLocation};

use super::{FileMetadata, Source};
use crate::Result;
use crate::decode::general::Parts;
use crate::decode::{Fault, HeaderStatistics, HostBuffer, Origin, PageHeader};
use crate::error::guarded;

/// What is known of each chunk's pages. arrow-rs sees the file's own indexes through it.
#[derive(Debug)]
pub(super) struct Indexes {
    row_groups: Box<[OnceLock<Box<[ChunkIndex]>>]>,
    leaves: usize,
    /// The part of the page index that came with the footer.
    unparsed: OnceLock<Parts>,
    size: AtomicUsize,
}

/// An index that is damaged is `Some(None)`: it only costs speed to do without.
#[derive(Debug, Default)]
struct ChunkIndex {
    offsets: OnceLock<Option<Box<OffsetIndexMetaData>>>,
    bounds: OnceLock<Option<Box<ColumnIndexMetaData>>>,
    /// Where the page headers were found, for a chunk with no offset index.
    learned: OnceLock<Box<[PageLocation]>>,
}

impl Indexes {
    pub fn new(parquet: &ParquetMetaData) -> Self {
        Self {
            row_groups: parquet.row_groups().iter().map(|_| OnceLock::new()).collect(),
            leaves: parquet.file_metadata().schema_descr().num_columns(),
            unparsed: OnceLock::new(),
            size: AtomicUsize::new(0),
        }
    }

    pub fn memory_size(&self) -> usize {
        self.size.load(Relaxed)
    }

    fn get(&self, row_group: usize, leaf: usize) -> Option<&ChunkIndex> {
        self.row_groups.get(row_group)?.get()?.get(leaf)
    }

    /// The entry to put an index of about `size` bytes in.
    fn entry(&self, row_group: usize, leaf: usize, size: usize) -> &ChunkIndex {
        self.size.fetch_add(size, Relaxed);
        &self.row_groups[row_group].get_or_init(|| {
            self.size.fetch_add(self.leaves * size_of::<ChunkIndex>(), Relaxed);
            (0..self.leaves).map(|_| ChunkIndex::default()).collect()
        })[leaf]
    }
}

impl PageIndexProvider for Indexes {
    fn has_offset_indexes(&self) -> bool {
        self.memory_size() > 0
    }

    fn has_column_indexes(&self) -> bool {
        self.memory_size() > 0
    }

    fn column_index(&self, row_group: usize, leaf: usize) -> Option<&ColumnIndexMetaData> {
        self.get(row_group, leaf)?.bounds.get()?.as_deref()
    }

    fn offset_index(&self, row_group: usize, leaf: usize) -> Option<&OffsetIndexMetaData> {
        self.get(row_group, leaf)?.offsets.get()?.as_deref()
    }

    fn as_any(&self) -> &dyn Any {
        self
    }
}

fn range(offset: Option<i64>, len: Option<i32>) -> Option<Range<u64>> {
    let (offset, len) = (u64::try_from(offset?).ok()?, u64::try_from(len?).ok()?);
    (offset > 0 && len > 0).then(|| offset..offset + len)
}

/// Adds the statistics in a page's header, which `bytes` start with, if it has them.
fn with_page(
    mut index: ColumnIndexBuilder,
    header: &PageHeader,
    bytes: &[u8],
) -> Option<ColumnIndexBuilder> {
    let HeaderStatistics { min, max, nulls } = HeaderStatistics::parse(bytes).ok()?;
    let is_null = nulls? == i64::from(header.values);
    let (min, max) = if is_null { Default::default() } else { min.zip(max)? };
    index.append(is_null, min.to_vec(), max.to_vec(), nulls?, None);
    Some(index)
}

impl FileMetadata {
    /// Where a chunk's offset index is, or with `bounds` its column index.
    pub(crate) fn index_range(
        &self,
        row_group: usize,
        leaf: usize,
        bounds: bool,
    ) -> Option<Range<u64>> {
        let chunk = self.chunk(row_group, leaf);
        match bounds {
            _ if self.is_encrypted(row_group, leaf) => None,
            true => range(chunk.column_index_offset(), chunk.column_index_length()),
            false => range(chunk.offset_index_offset(), chunk.offset_index_length()),
        }
    }

    /// Every chunk, as a row group and a leaf.
    pub(crate) fn chunks(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let leaves = self.indexes.leaves;
        (0..self.num_row_groups()).flat_map(move |group| (0..leaves).map(move |leaf| (group, leaf)))
    }

    /// The bytes that hold the page index, if the file has one.
    pub fn page_index_range(&self) -> Option<Range<u64>> {
        (self.chunks())
            .flat_map(|(group, leaf)| {
                [true, false].map(|bounds| self.index_range(group, leaf, bounds))
            })
            .flatten()
            .reduce(|all, next| all.start.min(next.start)..all.end.max(next.end))
    }

    /// Takes in the page index, from the bytes at [`page_index_range`](Self::page_index_range).
    /// Every reader that shares this metadata then uses it. A damaged part is ignored.
    pub fn setup_page_index(&self, bytes: &[u8]) -> Result<()> {
        let all = self.page_index_range().unwrap_or_default();
        let (expected, actual) = (all.end - all.start, bytes.len() as u64);
        if expected != actual {
            return Err(crate::Error::Length { what: "the page index", expected, actual });
        }
        for (group, leaf) in self.chunks() {
            for bounds in [false, true] {
                if let Some(range) = self.index_range(group, leaf, bounds) {
                    let own = (range.start - all.start) as usize..(range.end - all.start) as usize;
                    self.parse_index(group, leaf, bounds, &bytes[own]);
                }
            }
        }
        Ok(())
    }

    /// Keeps what `tail`, which is at `offset`, has of the page index, to save a request later.
    pub(super) fn keep_page_index_bytes(&self, offset: u64, tail: &[u8]) {
        let Some(index) = self.page_index_range() else {
            return;
        };
        let start = index.start.max(offset);
        if let Some(bytes) =
            tail.get((start - offset) as usize..index.end.saturating_sub(offset) as usize)
        {
            self.indexes.size.fetch_add(bytes.len(), Relaxed);
            let parts = Parts::new(vec![(start, Bytes::copy_from_slice(bytes))]);
            self.indexes.unparsed.get_or_init(|| parts);
        }
    }

    pub(super) fn adopt_page_index(&self, given: &dyn PageIndexProvider) {
        for (group, leaf) in self.chunks().filter(|&(group, leaf)| !self.is_encrypted(group, leaf))
        {
            if let Some(offsets) = given.offset_index(group, leaf) {
                self.set_offsets(group, leaf, Some(offsets.clone()));
            }
            if let Some(bounds) = given.column_index(group, leaf) {
                let entry = self.indexes.entry(group, leaf, 64 * bounds.num_pages() as usize);
                entry.bounds.get_or_init(|| Some(Box::new(bounds.clone())));
            }
        }
    }

    fn set_offsets(&self, row_group: usize, leaf: usize, offsets: Option<OffsetIndexMetaData>) {
        let offsets =
            offsets.filter(|offsets| self.is_sound(row_group, leaf, offsets.page_locations()));
        let size = offsets.as_ref().map_or(0, |offsets| 64 + 32 * offsets.page_locations().len());
        let entry = self.indexes.entry(row_group, leaf, size);
        entry.offsets.get_or_init(|| offsets.map(Box::new));
    }

    /// Whether `pages` lie in order within their chunk, and share out its rows.
    fn is_sound(&self, row_group: usize, leaf: usize, pages: &[PageLocation]) -> bool {
        let Ok(chunk) = self.chunk_range(row_group, leaf) else {
            return false;
        };
        let (mut end, mut row) = (chunk.start, -1);
        let in_order = pages.iter().all(|page| {
            let bytes = range(Some(page.offset), Some(page.compressed_page_size));
            bytes.is_some_and(|bytes| bytes.start >= std::mem::replace(&mut end, bytes.end))
                && page.first_row_index > std::mem::replace(&mut row, page.first_row_index)
        });
        in_order
            && end <= chunk.end
            && row < self.rows(row_group).into()
            && pages.first().is_some_and(|page| page.first_row_index == 0)
    }

    /// Reads those of the `wanted` indexes that the file has and that are not yet known: for a
    /// row group and a leaf, the offset index or, with `true`, the column index.
    pub(crate) async fn load_indexes(
        &self,
        source: &Source,
        wanted: Vec<(usize, usize, bool)>,
    ) -> Result<()> {
        if source.is_given() {
            return Ok(());
        }
        let (mut missing, mut ranges) = (Vec::new(), Vec::new());
        for (group, leaf, bounds) in wanted {
            let known = self.indexes.get(group, leaf).is_some_and(|index| match bounds {
                true => index.bounds.get().is_some(),
                false => index.offsets.get().is_some(),
            });
            let range = self.index_range(group, leaf, bounds);
            let Some(range) = range.filter(|range| !known && range.end <= source.size) else {
                continue;
            };
            let len = (range.end - range.start) as usize;
            match self.indexes.unparsed.get().and_then(|parts| parts.get(range.start, len)) {
                Some(bytes) => self.parse_index(group, leaf, bounds, &bytes),
                None => {
                    missing.push((group, leaf, bounds));
                    ranges.push(range);
                }
            }
        }
        for ((group, leaf, bounds), bytes) in
            missing.into_iter().zip(source.read(&ranges, &mut HostBuffer::pooled).await?)
        {
            self.parse_index(group, leaf, bounds, &bytes);
        }
        Ok(())
    }

    fn parse_index(&self, row_group: usize, leaf: usize, bounds: bool, bytes: &[u8]) {
        if bounds {
            let physical = self.chunk(row_group, leaf).column_type();
            let parsed = guarded(|| decode_column_index(bytes, physical)).ok();
            let entry = self.indexes.entry(row_group, leaf, 256 + 2 * bytes.len());
            entry.bounds.get_or_init(|| parsed.map(Box::new));
        } else {
            self.set_offsets(row_group, leaf, guarded(|| decode_offset_index(bytes)).ok());
        }
    }

    /// A chunk's data pages by its offset index, if that has been loaded.
    pub(crate) fn indexed_pages(&self, row_group: usize, leaf: usize) -> Option<&[PageLocation]> {
        Some(self.indexes.offset_index(row_group, leaf)?.page_locations())
    }

    /// A chunk's data pages, however they came to be known.
    pub(crate) fn pages(&self, row_group: usize, leaf: usize) -> Option<&[PageLocation]> {
        (self.indexed_pages(row_group, leaf))
            .or_else(|| Some(self.indexes.get(row_group, leaf)?.learned.get()?))
    }

    /// The rows of each of a chunk's `pages`.
    pub(crate) fn page_rows<'a>(
        &self,
        row_group: usize,
        pages: &'a [PageLocation],
    ) -> impl Iterator<Item = Range<u32>> + use<'a> {
        let starts = pages.iter().map(|page| page.first_row_index as u32);
        let ends = starts.clone().skip(1).chain([self.rows(row_group)]);
        starts.zip(ends).map(|(start, end)| start..end)
    }

    /// Remembers where a flat chunk's pages were found.
    pub(crate) fn learn_pages(&self, row_group: usize, leaf: usize, pages: Vec<PageLocation>) {
        if self.pages(row_group, leaf).is_none() && self.is_sound(row_group, leaf, &pages) {
            let entry = self.indexes.entry(row_group, leaf, size_of_val(&*pages));
            entry.learned.get_or_init(|| pages.into());
        }
    }

    fn has_page_index(&self, row_group: usize, leaf: usize) -> bool {
        [false, true].iter().any(|&bounds| self.index_range(row_group, leaf, bounds).is_some())
    }

    /// Few readers use these statistics, so a writer's could be wrong unnoticed. Only those that
    /// build a page index from the same numbers are believed.
    fn has_sound_header_statistics(&self) -> bool {
        let writer = self.parquet().file_metadata().created_by().unwrap_or_default();
        let major = |version: &str| version.split('.').next()?.parse::<u32>().ok();
        let since = |name, first| writer.strip_prefix(name).and_then(major) >= Some(first);
        since("parquet-cpp-arrow version ", 14) || since("parquet-rs version ", 50)
    }

    /// Whether [`walk_pages`](Self::walk_pages) may yet find bounds for a chunk's pages.
    pub(crate) fn may_learn_bounds(&self, row_group: usize, leaf: usize) -> bool {
        self.indexes.get(row_group, leaf).is_none_or(|index| index.bounds.get().is_none())
            && !self.has_page_index(row_group, leaf)
            && self.has_sound_header_statistics()
            && !self.is_encrypted(row_group, leaf)
            && self.chunk(row_group, leaf).column_descr().max_rep_level() == 0
    }

    /// Finds a flat chunk's pages by reading only their headers. If the file has no page index,
    /// the statistics in those headers stand in for one.
    pub(crate) async fn walk_pages(
        &self,
        source: &Source,
        origin: &Origin,
        leaf: usize,
    ) -> Result<()> {
        const USUAL_HEADER: u64 = 512;
        let chunk = self.chunk_range(origin.row_group, leaf)?;
        let (mut offset, mut window, mut row) = (chunk.start, USUAL_HEADER, 0);
        let mut pages = Vec::new();
        let mut bounds = Some(ColumnIndexBuilder::new(origin.leaf.physical_type()));
        while offset < chunk.end && row < self.rows(origin.row_group) {
            let end = chunk.end.min(offset + window);
            let bytes = source.read_one(offset..end).await?;
            let header = match PageHeader::parse(&bytes) {
                Err(Fault::TRUNCATED) if end < chunk.end => {
                    window *= 16;
                    continue;
                }
                parsed => parsed.map_err(|fault| origin.error(fault))?,
            };
            if header.is_data() && header.values > 0 {
                pages.push(PageLocation {
                    offset: offset as i64,
                    compressed_page_size: header.page_len().try_into().unwrap_or(0),
                    first_row_index: row.into(),
                });
                row = row.saturating_add(header.values);
                bounds = bounds.and_then(|bounds| with_page(bounds, &header, &bytes));
            }
            offset += header.page_len() as u64;
        }
        if self.may_learn_bounds(origin.row_group, leaf) {
            let bounds = bounds.and_then(|bounds| guarded(|| bounds.build()).ok());
            let size = bounds.as_ref().map_or(0, |_| 256 + 64 * pages.len());
            let entry = self.indexes.entry(origin.row_group, leaf, size);
            entry.bounds.get_or_init(|| bounds.map(Box::new));
        }
        self.learn_pages(origin.row_group, leaf, pages);
        match self.pages(origin.row_group, leaf) {
            Some(_) if row == self.rows(origin.row_group) => Ok(()),
            _ => Err(origin.error("pages do not hold the rows that the footer claims")),
        }
    }

    /// Where a chunk's bloom filter is. Old writers give no length; then this ends where the next
    /// thing that the footer knows of starts, or is `None` if nothing does.
    pub(crate) fn bloom_range(&self, row_group: usize, leaf: usize) -> Option<Range<u64>> {
        let chunk = self.chunk(row_group, leaf);
        let start = chunk.bloom_filter_offset().filter(|_| !self.is_encrypted(row_group, leaf))?;
        let to_next = || {
            let starts = self.chunks().flat_map(|(group, leaf)| {
                let chunk = self.chunk(group, leaf);
                let pages = [chunk.dictionary_page_offset(), Some(chunk.data_page_offset())];
                [chunk.bloom_filter_offset(), chunk.column_index_offset()].into_iter().chain(pages)
            });
            i32::try_from(starts.flatten().filter(|&next| next > start).min()? - start).ok()
        };
        range(Some(start), chunk.bloom_filter_length().or_else(to_next))
    }

    /// Reads a chunk's bloom filter, if it has one. A damaged one is none.
    pub(crate) async fn load_bloom(
        &self,
        source: &Source,
        row_group: usize,
        leaf: usize,
    ) -> Result<Option<Sbbf>> {
        let decoder = guarded(|| SbbfPushDecoder::try_new(self.chunk(row_group, leaf)));
        let Some(mut decoder) =
            decoder.ok().flatten().filter(|_| !self.is_encrypted(row_group, leaf))
        else {
            return Ok(None);
        };
        loop {
            let ranges = match guarded(|| decoder.try_decode()) {
                Ok(DecodeResult::Data(filter)) => {
                    return Ok(Some(filter).filter(|f| f.num_blocks() > 0));
                }
                Ok(DecodeResult::NeedsData(ranges)) => ranges,
                _ => return Ok(None),
            };
            for range in ranges {
                if range.is_empty() || range.end > source.size {
                    return Ok(None);
                }
                let bytes = source.read_one(range.clone()).await?;
                if guarded(|| decoder.push_range(range, bytes)).is_err() {
                    return Ok(None);
                }
            }
        }
    }
}
