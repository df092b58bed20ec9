//! Random schemas, and data with the shapes that pruning and decoding treat specially.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow::compute::{cast, sort, take};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Field, IntervalUnit, Schema, TimeUnit, i256};
use datafusion::common::ScalarValue;
use fastrand::Rng;
use itertools::Itertools;

pub fn pick<T: Clone>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())].clone()
}

/// A column `id` that numbers the rows, then a few columns `c0`, `c1`, ... of any type.
pub fn table(rng: &mut Rng, rows: usize) -> RecordBatch {
    let mut fields = vec![Field::new("id", Int64, false)];
    let mut columns: Vec<ArrayRef> = vec![Arc::new(Int64Array::from_iter_values(0..rows as i64))];
    for index in 0..rng.usize(2..7) {
        // Columns can only be compared with each other if types recur.
        let data_type = match rng.u8(..5) {
            0 => pick(rng, &fields).data_type().clone(),
            _ => any_type(rng, 2),
        };
        fields.push(field(rng, &format!("c{index}"), data_type));
        columns.push(array(rng, &fields[index + 1], rows, 0));
    }
    RecordBatch::try_new(Arc::new(Schema::new(fields)), columns).unwrap()
}

/// The same rows with two columns that invite shortcuts: `near`, whose integers lie on both sides of
/// zero, and `twin`, a struct whose field has the name of another column.
pub fn with_decoys(rng: &mut Rng, batch: &RecordBatch) -> RecordBatch {
    let least = pick(rng, &[-3, i32::MIN]);
    let mut numbers = |of: &dyn Fn(i32) -> i32| -> ArrayRef {
        Arc::new(Int32Array::from_iter_values((0..batch.num_rows()).map(|_| of(rng.i32(-3..=3)))))
    };
    let near = numbers(&|value| if value == -3 { least } else { value });
    let twin = StructArray::from(vec![(
        Arc::new(Field::new("id", Int32, false)),
        numbers(&|value| value),
    )]);
    let (mut fields, mut columns) = (batch.schema().fields().to_vec(), batch.columns().to_vec());
    for (name, column) in [("near", near), ("twin", Arc::new(twin))] {
        fields.push(Arc::new(Field::new(name, column.data_type().clone(), false)));
        columns.push(column);
    }
    RecordBatch::try_new(Arc::new(Schema::new(fields)), columns).unwrap()
}

pub fn field(rng: &mut Rng, name: &str, data_type: DataType) -> Field {
    let nullable = data_type == Null || rng.u8(..4) > 0;
    Field::new(name, data_type, nullable)
}

fn any_type(rng: &mut Rng, depth: u8) -> DataType {
    let child = |rng: &mut Rng, name: &str| {
        let data_type = any_type(rng, depth - 1);
        Arc::new(field(rng, name, data_type))
    };
    match rng.u8(if depth == 0 { 5 } else { 0 }..22) {
        0 | 1 => Struct((0..rng.usize(1..4)).map(|n| child(rng, &format!("f{n}"))).collect()),
        2 => List(child(rng, "item")),
        3 => match rng.u8(..3) {
            0 => List(child(rng, "item")),
            1 => LargeList(child(rng, "item")),
            _ => FixedSizeList(child(rng, "item"), rng.i32(1..4)),
        },
        4 => {
            let key = Arc::new(Field::new("key", pick(rng, &[Utf8, Int32]), false));
            let entry = Struct(vec![key, child(rng, "value")].into());
            Map(Arc::new(Field::new("entries", entry, false)), false)
        }
        5 => {
            let values = pick(rng, &[Utf8, Utf8, LargeUtf8, Binary, Int64, Float64, Date32]);
            Dictionary(pick(rng, &[Int32, UInt32, Int64]).into(), values.into())
        }
        _ => leaf_type(rng),
    }
}

