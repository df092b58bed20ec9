//! Chooses each hash join's build side and mode again, knowing of join filters.
//!
//! DataFusion chooses from the bottom up, by the size of each table. But the joins above one are
//! built first, and their filters can leave little of a large table. So this goes from the top down.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::{ConfigOptions, OptimizerOptions};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::execution_plan::ChildrenPropertiesMode;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};

use super::estimate::{Estimate, Matches, Reduction, handed_down, share};
use super::lineage::{column_of, drops_unmatched_probe_rows};
use super::reducers::reduced;
use super::{Plan, is_on, with_children};

/// The sides are swapped only if that seems clearly cheaper.
const CLEARLY_CHEAPER: f64 = 0.9;
/// What it costs to add a row to a table, and each of its columns, if looking up a row costs 1.
const BUILD_COST: (f64, f64) = (2.0, 0.1);
/// One thread builds a table of this many rows in a few milliseconds.
const QUICK_BUILD: f64 = 256.0 * 1024.0;
/// What repartitioning a row costs, if adding it to a table costs 1.
const REPARTITION_COST: f64 = 0.5;

#[derive(Debug)]
pub(super) struct JoinSides;

impl PhysicalOptimizerRule for JoinSides {
    fn name(&self) -> &str {
        "hybrid_join_sides"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, settings: &ConfigOptions) -> Result<Plan> {
        if is_on(settings, |own| own.join_sides) { choose(plan, &[], settings) } else { Ok(plan) }
    }
}

fn choose(plan: Plan, reductions: &[Reduction], settings: &ConfigOptions) -> Result<Plan> {
    let below = |child| handed_down(&*plan, reductions, child);
    let mut below = Vec::from_iter((0..plan.children().len()).map(below));
    let join = plan.downcast_ref::<HashJoinExec>();
    let join =
        join.filter(|join| !join.null_aware && join.dynamic_expressions_produced().is_empty());
    let estimate = |side: usize| Estimate::of(&**join?.children()[side], &below[side]);
    let (Some(join), Some(left), Some(right)) = (join, estimate(0), estimate(1)) else {
        let children = plan.children().into_iter().zip(below);
        let children = children.map(|(child, own)| choose(Arc::clone(child), &own, settings));
        let children = children.collect::<Result<_>>()?;
        return with_children(plan, children, ChildrenPropertiesMode::Recompute);
    };
    let sides = [&left, &right];
    let (matches, has_filters) =
        (Matches::of(join, sides), is_on(settings, |own| own.join_filters));
    if has_filters
        && settings.optimizer.join_reordering
        && let Some(reduced) = reduced(join, sides)?
    {
        return choose(reduced, reductions, settings);
    }
    let join_types = [*join.join_type(), join.join_type().swap()];
    let is_filtering = join_types.map(|own| has_filters && drops_unmatched_probe_rows(own));
    // What is left of the other side, if one is built.
    let probe_rows = [0, 1].map(|build| {
        sides[1 - build].rows * if is_filtering[build] { matches.shares[1 - build] } else { 1.0 }
    });
    let cost = |build: usize| {
        let row_cost = BUILD_COST.0 + BUILD_COST.1 * sides[build].columns.len() as f64;
        sides[build].rows * row_cost + probe_rows[build]
    };
    let may_swap = settings.optimizer.join_reordering && join.join_type().supports_swap();
    let build = usize::from(may_swap && cost(1) < CLEARLY_CHEAPER * cost(0));
    if is_filtering[build] {
        for keys in join.on().iter().map(|(left, right)| [left, right]) {
            let [own, other] = [build, 1 - build].map(|side| sides[side].values(keys[side]));
            let share = share(&other, &own);
            below[1 - build]
                .extend(column_of(keys[1 - build]).map(|column| Reduction { column, share }));
        }
    }
    let mode =
        mode(sides[build].rows, probe_rows[build], settings).unwrap_or(*join.partition_mode());
    let child = |side: usize| choose(Arc::clone(join.children()[side]), &below[side], settings);
    let children = vec![child(0)?, child(1)?];
    if build == 0 && mode == *join.partition_mode() {
        return with_children(plan, children, ChildrenPropertiesMode::Recompute);
    }
    let join = join.builder().with_new_children(children)?.with_partition_mode(mode).build()?;
    if build == 0 { Ok(Arc::new(join)) } else { join.swap_inputs(mode) }
}

/// The quicker mode, unless the user has said how to choose one.
fn mode(build_rows: f64, probe_rows: f64, settings: &ConfigOptions) -> Option<PartitionMode> {
    let choices = |own: &OptimizerOptions| {
        let thresholds = (
            own.hash_join_single_partition_threshold,
            own.hash_join_single_partition_threshold_rows,
        );
        (thresholds, own.repartition_joins, own.preserve_file_partitions)
    };
    // With one table for all, a single thread builds it. Otherwise every row is repartitioned.
    let threads = settings.execution.target_partitions as f64;
    let shared_out = (build_rows + REPARTITION_COST * (build_rows + probe_rows)) / threads;
    let is_one_table = threads <= 1.0 || build_rows <= QUICK_BUILD.max(shared_out);
    (choices(&settings.optimizer) == choices(&OptimizerOptions::default())).then_some(
        if is_one_table { PartitionMode::CollectLeft } else { PartitionMode::Partitioned },
    )
}
