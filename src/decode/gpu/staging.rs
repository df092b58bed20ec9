//! Everything that a pass sends to its device: pages as they are read, and the kernels' tables.
//!
//! All of it is appended to a [`Slab`], which goes up in pieces as it fills. The bus is therefore
//! busy while the pass is still reading, and one last copy takes the rest when a call starts.
//!
//! ```text
//! host    │ pages ··········│ pages ··········│ pages ···· tables │        │
//!         └─── a piece ─────┴─── a piece ─────┴─ when a call starts ┘
//! ```

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::device::Gpu;
use super::driver::Stream;
use super::memory::{Arena, Lifetime};
use super::pinned::Pinned;
use super::slab::{ALIGNMENT, Slab};
use crate::Result;
use crate::decode::{Counters, Fill};

/// Each slab has at least this much room for tables.
const TABLE_ROOM: usize = 64 << 10;

/// A pass's device memory, and the slabs that lead to it.
pub struct Staging {
    pub arena: Arena,
    gpu: &'static Gpu,
    stream: Stream,
    counters: Arc<Counters>,
    /// The last is being filled. There is more than one only if the pass outgrew its estimate.
    slabs: Vec<Slab>,
    piece_bytes: usize,
    /// Bytes of pages that the pass may yet read.
    expected_bytes: usize,
    /// Whether a copy has been queued since the device was last waited for.
    is_uploading: bool,
}

impl Staging {
    /// For a pass that reads up to `expected_bytes`, and sends them on `stream`.
    pub fn new(
        (gpu, stream): (&'static Gpu, Stream),
        arena: Arena,
        counters: Arc<Counters>,
        piece_bytes: usize,
        expected_bytes: usize,
    ) -> Self {
        let (slabs, is_uploading) = (Vec::new(), false);
        Self { arena, gpu, stream, counters, slabs, piece_bytes, expected_bytes, is_uploading }
    }

    /// The stream that the copies are queued on.
    pub fn stream(&self) -> Stream {
        self.stream
    }

    /// Takes uninitialised device memory. Sieves that no pass is using give way to it.
    pub fn take(&mut self, len: usize, lifetime: Lifetime) -> Result<u64> {
        loop {
            match self.arena.take(len, lifetime) {
                Err(_) if self.gpu.sieves.evict() => {}
                outcome => return outcome,
            }
        }
    }

    /// The size of the slab that has to be started for the next `len` bytes, if one has.
    fn next_slab(&self, len: usize) -> Option<usize> {
        if self.slabs.last().is_some_and(|slab| slab.has_room(len)) {
            return None;
        }
        // Tables grow with the pages that they describe, and with the tables so far.
        let earlier: usize = self.slabs.iter().map(Slab::len).sum();
        Some((len + TABLE_ROOM + len / 128 + earlier / 16).next_multiple_of(ALIGNMENT))
    }

    /// Whether the memory that the pass holds is enough to send `sent` bytes and take `taken`.
    pub fn has_room(&self, sent: usize, taken: usize) -> bool {
        self.arena.has_room(self.next_slab(sent).unwrap_or(0) + taken)
    }

    /// Makes sure that the next `len` bytes fit the slab being filled.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        let Some(size) = self.next_slab(len) else {
            return Ok(());
        };
        self.send()?;
        let device = self.take(size, Lifetime::Pass)?;
        self.slabs.push(Slab::new(Pinned::take(self.gpu.context, size)?, device));
        Ok(())
    }

    fn append<T>(
        &mut self,
        len: usize,
        fill: Fill,
        then: impl FnOnce(&Slab, std::ops::Range<usize>) -> T,
    ) -> Result<T> {
        self.reserve(len)?;
        let slab = self.slabs.last_mut().expect("there is room");
        let offsets = slab.append(len, fill)?;
        let outcome = then(slab, offsets);
        if slab.unsent() >= self.piece_bytes {
            self.send()?;
        }
        Ok(outcome)
    }

    /// Has `fill` read `len` bytes of pages straight into the slab.
    pub fn read(&mut self, len: usize, fill: Fill) -> Result<Bytes> {
        if !self.slabs.last().is_some_and(|slab| slab.has_room(len)) {
            self.reserve(len.max(self.expected_bytes))?;
        }
        self.expected_bytes = self.expected_bytes.saturating_sub(len);
        self.append(len, fill, Slab::share)
    }

    /// Copies `bytes` into the slab, and returns their address on the device.
    pub fn put(&mut self, bytes: &[u8]) -> Result<u64> {
        let mut fill = |out: &mut [u8]| {
            out.copy_from_slice(bytes);
            Ok(())
        };
        self.append(bytes.len(), &mut fill, |slab, offsets| slab.address(offsets.start))
    }

    /// The address on the device of bytes that came from [`read`](Self::read).
    pub fn twin_of(&self, bytes: &[u8]) -> Option<u64> {
        self.slabs.iter().find_map(|slab| slab.twin_of(bytes))
    }

    /// Queues the upload of all that has not been sent.
    pub fn send(&mut self) -> Result<()> {
        let Some(slab) = self.slabs.last_mut().filter(|slab| slab.unsent() > 0) else {
            return Ok(());
        };
        let (context, len) = (self.gpu.context, slab.unsent());
        let _timer = self.counters.time_gpu_submit.start();
        context.enter(|| {
            self.is_uploading = true;
            // SAFETY: slabs and the arena are dropped only with `self`, which then waits.
            unsafe { slab.send(context, self.stream) }
        })?;
        self.counters.bytes_to_device.fetch_add(len as u64, Relaxed);
        self.counters.copies.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Notes that the host has waited for work that came after every copy so far.
    ///
    /// # Safety
    ///
    /// That must be so.
    pub unsafe fn note_arrival(&mut self) {
        self.is_uploading = false;
    }
}

impl Drop for Staging {
    /// A pass can be cancelled, or find that no row passes, with pieces still on their way.
    fn drop(&mut self) {
        let context = self.gpu.context;
        if self.is_uploading && context.enter(|| Ok(context.drain(self.stream))).is_err() {
            // The process is exiting or has forked, and nothing says when the copies end.
            std::mem::forget(std::mem::take(&mut self.slabs));
            let empty = self.arena.sibling();
            std::mem::forget(std::mem::replace(&mut self.arena, empty));
        }
    }
}
