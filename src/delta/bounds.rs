//! What the log's statistics can be trusted to say of a column in each file.
//!
//! They went through JSON, so all but integers and dates may have been cut short or rounded. Each
//! such bound is moved outward by more than that can have moved it.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, StringArray, new_null_array};
use arrow::compute::kernels::cmp;
use arrow::compute::nullif;
use arrow::datatypes::{
    DataType, Decimal128Type, Float32Type, Float64Type, TimestampMicrosecondType,
};

use super::actions::Actions;
use crate::metadata::{End, Zones};

/// Timestamps are cut to milliseconds.
const TIMESTAMP_SLACK: i64 = 1000;
/// Some writers give a decimal as a double, which keeps at least these digits.
const DECIMAL_DIGITS_KEPT: u32 = 14;
/// A double may have been a float, whose shortest text is off by less than this share of it.
const FLOAT_SLACK: f32 = 1e-6;
/// What Spark appends to an upper bound that it has cut short. Some are not above every character.
const TIE_BREAKERS: [char; 3] = ['\u{7f}', '\u{fffd}', char::MAX];

/// Whether the bounds of this type are as the writer found them.
pub(super) fn is_lossless(data_type: &DataType) -> bool {
    data_type.is_integer() || *data_type == DataType::Date32
}

/// Of a flat column that the log calls `name`, if it has statistics. `rows` are the files' own.
pub(super) fn of_stored(
    actions: &Actions,
    name: &str,
    data_type: &DataType,
    rows: &[u64],
) -> Option<Zones> {
    let mut nulls = actions.counts(&["stats_parsed", "nullCount", name])?;
    let bounds = |kind: &str, end| match actions.optional(&["stats_parsed", kind, name], data_type)
    {
        Some(stated) => widened(&stated, end),
        None => new_null_array(data_type, rows.len()),
    };
    let (min, max) = (bounds("minValues", End::Min), bounds("maxValues", End::Max));
    // Where one is missing, or they cross, neither is used.
    let in_order = cmp::lt_eq(&min, &max).ok()?;
    let wrong = BooleanArray::from_iter(in_order.iter().map(|own| Some(own != Some(true))));
    let (min, max) = (nullif(&min, &wrong).ok()?, nullif(&max, &wrong).ok()?);
    for (file, (nulls, &rows)) in nulls.iter_mut().zip(rows).enumerate() {
        *nulls = nulls.filter(|&nulls| nulls < rows || nulls == rows && min.is_null(file));
    }
    // Some writers leave NaN out of the bounds.
    let nan = vec![data_type.is_floating(); rows.len()];
    Some(Zones { min, max, rows: rows.to_vec(), nulls, nan })
}

/// Of a partition column. Floats have none, since a bound cannot be NaN.
pub(super) fn of_partition(values: &ArrayRef, rows: &[u64]) -> Option<Zones> {
    let nulls = |(file, &rows): (usize, &u64)| Some(if values.is_null(file) { rows } else { 0 });
    (!values.data_type().is_floating()).then(|| Zones {
        min: Arc::clone(values),
        max: Arc::clone(values),
        rows: rows.to_vec(),
        nulls: rows.iter().enumerate().map(nulls).collect(),
        nan: vec![false; rows.len()],
    })
}

fn widened(bounds: &ArrayRef, end: End) -> ArrayRef {
    let (data_type, outward) = (bounds.data_type(), if end == End::Max { 1_i8 } else { -1 });
    match data_type {
        own if is_lossless(own) => Arc::clone(bounds),
        DataType::Timestamp(..) => {
            let widen = |bound: i64| bound.saturating_add(i64::from(outward) * TIMESTAMP_SLACK);
            let own = bounds.as_primitive::<TimestampMicrosecondType>();
            Arc::new(
                own.unary::<_, TimestampMicrosecondType>(widen).with_data_type(data_type.clone()),
            )
        }
        &DataType::Decimal128(precision, _) => {
            let most = 10_i128.pow(precision.into()) - 1;
            let widen = |bound: i128| {
                let slack = (bound / 10_i128.pow(DECIMAL_DIGITS_KEPT)).abs() + 1;
                bound.saturating_add(i128::from(outward) * slack).clamp(-most, most)
            };
            let own = bounds.as_primitive::<Decimal128Type>();
            Arc::new(own.unary::<_, Decimal128Type>(widen).with_data_type(data_type.clone()))
        }
        DataType::Float32 => {
            let widen = |bound: f32| {
                let slack = bound.abs() * FLOAT_SLACK + f32::MIN_POSITIVE;
                Some(bound + f32::from(outward) * slack).filter(|own| own.is_finite())
            };
            Arc::new(bounds.as_primitive::<Float32Type>().unary_opt::<_, Float32Type>(widen))
        }
        DataType::Float64 => {
            let widen = |bound: f64| {
                let slack = bound.abs() * f64::from(FLOAT_SLACK) + f64::from(f32::MIN_POSITIVE);
                Some(bound + f64::from(outward) * slack).filter(|own| own.is_finite())
            };
            Arc::new(bounds.as_primitive::<Float64Type>().unary_opt::<_, Float64Type>(widen))
        }
        // The start of a string is not above it.
        DataType::Utf8 if end == End::Min => Arc::clone(bounds),
        DataType::Utf8 => {
            let starts = bounds.as_string::<i32>().iter();
            Arc::new(StringArray::from_iter(starts.map(|start| above_all_with(start?))))
        }
        other => new_null_array(other, bounds.len()),
    }
}

/// A string that is above all those with this `start`.
fn above_all_with(start: &str) -> Option<String> {
    let mut text = start.trim_end_matches(TIE_BREAKERS).to_owned();
    let next = char::from_u32(u32::from(text.pop()?) + 1)?;
    text.push(next);
    Some(text)
}

#[cfg(test)]
mod tests {
    use arrow::array::{Decimal128Array, Float64Array};

    use super::*;

    #[test]
    fn an_upper_bound_is_above_whatever_was_cut_from_it() {
        assert_eq!(above_all_with("abc").as_deref(), Some("abd"));
        assert_eq!(above_all_with("abc\u{fffd}").as_deref(), Some("abd"));
        assert_eq!(above_all_with(""), None);
        assert_eq!(above_all_with("a\u{d7ff}"), None);
    }

    #[test]
    fn rounded_numbers_are_still_within_their_bounds() {
        let stated: ArrayRef = Arc::new(Float64Array::from(vec![0.1, f64::NAN]));
        let max = widened(&stated, End::Max);
        assert!(max.as_primitive::<Float64Type>().value(0) > f64::from(0.1_f32));
        assert!(max.is_null(1));

        let value = 1_234_567_890_123_456_789_012_i128;
        let stated: ArrayRef = Arc::new(Decimal128Array::from(vec![value as f64 as i128]));
        let [min, max] = [End::Min, End::Max]
            .map(|end| widened(&stated, end).as_primitive::<Decimal128Type>().value(0));
        assert!((min..=max).contains(&value));
    }
}
