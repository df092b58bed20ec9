//! What minimums, maximums and null counts say about a predicate on one column.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, UInt64Array};
use arrow::compute::{cast, nullif};
use arrow::datatypes::DataType;
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::{Column, ScalarValue};

use super::Verdict;
use super::verdict::judge;
use crate::decode::{ByteRange, KeySet, Passing, Sieve, Sifted, Test, float_key};
use crate::filter::{Conjunct, Term, TermKind, keys_of, prefix_range};
use crate::metadata::{Input, Zones};

/// The zones of a conjunct's inputs, each made once however many terms test it.
pub(super) struct InputZones<'a, Make> {
    conjunct: &'a Conjunct,
    make: Make,
    made: Vec<Option<Option<Zones>>>,
}

impl<'a, Make: Fn(&Input) -> Option<Zones>> InputZones<'a, Make> {
    pub fn new(conjunct: &'a Conjunct, make: Make) -> Self {
        Self { conjunct, make, made: conjunct.inputs().iter().map(|_| None).collect() }
    }

    pub fn of(&mut self, term: &Term) -> Option<&Zones> {
        let make = || (self.make)(&self.conjunct.inputs()[term.input]);
        self.made[term.input].get_or_insert_with(make).as_ref()
    }
}

/// The verdict on each of `count` zones, which `zones` describes for each input.
pub(crate) fn judge_conjunct(
    conjunct: &Conjunct,
    count: usize,
    zones: impl Fn(&Input) -> Zones,
) -> Vec<Verdict> {
    let mut zones = InputZones::new(conjunct, |input| Some(zones(input)));
    judge(&conjunct.node, count, &mut |term| match zones.of(term) {
        Some(zones) => judge_zones(term, zones),
        None => vec![Verdict::Unknown; count],
    })
}

pub(super) fn judge_zones(term: &Term, zones: &Zones) -> Vec<Verdict> {
    let count = zones.rows.len();
    let of_values = match &term.kind {
        TermKind::Native(test) => judge_values(test, None, zones),
        TermKind::Expr(expr) => {
            (expr.pruning.as_ref().and_then(|pruning| pruning.prune(zones).ok())).map(|kept| {
                kept.into_iter()
                    .map(|kept| if kept { Verdict::Unknown } else { Verdict::None })
                    .collect()
            })
        }
    };
    let of_values = of_values.unwrap_or_else(|| vec![Verdict::Unknown; count]);
    let with_nulls = |(zone, verdict)| {
        let values = (!zones.is_all_null(zone)).then_some(verdict);
        Verdict::of_both(values, Verdict::of_nulls(term, zones.nulls[zone] != Some(0)))
    };
    of_values.into_iter().enumerate().map(with_nulls).collect()
}

/// The verdict on each zone's values that are not null. No key outside the `sieve` passes.
fn judge_values(test: &Test, sieve: Option<&Sieve>, zones: &Zones) -> Option<Vec<Verdict>> {
    let changed = |verdicts: Vec<_>, change: fn(_) -> _| verdicts.into_iter().map(change).collect();
    let never_all = |verdict: Verdict| verdict.min(Verdict::Unknown);
    let opposite = |verdict| match verdict {
        Verdict::None => Verdict::All,
        Verdict::Unknown => Verdict::Unknown,
        Verdict::All => Verdict::None,
    };
    Some(match test {
        Test::Always(true) => vec![Verdict::All; zones.rows.len()],
        Test::Always(false) => vec![Verdict::None; zones.rows.len()],
        Test::Keys(keys) => judge_keys(keys, sieve, zones)?,
        Test::Bytes(ranges) => judge_bytes(ranges, zones)?,
        Test::Like(pattern) if pattern.negated => return None,
        Test::Like(like) => changed(judge_bytes(&[prefix_range(&like.prefix)], zones)?, never_all),
        Test::Sifted(Sifted { sieve, ranges, passing }) => match passing {
            Passing::InRanges => judge_values(ranges, None, zones)?,
            Passing::OutsideRanges => changed(judge_values(ranges, None, zones)?, opposite),
            Passing::InSieve => changed(judge_values(ranges, Some(sieve), zones)?, never_all),
        },
    })
}

fn judge_keys(keys: &KeySet, sieve: Option<&Sieve>, zones: &Zones) -> Option<Vec<Verdict>> {
    let judge = |low, high| match keys.overlaps(low, high) {
        false => Verdict::None,
        true if sieve.is_some_and(|sieve| !sieve.may_overlap(low, high)) => Verdict::None,
        true if keys.covers(low, high) => Verdict::All,
        true => Verdict::Unknown,
    };
    // NaNs lie beyond both infinities, and no bound includes them.
    let (infinity, last): (i128, i128) = match zones.min.data_type() {
        DataType::Float32 => (float_key(f32::INFINITY.to_bits().into(), 4).into(), i32::MAX.into()),
        _ => (float_key(f64::INFINITY.to_bits(), 8).into(), i64::MAX.into()),
    };
    let of_nans = [judge(infinity + 1, last), judge(-last, -infinity - 1)];
    let bounds = keys_of(&zones.min)?.into_iter().zip(keys_of(&zones.max)?);
    let verdicts = bounds.zip(&zones.nan).map(|((low, high), &nan)| {
        let verdict = low.zip(high).map_or(Verdict::Unknown, |(low, high)| judge(low, high));
        if nan && of_nans != [verdict; 2] { Verdict::Unknown } else { verdict }
    });
    Some(verdicts.collect())
}

fn judge_bytes(ranges: &[ByteRange], zones: &Zones) -> Option<Vec<Verdict>> {
    let [min, max] =
        [&zones.min, &zones.max].map(|bounds| cast(bounds, &DataType::BinaryView).ok());
    let (min, max) = (min?, max?);
    let verdicts = min.as_binary_view().iter().zip(max.as_binary_view()).map(|(low, high)| {
        let Some((low, high)) = low.zip(high) else {
            return Verdict::Unknown;
        };
        match ByteRange::first_reaching(ranges, low) {
            Some(range)
                if *range.start <= *low && range.end.as_deref().is_none_or(|end| high < end) =>
            {
                Verdict::All
            }
            Some(range) if *range.start <= *high => Verdict::Unknown,
            _ => Verdict::None,
        }
    });
    Some(verdicts.collect())
}

impl Zones {
    /// DataFusion takes bounds to include every value, so a zone that may hold a NaN has none.
    fn without_nans(&self, bounds: &ArrayRef) -> Option<ArrayRef> {
        nullif(bounds, &BooleanArray::from(self.nan.clone())).ok()
    }
}

impl PruningStatistics for Zones {
    fn min_values(&self, _: &Column) -> Option<ArrayRef> {
        self.without_nans(&self.min)
    }

    fn max_values(&self, _: &Column) -> Option<ArrayRef> {
        self.without_nans(&self.max)
    }

    fn num_containers(&self) -> usize {
        self.rows.len()
    }

    fn null_counts(&self, _: &Column) -> Option<ArrayRef> {
        Some(Arc::new(UInt64Array::from(self.nulls.clone())))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(UInt64Array::from(self.rows.clone())))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}
