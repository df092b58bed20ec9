//! Reading one file without SQL: step by step, or by row position.

mod explain;
mod file;
mod materialize;
mod on_device;
mod options;
mod rows;
mod steps;

pub(crate) use explain::stage_table;
pub use file::{BlockingReader, DecodeTask, FileReader};
pub use materialize::{ChunkLimits, Chunks};
pub use on_device::{DeviceBatch, DeviceBatches};
pub use options::ReadOptions;
pub use rows::Rows;
pub(crate) use rows::shuffle;
pub use steps::{Buffers, Columns, HybridScanReader};

/// Runs `future` on this thread. If that is in a tokio task whose budget has run out, tokio would
/// leave the wake-up to the scheduler that this blocks, so the budget is lifted.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    futures::executor::block_on(tokio::task::coop::unconstrained(future))
}
