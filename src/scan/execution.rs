//! One run of a plan, whose partitions can help each other.
//!
//! Each partition owns its files, and returns all of their rows unless a sibling takes some. A
//! partition that has run out of work takes from a sibling only if all of them have started in the
//! same execution, and that sibling's consumer has asked for rows since. So running one partition, or some, or the plan again, gives the right rows.
//!
//! As in DataFusion, a plan has one execution at a time, and `reset_state` gives a copy that can
//! have another. If two overlap on the same copy, nothing says which a partition belongs to, and
//! the partitions stop helping each other.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Opener, UnitQueue};

/// How long after the first request for rows an idle partition waits for siblings that have had none.
/// Operators ask them together, but each on a thread that has to be woken.
const SIBLINGS_PATIENCE: Duration = Duration::from_millis(2);

/// What the partitions of one run share. It lives for as long as any of their streams.
pub(crate) struct Execution {
    pub opener: Arc<Opener>,
    /// For each partition, its queue once it has started.
    queues: Mutex<Vec<Option<Weak<UnitQueue>>>>,
    /// For each partition, whether someone is known to want its rows. A stream that was left
    /// unfinished before this execution's other partitions started may be an earlier run's.
    is_wanted: Vec<AtomicBool>,
    /// How many partitions have started.
    started: AtomicUsize,
    has_overlapped: Arc<AtomicBool>,
    /// A join executes its probe side long before this, and asks only once its table is built.
    first_asked: OnceLock<Instant>,
}

/// A plan's executions.
#[derive(Default)]
pub(crate) struct Executions {
    current: Mutex<Weak<Execution>>,
    has_overlapped: Arc<AtomicBool>,
}

impl Executions {
    /// Adds one of so many `partitions` to the current execution, or starts another with `opener`.
    /// `queue` makes the partition's queue.
    pub fn join<E>(
        &self,
        (partition, partitions): (usize, usize),
        opener: impl FnOnce() -> Result<Opener, E>,
        queue: impl FnOnce(Arc<Opener>) -> UnitQueue,
    ) -> Result<(Arc<Execution>, Arc<UnitQueue>), E> {
        let mut current = self.current.lock();
        let running = current.upgrade();
        if running.as_ref().is_some_and(|running| running.queues.lock()[partition].is_some()) {
            self.has_overlapped.store(true, Relaxed);
        }
        let execution = match running.filter(|_| !self.has_overlapped.load(Relaxed)) {
            Some(running) => running,
            None => Arc::new(Execution {
                opener: Arc::new(opener()?),
                queues: Mutex::new(vec![None; partitions]),
                has_overlapped: Arc::clone(&self.has_overlapped),
                is_wanted: (0..partitions).map(|_| AtomicBool::new(false)).collect(),
                started: AtomicUsize::new(0),
                first_asked: OnceLock::new(),
            }),
        };
        *current = Arc::downgrade(&execution);
        let queue = Arc::new(queue(Arc::clone(&execution.opener)));
        execution.queues.lock()[partition] = Some(Arc::downgrade(&queue));
        execution.started.fetch_add(1, Relaxed);
        Ok((execution, queue))
    }
}

impl Execution {
    fn has_all_partitions(&self) -> bool {
        self.started.load(Relaxed) == self.is_wanted.len()
    }

    /// Notes that a partition's consumer is waiting for a batch.
    pub(super) fn note_asked(&self, partition: usize) {
        self.first_asked.get_or_init(Instant::now);
        self.is_wanted[partition].store(true, Relaxed);
    }

    /// Notes that it has got one.
    pub(super) fn note_answered(&self, partition: usize) {
        if !self.has_all_partitions() {
            self.is_wanted[partition].store(false, Relaxed);
        }
    }

    /// Whether waiting a moment may yet give an idle partition someone to help.
    pub(super) fn expects_siblings(&self) -> bool {
        !self.has_overlapped.load(Relaxed)
            && !self.is_wanted.iter().all(|is_wanted| is_wanted.load(Relaxed))
            && self.first_asked.get().is_none_or(|at| at.elapsed() < SIBLINGS_PATIENCE)
    }

    /// The queue with the most work waiting, if that is more than `least_bytes` and may be shared.
    pub(super) fn busiest_queue(&self, least_bytes: usize) -> Option<Arc<UnitQueue>> {
        if self.has_overlapped.load(Relaxed) || !self.has_all_partitions() {
            return None;
        }
        let wanted = |(queue, is_wanted): (&Option<Weak<_>>, &AtomicBool)| {
            queue.as_ref().filter(|_| is_wanted.load(Relaxed))?.upgrade()
        };
        let queues: Vec<Arc<UnitQueue>> =
            self.queues.lock().iter().zip(&self.is_wanted).filter_map(wanted).collect();
        let backlogs = queues.into_iter().map(|queue| (queue.backlog_bytes(), queue));
        let (bytes, busiest) = backlogs.max_by_key(|(bytes, _)| *bytes)?;
        (bytes > least_bytes).then_some(busiest)
    }
}
