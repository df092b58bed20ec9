//! The prompt, through a pseudo-terminal.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::process::CommandExt;
use std::process::Child;
use std::ptr::null_mut;
use std::sync::mpsc::{Receiver, channel};
use std::time::Instant;

use datafusion_hybrid_scan::internals::doc_file;

use super::{Folder, PATIENCE, assert_has, wait_until};

const WIDTH: u16 = 60;
/// The line editor turns on bracketed paste as it starts to read each line.
const READY: &str = "\x1b[?2004h";
const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
const UP: &str = "\x1b[A";

/// `hscan` at its prompt, with `t` registered and the folder as its home.
struct Prompt {
    child: Child,
    keyboard: File,
    screen: Receiver<Vec<u8>>,
    unread: Vec<u8>,
}

/// A terminal's two ends: the user's and the program's.
fn open_terminal() -> [File; 2] {
    let mut size = libc::winsize { ws_row: 50, ws_col: WIDTH, ws_xpixel: 0, ws_ypixel: 0 };
    let (mut user, mut program) = (0, 0);
    // SAFETY: each pointer is valid or, where that is allowed, null.
    let status =
        unsafe { libc::openpty(&mut user, &mut program, null_mut(), null_mut(), &raw mut size) };
    assert_eq!(status, 0, "{}", io::Error::last_os_error());
    // SAFETY: nothing else owns them. Their clones are not inherited by other tests' children.
    [user, program].map(|end| unsafe { File::from_raw_fd(end) }.try_clone().unwrap())
}

/// Makes standard input the controlling terminal, so that Ctrl-C becomes a signal.
fn take_terminal() -> io::Result<()> {
    // SAFETY: these calls take no pointers.
    let is_done = unsafe { libc::setsid() >= 0 && libc::ioctl(0, libc::TIOCSCTTY, 0) == 0 };
    if is_done { Ok(()) } else { Err(io::Error::last_os_error()) }
}

impl Prompt {
    fn start(folder: &Folder) -> Self {
        let [keyboard, terminal] = open_terminal();
        let mut command = folder.hscan("--table t=t.parquet");
        command.env("HOME", folder.0.path()).env("TERM", "xterm");
        command.stdin(terminal.try_clone().unwrap()).stdout(terminal.try_clone().unwrap());
        // SAFETY: `take_terminal` only makes system calls.
        let child = unsafe { command.stderr(terminal).pre_exec(take_terminal) }.spawn().unwrap();
        let (mut output, (sender, screen)) = (keyboard.try_clone().unwrap(), channel());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(len @ 1..) = output.read(&mut bytes) {
                let _ = sender.send(bytes[..len].to_vec());
            }
        });
        let mut prompt = Self { child, keyboard, screen, unread: Vec::new() };
        prompt.read_until(READY);
        prompt
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// What is shown up to the next `end`.
    #[track_caller]
    fn read_until(&mut self, end: &str) -> String {
        let start = Instant::now();
        loop {
            if let Some(at) = memchr::memmem::find(&self.unread, end.as_bytes()) {
                let shown = Vec::from_iter(self.unread.drain(..at + end.len()));
                return String::from_utf8_lossy(&shown).replace('\r', "");
            }
            match self.screen.recv_timeout(PATIENCE.saturating_sub(start.elapsed())) {
                Ok(bytes) => self.unread.extend(bytes),
                Err(_) => panic!("no {end:?} in:\n{}", String::from_utf8_lossy(&self.unread)),
            }
        }
    }

    /// Enters a line, and returns what is shown until the next is asked for.
    #[track_caller]
    fn enter(&mut self, line: &str) -> String {
        self.press(&format!("{line}\r"));
        self.read_until(READY)
    }

    /// Presses Ctrl-C once the statement has a progress bar, and waits for the prompt.
    #[track_caller]
    fn cancel(&mut self, statement: &str) {
        self.press(&format!("{statement}\r"));
        self.read_until("running for");
        self.press(CTRL_C);
        assert_has(&self.read_until(READY), "cancelled");
    }

    fn peak_kilobytes(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse().unwrap()
    }

    /// Whether none of its threads is running or waiting for a core.
    fn is_idle(&self) -> bool {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap().flatten();
        let mut states = threads.flat_map(|own| fs::read_to_string(own.path().join("status")));
        !states.any(|status| status.contains("(running)"))
    }
}

