//! Tables for joins and aggregates. All have the same columns, and draw their keys from one set.
//!
//! | columns | hold |
//! |---|---|
//! | `id` | The row's number. |
//! | `k`, `sparse`, `name`, `ratio`, `price`, `day` | Keys: dense, sparse, text, float, decimal, date. |
//! | `run` | The values of `k`, but as 64 bits and in order. |
//! | `small`, `mode`, `flag`, `rate` | A few values each, zero among them. |
//! | `tiny`, `byte`, `mid`, `wide`, `huge`, `big` | Numbers that may reach the ends of their types. |
//! | `x`, `odd` | Eighths, whose sums are exact, and both zeros. `odd` has NaN and infinities too. |
//! | `part`, `zone` | Long runs, which may be stored as the names of folders. |

use std::sync::Arc;

use arrow::array::*;
use arrow::compute::{cast, nullif};
use arrow::datatypes::DataType;
use fastrand::Rng;
use parquet::file::metadata::SortingColumn;

use super::data::pick;
use crate::common::noise;

/// The order that every table has, and that its files may declare: by `run`.
pub const ORDER: SortingColumn =
    SortingColumn { column_idx: 1, descending: false, nulls_first: false };

const ODD_FLOATS: [f64; 6] = [0.0, -0.0, f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY];

/// Keys are numbered from zero. This says how many there are, and what each is in each column.
#[derive(Debug)]
pub struct Keys {
    pub count: usize,
    first: i32,
    first_day: i32,
    days_apart: i32,
    prefix: &'static str,
}

impl Keys {
    pub fn new(rng: &mut Rng) -> Self {
        let count = pick(rng, &[8, 40, 40, 300, 1500]);
        Self {
            count,
            first: pick(rng, &[0, 0, -20, 2_450_000, i32::MIN, i32::MAX - count as i32 + 1]),
            // The years 1900 and 2000 test the rules for leap years.
            first_day: pick(rng, &[-25_570, -5, 10_950]),
            days_apart: pick(rng, &[1, 29]),
            prefix: pick(rng, &["", "é", "more than twelve bytes "]),
        }
    }

    /// A table in which about `most_nulls` rows of a column are null, at most. Null keys can match
    /// each other, so this bounds the size of a join.
    pub fn table(&self, rng: &mut Rng, rows: usize, most_nulls: usize) -> RecordBatch {
        let mut columns: Vec<(&str, ArrayRef, bool)> = Vec::new();
        columns.push(("id", Arc::new(Int64Array::from_iter_values(0..rows as i64)), false));
        columns.push(("run", self.runs(rng, rows, most_nulls), true));
        let mut unordered = self.keys(rng, rows);
        unordered.extend(measures(rng, rows));
        for (name, values) in unordered {
            let share = pick(rng, &[0.0, 0.0, 0.0, 0.02, 0.1, 0.1, 0.1, 0.6, 0.6, 1.0]);
            let share = f64::min(share, most_nulls as f64 / rows.max(1) as f64);
            let is_null = BooleanArray::from_iter((0..rows).map(|_| Some(rng.f64() < share)));
            columns.push((name, nullif(&values, &is_null).unwrap(), share > 0.0 || rng.bool()));
        }
        let (parts, null_part) = (pick(rng, &[1, 2, 4]), rng.usize(..8));
        let part = |row: usize| Some(row * parts / rows).filter(|&part| part != null_part);
        let numbers = (0..rows).map(|row| part(row).map(|part| part as i32));
        let zones = (0..rows).map(|row| part(row).map(|part| ["east", "west"][part % 2]));
        columns.push(("part", Arc::new(Int32Array::from_iter(numbers)), true));
        columns.push(("zone", Arc::new(StringArray::from_iter(zones)), true));
        RecordBatch::try_from_iter_with_nullable(columns).unwrap()
    }

    fn runs(&self, rng: &mut Rng, rows: usize, most_nulls: usize) -> ArrayRef {
        let mut numbers = Vec::from_iter((0..rows).map(|_| rng.usize(..self.count)));
        numbers.sort_unstable();
        let valid = rows - pick(rng, &[0, 0, most_nulls.min(rows / 10)]);
        let key = |row: usize| (row < valid).then(|| i64::from(self.first) + numbers[row] as i64);
        Arc::new(Int64Array::from_iter((0..rows).map(key)))
    }

