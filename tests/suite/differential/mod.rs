//! Random tables, files, settings and queries: a scan must answer as an in-memory table does.
//!
//! Each seed makes a [`Trial`]. An even one has a table of any types, which is filtered, sorted and
//! grouped. An odd one has three tables, for reports: joins, aggregates and arithmetic. The tests
//! of nested types have trials of their own, whose queries reach into lists and maps.
//!
//! | variable | meaning |
//! |---|---|
//! | `HSCAN_TEST_SEED` | The first trial's seed. |
//! | `HSCAN_TEST_SEED_STEP` | What each later trial adds to it. With 2, all are of one kind. |
//! | `HSCAN_TEST_CPU_CASES`, `HSCAN_TEST_GPU_CASES`, `HSCAN_TEST_AUTO_CASES` | Queries to compare. |

pub mod data;
mod facts;
pub mod files;
mod grammar;
mod lookups;
pub mod nested;
mod recut;
mod sessions;
mod sql;
mod verdict;

use std::env;
use std::fmt::Write;
use std::time::Duration;

use arrow::array::RecordBatch;
use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::Device;
use fastrand::Rng;
use futures::FutureExt;

use self::data::pick;
use self::sessions::{Layout, Sessions};
use self::sql::{Generator, Query};
use self::verdict::Expect;
use crate::common::{self, Answer};

const QUERIES_PER_TRIAL: usize = 16;
const MOST_FAILURES: usize = 10;

/// The number in the variable `HSCAN_TEST_<name>`, or else `default`.
pub fn setting(name: &str, default: usize) -> usize {
    env::var(format!("HSCAN_TEST_{name}")).map_or(default, |value| value.parse().unwrap())
}

#[tokio::test]
async fn cpu_answers_as_a_memory_table() {
    let tally = compare(Device::Cpu, Tables::Mixed, setting("CPU_CASES", 600)).await;
    assert!(tally.cpu_pages > 0 && tally.gpu_pages == 0 && tally.pruned > 0, "{tally:?}");
}

#[tokio::test]
async fn gpu_answers_as_a_memory_table() {
    let tally = compare(Device::Gpu, Tables::Mixed, setting("GPU_CASES", 160)).await;
    assert!(tally.gpu_pages > 0 && tally.cpu_pages == 0, "{tally:?}");
}

#[tokio::test]
async fn auto_answers_as_a_memory_table() {
    wait_until_auto_uses_the_gpu().await;
    let tally = compare(Device::Auto, Tables::Mixed, setting("AUTO_CASES", 110)).await;
    assert!(tally.on_both_devices > 0, "{tally:?}");
}

#[tokio::test]
async fn cpu_answers_as_a_memory_table_on_nested_types() {
    let tally = compare(Device::Cpu, Tables::Nested, setting("CPU_CASES", 200)).await;
    assert!(tally.cpu_pages > 0 && tally.gpu_pages == 0 && tally.general_pages == 0, "{tally:?}");
}

