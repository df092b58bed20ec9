//! A read that is planned, and runs afresh for each consumer.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{SchemaRef, UInt64Type};
use datafusion::common::{DataFusionError, Result};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::metrics::MetricValue;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::prelude::DataFrame;
use datafusion_hybrid_scan::{HybridScanExec, ReadAhead, Shuffle};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::capsule::{Batches, export};
use crate::device::DeviceStream;
use crate::error::OrRaise;
use crate::runtime::Shared;
use crate::scan::Scan;
use crate::stream::Stream;

pub type BatchStream = BoxStream<'static, Result<RecordBatch>>;
pub type Plan = Arc<dyn ExecutionPlan>;

pub enum Source {
    Scan(Box<Scan>),
    Sql(Box<DataFrame>),
    /// Rows by position, in another order than their scan's.
    Shuffled(Box<Scan>, Shuffle),
}

#[pyclass(frozen, module = "hybrid_scan._native")]
#[derive(Clone)]
pub struct Query {
    pub shared: &'static Shared,
    pub schema: SchemaRef,
    source: Arc<Source>,
    /// The most rows to return.
    limit: Option<usize>,
    /// The plan that was started last, which holds the metrics.
    latest: Arc<Mutex<Option<Plan>>>,
}

impl Query {
    pub fn new(shared: &'static Shared, schema: SchemaRef, source: Source) -> Self {
        Self { shared, schema, source: Arc::new(source), limit: None, latest: Arc::default() }
    }

    /// `scan` with the limit, which lets it read less.
    fn limited(&self, scan: &Scan) -> Scan {
        let mut scan = scan.clone();
        let limited = self.limit.and_then(|rows| scan.plan.with_fetch(Some(rows)));
        if let Some(plan) = limited.as_ref().and_then(|plan| plan.downcast_ref::<HybridScanExec>())
        {
            scan.plan = Arc::new(plan.with_new_metrics());
        }
        scan
    }

    pub async fn start(&self, read_ahead: ReadAhead) -> Result<BatchStream> {
        if self.limit == Some(0) {
            return Ok(stream::empty().boxed());
        }
        let (plan, batches) = match &*self.source {
            Source::Scan(scan) => self.limited(scan).start(read_ahead)?,
            Source::Sql(frame) => {
                let (mut frame, context) = (DataFrame::clone(frame), Arc::new(frame.task_ctx()));
                let stays_on_top = matches!(
                    frame.logical_plan(),
                    LogicalPlan::Explain(_) | LogicalPlan::Analyze(_)
                );
                if self.limit.is_some() && !stays_on_top {
                    frame = frame.limit(0, self.limit)?;
                }
                let plan = frame.create_physical_plan().await?;
                (Arc::clone(&plan), execute_stream(plan, context)?.boxed())
            }
            Source::Shuffled(scan, shuffle) => {
                let (plan, batches) = scan.start(ReadAhead::Unbounded)?;
                let batches: Vec<_> = batches.try_collect().await?;
                let size = scan.session.ctx.copied_config().batch_size();
                let shuffled = shuffle.apply(&batches, &self.schema, size)?;
                (plan, stream::iter(shuffled).map(Ok).boxed())
            }
        };
        *self.latest.lock() = Some(plan);
        let batches = first_rows(batches, self.limit.unwrap_or(usize::MAX));
        Ok(batches.map(|batch| without_null_entries(batch?)).boxed())
    }
}

/// Ends `batches` after so many `rows`. A limit on a scan is one on each of its partitions.
fn first_rows(batches: BatchStream, rows: usize) -> BatchStream {
    async fn step(
        (mut batches, left): (BatchStream, usize),
    ) -> Result<Option<(RecordBatch, (BatchStream, usize))>> {
        let next = if left == 0 { None } else { batches.try_next().await? };
        let next = next.map(|all| if all.num_rows() > left { all.slice(0, left) } else { all });
        let left = left - next.as_ref().map_or(0, RecordBatch::num_rows);
        Ok(next.map(|batch| (batch, (batches, left))))
    }
    stream::try_unfold((batches, rows), step).boxed()
}

