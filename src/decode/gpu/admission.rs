//! Which devices a scan may use, and when a pass may start on one.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;

use super::cache::CacheLimit;
use super::decoder::{CacheUse, GpuDecoder};
use super::device::Gpu;
use super::driver::Stream;
use super::exit::ensure_own_process;
use super::memory::{Arena, FREED};
use super::queue::Queue;
use super::staging::Staging;
use super::workspace::Workspace;
use super::{pinned, runtime, workers};
use crate::decode::{Counters, Demand};
use crate::{Error, Result};

/// While one pass has its kernels on a stream, another reads and uploads its pages.
const PASSES_A_STREAM: usize = 2;

/// How a scan wants to use the GPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuOptions {
    /// The ordinals of the devices to use. Empty means all.
    pub devices: Vec<usize>,
    /// A bound on each device's memory. It can only lower the process-wide one.
    pub memory_limit: Option<usize>,
    /// Streams that run kernels on each device.
    pub streams: usize,
    /// Pages go to the device in pieces of this size, while the next are being read.
    pub copy_bytes: usize,
    /// Bytes of each device's memory for chunks kept between scans. Zero keeps none, and no more
    /// than half of the memory limit is used.
    pub cache_bytes: usize,
    /// How long [`Gpus::trusted`] lets pass before it starts CUDA.
    pub start_delay: Duration,
}

impl Default for GpuOptions {
    fn default() -> Self {
        Self {
            devices: Vec::new(),
            memory_limit: None,
            streams: 8,
            copy_bytes: 4 << 20,
            cache_bytes: 0,
            start_delay: Duration::ZERO,
        }
    }
}

impl GpuOptions {
    /// The defaults, on one device.
    pub fn only(ordinal: usize) -> Self {
        Self { devices: vec![ordinal], ..Self::default() }
    }
}

/// The devices that a scan may use.
#[derive(Clone, Debug)]
pub struct Gpus {
    devices: Vec<&'static Gpu>,
    options: GpuOptions,
    callers_stream: Option<Stream>,
    /// Stored bytes of the whole scan, if it has said.
    scan_bytes: usize,
}

impl Gpus {
    pub(super) fn new(devices: Vec<&'static Gpu>, options: &GpuOptions) -> Self {
        Self { devices, options: options.clone(), callers_stream: None, scan_bytes: 0 }
    }

    pub(super) fn wait_for(options: &GpuOptions) -> Result<Self> {
        Ok(Self::new(runtime::wait_for_devices(&options.devices)?, options))
    }

    /// Starts CUDA off the async runtime if it has not started, and waits for it.
    /// The error says what is missing.
    pub async fn require(options: &GpuOptions) -> Result<Self> {
        if let Some(devices) = runtime::started_devices(&options.devices) {
            return Ok(Self::new(devices?, options));
        }
        let (report, outcome) = oneshot::channel();
        let options = options.clone();
        workers::spawn(move || drop(report.send(Self::wait_for(&options))))?;
        (outcome.await).unwrap_or_else(|_| Err(Error::Device("starting CUDA panicked".into())))
    }

    /// The devices that have started, passed their self-check and not failed since. It never
    /// waits: the first call starts CUDA and the check in the background.
    pub fn trusted(options: &GpuOptions) -> Option<Self> {
        let devices = runtime::trusted(&options.devices, options.start_delay);
        (!devices.is_empty()).then(|| Self::new(devices, options))
    }

    /// Device `ordinal` alone, with all work queued on the caller's `CUstream`.
    ///
    /// # Safety
    ///
    /// `stream` must belong to that device's primary context, and stay valid until every decoder
    /// from here has been dropped. A call whose future was dropped may still be using it.
    pub async unsafe fn on_stream(
        ordinal: usize,
        stream: RawStream,
        options: &GpuOptions,
    ) -> Result<Self> {
        let options = GpuOptions { devices: vec![ordinal], ..options.clone() };
        Ok(Self { callers_stream: Some(stream.0), ..Self::require(&options).await? })
    }

    /// The same devices for a scan that reads about `stored_bytes`. No pass is then admitted until
    /// the pinned pool has grown to suit.
    pub fn for_scan_of(self, stored_bytes: usize) -> Self {
        Self { scan_bytes: stored_bytes, ..self }
    }

    fn limit(&self, gpu: &Gpu) -> usize {
        gpu.memory.limit(self.options.memory_limit)
    }

    fn cache_bytes(&self, gpu: &Gpu) -> usize {
        self.options.cache_bytes.min(self.limit(gpu) / 2)
    }

    fn streams(&self) -> usize {
        self.options.streams.max(1)
    }

    fn passes_a_device(&self) -> usize {
        self.streams().saturating_mul(PASSES_A_STREAM)
    }

