//! From a folder on disk to the answer: which files count, their partition values, and one schema.

use std::fs;
use std::sync::Arc;

use arrow::array::{ArrayRef, DictionaryArray, RecordBatch};
use arrow::datatypes::Int8Type;
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::{ParquetReadOptions, SessionContext};
use datafusion_hybrid_scan::{Device, HybridScanExt, HybridTable, NarrowWideTables};
use object_store::ObjectStoreExt;
use tempfile::TempDir;

use crate::common::*;
use crate::stores::Spy;

struct Folder {
    root: TempDir,
    ctx: SessionContext,
}

impl Folder {
    /// A file of one row for each name, whose `id` is its position.
    fn of(names: &[&str]) -> Self {
        let folder = Self { root: tempfile::tempdir().unwrap(), ctx: session(Device::Cpu) };
        for (name, id) in names.iter().zip(0..) {
            write_file(folder.path(name), &events(id..id + 1), layout(9, 9));
        }
        folder
    }

    /// Files `0.parquet` and so on, with the rows of these queries.
    async fn of_queries(queries: &[&str]) -> Self {
        let folder = Self::of(&[]);
        for (index, sql) in queries.iter().enumerate() {
            let rows = query(&folder.ctx, sql).await.batches.remove(0);
            write_file(folder.path(&format!("{index}.parquet")), &rows, layout(9, 9));
        }
        folder.create("").await;
        folder
    }

    fn path(&self, name: &str) -> String {
        self.root.path().join(name).display().to_string()
    }

    /// Makes the folder table `t`.
    async fn create(&self, columns: &str) {
        let sql = format!(
            "CREATE OR REPLACE EXTERNAL TABLE t {columns} STORED AS PARQUET LOCATION '{}'",
            self.path("")
        );
        run(&self.ctx, &sql).await;
    }

    async fn rows(&self, sql: &str) -> Vec<String> {
        query(&self.ctx, sql).await.sorted_rows()
    }

    async fn error(&self, sql: &str) -> String {
        try_query(&self.ctx, sql).await.unwrap_err().to_string()
    }
}

#[tokio::test]
async fn every_parquet_file_counts_and_nothing_else() {
    let data = [
        "a.parquet",
        "backfill/b.parquet",
        "2026/01/c.parquet",
        "000000_0",
        "d.parq",
        "e.pq",
        "F.PARQUET",
        "g.parquet.gzip",
        "part-0.c000",
        "h [1].parquet",
    ];
    let others = [
        "_temporary/0/a.parquet",
        ".staging/a.parquet",
        "_logs/0.checkpoint.parquet",
        "._a.parquet",
        "a.parquet.tmp",
        "_metadata",
    ];
    let folder = Folder::of(&[&data[..], &others].concat());
    for (name, text) in
        [("README", "Some notes."), ("a.csv", "1,2"), ("b.csv.gz", "x"), ("empty.parquet", "")]
    {
        fs::write(folder.path(name), text).unwrap();
    }
    std::os::unix::fs::symlink(folder.root.path(), folder.path("backfill/loop")).unwrap();
    std::os::unix::fs::symlink("2026/01", folder.path("latest")).unwrap();
    folder.create("").await;
    for statistics in [true, false] {
        run(&folder.ctx, &format!("SET datafusion.execution.collect_statistics = {statistics}"))
            .await;
        assert_eq!(folder.rows("SELECT count(*), sum(id) FROM t").await, ["10 45"]);
    }
    let named =
        format!("CREATE EXTERNAL TABLE one STORED AS PARQUET LOCATION '{}'", folder.path(data[9]));
    run(&folder.ctx, &named).await;
    assert_eq!(folder.rows("SELECT id FROM one").await, ["9"]);

    // DataFusion's own table keeps its extension and its rule on subfolders.
    let stock = Folder::of(&["a.parquet", "b.pq", "sub/c.parquet"]);
    register(&stock.ctx, "t", stock.path("")).await;
    assert_eq!(stock.rows("SELECT id FROM t").await, ["0"]);

    fs::write(folder.path("000001_0"), b"PAR1 and then the upload stopped").unwrap();
    assert!(folder.error("SELECT id FROM t").await.contains("000001_0"));
}

