//! What the steps skip, and how large batches get.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringViewArray};
use arrow::datatypes::{DataType, Int64Type};
use datafusion::common::config::TableParquetOptions;
use datafusion_hybrid_scan::{Buffers, ChunkLimits, Columns, Device, ReadOptions, Rows};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;

use super::{bring, open, sample, steps};
use crate::common::{events, file_bytes, layout, noise};

#[test]
fn each_step_skips_what_only_it_can() {
    let file = sample();
    let reader = |filter: &str| steps(&file, true, ReadOptions::new().with_sql_filter(filter));
    let all = [0, 1, 2, 3];

    let by_value = reader(&format!("v = {}", noise(600)));
    assert_eq!(by_value.filter_row_groups_with_stats(&all).unwrap(), all);
    let blooms = bring(&file, by_value.bloom_filter_ranges(&all));
    assert_eq!(by_value.filter_row_groups_with_bloom_filters(&all, &blooms).unwrap(), [2]);

    let by_name = reader("s LIKE '%x%'");
    let pages = bring(&file, by_name.dictionary_page_ranges(&all));
    assert!(by_name.filter_row_groups_with_dictionary_pages(&all, &pages).unwrap().is_empty());

    let by_id = reader("id = 300");
    assert_eq!(by_id.filter_row_groups_with_stats(&all).unwrap(), [1]);
    let mask = by_id.row_mask_with_page_index_stats(&[1]).unwrap();
    assert_eq!(Vec::from_iter(mask.set_slices()), [(50, 100)]);
    let bytes =
        |ranges: Vec<std::ops::Range<u64>>| -> u64 { ranges.iter().map(|r| r.end - r.start).sum() };
    let pages = bytes(by_id.page_ranges(Columns::Payload, &[1], &mask).unwrap());
    assert!(pages < bytes(by_id.column_chunk_ranges(Columns::Payload, &[1]).unwrap()));

    let (middle, end) = (file.len() as u64 / 4, file.len() as u64);
    let halves = [0..middle, middle..end]
        .map(|half| by_id.filter_row_groups_with_byte_range(&all, half).unwrap());
    assert!(halves.iter().all(|half| !half.is_empty()) && halves.concat() == all);
}

#[test]
fn an_output_limit_bounds_batches() {
    let file = sample();
    let reader = steps(&file, true, ReadOptions::new().with_columns(["id", "v"]));
    let (buffers, mask) = (Buffers::from_file(file), reader.all_true_row_mask(&[0]).unwrap());
    for (bytes, rows) in [(0, 1), (1600, 100), (usize::MAX, 250)] {
        let limits = ChunkLimits { output_bytes: Some(bytes), pass_bytes: None };
        let chunks = reader.materialize_chunks(Columns::All, &[0], &buffers, &mask, limits);
        assert_eq!(chunks.unwrap().map(|batch| batch.unwrap().num_rows()).max(), Some(rows));
    }
}

#[test]
fn long_ranges_come_in_the_order_given() {
    let file = file_bytes(&events(0..60_000), layout(25_000, 5000));
    let reader = open(&file, ReadOptions::new().with_columns(["id"]));
    let ranges = vec![30_000..60_000, 0..0, 10..40_000];
    let batches = reader.blocking(Rows::Ranges(ranges.clone())).map(Result::unwrap);
    let ids =
        batches.flat_map(|batch| batch.column(0).as_primitive::<Int64Type>().values().to_vec());
    assert!(ids.map(|id| id as u64).eq(ranges.into_iter().flatten()));
}

#[test]
fn no_columns_still_count_rows() {
    let options = ReadOptions::new().with_columns([""; 0]).with_sql_filter("id < 500");
    let reader = open(&sample(), options);
    let count = |rows| reader.blocking(rows).map(|batch| batch.unwrap().num_rows()).sum::<usize>();
    assert_eq!(count(Rows::All), 500);
    assert_eq!(count(Rows::Indices(vec![7, 900, 7, 3])), 3);
    assert_eq!(count(Rows::Indices(vec![900, 800])), 0);
    assert_eq!(count(Rows::Indices(Vec::new())), 0);
}

#[test]
#[ignore = "needs 5 GiB of memory"]
fn batches_split_before_a_string_column_passes_2_gib() {
    const ROWS: usize = 2100;
    const LEN: usize = 1 << 20;
    let one = StringViewArray::from_iter_values(["x".repeat(LEN)]);
    let views = vec![one.views()[0]; ROWS].into();
    let text: ArrayRef = Arc::new(StringViewArray::new(views, one.data_buffers().to_vec(), None));
    let batch = RecordBatch::try_from_iter([("text", text)]).unwrap();
    let properties = layout(ROWS, ROWS).set_dictionary_page_size_limit(2 * LEN).build();
    let options =
        ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
    let mut writer =
        ArrowWriter::try_new_with_options(Vec::new(), batch.schema(), options).unwrap();
    writer.write(&batch).unwrap();

    let mut parquet = TableParquetOptions::default();
    parquet.global.schema_force_view_types = false;
    let options = ReadOptions::new().with_parquet_options(parquet).with_device(Device::Cpu);
    let reader = open(&writer.into_inner().unwrap().into(), options);
    assert_eq!(reader.schema().field(0).data_type(), &DataType::Utf8);
    for rows in [Rows::All, Rows::Indices(vec![5; ROWS])] {
        let bytes = |batch: RecordBatch| batch.column(0).as_string::<i32>().values().len();
        let sizes = Vec::from_iter(reader.blocking(rows).map(|batch| bytes(batch.unwrap())));
        assert!(sizes.len() > 1 && sizes.iter().sum::<usize>() == ROWS * LEN, "{sizes:?}");
    }
}
