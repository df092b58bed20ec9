//! How values and levels are encoded.

use arrow::array::{
    BooleanArray, Decimal128Array, Int32Array, StringArray, TimestampMicrosecondArray,
};

use super::build::*;
use super::thrift::{fields, list};
use super::{Scan, holds, holds_ints};
use crate::common::DEVICES;

fn with_dictionary(pages: impl IntoIterator<Item = Page>) -> File {
    File::new(INT32, Vec::from_iter([Page::dictionary(32, ints(0..32))].into_iter().chain(pages)))
}

#[tokio::test]
async fn code_width_is_per_page() {
    let zero = [Page::codes(9, 0, repeated(0, 9, 0)), Page::codes(8, 0, packed(0, [0; 8]))];
    let wide = [5, 17, 32].map(|width| {
        let runs = [packed(width, 0..32), repeated(width, 3, 7)].concat();
        Page::codes(35, width as u8, runs)
    });
    let rows = [vec![0; 17], Vec::from_iter((0..32).chain([7; 3])).repeat(3)].concat();
    holds_ints(&with_dictionary(zero.into_iter().chain(wide)), rows).await;
}

#[tokio::test]
async fn runs_stop_by_the_value_count() {
    let padded = packed(5, 20..29);
    let cut_short = padded[..1 + (9 * 5usize).div_ceil(8)].to_vec();
    let trailing_zeros = [padded.clone(), vec![0; 11]].concat();
    let empty_runs = [repeated(5, 0, 3), packed(5, []), padded.clone()].concat();
    let too_long = [packed(5, 20..28), repeated(5, 1000, 28)].concat();
    let pages = [padded, cut_short, trailing_zeros, empty_runs, too_long];
    let file = with_dictionary(pages.map(|runs| Page::codes(9, 5, runs)));
    holds_ints(&file, Vec::from_iter(20..29).repeat(5)).await;
}

#[tokio::test]
async fn a_packed_run_holds_thousands_of_values() {
    let rows = || (0..9000).map(|row| row * 7 % 31);
    let page = Page::codes(9000, 5, packed(5, rows().map(|code| code as u64)));
    holds_ints(&with_dictionary([page]), rows()).await;
}

#[tokio::test]
async fn delta_blocks_vary_and_unused_miniblocks_have_any_width() {
    let values = Vec::from_iter((0..2100).map(|row| row * row % 1009 - 500));
    let lengths = Vec::from_iter(values.iter().map(|value| value.to_string().len() as i64));
    let text = Vec::from_iter(values.iter().map(i64::to_string));
    let (mut numbers, mut strings) = (Vec::new(), Vec::new());
    for (block, miniblock) in [(128, 32), (256, 64), (1024, 256), (2048, 256)] {
        numbers.push(Page::v1(2100, DELTA, deltas(&values, block, miniblock)));
        // The text starts where the last miniblock's padding ends.
        let payload = [deltas(&lengths, block, miniblock), text.concat().into()].concat();
        strings.push(Page::v1(2100, DELTA_LENGTH, payload));
    }
    let rows = values.repeat(4).into_iter().map(|value| value as i32);
    holds_ints(&File::new(INT32, numbers), rows).await;
    let rows = StringArray::from_iter_values([text.as_slice(); 4].concat());
    holds(&File::new(BYTE_ARRAY, strings).utf8(), rows, &["x = '-499'"]).await;
}

#[tokio::test]
async fn deltas_of_33_bits_wrap() {
    let rows = [i32::MIN, i32::MAX, i32::MIN, 7, i32::MAX, -1].repeat(20);
    let wide = Vec::from_iter(rows.iter().map(|&value| i64::from(value)));
    holds_ints(&File::new(INT32, [Page::v1(120, DELTA, deltas(&wide, 2048, 256))]), rows).await;
}

#[tokio::test]
async fn v2_keeps_the_length_of_booleans_and_may_have_needless_levels() {
    let rows = Vec::from_iter((0..50).map(|row| row % 3 == 0));
    let runs = prefixed(packed(1, rows.iter().map(|&row| row.into())));
    let levels = [repeated(0, 50, 0), repeated(1, 50, 0)].concat();
    let page = Page::v2(50, RLE, levels, runs).header(fields![8 => fields![5 => 2, 6 => 1]]);
    let file = File::new(BOOLEAN, [page]).codec(SNAPPY);
    holds(&file, BooleanArray::from(rows), &["x", "NOT x"]).await;
}

