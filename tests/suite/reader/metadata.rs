//! The SQL functions that show metadata.

use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::{Device, register_metadata_functions};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::EnabledStatistics;
use tempfile::TempDir;

use super::sample;
use crate::common::{events, layout, query, session, try_query, write_file};

/// A folder with the sample as `a.parquet`, and a `b.parquet` that has no index of any kind.
fn folder() -> (SessionContext, TempDir) {
    let (ctx, folder) = (session(Device::Cpu), tempfile::tempdir().unwrap());
    register_metadata_functions(&ctx);
    std::fs::write(folder.path().join("a.parquet"), sample()).unwrap();
    std::fs::write(folder.path().join("_SUCCESS"), "not Parquet").unwrap();
    let bare = layout(100, 10)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true)
        .set_dictionary_enabled(false)
        .set_key_value_metadata(Some(vec![KeyValue::new("owner".into(), "ops".to_owned())]));
    write_file(folder.path().join("b.parquet"), &events(0..100), bare);
    (ctx, folder)
}

#[tokio::test]
async fn functions_show_each_part_of_a_footer() {
    let (ctx, folder) = folder();
    let cases: [(&str, &[&str]); 9] = [
        (
            "num_rows, row_groups, has_page_index FROM parquet_file('@')",
            &["1000 4 true", "100 1 false"],
        ),
        ("value FROM parquet_key_values('@/*.parquet') WHERE key = 'owner'", &["ops"]),
        (
            "physical_type, logical_type, arrow_type FROM parquet_schema('@/a.parquet') OFFSET 2",
            &["INT64 NULL Int64", "BYTE_ARRAY String Utf8"],
        ),
        (
            "min, max, null_count, codec FROM parquet_metadata('@') WHERE \"column\" = 'id' AND row_group = 0",
            &["0 249 0 SNAPPY", "NULL NULL NULL SNAPPY"],
        ),
        (
            "first_row, num_rows, min, max FROM parquet_page_index('@') WHERE \"column\" = 'id' AND row_group = 1 AND page = 4",
            &["200 50 450 499"],
        ),
        (
            "may_contain FROM parquet_bloom_probe('@', 'id', 300)",
            &["false", "true", "false", "false", "NULL"],
        ),
        ("count(*) FROM parquet_bloom_probe('@', 's', 'name-3') WHERE may_contain", &["4"]),
        (
            "stage, row_groups_skipped, rows_left FROM parquet_pruning('@/a.parquet', 'id = 300 AND s LIKE ''%x%''')",
            &["statistics 3 250", "page index 0 50", "bloom filters 0 50", "dictionaries 1 0"],
        ),
        (
            "obstacles FROM parquet_pruning('@/b.parquet', 'id = 300')",
            &[
                "id has no usable bounds",
                "id has no page index",
                "id has no bloom filter",
                "id has no dictionary",
            ],
        ),
    ];
    for (sql, expected) in cases {
        let sql = format!("SELECT {}", sql.replace('@', folder.path().to_str().unwrap()));
        assert_eq!(query(&ctx, &sql).await.rows(), expected, "{sql}");
    }
}

#[tokio::test]
async fn wrong_calls_say_what_is_wrong() {
    let (ctx, folder) = folder();
    for (call, expected) in [
        ("parquet_schema()", "parquet_schema takes a location"),
        ("parquet_schema(1)", "parquet_schema takes a location"),
        ("parquet_bloom_probe('@', 'id')", "a column's name and a value"),
        ("parquet_pruning('@')", "a location and a predicate"),
        ("parquet_bloom_probe('@', 'x', 1)", "has no leaf column x"),
        ("parquet_file('@/*.orc')", "no Parquet files at"),
        ("parquet_file('@/_SUCCESS')", "not a Parquet file"),
    ] {
        let sql = format!("SELECT * FROM {}", call.replace('@', folder.path().to_str().unwrap()));
        let error = try_query(&ctx, &sql).await.unwrap_err().to_string();
        assert!(error.contains(expected), "{call}: {error}");
    }
}
