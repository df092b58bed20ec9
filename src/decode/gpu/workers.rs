//! The threads that feed a device's streams. A pass borrows one for each call, and none between
//! calls, so passes that are reading their files keep no stream idle.

use std::sync::mpsc;
use std::thread;

use parking_lot::Mutex;

use super::driver::{Context, Event, EventKind, Stream};
use super::memory::FREED;
use crate::{Error, Result};

/// Starts a thread that nobody joins.
pub fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    match thread::Builder::new().name("hscan-gpu".into()).spawn(work) {
        Ok(_) => Ok(()),
        Err(error) => Err(Error::Device(format!("cannot start a thread: {error}"))),
    }
}

/// The driver's objects that belong to one thread. It makes each on first use.
#[derive(Default)]
pub struct Lane {
    stream: Option<Stream>,
    event: Option<Event>,
    timers: Vec<Event>,
}

impl Lane {
    /// The thread's own stream.
    pub fn stream(&mut self, context: &Context) -> Result<Stream> {
        Ok(*self.stream.insert(self.stream.map_or_else(|| context.stream(), Ok)?))
    }

    /// An event to wait on.
    pub fn event(&mut self, context: &Context) -> Result<Event> {
        Ok(*self.event.insert(self.event.map_or_else(|| context.event(EventKind::Untimed), Ok)?))
    }

    /// The timed event of that number.
    pub fn timer(&mut self, context: &Context, number: usize) -> Result<Event> {
        while self.timers.len() <= number {
            self.timers.push(context.event(EventKind::Timed)?);
        }
        Ok(self.timers[number])
    }
}

/// Hands jobs to one thread.
type Worker = mpsc::Sender<Box<dyn FnOnce(&mut Lane) + Send>>;

/// One device's threads.
#[derive(Default)]
pub struct Workers(Mutex<State>);

#[derive(Default)]
struct State {
    idle: Vec<Worker>,
    busy: usize,
}

impl Workers {
    /// Waits until fewer than `most` threads are busy, and borrows one.
    pub async fn borrow(&'static self, most: usize) -> Result<Borrowed> {
        loop {
            // Made first, so that it sees whatever is freed during the attempt.
            let freed = FREED.notified();
            match self.try_borrow(most)? {
                Some(borrowed) => return Ok(borrowed),
                None => freed.await,
            }
        }
    }

    fn try_borrow(&'static self, most: usize) -> Result<Option<Borrowed>> {
        let mut state = self.0.lock();
        if state.busy >= most {
            return Ok(None);
        }
        let worker = state.idle.pop().map_or_else(start, Ok)?;
        state.busy += 1;
        Ok(Some(Borrowed { workers: self, worker }))
    }
}

fn start() -> Result<Worker> {
    let (worker, jobs): (Worker, _) = mpsc::channel();
    spawn(move || {
        let mut lane = Lane::default();
        jobs.into_iter().for_each(|job| job(&mut lane));
    })?;
    Ok(worker)
}

/// A thread that is not given to anyone else until this is dropped.
pub struct Borrowed {
    workers: &'static Workers,
    worker: Worker,
}

impl Borrowed {
    /// Runs `job` on the thread, gives the thread back, and then hands the outcome to `report`.
    pub fn run<T>(
        self,
        job: impl FnOnce(&mut Lane) -> T + Send + 'static,
        report: impl FnOnce(T) + Send + 'static,
    ) {
        // If the thread has died, `report` is dropped, which is how the caller learns of it.
        let _ = self.worker.clone().send(Box::new(move |lane| {
            let outcome = job(lane);
            drop(self);
            report(outcome);
        }));
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        let mut state = self.workers.0.lock();
        state.idle.push(self.worker.clone());
        state.busy -= 1;
        drop(state);
        FREED.notify_waiters();
    }
}
