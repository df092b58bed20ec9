//! What a filter implies in simple terms, for a table format's own library to skip files by.

use arrow::array::RecordBatch;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::utils::{split_binary, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

use crate::capsule::Batches;

/// A column, an operator, and a column of its operands if it has any.
type Term = (String, &'static str, Option<Batches>);
/// An AND of ORs of ANDs. Every row that passes the filter passes this.
pub type Outline = Vec<Vec<Vec<Term>>>;

/// `filter` has been simplified, which puts a comparison's column first. What is no term is left out.
pub fn outline(filter: &Expr) -> Outline {
    let all = |part: &Expr| Vec::from_iter(split_conjunction(part).into_iter().filter_map(term));
    let any = |part: &Expr| Vec::from_iter(split_binary(part, Operator::Or).into_iter().map(all));
    split_conjunction(filter).into_iter().map(any).collect()
}

fn term(expr: &Expr) -> Option<Term> {
    let (tested, operator, values) = match expr {
        Expr::IsNull(tested) => (tested, "is null", None),
        Expr::IsNotNull(tested) => (tested, "is not null", None),
        Expr::InList(InList { expr, list, negated: false }) => (expr, "in", Some(operands(list)?)),
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            let operator = match op {
                Operator::Eq => "==",
                Operator::Lt => "<",
                Operator::LtEq => "<=",
                Operator::Gt => ">",
                Operator::GtEq => ">=",
                _ => return None,
            };
            (left, operator, Some(operands(std::slice::from_ref(&**right))?))
        }
        _ => return None,
    };
    Some((tested.try_as_col()?.name.clone(), operator, values))
}

/// `None` unless all are literals.
fn operands(exprs: &[Expr]) -> Option<Batches> {
    let values = exprs.iter().map(|expr| expr.as_literal().cloned());
    let array = ScalarValue::iter_to_array(values.collect::<Option<Vec<_>>>()?).ok()?;
    RecordBatch::try_from_iter([("value", array)]).ok().map(Batches::from)
}
