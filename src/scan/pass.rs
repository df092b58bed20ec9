//! Some slices on one device: filter columns to a mask, then the surviving payload to batches.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use arrow::array::{RecordBatch, RecordBatchOptions, UInt32Array};
use arrow::compute::take_record_batch;
use futures::future::try_join_all;

use super::adapt::Step;
use super::batches::{Batches, InputReader};
use super::file::{ScanFile, Unit};
use super::pages::Need;
use super::slice::{Binding, SliceScan};
use super::{Order, Query};
use crate::decode::{Decoder, Program, RowMask, Slice};
use crate::filter::{self, Bound};
use crate::{Error, Result};

/// While a dynamic filter can change, a pass returns this many rows before it looks at the filter
/// again, and then ever more.
const FIRST_PIECE: usize = 1024;
/// A remote payload up to this size is fetched with the filter columns, if it is likely to be needed.
const EAGER_BYTES: u64 = 4 << 20;
/// A batch that comes from this many stored bytes takes far longer than waking a thread.
const SHARED_BYTES: usize = 192 << 10;
/// Batches are cut short so that one of average rows is no larger.
const BATCH_BYTES: i64 = 256 << 20;

/// A device's decoder.
pub(super) struct Engine {
    pub decoder: Box<dyn Decoder>,
    pub gpu: bool,
}

/// Rows of one slice to decode.
pub(super) struct Selection<'a> {
    pub slice: &'a mut SliceScan,
    pub inputs: &'a Bound,
    pub mask: RowMask,
    /// Whether this is for a filter, after which the same pages may be wanted again.
    pub residual: bool,
}

impl Engine {
    /// Fetches, for all remote slices at once, what each of `work` needs.
    async fn prefetch(&mut self, work: Vec<(&mut SliceScan, Vec<Need>, &RowMask)>) -> Result<()> {
        let mut fetches = Vec::new();
        for (slice, needs, mask) in
            work.into_iter().filter(|work| !work.0.pages.file.source.is_local())
        {
            slice.pages.locate_if_useful(&needs, mask).await?;
            let ranges = slice.pages.missing(&needs, mask, &mut *self.decoder)?;
            fetches.push(slice.pages.fetch(ranges, None));
        }
        try_join_all(fetches).await.map(drop)
    }

    /// Applies every pending conjunct. The CPU takes one at a time, so that each reads only the
    /// pages that the others have left; the GPU takes all that it can at once.
    pub async fn filter(&mut self, query: &Query, slices: &mut Vec<SliceScan>) -> Result<()> {
        slices.retain(|slice| slice.mask.any());
        let remote = |slice: &&mut SliceScan| !slice.pages.file.source.is_local();
        let masks: Vec<_> =
            slices.iter_mut().filter(remote).map(|slice| slice.mask.clone()).collect();
        let mut work = Vec::new();
        for (slice, mask) in slices.iter_mut().filter(remote).zip(&masks) {
            let needs = self.filter_needs(slice)?;
            work.push((slice, needs, mask));
        }
        self.prefetch(work).await?;

        let mut all_at_once = self.gpu;
        while slices.iter().any(|slice| !slice.pending.is_empty()) {
            let started = Instant::now();
            let (mut programs, mut programmed, mut residuals) =
                (Vec::new(), Vec::new(), Vec::new());
            for (index, slice) in slices.iter_mut().enumerate() {
                let (mut chunks, mut parts, mut steps) = (Vec::new(), Vec::new(), Vec::new());
                let mut left = Vec::new();
                while !slice.pending.is_empty() && slice.mask.any() {
                    let (step, rows) = (slice.pending.remove(0), slice.mask.count());
                    match slice
                        .bind(&step.conjunct, chunks.len(), self.gpu, &mut *self.decoder)
                        .await?
                    {
                        Binding::Settled(passes) => {
                            slice.settle(query, passes);
                            step.record(
                                slice.mask.len(),
                                rows,
                                if passes { rows } else { 0 },
                                started.elapsed(),
                            );
                        }
                        Binding::Program(own, program) => {
                            chunks.extend(own);
                            parts.push(program);
                            steps.push(step);
                        }
                        Binding::Residual if all_at_once => left.push(step),
                        Binding::Residual => residuals.push((index, step)),
                    }
                    if !all_at_once {
                        break;
                    }
                }
                slice.pending.extend(left);
                if !parts.is_empty() && slice.mask.any() {
                    let (first_row, mask) = (slice.pages.first_row, slice.mask.clone());
                    programs.push((Slice { first_row, mask, chunks }, Program::All(parts)));
                    programmed.push((index, steps));
                }
            }
            all_at_once = false;
            let mut results = Vec::new();
            if !programs.is_empty() {
                results.extend(programmed.into_iter().zip(self.decoder.filter(programs).await?));
            }
            let passed = self.evaluate(query, slices, &residuals).await?;
            results
                .extend(residuals.into_iter().map(|(index, step)| (index, vec![step])).zip(passed));
            for ((index, steps), passed) in results {
                let (rows, kept) = (slices[index].mask.count(), passed.count());
                match steps.iter().all(|step| step.optional) {
                    true => query.metrics.rows_filtered_dynamically.add(rows - kept),
                    false => query.metrics.rows_filtered.add(rows - kept),
                }
                if let [step] = &steps[..] {
                    // The time spent waiting for a device says nothing of what a conjunct costs.
                    let time = if self.gpu {
                        std::time::Duration::from_nanos(3 * rows as u64)
                    } else {
                        started.elapsed()
                    };
                    step.record(passed.len(), rows, kept, time);
                }
                slices[index].mask = passed;
            }
            slices.retain(|slice| slice.mask.any());
        }
        Ok(())
    }

