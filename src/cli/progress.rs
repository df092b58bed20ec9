//! The progress bar of a statement that takes a while.

use std::io::{self, IsTerminal};
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use datafusion::physical_plan::ExecutionPlan;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use parking_lot::Mutex;

use crate::HybridScanExec;

/// A statement that takes less shows no bar.
const DELAY: Duration = Duration::from_secs(1);
const REDRAW: Duration = Duration::from_millis(100);

/// The bar of the newest statement.
static NEWEST: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// Shows a bar on standard error until it is dropped.
pub struct Progress {
    bar: ProgressBar,
    plan: Arc<OnceLock<Weak<dyn ExecutionPlan>>>,
}

impl Progress {
    /// There is none unless standard error is a terminal.
    pub fn start() -> Option<Self> {
        if !io::stderr().is_terminal() {
            return None;
        }
        let progress = Self { bar: ProgressBar::hidden(), plan: Arc::default() };
        *NEWEST.lock() = Some(progress.bar.clone());
        let (bar, plan) = (progress.bar.clone(), Arc::clone(&progress.plan));
        thread::Builder::new().name("progress".into()).spawn(move || draw(&bar, &plan)).ok()?;
        Some(progress)
    }

    /// Has the bar show how far the scans of `plan` have come.
    pub fn follow(&self, plan: &Arc<dyn ExecutionPlan>) {
        self.plan.get_or_init(|| Arc::downgrade(plan));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        end(&self.bar);
    }
}

/// Ends the bar early, so that something else can be written to the terminal.
pub fn clear() {
    if let Some(bar) = NEWEST.lock().take() {
        end(&bar);
    }
}

/// The same before a result is written, unless that goes to a file. A pipe may lead to the terminal.
pub fn clear_for_output() {
    let is_shown = NEWEST.lock().is_some();
    if is_shown && !std::fs::metadata("/dev/stdout").is_ok_and(|own| own.is_file()) {
        clear();
    }
}

fn end(bar: &ProgressBar) {
    if !bar.is_finished() {
        bar.finish_and_clear();
    }
}

fn draw(bar: &ProgressBar, plan: &OnceLock<Weak<dyn ExecutionPlan>>) {
    let style = |template| ProgressStyle::with_template(template).expect("it is well formed");
    // In steps, so that a script of many short statements does not pile up threads.
    while !bar.is_finished() && bar.elapsed() < DELAY {
        thread::sleep(REDRAW);
    }
    bar.set_style(style("{spinner} running for {elapsed}"));
    bar.set_draw_target(ProgressDrawTarget::stderr());
    while !bar.is_finished() {
        let plan = plan.get().and_then(Weak::upgrade);
        let (done, total) = plan.map_or((0, 0), |plan| rows_scanned(&plan));
        if total > 0 {
            bar.set_style(style("{spinner} running for {elapsed} {bar:30} {percent}% read"));
            bar.set_length(total);
            bar.set_position(done);
        }
        bar.tick();
        thread::sleep(REDRAW);
    }
}

/// About how many rows the hybrid scans have read or skipped, and how many their files have.
fn rows_scanned(plan: &Arc<dyn ExecutionPlan>) -> (u64, u64) {
    let Some(scan) = plan.downcast_ref::<HybridScanExec>() else {
        let children = plan.children().into_iter().map(rows_scanned);
        return children.fold((0, 0), |sum, own| (sum.0 + own.0, sum.1 + own.1));
    };
    let total = scan.config().statistics().num_rows.get_value().map_or(0, |rows| *rows as u64);
    let metrics = plan.metrics().unwrap_or_default();
    let count = |name: &str| metrics.sum_by_name(name).map_or(0, |own| own.as_usize() as u64);
    let rows = [
        "rows_decoded",
        "filter_rows_pruned",
        "dynamic_filter_rows_pruned",
        "page_index_rows_pruned",
    ];
    let stages = ["statistics", "bloom_filter", "dictionary", "limit"];
    let pruned: u64 = stages.iter().map(|stage| count(&format!("row_groups_pruned_{stage}"))).sum();
    let skipped = total / count("row_groups").max(1) * pruned;
    ((rows.into_iter().map(count).sum::<u64>() + skipped).min(total), total)
}
