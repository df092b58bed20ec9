//! Measurements by device events.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::memory::Lifetime;
use super::pinned::Pinned;
use super::{Demand, GpuOptions, Gpus};
use crate::Result;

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
    let demand = Demand { stored_bytes: bytes, ..Demand::default() };
    let gpus = Gpus::wait_for(&GpuOptions::only(ordinal))?;
    futures::executor::block_on(async {
        let decoder = gpus.admit(demand, &Arc::default()).await?;
        let measured = decoder.run(move |pass| {
            let mut rates = [0f64; 2];
            for _ in 0..ROUNDS {
                let marks = pass.call(|pass| {
                    let queue = &mut pass.queue;
                    let host = Pinned::take(queue.device().context, bytes)?;
                    let device = queue.take(bytes, Lifetime::Call)?;
                    let target = queue.landing(bytes)?;
                    let start = queue.mark()?;
                    queue.upload_staged(device, host)?;
                    let middle = queue.mark()?;
                    queue.download(target, device, bytes)?;
                    Ok([start, middle, queue.mark()?])
                })?;
                for (rate, marks) in rates.iter_mut().zip(marks.windows(2)) {
                    let seconds = pass.queue.device().context.seconds(marks[0], marks[1])?;
                    *rate = rate.max(bytes as f64 / seconds);
                }
            }
            Ok(rates)
        });
        let [to_device, from_device] = measured.await?;
        Ok(CopyRates { to_device, from_device })
    })
}