    /// What a remote slice fetches before it is filtered.
    fn filter_needs(&self, slice: &SliceScan) -> Result<Vec<Need>> {
        let mut needs = Vec::new();
        for input in slice.pending.iter().flat_map(|step| step.conjunct.inputs()) {
            needs.extend(slice.needs(std::slice::from_ref(input), self.gpu));
        }
        if slice.narrowed || slice.pages.file.is_clustered {
            let payload = slice.needs(&slice.pages.file.plan.projection.inputs, self.gpu);
            let mut bytes = 0;
            for &need in &payload {
                bytes += slice
                    .pages
                    .ranges(need, &slice.mask)?
                    .iter()
                    .map(|range| range.end - range.start)
                    .sum::<u64>();
            }
            if bytes <= EAGER_BYTES && !needs.is_empty() {
                needs.extend(payload);
            }
        }
        Ok(needs)
    }

    /// The rows that pass each of `residuals`, which are in the order of their slices.
    async fn evaluate(
        &mut self,
        query: &Query,
        slices: &mut [SliceScan],
        residuals: &[(usize, Step)],
    ) -> Result<Vec<RowMask>> {
        let mut steps = residuals.iter().peekable();
        let selections = slices.iter_mut().enumerate().filter_map(|(index, slice)| {
            let (_, step) = steps.next_if(|(own, _)| *own == index)?;
            Some(Selection {
                mask: slice.mask.clone(),
                slice,
                inputs: &step.conjunct.residual,
                residual: true,
            })
        });
        let selections = selections.collect();
        let mut masks = Vec::new();
        for (mut batches, (index, step)) in
            self.select(query, selections).await?.into_iter().zip(residuals)
        {
            let (mut mask, expr) = (slices[*index].mask.clone(), &step.conjunct.residual.exprs[0]);
            let (mut results, mut done) = (RowMask::filled(mask.count(), false), 0);
            while let Some(batch) = batches.next()? {
                let (schema, columns, rows) = batch.into_parts();
                match filter::evaluate(expr, &schema, rows, columns) {
                    Ok(passed) => results.add_at(done, &passed),
                    // It may be failing on rows that a filter above the scan removes.
                    Err(_) if step.optional => results.fill(done..done + rows, true),
                    Err(error) => return Err(error),
                }
                done += rows;
            }
            mask.retain(&results);
            masks.push(mask);
        }
        Ok(masks)
    }

