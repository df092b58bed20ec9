//! `read_parquet`: some columns and rows of some files, here or shared out among processes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::{
    DFSchema, Result, ScalarValue, plan_datafusion_err, unqualified_field_not_found,
};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::ParquetAccessPlan;
use datafusion::datasource::physical_plan::{FileScanConfigBuilder, ParquetSource};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::prelude::ParquetReadOptions;
use datafusion_hybrid_scan::object_store::ObjectMeta;
use datafusion_hybrid_scan::object_store::path::Path;
use datafusion_hybrid_scan::{HybridScanExec, HybridTable, PrunedScan, ReadAhead};
use futures::StreamExt;
use pyo3::prelude::*;

use crate::capsule::Batches;
use crate::error::{OrRaise, message};
use crate::filter::Filter;
use crate::listing::{Listing, split_schema};
use crate::query::{BatchStream, Plan, Query, Source};
use crate::session::Session;

/// One version of a file, in a form that pickles: its path, size, time, ETag, version, partition
/// values and number of row groups.
type FileEntry = (String, u64, String, Option<String>, Option<String>, Vec<Option<String>>, usize);
/// Some row groups of one file.
type Part = (FileEntry, Vec<usize>);
/// A store, an empty table of the columns that are used, and how many of those come from paths.
type Layout = (String, Batches, usize);

#[pyclass(frozen, module = "hybrid_scan._native")]
#[derive(Clone)]
pub struct Scan {
    pub session: Session,
    /// Never run itself, since each run has metrics of its own.
    pub plan: Arc<HybridScanExec>,
    is_ordered: bool,
    #[pyo3(get)]
    skipped: Vec<(String, String)>,
}

/// The position of each column that is named.
fn positions<'a>(
    schema: &DFSchema,
    names: impl IntoIterator<Item = &'a String>,
) -> Result<Vec<usize>> {
    let known: HashMap<_, _> = schema.fields().iter().map(|field| field.name()).zip(0..).collect();
    let position = |name: &String| {
        known.get(name).copied().ok_or_else(|| unqualified_field_not_found(name, schema))
    };
    names.into_iter().map(position).collect()
}

fn plan_filter(
    session: &Session,
    filter: Option<Filter>,
    schema: SchemaRef,
) -> Result<Option<Expr>> {
    let schema = Arc::new(DFSchema::try_from(schema)?);
    filter.map(|filter| filter.plan(&session.ctx.state_ref().read(), &schema)).transpose()
}

impl Scan {
    fn try_new(
        session: Session,
        listing: Listing,
        columns: &[String],
        filter: Option<Expr>,
        is_ordered: bool,
    ) -> Result<Self> {
        let Listing { store, schema, files } = listing;
        let names = DFSchema::try_from(Arc::clone(schema.table_schema()))?;
        let parquet = session.ctx.copied_table_options().parquet;
        let mut source = ParquetSource::new(schema).with_table_parquet_options(parquet);
        if let Some(filter) = filter {
            source = source.with_predicate(session.ctx.create_physical_expr(filter, &names)?);
        }
        let config = FileScanConfigBuilder::new(store, Arc::new(source))
            .with_file_group(files.into())
            .with_preserve_order(is_ordered)
            .with_projection_indices(Some(positions(&names, columns)?))?;
        let plan = Arc::new(HybridScanExec::try_new(config.build())?);
        Ok(Self { session, plan, is_ordered, skipped: Vec::new() })
    }

    pub fn start(&self, read_ahead: ReadAhead) -> Result<(Plan, BatchStream)> {
        let (context, plan) = (self.session.ctx.task_ctx(), self.plan.with_new_metrics());
        let (settings, threads) =
            (context.session_config().options(), context.session_config().target_partitions());
        if self.is_ordered {
            let batches = plan.execute_in_order(&context, threads, read_ahead)?;
            return Ok((Arc::new(plan), batches.boxed()));
        }
        let plan = plan.repartitioned(threads, settings)?.unwrap_or_else(|| Arc::new(plan));
        Ok((Arc::clone(&plan), execute_stream(plan, Arc::clone(&context))?.boxed()))
    }
}

/// The row groups that a filter leaves.
#[pyclass(frozen, module = "hybrid_scan._native")]
pub struct Pruned(PrunedScan);

#[pymethods]
impl Pruned {
    /// The files, their row groups, those of them that are left, and the bytes to read of those.
    fn counts(&self) -> (usize, usize, usize, u64) {
        let PrunedScan { files, row_groups } = &self.0;
        (files.len(), files.iter().map(|(_, count)| count).sum(), row_groups.len(), self.0.bytes())
    }

