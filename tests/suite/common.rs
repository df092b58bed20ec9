//! Sessions, files and query results for the tests that go through DataFusion.

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Output};
use std::sync::Arc;
use std::{env, fs, io, thread};

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use bytes::Bytes;
use datafusion::common::Result;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_hybrid_scan::{Device, HybridScanExec, HybridScanExt, HybridScanOptions};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};

use crate::emulator::ensure_gpu;

/// The devices that decode on their own.
pub const DEVICES: [Device; 2] = [Device::Cpu, Device::Gpu];

/// Four partitions, whatever the machine, so that plans are the same everywhere.
pub fn config() -> SessionConfig {
    SessionConfig::new().with_target_partitions(4)
}

/// A session whose Parquet tables use the hybrid scan on `device`.
pub fn session(device: Device) -> SessionContext {
    session_with(device, config(), Arc::default())
}

pub fn session_with(
    device: Device,
    config: SessionConfig,
    runtime: Arc<RuntimeEnv>,
) -> SessionContext {
    if device != Device::Cpu {
        ensure_gpu();
    }
    let options = HybridScanOptions { device, ..Default::default() };
    SessionContext::new_with_config_rt(config.with_option_extension(options), runtime)
        .enable_hybrid_scan()
}

/// Runs statements, separated by semicolons, for their effects.
pub async fn run(ctx: &SessionContext, statements: &str) {
    for sql in statements.split(';').filter(|sql| !sql.trim().is_empty()) {
        query(ctx, sql).await;
    }
}

/// Registers a file, a folder or a URL the way most users do.
pub async fn register(ctx: &SessionContext, name: &str, location: impl AsRef<Path>) {
    let location = location.as_ref().to_str().unwrap();
    ctx.register_parquet(name, location, Default::default()).await.unwrap();
}

/// Snappy row groups and pages of so many rows.
pub fn layout(group_rows: usize, page_rows: usize) -> WriterPropertiesBuilder {
    WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_max_row_group_row_count(Some(group_rows))
        .set_data_page_row_count_limit(page_rows)
        .set_write_batch_size(page_rows.min(1024))
}

pub fn file_bytes(batch: &RecordBatch, properties: WriterPropertiesBuilder) -> Bytes {
    let mut writer =
        ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap().into()
}

/// Writes a Parquet file, and the folders that lead to it.
pub fn write_file(
    path: impl AsRef<Path>,
    batch: &RecordBatch,
    properties: WriterPropertiesBuilder,
) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, file_bytes(batch, properties)).unwrap();
}

/// A value that no statistics predict and no codec shrinks.
pub fn noise(id: i64) -> i64 {
    let mixed = (id as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 1) as i64
}

/// Rows of `id`, `k = id * 37 % 100`, `v = noise(id)` and `s = 'name-' || id % 10`.
pub fn events(ids: std::ops::Range<i64>) -> RecordBatch {
    let ints = |of: fn(i64) -> i64| -> ArrayRef {
        Arc::new(Int64Array::from_iter_values(ids.clone().map(of)))
    };
    let names = StringArray::from_iter_values(ids.clone().map(|id| format!("name-{}", id % 10)));
    RecordBatch::try_from_iter([
        ("id", ints(|id| id)),
        ("k", ints(|id| id * 37 % 100)),
        ("v", ints(noise)),
        ("s", Arc::new(names)),
    ])
    .unwrap()
}

/// A query's result, and the plan that gave it.
#[derive(Debug)]
pub struct Answer {
    pub batches: Vec<RecordBatch>,
    pub plan: Arc<dyn ExecutionPlan>,
}

pub async fn plan(ctx: &SessionContext, sql: &str) -> Result<Arc<dyn ExecutionPlan>> {
    ctx.sql(sql).await?.create_physical_plan().await
}

pub async fn execute(ctx: &SessionContext, plan: Arc<dyn ExecutionPlan>) -> Result<Answer> {
    Ok(Answer { batches: collect(Arc::clone(&plan), ctx.task_ctx()).await?, plan })
}

pub async fn try_query(ctx: &SessionContext, sql: &str) -> Result<Answer> {
    execute(ctx, plan(ctx, sql).await?).await
}

