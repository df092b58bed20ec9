//! Gives each hash join's build keys to the scans below its probe side.
//!
//! A join reads nothing from its probe side until it has built its table, so those scans have the
//! keys before they start. That includes the scans under the build sides of other joins.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExprRef, split_conjunction};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::ChildrenPropertiesMode;
use datafusion::physical_plan::joins::{HashJoinExec, HashJoinExecBuilder};
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;

use super::lineage::{drops_unmatched_probe_rows, places};
use super::route::Route;
use super::{DeferredExec, JoinKeysExec, Plan, has_expr, is_on, with_children};
use crate::HybridScanExec;
use crate::filter::{is_collectable, is_unstable};

#[derive(Debug)]
pub(super) struct JoinFilters;

impl PhysicalOptimizerRule for JoinFilters {
    fn name(&self) -> &str {
        "hybrid_join_filters"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, settings: &ConfigOptions) -> Result<Plan> {
        // Even with no filters of our own, DataFusion's must be kept from where they do harm.
        place(plan, Vec::new(), Vec::new(), settings)
    }
}

/// A join filter on its way down.
#[derive(Clone)]
struct Offer {
    /// Over the columns of the node that it has reached.
    filter: PhysicalExprRef,
    /// The filter that DataFusion has made for the same join, which a scan then no longer needs.
    replaces: Option<u64>,
    is_taken: Rc<Cell<bool>>,
}

impl Offer {
    /// The same offer to a node's child, if its columns are all there.
    fn to_child(&self, plan: &dyn ExecutionPlan, child: usize) -> Option<Self> {
        let (schema, mut is_whole) = (plan.children()[child].schema(), true);
        let moved = Arc::clone(&self.filter).transform_up(|expr| {
            let Some(column) = expr.downcast_ref::<Column>() else {
                return Ok(Transformed::no(expr));
            };
            let place = places(plan, column.index()).into_iter().find(|own| own.child == child);
            let own_type = plan.schema().field(column.index()).data_type().clone();
            let place = place.filter(|own| *schema.field(own.column).data_type() == own_type);
            is_whole &= place.is_some();
            Ok(place.map_or(Transformed::no(expr), |own| {
                Transformed::yes(
                    Arc::new(Column::new(schema.field(own.column).name(), own.column)) as _
                )
            }))
        });
        let filter = moved.ok().filter(|_| is_whole)?.data;
        Some(Self { filter, ..self.clone() })
    }
}

/// The id of the filter that DataFusion has made for a join.
fn stock_filter(join: &HashJoinExec) -> Option<u64> {
    join.dynamic_expressions_produced().first()?.expression_id()
}

/// For each join filter from above, ours or DataFusion's: its id and its route so far.
type Routes = Vec<(u64, Route)>;

/// A scan with the `offers` that it takes, and without any filter that its route rules out.
fn filtered(
    scan: &HybridScanExec,
    mut offers: Vec<Offer>,
    routes: &Routes,
    settings: &ConfigOptions,
) -> Result<Option<Plan>> {
    let is_allowed = |filter: &PhysicalExprRef, schema: &Schema| {
        let route = routes.iter().find(|(id, _)| filter.expression_id() == Some(*id));
        route.is_none_or(|(_, own)| {
            !(own.is_barred || own.has_equated_zeros && may_tell_zeros_apart(filter, schema))
        })
    };
    let (output, source) = (scan.schema(), &scan.config().file_source);
    offers.retain(|own| is_allowed(&own.filter, &output) && scan.takes_dynamic(&own.filter));
    offers.iter().for_each(|offer| offer.is_taken.set(true));
    let (predicate, table) = (source.filter(), source.table_schema().table_schema());
    let barred = predicate.iter().flat_map(split_conjunction).filter(|own| !is_allowed(own, table));
    let replaced = offers.iter().map(|offer| offer.replaces);
    let removed = Vec::from_iter(barred.map(|own| own.expression_id()).chain(replaced).flatten());
    let added = Vec::from_iter(offers.into_iter().map(|own| own.filter));
    let is_changed = !(added.is_empty() && removed.is_empty());
    is_changed.then(|| scan.with_dynamic(added, &removed, settings)).transpose()
}

/// Whether one of a filter's keys is computed from a float, as `CAST(x AS VARCHAR)` is.
fn may_tell_zeros_apart(filter: &PhysicalExprRef, schema: &Schema) -> bool {
    let is_float = |own: &Column| {
        schema.fields().get(own.index()).is_none_or(|own| own.data_type().is_floating())
    };
    filter
        .children()
        .into_iter()
        .any(|key| !key.is::<Column>() && collect_columns(key).iter().any(is_float))
}

