//! The `hscan` binary, as a user runs it.

#![cfg(feature = "cli")]

use std::fs;
use std::io::{BufRead, BufReader, Cursor, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};

use arrow::ipc::reader::StreamReader;
use datafusion_hybrid_scan::internals::doc_file;
use parquet::basic::Compression;
use parquet::file::metadata::ParquetMetaDataReader;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::emulator::{emulator_env, gpu_env, is_emulated};

const ENGINES: [&str; 2] = ["hybrid", "builtin"];

/// A working folder with `t.parquet`: `id` from 0 to 999, and `name`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.write("t.parquet", doc_file());
        folder
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// `hscan` with these words, and none of this process's settings or credentials.
    fn hscan(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hscan"));
        command.current_dir(self.0.path()).env_clear().stdin(Stdio::null());
        command.args(words.split_whitespace());
        command
    }

    /// The same, with `t` registered and `sql` to run.
    fn sql(&self, words: &str, sql: &str) -> Command {
        let mut command = self.hscan(words);
        command.args(["--table", "t=t.parquet", "-c", sql]);
        command
    }

    /// The JSON that a benchmark wrote to `out.json`.
    fn report(&self) -> Value {
        serde_json::from_slice(&fs::read(self.0.path().join("out.json")).unwrap()).unwrap()
    }

    /// Its `results`.
    fn results(&self) -> Vec<Value> {
        self.report()["results"].as_array().unwrap().clone()
    }
}

trait Run {
    /// Checks the exit code, and returns standard output and standard error.
    fn exits(&mut self, code: i32) -> (String, String);

    fn on_gpu(&mut self) -> &mut Self;
}

impl Run for Command {
    #[track_caller]
    fn exits(&mut self, code: i32) -> (String, String) {
        let output = self.output().unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        assert_eq!(output.status.code(), Some(code), "{out}{err}");
        (out, err)
    }

