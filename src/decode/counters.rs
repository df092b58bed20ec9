//! What the decoders did, for the scan's metrics.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

/// Time that many threads add to.
#[derive(Debug, Default)]
pub struct Timer(AtomicU64);

impl Timer {
    /// Counts the time until the result is dropped.
    pub fn start(&self) -> Timing<'_> {
        Timing { timer: self, start: Instant::now() }
    }

    /// The total so far.
    pub fn nanoseconds(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A running [`Timer`].
pub struct Timing<'a> {
    timer: &'a Timer,
    start: Instant,
}

impl Drop for Timing<'_> {
    fn drop(&mut self) {
        self.timer.0.fetch_add(self.start.elapsed().as_nanos() as u64, Relaxed);
    }
}

/// One scan's totals. A page counts once a pass.
#[derive(Debug, Default)]
pub struct Counters {
    /// Data pages decoded by the CPU decoder.
    pub cpu_pages: AtomicU64,
    /// Data pages decoded by the kernels.
    pub gpu_pages: AtomicU64,
    /// Data pages given to arrow-rs.
    pub general_pages: AtomicU64,
    /// Bytes that crossed the bus to the device.
    pub bytes_to_device: AtomicU64,
    /// Bytes that crossed the bus to the host.
    pub bytes_from_device: AtomicU64,
    /// Calls of the driver that copy, either way.
    pub copies: AtomicU64,
    /// Kernel launches.
    pub launches: AtomicU64,
    /// Times the host waited for the device.
    pub syncs: AtomicU64,
    /// Column chunks found in a device's cache.
    pub cache_hits: AtomicU64,
    /// Waiting for device memory or a stream.
    pub time_gpu_queued: Timer,
    /// Describing pages, filters and results to the kernels.
    pub time_gpu_tables: Timer,
    /// In the driver, queueing copies and launches.
    pub time_gpu_submit: Timer,
    /// Waiting for the device to finish.
    pub time_gpu_wait: Timer,
}
