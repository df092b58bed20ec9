//! The file that the examples read.

use std::error::Error;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion_hybrid_scan::arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use datafusion_hybrid_scan::parquet::arrow::ArrowWriter;
use datafusion_hybrid_scan::parquet::basic::Compression;
use datafusion_hybrid_scan::parquet::file::properties::WriterProperties;

pub type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// Writes 100,000 orders, sorted by `id`, with a `city` and a price in `cents`.
pub fn write_orders(folder: &Path) -> Result<PathBuf> {
    let (ids, cities) = (0..100_000, ["Accra", "Lima", "Oslo", "Pune", "Seoul"]);
    let city = StringArray::from_iter_values(ids.clone().map(|id| cities[id as usize % 5]));
    let cents = Int64Array::from_iter_values(ids.clone().map(|id| id * 7919 % 50_021));
    let batch = RecordBatch::try_from_iter([
        ("id", Arc::new(Int64Array::from_iter_values(ids)) as ArrayRef),
        ("city", Arc::new(city)),
        ("cents", Arc::new(cents)),
    ])?;
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_max_row_group_row_count(Some(25_000))
        .set_data_page_row_count_limit(2048)
        .set_column_dictionary_enabled("id".into(), false)
        .set_column_dictionary_enabled("cents".into(), false);
    let path = folder.join("orders.parquet");
    let mut writer =
        ArrowWriter::try_new(File::create(&path)?, batch.schema(), Some(properties.build()))?;
    writer.write(&batch)?;
    writer.close()?;
    Ok(path)
}