#[tokio::test]
async fn globs_links_and_named_files() {
    let folder =
        Folder::of(&["t/a.parquet", "t/day=1.parquet", "t/old/b.parquet", "blobs/x", "blobs/y"]);
    let register = async |name: &str, location: &str| {
        folder
            .ctx
            .register_hybrid_parquet(name, folder.path(location), Default::default())
            .await
            .unwrap()
    };
    register("top", "t/*.parquet").await;
    assert_eq!(folder.rows("SELECT id FROM top").await, ["0", "1"]);

    let link = folder.path("p=7/a.parquet");
    fs::create_dir(folder.path("p=7")).unwrap();
    for (target, row) in [("../blobs/x", "3 7"), ("../blobs/y", "4 7")] {
        std::os::unix::fs::symlink(target, &link).unwrap();
        if !folder.ctx.table_exist("linked").unwrap() {
            register("linked", "p=7/a.parquet").await;
        }
        assert_eq!(folder.rows("SELECT id, p FROM linked").await, [row]);
        fs::remove_file(&link).unwrap();
    }
    assert!(folder.error("SELECT count(*) FROM linked").await.contains("p=7/a.parquet"));
}

#[tokio::test]
async fn a_partition_is_found_however_its_writer_spelt_it() {
    let names = [
        "p=a%40b.com/month=01/a.parquet",
        "p=a@b.com/month=1/sub/a.parquet",
        "p=x%3Ay%2B%2C%3D%26%27/month=12/a.parquet",
        "p=__HIVE_DEFAULT_PARTITION__/month=NULL/a.parquet",
        "a.parquet",
    ];
    let folder = Folder::of(&names);
    folder.create("(id BIGINT, p VARCHAR, month INT) PARTITIONED BY (p, month)").await;
    let keys = vec![
        ("p".into(), arrow::datatypes::DataType::Utf8),
        ("month".into(), arrow::datatypes::DataType::Int32),
    ];
    let options = ParquetReadOptions::default().table_partition_cols(keys);
    run(&folder.ctx, "SET datafusion.execution.listing_table_ignore_subdirectory = false").await;
    folder.ctx.register_parquet("stock", folder.path(""), options).await.unwrap();
    for table in ["t", "stock"] {
        for (filter, ids) in [
            ("p = 'a@b.com'", &["0", "1"][..]),
            ("p = 'a@b.com' AND month = 1", &["0", "1"]),
            ("p = 'x:y+,=&'''", &["2"]),
            ("month IS NULL", &["3", "4"]),
            ("month = 12 OR id = 0", &["0", "2"]),
            ("month <> 1 AND 11 / (month - 1) = 1", &["2"]),
        ] {
            assert_eq!(
                folder.rows(&format!("SELECT id FROM {table} WHERE {filter}")).await,
                ids,
                "{filter}"
            );
        }
    }
    write_file(folder.path("p=z/month=May/a.parquet"), &events(0..1), layout(9, 9));
    assert!(folder.error("SELECT id FROM t").await.contains("month=May"));
}

#[tokio::test]
async fn partition_values_have_the_type_that_prints_them_back() {
    let names = [
        "month=9/code=007/day=2026-01-31/ok=true/a.parquet",
        "month=12/code=8/day=2026-02-01/ok=false/a.parquet",
    ];
    let folder = Folder::of(&names);
    write_file(
        folder.path("month=13/code=9/day=2026-03-01/ok=true/a.parquet"),
        &events(0..0),
        layout(9, 9),
    );
    fs::create_dir(folder.path("month=none")).unwrap();
    fs::write(folder.path("month=none/_SUCCESS"), "x").unwrap();
    folder.create("").await;
    let types = "SELECT DISTINCT arrow_typeof(month), arrow_typeof(day), arrow_typeof(ok) FROM t";
    assert_eq!(folder.rows(types).await, ["Int64 Date32 Boolean"]);
    assert_eq!(
        folder.rows("SELECT max(month), min(month), max(day) FROM t").await,
        ["12 9 2026-02-01"]
    );
    assert_eq!(
        folder.rows("SELECT code FROM t WHERE month = '9' AND day = '2026-01-31' AND ok").await,
        ["007"]
    );
    run(&folder.ctx, "INSERT INTO t VALUES (7, 0, 0, 's', 3, 'x', '2026-05-05', true)").await;
    assert_eq!(folder.rows("SELECT id, day FROM t WHERE month = 3").await, ["7 2026-05-05"]);

    let files = names.iter().rev().map(|name| folder.path(name));
    let list = HybridTable::try_new(&folder.ctx.state(), files, Default::default()).await.unwrap();
    folder.ctx.register_table("list", Arc::new(list)).unwrap();
    folder
        .ctx
        .register_hybrid_parquet("glob", folder.path("month=9/*/*/*/*.parquet"), Default::default())
        .await
        .unwrap();
    assert_eq!(folder.rows("SELECT id, month FROM list").await, ["0 9", "1 12"]);
    assert_eq!(folder.rows("SELECT id, month FROM glob").await, ["0 9"]);
}

