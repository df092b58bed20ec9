//! The plan node.

use std::collections::HashSet;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, internal_datafusion_err, plan_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileScanConfig, FileSource, ParquetSource};
use datafusion::datasource::source::DataSource;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::filter_pushdown::{
    ChildPushdownResult, FilterPushdownPhase, FilterPushdownPropagation, PushedDown,
};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricBuilder, MetricType, MetricsSet,
};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SortOrderPushdownResult,
    StatisticsArgs,
};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::source::HybridSource;
use crate::HybridScanOptions;
use crate::metadata::MetadataCache;
use crate::scan::{Metrics, Opener, Order, Partition, Query, QuerySpec, Queue};

/// Scans Parquet files: prunes, filters, and decodes the surviving rows.
///
/// [`HybridTable`](crate::HybridTable) plans one. A provider that lists its own files, as Delta
/// and Iceberg do, can make one with [`try_new`](Self::try_new).
pub struct HybridScanExec {
    config: FileScanConfig,
    properties: Arc<PlanProperties>,
    /// False where partitions may run in separate processes, which share no queue.
    may_steal: bool,
    /// The executions whose partitions have not all started, the latest last.
    runs: Mutex<Vec<Run>>,
    metrics: Arc<Metrics>,
    partition_metrics: ExecutionPlanMetricsSet,
    /// Only while the node is being serialized: the stock scan that carries most of it.
    carrier: Option<Arc<dyn ExecutionPlan>>,
}

struct Run {
    opener: Arc<Opener>,
    shared: Option<Arc<Queue>>,
    started: HashSet<usize>,
    /// The context that all those partitions were given, unless they were given several.
    context: Option<Weak<TaskContext>>,
}

/// Unfinished executions that are remembered. One that was cancelled may never finish.
const MOST_RUNS: usize = 64;

impl HybridScanExec {
    /// The hybrid scan of what a `DataSourceExec` over `config` would read. The config's source
    /// is a [`ParquetSource`] that no optimizer has changed; its predicate is applied to every
    /// row. A file may have a `ParquetAccessPlan` or a `ParquetRowSelection` as an extension.
    pub fn try_new(mut config: FileScanConfig) -> Result<Self> {
        let Some(stock) = config.file_source.downcast_ref::<ParquetSource>() else {
            return plan_err!(
                "a hybrid scan reads a ParquetSource, not {}",
                config.file_source.file_type()
            );
        };
        let source =
            HybridSource::new(stock.table_schema().clone(), stock.table_parquet_options().clone());
        config.file_source = source.with(|spec| {
            spec.predicate = stock.filter();
            if let Some(projection) = stock.projection() {
                spec.projection = projection.clone();
            }
        });
        Ok(Self::new(config, true))
    }

    /// `config` has a [`HybridSource`].
    pub(super) fn new(config: FileScanConfig, may_steal: bool) -> Self {
        let properties = PlanProperties::new(
            config.eq_properties(),
            config.output_partitioning(),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Self {
            config,
            properties: Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative)),
            may_steal,
            runs: Mutex::default(),
            metrics: Arc::default(),
            partition_metrics: ExecutionPlanMetricsSet::new(),
            carrier: None,
        }
    }

    /// The files, their statistics, and what has been pushed into the scan.
    pub fn config(&self) -> &FileScanConfig {
        &self.config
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
        Ok(Arc::new(Self::new(config.clone(), self.may_steal)))
    }

    /// Whether a partition may return another's rows.
    fn is_unordered(&self) -> bool {
        self.may_steal
            && !self.config.preserves_file_order()
            && self.config.output_partitioning.is_none()
    }

    fn start(&self, context: &Arc<TaskContext>) -> Result<Run> {
        let (config, settings) = (&self.config, context.session_config().options());
        let query = Query::try_new(
            self.source().spec.clone(),
            config.expr_adapter_factory.clone(),
            settings.extensions.get::<HybridScanOptions>().cloned().unwrap_or_default(),
            config.batch_size.unwrap_or_else(|| context.session_config().batch_size()),
            Arc::clone(&self.metrics),
        )?;
        query.cores.allowed.store(settings.execution.target_partitions, Relaxed);
        let runtime = context.runtime_env();
        let store = runtime.object_store(&config.object_store_url)?;
        let opener = Arc::new(Opener {
            query: Arc::new(query),
            cache: MetadataCache::new(runtime.cache_manager.get_file_metadata_cache(), &*store),
            runtime,
            store,
            local: config.object_store_url.as_str().starts_with("file:"),
            limit: config.limit,
            any_rows: !config.preserves_file_order(),
        });
        let shared = (self.is_unordered() && settings.execution.enable_file_stream_work_stealing)
            .then(|| {
                let files = whole_files(config, &self.source().spec);
                Arc::new(Queue::new(Arc::clone(&opener), files, config.file_groups.len()))
            });
        Ok(Run { opener, shared, started: HashSet::new(), context: Some(Arc::downgrade(context)) })
    }

    /// Adds a partition to its execution, and returns what that shares.
    fn join(
        &self,
        partition: usize,
        context: &Arc<TaskContext>,
    ) -> Result<(Arc<Opener>, Option<Arc<Queue>>)> {
        let mut runs = self.runs.lock();
        let is_own = |run: &Run| {
            run.context.as_ref().is_some_and(|own| own.as_ptr() == Arc::as_ptr(context))
        };
        let lacks = |run: &Run| !run.started.contains(&partition);
        // Operators give all partitions one context, which tells their executions apart. Other
        // callers make one for each partition.
        let may_mix = |run: &Run| run.context.is_none() || run.started.len() == 1;
        let found = (runs.iter().rposition(|run| is_own(run) && lacks(run)))
            .or_else(|| runs.iter().rposition(|run| may_mix(run) && lacks(run)));
        let mut run = match found {
            Some(position) => runs.remove(position),
            None => self.start(context)?,
        };
        if !is_own(&run) {
            run.context = None;
        }
        run.started.insert(partition);
        let parts = (Arc::clone(&run.opener), run.shared.clone());
        if run.started.len() < self.config.file_groups.len() {
            if runs.len() == MOST_RUNS {
                runs.remove(0);
            }
            runs.push(run);
        }
        Ok(parts)
    }
}

