//! How plans with the scan are optimized and executed.

use std::sync::Arc;

use datafusion::physical_plan::common::collect;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::{ExecutionPlan, execute_stream_partitioned};
use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::Device;
use futures::StreamExt;
use tempfile::TempDir;

use crate::common::*;

/// Table `t` of 8,000 [`events`] in eight files.
async fn eight_files(device: Device) -> (TempDir, SessionContext) {
    let (folder, ctx) = (tempfile::tempdir().unwrap(), session(device));
    for file in 0..8 {
        let rows = events(file * 1000..(file + 1) * 1000);
        write_file(folder.path().join(format!("{file}.parquet")), &rows, layout(500, 100));
    }
    register(&ctx, "t", folder.path()).await;
    (folder, ctx)
}

/// The rows of each partition, when each gives a batch and then they are drained one after another.
async fn rows_in_turn(ctx: &SessionContext, plan: &Arc<dyn ExecutionPlan>) -> Vec<usize> {
    let mut rows = Vec::new();
    let mut streams = execute_stream_partitioned(Arc::clone(plan), ctx.task_ctx()).unwrap();
    for stream in &mut streams {
        rows.push(stream.next().await.unwrap().unwrap().num_rows());
    }
    for (stream, rows) in streams.into_iter().zip(&mut rows) {
        *rows += collect(stream).await.unwrap().iter().map(|batch| batch.num_rows()).sum::<usize>();
    }
    rows
}

#[tokio::test]
async fn partitions_steal_work_only_where_allowed() {
    for device in DEVICES {
        let (folder, ctx) = eight_files(device).await;
        run(&ctx, "SET hybrid_scan.gpu_pass_bytes = 1; SET hybrid_scan.gpu_streams = 1").await;
        let scan = plan(&ctx, "SELECT id FROM t").await.unwrap();
        let rows = rows_in_turn(&ctx, &scan).await;
        assert!(rows[0] > 2000 && rows.iter().sum::<usize>() == 8000, "{rows:?}");

        let location = folder.path().display();
        let table = format!("ordered STORED AS PARQUET LOCATION '{location}/' WITH ORDER (id)");
        run(&ctx, &format!("CREATE EXTERNAL TABLE {table}")).await;
        let merge = plan(&ctx, "SELECT id FROM ordered ORDER BY id").await.unwrap();
        assert_eq!(rows_in_turn(&ctx, &scans(&merge)[0]).await, [2000; 4]);

        run(&ctx, "SET datafusion.execution.enable_file_stream_work_stealing = false").await;
        assert_eq!(rows_in_turn(&ctx, &scan).await, [2000; 4]);
    }
}

#[tokio::test]
async fn a_plan_gives_the_same_rows_each_time() {
    for device in DEVICES {
        let (_folder, ctx) = eight_files(device).await;
        let scan = plan(&ctx, "SELECT id FROM t WHERE k = 0").await.unwrap();
        let mut sum = plan(&ctx, "SELECT sum(id) FROM t WHERE k = 0").await.unwrap();
        for _ in 0..3 {
            assert_eq!(execute(&ctx, Arc::clone(&scan)).await.unwrap().num_rows(), 80);
            assert_eq!(execute(&ctx, Arc::clone(&sum)).await.unwrap().rows(), ["316000"]);
            sum = reset_plan_states(sum).unwrap();
        }
    }
}

#[tokio::test]
async fn a_partition_that_runs_alone_gives_its_own_rows_each_time() {
    let (_folder, ctx) = eight_files(Device::Cpu).await;
    let (scan, context) = (plan(&ctx, "SELECT id FROM t").await.unwrap(), ctx.task_ctx());
    // An unfinished stream of an earlier run is not taken for a sibling.
    let mut unfinished = scan.execute(1, Arc::clone(&context)).unwrap();
    unfinished.next().await.unwrap().unwrap();
    for partition in [0, 2, 3].map(|partition| scan.execute(partition, Arc::clone(&context))) {
        let batches = collect(partition.unwrap()).await.unwrap();
        assert_eq!(batches.iter().map(|batch| batch.num_rows()).sum::<usize>(), 2000);
    }
    drop(unfinished);
    for _ in 0..2 {
        let batches = collect(scan.execute(0, Arc::clone(&context)).unwrap()).await.unwrap();
        assert_eq!(batches.iter().map(|batch| batch.num_rows()).sum::<usize>(), 2000);
        let all = datafusion::physical_plan::collect(Arc::clone(&scan), Arc::clone(&context));
        let mut ids = cells(&all.await.unwrap()).concat();
        ids.sort_by_key(|id| id.parse::<u32>().unwrap());
        assert!(ids.into_iter().eq((0..8000).map(|id| id.to_string())));
    }
}

