//! Finds the aggregates that a plan computes more than once, and puts each under a [`SharedExec`].
//!
//! DataFusion plans a view or a `WITH` query anew wherever it is named. That repeats its work, and
//! two float sums of the same rows can differ, so that `total = (SELECT max(total) ...)` finds nothing.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::Volatility;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateOutputMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::ChildrenPropertiesMode;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, Partitioning};
use itertools::Itertools;

use super::{DeferredExec, JoinKeysExec, Plan, SharedExec, has_expr, is_on, with_children};
use crate::HybridScanExec;

/// Each aggregate is compared with each other, so only this many are looked at.
const MOST_AGGREGATES: usize = 64;

#[derive(Debug)]
pub(super) struct SharedAggregates;

impl PhysicalOptimizerRule for SharedAggregates {
    fn name(&self) -> &str {
        "hybrid_shared_aggregates"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, mut plan: Plan, settings: &ConfigOptions) -> Result<Plan> {
        while is_on(settings, |own| own.shared_aggregates)
            && let Some(copies) = repeated(&plan)
        {
            let (common, count) = (Arc::default(), copies.len());
            let share =
                |copy: Plan| Arc::new(SharedExec::new(copy, count, Arc::clone(&common))) as Plan;
            plan = replace(plan, &copies, &share)?;
        }
        Ok(plan)
    }
}

/// Whether the aggregates below a node are left alone. Those of a recursive query run many times.
fn is_closed(node: &Plan) -> bool {
    node.is::<SharedExec>() || node.is::<RecursiveQueryExec>()
}

/// The copies of the uppermost aggregate that has several.
fn repeated(plan: &Plan) -> Option<Vec<Plan>> {
    let is_whole = |own: &AggregateExec| own.mode().output_mode() == AggregateOutputMode::Final;
    let (mut pending, mut found) = (vec![plan], Vec::new());
    while found.len() < MOST_AGGREGATES
        && let Some(node) = pending.pop()
    {
        found.extend(node.downcast_ref().is_some_and(is_whole).then_some(node));
        pending.extend(node.children().into_iter().filter(|_| !is_closed(node)));
    }
    (0..found.len()).find_map(|first| {
        let alike = found[first + 1..].iter().filter(|other| are_alike(found[first], other));
        let alike = Vec::from_iter(alike.chain([&found[first]]).copied());
        let stands_alone = |copy: &&&Plan| alike.len() > 1 && !has_outside_filter(copy);
        let copies =
            Vec::from_iter(alike.iter().filter(stands_alone).map(|&copy| Arc::clone(copy)));
        (copies.len() > 1).then_some(copies)
    })
}

fn replace(plan: Plan, copies: &[Plan], share: &dyn Fn(Plan) -> Plan) -> Result<Plan> {
    if copies.iter().any(|copy| Arc::ptr_eq(copy, &plan)) {
        return Ok(share(plan));
    }
    if is_closed(&plan) {
        return Ok(plan);
    }
    let children =
        plan.children().into_iter().map(|child| replace(Arc::clone(child), copies, share));
    let children = children.collect::<Result<_>>()?;
    with_children(plan, children, ChildrenPropertiesMode::Keep)
}

/// Whether a node above gives it a dynamic filter, so that it may return only some of its rows.
fn has_outside_filter(plan: &Plan) -> bool {
    let mut own = HashSet::new();
    let note = |node: &Plan| {
        own.extend(
            node.dynamic_expressions_produced().iter().filter_map(|filter| filter.expression_id()),
        );
        Ok(TreeNodeRecursion::Continue)
    };
    let is_noted = plan.apply(note).is_ok();
    let is_outside = |expr: &PhysicalExprRef| {
        expr.is::<DynamicFilterPhysicalExpr>()
            && expr.expression_id().is_none_or(|id| !own.contains(&id))
    };
    !is_noted || plan.exists(|node| Ok(has_expr(&**node, is_outside))).unwrap_or(true)
}

/// Whether two plans return the same rows, but for what their dynamic filters remove. It says no of
/// every kind of node that it does not know.
fn are_alike(a: &Plan, b: &Plan) -> bool {
    fn both<'a, T: ExecutionPlan>(a: &'a Plan, b: &'a Plan) -> Option<(&'a T, &'a T)> {
        a.downcast_ref().zip(b.downcast_ref())
    }
    let is_alike = if let Some((a, b)) = both::<HybridScanExec>(a, b) {
        a.reads_the_same(b)
    } else if let Some((a, b)) = both::<AggregateExec>(a, b) {
        are_aggregates_alike(a, b)
    } else if let Some((a, b)) = both::<HashJoinExec>(a, b) {
        let kind = |own: &HashJoinExec| {
            let filter = own
                .filter()
                .map(|filter| (Arc::clone(filter.expression()), filter.column_indices().to_vec()));
            (*own.join_type(), *own.partition_mode(), own.null_equality(), own.null_aware, filter)
        };
        kind(a) == kind(b) && a.on() == b.on() && a.projection == b.projection
    } else if let Some((a, b)) = both::<FilterExec>(a, b) {
        a.predicate() == b.predicate() && a.projection() == b.projection()
    } else if let Some((a, b)) = both::<ProjectionExec>(a, b) {
        a.expr() == b.expr()
    } else if let Some((a, b)) = both::<RepartitionExec>(a, b) {
        let is_plain = |own: &RepartitionExec| {
            !own.preserve_order()
                && !matches!(own.partitioning(), Partitioning::UnknownPartitioning(_))
        };
        is_plain(a) && is_plain(b) && a.partitioning() == b.partitioning()
    } else {
        a.name() == b.name()
            && (a.is::<CoalescePartitionsExec>()
                || a.is::<JoinKeysExec>()
                || a.is::<DeferredExec>())
    };
    let is_repeatable =
        |node: &Plan| node.fetch().is_none() && !has_expr(&**node, |expr| expr.is_volatile_node());
    is_alike
        && a.schema() == b.schema()
        && a.properties().partitioning.partition_count()
            == b.properties().partitioning.partition_count()
        && is_repeatable(a)
        && is_repeatable(b)
        && a.children().into_iter().zip_eq(b.children()).all(|(a, b)| are_alike(a, b))
}

fn are_aggregates_alike(a: &AggregateExec, b: &AggregateExec) -> bool {
    // DataFusion's own comparison of two functions leaves these out.
    let mut functions = a.aggr_expr().iter().zip(b.aggr_expr());
    let have_same_options = functions.all(|(a, b)| {
        (a.is_distinct(), a.ignore_nulls(), a.order_bys())
            == (b.is_distinct(), b.ignore_nulls(), b.order_bys())
            && a.fun().signature().volatility != Volatility::Volatile
    });
    (a.mode(), a.group_expr(), a.aggr_expr()) == (b.mode(), b.group_expr(), b.aggr_expr())
        && a.filter_expr() == b.filter_expr()
        && a.group_clustering_mode() == b.group_clustering_mode()
        && a.limit_options().or(b.limit_options()).is_none()
        && have_same_options
}
