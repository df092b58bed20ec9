//! What a running scan has found out about itself: its size, and how much of it passes the filter.

use parking_lot::Mutex;

use super::unit::Unit;
use crate::decode::RowMask;

/// Fewer rows than the pages of common writers hold. If nearly every stretch of this length has a
/// row that passes, so has nearly every page.
const STRETCH_ROWS: usize = 8192;

/// Shared by all partitions of a scan.
#[derive(Debug, Default)]
pub(crate) struct Progress(Mutex<Totals>);

#[derive(Debug, Default)]
struct Totals {
    files: usize,
    opened_files: usize,
    /// [`Unit::bytes`] of the opened files, and the stored pages among those.
    opened_bytes: usize,
    opened_stored_bytes: usize,
    taken_bytes: usize,
    before_filter: Coverage,
    after_filter: Coverage,
}

impl Totals {
    /// `opened` bytes, and as many again for the files to come if they are like the others.
    fn of_all_files(&self, opened: usize) -> usize {
        let each = opened / self.opened_files.max(1);
        opened.saturating_add(each.saturating_mul(self.files.saturating_sub(self.opened_files)))
    }
}

/// How much of some rows is wanted.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Coverage {
    rows: usize,
    /// Stretches of [`STRETCH_ROWS`] that have a wanted row.
    stretches: usize,
}

impl Coverage {
    pub fn of<'a>(masks: impl Iterator<Item = &'a RowMask>) -> Self {
        masks.fold(Self::default(), |sum, mask| {
            let starts = (0..mask.len()).step_by(STRETCH_ROWS);
            let wanted = starts.filter(|&at| mask.any_in(at..mask.len().min(at + STRETCH_ROWS)));
            sum.plus(Self { rows: mask.count(), stretches: wanted.count() })
        })
    }

    fn plus(self, other: Self) -> Self {
        Self { rows: self.rows + other.rows, stretches: self.stretches + other.stretches }
    }
}

impl Progress {
    /// Says how many files the scan will open.
    pub fn expect_files(&self, files: usize) {
        self.0.lock().files = files;
    }

    /// Notes the units of a file that has been opened, or none for one that was ruled out.
    pub fn note_opened(&self, units: &[Unit]) {
        let sum =
            |bytes: fn(&Unit) -> usize| units.iter().map(bytes).fold(0, usize::saturating_add);
        let (bytes, stored) = (sum(Unit::bytes), sum(|unit| unit.demand().stored_bytes));
        let totals = &mut *self.0.lock();
        totals.opened_files += 1;
        totals.opened_bytes = totals.opened_bytes.saturating_add(bytes);
        totals.opened_stored_bytes = totals.opened_stored_bytes.saturating_add(stored);
    }

    pub(super) fn note_taken(&self, bytes: usize) {
        let totals = &mut *self.0.lock();
        totals.taken_bytes = totals.taken_bytes.saturating_add(bytes);
    }

    pub(super) fn note_filtered(&self, before: Coverage, after: Coverage) {
        let totals = &mut *self.0.lock();
        totals.before_filter = totals.before_filter.plus(before);
        totals.after_filter = totals.after_filter.plus(after);
    }

    /// About the [`Unit::bytes`] of the whole scan.
    pub fn total_bytes(&self) -> usize {
        let totals = self.0.lock();
        totals.of_all_files(totals.opened_bytes)
    }

    /// About its pages as stored.
    pub fn stored_bytes(&self) -> usize {
        let totals = self.0.lock();
        totals.of_all_files(totals.opened_stored_bytes)
    }

    /// About the bytes that no pass has taken yet.
    pub(super) fn remaining_bytes(&self) -> usize {
        let totals = self.0.lock();
        totals.of_all_files(totals.opened_bytes).saturating_sub(totals.taken_bytes)
    }

    /// The share of rows to leave room for in a result: twice what has been passing, since passes
    /// differ, or all of them until that is known.
    pub(super) fn returned_share(&self) -> f64 {
        let Totals { before_filter, after_filter, .. } = *self.0.lock();
        match before_filter.rows {
            0 => 1.0,
            rows => (2.0 * after_filter.rows as f64 / rows as f64).min(1.0),
        }
    }

    /// About the percentage of pages that have had a row which passes. Zero until that is known.
    pub(super) fn surviving_page_percent(&self) -> usize {
        let Totals { before_filter, after_filter, .. } = *self.0.lock();
        (100 * after_filter.stretches).checked_div(before_filter.stretches).unwrap_or(0)
    }
}
