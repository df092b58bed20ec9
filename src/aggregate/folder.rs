//! Folds one partition's batches, and chooses the kind of table that suits their keys.
//!
//! | keys | table |
//! |---|---|
//! | ascending | none: each batch's runs of equal keys become states |
//! | few combinations | dense: a slot for each, found by arithmetic |
//! | others | hashed |
//! | hashed, and nearly all distinct | none: each row becomes a state |

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::DataType;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_plan::metrics::{
    Count, ExecutionPlanMetricsSet, MetricBuilder, MetricType, Time,
};

use super::combinations::Combinations;
use super::groups::{Axis, Groups};
use super::keys::{Key, Numbering};
use super::plan::KeyPlan;
use super::runs::{Runs, is_ascending};
use super::spec::Aggregate;
use super::states::{Used, into_batch};
use super::stock::{Arguments, Stock};
use super::{FoldPlan, Folding};
use crate::Result;
use crate::decode::cpu::{Slots, Words};
use crate::decode::{Bounds, Measure, Totals};
use crate::formula::{Columns, Evaluator, Values};

/// A dense table may have this many slots, and this many more for each row seen so far.
const DENSE_SLOTS: (usize, usize) = (4096, 8);
/// Past this many, a dense table misses the caches as often as a hashed one.
const MOST_DENSE_SLOTS: usize = 1 << 22;
/// DataFusion's accumulators can take far more for an empty slot than a measure does.
const MOST_STOCK_SLOTS: usize = 1 << 16;
/// A row costs our hashed table far less than a state costs the final aggregate, and keys repeat more
/// as the table fills. So unless nearly all rows are distinct, it is given this many times the rows
/// that DataFusion would give its own.
const PATIENCE: usize = 8;
const NEARLY_ALL: f64 = 0.97;
/// Slots are numbered in a `u32`.
const MOST_HASHED_SLOTS: usize = 1 << 28;

/// What one partition's folder has done.
#[derive(Clone)]
pub(crate) struct FoldMetrics {
    folded: Count,
    folded_on_gpu: Count,
    passed_on: Count,
    flushes: Count,
    time: Time,
}

impl FoldMetrics {
    pub fn new(all: &ExecutionPlanMetricsSet, partition: usize) -> Self {
        let builder = || MetricBuilder::new(all).with_type(MetricType::Summary);
        Self {
            folded: builder().counter("rows_folded", partition),
            folded_on_gpu: builder().counter("rows_folded_on_gpu", partition),
            passed_on: builder().counter("rows_passed_on", partition),
            flushes: builder().counter("flushes_for_memory", partition),
            time: builder().subset_time("time_fold", partition),
        }
    }
}

/// What has been seen of one key, over all tables.
#[derive(Clone, Copy, Default)]
struct Seen {
    bounds: Option<Bounds>,
    /// The most values that an axis has numbered.
    distinct: usize,
}

pub(crate) struct Folder {
    folding: Arc<Folding>,
    measures: Vec<Measure>,
    evaluator: Option<Evaluator>,
    /// The table: its slots, their totals, and for each aggregate its accumulator if it takes one.
    groups: Option<Groups>,
    totals: Totals,
    stock: Vec<Option<Stock>>,
    /// For each measure, whether its steps have been given up. Its aggregates then stay with DataFusion.
    is_given_up: Vec<bool>,
    seen: Vec<Seen>,
    rows_seen: usize,
    rows_in_table: usize,
    states_of_runs: usize,
    /// When this many rows have been seen, a dense table is considered again.
    next_review: usize,
    is_passing_on: bool,
    /// A hashed table is abandoned if, of this many rows, this share are groups of their own.
    probe: (usize, f64),
    batch_size: usize,
    ready: VecDeque<RecordBatch>,
    reservation: MemoryReservation,
    metrics: FoldMetrics,
}

impl Folder {
    /// `name` is what the memory pool calls it.
    pub fn new(
        folding: Arc<Folding>,
        context: &TaskContext,
        name: String,
        metrics: FoldMetrics,
    ) -> Self {
        let settings = &context.session_config().options().execution;
        Self {
            measures: folding.measures(),
            evaluator: None,
            groups: None,
            totals: Totals::default(),
            stock: Vec::new(),
            is_given_up: vec![false; folding.measured.len()],
            seen: vec![Seen::default(); folding.keys],
            rows_seen: 0,
            rows_in_table: 0,
            states_of_runs: 0,
            next_review: 0,
            is_passing_on: false,
            probe: (
                settings.skip_partial_aggregation_probe_rows_threshold,
                settings.skip_partial_aggregation_probe_ratio_threshold,
            ),
            batch_size: context.session_config().batch_size(),
            ready: VecDeque::new(),
            reservation: MemoryConsumer::new(name)
                .with_can_spill(true)
                .register(context.memory_pool()),
            metrics,
            folding,
        }
    }

