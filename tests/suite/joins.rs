//! Which scans get a join's keys, and which side is built. `differential` tests the answers.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, Int32Array, RecordBatch};
use datafusion::physical_plan::common::collect;
use datafusion::physical_plan::displayable;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::prelude::{ParquetReadOptions, SessionContext};
use datafusion_hybrid_scan::{Device, HybridScanExt};
use tempfile::TempDir;

use crate::common::*;
use crate::pipeline::table;

/// Table `t` of 8,000 events in four files, which four partitions read.
async fn events_table(device: Device) -> (TempDir, SessionContext) {
    let (folder, ctx) = table(device, 8000, [4, 2, 2]).await;
    run(&ctx, "SET datafusion.execution.target_partitions = 4").await;
    (folder, ctx)
}

fn text(answer: &Answer) -> String {
    displayable(&*answer.plan).indent(false).to_string()
}

#[tokio::test]
async fn the_decoders_test_keys_of_every_kind() {
    // Each has 80 rows on its build side, and finds so many on the other.
    let cases = [
        ("a.id = b.id", "bitmap", 80),
        ("a.v = b.v", "bloom filter", 80),
        ("a.s = b.s", "bloom filter", 800),
        ("a.k = b.k AND a.id % 7 = b.id / 2000", "bloom filter", 80),
        ("CAST(a.id AS DOUBLE) = CAST(b.id AS DOUBLE)", "bloom filter", 80),
    ];
    for device in DEVICES {
        let (_folder, ctx) = events_table(device).await;
        for (on, kind, matched) in cases {
            let sql = format!(
                "SELECT b.id FROM t a JOIN t b ON {on} WHERE a.v % 1 = 0 AND a.id % 100 = 3"
            );
            let answer = query(&ctx, &sql).await;
            assert!(text(&answer).contains(&format!("IN {kind} of 80 keys")), "{}", text(&answer));
            let decoded = answer.metric("rows_decoded") - 80;
            assert!((matched..matched + 4).contains(&decoded), "{on}: {decoded}");
            assert!(node_metric(&answer.plan, "JoinKeysExec", "key_set_bytes") > 0);
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn keys_reach_aggregated_scans_and_other_joins_build_sides_before_they_start() {
    let (_folder, ctx) = events_table(Device::Cpu).await;
    let sql = "SELECT count(*) FROM (SELECT id FROM t WHERE k = 5) a
        JOIN (SELECT b.id FROM t b JOIN (SELECT id, max(v) m FROM t GROUP BY id) c ON b.id = c.id
              WHERE m > 0) d ON a.id = d.id";
    let answer = query(&ctx, sql).await;
    assert_eq!((answer.rows(), answer.metric("rows_decoded")), (vec!["80".into()], 3 * 80));
    let again = execute(&ctx, reset_plan_states(answer.plan).unwrap()).await.unwrap();
    assert_eq!(again.rows(), ["80"]);

    run(&ctx, "SET hybrid_scan.join_filters = false").await;
    let without = query(&ctx, sql).await;
    assert!(without.rows() == ["80"] && !text(&without).contains("JoinKeysExec"));
}

#[tokio::test]
async fn a_users_own_settings_decide_the_sides_and_the_mode() {
    let (_folder, ctx) = events_table(Device::Cpu).await;
    let sql = "SELECT a.v FROM t a LEFT SEMI JOIN (SELECT id FROM t WHERE k = 5) b ON a.id = b.id";
    assert!(text(&query(&ctx, sql).await).contains("mode=CollectLeft, join_type=RightSemi"));
    let own = "SET datafusion.optimizer.join_reordering = false;
        SET datafusion.optimizer.hash_join_single_partition_threshold = 0;
        SET datafusion.optimizer.hash_join_single_partition_threshold_rows = 0";
    run(&ctx, own).await;
    assert!(text(&query(&ctx, sql).await).contains("mode=Partitioned, join_type=LeftSemi"));
}

#[tokio::test]
async fn registering_one_table_adds_the_rules_once_and_keeps_the_session() {
    let (folder, _) = events_table(Device::Cpu).await;
    let ctx = SessionContext::new_with_config(config());
    run(&ctx, "CREATE TABLE few AS VALUES (7); SET datafusion.execution.batch_size = 77").await;
    let (id, rules) =
        (ctx.state().session_id().to_owned(), ctx.state().physical_optimizers().len());
    for name in ["t", "u"] {
        let location = folder.path().to_str().unwrap();
        ctx.register_hybrid_parquet(name, location, ParquetReadOptions::default()).await.unwrap();
    }
    let state = ctx.state();
    assert_eq!((state.session_id(), state.config().batch_size()), (&*id, 77));
    assert_eq!(state.physical_optimizers().len(), rules + 7);
    let answer = query(&ctx, "SELECT sum(id) FROM few JOIN t ON column1 = k").await;
    assert!(
        ["JoinKeysExec", "HybridAggregateExec"].iter().all(|node| text(&answer).contains(node))
    );
}

#[tokio::test]
async fn long_lists_are_exact() {
    let numbers = Vec::from_iter((0..300).map(|id| noise(id * 26).to_string())).join(", ");
    let close = Vec::from_iter((0..300).map(|id| (id * 26).to_string())).join(", ");
    let names = Vec::from_iter((5..300).map(|id| format!("'name-{id}'"))).join(", ");
    for device in DEVICES {
        let (_folder, ctx) = events_table(device).await;
        for (column, list, rows) in [("v", &numbers, 300), ("id", &close, 300), ("s", &names, 4000)]
        {
            for (test, rows) in [("IN", rows), ("NOT IN", 8000 - rows)] {
                let sql = format!("SELECT id FROM t WHERE {column} {test} ({list})");
                assert_eq!(query(&ctx, &sql).await.num_rows(), rows, "{column} {test}");
            }
        }
    }
}

#[tokio::test]
async fn a_small_table_filters_both_large_sides_of_a_join() {
    let (folder, ctx) = (tempfile::tempdir().unwrap(), session(Device::Cpu));
    for (name, rows, keys) in
        [("part", 50_000, 50_000), ("offer", 300_000, 50_000), ("sale", 3_000_000, 50_000)]
    {
        let column = |of: &dyn Fn(i32) -> i32| {
            Arc::new(Int32Array::from_iter_values((0..rows).map(of))) as ArrayRef
        };
        let columns = [
            ("key", column(&|row| row % keys)),
            ("kind", column(&|row| row / keys % 6)),
            ("tenth", column(&|row| row % 10)),
        ];
        let path = folder.path().join(format!("{name}.parquet"));
        write_file(
            &path,
            &RecordBatch::try_from_iter(columns).unwrap(),
            layout(1 << 20, 20_000).set_dictionary_enabled(false),
        );
        register(&ctx, name, path).await;
    }
    let sql = "SELECT count(*), sum(offer.kind) FROM part JOIN sale ON part.key = sale.key
        JOIN offer ON sale.key = offer.key AND sale.kind = offer.kind WHERE part.tenth = 3";
    let answer = query(&ctx, sql).await;
    assert!(text(&answer).contains("join_type=RightSemi"), "{}", text(&answer));
    // A tenth of the sales, each with one offer. The kinds 0 to 5 are equally common.
    assert_eq!(answer.rows(), ["300000 750000"]);
}

#[tokio::test]
async fn an_aggregate_goes_below_the_joins_that_only_look_up_its_keys() {
    let (_folder, ctx) = events_table(Device::Cpu).await;
    // Each `k` under 50 is twice in `d`, and the others are not there.
    let joined = "FROM t JOIN (SELECT k AS key, id % 3 AS third FROM t WHERE id < 200 AND k < 50) d ON k = key";
    let cases = [
        (
            "SELECT third, count(*), sum(id * 2), avg(k), max(v) FILTER (WHERE id < 99)",
            "GROUP BY third",
            true,
        ),
        ("SELECT count(*), min(id)", "WHERE third = 7", true),
        ("SELECT third + k % 2 g, sum(CAST(id AS DECIMAL(25, 2)) * 3)", "GROUP BY g", true),
        ("SELECT third, sum(id * third)", "GROUP BY third", false),
        // This fails on rows that the join drops.
        ("SELECT third, sum(1000 / (k - 60))", "GROUP BY third", false),
        ("SELECT third, sum(CAST(k * 2 + 20 AS TINYINT))", "GROUP BY third", false),
    ];
    for (select, rest, is_early) in cases {
        let sql = format!("{select} {joined} {rest}");
        run(&ctx, "SET hybrid_scan.early_aggregates = false").await;
        let late = query(&ctx, &sql).await;
        run(&ctx, "SET hybrid_scan.early_aggregates = true").await;
        let early = query(&ctx, &sql).await;
        assert_eq!(early.sorted_rows(), late.sorted_rows(), "{sql}");
        assert_eq!(text(&early).contains("folds=scan"), is_early, "{}", text(&early));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_probe_side_starts_when_its_keys_are_known_and_no_sooner() {
    let (_folder, ctx) = table(Device::Cpu, 40_000, [2, 4, 1]).await;
    run(&ctx, "SET datafusion.execution.target_partitions = 2").await;
    let sql = "SELECT b.v FROM t a JOIN t b ON a.id = b.id WHERE a.k = 3";
    let mut join = plan(&ctx, sql).await.unwrap();
    while join.name() != "HashJoinExec" {
        join = Arc::clone(join.children()[0]);
    }
    let [build, probe] = [0, 1].map(|side| Arc::clone(join.children()[side]));
    let streams = [0, 1].map(|partition| probe.execute(partition, ctx.task_ctx()).unwrap());
    tokio::time::sleep(Duration::from_millis(20)).await;
    assert_eq!(metric(&probe, "rows_decoded"), 0);

    execute(&ctx, build).await.unwrap();
    let read_unasked = async {
        while metric(&probe, "rows_decoded") < 400 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), read_unasked).await.unwrap();
    let mut rows = Vec::new();
    for stream in streams {
        rows.push(collect(stream).await.unwrap().iter().map(RecordBatch::num_rows).sum::<usize>());
    }
    assert_eq!(rows[0] + rows[1], 400);
}
