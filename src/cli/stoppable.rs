//! Lets Ctrl-C stop a join. A task can be stopped only when it yields, and DataFusion has it yield
//! only as it reads its input, while a join can work on one batch of that for minutes.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{ColumnarValue, Operator, Volatility, create_udf};
use datafusion::physical_expr::expressions::BinaryExpr;
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::joins::{NestedLoopJoinExec, NestedLoopJoinExecBuilder};

use crate::cli::signals::Ticket;

type Plan = Arc<dyn ExecutionPlan>;

/// It must be the last rule, since the others do not look through the nodes that it adds.
#[derive(Debug)]
pub struct StoppableJoins;

impl PhysicalOptimizerRule for StoppableJoins {
    fn name(&self) -> &str {
        "stoppable_joins"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, settings: &ConfigOptions) -> Result<Plan> {
        let rewrite = |node: Plan| -> Result<Transformed<Plan>> {
            if !node.name().ends_with("JoinExec") {
                return Ok(Transformed::no(node));
            }
            let join = with_checked_filter(&node, settings)?.unwrap_or(node);
            Ok(Transformed::yes(Arc::new(CooperativeExec::new(join)) as Plan))
        };
        Ok(plan.transform_up(rewrite)?.data)
    }
}

/// A nested loop whose filter passes nothing has no batch to yield with, so the filter itself fails.
fn with_checked_filter(node: &Plan, settings: &ConfigOptions) -> Result<Option<Plan>> {
    let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() else { return Ok(None) };
    let Some(filter) = join.filter() else { return Ok(None) };
    let own = Arc::clone(filter.expression());
    let both = Arc::new(BinaryExpr::new(not_cancelled(settings), Operator::And, own));
    let filter =
        JoinFilter::new(both, filter.column_indices().to_vec(), Arc::clone(filter.schema()));
    Ok(Some(Arc::new(NestedLoopJoinExecBuilder::from(join).with_filter(Some(filter)).build()?)))
}

/// An expression that is true until Ctrl-C, and then an error.
fn not_cancelled(settings: &ConfigOptions) -> PhysicalExprRef {
    let (name, ticket) = ("not_cancelled", Ticket::take());
    let check = move |_: &[ColumnarValue]| {
        ticket.check().map(|()| ColumnarValue::Scalar(ScalarValue::from(true)))
    };
    let function = create_udf(name, vec![], DataType::Boolean, Volatility::Stable, Arc::new(check));
    let field = Arc::new(Field::new(name, DataType::Boolean, false));
    let settings = Arc::new(settings.clone());
    Arc::new(ScalarFunctionExpr::new(name, Arc::new(function), vec![], field, settings))
}
