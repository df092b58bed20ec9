//! The table provider.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{ScanArgs, ScanResult, Session, TableProvider};
use datafusion::common::config::TableParquetOptions;
use datafusion::common::{Constraints, Result, not_impl_err, plan_err};
use datafusion::datasource::TableType;
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::options::ReadOptions;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{ListingTable, PartitionedFile};
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::prelude::ParquetReadOptions;

use super::HybridScanExec;
use super::create::Declaration;
use super::exec::Placement;
use super::listed::Listed;
use super::source::HybridSource;
use crate::Error;
use crate::files::{Choice, PartitionColumns, Partitions, Unreadable, forget_listings};
use crate::metadata::has_mapping;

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
    Given(ObjectStoreUrl, TableSchema, Arc<[PartitionedFile]>),
}

impl HybridTable {
    /// A table of files, folders, globs or URLs in one store. Unless `options` give them, the
    /// schema is that of all the files merged, and Hive partition columns are inferred.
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
        let (listed, skipped) = declaration.resolve(state, unreadable).await?;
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

    /// A table of exactly these files, as a Delta or Iceberg log lists them. Each has the values
    /// of the schema's partition columns, and may have a `ParquetRowSelection` or a
    /// `ParquetAccessPlan` as an extension, to leave out deleted rows.
    pub fn from_files(
        store: ObjectStoreUrl,
        schema: impl Into<TableSchema>,
        files: Vec<PartitionedFile>,
    ) -> Self {
        Self {
            files: Files::Given(store, schema.into(), files.into()),
            options: TableParquetOptions::default(),
        }
    }

    /// Replaces the Parquet settings that the table was made with.
    pub fn with_parquet_options(self, options: TableParquetOptions) -> Self {
        Self { options, ..self }
    }

    fn listing(&self) -> Option<&ListingTable> {
        match &self.files {
            Files::Listed(listed) => Some(&listed.stock),
            Files::Given(..) => None,
        }
    }

    /// A scan of given files, in as many as `partitions`.
    pub(super) fn scan_given(
        &self,
        partitions: usize,
        projection: Option<&[usize]>,
        limit: Option<usize>,
    ) -> Result<HybridScanExec> {
        let Files::Given(store, schema, files) = &self.files else {
            return plan_err!("the table has no list of files");
        };
        let expected = schema.table_partition_cols().len();
        if let Some(file) = files.iter().find(|file| file.partition_values.len() != expected) {
            return plan_err!("{} does not have {expected} partition values", file.path());
        }
        let mut groups = FileGroup::new(files.to_vec()).split_files(partitions);
        groups.resize_with(groups.len().max(1), FileGroup::default);
        let mut source = HybridSource::new(schema.clone(), self.options.clone());
        source.spec.is_mapped = has_mapping(schema.file_schema().fields());
        let config = FileScanConfigBuilder::new(store.clone(), Arc::new(source))
            .with_file_groups(groups)
            .with_projection_indices(projection.map(<[usize]>::to_vec))?
            .with_limit(limit);
        Ok(HybridScanExec::new(config.build(), Placement::OneProcess))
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
            Files::Given(_, schema, _) => Arc::clone(schema.table_schema()),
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
            Files::Given(..) => Vec::new(),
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
        let scan = match &self.files {
            Files::Listed(listed) => listed.scan(state, &self.options, &args, limit).await?,
            Files::Given(..) => Arc::new(self.scan_given(
                state.config().target_partitions(),
                args.projection(),
                limit,
            )?),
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
        match self.listing() {
            Some(table) => {
                forget_listings(state.runtime_env(), &table.table_paths()[0].object_store())?;
                table.insert_into(state, input, op).await
            }
            None => not_impl_err!("a table of given files cannot be inserted into"),
        }
    }
}
