//! The reader that does no I/O, and its steps up to the row mask.

use std::ops::Range;
use std::sync::Arc;

use arrow::buffer::BooleanBuffer;
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use datafusion::common::parquet_config::RowGroupRangeAssignment;

use super::block_on;
use super::options::{Filtered, ReadOptions, Request};
use crate::decode::cpu::CpuDecoder;
use crate::decode::gpu::Gpus;
use crate::decode::{Parts, RowMask};
use crate::io::Source;
use crate::metadata::FileMetadata;
use crate::prune::{Pruner, Stage, bloom_leaves};
use crate::scan::Query;
use crate::scan::planner::{PassSize, passes};
use crate::scan::row_groups::anchor;
use crate::scan::slice::SliceScan;
use crate::scan::unit::{ScanFile, Unit};
use crate::{Error, Result};

/// Bytes of a file that the caller has read, each part with its place in the file.
#[derive(Clone, Debug, Default)]
pub struct Buffers(Parts);

impl Buffers {
    /// The bytes of each of `ranges`. A part may cover more than a step asked for, so the caller
    /// can read neighbouring ranges as one; a range that was asked for must lie within one part.
    pub fn try_new(ranges: &[Range<u64>], bytes: impl IntoIterator<Item = Bytes>) -> Result<Self> {
        let bytes = Vec::from_iter(bytes);
        check_length("the list of buffers", ranges.len() as u64, bytes.len())?;
        for (range, bytes) in ranges.iter().zip(&bytes) {
            check_length("a buffer", range.end.saturating_sub(range.start), bytes.len())?;
        }
        Ok(Self(Parts::new(ranges.iter().map(|range| range.start).zip(bytes).collect())))
    }

    /// A whole file.
    pub fn from_file(bytes: Bytes) -> Self {
        Self(Parts::new(vec![(0, bytes)]))
    }
}

fn check_length(what: &'static str, expected: u64, actual: usize) -> Result<()> {
    let actual = actual as u64;
    (expected == actual).then_some(()).ok_or(Error::Length { what, expected, actual })
}

/// Which columns a step works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Columns {
    /// Those that the filter reads, selected or not. Materializing them applies the filter.
    Filter,
    /// The selected columns that the filter does not read. The mask alone picks their rows.
    Payload,
    /// The selected columns. Materializing them applies the filter.
    All,
}

/// The steps of a hybrid scan of one file, for a caller that does its own I/O.
///
/// Each step names the byte ranges that it needs, and the caller brings them as [`Buffers`].
/// A row mask has a bit for each row of the row groups given with it, in their order. Steps
/// block until they are done.
///
/// ```
/// use std::sync::Arc;
/// use datafusion_hybrid_scan::{Buffers, Columns, FileMetadata, HybridScanReader, ReadOptions};
///
/// # let file = datafusion_hybrid_scan::internals::doc_file();
/// let read = |range: &std::ops::Range<u64>| file.slice(range.start as usize..range.end as usize);
/// let fetch = |ranges: Vec<_>| Buffers::try_new(&ranges, ranges.iter().map(read));
///
/// let metadata = Arc::new(FileMetadata::from_footer("example.parquet", file.clone())?);
/// if let Some(range) = metadata.page_index_range() {
///     metadata.setup_page_index(&read(&range))?;
/// }
/// let options = ReadOptions::new().with_sql_filter("id IN (7, 260)");
/// let reader = HybridScanReader::try_new(metadata, options)?;
///
/// let groups = reader.all_row_groups();
/// let groups = reader.filter_row_groups_with_stats(&groups)?;
/// let blooms = fetch(reader.bloom_filter_ranges(&groups)?)?;
/// let groups = reader.filter_row_groups_with_bloom_filters(&groups, &blooms)?;
/// let dictionaries = fetch(reader.dictionary_page_ranges(&groups)?)?;
/// let groups = reader.filter_row_groups_with_dictionary_pages(&groups, &dictionaries)?;
/// assert_eq!(reader.total_rows(&groups)?, 500);
///
/// let mut mask = reader.row_mask_with_page_index_stats(&groups)?;
/// assert_eq!(mask.count_set_bits(), 100);
/// let pages = fetch(reader.page_ranges(Columns::Filter, &groups, &mask)?)?;
/// let ids = reader.materialize_filter_columns(&groups, &pages, &mut mask)?;
/// let pages = fetch(reader.page_ranges(Columns::Payload, &groups, &mask)?)?;
/// let names = reader.materialize_payload_columns(&groups, &pages, &mask)?;
/// assert_eq!((ids.num_rows(), names.num_rows()), (2, 2));
/// # Ok::<(), datafusion_hybrid_scan::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct HybridScanReader {
    pub(super) metadata: Arc<FileMetadata>,
    pub(super) request: Request,
    /// The caller's own stream, on its device.
    pub(super) gpus: Option<Gpus>,
}

