//! Random rows of a file, with all their columns. Both sides have the footer and the page index in
//! memory, return string views, and get the same new rows in each iteration.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use datafusion_hybrid_scan::{Device, FileReader, ReadOptions, Rows};
use divan::Bencher;
use fastrand::Rng;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection,
};
use parquet::file::metadata::PageIndexPolicy;

const VARIABLE: &str = "HSCAN_LINEITEM";
const COUNTS: [usize; 3] = [1, 100, 10_000];

fn path() -> PathBuf {
    std::env::var_os(VARIABLE).unwrap_or_else(|| panic!("{VARIABLE} must name a file")).into()
}

fn open(options: ReadOptions) -> FileReader {
    let (store, path) = (LocalFileSystem::new(), Path::from_filesystem_path(path()).unwrap());
    FileReader::open_blocking(Arc::new(store), &path, options.with_device(Device::Cpu)).unwrap()
}

fn take(reader: &FileReader, indices: Vec<u64>) -> Vec<RecordBatch> {
    reader.blocking(Rows::Indices(indices)).map(Result::unwrap).collect()
}

/// Ascending and distinct, since a `RowSelection` can be nothing else.
fn indices(rng: &mut Rng, count: usize, rows: u64) -> Vec<u64> {
    let mut indices = Vec::from_iter((0..count).map(|_| rng.u64(..rows)));
    indices.sort_unstable();
    indices.dedup();
    indices
}

fn time(bencher: Bencher, count: usize, rows: u64, take: impl Fn(Vec<u64>) -> Vec<RecordBatch>) {
    // A row of every row group loads the part of the page index that is read on demand.
    take((0..rows).step_by(10_000).collect());
    let mut rng = Rng::with_seed(7);
    bencher.with_inputs(|| indices(&mut rng, count, rows)).bench_local_values(take);
}

/// Reads only the row groups that hold a wanted row.
fn take_by_arrow_rs(
    file: &File,
    metadata: &ArrowReaderMetadata,
    indices: &[u64],
) -> Vec<RecordBatch> {
    let (mut groups, mut ranges) = (Vec::new(), Vec::new());
    let (mut first, mut kept, mut rest) = (0, 0, indices);
    for (position, group) in metadata.metadata().row_groups().iter().enumerate() {
        let (rows, own) = (group.num_rows() as u64, rest);
        let own = &own[..own.partition_point(|&index| index < first + rows)];
        if !own.is_empty() {
            let places = own.iter().map(|index| (index - first + kept) as usize);
            ranges.extend(places.map(|place| place..place + 1));
            groups.push(position);
            kept += rows;
        }
        (first, rest) = (first + rows, &rest[own.len()..]);
    }
    ParquetRecordBatchReaderBuilder::new_with_metadata(file.try_clone().unwrap(), metadata.clone())
        .with_row_groups(groups)
        .with_row_selection(RowSelection::from_consecutive_ranges(
            ranges.into_iter(),
            kept as usize,
        ))
        .with_batch_size(8192)
        .build()
        .unwrap()
        .map(Result::unwrap)
        .collect()
}

#[divan::bench_group(ignore = std::env::var_os(VARIABLE).is_none(), sample_count = 30, sample_size = 1)]
mod rows {
    use super::*;

    #[divan::bench(args = COUNTS)]
    fn hybrid(bencher: Bencher, count: usize) {
        let reader = open(ReadOptions::new());
        time(bencher, count, reader.metadata().num_rows(), |indices| take(&reader, indices));
    }

    /// On one thread, as arrow-rs is.
    #[divan::bench(args = COUNTS)]
    fn hybrid_read_ahead_1(bencher: Bencher, count: usize) {
        let reader = open(ReadOptions::new().with_read_ahead(1));
        time(bencher, count, reader.metadata().num_rows(), |indices| take(&reader, indices));
    }

    #[divan::bench(args = COUNTS)]
    fn arrow_rs(bencher: Bencher, count: usize) {
        let (file, ours) = (File::open(path()).unwrap(), open(ReadOptions::new()));
        let options = ArrowReaderOptions::new().with_page_index_policy(PageIndexPolicy::Required);
        let metadata =
            ArrowReaderMetadata::load(&file, options.with_schema(ours.schema())).unwrap();

        let rows = ours.metadata().num_rows();
        let sample = indices(&mut Rng::with_seed(8), count, rows);
        let whole = |batches: Vec<RecordBatch>| concat_batches(&ours.schema(), &batches).unwrap();
        assert_eq!(whole(take_by_arrow_rs(&file, &metadata, &sample)), whole(take(&ours, sample)));
        time(bencher, count, rows, |indices| take_by_arrow_rs(&file, &metadata, &indices));
    }
}
