//! A read that is planned, and runs afresh for each consumer.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_plan::metrics::MetricValue;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::prelude::DataFrame;
use datafusion_hybrid_scan::{FileReader, HybridScanExec, ReadAhead, Rows};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::capsule::{Batches, export};
use crate::runtime::Shared;
use crate::scan::Scan;
use crate::stream::Stream;

pub type BatchStream = BoxStream<'static, Result<RecordBatch>>;
pub type Plan = Arc<dyn ExecutionPlan>;

pub enum Source {
    Scan(Box<Scan>),
    Sql(Box<DataFrame>),
    Take(Box<FileReader>, Vec<u64>),
}

#[pyclass(frozen, module = "hybrid_scan._native")]
#[derive(Clone)]
pub struct Query {
    pub shared: &'static Shared,
    pub schema: SchemaRef,
    source: Arc<Source>,
    /// The plan that was started last, which holds the metrics.
    latest: Arc<Mutex<Option<Plan>>>,
}

impl Query {
    pub fn new(shared: &'static Shared, schema: SchemaRef, source: Source) -> Self {
        Self { shared, schema, source: Arc::new(source), latest: Arc::default() }
    }

    pub async fn start(&self, read_ahead: ReadAhead) -> Result<BatchStream> {
        let (plan, batches) = match &*self.source {
            Source::Scan(scan) => scan.start(read_ahead)?,
            Source::Sql(frame) => {
                let plan = DataFrame::clone(frame).create_physical_plan().await?;
                (Arc::clone(&plan), execute_stream(plan, Arc::new(frame.task_ctx()))?.boxed())
            }
            Source::Take(reader, indices) => {
                return Ok(reader.stream(Rows::Indices(indices.clone())).err_into().boxed());
            }
        };
        *self.latest.lock() = Some(plan);
        Ok(batches.map(|batch| without_null_entries(batch?)).boxed())
    }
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

    fn collect(&self, py: Python<'_>) -> PyResult<Batches> {
        let query = self.clone();
        let collect = async move { query.start(ReadAhead::Unbounded).await?.try_collect().await };
        Ok(Batches { schema: Arc::clone(&self.schema), batches: self.shared.run(py, collect)? })
    }

    fn stream(&self) -> Stream {
        Stream::new(self.clone())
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
