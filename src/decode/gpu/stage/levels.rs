//! Launches `kernels/levels.cu`.

use super::{PageTable, module};
use crate::Result;
use crate::decode::gpu::queue::Queue;

const KERNEL: &str = "levels_rank";
module!("levels": KERNEL);

/// Turns the pages' levels into ranked bitmaps.
pub fn launch(queue: &mut Queue, table: PageTable) -> Result<()> {
    if table.pages.iter().all(|page| page.valid == 0) {
        return Ok(());
    }
    table.run(queue, KERNEL, table.pages.len())
}
