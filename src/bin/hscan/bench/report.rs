//! Prints a race as it goes, and writes it as JSON.

use std::io::{self, Write};
use std::path::Path;

use datafusion::common::Result;
use datafusion::common::utils::get_available_parallelism;
use datafusion_hybrid_scan::decode::gpu::{self, DeviceInfo};
use serde_json::{Map, Value, json};

use super::Common;
use super::contender::{Kind, PAGE_METRICS, Run};
use super::queries::Query;
use crate::doctor::is_emulated;
use crate::{at, failure};

/// What the figures were measured on.
pub struct Machine {
    devices: Vec<DeviceInfo>,
}

impl Machine {
    pub fn describe(with_gpus: bool) -> Self {
        let driver = with_gpus.then(gpu::describe).and_then(Result::ok);
        Self { devices: driver.map(|driver| driver.devices).unwrap_or_default() }
    }

    pub fn is_emulated(&self) -> bool {
        self.devices.iter().any(is_emulated)
    }

    fn names(&self) -> Vec<&str> {
        self.devices.iter().map(|device| device.name.as_str()).collect()
    }

    pub fn print(&self) -> io::Result<()> {
        let mut out = io::stdout();
        let gpus = if self.devices.is_empty() { "no GPU".into() } else { self.names().join(", ") };
        writeln!(out, "{} cores, {gpus}", get_available_parallelism())?;
        if self.is_emulated() {
            writeln!(out, "The device is the emulator: its times are not GPU times.")?;
        }
        if cfg!(debug_assertions) {
            writeln!(out, "This is a debug build: its times say nothing of a release build.")?;
        }
        Ok(())
    }

    /// Writes `results`, and the conditions they were measured under, if `--json` asks for them.
    pub fn write_json(&self, common: &Common, mut results: Value) -> Result<()> {
        let Some(path) = &common.json else { return Ok(()) };
        results["version"] = env!("CARGO_PKG_VERSION").into();
        results["debug_build"] = cfg!(debug_assertions).into();
        results["cores"] = get_available_parallelism().into();
        results["gpus"] = self.names().into();
        results["emulated"] = self.is_emulated().into();
        results["runs"] = common.runs.get().into();
        results["settings"] = common.settings.iter().cloned().collect();
        std::fs::write(path, format!("{results:#}\n")).map_err(at(path))
    }
}

/// One engine's runs of one query.
pub struct Measured {
    pub kind: Kind,
    pub rows: usize,
    pub difference: Option<String>,
    pub runs: Vec<Run>,
}

impl Measured {
    /// The median time, with the counts of the middle run.
    fn median(&self) -> Run {
        let mut runs = self.runs.clone();
        runs.sort_by(|a, b| a.ms.total_cmp(&b.ms));
        let (low, high) = (runs[(runs.len() - 1) / 2], runs[runs.len() / 2]);
        Run { ms: low.ms.midpoint(high.ms), ..low }
    }
}

/// A line of the table, as the means need it.
struct Line {
    kind: Kind,
    is_wide: bool,
    ms: f64,
    speedup: Option<f64>,
}

pub struct Report<'a> {
    machine: Machine,
    common: &'a Common,
    latency: Option<u64>,
    lines: Vec<Line>,
    results: Vec<Value>,
    differences: Vec<String>,
    has_published: bool,
}

impl<'a> Report<'a> {
    pub fn start(machine: Machine, common: &'a Common, latency: Option<u64>) -> Result<Self> {
        machine.print()?;
        let runs = common.runs;
        writeln!(
            io::stdout(),
            "Medians of {runs} runs. Speedups are over the better stock setting."
        )?;
        let (lines, results, differences) = Default::default();
        Ok(Self { machine, common, latency, lines, results, differences, has_published: false })
    }

    pub fn begin(&self, folder: &Path) -> io::Result<()> {
        writeln!(io::stdout(), "\n{}", folder.display())?;
        let mut heads = vec!["rows", "ms", "speedup", "MB", "GB/s"];
        heads.extend(PAGE_METRICS);
        heads.extend(self.latency.iter().flat_map(|_| ["requests", "MB served"]));
        print_line("query", "engine", &heads)
    }

