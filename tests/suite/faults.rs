//! A GPU that fails.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::Device;
use datafusion_hybrid_scan::internals::decode::gpu::{GpuOptions, Gpus};
use tokio::runtime::{Builder, Runtime};

use crate::common::*;
use crate::pipeline::{SMALL_PASSES, on_emulator, table, wait_for_trust};

const OUT_OF_MEMORY: &str = "2";
const LAUNCH_FAILURE: &str = "719";
const LOST: &str = "999:sticky";

/// The driver calls of a start and a scan.
const CALLS: [&str; 19] = [
    "cuInit",
    "cuDriverGetVersion",
    "cuDeviceGetCount",
    "cuDeviceGet",
    "cuDeviceGetAttribute",
    "cuDeviceGetName",
    "cuDeviceTotalMem",
    "cuDevicePrimaryCtxRetain",
    "cuMemGetInfo",
    "cuModuleLoadData",
    "cuStreamCreate",
    "cuMemAlloc",
    "cuMemHostAlloc",
    "cuStreamWaitEvent",
    "cuMemcpyHtoDAsync",
    "cuMemcpyDtoHAsync",
    "cuLaunchKernel",
    "cuEventRecord",
    "cuEventSynchronize",
];

/// Keeps what the crate logs.
struct Logger(Mutex<Vec<String>>);

static LOGGER: Logger = Logger(Mutex::new(Vec::new()));

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("datafusion_hybrid_scan")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            self.0.lock().unwrap().push(record.args().to_string());
        }
    }

    fn flush(&self) {}
}

const SQL: &str = "SELECT id, s FROM t WHERE k < 5";
const ROWS: usize = 600;

fn expected() -> Vec<String> {
    let ids = (0..ROWS).filter(|id| id * 37 % 100 < 5);
    ids.map(|id| format!("{id} name-{}", id % 10)).collect()
}

/// The number of each of `CALLS` that a child makes if none fails.
fn count_calls(argument: &str) -> [u64; CALLS.len()] {
    let stats = on_emulator(argument, &[]);
    CALLS.map(|name| stats.calls(name))
}

