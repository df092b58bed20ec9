//! The options that tune a scan, which SQL and the benchmarks share.

use clap::Args;
use datafusion::prelude::SessionContext;

use crate::cli::parse_pair;
use crate::set_gpu_memory_limit;

/// A key and its value.
pub type Setting = (String, String);

#[derive(Args)]
pub struct Tuning {
    /// Changes a hybrid_scan.* or datafusion.* setting. The former take sizes like 64M
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = parse_pair)]
    pub settings: Vec<Setting>,
    /// The most memory to use on each GPU, like 40G [default: 4G, or half of what is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub gpu_memory_limit: Option<usize>,
}

impl Tuning {
    /// Applies the limit, which holds for the whole process and so is no session's setting.
    pub fn limit_gpu_memory(&self) {
        if let Some(bytes) = self.gpu_memory_limit {
            set_gpu_memory_limit(bytes);
        }
    }
}

/// The bytes in a size such as `512K`, `64M` or `1.5G`.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    SessionContext::parse_capacity_limit("size", text)
        .map_err(|_| "it is a number followed by K, M or G, such as 40G")
}
