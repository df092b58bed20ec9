//! The allocator, and giving its free memory back to the system.
//!
//! mimalloc returns memory only in the course of later calls, and each thread only its own. Idle
//! workers make none, so a thread has them do it once the process has stopped freeing memory.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{io, thread};

use mimalloc::MiMalloc;
use parking_lot::{Condvar, Mutex};
use tokio::runtime::Handle;

/// Smaller blocks come and go all the time, and add up to little without some larger ones.
const LARGE_BLOCK: usize = 16 << 10;
/// Queries that follow each other more closely than this use the same memory again.
const QUIET_TIME: Duration = Duration::from_secs(1);
/// The longest that a worker waits for the others, which may be busy with a query.
const MEETING_TIME: Duration = Duration::from_millis(50);

static HAS_FREED: AtomicBool = AtomicBool::new(false);

#[global_allocator]
static ALLOCATOR: Watched = Watched;

/// mimalloc, with a note of large blocks that are freed. Python may drop a result at any time.
struct Watched;

// SAFETY: every call is passed on as it is.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is the same.
        unsafe { MiMalloc.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: likewise.
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: likewise.
        unsafe { MiMalloc.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // Reading first keeps the cores from fighting over the flag.
        if layout.size() >= LARGE_BLOCK && !HAS_FREED.load(Relaxed) {
            HAS_FREED.store(true, Relaxed);
        }
        // SAFETY: likewise.
        unsafe { MiMalloc.dealloc(block, layout) }
    }
}

unsafe extern "C" {
    /// Gives up the calling thread's empty pages. With `force`, all free memory goes to the system.
    safe fn mi_collect(force: bool);
}

/// Starts the thread that looks after the memory of a runtime's workers.
pub fn give_back_when_idle(runtime: Handle) -> io::Result<()> {
    let watch = move || {
        let mut was_busy = false;
        loop {
            thread::sleep(QUIET_TIME);
            let is_busy = HAS_FREED.swap(false, Relaxed);
            if was_busy && !is_busy {
                give_back(&runtime);
            }
            was_busy = is_busy;
        }
    };
    thread::Builder::new().name("hybrid-scan-memory".into()).spawn(watch).map(drop)
}

/// Each task keeps its worker until all have begun, so that no worker runs two of them.
fn give_back(runtime: &Handle) {
    let workers = runtime.metrics().num_workers();
    let meeting = Arc::new((Mutex::new(workers), Condvar::new()));
    let visit = |_| {
        let meeting = Arc::clone(&meeting);
        runtime.spawn(async move {
            mi_collect(true);
            let (absent, all_came) = &*meeting;
            let mut absent = absent.lock();
            *absent -= 1;
            if *absent == 0 {
                all_came.notify_all();
            } else {
                all_came.wait_for(&mut absent, MEETING_TIME);
            }
        })
    };
    runtime.block_on(futures::future::join_all((0..workers).map(visit)));
    // One thread at a time returns memory, and the others pass over that step meanwhile.
    mi_collect(true);
}
