//! The rules that spare a final aggregate work: where they apply, and that they change no answer.

use std::sync::Arc;

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::common::collect;
use datafusion::physical_plan::displayable;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::Device;
use futures::{FutureExt, StreamExt};
use tempfile::TempDir;

use crate::common::*;
use crate::pipeline::table;

const ROWS: usize = 20_000;

/// Table `t` in four files, which two partitions read in small batches.
async fn events_table() -> (TempDir, SessionContext) {
    let (folder, ctx) = table(Device::Cpu, ROWS, [4, 2, 2]).await;
    run(&ctx, "SET datafusion.execution.target_partitions = 2").await;
    run(&ctx, "SET datafusion.execution.batch_size = 500").await;
    (folder, ctx)
}

fn text(answer: &Answer) -> String {
    displayable(&*answer.plan).indent(false).to_string()
}

/// The answers without a `rule` and with it, which must have the same rows.
async fn without_and_with(ctx: &SessionContext, rule: &str, sql: &str) -> [Answer; 2] {
    run(ctx, &format!("SET hybrid_scan.{rule} = false")).await;
    let without = query(ctx, sql).await;
    run(ctx, &format!("SET hybrid_scan.{rule} = true")).await;
    let with = query(ctx, sql).await;
    assert_eq!(with.sorted_rows(), without.sorted_rows(), "{sql}");
    [without, with]
}

#[tokio::test]
async fn many_groups_are_merged_in_pieces() {
    let (_folder, ctx) = events_table().await;
    let cases = [
        ("SELECT id % 9000, count(*), avg(k), max(s) FROM t GROUP BY 1", 9000),
        (
            "SELECT nullif(id / 2, 7), CAST(s < 'name-5' AS INT), count(DISTINCT k), avg(k) FROM t GROUP BY 1, 2",
            12_000,
        ),
        ("SELECT DISTINCT CAST(id % 7000 AS DOUBLE) FROM t", 7000),
        (
            "SELECT repeat(arrow_cast(nullif(id / 2, 7), 'Utf8View'), 4), min(s) FROM t GROUP BY 1",
            10_000,
        ),
    ];
    for (sql, groups) in cases {
        let [without, with] = without_and_with(&ctx, "piecewise_aggregates", sql).await;
        assert!(!text(&without).contains("PiecewiseExec"));
        assert!(node_metric(&with.plan, "PiecewiseExec", "pieces") > 6, "{}", text(&with));
        assert_eq!(
            (with.num_rows(), node_metric(&with.plan, "PiecewiseExec", "output_rows")),
            (groups, groups)
        );
    }
    assert!(
        !text(&query(&ctx, "SELECT k, sum(id) FROM t GROUP BY k").await).contains("PiecewiseExec")
    );
}

#[tokio::test]
async fn states_that_do_not_fit_the_pool_are_merged_at_once() {
    let (folder, roomy) = events_table().await;
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(1 << 20, 1.0).build_arc().unwrap();
    let settings = config().with_target_partitions(1).with_batch_size(500);
    let tight = session_with(Device::Cpu, settings, Arc::clone(&runtime));
    register(&tight, "t", folder.path()).await;
    let sql = "SELECT id, sum(k) FROM t GROUP BY id";
    let answer = query(&tight, sql).await;
    assert_eq!(answer.sorted_rows(), query(&roomy, sql).await.sorted_rows());
    assert_eq!(node_metric(&answer.plan, "PiecewiseExec", "pieces"), 1, "{}", text(&answer));
    assert_eq!(runtime.memory_pool.reserved(), 0);
}

