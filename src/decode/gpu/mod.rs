//! The GPU decoder. `docs/gpu.md` describes its pipeline and its memory.
//!
//! [`Gpus`] admits passes to devices, and gives each a [`GpuDecoder`].

mod cache;
mod check;
pub mod codec;
mod device;
mod driver;
mod export;
mod heap;
mod memory;
mod pages;
mod pass;
mod pinned;
mod queue;
mod reader;
mod runtime;
pub mod sample;
mod select;
mod stage;
mod timing;
mod upload;

use std::ffi::c_void;
use std::sync::Arc;

use futures::channel::oneshot;

pub use check::{Check, self_check};
pub use driver::DeviceInfo;
pub use export::{ARROW_DEVICE_CUDA, ArrowArray, ArrowDeviceArray, device_type};
pub use memory::set_gpu_memory_limit;
pub use pass::GpuDecoder;
pub use pinned::set_pinned_result_limit;
pub use runtime::{DriverInfo, describe};
pub use timing::{CopyRates, KernelTiming, copy_rates, set_kernel_timing, take_kernel_timings};

use self::device::Device;
use self::driver::Stream;
use self::memory::{Arena, FREED};
use self::pages::Pages;
use self::queue::Queue;
use self::upload::Uploads;
use super::{Counters, Decoder};
use crate::{Error, Result};

/// How a scan wants to use the GPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuOptions {
    /// The ordinals of the devices to use. Empty means all.
    pub devices: Vec<usize>,
    /// A bound on each device's memory. It can only lower the process-wide one.
    pub memory_limit: Option<usize>,
    /// Passes in flight on each device.
    pub streams: usize,
    /// Bytes of each device's memory for pages kept between scans. Zero keeps none, and no more
    /// than half of the memory limit is used.
    pub cache_bytes: usize,
}

impl Default for GpuOptions {
    fn default() -> Self {
        Self { devices: Vec::new(), memory_limit: None, streams: 8, cache_bytes: 0 }
    }
}

impl GpuOptions {
    /// The defaults, on one device.
    pub fn only(ordinal: usize) -> Self {
        Self { devices: vec![ordinal], ..Self::default() }
    }
}

/// What a pass holds at most, for [`Gpus`] to admit it by.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    /// Bytes of all its pages as stored.
    pub stored_bytes: usize,
    /// Bytes of the same pages decompressed.
    pub plain_bytes: usize,
    /// Rows times columns.
    pub values: usize,
}

impl std::ops::Add for Demand {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            stored_bytes: self.stored_bytes + other.stored_bytes,
            plain_bytes: self.plain_bytes + other.plain_bytes,
            values: self.values + other.values,
        }
    }
}

impl Demand {
    /// The device memory that is set aside for such a pass. One that needs more takes it if the
    /// limit allows, and fails with [`Error::Device`] if not.
    pub fn device_bytes(&self) -> usize {
        /// Error words and tables.
        const FIXED: usize = 256 << 10;
        /// A value's index entry, its row number and its Arrow form.
        const EACH_VALUE: usize = 24;
        // No real pass is this large, and the sums below cannot overflow.
        let [stored, plain, values] = [self.stored_bytes, self.plain_bytes, self.values]
            .map(|size| size.min(usize::MAX >> 8));
        // Decompressed bytes are there in their pages, in a codec's scratch space at most once
        // more, and as strings in the result.
        FIXED + stored + 3 * plain + EACH_VALUE * values
    }
}

/// The devices that a scan may use.
#[derive(Clone, Debug)]
pub struct Gpus {
    devices: Vec<&'static Device>,
    options: GpuOptions,
    stream: Option<Stream>,
}

impl Gpus {
    fn new(devices: Vec<&'static Device>, options: &GpuOptions) -> Self {
        Self { devices, options: options.clone(), stream: None }
    }

    fn wait_for(options: &GpuOptions) -> Result<Self> {
        Ok(Self::new(runtime::wait_for_devices(&options.devices)?, options))
    }

    /// Starts CUDA off the async runtime if it has not started, and waits for it.
    /// The error says what is missing.
    pub async fn require(options: &GpuOptions) -> Result<Self> {
        if let Some(devices) = runtime::devices(&options.devices, false) {
            return Ok(Self::new(devices?, options));
        }
        let (report, outcome) = oneshot::channel();
        let options = options.clone();
        device::spawn(move || drop(report.send(Self::wait_for(&options))))?;
        (outcome.await).unwrap_or_else(|_| Err(Error::Device("starting CUDA panicked".into())))
    }

