//! What dictionaries, statistics, indexes and bloom filters do and do not promise.

use arrow::array::{
    Decimal128Array, Float64Array, Int8Array, Int32Array, StringArray, UInt32Array,
};
use parquet::bloom_filter::Sbbf;

use super::build::*;
use super::thrift::{Struct, fields, list};
use super::{Scan, holds, holds_ints, prunes};
use crate::common::DEVICES;

const BY_DICTIONARY: &str = "row_groups_pruned_dictionary";
const BY_STATISTICS: &str = "row_groups_pruned_statistics";
const BY_BLOOM: &str = "row_groups_pruned_bloom_filter";

fn bounds(min: impl AsRef<[u8]>, max: impl AsRef<[u8]>) -> Struct {
    fields![5 => max.as_ref().to_vec(), 6 => min.as_ref().to_vec()]
}

fn doubles(values: &[f64]) -> File {
    let payload = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    File::new(DOUBLE, [Page::v1(values.len() as i32, PLAIN, payload)])
}

fn texts(values: &[&str]) -> (File, StringArray) {
    let page = Page::v1(values.len() as i32, PLAIN, strings(values));
    (File::new(BYTE_ARRAY, [page]).utf8(), StringArray::from(values.to_vec()))
}

fn with_bloom(file: File, stored: &[&[u8]]) -> File {
    let mut bloom = Sbbf::new_with_num_of_bytes(1024);
    stored.iter().for_each(|value| bloom.insert(*value));
    File { bloom: Some(bloom), ..file }
}

#[tokio::test]
async fn a_dictionary_prunes_only_if_every_page_uses_it() {
    let mut pages = vec![Page::dictionary(4, ints(0..4)), Page::codes(4, 2, packed(2, 0..4))];
    prunes(&File::new(INT32, pages.clone()), "x = 7", BY_DICTIONARY).await;
    pages.push(Page::plain(4..30));
    holds_ints(&File::new(INT32, pages), 0..30).await;
}

#[tokio::test]
async fn dictionaries_lack_nulls_and_order_and_have_unused_entries() {
    let payload = [prefixed(packed(1, [1, 0, 1, 1])), vec![2], packed(2, [0, 2, 3])].concat();
    let pages = [Page::dictionary(4, ints([50, 0, -3, 7])), Page::v1(4, CODES, payload)];
    let all_codes = fields![13 => list([fields![1 => 0, 2 => CODES, 3 => 1]])];
    let file = File::new(INT32, pages).optional().chunk(all_codes);
    let filters = ["x = 0", "x < 0", "100 / x > 5", "x > -9", "coalesce(x, 99) = 99"];
    holds(&file, Int32Array::from(vec![Some(50), None, Some(-3), Some(7)]), &filters).await;
}

#[tokio::test]
async fn float_bounds_say_nothing_of_nans_or_the_sign_of_zero() {
    const NAN: f64 = f64::NAN;
    let filters = ["x > 2", "x < 0", "x <> 1", "x = 0.0", "x <= -0.0", "x >= 0.0", "isnan(x)"];
    let of = |min: f64, max: f64| bounds(min.to_le_bytes(), max.to_le_bytes()).with(3, 0i64);
    for (rows, statistics, order) in [
        (vec![1.0, NAN, -NAN], of(1.0, 1.0), 1),
        (vec![1.0, NAN], of(1.0, 1.0).with(9, 1i64), 1),
        (vec![NAN, 1.0, 3.0], of(NAN, NAN), 1),
        (vec![-0.0, 1.0], of(0.0, 1.0).with(9, 0i64), 1),
        (vec![-1.0, 0.0], of(-1.0, -0.0).with(9, 0i64), 1),
        (vec![NAN, NAN], of(NAN, NAN).with(9, 2i64), 2),
    ] {
        let file = doubles(&rows).statistics(statistics).footer(fields![7 => orders(order)]);
        holds(&file, Float64Array::from(rows), &filters).await;
    }
    let no_nans = doubles(&[0.0, 1.0]).statistics(of(0.0, 1.0).with(9, 0i64));
    prunes(&no_nans, "x > 2", BY_STATISTICS).await;
}

