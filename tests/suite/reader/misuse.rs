//! Each wrong argument has an error of its own type.

use std::sync::Arc;

use arrow::buffer::BooleanBuffer;
use arrow::error::ArrowError;
use bytes::Bytes;
use datafusion_hybrid_scan::*;
use futures::StreamExt;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;

use super::{bring, open, part, sample, steps};

macro_rules! fails {
    ($result:expr, $pattern:pat) => {
        let outcome = $result.map(drop);
        assert!(matches!(outcome, Err($pattern)), "{outcome:?}");
    };
}

fn filtered(file: &Bytes) -> HybridScanReader {
    steps(file, true, ReadOptions::new().with_sql_filter("id = 300 AND s = 'name-0'"))
}

#[test]
fn wrong_buffers() {
    let file = sample();
    let (reader, none) = (filtered(&file), Buffers::default());
    fails!(Buffers::try_new(&[0..4, 4..8], [file.slice(..4)]), Error::Length { actual: 1, .. });
    fails!(
        Buffers::try_new(&[0..4, 4..9], [0, 0].map(|_| file.slice(..4))),
        Error::Length { expected: 5, .. }
    );
    fails!(reader.filter_row_groups_with_bloom_filters(&[1], &none), Error::MissingBytes { .. });
    fails!(reader.filter_row_groups_with_dictionary_pages(&[1], &none), Error::MissingBytes { .. });

    let all = reader.all_true_row_mask(&[1]).unwrap();
    let (ranges, mut mask) =
        (reader.column_chunk_ranges(Columns::Filter, &[1]).unwrap(), all.clone());
    let filter = bring(&file, Ok(ranges.clone()));
    fails!(reader.materialize_payload_columns(&[1], &filter, &all), Error::MissingBytes { .. });
    fails!(reader.materialize_filter_columns(&[1], &none, &mut mask), Error::MissingBytes { .. });
    assert_eq!(mask, all, "a step that fails leaves the mask alone");
    let junk = ranges.iter().map(|range| vec![0xff; part(&file, range).len()].into());
    let junk = Buffers::try_new(&ranges, junk).unwrap();
    fails!(reader.apply_filter(&[1], &junk, &mut mask), Error::Chunk { row_group: 1, .. });

    let (groups, limits) = (reader.all_row_groups(), ChunkLimits::default());
    let all = reader.all_true_row_mask(&groups).unwrap();
    let mut chunks =
        reader.materialize_chunks(Columns::Payload, &groups, &none, &all, limits).unwrap();
    fails!(chunks.next().unwrap(), Error::MissingBytes { .. });
    assert!(chunks.next().is_none());
}

#[test]
fn wrong_footers_and_indexes() {
    let file = sample();
    fails!(FileMetadata::from_footer("a", file.slice(..100)), Error::File { .. });
    fails!(FileMetadata::from_footer("a", file.slice(file.len() - 9..)), Error::Length { .. });
    let metadata = FileMetadata::from_footer("a", file.clone()).unwrap();
    fails!(metadata.setup_page_index(&file.slice(..10)), Error::Length { actual: 10, .. });
}

#[test]
fn masks_of_the_wrong_length() {
    let file = sample();
    let (reader, buffers) = (filtered(&file), Buffers::from_file(file.clone()));
    for len in [0, 249, 251] {
        let (mut mask, limits) = (BooleanBuffer::new_set(len), ChunkLimits::default());
        let outcomes = [
            reader.page_ranges(Columns::All, &[0], &mask).map(drop),
            reader.apply_filter(&[0], &buffers, &mut mask),
            reader.materialize_filter_columns(&[0], &buffers, &mut mask).map(drop),
            reader.materialize_payload_columns(&[0], &buffers, &mask).map(drop),
            reader.materialize_chunks(Columns::All, &[0], &buffers, &mask, limits).map(drop),
            reader.materialize_on_device(Columns::All, &[0], &buffers, &mut mask).map(drop),
        ];
        for outcome in outcomes {
            fails!(outcome, Error::Length { expected: 250, .. });
        }
    }
}

