//! The ways to make a table or a scan from Rust.

use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::ScalarValue;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::DefaultParquetFileReaderFactory;
use datafusion::datasource::physical_plan::parquet::ParquetFileSchemaProvider;
use datafusion::datasource::physical_plan::parquet::{ParquetAccessPlan, ParquetRowSelection};
use datafusion::datasource::physical_plan::{FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::physical_expr::planner::logical2physical;
use datafusion::prelude::*;
use datafusion_hybrid_scan::{Device, HybridScanExec, HybridScanExt, HybridTable};
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use parquet::arrow::arrow_reader::RowSelection;
use parquet::schema::types::SchemaDescriptor;

use crate::common::*;

/// Writes [`events`] 0 to 2,999 in three row groups.
fn given_file(path: &Path) -> PartitionedFile {
    write_file(path, &events(0..3000), layout(1000, 100));
    PartitionedFile::new(path.to_str().unwrap(), path.metadata().unwrap().len())
}

/// A table of `part` 1, with rows 995 to 1,004 and 2,999, and `part` 2, with rows 10 to 12 and
/// 2,000 to 2,999.
pub fn table_with_selections(folder: &Path) -> HybridTable {
    let rows = RowSelection::from_consecutive_ranges([995..1005, 2999..3000].into_iter(), 3000);
    let mut plan = ParquetAccessPlan::new_all(3);
    plan.scan_selection(0, RowSelection::from_consecutive_ranges(std::iter::once(10..13), 1000));
    plan.skip(1);
    let mut files = vec![
        given_file(&folder.join("a.parquet")).with_extension(ParquetRowSelection::new(rows)),
        given_file(&folder.join("b.parquet")).with_extension(plan),
    ];
    for (file, part) in files.iter_mut().zip(1..) {
        file.partition_values = vec![ScalarValue::Int32(Some(part))];
    }
    let schema = TableSchema::builder(events(0..0).schema())
        .with_table_partition_cols(vec![Arc::new(Field::new("part", DataType::Int32, false))]);
    HybridTable::from_files(ObjectStoreUrl::local_filesystem(), schema.build(), files)
}

#[tokio::test]
async fn given_files_keep_their_selections() {
    let folder = tempfile::tempdir().unwrap();
    for device in DEVICES {
        let ctx = session(device);
        ctx.register_table("t", Arc::new(table_with_selections(folder.path()))).unwrap();
        run(&ctx, "SET datafusion.optimizer.repartition_file_min_size = 1").await;
        for stealing in [true, false] {
            let setting = "datafusion.execution.enable_file_stream_work_stealing";
            run(&ctx, &format!("SET {setting} = {stealing}")).await;
            for (sql, rows) in [
                ("SELECT count(*), min(id) FROM t", "1014 10"),
                ("SELECT count(*), sum(id) FROM t WHERE part = 1", "11 12994"),
                (
                    "SELECT part, id, file_row_index() FROM t WHERE k = 0 AND id < 2000",
                    "1 1000 1000",
                ),
                ("SELECT id FROM t ORDER BY id LIMIT 1 OFFSET 3", "995"),
                ("SELECT count(*) FROM (SELECT id FROM t LIMIT 1000 OFFSET 1010)", "4"),
            ] {
                assert_eq!(query(&ctx, sql).await.rows(), [rows], "{sql}");
            }
        }
    }
}

#[tokio::test]
async fn a_selection_that_does_not_fit_its_file_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let file = given_file(&folder.path().join("a.parquet"));
    let short = RowSelection::from_consecutive_ranges(std::iter::once(0..5), 2999);
    for file in [
        file.clone().with_extension(ParquetRowSelection::new(short)),
        file.with_extension(ParquetAccessPlan::new_all(2)),
    ] {
        let (store, schema) = (ObjectStoreUrl::local_filesystem(), events(0..0).schema());
        let table = Arc::new(HybridTable::from_files(store, schema, vec![file]));
        let error = session(Device::Cpu).read_table(table).unwrap().count().await.unwrap_err();
        assert!(error.to_string().contains("a.parquet"), "{error}");
    }
}

#[tokio::test]
async fn a_stock_config_becomes_a_hybrid_scan() {
    let folder = tempfile::tempdir().unwrap();
    let rows = RowSelection::from_consecutive_ranges(std::iter::once(950..1250), 3000);
    let file = given_file(&folder.path().join("a.parquet"));
    let schema = events(0..0).schema();
    let predicate = logical2physical(&col("k").eq(lit(0i64)), &schema);
    let source = Arc::new(ParquetSource::new(schema).with_predicate(predicate));
    let config = FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), source)
        .with_file(file.with_extension(ParquetRowSelection::new(rows)))
        .with_projection_indices(Some(vec![3, 0]))
        .unwrap()
        .with_limit(Some(2))
        .build();
    for device in DEVICES {
        let scan = Arc::new(HybridScanExec::try_new(config.clone()).unwrap());
        let answer = execute(&session(device), scan).await.unwrap();
        assert_eq!(answer.rows(), ["name-0 1000", "name-0 1100"]);
    }
}

