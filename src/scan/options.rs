//! The `hybrid_scan.*` settings.

use std::fmt;
use std::str::FromStr;

use datafusion::common::config::{ConfigExtension, ConfigField, Visit};
use datafusion::common::{DataFusionError, config_datafusion_err, extensions_options};

use crate::decode::gpu::GpuOptions;

/// Where pages are decoded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// The cores and, for large scans, any GPU that works.
    #[default]
    Auto,
    /// A GPU, for every column that the kernels cover. Having none is an error.
    Gpu,
    /// The cores.
    Cpu,
}

impl FromStr for Device {
    type Err = DataFusionError;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        [Self::Auto, Self::Gpu, Self::Cpu]
            .into_iter()
            .find(|device| name.eq_ignore_ascii_case(&device.to_string()))
            .ok_or_else(|| config_datafusion_err!("the device is auto, gpu or cpu, not '{name}'"))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Gpu => "gpu",
            Self::Cpu => "cpu",
        })
    }
}

/// The ordinals of some GPUs, written with commas between them. None means all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuList(pub Vec<usize>);

impl FromStr for GpuList {
    type Err = DataFusionError;

    fn from_str(list: &str) -> Result<Self, Self::Err> {
        let ordinals = list.split(',').map(str::trim).filter(|ordinal| !ordinal.is_empty());
        (ordinals.map(str::parse).collect::<Result<_, _>>().map(Self))
            .map_err(|_| config_datafusion_err!("GPUs are listed like '0,2', not '{list}'"))
    }
}

impl fmt::Display for GpuList {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
    }
}

macro_rules! parsed_setting {
    ($($type:ty),*) => {$(
        impl ConfigField for $type {
            fn visit<V: Visit>(&self, visitor: &mut V, key: &str, description: &'static str) {
                visitor.some(key, self, description);
            }

            fn set(&mut self, _key: &str, value: &str) -> datafusion::common::Result<()> {
                *self = value.parse()?;
                Ok(())
            }
        }
    )*};
}

parsed_setting!(Device, GpuList);

extensions_options! {
    /// The settings that `SET hybrid_scan.<name>` changes. They are read when a plan is executed.
    pub struct HybridScanOptions {
        /// Where pages are decoded: auto, gpu or cpu.
        pub device: Device, default = Device::Auto
        /// Bytes of pages, stored and decompressed together, that a CPU pass aims to stay under.
        pub pass_bytes: usize, default = 32 << 20
        /// Passes that a partition may fetch ahead from an object store.
        pub prefetch_passes: usize, default = 32
        /// Bytes that those passes may hold together.
        pub prefetch_bytes: usize, default = 192 << 20
        /// Bytes of pages, stored and decompressed together, that a GPU pass aims for.
        pub gpu_pass_bytes: usize, default = 128 << 20
        /// Passes in flight on each GPU.
        pub gpu_streams: usize, default = 8
        /// The GPUs to use, such as '0,2'. Empty means all.
        pub gpu_devices: GpuList, default = GpuList::default()
        /// Bytes of each GPU's memory that scans may use. It can only lower the process's limit.
        pub gpu_memory_limit: Option<usize>, default = None
        /// Bytes of each GPU's memory for compressed pages kept between queries.
        pub gpu_cache_bytes: usize, default = 0
        /// In auto, a scan that has fewer bytes of pages left than this stays on the CPU.
        pub gpu_min_bytes: usize, default = 256 << 20
    }
}

impl ConfigExtension for HybridScanOptions {
    const PREFIX: &'static str = "hybrid_scan";
}

impl HybridScanOptions {
    pub(crate) fn gpu(&self) -> GpuOptions {
        GpuOptions {
            devices: self.gpu_devices.0.clone(),
            memory_limit: self.gpu_memory_limit,
            streams: self.gpu_streams.max(1),
            cache_bytes: self.gpu_cache_bytes,
        }
    }
}