    /// How many passes the devices take at once.
    pub fn passes(&self) -> usize {
        self.passes_a_device().saturating_mul(self.devices.len())
    }

    /// The most device memory that one pass should ask for, so that all [`passes`](Self::passes) fit.
    pub fn pass_memory(&self) -> usize {
        let for_passes = |gpu: &&Gpu| self.limit(gpu) - self.cache_bytes(gpu);
        // A quarter is left for passes that outgrow their demand.
        self.devices.iter().map(for_passes).min().unwrap_or(0) / 4 * 3 / self.passes_a_device()
    }

    /// Bytes of all the devices' memory that passes, exported arrays, sieves and the cache hold now.
    #[cfg(feature = "internals")]
    pub fn memory_in_use(&self) -> usize {
        self.devices.iter().for_each(|gpu| gpu.sieves.sweep());
        self.devices.iter().map(|gpu| gpu.memory.leased()).sum()
    }

    /// Waits until a device has room for the pass. A demand that can never fit is an error.
    pub async fn admit(&self, demand: Demand, counters: &Arc<Counters>) -> Result<GpuDecoder> {
        self.admit_while(|| true, demand, counters).await
    }

    /// The same, but it fails sooner than wait for a caller to release arrays that it holds.
    pub async fn admit_unless_held(
        &self,
        demand: Demand,
        counters: &Arc<Counters>,
    ) -> Result<GpuDecoder> {
        let may_get_room = |gpu: &&Gpu| {
            gpu.passes() > 0 || gpu.memory.leased() + demand.device_bytes() <= self.limit(gpu)
        };
        self.admit_while(|| self.devices.iter().any(may_get_room), demand, counters).await
    }

    async fn admit_while(
        &self,
        may_wait: impl Fn() -> bool,
        demand: Demand,
        counters: &Arc<Counters>,
    ) -> Result<GpuDecoder> {
        let _timer = counters.time_gpu_queued.start();
        loop {
            // Made first, so that it sees whatever is freed during the attempt.
            let freed = FREED.notified();
            match self.try_admit(demand, counters)? {
                Some(decoder) => return Ok(decoder),
                None if may_wait() => freed.await,
                None => return Err(Error::Device("arrays on the device hold its memory".into())),
            }
        }
    }

    /// A decoder on the least busy device that has room now. `None` means that waiting can help.
    pub fn try_admit(
        &self,
        demand: Demand,
        counters: &Arc<Counters>,
    ) -> Result<Option<GpuDecoder>> {
        ensure_own_process()?;
        let bytes = demand.device_bytes().next_multiple_of(16);
        let mut gpus = self.devices.clone();
        gpus.sort_by_cached_key(|gpu| gpu.passes());
        let (mut may_wait, mut refusal) = (false, Ok(None));
        for gpu in gpus {
            let limit = self.limit(gpu);
            if let Err(lost) = gpu.context.ensure_alive() {
                refusal = Err(lost);
                continue;
            }
            if bytes > limit {
                let cause = format!("a pass needs {bytes} bytes, past the memory limit of {limit}");
                refusal = Err(Error::Device(cause));
                continue;
            }
            may_wait = true;
            // Stored pages are at most about half of what a pass has on its device.
            let in_flight = self.scan_bytes.min(self.passes() * (self.pass_memory() / 2));
            if !pinned::prepare(gpu.context, in_flight) {
                break;
            }
            let reserve = || Arena::try_new(&gpu.memory, bytes, limit);
            if let Some((admission, arena)) = gpu.admit(self.passes_a_device(), reserve) {
                let queue = self.queue(gpu, arena, demand, counters);
                let workspace = Workspace::new(admission, queue, demand.result_bytes);
                let cache = (self.cache_bytes(gpu) > 0).then(|| CacheUse {
                    limit: CacheLimit { bytes: self.cache_bytes(gpu), device_bytes: limit },
                    spare_bytes: bytes - demand.result_bytes,
                    claims: HashMap::new(),
                });
                return Ok(Some(GpuDecoder::new(workspace, self.streams(), cache)));
            }
        }
        if may_wait { Ok(None) } else { refusal }
    }

    fn queue(
        &self,
        gpu: &'static Gpu,
        arena: Arena,
        demand: Demand,
        counters: &Arc<Counters>,
    ) -> Queue {
        let uploads = (gpu, self.callers_stream.unwrap_or(gpu.upload_stream));
        let (piece, expected) = (self.options.copy_bytes, demand.stored_bytes);
        let staging = Staging::new(uploads, arena, Arc::clone(counters), piece, expected);
        Queue::new(gpu, staging, self.callers_stream, Arc::clone(counters))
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
