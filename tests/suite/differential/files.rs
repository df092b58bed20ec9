//! Writes a table as Parquet, with random settings.

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::{SortColumn, SortOptions, lexsort_to_indices, take_record_batch};
use fastrand::Rng;
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::{Compression, Encoding, Type};
use parquet::file::metadata::SortingColumn;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterVersion};

use super::data::pick;

/// The same rows sorted by one or two leaves outside any list, and the keys that say so.
pub fn sorted(rng: &mut Rng, batch: &RecordBatch) -> (RecordBatch, Vec<SortingColumn>) {
    let schema = ArrowSchemaConverter::new().convert(&batch.schema()).unwrap();
    let leaves = (schema.columns().iter().enumerate()).filter_map(|(index, leaf)| {
        let (name, inner) = leaf.path().parts().split_first()?;
        let values =
            inner.iter().try_fold(batch.column_by_name(name)?.clone(), |outer, name| {
                let (outer, inner) =
                    (outer.as_struct_opt()?, outer.as_struct_opt()?.column_by_name(name)?);
                arrow::compute::nullif(inner, &arrow::compute::is_null(outer).ok()?).ok()
            })?;
        // Parquet does not say where a NaN sorts.
        let data_type = leaf.physical_type();
        let is_ordered =
            !matches!(data_type, Type::FLOAT | Type::DOUBLE | Type::FIXED_LEN_BYTE_ARRAY);
        (is_ordered && !values.data_type().is_null()).then_some((index, values))
    });
    let mut leaves = Vec::from_iter(leaves);
    rng.shuffle(&mut leaves);
    if rng.bool() {
        // A struct's field comes first, if there is one.
        leaves.sort_by_key(|(index, _)| schema.column(*index).path().parts().len() == 1);
    }
    let key = |(index, values): (usize, _)| {
        let SortOptions { descending, nulls_first } =
            SortOptions::new(rng.u8(..4) == 0, rng.u8(..4) == 0);
        let options = Some(SortOptions { descending, nulls_first });
        (
            SortColumn { values, options },
            SortingColumn { column_idx: index as i32, descending, nulls_first },
        )
    };
    let (columns, keys): (Vec<_>, Vec<_>) = leaves.into_iter().take(2).map(key).unzip();
    (take_record_batch(batch, &lexsort_to_indices(&columns, None).unwrap()).unwrap(), keys)
}

/// A file that holds `batch`, and a description of how it was written. It declares the order `keys`.
pub fn write(rng: &mut Rng, batch: &RecordBatch, keys: &[SortingColumn]) -> (Vec<u8>, String) {
    let rows = batch.num_rows();
    let version = pick(rng, &[WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0]);
    let group_rows = rows / pick(rng, &[1, 1, 2, 3, 7]) + 1;
    let page_rows = pick(rng, &[1, 7, 33, 64, 200, 1000, 20_000]).max(rows / 60);
    let statistics = match rng.u8(..6) {
        0 => EnabledStatistics::None,
        1 => EnabledStatistics::Chunk,
        _ => EnabledStatistics::Page,
    };
    let truncate = pick(rng, &[None, Some(1), Some(3), Some(64)]);
    let (no_offsets, bloom) = (rng.u8(..3) == 0, rng.u8(..3) == 0);
    let mut description = format!(
        "{rows} rows, {version:?}, groups of {group_rows}, pages of {page_rows}, statistics \
         {statistics:?} cut to {truncate:?}, no offset index {no_offsets}, bloom {bloom}, \
         sorted by {keys:?}"
    );
    let mut properties = WriterProperties::builder()
        .set_writer_version(version)
        .set_sorting_columns((!keys.is_empty()).then(|| keys.to_vec()))
        .set_max_row_group_row_count(Some(group_rows))
        .set_data_page_row_count_limit(page_rows)
        .set_write_batch_size(page_rows.min(97))
        .set_statistics_enabled(statistics)
        .set_statistics_truncate_length(truncate)
        .set_column_index_truncate_length(truncate)
        .set_write_page_header_statistics(rng.bool())
        .set_offset_index_disabled(no_offsets);
    if bloom {
        properties = properties.set_bloom_filter_enabled(true).set_bloom_filter_max_ndv(2000);
    }
    for leaf in ArrowSchemaConverter::new().convert(&batch.schema()).unwrap().columns() {
        let path = || leaf.path().clone();
        let (encoding, codec) = (encoding(rng, leaf.physical_type()), codec(rng));
        let dictionary = pick(rng, &[0, 0, 100, 1 << 20, 1 << 20]);
        let page_bytes = pick(rng, &[rows + 200, 1 << 20, 1 << 20]);
        description += &format!(
            "\n  {}: {encoding}, {codec}, dictionary of {dictionary} B, pages of {page_bytes} B",
            path()
        );
        properties = properties
            .set_column_encoding(path(), encoding)
            .set_column_compression(path(), codec)
            .set_column_dictionary_enabled(path(), dictionary > 0)
            .set_column_dictionary_page_size_limit(path(), dictionary)
            .set_column_data_page_size_limit(path(), page_bytes);
    }
    let properties = Some(properties.build());
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), properties).unwrap();
    writer.write(batch).unwrap();
    (writer.into_inner().unwrap(), description)
}

fn encoding(rng: &mut Rng, physical: Type) -> Encoding {
    use Encoding::*;
    let options: &[_] = match physical {
        Type::BOOLEAN => &[PLAIN, RLE],
        Type::INT32 | Type::INT64 => &[PLAIN, PLAIN, DELTA_BINARY_PACKED, BYTE_STREAM_SPLIT],
        Type::BYTE_ARRAY => &[PLAIN, PLAIN, DELTA_LENGTH_BYTE_ARRAY, DELTA_BYTE_ARRAY],
        Type::FIXED_LEN_BYTE_ARRAY => &[PLAIN, PLAIN, DELTA_BYTE_ARRAY, BYTE_STREAM_SPLIT],
        _ => &[PLAIN, BYTE_STREAM_SPLIT],
    };
    pick(rng, options)
}

fn codec(rng: &mut Rng) -> Compression {
    match rng.u8(..14) {
        0..=2 => Compression::UNCOMPRESSED,
        3..=7 => Compression::SNAPPY,
        8 | 9 => Compression::ZSTD(Default::default()),
        10 => Compression::LZ4_RAW,
        11 => Compression::LZ4,
        12 => Compression::GZIP(Default::default()),
        _ => Compression::BROTLI(Default::default()),
    }
}
