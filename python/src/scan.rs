//! `read_parquet`: some columns and rows of some files, here or shared out among processes.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::common::{DFSchema, DataFusionError, Result, ScalarValue, plan_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::ParquetAccessPlan;
use datafusion::datasource::physical_plan::{FileScanConfigBuilder, ParquetSource};
use datafusion::execution::TaskContext;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::execute_stream;
use datafusion_hybrid_scan::object_store::ObjectMeta;
use datafusion_hybrid_scan::object_store::path::Path;
use datafusion_hybrid_scan::{
    Columns, Device, FileReader, HybridScanExec, HybridScanOptions, HybridScanReader, ReadOptions,
};
use futures::{StreamExt, TryStreamExt, stream};
use pyo3::prelude::*;

use crate::capsule::Batches;
use crate::error::OrRaise;
use crate::filter::Filter;
use crate::listing::{Listing, Table, split_schema};
use crate::pieces;
use crate::query::{BatchStream, Plan, Query, Source};
use crate::session::Session;

/// The least and the most bytes of local files in a piece.
const LOCAL_PIECE: (u64, u64) = (1 << 20, 32 << 20);
/// The same where a piece must be long enough to prefetch, or to fill a GPU's pass.
const LONG_PIECE: (u64, u64) = (8 << 20, 256 << 20);

/// One version of a file, in a form that pickles: its path, size, time, ETag, version, partition
/// values and number of row groups.
type FileEntry = (String, u64, String, Option<String>, Option<String>, Vec<Option<String>>, usize);
/// A row group's position, its rows, and the stored bytes of the columns that are read.
type RowGroup = (usize, u64, u64);
/// A store, an empty table of all columns, and how many of those come from paths.
type Layout = (String, Batches, usize);

#[pyclass(frozen, module = "hybrid_scan._native")]
#[derive(Clone)]
pub struct Scan {
    session: Session,
    listing: Listing,
    request: Request,
    is_ordered: bool,
    #[pyo3(get)]
    skipped: Vec<(String, String)>,
}

/// The columns and rows to return.
#[derive(Clone)]
struct Request {
    columns: Vec<usize>,
    conjuncts: Vec<Expr>,
    predicate: Option<PhysicalExprRef>,
}

impl Request {
    fn try_new(
        session: &Session,
        schema: SchemaRef,
        columns: Option<Vec<String>>,
        filter: Option<Filter>,
    ) -> Result<Self> {
        let schema = Arc::new(DFSchema::try_from(schema)?);
        let position = |name: &String| {
            schema.field_with_unqualified_name(name)?;
            Ok(schema.as_arrow().index_of(name)?)
        };
        let columns = match columns {
            Some(names) => names.iter().map(position).collect::<Result<_>>()?,
            None => (0..schema.fields().len()).collect(),
        };
        let state = session.ctx.state_ref();
        let state = state.read();
        let filter = filter.map(|filter| filter.plan(&state, &schema)).transpose()?;
        Ok(Self {
            columns,
            conjuncts: filter.iter().flat_map(split_conjunction).cloned().collect(),
            predicate: filter.map(|expr| state.create_physical_expr(expr, &schema)).transpose()?,
        })
    }
}

