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