    pub fn folding(&self) -> &Arc<Folding> {
        &self.folding
    }

    /// The next batch of states that has been flushed.
    pub fn pop(&mut self) -> Option<RecordBatch> {
        let next = self.ready.pop_front();
        if self.ready.is_empty() && self.groups.is_none() {
            self.reservation.free();
        }
        next
    }

    /// Passes on the states that a GPU has made of so many `rows`.
    pub fn add_states(&mut self, states: &RecordBatch, rows: usize) {
        self.metrics.folded.add(rows);
        self.metrics.folded_on_gpu.add(rows);
        self.push(states);
    }

    fn push(&mut self, states: &RecordBatch) {
        let (len, size) = (states.num_rows(), self.batch_size);
        self.ready.extend((0..len).step_by(size).map(|at| states.slice(at, size.min(len - at))));
    }

    /// Folds a batch of the inputs of `plan`.
    pub fn add(&mut self, plan: &FoldPlan, columns: &Columns) -> Result<()> {
        if columns.rows == 0 {
            return Ok(());
        }
        let (time, rows) = (self.metrics.time.clone(), columns.rows);
        let _timer = time.timer();
        self.evaluator.take_if(|last| !Arc::ptr_eq(&last.formulas, &plan.formulas));
        let evaluator =
            self.evaluator.get_or_insert_with(|| Evaluator::new(Arc::clone(&plan.formulas)));
        let results = evaluator.steps(columns);
        let words = |step: &Option<usize>| results[(*step)?].clone();
        let key = |(key, &part): (&KeyPlan, &usize)| match key {
            KeyPlan::Words(step) if let Some(words) = &results[*step] => {
                Ok(Key::Words(words.clone()))
            }
            KeyPlan::Choice(step, entries) if let Some(positions) = &results[*step] => {
                let codes = positions.values().iter().map(|&own| own as u32).collect();
                Ok(Key::Values(Values::Coded(codes, Arc::clone(entries))))
            }
            _ => evaluator.part(part, columns).map(Key::Values),
        };
        let mut keys = plan.keys.iter().zip(&plan.parts).map(key).collect::<Result<Vec<_>>>()?;
        // A table takes in even the entries that no row uses, and a dictionary's keys may not fit those.
        for (position, key) in keys.iter_mut().enumerate() {
            if let own @ DataType::Dictionary(codes, _) = self.folding.key_type(position)
                && codes.primitive_width() < Some(4)
            {
                *key = Key::Values(Values::Flat(key.flat(own)?));
            }
        }
        let words = Vec::from_iter(plan.measures.iter().map(words));
        if words.iter().zip(&self.is_given_up).any(|(words, known)| words.is_none() && !known) {
            self.flush()?;
            (self.is_given_up.iter_mut().zip(&words))
                .for_each(|(own, words)| *own |= words.is_none());
        }
        self.rows_seen += rows;
        let batch = Batch { plan, columns, words };
        if keys.is_empty() {
            self.groups = Some(Groups::Dense(Vec::new()));
            self.accumulate(&batch, Slots::First(rows), 1)?;
        } else {
            self.add_by_keys(&batch, &keys)?;
        }
        self.reserve()
    }

    fn add_by_keys(&mut self, batch: &Batch, keys: &[Key]) -> Result<()> {
        let rows = batch.columns.rows;
        let is_hashed = matches!(self.groups, Some(Groups::Hashed(_)));
        let is_reviewed = (is_hashed || self.is_passing_on) && self.rows_seen >= self.next_review;
        if !is_reviewed
            && let Some(groups) = &mut self.groups
            && let Some(slots) = groups.assign(keys, rows)?
        {
            let len = groups.slots();
            return self.accumulate(batch, Slots::Each(&slots), len);
        }
        if is_reviewed || !self.is_passing_on {
            self.next_review = 2 * self.rows_seen;
            self.note_seen(keys);
            if let Some(runs) = self.runs(keys, rows) {
                return self.add_runs(batch, keys, &runs);
            }
            if let Some(dense) = self.dense(keys, rows)? {
                self.flush()?;
                (self.groups, self.is_passing_on) = (Some(dense), false);
            } else if !is_hashed && !self.is_passing_on {
                self.flush()?;
                self.groups = Some(Groups::Hashed(Combinations::try_new(&self.folding, keys)?));
            }
        }
        let Some(groups) = &mut self.groups else {
            return self.pass_on(batch, keys);
        };
        // Keys whose hashes collide take new numbers each time, which can fill even a new dense table.
        let Some(slots) = groups.assign(keys, rows)? else {
            self.groups = Some(Groups::Hashed(Combinations::try_new(&self.folding, keys)?));
            return self.add_by_keys(batch, keys);
        };
        let len = groups.slots();
        self.accumulate(batch, Slots::Each(&slots), len)
    }