/// A null partition value comes as a dictionary with a null entry, which pyarrow cannot join with
/// the other files' dictionaries. Encoding it again leaves nulls only in the codes.
fn without_null_entries(batch: RecordBatch) -> Result<RecordBatch> {
    fn entries_with_nulls(column: &ArrayRef) -> Option<&ArrayRef> {
        Some(column.as_any_dictionary_opt()?.values()).filter(|entries| entries.null_count() > 0)
    }
    if batch.columns().iter().all(|column| entries_with_nulls(column).is_none()) {
        return Ok(batch);
    }
    let mend = |column: &ArrayRef| match entries_with_nulls(column) {
        Some(entries) => cast(&cast(column, entries.data_type())?, column.data_type()),
        None => Ok(Arc::clone(column)),
    };
    let columns = batch.columns().iter().map(mend).collect::<Result<Vec<_>, _>>()?;
    Ok(RecordBatch::try_new(batch.schema(), columns)?)
}

#[pymethods]
impl Query {
    /// No rows, for their schema.
    fn empty(&self) -> Batches {
        Batches::empty(Arc::clone(&self.schema))
    }

    /// A query of the first `rows`, with metrics of its own.
    fn head(&self, rows: usize) -> Self {
        let limit = Some(self.limit.map_or(rows, |limit| limit.min(rows)));
        Self { limit, latest: Arc::default(), ..self.clone() }
    }

    /// A query of a whole scan's rows at `indices`, which are one column of `UInt64`.
    #[staticmethod]
    fn take(py: Python<'_>, scan: &Scan, indices: Batches) -> PyResult<Self> {
        let chunks = indices.batches.iter().map(|batch| batch.column(0));
        let values = chunks.flat_map(|chunk| chunk.as_primitive::<UInt64Type>().values().iter());
        let (indices, mut scan) = (Vec::from_iter(values.copied()), scan.clone());
        let shared = scan.session.shared;
        shared.run(py, async move {
            let context = scan.session.ctx.task_ctx();
            let (plan, shuffle) = scan.plan.take(&context, indices).await?;
            let schema = plan.schema();
            scan.plan = Arc::new(plan);
            let source = match shuffle {
                Some(shuffle) => Source::Shuffled(Box::new(scan), shuffle),
                None => Source::Scan(Box::new(scan)),
            };
            Ok(Self::new(shared, schema, source))
        })
    }

    fn collect(&self, py: Python<'_>) -> PyResult<Batches> {
        let query = self.clone();
        let collect = async move { query.start(ReadAhead::Unbounded).await?.try_collect().await };
        Ok(Batches { schema: Arc::clone(&self.schema), batches: self.shared.run(py, collect)? })
    }

    fn stream(&self) -> Stream {
        Stream::new(self.clone())
    }

    fn on_device(&self, py: Python<'_>) -> PyResult<DeviceStream> {
        let Source::Scan(scan) = &*self.source else {
            let cause = "only read_parquet, and take with ascending indices and no repeats, \
                         can leave their rows on the GPU";
            return Err(DataFusionError::Plan(cause.into())).or_raise(py);
        };
        if !scan.later.is_empty() {
            let cause =
                "the files of this table take several scans, so its rows cannot stay on the GPU";
            return Err(DataFusionError::Plan(cause.into())).or_raise(py);
        }
        let plan = Arc::new(self.limited(scan).plan.with_new_metrics());
        let context = scan.session.ctx.task_ctx();
        *self.latest.lock() = Some(Arc::clone(&plan) as Plan);
        DeviceStream::start(py, self.shared, move || plan.execute_on_device(&context))
    }

    fn export<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyCapsule>> {
        self.shared.check_process()?;
        export(py, self.stream())
    }

    /// The counters of the latest run, summed over its scans.
    fn metrics(&self) -> BTreeMap<String, usize> {
        let mut totals = BTreeMap::new();
        let mut plans = Vec::from_iter(self.latest.lock().clone());
        while let Some(plan) = plans.pop() {
            plans.extend(plan.children().into_iter().cloned());
            let metrics = plan.downcast_ref::<HybridScanExec>().and_then(|scan| scan.metrics());
            for metric in metrics.unwrap_or_default().iter().map(|metric| metric.value()) {
                if matches!(metric, MetricValue::Count { .. } | MetricValue::OutputRows(_)) {
                    *totals.entry(metric.name().to_owned()).or_default() += metric.as_usize();
                }
            }
        }
        totals
    }
}
