//! The steps that decode pages.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::buffer::BooleanBuffer;
use arrow::compute::concat_batches;

use super::on_device::{DeviceBatch, DeviceColumns, pass_size};
use super::{Buffers, Columns, HybridScanReader, block_on};
use crate::decode::cpu::CpuDecoder;
use crate::decode::gpu::Gpus;
use crate::decode::{Decoder, RowMask};
use crate::prune::{Pruner, Stage};
use crate::scan::batches::Batches;
use crate::scan::decoding::{Decoding, Purpose, Selection};
use crate::scan::pass::project;
use crate::scan::planner::{PassPlan, PassSize, passes};
use crate::scan::slice::SliceScan;
use crate::scan::unit::{ScanFile, ScanGroup, Unit};
use crate::scan::{Device, Query, trusted_gpus};
use crate::{Error, Result};

/// Bounds on a chunked read. `None` leaves one to the reader's options.
#[derive(Clone, Copy, Debug, Default)]
pub struct ChunkLimits {
    /// About the most bytes in a batch, judged by the average row. A batch has at least one row.
    pub output_bytes: Option<usize>,
    /// About the most bytes of pages, stored and decompressed, worked on at once.
    pub pass_bytes: Option<usize>,
}

/// The most rows that are decoded at once when the caller has set no batch size.
const MAX_ROWS: usize = 1 << 20;

/// The batches of a [chunked read](HybridScanReader::materialize_chunks).
pub struct Chunks {
    query: Query,
    file: Arc<ScanFile>,
    gpus: Option<Gpus>,
    /// Whether a pass that a GPU fails is run again on the CPU.
    may_rerun: bool,
    passes: VecDeque<PassPlan>,
    ready: VecDeque<Batches>,
    mask: RowMask,
    /// Where each row group starts in the mask. They go by address, since a caller can name one twice.
    starts: HashMap<usize, usize>,
}

/// How far a pass is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Until {
    Filtered,
    Selected,
}

fn address(group: &Arc<ScanGroup>) -> usize {
    Arc::as_ptr(group).addr()
}

impl Chunks {
    /// The rows that have been returned or are about to be. Once the iterator has ended, this is
    /// the caller's mask less the rows that failed the filter.
    pub fn row_mask(&self) -> BooleanBuffer {
        self.mask.clone().into_bitmap()
    }

    /// The slices of a pass that have rows after the filter, which are added to the mask.
    fn survivors(&mut self, pass: &PassPlan, decoder: &mut dyn Decoder) -> Result<Vec<SliceScan>> {
        let slices = block_on(Decoding { query: &self.query, decoder }.start(&pass.units))?;
        for slice in &slices {
            let start = self.starts[&address(slice.group())] + slice.first_row() as usize;
            self.mask.add_at(start, &slice.mask);
        }
        Ok(slices)
    }

    fn attempt(&mut self, pass: &PassPlan, until: Until) -> Result<()> {
        let counters = &self.query.metrics.decode;
        let mut decoder: Box<dyn Decoder> = match &self.gpus {
            Some(gpus) => Box::new(block_on(gpus.admit(pass.demand(), counters))?),
            None => Box::new(CpuDecoder::new(counters)),
        };
        let mut slices = self.survivors(pass, &mut *decoder)?;
        if until == Until::Selected {
            let selections = slices.iter_mut().map(|slice| selection(slice, &self.file)).collect();
            let mut decoding = Decoding { query: &self.query, decoder: &mut *decoder };
            self.ready = block_on(decoding.select(selections, Purpose::Returning))?.into();
        }
        Ok(())
    }

    fn run(&mut self, pass: &PassPlan, until: Until) -> Result<()> {
        match self.attempt(pass, until) {
            Err(Error::Device(_)) if self.may_rerun => {
                self.gpus = None;
                self.attempt(pass, until)
            }
            outcome => outcome,
        }
    }

    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            match self.ready.front_mut().map(Batches::next).transpose()? {
                Some(Some(batch)) => return project(&self.query, &self.file, &batch).map(Some),
                Some(None) => drop(self.ready.pop_front()),
                None => match self.passes.pop_front() {
                    Some(pass) => self.run(&pass, Until::Selected)?,
                    None => return Ok(None),
                },
            }
        }
    }

    fn into_batch(mut self) -> Result<(RecordBatch, BooleanBuffer)> {
        let batches = self.by_ref().collect::<Result<Vec<_>>>()?;
        Ok((concat_batches(&self.query.output, &batches)?, self.mask.into_bitmap()))
    }
}

fn selection<'a>(slice: &'a mut SliceScan, file: &'a ScanFile) -> Selection<'a> {
    Selection { mask: slice.mask.clone(), slice, inputs: &file.plan.projection }
}

impl Iterator for Chunks {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = self.next_batch();
        if next.is_err() {
            (self.passes, self.ready) = Default::default();
        }
        next.transpose()
    }
}

