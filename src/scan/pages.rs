//! The pages in the bytes that a slice has read, each parsed and checked once.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::common::HashMap;

use super::Metrics;
use super::fetch::{PagePlace, SliceBytes, WORTH_WALKING};
use crate::Result;
use crate::decode::general::{FieldRows, GeneralReader, LeafPages};
use crate::decode::{
    Chunk, Column, Conversion, Encoding, HostMemory, Page, PageCount, PageMemory, Parts, RowMask,
    WholeChunk,
};
use crate::metadata::{Input, leaf_types, with_stored_names};

/// One slice's pages.
pub(crate) struct SlicePages {
    pub bytes: SliceBytes,
    metrics: Arc<Metrics>,
    /// By offset: dictionaries, and data pages whose place was known before they were read.
    single: HashMap<u64, Arc<Page>>,
    /// By leaf: the chunks that were read whole.
    whole: HashMap<usize, WholeChunk>,
    /// By leaf: the chunks that the decoder has in its cache. Nothing else can read their pages.
    pub(super) cached: HashMap<usize, WholeChunk>,
}

/// The data pages of a leaf that hold some rows.
struct WantedPages {
    pages: Vec<Arc<Page>>,
    /// See [`Page::rows`].
    rows_known: bool,
}

impl SlicePages {
    pub fn new(bytes: SliceBytes, metrics: Arc<Metrics>) -> Self {
        let (single, whole, cached) = Default::default();
        Self { bytes, metrics, single, whole, cached }
    }

    /// The pages in `range`, which has been fetched.
    fn parse(
        &self,
        leaf: usize,
        range: &Range<u64>,
        rows: Range<u32>,
        count: PageCount,
    ) -> Result<Vec<Page>> {
        let (origin, metadata) = (self.bytes.origin(leaf), &self.bytes.file().metadata);
        let compression =
            metadata.compression(origin.row_group, leaf).map_err(|fault| origin.error(fault))?;
        let bytes = self.bytes.get(leaf, range);
        let bytes =
            bytes.ok_or_else(|| origin.error("the offset index disagrees with the pages"))?;
        origin.parse_pages(compression, bytes, range.start, rows, count)
    }

    /// The dictionary page that the host has read, if there is one and it can be found without the
    /// data pages.
    async fn read_dictionary(
        &mut self,
        leaf: usize,
        memory: &mut dyn PageMemory,
    ) -> Result<Option<Arc<Page>>> {
        if let Some(whole) = self.whole.get(&leaf) {
            return Ok(whole.dictionary.clone());
        }
        let Some(range) = self.bytes.dictionary_range(leaf)? else {
            return Ok(None);
        };
        if !self.single.contains_key(&range.start) {
            self.bytes.fetch(vec![(leaf, range.clone())], memory).await?;
            let page = self.parse(leaf, &range, 0..0, PageCount::Any)?.pop();
            self.single.extend(page.map(|page| (range.start, Arc::new(page))));
        }
        Ok(self.single.get(&range.start).cloned())
    }

    /// A chunk with only its dictionary, if it has a plain one that can be found.
    pub async fn dictionary(
        &mut self,
        leaf: usize,
        column: &Arc<Column>,
        memory: &mut dyn PageMemory,
    ) -> Result<Option<Chunk>> {
        let page = match self.cached.get(&leaf) {
            Some(cached) => cached.dictionary.clone(),
            None => self.read_dictionary(leaf, memory).await?,
        };
        let page = page.filter(|page| page.header.encoding == Encoding::Plain);
        Ok(page.map(|page| self.chunk_of(leaf, column, Some(page), Vec::new())))
    }

    fn chunk_of(
        &self,
        leaf: usize,
        column: &Arc<Column>,
        dictionary: Option<Arc<Page>>,
        pages: Vec<Arc<Page>>,
    ) -> Chunk {
        Chunk {
            column: Arc::clone(column),
            origin: self.bytes.origin(leaf),
            dictionary,
            pages,
            reused: false,
            resident: self.cached.get(&leaf).and_then(|cached| cached.resident.clone()),
        }
    }

    fn among(&self, leaf: usize, whole: &WholeChunk, mask: &RowMask) -> WantedPages {
        let pages = whole.pages.iter().filter(|page| self.bytes.wants(mask, &page.rows));
        let rows_known = self.bytes.origin(leaf).leaf.max_rep_level() == 0;
        WantedPages { pages: pages.cloned().collect(), rows_known }
    }