    fn keys(&self, rng: &mut Rng, rows: usize) -> Vec<(&'static str, ArrayRef)> {
        // Only a large table is skewed: two that were would join to too many rows.
        let power = if rows > self.count * 2 { pick(rng, &[1, 3]) } else { 1 };
        let draw = |rng: &mut Rng| (rng.f64().powi(power) * self.count as f64) as usize;
        let shared = Vec::from_iter((0..rows).map(|_| draw(rng)));
        // A row's columns mostly hold the same key, so that composite keys often match.
        let mut numbers = || -> std::vec::IntoIter<usize> {
            let own = shared.iter().map(|&key| if rng.u8(..5) == 0 { draw(rng) } else { key });
            Vec::from_iter(own).into_iter()
        };
        let dense = |n: usize| self.first + n as i32;
        let sparse = |n: usize| match n {
            0 => 0,
            1 => i64::MIN,
            2 => i64::MAX,
            3 => -1,
            _ => noise(n as i64).wrapping_mul(2),
        };
        let name = |n: usize| if n == 0 { String::new() } else { format!("{}{n}", self.prefix) };
        let ratio = |n: usize| ODD_FLOATS.get(n).copied().unwrap_or(n as f64 / 8.0);
        let price = |n: usize| (n as i128 - 4) * 25;
        let day = |n: usize| self.first_day + n as i32 * self.days_apart;
        vec![
            column("k", Int32Array::from_iter_values(numbers().map(dense))),
            column("sparse", Int64Array::from_iter_values(numbers().map(sparse))),
            column("name", StringArray::from_iter_values(numbers().map(name))),
            column("ratio", Float64Array::from_iter_values(numbers().map(ratio))),
            ("price", decimals(numbers().map(price).collect(), 12, 2)),
            column("day", Date32Array::from_iter_values(numbers().map(day))),
        ]
    }
}

fn measures(rng: &mut Rng, rows: usize) -> Vec<(&'static str, ArrayRef)> {
    let (least, all) = (pick(rng, &[-3i16, -3, 1]), 0..rows);
    let modes = ["air", "rail", "", "a rather long way round"];
    let most = 10i128.pow(38) - 1;
    let small = Int16Array::from_iter_values(all.clone().map(|_| rng.i16(least..5)));
    let mode = StringArray::from_iter_values(all.clone().map(|_| pick(rng, &modes)));
    let flag = BooleanArray::from_iter(all.clone().map(|_| Some(rng.bool())));
    let rate = Vec::from_iter(all.map(|_| rng.i128(i128::from(least.max(0))..11)));
    let mut columns = vec![
        column("small", small),
        column("mode", mode),
        column("flag", flag),
        ("rate", decimals(rate, 4, 2)),
        ("big", decimals(integers(rng, rows, -most, most), 38, 4)),
        ("x", floats(rng, rows, &ODD_FLOATS[..2])),
    ];
    let odd = Vec::from_iter((0..3).map(|_| pick(rng, &ODD_FLOATS)));
    columns.push(("odd", cast(&floats(rng, rows, &odd), &DataType::Float32).unwrap()));
    for (name, data_type, low, high) in [
        ("tiny", DataType::Int8, i128::from(i8::MIN), i128::from(i8::MAX)),
        ("byte", DataType::UInt8, 0, i128::from(u8::MAX)),
        ("mid", DataType::Int32, i128::from(i32::MIN), i128::from(i32::MAX)),
        ("wide", DataType::Int64, i128::from(i64::MIN), i128::from(i64::MAX)),
        ("huge", DataType::UInt64, 0, i128::from(u64::MAX)),
    ] {
        let values = decimals(integers(rng, rows, low, high), 38, 0);
        columns.push((name, cast(&values, &data_type).unwrap()));
    }
    columns
}

fn column(name: &'static str, values: impl Array + 'static) -> (&'static str, ArrayRef) {
    (name, Arc::new(values))
}

fn decimals(values: Vec<i128>, precision: u8, scale: i8) -> ArrayRef {
    Arc::new(Decimal128Array::from(values).with_precision_and_scale(precision, scale).unwrap())
}

/// Values around zero, with none, a few or many at the ends of the range.
fn integers(rng: &mut Rng, rows: usize, low: i128, high: i128) -> Vec<i128> {
    let (share, reach) = (pick(rng, &[0.0, 0.01, 0.3]), pick(rng, &[100i128, 70_000, 1 << 40]));
    let value = |_| match rng.f64() < share {
        true => pick(rng, &[low, low + 1, high / 2 + 1, high]),
        false => rng.i128(low.max(-reach)..=high.min(reach)),
    };
    (0..rows).map(value).collect()
}

/// Eighths, with a few or many of the `special` values.
fn floats(rng: &mut Rng, rows: usize, special: &[f64]) -> ArrayRef {
    let share = pick(rng, &[0.01, 0.3]);
    let value = |_| match rng.f64() < share {
        true => pick(rng, special),
        false => f64::from(rng.i32(-400..=400)) / 8.0,
    };
    Arc::new(Float64Array::from_iter_values((0..rows).map(value)))
}
