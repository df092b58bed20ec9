//! The scan and DataFusion's memory pool.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::execution::memory_pool::{
    GreedyMemoryPool, MemoryConsumer, MemoryPool, PeakRecordingPool,
};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::Device;
use futures::StreamExt;
use tempfile::TempDir;

use crate::common::*;
use crate::stores::Spy;

pub fn limited(device: Device, bytes: usize) -> (SessionContext, Arc<PeakRecordingPool>) {
    let pool = Arc::new(PeakRecordingPool::new(Arc::new(GreedyMemoryPool::new(bytes))));
    let runtime = RuntimeEnvBuilder::new().with_memory_pool(Arc::clone(&pool) as _);
    (session_with(device, config(), runtime.build_arc().unwrap()), pool)
}

/// 200,000 [`events`] in one row group, of which `id` and `v` are 3.2 MB decompressed.
fn one_row_group() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let properties = layout(1 << 20, 2000).set_dictionary_enabled(false);
    write_file(folder.path().join("a.parquet"), &events(0..200_000), properties);
    folder
}

#[tokio::test]
async fn passes_are_counted_and_shrink_to_fit() {
    let folder = one_row_group();
    for device in DEVICES {
        let mut passes = Vec::new();
        for (limit, peak) in [(1 << 30, 2 << 20..16 << 20), (2 << 20, 1..2 << 20)] {
            let (ctx, pool) = limited(device, limit);
            register(&ctx, "t", folder.path()).await;
            let answer = query(&ctx, "SELECT id, v FROM t").await;
            assert_eq!(answer.num_rows(), 200_000);
            assert!(peak.contains(&pool.peak_reserved()), "{device}: {}", pool.peak_reserved());
            assert_eq!(pool.reserved(), 0);
            passes.push(answer.metric("passes"));
        }
        assert!(passes[1] > 2 * passes[0], "{device}: {passes:?}");
    }
}

/// The stock scan reserves nothing, so a query that fits the pool with it must still fit.
#[tokio::test]
async fn the_scan_leaves_most_of_the_pool_to_other_operators() {
    let (folder, spy) = (one_row_group(), Spy::with_events(4, 50_000, 5000).await);
    for (device, is_remote) in [(Device::Cpu, false), (Device::Cpu, true), (Device::Gpu, false)] {
        let (ctx, pool) = limited(device, 6 << 20);
        match is_remote {
            true => spy.register(&ctx).await,
            false => register(&ctx, "t", folder.path()).await,
        }
        let scan = plan(&ctx, "SELECT id, v FROM t").await.unwrap();
        let mut streams = Vec::new();
        for partition in 0..scan.properties().partitioning.partition_count() {
            streams.push(scan.execute(partition, ctx.task_ctx()).unwrap());
            streams[partition].next().await.transpose().unwrap();
        }
        assert!((1..=2 << 20).contains(&pool.reserved()), "{device}: {}", pool.reserved());
    }
}

#[tokio::test]
async fn a_full_pool_slows_the_scan_and_a_tiny_one_is_an_error() {
    let folder = one_row_group();
    let (ctx, pool) = limited(Device::Cpu, 4 << 20);
    register(&ctx, "t", folder.path()).await;
    let other = MemoryConsumer::new("other").register(&ctx.runtime_env().memory_pool);
    other.grow(4 << 20);
    assert_eq!(query(&ctx, "SELECT id, v FROM t").await.num_rows(), 200_000);
    assert!(pool.peak_reserved() < 5 << 20);

    let (ctx, pool) = limited(Device::Cpu, 1000);
    register(&ctx, "t", folder.path()).await;
    let error = try_query(&ctx, "SELECT id, v FROM t").await.unwrap_err().to_string();
    assert!(error.contains("Resources exhausted") && error.contains("a.parquet"), "{error}");
    assert_eq!(pool.reserved(), 0);
}

#[tokio::test]
async fn a_slow_consumer_stops_the_reads() {
    let spy = Spy::with_events(1, 60_000, 1000).await;
    for device in DEVICES {
        let (ctx, pool) = limited(device, 1 << 30);
        spy.register(&ctx).await;
        let settings = "SET datafusion.execution.target_partitions = 1;
            SET hybrid_scan.prefetch_passes = 4;
            SET hybrid_scan.gpu_streams = 2; SET hybrid_scan.gpu_pass_bytes = 1";
        run(&ctx, settings).await;
        spy.take_log();
        let mut stream = ctx.sql("SELECT v FROM t").await.unwrap().execute_stream().await.unwrap();
        stream.next().await.unwrap().unwrap();
        tokio::time::sleep(Duration::from_millis(300)).await;
        assert!(spy.take_log().requests <= 5);
        assert!(pool.reserved() > 8000, "the pass that is being returned is counted");
        assert_eq!(stream.count().await, 59);
        assert_eq!(pool.reserved(), 0);
    }
}

/// A field of `/proc/self/status`, in bytes.
pub fn process_memory(field: &str) -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field))?;
    Some(line.split_whitespace().nth(1)?.parse::<usize>().ok()? << 10)
}

#[tokio::test]
#[ignore = "writes 2 GB; run it with --release"]
async fn a_2_gb_row_group_scans_under_512_mib() {
    const ROWS: i64 = 1 << 27;
    if let Some(path) = child_argument() {
        let (ctx, pool) = limited(Device::Cpu, 512 << 20);
        register(&ctx, "t", path).await;
        let answer = query(&ctx, "SELECT bit_xor(v), sum(id) FROM t WHERE v <> 0").await;
        let xor = (0..ROWS).fold(0, |xor, id| xor ^ noise(id));
        assert_eq!(answer.rows(), [format!("{xor} {}", ROWS * (ROWS - 1) / 2)]);
        let (reserved, resident) = (pool.peak_reserved(), process_memory("VmHWM"));
        eprintln!("peak bytes: {reserved} reserved, {resident:?} resident");
        return assert!(reserved.max(resident.unwrap_or(0)) <= 512 << 20);
    }
    let file = tempfile::Builder::new().suffix(".parquet").tempfile().unwrap();
    let batch = |start: i64| {
        let ids = start..start + (1 << 20);
        let v: ArrayRef = Arc::new(Int64Array::from_iter_values(ids.clone().map(noise)));
        RecordBatch::try_from_iter([("v", v), ("id", Arc::new(Int64Array::from_iter_values(ids)))])
            .unwrap()
    };
    let properties = layout(ROWS as usize, 20_000)
        .set_dictionary_enabled(false)
        .set_compression(parquet::basic::Compression::UNCOMPRESSED);
    let (schema, properties) = (batch(0).schema(), Some(properties.build()));
    let mut writer =
        parquet::arrow::ArrowWriter::try_new(file.as_file(), schema, properties).unwrap();
    (0..ROWS).step_by(1 << 20).for_each(|start| writer.write(&batch(start)).unwrap());
    assert_eq!(writer.close().unwrap().num_row_groups(), 1);
    let output = child(file.path().to_str().unwrap(), [("", ""); 0]);
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
}
