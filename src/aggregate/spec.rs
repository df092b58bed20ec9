//! What a partial aggregate asks for, whatever its rows come from.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::functions_aggregate::average::Avg;
use datafusion::functions_aggregate::count::Count;
use datafusion::functions_aggregate::min_max::{Max, Min};
use datafusion::functions_aggregate::sum::Sum;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;

use crate::decode::Measure;
use crate::decode::cpu::Words;

/// The keys and aggregates of one plan node.
#[derive(Debug)]
pub(crate) struct Folding {
    /// The keys, and then the arguments and filters of the aggregates.
    pub exprs: Vec<PhysicalExprRef>,
    pub(super) keys: usize,
    pub(super) aggregates: Vec<Aggregate>,
    pub(super) measured: Vec<Measured>,
    /// The keys, and then the states of the aggregates.
    pub schema: SchemaRef,
}

#[derive(Debug)]
pub(super) struct Aggregate {
    pub function: Arc<AggregateFunctionExpr>,
    /// Positions among the expressions.
    pub arguments: Range<usize>,
    pub filter: Option<usize>,
    /// That of its argument, if it has one.
    pub argument_type: Option<DataType>,
    /// How its states come from a measure, and that measure's position. Without one, it takes
    /// DataFusion's own accumulator.
    pub native: Option<(Native, usize)>,
}

/// A function whose states we make ourselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Native {
    Count,
    /// A sum, a minimum or a maximum: the measure itself.
    Total,
    Average,
}

/// A measure of one expression's values, in the rows that pass a filter.
#[derive(Debug)]
pub(super) struct Measured {
    pub measure: Measure,
    pub argument: usize,
    pub filter: Option<usize>,
    pub is_float: bool,
}

impl Aggregate {
    pub fn counts_distinct(&self) -> bool {
        self.function.is_distinct() && self.function.fun().inner().is::<Count>()
    }

    /// Whether it has one argument, and a value that comes again makes no difference to it.
    pub fn ignores_repeats(&self) -> bool {
        let body = self.function.fun().inner();
        (self.counts_distinct() || body.is::<Min>() || body.is::<Max>())
            && self.arguments.len() == 1
            && self.filter.is_none()
    }
}

impl Folding {
    /// That of a partial aggregate, unless it has grouping sets or needs its rows in some order.
    pub fn of(node: &AggregateExec) -> Option<Self> {
        let is_ordered = node.aggr_expr().iter().any(|own| !own.order_bys().is_empty());
        if is_ordered || node.group_expr().has_grouping_set() {
            return None;
        }
        let exprs = node.group_expr().input_exprs();
        let (keys, schema) = (exprs.len(), node.schema());
        let mut own = Self { exprs, keys, aggregates: Vec::new(), measured: Vec::new(), schema };
        for (function, filter) in node.aggr_expr().iter().zip(node.filter_expr()) {
            let first = own.exprs.len();
            own.exprs.extend(function.expressions());
            let arguments = first..own.exprs.len();
            own.exprs.extend(filter.clone());
            let filter = filter.as_ref().map(|_| arguments.end);
            let data_type = (arguments.len() == 1)
                .then(|| own.exprs[first].data_type(&node.input().schema()).ok());
            let argument_type = data_type.flatten();
            let native = argument_type.as_ref().and_then(|data_type| {
                let (native, measure) = native(function, data_type)?;
                let is_float = data_type.is_floating();
                Some((native, own.add(Measured { measure, argument: first, filter, is_float })))
            });
            own.aggregates.push(Aggregate {
                function: Arc::clone(function),
                arguments,
                filter,
                argument_type,
                native,
            });
        }
        Some(own)
    }

    /// The position of a measure. `sum(x)`, `avg(x)` and a later `count(x)` share one.
    fn add(&mut self, new: Measured) -> usize {
        let exprs =
            |own: &Measured| (&self.exprs[own.argument], own.filter.map(|at| &self.exprs[at]));
        let serves = |old: &Measured| {
            (old.measure == new.measure || new.measure == Measure::Count)
                && exprs(old) == exprs(&new)
        };
        self.measured.iter().position(serves).unwrap_or_else(|| {
            self.measured.push(new);
            self.measured.len() - 1
        })
    }

    /// Whether any of it is work that we do faster than DataFusion.
    pub fn pays(&self) -> bool {
        self.keys > 0
            || !self.measured.is_empty()
            || self.aggregates.iter().any(Aggregate::ignores_repeats)
    }

    /// Whether each aggregate is a count, a sum, a minimum, a maximum or an average of ours.
    pub fn is_all_measured(&self) -> bool {
        self.aggregates.iter().all(|own| own.native.is_some())
    }

    pub(super) fn measures(&self) -> Vec<Measure> {
        self.measured.iter().map(|own| own.measure).collect()
    }

    pub(super) fn key_type(&self, key: usize) -> &DataType {
        self.schema.field(key).data_type()
    }
}

/// A function is known by its implementation, since a user may have put another under its name.
fn native(function: &AggregateFunctionExpr, argument: &DataType) -> Option<(Native, Measure)> {
    let body = function.fun().inner();
    let sum = match argument {
        DataType::Float64 => Some(Measure::FloatSum),
        _ => (!argument.is_floating()).then_some(Measure::Sum),
    };
    Some(match () {
        _ if function.is_distinct() => return None,
        _ if body.is::<Count>() => (Native::Count, Measure::Count),
        _ if !Words::can_hold(argument) => return None,
        _ if body.is::<Sum>() => (Native::Total, sum?),
        _ if body.is::<Avg>() && argument.is_numeric() => (Native::Average, sum?),
        _ if body.is::<Min>() => (Native::Total, Measure::Min),
        _ if body.is::<Max>() => (Native::Total, Measure::Max),
        _ => return None,
    })
}
