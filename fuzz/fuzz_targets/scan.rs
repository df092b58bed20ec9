#![no_main]

use datafusion_hybrid_scan::datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_hybrid_scan::{Device, HybridScanExt, HybridScanOptions};

libfuzzer_sys::fuzz_target!(
    // libFuzzer's hook would abort even on the panics of arrow-rs that the library turns into
    // errors. One that escapes still aborts.
    init: drop(std::panic::take_hook()),
    |input: &[u8]| {
        let mut options = HybridScanOptions::default();
        options.device = Device::Cpu;
        let config = SessionConfig::new().with_target_partitions(1).with_option_extension(options);
        let ctx = SessionContext::new_with_config(config).enable_hybrid_scan();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let _ = runtime.block_on(hybrid_scan_fuzz::scan::scan(&ctx, input));
    }
);