    /// Reads the pages of `selections`, and returns their rows.
    pub async fn select(
        &mut self,
        query: &Query,
        mut selections: Vec<Selection<'_>>,
    ) -> Result<Vec<Batches>> {
        let mut work = Vec::new();
        for Selection { slice, inputs, mask, .. } in &mut selections {
            let needs = slice.needs(&inputs.inputs, self.gpu);
            work.push((&mut **slice, needs, &*mask));
        }
        self.prefetch(work).await?;

        let many = selections.len() > 1;
        let (mut slices, mut all_readers) = (Vec::new(), Vec::new());
        for selection in &mut selections {
            let (slice, readers) = self.gather(query, selection).await?;
            if many {
                selection.slice.pages.file.source.close();
            }
            slices.extend(Some(slice).filter(|slice| !slice.chunks.is_empty()));
            all_readers.push(readers);
        }
        let decoded =
            if slices.is_empty() { Vec::new() } else { self.decoder.select(slices).await? };
        let mut decoded = decoded.into_iter().flatten();
        let finish = |(selection, mut readers): (Selection, Vec<InputReader>)| {
            for reader in &mut readers {
                if let InputReader::Tuned(input, columns) = reader {
                    input
                        .tree
                        .iter()
                        .for_each(|tree| tree.for_each(&mut |_, _| columns.extend(decoded.next())));
                }
            }
            let (schema, size) =
                (Arc::clone(&selection.inputs.schema), batch_size(query, &selection));
            let batches = selection.mask.count().div_ceil(size);
            let is_heavy = !self.gpu && selection.slice.pages.held / batches.max(1) >= SHARED_BYTES;
            let first_row = selection.slice.pages.first_row;
            let mut batches = Batches::new(schema, readers, selection.mask, first_row, size);
            batches.cores = is_heavy.then(|| Arc::clone(&query.cores));
            batches
        };
        Ok(selections.into_iter().zip(all_readers).map(finish).collect())
    }

    /// The chunks that this decoder reads of a selection, and a reader for each input. Those of
    /// the tuned inputs are still empty.
    pub async fn gather(
        &mut self,
        query: &Query,
        selection: &mut Selection<'_>,
    ) -> Result<(Slice, Vec<InputReader>)> {
        let size = batch_size(query, selection);
        let Selection { slice, inputs, mask, residual } = selection;
        slice.load(&slice.needs(&inputs.inputs, self.gpu), mask, &mut *self.decoder).await?;
        let (mut chunks, mut readers) = (Vec::new(), Vec::new());
        for input in &inputs.inputs {
            let mut columns = Vec::new();
            if let Some(tree) = input.tree.as_ref().filter(|_| slice.is_tuned(input, self.gpu)) {
                tree.for_each(&mut |leaf, column| columns.push((leaf, Arc::clone(column))));
            }
            let mut own = Vec::new();
            for (leaf, column) in &columns {
                let reused = *residual && slice.is_reused(*leaf);
                own.extend(
                    slice.pages.chunk(*leaf, column, mask, reused, &mut *self.decoder).await?,
                );
            }
            readers.push(if input.leaves.is_empty() {
                InputReader::RowIndex(
                    slice.pages.file.metadata.file_rows(slice.pages.row_group).start,
                )
            } else if own.is_empty() || own.len() < columns.len() {
                InputReader::General(Box::new(slice.pages.general(query, input, mask, size).await?))
            } else {
                chunks.extend(own);
                InputReader::Tuned(Arc::clone(input), Vec::new())
            });
        }
        let (first_row, mask) = (slice.pages.first_row, mask.clone());
        Ok((Slice { first_row, mask, chunks }, readers))
    }
}

fn batch_size(query: &Query, selection: &Selection) -> usize {
    let (metadata, group) = (&selection.slice.pages.file.metadata, selection.slice.pages.row_group);
    let leaves = selection.inputs.inputs.iter().flat_map(|input| &input.leaves);
    let largest = leaves.map(|&leaf| metadata.chunk(group, leaf).uncompressed_size()).max();
    let row_bytes = largest.unwrap_or(0) / i64::from(metadata.rows(group));
    query.batch_size.min((BATCH_BYTES / row_bytes.max(1)).max(1) as usize)
}

/// A pass whose first rows are ready.
pub(super) struct Pass {
    query: Arc<Query>,
    /// Given up as soon as nothing is left to select, which frees a GPU for other passes.
    engine: Option<Engine>,
    slices: Vec<SliceScan>,
    ready: VecDeque<(Arc<ScanFile>, Batches)>,
    /// The batches of a slice that is returned back to front, in their stored order.
    reversed: Vec<RecordBatch>,
    piece: usize,
    limit: usize,
    /// The bytes that have been read for it.
    pub held: usize,
}

