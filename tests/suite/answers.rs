//! Queries that a shortcut in pruning, ordering or caching would answer wrongly, or refuse.

use std::fs;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, RecordBatch, StructArray};
use arrow::datatypes::{DataType, Field};
use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::{Device, HybridScanExt};
use parquet::basic::Compression;
use parquet::file::metadata::SortingColumn;
use tempfile::TempDir;

use crate::common::*;

/// A session with a table for each `name AS query`, which holds that query's rows in a file.
async fn with_tables(device: Device, tables: &[&str]) -> (TempDir, SessionContext) {
    let (folder, ctx) = (tempfile::tempdir().unwrap(), session(device));
    for (name, rows) in tables.iter().map(|table| table.split_once(" AS ").unwrap()) {
        let path = folder.path().join(format!("{name}.parquet"));
        run(&ctx, &format!("COPY ({rows}) TO '{}'", path.display())).await;
        register(&ctx, name, path).await;
    }
    (folder, ctx)
}

fn ints(values: &[i32]) -> ArrayRef {
    Arc::new(Int32Array::from(values.to_vec()))
}

#[tokio::test]
async fn casts_and_negations_find_their_rows_whatever_is_cached() {
    for (values, filter, row) in [
        ("(-5), (0), (5)", "CAST(x AS BOOLEAN) IS FALSE", "0"),
        ("(-2147483648), (-7), (5)", "-x < -100", "-2147483648"),
        ("(1), (300)", "TRY_CAST(x AS TINYINT) IS NOT DISTINCT FROM NULL", "300"),
        ("(1), (300)", "TRY_CAST(x AS TINYINT) IS NULL", "300"),
    ] {
        for (device, limit) in [(Device::Cpu, "0K"), (Device::Cpu, "50M"), (Device::Gpu, "0K")] {
            let table = format!("t AS SELECT CAST(column1 AS INT) x FROM (VALUES {values})");
            let (_folder, ctx) = with_tables(device, &[&table]).await;
            run(&ctx, &format!("SET datafusion.runtime.metadata_cache_limit = '{limit}'")).await;
            for _ in 0..2 {
                let answer = query(&ctx, &format!("SELECT x FROM t WHERE {filter}")).await;
                assert_eq!(answer.rows(), [row], "{filter} with a cache of {limit}");
            }
        }
    }
}

#[tokio::test]
async fn a_volatile_key_is_drawn_once_for_each_row() {
    let tables = ["t AS SELECT value id FROM range(100000)", "three AS SELECT 3 k"];
    let (_folder, ctx) = with_tables(Device::Cpu, &tables).await;
    let drawn = "(SELECT CAST(floor(random() * 10) AS BIGINT) r, id FROM t)";
    let joined = query(&ctx, &format!("SELECT id FROM three JOIN {drawn} ON k = r")).await;
    // Ten standard deviations.
    assert!((9000..11_000).contains(&joined.num_rows()), "{}", joined.num_rows());
    let best = query(&ctx, &format!("SELECT r FROM {drawn} ORDER BY r, id LIMIT 9000")).await;
    assert!(best.rows() == ["0"; 9000]);
}

#[tokio::test]
async fn a_declared_order_counts_only_for_the_columns_that_it_names() {
    let id = Arc::new(Field::new("id", DataType::Int32, false));
    let nested: ArrayRef = Arc::new(StructArray::from(vec![(id, ints(&[1, 2, 3]))]));
    let columns = [("s", nested), ("a", ints(&[1, 2, 3])), ("id", ints(&[3, 1, 2]))];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let only_id = batch.project(&[2]).unwrap().schema();
    // The leaves are `s.id`, `a` and `id`.
    for keys in [&[0][..], &[1, 2], &[0, 2], &[7], &[-1, 2]] {
        let key = |&column_idx| SortingColumn { column_idx, descending: false, nulls_first: false };
        let properties = layout(10, 10).set_sorting_columns(Some(keys.iter().map(key).collect()));
        let (folder, ctx) = (tempfile::tempdir().unwrap(), session(Device::Cpu));
        write_file(folder.path().join("a.parquet"), &batch, properties);
        let location = folder.path().to_str().unwrap();
        register(&ctx, "whole", location).await;
        let options = datafusion::prelude::ParquetReadOptions::default().schema(&only_id);
        ctx.register_hybrid_parquet("part", location, options).await.unwrap();
        for table in ["whole", "part"] {
            let answer = query(&ctx, &format!("SELECT id FROM {table} ORDER BY id")).await;
            assert_eq!(answer.rows(), ["1", "2", "3"], "{table} sorted by {keys:?}");
        }
    }
}

