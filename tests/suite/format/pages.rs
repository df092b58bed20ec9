//! How pages are laid out.

use std::io::Write;

use arrow::array::{Int32Array, ListArray};
use arrow::datatypes::Int32Type;

use super::build::*;
use super::thrift::{Struct, Value, fields, list};
use super::{holds, holds_ints};

/// Levels and values of 40 rows, of which every third is null, and those rows.
fn with_nulls() -> (Vec<u8>, Vec<u8>, Vec<Option<i32>>) {
    let rows = Vec::from_iter((0..40).map(|row| (row % 3 > 0).then_some(row)));
    let levels = packed(1, rows.iter().map(|row| row.is_some().into()));
    (levels, ints(rows.iter().flatten().copied()), rows)
}

#[tokio::test]
async fn v1_levels_are_compressed_and_v2_levels_are_not() {
    let (levels, values, rows) = with_nulls();
    let v1 = Page::v1(40, PLAIN, [prefixed(&levels), values.clone()].concat());
    let file = File::new(INT32, [v1, Page::v2(40, PLAIN, levels, values)]).optional();
    holds_ints(&file.codec(SNAPPY), rows.repeat(2)).await;
}

#[tokio::test]
async fn compression_is_turned_off_page_by_page() {
    let page = |from| Page::v2(20, PLAIN, Vec::new(), ints(from..from + 20));
    let flagged =
        |from, compressed: bool| page(from).header(fields![8 => fields![7 => compressed]]);
    let pages = [page(0), flagged(20, false).stored(ints(20..40)), flagged(40, true)];
    holds_ints(&File::new(INT32, pages).codec(ZSTD), 0..60).await;
}

/// Arrow C++ before 3.0 compressed every V2 page, and said of each that it had not.
#[tokio::test]
async fn a_page_marked_uncompressed_may_be_compressed() {
    let values = || (0..200).map(|row| row / 50);
    let page = Page::v2(200, PLAIN, Vec::new(), ints(values()));
    let file = File::new(INT32, [page.header(fields![8 => fields![7 => false]])]);
    for codec in [SNAPPY, ZSTD, GZIP] {
        holds_ints(&file.clone().codec(codec), values()).await;
    }
}

#[tokio::test]
async fn an_offset_index_that_leaves_the_headers_out_of_page_sizes_is_ignored() {
    let pages = [Page::plain(0..30), Page::plain(30..60), Page::plain(60..90)];
    let (min, max) = (list([0, 30, 60].map(|v| ints([v]))), list([29, 59, 89].map(|v| ints([v]))));
    let column_index = Some(fields![1 => list([false; 3]), 2 => min, 3 => max, 4 => 0]);
    for size_error in [-17, -1, 5] {
        let file = File::new(INT32, pages.clone());
        holds_ints(&File { column_index: column_index.clone(), size_error, ..file }, 0..90).await;
    }
}

#[tokio::test]
async fn a_chunk_turns_from_codes_to_plain() {
    let codes = Page::codes(4, 2, packed(2, 0..4));
    let pages = [Page::dictionary(4, ints(0..4)), codes, Page::plain(4..50)];
    holds_ints(&File::new(INT32, pages), 0..50).await;
}

#[tokio::test]
async fn the_first_header_tells_whether_there_is_a_dictionary() {
    let pages = [Page::dictionary(32, ints(0..32)), Page::codes(32, 5, packed(5, 0..32))];
    for offset in [Value::Absent, Value::I64(0), Value::I64(4)] {
        let offsets = fields![9 => 4i64, 11 => offset];
        holds_ints(&File::new(INT32, pages.clone()).chunk(offsets.clone()), 0..32).await;
        holds_ints(&File::new(INT32, [Page::plain(0..32)]).chunk(offsets), 0..32).await;
    }
}

#[tokio::test]
async fn empty_dictionaries_and_payloads_are_not_decompressed() {
    for codec in [SNAPPY, ZSTD] {
        let dictionary = Page::dictionary(0, Vec::new()).stored(Vec::new());
        let nulls = Page::v2(30, CODES, repeated(1, 30, 0), Vec::new()).stored(Vec::new());
        let file = File::new(INT32, [dictionary, nulls]).optional().codec(codec);
        holds_ints(&file, [None; 30]).await;
    }
}

