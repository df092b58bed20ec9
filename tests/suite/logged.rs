//! Tables that are kept under a log. `python/tests` compares with those formats' own libraries.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::stats::Precision;
use datafusion::common::{Result, ScalarValue, Statistics};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::{DeletedRows, Device, HybridScanExt, HybridTable};

use crate::common::*;

async fn open(ctx: &SessionContext, name: &str, location: impl AsRef<Path>) -> Result<()> {
    ctx.register_hybrid_parquet(name, location.as_ref().to_str().unwrap(), Default::default()).await
}

async fn error_of(ctx: &SessionContext, sql: &str) -> String {
    try_query(ctx, sql).await.unwrap_err().to_string()
}

#[tokio::test]
async fn a_folder_that_holds_such_a_table_is_not_listed() {
    for (marker, advice) in [
        ("_delta_log/00000000000000000000.json", "register_hybrid_parquet"),
        ("metadata/v1.metadata.json", "read_iceberg"),
        (".hoodie/hoodie.properties", "Hudi's own library"),
    ] {
        let (folder, ctx) = (tempfile::tempdir().unwrap(), session(Device::Cpu));
        write_file(folder.path().join("t/data/a.parquet"), &events(0..3), layout(9, 9));
        let marker = folder.path().join("t").join(marker);
        fs::create_dir_all(marker.parent().unwrap()).unwrap();
        fs::write(marker, "{}").unwrap();
        let error = open(&ctx, "t", folder.path()).await.unwrap_err().to_string();
        assert!(error.contains(advice), "{error}");
        open(&ctx, "t", folder.path().join("**/*.parquet")).await.unwrap();
        assert_eq!(query(&ctx, "SELECT count(*) FROM t").await.rows(), ["3"]);
    }
}

/// Parts 0 and 1, of 3,000 ids each, with their row counts and the bounds of `id`.
fn given_table(folder: &Path, deleted: &[u64]) -> Arc<HybridTable> {
    let schema = events(0..0).schema();
    let file = |part: i64| {
        let (path, first) = (folder.join(format!("{part}.parquet")), part * 3000);
        write_file(&path, &events(first..first + 3000), layout(1000, 250));
        let mut statistics = Statistics::new_unknown(&schema).with_num_rows(Precision::Exact(3000));
        let id = &mut statistics.column_statistics[0];
        id.min_value = Precision::Exact(ScalarValue::from(first));
        id.max_value = Precision::Exact(ScalarValue::from(first + 2999));
        let deleted = if part == 0 { deleted } else { &[] };
        (PartitionedFile::from_path(path.display().to_string()).unwrap())
            .with_partition_values(vec![ScalarValue::from(part)])
            .with_statistics(Arc::new(statistics))
            .with_extension(DeletedRows::new(deleted.iter().copied()))
    };
    let files = vec![file(0), file(1)];
    let part = Arc::new(Field::new("part", DataType::Int64, false));
    let schema = TableSchema::builder(schema).with_table_partition_cols(vec![part]).build();
    Arc::new(HybridTable::from_files(ObjectStoreUrl::local_filesystem(), schema, files))
}

#[tokio::test]
async fn deleted_rows_are_left_out_of_rows_and_statistics() {
    let folder = tempfile::tempdir().unwrap();
    // A whole row group, and the ends of the others.
    let deleted = Vec::from_iter([2999, 0, 0, 999].into_iter().chain(1000..2000));
    for device in DEVICES {
        let ctx = session(device);
        ctx.register_table("t", given_table(folder.path(), &deleted)).unwrap();
        run(&ctx, "SET datafusion.optimizer.repartition_file_min_size = 1").await;
        let count = query(&ctx, "SELECT count(*) FROM t").await;
        assert_eq!(count.rows(), ["4997"]);
        assert!(scans(&count.plan).is_empty());
        for (sql, rows) in [
            ("SELECT min(id), max(id), count(id) FROM t WHERE part = 0", "1 2998 1997"),
            ("SELECT sum(id) FROM t WHERE id BETWEEN 998 AND 2000", "2998"),
            ("SELECT id, file_row_index() FROM t ORDER BY id LIMIT 1 OFFSET 998", "2000 2000"),
        ] {
            assert_eq!(query(&ctx, sql).await.rows(), [rows], "{sql}");
        }
    }
    let ctx = session(Device::Cpu);
    ctx.register_table("t", given_table(folder.path(), &[3000])).unwrap();
    let error = error_of(&ctx, "SELECT count(*) FROM t").await;
    assert!(error.contains("0.parquet: row 3000"), "{error}");
    // A file that its partition value rules out is never opened.
    assert_eq!(query(&ctx, "SELECT sum(k) FROM t WHERE part % 2 = 1").await.rows(), ["148500"]);
}