#[tokio::test]
async fn nulls_are_counted_from_the_levels() {
    let rows = Vec::from_iter((0..40).map(|row| (row % 4 > 0).then_some(row * 0x0102_0305)));
    let levels = packed(1, rows.iter().map(|row| row.is_some().into()));
    let stream = |byte: usize| rows.iter().flatten().map(move |row: &i32| row.to_le_bytes()[byte]);
    let page = Page::v2(40, STREAM_SPLIT, levels, (0..4).flat_map(stream).collect());
    let pages = [10, 0, -1, 40].map(|nulls| page.clone().header(fields![8 => fields![2 => nulls]]));
    holds(&File::new(INT32, pages).optional(), Int32Array::from(rows.repeat(4)), &["x > 0"]).await;
}

#[tokio::test]
async fn decimals_are_sign_extended_from_any_width() {
    let rows = [-70_000, -129, -128, -1, 0, 127, 128, 70_000i128];
    let decimal = fields![6 => 5, 7 => 0, 8 => 6];
    let last = |value: i128, width: usize| value.to_be_bytes()[16 - width..].to_vec();
    let filters = ["x < 0", "x = -129", "x > 127", "x <= -70000"];
    let expected = || Decimal128Array::from(rows.to_vec()).with_precision_and_scale(6, 0).unwrap();

    let varying = rows.iter().zip([3, 2, 1, 16, 1, 1, 2, 9]).map(|(&row, width)| last(row, width));
    let file = File::new(BYTE_ARRAY, [Page::v1(8, PLAIN, strings(varying))]);
    let bounds = |width| fields![5 => last(70_000, width), 6 => last(-70_000, width)];
    holds(&file.element(decimal.clone()).statistics(bounds(3)), expected(), &filters).await;
    for width in [3, 5, 13] {
        let page = Page::v1(8, PLAIN, rows.iter().flat_map(|&row| last(row, width)).collect());
        let file = File::new(FIXED_BYTES, [page]).element(decimal.clone().with(2, width as i32));
        holds(&file.statistics(bounds(width)), expected(), &filters).await;
    }
}

const MICROS_PER_DAY: i64 = 86_400_000_000;

/// Timestamps as Spark stores them. Its sum overflows for the last years that it can hold.
fn int96_file(micros: &[i64]) -> File {
    let stored = micros.iter().flat_map(|micros| {
        let julian = micros.wrapping_add(2_440_588 * MICROS_PER_DAY);
        let (day, nanos) = ((julian / MICROS_PER_DAY) as i32, julian % MICROS_PER_DAY * 1000);
        [&nanos.to_le_bytes()[..], &day.to_le_bytes()].concat()
    });
    File::new(INT96, [Page::v1(micros.len() as i32, PLAIN, stored.collect())])
}

fn by_spark(file: File) -> File {
    file.footer(fields![5 => list([fields![1 => "org.apache.spark.version", 2 => "3.5"]])])
}

#[tokio::test]
async fn int96_dates_beyond_nanoseconds_are_exact_or_refused() {
    // 9999-12-31, 1970, and the year 1.
    let rows = [253_402_214_400_000_001, 0, -1, -62_135_596_800_000_000];
    let file = int96_file(&rows);
    let expected = TimestampMicrosecondArray::from(rows.to_vec());
    holds(&by_spark(file.clone()), expected, &["date_part('year', x) = 9999"]).await;
    for device in DEVICES {
        let scan = Scan::open(device, &file.bytes()).await.unwrap();
        let error = scan.query("SELECT x FROM t").await.unwrap_err().to_string();
        assert!(error.contains("coerce_int96"), "{error}");
    }
}

#[tokio::test]
async fn int96_dates_that_spark_wrapped_are_restored() {
    let rows = [9_089_380_393_200_000_000, i64::MAX - MICROS_PER_DAY, i64::MIN + 1];
    for device in DEVICES {
        let scan = Scan::open(device, &by_spark(int96_file(&rows)).bytes()).await.unwrap();
        let answer = scan.query("SELECT arrow_cast(x, 'Int64') FROM t").await.unwrap();
        assert_eq!(answer.rows(), rows.map(|row| row.to_string()), "{device}");
    }
}
