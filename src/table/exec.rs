//! The plan node.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, internal_datafusion_err, plan_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileScanConfig, ParquetSource};
use datafusion::datasource::source::DataSource;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{
    PhysicalExprRef, PhysicalSortExpr, conjunction_opt, split_conjunction,
};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::filter_pushdown::{
    ChildPushdownResult, FilterPushdownPhase, FilterPushdownPropagation, PushedDown,
};
use datafusion::physical_plan::metrics::{
    ExecutionPlanMetricsSet, MetricBuilder, MetricType, MetricValue, MetricsSet, Time,
};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SortOrderPushdownResult,
    StatisticsArgs,
};

use super::source::HybridSource;
use super::statistics::without_deleted;
use super::stock;
use crate::scan::{Executions, Metrics, PlannedFooter};

/// Scans Parquet files: prunes, filters, and decodes the surviving rows.
///
/// [`HybridTable`](crate::HybridTable) plans one. A provider that lists its own files, as Delta
/// and Iceberg do, can make one with [`try_new`](Self::try_new).
pub struct HybridScanExec {
    config: FileScanConfig,
    properties: Arc<PlanProperties>,
    placement: Placement,
    pub(super) executions: Executions,
    pub(super) metrics: Arc<Metrics>,
    pub(super) partition_metrics: ExecutionPlanMetricsSet,
}

/// Where a plan's partitions run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Placement {
    OneProcess,
    /// A scheduler may run or retry each by itself, so each returns exactly its own rows.
    #[cfg(feature = "proto")]
    Distributed,
}

impl HybridScanExec {
    /// The hybrid scan of what a `DataSourceExec` over `config` would read. The config's source
    /// is a [`ParquetSource`] that no optimizer has changed; its predicate is applied to every
    /// row. A file may have [`DeletedRows`](crate::DeletedRows) as an extension, and a
    /// `ParquetAccessPlan` or a `ParquetRowSelection`.
    ///
    /// The source's reader factory and each file's `arrow_schema` are used. A schema provider, and an
    /// encryption factory that the session does not have, are refused: a `ParquetSource` keeps them
    /// to itself.
    pub fn try_new(mut config: FileScanConfig) -> Result<Self> {
        let Some(stock) = config.file_source.downcast_ref::<ParquetSource>() else {
            return plan_err!(
                "a hybrid scan reads a ParquetSource, not {}",
                config.file_source.file_type()
            );
        };
        config.file_source = stock::convert(stock)?;
        Ok(Self::new(config, Placement::OneProcess))
    }

