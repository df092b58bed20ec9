//! Files from other writers, read whole and filtered, against an unfiltered arrow-rs read.
//!
//! They are those of `apache/parquet-testing` and any others under `../shared/corpus`, or under
//! the folder that `HSCAN_TEST_CORPUS` names.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::Schema;
use datafusion::common::{Result, ScalarValue};
use datafusion::prelude::{DataFrame, ParquetReadOptions, SessionContext, ident, lit};
use datafusion_hybrid_scan::{Device, HybridScanExt};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::basic::{ConvertedType, Encoding};

use crate::common;

enum Outcome {
    /// The error names the file and has this text.
    Fails(&'static str),
    TooLarge,
    /// arrow-rs is no oracle for it. This query gives these rows.
    Gives(&'static str, &'static [&'static str]),
}

/// The files that are not compared with arrow-rs.
const EXCEPTIONS: &[(&str, Outcome)] = &[
    // Damaged on purpose.
    ("datapage_v1-corrupt-checksum.parquet", Outcome::Fails("checksum")),
    ("rle-dict-uncompressed-corrupt-checksum.parquet", Outcome::Fails("checksum")),
    // The footer's chunk lengths leave out the dictionary's header.
    ("nation.dict-malformed.parquet", Outcome::Fails("longer than its column chunk")),
    // arrow-rs cannot parse its footer, which has a list of the wrong element type.
    (
        "dict-page-offset-zero.parquet",
        Outcome::Gives(
            "SELECT count(*), min(l_partkey), sum(l_partkey) FROM t",
            &["39 1552 60528"],
        ),
    ),
    // No keys are given.
    ("encrypt_columns_plaintext_footer.parquet.encrypted", Outcome::Fails("")),
    ("uniform_encryption.parquet.encrypted", Outcome::Fails("encrypted")),
    // Two keys of 1 GiB each.
    ("large_string_map.brotli.parquet", Outcome::TooLarge),
    // arrow-rs believes its footer, which counts no rows although its row group has six.
    (
        "repeated_no_annotation.parquet",
        Outcome::Gives(
            r#"SELECT id, cardinality("phoneNumbers"['phone']) FROM t WHERE id > 3"#,
            &["4 1", "5 1", "6 3"],
        ),
    ),
    // arrow-rs wraps the dates that do not fit nanoseconds.
    (
        "int96_from_spark.parquet",
        Outcome::Gives(
            "SELECT arrow_cast(a, 'Int64') FROM t",
            &[
                "1704141296123456",
                "1704070800000000",
                "253402225200000000",
                "1735599600000000",
                "NULL",
                "9089380393200000000",
            ],
        ),
    ),
];

/// Columns of a file to filter on, at most.
const FILTERED_COLUMNS: usize = 4;

fn find(folder: &Path, files: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(folder).into_iter().flatten() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            find(&path, files);
        } else if path.extension().is_some_and(|end| end == "parquet" || end == "encrypted") {
            files.push(path);
        }
    }
}

#[tokio::test]
async fn on_the_cpu() {
    check_all(Device::Cpu).await;
}

#[tokio::test]
async fn on_the_gpu() {
    check_all(Device::Gpu).await;
}

async fn check_all(device: Device) {
    let beside = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/corpus");
    let folder = env::var_os("HSCAN_TEST_CORPUS").map_or(beside, PathBuf::from);
    let Ok(folder) = folder.canonicalize() else {
        return common::say_skipped(format!("there is no {}", folder.display()));
    };
    let (mut files, mut failures) = (Vec::new(), Vec::new());
    find(&folder, &mut files);
    assert!(!files.is_empty(), "{} has no Parquet file", folder.display());
    files.sort();
    for path in &files {
        let name = path.file_name().unwrap().to_str().unwrap();
        let failure = match EXCEPTIONS.iter().find(|exception| exception.0 == name) {
            Some((_, Outcome::TooLarge)) => None,
            Some((_, Outcome::Fails(cause))) => match rows(device, path, "SELECT * FROM t").await {
                Err(error) if [name, cause].iter().all(|part| error.contains(part)) => None,
                other => Some(format!("{:?}", other.map(|rows| rows.len()))),
            },
            Some((_, Outcome::Gives(sql, expected))) => match rows(device, path, sql).await {
                Ok(rows) if rows == *expected => None,
                other => Some(format!("{other:?}")),
            },
            None => compare(device, path).await.unwrap_or_else(|error| Some(error.to_string())),
        };
        failures.extend(failure.map(|failure| format!("{name}: {failure}")));
    }
    assert!(failures.is_empty(), "of {} files:\n{}", files.len(), failures.join("\n"));
}

/// One partition keeps the rows in order.
async fn open(device: Device, path: &Path) -> Result<SessionContext> {
    let ctx = common::session(device);
    common::run(&ctx, "SET datafusion.execution.target_partitions = 1").await;
    let options = ParquetReadOptions::default().file_extension("");
    ctx.register_hybrid_parquet("t", path.to_str().unwrap(), options).await?;
    Ok(ctx)
}

async fn rows(device: Device, path: &Path, sql: &str) -> Result<Vec<String>, String> {
    let answer = async { common::try_query(&open(device, path).await?, sql).await };
    answer.await.map(|answer| answer.rows()).map_err(|error| error.to_string())
}

/// The first query whose rows are not those of arrow-rs, if there is one.
async fn compare(device: Device, path: &Path) -> Result<Option<String>> {
    let ctx = open(device, path).await?;
    let table = ctx.table("t").await?;
    let schema = Arc::new(Schema::clone(table.schema().as_arrow()));
    let reader = ParquetRecordBatchReaderBuilder::try_new(fs::File::open(path)?)?;
    let own_schema = reader.schema().clone();
    let mut chunks = reader.metadata().row_groups().iter().flat_map(|group| group.columns());
    let needs_arrow_rs = chunks.any(|chunk| {
        chunk.column_descr().converted_type() == ConvertedType::INTERVAL
            || chunk.encodings().any(|encoding| encoding == Encoding::ALP)
    });
    let batches = reader.build()?.collect::<Result<Vec<_>, _>>()?;
    let whole = concat_batches(&own_schema, &batches)?;
    let columns = whole.columns().iter().zip(schema.fields());
    let columns = columns.map(|(column, field)| cast(column, field.data_type()));
    let whole = RecordBatch::try_new(schema.clone(), columns.collect::<Result<_, _>>()?)?;
    let oracle = SessionContext::new_with_config(common::config().with_target_partitions(1));
    let oracle = oracle.read_batch(whole.clone())?;

    let all = common::query(&ctx, "SELECT * FROM t").await;
    if whole.num_rows() > 0 && (all.metric("general_pages") > 0) != needs_arrow_rs {
        return Ok(Some(format!("arrow-rs decoded {} pages", all.metric("general_pages"))));
    }

    let mut filters = vec![lit(true)];
    let step = whole.num_columns().div_ceil(FILTERED_COLUMNS);
    for (field, values) in schema.fields().iter().zip(whole.columns()).step_by(step) {
        filters.push(ident(field.name()).is_null());
        if let Some(value) = middle(values).filter(|_| !field.data_type().is_nested()) {
            filters.push(ident(field.name()).eq(lit(value.clone())));
            filters.push(ident(field.name()).gt(lit(value)));
        }
    }
    for filter in filters {
        let read = async |frame: &DataFrame| -> Result<_> {
            let batches = frame.clone().filter(filter.clone())?.collect().await?;
            Ok(concat_batches(&schema, &batches)?)
        };
        if read(&table).await? != read(&oracle).await? {
            return Ok(Some(format!("wrong rows where {filter}")));
        }
    }
    Ok(None)
}

/// The first value from the middle on that is not null.
fn middle(values: &ArrayRef) -> Option<ScalarValue> {
    let row = (values.len() / 2..values.len()).find(|&row| values.is_valid(row))?;
    ScalarValue::try_from_array(values, row).ok()
}