impl Pass {
    /// Prunes and filters `units`, and fetches the first of at most `limit` rows.
    pub async fn start(
        query: Arc<Query>,
        units: &[Unit],
        mut engine: Engine,
        limit: Option<usize>,
    ) -> Result<Self> {
        query.metrics.passes.add(1);
        let mut slices = try_join_all(units.iter().map(async |unit| {
            let mut slice = SliceScan::start(unit).await?;
            slice.prune(&query).await?;
            Ok::<_, Error>(slice)
        }))
        .await?;
        engine.filter(&query, &mut slices).await?;
        let forward = query.spec.order != Order::Reversed;
        let in_pieces =
            forward && !engine.gpu && query.is_changing() && query.piece_credit.load(Relaxed) > 0;
        let mut pass = Self {
            query,
            engine: Some(engine),
            slices,
            ready: VecDeque::new(),
            reversed: Vec::new(),
            piece: if in_pieces { FIRST_PIECE } else { usize::MAX },
            limit: limit.filter(|_| forward).unwrap_or(usize::MAX),
            held: 0,
        };
        pass.select_piece().await?;
        Ok(pass)
    }

    async fn select_piece(&mut self) -> Result<()> {
        let Some(engine) = &mut self.engine else {
            return Ok(());
        };
        let files: Vec<_> = self.slices.iter().map(|slice| Arc::clone(&slice.pages.file)).collect();
        let (mut selections, mut selected) = (Vec::new(), Vec::new());
        for (slice, file) in self.slices.iter_mut().zip(&files) {
            let rest = slice.mask.split_off(self.piece.min(self.limit));
            let mask = std::mem::replace(&mut slice.mask, rest);
            let rows = mask.count();
            if rows > 0 {
                self.limit -= rows;
                self.query.metrics.rows_decoded.add(rows);
                selected.push(Arc::clone(file));
                selections.push(Selection {
                    slice,
                    inputs: &file.plan.projection,
                    mask,
                    residual: false,
                });
            }
        }
        self.ready.extend(selected.into_iter().zip(engine.select(&self.query, selections).await?));
        self.held = self.slices.iter().map(|slice| slice.pages.held).sum();
        self.piece = self.piece.saturating_mul(8);
        self.slices.retain(|slice| self.limit > 0 && slice.mask.any());
        if self.slices.is_empty() {
            self.engine = None;
        }
        Ok(())
    }

    /// Applies the dynamic filters that have changed to the rows that are left.
    async fn refilter(&mut self) -> Result<()> {
        let count =
            |slices: &[SliceScan]| slices.iter().map(|slice| slice.mask.count()).sum::<usize>();
        let before = count(&self.slices);
        for slice in &mut self.slices {
            slice.prune(&self.query).await?;
        }
        if let Some(engine) = &mut self.engine {
            engine.filter(&self.query, &mut self.slices).await?;
        }
        let paid = count(&self.slices) * 2 < before;
        self.query.piece_credit.fetch_add(if paid { 1 } else { -1 }, Relaxed);
        Ok(())
    }

    pub async fn next(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            if let Some(batch) = self.reversed.pop() {
                let backwards = UInt32Array::from_iter_values((0..batch.num_rows() as u32).rev());
                return Ok(Some(take_record_batch(&batch, &backwards)?));
            }
            let Some((file, batches)) = self.ready.front_mut() else {
                if self.engine.is_none() {
                    return Ok(None);
                }
                self.refilter().await?;
                self.select_piece().await?;
                continue;
            };
            while let Some(batch) = batches.next()? {
                let batch = project(&self.query, file, &batch)?;
                if self.query.spec.order != Order::Reversed || batch.num_columns() == 0 {
                    return Ok(Some(batch));
                }
                self.reversed.push(batch);
            }
            self.ready.pop_front();
        }
    }
}

/// Evaluates the query's projection on a batch of its inputs.
pub(super) fn project(query: &Query, file: &ScanFile, inputs: &RecordBatch) -> Result<RecordBatch> {
    let rows = inputs.num_rows();
    let columns =
        file.plan.projection.exprs.iter().map(|expr| expr.evaluate(inputs)?.into_array(rows));
    let columns = columns.collect::<Result<_, _>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    RecordBatch::try_new_with_options(Arc::clone(&query.output), columns, &options)
        .map_err(|error| Error::file(file.metadata.name(), error))
}
