//! `read_parquet`: some columns and rows of some files, here or shared out among processes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::common::{DFSchema, Result, unqualified_field_not_found};
use datafusion::datasource::physical_plan::{FileScanConfigBuilder, ParquetSource};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::prelude::ParquetReadOptions;
use datafusion_hybrid_scan::{HybridScanExec, HybridTable, PrunedScan, ReadAhead, RowGroupPart};
use futures::StreamExt;
use pyo3::prelude::*;

use crate::capsule::Batches;
use crate::entry::{FileEntry, Part, describe, restore};
use crate::error::message;
use crate::filter::Filter;
use crate::listing::{Listing, split_schema};
use crate::outline::{Outline, outline};
use crate::query::{BatchStream, Plan, Query, Source};
use crate::session::Session;

/// A store, an empty table of the columns that are used, how many of those are partition columns,
/// and whether the others are [mapped](Listing::is_mapped).
type Layout = (String, Batches, usize, bool);

#[pyclass(frozen, module = "hybrid_scan._native")]
#[derive(Clone)]
pub struct Scan {
    pub session: Session,
    /// Never run itself, since each run has metrics of its own.
    pub plan: Arc<HybridScanExec>,
    is_ordered: bool,
    is_mapped: bool,
    /// Scans whose rows follow this one's.
    pub later: Vec<Scan>,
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
        let Listing { store, schema, files, is_mapped } = listing;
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
        let plan = Arc::new(match is_mapped {
            true => HybridScanExec::try_new_mapped(config.build())?,
            false => HybridScanExec::try_new(config.build())?,
        });
        Ok(Self { session, plan, is_ordered, is_mapped, later: Vec::new(), skipped: Vec::new() })
    }

    /// The plan is only for its metrics.
    pub fn start(&self, read_ahead: ReadAhead) -> Result<(Plan, BatchStream)> {
        let (mut plan, mut batches) = self.start_own(read_ahead)?;
        for scan in &self.later {
            let (next_plan, next_batches) = scan.start(read_ahead)?;
            plan = UnionExec::try_new(vec![plan, next_plan])?;
            batches = batches.chain(next_batches).boxed();
        }
        Ok((plan, batches))
    }

    fn start_own(&self, read_ahead: ReadAhead) -> Result<(Plan, BatchStream)> {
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
pub struct Pruned {
    scan: PrunedScan,
    /// The files that have any, by their positions.
    entries: HashMap<usize, FileEntry>,
}

impl Pruned {
    fn try_new(store: &ObjectStoreUrl, scan: PrunedScan) -> Result<Self> {
        let mut entries = HashMap::new();
        for own in scan.row_groups.chunk_by(|a, b| a.file == b.file) {
            let (file, row_groups) = &scan.files[own[0].file];
            entries.insert(own[0].file, describe(store, file, *row_groups)?);
        }
        Ok(Self { scan, entries })
    }
}

#[pymethods]
impl Pruned {
    /// The files, their row groups, those of them that are left, and the bytes to read of those.
    fn counts(&self) -> (usize, usize, usize, u64) {
        let PrunedScan { files, row_groups } = &self.scan;
        (
            files.len(),
            files.iter().map(|(_, count)| count).sum(),
            row_groups.len(),
            self.scan.bytes(),
        )
    }

    /// At most `count` tasks of about equal size: each one's parts, and their rows before the filter.
    fn split(&self, count: usize) -> Vec<(Vec<Part>, u64)> {
        let part = |own: &[RowGroupPart]| -> Part {
            let positions = own.iter().map(|group| group.position).collect();
            (self.entries[&own[0].file].clone(), Some(positions))
        };
        let task = |groups: &[RowGroupPart]| -> (Vec<Part>, u64) {
            let parts = groups.chunk_by(|a, b| a.file == b.file).map(part).collect();
            (parts, groups.iter().map(|group| group.rows).sum())
        };
        self.scan.split(count).into_iter().map(task).collect()
    }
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

    /// A scan with no listing: of some row groups that [`prune`](Self::prune) gave, or of the files
    /// that a table format's library has planned.
    #[staticmethod]
    fn of_parts(
        session: PyRef<'_, Session>,
        layout: Layout,
        parts: Vec<Part>,
        columns: Vec<String>,
        filter: Option<Filter>,
        is_ordered: bool,
    ) -> PyResult<Self> {
        let (py, shared, session) = (session.py(), session.shared, session.clone());
        let (store, table, partition_columns, is_mapped) = layout;
        shared.run(py, async move {
            let (store, schema) =
                (ObjectStoreUrl::parse(store)?, split_schema(&table.schema, partition_columns));
            let files = parts.into_iter().map(|part| restore(&store, &schema, part));
            let files = files.collect::<Result<_>>()?;
            let filter = plan_filter(&session, filter, table.schema)?;
            let listing = Listing { store, schema, files, is_mapped };
            Self::try_new(session, listing, &columns, filter, is_ordered)
        })
    }

    /// The columns of `table` that a filter reads, and its [`Outline`].
    #[staticmethod]
    fn outline(
        session: PyRef<'_, Session>,
        table: Batches,
        filter: Option<Filter>,
    ) -> PyResult<(Vec<String>, Outline)> {
        let (py, shared, session) = (session.py(), session.shared, session.clone());
        shared.run(py, async move {
            let filter = plan_filter(&session, filter, table.schema)?;
            let tested =
                filter.iter().flat_map(Expr::column_refs).map(|column| column.name.clone());
            let tested = Vec::from_iter(tested);
            Ok((tested, filter.as_ref().map(outline).unwrap_or_default()))
        })
    }

    /// A scan of these rows and then those of `next`, which has the same columns.
    fn followed_by(&self, next: &Scan) -> Self {
        let mut both = self.clone();
        both.later.push(next.clone());
        both
    }

    fn layout(&self) -> Layout {
        let config = self.plan.config();
        let schema = config.file_source.table_schema();
        let table = Batches::empty(Arc::clone(schema.table_schema()));
        let partition_columns = schema.table_partition_cols().len();
        (config.object_store_url.to_string(), table, partition_columns, self.is_mapped)
    }

    fn prune(&self, py: Python<'_>) -> PyResult<Pruned> {
        let (plan, context) = (Arc::clone(&self.plan), self.session.ctx.task_ctx());
        self.session.shared.run(py, async move {
            let scan = plan.prune(&context).await?;
            Pruned::try_new(&plan.config().object_store_url, scan)
        })
    }

    fn query(&self) -> Query {
        Query::new(self.session.shared, self.plan.schema(), Source::Scan(Box::new(self.clone())))
    }
}
