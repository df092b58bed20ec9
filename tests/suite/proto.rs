//! Serialized plans.
#![cfg(feature = "proto")]

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::physical_plan::common::collect;
use datafusion::physical_plan::{ExecutionPlan, displayable};
use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::{Device, HybridScanCodec};
use datafusion_proto::bytes::*;
use datafusion_proto::physical_plan::DeduplicatingProtoConverter;

use crate::common::*;
use crate::tables::table_with_selections;

const QUERIES: [&str; 15] = [
    "SELECT id + 1, s, day FROM t WHERE k = 3 AND day = '1'",
    "SELECT id, file_row_index(), input_file_name() FROM t WHERE id % 999 = 0",
    "SELECT id FROM t ORDER BY id DESC LIMIT 3",
    "SELECT id FROM backwards WHERE k = 1 ORDER BY id DESC LIMIT 3",
    "SELECT count(*) FROM (SELECT id FROM t WHERE k > 50 LIMIT 7 OFFSET 2)",
    "SELECT b.v FROM t a JOIN t b ON a.id = b.id WHERE a.k = 3 AND a.id < 300",
    "SELECT id FROM t WHERE id > (SELECT max(id) - 3 FROM t WHERE k = 26)",
    "SELECT part, id FROM given WHERE id < 2003",
    "SELECT count(*) FROM given",
    "SELECT s, day, sum(id * k) FILTER (WHERE k > 9), count(DISTINCT k) FROM t GROUP BY s, day",
    "SELECT a.s, avg(b.k + 1) FROM t a, t b WHERE a.id = b.id AND a.s = b.s AND a.k < 9 GROUP BY a.s",
    "SELECT c.id FROM own a, t b, t c WHERE a.id = b.id AND b.v = c.v AND a.id < 9 AND b.k < 90",
    "SELECT k, count(DISTINCT id % 7) FROM t GROUP BY k",
    "WITH a AS (SELECT id, sum(k) n FROM t GROUP BY id) SELECT id FROM a WHERE n = (SELECT max(n) FROM a)",
    "SELECT id FROM own WHERE s = 'name-1' AND id < 50",
];

async fn lake(folder: &Path) -> SessionContext {
    for day in 0..2 {
        let rows = events(day * 4000..(day + 1) * 4000);
        write_file(folder.join(format!("t/day={day}/a.parquet")), &rows, layout(1000, 250));
    }
    let (ctx, location) = (session(Device::Cpu), folder.join("t").display().to_string());
    let table = format!("STORED AS PARQUET LOCATION '{location}/'");
    let statements = format!(
        "SET datafusion.optimizer.repartition_file_min_size = 1; CREATE EXTERNAL TABLE t {table};
         CREATE EXTERNAL TABLE backwards {table} WITH ORDER (id)
            OPTIONS ('format.enable_exact_reverse_scan' true)"
    );
    run(&ctx, &statements).await;
    register(&ctx, "own", folder.join("t/day=0")).await;
    ctx.register_table("given", Arc::new(table_with_selections(folder))).unwrap();
    ctx
}

/// This converter is the one that keeps a dynamic filter's two ends together.
fn encode(plan: Arc<dyn ExecutionPlan>) -> Bytes {
    let converter = DeduplicatingProtoConverter::default();
    physical_plan_to_bytes_with_proto_converter(plan, &HybridScanCodec, &converter).unwrap()
}

fn decode(bytes: &[u8], ctx: &SessionContext) -> Arc<dyn ExecutionPlan> {
    let (context, converter) = (ctx.task_ctx(), DeduplicatingProtoConverter::default());
    physical_plan_from_bytes_with_proto_converter(bytes, &context, &HybridScanCodec, &converter)
        .unwrap()
}

#[tokio::test]
async fn physical_plans_survive() {
    let folder = tempfile::tempdir().unwrap();
    let ctx = lake(folder.path()).await;
    run(&ctx, "SET datafusion.execution.batch_size = 500").await;
    for sql in QUERIES {
        let original = plan(&ctx, sql).await.unwrap();
        let text = displayable(&*original).indent(false).to_string();
        assert!(
            !sql.starts_with("WITH")
                || text.contains("SharedExec") && text.contains("PiecewiseExec")
        );
        let (bytes, expected) = (encode(original), query(&ctx, sql).await.sorted_rows());
        assert!(!expected.is_empty(), "{sql}");
        for device in DEVICES {
            let other = session(device);
            let copy = decode(&bytes, &other);
            assert_eq!(displayable(&*copy).indent(false).to_string(), text);
            let answer = execute(&other, copy).await.unwrap();
            assert_eq!(answer.sorted_rows(), expected, "{sql}");
            if sql.contains("JOIN") {
                assert_eq!(answer.metric("rows_decoded"), 6, "the join's filter arrives");
            }
        }
    }
}

#[tokio::test]
async fn logical_plans_survive() {
    let folder = tempfile::tempdir().unwrap();
    let ctx = lake(folder.path()).await;
    for sql in QUERIES {
        let original = ctx.sql(sql).await.unwrap().into_optimized_plan().unwrap();
        let bytes = logical_plan_to_bytes_with_extension_codec(&original, &HybridScanCodec);
        let other = SessionContext::new();
        let (bytes, context) = (bytes.unwrap(), other.task_ctx());
        let copy = logical_plan_from_bytes_with_extension_codec(&bytes, &context, &HybridScanCodec);
        let copy = other.state().create_physical_plan(&copy.unwrap()).await.unwrap();
        assert!(!scans(&copy).is_empty(), "{sql}");
        let answer = execute(&other, copy).await.unwrap();
        assert_eq!(answer.sorted_rows(), query(&ctx, sql).await.sorted_rows(), "{sql}");
    }
}

#[tokio::test]
async fn partitions_in_separate_processes_return_each_row_once() {
    if let Some(argument) = child_argument() {
        let (partition, path) = argument.split_once(' ').unwrap();
        let ctx = session(Device::Cpu);
        let plan = decode(&std::fs::read(path).unwrap(), &ctx);
        let stream = plan.execute(partition.parse().unwrap(), ctx.task_ctx()).unwrap();
        let rows = Answer { batches: collect(stream).await.unwrap(), plan }.rows();
        return rows.iter().for_each(|row| eprintln!("row {row}"));
    }
    let folder = tempfile::tempdir().unwrap();
    let (ctx, path) = (lake(folder.path()).await, folder.path().join("plan"));
    for sql in ["SELECT id, day FROM t WHERE k < 9", "SELECT id, part FROM given"] {
        let original = plan(&ctx, sql).await.unwrap();
        let partitions = original.properties().partitioning.partition_count();
        assert_eq!((original.name(), partitions), ("HybridScanExec", 4));
        std::fs::write(&path, encode(original)).unwrap();
        let mut rows = Vec::new();
        for partition in 0..partitions {
            let output = child(&format!("{partition} {}", path.display()), [("", ""); 0]);
            let lines = String::from_utf8(output.stderr).unwrap();
            rows.extend(
                lines.lines().filter_map(|line| Some(line.strip_prefix("row ")?.to_owned())),
            );
        }
        rows.sort_unstable();
        assert_eq!(rows, query(&ctx, sql).await.sorted_rows());
    }
}