pub fn leaf_type(rng: &mut Rng) -> DataType {
    use TimeUnit::*;
    let unit = pick(rng, &[Second, Millisecond, Microsecond, Nanosecond]);
    let decimal = |rng: &mut Rng, most: u8, make: fn(u8, i8) -> DataType| {
        let precision = rng.u8(2..=most);
        make(precision, rng.u8(..=precision.min(6)) as i8)
    };
    match rng.u8(..24) {
        0 => Boolean,
        1..=3 => pick(rng, &[Int8, Int16, Int32, Int32, Int64, Int64]),
        4 | 5 => pick(rng, &[UInt8, UInt16, UInt32, UInt64]),
        6..=9 => pick(rng, &[Float16, Float32, Float32, Float64, Float64, Float64]),
        10..=14 => pick(rng, &[Utf8, Utf8, LargeUtf8, Utf8View]),
        15 => pick(rng, &[Binary, LargeBinary, BinaryView]),
        16 => FixedSizeBinary(pick(rng, &[1, 3, 8, 16, 40])),
        17 | 18 => decimal(rng, 38, Decimal128),
        19 => match rng.u8(..3) {
            0 => decimal(rng, 9, Decimal32),
            1 => decimal(rng, 18, Decimal64),
            _ => decimal(rng, 76, Decimal256),
        },
        20 => Timestamp(unit, rng.bool().then(|| "+02:00".into())),
        21 => pick(rng, &[Date32, Date32, Date64, Duration(unit)]),
        22 => match unit {
            Second | Millisecond => Time32(unit),
            _ => Time64(unit),
        },
        _ => pick(
            rng,
            &[Null, Boolean, Interval(IntervalUnit::YearMonth), Interval(IntervalUnit::DayTime)],
        ),
    }
}

fn nulls(rng: &mut Rng, field: &Field, rows: usize) -> Option<NullBuffer> {
    let share = pick(rng, &[0.0, 0.0, 0.003, 0.1, 0.1, 0.5, 0.97, 1.0]);
    let (run, mut valid) = (pick(rng, &[1, 1, 9, 200]), true);
    let next = |row| {
        if row % run == 0 {
            valid = rng.f64() >= share;
        }
        valid
    };
    field.is_nullable().then(|| (0..rows).map(next).collect())
}

/// At each level of lists or maps, one of them has about `long_row` more elements than the others.
pub fn array(rng: &mut Rng, field: &Field, rows: usize, long_row: usize) -> ArrayRef {
    let nulls = nulls(rng, field, rows);
    let mut repeated = |element: &Field| {
        let most = pick(rng, &[1, 3, 3, 8]);
        let has_items = |row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
        let long = (long_row > 0 && rows > 0).then(|| rng.usize(..rows));
        let extra = |row: usize| if long == Some(row) { long_row } else { 0 };
        let lengths =
            (0..rows).map(|row| if has_items(row) { rng.usize(..=most) + extra(row) } else { 0 });
        let offsets = OffsetBuffer::<i32>::from_lengths(lengths);
        let values = array(rng, element, offsets[rows] as usize, long_row);
        (offsets, values)
    };
    match field.data_type() {
        Null => new_null_array(&Null, rows),
        Struct(fields) => {
            let children = fields.iter().map(|child| array(rng, child, rows, long_row)).collect();
            Arc::new(StructArray::new(fields.clone(), children, nulls))
        }
        List(element) | LargeList(element) => {
            let (offsets, values) = repeated(element);
            cast(&ListArray::new(element.clone(), offsets, values, nulls), field.data_type())
                .unwrap()
        }
        FixedSizeList(element, len) => {
            let values = array(rng, element, rows * *len as usize, long_row);
            Arc::new(FixedSizeListArray::new(element.clone(), *len, values, nulls))
        }
        Map(entry, _) => {
            let (offsets, entries) = repeated(entry);
            let (offsets, entries) = without_repeated_keys(&offsets, entries.as_struct());
            Arc::new(MapArray::new(entry.clone(), offsets, entries, nulls, false))
        }
        Dictionary(keys, values) if keys.primitive_width() < Some(4) || **values == Boolean => {
            categorical(rng, keys, values, rows, nulls)
        }
        Dictionary(_, values) => {
            cast(&leaves(rng, values, rows, nulls), field.data_type()).unwrap()
        }
        other => leaves(rng, other, rows, nulls),
    }
}

