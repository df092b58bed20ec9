//! Cancellation and concurrency. Each test has a process of its own, to see all memory come back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::execution::memory_pool::MemoryPool;
use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::Device;
use datafusion_hybrid_scan::internals::decode::gpu::{GpuOptions, Gpus};
use futures::{FutureExt, StreamExt};
use tokio::runtime::{Builder, Handle};

use crate::common::*;
use crate::emulator::gpu_env;
use crate::memory::{limited, process_memory};
use crate::pipeline::{SMALL_PASSES, wait_for_trust};
use crate::stores::Spy;

/// Waits for the work that was under way when its query was dropped.
async fn assert_all_is_freed(pool: &dyn MemoryPool, spy: &Spy) {
    let (gpus, start) = (Gpus::require(&GpuOptions::default()).await.unwrap(), Instant::now());
    loop {
        let tasks = Handle::current().metrics().num_alive_tasks();
        let held = [pool.reserved(), gpus.memory_in_use(), spy.log.lock().in_flight, tasks];
        if held == [0; 4] {
            return;
        }
        assert!(start.elapsed().as_secs() < 60, "pool, device, requests and tasks: {held:?}");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

#[tokio::test]
async fn a_stream_dropped_at_any_point_frees_everything() {
    if child_argument().is_none() {
        return drop(child("", gpu_env()));
    }
    let spy = Spy::with_events(2, 3000, 1000).await;
    for device in DEVICES {
        let (ctx, pool) = limited(device, 1 << 30);
        spy.register(&ctx).await;
        run(&ctx, SMALL_PASSES).await;
        run(&ctx, "SET datafusion.execution.target_partitions = 1").await;
        for polls in 0.. {
            let scan = plan(&ctx, "SELECT v, s FROM t WHERE k < 50").await.unwrap();
            let (mut stream, mut left) = (scan.execute(0, ctx.task_ctx()).unwrap(), polls);
            let ended = std::future::poll_fn(|cx| {
                while left > 0 {
                    left -= 1;
                    if std::task::ready!(stream.poll_next_unpin(cx)).transpose().unwrap().is_none()
                    {
                        return true.into();
                    }
                }
                false.into()
            });
            let ended = ended.await;
            drop(stream);
            assert_all_is_freed(&*pool, &spy).await;
            if ended {
                assert!(polls > 6);
                break;
            }
        }
    }
}

/// Runs random queries until `end`, cancelling half of them. Returns how many finished.
async fn client(sessions: Arc<[SessionContext]>, seed: u64, end: Instant) -> usize {
    let (mut random, mut finished) = (fastrand::Rng::with_seed(seed), 0);
    loop {
        let (table, k) = (["t", "local"][random.usize(..2)], random.i64(..100).rem_euclid(100));
        let ids = || (0..4000).filter(|id| id * 37 % 100 == k);
        let (sql, expected) = match random.u8(..3) {
            0 => (format!("SELECT sum(id) FROM {table} WHERE k = {k}"), ids().sum()),
            1 => (
                format!("SELECT v FROM {table} WHERE k = {k} ORDER BY v LIMIT 1"),
                ids().map(noise).min().unwrap(),
            ),
            _ => (
                format!("SELECT max(a.v) FROM t a JOIN local b ON a.id = b.id WHERE b.k = {k}"),
                ids().map(noise).max().unwrap(),
            ),
        };
        let mut answer = query(&sessions[random.usize(..sessions.len())], &sql).boxed();
        // Counting polls cancels at every stage, however slow the machine is.
        let mut polls = if random.bool() { usize::MAX } else { random.usize(1..12) };
        let answer = std::future::poll_fn(|cx| {
            polls -= 1;
            if polls == 0 { None.into() } else { answer.poll_unpin(cx).map(Some) }
        });
        if let Some(answer) = answer.await {
            assert_eq!(answer.rows(), [expected.to_string()], "{sql}");
            finished += 1;
        }
        if Instant::now() > end {
            return finished;
        }
    }
}

/// `HSCAN_TEST_LOAD_SECONDS` says for how long.
fn run_64_clients(mut runtime: Builder) {
    if child_argument().is_none() {
        return eprint!("{}", String::from_utf8_lossy(&child("", gpu_env()).stderr));
    }
    let seconds =
        std::env::var("HSCAN_TEST_LOAD_SECONDS").map_or(3.0, |text| text.parse().unwrap());
    runtime.enable_all().build().unwrap().block_on(async {
        let (folder, spy) = (tempfile::tempdir().unwrap(), Spy::with_events(2, 2000, 1000).await);
        write_file(folder.path().join("a.parquet"), &events(0..4000), layout(1000, 250));
        let (first, pool) = limited(Device::Auto, 1 << 30);
        let mut sessions = Vec::new();
        for device in [Device::Auto, Device::Cpu, Device::Gpu] {
            let ctx = session_with(device, config(), first.runtime_env());
            spy.register(&ctx).await;
            register(&ctx, "local", folder.path()).await;
            run(&ctx, SMALL_PASSES).await;
            sessions.push(ctx);
        }
        wait_for_trust();
        let (sessions, mut resident, mut finished) = (Arc::from(sessions), Vec::new(), 0);
        for round in 0..3u64 {
            let length = Duration::from_secs_f64(seconds / 3.0);
            let end = Instant::now() + length;
            let start = |seed| tokio::spawn(client(Arc::clone(&sessions), round * 64 + seed, end));
            let clients = futures::future::try_join_all((0..64).map(start));
            let counts = tokio::time::timeout(length + Duration::from_secs(120), clients).await;
            finished += counts.expect("a query hangs").unwrap().iter().sum::<usize>();
            assert_all_is_freed(&*pool, &spy).await;
            resident.extend(process_memory("VmRSS"));
        }
        eprintln!("{finished} queries finished; resident bytes after each third: {resident:?}");
        assert!(finished >= 64);
        match resident[..] {
            [first, _, last] => assert!(last < first + first / 2, "memory grows"),
            _ => eprintln!("skipped: this system does not report resident memory"),
        }
    });
}

#[test]
fn concurrent_queries_on_one_thread() {
    run_64_clients(Builder::new_current_thread());
}

#[test]
#[cfg(feature = "cli")]
fn concurrent_queries_on_many_threads() {
    let mut runtime = Builder::new_multi_thread();
    runtime.worker_threads(4);
    run_64_clients(runtime);
}
