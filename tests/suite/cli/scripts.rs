//! Options, formats, locations and errors.

use std::fs;
use std::io::{BufRead, BufReader, Cursor, Write};
use std::net::TcpListener;
use std::process::Stdio;

use arrow::ipc::reader::StreamReader;
use datafusion_hybrid_scan::internals::doc_file;

use super::{Folder, Run, assert_has};

const ENGINES: [&str; 2] = ["hybrid", "builtin"];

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
fn a_pipe_gets_every_row_and_no_progress_bar() {
    let (out, err) = Folder::new().sql("", "FROM t").exits(0);
    assert_eq!((out.lines().count(), &*err), (1004, ""));
}

#[test]
fn errors_say_what_to_try() {
    let folder = Folder::new();
    for (sql, hint) in [
        (r#"SELECT userId FROM (SELECT 1 AS "userId")"#, r#"write the name as "userId""#),
        (r#"CREATE VIEW "Sales" AS FROM t; FROM Sales"#, r#"write the name as "Sales""#),
        (r#"FROM t WHERE name = "it's""#, "double quotes name a column; for text, write 'it''s'"),
        ("FROM t.parquet", "the tables are t; a file goes in single quotes"),
    ] {
        assert_has(&folder.error(sql), &format!("\nhint: {hint}"));
    }
}

#[test]
fn a_sort_spills_under_the_memory_limit() {
    let folder = Folder::new();
    let sort =
        "SELECT value * 7919 % 200000 AS k, repeat('x', 200) AS s FROM range(200000) ORDER BY k, s";
    let sql = format!("EXPLAIN ANALYZE COPY ({sort}) TO 'sorted.csv'");
    let (plan, _) = folder.sql("--memory-limit 32M", &sql).exits(0);
    let sorter = plan.lines().find(|line| line.contains("SortExec")).unwrap();
    assert!(sorter.contains("spill_count=") && !sorter.contains("spill_count=0"), "{sorter}");
    let sorted = fs::read_to_string(folder.path("sorted.csv")).unwrap();
    let keys = sorted.lines().skip(1).map(|line| line.split_once(',').unwrap().0);
    assert!(keys.map(|key| key.parse::<u32>().unwrap()).eq(0..200_000));
}

#[test]
fn what_cannot_spill_fails_under_the_memory_limit() {
    let sql = "SELECT array_length(array_agg(value)) FROM range(3000000)";
    let (_, err) = Folder::new().sql("--memory-limit 8M", sql).exits(1);
    assert_has(&err, "hint: raise --memory-limit");
}
