//! Moves a partial aggregate below the inner joins that only look up its keys.
//!
//! For `sum(paid)` by the store's region, the sales are folded by their store, and only those states are
//! joined to the stores. A join repeats or drops a state just as it would each of the state's rows, and
//! the final aggregate merges whatever it is given. So the answer is the same.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, PhysicalGroupBy};
use datafusion::physical_plan::projection::ProjectionExec;

use super::estimate::Estimate;
use super::harmless::is_harmless;
use super::join_chain::{Built, Chain, Link, columns_in};
use super::{Plan, is_on};
use crate::aggregate::Folding;
use crate::filter::{has_lambda, is_unstable};

/// Each choice among this many joins is tried.
const MOST_JOINS: usize = 6;
/// The plan changes only if that seems clearly cheaper.
const CLEARLY_CHEAPER: f64 = 0.8;
/// What a row costs, if probing a small table costs 1: in a table that outgrows the caches, for each of
/// a fold's numeric keys and string keys, and as a state that the final aggregate merges.
const LARGE_JOIN_COST: f64 = 3.0;
const KEY_COST: (f64, f64) = (0.3, 1.0);
const STATE_COST: f64 = 3.0;
const SMALL_TABLE_ROWS: f64 = 64.0 * 1024.0;
/// What a row costs more if the states of its fold outgrow the caches, and how many groups that takes.
const LARGE_FOLD_COST: f64 = 1.5;
const FEW_GROUPS: f64 = 16.0 * 1024.0;

#[derive(Debug)]
pub(super) struct EarlyAggregates;

impl PhysicalOptimizerRule for EarlyAggregates {
    fn name(&self) -> &str {
        "hybrid_early_aggregates"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, settings: &ConfigOptions) -> Result<Plan> {
        // Without join filters, the aggregate would fold the rows that the joins then drop.
        let is_allowed = is_on(settings, |own| own.early_aggregates && own.join_filters)
            && settings.optimizer.enable_join_dynamic_filter_pushdown
            && settings.optimizer.join_reordering;
        if !is_allowed {
            return Ok(plan);
        }
        let threads = settings.execution.target_partitions as f64;
        let replace = |plan: Plan| {
            let lowered = plan.downcast_ref().map(|own| lowered(own, threads)).transpose()?;
            Ok(lowered.flatten().map_or(Transformed::no(plan), Transformed::yes))
        };
        Ok(plan.transform_up(replace)?.data)
    }
}

/// One way to divide a chain's joins.
struct Division<'a> {
    below: Vec<&'a Link<'a>>,
    above: Vec<&'a Link<'a>>,
    /// The columns that the aggregate between them groups by.
    keys: BTreeSet<usize>,
}

