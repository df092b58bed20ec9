//! The table provider.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{ScanArgs, ScanResult, Session, TableProvider};
use datafusion::common::config::TableParquetOptions;
use datafusion::common::{Constraints, Result, not_impl_err};
use datafusion::datasource::TableType;
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::options::ReadOptions;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{ListingTable, PartitionedFile};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::prelude::ParquetReadOptions;

use super::create::Declaration;
#[cfg(feature = "delta")]
use super::delta::DeltaTable;
use super::given::Given;
use super::listed::Listed;
use crate::Error;
use crate::files::{Choice, PartitionColumns, Partitions, Unreadable, forget_listings};

/// A Parquet table that is read with the hybrid scan.
///
/// ```
/// # use std::sync::Arc;
/// # use datafusion_hybrid_scan::datafusion::prelude::*;
/// # use datafusion_hybrid_scan::HybridTable;
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # std::fs::write(folder.path().join("a.parquet"), datafusion_hybrid_scan::internals::doc_file())?;
/// # let location = folder.path().to_str().unwrap();
/// let ctx = SessionContext::new();
/// let table = HybridTable::try_new(&ctx.state(), [location], ParquetReadOptions::default()).await?;
/// let rows = ctx.read_table(Arc::new(table))?.filter(col("id").gt_eq(lit(990)))?;
/// assert_eq!(rows.count().await?, 10);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct HybridTable {
    pub(super) files: Files,
    pub(super) options: TableParquetOptions,
}

#[derive(Clone, Debug)]
pub(super) enum Files {
    Listed(Arc<Listed>),
    Given(Arc<Given>),
    #[cfg(feature = "delta")]
    Delta(Arc<DeltaTable>),
}

impl HybridTable {
    /// A table of files, folders, globs or URLs in one store. Unless `options` give them, the
    /// schema is that of all the files merged, and Hive partition columns are inferred.
    ///
    /// A single folder that has a `_delta_log` is read as that Delta table. Each query reads its newest
    /// version, unless the location ends in one such as `@v12`.
    pub async fn try_new(
        state: &dyn Session,
        locations: impl IntoIterator<Item = impl AsRef<str>>,
        options: ParquetReadOptions<'_>,
    ) -> Result<Self> {
        Ok(Self::open(state, locations, options, Unreadable::Fail).await?.0)
    }

    /// The same table without the files whose footers cannot be read, and the locations that have no
    /// file. Also returns the name of each, and what is wrong with it. It fails if no file is left.
    pub async fn try_new_skipping_unreadable(
        state: &dyn Session,
        locations: impl IntoIterator<Item = impl AsRef<str>>,
        options: ParquetReadOptions<'_>,
    ) -> Result<(Self, Vec<(String, Error)>)> {
        Self::open(state, locations, options, Unreadable::Skip).await
    }

    async fn open(
        state: &dyn Session,
        locations: impl IntoIterator<Item = impl AsRef<str>>,
        options: ParquetReadOptions<'_>,
        unreadable: Unreadable,
    ) -> Result<(Self, Vec<(String, Error)>)> {
        let listing = options.to_listing_options(state.config(), state.default_table_options());
        let locations = Vec::from_iter(locations.into_iter().map(|own| own.as_ref().to_owned()));
        let declaration = Declaration {
            locations: crate::register_signed_urls(state.runtime_env(), locations)?,
            choice: match options.file_extension {
                ".parquet" => Choice::Parquet,
                ending => Choice::Ending(ending.into()),
            },
            schema: options.schema.cloned().map(Arc::new),
            partitions: match listing.table_partition_cols.is_empty() {
                true => PartitionColumns::Inferred,
                false => PartitionColumns::Typed(listing.table_partition_cols.clone()),
            },
            listing,
            name: None,
        };
        let finder = declaration.finder(state)?;
        if let Some(table) = declaration.delta_table(state, &finder).await? {
            return Ok((table, Vec::new()));
        }
        let (listed, skipped) = declaration.resolve(state, &finder, unreadable).await?;
        Ok((Self::of_listed(listed), skipped))
    }

    pub(super) fn of_listed(listed: Listed) -> Self {
        let options = parquet_options(&*listed.stock.options().format).cloned().unwrap_or_default();
        Self { options, files: Files::Listed(Arc::new(listed)) }
    }

    /// The same table as a stock one, or `None` if that is not Parquet.
    pub fn from_listing_table(table: &ListingTable) -> Option<Self> {
        parquet_options(&*table.options().format)?;
        let choice = Choice::Stock(table.options().file_extension.clone());
        Some(Self::of_listed(Listed { stock: table.clone(), choice, findings: Default::default() }))
    }