#[tokio::test]
async fn pages_of_one_row_or_a_whole_chunk_and_long_headers() {
    let single = Vec::from_iter((0..70).map(|row| Page::plain(row..row + 1)));
    holds_ints(&File::new(INT32, single), 0..70).await;

    let statistics = fields![5 => fields![5 => fields![5 => vec![0xff; 20_000]]]];
    let file = File::new(INT32, [Page::plain(0..122_880).header(statistics)]).codec(SNAPPY);
    for device in crate::common::DEVICES {
        let scan = super::Scan::open(device, &file.bytes()).await.unwrap();
        let some = scan.query("SELECT x FROM t WHERE id = 122879").await.unwrap();
        assert_eq!(some.rows(), ["122879"]);
        assert_eq!(scan.query("SELECT sum(x) FROM t").await.unwrap().rows(), ["7549685760"]);
    }
}

#[tokio::test]
async fn empty_files() {
    let no_rows = File::new(INT32, []);
    let no_row_group = no_rows.clone().footer(fields![4 => list(Vec::<Struct>::new())]);
    for file in [no_rows, no_row_group] {
        holds(&file, Int32Array::new_null(0), &["x = 7"]).await;
    }
}

#[tokio::test]
async fn the_checksum_covers_the_stored_body_and_its_levels() {
    let (levels, values, rows) = with_nulls();
    let mut crc = flate2::Crc::new();
    crc.update(&[levels.clone(), compress(SNAPPY, &values)].concat());
    let page = Page::v2(40, PLAIN, levels, values).header(fields![4 => crc.sum() as i32]);
    holds_ints(&File::new(INT32, [page]).optional().codec(SNAPPY), rows).await;
}

#[tokio::test]
async fn every_framing_of_lz4_gzip_and_zstd() {
    let plain = ints((0..600).map(|row| row / 9));
    let in_parts = |part: &dyn Fn(&[u8]) -> Vec<u8>| plain.chunks(1001).flat_map(part).collect();
    let hadoop = |part: &[u8]| {
        let block = compress(LZ4_RAW, part);
        let lengths = [part.len(), block.len()].map(|len| (len as u32).to_be_bytes());
        [lengths.concat(), block].concat()
    };
    // A block that did not fit the compressor's buffer is several chunks.
    let chunk = |part: &[u8]| {
        let block = compress(LZ4_RAW, part);
        [&(block.len() as u32).to_be_bytes()[..], &block].concat()
    };
    let one_block = [(plain.len() as u32).to_be_bytes().to_vec(), in_parts(&chunk)].concat();
    let mut frame = lz4_flex::frame::FrameEncoder::new(Vec::new());
    frame.write_all(&plain).unwrap();
    for (codec, stored) in [
        (LZ4, in_parts(&hadoop)),
        (LZ4, one_block),
        (LZ4, frame.finish().unwrap()),
        (LZ4, compress(LZ4_RAW, &plain)),
        (GZIP, in_parts(&|part| compress(GZIP, part))),
        (ZSTD, in_parts(&|part| compress(ZSTD, part))),
        // A stream does not know its content size.
        (ZSTD, in_parts(&|part| zstd::stream::encode_all(part, 1).unwrap())),
    ] {
        let page = Page::v1(600, PLAIN, plain.clone()).stored(stored);
        holds_ints(&File::new(INT32, [page]).codec(codec), (0..600).map(|row| row / 9)).await;
    }
}

#[tokio::test]
async fn a_list_page_holds_millions_of_values() {
    const VALUES: u64 = 1_100_000;
    let starts = [packed(1, [0, 1, 1, 1, 1, 1, 1, 1]), repeated(1, VALUES - 8, 1)].concat();
    let levels = [prefixed(starts), prefixed(repeated(1, VALUES, 1))].concat();
    let page = Page::v1(VALUES as i32, PLAIN, [levels, vec![0; VALUES as usize / 8]].concat());
    let file = File::new(BOOLEAN, [page]).list(1).codec(SNAPPY).bytes();
    let scan = super::Scan::open(datafusion_hybrid_scan::Device::Cpu, &file).await.unwrap();
    assert_eq!(scan.query("SELECT cardinality(x) FROM t").await.unwrap().rows(), ["1100000"]);
}

#[tokio::test]
async fn list_rows_span_pages() {
    // Rows of five values, in pages of three.
    let page = |from: i32| {
        let starts = packed(1, (from..from + 3).map(|value| (value % 5 > 0).into()));
        let levels = [prefixed(starts), prefixed(repeated(1, 3, 1))].concat();
        Page::v1(3, PLAIN, [levels, ints(from..from + 3)].concat())
    };
    let file = File::new(INT32, Vec::from_iter((0..60).step_by(3).map(page))).list(12);
    let rows = (0..12).map(|row| Some((row * 5..row * 5 + 5).map(Some)));
    let rows = ListArray::from_iter_primitive::<Int32Type, _, _>(rows);
    holds(&file, rows, &["id = 11", "x[5] = 24"]).await;
}
