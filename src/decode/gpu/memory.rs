//! Device memory: the limit, the allocations that are reused under it, and a pass's share.

use std::ops::{Range, RangeInclusive};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::driver::Context;
use super::emulator::{note_returned, note_taken};
use crate::{Error, Result};

const DEFAULT_LIMIT: usize = 4 << 30;
const UNSET: usize = usize::MAX;
const ALIGNMENT: usize = 16;

static LIMIT: AtomicUsize = AtomicUsize::new(UNSET);

/// Wakes those who wait for device memory, pinned memory or a stream. It needs no runtime.
pub static FREED: Notify = Notify::const_new();

/// Sets the bound on each device's memory for the whole process. The default is 4 GiB or half of
/// what is free, whichever is less.
pub fn set_gpu_memory_limit(bytes: usize) {
    LIMIT.store(bytes.min(UNSET - 1), Relaxed);
    FREED.notify_waiters();
}

/// One device's memory.
pub struct DeviceMemory {
    context: &'static Context,
    default_limit: usize,
    state: Mutex<State>,
    /// Held across driver calls, so that room is made and used in one step.
    allocating: Mutex<()>,
}

#[derive(Default)]
struct State {
    /// Bytes promised, allocated yet or not.
    leased: usize,
    /// Bytes that the driver has given, idle or not.
    allocated: usize,
    /// Addresses and lengths, the longest idle first.
    idle: Vec<(u64, usize)>,
}

impl DeviceMemory {
    /// The memory of a device that has `free` bytes.
    pub fn new(context: &'static Context, free: usize) -> Self {
        Self {
            context,
            default_limit: DEFAULT_LIMIT.min(free / 2),
            state: Mutex::default(),
            allocating: Mutex::default(),
        }
    }

    /// The process's limit, or `lower` if that is lower.
    pub fn limit(&self, lower: Option<usize>) -> usize {
        let limit = match LIMIT.load(Relaxed) {
            UNSET => self.default_limit,
            limit => limit,
        };
        limit.min(lower.unwrap_or(limit))
    }

    /// Bytes promised to passes, exported arrays, sieves and the cache.
    pub fn leased(&self) -> usize {
        self.state.lock().leased
    }

    /// Promises an idle allocation of any of `lens`, or else a new one of the shortest, if that
    /// keeps the device within `limit`. It neither waits nor calls the driver.
    pub fn lease(&'static self, lens: RangeInclusive<usize>, limit: usize) -> Option<Lease> {
        let mut state = self.state.lock();
        let room = limit.checked_sub(state.leased).filter(|room| room >= lens.start())?;
        let suitable = (state.idle.iter().enumerate())
            .filter(|(_, (_, len))| lens.contains(len) && *len <= room)
            .min_by_key(|(_, (_, len))| *len);
        let reused = suitable.map(|(index, _)| index).map(|index| state.idle.remove(index));
        let len = reused.map_or(*lens.start(), |(_, len)| len);
        state.leased += len;
        Some(Lease { memory: self, address: reused.map(|(address, _)| address), len, limit })
    }

    /// The same for about `len` bytes, in one of few sizes so that allocations are reused.
    fn lease_about(&'static self, len: usize, limit: usize) -> Option<Lease> {
        let len = len.max(ALIGNMENT).checked_next_multiple_of(ALIGNMENT)?;
        let class = len.next_multiple_of(len.checked_next_power_of_two()? / 16);
        // To make room means to free, which waits for the whole device. Any idle size beats that.
        let is_full = self.state.lock().allocated.saturating_add(class) > limit;
        let most = if is_full { limit } else { class.saturating_mul(2) };
        (self.lease(class..=most, limit)).or_else(|| self.lease(len..=most, limit))
    }

    /// Frees idle allocations until at most `target` bytes are allocated, or none is idle.
    fn shrink(&self, target: usize) -> Result<()> {
        loop {
            let mut state = self.state.lock();
            if state.allocated <= target || state.idle.is_empty() {
                return Ok(());
            }
            let (address, len) = state.idle.remove(0);
            drop(state);
            self.context.free(address)?;
            self.state.lock().allocated -= len;
        }
    }

