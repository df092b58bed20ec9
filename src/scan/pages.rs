//! Which bytes a slice needs of each column, and the pages that they hold.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use parquet::file::page_index::offset_index::PageLocation;

use super::Query;
use super::file::ScanFile;
use crate::Result;
use crate::decode::general::{self, GeneralReader, Parts, Request};
use crate::decode::{
    Chunk, Codec, Column, Conversion, Decoder, Encoding, HostBuffer, Origin, Page, RowMask,
};
use crate::metadata::{Input, leaf_types};

/// A chunk this short is read whole sooner than its page headers are found.
const WORTH_WALKING: u64 = 64 << 10;

/// A leaf to read, and whether arrow-rs will decode it.
pub(super) type Need = (usize, bool);

/// What one slice has read of its row group.
pub(super) struct Pages {
    pub file: Arc<ScanFile>,
    pub row_group: usize,
    /// The row that bit 0 of the slice's masks stands for.
    pub first_row: u32,
    raw: Parts,
    /// By offset.
    parsed: HashMap<u64, Arc<Page>>,
    /// By leaf: every page of the chunks that were read without knowing where their pages are.
    whole: HashMap<usize, Vec<Arc<Page>>>,
    /// The bytes in `raw`.
    pub held: usize,
}

fn bytes_of(page: &PageLocation) -> Range<u64> {
    page.offset as u64..page.offset as u64 + page.compressed_page_size as u64
}

impl Pages {
    pub fn new(file: Arc<ScanFile>, row_group: usize, first_row: u32) -> Self {
        Self {
            file,
            row_group,
            first_row,
            raw: Parts::default(),
            parsed: HashMap::new(),
            whole: HashMap::new(),
            held: 0,
        }
    }

    fn origin(&self, leaf: usize) -> Origin {
        self.file.metadata.origin(&self.file.source.id, self.row_group, leaf)
    }

    fn wants(&self, mask: &RowMask, rows: &Range<u32>) -> bool {
        let within = |row: u32| (row.saturating_sub(self.first_row) as usize).min(mask.len());
        mask.any_in(within(rows.start)..within(rows.end))
    }

    /// Finds a chunk's pages by their headers, unless they are known or cannot be found so.
    pub async fn locate(&self, leaf: usize) -> Result<()> {
        let (metadata, origin) = (&self.file.metadata, self.origin(leaf));
        if metadata.pages(self.row_group, leaf).is_some()
            || origin.leaf.max_rep_level() > 0
            || metadata.is_encrypted(self.row_group, leaf)
        {
            return Ok(());
        }
        metadata.walk_pages(&self.file.source, &origin, leaf).await
    }

    /// Reads a local chunk's page headers for their statistics, if its file may be sorted by it.
    pub async fn learn_bounds(&self, leaf: usize) -> Result<()> {
        let ScanFile { metadata, source, is_clustered, .. } = &*self.file;
        if source.is_local()
            && (*is_clustered || metadata.num_row_groups() == 1)
            && metadata.chunk(self.row_group, leaf).uncompressed_size() > WORTH_WALKING as i64
            && metadata.may_learn_bounds(self.row_group, leaf)
        {
            metadata.walk_pages(source, &self.origin(leaf), leaf).await?;
        }
        Ok(())
    }

    /// [Locates](Self::locate) the chunks in which that is likely to save reading.
    pub async fn locate_if_useful(&self, needs: &[Need], mask: &RowMask) -> Result<()> {
        let metadata = &self.file.metadata;
        let rows = metadata.rows(self.row_group);
        let mut sixteenths = (0..rows).step_by(rows.div_ceil(16) as usize);
        let has_gaps =
            sixteenths.any(|start| !self.wants(mask, &(start..start + rows.div_ceil(16))));
        if has_gaps && (self.file.source.is_local() || mask.len() < rows as usize) {
            for &(leaf, _) in needs.iter().filter(|(_, general)| !general) {
                let range = metadata.chunk_range(self.row_group, leaf)?;
                if range.end - range.start > WORTH_WALKING {
                    self.locate(leaf).await?;
                }
            }
        }
        Ok(())
    }

    /// Where a chunk's pages are, if its wanted ones can be read alone.
    fn directory(&self, (leaf, general): Need) -> Option<&[PageLocation]> {
        match general {
            true => self.file.metadata.indexed_pages(self.row_group, leaf),
            false if self.whole.contains_key(&leaf) => None,
            false => self.file.metadata.pages(self.row_group, leaf),
        }
    }

    /// The bytes and rows of the pages that hold rows of `mask`.
    fn wanted(&self, pages: &[PageLocation], mask: &RowMask) -> Vec<(Range<u64>, Range<u32>)> {
        let all =
            pages.iter().map(bytes_of).zip(self.file.metadata.page_rows(self.row_group, pages));
        all.filter(|(_, rows)| self.wants(mask, rows)).collect()
    }