    /// Parses the data pages that hold rows of `mask`, whose bytes have been fetched.
    fn parse_wanted(&mut self, leaf: usize, mask: &RowMask) -> Result<WantedPages> {
        let metrics = Arc::clone(&self.metrics);
        let _timer = metrics.time_headers.start();
        let directory = self.bytes.directory(leaf).filter(|_| !self.whole.contains_key(&leaf));
        let Some(places) = directory.map(|pages| self.bytes.wanted(pages, mask)) else {
            self.parse_whole(leaf)?;
            return Ok(self.among(leaf, &self.whole[&leaf], mask));
        };
        let unparsed = places.iter().filter(|(range, _)| !self.single.contains_key(&range.start));
        let unparsed: Vec<_> = unparsed.cloned().collect();
        self.single.reserve(unparsed.len());
        for run in unparsed.chunk_by(|a, b| a.0.end == b.0.start) {
            let pages = match self.parse_together(leaf, run) {
                Some(pages) => pages,
                None => {
                    run.iter().map(|place| self.parse_one(leaf, place)).collect::<Result<_>>()?
                }
            };
            self.single
                .extend(run.iter().map(|place| place.0.start).zip(pages.into_iter().map(Arc::new)));
        }
        let pages = places.iter().map(|(range, _)| Arc::clone(&self.single[&range.start]));
        Ok(WantedPages { pages: pages.collect(), rows_known: true })
    }

    fn parse_one(&self, leaf: usize, (range, rows): &PagePlace) -> Result<Page> {
        let page = self.parse(leaf, range, rows.clone(), PageCount::One)?.pop();
        page.ok_or_else(|| self.bytes.origin(leaf).error("the offset index names an empty page"))
    }

    /// A run of neighbouring pages in one go, which is quicker if they are tiny. It gives up unless
    /// the headers alone put every page where the run has it.
    fn parse_together(&self, leaf: usize, run: &[PagePlace]) -> Option<Vec<Page>> {
        let [first, .., last] = run else {
            return None;
        };
        let (range, rows) = (first.0.start..last.0.end, first.1.start..last.1.end);
        self.bytes
            .get(leaf, &range)
            .filter(|_| self.bytes.origin(leaf).leaf.max_rep_level() == 0)?;
        let pages = self.parse(leaf, &range, rows, PageCount::Any).ok()?;
        let places = run.iter().map(|(range, rows)| (range.start, rows));
        pages.iter().map(|page| (page.offset, &page.rows)).eq(places).then_some(pages)
    }

    fn parse_whole(&mut self, leaf: usize) -> Result<()> {
        if self.whole.contains_key(&leaf) {
            return Ok(());
        }
        let (range, group) = (self.bytes.chunk_range(leaf)?, &self.bytes.group);
        let mut whole =
            WholeChunk::new(self.parse(leaf, &range, 0..group.rows(), PageCount::Any)?);
        if range.end - range.start > WORTH_WALKING
            && group.file.metadata.is_walkable(group.index, leaf)
        {
            group.file.metadata.learn_parsed_pages(group.index, leaf, &whole.pages);
        }
        // A dictionary that was parsed alone may have been decompressed already.
        whole.dictionary =
            whole.dictionary.map(|page| self.single.remove(&page.offset).unwrap_or(page));
        self.whole.insert(leaf, whole);
        Ok(())
    }

    /// The same as [`parse_wanted`](Self::parse_wanted), and the dictionary if those pages use it.
    /// If the pages are not where the offset index says, it finds them by their headers.
    async fn read_wanted(
        &mut self,
        leaf: usize,
        mask: &RowMask,
        memory: &mut dyn PageMemory,
    ) -> Result<(Option<Arc<Page>>, WantedPages)> {
        let wanted = match self.parse_wanted(leaf, mask) {
            Ok(wanted) => wanted,
            Err(error) => {
                let (file, origin) = (Arc::clone(self.bytes.file()), self.bytes.origin(leaf));
                let corrected = file.metadata.correct_pages(&file.source, &origin, leaf).await;
                if !corrected.unwrap_or(false) {
                    return Err(error);
                }
                self.bytes.fetch(self.bytes.ranges(&[leaf], mask)?, memory).await?;
                self.parse_wanted(leaf, mask)?
            }
        };
        let dictionary = match wanted.has_codes() {
            true => self.read_dictionary(leaf, memory).await?,
            false => None,
        };
        Ok((dictionary, wanted))
    }