    /// At most `count` tasks of about equal size: each one's parts, and their rows before the filter.
    fn split(&self, py: Python<'_>, count: usize) -> PyResult<Vec<(Vec<Part>, u64)>> {
        let mut tasks = Vec::new();
        for groups in self.0.split(count) {
            let mut parts = Vec::new();
            for own in groups.chunk_by(|a, b| a.file == b.file) {
                let entry = describe(&self.0.files[own[0].file]).or_raise(py)?;
                parts.push((entry, own.iter().map(|group| group.position).collect()));
            }
            tasks.push((parts, groups.iter().map(|group| group.rows).sum()));
        }
        Ok(tasks)
    }
}

fn describe((file, row_groups): &(PartitionedFile, usize)) -> Result<FileEntry> {
    let ObjectMeta { location, last_modified, size, e_tag, version } = file.object_meta.clone();
    let text = |value: &ScalarValue| {
        Ok(value.cast_to(&DataType::Utf8)?.try_as_str().flatten().map(str::to_owned))
    };
    let values = file.partition_values.iter().map(text).collect::<Result<_>>()?;
    Ok((location.into(), size, last_modified.to_rfc3339(), e_tag, version, values, *row_groups))
}

/// The file that [`describe`] gave, with only some of its row groups.
fn restore((entry, groups): Part, listing: &Listing) -> Result<PartitionedFile> {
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
        columns: Option<Vec<String>>,
        filter: Option<Filter>,
        is_ordered: bool,
        ignore_missing_columns: bool,
        skip_unreadable: bool,
    ) -> PyResult<Self> {
        let (py, shared, session) = (session.py(), session.shared, session.clone());
        shared.run(py, async move {
            // pandas keeps a frame's index and types in the metadata.
            let (state, options) =
                (session.ctx.state(), ParquetReadOptions::default().skip_metadata(false));
            let (table, skipped) = match skip_unreadable {
                true => {
                    HybridTable::try_new_skipping_unreadable(&state, locations, options).await?
                }
                false => (HybridTable::try_new(&state, locations, options).await?, Vec::new()),
            };
            let schema = table.schema();
            let all = || schema.fields().iter().map(|field| field.name().clone()).collect();
            let mut columns: Vec<String> = columns.unwrap_or_else(all);
            columns.retain(|name| !ignore_missing_columns || schema.fields().find(name).is_some());
            let filter = plan_filter(&session, filter, Arc::clone(&schema))?;
            let tested = filter.iter().flat_map(Expr::column_refs).map(|column| &column.name);
            let used = BTreeSet::from_iter(positions(
                &DFSchema::try_from(schema)?,
                columns.iter().chain(tested),
            )?);
            let conjuncts = Vec::from_iter(filter.iter().flat_map(split_conjunction).cloned());
            let listing = Listing::of(&state, &table, &Vec::from_iter(used), &conjuncts).await?;
            let skipped = skipped.into_iter().map(|(name, error)| (name, message(&error.into())));
            Ok(Self {
                skipped: skipped.collect(),
                ..Self::try_new(session, listing, &columns, filter, is_ordered)?
            })
        })
    }

    /// A scan of some of the row groups that [`prune`](Self::prune) gave, with no listing.
    #[staticmethod]
    fn of_row_groups(
        session: PyRef<'_, Session>,
        layout: Layout,
        parts: Vec<Part>,
        columns: Vec<String>,
        filter: Option<Filter>,
    ) -> PyResult<Self> {
        let (py, shared, session) = (session.py(), session.shared, session.clone());
        let (store, table, partition_columns) = layout;
        shared.run(py, async move {
            let (store, schema) =
                (ObjectStoreUrl::parse(store)?, split_schema(&table.schema, partition_columns));
            let mut listing = Listing { store, schema, files: Vec::new() };
            for part in parts {
                listing.files.push(restore(part, &listing)?);
            }
            let filter = plan_filter(&session, filter, table.schema)?;
            Self::try_new(session, listing, &columns, filter, true)
        })
    }

    fn layout(&self) -> Layout {
        let config = self.plan.config();
        let schema = config.file_source.table_schema();
        let table = Batches::empty(Arc::clone(schema.table_schema()));
        (config.object_store_url.to_string(), table, schema.table_partition_cols().len())
    }

    fn prune(&self, py: Python<'_>) -> PyResult<Pruned> {
        let (plan, context) = (Arc::clone(&self.plan), self.session.ctx.task_ctx());
        self.session.shared.run(py, async move { plan.prune(&context).await.map(Pruned) })
    }

    fn query(&self) -> Query {
        Query::new(self.session.shared, self.plan.schema(), Source::Scan(Box::new(self.clone())))
    }
}
