//! Orders conjuncts by measured cost and selectivity, and drops optional ones that do not pay.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::filter::{Conjunct, Node};
use crate::metadata::FileMetadata;

/// How much each new measurement leaves of the earlier ones.
const DECAY: f64 = 0.7;
/// A dropped conjunct is tried again after this many slices, since data and filters change.
const RETRY_AFTER: u32 = 24;
/// Roughly what a row costs the operators above the scan, and what each of its values costs
/// to decode, in nanoseconds.
const ROW_COST: (f64, f64) = (6.0, 2.0);

/// What a conjunct has recently cost and removed.
#[derive(Debug, Default)]
pub(super) struct Tally {
    rows: f64,
    removed: f64,
    nanos: f64,
    /// The rows that the time would also have covered.
    paid_rows: f64,
    skipped: u32,
}

/// A conjunct for a slice to apply, and what it has been costing.
#[derive(Clone, Debug)]
pub(crate) struct Condition {
    pub conjunct: Arc<Conjunct>,
    /// Whether the plan is also right without it.
    pub optional: bool,
    pub(super) tally: Arc<Mutex<Tally>>,
}

impl Condition {
    /// Whether most of its cost is decompressing pages, however few of their rows are wanted.
    fn costs_by_page(&self) -> bool {
        self.conjunct.node.is_native() && !matches!(self.conjunct.node, Node::Compare(..))
    }

    /// Notes that of a slice's `len` rows it was given `rows`, and kept `kept`.
    pub fn record(&self, len: usize, rows: usize, kept: usize, time: Duration) {
        let paid_rows = if self.costs_by_page() { len.min(rows * 512) } else { rows };
        let tally = &mut *self.tally.lock();
        tally.rows = tally.rows * DECAY + rows as f64;
        tally.removed = tally.removed * DECAY + (rows - kept) as f64;
        tally.nanos = tally.nanos * DECAY + time.as_nanos() as f64;
        tally.paid_rows = tally.paid_rows * DECAY + paid_rows as f64;
    }

    /// Whether to apply it to the next slice, for a scan that returns `columns`.
    pub fn pays(&self, columns: usize) -> bool {
        let tally = &mut *self.tally.lock();
        let saved = tally.removed * (ROW_COST.0 + ROW_COST.1 * columns as f64);
        // Most of a native test's time goes to decompressing pages that are then returned anyway.
        let enough = if self.conjunct.node.is_native() { 0.25 } else { 0.8 };
        if !self.optional || tally.removed >= enough * tally.rows || saved > tally.nanos {
            return true;
        }
        tally.skipped += 1;
        tally.skipped.is_multiple_of(RETRY_AFTER)
    }

    /// Nanoseconds for each row removed. Until that is measured, the columns' size stands in.
    fn rank(&self, metadata: &FileMetadata, row_group: usize) -> f64 {
        let tally = self.tally.lock();
        if tally.rows > 0.0 {
            return tally.nanos / tally.paid_rows / (tally.removed / tally.rows).max(1e-3);
        }
        let sizes =
            self.conjunct.leaves().map(|leaf| metadata.chunk(row_group, leaf).plain_bytes as f64);
        sizes.sum::<f64>() / f64::from(metadata.rows(row_group))
            + if self.costs_by_page() { 0.0 } else { 10.0 }
    }
}

/// The best first. One that can fail stays behind every conjunct that was written before it.
pub(super) fn order(
    conditions: Vec<Condition>,
    metadata: &FileMetadata,
    row_group: usize,
) -> Vec<Condition> {
    let mut ranked: Vec<_> = conditions
        .into_iter()
        .map(|condition| (condition.rank(metadata, row_group), condition))
        .collect();
    ranked.sort_by_key(|(_, condition)| (condition.optional, condition.conjunct.position));
    let mut worst_so_far = 0.0;
    for (rank, condition) in ranked.iter_mut().filter(|(_, condition)| !condition.optional) {
        worst_so_far = rank.max(worst_so_far);
        if condition.conjunct.can_fail {
            *rank = worst_so_far;
        }
    }
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
    ranked.into_iter().map(|(_, condition)| condition).collect()
}
