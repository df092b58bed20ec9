//! Random tables, files, settings and queries: a scan must answer as an in-memory table does.
//!
//! | variable | meaning |
//! |---|---|
//! | `HSCAN_TEST_SEED` | The first table's seed. Each later table takes the next one. |
//! | `HSCAN_TEST_CPU_CASES`, `HSCAN_TEST_GPU_CASES`, `HSCAN_TEST_AUTO_CASES` | Queries to compare. |

pub mod data;
pub mod files;
mod sql;

use std::fmt::{self, Write};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use datafusion::catalog::MemTable;
use datafusion::execution::memory_pool::{
    MemoryLimit, MemoryPool, MemoryReservation, UnboundedMemoryPool,
};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::Device;
use fastrand::Rng;
use futures::FutureExt;
use object_store::memory::InMemory;
use object_store::{ObjectStoreExt, path::Path};

use self::data::pick;
use self::sql::{Expect, Generator, Query};
use crate::common::{self, Answer};

const QUERIES_PER_TABLE: usize = 16;
const MOST_FAILURES: usize = 10;

/// The number in the variable `HSCAN_TEST_<name>`, or else `default`.
pub fn setting(name: &str, default: usize) -> usize {
    env::var(format!("HSCAN_TEST_{name}")).map_or(default, |value| value.parse().unwrap())
}

#[tokio::test]
async fn cpu_answers_as_a_memory_table() {
    let tally = compare(Device::Cpu, setting("CPU_CASES", 600)).await;
    assert!(tally.cpu_pages > 0 && tally.gpu_pages == 0 && tally.pruned > 0, "{tally:?}");
}

#[tokio::test]
async fn gpu_answers_as_a_memory_table() {
    let tally = compare(Device::Gpu, setting("GPU_CASES", 160)).await;
    assert!(tally.gpu_pages > 0 && tally.cpu_pages == 0, "{tally:?}");
}

#[tokio::test]
async fn auto_answers_as_a_memory_table() {
    wait_until_auto_uses_the_gpu().await;
    let tally = compare(Device::Auto, setting("AUTO_CASES", 110)).await;
    assert!(tally.on_both_devices > 0, "{tally:?}");
}

/// `auto` checks a device in the background before it gives it work.
async fn wait_until_auto_uses_the_gpu() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t.parquet");
    common::write_file(&path, &common::events(0..100), common::layout(100, 100));
    let ctx = common::session(Device::Auto);
    common::run(&ctx, "SET hybrid_scan.gpu_min_bytes = 0").await;
    common::register(&ctx, "t", &path).await;
    for _ in 0..1200 {
        if common::query(&ctx, "SELECT v FROM t").await.metric("gpu_pages") > 0 {
            return;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    panic!("auto never trusted the GPU");
}

#[derive(Debug, Default)]
struct Tally {
    cases: usize,
    /// Queries that DataFusion cannot answer on the in-memory table either.
    skipped: usize,
    with_rows: usize,
    pruned: usize,
    on_both_devices: usize,
    cpu_pages: usize,
    gpu_pages: usize,
}

impl Tally {
    fn add(&mut self, answer: &Answer) {
        self.with_rows += usize::from(answer.num_rows() > 0);
        if !common::scans(&answer.plan).is_empty() {
            let (cpu, gpu) = (answer.metric("cpu_pages"), answer.metric("gpu_pages"));
            self.cpu_pages += cpu;
            self.gpu_pages += gpu;
            self.on_both_devices += usize::from(cpu > 0 && gpu > 0);
            self.pruned += usize::from(answer.metric("page_index_rows_pruned") > 0);
        }
    }
}

async fn compare(device: Device, cases: usize) -> Tally {
    let (mut tally, mut failures) = (Tally::default(), 0);
    let mut seed = setting("SEED", 0) as u64;
    while tally.cases < cases && failures < MOST_FAILURES {
        let rng = &mut Rng::with_seed(seed);
        let mut table = Table::new(rng, device).await;
        for _ in 0..QUERIES_PER_TABLE {
            let query = table.sorts.pop().unwrap_or_else(|| table.queries.query(rng));
            if let Err(cause) = table.check(&query, &mut tally).await {
                let (case, sql, description) = (tally.cases, &query.sql, &table.description);
                eprintln!("case {case} failed on {device}, HSCAN_TEST_SEED={seed}: {cause}");
                let plan = answer(&table.scan, &format!("EXPLAIN {sql}")).await;
                eprintln!(
                    "{sql}\n{description}\n{}\n",
                    plan.map_or_else(|e| e, |p| p.rows().join("\n"))
                );
                failures += 1;
                break;
            }
        }
        seed += 1;
    }
    eprintln!("{device}: {tally:?}");
    assert_eq!(failures, 0, "see the cases above");
    assert!(tally.skipped < tally.cases / 4 && tally.with_rows > tally.cases / 4, "{tally:?}");
    tally
}

/// A pool that has the scan cut its passes to a limit, but never fails a sort or a join.
#[derive(Debug)]
struct ClaimedLimit(UnboundedMemoryPool, usize);

impl fmt::Display for ClaimedLimit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl MemoryPool for ClaimedLimit {
    fn name(&self) -> &str {
        "claimed limit"
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.0.grow(reservation, bytes)
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.0.shrink(reservation, bytes)
    }

    fn try_grow(
        &self,
        reservation: &MemoryReservation,
        bytes: usize,
    ) -> datafusion::common::Result<()> {
        self.0.try_grow(reservation, bytes)
    }

    fn reserved(&self) -> usize {
        self.0.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.1)
    }
}

