//! Turning the hybrid scan on for a session.

use std::sync::Arc;

use arrow::datatypes::DataType;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider, TableProviderFactory};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{Result, TableReference, internal_datafusion_err};
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{ListingOptions, ListingTable, ListingTableUrl};
use datafusion::datasource::physical_plan::wrap_partition_type_in_dict;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{CreateExternalTable, LogicalPlan};
use datafusion::optimizer::AnalyzerRule;
use datafusion::prelude::{ParquetReadOptions, SessionContext};

use super::HybridTable;
use super::format::{HybridFormat, HybridFormatFactory};
use super::location::FreshListing;
use super::provider::{infer_partitions, with_listing};
use crate::HybridScanOptions;

/// Adds the hybrid scan to a [`SessionContext`].
pub trait HybridScanExt {
    /// Makes every Parquet table of the session use the hybrid scan, whenever and however it was
    /// registered, and adds the `hybrid_scan.*` settings and the SQL functions.
    ///
    /// It returns another handle to the same session, for chaining.
    fn enable_hybrid_scan(&self) -> SessionContext;

    /// Registers one [`HybridTable`], and adds the `hybrid_scan.*` settings. Other tables keep
    /// the stock scan.
    fn register_hybrid_parquet(
        &self,
        name: impl Into<TableReference> + Send,
        location: impl AsRef<str> + Send,
        options: ParquetReadOptions<'_>,
    ) -> impl Future<Output = Result<()>> + Send;
}

impl HybridScanExt for SessionContext {
    fn enable_hybrid_scan(&self) -> SessionContext {
        let state = self.state_ref();
        let state = &mut *state.write();
        add_settings(state);
        if !state.analyzer().rules.iter().any(|rule| rule.name() == UseHybridScan.name()) {
            state.add_analyzer_rule(Arc::new(UseHybridScan));
            if let Some(factory) = state.table_factories_mut().get_mut("PARQUET") {
                *factory = Arc::new(HybridTableFactory(Arc::clone(factory)));
            }
        }
        self.clone()
    }

    async fn register_hybrid_parquet(
        &self,
        name: impl Into<TableReference> + Send,
        location: impl AsRef<str> + Send,
        options: ParquetReadOptions<'_>,
    ) -> Result<()> {
        add_settings(&mut self.state_ref().write());
        let location = location.as_ref().to_owned();
        let table = HybridTable::try_new(&self.state(), [location], options).await?;
        self.register_table(name, Arc::new(table)).map(drop)
    }
}

fn add_settings(state: &mut SessionState) {
    let extensions = &mut state.config_mut().options_mut().extensions;
    if extensions.get::<HybridScanOptions>().is_none() {
        extensions.insert(HybridScanOptions::default());
    }
}

/// `register_parquet` and `read_parquet` always make a stock table, so scans of one are swapped
/// as each query is planned.
#[derive(Debug)]
struct UseHybridScan;

impl AnalyzerRule for UseHybridScan {
    fn name(&self) -> &str {
        "use_hybrid_scan"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let swap = |mut plan| {
            if let LogicalPlan::TableScan(scan) = &mut plan
                && let Ok(provider) = source_as_provider(&scan.source)
                && let Some(table) =
                    provider.downcast_ref().and_then(HybridTable::from_listing_table)
            {
                scan.source = provider_as_source(Arc::new(table));
                return Ok(Transformed::yes(plan));
            }
            Ok(Transformed::no(plan))
        };
        Ok(plan.transform_up_with_subqueries(swap)?.data)
    }
}

/// The partition columns that a statement declares or leaves to be inferred.
async fn partition_columns(
    state: &dyn Session,
    command: &CreateExternalTable,
    locations: &[ListingTableUrl],
) -> Result<Vec<(String, DataType)>> {
    let listing =
        ListingOptions::new(Arc::new(ParquetFormat::new())).with_file_extension(".parquet");
    let (declared, is_inferred) =
        (&command.table_partition_cols, command.schema.fields().is_empty());
    let column = |name: &String| match is_inferred {
        true => Ok((name.clone(), wrap_partition_type_in_dict(DataType::Utf8))),
        false => {
            Ok((name.clone(), command.schema.inner().field_with_name(name)?.data_type().clone()))
        }
    };
    let columns = match locations.first() {
        Some(first) if is_inferred && declared.is_empty() => {
            infer_partitions(state, &listing.clone().with_file_extension(""), first).await?
        }
        _ => declared.iter().map(column).collect::<Result<_>>()?,
    };
    let listing = listing.with_table_partition_cols(columns);
    for location in locations {
        listing.validate_partitions(state, location).await?;
    }
    Ok(listing.table_partition_cols)
}

/// Lets the session's own factory make a table, but with our schema inference.
#[derive(Debug)]
struct HybridTableFactory(Arc<dyn TableProviderFactory>);

#[async_trait]
impl TableProviderFactory for HybridTableFactory {
    async fn create(
        &self,
        state: &dyn Session,
        command: &CreateExternalTable,
    ) -> Result<Arc<dyn TableProvider>> {
        let Some(state) =
            state.as_any().downcast_ref::<SessionState>().filter(|_| !command.unbounded)
        else {
            return self.0.create(state, command).await;
        };
        let (mut state, mut own) = (state.clone(), command.clone());
        let fresh = FreshListing::new(&state);
        own.name = fresh.table().unwrap_or(&command.name).clone();
        let locations =
            command.locations.iter().map(ListingTableUrl::parse).collect::<Result<Vec<_>>>()?;
        // The stock factory takes a `_SUCCESS` beside the partitions for a file that lacks them.
        own.table_partition_cols.clear();
        let named: Vec<_> = locations.iter().map(|location| fresh.name(location)).collect();
        let partitions = partition_columns(&state, command, &named).await?;
        let settings = &mut state.config_mut().options_mut().execution;
        // The stock factory would stumble on markers, and fill a cache that we do not use.
        (settings.listing_table_factory_infer_partitions, settings.collect_statistics) =
            (false, false);
        state.register_file_format(Arc::new(HybridFormatFactory(locations)), true)?;

        let provider = self.0.create(&state, &own).await?;
        let Some((table, format)) = (provider.downcast_ref::<ListingTable>()).and_then(|table| {
            Some((table, table.options().format.downcast_ref::<HybridFormat>()?))
        }) else {
            return Ok(provider);
        };
        let locations = table
            .table_paths()
            .iter()
            .map(|location| location.clone().with_table_ref(command.name.clone()));
        let mut listing = table.options().clone().with_table_partition_cols(partitions);
        listing.format = Arc::new(ParquetFormat::new().with_options(format.options.clone()));
        let stock = with_listing(table, listing, locations.collect())?;
        let table = HybridTable::from_listing_table(&stock)
            .ok_or_else(|| internal_datafusion_err!("the table is not Parquet"))?;
        Ok(Arc::new(table))
    }
}
