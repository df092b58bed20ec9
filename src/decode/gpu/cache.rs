//! Stored pages that stay on a device between scans.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use super::heap::{Block, Heap, footprint};
use super::memory::{Lease, Memory};
use super::upload::Stored;
use crate::decode::{FileId, Page};

const SLAB: usize = 64 << 20;

/// A file with a version, and the offset of a page's header.
pub type Key = (Arc<FileId>, u64);

/// A page's copy on a device. Pages that were uploaded together share a block.
pub struct Resident {
    /// The device's ordinal.
    pub ordinal: usize,
    /// Where the page is.
    pub stored: Stored,
    /// What keeps it there.
    pub _block: Arc<Block<Lease>>,
}

/// One device's pages. The least recently used go first.
pub struct Cache {
    heap: Heap<Lease>,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    /// Resident pages, with the time of their last use.
    pages: HashMap<Key, (Page, u64)>,
    by_use: BTreeMap<u64, Key>,
    clock: u64,
}

impl Entries {
    fn insert(&mut self, key: Key, page: Page) {
        self.clock += 1;
        self.by_use.insert(self.clock, key.clone());
        if let Some((_, used)) = self.pages.insert(key, (page, self.clock)) {
            self.by_use.remove(&used);
        }
    }
}

impl Default for Cache {
    fn default() -> Self {
        Self { heap: Heap::new(false), entries: Mutex::default() }
    }
}

impl Cache {
    /// The page under `key`, which stays on the device for as long as it is held.
    pub fn get(&self, key: Key) -> Option<Arc<Page>> {
        let mut entries = self.entries.lock();
        let (page, _) = entries.pages.get(&key)?;
        let [found, kept] = [(); 2].map(|()| page.to_resident(page.resident.clone()));
        entries.insert(key, kept);
        Some(Arc::new(found))
    }

    /// Adds a resident page whose upload has finished.
    pub fn insert(&self, key: Key, page: Page) {
        self.entries.lock().insert(key, page);
    }

    /// Forgets the least recently used page. Returns false if there is none.
    pub fn evict(&self) -> bool {
        let mut entries = self.entries.lock();
        let oldest = entries.by_use.pop_first();
        oldest.and_then(|(_, key)| entries.pages.remove(&key)).is_some()
    }

    /// Room for `len` bytes of pages, in a cache of at most `budget` bytes under `limit`.
    pub fn take(
        &'static self,
        memory: &'static Memory,
        len: usize,
        budget: usize,
        limit: usize,
    ) -> Option<Block<Lease>> {
        // One at a time, so that two passes cannot both use the last of the budget.
        static GROWING: Mutex<()> = Mutex::new(());
        if footprint(len) > budget {
            return None;
        }
        let _alone = GROWING.lock();
        loop {
            if let Some(block) = self.heap.take(len) {
                return Some(block);
            }
            let room = budget.saturating_sub(self.heap.size()) / footprint(0) * footprint(0);
            if room >= footprint(len) {
                let size = room.min(SLAB).max(footprint(len));
                let mut lease = memory.lease(size..=size, limit)?;
                let start = lease.address().ok()?;
                return Some(self.heap.grow(lease, start, size, len));
            }
            if !self.evict() {
                return None;
            }
        }
    }
}