/// The stock scan gets each of these wrong.
#[tokio::test]
async fn nans_and_negative_zeros_are_found() {
    let one = 1f64.to_le_bytes();
    let nan = doubles(&[1.0, f64::NAN]).statistics(bounds(one, one).with(3, 0i64));
    let zero = with_bloom(doubles(&[-0.0]), &[&(-0f64).to_le_bytes()]);
    for (file, sql, rows) in [
        (&nan, "SELECT x FROM t", &["1.0", "NaN"][..]),
        (&nan, "SELECT x FROM t WHERE x > 2", &["NaN"]),
        (&nan, "SELECT max(x) FROM t", &["NaN"]),
        (&zero, "SELECT x FROM t WHERE x = 0.0", &["-0.0"]),
    ] {
        for device in DEVICES {
            let scan = Scan::open(device, &file.bytes()).await.unwrap();
            let answer = scan.query(sql).await.unwrap();
            assert_eq!(answer.rows(), rows, "{sql} on {device}");
        }
    }
}

#[tokio::test]
async fn a_missing_null_count_is_unknown() {
    let payload = [prefixed(packed(1, [1, 0, 1])), ints([7, 7])].concat();
    let file = File::new(INT32, [Page::v1(3, PLAIN, payload)]).optional();
    holds_ints(&file.statistics(bounds(ints([7]), ints([7]))), [Some(7), None, Some(7)]).await;
}

#[tokio::test]
async fn bounds_need_an_order_that_suits_the_type() {
    let deprecated = |min: Vec<u8>, max: Vec<u8>| fields![1 => max, 2 => min];
    let signed = File::new(INT32, [Page::plain(1..3)]).statistics(deprecated(ints([1]), ints([2])));
    prunes(&File { unordered: true, ..signed }, "x = 7", BY_STATISTICS).await;

    // As signed bytes, the second byte of "aé" is below that of "ab".
    let (file, rows) = texts(&["aé", "ab", "b"]);
    let old = file.clone().statistics(deprecated("aé".into(), "b".into()));
    let new = file.statistics(bounds("aé", "b"));
    let unknown = new.clone().footer(fields![7 => orders(9)]);
    for file in [old, File { unordered: true, ..new }, unknown] {
        holds(&file, rows.clone(), &["x = 'ab'"]).await;
    }

    let unsigned =
        File::new(INT32, [Page::v1(3, PLAIN, ints([1, -1, 9]))]).element(fields![6 => 13]);
    for statistics in [deprecated(ints([-1]), ints([9])), bounds(ints([1]), ints([-1]))] {
        let file = unsigned.clone().statistics(statistics);
        holds(&file, UInt32Array::from(vec![1, u32::MAX, 9]), &["x = 1", "x > 9"]).await;
    }
}

#[tokio::test]
async fn string_bounds_may_be_truncated_or_empty() {
    let (file, rows) = texts(&["apple", "pear"]);
    for flags in [fields![], fields![7 => false, 8 => false]] {
        let file = file.clone().statistics(bounds("ap", "pf").merge(&flags));
        holds(&file, rows.clone(), &["x = 'ap'", "x > 'pe'", "x >= 'apple'"]).await;
    }
    let (file, rows) = texts(&["", "b"]);
    let file = file.statistics(bounds("", "b").with(7, true).with(8, true));
    holds(&file, rows, &["x = ''", "x < 'a'"]).await;
    prunes(&file, "x > 'b'", BY_STATISTICS).await;
}

#[tokio::test]
async fn bounds_of_numbers_may_be_marked_inexact() {
    let loose = bounds(ints([0]), ints([100])).with(3, 0i64);
    let file = File::new(INT32, [Page::plain(5..9)]);
    let file = file.statistics(loose.with(7, false).with(8, false));
    holds_ints(&file, 5..9).await;
    prunes(&file, "x > 100", BY_STATISTICS).await;
}

#[tokio::test]
async fn wrong_indexes_and_old_binary_statistics_are_dropped() {
    let page = |from| Page::v2(10, PLAIN, repeated(1, 10, 1), ints(from..from + 10));
    let indexed = |null_page: bool, [min, max]: [Vec<u8>; 2]| {
        let (min, max) = (list([min, ints([30])]), list([max, ints([39])]));
        let index = fields![1 => list([null_page, false]), 2 => min, 3 => max, 4 => 0];
        let column_index = Some(index.with(5, list([0i64, 0])));
        File { column_index, ..File::new(INT32, [page(0), page(30)]).optional() }
    };
    prunes(&indexed(false, [ints([0]), ints([9])]), "x = 20", "page_index_rows_pruned").await;
    holds_ints(&indexed(true, [Vec::new(), Vec::new()]), (0..10).chain(30..40)).await;

    let (file, rows) = texts(&["a", "z"]);
    let file = file.statistics(fields![1 => "m", 2 => "m", 3 => 0i64]);
    let file = file.footer(fields![6 => "parquet-mr version 1.7.0"]);
    holds(&File { unordered: true, ..file }, rows, &["x = 'z'"]).await;
}