    fn note_seen(&mut self, keys: &[Key]) {
        for (position, (seen, key)) in self.seen.iter_mut().zip(keys).enumerate() {
            if let Key::Words(words) = key
                && !words.is_all_null()
            {
                let (low, high) = words.measured_bounds();
                let (least, most) = seen.bounds.unwrap_or((low, high));
                seen.bounds = Some((least.min(low), most.max(high)));
            }
            if let Some(Groups::Dense(axes)) = &self.groups {
                match &axes[position] {
                    Axis::Numbered(numbering, _) => {
                        seen.distinct = seen.distinct.max(numbering.len())
                    }
                    // The table's room counts as seen, so that each new table is larger by a share.
                    Axis::Range((low, high)) => {
                        seen.bounds = seen.bounds.map(|own| (own.0.min(*low), own.1.max(*high)));
                    }
                }
            }
        }
    }

    /// The batch's runs, if folding those is best.
    fn runs(&self, keys: &[Key], rows: usize) -> Option<Runs> {
        let (low, high) = self.seen[0].bounds?;
        // With more states than the first key has values, a table may have merged some.
        let may_repeat = self.states_of_runs as u64 > high.abs_diff(low);
        let runs = (!may_repeat && is_ascending(&keys[0])).then(|| Runs::of(keys, rows))?;
        runs.filter(|runs| keys.len() == 1 || 2 * runs.starts.len() <= rows)
    }

    /// A dense table with room for all that has been seen, unless it would be too large.
    fn dense(&self, keys: &[Key], rows: usize) -> Result<Option<Groups>> {
        let has_stock = self.folding.aggregates.iter().any(|own| self.is_stock(own));
        let most = (DENSE_SLOTS.0 + DENSE_SLOTS.1 * self.rows_seen).min(if has_stock {
            MOST_STOCK_SLOTS
        } else {
            MOST_DENSE_SLOTS
        });
        let (mut axes, mut slots) = (Vec::new(), 1usize);
        for (position, (key, seen)) in keys.iter().zip(&self.seen).enumerate() {
            let axis = match key {
                Key::Words(_) => {
                    let (low, high) = seen.bounds.unwrap_or_default();
                    let spare = (high.abs_diff(low) / 8) as i64;
                    Axis::Range((low.saturating_sub(spare), high.saturating_add(spare)))
                }
                // A hashed table of one key numbers it in the same way, and can grow.
                Key::Values(_) if keys.len() == 1 => return Ok(None),
                Key::Values(_) => {
                    let mut numbering = Numbering::of_key(&self.folding, position)?;
                    numbering.number(std::slice::from_ref(key), rows)?;
                    let room = numbering.len().max(seen.distinct).next_power_of_two();
                    Axis::Numbered(numbering, room)
                }
            };
            slots = slots.saturating_mul(axis.len());
            if slots > most {
                return Ok(None);
            }
            axes.push(axis);
        }
        let bytes = slots * (8 + 24 * self.measures.len());
        let is_granted = self.reservation.try_resize(bytes.max(self.reservation.size())).is_ok();
        Ok(is_granted.then_some(Groups::Dense(axes)))
    }

    fn is_stock(&self, aggregate: &Aggregate) -> bool {
        aggregate.native.is_none_or(|(_, measure)| self.is_given_up[measure])
    }

    fn add_runs(&mut self, batch: &Batch, keys: &[Key], runs: &Runs) -> Result<()> {
        self.flush()?;
        self.states_of_runs += runs.starts.len();
        self.accumulate(batch, Slots::Each(&runs.slots), runs.starts.len())?;
        let key = |(at, key): (usize, &Key)| key.at(&runs.starts, self.folding.key_type(at));
        let keys = keys.iter().enumerate().map(key).collect::<Result<_>>()?;
        self.emit(keys, &Used::All)
    }

    fn pass_on(&mut self, batch: &Batch, keys: &[Key]) -> Result<()> {
        let rows = batch.columns.rows;
        self.metrics.passed_on.add(rows);
        self.totals = Totals::of_rows(rows, self.measures.iter().zip(&batch.words));
        let convert =
            |own| self.is_stock(own).then(|| Stock::converted(own, &batch.arguments(own)?));
        self.stock = self
            .folding
            .aggregates
            .iter()
            .map(|own| convert(own).transpose())
            .collect::<Result<_>>()?;
        let key = |(at, key): (usize, &Key)| key.flat(self.folding.key_type(at));
        let keys = keys.iter().enumerate().map(key).collect::<Result<_>>()?;
        self.emit(keys, &Used::All)
    }