/// The rows of a query whose logical and then physical plan have been serialized.
#[cfg(feature = "proto")]
async fn rows_after_travel(ctx: &SessionContext, sql: &str) -> Vec<String> {
    use datafusion_proto::bytes::*;
    let (codec, task) = (&datafusion_hybrid_scan::HybridScanCodec, ctx.task_ctx());
    let logical = ctx.sql(sql).await.unwrap().into_unoptimized_plan();
    let sent = logical_plan_to_bytes_with_extension_codec(&logical, codec).unwrap();
    let logical = logical_plan_from_bytes_with_extension_codec(&sent, &task, codec).unwrap();
    let physical = ctx.state().create_physical_plan(&logical).await.unwrap();
    let sent = physical_plan_to_bytes_with_extension_codec(physical, codec).unwrap();
    let physical = physical_plan_from_bytes_with_extension_codec(&sent, &task, codec).unwrap();
    execute(ctx, physical).await.unwrap().sorted_rows()
}

#[cfg(feature = "proto")]
#[tokio::test]
async fn deleted_rows_travel_with_a_plan() {
    let (folder, ctx) = (tempfile::tempdir().unwrap(), session(Device::Cpu));
    ctx.register_table("t", given_table(folder.path(), &[0, 2])).unwrap();
    assert_eq!(rows_after_travel(&ctx, "SELECT id FROM t WHERE id < 4").await, ["1", "3"]);
}

#[cfg(not(feature = "delta"))]
#[tokio::test]
async fn a_delta_table_needs_its_feature() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("_delta_log")).unwrap();
    let error = open(&session(Device::Cpu), "t", folder.path()).await.unwrap_err();
    assert!(error.to_string().contains("`delta` feature"), "{error}");
}

#[cfg(feature = "delta")]
mod delta {
    use object_store::ObjectStoreExt;
    use serde_json::{Value, json};

    use super::*;
    use crate::stores::Spy;

    /// A log whose commits are written by hand, of files of [`events`].
    struct Table(tempfile::TempDir);

    fn metadata(type_of_k: &str) -> Value {
        fn field((name, kind): (&str, &str)) -> Value {
            json!({"name": name, "type": kind, "nullable": true, "metadata": {}})
        }
        let fields =
            [("id", "long"), ("day", "date"), ("k", type_of_k), ("s", "string")].map(field);
        let schema = json!({"type": "struct", "fields": fields}).to_string();
        json!({"metaData": {
            "id": "t", "format": {"provider": "parquet", "options": {}}, "schemaString": schema,
            "partitionColumns": ["day"], "configuration": {},
        }})
    }