/// Of a map's equal keys, DataFusion finds any one.
fn without_repeated_keys(
    offsets: &[i32],
    entries: &StructArray,
) -> (OffsetBuffer<i32>, StructArray) {
    let key = |at: &i32| ScalarValue::try_from_array(entries.column(0), *at as usize).unwrap();
    let rows = offsets.windows(2).map(|ends| Vec::from_iter((ends[0]..ends[1]).unique_by(key)));
    let rows = Vec::from_iter(rows);
    let kept = take(entries, &Int32Array::from(rows.concat()), None).unwrap();
    (OffsetBuffer::from_lengths(rows.iter().map(Vec::len)), kept.as_struct().clone())
}

/// A dictionary array with so few values that narrow keys can number them. Some may be unused.
fn categorical(
    rng: &mut Rng,
    key_type: &DataType,
    value_type: &DataType,
    rows: usize,
    nulls: Option<NullBuffer>,
) -> ArrayRef {
    let most: usize = if key_type.primitive_width() == Some(1) { 17 } else { 300 };
    let size = pick(rng, &[1, 2, 5, most]);
    let values = pool(rng, value_type, size);
    let power = pick(rng, &[1, 8]);
    let keys = (0..rows).map(|_| (rng.f64().powi(power) * size as f64) as u32);
    let keys = cast(&UInt32Array::new(keys.collect(), nulls), key_type).unwrap();
    let data_type = Dictionary(Box::new(key_type.clone()), Box::new(value_type.clone()));
    let data = keys.to_data().into_builder().data_type(data_type);
    make_array(data.child_data(vec![values.to_data()]).build().unwrap())
}

/// Draws from a pool of values: evenly, in runs, with skew, or in order.
fn leaves(rng: &mut Rng, data_type: &DataType, rows: usize, nulls: Option<NullBuffer>) -> ArrayRef {
    let size = pick(rng, &[1, 2, 5, 17, 300, rows + 1, rows + 1]);
    let pool = pool(rng, data_type, size);
    let (shape, run, mut last) = (rng.u8(..7), rng.usize(2..150), 0);
    let pool = if shape > 2 { sort(&pool, None).unwrap() } else { pool };
    let index = |row: usize| {
        last = match shape {
            0 => rng.usize(..size),
            1 if rng.usize(..run) > 0 => last,
            1 => rng.usize(..size),
            2 => (rng.f64().powi(8) * size as f64) as usize,
            3 | 4 => row * size / rows,
            5 => size - 1 - row * size / rows,
            _ => (row * size / rows + rng.usize(..3)) % size,
        };
        last as u32
    };
    take(&pool, &UInt32Array::new((0..rows).map(index).collect(), nulls), None).unwrap()
}

fn pool(rng: &mut Rng, data_type: &DataType, size: usize) -> ArrayRef {
    let odd = pick(rng, &[0.0, 0.0, 0.02, 0.3]);
    match data_type {
        Boolean => Arc::new(BooleanArray::from_iter((0..size).map(|_| Some(rng.bool())))),
        _ if data_type.is_floating() => floats(rng, data_type, size, odd),
        _ if data_type.is_string() => {
            let prefix = pick(rng, &["", "", "twelve bytes", &"é".repeat(40)]).to_owned();
            let strings = (0..size).map(|_| prefix.clone() + &text(rng, odd));
            cast(&StringArray::from_iter_values(strings), data_type).unwrap()
        }
        Binary | LargeBinary | BinaryView => {
            let lengths = Vec::from_iter((0..size).map(|_| pick(rng, &[0, 1, 2, 4, 12, 13, 70])));
            let values = lengths.into_iter().map(|len| bytes(rng, len));
            cast(&BinaryArray::from_iter_values(values), data_type).unwrap()
        }
        FixedSizeBinary(len) => {
            let values = (0..size).map(|_| bytes(rng, *len as usize));
            Arc::new(FixedSizeBinaryArray::try_from_iter(values).unwrap())
        }
        _ => integers(rng, data_type, size, odd),
    }
}

