//! Which bytes a slice needs of each column, and reading them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parquet::file::page_index::offset_index::PageLocation;

use super::unit::{ScanFile, ScanGroup};
use crate::Result;
use crate::decode::{Origin, PageMemory, Parts, RowMask};
use crate::metadata::Learn;

/// A chunk this short is read whole sooner than its page headers are found.
pub(super) const WORTH_WALKING: u64 = 64 << 10;

/// Bytes of one leaf's chunk.
pub(crate) type LeafRange = (usize, Range<u64>);

/// A data page's bytes in the file, and its rows.
pub(super) type PagePlace = (Range<u64>, Range<u32>);

/// What one slice has read of its row group.
pub(crate) struct SliceBytes {
    pub group: Arc<ScanGroup>,
    /// The row that bit 0 of the slice's masks stands for.
    pub first_row: u32,
    by_leaf: HashMap<usize, Parts>,
    /// How many bytes that is.
    pub held: usize,
    /// By leaf, if the row group is cut short: its pages up to the first that is not wanted.
    first_pages: HashMap<usize, Vec<PageLocation>>,
}

impl SliceBytes {
    pub fn new(group: Arc<ScanGroup>) -> Self {
        Self { group, first_row: 0, by_leaf: HashMap::new(), held: 0, first_pages: HashMap::new() }
    }

    pub fn file(&self) -> &Arc<ScanFile> {
        &self.group.file
    }

    pub fn origin(&self, leaf: usize) -> Origin {
        self.file().metadata.origin(&self.file().source.id, self.group.index, leaf)
    }

    pub fn chunk_range(&self, leaf: usize) -> Result<Range<u64>> {
        self.file().metadata.chunk_range(self.group.index, leaf)
    }

    /// Where a chunk's data pages are, if that is known.
    pub(super) fn directory(&self, leaf: usize) -> Option<&[PageLocation]> {
        let all = self.file().metadata.pages(self.group.index, leaf);
        all.or_else(|| self.first_pages.get(&leaf).map(Vec::as_slice))
    }

    /// Whether `mask` has any of `rows`, which are counted from the row group's first.
    pub(super) fn wants(&self, mask: &RowMask, rows: &Range<u32>) -> bool {
        let within = |row: u32| (row.saturating_sub(self.first_row) as usize).min(mask.len());
        mask.any_in(within(rows.start)..within(rows.end))
    }

    /// Finds a chunk's pages by their headers, unless they are known or that does not pay.
    pub async fn locate(&mut self, leaf: usize) -> Result<()> {
        let ScanFile { metadata, source, plan, .. } = &*self.group.file;
        if self.directory(leaf).is_some() || !self.group.may_walk(leaf) {
            return Ok(());
        }
        if let Some(rows) = self.group.cut_short {
            let pages = metadata.first_pages(source, &self.origin(leaf), leaf, rows).await?;
            self.first_pages.insert(leaf, pages);
            return Ok(());
        }
        let _turn = if source.is_remote() { Some(self.group.turn.lock().await) } else { None };
        if self.directory(leaf).is_none() {
            let learn = if plan.has_filters() { Learn::PlacesAndBounds } else { Learn::Places };
            metadata.walk_pages(source, &self.origin(leaf), leaf, learn).await?;
        }
        Ok(())
    }

    /// Reads a local chunk's page headers for their statistics, if its file may be sorted by it.
    pub async fn learn_bounds(&self, leaf: usize) -> Result<()> {
        let (ScanFile { metadata, source, is_clustered, .. }, group) =
            (&**self.file(), self.group.index);
        if source.is_local()
            && (*is_clustered || metadata.num_row_groups() == 1)
            && metadata.chunk(group, leaf).plain_bytes > WORTH_WALKING as i64
            && metadata.may_learn_bounds(group, leaf)
        {
            metadata.walk_pages(source, &self.origin(leaf), leaf, Learn::PlacesAndBounds).await?;
        }
        Ok(())
    }

    /// [Locates](Self::locate) those of `leaves` in which that is likely to save reading.
    pub async fn locate_if_useful(&mut self, leaves: &[usize], mask: &RowMask) -> Result<()> {
        let rows = self.group.rows();
        let is_partial = mask.len() < rows as usize;
        let mut sixteenths = (0..rows).step_by(rows.div_ceil(16) as usize);
        let has_gaps =
            sixteenths.any(|start| !self.wants(mask, &(start..start + rows.div_ceil(16))));
        if has_gaps && (self.file().source.is_local() || is_partial) {
            for &leaf in leaves {
                let range = self.chunk_range(leaf)?;
                if range.end - range.start > WORTH_WALKING {
                    self.locate(leaf).await?;
                }
            }
        }
        Ok(())
    }