pub async fn query(ctx: &SessionContext, sql: &str) -> Answer {
    try_query(ctx, sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"))
}

impl Answer {
    pub fn num_rows(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    /// Each row's values, with spaces between them.
    pub fn rows(&self) -> Vec<String> {
        cells(&self.batches).into_iter().map(|row| row.join(" ")).collect()
    }

    pub fn sorted_rows(&self) -> Vec<String> {
        let mut rows = self.rows();
        rows.sort_unstable();
        rows
    }

    /// The sum of a metric over the plan's hybrid scans.
    pub fn metric(&self, name: &str) -> usize {
        metric(&self.plan, name)
    }
}

/// Each value of each row as text, with `NULL` for a null.
pub fn cells(batches: &[RecordBatch]) -> Vec<Vec<String>> {
    let options = FormatOptions::new().with_null("NULL");
    let mut rows = Vec::new();
    for batch in batches {
        let columns = batch.columns().iter();
        let columns: Vec<_> =
            columns.map(|column| ArrayFormatter::try_new(column, &options).unwrap()).collect();
        let row = |row| columns.iter().map(|column| column.value(row).to_string()).collect();
        rows.extend((0..batch.num_rows()).map(row));
    }
    rows
}

/// A plan's hybrid scans, from left to right.
pub fn scans(plan: &Arc<dyn ExecutionPlan>) -> Vec<Arc<dyn ExecutionPlan>> {
    match plan.downcast_ref::<HybridScanExec>() {
        Some(_) => vec![Arc::clone(plan)],
        None => plan.children().into_iter().flat_map(scans).collect(),
    }
}

/// The sum of a metric over the plan's nodes of this `kind`.
pub fn node_metric(plan: &Arc<dyn ExecutionPlan>, kind: &str, name: &str) -> usize {
    let own = plan.metrics().filter(|_| plan.name() == kind).map_or(0, |all| {
        all.sum(|metric| metric.value().name() == name).map_or(0, |sum| sum.as_usize())
    });
    own + plan.children().into_iter().map(|child| node_metric(child, kind, name)).sum::<usize>()
}

/// The sum of a metric over a plan's hybrid scans. There must be one, and it must have the metric.
pub fn metric(plan: &Arc<dyn ExecutionPlan>, name: &str) -> usize {
    let of_scan = |scan: Arc<dyn ExecutionPlan>| {
        let sum = scan.metrics().unwrap().sum(|metric| metric.value().name() == name);
        sum.unwrap_or_else(|| panic!("no metric is named {name}")).as_usize()
    };
    scans(plan).into_iter().map(of_scan).reduce(|a, b| a + b).expect("the plan has no hybrid scan")
}

/// Says that the calling test was skipped. The harness would hide what `eprintln!` prints.
pub fn say_skipped(reason: impl std::fmt::Display) {
    let test = thread::current().name().unwrap_or_default().to_owned();
    io::stderr().write_all(format!("SKIPPED {test}: {reason}\n").as_bytes()).unwrap();
}

/// The variable that gives a child process its argument.
pub const CHILD: &str = "HSCAN_TEST_CHILD";

/// What [`child`] was given, if this process is one that it started.
pub fn child_argument() -> Option<String> {
    env::var(CHILD).ok()
}

/// Runs the calling test again in a process of its own, which must succeed. The emulator reads its
/// settings once in a process, and a lost device stays lost.
pub fn child(
    argument: &str,
    variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
) -> Output {
    let test = thread::current().name().expect("the harness names a test's thread").to_owned();
    let output = Command::new(env::current_exe().unwrap())
        .args([&test, "--exact", "--include-ignored", "--nocapture"])
        .env(CHILD, argument)
        .envs(variables.into_iter().map(|(name, value)| (name.into(), value.into())))
        .output()
        .unwrap();
    let (out, err) = (&output.stdout, &output.stderr);
    let (out, err) = (String::from_utf8_lossy(out), String::from_utf8_lossy(err));
    assert!(output.status.success() && out.contains("1 passed"), "{argument}:\n{out}\n{err}");
    output
}
