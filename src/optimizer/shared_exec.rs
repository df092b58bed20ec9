//! The node that computes once what several parts of a plan would each compute.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::metrics::{
    ExecutionPlanMetricsSet, MetricBuilder, MetricType, MetricsSet,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, collect_partitioned,
};
use futures::future::{BoxFuture, Shared, WeakShared};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::Plan;

/// The batches of each partition.
struct Rows {
    partitions: Vec<Vec<RecordBatch>>,
    _memory: MemoryReservation,
}

type Computing = BoxFuture<'static, Result<Arc<Rows>, Arc<DataFusionError>>>;

/// What the copies of one subplan have in common.
#[derive(Default)]
pub(super) struct Common {
    /// The latest computation. It is cancelled once nobody waits for it.
    latest: Option<WeakShared<Computing>>,
    /// The same once it has ended, until the partitions of all copies have had their rows.
    kept: Option<Shared<Computing>>,
    served: usize,
}

/// One of several copies of a subplan. The first that is asked for rows runs its input to the end, and
/// the others return the same batches without running theirs.
#[derive(Clone)]
pub(crate) struct SharedExec {
    input: Plan,
    copies: usize,
    common: Arc<Mutex<Common>>,
    metrics: ExecutionPlanMetricsSet,
}

impl SharedExec {
    /// One of so many `copies`, which are all given the same `common`.
    pub(super) fn new(input: Plan, copies: usize, common: Arc<Mutex<Common>>) -> Self {
        Self { input, copies, common, metrics: ExecutionPlanMetricsSet::new() }
    }

    /// A copy that knows of no other, as one does that has been deserialized.
    #[cfg(feature = "proto")]
    pub fn alone(input: Plan) -> Self {
        Self::new(input, 1, Arc::default())
    }

    /// Joins the computation of the rows, or starts it.
    fn computation(&self, context: Arc<TaskContext>) -> Shared<Computing> {
        let mut common = self.common.lock();
        if let Some(started) = common.latest.as_ref().and_then(WeakShared::upgrade) {
            return started;
        }
        // A plan that was cancelled cannot simply be executed again.
        let (input, is_again) = (Arc::clone(&self.input), common.latest.is_some());
        let compute = async move {
            let input = if is_again { reset_plan_states(input)? } else { input };
            let memory = MemoryConsumer::new("SharedExec").register(context.memory_pool());
            let partitions = collect_partitioned(input, context).await?;
            // The batches are mostly slices of a few large ones.
            let columns = partitions.iter().flatten().flat_map(RecordBatch::columns);
            memory.grow(columns.filter_map(|own| own.to_data().get_slice_memory_size().ok()).sum());
            Ok(Arc::new(Rows { partitions, _memory: memory }))
        };
        let started = compute.map_err(Arc::new).boxed().shared();
        common.latest = started.downgrade();
        started
    }

    async fn rows(&self, context: Arc<TaskContext>) -> Result<Arc<Rows>> {
        let computation = self.computation(context);
        let rows = computation.clone().await;
        let mut common = self.common.lock();
        common.served =
            (common.served + 1) % (self.copies * self.properties().partitioning.partition_count());
        common.kept = (common.served > 0).then_some(computation);
        rows.map_err(DataFusionError::Shared)
    }
}

impl fmt::Debug for SharedExec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple(self.name()).field(&self.input).finish()
    }
}

impl DisplayAs for SharedExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if matches!(format, DisplayFormatType::TreeRender) { "" } else { self.name() })
    }
}

impl ExecutionPlan for SharedExec {
    fn name(&self) -> &'static str {
        "SharedExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self::new(children.swap_remove(0), self.copies, Arc::clone(&self.common))))
    }

    fn reset_state(self: Arc<Self>) -> Result<Plan> {
        *self.common.lock() = Common::default();
        Ok(Arc::new(Self { metrics: ExecutionPlanMetricsSet::new(), ..Self::clone(&self) }))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        // Kept rows cannot be spilled, so under a limit each copy computes its own.
        if self.copies == 1
            || !matches!(context.memory_pool().memory_limit(), MemoryLimit::Infinite)
        {
            return self.input.execute(partition, context);
        }
        let builder = MetricBuilder::new(&self.metrics).with_type(MetricType::Summary);
        let (own, count) = (self.clone(), builder.counter("rows_shared", partition));
        let batches = stream::once(async move {
            let rows = own.rows(context).await?;
            count.add(rows.partitions[partition].iter().map(RecordBatch::num_rows).sum());
            let positions = stream::iter(0..rows.partitions[partition].len());
            Result::<_>::Ok(positions.map(move |at| Ok(rows.partitions[partition][at].clone())))
        });
        let batches = RecordBatchStreamAdapter::new(self.schema(), batches.try_flatten().boxed());
        Ok(Box::pin(cooperative(batches)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    #[cfg(feature = "proto")]
    fn try_to_proto(
        &self,
        ctx: &datafusion::physical_plan::proto::ExecutionPlanEncodeCtx<'_>,
    ) -> Result<Option<datafusion_proto::protobuf::PhysicalPlanNode>> {
        ctx.encode_child(&crate::table::Carrier::of_shared(self)).map(Some)
    }
}