/// Runs a child for each fault, two at a time, and takes the kinds of failure in turn. With
/// `HSCAN_TEST_ALL_FAULTS` set, each call fails in every way.
fn fail_each(calls: impl Iterator<Item = (&'static str, u64)>) {
    let kinds = [OUT_OF_MEMORY, LAUNCH_FAILURE, LOST];
    let each = if std::env::var_os("HSCAN_TEST_ALL_FAULTS").is_some() { kinds.len() } else { 1 };
    let mut faults = Vec::new();
    for (index, (name, nth)) in calls.enumerate() {
        let kinds = kinds.iter().cycle().skip(index).take(each);
        faults.extend(kinds.map(|kind| format!("{name}:{nth}:{kind}")));
    }
    assert!(faults.len() > 10);
    let test = std::thread::current().name().unwrap().to_owned();
    std::thread::scope(|scope| {
        for faults in faults.chunks(faults.len().div_ceil(2)) {
            let work = move || {
                faults.iter().for_each(|fault| drop(on_emulator(fault, &[("FAIL", fault)])))
            };
            std::thread::Builder::new().name(test.clone()).spawn_scoped(scope, work).unwrap();
        }
    });
}

#[tokio::test]
async fn gpu_reports_each_failed_call() {
    let Some(fault) = child_argument() else {
        let counts = CALLS.into_iter().zip(count_calls(""));
        return fail_each(counts.flat_map(|(name, count)| (1..=count).map(move |nth| (name, nth))));
    };
    let (_folder, ctx) = table(Device::Gpu, ROWS, [1, 2, 1]).await;
    match try_query(&ctx, SQL).await {
        // A failed allocation may be tried again, smaller.
        Ok(answer)
            if fault.is_empty() || fault.starts_with("cuMemAlloc") && fault.ends_with(":2") =>
        {
            assert_eq!(answer.rows(), expected());
        }
        Ok(_) => panic!("the failure went unreported"),
        Err(error) => assert!(!fault.is_empty() && error.to_string().contains("GPU"), "{error}"),
    }
    assert_eq!(ctx.runtime_env().memory_pool.reserved(), 0);
    run(&ctx, "SET hybrid_scan.device = 'cpu'").await;
    assert_eq!(query(&ctx, SQL).await.rows(), expected());
}

#[tokio::test]
async fn auto_survives_each_failed_call_and_logs_once() {
    let Some(fault) = child_argument() else {
        // The start's calls are many and end alike, so only the first of each kind fails.
        let counts = CALLS.into_iter().zip(count_calls("start").into_iter().zip(count_calls("")));
        return fail_each(counts.flat_map(|(name, (start, all))| {
            (1..=start.min(1)).chain(start + 1..=all).map(move |nth| (name, nth))
        }));
    };
    log::set_logger(&LOGGER).unwrap();
    log::set_max_level(log::LevelFilter::Info);
    let (_folder, ctx) = table(Device::Auto, ROWS, [1, 2, 1]).await;
    run(&ctx, SMALL_PASSES).await;
    let start = Instant::now();
    while Gpus::trusted(&GpuOptions::default()).is_none() && LOGGER.0.lock().unwrap().is_empty() {
        assert!(start.elapsed().as_secs() < 90, "the start neither ended nor failed");
        std::thread::sleep(Duration::from_millis(5));
    }
    if fault == "start" {
        return;
    }
    let answer = query(&ctx, SQL).await;
    assert_eq!(answer.rows(), expected());
    if fault.is_empty() {
        return assert_eq!(answer.metric("cpu_pages"), 0);
    }
    assert_eq!(query(&ctx, SQL).await.rows(), expected());
    assert_eq!(ctx.runtime_env().memory_pool.reserved(), 0);
    // A lack of memory can pass without a pass failing.
    let (logged, least) = (LOGGER.0.lock().unwrap(), usize::from(!fault.ends_with(":2")));
    assert!((least..=1).contains(&logged.len()), "{logged:?}");
}

#[tokio::test]
async fn a_failed_fold_adds_nothing_and_runs_again_on_the_cpu() {
    let Some(fault) = child_argument() else {
        let [start, all] =
            ["start", ""].map(|own| on_emulator(own, &[]).calls("cuEventSynchronize"));
        assert!(all > start + 2);
        for fault in
            (start + 1..=all).map(|nth| format!("cuEventSynchronize:{nth}:{LAUNCH_FAILURE}"))
        {
            on_emulator(&fault, &[("FAIL", &fault)]);
        }
        return;
    };
    let (_folder, ctx) = table(Device::Auto, ROWS, [1, 2, 1]).await;
    run(&ctx, SMALL_PASSES).await;
    wait_for_trust();
    if fault != "start" {
        let answer = query(&ctx, "SELECT count(*), sum(id + 1) FROM t WHERE k < 99").await;
        let ids = || (0..ROWS).filter(|id| id * 37 % 100 < 99);
        assert_eq!(
            answer.rows(),
            [format!("{} {}", ids().count(), ids().map(|id| id + 1).sum::<usize>())]
        );
        assert_eq!(answer.metric("passes_rerun_on_cpu") > 0, !fault.is_empty());
    }
}

#[tokio::test]
async fn without_a_device_auto_uses_the_cpu_and_gpu_is_an_error() {
    if child_argument().is_none() {
        return drop(on_emulator("", &[("DEVICES", "0")]));
    }
    let (_folder, ctx) = table(Device::Gpu, ROWS, [1, 2, 1]).await;
    assert!(try_query(&ctx, SQL).await.unwrap_err().to_string().contains("GPU"));
    run(&ctx, &format!("{SMALL_PASSES}; SET hybrid_scan.device = 'auto'")).await;
    assert_eq!(query(&ctx, SQL).await.rows(), expected());
}

unsafe extern "C" {
    fn fork() -> i32;
    fn waitpid(process: i32, status: *mut i32, options: i32) -> i32;
    fn alarm(seconds: u32) -> u32;
    fn _exit(status: i32) -> !;
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

async fn gpu_pages(ctx: &SessionContext) -> usize {
    let answer = query(ctx, SQL).await;
    assert_eq!(answer.rows(), expected());
    answer.metric("gpu_pages")
}

#[test]
fn a_forked_child_uses_the_cpu() {
    if child_argument().is_none() {
        return drop(on_emulator("", &[]));
    }
    let (_folder, ctx) = runtime().block_on(table(Device::Auto, ROWS, [1, 2, 1]));
    wait_for_trust();
    runtime().block_on(run(&ctx, SMALL_PASSES));
    assert!(runtime().block_on(gpu_pages(&ctx)) > 0);
    let in_fork = std::panic::AssertUnwindSafe(|| {
        runtime().block_on(async {
            assert_eq!(gpu_pages(&ctx).await, 0);
            run(&ctx, "SET hybrid_scan.device = 'gpu'").await;
            assert!(try_query(&ctx, SQL).await.unwrap_err().to_string().contains("forked"));
        })
    });
    // Lets the passes' threads go idle, so that none holds a lock at the fork.
    std::thread::sleep(Duration::from_millis(200));
    let mut status = -1;
    // SAFETY: the fork never returns into the harness, and `status` outlives the wait.
    unsafe {
        match fork() {
            0 => {
                alarm(60);
                _exit(std::panic::catch_unwind(in_fork).is_err().into())
            }
            process => waitpid(process, &mut status, 0),
        }
    };
    assert_eq!(status, 0);
    assert!(runtime().block_on(gpu_pages(&ctx)) > 0);
}