    fn on_gpu(&mut self) -> &mut Self {
        let inherited = std::env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH");
        self.envs(inherited).envs(gpu_env())
    }
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

#[test]
fn text_formats() {
    let folder = Folder::new();
    let sql =
        "SELECT id, nullif(name, 'name-1') AS n, [id, 7] AS l FROM t WHERE id < 2 ORDER BY id";
    let table = "+----+--------+--------+\n\
                 | id | n      | l      |\n\
                 +----+--------+--------+\n\
                 | 0  | name-0 | [0, 7] |\n\
                 | 1  | NULL   | [1, 7] |\n\
                 +----+--------+--------+\n";
    let csv = "id,n,l\n0,name-0,\"[0, 7]\"\n1,,\"[1, 7]\"\n";
    let json = "{\"id\":0,\"n\":\"name-0\",\"l\":[0,7]}\n{\"id\":1,\"n\":null,\"l\":[1,7]}\n";
    for (format, expected) in [("table", table), ("csv", csv), ("ndjson", json), ("none", "")] {
        let (out, err) = folder.sql(&format!("--timing --format {format}"), sql).exits(0);
        assert_eq!(out, expected);
        assert!(err.starts_with("2 rows in ") && err.ends_with(" ms\n"), "{err}");
    }
    assert_eq!(folder.sql("--format csv", "SELECT id FROM t WHERE id < 0").exits(0).0, "id\n");
}

#[test]
fn arrow_is_one_stream_for_each_query() {
    let sql = "SET datafusion.execution.batch_size = 100; SELECT * FROM t WHERE id < 0; FROM t";
    let mut bytes = Cursor::new(Folder::new().sql("--format arrow", sql).output().unwrap().stdout);
    for expected in [0, 1000] {
        let reader = StreamReader::try_new(&mut bytes, None).unwrap();
        assert_eq!(reader.schema().fields().len(), 2);
        assert_eq!(reader.map(|batch| batch.unwrap().num_rows()).sum::<usize>(), expected);
    }
    assert_eq!(bytes.position(), bytes.get_ref().len() as u64);
}

#[test]
fn statements_share_a_session_and_stop_at_the_first_error() {
    let folder = Folder::new();
    folder.write("a.sql", "-- one; two\nFROM v;;\nSELEC 2;\nSELECT 3");
    let mut command = folder.sql("--format csv -f a.sql", "CREATE VIEW v AS SELECT ';' AS a");
    let (out, err) = command.exits(1);
    assert_eq!(out, "a\n;\n");
    assert_has(&err, "SELEC at Line: 3");

    let script = fs::File::open(folder.0.path().join("a.sql")).unwrap();
    assert_has(&folder.hscan("").stdin(script).exits(1).1, "v' not found");
}

#[test]
fn errors_name_their_cause() {
    let folder = Folder::new();
    folder.write("x/bad.parquet", "not a Parquet file");
    for (words, code, cause) in [
        ("--table t=absent.parquet", 1, "absent.parquet"),
        ("--table t=absent.parquet --engine builtin", 1, "absent.parquet"),
        ("--table t=x/bad.parquet", 1, "bad.parquet"),
        ("-f absent.sql", 1, "absent.sql"),
        ("--table t", 2, "NAME=LOCATION"),
        ("--device tpu", 2, "auto, gpu or cpu"),
        ("bench data --scale 0 d", 2, "0.001"),
        ("bench tpch --only q23", 1, "no query is named q23"),
        ("bench scan . --only like --set hybrid_scan.absent=1", 1, "absent"),
        ("bench scan . --only like --sweep hybrid_scan.absent=1,2", 1, "absent"),
        ("bench scan . --sweep hybrid_scan.gpu_streams=1,,2", 2, "a value is empty"),
        ("bench ceilings absent.parquet", 1, "absent.parquet"),
        ("--gpu-memory-limit 40", 2, "K, M or G"),
    ] {
        assert_has(&folder.hscan(words).exits(code).1, cause);
    }
}

#[test]
fn both_engines_take_the_same_locations() {
    let folder = Folder::new();
    for name in ["it's [a].parquet", "lake/day=1/a.parquet", "lake/day=2/a.parquet"] {
        folder.write(name, doc_file());
    }
    folder.write("lake/_SUCCESS", "");
    folder.write("c.csv", "x\n5\n");
    let sql = r#"SELECT count(*) AS n FROM "a;b.C"; SELECT count(*) AS n FROM lake WHERE day = '2';
                 SELECT count(day) AS n FROM 'lake/'; SELECT count(*) AS n FROM 't*.parquet';
                 FROM 'c.csv'"#;
    for engine in ENGINES {
        let mut command = folder.sql(&format!("--format csv --engine {engine}"), sql);
        command.args(["--table", "a;b.C=it's [a].parquet", "--table", "lake=lake"]);
        assert_eq!(command.exits(0).0, "n\n1000\nn\n1000\nn\n2000\nn\n1000\nx\n5\n", "{engine}");
    }
}

#[test]
fn the_engine_and_the_variables_are_honoured() {
    let folder = Folder::new();
    let sql = "EXPLAIN SELECT id FROM 't.parquet'; SHOW datafusion.execution.batch_size";
    for engine in ENGINES {
        let mut command = folder.sql(&format!("--format csv --engine {engine}"), sql);
        let (out, _) = command.env("DATAFUSION_EXECUTION_BATCH_SIZE", "123").exits(0);
        assert_eq!(out.contains("HybridScanExec"), engine == "hybrid", "{out}");
        assert_has(&out, "batch_size,123");
    }
}

#[test]
fn set_takes_sizes() {
    let words = "--format csv --set hybrid_scan.pass_bytes=3M";
    let (out, _) = Folder::new().sql(words, "SHOW ALL").exits(0);
    assert_has(&out, "pass_bytes,3145728");
}

#[test]
fn a_closed_pipe_is_a_quiet_exit() {
    let folder = Folder::new();
    let mut command = folder.sql("--format csv", "FROM t AS a, t AS b");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let header = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert_eq!(header, "id,name,id,name");
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}

#[test]
fn a_long_chain_of_terms_runs_and_one_past_the_limit_is_refused() {
    let folder = Folder::new();
    for (terms, said) in [(2500, "499"), (300_000, "more than 20000 levels")] {
        let chain = Vec::from_iter(
            (0..terms).map(|n| format!("id < {} AND id > {}", 2 * n + 3, 2 * n + 1)),
        );
        folder.write("q.sql", format!("SELECT count(*) FROM t WHERE {}", chain.join(" OR ")));
        let output = folder.hscan("--table t=t.parquet -f q.sql").output().unwrap();
        let all = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(all.contains(said) && output.status.code().is_some(), "{terms}: {all:.300}");
    }
}

#[test]
fn a_folder_that_cannot_be_a_table_says_why() {
    let folder = Folder::new();
    folder.write("broken/a.parquet", "not Parquet");
    let output = folder.hscan("").args(["-c", "FROM 'broken'"]).output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(error.contains("a.parquet: not a Parquet file"), "{error}");
}

/// Serves [`doc_file`] on loopback at any path that ends in `t.parquet`, and returns the address.
fn serve() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let file = doc_file();
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            let lines = BufReader::new(&socket).lines().map_while(Result::ok);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let Some(first) = request.first() else { continue };
            let range = request.iter().find_map(|line| {
                let (start, last) = line.strip_prefix("range: bytes=")?.split_once('-')?;
                Some(start.parse().ok()?..last.parse::<usize>().ok()? + 1)
            });
            let (status, range) = match range {
                _ if !first.contains("t.parquet ") => ("403 Forbidden", 0..1),
                Some(range) => ("206 Partial Content", range),
                None => ("200 OK", 0..file.len()),
            };
            let head = format!(
                "HTTP/1.1 {status}\r\nConnection: close\r\nETag: \"1\"\r\n\
                 Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n\
                 Content-Length: {}\r\nContent-Range: bytes {}-{}/{}\r\n\r\n",
                range.len(),
                range.start,
                range.end - 1,
                file.len()
            );
            let body = if first.starts_with("HEAD") { &[][..] } else { &file[range] };
            let _ = socket.write_all(&[head.as_bytes(), body].concat());
        }
    });
    address
}

