//! The plan for a Delta table, whose log gives each query its files.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, SchemaRef};
use datafusion::catalog::{ScanArgs, Session};
use datafusion::common::config::TableParquetOptions;
use datafusion::common::{Result, plan_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::datasource::physical_plan::parquet::transform_schema_to_view;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::logical_expr::Expr;
use parking_lot::Mutex;

use super::HybridScanExec;
use super::given::Given;
use crate::delta::{Log, Version};

#[derive(Debug)]
pub(super) struct DeltaTable {
    pub root: ListingTableUrl,
    /// With none, each query reads the newest.
    pub version: Option<u64>,
    /// The columns and the partition columns, as they were when this was made.
    pub schema: SchemaRef,
    pub keys: Vec<String>,
    /// The version that was read last. The session's cache may have no room for it.
    pub last: Mutex<Option<Arc<Version>>>,
}

impl DeltaTable {
    pub async fn open(
        state: &dyn Session,
        root: ListingTableUrl,
        version: Option<u64>,
        parquet: &TableParquetOptions,
    ) -> Result<Self> {
        let log = Log::new(state, root.clone())?;
        let found = log.version(version, None).await?;
        let schema = match parquet.global.schema_force_view_types {
            true => Arc::new(transform_schema_to_view(&found.schema)),
            false => Arc::clone(&found.schema),
        };
        Ok(Self { root, version, schema, keys: found.keys.clone(), last: Mutex::new(Some(found)) })
    }

    /// Fails unless the partition columns and those that a query `uses` are the same in `version`.
    fn check_columns<'a>(
        &self,
        version: &Version,
        mut uses: impl Iterator<Item = &'a Field>,
    ) -> Result<()> {
        use DataType::{Binary, BinaryView, Utf8, Utf8View};
        let is_unchanged = |own: &Field| {
            version.field(own.name()).is_some_and(|now| {
                let types = (now.data_type(), own.data_type());
                let is_view = matches!(types, (Utf8, Utf8View) | (Binary, BinaryView));
                (types.0 == types.1 || is_view) && now.metadata() == own.metadata()
            })
        };
        let changed = match uses.find(|own| !is_unchanged(own)) {
            Some(own) => format!("column {}", own.name()),
            None if version.keys != self.keys => "partitioning".to_owned(),
            None => return Ok(()),
        };
        plan_err!(
            "the {changed} of the Delta table at {} has changed since the table was registered: \
             register it again",
            self.root
        )
    }

    /// `limit` includes the rows that the query skips.
    pub async fn scan(
        &self,
        state: &dyn Session,
        parquet: &TableParquetOptions,
        args: &ScanArgs<'_>,
        limit: Option<usize>,
    ) -> Result<HybridScanExec> {
        let log = Log::new(state, self.root.clone())?;
        let last = self.last.lock().clone();
        let version = log.version(self.version, last).await?;
        *self.last.lock() = Some(Arc::clone(&version));

        let filters = args.filters().unwrap_or_default();
        let (schema, projection) = self.columns(args.projection())?;
        let tested = self.tested(filters);
        let read = schema.table_schema().fields().iter().map(|field| &**field);
        self.check_columns(&version, read.chain(&tested))?;

        let files = version.files(state, &parquet.global, &schema, tested, filters)?;
        let mut given =
            Given { store: self.root.object_store(), schema, files }.filtered(state, filters)?;
        log.add_deleted_rows(&mut given.files).await?;
        given.into_scan(parquet, state.config().target_partitions(), Some(&projection), limit)
    }

    /// The stored columns that are read, then all partition columns, and `projection` over those.
    fn columns(&self, projection: Option<&[usize]>) -> Result<(TableSchema, Vec<usize>)> {
        let all = Vec::from_iter(0..self.schema.fields().len());
        let projection = projection.unwrap_or(&all);
        let is_key = |at: &usize| self.keys.contains(self.schema.field(*at).name());
        let keys = Vec::from_iter(all.iter().copied().filter(is_key));
        let mut stored = Vec::from_iter(projection.iter().copied().filter(|at| !is_key(at)));
        stored.sort_unstable();
        stored.dedup();
        let position = |at: &usize| match keys.binary_search(at) {
            Ok(key) => stored.len() + key,
            Err(_) => stored.partition_point(|own| own < at),
        };
        let schema = TableSchema::builder(Arc::new(self.schema.project(&stored)?))
            .with_table_partition_cols(self.schema.project(&keys)?.fields().clone());
        Ok((schema.build(), projection.iter().map(position).collect()))
    }

    /// The columns that `filters` read.
    fn tested(&self, filters: &[Expr]) -> Vec<Field> {
        let columns = Vec::from_iter(filters.iter().flat_map(Expr::column_refs));
        let fields = self.schema.fields().iter();
        let tested = fields.filter(|field| columns.iter().any(|own| own.name == *field.name()));
        tested.map(|field| Field::clone(field)).collect()
    }
}
