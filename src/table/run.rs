//! Running the plan node: one partition, all of them in order, or only its pruning.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::projection::{ProjectionExpr, ProjectionExprs};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::metrics::BaselineMetrics;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::{HybridScanExec, PrunedScan, RowGroupPart};
use crate::aggregate::{Folder, Folding};
use crate::io::Store;
use crate::scan::unit::Unit;
use crate::scan::{Limit, Opener, Order, Partition, Query, QuerySpec, UnitQueue, with_head_start};
use crate::task::spawn;
use crate::{DeviceBatches, HybridScanOptions, ReadAhead};

type Surveys = BoxStream<'static, crate::Result<(PartitionedFile, (usize, Vec<Unit>))>>;

impl HybridScanExec {
    fn files(&self) -> impl Iterator<Item = &PartitionedFile> {
        self.config().file_groups.iter().flat_map(|group| group.iter())
    }

    /// `limit` says which rows a limit on the scan stands for.
    fn opener(
        &self,
        context: &TaskContext,
        limit: fn(usize) -> Limit,
        folding: Option<&Arc<Folding>>,
    ) -> Result<Opener> {
        let (config, settings) = (self.config(), context.session_config().options());
        let mut spec = self.source().spec.clone();
        if let Some(folding) = folding {
            let exprs = folding.exprs.iter().map(|expr| ProjectionExpr::new(Arc::clone(expr), ""));
            spec.projection = spec.projection.try_merge(&ProjectionExprs::new(exprs))?;
        }
        let mut query = Query::try_new(
            spec,
            config.expr_adapter_factory.clone(),
            settings.extensions.get::<HybridScanOptions>().cloned().unwrap_or_default(),
            config.batch_size.unwrap_or_else(|| context.session_config().batch_size()),
            Arc::clone(&self.metrics),
        )?;
        query.folding = folding.cloned();
        query.cores.allowed.store(settings.execution.target_partitions, Relaxed);
        let (runtime, url) = (context.runtime_env(), &config.object_store_url);
        let store = Store::at(url, runtime.object_store(url)?);
        Ok(Opener::new(query, runtime, store, config.limit.map(limit), self.files()))
    }

    /// A partition's rows or, with a `folder` whose expressions are over those, their states.
    pub(crate) fn execute_partition(
        &self,
        partition: usize,
        context: &TaskContext,
        folder: Option<Folder>,
    ) -> Result<SendableRecordBatchStream> {
        let groups = &self.config().file_groups;
        let own = groups.get(partition);
        let own =
            own.ok_or_else(|| internal_datafusion_err!("there is no partition {partition}"))?;
        let mut files = own.files().to_vec();
        if self.is_unordered() {
            put_best_first(&mut files, &self.source().spec);
        }
        let limit = if self.config().preserves_file_order() { Limit::First } else { Limit::Any };
        let (execution, queue) = self.executions.join(
            (partition, groups.len()),
            || self.opener(context, limit, folder.as_ref().map(Folder::folding)),
            |opener| UnitQueue::new(opener, files, groups.len(), 1),
        )?;
        let (query, name) =
            (Arc::clone(&execution.opener.query), format!("HybridScanExec[{partition}]"));
        let may_help = self.is_unordered()
            && groups.len() > 1
            && context.session_config().options().execution.enable_file_stream_work_stealing;
        let memory = MemoryConsumer::new(format!("{name} ahead"));
        let start = query.is_changing().then(|| Arc::clone(&query).settled());
        let own = Partition::new(query, queue, (context.memory_pool(), name), groups.len());
        let own = if may_help { own.helping(Arc::clone(&execution), partition) } else { own };
        let schema = folder.as_ref().map_or(self.schema(), |own| Arc::clone(&own.folding().schema));
        let batches = self.measured(own.with_folder(folder), partition, schema, execution);
        Ok(match start.filter(|_| context.session_config().target_partitions() > 1) {
            Some(start) => with_head_start(batches, start, memory.register(context.memory_pool())),
            None => batches,
        })
    }

