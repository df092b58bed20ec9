//! Launches `kernels/copy.cu`.

use bytemuck::{Pod, Zeroable};

use super::module;
use crate::Result;
use crate::decode::gpu::queue::Queue;

const KERNEL: &str = "copy_buffers";
module!("copy": KERNEL);

/// The kernel copies whole units of this many bytes, between addresses that are multiples of it.
pub const UNIT: usize = 16;
const BYTES_A_BLOCK: usize = 64 << 10;
/// Enough to fill the bus. More would only keep other streams' kernels waiting.
const MOST_BLOCKS: usize = 32;

/// The twin of `Copy` in `kernels/copy.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Job {
    from: u64,
    to: u64,
    found_len: u64,
    len: u64,
    first_tile: u32,
    tiles: u32,
}

const _: () = assert!(size_of::<Job>() == 40);

/// Buffers to copy in one launch.
#[derive(Default)]
pub struct Copies {
    jobs: Vec<Job>,
    blocks: usize,
}

impl Copies {
    /// Adds the `len` bytes at `from`.
    pub fn add(&mut self, from: u64, to: u64, len: usize) {
        self.add_found(from, to, len, 0);
    }

    /// Adds a buffer of `capacity` bytes, of which the word at `found_len` will say how many count.
    pub fn add_found(&mut self, from: u64, to: u64, capacity: usize, found_len: u64) {
        let tiles = capacity.div_ceil(BYTES_A_BLOCK).clamp(1, MOST_BLOCKS);
        self.jobs.push(Job {
            from,
            to,
            found_len,
            len: capacity as u64,
            first_tile: self.blocks as u32,
            tiles: tiles as u32,
        });
        self.blocks += tiles;
    }

    /// Copies them all.
    pub fn launch(self, queue: &mut Queue) -> Result<()> {
        queue.timed_bytes = self.jobs.iter().map(|job| job.len as usize).sum();
        queue.run(KERNEL, &self.jobs, self.blocks)
    }
}
