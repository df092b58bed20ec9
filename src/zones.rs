//! Time zones, for programs that set up DataFusion's session.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, Result};
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    Between, BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, Projection, Union, cast,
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
/// another zone, and `x > now()` for a column with no zone that holds a date such as 9999-12-31. It also
/// reads such a column in the session's zone in `UNION`, `CASE` and `coalesce`, as comparisons do.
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
/// nanoseconds, which end in 2262. In UTC it is the same to take the zone off the instant. Where the
/// two are alternatives for one value, it would read the column in the instant's zone.
#[derive(Debug)]
struct CompareWithoutZone;

impl AnalyzerRule for CompareWithoutZone {
    fn name(&self) -> &str {
        "compare_without_zone"
    }

    fn analyze(&self, plan: LogicalPlan, settings: &ConfigOptions) -> Result<LogicalPlan> {
        let Some(zone) = settings.execution.time_zone.as_ref().map(|zone| zone.as_str()) else {
            return Ok(plan);
        };
        let is_utc = [UTC, "UTC", "Etc/UTC"].contains(&zone);
        let rewrite = |node: LogicalPlan| -> Result<Transformed<LogicalPlan>> {
            let inputs = node.inputs();
            let has_no_zone = |field: &FieldRef| is_without_zone(field.data_type());
            if !inputs.iter().any(|input| input.schema().fields().iter().any(has_no_zone)) {
                return Ok(Transformed::no(node));
            }
            if let LogicalPlan::Union(union) = node {
                return Ok(Transformed::yes(LogicalPlan::Union(union_in_zone(union, zone)?)));
            }
            let (schema, names) = (merge_schema(&inputs), NamePreserver::new(&node));
            node.map_expressions(|expr| {
                let name = names.save(&expr);
                let expr = expr.transform_up(|own| {
                    let own = alternatives_in_zone(own, &schema, zone);
                    match is_utc {
                        true => own.transform_data(|own| Ok(take_zones_off(own, &schema))),
                        false => Ok(own),
                    }
                })?;
                Ok(expr.update_data(|own| name.restore(own)))
            })
        };
        Ok(plan.transform_up_with_subqueries(rewrite)?.data)
    }
}

fn is_without_zone(kind: &DataType) -> bool {
    matches!(kind, DataType::Timestamp(_, None))
}

/// `expr` as a time in the session's `zone` and then in the zone of `other`, if only `other` has one.
fn in_zone(expr: Expr, schema: &DFSchema, zone: &str, other: &DataType) -> Expr {
    match (expr.get_type(schema), other) {
        (Ok(DataType::Timestamp(unit, None)), DataType::Timestamp(_, Some(other))) => {
            let instant = cast(expr, DataType::Timestamp(unit, Some(zone.into())));
            cast(instant, DataType::Timestamp(unit, Some(Arc::clone(other))))
        }
        _ => expr,
    }
}

fn has_zone(kind: &DataType) -> bool {
    matches!(kind, DataType::Timestamp(_, Some(_)))
}

fn alternatives_in_zone(mut expr: Expr, schema: &DFSchema, zone: &str) -> Transformed<Expr> {
    const CHOOSERS: [&str; 5] = ["coalesce", "greatest", "least", "nullif", "nvl"];
    let alternatives: Vec<&mut Expr> = match &mut expr {
        Expr::ScalarFunction(call) if CHOOSERS.contains(&call.name()) => {
            call.args.iter_mut().collect()
        }
        Expr::Case(case) => {
            let results = case.when_then_expr.iter_mut().map(|(_, result)| result);
            results.chain(&mut case.else_expr).map(|own| &mut **own).collect()
        }
        _ => Vec::new(),
    };
    let Some(zoned) =
        alternatives.iter().filter_map(|own| own.get_type(schema).ok()).find(has_zone)
    else {
        return Transformed::no(expr);
    };
    for own in alternatives {
        *own = in_zone(std::mem::take(own), schema, zone, &zoned);
    }
    Transformed::yes(expr)
}

fn union_in_zone(union: Union, zone: &str) -> Result<Union> {
    let zoned = |column: usize| {
        let mut kinds = union.inputs.iter().map(|input| input.schema().field(column).data_type());
        kinds.find(|kind| has_zone(kind))
    };
    let input_in_zone = |input: &Arc<LogicalPlan>| {
        let schema = input.schema();
        let is_mixed =
            |at: usize| is_without_zone(schema.field(at).data_type()) && zoned(at).is_some();
        if !(0..schema.fields().len()).any(is_mixed) {
            return Ok(Arc::clone(input));
        }
        let column = |(at, own): (usize, Column)| match zoned(at).filter(|_| is_mixed(at)) {
            Some(other) => in_zone(own.clone().into(), schema, zone, other)
                .alias_qualified(own.relation, own.name),
            None => own.into(),
        };
        let columns = schema.columns().into_iter().enumerate().map(column).collect();
        Ok(Arc::new(LogicalPlan::Projection(Projection::try_new(columns, Arc::clone(input))?)))
    };
    Ok(Union {
        inputs: union.inputs.iter().map(input_in_zone).collect::<Result<_>>()?,
        schema: Arc::clone(&union.schema),
    })
}

fn take_zones_off(mut expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    let operands: Vec<&mut Expr> = match &mut expr {
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom,
            right,
        }) => {
            vec![&mut **left, &mut **right]
        }
        Expr::Between(Between { expr, low, high, .. }) => {
            vec![&mut **expr, &mut **low, &mut **high]
        }
        Expr::InList(InList { expr, list, .. }) => list.iter_mut().chain([&mut **expr]).collect(),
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
