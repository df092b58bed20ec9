//! A DataFusion session on either scan, and its tables.

use std::sync::Arc;

use clap::ValueEnum;
use datafusion::arrow::datatypes::DataType;
use datafusion::catalog::TableProvider;
use datafusion::common::{Result, TableReference, plan_err};
use datafusion::datasource::file_format::options::ReadOptions;
use datafusion::datasource::listing::{ListingTable, ListingTableConfig};
use datafusion::datasource::physical_plan::wrap_partition_type_in_dict;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::prelude::{ParquetReadOptions, SessionConfig, SessionContext};

use crate::cli::tuning::{Setting, parse_size};
use crate::table::by_location::enable_file_tables_with;
use crate::{
    CloudStores, Device, HybridScanExt, NarrowWideTables, enable_file_tables, parse_location,
    register_metadata_functions, with_a_time_zone, with_time_zone_rules,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Engine {
    /// This project's scan
    Hybrid,
    /// DataFusion's stock scan, for comparison
    Builtin,
}

#[derive(Clone)]
pub struct Session {
    pub ctx: SessionContext,
    engine: Engine,
}

impl Session {
    pub fn try_new(engine: Engine, device: Device) -> Result<Self> {
        let config = with_a_time_zone(SessionConfig::from_env()?).with_information_schema(true);
        let stores = Arc::new(CloudStores::default());
        let runtime = RuntimeEnvBuilder::new().with_object_store_registry(stores).build_arc()?;
        let state = SessionStateBuilder::new_with_default_features().with_config(config);
        let state = with_time_zone_rules(state);
        let ctx = SessionContext::from(
            NarrowWideTables::first_in(state).with_runtime_env(runtime).build(),
        );

        match engine {
            Engine::Hybrid => enable_file_tables(&ctx),
            Engine::Builtin => {
                enable_file_tables_with(&ctx, |state, at| Box::pin(stock_table(state, at)))
            }
        }
        register_metadata_functions(&ctx);
        let session = Self { ctx, engine };
        if engine == Engine::Hybrid {
            session.ctx.enable_hybrid_scan();
            session.set("hybrid_scan.device", &device.to_string())?;
        }
        Ok(session)
    }

    pub fn set(&self, key: &str, value: &str) -> Result<()> {
        self.ctx.state_ref().write().config_mut().options_mut().set(key, value)
    }

    /// Changes what DataFusion takes only when a state is built.
    pub fn rebuild(&self, change: impl FnOnce(SessionStateBuilder) -> SessionStateBuilder) {
        let state = change(SessionStateBuilder::new_from_existing(self.ctx.state())).build();
        *self.ctx.state_ref().write() = state;
    }

    /// The tables that need no schema before their names, in order.
    pub fn table_names(&self) -> Vec<String> {
        let schema = self.ctx.state().schema_for_ref(TableReference::bare(""));
        let mut names = schema.map(|schema| schema.table_names()).unwrap_or_default();
        names.sort();
        names
    }

    /// Applies settings from the command line. The stock scan ignores those of the hybrid one.
    pub fn tune(&self, settings: &[Setting]) -> Result<()> {
        for (key, value) in settings {
            if !key.starts_with("hybrid_scan.") {
                self.set(key, value)?;
            } else if self.engine == Engine::Hybrid {
                let bytes = parse_size(value).map(|bytes| bytes.to_string());
                self.set(key, bytes.as_ref().unwrap_or(value))?;
            }
        }
        Ok(())
    }

    /// Registers a Parquet table under exactly this name.
    pub async fn register(&self, name: &str, location: &str) -> Result<()> {
        let name = TableReference::bare(name);
        match self.engine {
            Engine::Hybrid => {
                self.ctx.register_hybrid_parquet(name, location, Default::default()).await
            }
            Engine::Builtin => {
                let table = stock_table(&self.ctx.state(), location).await?;
                self.ctx.register_table(name, table).map(drop)
            }
        }
    }
}

/// A stock table with the files and partition columns that a [`HybridTable`](crate::HybridTable) finds there.
async fn stock_table(state: &SessionState, location: &str) -> Result<Arc<dyn TableProvider>> {
    let url = parse_location(location)?;
    let mut options = ParquetReadOptions::default()
        .to_listing_options(state.config(), state.default_table_options());
    let is_file =
        !url.is_collection() && (url.scheme() == "file" || url.file_extension().is_some());
    if is_file || url.get_glob().is_some() {
        options.file_extension.clear();
    }
    if state.config_options().execution.listing_table_factory_infer_partitions {
        let column = |name| (name, wrap_partition_type_in_dict(DataType::Utf8));
        let names = options.infer_partitions(state, &url).await?;
        options.table_partition_cols = names.into_iter().map(column).collect();
    }
    let schema = options.infer_schema(state, &url).await?;
    if schema.fields().is_empty() {
        return plan_err!("no Parquet files at {url}");
    }
    let config = ListingTableConfig::new(url).with_listing_options(options).with_schema(schema);
    let statistics = state.runtime_env().cache_manager.get_file_statistic_cache();
    Ok(Arc::new(ListingTable::try_new(config)?.with_cache(statistics)))
}