    /// Those of a chunk's `pages` that hold rows of `mask`.
    pub(super) fn wanted(&self, pages: &[PageLocation], mask: &RowMask) -> Vec<PagePlace> {
        // A row group can have a million pages, and a slice only a few of them.
        let after = |row: usize| pages.partition_point(|page| page.first_row_index <= row as i64);
        let first = after(self.first_row as usize).saturating_sub(1);
        let count = after(self.first_row as usize + mask.len()) - first;
        let rows = self.file().metadata.page_rows(self.group.index, &pages[first..]);
        let bytes = |page: &PageLocation| {
            page.offset as u64..(page.offset + i64::from(page.compressed_page_size)) as u64
        };
        let places = pages[first..].iter().map(bytes).zip(rows).take(count);
        places.filter(|(_, rows)| self.wants(mask, rows)).collect()
    }

    /// The bytes before a chunk's first data page, if there are any and that page's place is known.
    pub fn dictionary_range(&self, leaf: usize) -> Result<Option<Range<u64>>> {
        let (metadata, chunk) = (&self.file().metadata, self.chunk_range(leaf)?);
        let first = match self.directory(leaf) {
            Some(pages) => pages[0].offset,
            None => metadata.chunk(self.group.index, leaf).data_offset,
        };
        let range = chunk.start..(first.max(0) as u64).min(chunk.end);
        Ok((!range.is_empty() && !metadata.is_encrypted(self.group.index, leaf)).then_some(range))
    }

    /// The bytes of a chunk that hold the rows of `mask`, if its pages are at `directory`.
    pub fn ranges_by(
        &self,
        leaf: usize,
        directory: Option<&[PageLocation]>,
        mask: &RowMask,
    ) -> Result<Vec<Range<u64>>> {
        let Some(pages) = directory else {
            return Ok(vec![self.chunk_range(leaf)?]);
        };
        // Later pages of such a chunk do without the dictionary, and a second local read is cheap.
        let may_be_needless =
            self.file().metadata.chunk(self.group.index, leaf).is_all_codes() == Some(false);
        let waits = may_be_needless && self.file().source.is_local();
        let dictionary = self.dictionary_range(leaf)?.filter(|_| !waits);
        Ok(dictionary
            .into_iter()
            .chain(self.wanted(pages, mask).into_iter().map(|page| page.0))
            .collect())
    }

    /// The bytes of `leaves` that hold the rows of `mask`.
    pub fn ranges(&self, leaves: &[usize], mask: &RowMask) -> Result<Vec<LeafRange>> {
        let mut ranges = Vec::new();
        for &leaf in leaves {
            let own = self.ranges_by(leaf, self.directory(leaf), mask)?;
            ranges.extend(own.into_iter().map(|range| (leaf, range)));
        }
        Ok(ranges)
    }

    /// Reads those of `ranges` that it does not have.
    pub async fn fetch(
        &mut self,
        mut ranges: Vec<LeafRange>,
        memory: &mut dyn PageMemory,
    ) -> Result<()> {
        ranges.retain(|(leaf, range)| self.get(*leaf, range).is_none());
        if ranges.is_empty() {
            return Ok(());
        }
        // A caller who brings the bytes may have each range in a buffer of its own.
        let may_join = !self.file().source.is_given();
        ranges.dedup_by(|(leaf, next), (last_leaf, last)| {
            let is_neighbour = may_join && leaf == last_leaf && next.start == last.end;
            last.end = if is_neighbour { next.end } else { last.end };
            is_neighbour
        });
        let unlabelled: Vec<_> = ranges.iter().map(|(_, range)| range.clone()).collect();
        let mut read = self.file().source.read(&unlabelled, memory).await?.into_iter();
        for own in ranges.chunk_by(|a, b| a.0 == b.0) {
            let parts = own.iter().map(|(_, range)| range.start).zip(&mut read);
            let counted = parts.inspect(|(_, bytes)| self.held += bytes.len());
            self.by_leaf.entry(own[0].0).or_default().extend(counted);
        }
        Ok(())
    }

    /// Bytes of a leaf's chunk, if they have been read.
    pub(super) fn get(&self, leaf: usize, range: &Range<u64>) -> Option<Bytes> {
        match range.end - range.start {
            0 => Some(Bytes::new()),
            len => self.by_leaf.get(&leaf)?.get(range.start, len as usize),
        }
    }
}
