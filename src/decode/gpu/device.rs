//! A started device: its kernels, its memory, and the threads that feed its streams.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::Path;
use std::sync::{OnceLock, mpsc};
use std::{env, fmt, fs, thread};

use parking_lot::Mutex;

use super::cache::Cache;
use super::driver::{Context, Driver, Event, Function, Stream};
use super::memory::{FREED, Memory};
use super::{codec, stage};
use crate::{Error, Result};

/// The architecture that the PTX is written for.
const OLDEST_CAPABILITY: (i32, i32) = (7, 5);

/// One GPU, for the life of the process.
pub struct Device {
    pub context: &'static Context,
    pub memory: Memory,
    pub cache: Cache,
    /// Whether it passed the short self-check.
    pub is_trusted: OnceLock<bool>,
    kernels: HashMap<&'static str, Function>,
    workers: Mutex<Workers>,
}

#[derive(Default)]
struct Workers {
    idle: Vec<Worker>,
    busy: usize,
}

impl fmt::Debug for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "GPU {}", self.context.ordinal)
    }
}

impl Device {
    /// Starts a device and compiles the kernels for it, which can take seconds.
    pub fn open(driver: &Driver, ordinal: usize) -> Result<&'static Self> {
        let info = driver.describe(ordinal)?;
        if info.capability < OLDEST_CAPABILITY || !info.unified_addressing {
            return Err(Error::Device(format!(
                "{} lacks compute capability 7.5 or unified addressing",
                info.name
            )));
        }
        let context: &Context = Box::leak(Box::new(driver.context(ordinal)?));
        let mut kernels = HashMap::new();
        let free = context.enter(|| {
            for &(name, embedded, names) in stage::MODULES.iter().chain(codec::MODULES) {
                let functions = context.load(&ptx(name, embedded)?, names)?;
                kernels.extend(names.iter().copied().zip(functions));
            }
            context.free_memory()
        })?;
        context.opened.get_or_init(|| ());
        Ok(Box::leak(Box::new(Self {
            context,
            memory: Memory::new(context, free),
            cache: Cache::default(),
            is_trusted: OnceLock::new(),
            kernels,
            workers: Mutex::default(),
        })))
    }

    /// The kernel of that name.
    pub fn kernel(&self, name: &str) -> Result<Function> {
        let missing = || Error::Device(format!("no module has the kernel {name}"));
        self.kernels.get(name).copied().ok_or_else(missing)
    }

    /// How many passes are in flight.
    pub fn busy(&self) -> usize {
        self.workers.lock().busy
    }

    /// Admits a pass if fewer than `streams` are in flight and `reserve` finds its memory.
    pub fn admit<T>(
        &'static self,
        streams: usize,
        reserve: impl Fn() -> Option<T>,
    ) -> Result<Option<(Slot, T)>> {
        let mut workers = self.workers.lock();
        if workers.busy >= streams {
            return Ok(None);
        }
        let reserved = loop {
            match reserve() {
                Some(reserved) => break reserved,
                // With no pass about to end, only the cache can make room.
                None if workers.busy == 0 && self.cache.evict() => {}
                None => return Ok(None),
            }
        };
        let worker = workers.idle.pop().map_or_else(Worker::start, Ok)?;
        workers.busy += 1;
        let slot = Slot { device: self, worker };
        Ok(Some((slot, reserved)))
    }
}

fn ptx(name: &str, embedded: &'static str) -> Result<Cow<'static, str>> {
    let Some(directory) = env::var_os("HSCAN_PTX_DIR").filter(|value| !value.is_empty()) else {
        return Ok(embedded.into());
    };
    let path = Path::new(&directory).join(format!("{name}.ptx"));
    (fs::read_to_string(&path).map(Cow::from))
        .map_err(|error| Error::Device(format!("HSCAN_PTX_DIR: {}: {error}", path.display())))
}

/// Starts a thread that nobody joins.
pub fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    match thread::Builder::new().name("hscan-gpu".into()).spawn(work) {
        Ok(_) => Ok(()),
        Err(error) => Err(Error::Device(format!("cannot start a thread: {error}"))),
    }
}

/// Runs jobs in order on a thread that may block.
pub type Jobs = mpsc::Sender<Box<dyn FnOnce() + Send>>;

/// A thread, and the driver's objects that it makes on first use.
#[derive(Clone)]
pub struct Worker {
    pub jobs: Jobs,
    pub stream: Option<Stream>,
    pub done: Option<Event>,
    /// Timed events that are not in use.
    pub timers: Vec<Event>,
}

impl Worker {
    fn start() -> Result<Self> {
        let (jobs, queued): (Jobs, _) = mpsc::channel();
        spawn(move || queued.into_iter().for_each(|job| job()))?;
        Ok(Self { jobs, stream: None, done: None, timers: Vec::new() })
    }
}

/// A pass's hold on a worker.
pub struct Slot {
    pub device: &'static Device,
    pub worker: Worker,
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut workers = self.device.workers.lock();
        workers.idle.push(self.worker.clone());
        workers.busy -= 1;
        drop(workers);
        FREED.notify_waiters();
    }
}
