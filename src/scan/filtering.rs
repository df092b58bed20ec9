//! Applies the conjuncts of some slices to their masks, in rounds.
//!
//! A decoder whose calls are cheap takes one conjunct a round, so that each reads only the pages that
//! the others have left. One whose calls are queued takes all that it can in the first round.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::try_join_all;

use super::batches::Batches;
use super::condition::Condition;
use super::decoding::{Decoding, Purpose, Selection, Upcoming};
use super::progress::Coverage;
use super::slice::{Binding, Needs, SliceScan};
use super::unit::Unit;
use crate::Result;
use crate::decode::{Calls, Program, RowMask, Slice};
use crate::filter::{self, Conjunct};
use crate::formula::Evaluator;

/// A remote payload up to this size is fetched with the filter columns, if it is likely to be needed.
const EAGER_BYTES: u64 = 4 << 20;
/// What a queued conjunct is taken to cost. The time spent waiting for a device says nothing of it.
const QUEUED_NANOS_A_ROW: u64 = 3;

/// How many conjuncts of each slice a round takes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Take {
    TheNext,
    AllPrograms,
}

/// The work of one round. Slices are named by their positions.
#[derive(Default)]
struct Round {
    programs: Vec<(Slice, Program)>,
    /// For each of `programs`, its slice and the conjuncts that it stands for.
    owners: Vec<(usize, Vec<Condition>)>,
    residuals: Vec<(usize, Condition)>,
}

impl Decoding<'_> {
    /// Prunes and filters `units`, and returns the slices of those that have a row left.
    pub async fn start(&mut self, units: &[Unit]) -> Result<Vec<SliceScan>> {
        let query = self.query;
        let start = async |unit| {
            let mut slice = SliceScan::start(query, unit).await?;
            slice.prune(query).await.map(|()| slice)
        };
        let mut slices = try_join_all(units.iter().map(start)).await?;
        self.filter(&mut slices).await?;
        Ok(slices)
    }

    /// Applies every pending conjunct, and drops the slices that have no row left.
    pub async fn filter(&mut self, slices: &mut Vec<SliceScan>) -> Result<()> {
        slices.retain(|slice| slice.mask.any());
        let coverage = |slices: &[SliceScan]| Coverage::of(slices.iter().map(|slice| &slice.mask));
        // Only a GPU's passes are planned by these measurements.
        let before = super::devices::may_use_gpus(self.query).then(|| coverage(slices));
        self.prepare_filter(slices).await?;

        let is_queued = self.decoder.capabilities().calls == Calls::Queued;
        let mut take = if is_queued { Take::AllPrograms } else { Take::TheNext };
        while slices.iter().any(|slice| !slice.pending.is_empty()) {
            let (mut round, started) = (Round::default(), Instant::now());
            for (position, slice) in slices.iter_mut().enumerate() {
                self.add_to_round(&mut round, position, slice, take).await?;
            }
            if take == Take::AllPrograms && !round.programs.is_empty() {
                self.load_payload_early(slices).await?;
            }
            take = Take::TheNext;
            for (position, conditions, passed) in self.run(round, slices).await? {
                let (rows, kept) = (slices[position].mask.count(), passed.count());
                match conditions.iter().all(|condition| condition.optional) {
                    true => self.query.metrics.rows_filtered_dynamically.add(rows - kept),
                    false => self.query.metrics.rows_filtered.add(rows - kept),
                }
                if let [condition] = &conditions[..] {
                    let assumed = Duration::from_nanos(QUEUED_NANOS_A_ROW * rows as u64);
                    let time = if is_queued { assumed } else { started.elapsed() };
                    condition.record(passed.len(), rows, kept, time);
                }
                slices[position].mask = passed;
            }
            slices.retain(|slice| slice.mask.any());
        }
        if let Some(before) = before {
            self.query.progress.note_filtered(before, coverage(slices));
        }
        Ok(())
    }

    async fn prepare_filter(&mut self, slices: &mut [SliceScan]) -> Result<()> {
        let (capabilities, mut work) = (self.decoder.capabilities(), Vec::new());
        for slice in slices.iter_mut().filter(|slice| !slice.pending.is_empty()) {
            let is_remote = slice.file().source.is_remote();
            if !is_remote && !capabilities.has_cache {
                continue;
            }
            let mut needs = slice.filter_needs();
            // Rows that pruning has singled out are likely to pass, and this saves a round trip.
            if is_remote && (slice.is_narrowed || slice.file().is_clustered) {
                let payload = slice.needs(&slice.file().plan.projection.inputs);
                if stored_bytes(slice, &payload)? <= EAGER_BYTES {
                    needs.extend(payload);
                }
            }
            work.push(Upcoming { needs, mask: slice.mask.clone(), slice });
        }
        self.prepare(work).await
    }

    /// If nearly every page has been surviving the filter, reads the returned columns now. They are
    /// then uploaded and decompressed along with the filter's, and not after a wait for its result.
    async fn load_payload_early(&mut self, slices: &mut [SliceScan]) -> Result<()> {
        let (query, capabilities) = (self.query, self.decoder.capabilities());
        let pays = query.progress.surviving_page_percent() >= query.options.gpu_eager_percent;
        if !pays || capabilities.has_cache || query.is_changing() {
            return Ok(());
        }
        let payload = |slice: &SliceScan| Needs {
            general: Vec::new(),
            ..slice.needs(&slice.file().plan.projection.inputs)
        };
        let live = slices.iter_mut().filter(|slice| slice.mask.any());
        let work =
            live.map(|slice| Upcoming { needs: payload(slice), mask: slice.mask.clone(), slice });
        self.prepare(work.collect()).await?;
        for slice in slices.iter_mut().filter(|slice| slice.mask.any()) {
            let (plan, mask) = (Arc::clone(&slice.file().plan), slice.mask.clone());
            slice.load(&payload(slice), &mask, self.decoder).await?;
            for input in &plan.projection.inputs {
                let chunks = self.chunks(slice, input, &mask, Purpose::Returning).await?;
                chunks.into_iter().flatten().for_each(|chunk| self.decoder.load_early(chunk));
            }
        }
        Ok(())
    }

    /// Binds a slice's next conjuncts, and adds those that their dictionaries do not settle.
    async fn add_to_round(
        &mut self,
        round: &mut Round,
        position: usize,
        slice: &mut SliceScan,
        take: Take,
    ) -> Result<()> {
        let (mut chunks, mut parts, mut conditions, mut left) = (vec![], vec![], vec![], vec![]);
        while !slice.pending.is_empty() && slice.mask.any() {
            let (condition, rows, started) =
                (slice.pending.remove(0), slice.mask.count(), Instant::now());
            match slice.bind(self.query, &condition.conjunct, chunks.len(), self.decoder).await? {
                Binding::Settled => {
                    condition.record(slice.mask.len(), rows, slice.mask.count(), started.elapsed());
                }
                Binding::Program(own, program) => {
                    chunks.extend(own);
                    parts.push(program);
                    conditions.push(condition);
                }
                Binding::Residual if take == Take::AllPrograms => left.push(condition),
                Binding::Residual => round.residuals.push((position, condition)),
            }
            if take == Take::TheNext {
                break;
            }
        }
        slice.pending.extend(left);
        if !parts.is_empty() && slice.mask.any() {
            let (first_row, mask) = (slice.first_row(), slice.mask.clone());
            round.programs.push((Slice { first_row, mask, chunks }, Program::All(parts)));
            round.owners.push((position, conditions));
        }
        Ok(())
    }

    /// For each slice that has work in the round: its conjuncts, and the rows that pass them.
    async fn run(
        &mut self,
        round: Round,
        slices: &mut [SliceScan],
    ) -> Result<Vec<(usize, Vec<Condition>, RowMask)>> {
        let Round { programs, mut owners, residuals } = round;
        let timer = self.query.metrics.time_filter.start();
        let mut masks =
            if programs.is_empty() { Vec::new() } else { self.decoder.filter(programs).await? };
        drop(timer);
        if !residuals.is_empty() {
            masks.extend(self.evaluate(slices, &residuals).await?);
            owners.extend(residuals.into_iter().map(|(position, own)| (position, vec![own])));
        }
        Ok(owners
            .into_iter()
            .zip(masks)
            .map(|((position, own), mask)| (position, own, mask))
            .collect())
    }

    /// The rows that pass each of `residuals`, which are in the order of their slices.
    async fn evaluate(
        &mut self,
        slices: &mut [SliceScan],
        residuals: &[(usize, Condition)],
    ) -> Result<Vec<RowMask>> {
        let mut conditions = residuals.iter().peekable();
        let selections = slices.iter_mut().enumerate().filter_map(|(position, slice)| {
            let (_, condition) = conditions.next_if(|(own, _)| *own == position)?;
            Some(Selection {
                mask: slice.mask.clone(),
                slice,
                inputs: &condition.conjunct.residual,
            })
        });
        let mut selections = Vec::from_iter(selections);
        let predicates = residuals.iter().map(|(_, Condition { conjunct, .. })| {
            conjunct
                .formula
                .as_ref()
                .filter(|own| self.may_calculate(&own.formulas, &conjunct.residual))
        });
        let predicates = predicates.collect::<Option<Vec<_>>>();
        if let Some(predicates) = predicates
            && let Some(masks) = self.filter_calculated(&mut selections, &predicates).await?
        {
            return Ok(masks);
        }
        let selected = self.select(selections, Purpose::Filtering).await?;
        let _timer = self.query.metrics.time_filter.start();
        let each = selected.into_iter().zip(residuals);
        each.map(|(batches, (at, condition))| on_host(batches, condition, slices[*at].mask.clone()))
            .collect()
    }
}

