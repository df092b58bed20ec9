//! Passes, prefetch, memory and scheduling: files in, record batches out.
//!
//! ```text
//! files ─ open ─▶ units ─ planner ─▶ pass ─▶ slices ─ filter ─▶ masks ─ select ─▶ batches
//!         (one a row group)          (units on one decoder)
//! ```
//!
//! A [`Query`] is planned once for each file schema. Each [`Partition`] of an [`Execution`] has a
//! [`UnitQueue`], and decides by its `schedule` where the next pass runs. `docs/architecture.md`
//! has a glossary.

mod access;
pub(crate) mod batches;
mod budget;
mod calculating;
mod condition;
pub(crate) mod decoding;
mod devices;
mod execution;
mod fetch;
mod file_filter;
mod filtering;
mod head_start;
mod metrics;
mod nested;
mod open;
mod options;
mod pages;
mod partition;
pub(crate) mod pass;
pub(crate) mod planner;
mod progress;
mod query;
pub(crate) mod row_groups;
mod schedule;
pub(crate) mod slice;
mod spare;
pub(crate) mod unit;
mod unit_queue;

pub(crate) use devices::trusted_gpus;
use execution::Execution;
pub(crate) use execution::Executions;
pub(crate) use head_start::with_head_start;
pub(crate) use metrics::Metrics;
pub(crate) use open::{Limit, Opener, PlannedFooter};
pub use options::{Device, GpuList, HybridScanOptions};
pub(crate) use partition::Partition;
pub(crate) use query::{Order, Query, QuerySpec};
pub use schedule::ReadAhead;
pub(crate) use unit_queue::UnitQueue;
