//! Reusable host memory for pages.
//!
//! A fresh allocation of a page's size costs page faults and zeroing, about as much as reading
//! the page does. So freed buffers wait in a small process-wide pool.

use std::alloc::{Layout, alloc_zeroed};

use bytes::Bytes;
use parking_lot::Mutex;

use super::Fault;
use crate::{Error, Result};

/// The most that idle buffers may hold together.
const POOL_BYTES: usize = 64 << 20;
/// Shorter buffers are cheaper from the allocator.
const MIN_POOLED: usize = 8 << 10;
const MAX_POOLED: usize = 16 << 20;

/// Idle buffers, the most recently used last.
static POOL: Mutex<(Vec<Vec<u8>>, usize)> = Mutex::new((Vec::new(), 0));

/// Bytes with arbitrary contents, which return to the pool when dropped.
#[derive(Debug)]
pub struct PooledBuffer {
    bytes: Vec<u8>,
    len: usize,
}

impl PooledBuffer {
    /// Takes `len` bytes. It fails instead of aborting, since a file may have claimed the size.
    pub fn try_new(len: usize) -> Result<Self, Fault> {
        let mut capacity = len.max(1);
        if (MIN_POOLED..=MAX_POOLED).contains(&len) {
            // Four sizes to each doubling, so that it also fits the next page of its column.
            capacity = len.next_multiple_of(len.next_power_of_two() / 8);
            let (idle, held) = &mut *POOL.lock();
            // The most recent that fits is the likeliest to be in the cache.
            let fits = |bytes: &Vec<u8>| (len..2 * len).contains(&bytes.len());
            if let Some(found) = idle.iter().rposition(fits) {
                let bytes = idle.remove(found);
                *held -= bytes.len();
                return Ok(Self { bytes, len });
            }
        }
        const TOO_LARGE: Fault = Fault("not enough memory for the size that the page claims");
        let layout = Layout::array::<u8>(capacity).map_err(|_| TOO_LARGE)?;
        // SAFETY: the layout is not empty.
        let pointer = unsafe { alloc_zeroed(layout) };
        if pointer.is_null() {
            return Err(TOO_LARGE);
        }
        // SAFETY: the global allocator gave `capacity` zeroed bytes with the layout of a `Vec<u8>`.
        let bytes = unsafe { Vec::from_raw_parts(pointer, capacity, capacity) };
        Ok(Self { bytes, len })
    }

    /// Shares the first `len` bytes.
    pub fn freeze(mut self, len: usize) -> Bytes {
        self.len = self.len.min(len);
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for PooledBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl AsMut<[u8]> for PooledBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        if !(MIN_POOLED..=MAX_POOLED).contains(&self.bytes.len()) {
            return;
        }
        let mut evicted = Vec::new();
        let (idle, held) = &mut *POOL.lock();
        *held += self.bytes.len();
        idle.push(std::mem::take(&mut self.bytes));
        while *held > POOL_BYTES {
            *held -= idle[0].len();
            evicted.push(idle.remove(0));
        }
    }
}

/// Writes every byte of the buffer that it is given.
pub type Fill<'a> = &'a mut dyn FnMut(&mut [u8]) -> Result<()>;

/// Memory that pages can be read into.
pub trait PageMemory: Send {
    /// Has `fill` write `len` bytes, and returns them.
    fn read(&mut self, len: usize, fill: Fill) -> Result<Bytes>;
}

/// Ordinary memory, from the pool.
pub struct HostMemory;

impl PageMemory for HostMemory {
    fn read(&mut self, len: usize, fill: Fill) -> Result<Bytes> {
        let mut buffer = PooledBuffer::try_new(len)
            .map_err(|_| Error::InvalidArgument(format!("cannot allocate {len} bytes")))?;
        fill(buffer.as_mut())?;
        Ok(buffer.freeze(len))
    }
}
