//! The DataFusion session of one call.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::{Result, TableReference};
use datafusion::datasource::MemTable;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::SQLOptions;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext};
use datafusion_hybrid_scan::{
    CloudStores, HybridScanExt, HybridScanOptions, HybridTable, NarrowWideTables,
    enable_file_tables, parse_statement, register_given_files, register_metadata_functions,
    with_a_time_zone, with_time_zone_rules,
};
use pyo3::prelude::*;

use crate::capsule::Batches;
use crate::error::OrRaise;
use crate::input::Input;
use crate::query::{Query, Source};
use crate::runtime::Shared;

/// Has its own settings, memory limit and stores, so that it has its caller's credentials or those
/// that the environment has now, and shares the process's threads and footers.
#[pyclass(frozen, module = "hybrid_scan._native")]
#[derive(Clone)]
pub struct Session {
    pub shared: &'static Shared,
    pub ctx: SessionContext,
}

impl Session {
    pub fn open_table(&self, py: Python<'_>, locations: Vec<String>) -> PyResult<Arc<HybridTable>> {
        let state = self.ctx.state();
        let open = async move { HybridTable::try_new(&state, locations, Default::default()).await };
        self.shared.run(py, open).map(Arc::new)
    }

    /// SQL puts a name without quotes in lower case, so that spelling finds the table too.
    fn register(&self, name: &str, table: Arc<dyn TableProvider>) -> Result<()> {
        for spelling in BTreeSet::from([name.to_owned(), name.to_ascii_lowercase()]) {
            self.ctx.register_table(TableReference::bare(spelling), Arc::clone(&table))?;
        }
        Ok(())
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(
        py: Python<'_>,
        settings: Vec<(String, String)>,
        memory_limit: Option<usize>,
        storage_options: Vec<(String, String)>,
    ) -> PyResult<Self> {
        let shared = Shared::get(py)?;
        let mut config = with_a_time_zone(SessionConfig::from_env().or_raise(py)?)
            .with_option_extension(HybridScanOptions::default());
        for (key, value) in &settings {
            config.options_mut().set(key, value).or_raise(py)?;
        }
        let mut runtime = RuntimeEnvBuilder::from_runtime_env(&shared.caches)
            .with_object_store_registry(Arc::new(
                CloudStores::try_new(storage_options).or_raise(py)?,
            ));
        if let Some(bytes) = memory_limit {
            runtime = runtime.with_memory_limit(bytes, 1.0);
        }
        let runtime = runtime.build_arc().or_raise(py)?;
        let state = with_time_zone_rules(
            SessionStateBuilder::new_with_default_features().with_config(config),
        );
        Ok(Self {
            shared,
            ctx: NarrowWideTables::first_in(state).with_runtime_env(runtime).build().into(),
        })
    }

    /// Returns a location for each.
    fn register_inputs(&self, py: Python<'_>, inputs: Vec<Input>) -> PyResult<Vec<String>> {
        let files = inputs.into_iter().map(Into::into).collect();
        register_given_files(&self.ctx.runtime_env(), files).or_raise(py)
    }

    fn register_parquet(&self, py: Python<'_>, name: &str, locations: Vec<String>) -> PyResult<()> {
        self.register(name, self.open_table(py, locations)?).or_raise(py)
    }

    fn register_arrow(&self, py: Python<'_>, name: &str, data: Batches) -> PyResult<()> {
        let table = Arc::new(MemTable::try_new(data.schema, vec![data.batches]).or_raise(py)?);
        self.register(name, table).or_raise(py)
    }

    /// Plans a query. Statements with effects are refused, as a result runs once for each reader.
    fn sql(&self, py: Python<'_>, text: String) -> PyResult<Query> {
        let ctx = self.ctx.enable_hybrid_scan();
        register_metadata_functions(&ctx);
        enable_file_tables(&ctx);
        let only_queries = SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false)
            .with_allow_statements(false);
        let plan = async move {
            let state = ctx.state();
            let plan = state.statement_to_plan(parse_statement(&state, &text)?).await?;
            only_queries.verify_plan(&plan)?;
            let frame = DataFrame::new(state, plan);
            // Type coercion and optimization settle the types of the result.
            let schema = frame.clone().create_physical_plan().await?.schema();
            Ok((schema, Source::Sql(Box::new(frame))))
        };
        let (schema, source) = self.shared.run(py, plan)?;
        Ok(Query::new(self.shared, schema, source))
    }
}