    pub fn add(&mut self, folder: &Path, query: &Query, all: Vec<Measured>) -> io::Result<()> {
        let stock = all.iter().filter(|measured| measured.kind.device().is_none());
        let stock = stock.map(|measured| measured.median().ms).reduce(f64::min);
        self.has_published |= query.published.is_some();
        for measured in all {
            let Run { ms, bytes_scanned, pages, served } = measured.median();
            let Measured { kind, rows, difference, runs } = measured;
            let (speedup, rate) = (stock.map(|stock| stock / ms), bytes_scanned as f64 / ms / 1e6);
            let mut cells = vec![
                rows.to_string(),
                format!("{ms:.1}"),
                times(speedup),
                format!("{:.1}", bytes_scanned as f64 / 1e6),
                format!("{rate:.2}"),
            ];
            let mut result = json!({
                "data": folder.display().to_string(),
                "query": query.name,
                "engine": kind.to_string(),
                "rows": rows,
                "ms": ms,
                "runs_ms": runs.iter().map(|run| run.ms).collect::<Value>(),
                "speedup": speedup,
                "bytes_scanned": bytes_scanned,
                "gb_per_second": rate,
                "difference": difference,
            });
            for (index, name) in PAGE_METRICS.into_iter().enumerate() {
                let count = pages.map(|pages| pages[index]);
                cells.push(count.map_or("-".into(), |count| count.to_string()));
                result[name] = count.into();
            }
            if let Some((requests, bytes)) = served {
                cells.extend([requests.to_string(), format!("{:.1}", bytes as f64 / 1e6)]);
                result["requests"] = requests.into();
                result["bytes_served"] = bytes.into();
            }
            if let Some(how) = difference {
                cells.push("DIFFERS".into());
                self.differences.push(format!(
                    "{} in {}: {kind} {how}",
                    query.name,
                    folder.display()
                ));
            }
            print_line(&query.name, &self.label(kind), &cells)?;
            self.lines.push(Line { kind, is_wide: query.name.starts_with("wide_"), ms, speedup });
            self.results.push(result);
        }
        Ok(())
    }

    fn label(&self, kind: Kind) -> String {
        let is_emulated = self.machine.is_emulated() && matches!(kind, Kind::Gpu | Kind::Auto);
        format!("{kind}{}", if is_emulated { " (emu)" } else { "" })
    }

    /// Prints the geometric means, and fails if any answer differed.
    pub fn finish(self, kinds: &[Kind]) -> Result<()> {
        let is_mixed = self.lines.iter().any(|line| line.is_wide != self.lines[0].is_wide);
        let groups = [("all", None), ("selective", Some(false)), ("wide", Some(true))];
        let mut means = Map::new();
        writeln!(io::stdout())?;
        print_line("geometric mean", "engine", &["queries", "ms", "speedup"])?;
        for &(group, is_wide) in &groups[..if is_mixed { 3 } else { 1 }] {
            for &kind in kinds {
                let belongs = |line: &&Line| line.kind == kind && is_wide != Some(!line.is_wide);
                let lines: Vec<_> = self.lines.iter().filter(belongs).collect();
                let mean = |value: fn(&Line) -> Option<f64>| {
                    let logs: Option<f64> = lines.iter().map(|line| Some(value(line)?.ln())).sum();
                    Some((logs? / lines.len() as f64).exp())
                };
                let (ms, speedup) = (mean(|line| Some(line.ms)), mean(|line| line.speedup));
                let cells =
                    [lines.len().to_string(), format!("{:.1}", ms.unwrap_or(0.0)), times(speedup)];
                print_line(group, &self.label(kind), &cells)?;
                means.entry(group).or_insert(Value::Null)[kind.to_string()] =
                    json!({ "ms": ms, "speedup": speedup });
            }
        }
        let results = json!({
            "latency_ms": self.latency,
            "answers_agree": self.differences.is_empty(),
            "geometric_means": means,
            "results": self.results,
        });
        self.machine.write_json(self.common, results)?;
        if !self.differences.is_empty() {
            return Err(failure(format!("answers differ:\n  {}", self.differences.join("\n  "))));
        }
        let verdict = match (kinds.len() > 1, self.has_published) {
            (true, true) => "The answers agree with each other and with TPC-H's published ones.",
            (true, false) => "The answers agree.",
            (false, true) => "The answers agree with TPC-H's published ones.",
            (false, false) => "With one engine, the answers were not compared.",
        };
        Ok(writeln!(io::stdout(), "\n{verdict}")?)
    }
}

fn times(ratio: Option<f64>) -> String {
    ratio.map_or("-".into(), |ratio| format!("{ratio:.2}x"))
}

fn print_line(query: &str, engine: &str, cells: &[impl AsRef<str>]) -> io::Result<()> {
    const WIDTHS: [usize; 8] = [9, 9, 8, 8, 7, 9, 9, 13];
    let cell =
        |(index, cell): (usize, &str)| format!(" {cell:>0$}", WIDTHS.get(index).unwrap_or(&9));
    let cells: String = cells.iter().map(AsRef::as_ref).enumerate().map(cell).collect();
    writeln!(io::stdout(), "{query:<14} {engine:<10}{cells}")
}
