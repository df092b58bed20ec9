//! TPC-H's queries at a small scale: their answers, their plans, and what crosses the bus.

use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use datafusion::physical_plan::{ExecutionPlan, displayable};
use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::Device;
use tempfile::TempDir;
use tpchgen::generators::*;
use tpchgen_arrow::*;

use crate::common::*;

const SCALE: f64 = 0.01;

/// Writes the tables, and registers them with each of `sessions`.
async fn tables(sessions: &[&SessionContext]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    macro_rules! tables {
        ($($name:literal $generator:ident $arrow:ident,)*) => {$(
            let path = folder.path().join(concat!($name, ".parquet"));
            let batches: Vec<RecordBatch> =
                $arrow::new($generator::new(SCALE, 1, 1)).map(Result::unwrap).collect();
            let all = concat_batches(&batches[0].schema(), &batches).unwrap();
            write_file(&path, &all, layout(10_000, 2000));
            for ctx in sessions {
                register(ctx, $name, &path).await;
            }
        )*};
    }
    tables! {
        "customer" CustomerGenerator CustomerArrow,
        "lineitem" LineItemGenerator LineItemArrow,
        "nation" NationGenerator NationArrow,
        "orders" OrderGenerator OrderArrow,
        "part" PartGenerator PartArrow,
        "partsupp" PartSuppGenerator PartSuppArrow,
        "region" RegionGenerator RegionArrow,
        "supplier" SupplierGenerator SupplierArrow,
    }
    folder
}

fn queries() -> Vec<String> {
    let text = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/tpch.sql");
    // At this scale no part of Q17's brand has its container.
    let text = std::fs::read_to_string(text).unwrap().replacen("= 'MED BOX'", "<> 'MED BOX'", 1);
    let text = text.lines().filter(|line| !line.starts_with("--")).collect::<Vec<_>>().join("\n");
    let all =
        Vec::from_iter(text.split(';').filter(|sql| !sql.trim().is_empty()).map(String::from));
    assert_eq!(all.len(), 22);
    all
}

/// The joins, with their modes and types, and the tables beneath them.
fn shape(plan: &Arc<dyn ExecutionPlan>) -> String {
    let line = displayable(&**plan).one_line().to_string();
    let inputs: Vec<_> = plan.children().into_iter().map(shape).collect();
    if let Some((path, _)) = line.split_once(".parquet") {
        path.rsplit('/').next().unwrap().to_owned()
    } else if plan.name().ends_with("JoinExec") {
        let kind =
            line.split(", ").filter(|part| part.contains("mode=") || part.contains("join_type="));
        format!("({} {})", kind.collect::<String>(), inputs.join(" "))
    } else {
        inputs.join(" ")
    }
}

#[tokio::test]
async fn answers_are_the_stock_scans_and_so_are_the_joins_without_our_estimates() {
    let (ours, stock) = (session(Device::Cpu), SessionContext::new_with_config(config()));
    let (_folder, queries) = (tables(&[&ours, &stock]).await, queries());
    let mut decoded = Vec::new();
    for (sql, number) in queries.iter().zip(1..) {
        let (actual, expected) = (query(&ours, sql).await, query(&stock, sql).await);
        assert_eq!(actual.sorted_rows(), expected.sorted_rows(), "Q{number}");
        decoded.push(actual.metric("rows_decoded"));
        run(&ours, "SET hybrid_scan.join_sides = false").await;
        assert_eq!(shape(&plan(&ours, sql).await.unwrap()), shape(&expected.plan), "Q{number}");
        run(&ours, "SET hybrid_scan.join_sides = true").await;
    }
    run(&ours, "SET datafusion.optimizer.enable_dynamic_filter_pushdown = false").await;
    for number in [5, 7, 8, 9, 17, 20, 21] {
        let without = query(&ours, &queries[number - 1]).await.metric("rows_decoded");
        let with = decoded[number - 1];
        assert!(with * 3 < without, "Q{number} decodes {with} rows, or else {without}");
    }
}

#[tokio::test]
async fn only_states_and_joined_rows_cross_the_bus() {
    let ctx = session_with(Device::Gpu, config().with_target_partitions(1), Arc::default());
    let (_folder, queries) = (tables(&[&ctx]).await, queries());
    let [q1, q17] = [query(&ctx, &queries[0]).await, query(&ctx, &queries[16]).await];

    // Q17 returns the rows of its parts from both its scans of `lineitem`, and no others.
    let count = "SELECT count(*) FROM lineitem JOIN part ON l_partkey = p_partkey
        WHERE p_brand = 'Brand#23' AND p_container <> 'MED BOX'";
    let joined: usize = query(&ctx, count).await.rows()[0].parse().unwrap();
    for scan in scans(&q17.plan).iter().filter(|scan| shape(scan) == "lineitem") {
        assert_eq!(["rows_decoded", "cpu_pages"].map(|name| metric(scan, name)), [joined, 0]);
        // Their three columns, and a mask of all rows.
        let (down, most) = (metric(scan, "bytes_from_device"), joined * 40 + 60_175 / 8 + 2048);
        assert!(down <= most, "{down} bytes for {joined} rows");
    }

    run(&ctx, "SET hybrid_scan.partial_aggregates = false").await;
    let unfolded = query(&ctx, &queries[0]).await;
    assert_eq!(q1.rows(), unfolded.rows());
    let [states, rows] = [q1, unfolded].map(|answer| answer.metric("bytes_from_device"));
    assert!(states * 100 < rows, "{states} bytes, or else {rows}");
}
