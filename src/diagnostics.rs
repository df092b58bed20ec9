//! Checks and measurements of the GPUs, as `hscan doctor` and `hscan bench` make them.

use crate::Result;
pub use crate::decode::gpu::{
    Check, CopyRates, DeviceInfo, DriverInfo, KernelTiming, copy_rates, describe, self_check,
    set_kernel_timing, take_kernel_timings,
};
use crate::decode::gpu::{GpuOptions, Gpus};

/// Starts CUDA now, and waits for it. The error says what is missing.
pub async fn start_gpus() -> Result<()> {
    Gpus::require(&GpuOptions::default()).await.map(drop)
}

/// Whether a device has passed its self-check, so that [`Device::Auto`](crate::Device::Auto) would
/// use it. It never waits: the first call starts the check in the background.
pub fn has_trusted_gpu() -> bool {
    Gpus::trusted(&GpuOptions::default()).is_some()
}