    impl Table {
        /// Version 0 has ids 0 to 9 on one day, and 10 to 19 on the next.
        fn new() -> Self {
            let table = Self(tempfile::tempdir().unwrap());
            let protocol = json!({"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}});
            let adds = [table.add(0, "2024-01-01"), table.add(10, "2024-01-02")];
            table.commit(0, &[[protocol, metadata("long")], adds].concat());
            table
        }

        fn path(&self, name: &str) -> std::path::PathBuf {
            self.0.path().join(name)
        }

        /// Writes a file of ten ids, and returns its action.
        fn add(&self, first: i64, day: &str) -> Value {
            let path = self.path(&format!("t/{first} .parquet"));
            write_file(&path, &events(first..first + 10), layout(5, 5));
            let stats = json!({
                "numRecords": 10, "nullCount": {"id": 0},
                "minValues": {"id": first}, "maxValues": {"id": first + 9},
            });
            json!({"add": {
                "path": format!("{first}%20.parquet"), "size": path.metadata().unwrap().len(),
                "partitionValues": {"day": day}, "stats": stats.to_string(),
                "modificationTime": 1, "dataChange": true,
            }})
        }

        fn commit(&self, version: u64, actions: &[Value]) {
            let lines = Vec::from_iter(actions.iter().map(Value::to_string));
            fs::create_dir_all(self.path("t/_delta_log")).unwrap();
            let path = self.path(&format!("t/_delta_log/{version:020}.json"));
            fs::write(path, lines.join("\n")).unwrap();
        }
    }

    #[tokio::test]
    async fn a_variant_column_is_read() {
        let table = Table(tempfile::tempdir().unwrap());
        let path = table.path("t/a.parquet");
        crate::variants::write(&path, 0, vec![Some(r#"{"size":5}"#.into()), None], &[]);
        let fields = [("id", "long"), ("v", "variant")].map(
            |(name, kind)| json!({"name": name, "type": kind, "nullable": true, "metadata": {}}),
        );
        let mut described = metadata("long");
        described["metaData"]["schemaString"] =
            json!({"type": "struct", "fields": fields}).to_string().into();
        described["metaData"]["partitionColumns"] = json!([]);
        let protocol = json!({"protocol": {
            "minReaderVersion": 3, "minWriterVersion": 7,
            "readerFeatures": ["variantType"], "writerFeatures": ["variantType"],
        }});
        let add = json!({"add": {
            "path": "a.parquet", "size": path.metadata().unwrap().len(),
            "partitionValues": {}, "modificationTime": 1, "dataChange": true,
        }});
        table.commit(0, &[protocol, described, add]);
        let ctx = session(Device::Cpu);
        open(&ctx, "t", table.path("t")).await.unwrap();
        let sql = "SELECT variant_to_json(v), variant_get(v, 'size', 'Int64') FROM t ORDER BY id";
        assert_eq!(query(&ctx, sql).await.rows(), [r#"{"size":5} 5"#, "NULL NULL"]);
    }

    // Tests run on a current-thread runtime, which the kernel's own executor cannot use.
    #[tokio::test]
    async fn each_query_reads_the_newest_version_unless_one_is_named() {
        for device in DEVICES {
            let (table, ctx) = (Table::new(), session(device));
            let location = table.path("t").display().to_string();
            run(&ctx, &format!("CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{location}'"))
                .await;
            let one = query(&ctx, "SELECT * FROM t WHERE id = 11").await;
            assert_eq!(one.rows(), ["11 2024-01-02 7 name-1"]);
            assert_eq!(one.metric("files_opened"), 1);

            let remove = json!({"remove": {"path": "0%20.parquet", "dataChange": true}});
            table.commit(1, &[remove, table.add(20, "2024-01-01")]);
            open(&ctx, "first", table.path("t@v0")).await.unwrap();
            for (name, sum) in [("t", "245"), ("first", "45")] {
                let sql = format!("SELECT sum(id) FROM {name} WHERE day < '2024-01-02'");
                assert_eq!(query(&ctx, &sql).await.rows(), [sum]);
                #[cfg(feature = "proto")]
                assert_eq!(rows_after_travel(&ctx, &sql).await, [sum]);
            }
            let totals = query(&ctx, "SELECT count(*), min(id) FROM t").await;
            assert_eq!(totals.rows(), ["20 10"]);
            assert!(scans(&totals.plan).is_empty());
        }
    }

    #[tokio::test]
    async fn a_folder_that_is_named_like_a_version_is_itself() {
        let (table, ctx) = (Table::new(), session(Device::Cpu));
        write_file(table.path("t@v0/a.parquet"), &events(0..3), layout(9, 9));
        open(&ctx, "t", table.path("t@v0")).await.unwrap();
        assert_eq!(query(&ctx, "SELECT count(*) FROM t").await.rows(), ["3"]);
    }

    #[tokio::test]
    async fn a_changed_column_and_an_insert_are_errors() {
        let (table, ctx) = (Table::new(), session(Device::Cpu));
        open(&ctx, "t", table.path("t")).await.unwrap();
        let error = error_of(&ctx, "INSERT INTO t SELECT * FROM t").await;
        assert!(error.contains("a Delta table cannot be inserted into"), "{error}");
        table.commit(1, &[metadata("double")]);
        let error = error_of(&ctx, "SELECT id FROM t WHERE k = 7").await;
        assert!(error.contains("column k") && error.contains("register it again"), "{error}");
        assert_eq!(query(&ctx, "SELECT sum(id) FROM t").await.rows(), ["190"]);
    }

    #[tokio::test]
    async fn a_version_is_read_once_from_the_sessions_own_store() {
        let (table, spy) = (Table::new(), Spy::with_events(0, 0, 1).await);
        for name in ["t/0 .parquet", "t/10 .parquet", "t/_delta_log/00000000000000000000.json"] {
            let path = object_store::path::Path::parse(name).unwrap();
            spy.put(&path, fs::read(table.path(name)).unwrap().into()).await.unwrap();
        }
        let ctx = session(Device::Cpu);
        ctx.register_object_store(&"spy://lake".parse().unwrap(), Arc::clone(&spy) as _);
        open(&ctx, "t", "spy://lake/t").await.unwrap();
        assert_eq!(query(&ctx, "SELECT sum(id) FROM t").await.rows(), ["190"]);
        spy.take_log();
        open(&ctx, "again", "spy://lake/t/").await.unwrap();
        assert_eq!(query(&ctx, "SELECT count(*) FROM again").await.rows(), ["20"]);
        let log = spy.take_log();
        assert_eq!((log.listed, log.bytes), (vec!["t/_delta_log".to_owned()], 0));
    }
}
