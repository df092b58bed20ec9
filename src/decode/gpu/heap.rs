//! Cuts buffers of any lifetime from a few large allocations.

use std::collections::BTreeMap;
use std::ops::Range;

use parking_lot::Mutex;

use super::emulator::{note_returned, note_taken};

const ALIGNMENT: usize = 256;

/// What a buffer of `len` bytes takes. No two touch, so bytes that do belong to one buffer.
pub fn footprint(len: usize) -> usize {
    (len + 1).next_multiple_of(ALIGNMENT)
}

/// One of the large allocations.
struct Span<Owner> {
    _owner: Owner,
    range: Range<u64>,
    /// The end of each free range, by its start.
    free: BTreeMap<u64, u64>,
}

impl<Owner> Span<Owner> {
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

/// A first-fit allocator over spans, each of which its `Owner` keeps alive.
pub struct Heap<Owner> {
    spans: Mutex<Vec<Span<Owner>>>,
    unused: Unused,
}

/// What becomes of a span when its last block is dropped.
#[derive(PartialEq, Eq)]
pub enum Unused {
    Dropped,
    /// It stays until [`Heap::trim`].
    Kept,
}

impl<Owner> Heap<Owner> {
    /// A heap with no spans yet.
    pub const fn new(unused: Unused) -> Self {
        Self { spans: Mutex::new(Vec::new()), unused }
    }

    /// Bytes of all spans.
    pub fn size(&self) -> usize {
        self.spans.lock().iter().map(Span::len).sum()
    }

    /// Takes `len` bytes, if a span has room.
    pub fn take(&'static self, len: usize) -> Option<Block<Owner>> {
        let address = self.spans.lock().iter_mut().find_map(|span| span.take(len))?;
        Some(self.block(address, len))
    }

    /// Adds the `size` bytes at `start`, and takes the first `len`, whose [`footprint`] must fit.
    pub fn grow(&'static self, owner: Owner, start: u64, size: usize, len: usize) -> Block<Owner> {
        let end = start + size as u64;
        let mut span =
            Span { _owner: owner, range: start..end, free: BTreeMap::from([(start, end)]) };
        let address = span.take(len).expect("a new span has room");
        self.spans.lock().push(span);
        self.block(address, len)
    }

    fn block(&'static self, address: u64, len: usize) -> Block<Owner> {
        note_taken(address, len);
        Block { heap: self, address, len }
    }

    /// Drops the unused spans beyond the first `spare` bytes of them.
    pub fn trim(&self, spare: usize) {
        let mut unused = 0;
        let is_excess = |span: &mut Span<Owner>| {
            unused += if span.is_unused() { span.len() } else { 0 };
            span.is_unused() && unused > spare
        };
        // Dropped after the lock is, since an owner may wait for the device.
        let _excess: Vec<_> = self.spans.lock().extract_if(.., is_excess).collect();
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
        note_returned(self.address, self.len);
        let holds = |span: &&mut Span<Owner>| span.range.contains(&self.address);
        if let Some(span) = self.heap.spans.lock().iter_mut().find(holds) {
            span.give_back(self.address, self.len);
        }
        if self.heap.unused == Unused::Dropped {
            self.heap.trim(0);
        }
    }
}
