//! The `hscan` binary, as a user runs it.

#![cfg(feature = "cli")]

mod bench;
#[cfg(unix)]
mod copy;
mod devices;
#[cfg(target_os = "linux")]
mod prompt;
mod scripts;
mod statements;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use datafusion_hybrid_scan::internals::doc_file;
use itertools::Itertools;
use tempfile::TempDir;

use crate::emulator::gpu_env;

/// Long enough for a debug build on a busy machine. Only a test that fails waits for all of it.
const PATIENCE: Duration = Duration::from_secs(60);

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

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// What `sql` prints as CSV.
    #[track_caller]
    fn csv(&self, sql: &str) -> String {
        self.sql("--format csv", sql).exits(0).0
    }

    /// The error that `sql` ends with.
    #[track_caller]
    fn error(&self, sql: &str) -> String {
        self.sql("", sql).exits(1).1
    }

    /// The names in the folder, in order.
    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).sorted().collect()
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

#[track_caller]
fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