    /// `config` has a [`HybridSource`].
    pub(super) fn new(config: FileScanConfig, placement: Placement) -> Self {
        let properties = PlanProperties::new(
            config.eq_properties(),
            config.output_partitioning(),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Self {
            config,
            properties: Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative)),
            placement,
            executions: Executions::default(),
            metrics: Arc::default(),
            partition_metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    /// The files, their statistics, and what has been pushed into the scan.
    pub fn config(&self) -> &FileScanConfig {
        &self.config
    }

    /// The same scan with its metrics at zero, for a run of its own.
    pub fn with_new_metrics(&self) -> Self {
        Self::new(self.config.clone(), self.placement)
    }

    pub(super) fn source(&self) -> &HybridSource {
        (self.config.file_source.downcast_ref())
            .expect("the config of a hybrid scan has its source")
    }

    /// The scan of what one of the config's optimizer hooks returned.
    fn replan(&self, changed: Arc<dyn DataSource>) -> Result<Arc<dyn ExecutionPlan>> {
        let config = changed.downcast_ref::<FileScanConfig>();
        let config =
            config.ok_or_else(|| internal_datafusion_err!("a file scan became {changed:?}"))?;
        Ok(Arc::new(Self::new(config.clone(), self.placement)))
    }

    /// Whether it can return the states of its rows instead of them. A limit counts rows, and an
    /// expression that is drawn anew must not be copied into each aggregate that uses it.
    pub(crate) fn can_fold(&self) -> bool {
        let spec = &self.source().spec;
        self.config.limit.is_none() && !spec.projection.expr_iter().any(|expr| is_volatile(&expr))
    }

    /// Whether another scan like it returns the same rows.
    pub(crate) fn is_repeatable(&self) -> bool {
        self.can_fold() && !self.source().spec.predicate.as_ref().is_some_and(is_volatile)
    }

    /// Whether the `other` scan reads the same columns and rows, but for what dynamic filters remove.
    pub(crate) fn reads_the_same(&self, other: &Self) -> bool {
        let [own_files, other_files] =
            [self, other].map(|scan| scan.config.file_groups.iter().map(|group| group.files()));
        let is_same_file = |(a, b): (&PartitionedFile, &PartitionedFile)| {
            // Any other extension may choose some of the file's rows.
            let is_plain = |file: &PartitionedFile| {
                file.extensions.len() == usize::from(file.extensions.contains::<PlannedFooter>())
            };
            (&a.object_meta, &a.partition_values, &a.range, &a.arrow_schema)
                == (&b.object_meta, &b.partition_values, &b.range, &b.arrow_schema)
                && is_plain(a)
                && is_plain(b)
        };
        self.config.object_store_url == other.config.object_store_url
            && [self, other].iter().all(|scan| scan.config.expr_adapter_factory.is_none())
            && self.source().asks_the_same(other.source())
            && own_files.clone().map(<[_]>::len).eq(other_files.clone().map(<[_]>::len))
            && own_files.flatten().zip(other_files.flatten()).all(is_same_file)
    }

    /// Whether it would take this dynamic filter on its output.
    pub(crate) fn takes_dynamic(&self, filter: &PhysicalExprRef) -> bool {
        let own = self.source().spec.projection.unproject_expr(filter);
        self.is_offered(filter) && own.is_ok_and(|own| self.source().takes(&own))
    }

    /// The scan with dynamic filters that it takes, and without those that have the ids `replaced`.
    pub(crate) fn with_dynamic(
        &self,
        filters: Vec<PhysicalExprRef>,
        replaced: &[u64],
        settings: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut config = self.config.clone();
        config.file_source = self.source().with(|spec| {
            let is_kept = |own: &&PhysicalExprRef| {
                own.expression_id().is_none_or(|id| !replaced.contains(&id))
            };
            let conjuncts = spec.predicate.iter().flat_map(split_conjunction).filter(is_kept);
            spec.predicate = conjunction_opt(conjuncts.cloned());
        });
        let changed = config.try_pushdown_filters(filters, settings)?.updated_node;
        self.replan(changed.unwrap_or_else(|| Arc::new(config)))
    }

    /// The scan filters before it counts rows, and a filter on its output comes after the limit.
    fn is_offered(&self, filter: &PhysicalExprRef) -> bool {
        self.config.limit.is_none() && !self.reads_volatile_column(filter)
    }

    /// Whether a partition may return another's rows.
    pub(super) fn is_unordered(&self) -> bool {
        self.placement == Placement::OneProcess
            && !self.config.preserves_file_order()
            && self.config.output_partitioning.is_none()
    }

    /// Whether a filter on the scan's output reads a column that is drawn anew each time that its
    /// expression is evaluated. The filter would be given a draw of its own.
    fn reads_volatile_column(&self, filter: &PhysicalExprRef) -> bool {
        let projection = self.source().spec.projection.as_ref();
        let is_drawn = |column: &Column| {
            projection.get(column.index()).is_none_or(|own| is_volatile(&own.expr))
        };
        collect_columns(filter).iter().any(is_drawn)
    }
}

impl fmt::Debug for HybridScanExec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("HybridScanExec").field(&self.config).finish()
    }
}

impl DisplayAs for HybridScanExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        if !matches!(format, DisplayFormatType::TreeRender) {
            write!(f, "HybridScanExec: ")?;
        }
        DataSource::fmt_as(&self.config, format, f)
    }
}

