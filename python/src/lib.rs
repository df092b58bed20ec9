//! `hybrid_scan._native`: the crate's scans, for the Python package that wraps this module.

mod capsule;
mod error;
mod file;
mod filter;
mod listing;
mod pieces;
mod query;
mod runtime;
mod scan;
mod session;
mod stream;

use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The GIL keeps a fork from landing inside the lock around the shared runtime.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<capsule::Batches>()?;
    module.add_class::<file::File>()?;
    module.add_class::<query::Query>()?;
    module.add_class::<scan::Scan>()?;
    module.add_class::<session::Session>()?;
    module.add_class::<stream::Stream>()
}