    /// The bytes before a chunk's first data page, if there are any and that page's place is known.
    pub fn dictionary_range(&self, leaf: usize) -> Result<Option<Range<u64>>> {
        let metadata = &self.file.metadata;
        let chunk = metadata.chunk_range(self.row_group, leaf)?;
        let first = match metadata.pages(self.row_group, leaf) {
            Some(pages) => pages[0].offset,
            None => metadata.chunk(self.row_group, leaf).data_page_offset(),
        };
        let range = chunk.start..(first.max(0) as u64).min(chunk.end);
        Ok((!range.is_empty() && !metadata.is_encrypted(self.row_group, leaf)).then_some(range))
    }

    /// The bytes that hold the rows of `mask`.
    pub fn ranges(&self, need: Need, mask: &RowMask) -> Result<Vec<Range<u64>>> {
        let (leaf, general) = need;
        let Some(pages) = self.directory(need) else {
            return Ok(vec![self.file.metadata.chunk_range(self.row_group, leaf)?]);
        };
        // Later pages of such a chunk do without the dictionary, and a second local read is cheap.
        let may_be_needless = self.file.metadata.is_all_codes(self.row_group, leaf) == Some(false);
        let wait = may_be_needless && !general && self.file.source.is_local();
        let dictionary = self.dictionary_range(leaf)?.filter(|_| !wait);
        Ok(dictionary
            .into_iter()
            .chain(self.wanted(pages, mask).into_iter().map(|page| page.0))
            .collect())
    }

    /// Those [`ranges`](Self::ranges) that are neither read yet nor on the device.
    pub fn missing(
        &mut self,
        needs: &[Need],
        mask: &RowMask,
        decoder: &mut dyn Decoder,
    ) -> Result<Vec<Range<u64>>> {
        let mut missing = Vec::new();
        for &need @ (leaf, general) in needs {
            let first_page =
                self.directory(need).filter(|_| !general).map(|pages| pages[0].offset as u64);
            let origin = self.origin(leaf);
            for range in self.ranges(need, mask)? {
                if first_page.is_some_and(|first| range.start >= first) {
                    if self.parsed.contains_key(&range.start) {
                        continue;
                    }
                    if let Some(page) = decoder.resident_page(&origin, range.start) {
                        self.parsed.insert(range.start, page);
                        continue;
                    }
                }
                missing.push(range);
            }
        }
        Ok(missing)
    }

    /// Reads those of `ranges` that it does not have: into `decoder`'s memory, if given.
    pub async fn fetch(
        &mut self,
        mut ranges: Vec<Range<u64>>,
        decoder: Option<&mut dyn Decoder>,
    ) -> Result<()> {
        ranges.retain(|range| self.bytes(range).is_none());
        if ranges.is_empty() {
            return Ok(());
        }
        let source = &self.file.source;
        let parts = match decoder {
            Some(decoder) => source.read(&ranges, &mut |len| decoder.read_buffer(len)).await?,
            None => source.read(&ranges, &mut HostBuffer::pooled).await?,
        };
        self.held += parts.iter().map(Bytes::len).sum::<usize>();
        self.raw.extend(ranges.iter().map(|range| range.start).zip(parts));
        Ok(())
    }

    fn bytes(&self, range: &Range<u64>) -> Option<Bytes> {
        match range.end - range.start {
            0 => Some(Bytes::new()),
            len => self.raw.get(range.start, len as usize),
        }
    }

    /// The pages in `range`, which has been fetched. With `one_page`, it is one data page.
    fn parse(
        &self,
        leaf: usize,
        range: &Range<u64>,
        rows: Range<u32>,
        one_page: bool,
    ) -> Result<Vec<Page>> {
        let origin = self.origin(leaf);
        let codec = Codec::of(self.file.metadata.chunk(self.row_group, leaf))
            .map_err(|fault| origin.error(fault))?;
        let bytes = self
            .bytes(range)
            .ok_or_else(|| origin.error("the offset index disagrees with the pages"))?;
        origin.parse_pages(codec, bytes, range.start, rows, one_page)
    }

    /// A chunk's dictionary page, if it has one and that can be found without the data pages.
    pub async fn dictionary(
        &mut self,
        leaf: usize,
        decoder: &mut dyn Decoder,
    ) -> Result<Option<Arc<Page>>> {
        if let Some(pages) = self.whole.get(&leaf) {
            return Ok(pages.first().filter(|page| !page.header.is_data()).cloned());
        }
        let Some(range) = self.dictionary_range(leaf)? else {
            return Ok(None);
        };
        if !self.parsed.contains_key(&range.start) {
            self.fetch(vec![range.clone()], Some(decoder)).await?;
            if let Some(page) = self.parse(leaf, &range, 0..0, false)?.pop() {
                self.parsed.insert(range.start, Arc::new(page));
            }
        }
        Ok(self.parsed.get(&range.start).cloned())
    }

    /// A chunk with only its dictionary.
    pub fn dictionary_chunk(
        &self,
        leaf: usize,
        column: &Arc<Column>,
        dictionary: Arc<Page>,
        reused: bool,
    ) -> Chunk {
        Chunk {
            column: Arc::clone(column),
            origin: self.origin(leaf),
            dictionary: Some(dictionary),
            pages: Vec::new(),
            rows_known: true,
            reused,
        }
    }

