//! Replaces the partial aggregates over our scans with a [`HybridAggregateExec`].

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, GroupClusteringMode};
use datafusion::physical_plan::execution_plan::ChildrenPropertiesMode;

use super::{HybridAggregateExec, Plan, is_on, with_children};
use crate::HybridScanExec;

#[derive(Debug)]
pub(super) struct PartialAggregates;

impl PhysicalOptimizerRule for PartialAggregates {
    fn name(&self) -> &str {
        "hybrid_partial_aggregates"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, settings: &ConfigOptions) -> Result<Plan> {
        if is_on(settings, |own| own.partial_aggregates) { replace(plan) } else { Ok(plan) }
    }
}

/// One that skips rows by a limit, by the order of its input or by a filter of its own is best left as it is.
pub(super) fn is_plain(aggregate: &AggregateExec) -> bool {
    aggregate.limit_options().is_none()
        && *aggregate.group_clustering_mode() == GroupClusteringMode::None
        && aggregate.dynamic_expressions_produced().is_empty()
}

fn replace(plan: Plan) -> Result<Plan> {
    let children = plan.children().into_iter().cloned().map(replace).collect::<Result<_>>()?;
    let plan = with_children(plan, children, ChildrenPropertiesMode::Keep)?;
    let Some(aggregate) = plan.downcast_ref::<AggregateExec>().filter(|own| is_plain(own)) else {
        return Ok(plan);
    };
    let is_ours = |node: &Plan| Ok(node.is::<HybridScanExec>());
    let replaced = match aggregate.mode() {
        AggregateMode::Partial if aggregate.input().exists(is_ours)? => {
            HybridAggregateExec::of(&plan)
        }
        AggregateMode::Single if is_ours(aggregate.input())? => in_two_steps(aggregate)?,
        _ => None,
    };
    Ok(replaced.unwrap_or(plan))
}

/// An aggregate of one partition, as a final one over ours.
fn in_two_steps(single: &AggregateExec) -> Result<Option<Plan>> {
    let step = |mode, keys, filters, input| {
        AggregateExec::try_new(
            mode,
            keys,
            single.aggr_expr().to_vec(),
            filters,
            input,
            single.input_schema(),
        )
    };
    let (keys, filters) = (single.group_expr(), single.filter_expr().to_vec());
    let partial =
        step(AggregateMode::Partial, keys.clone(), filters.clone(), Arc::clone(single.input()))?;
    let Some(partial) = HybridAggregateExec::of(&(Arc::new(partial) as Plan)) else {
        return Ok(None);
    };
    let last = step(AggregateMode::Final, keys.as_final(), vec![None; filters.len()], partial)?;
    Ok((last.schema() == single.schema()).then(|| Arc::new(last) as Plan))
}