/// The same rows as table `t` of two sessions.
struct Table {
    scan: SessionContext,
    oracle: SessionContext,
    queries: Generator,
    /// Queries to start with, if the files declare an order.
    sorts: Vec<Query>,
    description: String,
    _folder: tempfile::TempDir,
}

impl Table {
    async fn new(rng: &mut Rng, device: Device) -> Self {
        let most = pick(rng, &[3, 70, 300, 300, 300, 1200, 1200, 1200, 9000]);
        let rows = rng.usize(..=most);
        let plain = data::table(rng, rows);
        let (mut batch, mut keys) = (data::with_decoys(rng, &plain), Vec::new());
        if rng.u8(..3) == 0 {
            (batch, keys) = files::sorted(rng, &batch);
        }
        let mut description = settings(rng, rows);
        let claimed = pick(rng, &[usize::MAX, usize::MAX, 100_000, 2 << 20]);
        let pool = Arc::new(ClaimedLimit(UnboundedMemoryPool::default(), claimed));
        let runtime = RuntimeEnvBuilder::new().with_memory_pool(pool).build_arc().unwrap();
        let scan = common::session_with(device, common::config(), runtime);
        common::run(&scan, &description).await;
        write!(description, "\na memory limit of {claimed}").unwrap();
        for field in batch.schema().fields() {
            let null = if field.is_nullable() { "" } else { " NOT NULL" };
            write!(description, "\n{} {}{null}", field.name(), field.data_type()).unwrap();
        }

        let (folder, store) = (tempfile::tempdir().unwrap(), Arc::new(InMemory::new()));
        scan.register_object_store(&"memory://files".parse().unwrap(), store.clone());
        let is_local = rng.bool();
        let mut cuts = Vec::from_iter((0..pick(rng, &[0, 0, 1, 3])).map(|_| rng.usize(..=rows)));
        cuts.extend([0, rows]);
        cuts.sort_unstable();
        for (index, cut) in cuts.windows(2).enumerate() {
            let (file, how) = files::write(rng, &batch.slice(cut[0], cut[1] - cut[0]), &keys);
            let name = format!("{index}.parquet");
            write!(description, "\n{name} (local: {is_local}): {how}").unwrap();
            match is_local {
                true => fs::write(folder.path().join(name), file).unwrap(),
                false => drop(store.put(&Path::from(name), file.into()).await.unwrap()),
            }
        }
        let location = if is_local { folder.path() } else { "memory://files/".as_ref() };
        common::register(&scan, "t", location).await;

        // The table may have view types where the data has not.
        let schema = scan.table_provider("t").await.unwrap().schema();
        let columns = batch.columns().iter().zip(schema.fields());
        let columns = columns.map(|(column, field)| cast(column, field.data_type()).unwrap());
        let copy = RecordBatch::try_new(schema.clone(), columns.collect()).unwrap();
        let oracle = SessionContext::new_with_config(common::config().with_target_partitions(1));
        let memory = MemTable::try_new(schema, vec![vec![copy]]).unwrap();
        oracle.register_table("t", Arc::new(memory)).unwrap();
        Self {
            scan,
            oracle,
            queries: Generator::new(&batch),
            sorts: sql::sorts_like(&batch, &keys),
            description,
            _folder: folder,
        }
    }

