//! The `filters` argument as an expression.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{Column, DFSchema, Result, ScalarValue, plan_datafusion_err, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, ExprSchemable, lit};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion_hybrid_scan::{MAX_EXPRESSION_DEPTH, limit_depth};
use itertools::Itertools;
use pyo3::prelude::*;

use crate::capsule::Batches;

/// A column, an operator, and a column of its operands.
type Term = (String, String, Batches);

#[derive(FromPyObject)]
pub enum Filter {
    Sql(String),
    /// An OR of ANDs.
    Terms(Vec<Vec<Term>>),
}

impl Filter {
    /// A coerced and simplified predicate on `schema`.
    pub fn plan(&self, state: &SessionState, schema: &Arc<DFSchema>) -> Result<Expr> {
        let expr = match self {
            Self::Sql(text) => {
                let parsed = state
                    .sql_to_expr_with_alias(text, &state.config_options().sql_parser.dialect)?;
                state.create_logical_expr_from_sql_expr(limit_depth(parsed)?, schema)?
            }
            Self::Terms(any)
                if any.len() + any.iter().map(Vec::len).max().unwrap_or(0)
                    > MAX_EXPRESSION_DEPTH =>
            {
                return plan_err!(
                    "the filter has more than {MAX_EXPRESSION_DEPTH} terms in one chain: use 'in'"
                );
            }
            Self::Terms(any) => {
                let all = |terms: &Vec<Term>| {
                    let terms = terms.iter().map(|term| plan_term(term, schema));
                    Ok(conjunction(terms.collect::<Result<Vec<_>>>()?).unwrap_or(lit(true)))
                };
                // As a balanced tree, since planning a chain takes time with the square of its length.
                let any = any.iter().map(all).collect::<Result<Vec<_>>>()?;
                any.into_iter().tree_reduce(Expr::or).unwrap_or(lit(true))
            }
        };
        let context = SimplifyContext::builder().with_schema(Arc::clone(schema));
        let simplifier = ExprSimplifier::new(context.with_current_time().build());
        let expr = simplifier.coerce(expr, schema)?;
        match expr.get_type(schema)? {
            DataType::Boolean => simplifier.simplify(expr),
            DataType::Null => Ok(lit(false)),
            other => plan_err!("the filter is {other}, not a boolean"),
        }
    }
}

/// Tuples mean what they do to pyarrow, which differs from SQL on nulls in sets and on NaN.
/// The operators that pyarrow lacks are for predicates from Polars.
fn plan_term((name, operator, operands): &Term, schema: &DFSchema) -> Result<Expr> {
    let data_type = match schema.field_with_unqualified_name(name)?.data_type() {
        DataType::Dictionary(_, values) => values,
        other => other,
    };
    let column = || Expr::Column(Column::new_unqualified(name));
    let (nulls, values): (Vec<_>, Vec<_>) =
        operands.scalars()?.into_iter().partition(ScalarValue::is_null);
    let mut values: Vec<_> = values.into_iter().map(|value| literal(value, data_type)).collect();

    if let "in" | "not in" = operator.as_str() {
        let negated = operator == "not in";
        let listed = match values.is_empty() {
            true => lit(negated),
            false => column().in_list(values, negated),
        };
        return Ok(match (negated, nulls.is_empty()) {
            (false, true) => listed,
            (false, false) | (true, true) => listed.or(column().is_null()),
            (true, false) => listed.and(column().is_not_null()),
        });
    }
    let value = values.pop().ok_or_else(|| plan_datafusion_err!("{operator} needs a value"))?;
    let comparison = match operator.as_str() {
        "==" => column().eq(value),
        "!=" => column().not_eq(value),
        "<" => column().lt(value),
        "<=" => column().lt_eq(value),
        ">" | "> or nan" => column().gt(value),
        ">=" | ">= or nan" => column().gt_eq(value),
        "like" => column().like(value),
        _ => return plan_err!("{operator} is not an operator"),
    };
    // DataFusion orders NaNs beyond the infinities, on the side of their sign.
    let bound = |value: f64| literal(value.into(), data_type);
    Ok(match operator.as_str() {
        ">" | ">=" if data_type.is_floating() => {
            comparison.and(column().lt_eq(bound(f64::INFINITY)))
        }
        "<" | "<=" if data_type.is_floating() => {
            comparison.and(column().gt_eq(bound(f64::NEG_INFINITY)))
        }
        "> or nan" | ">= or nan" => comparison.or(column().lt(bound(f64::NEG_INFINITY))),
        _ => comparison,
    })
}

/// Gives a value the column's type where nothing is lost, so that the column needs no cast.
fn literal(value: ScalarValue, column: &DataType) -> Expr {
    let own = value.data_type();
    let is_alike =
        own.is_numeric() && column.is_numeric() || own.is_temporal() && column.is_temporal();
    let is_exact = |cast: &ScalarValue| cast.cast_to(&own).is_ok_and(|back| back == value);
    let cast = is_alike.then(|| value.cast_to(column).ok()).flatten().filter(is_exact);
    lit(cast.unwrap_or(value))
}
