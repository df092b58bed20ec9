//! `hscan inspect`.

use std::process::{Command, Output};

use serde_json::{Value, json};

use super::sample;

/// Inspects the sample, under a name that would break a statement that it was pasted into.
fn inspect(arguments: &[&str]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("it's'); --.parquet");
    std::fs::write(&path, sample()).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_hscan"));
    command.arg("inspect").arg(path).args(arguments).output().unwrap()
}

fn as_json(arguments: &[&str]) -> Value {
    let output = inspect(&[arguments, &["--format", "json"]].concat());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn column(section: &Value, name: &str) -> Value {
    section.as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}

#[test]
fn shows_the_file_and_its_schema_by_default() {
    let text = String::from_utf8(inspect(&[]).stdout).unwrap();
    assert!(text.contains("| 1000 ") && text.contains("BYTE_ARRAY"), "{text}");
    assert!(!text.contains("data_page_offset"), "{text}");
}

#[test]
fn json_has_an_array_for_each_section() {
    let all = as_json(&["--show", "file,schema,key-values,chunks,pages,file"]);
    let sections = ["file", "schema", "key-values", "chunks", "pages"];
    assert_eq!(sections.map(|name| all[name].as_array().unwrap().len()), [1, 4, 1, 16, 80]);
    assert_eq!(all["chunks"][4]["max"], "499");
}

#[test]
fn probes_and_explains() {
    let both = as_json(&["--probe", "id=300", "--where", "id = 300"]);
    assert_eq!(column(&both["bloom-probe"], "may_contain"), json!([false, true, false, false]));
    assert_eq!(column(&both["pruning"], "rows_left"), json!([250, 50, 50, 50]));
    assert_eq!(both.get("schema"), None);
    let quoted = as_json(&["--probe", "s=') OR ('"]);
    assert_eq!(column(&quoted["bloom-probe"], "may_contain"), json!([false, false, false, false]));
}

#[test]
fn a_failure_prints_no_partial_result() {
    let output = inspect(&["--show", "file", "--where", "x = 1", "--format", "json"]);
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    assert!(String::from_utf8_lossy(&output.stderr).contains("No field named x"));
}
