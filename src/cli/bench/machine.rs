//! What figures were measured on, and the JSON file that records both.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use datafusion::common::Result;
use datafusion::common::utils::get_available_parallelism;
use serde_json::Value;

use crate::cli::at;
use crate::cli::doctor::is_emulated;
use crate::diagnostics::{self, DeviceInfo};

/// How far a benchmark has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Partial,
    Complete,
}

/// The cores, and the GPUs that a benchmark uses. The default uses none.
#[derive(Default)]
pub struct Machine {
    devices: Vec<DeviceInfo>,
}

impl Machine {
    pub fn with_gpus() -> Self {
        Self { devices: diagnostics::describe().map(|driver| driver.devices).unwrap_or_default() }
    }

    pub fn has_gpu(&self) -> bool {
        !self.devices.is_empty()
    }

    pub fn is_emulated(&self) -> bool {
        self.devices.iter().any(is_emulated)
    }

    fn names(&self) -> Vec<&str> {
        self.devices.iter().map(|device| device.name.as_str()).collect()
    }

    pub fn print(&self) -> io::Result<()> {
        let mut out = io::stdout();
        let gpus = if self.has_gpu() { self.names().join(", ") } else { "no GPU".into() };
        writeln!(out, "{} cores, {gpus}", get_available_parallelism())?;
        if self.is_emulated() {
            writeln!(out, "The device is the emulator: its times are not GPU times.")?;
        }
        if cfg!(debug_assertions) {
            writeln!(out, "This is a debug build: its times say nothing of a release build.")?;
        }
        Ok(())
    }

    /// Writes `report` with a description of this machine, in place of what was written before.
    pub fn write_json(&self, path: &Path, mut report: Value, progress: Progress) -> Result<()> {
        report["version"] = env!("CARGO_PKG_VERSION").into();
        report["debug_build"] = cfg!(debug_assertions).into();
        report["cores"] = get_available_parallelism().into();
        report["gpus"] = self.names().into();
        report["emulated"] = self.is_emulated().into();
        report["complete"] = (progress == Progress::Complete).into();
        let text = format!("{report:#}\n");
        // A pipe, or a link such as /dev/stdout, must not be replaced, so it gets one report.
        let is_special = path.symlink_metadata().is_ok_and(|found| !found.is_file());
        let written = match progress {
            Progress::Partial if is_special => Ok(()),
            Progress::Complete if is_special => fs::write(path, text),
            // With a rename, a process that is killed at any moment leaves a whole file.
            _ => {
                let draft = path.with_added_extension("partial");
                fs::write(&draft, text).and_then(|()| fs::rename(&draft, path))
            }
        };
        written.map_err(at(path))
    }
}
