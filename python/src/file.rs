//! One file: its footer and its bloom filters.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::plan_datafusion_err;
use datafusion_hybrid_scan::{
    ChunkStatistics, FileReader, HybridScanOptions, ReadOptions, parse_location,
};
use pyo3::prelude::*;

use crate::capsule::Batches;
use crate::error::OrRaise;
use crate::runtime::Shared;
use crate::session::Session;

#[pyclass(frozen, module = "hybrid_scan._native")]
pub struct File {
    shared: &'static Shared,
    reader: FileReader,
}

#[pymethods]
impl File {
    /// Reads the footer.
    #[new]
    fn new(py: Python<'_>, session: &Session, location: String) -> PyResult<Self> {
        let (shared, ctx) = (session.shared, session.ctx.clone());
        let open = async move {
            let (url, runtime) = (parse_location(&location)?, ctx.runtime_env());
            let config = ctx.copied_config();
            let settings = config.options().extensions.get::<HybridScanOptions>();
            let options = ReadOptions::new()
                .with_settings(settings.cloned().unwrap_or_default())
                .with_batch_size(config.batch_size())
                .with_parquet_options(ctx.copied_table_options().parquet);
            let reader = FileReader::open(runtime.object_store(&url)?, url.prefix(), options);
            Ok(reader.await?.with_memory_pool(Arc::clone(&runtime.memory_pool)))
        };
        Ok(Self { shared, reader: shared.run(py, open)? })
    }

    /// Tables on the file, its key-value metadata, its leaf columns and its column chunks.
    fn describe(&self, py: Python<'_>) -> PyResult<Vec<Batches>> {
        let footer = self.reader.metadata();
        let tables = py.detach(|| {
            [
                footer.describe_file(),
                footer.describe_key_values(),
                footer.describe_schema(),
                footer.describe_chunks(),
            ]
        });
        tables.into_iter().map(|table| table.map(Batches::from).or_raise(py)).collect()
    }

    /// For each leaf column, its typed `min` and `max` in each row group.
    fn bounds(&self, py: Python<'_>) -> PyResult<Vec<Batches>> {
        let table = |ChunkStatistics { min, max, .. }| {
            RecordBatch::try_from_iter([("min", min), ("max", max)]).map(Batches::from).or_raise(py)
        };
        let statistics = py.detach(|| self.reader.metadata().statistics()).or_raise(py)?;
        statistics.into_iter().map(table).collect()
    }

    fn probe(&self, py: Python<'_>, column: String, value: Batches) -> PyResult<Vec<Option<bool>>> {
        let reader = self.reader.clone();
        self.shared.run(py, async move {
            let value = value.scalars()?.pop().ok_or_else(|| plan_datafusion_err!("no value"))?;
            Ok(reader.probe_bloom_filters(&column, value).await?)
        })
    }
}
