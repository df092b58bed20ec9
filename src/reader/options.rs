//! What to read of a file, and the query that it amounts to.

use std::sync::{Arc, LazyLock};

use arrow::datatypes::SchemaRef;
use datafusion::common::DFSchema;
use datafusion::common::config::TableParquetOptions;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::functions::core::file_row_index;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::projection::{ProjectionExpr, ProjectionExprs};
use datafusion::physical_expr::utils::collect_columns;

use crate::metadata::{FileMetadata, Int96, file_schema, with_string_types};
use crate::scan::{Device, HybridScanOptions, Order, Query, QuerySpec};
use crate::variant::{add_functions, unshredded_schema};
use crate::{Error, Result};

/// DataFusion's functions and SQL planner, which filters may use.
static SESSION: LazyLock<SessionState> = LazyLock::new(|| {
    let mut state = SessionStateBuilder::new_with_default_features().build();
    add_functions(&mut state);
    state
});

#[derive(Clone, Debug)]
enum Filter {
    Expr(Box<Expr>),
    Sql(String),
}

/// The columns and rows that a [`HybridScanReader`](super::HybridScanReader) or a
/// [`FileReader`](super::FileReader) returns, and how it decodes them.
///
/// ```
/// use datafusion_hybrid_scan::datafusion::prelude::{col, lit};
/// use datafusion_hybrid_scan::{Device, ReadOptions};
///
/// let options = ReadOptions::new()
///     .with_columns(["name"])
///     .with_filter(col("id").lt(lit(10)))
///     .with_device(Device::Cpu);
/// ```
#[derive(Clone, Debug, Default)]
pub struct ReadOptions {
    columns: Option<Vec<String>>,
    filter: Option<Filter>,
    batch_size: Option<usize>,
    pub(super) read_ahead: Option<usize>,
    pub(super) settings: HybridScanOptions,
    pub(super) parquet: TableParquetOptions,
}

impl ReadOptions {
    /// Every column and row.
    pub fn new() -> Self {
        Self::default()
    }

    /// The top-level columns to return, in this order. The filter may use others.
    pub fn with_columns(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.columns = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Returns only the rows for which `filter` is true.
    pub fn with_filter(mut self, filter: Expr) -> Self {
        self.filter = Some(Filter::Expr(filter.into()));
        self
    }

    /// The same, for a predicate as it would follow `WHERE`.
    pub fn with_sql_filter(mut self, filter: impl Into<String>) -> Self {
        self.filter = Some(Filter::Sql(filter.into()));
        self
    }

    /// The most rows in a batch. The default is 8192.
    pub fn with_batch_size(mut self, rows: usize) -> Self {
        self.batch_size = Some(rows);
        self
    }

    /// How many passes a [`FileReader`](super::FileReader)'s stream decodes at once, ahead of its
    /// consumer. The default is one for each core, and at least 8 for a remote file.
    pub fn with_read_ahead(mut self, passes: usize) -> Self {
        self.read_ahead = Some(passes);
        self
    }

    /// Where to decode.
    pub fn with_device(mut self, device: Device) -> Self {
        self.settings.device = device;
        self
    }

    /// All the `hybrid_scan.*` settings: the device, which GPUs, and the memory that they may use.
    pub fn with_settings(mut self, settings: HybridScanOptions) -> Self {
        self.settings = settings;
        self
    }

    /// DataFusion's Parquet settings, such as `schema_force_view_types` and the decryption keys.
    pub fn with_parquet_options(mut self, options: TableParquetOptions) -> Self {
        self.parquet = options;
        self
    }
}

/// Whether a query applies the reader's filter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Filtered {
    Yes,
    No,
}

/// Options checked against one file.
#[derive(Clone, Debug)]
pub(super) struct Request {
    pub options: ReadOptions,
    /// All the file's columns.
    pub table: SchemaRef,
    pub selected: Vec<usize>,
    pub predicate: Option<PhysicalExprRef>,
}

impl Request {
    pub fn try_new(metadata: &FileMetadata, options: ReadOptions) -> Result<Self> {
        let settings = &options.parquet.global;
        let stored = unshredded_schema(&file_schema(metadata, None, &Int96::of(settings))?);
        let table = Arc::new(with_string_types(Arc::unwrap_or_clone(stored), settings));
        let position = |name: &String| {
            let missing =
                || Error::InvalidArgument(format!("{} has no column {name}", metadata.name()));
            table.fields().find(name).map(|found| found.0).ok_or_else(missing)
        };
        let selected = match &options.columns {
            Some(names) => names.iter().map(position).collect::<Result<_>>()?,
            None => (0..table.fields().len()).collect(),
        };
        if options.batch_size == Some(0) {
            return Err(Error::InvalidArgument("the batch size is zero".into()));
        }
        let predicate =
            options.filter.as_ref().map(|filter| plan_filter(filter, &table)).transpose()?;
        Ok(Self { options, table, selected, predicate })
    }

    pub fn batch_size(&self) -> usize {
        self.options.batch_size.unwrap_or(8192)
    }

    /// The columns that the filter reads, in the file's order.
    pub fn filtered(&self) -> Vec<usize> {
        let mut columns: Vec<_> =
            self.predicate.iter().flat_map(collect_columns).map(|column| column.index()).collect();
        columns.sort_unstable();
        columns
    }

    /// A query for `columns`.
    pub fn query(&self, columns: &[usize], filtered: Filtered, batch_size: usize) -> Result<Query> {
        self.query_of(ProjectionExprs::from_indices(columns, &self.table), filtered, batch_size)
    }

    /// A filtered query for the selected columns, and then each row's position in the file.
    pub fn numbered_query(&self, batch_size: usize) -> Result<Query> {
        let position = file_row_index().call(Vec::new());
        let position = SESSION.create_physical_expr(position, &DFSchema::empty())?;
        let columns = ProjectionExprs::from_indices(&self.selected, &self.table);
        let all = columns.iter().cloned().chain([ProjectionExpr::new(position, "")]);
        self.query_of(ProjectionExprs::new(all), Filtered::Yes, batch_size)
    }

    fn query_of(
        &self,
        projection: ProjectionExprs,
        filtered: Filtered,
        batch_size: usize,
    ) -> Result<Query> {
        let spec = QuerySpec {
            table: TableSchema::from(Arc::clone(&self.table)),
            projection,
            predicate: self.predicate.clone().filter(|_| filtered == Filtered::Yes),
            order: Order::Stored,
            parquet: self.options.parquet.clone(),
            readers: None,
            is_mapped: false,
        };
        Query::try_new(spec, None, self.options.settings.clone(), batch_size, Arc::default())
    }
}

fn plan_filter(filter: &Filter, table: &SchemaRef) -> Result<PhysicalExprRef> {
    let schema = Arc::new(DFSchema::try_from(Arc::clone(table))?);
    let expr = match filter {
        Filter::Expr(expr) => Expr::clone(expr),
        Filter::Sql(text) => SESSION.create_logical_expr(text, &schema)?,
    };
    let context = SimplifyContext::builder().with_schema(Arc::clone(&schema)).with_current_time();
    let simplifier = ExprSimplifier::new(context.build());
    let expr = simplifier.simplify(simplifier.coerce(expr, &schema)?)?;
    let predicate = SESSION.create_physical_expr(expr, &schema)?;
    match predicate.data_type(table)? {
        arrow::datatypes::DataType::Boolean | arrow::datatypes::DataType::Null => Ok(predicate),
        other => Err(Error::InvalidArgument(format!("the filter is {other}, not a boolean"))),
    }
}