    /// The pages of a leaf that hold rows of `mask`, unless only arrow-rs can read them. Their bytes
    /// have been fetched.
    pub async fn chunk(
        &mut self,
        leaf: usize,
        column: &Arc<Column>,
        mask: &RowMask,
        memory: &mut dyn PageMemory,
    ) -> Result<Option<Chunk>> {
        let (dictionary, wanted) = match self.cached.get(&leaf) {
            Some(cached) => {
                let wanted = self.among(leaf, cached, mask);
                (cached.dictionary.clone().filter(|_| wanted.has_codes()), wanted)
            }
            None => self.read_wanted(leaf, mask, memory).await?,
        };
        Ok(Some(self.chunk_of(leaf, column, dictionary, wanted.pages)).filter(Chunk::is_covered))
    }

    /// Every page of a leaf, unless only arrow-rs can read some. All its bytes have been fetched.
    pub fn whole_chunk(&mut self, leaf: usize, column: &Arc<Column>) -> Result<Option<Chunk>> {
        self.parse_whole(leaf)?;
        let WholeChunk { dictionary, pages, .. } = &self.whole[&leaf];
        Ok(Some(self.chunk_of(leaf, column, dictionary.clone(), pages.clone()))
            .filter(Chunk::is_covered))
    }

    /// A reader of the rows of `mask` through arrow-rs.
    pub async fn general(
        &mut self,
        input: &Input,
        mask: &RowMask,
        batch_size: usize,
    ) -> Result<GeneralReader> {
        let (file, group) = (Arc::clone(self.bytes.file()), self.bytes.group.index);
        let rows = FieldRows {
            origin: self.bytes.origin(input.leaves[0]),
            leaves: &input.leaves,
            data_type: &input.decoded,
            depth: input.path.len() - 1,
            first_row: self.bytes.first_row,
            mask,
            batch_size,
        };
        if input.leaves.iter().any(|&leaf| file.metadata.is_encrypted(group, leaf)) {
            self.metrics.decode.general_pages.fetch_add(input.leaves.len() as u64, Relaxed);
            return GeneralReader::of_encrypted(rows, file.for_arrow()?, self.stored(input).await?);
        }
        self.bytes.fetch(self.bytes.ranges(&input.leaves, mask)?, &mut HostMemory).await?;
        let (mut types, mut leaves) = (Vec::new(), Vec::new());
        leaf_types(&input.decoded, &mut types);
        for (&leaf, data_type) in input.leaves.iter().zip(types) {
            let (dictionary, WantedPages { pages, rows_known }) =
                self.read_wanted(leaf, mask, &mut HostMemory).await?;
            self.metrics.decode.general_pages.fetch_add(pages.len() as u64, Relaxed);
            let origin = self.bytes.origin(leaf);
            let nanos_per_unit =
                match Column::new(&origin.leaf, data_type).map(|own| own.conversion) {
                    Some(Conversion::Int96 { nanos_per_unit }) => Some(nanos_per_unit),
                    _ => None,
                };
            leaves.push(LeafPages { origin, nanos_per_unit, dictionary, pages, rows_known });
        }
        // arrow-rs takes the types that it is given only under the file's own names.
        let column = with_stored_names(
            &file.plan.schema.fields()[input.path[0]],
            &file.plan.stored.fields()[input.path[0]],
        );
        GeneralReader::of_pages(rows, &file.metadata.head.parquet, &column, leaves)
    }

    /// The whole chunks of an input, as they are stored.
    async fn stored(&mut self, input: &Input) -> Result<Parts> {
        let whole = |&leaf: &usize| Ok((leaf, self.bytes.chunk_range(leaf)?));
        let ranges = input.leaves.iter().map(whole).collect::<Result<Vec<_>>>()?;
        self.bytes.fetch(ranges.clone(), &mut HostMemory).await?;
        let part =
            |(leaf, range): (usize, Range<u64>)| Some((range.start, self.bytes.get(leaf, &range)?));
        Ok(Parts::new(ranges.into_iter().filter_map(part).collect()))
    }
}

impl WantedPages {
    fn has_codes(&self) -> bool {
        self.pages.iter().any(|page| page.header.encoding == Encoding::Dictionary)
    }
}