#[test]
fn stores_are_made_on_first_use_and_errors_hide_credentials() {
    let (folder, address) = (Folder::new(), serve());
    let run = |sql: &str, code| {
        let mut command = folder.sql("--format csv", sql);
        command.env("AWS_ENDPOINT", format!("http://{address}")).env("AWS_ALLOW_HTTP", "true");
        command.env("AWS_ACCESS_KEY_ID", "test").env("AWS_SECRET_ACCESS_KEY", "hunter2");
        command.exits(code)
    };
    let sql = format!(
        "SELECT name FROM 'http://{address}/t.parquet' WHERE id = 13;
         CREATE EXTERNAL TABLE s STORED AS PARQUET LOCATION 's3://bucket/t.parquet';
         SELECT name FROM s WHERE id = 14"
    );
    assert_eq!(run(&sql, 0).0, "name\nname-3\nname\nname-4\n");
    for root in ["s3://bucket".into(), format!("http://me:hunter2@{address}")] {
        let (_, err) = run(&format!("FROM '{root}/denied.parquet'"), 1);
        assert!(err.contains("denied.parquet") && !err.contains("hunter2"), "{err}");
    }
    let (_, err) = run("FROM 'other://me:hunter2@host/a.parquet'", 1);
    assert_has(&err, "other://***@host");
}

#[test]
fn with_no_driver_only_device_gpu_fails() {
    let folder = Folder::new();
    let (report, _) = folder.hscan("doctor").exits(0);
    if !report.contains("no NVIDIA driver") && (report.contains("driver: ") || !is_emulated()) {
        eprintln!("skipped: this machine has an NVIDIA driver");
        return;
    }
    assert_has(&report, "Scans use the CPU");
    let sql = "SELECT name FROM t WHERE id = 7";
    assert_has(&folder.sql("--device gpu", sql).exits(1).1, "no NVIDIA driver");
    assert_has(&folder.sql("--device auto", sql).exits(0).0, "name-7");
}

#[test]
fn doctor_checks_the_device() {
    let folder = Folder::new();
    let (report, _) = folder.hscan("doctor").on_gpu().exits(0);
    assert_has(&report, "device 0: ");
    assert_has(&report, "cases agree with arrow-rs");

    let mut broken = folder.hscan("doctor");
    broken.envs(emulator_env()).env("HSCAN_EMULATOR_FAIL", "cuLaunchKernel:3");
    assert_has(&broken.exits(1).0, "FAILED");
}

#[test]
fn the_gpu_memory_limit_is_honoured() {
    let folder = Folder::new();
    folder.write("a.sql", "-- name: a\nSELECT name FROM t WHERE id = 7;");
    for words in [
        "--device gpu --table t=t.parquet -f a.sql",
        "bench scan . --queries a.sql --runs 1 --engines gpu",
    ] {
        let limited = |size| folder.hscan(&format!("{words} --gpu-memory-limit {size}"));
        assert_has(&limited("2K").on_gpu().exits(1).1, "2048");
        limited("0.5G").on_gpu().exits(0);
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
