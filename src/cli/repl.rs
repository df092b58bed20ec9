//! The interactive prompt.

use std::io::ErrorKind;
use std::mem::take;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use clap::ValueEnum;
use datafusion::common::{DataFusionError, Result};
use rustyline::error::ReadlineError;
use rustyline::history::DefaultHistory;
use rustyline::{CompletionType, Config};

use crate::cli::completion::Names;
use crate::cli::output::Format;
use crate::cli::runner::Runner;
use crate::cli::signals::{self, Ends};
use crate::cli::stoppable::StoppableJoins;
use crate::cli::{progress, report};
use crate::redact;

type Editor = rustyline::Editor<Names, DefaultHistory>;

const HISTORY_FILE: &str = ".hscan_history";
const HISTORY_ENTRIES: usize = 1000;

const HELP: &str = "\
A statement ends with ';'. For example:
  FROM 'data.parquet' WHERE id < 10;
  CREATE VIEW t AS FROM 'folder/';
  SHOW TABLES;
  DESCRIBE t;
  COPY (FROM t ORDER BY id) TO 'sorted.parquet';

.format NAME   how results are shown: preview, table (every row), csv or ndjson
.help          this text
.quit          leaves, as Ctrl-D does

Tab completes tables and columns, Up and Ctrl-R find earlier statements,
and Ctrl-C cancels one.";

pub async fn run(mut runner: Runner) -> Result<()> {
    let failed = |error: ReadlineError| DataFusionError::External(Box::new(error));
    let config = Config::builder().completion_type(CompletionType::List);
    let config = config.max_history_size(HISTORY_ENTRIES).map_err(failed)?.build();
    let mut editor = Editor::with_config(config).map_err(failed)?;
    // After the editor is made, which takes Ctrl-C for itself.
    signals::watch(Ends::Statement)?;
    runner.session.rebuild(|state| state.with_physical_optimizer_rule(Arc::new(StoppableJoins)));
    let mut history = History::load(&mut editor);
    eprintln!("End a statement with ';'. Enter .help for more, and Ctrl-D to leave.");
    let mut script = String::new();
    loop {
        if script.is_empty() {
            editor.set_helper(Some(Names::of(&runner.session).await));
        }
        match editor.readline(if script.is_empty() { "hscan> " } else { "   ... " }) {
            Ok(line) if script.is_empty() && is_command(&line) => {
                if run_command(&line, &mut runner).is_break() {
                    return Ok(());
                }
            }
            Ok(line) => script.extend([&line, "\n"]),
            Err(ReadlineError::Interrupted) => script.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(failed(error)),
        }
        if script.is_empty() || !runner.is_complete(&script) {
            continue;
        }
        history.add(&mut editor, script.trim());
        tokio::select! {
            biased;
            () = signals::cancelled() => {
                progress::clear();
                eprintln!("cancelled");
            }
            outcome = runner.run(vec![take(&mut script)]) => {
                outcome.unwrap_or_else(|error| report(&error));
            }
        }
    }
}

fn words(line: &str) -> Vec<&str> {
    line.trim().trim_end_matches(';').split_whitespace().collect()
}

fn is_command(line: &str) -> bool {
    line.trim_start().starts_with('.') || matches!(words(line)[..], ["exit" | "quit" | "\\q"])
}

/// Breaks to leave the prompt.
fn run_command(line: &str, runner: &mut Runner) -> ControlFlow<()> {
    match words(line)[..] {
        [".quit" | ".exit" | "exit" | "quit" | "\\q"] => return ControlFlow::Break(()),
        [".help"] => eprintln!("{HELP}"),
        [".format", name] => match Format::from_str(name, true) {
            Ok(format) => runner.format = format,
            Err(_) => eprintln!("error: there is no format {name}; .help lists them"),
        },
        _ => eprintln!("error: {} is no command; .help lists them", line.trim()),
    }
    ControlFlow::Continue(())
}

/// The file that statements are saved in, for as long as that works.
struct History(Option<PathBuf>);

impl History {
    fn load(editor: &mut Editor) -> Self {
        let mut history = Self(std::env::home_dir().map(|home| home.join(HISTORY_FILE)));
        history.with_file(|path| match editor.load_history(path) {
            Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        });
        history
    }

    /// Saves a statement at once, so that it outlasts a kill, unless it may hold credentials.
    fn add(&mut self, editor: &mut Editor, statement: &str) {
        let lower = statement.to_lowercase();
        let has_table_options = lower.contains("external") && lower.contains("options");
        if !has_table_options && redact(statement) == statement {
            let added = editor.add_history_entry(statement);
            self.with_file(|path| added.and_then(|_| editor.append_history(path)));
        }
    }

    fn with_file(&mut self, work: impl FnOnce(&PathBuf) -> rustyline::Result<()>) {
        if let Some(path) = &self.0
            && let Err(error) = work(path)
        {
            log::warn!("history is not saved: {}: {error}", path.display());
            self.0 = None;
        }
    }
}
