//! Words back to Arrow arrays.

use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, BooleanArray, make_array};
use arrow::buffer::{Buffer, NullBuffer, ScalarBuffer};
use arrow::datatypes::{ArrowNativeType, DataType, i256};

use crate::Result;

fn array(values: Buffer, nulls: Option<NullBuffer>, data_type: &DataType) -> Result<ArrayRef> {
    let len = values.len() / data_type.primitive_width().unwrap_or(1);
    let data = ArrayData::builder(data_type.clone()).len(len).add_buffer(values).nulls(nulls);
    Ok(make_array(data.build()?))
}

fn converted<From: Copy, To: ArrowNativeType>(
    all: &[From],
    convert: impl Fn(From) -> To,
) -> Buffer {
    Buffer::from_vec(all.iter().map(|&one| convert(one)).collect())
}

/// The array of a type whose values are these words. An integer that is too wide wraps.
pub(crate) fn to_array(
    words: ScalarBuffer<i64>,
    nulls: Option<NullBuffer>,
    data_type: &DataType,
) -> Result<ArrayRef> {
    let values = match (data_type, data_type.primitive_width()) {
        (DataType::Boolean, _) => {
            let truths = words.iter().map(|&word| word != 0).collect();
            return Ok(Arc::new(BooleanArray::new(truths, nulls)));
        }
        (DataType::Float32, _) => converted(&words, |word| f64::from_bits(word as u64) as f32),
        (_, Some(1)) => converted(&words, |word| word as i8),
        (_, Some(2)) => converted(&words, |word| word as i16),
        (_, Some(4)) => converted(&words, |word| word as i32),
        (_, Some(8)) => words.into_inner(),
        _ => converted(&words, i128::from),
    };
    array(values, nulls, data_type)
}

/// The same for 128-bit integers.
pub(crate) fn decimals(
    values: Vec<i128>,
    nulls: Option<NullBuffer>,
    data_type: &DataType,
) -> Result<ArrayRef> {
    match data_type {
        DataType::Decimal128(..) => array(Buffer::from_vec(values), nulls, data_type),
        DataType::Decimal256(..) => array(converted(&values, i256::from_i128), nulls, data_type),
        _ => to_array(converted(&values, |value| value as i64).into(), nulls, data_type),
    }
}
