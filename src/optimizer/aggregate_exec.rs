//! The node that takes the place of a partial aggregate.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::ChildrenPropertiesMode;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, apply_expression_roots,
};
use futures::{Stream, StreamExt, TryStreamExt};
use itertools::Itertools;

use super::{Plan, with_children};
use crate::HybridScanExec;
use crate::aggregate::{FoldMetrics, FoldPlan, Folder, Folding};
use crate::filter::{has_lambda, is_unstable};
use crate::formula::Columns;

/// Returns states that mean the same as those of a partial `AggregateExec`. Over a scan, the scan
/// folds its rows as it decodes them. Over any other node, that node's batches are folded.
#[derive(Debug)]
pub(crate) struct HybridAggregateExec {
    /// The aggregate that it replaces, over `input` or over a projection of that.
    pub stock: Plan,
    input: Plan,
    /// Its expressions are over `input`.
    folding: Arc<Folding>,
    metrics: ExecutionPlanMetricsSet,
}

impl HybridAggregateExec {
    /// The replacement of a partial aggregate, if we can do better.
    pub fn of(stock: &Plan) -> Option<Plan> {
        let aggregate = stock.downcast_ref::<AggregateExec>()?;
        let (mut folding, mut input) =
            (Folding::of(aggregate).filter(Folding::pays)?, aggregate.input());
        // A projection's arithmetic becomes part of the steps, and is never made into arrays.
        if let Some(projection) = input.downcast_ref::<ProjectionExec>()
            && !projection.projection_expr().expr_iter().any(|expr| is_unstable(&expr))
            && !folding.exprs.iter().any(has_lambda)
        {
            let inline = |expr| projection.projection_expr().unproject_expr(expr).ok();
            folding.exprs = folding.exprs.iter().map(inline).collect::<Option<_>>()?;
            input = projection.input();
        }
        Some(Arc::new(Self {
            stock: Arc::clone(stock),
            input: Arc::clone(input),
            folding: Arc::new(folding),
            metrics: ExecutionPlanMetricsSet::new(),
        }))
    }

    fn aggregate(&self) -> &AggregateExec {
        self.stock.downcast_ref().expect("it replaces an aggregate")
    }

    /// The scan, if it can do the folding.
    fn scan(&self) -> Option<&HybridScanExec> {
        self.input.downcast_ref::<HybridScanExec>().filter(|scan| scan.can_fold())
    }
}

/// The states of a stream's batches.
fn fold(
    input: SendableRecordBatchStream,
    folder: Folder,
) -> impl Stream<Item = Result<RecordBatch>> {
    // The plan waits for the first batch, by which time every subquery has its value.
    let start = (input.schema(), Some(input), folder, None);
    futures::stream::try_unfold(start, |(schema, mut input, mut folder, mut plan)| async move {
        loop {
            if let Some(states) = folder.pop() {
                return Ok(Some((states, (schema, input, folder, plan))));
            }
            let Some(batches) = &mut input else {
                return Ok(None);
            };
            let Some(batch) = batches.try_next().await? else {
                input = None;
                folder.flush()?;
                continue;
            };
            let (folding, (_, arrays, rows)) = (folder.folding(), batch.into_parts());
            let make = || FoldPlan::new(folding, &folding.exprs, Arc::clone(&schema));
            let plan = plan.get_or_insert_with(make);
            folder.add(plan, &Columns { arrays, rows })?;
        }
    })
}

impl DisplayAs for HybridAggregateExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let keys =
            self.folding.exprs[..self.aggregate().group_expr().expr().len()].iter().join(", ");
        let aggregates = self.aggregate().aggr_expr().iter().map(|own| own.name()).join(", ");
        let place = if self.scan().is_some() { "scan" } else { "batches" };
        match format {
            DisplayFormatType::TreeRender => {
                write!(f, "folds={place}\ngroup_by={keys}\naggr={aggregates}")
            }
            _ => write!(f, "HybridAggregateExec: folds={place}, gby=[{keys}], aggr=[{aggregates}]"),
        }
    }
}

impl ExecutionPlan for HybridAggregateExec {
    fn name(&self) -> &'static str {
        "HybridAggregateExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.stock.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        let (below, mode) = (self.aggregate().input(), ChildrenPropertiesMode::Recompute);
        if !Arc::ptr_eq(below, &self.input) {
            children = vec![with_children(Arc::clone(below), children, mode)?];
        }
        Self::of(&with_children(Arc::clone(&self.stock), children, mode)?)
            .ok_or_else(|| internal_datafusion_err!("an aggregate no longer suits its new input"))
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(&self.folding.exprs, f)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (name, metrics) = (
            format!("HybridAggregateExec[{partition}]"),
            FoldMetrics::new(&self.metrics, partition),
        );
        let folder = Folder::new(Arc::clone(&self.folding), &context, name, metrics);
        let states = match self.scan() {
            Some(scan) => scan.execute_partition(partition, &context, Some(folder))?.boxed(),
            None => fold(self.input.execute(partition, context)?, folder).boxed(),
        };
        let baseline = BaselineMetrics::new(&self.metrics, partition);
        let counted = states.map_ok(move |batch| batch.record_output(&baseline));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), counted)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    #[cfg(feature = "proto")]
    fn try_to_proto(
        &self,
        ctx: &datafusion::physical_plan::proto::ExecutionPlanEncodeCtx<'_>,
    ) -> Result<Option<datafusion_proto::protobuf::PhysicalPlanNode>> {
        ctx.encode_child(&crate::table::Carrier::of_aggregate(self)).map(Some)
    }
}
