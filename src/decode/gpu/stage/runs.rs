//! Launches `kernels/runs.cu`.

use super::{PageTable, blocks_for, module};
use crate::Result;
use crate::decode::gpu::queue::Queue;

const KERNEL: &str = "runs_index";
module!("runs": KERNEL);

/// Finds and indexes the pages' streams of runs.
pub fn launch(queue: &mut Queue, table: PageTable) -> Result<()> {
    table.run(queue, KERNEL, blocks_for(table.pages.len()))
}
