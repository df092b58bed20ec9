//! Launches `kernels/delta.cu`.

use super::{PageTable, module};
use crate::Result;
use crate::decode::gpu::queue::Queue;

const KERNEL: &str = "delta_decode";
module!("delta": KERNEL);

/// Decodes or indexes pages of the three `DELTA` encodings.
pub fn launch(queue: &mut Queue, table: PageTable) -> Result<()> {
    table.run(queue, KERNEL, table.pages.len())
}
