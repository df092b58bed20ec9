//! The node that runs DataFusion's final aggregate once for each of its [`Pieces`].

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::execution_plan::ChildrenPropertiesMode;
use datafusion::physical_plan::metrics::{
    ExecutionPlanMetricsSet, MetricBuilder, MetricType, MetricsSet,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::{Plan, with_children};
use crate::aggregate::Pieces;

/// A partition holds at most this many bytes of states, and all partitions together at most this share
/// of the memory pool. With more, the aggregate is run once over all of them, and can spill.
const MOST_HELD: usize = 512 << 20;
const SHARE_OF_POOL: usize = 8;

type Batches = BoxStream<'static, Result<RecordBatch>>;

/// Returns the same as the final aggregate that it wraps.
#[derive(Clone, Debug)]
pub(crate) struct PiecewiseExec {
    pub stock: Plan,
    keys: usize,
    /// Its own, and those of each run of the aggregate.
    metrics: ExecutionPlanMetricsSet,
}

impl PiecewiseExec {
    /// The wrapper of a final aggregate, if it has keys and its states can be held.
    pub fn of(stock: &Plan) -> Option<Plan> {
        let aggregate = stock.downcast_ref::<AggregateExec>()?;
        let (keys, states) = (aggregate.group_expr().expr().len(), aggregate.input().schema());
        let can_hold = states.fields().iter().all(|field| Pieces::can_hold(field.data_type()));
        (keys > 0 && can_hold).then(|| {
            Arc::new(Self { stock: Arc::clone(stock), keys, metrics: Default::default() }) as _
        })
    }

    fn input(&self) -> &Plan {
        self.stock.children()[0]
    }

    /// Runs the aggregate over `states`.
    fn merge(
        &self,
        states: Batches,
        partition: usize,
        context: &Arc<TaskContext>,
    ) -> Result<Batches> {
        let properties = Arc::clone(self.input().properties());
        let feed = Arc::new(Feed { properties, states: Mutex::new(Some(states)) });
        let run = with_children(Arc::clone(&self.stock), vec![feed], ChildrenPropertiesMode::Keep)?;
        let groups = run.execute(partition, Arc::clone(context))?;
        run.metrics().into_iter().flatten().for_each(|metric| self.metrics.register(metric));
        Ok(groups)
    }

    /// Reads the `input`, and returns the groups.
    async fn groups(
        self,
        mut input: SendableRecordBatchStream,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<Batches> {
        let (pool, partitions) =
            (context.memory_pool(), self.properties().partitioning.partition_count());
        let mut room = match pool.memory_limit() {
            MemoryLimit::Finite(bytes) => MOST_HELD.min(bytes / SHARE_OF_POOL / partitions),
            _ => MOST_HELD,
        };
        let memory = MemoryConsumer::new(format!("PiecewiseExec[{partition}]")).register(pool);
        let count = MetricBuilder::new(&self.metrics)
            .with_type(MetricType::Summary)
            .counter("pieces", partition);
        let mut pieces = Pieces::new(self.keys);
        while let Some(states) = input.try_next().await? {
            let bytes = Pieces::bytes_of(&states);
            if bytes > room || memory.try_grow(bytes).is_err() {
                count.add(1);
                let read = stream::iter(pieces.into_states().chain([states]).map(Ok));
                return self.merge(read.chain(input).boxed(), partition, &context);
            }
            room -= bytes;
            pieces.add(&states, memory.split(bytes))?;
        }
        let batch_size = context.session_config().batch_size();
        let merged = stream::iter(pieces.cut(batch_size)).map(move |buckets| {
            count.add(1);
            let states = pieces.states(buckets, batch_size)?;
            self.merge(stream::iter(states).map(Ok).boxed(), partition, &context)
        });
        Ok(merged.try_flatten().boxed())
    }
}

impl DisplayAs for PiecewiseExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        if !matches!(format, DisplayFormatType::TreeRender) {
            write!(f, "PiecewiseExec: ")?;
        }
        self.stock.fmt_as(format, f)
    }
}

impl ExecutionPlan for PiecewiseExec {
    fn name(&self) -> &'static str {
        "PiecewiseExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.stock.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.stock.children()
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Self::of(&with_children(
            Arc::clone(&self.stock),
            children,
            ChildrenPropertiesMode::Recompute,
        )?)
        .ok_or_else(|| internal_datafusion_err!("an aggregate no longer suits its new input"))
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.stock.apply_expressions(f)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let input = self.input().execute(partition, Arc::clone(&context))?;
        let groups = stream::once(self.clone().groups(input, partition, context)).try_flatten();
        let groups = RecordBatchStreamAdapter::new(self.schema(), groups.boxed());
        Ok(Box::pin(cooperative(groups)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    #[cfg(feature = "proto")]
    fn try_to_proto(
        &self,
        ctx: &datafusion::physical_plan::proto::ExecutionPlanEncodeCtx<'_>,
    ) -> Result<Option<datafusion_proto::protobuf::PhysicalPlanNode>> {
        ctx.encode_child(&crate::table::Carrier::of_piecewise(self)).map(Some)
    }
}

/// The input of one run of the aggregate. It has the real input's properties, so that the aggregate need
/// not work out its own again.
struct Feed {
    properties: Arc<PlanProperties>,
    states: Mutex<Option<Batches>>,
}

impl fmt::Debug for Feed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl DisplayAs for Feed {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for Feed {
    fn name(&self) -> &'static str {
        "the states of one piece"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let states = self.states.lock().take();
        let states = states.ok_or_else(|| internal_datafusion_err!("a piece is read only once"))?;
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), states)))
    }
}
