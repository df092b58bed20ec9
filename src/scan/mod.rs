//! Passes, prefetch and scheduling: files in, record batches out.
//!
//! A [`Query`] is planned once for each file schema. Opening a file prunes its row groups and
//! cuts the rest into units, which partitions take from a [`Queue`]. A pass turns some units into
//! slices, filters them on one device, and reads the rows that are left.

mod adapt;
mod batches;
mod file;
mod metrics;
mod options;
mod pages;
mod pass;
mod query;
mod queue;
pub(crate) mod reader;
mod slice;
mod spare;
mod stream;

pub(crate) use file::{Opener, footer_options};
pub(crate) use metrics::Metrics;
pub use options::{Device, GpuList, HybridScanOptions};
pub(crate) use query::{Order, Query, QuerySpec, int96_options};
pub(crate) use queue::{Queue, spawn};
pub(crate) use stream::Partition;
