//! How many rows a plan over our scans returns. Only the speed of a plan depends on it.
//!
//! A Parquet footer seldom counts distinct values. But an integer column has no more than its span,
//! nor any column more than its table has rows. A join is taken to follow a foreign key, so that the
//! lower of those limits on its two sides is how many keys there are.

use datafusion::common::{ColumnStatistics, JoinType};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;

use super::lineage::{origin, passes_rows_on, places};
use super::selectivity::{position, selectivity};
use super::{DeferredExec, HybridAggregateExec, JoinKeysExec, SharedExec};
use crate::HybridScanExec;

/// What is guessed of one column.
#[derive(Clone, Copy, Debug)]
pub(super) struct Values {
    /// At most how many distinct values it has in its table, and how many rows that has.
    pub domain: f64,
    pub table_rows: f64,
    /// Whether `domain` says more than `table_rows` does, or the column is likely to be a key.
    pub is_counted: bool,
    /// How many of those values are left.
    pub distinct: f64,
    /// Its least and its greatest number.
    pub span: Option<(f64, f64)>,
}

#[derive(Clone, Debug)]
pub(super) struct Estimate {
    pub rows: f64,
    pub columns: Vec<Values>,
}

/// A join filter from above, which leaves this `share` of a column's values.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reduction {
    pub column: usize,
    pub share: f64,
}

/// Those of a node's `reductions` that reach one of its children.
pub(super) fn handed_down(
    plan: &dyn ExecutionPlan,
    reductions: &[Reduction],
    child: usize,
) -> Vec<Reduction> {
    let below = |own: &Reduction| {
        let place = places(plan, own.column).into_iter().find(|place| place.child == child)?;
        Some(Reduction { column: place.column, ..*own })
    };
    reductions.iter().filter_map(below).collect()
}

impl Values {
    fn unknown(rows: f64) -> Self {
        Self { domain: rows, table_rows: rows, is_counted: false, distinct: rows, span: None }
    }

    fn of(statistics: &ColumnStatistics, rows: f64) -> Self {
        let [min, max] = [&statistics.min_value, &statistics.max_value].map(|own| own.get_value());
        let span = min.and_then(position).zip(max.and_then(position));
        let is_whole = min.is_some_and(|min| !min.data_type().is_floating());
        let count = span.filter(|_| is_whole).map(|(low, high)| high - low + 1.0);
        // A string column's size is that of its encoded pages. If those take only a few bits a row,
        // they are codes, and the bits tell how long the dictionary is.
        let bits = statistics.byte_size.get_value().map(|&bytes| 8.0 * bytes as f64 / rows);
        let count = count.or(bits
            .filter(|&bits| span.is_none() && bits < 16.0)
            .map(|bits| bits.exp2().max(2.0)));
        let domain = count.unwrap_or(rows).clamp(1.0, rows);
        Self { domain, distinct: domain, is_counted: count.is_some(), span, ..Self::unknown(rows) }
    }
}

impl Estimate {
    /// That of a plan, after `reductions`, if it is made of nodes that we know.
    pub fn of(plan: &dyn ExecutionPlan, reductions: &[Reduction]) -> Option<Self> {
        let mut own = Self::unreduced(plan)?;
        for &Reduction { column, share } in reductions {
            let before = own.columns[column];
            let left = (before.domain * share).min(before.distinct).max(1.0);
            own.columns[column].distinct = left;
            let rows = own.rows * share;
            own = own.with_rows(rows);
        }
        Some(own)
    }

    fn with_rows(mut self, rows: f64) -> Self {
        self.rows = rows.max(1.0);
        self.columns.iter_mut().for_each(|own| own.distinct = own.distinct.min(self.rows));
        self
    }

    /// The values of an expression.
    pub fn values(&self, expr: &PhysicalExprRef) -> Values {
        match &Vec::from_iter(collect_columns(expr))[..] {
            [only] if let Some(&own) = self.columns.get(only.index()) => own,
            _ => Values::unknown(self.rows),
        }
    }

    fn filtered(self, predicate: &PhysicalExprRef) -> Self {
        let rows = self.rows * selectivity(predicate, &self.columns);
        self.with_rows(rows)
    }

    fn projected(&self, exprs: impl Iterator<Item = PhysicalExprRef>) -> Self {
        Self { rows: self.rows, columns: exprs.map(|expr| self.values(&expr)).collect() }
    }

