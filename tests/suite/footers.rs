//! Our footer reader against arrow-rs's, on generated footers and on seeded mutations of them.

use arrow::array::Array;
use bytes::Bytes;
use datafusion_hybrid_scan::FileMetadata;
use fastrand::Rng;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};

use crate::differential::{data, files, setting};

fn file(rng: &mut Rng) -> Vec<u8> {
    let batch = data::table(rng, 40);
    let (batch, keys) = files::sorted(rng, &batch);
    files::write(rng, &batch, &keys).0
}

/// Everything of the row groups that both readers keep.
fn kept(footer: &ParquetMetaData) -> Vec<String> {
    let mut all = Vec::new();
    for group in footer.row_groups() {
        all.push(format!(
            "{:?}",
            (group.num_rows(), group.total_byte_size(), group.sorting_columns())
        ));
        for chunk in group.columns() {
            let pages =
                (chunk.dictionary_page_offset(), chunk.data_page_offset(), chunk.num_values());
            let sizes =
                (chunk.compressed_size(), chunk.uncompressed_size(), chunk.compression_codec());
            let encodings = (chunk.encodings_mask(), chunk.page_encoding_stats_mask());
            let offsets = [
                chunk.bloom_filter_offset(),
                chunk.column_index_offset(),
                chunk.offset_index_offset(),
            ];
            let lens = [
                chunk.bloom_filter_length(),
                chunk.column_index_length(),
                chunk.offset_index_length(),
            ];
            all.push(format!("{:?}", (pages, sizes, encodings, offsets, lens, chunk.statistics())));
        }
    }
    all
}

#[test]
fn footers_and_their_bounds_read_as_in_arrow_rs() {
    let mut bounds = 0;
    for seed in 0..150 {
        let bytes = Bytes::from(file(&mut Rng::with_seed(seed)));
        let theirs = ParquetMetaDataReader::new().parse_and_finish(&bytes).unwrap();
        let ours = FileMetadata::from_footer("a", bytes).unwrap();
        assert_eq!(ours.parquet().file_metadata(), theirs.file_metadata(), "seed {seed}");
        assert_eq!(kept(ours.parquet()), kept(&theirs), "seed {seed}");
        for (leaf, own) in ours.statistics().unwrap().iter().enumerate() {
            let field = arrow::datatypes::Field::new("", own.min.data_type().clone(), true);
            let leaves = theirs.file_metadata().schema_descr();
            let converter = StatisticsConverter::from_column_index(leaf, &field, leaves).unwrap();
            let expected = [
                converter.row_group_mins(theirs.row_groups()),
                converter.row_group_maxes(theirs.row_groups()),
            ];
            for (actual, expected) in
                [&own.min, &own.max].into_iter().zip(expected.map(Result::unwrap))
            {
                // Ours is null where a bound cannot be trusted.
                for group in (0..actual.len())
                    .filter(|&group| actual.is_valid(group) && expected.is_valid(group))
                {
                    assert_eq!(
                        &actual.slice(group, 1),
                        &expected.slice(group, 1),
                        "seed {seed}, {}",
                        own.column
                    );
                    bounds += 1;
                }
            }
        }
    }
    assert!(bounds > 2000, "{bounds}");
}

#[test]
fn a_damaged_footer_is_read_or_refused() {
    let (mut read, mut refused) = (0, 0);
    for seed in 0..setting("FOOTERS", 40) as u64 {
        let rng = &mut Rng::with_seed(seed);
        let sound = file(rng);
        let len = FileMetadata::footer_len("a", &sound).unwrap() as usize;
        for _ in 0..100 {
            let mut footer = sound[sound.len() - len..].to_vec();
            for _ in 0..rng.u8(1..4) {
                let at = rng.usize(..len - 8);
                footer[at] = data::pick(
                    rng,
                    &[0, 0xff, footer[at] ^ 1 << (at % 8), footer[at].wrapping_add(1)],
                );
            }
            match FileMetadata::from_footer("damaged.parquet", footer.into()) {
                Ok(metadata) => {
                    assert_eq!(metadata.parquet().num_row_groups(), metadata.num_row_groups());
                    read += usize::from(metadata.describe_chunks().is_ok());
                }
                Err(error) => {
                    assert!(error.to_string().contains("damaged.parquet"), "{error}");
                    refused += 1;
                }
            }
        }
    }
    assert!(read > 100 && refused > 100, "{read} read, {refused} refused");
}