fn stock_scan(
    source: ParquetSource,
    files: Vec<PartitionedFile>,
) -> datafusion::common::Result<Arc<HybridScanExec>> {
    let config = FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), Arc::new(source));
    HybridScanExec::try_new(config.with_file_group(files.into()).build()).map(Arc::new)
}

#[tokio::test]
async fn each_range_of_a_file_keeps_its_own_access_plan() {
    let folder = tempfile::tempdir().unwrap();
    let file = given_file(&folder.path().join("a.parquet"));
    let size = file.object_meta.size as i64;
    let part = |start, end, group| {
        let mut plan = ParquetAccessPlan::new_none(3);
        plan.scan(group);
        file.clone().with_range(start, end).with_extension(plan)
    };
    let files = vec![part(0, size / 2, 0), part(size / 2, size, 2)];
    let scan = stock_scan(ParquetSource::new(events(0..0).schema()), files).unwrap();
    let ids = cells(&execute(&session(Device::Cpu), scan).await.unwrap().batches);
    assert!(ids.iter().map(|row| row[0].parse::<i32>().unwrap()).eq((0..1000).chain(2000..3000)));
}

#[tokio::test]
async fn a_callers_reader_factory_reads_the_files() {
    let store = Arc::new(InMemory::new());
    let bytes = file_bytes(&events(0..300), layout(100, 10));
    let file = PartitionedFile::new("only/in/the/factory.parquet", bytes.len() as u64);
    store.put(file.path(), bytes.into()).await.unwrap();
    let source = ParquetSource::new(events(0..0).schema())
        .with_parquet_file_reader_factory(Arc::new(DefaultParquetFileReaderFactory::new(store)));
    for device in DEVICES {
        let scan = stock_scan(source.clone(), vec![file.clone()]).unwrap();
        let answer = execute(&session(device), scan).await.unwrap();
        assert_eq!(cells(&answer.batches), cells(&[events(0..300)]));
    }
}

#[test]
fn a_schema_provider_is_refused_and_not_ignored() {
    #[derive(Debug)]
    struct Fixed;
    impl ParquetFileSchemaProvider for Fixed {
        fn schema(
            &self,
            _: &SchemaDescriptor,
        ) -> datafusion::common::Result<arrow::datatypes::SchemaRef> {
            Ok(events(0..0).schema())
        }
    }
    let source = ParquetSource::new(events(0..0).schema()).with_schema_provider(Arc::new(Fixed));
    assert!(stock_scan(source, Vec::new()).unwrap_err().to_string().contains("schema provider"));
}

#[tokio::test]
async fn tables_and_views_from_before_the_switch_use_the_scan() {
    let folder = tempfile::tempdir().unwrap();
    given_file(&folder.path().join("a.parquet"));
    let (ctx, location) = (SessionContext::new(), folder.path().to_str().unwrap());
    register(&ctx, "registered", location).await;
    run(&ctx, &format!("CREATE EXTERNAL TABLE created STORED AS PARQUET LOCATION '{location}'"))
        .await;
    run(&ctx, "CREATE VIEW viewed AS SELECT * FROM created").await;
    let frame = ctx.read_parquet(location, Default::default()).await.unwrap();
    ctx.register_table("framed", frame.into_view()).unwrap();
    ctx.register_hybrid_parquet("own", location, Default::default()).await.unwrap();
    let sum =
        async |table: &str| query(&ctx, &format!("SELECT sum(id) FROM {table} WHERE k = 0")).await;
    assert!(scans(&sum("registered").await.plan).is_empty());
    assert_eq!(sum("own").await.metric("rows_decoded"), 30);

    ctx.enable_hybrid_scan().enable_hybrid_scan();
    // The stock scan has cached a listing without this file.
    given_file(&folder.path().join("b.parquet"));
    let frame = ctx.read_parquet(location, Default::default()).await.unwrap();
    let plan = frame.filter(col("k").eq(lit(0))).unwrap().create_physical_plan().await.unwrap();
    assert_eq!(execute(&ctx, plan).await.unwrap().metric("rows_decoded"), 60);
    for table in ["registered", "created", "viewed", "framed", "own"] {
        let answer = sum(table).await;
        assert_eq!(answer.rows(), ["87000"], "{table}");
        assert_eq!(answer.metric("rows_decoded"), 60, "{table}");
    }
}

