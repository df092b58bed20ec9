//! `hscan bench`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use parquet::basic::Compression;
use parquet::file::metadata::ParquetMetaDataReader;
use serde_json::{Value, json};

use super::{Folder, Run, assert_has};

impl Folder {
    /// The JSON that a benchmark wrote to `out.json`.
    fn report(&self) -> Value {
        serde_json::from_slice(&fs::read(self.0.path().join("out.json")).unwrap()).unwrap()
    }

    /// Its `results`.
    fn results(&self) -> Vec<Value> {
        self.report()["results"].as_array().unwrap().clone()
    }
}

#[test]
fn tpch_agrees_with_every_page_decoded_by_the_kernels() {
    let folder = Folder::new();
    let words = "bench tpch --scale 0.01 --data d --runs 1 --engines stock,gpu --json out.json";
    assert_has(&folder.hscan(words).on_gpu().exits(0).0, "The answers agree.");
    let on_gpu: Vec<_> = folder.results().into_iter().filter(|r| r["engine"] == "gpu").collect();
    assert_eq!(on_gpu.len(), 22);
    for result in on_gpu {
        assert!(result["gpu_pages"].as_u64() > Some(0), "{result}");
        assert!(result["cpu_pages"] == 0 && result["general_pages"] == 0, "{result}");
    }

    let words = "bench kernels d --only q6 --runs 1 --json out.json";
    assert_has(&folder.hscan(words).on_gpu().exits(0).0, "pinned copies");
    let is_snappy = |result: &Value| result["kernel"].as_str().unwrap().contains("snappy");
    assert!(folder.results().iter().any(is_snappy));

    assert_eq!(folder.hscan("bench data --scale 0.01 d").exits(0).1, "", "it is reused");
    assert_has(&folder.hscan("bench data --scale 0.02 d").exits(1).1, "not scale factor 0.02");
}

#[test]
fn bench_tells_wrong_answers_from_permitted_ones() {
    let folder = Folder::new();
    let cases = [
        ("values", "SELECT uuid() FROM t", Some("other values")),
        ("floats", "SELECT id, random() FROM t", Some("other floats")),
        (
            "order",
            "SELECT id, random() * 1e-12 + 1 AS r FROM t ORDER BY r, id",
            Some("another order"),
        ),
        ("rounding", "SELECT id, id + 1 + random() * 1e-12 FROM t", None),
        ("unordered", "SELECT id FROM t ORDER BY random()", None),
        ("cut_ties", "SELECT name, uuid() FROM t ORDER BY name LIMIT 5", None),
        ("whole_ties", "SELECT name, uuid() FROM t ORDER BY name LIMIT 105", Some("other values")),
    ];
    folder
        .write("a.sql", cases.map(|(name, sql, _)| format!("-- name: {name}\n{sql};\n")).concat());
    let words = "bench scan . --queries a.sql --runs 1 --engines stock,cpu --json out.json";
    assert_has(&folder.hscan(words).exits(1).1, "answers differ");
    let results = folder.results();
    assert_eq!(results.len(), 2 * cases.len());
    for ((name, _, how), pair) in cases.into_iter().zip(results.chunks(2)) {
        let expected = how.map(|how| format!("differs from stock: {how}"));
        assert_eq!(pair[1]["difference"].as_str(), expected.as_deref(), "{name}");
    }
}

#[test]
fn latency_delays_and_counts_each_engines_requests() {
    let folder = Folder::new();
    folder.write("a.sql", "-- name: a\nSELECT name FROM t WHERE id = 7;");
    let words = "--runs 1 --engines stock,cpu --latency 100 --json out.json";
    folder.hscan(&format!("bench scan . --queries a.sql {words}")).exits(0);
    let results = folder.results();
    assert_eq!(results.len(), 2);
    for result in results {
        assert!(result["requests"].as_u64() > Some(0), "{result}");
        assert!(result["bytes_served"].as_u64() > Some(0), "{result}");
        assert!(result["ms"].as_f64() >= Some(100.0), "{result}");
    }
}

