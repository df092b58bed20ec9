//! Filters one side of a join by a small table that its other side has been joined to.
//!
//! In `(part ⋈ lineitem) ⋈ partsupp`, with both joins on the part key, only the rows of `partsupp` that
//! match `part` can count. A semi join with a second scan of `part` leaves so few that they are the
//! side to build, where otherwise either side would make a large table.

use std::sync::Arc;

use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::joins::{HashJoinExec, HashJoinExecBuilder, PartitionMode};

use super::Plan;
use super::estimate::{Estimate, share};
use super::lineage::{column_of, places};
use crate::HybridScanExec;

/// With fewer rows on its smaller side, a join is quick as it is.
const LARGE: f64 = 256.0 * 1024.0;
/// The second scan must leave at most this share of the rows, and have at most this many for each.
const LEFT_OVER: f64 = 0.25;
const SCANNED: f64 = 0.5;

/// The scans, and their columns, that have every value of a node's `column`.
fn sources(plan: &Plan, column: usize) -> Vec<(&HybridScanExec, usize)> {
    if let Some(scan) = plan.downcast_ref::<HybridScanExec>() {
        return Vec::from_iter(scan.is_repeatable().then_some((scan, column)));
    }
    let needs_both = match plan.downcast_ref::<HashJoinExec>() {
        Some(join) => {
            matches!(join.join_type(), JoinType::Inner | JoinType::LeftSemi | JoinType::RightSemi)
        }
        None if plan.children().len() == 1 => false,
        None => return Vec::new(),
    };
    // The first place is where the column comes from.
    let places = places(&**plan, column).into_iter().take(if needs_both { 2 } else { 1 });
    places.flat_map(|own| sources(plan.children()[own.child], own.column)).collect()
}

/// The join with one of its `sides` under such a semi join, if that seems to pay.
pub(super) fn reduced(join: &HashJoinExec, sides: [&Estimate; 2]) -> Result<Option<Plan>> {
    let is_plain = *join.join_type() == JoinType::Inner
        && join.null_equality() == NullEquality::NullEqualsNothing;
    if !is_plain || sides.iter().any(|side| side.rows < LARGE) {
        return Ok(None);
    }
    let mut children = [join.left(), join.right()].map(Arc::clone);
    for (keys, side) in
        join.on().iter().flat_map(|(left, right)| [([left, right], 0), ([left, right], 1)])
    {
        let other = Arc::clone(&children[1 - side]);
        let candidates =
            column_of(keys[1 - side]).filter(|_| children[side].is::<HybridScanExec>());
        for (scan, column) in candidates.into_iter().flat_map(|column| sources(&other, column)) {
            let Some(values) = Estimate::of(scan, &[]).map(|own| own.columns[column]) else {
                continue;
            };
            if share(&sides[side].values(keys[side]), &values) > LEFT_OVER
                || values.table_rows > SCANNED * sides[side].rows
            {
                continue;
            }
            let again: Plan = Arc::new(scan.with_new_metrics());
            let on = vec![(
                Arc::new(Column::new(again.schema().field(column).name(), column)) as _,
                Arc::clone(keys[side]),
            )];
            let semi = HashJoinExecBuilder::new(
                again,
                Arc::clone(&children[side]),
                on,
                JoinType::RightSemi,
            );
            children[side] = semi.with_partition_mode(PartitionMode::CollectLeft).build_exec()?;
            return join.builder().with_new_children(children.into())?.build_exec().map(Some);
        }
    }
    Ok(None)
}