#[tokio::test]
async fn a_lookup_lists_only_its_partition() {
    let (spy, ctx) = (Spy::with_events(0, 0, 1).await, session(Device::Cpu));
    for (id, folder) in (0..).zip(["y=1/m=01", "y=1/m=1", "y=1/m=2", "y=2/m=1"]) {
        let bytes = file_bytes(&events(id..id + 1), layout(9, 9));
        spy.put(&format!("t/{folder}/a.parquet").into(), bytes.into()).await.unwrap();
    }
    spy.register(&ctx).await;
    run(&ctx, "CREATE EXTERNAL TABLE typed (id BIGINT, y INT, m INT) STORED AS PARQUET PARTITIONED BY (y, m) LOCATION 'spy://lake/t/'").await;
    spy.take_log();
    assert_eq!(
        query(&ctx, "SELECT id FROM typed WHERE y = 1 AND m = 1").await.sorted_rows(),
        ["0", "1"]
    );
    let mut listed = spy.take_log().listed;
    listed.sort();
    assert_eq!(listed, ["t/y=1/m=01", "t/y=1/m=1"]);

    // With most of very many folders left, one listing is cheaper than one for each.
    let bytes = file_bytes(&events(9..10), layout(9, 9));
    for y in 3..300 {
        spy.put(&format!("t/y={y}/m=1/a.parquet").into(), bytes.clone().into()).await.unwrap();
    }
    assert_eq!(query(&ctx, "SELECT count(*) FROM typed WHERE y > 1").await.rows(), ["298"]);
    assert_eq!(spy.take_log().listed, ["t"]);
}

#[tokio::test]
async fn a_listing_is_kept_only_for_its_time_to_live() {
    let folder = Folder::of(&["a.parquet"]);
    run(&folder.ctx, "SET datafusion.runtime.list_files_cache_ttl = '10m'").await;
    folder.create("").await;
    write_file(folder.path("b.parquet"), &events(1..2), layout(9, 9));
    assert_eq!(folder.rows("SELECT id FROM t").await, ["0"]);
    run(&folder.ctx, "INSERT INTO t VALUES (2, 0, 0, 's')").await;
    assert_eq!(folder.rows("SELECT id FROM t").await, ["0", "1", "2"]);

    let other = Folder::of(&["a.parquet"]);
    register(&folder.ctx, "stock", other.path("")).await;
    assert_eq!(folder.rows("SELECT count(*) FROM stock").await, ["1"]);
    run(&folder.ctx, "INSERT INTO stock VALUES (3, 0, 0, 's')").await;
    assert_eq!(folder.rows("SELECT count(*) FROM stock").await, ["2"]);
}

