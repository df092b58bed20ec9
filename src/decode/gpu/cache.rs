//! Whole column chunks that stay on a device between scans, decompressed and indexed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::heap::{Block, Heap, Unused, footprint};
use super::memory::{DeviceMemory, Lease};
use crate::decode::{ChunkKey, WholeChunk};

/// The cache takes device memory in steps of this size.
const GROWTH: usize = 64 << 20;

/// Where a chunk is on a device.
pub struct Resident {
    /// The device's ordinal.
    pub ordinal: usize,
    /// What the kernels report its faults under.
    pub label: u32,
    /// The address of each page's `DevicePage`, by the page's offset in the file.
    pub addresses: HashMap<u64, u64>,
    /// For a flat column, the address and length of the table of its data pages' rows.
    pub extents: (u64, usize),
    /// What holds all of that.
    pub _block: Block<Lease>,
}

/// How much of a device the cache may take.
#[derive(Clone, Copy)]
pub struct CacheLimit {
    /// For itself.
    pub bytes: usize,
    /// For itself and everything else.
    pub device_bytes: usize,
}

/// What the cache has under a key.
pub enum Entry {
    Found(Arc<WholeChunk>),
    /// Nothing yet, but another pass is loading it.
    Loading,
    /// Nothing. Others are told that it is loading for as long as the claim is held.
    Vacant(Claim),
}

/// One device's chunks. The least recently used go first.
pub struct Cache {
    heap: Heap<Lease>,
    state: Mutex<State>,
    /// Held while room is made, so that two passes cannot both use the last of the limit.
    growing: Mutex<()>,
}

#[derive(Default)]
struct State {
    /// Each with the time of its last use.
    chunks: HashMap<ChunkKey, (Arc<WholeChunk>, u64)>,
    by_use: BTreeMap<u64, ChunkKey>,
    clock: u64,
    loading: HashSet<ChunkKey>,
}

impl Default for Cache {
    fn default() -> Self {
        Self { heap: Heap::new(Unused::Dropped), state: Mutex::default(), growing: Mutex::new(()) }
    }
}

impl Cache {
    /// Looks a chunk up. One that is found stays on the device for as long as it is held.
    pub fn entry(&'static self, key: &ChunkKey) -> Entry {
        let State { chunks, by_use, clock, loading } = &mut *self.state.lock();
        match chunks.get_mut(key) {
            Some((chunk, used)) => {
                *clock += 1;
                by_use.remove(&std::mem::replace(used, *clock));
                by_use.insert(*clock, key.clone());
                Entry::Found(Arc::clone(chunk))
            }
            None if loading.insert(key.clone()) => {
                Entry::Vacant(Claim { cache: self, key: key.clone() })
            }
            None => Entry::Loading,
        }
    }

    /// Drops the least recently used chunk that no pass is using. Returns false if there is none.
    pub fn evict(&self) -> bool {
        let mut state = self.state.lock();
        let is_idle = |(_, key): &(&u64, &ChunkKey)| {
            let resident = state.chunks[*key].0.resident.as_ref();
            resident.is_none_or(|resident| Arc::strong_count(resident) == 1)
        };
        let oldest = state.by_use.iter().find(is_idle).map(|(&used, _)| used);
        let key = oldest.and_then(|used| state.by_use.remove(&used));
        let evicted = key.and_then(|key| state.chunks.remove(&key));
        drop(state);
        evicted.is_some()
    }

    /// Room for a chunk of `len` bytes, if evicting others can make it.
    pub fn take(
        &'static self,
        memory: &'static DeviceMemory,
        len: usize,
        limit: CacheLimit,
    ) -> Option<Block<Lease>> {
        if footprint(len) > limit.bytes {
            return None;
        }
        let _alone = self.growing.lock();
        loop {
            if let Some(block) = self.heap.take(len) {
                return Some(block);
            }
            let room = limit.bytes.saturating_sub(self.heap.size()) / footprint(0) * footprint(0);
            if room >= footprint(len) {
                let size = room.min(GROWTH).max(footprint(len));
                let mut lease = memory.lease(size..=size, limit.device_bytes)?;
                let start = lease.address().ok()?;
                return Some(self.heap.grow(lease, start, size, len));
            }
            if !self.evict() {
                return None;
            }
        }
    }
}

/// The right to add one chunk to the cache.
pub struct Claim {
    cache: &'static Cache,
    key: ChunkKey,
}

impl Claim {
    /// Adds the chunk, which the device must have finished writing.
    pub fn fulfil(self, chunk: Arc<WholeChunk>) {
        let State { chunks, by_use, clock, .. } = &mut *self.cache.state.lock();
        *clock += 1;
        by_use.insert(*clock, self.key.clone());
        chunks.insert(self.key.clone(), (chunk, *clock));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.cache.state.lock().loading.remove(&self.key);
    }
}
