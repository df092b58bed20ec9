//! Counts each group's distinct integers with one aggregate, where DataFusion has planned two.
//!
//! It plans `count(DISTINCT x)` by `g` as the distinct pairs of `g` and `x`, and then a count of those
//! by `g`. That hashes `g` four times for each pair. Our partial aggregate does so once, and returns
//! each group's values as a list.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::functions_aggregate::count::Count;
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, PhysicalGroupBy};

use super::estimate::Estimate;
use super::lineage::column_of;
use super::partial_aggregates::is_plain;
use super::{Plan, is_on};

#[derive(Debug)]
pub(super) struct DistinctCounts;

impl PhysicalOptimizerRule for DistinctCounts {
    fn name(&self) -> &str {
        "hybrid_distinct_counts"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, settings: &ConfigOptions) -> Result<Plan> {
        if !is_on(settings, |own| own.distinct_counts && own.partial_aggregates) {
            return Ok(plan);
        }
        // One thread merges all the values of a group, and the more others there are, the more it holds up.
        let least_groups = (settings.execution.target_partitions.max(2) as f64).powi(2);
        let replace = |plan: Plan| {
            let is_shared_out =
                || Estimate::of(&*plan, &[]).is_some_and(|own| own.rows >= least_groups);
            let merged = TwoLevels::of(&plan).filter(|_| is_shared_out()).map(TwoLevels::merged);
            let merged = merged.transpose()?.filter(|own| own.schema() == plan.schema());
            Ok(merged.map_or(Transformed::no(plan), Transformed::yes))
        };
        Ok(plan.transform_up(replace)?.data)
    }
}

/// The final and the partial step of an aggregate.
fn steps(plan: &Plan) -> Option<(&AggregateExec, &AggregateExec)> {
    let last = plan.downcast_ref::<AggregateExec>()?;
    let first = last.input().downcast_ref::<AggregateExec>()?;
    let is_pair = matches!(last.mode(), AggregateMode::Final | AggregateMode::FinalPartitioned)
        && *first.mode() == AggregateMode::Partial;
    (is_pair && is_plain(last) && is_plain(first) && !first.group_expr().has_grouping_set())
        .then_some((last, first))
}

/// A count of one column of some distinct rows, by all their other columns.
struct TwoLevels<'a> {
    /// The mode of the count's final step.
    mode: AggregateMode,
    /// The partial steps.
    count: &'a AggregateExec,
    distinct: &'a AggregateExec,
    /// Positions among the columns of the distinct rows.
    keys: Vec<usize>,
    counted: usize,
}

impl<'a> TwoLevels<'a> {
    fn of(plan: &'a Plan) -> Option<Self> {
        let (last, count) = steps(plan)?;
        let (_, distinct) = steps(count.input())?;
        let ([function], [None], []) =
            (count.aggr_expr(), count.filter_expr(), distinct.aggr_expr())
        else {
            return None;
        };
        let [argument] = &function.expressions()[..] else {
            return None;
        };
        let (counted, columns) = (column_of(argument)?, count.input().schema());
        let keys = count.group_expr().expr().iter().map(|(key, _)| column_of(key));
        let keys = keys.collect::<Option<Vec<_>>>()?;
        let fits = function.fun().inner().is::<Count>()
            // DataFusion's final step has a quick way to merge only lists of integers.
            && columns.field(counted).data_type().is_integer()
            && (0..columns.fields().len()).all(|own| keys.contains(&own) != (own == counted));
        fits.then_some(Self { mode: *last.mode(), count, distinct, keys, counted })
    }

    fn merged(self) -> Result<Plan> {
        let (input, exprs) = (self.distinct.input(), self.distinct.group_expr().input_exprs());
        let old = &self.count.aggr_expr()[0];
        let function = AggregateExprBuilder::new(
            Arc::new(old.fun().clone()),
            vec![Arc::clone(&exprs[self.counted])],
        );
        let function =
            Arc::new(function.distinct().schema(input.schema()).alias(old.name()).build()?);
        let names = self.count.group_expr().expr().iter().map(|(_, name)| name.clone());
        let keys = self.keys.iter().map(|&key| Arc::clone(&exprs[key])).zip(names);
        let keys = PhysicalGroupBy::new_single(keys.collect());
        let step = |mode, keys, rows| {
            AggregateExec::try_new(
                mode,
                keys,
                vec![Arc::clone(&function)],
                vec![None],
                rows,
                input.schema(),
            )
        };
        let partial = step(AggregateMode::Partial, keys.clone(), Arc::clone(input))?;
        Ok(Arc::new(step(self.mode, keys.as_final(), Arc::new(partial))?))
    }
}