    fn allocate(&self, len: usize, limit: usize) -> Result<u64> {
        let _alone = self.allocating.lock();
        let address = self.context.enter(|| {
            self.shrink(limit - len)?;
            self.context.allocate(len).or_else(|error| {
                self.context.ensure_alive().or(Err(error))?;
                // Another user of the device has taken what the limit would allow.
                self.shrink(0)?;
                self.context.allocate(len)
            })
        })?;
        self.state.lock().allocated += len;
        Ok(address)
    }
}

/// A promise of device memory. It must not be dropped while the device uses it.
pub struct Lease {
    memory: &'static DeviceMemory,
    address: Option<u64>,
    len: usize,
    limit: usize,
}

impl Lease {
    /// The memory itself. The first call may wait for the driver.
    pub fn address(&mut self) -> Result<u64> {
        match self.address {
            Some(address) => Ok(address),
            None => Ok(*self.address.insert(self.memory.allocate(self.len, self.limit)?)),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.memory.state.lock();
        state.leased -= self.len;
        state.idle.extend(self.address.map(|address| (address, self.len)));
        drop(state);
        FREED.notify_waiters();
    }
}

/// How long a buffer of an [`Arena`] lasts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    /// As long as the arena.
    Pass,
    /// Until [`Arena::end_call`].
    Call,
}

/// Cuts a pass's buffers from its leases: lasting ones from the front, the others from the back.
pub struct Arena {
    memory: &'static DeviceMemory,
    limit: usize,
    /// Each with the offsets that are free.
    leases: Vec<(Lease, Range<usize>)>,
    buffers: Vec<(u64, usize, Lifetime)>,
}

impl Arena {
    /// An arena that starts with `len` bytes, if they can be had now.
    pub fn try_new(memory: &'static DeviceMemory, len: usize, limit: usize) -> Option<Self> {
        let lease = memory.lease_about(len, limit)?;
        let free = 0..lease.len;
        Some(Self { memory, limit, leases: vec![(lease, free)], buffers: Vec::new() })
    }

    /// An arena under the same limit that starts with nothing.
    pub fn sibling(&self) -> Self {
        Self { leases: Vec::new(), buffers: Vec::new(), ..*self }
    }

    /// The bound on all of the device's memory that it works under.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// What a buffer of `len` bytes takes.
    pub fn footprint(len: usize) -> usize {
        len.max(1).next_multiple_of(ALIGNMENT)
    }

    /// Whether buffers whose footprints add up to `size` fit what it holds already.
    pub fn has_room(&self, size: usize) -> bool {
        self.leases.iter().any(|(_, free)| free.len() >= size)
    }

    /// Takes `len` uninitialised bytes, aligned to 16 and padded to whole words.
    ///
    /// It fails rather than wait for more memory: the passes that hold it may be waiting too.
    pub fn take(&mut self, len: usize, lifetime: Lifetime) -> Result<u64> {
        let len = len.max(1).next_multiple_of(4);
        let size = Self::footprint(len);
        let index = match self.leases.iter().position(|(_, free)| free.len() >= size) {
            Some(index) => index,
            None => self.grow(size)?,
        };
        let (lease, free) = &mut self.leases[index];
        let start = lease.address()?;
        let offset = if lifetime == Lifetime::Pass {
            free.start += size;
            free.start - size
        } else {
            free.end -= size;
            free.end
        };
        let address = start + offset as u64;
        note_taken(address, len);
        self.buffers.push((address, len, lifetime));
        Ok(address)
    }

    fn grow(&mut self, size: usize) -> Result<usize> {
        let held: usize = self.leases.iter().map(|(lease, _)| lease.len).sum();
        let lease = |len| self.memory.lease_about(len, self.limit);
        let lease = (lease(size.max(held / 4)).or_else(|| lease(size))).ok_or_else(|| {
            let limit = self.limit;
            Error::Device(format!(
                "a pass that holds {held} bytes needs {size} more, past the memory limit of {limit}"
            ))
        })?;
        let free = 0..lease.len;
        self.leases.push((lease, free));
        Ok(self.leases.len() - 1)
    }

    /// Frees the buffers of one call. The device must be done with them.
    pub fn end_call(&mut self) {
        for (address, len, _) in (self.buffers).extract_if(.., |buffer| buffer.2 == Lifetime::Call)
        {
            note_returned(address, len);
        }
        for (lease, free) in &mut self.leases {
            free.end = lease.len;
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        for &(address, len, _) in &self.buffers {
            note_returned(address, len);
        }
    }
}