impl Scan {
    pub fn start(&self, keeps_all: bool) -> Result<(Plan, BatchStream)> {
        let Listing { store, schema, files } = &self.listing;
        let mut config = self.session.ctx.copied_config();
        let threads = config.target_partitions().max(1);
        let options = config.options_mut();
        let mut settings =
            options.extensions.get::<HybridScanOptions>().cloned().unwrap_or_default();

        let total: u64 = files.iter().map(|file| file.object_meta.size).sum();
        let share = total.div_ceil(threads as u64).max(1);
        let is_local = store.as_str().starts_with("file:");
        let bytes = match self.is_ordered && threads > 1 {
            false => share,
            true if is_local && settings.device != Device::Gpu => {
                (share / 4).clamp(LOCAL_PIECE.0, LOCAL_PIECE.1)
            }
            true => share.clamp(LONG_PIECE.0, LONG_PIECE.1),
        };
        let pieces = pieces::cut(files, bytes);
        if self.is_ordered {
            // Each piece judges by its own size whether the scan is worth a GPU.
            settings.gpu_min_bytes /= pieces.len();
            options.extensions.insert(settings);
            options.execution.enable_file_stream_work_stealing = false;
        }

        let parquet = self.session.ctx.copied_table_options().parquet;
        let mut source = ParquetSource::new(schema.clone()).with_table_parquet_options(parquet);
        if let Some(predicate) = &self.request.predicate {
            source = source.with_predicate(Arc::clone(predicate));
        }
        let scan = FileScanConfigBuilder::new(store.clone(), Arc::new(source))
            .with_file_groups(pieces)
            .with_preserve_order(self.is_ordered)
            .with_projection_indices(Some(self.request.columns.clone()))?;
        let plan: Plan = Arc::new(HybridScanExec::try_new(scan.build())?);
        let context = TaskContext::default()
            .with_session_config(config)
            .with_runtime(self.session.ctx.runtime_env());
        let batches = match self.is_ordered {
            true => pieces::in_order(Arc::clone(&plan), Arc::new(context), threads, keeps_all),
            false => execute_stream(Arc::clone(&plan), Arc::new(context))?.boxed(),
        };
        Ok((plan, batches))
    }

    /// The row groups of a file that its statistics do not rule out.
    async fn prune_file(&self, file: PartitionedFile) -> Result<(FileEntry, Vec<RowGroup>)> {
        let (ctx, table) = (&self.session.ctx, self.listing.schema.table_schema());
        let store = ctx.runtime_env().object_store(&self.listing.store)?;
        let options = ReadOptions::new().with_parquet_options(ctx.copied_table_options().parquet);
        let opened = FileReader::open(store, file.path(), options.clone()).await?;
        let (metadata, stored) = (opened.metadata(), opened.schema());

        // A conjunct was typed for the table, so it says nothing of a file with other types.
        let is_stored = |name: &str| match (stored.fields().find(name), table.fields().find(name)) {
            (Some((_, own)), Some((_, merged))) => own.data_type() == merged.data_type(),
            _ => false,
        };
        let judged = self.request.conjuncts.iter().filter(|conjunct| {
            !conjunct.is_volatile()
                && conjunct.column_refs().iter().all(|column| is_stored(&column.name))
        });
        let selected = self.request.columns.iter().map(|&column| table.field(column).name());
        let mut options =
            options.with_columns(selected.filter(|name| stored.fields().find(name).is_some()));
        if let Some(filter) = conjunction(judged.cloned()) {
            options = options.with_filter(filter);
        }
        let reader = HybridScanReader::try_new(Arc::clone(metadata), options)?;
        let mut groups = Vec::new();
        for group in reader.filter_row_groups_with_stats(&reader.all_row_groups())? {
            let chunks = reader.column_chunk_ranges(Columns::All, &[group])?;
            let bytes = chunks.iter().map(|range| range.end - range.start).sum();
            groups.push((group, reader.total_rows(&[group])?, bytes));
        }

        let ObjectMeta { location, last_modified, size, e_tag, version } = opened.object().clone();
        let text = |value: &ScalarValue| (!value.is_null()).then(|| value.to_string());
        let values = file.partition_values.iter().map(text).collect();
        let (time, count) = (last_modified.to_rfc3339(), metadata.num_row_groups());
        Ok(((location.into(), size, time, e_tag, version, values, count), groups))
    }
}