    /// The devices that have started, passed their self-check and not failed since. It never
    /// waits: the first call starts CUDA and the check in the background.
    pub fn trusted(options: &GpuOptions) -> Option<Self> {
        let devices = runtime::trusted(&options.devices);
        (!devices.is_empty()).then(|| Self::new(devices, options))
    }

    /// Device `ordinal` alone, with all work queued on the caller's `CUstream`.
    ///
    /// # Safety
    ///
    /// `stream` must belong to that device's primary context, and stay valid until every call of
    /// every decoder from here has returned. A call whose future was dropped may still be using it.
    pub async unsafe fn on_stream(
        ordinal: usize,
        stream: RawStream,
        options: &GpuOptions,
    ) -> Result<Self> {
        let options = GpuOptions { devices: vec![ordinal], ..options.clone() };
        let mut gpus = Self::require(&options).await?;
        gpus.stream = Some(stream.0);
        Ok(gpus)
    }

    fn limit(&self, device: &Device) -> usize {
        device.memory.limit(self.options.memory_limit)
    }

    fn cache_bytes(&self, device: &Device) -> usize {
        self.options.cache_bytes.min(self.limit(device) / 2)
    }

    fn streams(&self) -> usize {
        self.options.streams.max(1)
    }

    /// How many devices there are.
    pub fn count(&self) -> usize {
        self.devices.len()
    }

    /// The most device memory that one pass should ask for, so that `streams` of them fit.
    pub fn pass_memory(&self) -> usize {
        let for_passes = |device: &&Device| self.limit(device) - self.cache_bytes(device);
        // A quarter is left for passes that outgrow their demand.
        self.devices.iter().map(for_passes).min().unwrap_or(0) / 4 * 3 / self.streams()
    }

    /// Bytes of all the devices' memory that passes, exported arrays and the cache hold now.
    pub fn memory_in_use(&self) -> usize {
        self.devices.iter().map(|device| device.memory.leased()).sum()
    }

    /// A decoder on the least busy device, if one has a stream and the memory free now.
    pub fn try_decoder(
        &self,
        demand: Demand,
        counters: &Arc<Counters>,
    ) -> Option<Box<dyn Decoder>> {
        Some(Box::new(self.try_admit(demand, counters).ok()??))
    }

    /// Waits for a stream and the memory. A demand that can never fit is an error.
    pub async fn decoder(
        &self,
        demand: Demand,
        counters: &Arc<Counters>,
    ) -> Result<Box<dyn Decoder>> {
        Ok(Box::new(self.admit(demand, counters).await?))
    }

    /// The same as [`decoder`](Self::decoder), but of the concrete type.
    pub async fn admit(&self, demand: Demand, counters: &Arc<Counters>) -> Result<GpuDecoder> {
        loop {
            // Made first, so that it sees whatever is freed during the attempt.
            let freed = FREED.notified();
            match self.try_admit(demand, counters)? {
                Some(decoder) => return Ok(decoder),
                None => freed.await,
            }
        }
    }

    /// `None` means that waiting can help.
    fn try_admit(&self, demand: Demand, counters: &Arc<Counters>) -> Result<Option<GpuDecoder>> {
        runtime::ensure_own_process()?;
        let bytes = demand.device_bytes().next_multiple_of(16);
        let mut devices = self.devices.clone();
        devices.sort_by_cached_key(|device| device.busy());
        let (mut may_wait, mut refusal) = (false, Ok(None));
        for device in devices {
            let limit = self.limit(device);
            if let Err(lost) = device.context.ensure_alive() {
                refusal = Err(lost);
                continue;
            }
            if bytes > limit {
                let cause = format!("a pass needs {bytes} bytes, past the memory limit of {limit}");
                refusal = Err(Error::Device(cause));
                continue;
            }
            let reserve = || Arena::try_new(&device.memory, bytes, limit);
            if let Some((slot, arena)) = device.admit(self.streams(), reserve)? {
                let (jobs, cache_bytes) = (slot.worker.jobs.clone(), self.cache_bytes(device));
                let queue = Queue::new(slot, arena, self.stream, counters.clone());
                let pages = Pages::new(Uploads::new(cache_bytes, limit));
                return Ok(Some(GpuDecoder::new(jobs, queue, pages, cache_bytes > 0)));
            }
            may_wait = true;
        }
        if may_wait { Ok(None) } else { refusal }
    }
}

/// A caller's `CUstream` or `cudaStream_t`, in a form that futures can hold.
#[derive(Clone, Copy, Debug)]
pub struct RawStream(Stream);

impl From<*mut c_void> for RawStream {
    fn from(stream: *mut c_void) -> Self {
        Self(Stream(stream as usize))
    }
}