impl HybridScanReader {
    /// A reader of the file that `metadata` describes. Many readers can share that.
    pub fn try_new(metadata: Arc<FileMetadata>, options: ReadOptions) -> Result<Self> {
        Ok(Self { request: Request::try_new(&metadata, options)?, metadata, gpus: None })
    }

    /// The same reader with other selected columns.
    ///
    /// ```
    /// # use datafusion_hybrid_scan::{internals::doc_file, *};
    /// # let metadata = FileMetadata::from_footer("example.parquet", doc_file())?.into();
    /// let reader = HybridScanReader::try_new(metadata, ReadOptions::new())?;
    /// assert_eq!(reader.with_columns(["name"])?.schema(Columns::All).fields().len(), 1);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn with_columns(&self, names: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        let options = self.request.options.clone().with_columns(names);
        Ok(Self { request: Request::try_new(&self.metadata, options)?, ..self.clone() })
    }

    /// The file's metadata.
    pub fn metadata(&self) -> &Arc<FileMetadata> {
        &self.metadata
    }

    fn positions(&self, columns: Columns) -> Vec<usize> {
        let (filtered, mut selected) = (self.request.filtered(), self.request.selected.clone());
        match columns {
            Columns::Filter => return filtered,
            Columns::Payload => selected.retain(|column| !filtered.contains(column)),
            Columns::All => {}
        }
        selected
    }

    /// The schema of the batches that materializing `columns` gives.
    pub fn schema(&self, columns: Columns) -> SchemaRef {
        let table = &self.request.table;
        let fields =
            self.positions(columns).into_iter().map(|column| Arc::clone(&table.fields()[column]));
        Arc::new(arrow::datatypes::Schema::new_with_metadata(
            Vec::from_iter(fields),
            table.metadata().clone(),
        ))
    }

    /// The query for `columns`, and the file as far as `buffers` have it.
    pub(super) fn open(
        &self,
        columns: Columns,
        buffers: &Buffers,
        batch_size: usize,
    ) -> Result<(Query, Arc<ScanFile>)> {
        let filtered = if columns == Columns::Payload { Filtered::No } else { Filtered::Yes };
        let query = self.request.query(&self.positions(columns), filtered, batch_size)?;
        let source = Arc::new(Source::given(self.metadata.name(), buffers.0.clone()));
        let plan = query.plan(&self.metadata, None, &[])?;
        Ok((query, Arc::new(ScanFile::new(source, Arc::clone(&self.metadata), plan))))
    }

    /// A unit for each of `row_groups` that has rows, with its part of `mask`.
    pub(super) fn units(
        &self,
        file: &Arc<ScanFile>,
        row_groups: &[usize],
        mask: Option<&BooleanBuffer>,
    ) -> Result<Vec<Unit>> {
        let total = self.total_rows(row_groups)?;
        mask.map_or(Ok(()), |mask| check_length("the row mask", total, mask.len()))?;
        let (mut units, mut start) = (Vec::new(), 0);
        for &row_group in row_groups.iter().filter(|&&group| self.metadata.rows(group) > 0) {
            let rows = self.metadata.rows(row_group) as usize;
            let allowed = mask.map(|mask| Arc::new(RowMask::from_bitmap(&mask.slice(start, rows))));
            units.push(Unit::whole(file, row_group, allowed, vec![false; file.plan.fixed.len()]));
            start += rows;
        }
        Ok(units)
    }

    /// The same as slices that have read nothing yet.
    fn slices(
        &self,
        columns: Columns,
        row_groups: &[usize],
        buffers: &Buffers,
        mask: Option<&BooleanBuffer>,
    ) -> Result<(Query, Vec<SliceScan>)> {
        let (query, file) = self.open(columns, buffers, 1)?;
        let units = self.units(&file, row_groups, mask)?;
        let slices = units.iter().map(|unit| block_on(SliceScan::start(&query, unit)));
        let slices = slices.collect::<Result<_>>()?;
        Ok((query, slices))
    }

    /// The slices of `row_groups`, as one `stage` of a pass's pruning leaves them.
    fn pruned(
        &self,
        stage: Stage,
        row_groups: &[usize],
        buffers: &Buffers,
    ) -> Result<Vec<SliceScan>> {
        let (mut query, mut slices) = self.slices(Columns::Filter, row_groups, buffers, None)?;
        query.pruner = Pruner::only(stage, Arc::clone(&query.metrics) as _);
        let mut decoder = CpuDecoder::new(&query.metrics.decode);
        for slice in &mut slices {
            block_on(slice.prune(&query))?;
            for condition in std::mem::take(&mut slice.pending) {
                if stage == Stage::Dictionaries && slice.mask.any() {
                    block_on(slice.judge_by_dictionaries(
                        &query,
                        &condition.conjunct,
                        &mut decoder,
                    ))?;
                }
            }
        }
        Ok(slices)
    }

    /// Those of `row_groups` that have a row left after `stage`.
    fn survivors(
        &self,
        stage: Stage,
        row_groups: &[usize],
        buffers: &Buffers,
    ) -> Result<Vec<usize>> {
        let slices = self.pruned(stage, row_groups, buffers)?;
        Ok(slices
            .iter()
            .filter(|slice| slice.mask.any())
            .map(|slice| slice.group().index)
            .collect())
    }

    /// Every row group.
    pub fn all_row_groups(&self) -> Vec<usize> {
        (0..self.metadata.num_row_groups()).collect()
    }

    /// The rows in `row_groups`, which is the length of their row mask.
    pub fn total_rows(&self, row_groups: &[usize]) -> Result<u64> {
        let len = self.metadata.num_row_groups() as u64;
        let rows = |&group: &usize| match group as u64 {
            index if index < len => Ok(u64::from(self.metadata.rows(group))),
            index => Err(Error::OutOfRange { what: "row group", index, len }),
        };
        row_groups.iter().map(rows).sum()
    }

    /// Those of `row_groups` that start within `bytes`. Ranges that cover a file without
    /// overlapping give each row group to exactly one.
    ///
    /// ```
    /// # use datafusion_hybrid_scan::{internals::doc_file, *};
    /// # let metadata = FileMetadata::from_footer("example.parquet", doc_file())?.into();
    /// let reader = HybridScanReader::try_new(metadata, ReadOptions::new())?;
    /// assert_eq!(reader.filter_row_groups_with_byte_range(&[0, 1, 2, 3], 0..100)?, [0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn filter_row_groups_with_byte_range(
        &self,
        row_groups: &[usize],
        bytes: Range<u64>,
    ) -> Result<Vec<usize>> {
        self.total_rows(row_groups)?;
        let start =
            |group| anchor(&self.metadata, group, RowGroupRangeAssignment::StartOffset) as u64;
        Ok(row_groups.iter().copied().filter(|&group| bytes.contains(&start(group))).collect())
    }

    /// Those of `row_groups` whose statistics allow a row to pass the filter.
    pub fn filter_row_groups_with_stats(&self, row_groups: &[usize]) -> Result<Vec<usize>> {
        self.total_rows(row_groups)?;
        let (query, file) = self.open(Columns::Filter, &Buffers::default(), 1)?;
        let pruner = Pruner::only(Stage::Statistics, query.metrics);
        let survivors = pruner.row_groups(&file.plan.fixed_conjuncts(), &self.metadata, row_groups);
        Ok(survivors.iter().map(|survivor| row_groups[survivor.position]).collect())
    }

    /// The bloom filters that can rule out any of `row_groups`.
    pub fn bloom_filter_ranges(&self, row_groups: &[usize]) -> Result<Vec<Range<u64>>> {
        self.total_rows(row_groups)?;
        let (_, file) = self.open(Columns::Filter, &Buffers::default(), 1)?;
        let conjuncts = file.plan.fixed_conjuncts();
        let of_group = |&group: &usize| {
            let leaves = bloom_leaves(&conjuncts, &self.metadata, group).into_iter();
            leaves.filter_map(move |leaf| self.metadata.bloom_range(group, leaf))
        };
        Ok(in_order(row_groups.iter().flat_map(of_group).collect()))
    }

    /// Those of `row_groups` whose bloom filters allow a row to pass.
    pub fn filter_row_groups_with_bloom_filters(
        &self,
        row_groups: &[usize],
        buffers: &Buffers,
    ) -> Result<Vec<usize>> {
        self.survivors(Stage::BloomFilters, row_groups, buffers)
    }

    /// The dictionary pages that can rule out any of `row_groups`: those of filter columns whose
    /// footer says that every page uses the dictionary.
    pub fn dictionary_page_ranges(&self, row_groups: &[usize]) -> Result<Vec<Range<u64>>> {
        let mut ranges = Vec::new();
        for slice in self.slices(Columns::Filter, row_groups, &Buffers::default(), None)?.1 {
            for conjunct in slice.file().plan.fixed_conjuncts() {
                for input in slice.judged_early(conjunct) {
                    ranges.extend(
                        slice.pages.bytes.dictionary_range(conjunct.inputs()[input].leaves[0])?,
                    );
                }
            }
        }
        Ok(in_order(ranges))
    }

    /// Those of `row_groups` whose dictionaries allow a row to pass.
    pub fn filter_row_groups_with_dictionary_pages(
        &self,
        row_groups: &[usize],
        buffers: &Buffers,
    ) -> Result<Vec<usize>> {
        self.survivors(Stage::Dictionaries, row_groups, buffers)
    }

    /// A mask of every row of `row_groups`.
    pub fn all_true_row_mask(&self, row_groups: &[usize]) -> Result<BooleanBuffer> {
        Ok(BooleanBuffer::new_set(self.total_rows(row_groups)? as usize))
    }

    /// A mask of the rows whose pages' statistics allow them to pass. Without
    /// [a page index](FileMetadata::setup_page_index) that is all of them.
    pub fn row_mask_with_page_index_stats(&self, row_groups: &[usize]) -> Result<BooleanBuffer> {
        let (mut mask, mut start) =
            (RowMask::filled(self.total_rows(row_groups)? as usize, false), 0);
        for slice in self.pruned(Stage::PageIndex, row_groups, &Buffers::default())? {
            mask.add_at(start, &slice.mask);
            start += slice.mask.len();
        }
        Ok(mask.into_bitmap())
    }

    /// The whole column chunks that materializing `columns` needs.
    pub fn column_chunk_ranges(
        &self,
        columns: Columns,
        row_groups: &[usize],
    ) -> Result<Vec<Range<u64>>> {
        let (_, file) = self.open(columns, &Buffers::default(), 1)?;
        let units = self.units(&file, row_groups, None)?;
        let chunks = units.iter().flat_map(|unit| {
            file.plan.leaves.iter().map(|&leaf| self.metadata.chunk_range(unit.group.index, leaf))
        });
        chunks.collect::<Result<_>>().map(in_order)
    }

    /// The same for only the pages that hold rows of `mask`, and their dictionaries. A chunk with
    /// no page index is needed whole, unless none of its rows is in the mask.
    pub fn page_ranges(
        &self,
        columns: Columns,
        row_groups: &[usize],
        mask: &BooleanBuffer,
    ) -> Result<Vec<Range<u64>>> {
        let mut ranges = Vec::new();
        for slice in self.slices(columns, row_groups, &Buffers::default(), Some(mask))?.1 {
            for &leaf in slice.file().plan.leaves.iter().filter(|_| slice.mask.any()) {
                // Not by pages that a scan has found, so that the same call gives the same ranges.
                let indexed = self.metadata.indexed_pages(slice.group().index, leaf);
                ranges.extend(slice.pages.bytes.ranges_by(leaf, indexed, &slice.mask)?);
            }
        }
        Ok(in_order(ranges))
    }

    /// Groups `row_groups`, in order, into passes whose pages take at most about `bytes`, stored
    /// and decompressed. A larger row group is a pass by itself.
    ///
    /// ```
    /// # use datafusion_hybrid_scan::{internals::doc_file, *};
    /// # let metadata = FileMetadata::from_footer("example.parquet", doc_file())?.into();
    /// let reader = HybridScanReader::try_new(metadata, ReadOptions::new())?;
    /// assert_eq!(reader.row_group_passes(&[0, 1, 2], 1)?, [[0], [1], [2]]);
    /// assert_eq!(reader.row_group_passes(&[0, 1, 2], 1 << 20)?, [[0, 1, 2]]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn row_group_passes(&self, row_groups: &[usize], bytes: usize) -> Result<Vec<Vec<usize>>> {
        let (_, file) = self.open(Columns::All, &Buffers::default(), 1)?;
        let passes = passes(self.units(&file, row_groups, None)?, &PassSize::whole_units(bytes));
        Ok(passes
            .iter()
            .map(|pass| pass.units.iter().map(|unit| unit.group.index).collect())
            .collect())
    }
}

fn in_order(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_unstable_by_key(|range| (range.start, range.end));
    ranges.dedup();
    ranges
}
