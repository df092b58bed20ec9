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

use super::estimate::{Estimate, Matches, Reduction, common_domain, handed_down};
use super::lineage::{column_of, drops_unmatched_probe_rows};
use super::{Plan, is_on, with_children};

/// The sides are swapped only if the other is smaller by more than the estimates are wrong.
const CLEARLY_SMALLER: f64 = 0.8;
/// One thread builds a table of this many rows in about a millisecond.
const QUICK_BUILD: f64 = 128.0 * 1024.0;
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
    let cost = |side: &Estimate| side.rows * (4 + side.columns.len()) as f64;
    let may_swap = settings.optimizer.join_reordering && join.join_type().supports_swap();
    let build = usize::from(may_swap && cost(&right) < CLEARLY_SMALLER * cost(&left));
    let join_type = if build == 1 { join.join_type().swap() } else { *join.join_type() };

    let mut probe_rows = sides[1 - build].rows;
    if drops_unmatched_probe_rows(join_type) && is_on(settings, |own| own.join_filters) {
        probe_rows = probe_rows.min(Matches::of(join, sides).pairs);
        for keys in join.on().iter().map(|(left, right)| [left, right]) {
            let [own, other] = [build, 1 - build].map(|side| sides[side].values(keys[side]));
            let share = (own.distinct / common_domain(&own, &other)).min(1.0);
            below[1 - build]
                .extend(column_of(keys[1 - build]).map(|column| Reduction { column, share }));
        }
    }
    let mode = mode(sides[build].rows, probe_rows, settings).unwrap_or(*join.partition_mode());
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