impl<'a> Division<'a> {
    /// The one that has the links in the bit set `above` there, unless their columns are needed below.
    fn of(
        chain: &'a Chain,
        above: u32,
        groups: &BTreeSet<usize>,
        folded: &BTreeSet<usize>,
    ) -> Option<Self> {
        let side = |bit| {
            Vec::from_iter(
                (0..).zip(&chain.links).filter(|(at, _)| above >> at & 1 == bit).map(|own| own.1),
            )
        };
        let (below, above) = (side(0), side(1));
        let probed = |links: &[&'a Link]| columns_in(links.iter().flat_map(|own| &own.probe_keys));
        let is_above = |number: &usize| above.iter().any(|own| own.columns.contains(number));
        if probed(&below).union(folded).any(is_above) {
            return None;
        }
        let keys = probed(&above).union(groups).copied().filter(|own| !is_above(own)).collect();
        Some(Self { below, above, keys })
    }

    /// `all` is the estimate of the whole chain, with every column.
    fn cost(&self, all: &Built, estimate: &Estimate, threads: f64) -> f64 {
        let (schema, rows) = (all.plan.schema(), estimate.rows);
        let keys = || self.keys.iter().map(|&key| all.column(key).index());
        let groups = keys().map(|key| estimate.columns[key].distinct).product::<f64>().min(rows);
        // Each thread has a state for each group that it happens to meet.
        let states = threads * groups * -(-rows / threads / groups).exp_m1();
        let key_cost = |key| match schema.field(key).data_type().is_primitive() {
            true => KEY_COST.0,
            false => KEY_COST.1,
        };
        let join_cost = |link: &&Link| {
            let is_small = Estimate::of(&**link.join.left(), &[])
                .is_some_and(|own| own.rows <= SMALL_TABLE_ROWS);
            if is_small { 1.0 } else { LARGE_JOIN_COST }
        };
        let [below, above] =
            [&self.below, &self.above].map(|all| all.iter().map(join_cost).sum::<f64>());
        let misses = if groups > FEW_GROUPS { LARGE_FOLD_COST } else { 0.0 };
        rows * (below + misses + keys().map(key_cost).sum::<f64>()) + states * (above + STATE_COST)
    }
}

/// A cheaper plan for the states of a partial aggregate, if there seems to be one.
fn lowered(partial: &AggregateExec, threads: f64) -> Result<Option<Plan>> {
    let is_plain = *partial.mode() == AggregateMode::Partial && partial.limit_options().is_none();
    let chain = Chain::of(partial.input(), MOST_JOINS);
    if !is_plain
        || chain.links.is_empty()
        || !Folding::of(partial).is_some_and(|own| own.is_all_measured())
    {
        return Ok(None);
    }
    let inlined =
        |exprs: Vec<PhysicalExprRef>| Vec::from_iter(exprs.iter().map(|own| chain.inlined(own)));
    let arguments = partial.aggr_expr().iter().flat_map(|own| own.expressions());
    let folded =
        inlined(arguments.chain(partial.filter_expr().iter().flatten().cloned()).collect());
    let groups = inlined(partial.group_expr().input_exprs());

    // A key is now evaluated once for a state, and among other columns than a lambda was numbered for.
    if groups.iter().any(|key| is_unstable(key) || has_lambda(key)) {
        return Ok(None);
    }
    let all = chain.start().joined(&Vec::from_iter(&chain.links), &(0..chain.width()).collect())?;
    let (schema, Some(estimate)) = (all.plan.schema(), Estimate::of(&*all.plan, &[])) else {
        return Ok(None);
    };
    // These will see rows that a join used to drop first.
    let mut moved = folded.iter().chain(chain.links.iter().flat_map(|own| &own.probe_keys));
    if !moved.all(|expr| is_harmless(&all.bound(expr), &schema)) {
        return Ok(None);
    }
    // Grouping takes the two zeros of a float for one value.
    let is_exact = |&key: &usize| {
        let own = schema.field(all.column(key).index()).data_type();
        let own = if let DataType::Dictionary(_, values) = own { values } else { own };
        !own.is_floating() && !own.is_nested() && !own.is_null()
    };
    let (grouped, read) = (columns_in(&groups), columns_in(&folded));
    let divisions = (0..1 << chain.links.len())
        .filter_map(|above| Division::of(&chain, above, &grouped, &read));
    let mut costs = divisions.map(|own| (own.cost(&all, &estimate, threads), own));
    let (unchanged, _) = costs.next().expect("all the joins can stay below");
    let usable = costs.filter(|(_, own)| !own.keys.is_empty() && own.keys.iter().all(is_exact));
    match usable.min_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((cost, best)) if cost < CLEARLY_CHEAPER * unchanged => {
            let rows =
                chain.start().joined(&best.below, &best.keys.union(&read).copied().collect())?;
            let states = folded_by(&best.keys, partial, &chain, &rows)?;
            let numbers = Vec::from_iter(states.numbers[best.keys.len()..].iter().copied());
            let joined = states
                .joined(&best.above, &grouped.into_iter().chain(numbers.clone()).collect())?;
            let states =
                numbers.into_iter().map(|own| Arc::new(joined.column(own)) as PhysicalExprRef);
            let exprs = groups.iter().map(|own| joined.bound(own)).chain(states);
            let schema = datafusion::physical_plan::ExecutionPlan::schema(partial);
            let named =
                Vec::from_iter(exprs.zip(schema.fields().iter().map(|own| own.name().clone())));
            Ok(Some(Arc::new(ProjectionExec::try_new(named, joined.plan)?)))
        }
        _ => Ok(None),
    }
}

/// The same aggregates as `partial` has, of `rows` and by `keys`. The states get the numbers after
/// those of the chain.
fn folded_by(
    keys: &BTreeSet<usize>,
    partial: &AggregateExec,
    chain: &Chain,
    rows: &Built,
) -> Result<Built> {
    let bound = |expr: &PhysicalExprRef| rows.bound(&chain.inlined(expr));
    let aggregates = partial.aggr_expr().iter().map(|own| {
        own.with_new_expressions(own.expressions().iter().map(bound).collect(), Vec::new())
            .map(Arc::new)
    });
    let aggregates = aggregates
        .collect::<Option<_>>()
        .ok_or_else(|| internal_datafusion_err!("an aggregate refuses its own arguments"))?;
    let named = keys.iter().map(|&key| rows.column(key)).map(|own| (own.name().to_owned(), own));
    let plan: Plan = Arc::new(AggregateExec::try_new(
        AggregateMode::Partial,
        PhysicalGroupBy::new_single(named.map(|(name, own)| (Arc::new(own) as _, name)).collect()),
        aggregates,
        Vec::from_iter(partial.filter_expr().iter().map(|own| own.as_ref().map(bound))),
        Arc::clone(&rows.plan),
        rows.plan.schema(),
    )?);
    let numbers =
        keys.iter().copied().chain(chain.width()..).take(plan.schema().fields().len()).collect();
    Ok(Built { plan, numbers })
}