impl HybridScanReader {
    /// Decodes on GPU `ordinal`, with all work queued on the caller's `CUstream`.
    ///
    /// # Safety
    ///
    /// `stream` must belong to that device's primary context, and outlive this reader, its
    /// clones and their [`Chunks`].
    pub unsafe fn with_cuda_stream(mut self, ordinal: usize, stream: *mut c_void) -> Result<Self> {
        let options = self.request.options.settings.gpu();
        // SAFETY: the caller vouches for the stream, and no step returns while work is queued.
        self.gpus = Some(block_on(unsafe { Gpus::on_stream(ordinal, stream.into(), &options) })?);
        Ok(self)
    }

    /// Decodes the rows of `mask` in bounded batches. Unless `columns` is the payload, only the
    /// rows that also pass the filter are returned.
    ///
    /// ```
    /// # use datafusion_hybrid_scan::{internals::doc_file, *};
    /// # let metadata = FileMetadata::from_footer("example.parquet", doc_file())?.into();
    /// let reader = HybridScanReader::try_new(metadata, ReadOptions::new().with_sql_filter("id % 2 = 0"))?;
    /// let (groups, buffers) = (reader.all_row_groups(), Buffers::from_file(doc_file()));
    /// let mask = reader.all_true_row_mask(&groups)?;
    /// let limits = ChunkLimits { output_bytes: Some(800), pass_bytes: Some(1 << 20) };
    /// let mut chunks = reader.materialize_chunks(Columns::Filter, &groups, &buffers, &mask, limits)?;
    /// for batch in &mut chunks {
    ///     assert!(batch?.num_rows() <= 100);
    /// }
    /// assert_eq!(chunks.row_mask().count_set_bits(), 500);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn materialize_chunks(
        &self,
        columns: Columns,
        row_groups: &[usize],
        buffers: &Buffers,
        mask: &BooleanBuffer,
        limits: ChunkLimits,
    ) -> Result<Chunks> {
        let rows = match limits.output_bytes {
            Some(bytes) => (bytes / self.row_bytes(columns, row_groups)?).clamp(1, MAX_ROWS),
            None => self.request.batch_size(),
        };
        let device = self.request.options.settings.device;
        self.chunks(columns, row_groups, buffers, Some(mask), rows, limits.pass_bytes, device)
    }

    /// The bytes of an average row, in the row group where that is largest.
    fn row_bytes(&self, columns: Columns, row_groups: &[usize]) -> Result<usize> {
        let (_, file) = self.open(columns, &Buffers::default(), 1)?;
        let of_group = |unit: &Unit| {
            let of_input = |input: &Arc<crate::metadata::Input>| {
                let chunks =
                    input.leaves.iter().map(|&leaf| self.metadata.chunk(unit.group.index, leaf));
                let plain =
                    chunks.map(|chunk| chunk.plain_bytes.clamp(0, 1 << 40) as usize).sum::<usize>();
                let fixed = input.flat.as_ref().filter(|column| !column.is_bytes());
                fixed.map_or(16 + plain.div_ceil(unit.rows.len()), |column| column.width())
            };
            file.plan.projection.inputs.iter().map(of_input).sum::<usize>()
        };
        Ok(self.units(&file, row_groups, None)?.iter().map(of_group).fold(1, usize::max))
    }

    #[expect(clippy::too_many_arguments, reason = "the public steps fill in most")]
    fn chunks(
        &self,
        columns: Columns,
        row_groups: &[usize],
        buffers: &Buffers,
        mask: Option<&BooleanBuffer>,
        batch_size: usize,
        pass_bytes: Option<usize>,
        device: Device,
    ) -> Result<Chunks> {
        let (mut query, file) = self.open(columns, buffers, batch_size)?;
        let (mut units, settings) = (self.units(&file, row_groups, mask)?, &query.options);
        let gpus = match (&self.gpus, device) {
            (Some(own), _) => Some(own.clone()),
            (None, Device::Gpu) => Some(block_on(Gpus::require(&settings.gpu()))?),
            (None, _) => {
                trusted_gpus(settings, units.iter().map(Unit::bytes).fold(0, usize::saturating_add))
            }
        };
        let size = match &gpus {
            Some(gpus) => pass_size(gpus, pass_bytes.unwrap_or(settings.gpu_pass_bytes)),
            None => PassSize::one_unit(pass_bytes.unwrap_or(settings.pass_bytes)),
        };
        let mut rows = 0;
        let start = |unit: &Unit| {
            rows += unit.rows.len();
            (address(&unit.group), rows - unit.rows.len())
        };
        let starts = units.iter().map(start).collect();
        units.retain(|unit| unit.group.allowed.as_ref().is_none_or(|rows| rows.any()));
        // Pruning by metadata is the caller's to do, in the steps before.
        query.pruner = Pruner::only(Stage::Dictionaries, Arc::clone(&query.metrics) as _);
        Ok(Chunks {
            passes: passes(units, &size).into(),
            may_rerun: self.gpus.is_none() && device == Device::Auto,
            query,
            file,
            gpus,
            ready: VecDeque::new(),
            mask: RowMask::filled(rows, false),
            starts,
        })
    }

    fn whole(
        &self,
        columns: Columns,
        row_groups: &[usize],
        buffers: &Buffers,
        mask: Option<&BooleanBuffer>,
    ) -> Result<Chunks> {
        self.chunks(
            columns,
            row_groups,
            buffers,
            mask,
            MAX_ROWS,
            None,
            self.request.options.settings.device,
        )
    }

    /// Removes from `mask` the rows that fail the filter, and decodes no column.
    /// `buffers` hold the filter columns.
    pub fn apply_filter(
        &self,
        row_groups: &[usize],
        buffers: &Buffers,
        mask: &mut BooleanBuffer,
    ) -> Result<()> {
        let mut chunks = self.whole(Columns::Filter, row_groups, buffers, Some(mask))?;
        while let Some(pass) = chunks.passes.pop_front() {
            chunks.run(&pass, Until::Filtered)?;
        }
        *mask = chunks.mask.into_bitmap();
        Ok(())
    }

    /// Removes from `mask` the rows that fail the filter, and returns the filter columns of the rest.
    pub fn materialize_filter_columns(
        &self,
        row_groups: &[usize],
        buffers: &Buffers,
        mask: &mut BooleanBuffer,
    ) -> Result<RecordBatch> {
        let batch;
        (batch, *mask) =
            self.whole(Columns::Filter, row_groups, buffers, Some(mask))?.into_batch()?;
        Ok(batch)
    }

    /// The payload columns of the rows of `mask`.
    pub fn materialize_payload_columns(
        &self,
        row_groups: &[usize],
        buffers: &Buffers,
        mask: &BooleanBuffer,
    ) -> Result<RecordBatch> {
        Ok(self.whole(Columns::Payload, row_groups, buffers, Some(mask))?.into_batch()?.0)
    }

    /// The selected columns of the rows that pass the filter, in one step.
    ///
    /// ```
    /// # use datafusion_hybrid_scan::{internals::doc_file, *};
    /// # let metadata = FileMetadata::from_footer("example.parquet", doc_file())?.into();
    /// let reader = HybridScanReader::try_new(metadata, ReadOptions::new().with_sql_filter("name = 'name-3'"))?;
    /// let batch = reader.materialize_all_columns(&[0, 1], &Buffers::from_file(doc_file()))?;
    /// assert_eq!(batch.num_rows(), 50);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn materialize_all_columns(
        &self,
        row_groups: &[usize],
        buffers: &Buffers,
    ) -> Result<RecordBatch> {
        Ok(self.whole(Columns::All, row_groups, buffers, None)?.into_batch()?.0)
    }

    /// Like [`materialize_chunks`](Self::materialize_chunks), but the rows stay on the GPU, in a
    /// batch for each part of a row group, and `mask` is updated. Every column must be one that
    /// the kernels decode, and none a struct.
    ///
    /// ```
    /// # use datafusion_hybrid_scan::{internals::doc_file, *};
    /// # let metadata = FileMetadata::from_footer("example.parquet", doc_file())?.into();
    /// let reader = HybridScanReader::try_new(metadata, ReadOptions::new())?;
    /// let mut mask = reader.all_true_row_mask(&[0])?;
    /// match reader.materialize_on_device(Columns::All, &[0], &Buffers::from_file(doc_file()), &mut mask) {
    ///     Ok(batches) => assert_eq!(batches[0].array.array.length, 250),
    ///     Err(Error::Device(cause)) => println!("no GPU: {cause}"),
    ///     Err(other) => return Err(other),
    /// }
    /// # Ok::<(), Error>(())
    /// ```
    pub fn materialize_on_device(
        &self,
        columns: Columns,
        row_groups: &[usize],
        buffers: &Buffers,
        mask: &mut BooleanBuffer,
    ) -> Result<Vec<DeviceBatch>> {
        let mut chunks =
            self.chunks(columns, row_groups, buffers, Some(mask), 1, None, Device::Gpu)?;
        let columns = DeviceColumns::try_new(&chunks.query, &chunks.file)?;
        let mut batches = Vec::new();
        while let (Some(pass), Some(gpus)) = (chunks.passes.pop_front(), chunks.gpus.clone()) {
            let mut decoder = block_on(gpus.admit(pass.demand(), &chunks.query.metrics.decode))?;
            let slices = chunks.survivors(&pass, &mut decoder)?;
            batches.extend(columns.select(&chunks.query, slices, &mut decoder)?);
        }
        *mask = chunks.mask.into_bitmap();
        Ok(batches)
    }
}
