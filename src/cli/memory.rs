//! `--memory-limit`: a pool and the settings under which DataFusion spills instead of failing.

use std::ffi::{c_int, c_long};
use std::fmt;
use std::sync::Arc;

use datafusion::common::{Result, resources_err};
use datafusion::execution::memory_pool::{
    GreedyMemoryPool, MemoryLimit, MemoryPool, MemoryReservation,
};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
// It is named so that its C library is linked, whichever program this module is part of.
use mimalloc as _;

use crate::cli::session::Session;

/// Each partition sorts and merges on its own, which takes room that does not shrink with its rows.
const BYTES_A_PARTITION: usize = 256 << 20;
/// Under this limit, batches and the row groups that `COPY` writes are made smaller.
const SMALL_LIMIT: usize = 1 << 30;
/// An operator spills at one part in this many of its partition's memory. The rest is for the scan,
/// the writer, and the merge that spilling itself needs.
const SPILL_FRACTION: usize = 4;
/// The most spilled files to merge at once. With no bound, a merge takes the whole pool.
const MERGE_FAN_IN: usize = 8;

/// `mi_option_purge_delay` in `mimalloc.h`.
const PURGE_DELAY: c_int = 15;

unsafe extern "C" {
    fn mi_option_set(option: c_int, value: c_long);
}

/// Limits the session's queries to `bytes`. Settings that are applied afterwards override its own.
pub fn limit(session: &Session, bytes: usize) -> Result<()> {
    let cores = session.ctx.copied_config().target_partitions();
    let partitions = cores.min(bytes / BYTES_A_PARTITION).max(1);
    session.set("datafusion.execution.target_partitions", &partitions.to_string())?;
    if bytes < SMALL_LIMIT {
        session.set("datafusion.execution.batch_size", "2048")?;
        session.set("datafusion.execution.parquet.max_row_group_size", "131072")?;
    }
    let spill_at = bytes / partitions / SPILL_FRACTION;
    // What a sort sets aside for its merge has to leave room for rows under a tiny limit too.
    let reserved = session.ctx.copied_config().options().execution.sort_spill_reservation_bytes;
    let reserved = reserved.min(spill_at).to_string();
    session.set("datafusion.execution.sort_spill_reservation_bytes", &reserved)?;

    let runtime = RuntimeEnvBuilder::from_runtime_env(&session.ctx.runtime_env())
        .with_memory_pool(Arc::new(EarlySpillPool { all: GreedyMemoryPool::new(bytes), spill_at }))
        .with_max_spill_merge_fan_in(MERGE_FAN_IN)
        .build_arc()?;
    session.rebuild(|state| state.with_runtime_env(runtime));
    // SAFETY: it stores one number, before any query runs. Freed memory then goes back to the
    // system at once, where it would otherwise add a third to the process.
    unsafe { mi_option_set(PURGE_DELAY, 0) };
    Ok(())
}

/// DataFusion's own pools let a sort take all the memory, and it then has none to spill with.
#[derive(Debug)]
struct EarlySpillPool {
    all: GreedyMemoryPool,
    spill_at: usize,
}

impl fmt::Display for EarlySpillPool {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.all, f)
    }
}

impl MemoryPool for EarlySpillPool {
    fn name(&self) -> &str {
        "early_spill"
    }

    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        self.all.grow(reservation, additional);
    }

    fn shrink(&self, reservation: &MemoryReservation, shrink: usize) {
        self.all.shrink(reservation, shrink);
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        let (consumer, held) = (reservation.consumer(), reservation.size());
        // One that holds nothing has nothing to spill.
        if consumer.can_spill() && held > 0 && held.saturating_add(additional) > self.spill_at {
            return resources_err!("{} has used its share of the memory", consumer.name());
        }
        self.all.try_grow(reservation, additional)
    }

    fn reserved(&self) -> usize {
        self.all.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.all.memory_limit()
    }
}
