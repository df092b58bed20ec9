//! Which table a partial aggregate chooses, and where it runs. `differential` tests the answers.

use std::sync::Arc;

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::displayable;
use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::Device;

use crate::common::*;
use crate::pipeline::table;

fn of_aggregate(answer: &Answer, name: &str) -> usize {
    node_metric(&answer.plan, "HybridAggregateExec", name)
}

/// The answer, once it has been compared with that of DataFusion's own aggregate.
async fn checked(ctx: &SessionContext, sql: &str) -> Answer {
    run(ctx, "SET hybrid_scan.partial_aggregates = false").await;
    let stock = query(ctx, sql).await;
    run(ctx, "SET hybrid_scan.partial_aggregates = true").await;
    let ours = query(ctx, sql).await;
    let shown = [&stock, &ours].map(|own| displayable(&*own.plan).indent(false).to_string());
    assert_eq!(shown.map(|plan| plan.contains("HybridAggregateExec: folds=scan")), [false, true]);
    assert_eq!(ours.sorted_rows(), stock.sorted_rows(), "{sql}");
    ours
}

#[tokio::test]
async fn a_scan_returns_few_states_on_either_device() {
    let cases = [
        ("SELECT count(*), sum(id * k), avg(k), min(v), max(id / 2.0) FROM t WHERE k <> 7", 1),
        ("SELECT s, sum(id) FILTER (WHERE s > 'name-4' OR k < id) FROM t GROUP BY s", 10),
        ("SELECT k, upper(s), count(v) FROM t GROUP BY 1, 2", 100),
        ("SELECT id % 7, max(CASE WHEN k > 50 THEN -id END) FROM t GROUP BY 1", 7),
        (
            "SELECT CASE WHEN k < 9 THEN 'low' WHEN id > 99 THEN 'late' END, sum(k) FROM t GROUP BY 1",
            3,
        ),
        ("SELECT extract(year FROM CAST(CAST(id AS INT) AS DATE)), count(*) FROM t GROUP BY 1", 55),
        ("SELECT DISTINCT s FROM t", 10),
    ];
    for device in DEVICES {
        let (_folder, ctx) = table(device, 20_000, [2, 2, 2]).await;
        for (sql, groups) in cases {
            let answer = checked(&ctx, sql).await;
            assert_eq!(answer.num_rows(), groups, "{sql}");
            assert!(answer.metric("output_rows") <= 2 * groups, "{sql}");
            let on_gpu = if device == Device::Gpu { answer.metric("rows_decoded") } else { 0 };
            assert_eq!(of_aggregate(&answer, "rows_folded_on_gpu"), on_gpu, "{sql}");
        }
    }
}

#[tokio::test]
async fn arithmetic_that_leaves_64_bits_goes_to_datafusion() {
    for device in DEVICES {
        let (_folder, ctx) = table(device, 4000, [1, 2, 2]).await;
        let sql =
            "SELECT s, sum(v * id), sum(CAST(v + 1 AS DECIMAL(30, 5))) a, sum(v) FROM t GROUP BY s";
        let answer = checked(&ctx, sql).await;
        assert_eq!(
            ["rows_folded", "rows_folded_on_gpu"].map(|own| of_aggregate(&answer, own)),
            [4000, 0]
        );
        let error = try_query(&ctx, "SELECT sum(id / (k - 3)) FROM t").await.unwrap_err();
        assert!(error.to_string().contains("Divide by zero"), "{error}");
    }
}

#[tokio::test]
async fn a_gpu_filters_by_arithmetic_without_returning_its_columns() {
    let (_folder, ctx) = table(Device::Gpu, 20_000, [1, 2, 2]).await;
    let answer = query(&ctx, "SELECT id FROM t WHERE id * k = 37 + v % 1").await;
    assert_eq!(answer.rows(), ["1"]);
    assert!(answer.metric("bytes_from_device") < 20_000 / 8 + 1024);
}

#[tokio::test]
async fn runs_are_folded_and_distinct_rows_are_passed_on() {
    let (_folder, ctx) = table(Device::Cpu, 40_000, [1, 2, 2]).await;
    run(&ctx, "SET datafusion.execution.skip_partial_aggregation_probe_rows_threshold = 1000")
        .await;
    let runs = checked(&ctx, "SELECT id / 4 * 1000003, sum(k) FROM t GROUP BY 1").await;
    assert_eq!(runs.metric("output_rows"), 10_000);
    let distinct = checked(&ctx, "SELECT v, sum(k), min(s) FROM t GROUP BY v").await;
    assert!(of_aggregate(&distinct, "rows_passed_on") > 30_000);
}

#[tokio::test]
async fn states_are_flushed_when_the_pool_is_tight() {
    let (folder, roomy) = table(Device::Cpu, 60_000, [1, 4, 2]).await;
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(300 << 10, 1.0).build_arc().unwrap();
    let tight = session_with(Device::Cpu, config().with_target_partitions(1), Arc::clone(&runtime));
    register(&tight, "t", folder.path()).await;
    let sql = "SELECT v % 20000 * 1000003, count(*) FROM t GROUP BY 1";
    // The partial aggregate runs alone, since the final one would need the memory too.
    for (ctx, is_flushed) in [(roomy, false), (tight, true)] {
        let mut partial = plan(&ctx, sql).await.unwrap();
        while partial.name() != "HybridAggregateExec" {
            partial = Arc::clone(partial.children()[0]);
        }
        let states = execute(&ctx, partial).await.unwrap();
        let counts = cells(&states.batches).into_iter().map(|row| row[1].parse::<usize>().unwrap());
        assert_eq!(counts.sum::<usize>(), 60_000);
        assert_eq!(of_aggregate(&states, "flushes_for_memory") > 0, is_flushed);
    }
    assert_eq!(runtime.memory_pool.reserved(), 0);
}
