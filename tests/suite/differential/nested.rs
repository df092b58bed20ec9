//! Tables that are mostly lists, maps and dictionaries.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Field, FieldRef, Schema};
use fastrand::Rng;

use super::data::{self, pick};

/// The types of columns, from the outside in. `l` is any kind of list, `m` a map, `s` a struct and
/// `d` a dictionary. Without a `d`, the innermost type is a plain one.
const SHAPES: &[&str] = &[
    "l", "l", "l", "ll", "lll", "ls", "ls", "lsl", "lss", "lm", "sl", "sl", "sls", "sm", "m", "m",
    "ms", "ml", "mls", "mm", "d", "d", "d", "d", "ld", "ld", "sd", "lsd", "md",
];

/// A column `id` that numbers the rows, then a few columns `c0`, `c1`, ... of the [`SHAPES`].
pub fn table(rng: &mut Rng, rows: usize) -> RecordBatch {
    let mut fields = vec![Field::new("id", Int64, false)];
    let mut columns: Vec<ArrayRef> = vec![Arc::new(Int64Array::from_iter_values(0..rows as i64))];
    for index in 0..rng.usize(3..7) {
        let (shape, long_row) = (pick(rng, SHAPES), pick(rng, &[0, 0, 0, 150, 150, 2500]));
        let column = field(rng, &format!("c{index}"), shape);
        columns.push(data::array(rng, &column, rows, long_row));
        fields.push(column);
    }
    RecordBatch::try_new(Arc::new(Schema::new(fields)), columns).unwrap()
}

fn field(rng: &mut Rng, name: &str, shape: &str) -> Field {
    let data_type = match shape.split_at_checked(1) {
        Some(("l", inner)) => list(rng, inner),
        Some(("m", inner)) => map(rng, inner),
        Some(("s", inner)) => structure(rng, inner),
        Some(_) => dictionary(rng),
        None => plain(rng),
    };
    data::field(rng, name, data_type)
}

fn list(rng: &mut Rng, inner: &str) -> DataType {
    let item = Arc::new(field(rng, "item", inner));
    match rng.u8(..5) {
        0 => LargeList(item),
        1 => FixedSizeList(item, rng.i32(1..4)),
        _ => List(item),
    }
}

fn map(rng: &mut Rng, inner: &str) -> DataType {
    let key = Field::new("key", pick(rng, &[Utf8, Utf8, Utf8, Int32, Int64]), false);
    let entry = Struct(vec![key, field(rng, "value", inner)].into());
    Map(Arc::new(Field::new("entries", entry, false)), false)
}

/// One field has the shape `inner`. The others are mostly plain, and a query may not need them.
fn structure(rng: &mut Rng, inner: &str) -> DataType {
    let count = rng.usize(1..4);
    let chosen = rng.usize(..count);
    let mut fields: Vec<FieldRef> = Vec::new();
    for index in 0..count {
        let shape = if index == chosen { inner } else { pick(rng, &["", "", "", "l"]) };
        fields.push(Arc::new(field(rng, &format!("f{index}"), shape)));
    }
    Struct(fields.into())
}

fn dictionary(rng: &mut Rng) -> DataType {
    let keys = pick(rng, &[Int8, Int8, UInt8, Int16, UInt16, Int32, UInt32]);
    let values = match rng.u8(..8) {
        0 | 1 => pick(rng, &[Utf8, Utf8, Utf8, LargeUtf8, Binary]),
        2 | 3 => pick(rng, &[Int8, Int16, Int32, Int64, UInt32, UInt64]),
        4 => Boolean,
        // Parquet stores these as 32 bits, 64 bits and bytes.
        5 => Decimal128(pick(rng, &[7, 15, 30]), 2),
        6 => Date32,
        _ => pick(rng, &[Float32, Float64]),
    };
    Dictionary(Box::new(keys), Box::new(values))
}

/// Any type that the crate decodes by itself, but mostly a common one.
fn plain(rng: &mut Rng) -> DataType {
    match data::leaf_type(rng) {
        Interval(_) => Int32,
        _ if rng.bool() => pick(rng, &[Utf8, Utf8, Int32, Int64, Float32]),
        other => other,
    }
}
