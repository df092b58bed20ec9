//! Cuts buffers of any lifetime from a few large allocations.

use std::collections::BTreeMap;
use std::ops::Range;

use parking_lot::Mutex;

use super::driver::note_buffer;

const ALIGNMENT: usize = 256;

/// What a buffer of `len` bytes takes. No two touch, so bytes that do belong to one buffer.
pub fn footprint(len: usize) -> usize {
    (len + 1).next_multiple_of(ALIGNMENT)
}

struct Slab<Owner> {
    _owner: Owner,
    range: Range<u64>,
    /// The end of each free range, by its start.
    free: BTreeMap<u64, u64>,
}

impl<Owner> Slab<Owner> {
    fn len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }

    fn is_unused(&self) -> bool {
        self.free.get(&self.range.start) == Some(&self.range.end)
    }

    fn take(&mut self, len: usize) -> Option<u64> {
        let size = footprint(len) as u64;
        let (&start, &end) = self.free.iter().find(|&(start, end)| end - start >= size)?;
        self.free.remove(&start);
        if start + size < end {
            self.free.insert(start + size, end);
        }
        Some(start)
    }

    fn give_back(&mut self, start: u64, len: usize) {
        let end = start + footprint(len) as u64;
        let end = self.free.remove(&end).unwrap_or(end);
        match self.free.range_mut(..start).next_back() {
            Some((_, before)) if *before == start => *before = end,
            _ => drop(self.free.insert(start, end)),
        }
    }
}

/// A first-fit allocator over slabs, each of which its `Owner` keeps alive.
pub struct Heap<Owner> {
    slabs: Mutex<Vec<Slab<Owner>>>,
    keeps_unused: bool,
}

impl<Owner> Heap<Owner> {
    /// Unless it `keeps_unused` slabs until [`trim`](Self::trim), it drops them at once.
    pub const fn new(keeps_unused: bool) -> Self {
        Self { slabs: Mutex::new(Vec::new()), keeps_unused }
    }

    /// Bytes of all slabs.
    pub fn size(&self) -> usize {
        self.slabs.lock().iter().map(Slab::len).sum()
    }

    /// Whether `address` is in a slab.
    pub fn contains(&self, address: u64) -> bool {
        (self.slabs.lock().iter()).any(|slab| slab.range.contains(&address))
    }

    /// Takes `len` bytes, if a slab has room.
    pub fn take(&'static self, len: usize) -> Option<Block<Owner>> {
        let address = self.slabs.lock().iter_mut().find_map(|slab| slab.take(len))?;
        Some(self.block(address, len))
    }

    /// Adds the `size` bytes at `start`, and takes the first `len`, whose [`footprint`] must fit.
    pub fn grow(&'static self, owner: Owner, start: u64, size: usize, len: usize) -> Block<Owner> {
        let end = start + size as u64;
        let mut slab =
            Slab { _owner: owner, range: start..end, free: BTreeMap::from([(start, end)]) };
        let address = slab.take(len).expect("a new slab has room");
        self.slabs.lock().push(slab);
        self.block(address, len)
    }

    fn block(&'static self, address: u64, len: usize) -> Block<Owner> {
        note_buffer(address, len, true);
        Block { heap: self, address, len }
    }

    /// Drops the unused slabs beyond the first `spare` bytes of them.
    pub fn trim(&self, spare: usize) {
        let mut unused = 0;
        let is_excess = |slab: &mut Slab<Owner>| {
            unused += if slab.is_unused() { slab.len() } else { 0 };
            slab.is_unused() && unused > spare
        };
        // Dropped after the lock is, since an owner may wait for the device.
        let _excess: Vec<_> = self.slabs.lock().extract_if(.., is_excess).collect();
    }
}

/// Bytes of a [`Heap`], which return to it when dropped.
pub struct Block<Owner: 'static> {
    heap: &'static Heap<Owner>,
    address: u64,
    len: usize,
}

impl<Owner> Block<Owner> {
    /// Where the bytes start.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.len
    }
}

impl<Owner> Drop for Block<Owner> {
    fn drop(&mut self) {
        note_buffer(self.address, self.len, false);
        let holds = |slab: &&mut Slab<Owner>| slab.range.contains(&self.address);
        if let Some(slab) = self.heap.slabs.lock().iter_mut().find(holds) {
            slab.give_back(self.address, self.len);
        }
        if !self.heap.keeps_unused {
            self.heap.trim(0);
        }
    }
}
