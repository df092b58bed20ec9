//! Runs `tests/sql/*.slt` on each device.
//!
//! `$DIR` is an empty folder but for these files:
//!
//! - `events/{0,1}.parquet`: [`events`] 0 to 19,999, in row groups of 2,000 and pages of 500, with
//!   bloom filters. Table `t` reads them.
//! - `sorted/{0,1}.parquet`: the same rows, with footers that declare their order by `id`.
//! - `spark.parquet` and `impala.parquet`: INT96 timestamps of 1970-01-02 and 9999-12-31.
//!
//! After a query that scans Parquet, the table `scan` has its `plan` and a column for each metric.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use async_trait::async_trait;
use datafusion::common::{DataFusionError, Result};
use datafusion::physical_plan::displayable;
use datafusion::prelude::SessionContext;
use parquet::data_type::{Int96, Int96Type};
use parquet::file::metadata::{KeyValue, SortingColumn};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Runner};

use crate::common::*;

struct Session(SessionContext);

#[async_trait]
impl AsyncDB for Session {
    type Error = DataFusionError;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>> {
        let answer = try_query(&self.0, sql).await?;
        let plan = displayable(&*answer.plan).indent(false).to_string();
        assert!(!plan.contains("DataSourceExec: file_groups"), "{sql} used the stock scan");
        if !sql.ends_with("FROM scan") {
            let mut columns: Vec<(String, ArrayRef)> =
                vec![("plan".into(), Arc::new(StringArray::from(vec![plan])))];
            let metrics = scans(&answer.plan).first().and_then(|scan| scan.metrics());
            let metrics = metrics.iter().flat_map(|metrics| metrics.iter());
            for name in metrics.map(|metric| metric.value().name()).collect::<BTreeSet<_>>() {
                let value = Int64Array::from(vec![answer.metric(name) as i64]);
                columns.push((name.into(), Arc::new(value)));
            }
            self.0.deregister_table("scan")?;
            self.0.register_batch("scan", RecordBatch::try_from_iter(columns)?)?;
        }
        let types = vec![DefaultColumnType::Any; answer.plan.schema().fields().len()];
        Ok(DBOutput::Rows { types, rows: cells(&answer.batches) })
    }

    async fn shutdown(&mut self) {}
}

fn write_int96(path: &Path, metadata: Option<KeyValue>) {
    let schema = Arc::new(parse_message_type("message m { required int96 ts; }").unwrap());
    let properties = layout(10, 10).set_key_value_metadata(metadata.map(|pair| vec![pair])).build();
    let mut file =
        SerializedFileWriter::new(File::create(path).unwrap(), schema, properties.into()).unwrap();
    let mut group = file.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    let julian_days = [2_440_589, 5_373_484].map(|day| Int96::from(vec![0, 0, day]));
    column.typed::<Int96Type>().write_batch(&julian_days, None, None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    file.close().unwrap();
}

fn write_fixtures(folder: &Path) {
    for file in 0..2 {
        let rows = events(file * 10_000..(file + 1) * 10_000);
        let blooms = layout(2000, 500).set_bloom_filter_enabled(true);
        write_file(folder.join(format!("events/{file}.parquet")), &rows, blooms);
        let by_id = SortingColumn { column_idx: 0, descending: false, nulls_first: false };
        let sorted = layout(2000, 500).set_sorting_columns(Some(vec![by_id]));
        write_file(folder.join(format!("sorted/{file}.parquet")), &rows, sorted);
    }
    let spark = KeyValue::new("org.apache.spark.version".into(), "3.5.1".to_owned());
    write_int96(&folder.join("spark.parquet"), Some(spark));
    write_int96(&folder.join("impala.parquet"), None);
}

async fn run_file(name: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/sql/{name}.slt"));
    let mut failures = String::new();
    for device in DEVICES {
        let folder = tempfile::tempdir().unwrap();
        write_fixtures(folder.path());
        let ctx = session(device);
        register(&ctx, "t", folder.path().join("events")).await;
        let script = fs::read_to_string(&path).unwrap();
        let script = script.replace("$DIR", folder.path().to_str().unwrap());
        let mut runner = Runner::new(|| std::future::ready(Ok(Session(ctx.clone()))));
        runner.add_label(&device.to_string());
        for record in sqllogictest::parse_with_name(&script, format!("{name}.slt")).unwrap() {
            if let Err(error) = runner.run_async(record).await {
                failures += &format!("on the {device}: {}\n", error.display(false));
            }
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

macro_rules! files {
    ($($(#[$condition:meta])* $name:ident),*) => {$(
        $(#[$condition])*
        #[tokio::test]
        async fn $name() {
            run_file(stringify!($name)).await;
        }
    )*};
}

files!(
    dynamic_filters,
    #[cfg(feature = "encryption")]
    encryption,
    lakes,
    ordering,
    projection,
    settings,
    statistics,
    writes
);
