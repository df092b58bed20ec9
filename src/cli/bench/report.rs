//! Prints a race as it goes, and writes it as JSON.

use std::io::{self, Write};
use std::iter::repeat;
use std::path::Path;

use datafusion::common::{DataFusionError, Result};
use serde_json::{Map, Value, json};

use super::Common;
use super::contender::{Kind, Run};
use super::machine::{Machine, Progress};
use super::queries::Query;
use super::sweep::Variant;
use crate::cli::{explain, failure};

/// Pages decoded by the kernels, the CPU decoder and arrow-rs. The stock scan counts none.
const PAGE_METRICS: [&str; 3] = ["gpu_pages", "cpu_pages", "general_pages"];

const QUERY_WIDTH: usize = 14;

/// One part of a race: a query on one folder, with one set of settings.
pub struct Heat<'a> {
    pub folder: &'a Path,
    pub query: &'a Query,
    pub variant: &'a Variant,
}

impl Heat<'_> {
    fn title(&self) -> String {
        format!("{} in {}", self.variant.after(&self.query.name), self.folder.display())
    }

    /// Adds to `result` which heat it is of.
    fn tag(&self, mut result: Value) -> Value {
        result["data"] = self.folder.display().to_string().into();
        result["query"] = self.query.name.as_str().into();
        result["sweep"] = self.variant.0.iter().cloned().collect();
        result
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
        let mut runs = self.runs.iter().collect::<Vec<_>>();
        runs.sort_by(|a, b| a.ms.total_cmp(&b.ms));
        let (low, high) = (runs[(runs.len() - 1) / 2], runs[runs.len() / 2]);
        Run { ms: low.ms.midpoint(high.ms), ..low.clone() }
    }
}

