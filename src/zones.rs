//! Time zones, for programs that set up DataFusion's session.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    Between, BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, cast,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::prelude::SessionConfig;
use datafusion::sql::sqlparser::ast::BinaryOperator;

const UTC: &str = "+00:00";

/// Makes UTC the time zone of a session that has none. Without one, DataFusion takes a `TIMESTAMPTZ`
/// and `now()` for local times, and compares them with a zoned column as times in that column's zone.
pub fn with_a_time_zone(mut config: SessionConfig) -> SessionConfig {
    let zone = &mut config.options_mut().execution.time_zone;
    *zone = zone.take().or_else(|| UTC.parse().ok());
    config
}

/// Mends what fails once a session [has a time zone](with_a_time_zone): `now() - x` for a column of
/// another zone, and `x > now()` for a column with no zone that holds a date such as 9999-12-31.
pub fn with_time_zone_rules(mut state: SessionStateBuilder) -> SessionStateBuilder {
    state.expr_planners().get_or_insert_default().push(Arc::new(SubtractAcrossZones));
    state.analyzer().get_or_insert_default().rules.insert(0, Arc::new(CompareWithoutZone));
    state
}

/// DataFusion subtracts only timestamps of one zone, though the difference does not depend on it.
#[derive(Debug)]
struct SubtractAcrossZones;

impl ExprPlanner for SubtractAcrossZones {
    fn plan_binary_op(
        &self,
        mut expr: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        if expr.op == BinaryOperator::Minus
            && let Ok(DataType::Timestamp(unit, Some(right))) = expr.right.get_type(schema)
            && let Ok(DataType::Timestamp(_, Some(left))) = expr.left.get_type(schema)
            && left != right
        {
            expr.right = cast(expr.right, DataType::Timestamp(unit, Some(left)));
        }
        Ok(PlannerResult::Original(expr))
    }
}

/// To compare a column that has no zone with an instant, DataFusion casts the column to zoned
/// nanoseconds, which end in 2262. In UTC it is the same to take the zone off the instant.
#[derive(Debug)]
struct CompareWithoutZone;

impl AnalyzerRule for CompareWithoutZone {
    fn name(&self) -> &str {
        "compare_without_zone"
    }

    fn analyze(&self, plan: LogicalPlan, settings: &ConfigOptions) -> Result<LogicalPlan> {
        if settings.execution.time_zone.as_ref().is_none_or(|zone| zone.as_str() != UTC) {
            return Ok(plan);
        }
        let rewrite = |node: LogicalPlan| -> Result<Transformed<LogicalPlan>> {
            let inputs = node.inputs();
            let has_no_zone = |field: &FieldRef| is_without_zone(field.data_type());
            if !inputs.iter().any(|input| input.schema().fields().iter().any(has_no_zone)) {
                return Ok(Transformed::no(node));
            }
            let (schema, names) = (merge_schema(&inputs), NamePreserver::new(&node));
            node.map_expressions(|expr| {
                let name = names.save(&expr);
                let expr = expr.transform_up(|own| Ok(take_zones_off(own, &schema)))?;
                Ok(expr.update_data(|own| name.restore(own)))
            })
        };
        Ok(plan.transform_up_with_subqueries(rewrite)?.data)
    }
}

fn is_without_zone(kind: &DataType) -> bool {
    matches!(kind, DataType::Timestamp(_, None))
}

fn take_zones_off(mut expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
    use Operator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
    let operands: Vec<&mut Expr> = match &mut expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Eq | NotEq | Lt | LtEq | Gt | GtEq, right }) => {
            vec![&mut **left, &mut **right]
        }
        Expr::Between(Between { expr, low, high, .. }) => {
            vec![&mut **expr, &mut **low, &mut **high]
        }
        _ => Vec::new(),
    };
    let has_such_column = operands.iter().any(|own| {
        own.any_column_refs() && own.get_type(schema).is_ok_and(|kind| is_without_zone(&kind))
    });
    if !has_such_column {
        return Transformed::no(expr);
    }
    for operand in operands {
        if let Ok(DataType::Timestamp(unit, Some(_))) = operand.get_type(schema) {
            *operand = cast(operand.clone(), DataType::Timestamp(unit, None));
        }
    }
    Transformed::yes(expr)
}
