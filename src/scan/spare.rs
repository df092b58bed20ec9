//! Lends the cores that a scan's partitions leave idle to the columns of one batch.
//!
//! A lookup ends up with one pass, and a scan ends with one, which one core would decode alone.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow::array::ArrayRef;
use parking_lot::Mutex;

use super::batches::InputReader;
use crate::Result;

/// The cores that a scan may use, and how many of its partitions are running.
#[derive(Debug, Default)]
pub(crate) struct Cores {
    pub allowed: AtomicUsize,
    running: AtomicUsize,
}

/// Counts as a running partition until it is dropped.
pub(super) struct Running(Arc<Cores>);

impl Cores {
    pub(super) fn enter(self: &Arc<Self>) -> Running {
        self.running.fetch_add(1, Relaxed);
        Running(Arc::clone(self))
    }

    pub(super) fn spare(&self) -> usize {
        self.allowed.load(Relaxed).saturating_sub(self.running.load(Relaxed).max(1))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, Relaxed);
    }
}

/// A column's reader, and its values once any thread has read them.
type Slot = Mutex<Option<(InputReader, Option<Result<ArrayRef>>)>>;

/// Reads `rows` of every column, with the help of up to `helpers` threads. This thread reads
/// whatever no helper has started on, so it never waits for one to be scheduled.
pub(super) fn read_columns(
    readers: &mut Vec<InputReader>,
    rows: &[u32],
    helpers: usize,
) -> Result<Vec<ArrayRef>> {
    let helpers = helpers.min(readers.len().saturating_sub(1));
    let runtime = (helpers > 0).then(tokio::runtime::Handle::try_current);
    let Some(Ok(runtime)) = runtime else {
        return readers.iter_mut().map(|reader| reader.read(rows)).collect();
    };
    let slots: Vec<Slot> = readers.drain(..).map(|reader| Some((reader, None)).into()).collect();
    let job = Arc::new((slots, rows.to_vec()));
    let work = |slot: &Slot, rows: &[u32]| {
        if let Some(Some((reader, values))) = slot.try_lock().as_deref_mut() {
            values.get_or_insert_with(|| reader.read(rows));
        }
    };
    for _ in 0..helpers {
        let job = Arc::clone(&job);
        runtime.spawn_blocking(move || job.0.iter().rev().for_each(|slot| work(slot, &job.1)));
    }
    job.0.iter().for_each(|slot| work(slot, rows));
    let mut columns = Vec::new();
    for (mut reader, values) in job.0.iter().filter_map(|slot| slot.lock().take()) {
        columns.push(values.unwrap_or_else(|| reader.read(rows)));
        readers.push(reader);
    }
    columns.into_iter().collect()
}
