//! `COPY` and `INSERT`, which must never cost a file.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Stdio;

use datafusion_hybrid_scan::internals::doc_file;

use super::{Folder, Run, assert_has, wait_until};

/// Gives some batches, and then an error.
const FAILING: &str = "SELECT 1 / (value - 50000) AS id, 'x' AS name FROM range(100000)";

#[test]
fn a_bare_from_is_copied_whole_even_onto_its_source() {
    let folder = Folder::new();
    let rows = folder.csv("FROM t ORDER BY id");
    for target in ["b.parquet", "t.parquet"] {
        assert_eq!(folder.csv(&format!("COPY (FROM 't.parquet') TO '{target}'")), "count\n1000\n");
        assert_eq!(folder.csv(&format!("FROM '{target}' ORDER BY id")), rows);
    }
    assert_eq!(folder.names(), ["b.parquet", "t.parquet"]);
}

#[test]
fn a_failure_changes_nothing() {
    let folder = Folder::new();
    for sql in [
        format!("COPY ({FAILING}) TO 't.parquet'"),
        format!("EXPLAIN ANALYZE COPY ({FAILING}) TO 't.parquet'"),
        format!("COPY ({FAILING}) TO 'new.csv'"),
        format!("COPY ({FAILING}) TO 'new/' STORED AS PARQUET"),
        format!("COPY ({FAILING}) TO 'new/' STORED AS CSV PARTITIONED BY (name)"),
        format!("CREATE EXTERNAL TABLE e STORED AS PARQUET LOCATION './'; INSERT INTO e {FAILING}"),
    ] {
        assert_has(&folder.error(&sql), "Divide by zero");
        assert_eq!(folder.names(), ["t.parquet"], "{sql}");
        assert_eq!(fs::read(folder.path("t.parquet")).unwrap(), doc_file(), "{sql}");
    }
}

#[test]
fn a_signal_changes_nothing() {
    let folder = Folder::new();
    // With no buffer the file is begun at once.
    let words = "--set datafusion.execution.objectstore_writer_buffer_size=1024";
    let sql = "COPY (FROM range(1000000000000)) TO 't.parquet' STORED AS CSV";
    let mut child = folder.sql(words, sql).stderr(Stdio::null()).spawn().unwrap();
    wait_until("it writes", || folder.names().len() > 1);
    // SAFETY: the child has not been waited for, so the id is still its own.
    assert_eq!(unsafe { libc::kill(child.id() as i32, libc::SIGTERM) }, 0);
    assert!(!child.wait().unwrap().success());
    assert_eq!(folder.names(), ["t.parquet"]);
    assert_eq!(fs::read(folder.path("t.parquet")).unwrap(), doc_file());
}

#[test]
fn folders_are_written_and_added_to() {
    let folder = Folder::new();
    folder.csv("COPY t TO 'a/lake/' STORED AS PARQUET PARTITIONED BY (name)");
    assert_eq!(folder.csv("SELECT count(*) n FROM 'a/lake/' WHERE name = 'name-3'"), "n\n100\n");
    let sql = "CREATE EXTERNAL TABLE e STORED AS PARQUET LOCATION 'a/lake/name=name-3/';
               INSERT INTO e VALUES (5000); SELECT max(id) AS n FROM e";
    assert_eq!(folder.csv(sql), "count\n1\nn\n5000\n");
    assert_eq!(folder.names(), ["a", "t.parquet"]);
}

#[test]
fn a_replaced_file_keeps_its_links_and_permissions() {
    let folder = Folder::new();
    let (file, link) = (folder.path("t.parquet"), folder.path("link.parquet"));
    fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
    symlink("t.parquet", &link).unwrap();
    folder.csv("COPY (FROM t WHERE id = 0) TO 'link.parquet'");
    assert!(link.is_symlink());
    assert_eq!(folder.csv("FROM t"), "id,name\n0,name-0\n");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o640);
    fs::remove_file(&file).unwrap();
    Folder::new().csv(&format!("COPY t TO '{}'", link.display()));
    assert!(link.is_symlink() && file.is_file());
}

#[test]
fn the_name_is_taken_as_written_and_chooses_the_compression() {
    let folder = Folder::new();
    let sql = "COPY t TO 'a[1].csv'; COPY t TO '~/b.csv.gz'; COPY t TO '~/c.csv'; FROM '~/c.csv'";
    let (out, _) = folder.sql("--format csv", sql).env("HOME", folder.0.path()).exits(0);
    assert_has(&out, "999,name-9");
    assert_eq!(folder.names(), ["a[1].csv", "b.csv.gz", "c.csv", "t.parquet"]);
    assert_eq!(fs::read(folder.path("b.csv.gz")).unwrap()[..2], [0x1f, 0x8b]);
}

#[test]
fn what_cannot_be_written_is_refused() {
    let folder = Folder::new();
    folder.write("plain", "");
    folder.write("kept.csv", "");
    fs::set_permissions(folder.path("kept.csv"), Permissions::from_mode(0o444)).unwrap();
    for (sql, cause) in [
        ("COPY (SELECT FROM t) TO 't.parquet'", "has no columns"),
        ("COPY t TO 'a.csv' STORED AS PARQET", "there is no format PARQET"),
        ("COPY t TO '/dev/stdout' STORED AS CSV", "/dev/stdout is no regular file"),
        ("COPY t TO 'plain' STORED AS CSV", "plain is a file"),
        ("COPY t TO 'plain/a.csv'", "plain/a.csv: Not a directory"),
        ("COPY t TO 'kept.csv'", "kept.csv is read-only"),
    ] {
        assert_has(&folder.error(sql), cause);
    }
    assert_eq!(folder.names(), ["kept.csv", "plain", "t.parquet"]);
}
