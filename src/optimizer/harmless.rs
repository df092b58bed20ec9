//! Whether an expression can be evaluated on more rows than the query asks for.

use arrow::datatypes::{DataType, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{BinaryExpr, CaseExpr, CastExpr, Literal};

use crate::filter::{can_fail, is_unstable};

/// Whether it gives one answer for the same values, and fails on none.
pub(super) fn is_harmless(expr: &PhysicalExprRef, schema: &Schema) -> bool {
    !is_unstable(expr) && magnitude(expr, schema).is_some()
}

/// No value of the type is further from zero.
fn limit(data_type: &DataType) -> f64 {
    match (data_type, data_type.primitive_width()) {
        (&DataType::Decimal128(precision, scale), _) => {
            10f64.powi(i32::from(precision) - i32::from(scale))
        }
        (own, Some(bytes)) if own.is_integer() => {
            2f64.powi(8 * bytes as i32 - i32::from(own.is_signed_integer()))
        }
        _ => f64::INFINITY,
    }
}

/// How far from zero the values of an expression can be, unless it can fail.
fn magnitude(expr: &PhysicalExprRef, schema: &Schema) -> Option<f64> {
    let own = expr.data_type(schema).ok()?;
    let children = expr.children().into_iter().map(|child| magnitude(child, schema));
    let children = children.collect::<Option<Vec<_>>>()?;
    // Integers wrap and floats become infinite, but a decimal that overflows is an error.
    let calculated = |result: f64| match own {
        DataType::Decimal128(..) => (result < limit(&own)).then_some(result),
        _ => (own.is_integer() || own.is_floating()).then(|| limit(&own)),
    };
    if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
        return match binary.op() {
            Operator::Plus | Operator::Minus => calculated(children[0] + children[1]),
            Operator::Multiply => calculated(children[0] * children[1]),
            _ => (!can_fail(expr)).then_some(limit(&own)),
        };
    }
    if let Some(cast) = expr.downcast_ref::<CastExpr>() {
        let from = cast.expr().data_type(schema).ok()?;
        let is_wider = own.is_floating()
            || (own.is_signed_integer() || matches!(own, DataType::Decimal128(..)))
                && children[0] + 1.0 < limit(&own);
        let is_safe = from.is_numeric() && is_wider || from.is_string() && own.is_string();
        // Rounding can add one.
        return is_safe.then_some(children[0] + 1.0);
    }
    match expr
        .downcast_ref::<Literal>()
        .filter(|_| own.is_numeric())
        .map(|own| own.value().cast_to(&DataType::Float64))
    {
        Some(Ok(ScalarValue::Float64(value))) => Some(value.unwrap_or(0.0).abs()),
        _ => (expr.is::<CaseExpr>() || !can_fail(expr)).then(|| limit(&own)),
    }
}
