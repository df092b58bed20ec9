//! Wraps the final aggregates that may have many groups in a [`PiecewiseExec`].

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::execution_plan::ChildrenPropertiesMode;

use super::estimate::Estimate;
use super::partial_aggregates::is_plain;
use super::{PiecewiseExec, Plan, is_on, with_children};

/// A table of fewer batches of groups stays in the processor's cache as it is.
const MANY_BATCHES: usize = 12;

#[derive(Debug)]
pub(super) struct PiecewiseAggregates;

impl PhysicalOptimizerRule for PiecewiseAggregates {
    fn name(&self) -> &str {
        "hybrid_piecewise_aggregates"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, settings: &ConfigOptions) -> Result<Plan> {
        let many = MANY_BATCHES.saturating_mul(settings.execution.batch_size.get()) as f64;
        if is_on(settings, |own| own.piecewise_aggregates) { wrap(plan, many) } else { Ok(plan) }
    }
}

fn wrap(plan: Plan, many_groups: f64) -> Result<Plan> {
    let is_final = |own: &AggregateExec| {
        matches!(own.mode(), AggregateMode::Final | AggregateMode::FinalPartitioned)
            && is_plain(own)
    };
    let is_large = plan.downcast_ref().is_some_and(is_final)
        && Estimate::of(&*plan, &[]).is_some_and(|own| own.rows >= many_groups);
    let children = plan
        .children()
        .into_iter()
        .map(|child| wrap(Arc::clone(child), many_groups))
        .collect::<Result<_>>()?;
    let plan = with_children(plan, children, ChildrenPropertiesMode::Keep)?;
    Ok(is_large.then(|| PiecewiseExec::of(&plan)).flatten().unwrap_or(plan))
}
