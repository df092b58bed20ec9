//! Some units on one decoder: filter columns to a mask, then the surviving payload to batches.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{RecordBatch, RecordBatchOptions, UInt32Array};
use arrow::compute::take_record_batch;

use super::batches::Batches;
use super::decoding::{Decoding, Purpose, Selection};
use super::planner::PassPlan;
use super::slice::SliceScan;
use super::unit::ScanFile;
use super::{Order, Query};
use crate::aggregate::Folder;
use crate::decode::{Calls, Decoder};
use crate::{Error, Result};

/// While a dynamic filter can change, a pass returns this many rows before it looks at the filter
/// again, and then ever more.
const FIRST_PIECE: usize = 1024;

/// A pass whose first rows are ready.
pub(super) struct Pass {
    query: Arc<Query>,
    /// Dropped before the decoder, whose end wakes passes that may need the cached chunks of these.
    slices: Vec<SliceScan>,
    /// Given up as soon as nothing is left to select, which frees a GPU for other passes.
    decoder: Option<Box<dyn Decoder>>,
    selected: VecDeque<(Arc<ScanFile>, Batches)>,
    /// The batches of a slice that is returned back to front, in their stored order.
    reversed: Vec<RecordBatch>,
    /// Batches that were decoded before anyone asked for them.
    decoded: VecDeque<RecordBatch>,
    /// The states that the decoder has made of all its rows, and how many those were.
    states: Option<(RecordBatch, usize)>,
    /// How many rows to select next.
    piece: usize,
    limit: usize,
    /// About the most memory that it holds.
    pub held: usize,
}

impl Pass {
    /// Prunes and filters the units of `plan`, and fetches the first of at most `limit` rows.
    pub async fn start(
        query: &Arc<Query>,
        plan: &PassPlan,
        mut decoder: Box<dyn Decoder>,
        limit: Option<usize>,
    ) -> Result<Box<Self>> {
        query.metrics.passes.add(1);
        let mut decoding = Decoding { query, decoder: &mut *decoder };
        let mut slices = decoding.start(&plan.units).await?;
        let mut states = None;
        if let Some(folding) = &query.folding
            && let Some(batch) = decoding.fold(&mut slices, folding).await?
        {
            let rows = slices.drain(..).map(|slice| slice.mask.count()).sum();
            query.metrics.rows_decoded.add(rows);
            states = Some((batch, rows));
        }
        let is_forward = query.spec.order != Order::Reversed;
        let in_pieces = is_forward
            && decoder.capabilities().calls == Calls::Inline
            && query.folding.is_none()
            && query.is_changing()
            && query.piece_credit.load(Relaxed) > 0;
        let mut pass = Box::new(Self {
            query: Arc::clone(query),
            decoder: Some(decoder),
            slices,
            selected: VecDeque::new(),
            reversed: Vec::new(),
            decoded: VecDeque::new(),
            states,
            piece: if in_pieces { FIRST_PIECE } else { usize::MAX },
            limit: limit.filter(|_| is_forward).unwrap_or(usize::MAX),
            held: plan.bytes,
        });
        pass.select_piece().await?;
        Ok(pass)
    }

    async fn select_piece(&mut self) -> Result<()> {
        let Some(decoder) = &mut self.decoder else {
            return Ok(());
        };
        let files: Vec<_> = self.slices.iter().map(|slice| Arc::clone(slice.file())).collect();
        let (mut selections, mut owners) = (Vec::new(), Vec::new());
        for (slice, file) in self.slices.iter_mut().zip(&files) {
            let rest = slice.mask.split_off(self.piece.min(self.limit));
            let mask = std::mem::replace(&mut slice.mask, rest);
            let rows = mask.count();
            if rows > 0 {
                self.limit -= rows;
                self.query.metrics.rows_decoded.add(rows);
                owners.push(Arc::clone(file));
                selections.push(Selection { slice, inputs: &file.plan.projection, mask });
            }
        }
        let mut decoding = Decoding { query: &self.query, decoder: &mut **decoder };
        self.selected
            .extend(owners.into_iter().zip(decoding.select(selections, Purpose::Returning).await?));
        // A page can reach past its unit, so a pass can read more than was planned.
        self.held = self.held.max(self.slices.iter().map(|slice| slice.pages.bytes.held).sum());
        self.piece = self.piece.saturating_mul(8);
        self.slices.retain(|slice| self.limit > 0 && slice.mask.any());
        if self.slices.is_empty() {
            self.decoder = None;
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
        if let Some(decoder) = &mut self.decoder {
            Decoding { query: &self.query, decoder: &mut **decoder }
                .filter(&mut self.slices)
                .await?;
        }
        let has_paid = count(&self.slices) * 2 < before;
        self.query.piece_credit.fetch_add(if has_paid { 1 } else { -1 }, Relaxed);
        Ok(())
    }

    /// Decodes batches now, until they take `most_bytes` or there is no more.
    pub async fn decode_ahead(&mut self, most_bytes: usize) -> Result<()> {
        let mut bytes = 0;
        while bytes < most_bytes
            && let Some(batch) = self.decode_next().await?
        {
            bytes += batch.get_array_memory_size();
            self.decoded.push_back(batch);
            // A cancelled read stops here, and other tasks get their turn.
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    /// Gives `folder` more of its rows. Returns false if there were none left.
    pub fn fold_next(&mut self, folder: &mut Folder) -> Result<bool> {
        if let Some((states, rows)) = self.states.take() {
            folder.add_states(&states, rows);
            return Ok(true);
        }
        while let Some((file, batches)) = self.selected.front_mut() {
            let timer = self.query.metrics.time_batches.start();
            if let Some(columns) = batches.next_columns()? {
                drop(timer);
                let plan = file.plan.fold.as_ref().expect("a scan that folds has planned to");
                return folder.add(plan, &columns).map(|()| true);
            }
            self.selected.pop_front();
        }
        Ok(false)
    }

    pub async fn next(&mut self) -> Result<Option<RecordBatch>> {
        match self.decoded.pop_front() {
            Some(batch) => Ok(Some(batch)),
            None => self.decode_next().await,
        }
    }

    async fn decode_next(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            if let Some(batch) = self.reversed.pop() {
                let backwards = UInt32Array::from_iter_values((0..batch.num_rows() as u32).rev());
                return Ok(Some(take_record_batch(&batch, &backwards)?));
            }
            let Some((file, batches)) = self.selected.front_mut() else {
                if self.decoder.is_none() {
                    return Ok(None);
                }
                self.refilter().await?;
                self.select_piece().await?;
                continue;
            };
            let _timer = self.query.metrics.time_batches.start();
            while let Some(batch) = batches.next()? {
                let batch = project(&self.query, file, &batch)?;
                if self.query.spec.order != Order::Reversed || batch.num_columns() == 0 {
                    return Ok(Some(batch));
                }
                self.reversed.push(batch);
            }
            self.selected.pop_front();
        }
    }
}

/// Evaluates the query's projection on a batch of its inputs.
pub(crate) fn project(query: &Query, file: &ScanFile, inputs: &RecordBatch) -> Result<RecordBatch> {
    let rows = inputs.num_rows();
    let columns =
        file.plan.projection.exprs.iter().map(|expr| expr.evaluate(inputs)?.into_array(rows));
    let columns = columns.collect::<Result<_, _>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    RecordBatch::try_new_with_options(Arc::clone(&query.output), columns, &options)
        .map_err(|error| Error::file(file.metadata.name(), error))
}
