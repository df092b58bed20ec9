//! Launches `kernels/bytes.cu`.

use super::gather::Outputs;
use super::module;
use crate::Result;
use crate::decode::gpu::queue::Queue;

const KERNEL: &str = "bytes_copy";
module!("bytes": KERNEL);

/// Copies and checks the strings of outputs whose lengths have been summed.
pub fn launch(queue: &mut Queue, strings: &Outputs) -> Result<()> {
    strings.run_tiles(queue, KERNEL)
}
