//! Follows a column down a plan, to wherever a filter on it could be applied instead.
//!
//! The filter is one whose rows are dropped further up in any case. So it is enough that the rows
//! that pass it come out of each node exactly as before.

use datafusion::common::JoinType;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};

/// A column of one of a node's children.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub child: usize,
    pub column: usize,
}

pub(super) fn column_of(expr: &PhysicalExprRef) -> Option<usize> {
    expr.downcast_ref::<Column>().map(Column::index)
}

/// Whether a node returns the rows and columns of its children as they are.
pub(super) fn passes_rows_on(plan: &dyn ExecutionPlan) -> bool {
    plan.is::<RepartitionExec>()
        || plan.is::<CoalescePartitionsExec>()
        || plan.is::<CooperativeExec>()
        || plan.is::<SortExec>()
        || plan.is::<SortPreservingMergeExec>()
        || plan.is::<UnionExec>()
        || plan.is::<InterleaveExec>()
}

/// Where a filter on one of a node's columns can be applied instead.
pub(super) fn places(plan: &dyn ExecutionPlan, column: usize) -> Vec<Place> {
    let only =
        |column: Option<usize>| Vec::from_iter(column.map(|column| Place { child: 0, column }));
    if plan.fetch().is_some() {
        Vec::new()
    } else if passes_rows_on(plan) {
        (0..plan.children().len()).map(|child| Place { child, column }).collect()
    } else if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        only(Some(filter.projection().as_ref().map_or(column, |all| all[column])))
    } else if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        only(column_of(&projection.expr()[column].expr))
    } else if let Some(aggregate) = plan.downcast_ref::<AggregateExec>() {
        let keys = aggregate.group_expr();
        let is_plain = !keys.has_grouping_set() && aggregate.limit_options().is_none();
        only(keys.expr().get(column).filter(|_| is_plain).and_then(|(key, _)| column_of(key)))
    } else if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        join_places(join, column)
    } else {
        Vec::new()
    }
}

/// Which input a join's column comes from. A mark comes from neither.
pub(super) fn origin(join: &HashJoinExec, column: usize) -> Option<Place> {
    use JoinType::*;
    let column = join.projection.as_ref().map_or(column, |all| all[column]);
    let [left, right] = [join.left(), join.right()].map(|side| side.schema().fields().len());
    match join.join_type() {
        RightSemi | RightAnti | RightMark => (column < right).then_some(Place { child: 1, column }),
        _ if column < left => Some(Place { child: 0, column }),
        Inner | Left | Right | Full => Some(Place { child: 1, column: column - left }),
        LeftSemi | LeftAnti | LeftMark => None,
    }
}

fn join_places(join: &HashJoinExec, column: usize) -> Vec<Place> {
    // Where a side's columns can be padded with NULLs, dropping its rows makes more such rows.
    let is_padded = |own: &Place| {
        matches!(
            (join.join_type(), own.child),
            (JoinType::Full, _) | (JoinType::Left, 1) | (JoinType::Right, 0)
        )
    };
    let Some(own) = origin(join, column).filter(|own| !is_padded(own) && !join.null_aware) else {
        return Vec::new();
    };
    // A row of the other side matters only to rows that have the same key.
    let equal = join.on().iter().find_map(|(left, right)| {
        let keys = [column_of(left)?, column_of(right)?];
        let child = 1 - own.child;
        (keys[own.child] == own.column).then_some(Place { child, column: keys[child] })
    });
    [own].into_iter().chain(equal).collect()
}

/// Whether a join that is not null-aware returns the same if its probe side has only the rows whose
/// keys its build side has.
pub(super) fn drops_unmatched_probe_rows(join_type: JoinType) -> bool {
    use JoinType::*;
    matches!(join_type, Inner | Left | LeftSemi | RightSemi | LeftAnti | LeftMark)
}