fn bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    (0..len).map(|_| pick(rng, &[0, 1, b'a', 0x7f, 0x80, 0xff, 0xff])).collect()
}

fn text(rng: &mut Rng, odd: f64) -> String {
    const PARTS: &[&str] = &[
        "a",
        "a",
        "b",
        "ab",
        "A",
        "7",
        "10",
        " ",
        "%",
        "_",
        "é",
        "数据",
        "🦀",
        "\u{10ffff}",
        "\n",
    ];
    let parts = if rng.f64() < odd { pick(rng, &[0, 12, 400]) } else { rng.usize(..6) };
    (0..parts).map(|_| pick(rng, PARTS)).collect()
}

fn floats(rng: &mut Rng, data_type: &DataType, size: usize, odd: f64) -> ArrayRef {
    const INFINITY: f64 = f64::INFINITY;
    let all = [f64::NAN, -f64::NAN, 0.0, -0.0, INFINITY, -INFINITY, f64::MAX, 5e-324];
    let special = Vec::from_iter((0..rng.usize(1..5)).map(|_| pick(rng, &all)));
    let (odd, shift) = (pick(rng, &[odd, 0.3]), pick(rng, &[0.0, 0.5, 1.0]));
    let value = |_| match rng.f64() < odd {
        true => pick(rng, &special),
        false => ((rng.f64() - shift) * 400.0).round() / 8.0,
    };
    cast(&Float64Array::from_iter_values((0..size).map(value)), data_type).unwrap()
}

/// Values of any type that is stored as an integer.
fn integers(rng: &mut Rng, data_type: &DataType, size: usize, odd: f64) -> ArrayRef {
    let width = data_type.primitive_width().unwrap();
    let (low, high) = match *data_type {
        Decimal32(digits, _)
        | Decimal64(digits, _)
        | Decimal128(digits, _)
        | Decimal256(digits, _) => {
            let most = 10i128.pow(digits.min(38).into()) - 1;
            (-most, most)
        }
        Time32(_) | Time64(_) => (0, 86_399),
        // Farther from 1970, DataFusion's own date arithmetic overflows.
        Date32 | Date64 => (-100_000, 100_000),
        Timestamp(TimeUnit::Nanosecond, _) => (-(1 << 62), 1 << 62),
        Timestamp(..) => (-(1 << 32), 1 << 32),
        _ if data_type.is_unsigned_integer() => (0, (1 << (8 * width)) - 1),
        _ => (-(1 << (8 * width - 1)), (1 << (8 * width - 1)) - 1),
    };
    let reach = pick(rng, &[3, 100, 100, 70_000, 1 << 33, i128::MAX]);
    let mut stored: Vec<u8> = Vec::new();
    for _ in 0..size {
        let value = match rng.f64() < odd {
            true => pick(rng, &[low, low + 1, 0, high / 2 + 1, high - 1, high]),
            false => rng.i128(low.max(-reach)..=high.min(reach)),
        };
        let value = match *data_type {
            Date64 => i256::from_i128(value * 86_400_000),
            Decimal256(digits, _) if digits > 48 => i256::from_i128(value) * i256::from(1i64 << 33),
            _ => i256::from_i128(value),
        };
        stored.extend(&value.to_le_bytes()[..width]);
    }
    let data = ArrayData::builder(data_type.clone()).len(size);
    make_array(data.add_buffer(Buffer::from_slice_ref(stored)).build().unwrap())
}
