//! What a query asks of the GPU.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::Device;
use datafusion_hybrid_scan::internals::decode::gpu::{GpuOptions, Gpus, set_pinned_result_limit};
use tempfile::TempDir;

use crate::common::*;
use crate::emulator::{Stats, emulator_env};

/// Settings under which even a small scan is many passes, and `auto` gives the GPU some.
pub const SMALL_PASSES: &str =
    "SET hybrid_scan.gpu_min_bytes = 0; SET hybrid_scan.gpu_pass_bytes = 1";

/// Waits until `auto` would use the GPU.
pub fn wait_for_trust() {
    let start = Instant::now();
    while Gpus::trusted(&GpuOptions::default()).is_none() {
        assert!(start.elapsed().as_secs() < 90, "the GPU did not pass its self-check");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Runs the calling test again on a fresh emulator with these `HSCAN_EMULATOR_*` settings.
pub fn on_emulator(argument: &str, settings: &[(&str, &str)]) -> Stats {
    let report = tempfile::NamedTempFile::new().unwrap();
    let mut variables = emulator_env();
    variables.push(("HSCAN_EMULATOR_STATS".into(), report.path().into()));
    for (name, value) in settings {
        variables.push((format!("HSCAN_EMULATOR_{name}").into(), OsString::from(value)));
    }
    child(argument, variables);
    Stats::read(report.path())
}

/// A session of one partition whose table `t` has `rows` [`events`], cut into so many files, row
/// groups a file and pages a row group.
pub async fn table(device: Device, rows: usize, cuts: [usize; 3]) -> (TempDir, SessionContext) {
    let (folder, [files, groups, pages]) = (tempfile::tempdir().unwrap(), cuts);
    let each = rows / files;
    for file in 0..files {
        let ids = (file * each) as i64..((file + 1) * each) as i64;
        let properties = layout(each / groups, each / groups / pages)
            .set_column_dictionary_enabled("id".into(), false)
            .set_column_dictionary_enabled("v".into(), false);
        write_file(folder.path().join(format!("{file:03}.parquet")), &events(ids), properties);
    }
    let ctx = session_with(device, config().with_target_partitions(1), Default::default());
    register(&ctx, "t", folder.path()).await;
    (folder, ctx)
}

const SELECTIVE: &str = "SELECT id, v FROM t WHERE k < 20 AND s <> 'name-3'";

#[tokio::test]
async fn syncs_and_launches_do_not_grow_with_pages_row_groups_or_files() {
    let mut launches = Vec::new();
    for cuts in [[1, 1, 4], [1, 1, 40], [1, 20, 2], [20, 1, 2]] {
        let (_folder, ctx) = table(Device::Gpu, 20_000, cuts).await;
        let answer = query(&ctx, SELECTIVE).await;
        assert_eq!(answer.num_rows(), 3600);
        assert_eq!(["passes", "gpu_syncs", "cpu_pages"].map(|name| answer.metric(name)), [1, 2, 0]);
        launches.push(answer.metric("gpu_launches"));

        let host_stage = query(&ctx, &format!("{SELECTIVE} AND (id + v) % 2 = 0")).await;
        assert_eq!(host_stage.metric("gpu_syncs"), 3, "{cuts:?}");
    }
    // A layout can add a stage, such as decompression, but no launches for each of its parts.
    assert!(launches.iter().all(|&count| count <= launches[0] + 2), "{launches:?}");
}

#[tokio::test]
async fn the_bus_carries_little_but_pages_and_results() {
    let (_folder, ctx) = table(Device::Gpu, 100_000, [1, 2, 5]).await;
    for sql in [SELECTIVE, "SELECT id, v FROM t WHERE id >= 65000 AND k < 50", "SELECT v FROM t"] {
        run(&ctx, "SET hybrid_scan.device = 'cpu'").await;
        let cpu = query(&ctx, sql).await;
        run(&ctx, "SET hybrid_scan.device = 'gpu'").await;
        let gpu = query(&ctx, sql).await;
        assert!(gpu.rows() == cpu.rows(), "{sql}");
        let (read, up) = (cpu.metric("bytes_scanned"), gpu.metric("bytes_to_device"));
        assert!((read / 2..read * 105 / 100 + 4096).contains(&up), "{sql}: {up} for {read}");
        let result = gpu.num_rows() * gpu.plan.schema().fields().len() * 8;
        let down = gpu.metric("bytes_from_device");
        assert!((result..result * 12 / 10 + 4096).contains(&down), "{sql}: {down} for {result}");
    }
}

#[tokio::test]
async fn the_driver_allocates_nothing_in_steady_state() {
    if let Some(runs) = child_argument() {
        let (_folder, ctx) = table(Device::Gpu, 20_000, [2, 2, 2]).await;
        for _ in 0..runs.parse().unwrap() {
            query(&ctx, SELECTIVE).await;
        }
        return;
    }
    let allocations = |stats: Stats| (stats.device_allocations, stats.pinned_allocations);
    let [few, many] = ["2", "8"].map(|runs| allocations(on_emulator(runs, &[])));
    assert!(few.0 > 0 && few.1 > 0);
    assert_eq!(few, many);
}

#[tokio::test]
async fn results_and_tables_may_be_far_larger_than_the_gpus_memory() {
    if child_argument().is_some() {
        set_pinned_result_limit(1 << 20);
        let (_folder, ctx) = table(Device::Gpu, 200_000, [1, 2, 50]).await;
        run(&ctx, "SET hybrid_scan.gpu_memory_limit = 2097152; SET hybrid_scan.gpu_streams = 2")
            .await;
        let answer = query(&ctx, &["SELECT id, v FROM t"; 4].join(" UNION ALL ")).await;
        let mut rows = answer.batches.iter().flat_map(|batch| {
            let [ids, values] = [0, 1].map(|column| batch.column(column).to_data());
            let pairs = ids.buffer::<i64>(0).iter().zip(values.buffer::<i64>(0));
            pairs.take(batch.num_rows()).map(|(id, v)| noise(*id) == *v).collect::<Vec<_>>()
        });
        assert!(rows.all(|is_intact| is_intact));
        return assert_eq!((answer.num_rows(), answer.metric("cpu_pages")), (800_000, 0));
    }
    let stats = on_emulator("", &[]);
    assert!(stats.bytes_to_device > 8 << 20, "{}", stats.bytes_to_device);
    assert!(stats.peak_device_bytes <= 2 << 20, "{}", stats.peak_device_bytes);
    assert!(stats.peak_pinned_bytes <= 8 << 20, "{}", stats.peak_pinned_bytes);
}

#[tokio::test]
async fn several_gpus_share_the_passes() {
    if let Some(devices) = child_argument() {
        let (_folder, ctx) = table(Device::Gpu, 20_000, [1, 10, 1]).await;
        run(&ctx, &format!("{SMALL_PASSES}; SET hybrid_scan.gpu_streams = 1")).await;
        run(&ctx, &format!("SET hybrid_scan.gpu_devices = '{devices}'")).await;
        assert_eq!(query(&ctx, SELECTIVE).await.num_rows(), 3600);
        run(&ctx, "SET hybrid_scan.gpu_devices = '2'").await;
        let error = try_query(&ctx, SELECTIVE).await.unwrap_err().to_string();
        return assert!(error.contains("no device 2"), "{error}");
    }
    let [one, both] = ["1", ""].map(|devices| on_emulator(devices, &[("DEVICES", "2")]));
    assert_eq!([&one, &both].map(|stats| stats.calls("cuDevicePrimaryCtxRetain")), [1, 2]);
    assert_eq!([&one, &both].map(|stats| stats.calls("cuStreamCreate")), [2, 4]);
}

#[tokio::test]
async fn auto_uses_both_devices_and_keeps_the_order() {
    let (_folder, ctx) = table(Device::Auto, 40_000, [4, 10, 2]).await;
    run(&ctx, &format!("{SMALL_PASSES}; SET hybrid_scan.gpu_streams = 2")).await;
    if child_argument().is_none() {
        return drop(on_emulator("", &[]));
    }
    wait_for_trust();
    let expected = (0..40_000).filter(|id| id * 37 % 100 < 20).map(|id| id.to_string());
    // The first passes of a scan with a limit stay on the CPU.
    let answer = query(&ctx, "SELECT id FROM t LIMIT 39999").await;
    assert!(answer.metric("gpu_pages") > 0 && answer.metric("cpu_pages") > 0);
    assert!(answer.rows().into_iter().eq((0..39_999).map(|id| id.to_string())));
    let answer = query(&ctx, "SELECT id FROM t WHERE k < 20").await;
    assert!(answer.metric("gpu_pages") > 0 && answer.rows().into_iter().eq(expected));

    run(&ctx, "SET datafusion.execution.target_partitions = 4").await;
    let answer = query(&ctx, "SELECT count(*), sum(id) FROM t WHERE k <> 100 - id % 2").await;
    assert_eq!(answer.rows(), ["39600 791989200"]);
    assert!(answer.metric("gpu_pages") > 0 && answer.metric("cpu_pages") > 0);
}

#[tokio::test]
async fn a_small_scan_never_starts_cuda() {
    if let Some(least) = child_argument() {
        let (_folder, ctx) = table(Device::Auto, 20_000, [2, 2, 2]).await;
        run(&ctx, "SET hybrid_scan.gpu_start_delay_ms = 0").await;
        if !least.is_empty() {
            run(&ctx, &format!("SET hybrid_scan.gpu_min_bytes = {least}")).await;
        }
        assert_eq!(query(&ctx, SELECTIVE).await.num_rows(), 3600);
        // CUDA would start in the background. Asking for the version makes the emulator report.
        std::thread::sleep(Duration::from_millis(500));
        // SAFETY: the pointer is to a live integer.
        let _ = unsafe { cudarc::driver::sys::cuDriverGetVersion(&mut 0) };
        return;
    }
    assert_eq!(on_emulator("", &[]).calls("cuInit"), 0);
    assert_eq!(on_emulator("1000", &[]).calls("cuInit"), 1);
}
