//! The interactive prompt.

use std::mem::take;

use datafusion::common::{DataFusionError, Result};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use crate::cli::runner::Runner;

pub async fn run(runner: &Runner) -> Result<()> {
    let failed = |error| DataFusionError::External(Box::new(error));
    let mut editor = DefaultEditor::new().map_err(failed)?;
    eprintln!("End a statement with ';'. Ctrl-C cancels it, and Ctrl-D leaves.");
    let mut script = String::new();
    loop {
        match editor.readline(if script.is_empty() { "hscan> " } else { "   ... " }) {
            Ok(line) if script.is_empty() && is_exit(&line) => return Ok(()),
            Ok(line) => script.extend([&line, "\n"]),
            Err(ReadlineError::Interrupted) => script.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(failed(error)),
        }
        if !runner.is_complete(&script) {
            continue;
        }
        editor.add_history_entry(script.trim_end()).map_err(failed)?;
        tokio::select! {
            biased;
            signal = tokio::signal::ctrl_c() => {
                signal?;
                eprintln!("cancelled");
            }
            outcome = runner.run(vec![take(&mut script)]) => {
                outcome.unwrap_or_else(|error| crate::cli::report(&error));
            }
        }
    }
}

fn is_exit(line: &str) -> bool {
    matches!(line.trim().trim_end_matches(';'), "exit" | "quit" | "\\q")
}
