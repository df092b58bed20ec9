//! One partition's files, opened a little ahead of need, and their units.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::datasource::listing::PartitionedFile;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use super::planner::{Filled, PassPlan, PassSize};
use super::unit::Unit;
use super::{Opener, Order};
use crate::Result;
use crate::io::Locality;
use crate::task::spawn;

/// Files that are being opened at once for each thread that reads them, and for a whole scan of
/// remote ones.
const LOCAL_AHEAD: usize = 2;
const REMOTE_AHEAD: usize = 32;
/// The same for the threads of an ordered read, whose passes gather small local files.
const GATHERED_AHEAD: usize = 32;

/// Any partition that waits for a file also drives its opening, so none depends on another's
/// being polled. The first to see the result takes it.
type Opening = Shared<BoxFuture<'static, Arc<Mutex<Option<Result<Vec<Unit>>>>>>>;

/// Hands out the units of some files, in order.
pub(crate) struct UnitQueue {
    opener: Option<Arc<Opener>>,
    /// How many files to have opening.
    files_ahead: usize,
    /// Whether whoever needs a file opens it. A task would only move that work to a busy core.
    opens_inline: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    files: VecDeque<PartitionedFile>,
    opening: VecDeque<Opening>,
    units: VecDeque<Unit>,
    /// The sum of their [`Unit::bytes`].
    unit_bytes: usize,
    opened_files: usize,
    opened_bytes: usize,
}

/// What is at the front of a queue.
pub(super) enum Front {
    Unit(Unit),
    Opening(Opening),
    Nothing,
}

impl UnitQueue {
    /// The queue of one of so many `partitions`, which so many `threads` read.
    pub fn new(
        opener: Arc<Opener>,
        files: Vec<PartitionedFile>,
        partitions: usize,
        threads: usize,
    ) -> Self {
        let files_ahead = match opener.store.locality {
            Locality::Local if threads > 1 => GATHERED_AHEAD * threads,
            Locality::Local => LOCAL_AHEAD,
            Locality::Remote => (REMOTE_AHEAD / partitions.max(1)).max(LOCAL_AHEAD * threads),
        };
        let state = Mutex::new(State { files: files.into(), ..State::default() });
        let opens_inline = opener.store.is_file_system() && threads == 1 && partitions > 1;
        Self { opener: Some(opener), files_ahead, opens_inline, state }
    }

    /// A queue of units whose file is already open.
    pub fn of_units(units: Vec<Unit>) -> Self {
        let queue =
            Self { opener: None, files_ahead: 0, opens_inline: true, state: Mutex::default() };
        queue.put_back(units);
        queue
    }

    /// Whether it has files of its own, and they are local.
    pub(super) fn is_local(&self) -> bool {
        self.opener.as_ref().is_some_and(|opener| opener.store.locality == Locality::Local)
    }

    /// Looks at the front, without waiting.
    pub(super) fn front(&self) -> Result<Front> {
        loop {
            let first = {
                let mut state = self.state.lock();
                self.open_ahead(&mut state);
                match (state.units.front(), state.opening.front()) {
                    (Some(unit), _) => return Ok(Front::Unit(unit.clone())),
                    (None, Some(first)) => first.clone(),
                    (None, None) => return Ok(Front::Nothing),
                }
            };
            let Some(opened) = first.clone().now_or_never() else {
                return Ok(Front::Opening(first));
            };
            let mut state = self.state.lock();
            if let Some(units) = opened.lock().take() {
                state.opening.pop_front();
                let units = units?;
                let bytes = units.iter().map(Unit::bytes).fold(0, usize::saturating_add);
                state.unit_bytes = state.unit_bytes.saturating_add(bytes);
                state.opened_bytes = state.opened_bytes.saturating_add(bytes);
                state.opened_files += 1;
                state.units.extend(units);
            }
        }
    }

    fn open_ahead(&self, state: &mut State) {
        let Some(opener) = self.opener.as_ref().filter(|_| !state.files.is_empty()) else {
            return;
        };
        let mut ahead = self.files_ahead;
        // A limit or a top-k may need only the first files.
        if opener.limit.is_some() || opener.query.is_changing() {
            ahead = ahead.min(state.opened_files + usize::from(state.units.is_empty()));
        }
        while state.opening.len() < ahead
            && let Some(file) = state.files.pop_front()
        {
            let is_alone = state.files.is_empty() && state.opening.is_empty();
            let opener = Arc::clone(opener);
            let open = async move { opener.open(file).await };
            let open = if is_alone || self.opens_inline { open.boxed() } else { spawn(open) };
            let shared = open.map(|units| Arc::new(Mutex::new(Some(units)))).boxed().shared();
            state.opening.push_back(shared);
        }
    }

    /// Adds to `plan` from the units that are waiting.
    pub(super) fn fill(&self, plan: &mut PassPlan, size: &PassSize, order: &Order) -> Filled {
        let (mut state, before) = (self.state.lock(), plan.bytes);
        let filled = plan.fill(&mut state.units, size, order);
        state.unit_bytes = state.unit_bytes.saturating_sub(plan.bytes - before);
        filled
    }

    /// Makes `units` the next to be taken.
    pub(super) fn put_back(&self, units: Vec<Unit>) {
        let mut state = self.state.lock();
        for unit in units.into_iter().rev() {
            state.unit_bytes = state.unit_bytes.saturating_add(unit.bytes());
            // Parts that were cut to fit a GPU join again, so that the cores take them in one pass.
            let follows = |next: &&mut Unit| {
                Arc::ptr_eq(&next.group, &unit.group) && next.rows.start == unit.rows.end
            };
            match state.units.front_mut().filter(follows) {
                Some(next) => next.rows.start = unit.rows.start,
                None => state.units.push_front(unit),
            }
        }
    }

    /// The most bytes that can be waiting, which is known once every file is open.
    pub(super) fn most_bytes(&self) -> usize {
        let state = self.state.lock();
        let is_known = state.files.is_empty() && state.opening.is_empty();
        if is_known { state.unit_bytes } else { usize::MAX }
    }

    /// About how many bytes are waiting, taking files to come to be like those opened. It is zero
    /// only if nothing is.
    pub(super) fn backlog_bytes(&self) -> usize {
        let state = self.state.lock();
        let each_file = (state.opened_bytes / state.opened_files.max(1)).max(1);
        let of_units = if state.units.is_empty() { 0 } else { state.unit_bytes.max(1) };
        of_units.saturating_add(each_file.saturating_mul(state.files.len() + state.opening.len()))
    }
}
