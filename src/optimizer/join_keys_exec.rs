//! The node that passes a join's build side through, and collects its keys.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{NullEquality, Result, Statistics};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{Column, DynamicFilterPhysicalExpr, lit};
use datafusion::physical_plan::execution_plan::CardinalityEffect;
use datafusion::physical_plan::metrics::{
    ExecutionPlanMetricsSet, MetricBuilder, MetricType, MetricsSet,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs,
    apply_expression_roots,
};
use futures::TryStreamExt;
use itertools::Itertools;
use parking_lot::Mutex;

use super::Plan;
use super::lineage::column_of;
use crate::decode::Sieve;
use crate::filter::{InKeySet, Members};

/// For each batch, an array for each key.
type Keys = Vec<Vec<ArrayRef>>;

/// Fills in some dynamic filters once all its partitions have ended. Where they run in different
/// processes that never happens, and the filters go on passing every row.
#[derive(Clone, Debug)]
pub(crate) struct JoinKeysExec {
    input: Plan,
    pub keys: Vec<PhysicalExprRef>,
    /// The children of each are columns, which stand for positions among the keys.
    pub filters: Vec<PhysicalExprRef>,
    pub nulls: NullEquality,
    run: Arc<Mutex<Run>>,
    metrics: ExecutionPlanMetricsSet,
}

#[derive(Debug, Default)]
struct Run {
    /// For each partition that has ended, its keys.
    ended: Vec<Option<Keys>>,
    /// The memory of the filters' sets.
    reservation: Option<MemoryReservation>,
}

impl JoinKeysExec {
    pub fn new(
        input: Plan,
        keys: Vec<PhysicalExprRef>,
        filters: Vec<PhysicalExprRef>,
        nulls: NullEquality,
    ) -> Self {
        Self {
            input,
            keys,
            filters,
            nulls,
            run: Arc::default(),
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    /// A filter on the keys at these positions.
    pub(super) fn filter_of(keys: &[usize]) -> PhysicalExprRef {
        let columns = keys.iter().map(|&key| Arc::new(Column::new(&Self::key_name(key), key)) as _);
        Arc::new(DynamicFilterPhysicalExpr::new(columns.collect(), lit(true)))
    }

    pub fn key_name(position: usize) -> String {
        format!("join_key_{position}")
    }

    fn dynamic_filters(&self) -> impl Iterator<Item = &DynamicFilterPhysicalExpr> {
        self.filters.iter().filter_map(|filter| filter.downcast_ref())
    }

    fn keys_of(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        self.keys.iter().map(|key| key.evaluate(batch)?.into_array(batch.num_rows())).collect()
    }

    fn end(&self, partition: usize, keys: Keys, context: &TaskContext) -> Result<()> {
        let run = &mut *self.run.lock();
        run.ended.resize(self.properties().partitioning.partition_count(), None);
        run.ended[partition] = Some(keys);
        if run.ended.contains(&None) {
            return Ok(());
        }
        let builder = || MetricBuilder::new(&self.metrics).with_type(MetricType::Summary);
        let time = builder().subset_time("time_key_sets", partition);
        let _timer = time.timer();
        let batches = Vec::from_iter(run.ended.drain(..).flatten().flatten());
        let rows = batches.iter().map(|keys| keys[0].len()).sum();
        builder().counter("keys_collected", partition).add(rows);
        let consumer = MemoryConsumer::new("JoinKeysExec");
        let reservation = run.reservation.insert(consumer.register(context.memory_pool()));
        for filter in &self.filters {
            let dynamic =
                filter.downcast_ref::<DynamicFilterPhysicalExpr>().expect("it was made so");
            // The join needs its memory more, and is right without the filter.
            let before = reservation.size();
            if reservation.try_grow(Sieve::most_bytes(rows)).is_ok() {
                let columns = Vec::from_iter(filter.children().into_iter().cloned());
                let own = |keys: &Vec<ArrayRef>| {
                    columns.iter().filter_map(column_of).map(|key| Arc::clone(&keys[key])).collect()
                };
                let members =
                    Members::collect(&Vec::from_iter(batches.iter().map(own)), self.nulls)?;
                reservation.resize(before + members.bytes());
                builder().counter("key_set_bytes", partition).add(members.bytes());
                dynamic.update(Arc::new(InKeySet::new(columns, members)))?;
            }
            dynamic.mark_complete();
        }
        Ok(())
    }
}

impl DisplayAs for JoinKeysExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        if !matches!(format, DisplayFormatType::TreeRender) {
            write!(f, "JoinKeysExec: ")?;
        }
        write!(f, "keys=[{}]", self.keys.iter().join(", "))
    }
}

impl ExecutionPlan for JoinKeysExec {
    fn name(&self) -> &'static str {
        "JoinKeysExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn cardinality_effect(&self) -> CardinalityEffect {
        CardinalityEffect::Equal
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self::new(
            children.swap_remove(0),
            self.keys.clone(),
            self.filters.clone(),
            self.nulls,
        )))
    }

    fn reset_state(self: Arc<Self>) -> Result<Plan> {
        self.dynamic_filters().for_each(DynamicFilterPhysicalExpr::reset);
        Ok(Arc::new(Self {
            run: Arc::default(),
            metrics: ExecutionPlanMetricsSet::new(),
            ..Self::clone(&self)
        }))
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(self.keys.iter().chain(&self.filters), f)
    }

    fn dynamic_expressions_produced(&self) -> Vec<PhysicalExprRef> {
        self.filters.clone()
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        // A plan that is run again may have other keys.
        self.dynamic_filters()
            .filter(|own| own.is_complete())
            .for_each(DynamicFilterPhysicalExpr::reset);
        let input = self.input.execute(partition, Arc::clone(&context))?;
        let start = (self.clone(), input, Keys::new(), context);
        let batches = futures::stream::try_unfold(
            start,
            move |(own, mut input, mut keys, context)| async move {
                let Some(batch) = input.try_next().await? else {
                    return own.end(partition, keys, &context).map(|()| None);
                };
                keys.push(own.keys_of(&batch)?);
                Ok(Some((batch, (own, input, keys, context))))
            },
        );
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition)]
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        Ok(Arc::clone(&inputs[0]))
    }

    #[cfg(feature = "proto")]
    fn try_to_proto(
        &self,
        ctx: &datafusion::physical_plan::proto::ExecutionPlanEncodeCtx<'_>,
    ) -> Result<Option<datafusion_proto::protobuf::PhysicalPlanNode>> {
        ctx.encode_child(&crate::table::Carrier::of_join_keys(self)?).map(Some)
    }
}
