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
//! # std::fs::write(&path, datafusion_hybrid_scan::doc_file())?;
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
//! | change settings | [`HybridScanOptions`], [`set_gpu_memory_limit`] |

#[doc(hidden)]
pub mod decode;
mod error;
mod filter;
mod metadata;
mod prune;
mod scan;
mod stores;
mod table;

pub use datafusion::{self, arrow, object_store, parquet};
pub use decode::gpu::{
    ARROW_DEVICE_CUDA, ArrowArray, ArrowDeviceArray, set_gpu_memory_limit, set_pinned_result_limit,
};
pub use error::{Error, Result};
pub use metadata::{ChunkStatistics, FileMetadata};
pub use scan::reader::{
    BlockingReader, Buffers, ChunkLimits, Chunks, Columns, DecodeTask, DeviceBatch, FileReader,
    HybridScanReader, ReadOptions, Rows,
};
pub use scan::{Device, GpuList, HybridScanOptions};
pub use stores::{CloudStores, redact};
#[cfg(feature = "proto")]
pub use table::HybridScanCodec;
pub use table::{
    HybridScanExec, HybridScanExt, HybridTable, parse_location, register_metadata_functions,
};

/// The file that the examples in the documentation read: `id` from 0 to 999, and `name`, which is
/// `name-` and `id % 10`, in four row groups of five pages, with bloom filters.
#[doc(hidden)]
pub fn doc_file() -> bytes::Bytes {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};

    let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(0..1000));
    let names = StringArray::from_iter_values((0..1000).map(|id| format!("name-{}", id % 10)));
    let batch = RecordBatch::try_from_iter([("id", ids), ("name", Arc::new(names))]).unwrap();
    let properties = parquet::file::properties::WriterProperties::builder()
        .set_max_row_group_row_count(Some(250))
        .set_data_page_row_count_limit(50)
        .set_write_batch_size(50)
        .set_bloom_filter_enabled(true);
    let mut writer =
        parquet::arrow::ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build()))
            .unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap().into()
}
