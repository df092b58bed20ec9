//! Which decoder a pass gets. Once it has one, nothing asks which kind that is.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::planner::{DeviceRoom, PassSize};
use super::schedule::GpuRole;
use super::{Device, HybridScanOptions, Query};
use crate::decode::cpu::CpuDecoder;
use crate::decode::gpu::Gpus;
use crate::decode::{Decoder, Demand};
use crate::{Error, Result};

/// The GPUs that `auto` uses for work of so many `bytes`. The first call for enough work starts them.
pub(crate) fn trusted_gpus(options: &HybridScanOptions, bytes: usize) -> Option<Gpus> {
    let is_wanted = options.device == Device::Auto && bytes >= options.gpu_min_bytes;
    is_wanted.then(|| Gpus::trusted(&options.gpu())).flatten()
}

pub(super) fn may_use_gpus(query: &Query) -> bool {
    query.options.device != Device::Cpu
}

pub(super) fn cpu_decoder(query: &Query) -> Box<dyn Decoder> {
    Box::new(CpuDecoder::new(&query.metrics.decode))
}

/// The GPUs, as one pass may use them.
#[derive(Clone)]
pub(super) struct GpuOffer {
    gpus: Gpus,
    pub role: GpuRole,
    query: Arc<Query>,
}

impl GpuOffer {
    /// Starts the GPUs of a scan that must use them.
    pub async fn required(query: &Arc<Query>) -> Result<Option<Self>> {
        if query.options.device != Device::Gpu {
            return Ok(None);
        }
        let gpus = Gpus::require(&query.options.gpu()).await?;
        Ok(Some(Self { gpus, role: GpuRole::Only, query: Arc::clone(query) }))
    }

    /// The GPUs of a scan in `auto`, if they are worth using now.
    pub fn optional(query: &Arc<Query>) -> Option<Self> {
        // Rows that the cores took would never reach the cache, and once the others have, the cores
        // would be by far the last to finish.
        let (role, bytes) = match query.options.gpu_cache_bytes {
            0 => (GpuRole::Helping, query.progress.remaining_bytes()),
            _ => (GpuRole::Only, query.progress.total_bytes()),
        };
        Some(Self { gpus: trusted_gpus(&query.options, bytes)?, role, query: Arc::clone(query) })
    }

    /// How many passes each of so many `partitions` should have on the GPUs.
    pub fn passes_ahead(&self, partitions: usize) -> usize {
        self.gpus.passes().div_ceil(partitions)
    }

    /// The size of the next pass of one of so many `partitions`.
    pub fn pass_size(&self, partitions: usize) -> PassSize {
        let (options, progress) = (&self.query.options, &self.query.progress);
        // The last passes shrink, so that the cores and the GPU finish together.
        let fair = match self.role {
            GpuRole::Helping => progress.remaining_bytes() / (2 * partitions),
            _ => usize::MAX,
        };
        let room = self.gpus.pass_memory();
        PassSize {
            unit_bytes: options.gpu_pass_bytes.min(fair).max(options.pass_bytes),
            share_bytes: usize::MAX,
            gathered_bytes: options.gpu_pass_bytes.min(fair),
            device: Some(DeviceRoom { bytes: room, returned_share: progress.returned_share() }),
        }
    }

    fn gpus(&self) -> Gpus {
        self.gpus.clone().for_scan_of(self.query.progress.stored_bytes())
    }

    /// A decoder, if a device has room now.
    pub fn try_decoder(&self, demand: Demand) -> Option<Box<dyn Decoder>> {
        Some(Box::new(self.gpus().try_admit(demand, &self.query.metrics.decode).ok()??))
    }

    /// A decoder, once a device has room.
    pub async fn decoder(&self, demand: Demand) -> Result<Box<dyn Decoder>> {
        let (gpus, counters) = (self.gpus(), &self.query.metrics.decode);
        Ok(Box::new(match self.query.options.device {
            Device::Auto => gpus.admit_unless_held(demand, counters).await?,
            _ => gpus.admit(demand, counters).await?,
        }))
    }

    /// Whether a pass that has failed with `error` is to run again on the CPU.
    pub fn forgives(&self, error: &Error) -> bool {
        static IS_LOGGED: AtomicBool = AtomicBool::new(false);
        let (Error::Device(cause), Device::Auto) = (error, self.query.options.device) else {
            return false;
        };
        // The loss of a device has been logged where it was found.
        let is_device_lost = Gpus::trusted(&self.query.options.gpu()).is_none();
        if !is_device_lost && !IS_LOGGED.swap(true, Relaxed) {
            log::info!("a pass is run again on the CPU: {cause}");
        }
        self.query.metrics.passes_rerun.add(1);
        true
    }
}