fn place(
    plan: Plan,
    offers: Vec<Offer>,
    mut routes: Routes,
    settings: &ConfigOptions,
) -> Result<Plan> {
    if let Some(scan) = plan.downcast_ref::<HybridScanExec>() {
        return Ok(filtered(scan, offers, &routes, settings)?.unwrap_or(plan));
    }
    // Its joins run many times, and on other rows each time.
    if plan.is::<RecursiveQueryExec>() {
        return Ok(plan);
    }
    let join = plan.downcast_ref::<HashJoinExec>();
    let is_allowed = settings.optimizer.enable_join_dynamic_filter_pushdown
        && is_on(settings, |own| own.join_filters);
    let own = join.filter(|_| is_allowed).map(own_offers).transpose()?.unwrap_or_default();
    routes.iter_mut().for_each(|(_, route)| *route = route.through(&*plan));
    let ids = own.iter().map(|(filter, _)| filter.expression_id()).chain(join.map(stock_filter));
    routes.extend(ids.flatten().map(|id| (id, Route::default())));
    let child = |(position, child): (usize, &Plan)| {
        let inherited = offers.iter().filter_map(|offer| offer.to_child(&*plan, position));
        let own = own.iter().filter(|_| position == 1).map(|(_, offer)| offer.clone());
        place(Arc::clone(child), inherited.chain(own).collect(), routes.clone(), settings)
    };
    let mut children =
        plan.children().into_iter().enumerate().map(child).collect::<Result<Vec<_>>>()?;
    let taken = own.into_iter().filter(|(_, offer)| offer.is_taken.get());
    let filters = Vec::from_iter(taken.map(|(filter, _)| filter));
    let Some(join) = join.filter(|_| !filters.is_empty()) else {
        let starts_early =
            plan.is::<CoalescePartitionsExec>() || plan.is::<SortPreservingMergeExec>();
        let plan = with_children(plan, children, ChildrenPropertiesMode::Keep)?;
        let has_filters = offers.iter().any(|offer| offer.is_taken.get());
        return Ok(if starts_early && has_filters { Arc::new(DeferredExec(plan)) } else { plan });
    };
    children[0] = collecting(Arc::clone(&children[0]), join, filters)?;
    let stock = stock_filter(join);
    let reads_stock = |node: &Plan| Ok(has_expr(&**node, |expr| expr.expression_id() == stock));
    if stock.is_none() || children[1].exists(reads_stock)? {
        return with_children(plan, children, ChildrenPropertiesMode::Keep);
    }
    // The join would still fill in its own filter. Only a new one has none.
    let [left, right] = [0, 1].map(|side| Arc::clone(&children[side]));
    HashJoinExecBuilder::new(left, right, join.on().to_vec(), *join.join_type())
        .with_filter(join.filter().cloned())
        .with_projection_ref(join.projection.clone())
        .with_partition_mode(*join.partition_mode())
        .with_null_equality(join.null_equality())
        .with_fetch(join.fetch())
        .build_exec()
}

/// A join's filters, and their offers to its probe side: one for each key, and one for all together.
fn own_offers(join: &HashJoinExec) -> Result<Vec<(PhysicalExprRef, Offer)>> {
    let is_usable = |&key: &usize| {
        let (build, probe) = &join.on()[key];
        let types =
            (build.data_type(&join.left().schema()), probe.data_type(&join.right().schema()));
        matches!(types, (Ok(build), Ok(probe)) if build == probe && is_collectable(&build))
            && !(is_unstable(build) || is_unstable(probe) || collect_columns(probe).is_empty())
    };
    let is_filtering = !join.null_aware && drops_unmatched_probe_rows(*join.join_type());
    let keys = Vec::from_iter((0..join.on().len()).filter(|key| is_filtering && is_usable(key)));
    let offer = |keys: &[usize]| {
        let filter = JoinKeysExec::filter_of(keys);
        let probed = keys.iter().map(|&key| Arc::clone(&join.on()[key].1)).collect();
        let offer = Offer {
            filter: Arc::clone(&filter).with_new_children(probed)?,
            replaces: stock_filter(join),
            is_taken: Rc::default(),
        };
        Ok((filter, offer))
    };
    keys.chunks(1).chain((keys.len() > 1).then_some(&keys[..])).map(offer).collect()
}

/// A join's `build` side, with a node that fills in `filters`.
fn collecting(build: Plan, join: &HashJoinExec, filters: Vec<PhysicalExprRef>) -> Result<Plan> {
    let keys = join.on().iter().map(|(key, _)| Arc::clone(key)).collect();
    let collect =
        |input| Arc::new(JoinKeysExec::new(input, keys, filters, join.null_equality())) as Plan;
    // No partition of a repartition ends before all its inputs have, and so before the keys are known.
    match build.downcast_ref::<RepartitionExec>().map(|own| Arc::clone(own.input())) {
        Some(input) => with_children(build, vec![collect(input)], ChildrenPropertiesMode::Keep),
        None => Ok(collect(build)),
    }
}
