//! Launches `kernels/download.cu`.

use bytemuck::{Pod, Zeroable};

use super::module;
use crate::Result;
use crate::decode::gpu::queue::{Landing, Queue};

const KERNEL: &str = "download_used";
module!("download": KERNEL);

/// The kernel copies whole units of this many bytes.
pub const UNIT: usize = 16;
const BYTES_A_BLOCK: usize = 64 << 10;
/// Enough to fill the bus. More would only keep other streams' kernels waiting.
const MOST_BLOCKS: usize = 32;

/// The twin of `Download` in `kernels/download.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Download {
    from: u64,
    to: u64,
    len: u64,
    first_tile: u32,
    tiles: u32,
}

const _: () = assert!(size_of::<Download>() == 32);

/// Buffers whose lengths only the device knows, or that are too short to be worth a copy each.
#[derive(Default)]
pub struct Downloads {
    jobs: Vec<Download>,
    blocks: usize,
    bytes: usize,
}

impl Downloads {
    /// Adds the buffer of `capacity` bytes at `from`, of which the word at `len` says how many count.
    pub fn add(
        &mut self,
        queue: &mut Queue,
        from: u64,
        capacity: usize,
        len: u64,
    ) -> Result<Landing> {
        let landing = queue.landing(capacity)?;
        let tiles = capacity.div_ceil(BYTES_A_BLOCK).clamp(1, MOST_BLOCKS);
        self.jobs.push(Download {
            from,
            to: landing.address,
            len,
            first_tile: self.blocks as u32,
            tiles: tiles as u32,
        });
        self.blocks += tiles;
        self.bytes += capacity;
        Ok(landing)
    }

    /// Copies them all.
    pub fn launch(self, queue: &mut Queue) -> Result<()> {
        queue.timed_bytes = self.bytes;
        queue.run(KERNEL, &self.jobs, self.blocks)
    }
}