    async fn check(&self, query: &Query, tally: &mut Tally) -> Result<(), String> {
        let Ok(expected) = answer(&self.oracle, &query.oracle).await else {
            tally.skipped += 1;
            return Ok(());
        };
        tally.cases += 1;
        // The caches are cold or warm as earlier queries have left them, and then warm if they may be.
        for _ in 0..1 + usize::from(tally.cases.is_multiple_of(4)) {
            let actual = answer(&self.scan, &query.sql).await?;
            tally.add(&actual);
            Self::compare(query, &expected, &actual)?;
        }
        Ok(())
    }

    fn compare(query: &Query, expected: &Answer, actual: &Answer) -> Result<(), String> {
        let signed_zeros = query.expect != Expect::SameNumbers;
        let [mut expected, mut actual] = [expected, actual].map(|own| rows(own, signed_zeros));
        if let Expect::First(limit) = query.expect {
            expected.truncate(limit);
        } else {
            expected.sort_unstable();
            actual.sort_unstable();
        }
        let agrees = match query.expect {
            Expect::Any(limit) => {
                let mut unused = expected.iter();
                actual.len() == limit.min(expected.len())
                    && actual.iter().all(|row| unused.any(|other| other == row))
            }
            _ => actual == expected,
        };
        if agrees {
            return Ok(());
        }
        let same = actual.iter().zip(&expected).take_while(|(a, b)| a == b).count();
        let (got, wanted) = (actual.get(same), expected.get(same));
        Err(format!(
            "{} rows for {}; row {same} is {got:?}, not {wanted:?}",
            actual.len(),
            expected.len()
        ))
    }
}

fn settings(rng: &mut Rng, rows: usize) -> String {
    let batch_size = pick(rng, &[1, 13, 100, 1024, 8192, 8192]).max(rows / 40);
    let pass_bytes = pick(rng, &[1, 2000, 30_000, 32 << 20]).max(rows * 2);
    format!(
        "SET datafusion.execution.target_partitions = {};
         SET datafusion.execution.batch_size = {batch_size};
         SET datafusion.execution.parquet.schema_force_view_types = {};
         SET datafusion.optimizer.repartition_file_min_size = {};
         SET hybrid_scan.pass_bytes = {pass_bytes};
         SET hybrid_scan.gpu_pass_bytes = {};
         SET hybrid_scan.gpu_streams = {};
         SET hybrid_scan.gpu_cache_bytes = {};
         SET hybrid_scan.gpu_eager_percent = {};
         SET hybrid_scan.gpu_copy_bytes = {};
         SET datafusion.runtime.metadata_cache_limit = '{}';
         SET hybrid_scan.gpu_min_bytes = 0;",
        pick(rng, &[1, 1, 2, 4]),
        rng.u8(..3) > 0,
        pick(rng, &[1, 10 << 20]),
        pick(rng, &[pass_bytes, 128 << 20]),
        pick(rng, &[1, 2, 16]),
        pick(rng, &[0, 0, 30_000, 1 << 20]),
        pick(rng, &[0, 90, 101]),
        pick(rng, &[1000, 4 << 20]),
        pick(rng, &["0K", "20K", "50M"]),
    )
}

/// A panic or a hang is an error too, so that it is reported with its case.
async fn answer(ctx: &SessionContext, sql: &str) -> Result<Answer, String> {
    let query = std::panic::AssertUnwindSafe(common::try_query(ctx, sql)).catch_unwind();
    match tokio::time::timeout(Duration::from_secs(120), query).await {
        Ok(Ok(result)) => result.map_err(|error| error.to_string()),
        Ok(Err(_)) => Err("it panicked".into()),
        Err(_) => Err("it hangs".into()),
    }
}

/// The rows as text. A float is written in full, with the sign of a NaN.
fn rows(answer: &Answer, signed_zeros: bool) -> Vec<Vec<String>> {
    let mut all = Vec::new();
    for batch in &answer.batches {
        let mut rows = common::cells(std::slice::from_ref(batch));
        let columns = batch.columns().iter().enumerate();
        for (index, column) in columns.filter(|(_, column)| column.data_type().is_floating()) {
            let wide = cast(column, &DataType::Float64).unwrap();
            for (row, value) in rows.iter_mut().zip(wide.as_primitive::<Float64Type>()) {
                match value {
                    Some(0.0) if !signed_zeros => row[index] = "0".into(),
                    Some(nan) if nan.is_nan() && nan.is_sign_negative() => row[index].push('-'),
                    _ => {}
                }
            }
        }
        all.append(&mut rows);
    }
    all
}
