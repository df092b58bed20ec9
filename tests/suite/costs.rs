//! Inputs on which requests, memory or descriptors could outgrow the job.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, Int64Array, ListArray, RecordBatch};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field};
use datafusion_hybrid_scan::Device;
use object_store::ObjectStoreExt;
use parquet::file::properties::{EnabledStatistics, WriterPropertiesBuilder};

use crate::common::*;
use crate::memory::{limited, process_memory};
use crate::stores::Spy;

/// As pyarrow writes by default: no page index.
fn unindexed(group_rows: usize, page_rows: usize) -> WriterPropertiesBuilder {
    layout(group_rows, page_rows)
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true)
}

fn lists(rows: usize) -> ArrayRef {
    let values = Int32Array::from_iter_values((0..rows as i64).map(|row| noise(row) as i32));
    let element = Arc::new(Field::new_list_field(DataType::Int32, false));
    let offsets = OffsetBuffer::from_lengths(vec![1; rows]);
    Arc::new(ListArray::new(element, offsets, Arc::new(values), None))
}

async fn spy_of(batch: &RecordBatch, properties: WriterPropertiesBuilder) -> Arc<Spy> {
    let spy = Spy::with_events(0, 0, 1).await;
    spy.put(&"t/a.parquet".into(), file_bytes(batch, properties).into()).await.unwrap();
    spy
}

#[tokio::test]
async fn a_memory_limit_does_not_multiply_requests() {
    let spy = spy_of(&events(0..200_000), unindexed(100_000, 2000)).await;
    let (ctx, _) = limited(Device::Cpu, 4 << 20);
    spy.register(&ctx).await;
    spy.take_log();
    assert_eq!(query(&ctx, "SELECT id, v FROM t").await.num_rows(), 200_000);
    assert!(spy.take_log().requests <= 4);
}

#[tokio::test]
async fn a_bloom_filter_is_fetched_once_for_all_terms() {
    let properties = layout(5000, 5000).set_bloom_filter_fpp(1e-6);
    let (spy, ctx) = (spy_of(&events(0..10_000), properties).await, session(Device::Cpu));
    spy.register(&ctx).await;
    spy.take_log();
    let pairs = (0..100).map(|n| format!("(k = {n} AND v = {})", noise(n + 20_000)));
    let sql = format!("SELECT id FROM t WHERE {}", Vec::from_iter(pairs).join(" OR "));
    let answer = query(&ctx, &sql).await;
    assert_eq!((answer.num_rows(), answer.metric("row_groups_pruned_bloom_filter")), (0, 2));
    assert!(spy.take_log().requests <= 4);
}

#[tokio::test]
async fn a_chunk_that_cannot_be_cut_is_read_once_under_any_limit() {
    let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values((0..300_000).map(noise)));
    let one_page = unindexed(1 << 20, 1 << 20).set_data_page_size_limit(1 << 30);
    for (column, properties) in [(lists(300_000), unindexed(1 << 20, 2000)), (numbers, one_page)] {
        let file = tempfile::Builder::new().suffix(".parquet").tempfile().unwrap();
        write_file(&file, &RecordBatch::try_from_iter([("x", column)]).unwrap(), properties);
        let (ctx, _) = limited(Device::Cpu, 1 << 20);
        register(&ctx, "t", &file).await;
        let answer = query(&ctx, "SELECT x FROM t").await;
        let size = file.as_file().metadata().unwrap().len() as usize;
        assert_eq!(answer.num_rows(), 300_000);
        assert!(answer.metric("bytes_scanned") < size * 11 / 10);
    }
}

#[tokio::test]
async fn tiny_pages_are_found_in_few_reads_and_only_as_far_as_a_limit_needs() {
    let (folder, ctx) = (tempfile::tempdir().unwrap(), session(Device::Cpu));
    write_file(folder.path().join("a.parquet"), &events(0..200_000), unindexed(1 << 20, 10));
    register(&ctx, "t", folder.path()).await;
    let first = query(&ctx, "SELECT v FROM t LIMIT 25").await;
    assert!(first.rows().into_iter().eq((0..25).map(|id| noise(id).to_string())));
    assert!(first.metric("bytes_scanned") < 300_000);
    run(&ctx, "SET hybrid_scan.pass_bytes = 1000000").await;
    let all = query(&ctx, "SELECT sum(id) FROM t").await;
    assert_eq!(all.rows(), ["19999900000"]);
    assert!(all.metric("requests") < 30, "{}", all.metric("requests"));
}

#[tokio::test]
async fn memory_grows_with_the_columns_and_not_their_square() {
    if child_argument().is_none() {
        return drop(child("", [("", ""); 0]));
    }
    let (folder, ctx) = (tempfile::tempdir().unwrap(), session(Device::Cpu));
    let columns = (0..3000).map(|index| (format!("c{index}"), lists(5)));
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    write_file(folder.path().join("a.parquet"), &batch, unindexed(5, 5));
    register(&ctx, "t", folder.path()).await;
    let scan = plan(&ctx, "SELECT * FROM t").await.unwrap();
    let before = process_memory("VmHWM").unwrap();
    assert_eq!(execute(&ctx, scan).await.unwrap().num_rows(), 5);
    assert!(process_memory("VmHWM").unwrap() - before < 100 << 20);
}

#[tokio::test]
async fn many_partitions_need_few_descriptors() {
    if child_argument().is_none() {
        return drop(child("", [("", ""); 0]));
    }
    // SAFETY: the pointer is to a live value, and this process runs no other test.
    unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: 64, rlim_max: 64 }) };
    let (folder, ctx) = (tempfile::tempdir().unwrap(), session(Device::Cpu));
    for file in 0..300 {
        write_file(folder.path().join(format!("{file}.parquet")), &events(0..20), layout(10, 10));
    }
    run(&ctx, "SET datafusion.execution.target_partitions = 128").await;
    register(&ctx, "t", folder.path()).await;
    assert_eq!(query(&ctx, "SELECT sum(id) FROM t").await.rows(), ["57000"]);
}
