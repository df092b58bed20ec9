//! What minimums, maximums and null counts say about a predicate on one column.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, UInt64Array};
use arrow::compute::{cast, nullif};
use arrow::datatypes::DataType;
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::{Column, ScalarValue};

use super::Verdict;
use crate::decode::{ByteRange, KeySet, Test, float_key};
use crate::filter::{Form, Leaf, keys_of, prefix_range};
use crate::metadata::Zones;

pub(super) fn judge_zones(leaf: &Leaf, zones: &Zones) -> Vec<Verdict> {
    let count = zones.rows.len();
    let of_values = match &leaf.form {
        Form::Native(test) => match &**test {
            Test::Always(true) => Some(vec![Verdict::All; count]),
            Test::Always(false) => Some(vec![Verdict::None; count]),
            Test::Keys(keys) => judge_keys(keys, zones),
            Test::Bytes(ranges) => judge_bytes(ranges, zones),
            Test::Like(pattern) if pattern.negated => None,
            Test::Like(pattern) => {
                judge_bytes(&[prefix_range(&pattern.prefix)], zones).map(|verdicts| {
                    verdicts.into_iter().map(|verdict| verdict.min(Verdict::Unknown)).collect()
                })
            }
        },
        Form::Expr(expr) => (expr.pruning.as_ref().and_then(|pruning| pruning.prune(zones).ok()))
            .map(|kept| {
                kept.into_iter()
                    .map(|kept| if kept { Verdict::Unknown } else { Verdict::None })
                    .collect()
            }),
    };
    let of_values = of_values.unwrap_or_else(|| vec![Verdict::Unknown; count]);
    let with_nulls = |(zone, verdict)| {
        let values = (!zones.is_all_null(zone)).then_some(verdict);
        Verdict::with_nulls(values, zones.nulls[zone] != Some(0), leaf.null_passes)
    };
    of_values.into_iter().enumerate().map(with_nulls).collect()
}

fn judge_keys(keys: &KeySet, zones: &Zones) -> Option<Vec<Verdict>> {
    let judge = |low, high| match keys.overlaps(low, high) {
        false => Verdict::None,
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