    fn unreduced(plan: &dyn ExecutionPlan) -> Option<Self> {
        let plan = plan.downcast_ref::<HybridAggregateExec>().map_or(plan, |own| &*own.stock);
        let children = plan.children().into_iter().map(|child| Self::unreduced(&**child));
        let mut children = children.collect::<Option<Vec<_>>>()?;
        let own = if let Some(scan) = plan.downcast_ref::<HybridScanExec>() {
            Self::of_scan(scan)?
        } else if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
            Self::of_join(join, [&children[0], &children[1]])
        } else if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
            children[0].projected(projection.projection_expr().expr_iter())
        } else if let Some(filter) = plan.downcast_ref::<FilterExec>() {
            let mut own = children.pop()?.filtered(filter.predicate());
            if let Some(kept) = filter.projection() {
                own.columns = kept.iter().map(|&column| own.columns[column]).collect();
            }
            own
        } else if let Some(aggregate) = plan.downcast_ref::<AggregateExec>() {
            let mut own = children[0].projected(aggregate.group_expr().input_exprs().into_iter());
            let groups = own.columns.iter().map(|key| key.distinct).product::<f64>().min(own.rows);
            let is_first = aggregate.mode().input_mode() == AggregateInputMode::Raw;
            let rows = if is_first { groups } else { own.rows };
            own.columns.resize(plan.schema().fields().len(), Values::unknown(rows));
            own.with_rows(rows)
        } else if passes_rows_on(plan)
            || plan.is::<JoinKeysExec>()
            || plan.is::<DeferredExec>()
            || plan.is::<SharedExec>()
        {
            let rows = children.iter().map(|child| child.rows).sum();
            children.into_iter().max_by(|a, b| a.rows.total_cmp(&b.rows))?.with_rows(rows)
        } else {
            return None;
        };
        let rows = plan.fetch().map_or(own.rows, |most| own.rows.min(most as f64));
        Some(own.with_rows(rows))
    }

    fn of_scan(scan: &HybridScanExec) -> Option<Self> {
        let (statistics, source) = (scan.config().statistics(), &scan.config().file_source);
        let rows = (*statistics.num_rows.get_value()? as f64).max(1.0);
        let columns =
            statistics.column_statistics.iter().map(|own| Values::of(own, rows)).collect();
        let table = source.filter().iter().fold(Self { rows, columns }, Self::filtered);
        Some(table.projected(source.projection()?.expr_iter()))
    }

    fn of_join(join: &HashJoinExec, sides: [&Self; 2]) -> Self {
        use JoinType::*;
        let [left, right] = sides.map(|side| side.rows);
        let Matches { pairs, shares } = Matches::of(join, sides);
        // Only some rows with equal keys pass a join's own filter.
        let passing = if join.filter().is_some() { 0.5 } else { 1.0 };
        let [left_matched, right_matched] = shares.map(|share| share * passing);
        let rows = match join.join_type() {
            Inner => pairs * passing,
            Left => left.max(pairs),
            Right => right.max(pairs),
            Full => left.max(right).max(pairs),
            LeftSemi => left * left_matched,
            RightSemi => right * right_matched,
            LeftAnti => left * (1.0 - left_matched).max(0.2),
            RightAnti => right * (1.0 - right_matched).max(0.2),
            LeftMark => left,
            RightMark => right,
        };
        let column = |column| {
            let Some(own) = origin(join, column) else {
                return Values::unknown(rows);
            };
            let mut values = sides[own.child].columns[own.column];
            if matches!(join.join_type(), Inner | LeftSemi | RightSemi) {
                for equal in
                    places(join, column).into_iter().map(|at| sides[at.child].columns[at.column])
                {
                    values.distinct = values.distinct.min(equal.distinct);
                    values.domain = values.domain.min(equal.domain);
                }
            }
            values
        };
        Self { rows, columns: (0..join.schema().fields().len()).map(column).collect() }
            .with_rows(rows)
    }
}

/// How the keys of a join's two sides match.
pub(super) struct Matches {
    /// Pairs of rows with equal keys.
    pairs: f64,
    /// For each side, the share of its rows that has a match.
    pub shares: [f64; 2],
}

impl Matches {
    pub fn of(join: &HashJoinExec, sides: [&Estimate; 2]) -> Self {
        let keys = |side: usize| {
            let values =
                join.on().iter().map(|(left, right)| sides[side].values([left, right][side]));
            let all = values.reduce(|a, b| Values {
                domain: a.domain * b.domain,
                distinct: a.distinct * b.distinct,
                table_rows: a.table_rows.max(b.table_rows),
                ..a
            });
            let all = all.unwrap_or(Values::unknown(1.0));
            Values {
                domain: all.domain.min(all.table_rows),
                distinct: all.distinct.min(sides[side].rows),
                ..all
            }
        };
        let [left, right] = [0, 1].map(keys);
        let domain = common_domain(&left, &right);
        let of_each_key =
            join.on().iter().map(|(left, right)| [sides[0].values(left), sides[1].values(right)]);
        let shares = of_each_key
            .chain([[left, right]])
            .map(|[left, right]| [share(&left, &right), share(&right, &left)]);
        Self {
            pairs: sides[0].rows * sides[1].rows / domain,
            shares: shares.fold([1.0; 2], |a, b| [a[0].min(b[0]), a[1].min(b[1])]),
        }
    }
}

/// The share of one column's values that the column joined to it has.
pub(super) fn share(own: &Values, other: &Values) -> f64 {
    (other.distinct / common_domain(own, other)).min(1.0)
}

/// How many keys two joined columns draw from.
fn common_domain(a: &Values, b: &Values) -> f64 {
    // A calendar, say, can have far more keys than the facts use.
    let dimension = if a.table_rows <= b.table_rows { a } else { b };
    a.domain.min(b.domain).max(dimension.distinct)
}
