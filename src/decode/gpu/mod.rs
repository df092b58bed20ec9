//! The GPU decoder. `docs/gpu.md` describes its pipeline and its memory.
//!
//! [`Gpus`] admits passes to devices, and gives each a [`GpuDecoder`].

mod admission;
mod arrays;
mod cache;
mod check;
mod check_calculations;
pub mod codec;
mod coded;
mod decoder;
mod device;
mod driver;
mod emulator;
mod exit;
mod export;
mod heap;
mod index;
mod instructions;
mod keep;
mod memory;
mod pages;
mod pinned;
mod queue;
mod reader;
mod runtime;
pub mod sample;
mod select;
mod shred;
mod sieves;
mod slab;
mod stage;
mod staging;
mod symbols;
mod timing;
mod upload;
mod workers;
mod workspace;

pub use admission::{GpuOptions, Gpus};
pub use check::{Check, self_check};
pub use decoder::GpuDecoder;
pub use driver::DeviceInfo;
pub use exit::stop_gpu_work;
pub use export::{ARROW_DEVICE_CUDA, ArrowArray, ArrowArrayFields, ArrowDeviceArray, device_type};
pub use memory::set_gpu_memory_limit;
pub use pinned::set_pinned_result_limit;
pub use runtime::{DriverInfo, describe};
pub use timing::{CopyRates, KernelTiming, copy_rates, set_kernel_timing, take_kernel_timings};
