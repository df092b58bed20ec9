//! Page indexes, read a chunk at a time as scans need them.

use std::any::Any;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use parquet::file::metadata::page_index::PageIndexProvider;
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use parquet::file::page_index::index_reader::{decode_column_index, decode_offset_index};
use parquet::file::page_index::offset_index::{OffsetIndexMetaData, PageLocation};

use super::FileMetadata;
use crate::Result;
use crate::decode::{HostMemory, Parts};
use crate::error::guarded;
use crate::io::Source;

/// The two halves of a chunk's page index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IndexKind {
    /// The offset index: where each page is, and its first row.
    Offsets,
    /// The column index: each page's statistics.
    Bounds,
}

impl IndexKind {
    pub const BOTH: [Self; 2] = [Self::Offsets, Self::Bounds];
}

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
    /// Where the page headers were found, for a chunk with no offset index or a wrong one.
    learned: OnceLock<Box<[PageLocation]>>,
}

impl Indexes {
    pub fn new(row_groups: usize, leaves: usize) -> Self {
        Self {
            row_groups: (0..row_groups).map(|_| OnceLock::new()).collect(),
            leaves,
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

pub(super) fn byte_range(offset: Option<i64>, len: Option<i32>) -> Option<Range<u64>> {
    let (offset, len) = (u64::try_from(offset?).ok()?, u64::try_from(len?).ok()?);
    (offset > 0 && len > 0).then(|| offset..offset + len)
}

impl FileMetadata {
    /// Where one of a chunk's indexes is.
    pub(crate) fn index_range(
        &self,
        row_group: usize,
        leaf: usize,
        kind: IndexKind,
    ) -> Option<Range<u64>> {
        let chunk = self.chunk(row_group, leaf);
        let (offset, len) = (chunk.index_offsets[kind as usize], chunk.index_lens[kind as usize]);
        byte_range(offset.get(), len.get()).filter(|_| !chunk.is_encrypted)
    }

    /// Whether one of a chunk's indexes has been read, be it sound or not.
    pub(super) fn is_loaded(&self, row_group: usize, leaf: usize, kind: IndexKind) -> bool {
        self.indexes.get(row_group, leaf).is_some_and(|index| match kind {
            IndexKind::Bounds => index.bounds.get().is_some(),
            IndexKind::Offsets => index.offsets.get().is_some(),
        })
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
                IndexKind::BOTH.map(|kind| self.index_range(group, leaf, kind))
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
            for kind in IndexKind::BOTH {
                if let Some(range) = self.index_range(group, leaf, kind) {
                    let own = (range.start - all.start) as usize..(range.end - all.start) as usize;
                    self.parse_index(group, leaf, kind, &bytes[own]);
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
                self.set_bounds(
                    group,
                    leaf,
                    Some(bounds.clone()),
                    64 * bounds.num_pages() as usize,
                );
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
            let bytes = byte_range(Some(page.offset), Some(page.compressed_page_size));
            bytes.is_some_and(|bytes| bytes.start >= std::mem::replace(&mut end, bytes.end))
                && page.first_row_index > std::mem::replace(&mut row, page.first_row_index)
        });
        in_order
            && end <= chunk.end
            && row < self.rows(row_group).into()
            && pages.first().is_some_and(|page| page.first_row_index == 0)
    }

    /// Reads those of the `wanted` indexes that the file has and that are not yet known. Each is
    /// named by a row group, a leaf and its kind.
    pub(crate) async fn load_indexes(
        &self,
        source: &Source,
        wanted: Vec<(usize, usize, IndexKind)>,
    ) -> Result<()> {
        if source.is_given() {
            return Ok(());
        }
        let (mut missing, mut ranges) = (Vec::new(), Vec::new());
        for (group, leaf, kind) in wanted {
            let known = self.is_loaded(group, leaf, kind);
            let range = self.index_range(group, leaf, kind);
            let Some(range) = range.filter(|range| !known && range.end <= source.size) else {
                continue;
            };
            let len = (range.end - range.start) as usize;
            match self.indexes.unparsed.get().and_then(|parts| parts.get(range.start, len)) {
                Some(bytes) => self.parse_index(group, leaf, kind, &bytes),
                None => {
                    missing.push((group, leaf, kind));
                    ranges.push(range);
                }
            }
        }
        for ((group, leaf, kind), bytes) in
            missing.into_iter().zip(source.read(&ranges, &mut HostMemory).await?)
        {
            self.parse_index(group, leaf, kind, &bytes);
        }
        Ok(())
    }

    fn parse_index(&self, row_group: usize, leaf: usize, kind: IndexKind, bytes: &[u8]) {
        match kind {
            IndexKind::Bounds => {
                let physical = self.chunk(row_group, leaf).physical;
                let parsed = guarded(|| decode_column_index(bytes, physical)).ok();
                self.set_bounds(row_group, leaf, parsed, 2 * bytes.len());
            }
            IndexKind::Offsets => {
                self.set_offsets(row_group, leaf, guarded(|| decode_offset_index(bytes)).ok());
            }
        }
    }

    /// A chunk's data pages, if its offset index has been loaded.
    pub(crate) fn indexed_pages(&self, row_group: usize, leaf: usize) -> Option<&[PageLocation]> {
        self.indexes.offset_index(row_group, leaf).and(self.pages(row_group, leaf))
    }

    /// A chunk's data pages, however they came to be known.
    pub(crate) fn pages(&self, row_group: usize, leaf: usize) -> Option<&[PageLocation]> {
        let learned = self.indexes.get(row_group, leaf)?.learned.get().map(|pages| &pages[..]);
        learned.or_else(|| Some(self.indexes.offset_index(row_group, leaf)?.page_locations()))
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

    /// Remembers where a flat chunk's pages were found, unless they were known.
    pub(crate) fn learn_pages(&self, row_group: usize, leaf: usize, pages: Vec<PageLocation>) {
        if self.pages(row_group, leaf).is_none() {
            self.set_learned(row_group, leaf, pages);
        }
    }

    /// Makes `pages` a chunk's, whatever its offset index says. Returns false if they cannot be.
    pub(super) fn set_learned(
        &self,
        row_group: usize,
        leaf: usize,
        pages: Vec<PageLocation>,
    ) -> bool {
        let is_sound = self.is_sound(row_group, leaf, &pages);
        if is_sound {
            let entry = self.indexes.entry(row_group, leaf, size_of_val(&*pages));
            entry.learned.get_or_init(|| pages.into());
        }
        is_sound
    }

    /// Sets a chunk's column index, which takes about `size` bytes. `None` is a damaged one.
    pub(super) fn set_bounds(
        &self,
        row_group: usize,
        leaf: usize,
        bounds: Option<ColumnIndexMetaData>,
        size: usize,
    ) {
        let size = bounds.as_ref().map_or(0, |_| 256 + size);
        self.indexes.entry(row_group, leaf, size).bounds.get_or_init(|| bounds.map(Box::new));
    }
}
