//! `hybrid_scan._native`: the crate's scans, for the Python package that wraps this module.

mod capsule;
mod device;
mod dlpack;
mod entry;
mod error;
mod file;
mod filter;
mod input;
mod listing;
mod memory;
mod outline;
mod provider;
#[cfg(feature = "ci")]
mod provider_host;
mod query;
mod runtime;
mod scan;
mod session;
mod stream;

use std::ffi::OsString;
use std::time::Duration;

use pyo3::prelude::*;

/// Compiling the kernels takes a few seconds. A driver that takes this long has hung.
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(30);

#[pyfunction]
fn set_gpu_memory_limit(bytes: usize) {
    datafusion_hybrid_scan::set_gpu_memory_limit(bytes);
}

#[pyfunction]
fn stop_gpu_work(py: Python<'_>) {
    py.detach(|| datafusion_hybrid_scan::stop_gpu_work(PATIENCE_AT_EXIT));
}

/// Runs the command, and returns its exit status. `args` start with the program's name.
#[pyfunction]
fn hscan(py: Python<'_>, args: Vec<OsString>) -> u8 {
    py.detach(|| datafusion_hybrid_scan::cli::main(args))
}

/// The GIL keeps a fork from landing inside the lock around the shared runtime.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("DATAFUSION", datafusion_ffi::version())?;
    #[cfg(feature = "ci")]
    module.add_function(wrap_pyfunction!(provider_host::query_through_ffi, module)?)?;
    module.add_function(wrap_pyfunction!(set_gpu_memory_limit, module)?)?;
    module.add_function(wrap_pyfunction!(stop_gpu_work, module)?)?;
    module.add_function(wrap_pyfunction!(hscan, module)?)?;
    module.add_class::<capsule::Batches>()?;
    module.add_class::<device::DeviceBatch>()?;
    module.add_class::<device::DeviceStream>()?;
    module.add_class::<file::File>()?;
    module.add_class::<provider::Provider>()?;
    module.add_class::<query::Query>()?;
    module.add_class::<scan::Pruned>()?;
    module.add_class::<scan::Scan>()?;
    module.add_class::<session::Session>()?;
    module.add_class::<stream::Stream>()
}