/// Those rows of `mask`, which `batches` has, that pass a conjunct.
fn on_host(mut batches: Batches, condition: &Condition, mut mask: RowMask) -> Result<RowMask> {
    let Conjunct { residual, formula, .. } = &*condition.conjunct;
    let mut formula = formula.as_ref().map(|own| (Evaluator::new(Arc::clone(&own.formulas)), own));
    let (mut results, mut done) = (RowMask::filled(mask.count(), false), 0);
    while let Some(columns) = batches.next_columns()? {
        let rows = columns.rows;
        let passed = match &mut formula {
            Some((evaluator, predicate)) => evaluator.passing(predicate, &columns),
            None => filter::evaluate(&residual.exprs[0], &residual.schema, rows, columns.arrays),
        };
        match passed {
            Ok(passed) => results.add_at(done, &passed),
            // It may be failing on rows that a filter above the scan removes.
            Err(_) if condition.optional => results.fill(done..done + rows, true),
            Err(error) => return Err(error),
        }
        done += rows;
    }
    mask.retain(&results);
    Ok(mask)
}

/// The bytes that a slice would read for `needs`.
fn stored_bytes(slice: &SliceScan, needs: &Needs) -> Result<u64> {
    let leaves: Vec<_> = slice.uncached(needs).chain(needs.general.iter().copied()).collect();
    let ranges = slice.pages.bytes.ranges(&leaves, &slice.mask)?;
    Ok(ranges.iter().map(|(_, range)| range.end - range.start).sum())
}