    /// The pages of a leaf that hold rows of `mask`, unless only arrow-rs can read them.
    /// What [`missing`](Self::missing) named has been fetched.
    pub async fn chunk(
        &mut self,
        leaf: usize,
        column: &Arc<Column>,
        mask: &RowMask,
        reused: bool,
        decoder: &mut dyn Decoder,
    ) -> Result<Option<Chunk>> {
        let mut pages = Vec::new();
        let wanted = self.directory((leaf, false)).map(|directory| self.wanted(directory, mask));
        let rows_known = wanted.is_some() || column.list.is_none();
        match wanted {
            Some(wanted) => {
                for (range, rows) in wanted {
                    if !self.parsed.contains_key(&range.start) {
                        let page = self.parse(leaf, &range, rows, true)?.pop();
                        let page = page.ok_or_else(|| {
                            self.origin(leaf).error("the offset index names an empty page")
                        })?;
                        self.parsed.insert(range.start, Arc::new(page));
                    }
                    pages.push(Arc::clone(&self.parsed[&range.start]));
                }
            }
            None => {
                self.parse_whole(leaf)?;
                let data = self.whole[&leaf].iter().filter(|page| page.header.is_data());
                pages.extend(data.filter(|page| self.wants(mask, &page.rows)).cloned());
            }
        }
        let has_codes = pages.iter().any(|page| page.header.encoding == Encoding::Dictionary);
        let chunk = Chunk {
            column: Arc::clone(column),
            origin: self.origin(leaf),
            dictionary: if has_codes { self.dictionary(leaf, decoder).await? } else { None },
            pages,
            rows_known,
            reused,
        };
        Ok(chunk.is_covered().then_some(chunk))
    }

    fn parse_whole(&mut self, leaf: usize) -> Result<()> {
        if self.whole.contains_key(&leaf) {
            return Ok(());
        }
        let metadata = &self.file.metadata;
        let range = metadata.chunk_range(self.row_group, leaf)?;
        let pages = self.parse(leaf, &range, 0..metadata.rows(self.row_group), false)?;
        if self.origin(leaf).leaf.max_rep_level() == 0 {
            let locations =
                pages.iter().filter(|page| page.header.is_data()).map(|page| PageLocation {
                    offset: page.offset as i64,
                    compressed_page_size: page.raw.len().try_into().unwrap_or(0),
                    first_row_index: page.rows.start.into(),
                });
            metadata.learn_pages(self.row_group, leaf, locations.collect());
        }
        // A dictionary that was parsed alone may have been decompressed already.
        let shared =
            |page: Page| self.parsed.remove(&page.offset).unwrap_or_else(|| Arc::new(page));
        let pages = pages.into_iter().map(shared).collect();
        self.whole.insert(leaf, pages);
        Ok(())
    }

    /// A reader through arrow-rs. The pages are first checked as the tuned decoders' are.
    pub async fn general(
        &mut self,
        query: &Query,
        input: &Input,
        mask: &RowMask,
        batch_size: usize,
    ) -> Result<GeneralReader> {
        let metadata = Arc::clone(&self.file.metadata);
        let mut types = Vec::new();
        leaf_types(input.field.data_type(), &mut types);
        let mut has_gaps = false;
        for (&leaf, data_type) in input.leaves.iter().zip(types) {
            // Another slice can load the offset index meanwhile, so it is looked at only once.
            let parts = match self.directory((leaf, true)) {
                Some(directory) => {
                    let wanted = self.wanted(directory, mask);
                    has_gaps |= wanted.len() < directory.len();
                    let dictionary = self.dictionary_range(leaf)?.map(|range| (range, 0..0));
                    dictionary.into_iter().chain(wanted).collect()
                }
                None => vec![(
                    metadata.chunk_range(self.row_group, leaf)?,
                    0..metadata.rows(self.row_group),
                )],
            };
            self.fetch(parts.iter().map(|part| part.0.clone()).collect(), None).await?;
            if metadata.is_encrypted(self.row_group, leaf) {
                query.metrics.decode.general_pages.fetch_add(1, Relaxed);
                continue;
            }
            let origin = self.origin(leaf);
            let conversion = Column::new(&origin.leaf, data_type).map(|column| column.conversion);
            for (range, rows) in parts {
                for page in self.parse(leaf, &range, rows, false)? {
                    query
                        .metrics
                        .decode
                        .general_pages
                        .fetch_add(page.header.is_data().into(), Relaxed);
                    general::check_repetition(&page, &origin.leaf)
                        .and_then(|()| general::check_lengths(&page, &origin.leaf))
                        .map_err(|fault| origin.error(fault))?;
                    if let Some(Conversion::Int96 { nanos_per_unit }) = conversion {
                        general::check_int96(&page, &origin.leaf, nanos_per_unit)
                            .map_err(|fault| origin.error(fault))?;
                    }
                }
            }
        }
        GeneralReader::try_new(Request {
            metadata: self.file.for_arrow()?,
            origin: self.origin(input.leaves[0]),
            leaves: &input.leaves,
            depth: input.path.len() - 1,
            parts: self.raw.clone(),
            has_gaps,
            first_row: self.first_row,
            mask,
            batch_size,
        })
    }
}
