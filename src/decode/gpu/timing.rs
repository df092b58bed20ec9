//! Measurements by device events.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::memory::{Arena, Lifetime};
use super::pinned::Pinned;
use super::runtime::wait_for_devices;
use super::workers::Lane;
use crate::{Error, Result};

static IS_ON: AtomicBool = AtomicBool::new(false);
static TOTALS: Mutex<BTreeMap<&str, KernelTiming>> = Mutex::new(BTreeMap::new());

/// One kernel's totals.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct KernelTiming {
    /// The kernel's name in the PTX.
    pub name: &'static str,
    /// How often it ran.
    pub launches: u64,
    /// Decompressed bytes of the pages that it worked on, or bytes of the masks or results.
    pub bytes: u64,
    /// Time on the device. Kernels of other streams share it, so measure with one stream.
    pub seconds: f64,
}

/// Switches the timing of every kernel in the process on or off.
pub fn set_kernel_timing(on: bool) {
    IS_ON.store(on, Relaxed);
}

/// Returns what has been timed since the last call, by name.
pub fn take_kernel_timings() -> Vec<KernelTiming> {
    std::mem::take(&mut *TOTALS.lock()).into_values().collect()
}

pub(super) fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

pub(super) fn add(name: &'static str, bytes: usize, seconds: f64) {
    let mut totals = TOTALS.lock();
    let total = totals.entry(name).or_default();
    total.name = name;
    total.launches += 1;
    total.bytes += bytes as u64;
    total.seconds += seconds;
}

/// Bytes a second between pinned memory and a device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CopyRates {
    /// Of uploads.
    pub to_device: f64,
    /// Of downloads.
    pub from_device: f64,
}

/// Measures the best of a few copies of `bytes` each way. It blocks.
pub fn copy_rates(ordinal: usize, bytes: usize) -> Result<CopyRates> {
    const ROUNDS: usize = 4;
    let gpu = wait_for_devices(&[ordinal])?[0];
    let (context, stream) = (gpu.context, gpu.upload_stream);
    let mut arena = Arena::try_new(&gpu.memory, bytes, gpu.memory.limit(None))
        .ok_or_else(|| Error::Device(format!("{bytes} bytes are past the memory limit")))?;
    let (device, host) = (arena.take(bytes, Lifetime::Pass)?, Pinned::take(context, bytes)?);
    let mut lane = Lane::default();
    let mut best_rate = |copy: &dyn Fn() -> Result<()>| {
        let (start, end) = (lane.timer(context, 0)?, lane.timer(context, 1)?);
        (0..ROUNDS).try_fold(0f64, |best, _| {
            let queued = context.record(start, stream).and_then(|()| copy());
            context.wait(stream, end).and(queued)?;
            Ok::<_, Error>(best.max(bytes as f64 / context.seconds(start, end)?))
        })
    };
    // SAFETY: both buffers outlive the wait that follows each copy, and nothing else uses them.
    let upload = || unsafe { context.upload(stream, device, host.as_ref()) };
    // SAFETY: likewise.
    let download = || unsafe { context.download(stream, host.address(), device, bytes) };
    context.enter(|| {
        Ok(CopyRates { to_device: best_rate(&upload)?, from_device: best_rate(&download)? })
    })
}
