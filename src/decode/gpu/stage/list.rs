//! Launches `kernels/list.cu`.

use bytemuck::{Pod, Zeroable};

use super::gather::TILE;
use super::{blocks_for, module};
use crate::Result;
use crate::decode::gpu::queue::Queue;

const PAGES: &str = "list_pages";
const SPANS: &str = "list_spans";
const SUMS: &str = "list_sums";
const LEVELS: &str = "list_levels";
module!("list": PAGES, SPANS, SUMS, LEVELS);

/// The size of `Span` in `kernels/list.cu`.
pub const SPAN_BYTES: usize = 12;

/// The twin of `List` in `kernels/list.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct List {
    pub levels: u64,
    pub shared_rows: u64,
    pub own_rows: u64,
    pub entries_before: u64,
    pub rows: u64,
    pub spans: u64,
    pub sums: u64,
    pub summary: u64,
    pub positions: u64,
    pub planes: u64,
    pub validity: u64,
    pub offsets: u64,
    pub first_tile: u32,
    pub first_row: u32,
    pub count: u32,
    pub page_count: u32,
    pub depth: u8,
    pub max_level: u8,
    pub element_level: u8,
    pub unused: [u8; 5],
}

const _: () = assert!(size_of::<List>() == 120);

/// Uploads lists, with tiles for so many items each. Returns their address and their blocks.
fn put(queue: &mut Queue, lists: impl Iterator<Item = (List, usize)>) -> Result<(u64, usize)> {
    let (mut numbered, mut tiles) = (Vec::new(), 0);
    for (list, items) in lists {
        numbered.push(List { first_tile: tiles as u32, ..list });
        tiles += items.div_ceil(TILE);
    }
    Ok((queue.put(&numbered)?, blocks_for(tiles)))
}

/// Finds the levels of the selected rows, and the positions of their entries. Each list comes with
/// the number of levels in all its pages.
pub fn launch(queue: &mut Queue, lists: &[(List, usize)]) -> Result<()> {
    let count = lists.len();
    if count == 0 {
        return Ok(());
    }
    let (by_row, row_blocks) = put(queue, lists.iter().map(|&(own, _)| (own, own.count as usize)))?;
    let (by_level, level_blocks) = put(queue, lists.iter().copied())?;
    queue.run_at(PAGES, by_row, count, count)?;
    queue.run_at(SPANS, by_row, count, row_blocks)?;
    queue.run_at(SUMS, by_row, count, count)?;
    queue.run_at(LEVELS, by_level, count, level_blocks)
}
