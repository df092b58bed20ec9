//! Launches `kernels/plain.cu`.

use super::{PageTable, module};
use crate::Result;
use crate::decode::gpu::queue::Queue;

const KERNEL: &str = "plain_offsets";
module!("plain": KERNEL);

/// Finds the values in pages of `PLAIN` byte arrays.
pub fn launch(queue: &mut Queue, table: PageTable) -> Result<()> {
    table.run(queue, KERNEL, table.pages.len())
}
