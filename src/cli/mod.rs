//! The `hscan` command: SQL on Parquet files, through the hybrid scan. It is in the library so that
//! the Python wheel can provide it too, and is no stable interface.

mod bench;
mod completion;
mod copy;
mod doctor;
mod hints;
mod inspect;
mod memory;
mod output;
mod preview;
mod progress;
mod repl;
mod runner;
mod session;
mod signals;
mod staged;
mod stoppable;
mod tuning;

use std::ffi::OsString;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use datafusion::common::{DataFusionError, Result};

use self::output::Format;
use self::runner::Runner;
use self::session::{Engine, Session};
use self::tuning::{Tuning, parse_size};
use crate::{Device, STACK_BYTES, redact, stop_gpu_work};

/// SQL on Parquet files, filtered before they are decoded, on the GPU or the CPU.
///
/// With no -c or -f, statements are read from standard input.
#[derive(Parser)]
#[command(name = "hscan", bin_name = "hscan", version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(flatten)]
    sql: SqlArgs,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Shows metadata, and what it lets a predicate skip, without reading data
    Inspect(inspect::Args),
    /// Reports the driver and its devices, and checks every kernel against arrow-rs
    Doctor,
    /// Times the scans side by side, or generates data
    #[command(subcommand)]
    Bench(bench::Command),
}

#[derive(Args)]
struct SqlArgs {
    /// Names a Parquet file, folder, glob or object-store URL
    #[arg(long = "table", value_name = "NAME=LOCATION", value_parser = parse_pair)]
    tables: Vec<(String, String)>,
    /// Runs these statements
    #[arg(short, long = "command", value_name = "SQL", allow_hyphen_values = true)]
    commands: Vec<String>,
    /// Runs the statements of a file, after those of -c
    #[arg(short, long = "file", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Where pages are decoded
    #[arg(long, value_name = "auto|gpu|cpu", default_value_t)]
    device: Device,
    /// Which Parquet scan to use
    #[arg(long, value_enum, default_value_t = Engine::Hybrid)]
    engine: Engine,
    /// How results are written [default: preview on a terminal, and otherwise table]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// The most memory for a query, like 2G. Sorts and groups spill to disk past it
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory_limit: Option<usize>,
    /// Prints each statement's rows and time, planning included, to standard error
    #[arg(long)]
    timing: bool,
    #[command(flatten)]
    tuning: Tuning,
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() && !value.is_empty() => {
            Ok((name.into(), value.into()))
        }
        _ => Err("it needs text on both sides of '='"),
    }
}

/// Adds the path to an I/O error, which has none.
fn at(path: &Path) -> impl Fn(io::Error) -> DataFusionError {
    move |error| failure(format!("{}: {error}", path.display()))
}

async fn run_sql(args: SqlArgs) -> Result<()> {
    let mut scripts = args.commands;
    for path in &args.files {
        scripts.push(std::fs::read_to_string(path).map_err(at(path))?);
    }
    let session = Session::try_new(args.engine, args.device)?;
    if let Some(bytes) = args.memory_limit {
        memory::limit(&session, bytes)?;
    }
    session.tune(&args.tuning.settings)?;
    args.tuning.limit_gpu_memory();
    for (name, location) in &args.tables {
        session.register(name, location).await?;
    }
    let usual = if io::stdout().is_terminal() { Format::Preview } else { Format::Table };
    let runner = Runner { session, format: args.format.unwrap_or(usual), timing: args.timing };
    if scripts.is_empty() {
        if io::stdin().is_terminal() {
            return repl::run(runner).await;
        }
        scripts.push(io::read_to_string(io::stdin())?);
    }
    runner.run(scripts).await
}

async fn run(cli: Cli) -> Result<()> {
    match cli.command {
        None => run_sql(cli.sql).await,
        Some(Command::Inspect(args)) => inspect::run(args).await,
        Some(Command::Doctor) => doctor::run(),
        Some(Command::Bench(command)) => bench::run(command).await,
    }
}

/// An outcome of a check, which is no fault of DataFusion's.
fn failure(message: String) -> DataFusionError {
    DataFusionError::External(message.into())
}

/// What to tell the user of an error.
fn explain(error: &DataFusionError) -> String {
    let message = match error {
        DataFusionError::External(cause) => cause.to_string(),
        other => other.strip_backtrace(),
    };
    redact(&message)
}

fn report(error: &DataFusionError) {
    // With standard error closed there is nobody left to tell.
    let _ = writeln!(io::stderr(), "error: {}", explain(error));
}

/// Runs the command and returns its exit status. `args` begin with the program's name.
///
/// This is the last thing that a process does, on its main thread: it ends the use of the GPUs, and
/// may end the process. The caller must not have a handler of its own for Ctrl-C.
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    let cli = match Cli::try_parse_from(args) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { 2 } else { 0 };
        }
    };
    // A host program may have a logger already.
    let _ = env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("warn"))
        .format(|out, record| {
            writeln!(out, "{}: {}", record.level(), redact(&record.args().to_string()))
        })
        .try_init();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .thread_stack_size(STACK_BYTES)
        .build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(cli));
        // Reads that a failed or limited query left behind are not worth waiting for.
        runtime.shutdown_background();
        outcome
    });
    let status: u8 = match outcome {
        Ok(()) => 0,
        Err(DataFusionError::IoError(error)) if error.kind() == ErrorKind::BrokenPipe => 0,
        Err(error) => {
            report(&error);
            1
        }
    };
    let _ = io::stdout().flush();
    if !stop_gpu_work(Duration::ZERO) {
        // CUDA is still starting, which takes seconds. Exit handlers would tear the driver down
        // under that thread or wait for it, so the process ends without them.
        // SAFETY: it only ends the process, whose output has all been written.
        unsafe { libc::_exit(status.into()) }
    }
    status
}