#[tokio::test]
async fn a_file_that_is_rewritten_with_its_size_and_time_is_read_afresh() {
    for device in DEVICES {
        let (folder, ctx) = (tempfile::tempdir().unwrap(), session(device));
        run(&ctx, "SET hybrid_scan.gpu_cache_bytes = 1048576").await;
        let path = folder.path().join("t.parquet");
        let write = |values| {
            let batch = RecordBatch::try_from_iter([("x", ints(values))]).unwrap();
            write_file(&path, &batch, layout(10, 10).set_compression(Compression::UNCOMPRESSED));
            fs::File::options().write(true).open(&path).unwrap()
        };
        let before = write(&[1, 2, 3]).metadata().unwrap();
        register(&ctx, "t", &path).await;
        let queries = ["SELECT max(x) FROM t", "SELECT sum(x) FROM t WHERE x % 2 = 1"];
        for (sql, row) in queries.iter().zip(["3", "4"]) {
            assert_eq!(query(&ctx, sql).await.rows(), [row]);
        }
        let file = write(&[7, 8, 9]);
        file.set_modified(before.modified().unwrap()).unwrap();
        assert_eq!(file.metadata().unwrap().len(), before.len());
        for (sql, row) in queries.iter().zip(["9", "16"]) {
            assert_eq!(query(&ctx, sql).await.rows(), [row], "{sql} on {device}");
        }
    }
}

#[tokio::test]
async fn lambdas_windows_and_joins_on_maps_run() {
    let tables = [
        "t AS SELECT 0 pad, 5 n, named_struct('a', 10, 'l', [1, 2]) s",
        "l AS SELECT 1 a, 2 b, 3 k",
        "r AS SELECT 3 k, '0' u, '0' v",
        "m AS SELECT column1 id, map(['a'], [column1]) m FROM (VALUES (1), (2))",
    ];
    let (_folder, ctx) = with_tables(Device::Cpu, &tables).await;
    run(&ctx, "SET datafusion.sql_parser.dialect = 'duckdb'").await;
    let window = "SELECT a, b, row_number() OVER (PARTITION BY a, b ORDER BY
            CASE WHEN u = '0' THEN 1 ELSE 2 END, CASE WHEN v = '0' THEN 1 ELSE 2 END)
        FROM l JOIN r ON l.k = r.k AND nvl(v, '0') = '0'";
    for (sql, rows) in [
        ("SELECT array_transform(s.l, x -> x + s.a) FROM t", &["[11, 12]"][..]),
        ("SELECT n FROM t WHERE array_transform(s.l, x -> x + n)[2] = 7", &["5"]),
        (window, &["1 2 1"]),
        ("SELECT x.id, y.id FROM m x JOIN m y ON x.m = y.m", &["1 1", "2 2"]),
    ] {
        assert_eq!(query(&ctx, sql).await.sorted_rows(), rows, "{sql}");
    }
}

#[tokio::test]
async fn a_strings_first_characters_are_tested_as_a_prefix() {
    let rows = "SELECT column1 s FROM (VALUES (''), ('a'), ('ab'), ('abc'), ('ac'), ('é'), ('éa'), ('éab'),
        ('a\u{10ffff}z'), ('b%'), (NULL))";
    let starts = ["substr(s, 1, 2)", "left(s, 1)", "left(s, 0)", "left(s, -1)", "substr(s, 2, 1)"];
    let tests = [
        "= 'a'",
        "<> 'ab'",
        "= ''",
        "IN ('éa', 'a', 'abc', 'b%', 'a\u{10ffff}')",
        "NOT IN ('é', 'ab', 'x', 'y')",
        "NOT IN ('a', 'ab', 'x', 'y', NULL)",
    ];
    for device in DEVICES {
        let (_folder, ctx) = with_tables(device, &[&format!("t AS {rows}")]).await;
        run(&ctx, &format!("CREATE TABLE written AS {rows}")).await;
        for filter in starts.iter().flat_map(|start| tests.map(|test| format!("{start} {test}"))) {
            let expected = query(&ctx, &format!("SELECT s FROM written WHERE {filter}")).await;
            let answer = query(&ctx, &format!("SELECT s FROM t WHERE {filter}")).await;
            assert_eq!(answer.sorted_rows(), expected.sorted_rows(), "{filter}");
        }
        let beyond = query(&ctx, "SELECT s FROM t WHERE substr(s, 1, 2) = 'üx'").await;
        assert_eq!(beyond.metric("bytes_scanned"), 0);
    }
}