#[test]
fn the_polars_layout_has_the_same_rows_in_other_pages() {
    let folder = Folder::new();
    folder.hscan("bench data --scale 0.001 a").exits(0);
    folder.hscan("bench data --scale 0.001 --layout polars p").exits(0);
    let rows = |name| folder.sql("--format csv", &format!("FROM '{name}/lineitem.parquet'"));
    assert_eq!(rows("a").exits(0).0, rows("p").exits(0).0);

    let file = fs::File::open(folder.0.path().join("p/lineitem.parquet")).unwrap();
    let footer = ParquetMetaDataReader::new().parse_and_finish(&file).unwrap();
    let mut plain = Vec::new();
    for chunk in footer.row_group(0).columns() {
        assert!(matches!(chunk.compression(), Compression::ZSTD(_)));
        assert_eq!(chunk.column_descr().max_def_level(), 1);
        if chunk.dictionary_page_offset().is_none() {
            plain.push(chunk.column_descr().name());
        }
    }
    assert_eq!(plain, ["l_quantity", "l_extendedprice", "l_discount", "l_tax", "l_comment"]);

    let mut mixed = folder.hscan("bench data --scale 0.001 --layout polars a");
    assert_has(&mixed.exits(1).1, "not in the polars layout");
}

#[test]
fn a_sweep_applies_each_set_of_values() {
    let folder = Folder::new();
    folder.write("a.sql", "-- name: a\nSELECT name FROM t WHERE id = 7;");
    let keys =
        ["pruning", "enable_page_index"].map(|key| format!("datafusion.execution.parquet.{key}"));
    let [groups, pages] = &keys;
    // For each race: the values that it was given, and whether statistics pruned a row group.
    let sweep = |vary| {
        let race = "bench scan . --queries a.sql --runs 1 --engines cpu --json out.json";
        let words = format!("{race} --sweep {groups}=false,true --sweep {pages}=false,true {vary}");
        folder.hscan(&words).exits(0);
        let outcome = |result: &Value| {
            let has_pruned = result["counts"]["row_groups_pruned_statistics"] != 0;
            json!([result["sweep"][groups], result["sweep"][pages], has_pruned])
        };
        folder.results().iter().map(outcome).collect::<Value>()
    };
    let (off, on) = ("false", "true");
    let together = json!([[off, off, false], [off, on, false], [on, off, true], [on, on, true]]);
    assert_eq!(sweep(""), together);
    let apart = json!([
        [null, null, true],
        [off, null, false],
        [on, null, true],
        [null, off, true],
        [null, on, true]
    ]);
    assert_eq!(sweep("--vary apart"), apart);
}

#[test]
fn results_outlast_a_failed_query_and_a_kill() {
    let folder = Folder::new();
    let suite = "-- name: broken\nSELECT absent FROM t;\n-- name: kept\nSELECT name FROM t;\n\
                 -- name: last\nSELECT 1;\n\
                 -- name: endless\nSELECT sum(value % 2) FROM range(1000000000000000);";
    folder.write("a.sql", suite);
    let words = "bench scan . --queries a.sql --runs 1 --engines stock --json out.json";
    let mut command = folder.hscan(words);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let has_come_far = lines.any(|line| line.unwrap().starts_with("last"));
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(has_come_far);
    let report = folder.report();
    assert_eq!(report["complete"], false);
    assert_eq!(report["errors"][0]["query"], "broken");
    assert_eq!(report["results"][0]["query"], "kept");
    assert!(report["results"][0]["phases_ms"]["time_elapsed_processing"].is_f64(), "{report}");

    assert_has(&folder.hscan(&format!("{words} --only broken,kept")).exits(1).1, "absent");
    assert_eq!(folder.report()["complete"], true);
}

#[test]
fn ceilings_cover_reads_and_copies() {
    let folder = Folder::new();
    folder.hscan("bench ceilings t.parquet --runs 1 --json out.json").on_gpu().exits(0);
    let results = folder.results();
    for name in ["pread", "memcpy", "to_device", "from_device"] {
        let found = results.iter().find(|result| result["ceiling"] == name).expect(name);
        assert!(found["gb_per_second"].as_f64() > Some(0.0), "{found}");
    }
}
