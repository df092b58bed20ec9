//! Keeps the process from exiting while one of our threads is inside the driver.
//!
//! The driver tears itself down in exit handlers. A thread that is then in `cuInit`, the compiler
//! or any other call can crash the process or hang it. So every use of the driver is made under a
//! [`Visit`], and an exit handler of ours refuses new visits and waits for those under way.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// Compiling the kernels takes a few seconds. A driver that takes this long has hung.
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(30);

// These are atomics and not a lock, which a thread of a parent process could have held at a fork.
static VISITS: AtomicUsize = AtomicUsize::new(0);
static IS_STOPPED: AtomicBool = AtomicBool::new(false);
/// The process that first used the driver, or zero.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Fails in a forked child, which has neither its parent's CUDA state nor its threads.
pub fn ensure_own_process() -> Result<()> {
    let process = std::process::id();
    match OWNER.compare_exchange(0, process, SeqCst, SeqCst) {
        Err(owner) if owner != process => {
            Err(Error::Device("CUDA cannot be used in a forked child".into()))
        }
        _ => Ok(()),
    }
}

/// Whether [`stop_gpu_work`] has been called.
pub fn is_stopped() -> bool {
    IS_STOPPED.load(SeqCst)
}

/// Permission to call the driver, until it is dropped.
pub struct Visit(());

impl Visit {
    /// Fails in a forked child, and once the process is exiting.
    pub fn begin() -> Result<Self> {
        ensure_own_process()?;
        // Counted before the check, so that whoever stops the work sees every visit that passes it.
        VISITS.fetch_add(1, SeqCst);
        let visit = Self(());
        match is_stopped() {
            true => Err(Error::Device("the process is exiting".into())),
            false => Ok(visit),
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        VISITS.fetch_sub(1, SeqCst);
    }
}

/// Ends this library's use of the GPUs for good, so that the process can exit. It waits up to
/// `patience` for threads that are inside the CUDA driver, and returns whether all have left.
///
/// An exit handler does this by itself. Calling it at the end of `main` is safer still, since it
/// then comes before any handler that the driver has only just registered.
pub fn stop_gpu_work(patience: Duration) -> bool {
    IS_STOPPED.store(true, SeqCst);
    // A forked child has copied the count of its parent's visits, but has none of the threads.
    let is_quiet = || VISITS.load(SeqCst) == 0 || OWNER.load(SeqCst) != std::process::id();
    let start = Instant::now();
    while !is_quiet() && start.elapsed() < patience {
        std::thread::sleep(Duration::from_millis(1));
    }
    is_quiet()
}

/// Makes our exit handler the first to run. Handlers run newest first, and the driver adds its own
/// as it starts, so this is called again after each step of the start.
pub fn run_first_at_exit() {
    extern "C" fn handler() {
        static HAS_RUN: AtomicBool = AtomicBool::new(false);
        if !HAS_RUN.swap(true, SeqCst) {
            stop_gpu_work(PATIENCE_AT_EXIT);
        }
    }
    // SAFETY: the handler stays loaded, and touches only atomics.
    unsafe { libc::atexit(handler) };
}