#[tokio::test]
async fn overlapping_and_abandoned_executions_share_no_work() {
    let (_folder, ctx) = eight_files(Device::Cpu).await;
    let scan = plan(&ctx, "SELECT id FROM t").await.unwrap();
    let abandoned = ctx.task_ctx();
    for partition in [0, 1] {
        drop(scan.execute(partition, Arc::clone(&abandoned)).unwrap());
    }
    let (contexts, mut rows) = ([ctx.task_ctx(), ctx.task_ctx()], [0, 0]);
    for partition in (0..4).rev() {
        for (context, rows) in contexts.iter().zip(&mut rows) {
            let batches = collect(scan.execute(partition, Arc::clone(context)).unwrap()).await;
            *rows += batches.unwrap().iter().map(|batch| batch.num_rows()).sum::<usize>();
        }
    }
    assert_eq!(rows, [8000, 8000]);
}

#[cfg(feature = "cli")]
mod tpch {
    use std::path::Path;

    use arrow::array::RecordBatch;
    use datafusion::physical_plan::displayable;
    use tpchgen::generators::*;
    use tpchgen_arrow::*;

    use super::*;

    const SCALE: f64 = 0.01;

    fn write(
        path: &Path,
        batches: impl Iterator<Item = Result<RecordBatch, arrow::error::ArrowError>>,
    ) {
        let batches: Vec<_> = batches.map(Result::unwrap).collect();
        let all = arrow::compute::concat_batches(&batches[0].schema(), &batches).unwrap();
        write_file(path, &all, layout(10_000, 2000));
    }

    /// The joins, with their modes, types and keys, and the tables beneath them.
    fn shape(plan: &Arc<dyn ExecutionPlan>) -> String {
        let line = displayable(&**plan).one_line().to_string();
        let inputs: Vec<_> = plan.children().into_iter().map(shape).collect();
        if let Some((path, _)) = line.split_once(".parquet") {
            path.rsplit('/').next().unwrap().to_owned()
        } else if plan.name().contains("Join") {
            let kind = line
                .split(", ")
                .filter(|part| part.contains("mode=") || part.contains("join_type="));
            format!("({} {})", kind.collect::<String>(), inputs.join(" "))
        } else {
            inputs.join(" ")
        }
    }

    #[tokio::test]
    async fn joins_are_ordered_as_for_the_stock_scan_and_filter_their_inputs() {
        let folder = tempfile::tempdir().unwrap();
        let (ours, stock) = (session(Device::Cpu), SessionContext::new_with_config(config()));
        macro_rules! tables {
            ($($name:literal $generator:ident $arrow:ident,)*) => {$(
                let path = folder.path().join(concat!($name, ".parquet"));
                write(&path, $arrow::new($generator::new(SCALE, 1, 1)));
                register(&ours, $name, &path).await;
                register(&stock, $name, &path).await;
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
        let text = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/tpch.sql");
        // At this scale no part of Q17's brand has its container.
        let text =
            std::fs::read_to_string(text).unwrap().replacen("= 'MED BOX'", "<> 'MED BOX'", 1);
        let text =
            text.lines().filter(|line| !line.starts_with("--")).collect::<Vec<_>>().join("\n");
        let queries: Vec<_> = text.split(';').filter(|sql| !sql.trim().is_empty()).collect();
        assert_eq!(queries.len(), 22);
        let mut decoded = Vec::new();
        for (sql, number) in queries.iter().zip(1..) {
            let (actual, expected) = (query(&ours, sql).await, query(&stock, sql).await);
            assert_eq!(shape(&actual.plan), shape(&expected.plan), "Q{number}");
            assert_eq!(actual.sorted_rows(), expected.sorted_rows(), "Q{number}");
            decoded.push(actual.metric("rows_decoded"));
        }
        run(&ours, "SET datafusion.optimizer.enable_dynamic_filter_pushdown = false").await;
        for number in [17, 20] {
            let without = query(&ours, queries[number - 1]).await.metric("rows_decoded");
            let with = decoded[number - 1];
            assert!(with * 5 < without * 3, "Q{number} decodes {with} rows, or else {without}");
        }
    }
}
