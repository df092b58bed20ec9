//! The GPU decoder.

pub mod codec;

use std::sync::Arc;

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
    /// Bytes of each device's memory for pages kept between scans. Zero keeps none.
    pub cache_bytes: usize,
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

/// Sets the bound on each device's memory for the whole process. The default is 4 GiB or half of
/// what is free, whichever is less.
pub fn set_gpu_memory_limit(_bytes: usize) {}

/// The devices that a scan may use.
#[derive(Clone, Debug)]
pub struct Gpus {}

impl Gpus {
    /// Starts CUDA off the async runtime if it has not started, and waits for it.
    /// The error says what is missing.
    pub async fn require(_options: &GpuOptions) -> Result<Self> {
        Err(Error::Device("no driver".into()))
    }

    /// The devices that have started, passed their self-check and not failed since. It never
    /// waits: the first call starts CUDA and the check in the background.
    pub fn trusted(_options: &GpuOptions) -> Option<Self> {
        None
    }

    /// The most device memory that one pass should ask for, so that `streams` of them fit.
    pub fn pass_memory(&self) -> usize {
        0
    }

    /// A decoder on the least busy device, if one has a stream and the memory free now.
    pub fn try_decoder(&self, _demand: Demand, _counters: &Arc<Counters>) -> Option<Box<dyn Decoder>> {
        None
    }

    /// Waits for a stream and the memory. A demand that can never fit is an error.
    pub async fn decoder(&self, _demand: Demand, _counters: &Arc<Counters>) -> Result<Box<dyn Decoder>> {
        Err(Error::Device("no driver".into()))
    }
}

impl Demand {
    /// The device memory that is set aside for such a pass.
    pub fn device_bytes(&self) -> usize {
        self.stored_bytes + self.plain_bytes + 16 * self.values
    }
}
