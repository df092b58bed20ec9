//! A guess at the share of rows that pass a predicate.

use std::collections::HashMap;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CastExpr, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr, Literal, NotExpr,
};
use datafusion::physical_expr::{PhysicalExprRef, split_conjunction};

use super::estimate::Values;
use super::lineage::column_of;
use crate::decode::cpu::Words;

/// The share that equals a constant or matches a pattern, where statistics do not tell.
const ONE_OF_A_KIND: f64 = 0.1;
/// The share that equals a constant, in a column that has too many values to count.
const RARE: f64 = 0.01;
/// The share that passes any other test.
const UNKNOWN: f64 = 0.3;

/// A number's place among others of its type.
pub(super) fn position(value: &ScalarValue) -> Option<f64> {
    let word = Words::of(&value.to_array().ok()?).filter(|_| !value.is_null())?.values()[0];
    let position =
        if value.data_type().is_floating() { f64::from_bits(word as u64) } else { word as f64 };
    position.is_finite().then_some(position)
}

/// The values of the column that `expr` is, if its numbers are on the same scale.
fn column<'a>(expr: &PhysicalExprRef, columns: &'a [Values]) -> Option<(usize, &'a Values)> {
    let widens = |cast: &&CastExpr| cast.cast_type().is_integer();
    let index = column_of(expr.downcast_ref().filter(widens).map_or(expr, CastExpr::expr))?;
    Some((index, columns.get(index)?))
}

/// `columns` describes those that the predicate reads.
pub(super) fn selectivity(predicate: &PhysicalExprRef, columns: &[Values]) -> f64 {
    // The two ends of a range are not independent.
    let (mut ranges, mut others) = (HashMap::<usize, (f64, f64)>::new(), 1.0);
    for conjunct in split_conjunction(predicate) {
        match range(conjunct, columns) {
            Some((column, from, to)) => {
                let range = ranges.entry(column).or_insert((0.0, 1.0));
                *range = (range.0.max(from), range.1.min(to));
            }
            None => others *= of_one(conjunct, columns),
        }
    }
    ranges.values().map(|(from, to)| (to - from).max(1e-3)).product::<f64>() * others
}

/// For an inequality of a column and a constant: the column, and where in its span the test holds.
fn range(expr: &PhysicalExprRef, columns: &[Values]) -> Option<(usize, f64, f64)> {
    let test = expr.downcast_ref::<BinaryExpr>()?;
    let (index, values) = column(test.left(), columns)?;
    let (point, (low, high)) =
        (position(test.right().downcast_ref::<Literal>()?.value())?, values.span?);
    let share = |point: f64| ((point - low) / (high - low + 1.0)).clamp(0.0, 1.0);
    Some(match test.op() {
        Operator::Lt => (index, 0.0, share(point)),
        Operator::LtEq => (index, 0.0, share(point + 1.0)),
        Operator::Gt => (index, share(point + 1.0), 1.0),
        Operator::GtEq => (index, share(point), 1.0),
        _ => return None,
    })
}

fn of_one(expr: &PhysicalExprRef, columns: &[Values]) -> f64 {
    let unless = |negated: bool, share: f64| if negated { 1.0 - share } else { share };
    let equal = |operand| match column(operand, columns) {
        Some((_, values)) if values.is_counted => 1.0 / values.domain,
        Some((_, values)) => (1.0 / values.domain).max(RARE),
        None => ONE_OF_A_KIND,
    };
    if let Some(test) = expr.downcast_ref::<BinaryExpr>() {
        match test.op() {
            Operator::Eq => equal(test.left()),
            Operator::NotEq => 1.0 - equal(test.left()),
            Operator::Or => {
                let [left, right] =
                    [test.left(), test.right()].map(|own| selectivity(own, columns));
                left + right - left * right
            }
            _ => UNKNOWN,
        }
    } else if let Some(test) = expr.downcast_ref::<InListExpr>() {
        let missed = (1.0 - equal(test.expr())).powi(test.list().len() as i32);
        unless(test.negated(), (1.0 - missed).min(0.5))
    } else if let Some(test) = expr.downcast_ref::<LikeExpr>() {
        unless(test.negated(), ONE_OF_A_KIND)
    } else if let Some(not) = expr.downcast_ref::<NotExpr>() {
        (1.0 - selectivity(not.arg(), columns)).max(ONE_OF_A_KIND)
    } else if expr.is::<IsNullExpr>() || expr.is::<IsNotNullExpr>() {
        unless(expr.is::<IsNotNullExpr>(), ONE_OF_A_KIND)
    } else {
        UNKNOWN
    }
}
