//! Puts sieves on a device. A small one goes up with each pass's tables. A large one goes up once,
//! and all passes share it.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use bytemuck::{Pod, Zeroable, cast_slice};
use parking_lot::Mutex;

use super::emulator::{note_returned, note_taken};
use super::memory::Lease;
use super::pinned::Pinned;
use super::queue::Queue;
use super::slab::{ALIGNMENT, Slab};
use crate::Result;
use crate::decode::Sieve;

/// A sieve of up to this many bytes fits the room that a pass has for tables anyway.
const LARGEST_UNSHARED: usize = 16 << 10;

/// The twin of `Sieve` in `kernels/sieve.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct DeviceSieve {
    words: u64,
    lowest: i64,
    len: u32,
    is_bloom: u32,
}

const _: () = assert!(size_of::<DeviceSieve>() == 24);

/// A sieve's words, in device memory of their own.
struct Uploaded {
    address: u64,
    len: usize,
    _lease: Lease,
}

impl Uploaded {
    /// Waits for the copy, so that the words can then be used on any stream. Returns `None` if the
    /// memory limit leaves no room for them.
    fn try_new(queue: &Queue, words: &[u8]) -> Result<Option<Self>> {
        let (gpu, len) = (queue.gpu, words.len().next_multiple_of(ALIGNMENT));
        let size = len.next_multiple_of(LARGEST_UNSHARED);
        let mut lease = loop {
            match gpu.memory.lease(size..=2 * size, queue.staging.arena.limit()) {
                Some(lease) => break lease,
                None if gpu.sieves.evict() || gpu.cache.evict() => {}
                None => return Ok(None),
            }
        };
        let address = lease.address()?;
        note_taken(address, len);
        let uploaded = Self { address, len, _lease: lease };
        let mut slab = Slab::new(Pinned::take(gpu.context, size)?, address);
        slab.append(words.len(), &mut |out: &mut [u8]| {
            out.copy_from_slice(words);
            Ok(())
        })?;
        let (stream, counters) = (queue.staging.stream(), &queue.counters);
        let _timer = counters.time_gpu_wait.start();
        // SAFETY: the stream is waited for before the slab or its twin can be dropped.
        let sent = unsafe { slab.send(gpu.context, stream) };
        gpu.context.drain(stream).and(sent)?;
        counters.bytes_to_device.fetch_add(len as u64, Relaxed);
        counters.copies.fetch_add(1, Relaxed);
        counters.syncs.fetch_add(1, Relaxed);
        Ok(Some(uploaded))
    }
}

impl Drop for Uploaded {
    fn drop(&mut self) {
        note_returned(self.address, self.len);
    }
}

/// A large sieve's place on a device. It is locked during the upload, so that other passes wait.
type Shared = Arc<Mutex<Option<Uploaded>>>;

/// One device's large sieves, the least recently used first.
///
/// A sieve is known by its address. The `Weak` keeps any other from getting that address, and the
/// sieve from being changed in place.
#[derive(Default)]
pub struct SharedSieves(Mutex<Vec<(Weak<Sieve>, Shared)>>);

impl SharedSieves {
    fn entry(&self, sieve: &Arc<Sieve>) -> Shared {
        let mut sieves = self.0.lock();
        let found = sieves.iter().position(|(known, _)| known.as_ptr() == Arc::as_ptr(sieve));
        let (known, shared) = found
            .map_or_else(|| (Arc::downgrade(sieve), Shared::default()), |at| sieves.remove(at));
        sieves.push((known, Arc::clone(&shared)));
        shared
    }

    /// Frees those that the host has dropped.
    pub fn sweep(&self) {
        self.0.lock().retain(|(sieve, _)| sieve.strong_count() > 0);
    }

    /// Frees the least recently used one that no pass is using. Returns false if there is none.
    pub fn evict(&self) -> bool {
        let mut sieves = self.0.lock();
        let idle = sieves.iter().position(|(_, shared)| Arc::strong_count(shared) == 1);
        idle.map(|at| sieves.remove(at)).is_some()
    }
}

/// A sieve that a pass has used.
struct Held {
    /// The address of its [`DeviceSieve`].
    address: u64,
    _sieve: Weak<Sieve>,
    _shared: Option<Shared>,
}

/// One pass's sieves, by their address on the host. They stay on the device until it ends.
#[derive(Default)]
pub struct HeldSieves(HashMap<usize, Held>);

/// Returns the address by which the kernels know a sieve, or `None` if there is no room for it.
pub fn place(queue: &mut Queue, sieve: &Arc<Sieve>) -> Result<Option<u64>> {
    let key = Arc::as_ptr(sieve).addr();
    if let Some(held) = queue.sieves.0.get(&key) {
        return Ok(Some(held.address));
    }
    let (words, lowest, len, is_bloom) = match &**sieve {
        Sieve::Bitmap { lowest, bits } => (bits.words(), *lowest, bits.len(), 0),
        Sieve::Bloom(words) => (&words[..], 0, words.len(), 1),
    };
    let is_large = sieve.bytes() > LARGEST_UNSHARED;
    let mut shared = is_large.then(|| queue.gpu.sieves.entry(sieve));
    let mut address = None;
    if let Some(shared) = &shared {
        let mut uploaded = shared.lock();
        if uploaded.is_none() {
            *uploaded = Uploaded::try_new(queue, cast_slice(words))?;
        }
        address = uploaded.as_ref().map(|uploaded| uploaded.address);
    }
    let words = match address {
        Some(address) => address,
        // The device is full, but what this pass has set aside may not be.
        None if is_large && !queue.staging.has_room(sieve.bytes(), 0) => return Ok(None),
        None => {
            shared = None;
            queue.put(words)?
        }
    };
    let address = queue.put(&[DeviceSieve { words, lowest, len: len as u32, is_bloom }])?;
    queue.sieves.0.insert(key, Held { address, _sieve: Arc::downgrade(sieve), _shared: shared });
    Ok(Some(address))
}