#[tokio::test]
async fn bloom_filters_hash_the_physical_value() {
    let int8 = File::new(INT32, [Page::plain(-3..-2)]).element(fields![6 => 15]);
    let int8 = with_bloom(int8, &[&ints([-3])]);
    holds(&int8, Int8Array::from(vec![-3]), &["x = -3"]).await;
    prunes(&int8, "x = 3", BY_BLOOM).await;

    let stored = [0xff, 0xff, 0xfd];
    let decimal = File::new(FIXED_BYTES, [Page::v1(1, PLAIN, stored.into())]);
    let decimal = with_bloom(decimal.element(fields![2 => 3, 6 => 5, 7 => 0, 8 => 6]), &[&stored]);
    let rows = Decimal128Array::from(vec![-3]).with_precision_and_scale(6, 0).unwrap();
    holds(&decimal, rows, &["x = -3"]).await;
    prunes(&decimal, "x = 3", BY_BLOOM).await;

    for zero in [0f64, -0.0] {
        let file = with_bloom(doubles(&[zero]), &[&zero.to_le_bytes()]);
        holds(&file, Float64Array::from(vec![zero]), &["x = 0.0", "x = -0.0"]).await;
        prunes(&file, "x = 1.0", BY_BLOOM).await;
    }
}

#[tokio::test]
async fn bounds_do_not_survive_every_cast_or_negation() {
    for (rows, filter) in [
        ([-5, 0, 5], "CAST(x AS BOOLEAN) IS NOT DISTINCT FROM false"),
        ([i32::MIN, -7, -5], "-x < 1"),
    ] {
        let file = File::new(INT32, [Page::v1(3, PLAIN, ints(rows))]);
        let file = file.statistics(bounds(ints([rows[0]]), ints([rows[2]])).with(3, 0i64));
        holds(&file, Int32Array::from(rows.to_vec()), &[filter]).await;
    }
}

#[tokio::test]
async fn statistics_in_page_headers_stand_in_for_a_page_index() {
    use parquet::file::properties::WriterVersion::{PARQUET_1_0, PARQUET_2_0};

    use crate::common::{events, file_bytes, layout, query, register, session};

    for (version, device) in [PARQUET_1_0, PARQUET_2_0].into_iter().zip(DEVICES) {
        let properties = layout(20_000, 1000)
            .set_writer_version(version)
            .set_dictionary_enabled(false)
            .set_encoding(parquet::basic::Encoding::PLAIN)
            .set_write_page_header_statistics(true);
        // arrow-rs writes such statistics only beside a page index, so the footer is made anew.
        let indexed = file_bytes(&events(0..20_000), properties);
        let reader = parquet::file::metadata::ParquetMetaDataReader::new();
        let mut footer = reader.parse_and_finish(&indexed).unwrap().into_builder();
        for group in footer.take_row_groups() {
            let bare = group.columns().iter().map(|chunk| {
                let chunk = chunk.clone().into_builder().set_column_index_offset(None);
                chunk.set_offset_index_offset(None).build().unwrap()
            });
            let bare = bare.collect();
            footer = footer
                .add_row_group(group.into_builder().set_column_metadata(bare).build().unwrap());
        }
        let mut bytes = indexed.to_vec();
        parquet::file::metadata::ParquetMetaDataWriter::new(&mut bytes, &footer.build())
            .finish()
            .unwrap();
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("a.parquet"), bytes).unwrap();

        let ctx = session(device);
        register(&ctx, "t", folder.path()).await;
        let answer = query(&ctx, "SELECT id FROM t WHERE id IN (999, 1000, 19999)").await;
        assert_eq!(answer.sorted_rows(), ["1000", "19999", "999"]);
        assert_eq!(answer.metric("page_index_rows_pruned"), 17_000);
    }
}
