//! What a join's filter has passed on its way down, and whether a scan may still apply it.
//!
//! A scan applies a join filter only where that pays. Below an aggregate, a group that the join is about
//! to drop may then lose only some of its rows. Its totals are wrong until it is dropped, which does no
//! harm unless something on the way fails on them.

use arrow::datatypes::DataType;
use datafusion::common::JoinType;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, CastExpr, Literal};
use datafusion::physical_expr::{HigherOrderFunctionExpr, PhysicalExprRef, ScalarFunctionExpr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::joins::HashJoinExec;

use super::has_expr;

#[derive(Clone, Copy, Default)]
pub(super) struct Route {
    /// Whether it has passed a node that fails on some ordinary values.
    is_below_risk: bool,
    /// Whether it could change the values that such a node is given.
    pub is_barred: bool,
    /// Whether it has passed a node that takes the two zeros of a float for one key.
    pub has_equated_zeros: bool,
}

impl Route {
    /// The route on to a node's children.
    pub fn through(self, plan: &dyn ExecutionPlan) -> Self {
        let (aggregate, join) =
            (plan.downcast_ref::<AggregateExec>(), plan.downcast_ref::<HashJoinExec>());
        let changes_values =
            aggregate.is_some() || join.is_some_and(|own| *own.join_type() != JoinType::Inner);
        // A final aggregate names its functions' arguments, but does not evaluate them.
        let evaluates =
            aggregate.is_none_or(|own| own.mode().input_mode() == AggregateInputMode::Raw);
        Self {
            is_below_risk: self.is_below_risk || evaluates && has_expr(plan, is_risky),
            is_barred: self.is_barred || self.is_below_risk && changes_values,
            has_equated_zeros: self.has_equated_zeros || aggregate.is_some() || join.is_some(),
        }
    }
}

/// Whether one step of an expression may fail on a zero, a negative number or a middling one. Overflow
/// of 64 bits or of a decimal is left aside: it takes enormous values that cancel out in the true total.
fn is_risky(expr: &PhysicalExprRef) -> bool {
    let divides = |own: &BinaryExpr| {
        matches!(own.op(), Operator::Divide | Operator::Modulo) && !own.right().is::<Literal>()
    };
    let narrows = |own: &CastExpr| match own.cast_type() {
        DataType::Decimal128(precision, scale) => i16::from(*precision) - i16::from(*scale) < 15,
        to => !(to.is_floating() || to.is_string() || *to == DataType::Int64),
    };
    expr.is::<ScalarFunctionExpr>()
        || expr.is::<HigherOrderFunctionExpr>()
        || expr.downcast_ref().is_some_and(divides)
        || expr.downcast_ref().is_some_and(narrows)
}
