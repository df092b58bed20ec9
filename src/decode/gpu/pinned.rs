//! Pinned host memory, from one pool for all devices.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow::buffer::Buffer;
use bytes::Bytes;

use super::driver::Context;
use super::heap::{Block, Heap, footprint};
use crate::Result;

const SMALLEST_SLAB: usize = 4 << 20;
const LARGEST_SLAB: usize = 128 << 20;
/// Unused slabs beyond this go back to the driver.
const SPARE: usize = 2 << 30;
/// A shorter result is cheaper to copy than to leave scattered over the pool.
const SHORTEST_LENT: usize = 16 << 10;

static POOL: Heap<Slab> = Heap::new(true);
static LENT: AtomicUsize = AtomicUsize::new(0);
static LENT_LIMIT: AtomicUsize = AtomicUsize::new(512 << 20);

/// Sets how much pinned memory the arrays that scans have returned may hold in the whole process.
/// Past it, results are copied to ordinary memory. The default is 512 MiB.
pub fn set_pinned_result_limit(bytes: usize) {
    LENT_LIMIT.store(bytes, Relaxed);
}

struct Slab(&'static Context, u64);

impl Drop for Slab {
    fn drop(&mut self) {
        // SAFETY: the pool drops a slab only when no block is left in it.
        let _ = self.0.enter(|| unsafe { self.0.free_pinned(self.1) });
    }
}

/// Returns spare memory to the driver. It may wait for the device.
pub fn trim() {
    POOL.trim(SPARE);
}

/// Whether the device can copy `bytes` from where they are.
pub fn is_pinned(bytes: &[u8]) -> bool {
    POOL.contains(bytes.as_ptr() as u64)
}

/// Pinned bytes with arbitrary contents, aligned for any Arrow type.
pub struct Pinned(Block<Slab>);

impl Pinned {
    /// Takes `len` bytes. The driver is called only if the pool has to grow.
    pub fn take(context: &'static Context, len: usize) -> Result<Self> {
        if let Some(block) = POOL.take(len) {
            return Ok(Self(block));
        }
        let size = (POOL.size() / 2).clamp(SMALLEST_SLAB, LARGEST_SLAB);
        let size = size.max(footprint(len)).next_multiple_of(SMALLEST_SLAB);
        let start = context.enter(|| context.allocate_pinned(size))?;
        Ok(Self(POOL.grow(Slab(context, start), start, size, len)))
    }

    /// The address, on the host and on every device.
    pub fn address(&self) -> u64 {
        self.0.address()
    }

    /// The first `used` bytes, in a form that a consumer may hold forever.
    pub fn into_result(self, used: usize) -> Bytes {
        let len = self.0.len();
        let reserve =
            |lent: usize| Some(lent + len).filter(|&lent| lent <= LENT_LIMIT.load(Relaxed));
        if used >= SHORTEST_LENT.max(len / 2)
            && LENT.fetch_update(Relaxed, Relaxed, reserve).is_ok()
        {
            return Bytes::from_owner(Lent(self)).slice(..used);
        }
        Bytes::from_owner(Copied(Buffer::from_slice_ref(&self.as_ref()[..used])))
    }
}

impl AsRef<[u8]> for Pinned {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the block is host memory that this value alone owns. Whoever lets the device
        // write to it waits for the device before reading.
        unsafe { std::slice::from_raw_parts(self.address() as *const u8, self.0.len()) }
    }
}

impl AsMut<[u8]> for Pinned {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.address() as *mut u8, self.0.len()) }
    }
}

struct Lent(Pinned);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref()
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        LENT.fetch_sub(self.0.0.len(), Relaxed);
    }
}

/// Arrow's buffer, for its alignment.
struct Copied(Buffer);

impl AsRef<[u8]> for Copied {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
