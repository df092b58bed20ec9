//! Launches `kernels/gather.cu`.

use bytemuck::{Pod, Zeroable};

use super::{DeviceColumn, blocks_for, bytes, module};
use crate::Result;
use crate::decode::gpu::queue::Queue;

const ROWS: &str = "gather_rows";
const SUMS: &str = "gather_sums";
module!("gather": ROWS, SUMS);

/// Rows that one warp takes.
pub const TILE: usize = 256;
/// Marks a length that is a dictionary code instead.
pub const IS_CODE: u32 = 1 << 31;

/// What is written for each row. The twin of `Form` in `kernels/output.cuh`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// The Arrow value.
    Values,
    /// The dictionary code, in as few bytes as hold it.
    Codes,
    /// The length of the string.
    Lengths,
    /// The same, but on a page of codes the code with [`IS_CODE`].
    LengthsOrCodes,
}

/// The twin of `Summary` in `kernels/output.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Summary {
    pub values_len: u64,
    pub validity_len: u64,
    pub contents_len: u64,
    pub total: u64,
    pub levels: u32,
    pub entries: u32,
}

const _: () = assert!(size_of::<Summary>() == 40);

/// The twin of `Output` in `kernels/output.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Output {
    pub column: DeviceColumn,
    pub rows: u64,
    pub summary: u64,
    pub parent: u64,
    pub values: u64,
    pub validity: u64,
    pub sums: u64,
    pub contents: u64,
    pub offsets: u64,
    pub capacity: u64,
    pub first_tile: u32,
    pub first_row: u32,
    pub count: u32,
    pub width: u32,
    pub form: u8,
    pub unused: [u8; 7],
}

const _: () = assert!(size_of::<Output>() == 136);

/// Outputs on the device, with their tiles numbered.
pub struct Outputs {
    address: u64,
    count: usize,
    tiles: usize,
}

impl Outputs {
    fn put(queue: &mut Queue, mut outputs: Vec<Output>) -> Result<Self> {
        let mut tiles = 0;
        for output in &mut outputs {
            output.first_tile = tiles as u32;
            tiles += (output.count as usize).div_ceil(TILE);
        }
        Ok(Self { address: queue.put(&outputs)?, count: outputs.len(), tiles })
    }

    /// Runs a kernel that has a block for each output.
    fn run_each(&self, queue: &mut Queue, kernel: &'static str) -> Result<()> {
        queue.run_at(kernel, self.address, self.count, self.count)
    }

    /// Runs a kernel that has a warp for each tile.
    pub(super) fn run_tiles(&self, queue: &mut Queue, kernel: &'static str) -> Result<()> {
        queue.run_at(kernel, self.address, self.count, blocks_for(self.tiles))
    }
}

/// Decodes the selected rows of flat columns, and the entries of leaves in lists.
pub fn launch(queue: &mut Queue, mut outputs: Vec<Output>) -> Result<()> {
    // With the strings first, their tiles have the same numbers in both tables.
    outputs.sort_by_key(|output| output.sums == 0);
    let count = outputs.partition_point(|output| output.sums != 0);
    let tiles = outputs[..count].iter().map(|output| (output.count as usize).div_ceil(TILE)).sum();
    let all = Outputs::put(queue, outputs)?;
    let strings = Outputs { count, tiles, ..all };
    all.run_tiles(queue, ROWS)?;
    strings.run_each(queue, SUMS)?;
    bytes::launch(queue, &strings)
}
