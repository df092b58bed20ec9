//! Physical optimizer rules that move work into the scan, and the plan nodes that they add.
//!
//! | rule | setting | does |
//! |---|---|---|
//! | [`JoinSides`] | `join_sides` | builds each hash join on its smaller side, by our estimates |
//! | [`EarlyAggregates`] | `early_aggregates` | folds rows before the joins that only look up keys |
//! | [`DistinctCounts`] | `distinct_counts` | counts distinct integers with one aggregate, not two |
//! | [`JoinFilters`] | `join_filters` | has scans drop the rows that a join would |
//! | [`SharedAggregates`] | `shared_aggregates` | computes once an aggregate that a plan has twice |
//! | [`PartialAggregates`] | `partial_aggregates` | has scans return states instead of rows |
//! | [`PiecewiseAggregates`] | `piecewise_aggregates` | merges many groups a few at a time |
//!
//! Each leaves alone whatever it does not recognise.

mod aggregate_exec;
mod deferred_exec;
mod distinct_counts;
mod early_aggregates;
mod estimate;
mod harmless;
mod join_chain;
mod join_filters;
mod join_keys_exec;
mod join_sides;
mod lineage;
mod partial_aggregates;
mod piecewise_aggregates;
mod piecewise_exec;
mod reducers;
mod route;
mod selectivity;
mod shared_aggregates;
mod shared_exec;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::ensure_requirements::EnsureRequirements;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::execution_plan::{ChildrenPropertiesMode, ReplaceChildrenOptions};

pub(crate) use aggregate_exec::HybridAggregateExec;
pub(crate) use deferred_exec::DeferredExec;
use distinct_counts::DistinctCounts;
use early_aggregates::EarlyAggregates;
use join_filters::JoinFilters;
pub(crate) use join_keys_exec::JoinKeysExec;
use join_sides::JoinSides;
use partial_aggregates::PartialAggregates;
use piecewise_aggregates::PiecewiseAggregates;
pub(crate) use piecewise_exec::PiecewiseExec;
use shared_aggregates::SharedAggregates;
pub(crate) use shared_exec::SharedExec;

use crate::HybridScanOptions;

type Plan = Arc<dyn ExecutionPlan>;

/// Adds the rules to a session that does not have them.
pub(crate) fn add_rules(state: &mut SessionState) {
    let mut rules = state.physical_optimizers().to_vec();
    let position = |name: &str| rules.iter().position(|rule| rule.name() == name);
    if position(JoinFilters.name()).is_some() {
        return;
    }
    // A join's mode can change only until its inputs have been partitioned to suit it.
    if let Some(position) = position(EnsureRequirements::new().name()) {
        rules.splice(
            position..position,
            [
                Arc::new(JoinSides) as _,
                Arc::new(EarlyAggregates) as _,
                Arc::new(DistinctCounts) as _,
            ],
        );
    }
    rules.extend([
        Arc::new(JoinFilters) as _,
        Arc::new(SharedAggregates) as _,
        Arc::new(PartialAggregates) as _,
        Arc::new(PiecewiseAggregates) as _,
    ]);
    // DataFusion has no way to add a physical rule to a state but to build it again.
    let config = state.config().clone();
    *state = SessionStateBuilder::new_from_existing(state.clone())
        .with_session_id(state.session_id().to_owned())
        .with_physical_optimizer_rules(rules)
        .build();
    *state.config_mut() = config;
}

fn is_on(settings: &ConfigOptions, setting: fn(&HybridScanOptions) -> bool) -> bool {
    settings.extensions.get().is_none_or(setting)
}

/// Whether any step of a node's own expressions passes a `test`.
fn has_expr(plan: &dyn ExecutionPlan, test: impl Fn(&PhysicalExprRef) -> bool) -> bool {
    let mut visit = |root: &PhysicalExprRef| {
        let is_found = root.exists(|expr| Ok(test(expr)))?;
        Ok(if is_found { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    };
    !matches!(plan.apply_expressions(&mut visit), Ok(TreeNodeRecursion::Continue))
}

/// The same node over `children`, if those are others.
fn with_children(
    plan: Plan,
    children: Vec<Plan>,
    properties: ChildrenPropertiesMode,
) -> Result<Plan> {
    match plan.children().into_iter().zip(&children).all(|(old, new)| Arc::ptr_eq(old, new)) {
        true => Ok(plan),
        false => plan.replace_children(children, ReplaceChildrenOptions::new(properties)),
    }
}