#[tokio::test]
async fn locations_are_files_folders_or_globs() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["day=1/a.parquet", "day=2/b.parquet", "odd [1]/no extension"] {
        given_file(&folder.path().join(if name.contains('=') { "hive" } else { "" }).join(name));
    }
    std::fs::write(folder.path().join("hive/_SUCCESS"), "done").unwrap();
    let ctx = SessionContext::new();
    let open = async |location: &str| {
        let location = folder.path().join(location).display().to_string();
        let table = HybridTable::try_new(&ctx.state(), [location], Default::default()).await?;
        let rows = ctx.read_table(Arc::new(table))?;
        datafusion::common::Result::<_>::Ok((rows.schema().fields().len(), rows.count().await?))
    };
    assert_eq!(open("hive").await.unwrap(), (5, 6000));
    assert_eq!(open("hive/day=1/*.parquet").await.unwrap(), (5, 3000));
    assert_eq!(open("hive/*/*.parquet").await.unwrap(), (5, 6000));
    assert_eq!(open("hive/*=2/*.parquet").await.unwrap(), (5, 3000));
    assert_eq!(open("odd [1]/no extension").await.unwrap(), (4, 3000));
    assert!(open("absent").await.unwrap_err().to_string().contains("absent"));
}

#[tokio::test]
async fn skip_metadata_decides_whether_a_schema_keeps_it() {
    let folder = tempfile::tempdir().unwrap();
    let rows = events(0..10);
    let labels = std::collections::HashMap::from([("owner".to_owned(), "sales".to_owned())]);
    let schema = rows.schema().as_ref().clone().with_metadata(labels);
    write_file(
        folder.path().join("a.parquet"),
        &rows.with_schema(schema.into()).unwrap(),
        layout(10, 10),
    );
    for skip in [true, false] {
        let (ctx, options) = (SessionContext::new(), ParquetReadOptions::new().skip_metadata(skip));
        ctx.register_hybrid_parquet("t", folder.path().to_str().unwrap(), options).await.unwrap();
        let answer = query(&ctx, "SELECT * FROM t").await;
        assert_eq!(answer.batches[0].schema().metadata().get("owner").is_none(), skip);
    }
}

#[cfg(feature = "encryption")]
mod encryption {
    use arrow::datatypes::SchemaRef;
    use datafusion::common::Result;
    use datafusion::config::EncryptionFactoryOptions;
    use datafusion::execution::parquet_encryption::EncryptionFactory;
    use object_store::path::Path;
    use parquet::encryption::decrypt::FileDecryptionProperties;
    use parquet::encryption::encrypt::FileEncryptionProperties;

    use super::*;

    /// Gives each file a key of its own.
    #[derive(Debug)]
    struct KeyByName;

    fn key(path: &Path) -> Vec<u8> {
        path.filename().unwrap().bytes().cycle().take(16).collect()
    }

    #[async_trait::async_trait]
    impl EncryptionFactory for KeyByName {
        async fn get_file_encryption_properties(
            &self,
            _: &EncryptionFactoryOptions,
            _: &SchemaRef,
            path: &Path,
        ) -> Result<Option<Arc<FileEncryptionProperties>>> {
            Ok(Some(FileEncryptionProperties::builder(key(path)).build()?))
        }

        async fn get_file_decryption_properties(
            &self,
            _: &EncryptionFactoryOptions,
            path: &Path,
        ) -> Result<Option<Arc<FileDecryptionProperties>>> {
            Ok(Some(FileDecryptionProperties::builder(key(path)).build()?))
        }
    }

    #[test]
    fn a_factory_that_only_the_source_has_is_refused() {
        let source =
            ParquetSource::new(events(0..0).schema()).with_encryption_factory(Arc::new(KeyByName));
        assert!(
            stock_scan(source, Vec::new()).unwrap_err().to_string().contains("encryption factory")
        );
    }

    #[tokio::test]
    async fn a_factory_supplies_the_keys() {
        for device in DEVICES {
            let (folder, ctx) = (tempfile::tempdir().unwrap(), session(device));
            ctx.runtime_env().register_parquet_encryption_factory("by_name", Arc::new(KeyByName));
            let (folder, keys) = (folder.path().display(), "'format.crypto.factory_id' 'by_name'");
            for name in ["a", "b"] {
                let rows = "SELECT value AS id FROM range(3000)";
                run(&ctx, &format!("COPY ({rows}) TO '{folder}/{name}.parquet' OPTIONS ({keys})"))
                    .await;
            }
            let create = format!("CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{folder}/'");
            assert!(try_query(&ctx, &create).await.is_err());
            run(&ctx, &format!("{create} OPTIONS ({keys}); INSERT INTO t VALUES (5)")).await;
            assert_eq!(query(&ctx, "SELECT sum(id) FROM t WHERE id < 6").await.rows(), ["35"]);
        }
    }
}
