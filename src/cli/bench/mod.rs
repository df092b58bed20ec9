//! `hscan bench`: its arguments, and where its data and queries come from.

mod answer;
#[cfg(unix)]
mod ceilings;
mod contender;
mod data;
mod kernels;
mod layout;
mod machine;
mod metrics;
mod published;
mod queries;
mod remote;
mod report;
mod suite;
mod sweep;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use datafusion::common::Result;
use serde_json::Value;
use tempfile::TempDir;

use self::contender::Kind;
use self::data::Table;
use self::layout::Layout;
use self::machine::{Machine, Progress};
use self::queries::Query;
use self::sweep::Sweep;
use crate::cli::at;
use crate::cli::tuning::Tuning;

#[derive(Subcommand)]
pub enum Command {
    /// Only generates the TPC-H tables
    Data {
        /// The TPC-H scale factor
        #[arg(long, value_name = "N", default_value_t = 1.0, value_parser = parse_scale)]
        scale: f64,
        /// How they are stored
        #[arg(long, value_enum, default_value_t = Layout::ArrowRs)]
        layout: Layout,
        /// Where they go, as NAME.parquet
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Runs the 22 TPC-H queries on each engine, and compares the answers
    Tpch {
        #[command(flatten)]
        common: Common,
        #[command(flatten)]
        race: Race,
    },
    /// Does the same for the scan suite, or for any other
    Scan {
        #[command(flatten)]
        workload: Workload,
        #[command(flatten)]
        common: Common,
        #[command(flatten)]
        race: Race,
    },
    /// Times each kernel on the scan suite, beside the machine's copy rates
    Kernels {
        #[command(flatten)]
        workload: Workload,
        #[command(flatten)]
        common: Common,
        /// The ordinal of the device
        #[arg(long, value_name = "N", default_value_t = 0)]
        gpu: usize,
    },
    /// Measures reads from the page cache, copies in memory, and pinned copies to and from a GPU
    #[cfg(unix)]
    Ceilings(ceilings::Args),
}

#[derive(Args)]
pub struct Common {
    /// The TPC-H scale factor of generated data
    #[arg(long, value_name = "N", default_value_t = 1.0, value_parser = parse_scale)]
    scale: f64,
    /// Keeps generated data here, and reuses it [default: a temporary folder]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Timed runs of each query, after one that is not timed
    #[arg(long, value_name = "N", default_value = "5")]
    runs: NonZeroUsize,
    /// Runs only these queries. A name may end in '*'
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<String>,
    #[command(flatten)]
    tuning: Tuning,
    /// Also writes the results to this file, as they are measured
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

#[derive(Args)]
pub struct Workload {
    /// Folders in which each NAME.parquet is a table [default: generated data]
    #[arg(value_name = "DIR", conflicts_with_all = ["scale", "data"])]
    folders: Vec<PathBuf>,
    /// Another suite, in which a "-- name: NAME" line starts each query
    #[arg(long, value_name = "FILE")]
    queries: Option<PathBuf>,
}

#[derive(Args)]
pub struct Race {
    /// The engines to run. The first gives the expected answers [default: all that can run]
    #[arg(long, value_enum, value_delimiter = ',')]
    engines: Vec<Kind>,
    /// Serves the files from memory as an object store would, with this delay for each request
    #[arg(long, value_name = "MS")]
    latency: Option<u64>,
    #[command(flatten)]
    sweep: Sweep,
}

fn parse_scale(text: &str) -> Result<f64, &'static str> {
    let scale = text.parse().ok().filter(|scale| (0.001..=100_000.0).contains(scale));
    scale.ok_or("it is a number from 0.001 to 100000")
}

impl Common {
    /// A folder that has these tables: `--data`, or else `scratch`.
    async fn generate(&self, tables: &[Table], scratch: &TempDir) -> Result<PathBuf> {
        let folder = self.data.clone().unwrap_or_else(|| scratch.path().join("snappy"));
        data::generate(&folder, tables, self.scale, Layout::ArrowRs).await?;
        Ok(folder)
    }

    /// Writes `report`, and the conditions it was measured under, if `--json` asks for it.
    fn save(&self, machine: &Machine, mut report: Value, progress: Progress) -> Result<()> {
        let Some(path) = &self.json else { return Ok(()) };
        report["runs"] = self.runs.get().into();
        report["settings"] = self.tuning.settings.iter().cloned().collect();
        report["gpu_memory_limit"] = self.tuning.gpu_memory_limit.into();
        machine.write_json(path, report, progress)
    }
}

impl Workload {
    async fn load(&self, common: &Common, scratch: &TempDir) -> Result<(Vec<Query>, Vec<PathBuf>)> {
        let (text, tables) = match &self.queries {
            Some(path) => (std::fs::read_to_string(path).map_err(at(path))?, &data::TABLES[..]),
            None => (queries::SCAN.to_owned(), &[data::LINEITEM][..]),
        };
        let queries = queries::parse(&text, &common.only)?;
        if self.folders.is_empty() {
            return Ok((queries, vec![common.generate(tables, scratch).await?]));
        }
        Ok((queries, self.folders.clone()))
    }
}

pub async fn run(command: Command) -> Result<()> {
    if let Command::Tpch { common, .. }
    | Command::Scan { common, .. }
    | Command::Kernels { common, .. } = &command
    {
        common.tuning.limit_gpu_memory();
    }
    match command {
        Command::Data { scale, layout, folder } => {
            let tables = match layout {
                Layout::ArrowRs => &data::TABLES[..],
                Layout::Polars => &[data::LINEITEM],
            };
            data::generate(&folder, tables, scale, layout).await
        }
        Command::Tpch { common, race } => {
            let (queries, scratch) = (queries::tpch(common.scale, &common.only)?, TempDir::new()?);
            let folder = common.generate(&data::TABLES, &scratch).await?;
            suite::run(&queries, &[folder], &common, &race).await
        }
        Command::Scan { workload, common, race } => {
            let scratch = TempDir::new()?;
            let (queries, folders) = workload.load(&common, &scratch).await?;
            suite::run(&queries, &folders, &common, &race).await
        }
        Command::Kernels { workload, common, gpu } => kernels::run(&workload, &common, gpu).await,
        #[cfg(unix)]
        Command::Ceilings(args) => tokio::task::block_in_place(|| ceilings::run(&args)),
    }
}