/// A line of the table, as the means need it.
struct Line {
    kind: Kind,
    variant: Variant,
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
    errors: Vec<Value>,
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
        let (lines, results, differences, errors) = Default::default();
        let report = Self {
            machine,
            common,
            latency,
            lines,
            results,
            differences,
            errors,
            has_published: false,
        };
        // From here on, the file does not hold an earlier run's results.
        report.save(None)?;
        Ok(report)
    }

    pub fn begin(&self, folder: &Path) -> io::Result<()> {
        writeln!(io::stdout(), "\n{}", folder.display())?;
        let mut heads = vec!["rows", "ms", "speedup", "MB", "GB/s"];
        heads.extend(PAGE_METRICS);
        heads.extend(self.latency.iter().flat_map(|_| ["requests", "MB served"]));
        print_line("query", "engine", &heads, &Variant::default())
    }

    pub fn add(&mut self, heat: &Heat, all: Vec<Measured>) -> Result<()> {
        let Heat { query, variant, .. } = *heat;
        let stock = all.iter().filter(|measured| measured.kind.device().is_none());
        let stock = stock.map(|measured| measured.median().ms).reduce(f64::min);
        self.has_published |= query.published.is_some();
        for measured in all {
            let Run { ms, metrics, served } = measured.median();
            let bytes_scanned = metrics.count("bytes_scanned");
            let Measured { kind, rows, difference, runs } = measured;
            let (speedup, rate) = (stock.map(|stock| stock / ms), bytes_scanned as f64 / ms / 1e6);
            let mut cells = vec![
                rows.to_string(),
                format!("{ms:.1}"),
                times(speedup),
                format!("{:.1}", bytes_scanned as f64 / 1e6),
                format!("{rate:.2}"),
            ];
            let mut result = heat.tag(json!({
                "engine": kind.to_string(),
                "rows": rows,
                "ms": ms,
                "runs_ms": runs.iter().map(|run| run.ms).collect::<Value>(),
                "speedup": speedup,
                "bytes_scanned": bytes_scanned,
                "gb_per_second": rate,
                "difference": difference,
                "counts": metrics.counts,
                "phases_ms": metrics.phases_ms,
            }));
            for name in PAGE_METRICS {
                let count = kind.device().map(|_| metrics.count(name));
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
                self.differences.push(format!("{}: {kind} {how}", heat.title()));
            }
            print_line(&query.name, &self.label(kind), &cells, variant)?;
            if let Some(profile) = metrics.profile() {
                writeln!(io::stdout(), "{:QUERY_WIDTH$}   {profile}", "")?;
            }
            let is_wide = query.name.starts_with("wide_");
            self.lines.push(Line { kind, variant: variant.clone(), is_wide, ms, speedup });
            self.results.push(result);
        }
        self.save(None)
    }

    /// Notes a heat that could not be run. The race goes on, and fails at its end.
    pub fn add_error(&mut self, heat: &Heat, error: &DataFusionError) -> Result<()> {
        let message = explain(error);
        writeln!(io::stderr(), "{} FAILED: {message}", heat.title())?;
        self.errors.push(heat.tag(json!({ "error": message })));
        self.save(None)
    }

    /// Writes the results so far. Only a race that has ended has `means`.
    fn save(&self, means: Option<Map<String, Value>>) -> Result<()> {
        let progress = if means.is_some() { Progress::Complete } else { Progress::Partial };
        let report = json!({
            "latency_ms": self.latency,
            "answers_agree": self.differences.is_empty(),
            "geometric_means": means,
            "results": self.results,
            "errors": self.errors,
        });
        self.common.save(&self.machine, report, progress)
    }

    fn label(&self, kind: Kind) -> String {
        let is_emulated = self.machine.is_emulated() && matches!(kind, Kind::Gpu | Kind::Auto);
        format!("{kind}{}", if is_emulated { " (emu)" } else { "" })
    }

    /// Prints the geometric means, and returns them by group of queries and by engine.
    fn means(&self, kinds: &[Kind], variants: &[Variant]) -> Result<Map<String, Value>> {
        let is_mixed = self.lines.iter().any(|line| line.is_wide != self.lines[0].is_wide);
        let groups = [("all", None), ("selective", Some(false)), ("wide", Some(true))];
        let mut means = Map::new();
        writeln!(io::stdout())?;
        print_line("geometric mean", "engine", &["queries", "ms", "speedup"], &Variant::default())?;
        for &(group, is_wide) in &groups[..if is_mixed { 3 } else { 1 }] {
            for (variant, &kind) in variants.iter().flat_map(|variant| repeat(variant).zip(kinds)) {
                let belongs = |line: &&Line| {
                    line.kind == kind && line.variant == *variant && is_wide != Some(!line.is_wide)
                };
                let lines: Vec<_> = self.lines.iter().filter(belongs).collect();
                if lines.is_empty() {
                    continue;
                }
                let mean = |value: fn(&Line) -> Option<f64>| {
                    let logs: Option<f64> = lines.iter().map(|line| Some(value(line)?.ln())).sum();
                    Some((logs? / lines.len() as f64).exp())
                };
                let (ms, speedup) = (mean(|line| Some(line.ms)), mean(|line| line.speedup));
                let cells =
                    [lines.len().to_string(), format!("{:.1}", ms.unwrap_or(0.0)), times(speedup)];
                print_line(group, &self.label(kind), &cells, variant)?;
                means.entry(group).or_insert(Value::Null)[variant.after(&kind.to_string())] =
                    json!({ "ms": ms, "speedup": speedup });
            }
        }
        Ok(means)
    }

    /// Prints the means, and fails if any answer differed or any query failed.
    pub fn finish(self, kinds: &[Kind], variants: &[Variant]) -> Result<()> {
        self.save(Some(self.means(kinds, variants)?))?;
        if !self.differences.is_empty() {
            return Err(failure(format!("answers differ:\n  {}", self.differences.join("\n  "))));
        }
        if !self.errors.is_empty() {
            return Err(failure(format!("a query failed {} time(s)", self.errors.len())));
        }
        let verdict = match (kinds.len() * variants.len() > 1, self.has_published) {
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

fn print_line(
    query: &str,
    engine: &str,
    cells: &[impl AsRef<str>],
    variant: &Variant,
) -> io::Result<()> {
    const WIDTHS: [usize; 8] = [9, 9, 8, 8, 7, 9, 9, 13];
    let cell =
        |(index, cell): (usize, &str)| format!(" {cell:>0$}", WIDTHS.get(index).unwrap_or(&9));
    let cells: String = cells.iter().map(AsRef::as_ref).enumerate().map(cell).collect();
    writeln!(io::stdout(), "{query:<QUERY_WIDTH$} {engine:<10}{}", variant.after(&cells))
}