    /// Adds a batch to a table of `len` slots.
    fn accumulate(&mut self, batch: &Batch, slots: Slots, len: usize) -> Result<()> {
        self.metrics.folded.add(batch.columns.rows);
        self.rows_in_table += batch.columns.rows;
        if self.measures.is_empty() && self.groups.as_ref().is_some_and(Groups::are_all_used) {
            // Counts would only tell which slots are used, and each could miss the caches.
            self.totals.rows.resize(len, 1);
        } else {
            self.totals.grow(len, &self.measures);
            self.totals.count(slots);
        }
        for (position, words) in batch.words.iter().enumerate() {
            if let Some(words) = words.as_ref().filter(|_| !self.is_given_up[position]) {
                self.totals.add(position, self.measures[position], slots, words);
            }
        }
        if self.stock.is_empty() {
            let make =
                |own| self.is_stock(own).then(|| Stock::try_new(own, &self.folding)).transpose();
            self.stock = self.folding.aggregates.iter().map(make).collect::<Result<_>>()?;
        }
        for (aggregate, stock) in self.folding.aggregates.iter().zip(&mut self.stock) {
            let (Some(stock), Some(evaluator)) = (stock, &mut self.evaluator) else {
                continue;
            };
            if !aggregate.ignores_repeats() {
                stock.add(batch.arguments(aggregate)?, slots, len)?;
                continue;
            }
            match evaluator.part(batch.plan.parts[aggregate.arguments.start], batch.columns)? {
                Values::Coded(codes, entries) => stock.add_coded(&codes, &entries, slots, len)?,
                Values::Flat(all) => {
                    stock.add(Arguments { arrays: vec![all], passing: None }, slots, len)?
                }
            }
        }
        Ok(())
    }

    /// Counts the table in the memory pool, and flushes it if it has grown too large.
    fn reserve(&mut self) -> Result<()> {
        let Some(groups) = &self.groups else {
            return Ok(());
        };
        if let Groups::Hashed(_) = groups {
            let (rows, (enough, share)) = (self.rows_in_table, self.probe);
            let share = if rows / PATIENCE >= enough { share } else { share.max(NEARLY_ALL) };
            self.is_passing_on = rows >= enough && groups.slots() as f64 > share * rows as f64;
            if self.is_passing_on || groups.slots() > MOST_HASHED_SLOTS {
                return self.flush();
            }
        }
        let stock: usize = self.stock.iter().flatten().map(Stock::bytes).sum();
        if self.reservation.try_resize(groups.bytes() + self.totals.bytes() + stock).is_err() {
            self.metrics.flushes.add(1);
            self.flush()?;
        }
        Ok(())
    }

    /// Turns the table into batches of states, and leaves none.
    pub fn flush(&mut self) -> Result<()> {
        let Some(groups) = self.groups.take().filter(|_| self.rows_in_table > 0) else {
            return Ok(());
        };
        let slots = Used::slots(&self.totals);
        let keys = groups.into_keys(&slots, &self.folding)?;
        self.emit(
            keys,
            &if slots.len() == self.totals.rows.len() { Used::All } else { Used::Only(slots) },
        )
    }

    fn emit(&mut self, keys: Vec<ArrayRef>, used: &Used) -> Result<()> {
        let (totals, stock) = (std::mem::take(&mut self.totals), std::mem::take(&mut self.stock));
        self.rows_in_table = 0;
        self.push(&into_batch(&self.folding, keys, &totals, stock, used)?);
        Ok(())
    }
}

/// A batch, and the words of each measure that was not given up on it.
struct Batch<'a> {
    plan: &'a FoldPlan,
    columns: &'a Columns,
    words: Vec<Option<Words>>,
}

impl Batch<'_> {
    fn arguments(&self, aggregate: &Aggregate) -> Result<Arguments> {
        let part = |expr: usize| &self.plan.formulas.parts[self.plan.parts[expr]];
        let passing = aggregate.filter.map(|filter| part(filter).on_rows(self.columns, None));
        let passing = passing.transpose()?.map(|passing| passing.as_boolean().clone());
        let argument = |expr| part(expr).on_rows(self.columns, passing.as_ref());
        Ok(Arguments {
            arrays: aggregate.arguments.clone().map(argument).collect::<Result<_>>()?,
            passing,
        })
    }
}
