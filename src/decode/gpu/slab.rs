//! Pinned memory with a twin of the same size on the device.
//!
//! A slab is filled from front to back, and no byte is written twice. So whatever is put in it
//! knows its address on the device at once, and neighbours go up in one copy.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::driver::{Context, Stream};
use super::pinned::Pinned;
use crate::Result;
use crate::decode::Fill;

/// Whatever is appended starts at a multiple of this, as the kernels' vector loads need.
pub const ALIGNMENT: usize = 16;

/// The two twins, and how far they have been filled and sent.
pub struct Slab {
    host: Arc<Pinned>,
    device: u64,
    filled: usize,
    sent: usize,
}

impl Slab {
    /// `device` is the address of as many bytes as `host` has.
    pub fn new(host: Pinned, device: u64) -> Self {
        Self { host: Arc::new(host), device, filled: 0, sent: 0 }
    }

    /// Bytes in all.
    pub fn len(&self) -> usize {
        self.host.len()
    }

    /// Whether `len` more bytes fit.
    pub fn has_room(&self, len: usize) -> bool {
        len.next_multiple_of(ALIGNMENT) <= self.len() - self.filled
    }

    /// Bytes that have been appended but not sent.
    pub fn unsent(&self) -> usize {
        self.filled - self.sent
    }

    /// Has `fill` write the next `len` bytes, which must fit, and returns their offsets.
    pub fn append(&mut self, len: usize, fill: Fill) -> Result<Range<usize>> {
        assert!(self.has_room(len));
        let start = self.filled;
        let address = self.host.address() as usize + start;
        // SAFETY: these bytes are in the slab and past `filled`, so no share or copy refers to them.
        fill(unsafe { std::slice::from_raw_parts_mut(address as *mut u8, len) })?;
        self.filled += len.next_multiple_of(ALIGNMENT);
        Ok(start..start + len)
    }

    /// The host's bytes at offsets that [`append`](Self::append) has returned.
    pub fn share(&self, offsets: Range<usize>) -> Bytes {
        assert!(offsets.start <= offsets.end && offsets.end <= self.filled);
        Bytes::from_owner(Share { host: Arc::clone(&self.host), offsets })
    }

    /// The address on the device of the byte at `offset`.
    pub fn address(&self, offset: usize) -> u64 {
        self.device + offset as u64
    }

    /// The address on the device of `bytes`, if they lie in this slab.
    pub fn twin_of(&self, bytes: &[u8]) -> Option<u64> {
        let offset = bytes.as_ptr().addr().checked_sub(self.host.address() as usize)?;
        (offset < self.filled).then(|| self.address(offset))
    }

    /// Queues the upload of what has not been sent.
    ///
    /// # Safety
    ///
    /// The slab and its twin must live until `stream` has been waited for.
    pub unsafe fn send(&mut self, context: &Context, stream: Stream) -> Result<()> {
        let unsent = self.share(self.sent..self.filled);
        // SAFETY: filled bytes never change, and the caller keeps them allocated.
        unsafe { context.upload(stream, self.address(self.sent), &unsent) }?;
        self.sent = self.filled;
        Ok(())
    }
}

/// Filled bytes of a slab.
struct Share {
    host: Arc<Pinned>,
    offsets: Range<usize>,
}

impl AsRef<[u8]> for Share {
    fn as_ref(&self) -> &[u8] {
        let address = self.host.address() as usize + self.offsets.start;
        // SAFETY: the bytes were filled before this was made and never change, and `host` keeps them.
        unsafe { std::slice::from_raw_parts(address as *const u8, self.offsets.len()) }
    }
}
