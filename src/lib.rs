//! A [DataFusion](datafusion) table provider that filters Parquet before it decodes it.
//!
//! Predicates prune row groups and pages. The filter columns are then decoded to a row mask, and
//! only the rows that survive are decoded from the other columns, by CUDA kernels or, with no
//! GPU, by a vectorized CPU decoder.
//!
//! ```
//! use datafusion_hybrid_scan::HybridScanExt;
//! use datafusion_hybrid_scan::datafusion::prelude::*;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("events.parquet").display().to_string();
//! # std::fs::write(&path, datafusion_hybrid_scan::internals::doc_file())?;
//! let ctx = SessionContext::new();
//! ctx.enable_hybrid_scan();
//! ctx.register_parquet("events", &path, ParquetReadOptions::default()).await?;
//! let rows = ctx.sql("SELECT name FROM events WHERE id < 3").await?.count().await?;
//! assert_eq!(rows, 3);
//! # Ok(())
//! # }
//! ```
//!
//! | To | use |
//! |---|---|
//! | query in SQL | [`HybridScanExt`], [`HybridTable`], [`HybridScanExec`] |
//! | do your own I/O and scheduling | [`HybridScanReader`] |
//! | read rows by position | [`FileReader`] |
//! | look at metadata | [`FileMetadata`], [`register_metadata_functions`] |
//! | check and time a GPU | [`diagnostics`] |
//! | change settings | [`HybridScanOptions`], [`set_gpu_memory_limit`] |

mod aggregate;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod decode;
#[cfg(feature = "delta")]
mod delta;
mod depth;
pub mod diagnostics;
mod error;
mod files;
mod filter;
mod formula;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
mod io;
mod metadata;
mod optimizer;
mod prune;
mod reader;
mod scan;
mod statement;
mod stores;
mod table;
mod task;
mod variant;
mod zones;

pub use datafusion::{self, arrow, object_store, parquet};
pub use decode::gpu::{
    ARROW_DEVICE_CUDA, ArrowArray, ArrowArrayFields, ArrowDeviceArray, set_gpu_memory_limit,
    set_pinned_result_limit, stop_gpu_work,
};
pub use depth::{MAX_EXPRESSION_DEPTH, STACK_BYTES, limit_depth, limit_statement_depth};
pub use error::{Error, Result};
pub use files::{DeletedRows, parse_location};
pub use metadata::{ChunkStatistics, FileMetadata, STORED_NAMES_KEY};
pub use reader::{
    BlockingReader, Buffers, ChunkLimits, Chunks, Columns, DecodeTask, DeviceBatch, DeviceBatches,
    FileReader, HybridScanReader, ReadOptions, Rows,
};
pub use scan::{Device, GpuList, HybridScanOptions, ReadAhead};
pub use statement::parse_statement;
pub use stores::{CloudStores, GivenFile, redact, register_given_files, register_signed_urls};
#[cfg(feature = "proto")]
pub use table::HybridScanCodec;
pub use table::{
    HybridScanExec, HybridScanExt, HybridTable, NarrowWideTables, PrunedScan, RowGroupPart,
    Shuffle, enable_file_tables, register_metadata_functions,
};
pub use zones::{with_a_time_zone, with_time_zone_rules};
