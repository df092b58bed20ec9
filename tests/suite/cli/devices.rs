//! The options and commands that concern a GPU.

use super::{Folder, Run, assert_has};
use crate::emulator::{emulator_env, is_emulated};

#[test]
fn with_no_driver_only_device_gpu_fails() {
    let folder = Folder::new();
    let (report, _) = folder.hscan("doctor").exits(0);
    if !report.contains("no NVIDIA driver") && (report.contains("driver: ") || !is_emulated()) {
        eprintln!("skipped: this machine has an NVIDIA driver");
        return;
    }
    assert_has(&report, "Scans use the CPU");
    let sql = "SELECT name FROM t WHERE id = 7";
    assert_has(&folder.sql("--device gpu", sql).exits(1).1, "no NVIDIA driver");
    assert_has(&folder.sql("--device auto", sql).exits(0).0, "name-7");
}

#[test]
fn doctor_checks_the_device() {
    let folder = Folder::new();
    let (report, _) = folder.hscan("doctor").on_gpu().exits(0);
    assert_has(&report, "device 0: ");
    assert_has(&report, "cases agree with arrow-rs");

    let mut broken = folder.hscan("doctor");
    broken.envs(emulator_env()).env("HSCAN_EMULATOR_FAIL", "cuLaunchKernel:3");
    assert_has(&broken.exits(1).0, "FAILED");
}

#[test]
fn the_gpu_memory_limit_is_honoured() {
    let folder = Folder::new();
    folder.write("a.sql", "-- name: a\nSELECT name FROM t WHERE id = 7;");
    for words in [
        "--device gpu --table t=t.parquet -f a.sql",
        "bench scan . --queries a.sql --runs 1 --engines gpu",
    ] {
        let limited = |size| folder.hscan(&format!("{words} --gpu-memory-limit {size}"));
        assert_has(&limited("2K").on_gpu().exits(1).1, "2048");
        limited("0.5G").on_gpu().exits(0);
    }
}