#[tokio::test]
async fn functions_and_casts_of_an_element_are_applied() {
    let table =
        "t AS SELECT [-1.5e0, 2.5e0] l, map(['k'], ['two']) m, [named_struct('s', '007')] p,
        [named_struct('a', 1, 'b', 10)] q";
    let cases = [
        ("abs(l[1])", "1.5"),
        ("isnan(l[2])", "false"),
        ("upper(m['k'])", "TWO"),
        ("length(p[1]['s'])", "3"),
        ("cardinality(l)", "2"),
        ("CAST(l AS DOUBLE[][])[3] IS NULL", "true"),
        ("arrow_cast(q, 'LargeList(Struct(\"b\": Int64, \"c\": Int64))')[1]['b']", "1"),
        ("cardinality(arrow_cast(q, 'LargeList(Struct(\"b\": Int64, \"c\": Int64))'))", "1"),
        ("CAST(CAST(l AS INT[]) AS DOUBLE[])[2]", "2.0"),
        ("CAST(CAST(l AS INT[]) AS VARCHAR[])[1]", "-1"),
        ("CAST(CAST(p[1] AS STRUCT<s INT>) AS STRUCT<s VARCHAR>)['s']", "7"),
    ];
    for device in DEVICES {
        let (_folder, ctx) = with_tables(device, &[table]).await;
        for (expr, value) in cases {
            let sql = format!("SELECT {expr} FROM t WHERE CAST({expr} AS VARCHAR) = '{value}'");
            assert_eq!(query(&ctx, &sql).await.rows(), [value], "{expr}");
        }
    }
}

#[tokio::test]
async fn keys_that_are_drawn_or_have_lambdas_are_evaluated_where_they_were_planned() {
    let tables = [
        "f AS SELECT value % 10 k, value v FROM range(20000)",
        "d AS SELECT value k, value % 3 r FROM range(10)",
    ];
    let (_folder, ctx) = with_tables(Device::Cpu, &tables).await;
    run(&ctx, "SET datafusion.sql_parser.dialect = 'databricks'").await;
    let cases = [
        ("SELECT r, random(), sum(v) FROM f JOIN d USING (k) GROUP BY 1, 2", 20_000),
        ("SELECT array_transform([r], x -> x + 1), avg(v) FROM f JOIN d USING (k) GROUP BY 1", 3),
        (
            "SELECT array_transform([n], x -> x + n), sum(n), max(n)
             FROM (SELECT r + f.k % 2 + v * 0 n FROM f LEFT JOIN d USING (k)) GROUP BY 1",
            4,
        ),
    ];
    for (sql, groups) in cases {
        assert_eq!(query(&ctx, sql).await.num_rows(), groups, "{sql}");
    }
}

#[tokio::test]
async fn no_join_filter_goes_below_totals_that_it_could_make_fail() {
    let tables = [
        "f AS SELECT value % 1000 k, CAST(value < 1000 AS BIGINT) v FROM range(20000)",
        "d AS SELECT value k FROM range(10) WHERE value <> 5",
    ];
    let (_folder, ctx) = with_tables(Device::Cpu, &tables).await;
    run(&ctx, "SET datafusion.optimizer.join_reordering = false").await;
    let tests = [
        ("sum(v) * 2 > 1", true),
        ("100 / sum(v) > 1", false),
        ("sqrt(sum(v)) > 0", false),
        ("arrow_cast(sum(v), 'UInt32') % 2 = 1", false),
    ];
    for is_ours in [true, false] {
        run(&ctx, &format!("SET hybrid_scan.join_filters = {is_ours}")).await;
        for (having, is_filtered) in tests {
            let sql = format!(
                "SELECT d.k FROM d JOIN (SELECT k FROM f GROUP BY k HAVING {having}) a USING (k)"
            );
            let answer = query(&ctx, &sql).await;
            assert_eq!(
                (answer.num_rows(), answer.metric("rows_decoded") < 20_000),
                (9, is_filtered),
                "{sql}"
            );
        }
    }
}

#[tokio::test]
async fn a_join_on_a_floats_text_keeps_the_group_of_both_zeros_whole() {
    let tables = [
        "z AS SELECT CASE WHEN value % 2 = 0 THEN 0e0 ELSE -1 * 0e0 END f FROM range(1000)",
        "s AS SELECT '0.0' s",
    ];
    let (_folder, ctx) = with_tables(Device::Cpu, &tables).await;
    let sql =
        "SELECT c FROM s JOIN (SELECT f, count(*) c FROM z GROUP BY f) ON s = CAST(f AS VARCHAR)";
    assert_eq!(query(&ctx, sql).await.rows(), ["1000"]);
}

#[tokio::test]
async fn a_narrow_dictionary_key_needs_room_only_for_its_groups() {
    let (folder, ctx) = with_tables(Device::Cpu, &[]).await;
    let path = folder.path().join("t.parquet");
    let rows = "SELECT concat(value / 5000, '_', value % 100) s, value % 100 v FROM range(20000)";
    let write = format!(
        "SET datafusion.execution.target_partitions = 1;
        COPY ({rows}) TO '{}' OPTIONS ('max_row_group_size' 5000)",
        path.display()
    );
    run(&ctx, &write).await;
    register(&ctx, "t", path).await;
    let sql =
        "SELECT arrow_cast(s, 'Dictionary(Int8, Utf8)'), count(*) FROM t WHERE v < 25 GROUP BY 1";
    assert_eq!(query(&ctx, sql).await.num_rows(), 100);
}