#[tokio::test]
async fn gpu_answers_as_a_memory_table_on_nested_types() {
    let tally = compare(Device::Gpu, Tables::Nested, setting("GPU_CASES", 60)).await;
    assert!(tally.gpu_pages > 0 && tally.cpu_pages == 0 && tally.general_pages == 0, "{tally:?}");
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

/// What a test's trials are about.
#[derive(Clone, Copy, Debug)]
enum Tables {
    /// Any types and reports, in turn.
    Mixed,
    /// Lists, maps and dictionaries.
    Nested,
}

#[derive(Debug, Default)]
struct Tally {
    cases: usize,
    /// Queries that DataFusion cannot answer on the in-memory table either.
    skipped: usize,
    /// Cases whose arithmetic fails on the in-memory table.
    arithmetic_errors: usize,
    with_rows: usize,
    pruned: usize,
    on_both_devices: usize,
    cpu_pages: usize,
    gpu_pages: usize,
    /// Pages that arrow-rs decoded.
    general_pages: usize,
}

impl Tally {
    fn add(&mut self, answer: &Answer) {
        self.with_rows += usize::from(answer.num_rows() > 0);
        // A scan that a join never started has no metrics.
        let metric = |name: &str| -> usize {
            let scans = common::scans(&answer.plan).into_iter();
            let sums =
                scans.filter_map(|scan| scan.metrics()?.sum(|own| own.value().name() == name));
            sums.map(|sum| sum.as_usize()).sum()
        };
        let (cpu, gpu) = (metric("cpu_pages"), metric("gpu_pages"));
        self.cpu_pages += cpu;
        self.gpu_pages += gpu;
        self.general_pages += metric("general_pages");
        self.on_both_devices += usize::from(cpu > 0 && gpu > 0);
        self.pruned += usize::from(metric("page_index_rows_pruned") > 0);
    }
}

async fn compare(device: Device, tables: Tables, cases: usize) -> Tally {
    let (mut tally, mut failures) = (Tally::default(), 0);
    let mut seed = setting("SEED", 0) as u64;
    while tally.cases < cases && failures < MOST_FAILURES {
        let rng = &mut Rng::with_seed(seed);
        let mut trial = match (tables, seed % 2) {
            (Tables::Nested, _) => Trial::of_nested_types(rng, device).await,
            (Tables::Mixed, 0) => Trial::of_any_types(rng, device).await,
            (Tables::Mixed, _) => Trial::of_reports(rng, device).await,
        };
        for _ in 0..QUERIES_PER_TRIAL {
            let query = trial.query(rng);
            if let Err(cause) = trial.check(&query, &mut tally).await {
                let (case, sql, description) =
                    (tally.cases, &query.sql, &trial.sessions.description);
                eprintln!("case {case} failed on {device}, HSCAN_TEST_SEED={seed}: {cause}");
                let plan = answer(&trial.sessions.scan, &format!("EXPLAIN {sql}")).await;
                eprintln!(
                    "{sql}\n{description}\n{}\n",
                    plan.map_or_else(|e| e, |p| p.rows().join("\n"))
                );
                failures += 1;
                break;
            }
        }
        seed += setting("SEED_STEP", 1) as u64;
    }
    eprintln!("{device}, {tables:?}: {tally:?}");
    assert_eq!(failures, 0, "see the cases above");
    assert!(tally.skipped < tally.cases / 4 && tally.with_rows > tally.cases / 4, "{tally:?}");
    tally
}

/// Tables, and a source of queries about them.
struct Trial {
    sessions: Sessions,
    queries: Queries,
}

enum Queries {
    /// About table `t`. They start with `sorts`, which has some if the files declare an order.
    AnyTypes { generator: Generator, sorts: Vec<Query> },
    /// About tables `f`, `d` and `e`, with constants from these rows.
    Reports(RecordBatch),
}

impl Trial {
    async fn of_any_types(rng: &mut Rng, device: Device) -> Self {
        let most = pick(rng, &[3, 70, 300, 300, 300, 1200, 1200, 1200, 9000]);
        let rows = rng.usize(..=most);
        let plain = data::table(rng, rows);
        let (mut batch, mut keys) = (data::with_decoys(rng, &plain), Vec::new());
        if rng.u8(..3) == 0 {
            (batch, keys) = files::sorted(rng, &batch);
        }
        let mut sessions = Sessions::new(rng, device, rows).await;
        sessions.add(rng, "t", &batch, &keys, Layout::Flat).await;
        let (generator, sorts) = (Generator::new(&batch), sql::sorts_like(&batch, &keys));
        Self { sessions, queries: Queries::AnyTypes { generator, sorts } }
    }

    async fn of_nested_types(rng: &mut Rng, device: Device) -> Self {
        let most = pick(rng, &[3, 70, 70, 200, 200, 200, 200, 900]);
        let rows = rng.usize(most / 3..=most);
        let plain = nested::table(rng, rows);
        let batch = data::with_decoys(rng, &plain);
        let mut sessions = Sessions::new(rng, device, rows).await;
        let layout = pick(rng, &[Layout::Flat, Layout::Flat, Layout::Recut]);
        sessions.add(rng, "t", &batch, &[], layout).await;
        let generator = Generator::with_lookups(rng, &batch);
        Self { sessions, queries: Queries::AnyTypes { generator, sorts: Vec::new() } }
    }

    async fn of_reports(rng: &mut Rng, device: Device) -> Self {
        let keys = facts::Keys::new(rng);
        let most = pick(rng, &[40, 300, 300, 1000, 1000, 2500]);
        let rows = rng.usize(most / 2..=most);
        // With few rows for each key and few nulls, `d` multiplies the rows of a join by little.
        let (few, hardly_any) =
            (rng.usize(4..=keys.count.min(80) * 3 / 2), pick(rng, &[0, 0, 1, 3]));
        let (f, d) = (keys.table(rng, rows, rows), keys.table(rng, few, 2));
        let e = keys.table(rng, hardly_any, hardly_any);
        let mut sessions = Sessions::new(rng, device, rows).await;
        write!(sessions.description, "\n{keys:?}").unwrap();
        for (name, batch) in [("f", &f), ("d", &d), ("e", &e)] {
            let order = Vec::from_iter((rng.u8(..3) == 0).then_some(facts::ORDER));
            let layout = pick(rng, &[Layout::Flat, Layout::Flat, Layout::Hive]);
            sessions.add(rng, name, batch, &order, layout).await;
        }
        Self { sessions, queries: Queries::Reports(f) }
    }

    fn query(&mut self, rng: &mut Rng) -> Query {
        match &mut self.queries {
            Queries::AnyTypes { generator, sorts } => {
                sorts.pop().unwrap_or_else(|| generator.query(rng))
            }
            Queries::Reports(data) => grammar::query(rng, data),
        }
    }

    async fn check(&self, query: &Query, tally: &mut Tally) -> Result<(), String> {
        let Sessions { scan, oracle, .. } = &self.sessions;
        let is_risky = matches!(query.expect, Expect::MustFailAlike | Expect::MayFail);
        let expected = match answer(oracle, &query.oracle).await {
            Ok(expected) => expected,
            Err(error) if is_risky && verdict::is_arithmetic(&error) => {
                tally.cases += 1;
                tally.arithmetic_errors += 1;
                let actual = answer(scan, &query.sql).await;
                return verdict::compare_failure(query.expect, &error, actual);
            }
            Err(_) => {
                tally.skipped += 1;
                return Ok(());
            }
        };
        tally.cases += 1;
        // The caches are cold or warm as earlier queries have left them, and then warm if they may be.
        for _ in 0..1 + usize::from(tally.cases.is_multiple_of(4)) {
            let actual = answer(scan, &query.sql).await?;
            tally.add(&actual);
            verdict::compare(query.expect, &expected, &actual)?;
        }
        Ok(())
    }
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
