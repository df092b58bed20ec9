//! A started device: its kernels, its memory, and the passes that it has admitted.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::Path;
use std::sync::OnceLock;
use std::{env, fmt, fs, thread};

use parking_lot::Mutex;

use super::cache::Cache;
use super::driver::{Context, Driver, Function, Stream};
use super::exit::run_first_at_exit;
use super::memory::{DeviceMemory, FREED};
use super::sieves::SharedSieves;
use super::workers::Workers;
use super::{codec, stage};
use crate::{Error, Result};

/// The architecture that the PTX is written for.
const OLDEST_CAPABILITY: (i32, i32) = (7, 5);

/// One GPU, for the life of the process.
pub struct Gpu {
    pub context: &'static Context,
    pub memory: DeviceMemory,
    pub cache: Cache,
    pub sieves: SharedSieves,
    pub workers: Workers,
    /// All passes upload on this stream. The bus carries one copy at a time anyway.
    pub upload_stream: Stream,
    /// Whether it passed the short self-check.
    pub is_trusted: OnceLock<bool>,
    kernels: HashMap<&'static str, Function>,
    passes: Mutex<usize>,
}

impl fmt::Debug for Gpu {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "GPU {}", self.context.ordinal)
    }
}

impl Gpu {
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
        let kernels = load_modules(context)?;
        let (free, upload_stream) =
            context.enter(|| Ok((context.free_memory()?, context.stream()?)))?;
        context.opened.get_or_init(|| ());
        Ok(Box::leak(Box::new(Self {
            context,
            memory: DeviceMemory::new(context, free),
            cache: Cache::default(),
            sieves: SharedSieves::default(),
            workers: Workers::default(),
            upload_stream,
            is_trusted: OnceLock::new(),
            kernels,
            passes: Mutex::default(),
        })))
    }

    /// The kernel of that name.
    pub fn kernel(&self, name: &str) -> Result<Function> {
        let missing = || Error::Device(format!("no module has the kernel {name}"));
        self.kernels.get(name).copied().ok_or_else(missing)
    }

    /// How many passes are in flight.
    pub fn passes(&self) -> usize {
        *self.passes.lock()
    }

    /// Admits a pass if fewer than `most` are in flight and `reserve` finds its memory.
    pub fn admit<T>(
        &'static self,
        most: usize,
        reserve: impl Fn() -> Option<T>,
    ) -> Option<(Admission, T)> {
        self.sieves.sweep();
        let mut passes = self.passes.lock();
        if *passes >= most {
            return None;
        }
        let reserved = loop {
            match reserve() {
                Some(reserved) => break reserved,
                // With no pass about to end, only the sieves and the cache can make room.
                None if *passes == 0 && (self.sieves.evict() || self.cache.evict()) => {}
                None => return None,
            }
        };
        *passes += 1;
        Some((Admission(self), reserved))
    }
}

/// Compiles every module, each on a thread of its own, and returns their kernels by name.
fn load_modules(context: &Context) -> Result<HashMap<&'static str, Function>> {
    let load = |(name, embedded, kernels): (&str, &'static str, &'static [&'static str])| {
        context.enter(|| {
            let functions = context.load(&ptx(name, embedded)?, kernels)?;
            run_first_at_exit();
            Ok(kernels.iter().copied().zip(functions))
        })
    };
    thread::scope(|scope| {
        let modules = stage::MODULES.iter().chain(codec::MODULES);
        let threads: Vec<_> = modules.map(|&module| scope.spawn(move || load(module))).collect();
        let mut kernels = HashMap::new();
        for thread in threads {
            let panicked = |_| Error::Device("loading a module panicked".into());
            kernels.extend(thread.join().map_err(panicked)??);
        }
        Ok(kernels)
    })
}

fn ptx(name: &str, embedded: &'static str) -> Result<Cow<'static, str>> {
    let Some(directory) = env::var_os("HSCAN_PTX_DIR").filter(|value| !value.is_empty()) else {
        return Ok(embedded.into());
    };
    let path = Path::new(&directory).join(format!("{name}.ptx"));
    (fs::read_to_string(&path).map(Cow::from))
        .map_err(|error| Error::Device(format!("HSCAN_PTX_DIR: {}: {error}", path.display())))
}

/// Counts as a pass in flight on its device, until it is dropped.
pub struct Admission(pub &'static Gpu);

impl Drop for Admission {
    fn drop(&mut self) {
        self.0.sieves.sweep();
        *self.0.passes.lock() -= 1;
        FREED.notify_waiters();
    }
}
