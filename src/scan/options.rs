//! The `hybrid_scan.*` settings.

use std::any::Any;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use datafusion::common::config::{
    ConfigEntry, ConfigExtension, ConfigField, ExtensionOptions, Visit,
};
use datafusion::common::{DataFusionError, config_datafusion_err, config_namespace};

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

config_namespace! {
    /// The settings that `SET hybrid_scan.<name>` changes. Most are read when a plan is executed.
    pub struct HybridScanOptions {
        /// Where pages are decoded: auto, gpu or cpu.
        pub device: Device, default = Device::Auto
        /// Whether scans test the keys of joins' build sides. It is read when a query is planned.
        pub join_filters: bool, default = true
        /// Whether our estimates choose a join's build side and mode. It is read when a query is planned.
        pub join_sides: bool, default = true
        /// Whether an aggregate is moved below the joins that only look up its keys. It is read when
        /// a query is planned.
        pub early_aggregates: bool, default = true
        /// Whether each group's distinct integers are counted by one aggregate, not two. It is read
        /// when a query is planned.
        pub distinct_counts: bool, default = true
        /// Whether an aggregate that a query has twice is computed once. It is read when a query is
        /// planned.
        pub shared_aggregates: bool, default = true
        /// Whether a final aggregate of many groups merges a few of them at a time. It is read when a
        /// query is planned.
        pub piecewise_aggregates: bool, default = true
        /// Whether scans make the states of aggregates. It is read when a query is planned.
        pub partial_aggregates: bool, default = true
        /// Bytes of pages, stored and decompressed together, that a CPU pass aims to stay under.
        pub pass_bytes: usize, default = 32 << 20
        /// Passes that a partition may fetch ahead from an object store.
        pub prefetch_passes: usize, default = 32
        /// Bytes that those passes may hold together.
        pub prefetch_bytes: usize, default = 192 << 20
        /// Bytes of pages, stored and decompressed together, that a GPU pass aims for.
        pub gpu_pass_bytes: usize, default = 128 << 20
        /// Streams that run kernels on each GPU. Twice as many passes are in flight.
        pub gpu_streams: usize, default = 8
        /// Pages go to a GPU in pieces of this many bytes, while the next are being read.
        pub gpu_copy_bytes: usize, default = 4 << 20
        /// A GPU loads the returned columns with the filter's once this percentage of pages survives.
        pub gpu_eager_percent: usize, default = 90
        /// The GPUs to use, such as '0,2'. Empty means all.
        pub gpu_devices: GpuList, default = GpuList::default()
        /// Bytes of each GPU's memory that scans may use. It can only lower the process's limit.
        pub gpu_memory_limit: Option<usize>, default = None
        /// Bytes of each GPU's memory for column chunks kept between queries.
        pub gpu_cache_bytes: usize, default = 0
        /// In auto, a scan that has fewer bytes of pages left than this stays on the CPU.
        pub gpu_min_bytes: usize, default = 256 << 20
        /// In auto, CUDA starts this many milliseconds after the first scan that could use it.
        pub gpu_start_delay_ms: u64, default = 1000
    }
}

impl ConfigExtension for HybridScanOptions {
    const PREFIX: &'static str = "hybrid_scan";
}

/// DataFusion's own macro for this leaves the prefix out of the entries, so `SHOW` would not find them.
impl ExtensionOptions for HybridScanOptions {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, key: &str, value: &str) -> datafusion::common::Result<()> {
        ConfigField::set(self, key, value)
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        struct Entries(Vec<ConfigEntry>);
        impl Visit for Entries {
            fn some<V: fmt::Display>(&mut self, key: &str, value: V, description: &'static str) {
                self.0.push(ConfigEntry {
                    key: key.into(),
                    value: Some(value.to_string()),
                    description,
                });
            }

            fn none(&mut self, key: &str, description: &'static str) {
                self.0.push(ConfigEntry { key: key.into(), value: None, description });
            }
        }
        let mut entries = Entries(Vec::new());
        self.visit(&mut entries, Self::PREFIX, "");
        entries.0
    }
}

impl HybridScanOptions {
    pub(crate) fn gpu(&self) -> GpuOptions {
        GpuOptions {
            devices: self.gpu_devices.0.clone(),
            memory_limit: self.gpu_memory_limit,
            streams: self.gpu_streams.max(1),
            copy_bytes: self.gpu_copy_bytes,
            cache_bytes: self.gpu_cache_bytes,
            // A threshold of zero asks for the GPU whatever it costs.
            start_delay: match self.gpu_min_bytes {
                0 => Duration::ZERO,
                _ => Duration::from_millis(self.gpu_start_delay_ms),
            },
        }
    }
}