#[tokio::test]
async fn types_and_spellings_merge() {
    let folder = Folder::of_queries(&[
        r#"SELECT 1 n, 10 "Amount", [named_struct('a', 1)] l, named_struct('P', [[1]]) s, map(['k'], [1]) m"#,
        r#"SELECT 2.5 n, 20 amount, named_struct('p', [[2]], 'q', 'x') s, map(['k'], [2.5]) m,
            arrow_cast([named_struct('b', 'y', 'a', 2)], 'LargeList(Struct("b": Utf8, "a": Int64))') l"#,
    ])
    .await;
    assert_eq!(
        folder.rows("SELECT sum(n), sum(amount), min(amount), count(amount) FROM t").await,
        ["3.5 30 10 2"]
    );
    assert_eq!(folder.rows("SELECT n FROM t WHERE amount = 10 AND n < 2").await, ["1.0"]);
    assert_eq!(
        folder.rows("SELECT l, s, m FROM t").await,
        [
            "[{a: 1, b: NULL}] {p: [[1]], q: NULL} {k: 1.0}",
            "[{a: 2, b: y}] {p: [[2]], q: x} {k: 2.5}"
        ]
    );

    let both = Folder::of_queries(&[r#"SELECT 1 a, 2 "A""#, r#"SELECT 3 "A""#]).await;
    assert_eq!(both.rows("SELECT a FROM t").await, ["1", "NULL"]);
    assert_eq!(both.rows(r#"SELECT "A" FROM t"#).await, ["2", "3"]);
}

#[tokio::test]
async fn a_column_that_cannot_merge_fails_only_the_queries_that_use_it() {
    let folder =
        Folder::of_queries(&["SELECT 1 id, 5 x", "SELECT 2 id, NULL x", "SELECT 3 id, [5] x"])
            .await;
    assert_eq!(folder.rows("SELECT sum(id), count(*) FROM t").await, ["6 3"]);
    for sql in ["SELECT * FROM t", "SELECT id FROM t WHERE x = 5", "SELECT count(x) FROM t"] {
        let error = folder.error(sql).await;
        assert!(
            ["column x", "0.parquet", "2.parquet"].iter().all(|part| error.contains(part)),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_wide_table_answers_the_same_when_it_is_narrowed() {
    let columns = Vec::from_iter((0..120).map(|n| format!("value + {n} AS c{n}"))).join(", ");
    let folder = Folder::of_queries(&[&format!("SELECT {columns} FROM range(5)")]).await;
    let narrowing = SessionContext::from(
        NarrowWideTables::first_in(SessionStateBuilder::new_with_default_features()).build(),
    );
    narrowing.register_hybrid_parquet("t", folder.path(""), Default::default()).await.unwrap();
    for (sql, is_narrowed) in [
        ("SELECT c119, c3 FROM t WHERE c50 > 51 ORDER BY c7 DESC LIMIT 2 OFFSET 1", true),
        ("SELECT count(*) FROM t", true),
        ("SELECT c1 % 2, sum(c2) FROM t WHERE c9 <> 10 GROUP BY 1 HAVING max(c4) > 0", true),
        ("SELECT c0 FROM t WHERE EXISTS (SELECT 1 FROM range(3) WHERE value = c1)", false),
        ("SELECT * FROM t WHERE c0 = 1", false),
    ] {
        assert_eq!(query(&narrowing, sql).await.sorted_rows(), folder.rows(sql).await, "{sql}");
        let plan = narrowing.sql(sql).await.unwrap().into_optimized_plan().unwrap();
        let is_narrow = |node: &LogicalPlan| {
            Ok(
                matches!(node, LogicalPlan::TableScan(scan) if scan.table_name.table() == "t" && scan.source.schema().fields().len() < 9),
            )
        };
        assert_eq!(plan.exists(is_narrow).unwrap(), is_narrowed, "{sql}");
    }
}

#[tokio::test]
async fn labels_may_together_outgrow_their_key_type() {
    let folder = Folder::of(&[]);
    for file in ["a", "b"] {
        let labels = Vec::from_iter((0..100).map(|n| format!("{file}{n:02}")));
        let labels: ArrayRef =
            Arc::new(DictionaryArray::<Int8Type>::from_iter(labels.iter().map(String::as_str)));
        write_file(
            folder.path(&format!("{file}.parquet")),
            &RecordBatch::try_from_iter([("c", labels)]).unwrap(),
            layout(999, 999),
        );
    }
    folder.create("").await;
    let sorted = query(&folder.ctx, "SELECT c FROM t GROUP BY c ORDER BY c").await.rows();
    assert_eq!((sorted.len(), &*sorted[0], &*sorted[199]), (200, "a00", "b99"));
}