#[test]
fn row_groups_out_of_range() {
    let file = sample();
    let (reader, buffers, groups) = (filtered(&file), Buffers::from_file(file.clone()), [0, 4]);
    let outcomes = [
        reader.total_rows(&groups).map(drop),
        reader.filter_row_groups_with_byte_range(&groups, 0..9).map(drop),
        reader.filter_row_groups_with_stats(&groups).map(drop),
        reader.bloom_filter_ranges(&groups).map(drop),
        reader.filter_row_groups_with_bloom_filters(&groups, &buffers).map(drop),
        reader.dictionary_page_ranges(&groups).map(drop),
        reader.filter_row_groups_with_dictionary_pages(&groups, &buffers).map(drop),
        reader.all_true_row_mask(&groups).map(drop),
        reader.row_mask_with_page_index_stats(&groups).map(drop),
        reader.column_chunk_ranges(Columns::All, &groups).map(drop),
        reader.row_group_passes(&groups, 1).map(drop),
        reader.materialize_all_columns(&groups, &buffers).map(drop),
    ];
    for outcome in outcomes {
        fails!(outcome, Error::OutOfRange { index: 4, len: 4, .. });
    }
}

#[test]
fn wrong_options() {
    let reader = open(&sample(), ReadOptions::new());
    fails!(reader.with_options(|all| all.with_columns(["x"])), Error::InvalidArgument(_));
    fails!(reader.with_options(|all| all.with_batch_size(0)), Error::InvalidArgument(_));
    fails!(reader.with_options(|all| all.with_sql_filter("id + 1")), Error::InvalidArgument(_));
    for filter in ["x = 1", "id <", "id < 3; SELECT 1", "sum(id) > 1", "id IN (SELECT 1)"] {
        fails!(reader.with_options(|all| all.with_sql_filter(filter)), Error::DataFusion(_));
    }
}

#[tokio::test]
async fn wrong_rows_and_probes() {
    let reader = open(&sample(), ReadOptions::new());
    fails!(reader.tasks(Rows::Indices(vec![3, 1000])).await, Error::OutOfRange { index: 1000, .. });
    fails!(
        reader.tasks(Rows::Ranges(vec![0..1, 9..1001])).await,
        Error::OutOfRange { len: 1000, .. }
    );
    let backwards = std::ops::Range { start: 5, end: 4 };
    fails!(reader.tasks(Rows::Ranges(vec![backwards])).await, Error::InvalidArgument(_));
    fails!(reader.probe_bloom_filters("x", 1.into()).await, Error::InvalidArgument(_));
    fails!(reader.probe_bloom_filters("id", 1.5.into()).await, Error::InvalidArgument(_));
    fails!(reader.probe_bloom_filters("id", "one".into()).await, Error::InvalidArgument(_));

    let Some(Err(ArrowError::ExternalError(error))) =
        reader.blocking(Rows::Indices(vec![u64::MAX])).next()
    else {
        panic!("a row past the end was accepted");
    };
    assert!(matches!(error.downcast_ref(), Some(Error::OutOfRange { .. })));
}

#[tokio::test]
async fn a_file_that_is_missing_or_has_changed() {
    let (store, path) = (Arc::new(InMemory::new()), "a".into());
    fails!(FileReader::open(store.clone(), &path, ReadOptions::new()).await, Error::Store { .. });
    store.put(&path, sample().into()).await.unwrap();
    let reader = FileReader::open(store.clone(), &path, ReadOptions::new()).await.unwrap();
    store.put(&path, sample().into()).await.unwrap();
    let mut batches = reader.stream(Rows::All);
    fails!(batches.next().await.unwrap(), Error::Store { .. });
    assert!(batches.next().await.is_none());
}
