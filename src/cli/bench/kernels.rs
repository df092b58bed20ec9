//! `hscan bench kernels`: each kernel's rate by device events.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use datafusion::common::Result;
use datafusion::common::config::ConfigField;
use datafusion::dataframe::DataFrameWriteOptions;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::task::block_in_place;

use super::contender::{Contender, Kind};
use super::machine::{Machine, Progress};
use super::{Common, Workload};
use crate::diagnostics::{self, KernelTiming};

const COPY_BYTES: usize = 64 << 20;

pub async fn run(workload: &Workload, common: &Common, ordinal: usize) -> Result<()> {
    let rates = block_in_place(|| diagnostics::copy_rates(ordinal, COPY_BYTES))?;
    let (upload, download) = (rates.to_device / 1e9, rates.from_device / 1e9);
    let (machine, mut out) = (Machine::with_gpus(), io::stdout());
    machine.print()?;
    writeln!(out, "pinned copies: {upload:.1} GB/s to the device, {download:.1} GB/s from it")?;

    let scratch = TempDir::new()?;
    let (queries, mut folders) = workload.load(common, &scratch).await?;
    if workload.folders.is_empty() && workload.queries.is_none() {
        folders.extend(rewrite(&folders[0], scratch.path()).await?);
    }
    // Kernels of several streams would share the device, and each seem slower than it is.
    let mut settings = vec![
        ("hybrid_scan.gpu_streams".into(), "1".into()),
        ("hybrid_scan.gpu_devices".into(), ordinal.to_string()),
    ];
    settings.extend_from_slice(&common.tuning.settings);

    let save = |results: &[Value], progress| {
        let copies = json!({ "to_device": upload, "from_device": download });
        common.save(&machine, json!({ "copy_gb_per_second": copies, "results": results }), progress)
    };
    let mut results = Vec::new();
    for folder in &folders {
        let contender = Contender::try_new(Kind::Gpu, folder, None, &settings).await?;
        for run in 0..=common.runs.get() {
            diagnostics::set_kernel_timing(run > 0);
            for query in &queries {
                contender.time(query).await?;
            }
        }
        writeln!(out, "\n{}", folder.display())?;
        writeln!(out, "{:<24} launches         MB         ms      GB/s  x upload", "kernel")?;
        for KernelTiming { name, launches, bytes, seconds } in diagnostics::take_kernel_timings() {
            let (megabytes, ms) = (bytes as f64 / 1e6, seconds * 1e3);
            let rate = megabytes / ms;
            let ratio = rate / upload;
            writeln!(
                out,
                "{name:<24} {launches:>8} {megabytes:>10.1} {ms:>10.2} {rate:>9.2} {ratio:>9.2}"
            )?;
            results.push(json!({
                "data": folder.display().to_string(),
                "kernel": name,
                "launches": launches,
                "bytes": bytes,
                "ms": ms,
                "gb_per_second": rate,
            }));
        }
        save(&results, Progress::Partial)?;
    }
    save(&results, Progress::Complete)
}

/// Writes `lineitem` again in the ways that reach the kernels which Snappy and dictionaries do not.
async fn rewrite(source: &Path, scratch: &Path) -> Result<Vec<PathBuf>> {
    let ctx = Contender::try_new(Kind::Stock, source, None, &[]).await?.session.ctx;
    let extras = ", make_array(l_partkey, l_suppkey) AS keys, nullif(l_tax, 0) AS some_tax";
    let layouts =
        [("zstd", "zstd(3)", ""), ("lz4-lists", "lz4_raw", extras), ("delta", "uncompressed", "")];
    let mut folders = Vec::new();
    for (name, codec, extras) in layouts {
        let mut options = ctx.copied_table_options().parquet;
        options.set("compression", codec)?;
        if name == "delta" {
            options.set("writer_version", "2.0")?;
            options.set("dictionary_enabled", "false")?;
        }
        let folder = scratch.join(name);
        let path = folder.join("lineitem.parquet").display().to_string();
        let frame = ctx.sql(&format!("SELECT *{extras} FROM lineitem")).await?;
        frame.write_parquet(&path, DataFrameWriteOptions::new(), Some(options)).await?;
        folders.push(folder);
    }
    Ok(folders)
}