impl Drop for Prompt {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn table_lines(shown: &str) -> Vec<&str> {
    shown.lines().filter(|line| line.starts_with("| ")).collect()
}

#[test]
fn a_result_is_cut_to_the_terminal_and_counted() {
    let folder = Folder::new();
    let mut prompt = Prompt::start(&folder);
    let columns = "id, 'a' || chr(10) AS b, repeat('é', 99) AS c, repeat(name, 9) AS d";
    prompt.enter(&format!("CREATE VIEW v AS SELECT {columns} FROM t;"));
    let shown = prompt.enter("SELECT *, c AS e, d AS f, c AS g FROM v ORDER BY id;");
    assert_has(&shown, "1,000 rows (first 40 shown), 7 columns (first 5 shown)");
    let lines = table_lines(&shown);
    assert_eq!(lines.len(), 41, "{shown}");
    assert!(lines.iter().all(|line| line.chars().count() <= usize::from(WIDTH)), "{shown}");
    assert!(lines[1].starts_with(r"| 0  | a\n | ééé") && lines[1].ends_with("… |"), "{shown}");

    assert_has(&prompt.enter("FROM t WHERE id = 7;"), "1 row, 2 columns");
    assert_has(&prompt.enter("EXPLAIN FORMAT INDENT FROM t;"), "file_type=parquet");
    prompt.enter(".format table");
    assert_eq!(table_lines(&prompt.enter("FROM t;")).len(), 1001);
}

#[test]
fn a_large_result_is_not_kept() {
    let folder = Folder::new();
    let mut prompt = Prompt::start(&folder);
    let query = |rows: usize| format!("SELECT repeat('x', 1000) FROM range({rows});");
    prompt.enter(&query(20_000));
    let before = prompt.peak_kilobytes();
    assert_has(&prompt.enter(&query(1_000_000)), "1,000,000 rows");
    let growth = prompt.peak_kilobytes().saturating_sub(before);
    assert!(growth < 300_000, "{growth} kB, for a result of 1,000,000 kB");
}

#[test]
fn ctrl_c_stops_a_join_and_gives_the_prompt_back() {
    let folder = Folder::new();
    let mut prompt = Prompt::start(&folder);
    let pairs = "range(2000000) a, range(2000000) b";
    for statement in [
        format!("SELECT max(a.value + b.value) FROM {pairs};"),
        format!("SELECT 1 FROM {pairs} WHERE a.value + b.value < 0;"),
        format!("CREATE TABLE m AS SELECT max(a.value + b.value) FROM {pairs};"),
    ] {
        prompt.cancel(&statement);
        wait_until("the join stops", || prompt.is_idle());
        assert_has(&prompt.enter("FROM t a JOIN t b ON a.id + b.id = 1;"), "2 rows");
    }
}

#[test]
fn the_bar_says_how_much_has_been_read() {
    let folder = Folder::new();
    let mut prompt = Prompt::start(&folder);
    prompt.press("SELECT max(id + value) FROM t, range(1000000000000);\r");
    assert_has(&prompt.read_until("% read"), "running for");
}

#[test]
fn a_cancelled_copy_changes_nothing() {
    let folder = Folder::new();
    let mut prompt = Prompt::start(&folder);
    prompt.cancel("COPY (FROM range(1000000000000)) TO 't.parquet';");
    wait_until("the COPY stops", || prompt.is_idle());
    assert_eq!(folder.names(), [".hscan_history", "t.parquet"]);
    assert_eq!(fs::read(folder.path("t.parquet")).unwrap(), doc_file());
}

#[test]
fn history_outlasts_the_process_and_holds_no_credentials() {
    let folder = Folder::new();
    let mut first = Prompt::start(&folder);
    first.enter("SELECT 6 *");
    first.enter("7 AS n;");
    first.enter("SELECT 'other://me:hunter2@host/a';");
    drop(first);
    assert!(!fs::read_to_string(folder.path(".hscan_history")).unwrap().contains("hunter2"));
    assert_has(&Prompt::start(&folder).enter(UP), "| 42 |");
}

#[test]
fn tab_completes_tables_and_columns() {
    let folder = Folder::new();
    let mut prompt = Prompt::start(&folder);
    prompt.enter(r#"CREATE VIEW visits AS SELECT 6 * 7 AS "userId";"#);
    assert_has(&prompt.enter("SELECT use\t FROM vis\t;"), "| 42 ");
    assert_has(&prompt.enter("SELECT max(na\t) FROM t;"), "name-9");
}

#[test]
fn commands_and_errors_keep_the_prompt_and_ctrl_d_leaves() {
    let folder = Folder::new();
    let mut prompt = Prompt::start(&folder);
    assert_has(&prompt.enter(".help"), ".format NAME");
    assert_has(&prompt.enter(".absent"), "error: .absent is no command");
    assert_has(&prompt.enter("FROM absent;"), "hint: the tables are t;");
    prompt.press(CTRL_D);
    assert!(prompt.child.wait().unwrap().success());
}
