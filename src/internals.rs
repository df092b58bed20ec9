//! What this repository's own tests, benchmarks and documentation examples need.
//! None of it is a stable interface.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};

/// The decoders.
pub mod decode {
    pub use crate::decode::*;
}

/// The file that the examples in the documentation read: `id` from 0 to 999, and `name`, which is
/// `name-` and `id % 10`, in four row groups of five pages, with bloom filters.
pub fn doc_file() -> bytes::Bytes {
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