/// All partitions' files, with the byte ranges that the planner cut joined again, since the
/// queue shares out row groups.
fn whole_files(config: &FileScanConfig, spec: &QuerySpec) -> Vec<PartitionedFile> {
    let mut files: Vec<_> =
        config.file_groups.iter().flat_map(|group| group.iter().cloned()).collect();
    files.dedup_by(|next, last| match (&next.range, &mut last.range) {
        (Some(tail), Some(head))
            if head.end == tail.start && next.object_meta == last.object_meta =>
        {
            head.end = tail.end;
            true
        }
        _ => false,
    });
    if let Order::Roughly(name, options) = &spec.order
        && let Ok(column) = spec.table.file_schema().index_of(name)
    {
        let best = |file: &PartitionedFile| {
            let statistics = file.statistics.as_ref()?.column_statistics.get(column)?;
            if options.descending { &statistics.max_value } else { &statistics.min_value }
                .get_value()
                .cloned()
        };
        files.sort_by(|a, b| best(a).partial_cmp(&best(b)).unwrap_or(std::cmp::Ordering::Equal));
        if options.descending {
            files.reverse();
        }
    }
    files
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
        self.carrier.iter().collect()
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
        let groups = &self.config.file_groups;
        let own = groups
            .get(partition)
            .ok_or_else(|| internal_datafusion_err!("there is no partition {partition}"))?;
        let (opener, shared) = self.join(partition, &context)?;
        let query = Arc::clone(&opener.query);
        let queue = shared.unwrap_or_else(|| Arc::new(Queue::new(opener, own.files().to_vec(), 1)));
        let name = format!("HybridScanExec[{partition}]");
        let mut batches =
            Partition::new(query, queue, context.memory_pool(), name, self.config.limit)
                .one_of(groups.len())
                .into_stream()
                .map_err(Into::into);
        let baseline = BaselineMetrics::new(&self.partition_metrics, partition);
        let measured = futures::stream::poll_fn(move |cx| {
            let _timer = baseline.elapsed_compute().timer();
            baseline.record_poll(batches.poll_next_unpin(cx))
        });
        Ok(Box::pin(cooperative(RecordBatchStreamAdapter::new(self.schema(), measured.fuse()))))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let totals = ExecutionPlanMetricsSet::new();
        for (name, value) in self.metrics.values() {
            let builder = MetricBuilder::new(&totals).with_type(MetricType::Summary);
            builder.global_counter(name).add(value as usize);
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
        let statistics = self.config.partition_statistics(args.partition())?;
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
        // The scan filters before it counts rows, and these filters come after the limit.
        if self.config.limit.is_some() {
            return Ok(FilterPushdownPropagation::with_parent_pushdown_result(vec![
                PushedDown::No;
                filters.len()
            ]));
        }
        let answer = self.config.try_pushdown_filters(filters, settings)?;
        Ok(FilterPushdownPropagation {
            filters: answer.filters,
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
        if self.carrier.is_some() {
            return Ok(None);
        }
        let with_carrier: Arc<dyn ExecutionPlan> = Arc::new(Self {
            carrier: Some(self.to_stock()?),
            ..Self::new(self.config.clone(), false)
        });
        ctx.encode_child(&with_carrier).map(Some)
    }

    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self {
            metrics: Arc::clone(&self.metrics),
            ..Self::new(self.config.clone(), self.may_steal)
        }))
    }
}

fn has_selection(file: &PartitionedFile) -> bool {
    use datafusion::datasource::physical_plan::parquet::{ParquetAccessPlan, ParquetRowSelection};
    file.extensions.get::<ParquetAccessPlan>().is_some()
        || file.extensions.get::<ParquetRowSelection>().is_some()
}
