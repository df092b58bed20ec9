//! `hscan doctor`: what there is to scan with, and whether it works.

use std::io::{self, Write};

use datafusion::DATAFUSION_VERSION;
use datafusion::common::Result;
use datafusion::common::utils::get_available_parallelism;

use crate::cli::failure;
use crate::diagnostics::{self, DeviceInfo};

pub fn is_emulated(device: &DeviceInfo) -> bool {
    device.name.to_lowercase().contains("emulat")
}

/// Having no GPU is not a failure. Having one that does not work is.
pub fn run() -> Result<()> {
    let mut out = io::stdout();
    let (version, cores) = (env!("CARGO_PKG_VERSION"), get_available_parallelism());
    writeln!(out, "hscan {version}, DataFusion {DATAFUSION_VERSION}, {cores} cores")?;
    let driver = match diagnostics::describe() {
        Ok(driver) => driver,
        Err(missing) => return Ok(writeln!(out, "{missing}\nScans use the CPU.")?),
    };
    writeln!(out, "driver: CUDA {}.{}", driver.cuda_version.0, driver.cuda_version.1)?;
    if driver.devices.is_empty() {
        writeln!(out, "The driver has no device.\nScans use the CPU.")?;
    }
    let mut failed = 0;
    for device in &driver.devices {
        let DeviceInfo { ordinal, name, capability: (major, minor), multiprocessors, .. } = device;
        writeln!(
            out,
            "device {ordinal}: {name}, compute capability {major}.{minor}, \
             {multiprocessors} multiprocessors, {:.1} GiB",
            device.memory as f64 / f64::from(1 << 30)
        )?;
        failed += usize::from(!check(*ordinal, &mut out)?);
    }
    if failed > 0 {
        return Err(failure(format!("the self-check failed on {failed} device(s)")));
    }
    Ok(())
}

fn check(ordinal: usize, out: &mut impl Write) -> io::Result<bool> {
    let checks = match diagnostics::self_check(ordinal) {
        Ok(checks) => checks,
        Err(error) => return writeln!(out, "  it cannot be started: {error}").map(|()| false),
    };
    let mut passed = 0;
    for check in &checks {
        match &check.outcome {
            Ok(()) => passed += 1,
            Err(cause) => writeln!(out, "  FAILED {}: {cause}", check.name)?,
        }
    }
    writeln!(out, "  self-check: {passed} of {} cases agree with arrow-rs", checks.len())?;
    Ok(passed == checks.len())
}