    /// The rows of all partitions in the order of their files, decoded on `threads` threads of the
    /// current tokio runtime at once. Each file is opened once, and a large row group is shared out.
    pub fn execute_in_order(
        &self,
        context: &TaskContext,
        threads: usize,
        read_ahead: ReadAhead,
    ) -> Result<SendableRecordBatchStream> {
        let (opener, threads) =
            (Arc::new(self.opener(context, Limit::First, None)?), threads.max(1));
        let query = Arc::clone(&opener.query);
        let queue = Arc::new(UnitQueue::new(opener, self.files().cloned().collect(), 1, threads));
        let all = Partition::new(query, queue, (context.memory_pool(), "HybridScanExec".into()), 1);
        Ok(self.measured(all.on_threads(threads, read_ahead), 0, self.schema(), ()))
    }

    /// A partition's stream, which keeps `held` alive.
    fn measured(
        &self,
        partition: Partition,
        number: usize,
        schema: SchemaRef,
        held: impl Send + 'static,
    ) -> SendableRecordBatchStream {
        let mut batches =
            partition.with_limit(self.config().limit).into_stream().map_err(Into::into);
        let (baseline, mut held) =
            (BaselineMetrics::new(&self.partition_metrics, number), Some(held));
        let measured = futures::stream::poll_fn(move |cx| {
            let _timer = baseline.elapsed_compute().timer();
            let polled = baseline.record_poll(batches.poll_next_unpin(cx));
            held.take_if(|_| matches!(polled, std::task::Poll::Ready(None)));
            polled
        });
        Box::pin(cooperative(RecordBatchStreamAdapter::new(schema, measured.fuse())))
    }

    /// The rows in the order of their files, left on a GPU whatever `hybrid_scan.device` says. Each
    /// column must be stored as it is returned, and be flat or a list of flat values.
    ///
    /// This and the iterator block. Call them where tokio allows that, as in `spawn_blocking`.
    pub fn execute_on_device(&self, context: &TaskContext) -> Result<DeviceBatches> {
        let opener = self.opener(context, Limit::First, None)?;
        Ok(DeviceBatches::try_new(opener, self.files().cloned().collect(), self.config().limit)?)
    }

    /// Each file in turn, with what [`Opener::survey`] says of it.
    pub(super) fn surveys(&self, context: &TaskContext) -> Result<Surveys> {
        let opener = Arc::new(self.opener(context, Limit::First, None)?);
        let concurrency = context.session_config().options().execution.meta_fetch_concurrency.get();
        let open = move |file: PartitionedFile| {
            let opener = Arc::clone(&opener);
            spawn(async move { opener.survey(&file).await.map(|found| (file, found)) })
        };
        let files: Vec<_> = self.files().cloned().collect();
        Ok(futures::stream::iter(files).map(open).buffered(concurrency).boxed())
    }

    /// Reads the footers, and says which row groups the filter leaves by their statistics and
    /// partition values. A scheduler can then [split](PrunedScan::split) those among its workers,
    /// and give each a scan whose files have a `ParquetAccessPlan`.
    pub async fn prune(&self, context: &TaskContext) -> Result<PrunedScan> {
        let (mut opened, mut scan) = (self.surveys(context)?, PrunedScan::default());
        while let Some((file, (row_groups, units))) = opened.try_next().await? {
            let part = |unit: &Unit| RowGroupPart {
                file: scan.files.len(),
                position: unit.group.index,
                rows: unit.group.allowed.as_ref().map_or(unit.rows.len(), |rows| rows.count())
                    as u64,
                bytes: unit.demand().stored_bytes as u64,
            };
            let parts: Vec<_> = units.iter().map(part).collect();
            scan.row_groups.extend(parts);
            scan.files.push((file, row_groups));
        }
        Ok(scan)
    }
}

/// For a top-k, puts first the files whose bounds promise the best rows.
fn put_best_first(files: &mut [PartitionedFile], spec: &QuerySpec) {
    let Order::Roughly(name, options) = &spec.order else {
        return;
    };
    let Ok(column) = spec.table.file_schema().index_of(name) else {
        return;
    };
    let best = |file: &PartitionedFile| {
        let statistics = file.statistics.as_ref()?.column_statistics.get(column)?;
        let bound = if options.descending { &statistics.max_value } else { &statistics.min_value };
        bound.get_value().cloned()
    };
    files.sort_by(|a, b| best(a).partial_cmp(&best(b)).unwrap_or(std::cmp::Ordering::Equal));
    if options.descending {
        files.reverse();
    }
}