/// The file that [`Scan::prune`] described, with only some of its row groups.
fn restore(entry: FileEntry, groups: &[usize], listing: &Listing) -> Result<PartitionedFile> {
    let (path, size, time, e_tag, version, values, count) = entry;
    let last_modified = time.parse().map_err(|_| plan_datafusion_err!("{time} is not a time"))?;
    let object = ObjectMeta { location: Path::parse(path)?, last_modified, size, e_tag, version };
    let columns = listing.schema.table_partition_cols().iter();
    let values = (values.into_iter().zip(columns))
        .map(|(value, column)| ScalarValue::Utf8(value).cast_to(column.data_type()));
    let mut access = ParquetAccessPlan::new_none(count);
    groups.iter().for_each(|&group| access.scan(group));
    Ok(PartitionedFile::new_from_meta(object)
        .with_partition_values(values.collect::<Result<_>>()?)
        .with_extension(access))
}

#[pymethods]
impl Scan {
    /// Lists the files and reads their footers.
    #[staticmethod]
    fn open(
        session: PyRef<'_, Session>,
        locations: Vec<String>,
        mut columns: Option<Vec<String>>,
        filter: Option<Filter>,
        is_ordered: bool,
        ignore_missing_columns: bool,
        skip_unreadable: bool,
    ) -> PyResult<Self> {
        let (py, shared, session) = (session.py(), session.shared, session.clone());
        shared.run(py, async move {
            let state = session.ctx.state();
            let table = match skip_unreadable {
                true => Table::open_readable(&state, &locations).await?,
                false => Table::open(&state, &locations).await?,
            };
            let schema = table.provider.schema();
            if let Some(names) = columns.as_mut().filter(|_| ignore_missing_columns) {
                names.retain(|name| schema.fields().find(name).is_some());
            }
            let request = Request::try_new(&session, schema, columns, filter)?;
            let listing = table.list(&state, &request.conjuncts).await?;
            Ok(Self { session, listing, request, is_ordered, skipped: table.skipped })
        })
    }

    /// A scan of some of the row groups that [`prune`](Self::prune) gave, with no listing.
    #[staticmethod]
    fn of_row_groups(
        session: PyRef<'_, Session>,
        layout: Layout,
        parts: Vec<(FileEntry, Vec<usize>)>,
        columns: Vec<String>,
        filter: Option<Filter>,
    ) -> PyResult<Self> {
        let (py, session, (store, table, partition_columns)) =
            (session.py(), session.clone(), layout);
        let build = || {
            let (store, schema) =
                (ObjectStoreUrl::parse(store)?, split_schema(&table.schema, partition_columns));
            let mut listing = Listing { store, schema, files: Vec::new() };
            for (entry, groups) in parts {
                listing.files.push(restore(entry, &groups, &listing)?);
            }
            let request = Request::try_new(&session, table.schema, Some(columns), filter)?;
            let skipped = Vec::new();
            Ok::<_, DataFusionError>(Self { session, listing, request, is_ordered: true, skipped })
        };
        py.detach(build).or_raise(py)
    }

    fn layout(&self) -> Layout {
        let Listing { store, schema, .. } = &self.listing;
        let table = Batches::empty(Arc::clone(schema.table_schema()));
        (store.to_string(), table, schema.table_partition_cols().len())
    }

    /// Each file, with the row groups that may hold a matching row.
    fn prune(&self, py: Python<'_>) -> PyResult<Vec<(FileEntry, Vec<RowGroup>)>> {
        let scan = Arc::new(self.clone());
        let config = self.session.ctx.copied_config();
        let concurrency = config.options().execution.meta_fetch_concurrency.get();
        let files = stream::iter(self.listing.files.clone()).map(move |file| {
            let (shared, scan) = (scan.session.shared, Arc::clone(&scan));
            let mut task = shared.spawn(async move { scan.prune_file(file).await });
            async move { task.join().await }
        });
        self.session.shared.run(py, files.buffered(concurrency).try_collect())
    }

    fn query(&self, py: Python<'_>) -> PyResult<Query> {
        let schema = self.listing.schema.table_schema().project(&self.request.columns);
        let source = Source::Scan(Box::new(self.clone()));
        Ok(Query::new(self.session.shared, Arc::new(schema.or_raise(py)?), source))
    }
}
