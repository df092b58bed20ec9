//! Turning the hybrid scan on for a session.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{Result, TableReference};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::AnalyzerRule;
use datafusion::prelude::{ParquetReadOptions, SessionContext};

use super::HybridTable;
use super::create::HybridTableFactory;
use crate::HybridScanOptions;
use crate::optimizer::add_rules;
use crate::variant::add_functions;

/// Adds the hybrid scan to a [`SessionContext`].
///
/// The first call of either method forgets the statements that the session has `PREPARE`d, since
/// DataFusion cannot add a physical optimizer rule and keep them.
pub trait HybridScanExt {
    /// Makes every Parquet table of the session use the hybrid scan, whenever and however it was
    /// registered, and adds the `hybrid_scan.*` settings, the optimizer rules and the functions
    /// of variants.
    ///
    /// It returns another handle to the same session, for chaining.
    fn enable_hybrid_scan(&self) -> SessionContext;

    /// Registers one [`HybridTable`], and adds the `hybrid_scan.*` settings, the optimizer rules
    /// and the functions of variants. Other tables keep the stock scan.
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
        prepare(state);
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
        prepare(&mut self.state_ref().write());
        let location = location.as_ref().to_owned();
        let table = HybridTable::try_new(&self.state(), [location], options).await?;
        self.register_table(name, Arc::new(table)).map(drop)
    }
}

fn prepare(state: &mut SessionState) {
    let extensions = &mut state.config_mut().options_mut().extensions;
    if extensions.get::<HybridScanOptions>().is_none() {
        extensions.insert(HybridScanOptions::default());
    }
    add_rules(state);
    add_functions(state);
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
