//! Pinned host memory, from one pool for all devices.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use arrow::buffer::Buffer;
use bytes::Bytes;
use parking_lot::Mutex;

use super::driver::Context;
use super::heap::{Block, Heap, Unused, footprint};
use super::memory::FREED;
use super::workers::spawn;
use crate::Result;

/// The pool grows by half of its size, within these bounds, when a buffer does not fit.
const SMALLEST_GROWTH: usize = 4 << 20;
const LARGEST_GROWTH: usize = 128 << 20;
/// A scan that needs less than this lets the pool grow as it goes.
const WORTH_PREPARING: usize = 4 * SMALLEST_GROWTH;
/// Unused allocations beyond this go back to the driver.
const SPARE: usize = 2 << 30;
/// A shorter result is cheaper to copy than to leave scattered over the pool.
const SHORTEST_LENT: usize = 16 << 10;

static POOL: Heap<Allocation> = Heap::new(Unused::Kept);
/// Held while the pool grows, so that threads that all find it short make it grow once.
static GROWING: Mutex<()> = Mutex::new(());
static LENT: AtomicUsize = AtomicUsize::new(0);
static LENT_LIMIT: AtomicUsize = AtomicUsize::new(512 << 20);

/// Sets how much pinned memory the arrays that scans have returned may hold in the whole process.
/// Past it, results are copied to ordinary memory. The default is 512 MiB.
pub fn set_pinned_result_limit(bytes: usize) {
    LENT_LIMIT.store(bytes, Relaxed);
}

struct Allocation(&'static Context, u64);

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the pool drops an allocation only when no block is left in it.
        let _ = self.0.enter(|| unsafe { self.0.free_pinned(self.1) });
    }
}

/// Returns spare memory to the driver. It may wait for the device.
pub fn trim() {
    POOL.trim(SPARE);
}

/// Adds `size` bytes to the pool, and takes the first `len`.
fn grow(context: &'static Context, size: usize, len: usize) -> Result<Block<Allocation>> {
    let size = size.next_multiple_of(SMALLEST_GROWTH);
    let start = context.enter(|| context.allocate_pinned(size))?;
    Ok(POOL.grow(Allocation(context, start), start, size, len))
}

/// Whether the pool is ready for a scan that has `bytes` in flight. If not, it grows in one step on
/// a thread of its own, which then notifies [`FREED`]. Pinning takes longer than reading the same
/// bytes, so passes that each grew the pool would stall the cores that run them.
pub fn prepare(context: &'static Context, bytes: usize) -> bool {
    static IS_PREPARING: AtomicBool = AtomicBool::new(false);
    /// The most that is asked for. It falls when the driver refuses.
    static MOST: AtomicUsize = AtomicUsize::new(SPARE);
    let bytes = bytes.min(MOST.load(Relaxed));
    if bytes < WORTH_PREPARING || POOL.size() >= bytes {
        return true;
    }
    if IS_PREPARING.swap(true, Relaxed) {
        return false;
    }
    let work = move || {
        let alone = GROWING.lock();
        // Rounded up, so that a slightly larger scan does not start another wait.
        let missing = bytes.next_power_of_two().saturating_sub(POOL.size());
        if missing > 0 && grow(context, missing, 0).is_err() {
            MOST.store(POOL.size(), Relaxed);
        }
        drop(alone);
        IS_PREPARING.store(false, Relaxed);
        FREED.notify_waiters();
    };
    spawn(work).inspect_err(|_| IS_PREPARING.store(false, Relaxed)).is_err()
}

/// Pinned bytes with arbitrary contents, aligned for any Arrow type.
pub struct Pinned(Block<Allocation>);

impl Pinned {
    /// Takes `len` bytes. The driver is called only if the pool has to grow.
    pub fn take(context: &'static Context, len: usize) -> Result<Self> {
        if let Some(block) = POOL.take(len) {
            return Ok(Self(block));
        }
        let _alone = GROWING.lock();
        let size = (POOL.size() / 2).clamp(SMALLEST_GROWTH, LARGEST_GROWTH).max(footprint(len));
        POOL.take(len).map_or_else(|| grow(context, size, len), Ok).map(Self)
    }

    /// How many bytes there are.
    pub fn len(&self) -> usize {
        self.0.len()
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

struct Lent(Pinned);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref()
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        LENT.fetch_sub(self.0.len(), Relaxed);
    }
}

/// Arrow's buffer, for its alignment.
struct Copied(Buffer);

impl AsRef<[u8]> for Copied {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
