//! Generated column chunks, in memory and ready for a decoder.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringViewArray};
use arrow::buffer::BooleanBuffer;
use bytes::Bytes;
use datafusion_hybrid_scan::internals::decode::{Chunk, Column, FileId, Origin, RowMask, Slice};
use fastrand::Rng;
use parquet::arrow::ArrowWriter;
use parquet::basic::Encoding;
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::properties::WriterProperties;

/// Rows of a chunk. A build with debug assertions only checks that the benchmarks run.
pub const ROWS: usize = if cfg!(debug_assertions) { 1 << 14 } else { 1 << 20 };

/// Uniform integers below `limit`.
pub fn integers(limit: i64) -> ArrayRef {
    let mut rng = Rng::with_seed(1);
    Arc::new(Int64Array::from_iter_values((0..ROWS).map(|_| rng.i64(0..limit))))
}

/// The same, with one in five null.
pub fn nullable_integers(limit: i64) -> ArrayRef {
    let mut rng = Rng::with_seed(2);
    Arc::new(Int64Array::from_iter((0..ROWS).map(|_| (rng.u8(..5) > 0).then(|| rng.i64(0..limit)))))
}

pub fn floats() -> ArrayRef {
    let mut rng = Rng::with_seed(3);
    Arc::new(Float64Array::from_iter_values((0..ROWS).map(|_| rng.f64())))
}

/// Five words of a small vocabulary.
pub fn sentence(rng: &mut Rng) -> String {
    const WORDS: &str = "pending special final quick bold idle even ironic silent regular \
        requests deposits accounts packages ideas foxes sleep wake nag haggle above among along";
    let words = Vec::from_iter(WORDS.split(' '));
    [(); 5].map(|()| words[rng.usize(..words.len())]).join(" ")
}

pub fn sentences() -> ArrayRef {
    let mut rng = Rng::with_seed(4);
    Arc::new(StringViewArray::from_iter_values((0..ROWS).map(|_| sentence(&mut rng))))
}

/// Random rows, one in `one_in`.
pub fn mask(one_in: u32) -> RowMask {
    let mut rng = Rng::with_seed(5);
    RowMask::from_bitmap(&BooleanBuffer::collect_bool(ROWS, |_| rng.u32(..one_in) == 0))
}

/// `values` in uncompressed pages, so that only the encoding is timed.
pub fn chunk(values: ArrayRef, encoding: Encoding) -> Chunk {
    let properties = WriterProperties::builder().set_max_row_group_row_count(Some(ROWS));
    let properties = match encoding {
        Encoding::RLE_DICTIONARY => properties,
        _ => properties.set_dictionary_enabled(false).set_encoding(encoding),
    };
    let data_type = values.data_type().clone();
    let batch = RecordBatch::try_from_iter([("x", values)]).unwrap();
    let mut writer =
        ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(&batch).unwrap();
    let file = Bytes::from(writer.into_inner().unwrap());

    let footer = ParquetMetaDataReader::new().parse_and_finish(&file).unwrap();
    let stored = footer.row_group(0).column(0);
    let column = Column::new(stored.column_descr(), &data_type).unwrap();
    let id = Arc::new(FileId { name: "generated".into(), version: None });
    let origin = Origin { file: id, row_group: 0, leaf: stored.column_descr_ptr() };
    Chunk::from_file(Arc::new(column), origin, stored, ROWS as u32, &file).unwrap()
}

pub fn slice(chunk: Chunk, one_in: u32) -> Slice {
    Slice { first_row: 0, mask: mask(one_in), chunks: vec![chunk] }
}