impl ExecutionPlan for HybridScanExec {
    fn name(&self) -> &'static str {
        "HybridScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.config.apply_expressions(f)
    }

    fn repartitioned(
        &self,
        partitions: usize,
        settings: &ConfigOptions,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let ordering = self.properties.eq_properties.output_ordering();
        let changed = self.config.repartitioned(
            partitions,
            settings.optimizer.repartition_file_min_size,
            ordering,
        )?;
        changed.map(|changed| self.replan(changed)).transpose()
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.execute_partition(partition, &context, None)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let totals = ExecutionPlanMetricsSet::new();
        let builder = || MetricBuilder::new(&totals).with_type(MetricType::Summary);
        for (name, value) in self.metrics.counts() {
            builder().global_counter(name).add(value as usize);
        }
        for (name, nanoseconds) in self.metrics.times().into_iter().filter(|(_, time)| *time > 0) {
            let time = Time::new();
            time.add_duration(Duration::from_nanos(nanoseconds));
            builder().build(MetricValue::Time { name: name.into(), time });
        }
        let mut all = self.partition_metrics.clone_inner();
        totals.clone_inner().iter().for_each(|metric| all.push(Arc::clone(metric)));
        Some(all)
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let groups = self.config.file_groups.iter().enumerate();
        let asked = groups.filter(|(at, _)| args.partition().is_none_or(|own| own == *at));
        let statistics = without_deleted(
            self.config.partition_statistics(args.partition())?,
            asked.flat_map(|(_, group)| group.iter()),
        );
        let is_shared =
            args.partition().is_some() && self.is_unordered() && self.config.file_groups.len() > 1;
        let is_filtered = args.partition().is_some() && self.source().spec.predicate.is_some();
        let has_selections =
            self.config.file_groups.iter().flat_map(|group| group.iter()).any(has_selection);
        Ok(match is_shared || is_filtered || has_selections {
            true => Arc::new(Arc::unwrap_or_clone(statistics).to_inexact()),
            false => statistics,
        })
    }

    fn with_fetch(&self, limit: Option<usize>) -> Option<Arc<dyn ExecutionPlan>> {
        self.replan(self.config.with_fetch(limit)?).ok()
    }

    fn fetch(&self) -> Option<usize> {
        self.config.limit
    }

    fn try_swapping_with_projection(
        &self,
        projection: &ProjectionExec,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let changed = self.config.try_swapping_with_projection(projection.projection_expr())?;
        changed.map(|changed| self.replan(changed)).transpose()
    }

    fn handle_child_pushdown_result(
        &self,
        _: FilterPushdownPhase,
        pushed: ChildPushdownResult,
        settings: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Arc<dyn ExecutionPlan>>> {
        let filters: Vec<_> =
            pushed.parent_filters.into_iter().map(|parent| parent.filter).collect();
        let is_offered = |filter: &PhysicalExprRef| self.is_offered(filter);
        let offered = filters.iter().filter(|filter| is_offered(filter)).cloned().collect();
        let answer = self.config.try_pushdown_filters(offered, settings)?;
        let mut answers = answer.filters.into_iter();
        let answer_to = |filter| is_offered(filter).then(|| answers.next()).flatten();
        Ok(FilterPushdownPropagation {
            filters: filters
                .iter()
                .map(answer_to)
                .map(|own| own.unwrap_or(PushedDown::No))
                .collect(),
            updated_node: answer.updated_node.map(|changed| self.replan(changed)).transpose()?,
        })
    }

    fn try_pushdown_sort(
        &self,
        order: &[PhysicalSortExpr],
    ) -> Result<SortOrderPushdownResult<Arc<dyn ExecutionPlan>>> {
        self.config.try_pushdown_sort(order)?.try_map(|changed| self.replan(changed))
    }

    #[cfg(feature = "proto")]
    fn try_to_proto(
        &self,
        ctx: &datafusion::physical_plan::proto::ExecutionPlanEncodeCtx<'_>,
    ) -> Result<Option<datafusion_proto::protobuf::PhysicalPlanNode>> {
        ctx.encode_child(&self.carrier()?).map(Some)
    }

    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self {
            metrics: Arc::clone(&self.metrics),
            ..Self::new(self.config.clone(), self.placement)
        }))
    }
}

fn has_selection(file: &PartitionedFile) -> bool {
    use datafusion::datasource::physical_plan::parquet::{ParquetAccessPlan, ParquetRowSelection};
    file.extensions.get::<ParquetAccessPlan>().is_some()
        || file.extensions.get::<ParquetRowSelection>().is_some()
}
