//! The table provider.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{ScanArgs, ScanResult, Session, TableProvider};
use datafusion::common::config::TableParquetOptions;
use datafusion::common::{Constraints, Result, not_impl_err, plan_err};
use datafusion::datasource::TableType;
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::options::ReadOptions;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{
    ListingOptions, ListingTable, ListingTableConfig, ListingTableUrl, PartitionedFile,
};
use datafusion::datasource::physical_plan::{
    FileGroup, FileScanConfigBuilder, wrap_partition_type_in_dict,
};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::prelude::ParquetReadOptions;

use super::exec::Placement;
use super::format::HybridFormat;
use super::location::FreshListing;
use super::source::HybridSource;
use super::{HybridScanExec, parse_location};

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
    /// Those that a stock table lists.
    Listed(Arc<ListingTable>),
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
        let locations = locations.into_iter().map(|location| parse_location(location.as_ref()));
        let locations = locations.collect::<Result<Vec<_>>>()?;
        let Some(first) = locations.first() else {
            return plan_err!("a table needs at least one location");
        };
        if let Some(other) =
            locations.iter().find(|other| other.object_store() != first.object_store())
        {
            return plan_err!("{first} and {other} are in different stores");
        }
        let mut listing = options.to_listing_options(state.config(), state.default_table_options());
        let parquet = parquet_options(&*listing.format).cloned().unwrap_or_default();
        let names_file = |location: &ListingTableUrl| {
            !location.is_collection() && location.file_extension().is_some()
        };
        let is_local_file =
            |location: &ListingTableUrl| !location.is_collection() && location.scheme() == "file";
        if locations.iter().all(|location| {
            location.get_glob().is_some() || names_file(location) || is_local_file(location)
        }) {
            listing.file_extension.clear();
        }
        let fresh = FreshListing::new(state);
        let schema =
            match options.schema {
                Some(schema) => Arc::new(schema.clone()),
                None => {
                    if listing.table_partition_cols.is_empty() {
                        listing.table_partition_cols =
                            infer_partitions(state, &listing, &fresh.name(first)).await?;
                    }
                    let store = state.runtime_env().object_store(first)?;
                    let mut objects = Vec::new();
                    for location in &locations {
                        let named = fresh.name(location);
                        let listed =
                            named.list_all_files(state, &*store, &listing.file_extension).await?;
                        let listed: Vec<_> = futures::TryStreamExt::try_collect(listed).await?;
                        if listed.is_empty() {
                            return plan_err!("no Parquet files at {location}");
                        }
                        // An empty file in a folder is a writer's leftover; one that is named is an error.
                        objects.extend(listed.into_iter().filter(|object| {
                            object.size > 0 || object.location == *location.prefix()
                        }));
                    }
                    HybridFormat::new(parquet.clone(), &locations, true)
                        .infer_schema(state, &store, &objects)
                        .await?
                }
            };
        let config = ListingTableConfig::new_with_multi_paths(locations)
            .with_listing_options(listing)
            .with_schema(schema);
        Ok(Self {
            files: Files::Listed(Arc::new(ListingTable::try_new(config)?)),
            options: parquet,
        })
    }

    /// The same table as a stock one, or `None` if that is not Parquet.
    pub fn from_listing_table(table: &ListingTable) -> Option<Self> {
        Some(Self {
            options: parquet_options(&*table.options().format)?.clone(),
            files: Files::Listed(Arc::new(table.clone())),
        })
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
            Files::Listed(table) => Some(table),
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
        let source = HybridSource::new(schema.clone(), self.options.clone());
        let config = FileScanConfigBuilder::new(store.clone(), Arc::new(source))
            .with_file_groups(groups)
            .with_projection_indices(projection.map(<[usize]>::to_vec))?
            .with_limit(limit);
        Ok(HybridScanExec::new(config.build(), Placement::OneProcess))
    }
}

fn parquet_options(format: &dyn FileFormat) -> Option<&TableParquetOptions> {
    format.downcast_ref::<ParquetFormat>().map(ParquetFormat::options)
}

/// The Hive partition columns of the Parquet files at a location, if the session infers them.
pub(super) async fn infer_partitions(
    state: &dyn Session,
    listing: &ListingOptions,
    location: &ListingTableUrl,
) -> Result<Vec<(String, DataType)>> {
    if !state.config_options().execution.listing_table_factory_infer_partitions {
        return Ok(Vec::new());
    }
    let mut listing = listing.clone();
    let lists_all = location.get_glob().as_ref().is_none_or(|glob| glob.as_str() == "*");
    if listing.file_extension.is_empty() && lists_all {
        listing.file_extension = ".parquet".into();
    }
    let names = listing.infer_partitions(state, location).await?;
    Ok(names.into_iter().map(|name| (name, wrap_partition_type_in_dict(DataType::Utf8))).collect())
}

/// A copy of `table` with another format and other locations, and no statistics cache.
pub(super) fn relist(
    table: &ListingTable,
    format: Arc<dyn FileFormat>,
    locations: Vec<ListingTableUrl>,
) -> Result<ListingTable> {
    let mut options = table.options().clone();
    options.format = format;
    with_listing(table, options, locations)
}

/// The same, with other options altogether.
pub(super) fn with_listing(
    table: &ListingTable,
    options: ListingOptions,
    locations: Vec<ListingTableUrl>,
) -> Result<ListingTable> {
    let mut config = ListingTableConfig::new_with_multi_paths(locations)
        .with_listing_options(options)
        .with_schema(table.schema());
    if let Some(adapter) = table.expr_adapter_factory() {
        config = config.with_expr_adapter_factory(Arc::clone(adapter));
    }
    let default = |field: &arrow::datatypes::FieldRef| {
        Some((field.name().clone(), table.get_column_default(field.name())?.clone()))
    };
    Ok(ListingTable::try_new(config)?
        .with_constraints(table.constraints().cloned().unwrap_or_default())
        .with_definition(table.get_table_definition().map(str::to_owned))
        .with_column_defaults(
            table.schema().fields().iter().filter_map(default).collect::<HashMap<_, _>>(),
        ))
}

#[async_trait]
impl TableProvider for HybridTable {
    fn schema(&self) -> SchemaRef {
        match &self.files {
            Files::Listed(table) => table.schema(),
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
        match self.listing() {
            Some(table) => table.supports_filters_pushdown(filters),
            None => Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()]),
        }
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
        let Some(table) = self.listing() else {
            let limit = args.limit().map(|limit| limit.saturating_add(args.skip().unwrap_or(0)));
            let scan = Arc::new(self.scan_given(
                state.config().target_partitions(),
                args.projection(),
                limit,
            )?);
            return Ok(ScanResult::new(match args.skip() {
                Some(skip) => Arc::new(GlobalLimitExec::new(scan, skip, args.limit())),
                None => scan,
            }));
        };
        let fresh = FreshListing::new(state);
        let format = HybridFormat::new(
            self.options.clone(),
            table.table_paths(),
            table.expr_adapter_factory().is_none(),
        );
        let locations = table.table_paths().iter().map(|location| fresh.name(location)).collect();
        relist(table, Arc::new(format), locations)?.scan_with_args(state, args).await
    }

    async fn insert_into(
        &self,
        state: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        op: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        match self.listing() {
            Some(table) => table.insert_into(state, input, op).await,
            None => not_impl_err!("a table of given files cannot be inserted into"),
        }
    }
}