#[tokio::test]
async fn distinct_integers_of_enough_groups_take_one_aggregate() {
    let (_folder, ctx) = events_table().await;
    let cases = [
        ("SELECT k, s, count(DISTINCT nullif(id % 300, 0)) FROM t GROUP BY k, s", true),
        ("SELECT k, count(x) FROM (SELECT DISTINCT id % 7 x, k FROM t) GROUP BY k", true),
        ("SELECT k, count(DISTINCT s) FROM t GROUP BY k", false),
        ("SELECT count(DISTINCT k) FROM t", false),
        ("SELECT k, sum(DISTINCT id % 7) FROM t GROUP BY k", false),
        // These rows are distinct in more than the counted column.
        (
            "SELECT k, count(x) FROM (SELECT DISTINCT id % 7 x, id % 3 y, k FROM t) GROUP BY k",
            false,
        ),
    ];
    for (sql, is_merged) in cases {
        let answers = without_and_with(&ctx, "distinct_counts", sql).await;
        let aggregates = answers.each_ref().map(|own| text(own).matches("mode=Final").count());
        assert_eq!(aggregates, [2, if is_merged { 1 } else { 2 }], "{}", text(&answers[1]));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_aggregate_that_is_named_twice_is_computed_once() {
    let (_folder, ctx) = events_table().await;
    let totals = "WITH a AS (SELECT k, sum(id) n FROM t GROUP BY k)";
    let joined = "WITH a AS (SELECT t.k, max(u.id) n FROM t JOIN t u ON t.id = u.id WHERE u.k < 50 GROUP BY t.k)";
    let best = "SELECT k FROM a WHERE n = (SELECT max(n) FROM a)";
    let cases = [
        (format!("{totals} {best}"), 2),
        (format!("{joined} {best}"), 2),
        (
            format!("{totals} SELECT * FROM a UNION ALL SELECT * FROM a UNION ALL SELECT * FROM a"),
            3,
        ),
        (format!("{totals} SELECT x.k, y.k FROM a x JOIN a y ON x.n = y.n + 200"), 2),
    ];
    for (sql, copies) in cases {
        let [without, with] = without_and_with(&ctx, "shared_aggregates", &sql).await;
        assert!(with.num_rows() > 0 && !text(&without).contains("SharedExec"), "{sql}");
        assert_eq!(copies * with.metric("rows_decoded"), without.metric("rows_decoded"), "{sql}");
        assert!(node_metric(&with.plan, "SharedExec", "rows_shared") > 0);
        assert_eq!(ctx.runtime_env().memory_pool.reserved() > 0, sql.contains("JOIN"), "{sql}");
        let rows = with.sorted_rows();
        let again = execute(&ctx, reset_plan_states(with.plan).unwrap()).await.unwrap();
        assert_eq!((again.sorted_rows(), again.metric("rows_decoded") > 0), (rows, true));
    }
}

#[tokio::test]
async fn aggregates_that_may_differ_are_not_shared() {
    let (folder, ctx) = events_table().await;
    register(&ctx, "first", folder.path().join("000.parquet")).await;
    register(&ctx, "second", folder.path().join("001.parquet")).await;
    let pairs = [
        ("sum(id) n FROM first", "sum(id) n FROM second"),
        ("sum(id) n FROM t WHERE v > 0", "sum(id) n FROM t WHERE v < 0"),
        ("sum(id % 3) n FROM t", "sum(id % 5) n FROM t"),
        ("count(s) n, avg(id) FROM t", "count(DISTINCT s) n, avg(id) FROM t"),
        ("sum(id) FILTER (WHERE v > 0) n FROM t", "sum(id) FILTER (WHERE v > 9) n FROM t"),
        ("first_value(id ORDER BY v) n FROM t", "first_value(id ORDER BY v DESC) n FROM t"),
        ("count(*) n FROM t WHERE random() < 2", "count(*) n FROM t WHERE random() < 2"),
        ("max(floor(random())) n FROM t", "max(floor(random())) n FROM t"),
    ];
    for (a, b) in pairs {
        let sql = format!("SELECT k, {a} GROUP BY k UNION ALL SELECT k, {b} GROUP BY k");
        assert!(!text(&query(&ctx, &sql).await).contains("SharedExec"), "{sql}");
    }
    // The join leaves only some groups of the first copy.
    let sql = "WITH a AS (SELECT k, sum(id) n FROM t GROUP BY k)
        SELECT a.* FROM (SELECT id FROM t WHERE id < 3) few JOIN a ON few.id = a.k UNION ALL SELECT * FROM a";
    let answer = query(&ctx, sql).await;
    assert_eq!((answer.num_rows(), text(&answer).contains("SharedExec")), (103, false));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_float_sum_equals_its_own_maximum() {
    let (_folder, ctx) = events_table().await;
    let sql = "WITH a AS (SELECT k, sum(v / 7.1) n FROM t GROUP BY k)
        SELECT k FROM a WHERE n = (SELECT max(n) FROM a)";
    for _ in 0..10 {
        assert_eq!(query(&ctx, sql).await.num_rows(), 1);
    }
}

#[tokio::test]
async fn a_shared_aggregate_that_failed_or_was_cancelled_can_be_asked_again() {
    let (_folder, ctx) = events_table().await;
    for (divisor, groups) in [("id - 5", None), ("id + 5", Some(100))] {
        let sql = format!(
            "WITH a AS (SELECT k, sum(10 / ({divisor})) FROM t GROUP BY k)
            SELECT * FROM a UNION ALL SELECT * FROM a"
        );
        let mut shared = plan(&ctx, &sql).await.unwrap();
        while shared.name() != "SharedExec" {
            shared = Arc::clone(shared.children()[0]);
        }
        let start = |partition| shared.execute(partition, ctx.task_ctx()).unwrap();
        let mut cancelled = start(0);
        assert!(cancelled.next().now_or_never().is_none());
        tokio::task::yield_now().await;
        drop(cancelled);
        let mut rows = 0;
        for partition in 0..2 {
            match collect(start(partition)).await {
                Ok(batches) => rows += cells(&batches).len(),
                Err(error) => assert!(error.to_string().contains("Divide by zero"), "{error}"),
            }
        }
        assert_eq!(rows, groups.unwrap_or(0));
    }
}