    /// A table of exactly these files, as a Delta or Iceberg log lists them.
    ///
    /// Each has the values of the schema's partition columns. It may have statistics, which must be
    /// true, and [`DeletedRows`](crate::DeletedRows) as an extension. A `ParquetRowSelection` or a
    /// `ParquetAccessPlan` leaves out rows too.
    ///
    /// A field of the schema, at any depth, is found in a file by the `PARQUET:field_id` in its
    /// metadata. If it or the file has none, it is found by the names under
    /// [`STORED_NAMES_KEY`](crate::STORED_NAMES_KEY), or without those by its own name. One that is not
    /// found is null.
    pub fn from_files(
        store: ObjectStoreUrl,
        schema: impl Into<TableSchema>,
        files: Vec<PartitionedFile>,
    ) -> Self {
        Self {
            files: Files::Given(Arc::new(Given { store, schema: schema.into(), files })),
            options: TableParquetOptions::default(),
        }
    }

    /// Replaces the Parquet settings that the table was made with.
    pub fn with_parquet_options(self, options: TableParquetOptions) -> Self {
        Self { options, ..self }
    }

    /// Whether it is a Delta table or one of [given files](Self::from_files). Another scan of its
    /// files then has to be [mapped](crate::HybridScanExec::try_new_mapped).
    pub fn has_mapped_columns(&self) -> bool {
        self.listing().is_none()
    }

    fn listing(&self) -> Option<&ListingTable> {
        match &self.files {
            Files::Listed(listed) => Some(&listed.stock),
            _ => None,
        }
    }
}

pub(super) fn parquet_options(format: &dyn FileFormat) -> Option<&TableParquetOptions> {
    format.downcast_ref::<ParquetFormat>().map(ParquetFormat::options)
}

#[async_trait]
impl TableProvider for HybridTable {
    fn schema(&self) -> SchemaRef {
        match &self.files {
            Files::Listed(listed) => listed.stock.schema(),
            Files::Given(given) => Arc::clone(given.schema.table_schema()),
            #[cfg(feature = "delta")]
            Files::Delta(delta) => Arc::clone(&delta.schema),
        }
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn constraints(&self) -> Option<&Constraints> {
        self.listing()?.constraints()
    }

    fn get_table_definition(&self) -> Option<&str> {
        self.listing()?.get_table_definition()
    }

    fn get_column_default(&self, column: &str) -> Option<&Expr> {
        self.listing()?.get_column_default(column)
    }

    /// Filters on data stay in the logical plan, so that joins are ordered as for the stock scan.
    /// The physical optimizer then moves them into the scan.
    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        let keys = match &self.files {
            Files::Listed(listed) => listed.partition_names(),
            Files::Given(given) => given.partition_names(),
            #[cfg(feature = "delta")]
            Files::Delta(delta) => delta.keys.iter().map(String::as_str).collect(),
        };
        let support = |filter: &&Expr| match Partitions::decide(&keys, filter) {
            true => TableProviderFilterPushDown::Exact,
            false => TableProviderFilterPushDown::Inexact,
        };
        Ok(filters.iter().map(support).collect())
    }

    fn supports_skip_pushdown(&self) -> bool {
        true
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let args = ScanArgs::default()
            .with_projection(projection)
            .with_filters(Some(filters))
            .with_limit(limit);
        Ok(self.scan_with_args(state, args).await?.into_inner())
    }

    async fn scan_with_args<'a>(
        &self,
        state: &dyn Session,
        args: ScanArgs<'a>,
    ) -> Result<ScanResult> {
        let limit = args.limit().map(|limit| limit.saturating_add(args.skip().unwrap_or(0)));
        let scan: Arc<dyn ExecutionPlan> = match &self.files {
            Files::Listed(listed) => listed.scan(state, &self.options, &args, limit).await?,
            Files::Given(given) => {
                let given = given.filtered(state, args.filters().unwrap_or_default())?;
                let partitions = state.config().target_partitions();
                Arc::new(given.into_scan(&self.options, partitions, args.projection(), limit)?)
            }
            #[cfg(feature = "delta")]
            Files::Delta(delta) => Arc::new(delta.scan(state, &self.options, &args, limit).await?),
        };
        Ok(ScanResult::new(match args.skip() {
            Some(skip) => Arc::new(GlobalLimitExec::new(scan, skip, args.limit())),
            None => scan,
        }))
    }

    async fn insert_into(
        &self,
        state: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        op: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        match &self.files {
            Files::Listed(listed) => {
                let table = &listed.stock;
                forget_listings(state.runtime_env(), &table.table_paths()[0].object_store())?;
                table.insert_into(state, input, op).await
            }
            Files::Given(_) => not_impl_err!("a table of given files cannot be inserted into"),
            #[cfg(feature = "delta")]
            Files::Delta(_) => {
                not_impl_err!("a Delta table cannot be inserted into: it is only read")
            }
        }
    }
}
