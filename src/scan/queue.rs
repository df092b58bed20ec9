//! The work that some partitions share.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use datafusion::datasource::listing::PartitionedFile;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use super::Opener;
use super::file::Unit;
use crate::{Error, Result};

/// Remote files being opened at once, at most.
const REMOTE_AHEAD: usize = 32;

/// Any partition that waits for a file also drives its opening, so none depends on another's
/// being polled. The first to see the result takes it.
type Opening = Shared<BoxFuture<'static, Arc<Mutex<Option<Result<Vec<Unit>>>>>>>;

/// Hands out the units of some files, in order, opening files a little ahead of need.
pub(crate) struct Queue {
    opener: Option<Arc<Opener>>,
    /// How many partitions take from it.
    pub(super) sharers: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    files: VecDeque<PartitionedFile>,
    opening: VecDeque<Opening>,
    units: VecDeque<Unit>,
    /// The bytes of `units`.
    bytes: usize,
    /// Files opened, and their bytes before any unit was taken.
    opened: (usize, usize),
}

impl Queue {
    pub fn new(opener: Arc<Opener>, files: Vec<PartitionedFile>, sharers: usize) -> Self {
        let files = files.into();
        Self {
            opener: Some(opener),
            sharers,
            state: Mutex::new(State { files, ..State::default() }),
        }
    }

    /// A queue of units whose file is already open.
    pub(super) fn of_units(units: Vec<Unit>) -> Self {
        let queue = Self { opener: None, sharers: 1, state: Mutex::default() };
        queue.put_back(units);
        queue
    }

    /// The next unit. Dropping the future loses nothing.
    pub(super) async fn next(&self) -> Result<Option<Unit>> {
        loop {
            let first = {
                let mut state = self.state.lock();
                self.open_ahead(&mut state);
                if let Some(unit) = state.units.pop_front() {
                    state.bytes -= unit.bytes();
                    return Ok(Some(unit));
                }
                match state.opening.front() {
                    Some(first) => first.clone(),
                    None => return Ok(None),
                }
            };
            let opened = first.await;
            let mut state = self.state.lock();
            if let Some(units) = opened.lock().take() {
                state.opening.pop_front();
                let units = units?;
                let bytes: usize = units.iter().map(Unit::bytes).sum();
                state.bytes += bytes;
                state.opened = (state.opened.0 + 1, state.opened.1 + bytes);
                state.units.extend(units);
            }
        }
    }

    fn open_ahead(&self, state: &mut State) {
        let Some(opener) = &self.opener else {
            return;
        };
        let mut ahead = if opener.local { 2 * self.sharers } else { REMOTE_AHEAD };
        // A limit or a top-k may need only the first files.
        if opener.limit.is_some() || opener.query.is_changing() {
            ahead = ahead.min(state.opened.0 + usize::from(state.units.is_empty()));
        }
        while state.opening.len() < ahead {
            let Some(file) = state.files.pop_front() else {
                return;
            };
            let is_alone = state.files.is_empty() && state.opening.is_empty();
            let sharers = self.sharers.div_ceil(state.files.len() + state.opening.len() + 1);
            let opener = Arc::clone(opener);
            let open = async move { opener.open(file, sharers).await };
            let open = if is_alone { open.boxed() } else { spawn(open) };
            state
                .opening
                .push_back(open.map(|units| Arc::new(Mutex::new(Some(units)))).boxed().shared());
        }
    }

    /// Makes `units` the next to be taken.
    pub(super) fn put_back(&self, units: Vec<Unit>) {
        let mut state = self.state.lock();
        for unit in units.into_iter().rev() {
            state.bytes += unit.bytes();
            state.units.push_front(unit);
        }
    }

    /// About how many units and bytes are left, taking files to come to be like those opened.
    pub(super) fn remaining(&self) -> (usize, usize) {
        let state = self.state.lock();
        let files = state.files.len() + state.opening.len();
        let each = state.opened.1 / state.opened.0.max(1);
        (state.units.len() + files, state.bytes.saturating_add(files.saturating_mul(each)))
    }
}

/// Runs `work` as a task of its own, which ends if the result is dropped. Outside a tokio
/// runtime it runs as it is polled.
pub(crate) fn spawn<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> BoxFuture<'static, Result<T>> {
    if tokio::runtime::Handle::try_current().is_err() {
        return work.boxed();
    }
    let task = SpawnedTask::spawn(work);
    async move {
        let cancelled = |error| {
            Error::DataFusion(datafusion::error::DataFusionError::ExecutionJoin(Box::new(error)))
        };
        task.join_unwind().await.map_err(cancelled)?
    }
    .boxed()
}
