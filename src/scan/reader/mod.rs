//! Reading one file without SQL: step by step, or by row position.

mod explain;
mod file;
mod materialize;
mod options;
mod rows;
mod steps;

pub(crate) use explain::stage_table;
pub use file::{BlockingReader, DecodeTask, FileReader};
pub use materialize::{ChunkLimits, Chunks, DeviceBatch};
pub use options::ReadOptions;
pub use rows::Rows;
pub use steps::{Buffers, Columns, HybridScanReader};
