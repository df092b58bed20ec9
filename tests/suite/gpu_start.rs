//! Starting the driver, and exiting while it starts.

use std::process::{Command, exit};
use std::{env, thread};

use datafusion_hybrid_scan::Device;
use datafusion_hybrid_scan::diagnostics::{has_trusted_gpu, start_gpus};

use crate::common::*;
use crate::emulator::{Stats, emulator_env, wait_until_starting};
use crate::pipeline::on_emulator;

#[test]
fn the_process_may_exit_while_the_driver_is_starting() {
    const STATUS: i32 = 42;
    if let Some(starter) = child_argument() {
        match starter.as_str() {
            "ours" => assert!(!has_trusted_gpu()),
            // SAFETY: it takes no pointer.
            _ => drop(thread::spawn(|| unsafe { cudarc::driver::sys::cuInit(0) })),
        }
        wait_until_starting();
        exit(STATUS);
    }
    let report = tempfile::NamedTempFile::new().unwrap();
    let run = |starter| {
        Command::new(env::current_exe().unwrap())
            .args([thread::current().name().unwrap(), "--exact"])
            .envs(emulator_env())
            .envs([(CHILD, starter), ("HSCAN_EMULATOR_START_MS", "1500")])
            .env("HSCAN_EMULATOR_STATS", report.path())
            .output()
            .unwrap()
    };
    let unguarded = String::from_utf8(run("a bare thread").stderr).unwrap();
    assert!(unguarded.contains("exited while the driver was starting"), "{unguarded}");

    let guarded = run("ours");
    assert_eq!(guarded.status.code(), Some(STATUS), "{guarded:?}");
    let stats = Stats::read(report.path());
    assert_eq!(["cuInit", "cuModuleLoadData"].map(|call| stats.calls(call)), [1, 0]);
}

#[tokio::test]
async fn modules_load_side_by_side() {
    if child_argument().is_some() {
        return start_gpus().await.unwrap();
    }
    assert!(on_emulator("", &[("START_MS", "300")]).peak_starting_threads > 1);
}

#[tokio::test]
async fn an_error_code_that_nobody_knows_is_an_error() {
    if child_argument().is_some() {
        let folder = tempfile::tempdir().unwrap();
        write_file(folder.path().join("a.parquet"), &events(0..100), layout(100, 100));
        // The library path already leads to the emulator.
        let ctx = session(Device::Cpu);
        run(&ctx, "SET hybrid_scan.device = 'gpu'").await;
        register(&ctx, "t", folder.path()).await;
        let error = try_query(&ctx, "SELECT v FROM t").await.unwrap_err().to_string();
        return assert!(error.contains("failed with error 31337"), "{error}");
    }
    for call in ["cuInit", "cuLaunchKernel"] {
        on_emulator("", &[("FAIL", &format!("{call}:1:31337"))]);
    }
}
