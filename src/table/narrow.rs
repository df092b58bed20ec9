//! An analyzer rule that hides the unused columns of a wide table from the rest of planning.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::{TableType, provider_as_source, source_as_provider};
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, TableProviderFilterPushDown, TableScan,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::physical_plan::ExecutionPlan;

use super::HybridTable;

/// Below this, a table's columns take no time worth saving.
const MANY_COLUMNS: usize = 100;

/// Several of DataFusion's rules take time for each column of a table, whether or not a query uses
/// it. As a session's first analyzer rule, this one leaves a [`HybridTable`] of 100 columns or more
/// only those that a `SELECT` directly on it uses.
///
/// It is not a default, since a later rule of your own could no longer add a filter on another
/// column, and since the logical plan that results cannot be serialized.
#[derive(Clone, Copy, Debug, Default)]
pub struct NarrowWideTables;

impl NarrowWideTables {
    /// The same session, with this rule before DataFusion's own.
    pub fn first_in(mut state: SessionStateBuilder) -> SessionStateBuilder {
        state.analyzer().get_or_insert_default().rules.insert(0, Arc::new(Self));
        state
    }
}

impl AnalyzerRule for NarrowWideTables {
    fn name(&self) -> &str {
        "narrow_wide_tables"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let narrow = |plan: LogicalPlan| match narrowed_scan(&plan) {
            Some(narrow) => plan.transform_up(|node| match node {
                LogicalPlan::TableScan(_) => Ok(Transformed::yes(narrow.clone())),
                other => Ok(Transformed::no(other)),
            }),
            None => Ok(Transformed::no(plan)),
        };
        Ok(plan.transform_down(narrow)?.data)
    }
}

/// If `plan` computes its own columns from a wide table, through nothing but filters, the scan of
/// the columns that it needs.
fn narrowed_scan(plan: &LogicalPlan) -> Option<LogicalPlan> {
    let mut input = match plan {
        LogicalPlan::Projection(projection) => &*projection.input,
        LogicalPlan::Aggregate(aggregate) => &*aggregate.input,
        _ => return None,
    };
    let mut predicates = Vec::new();
    while let LogicalPlan::Filter(filter) = input {
        predicates.push(filter.predicate.clone());
        input = &filter.input;
    }
    let LogicalPlan::TableScan(TableScan {
        table_name,
        source,
        projection: None,
        filters,
        fetch: None,
        ..
    }) = input
    else {
        return None;
    };
    let (table, all) = (source_as_provider(source).ok()?, source.schema());
    let is_plain = filters.is_empty() && table.constraints().is_none_or(|keys| keys.is_empty());
    (all.fields().len() >= MANY_COLUMNS && is_plain && table.is::<HybridTable>()).then_some(())?;

    let expressions = [plan.expressions(), predicates].concat();
    // A subquery may refer to other columns.
    let has_subquery = |expr: &Expr| {
        use Expr::*;
        Ok(matches!(expr, Exists(_) | InSubquery(_) | ScalarSubquery(_) | SetComparison(_)))
    };
    let used = BTreeSet::from_iter(
        expressions.iter().flat_map(Expr::column_refs).map(|column| &column.name),
    );
    if used.len() * 2 > all.fields().len()
        || expressions.iter().any(|expr| expr.exists(has_subquery).unwrap_or(true))
    {
        return None;
    }
    let positions =
        Vec::from_iter((0..all.fields().len()).filter(|&at| used.contains(all.field(at).name())));
    let narrow = SomeColumns { schema: Arc::new(all.project(&positions).ok()?), table, positions };
    LogicalPlanBuilder::scan(table_name.clone(), provider_as_source(Arc::new(narrow)), None)
        .ok()?
        .build()
        .ok()
}

/// Some columns of a table.
#[derive(Debug)]
struct SomeColumns {
    table: Arc<dyn TableProvider>,
    positions: Vec<usize>,
    schema: SchemaRef,
}

#[async_trait]
impl TableProvider for SomeColumns {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        self.table.table_type()
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        self.table.supports_filters_pushdown(filters)
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let in_table =
            projection.map(|own| Vec::from_iter(own.iter().map(|&at| self.positions[at])));
        self.table
            .scan(state, Some(in_table.as_ref().unwrap_or(&self.positions)), filters, limit)
            .await
    }
}
