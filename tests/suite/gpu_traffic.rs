//! What a query like TPC-H's sixth reads, uploads and launches, with and without the device cache.

use std::collections::HashMap;
use std::ffi::CString;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::Device;
use parquet::basic::Compression;
use tempfile::TempDir;

use crate::common::*;
use crate::pipeline::on_emulator;

const FILES: i64 = 6;
const Q6: &str = "SELECT sum(price * discount) FROM t
    WHERE day BETWEEN 700 AND 1064 AND discount BETWEEN 5 AND 7 AND quantity < 24";

/// Each column's name, and how many values it has.
const COLUMNS: [(&str, i64); 4] =
    [("day", 2500), ("discount", 11), ("quantity", 50), ("price", 1 << 32)];

fn value(row: i64, column: usize) -> i64 {
    noise(4 * row + column as i64) % COLUMNS[column].1
}

/// The answer to [`Q6`].
fn revenue(rows: i64) -> [String; 1] {
    let passes = |&row: &i64| {
        (700..=1064).contains(&value(row, 0))
            && (5..=7).contains(&value(row, 1))
            && value(row, 2) < 24
    };
    [(0..rows).filter(passes).map(|row| value(row, 3) * value(row, 1)).sum::<i64>().to_string()]
}

/// Table `t`, in files of four row groups. Every column has a dictionary.
async fn lineitem(rows: i64, codec: Compression) -> (TempDir, SessionContext) {
    let (folder, each) = (tempfile::tempdir().unwrap(), rows / FILES);
    for file in 0..FILES {
        let column = |index: usize| {
            let values = (file * each..(file + 1) * each).map(|row| value(row, index));
            (COLUMNS[index].0, Arc::new(Int64Array::from_iter_values(values)) as ArrayRef)
        };
        let batch = RecordBatch::try_from_iter((0..4).map(column)).unwrap();
        let properties = layout(each as usize / 4, 20_000).set_compression(codec);
        write_file(folder.path().join(format!("{file}.parquet")), &batch, properties);
    }
    let ctx = session_with(Device::Gpu, config().with_target_partitions(1), Arc::default());
    register(&ctx, "t", folder.path()).await;
    (folder, ctx)
}

/// Sees what is done to the files of a folder.
struct Watcher(File);

impl Watcher {
    fn new(folder: &Path) -> Self {
        let path = CString::new(folder.as_os_str().as_bytes()).unwrap();
        // Equal events in a row are merged, so the closes have to be among them.
        let events = libc::IN_OPEN | libc::IN_ACCESS | libc::IN_CLOSE_NOWRITE;
        // SAFETY: the descriptor is new, and the path is a C string.
        unsafe {
            let queue = File::from_raw_fd(libc::inotify_init1(libc::IN_NONBLOCK));
            assert!(libc::inotify_add_watch(queue.as_raw_fd(), path.as_ptr(), events) >= 0);
            Self(queue)
        }
    }

    /// How often each Parquet file has had `event` since the last call.
    fn take(&mut self, event: u32) -> Vec<usize> {
        let (mut bytes, mut counts) = (Vec::new(), HashMap::<_, usize>::new());
        let _would_block = self.0.read_to_end(&mut bytes);
        let mut rest = &bytes[..];
        while let Some((head, tail)) = rest.split_first_chunk::<16>() {
            let [_, mask, _, len]: [u32; 4] = bytemuck::pod_read_unaligned(head);
            let name;
            (name, rest) = tail.split_at(len as usize);
            if mask & event != 0 && mask & libc::IN_ISDIR == 0 {
                *counts.entry(name).or_default() += 1;
            }
        }
        counts.into_values().collect()
    }
}

#[tokio::test]
async fn an_uncached_scan_uploads_in_large_copies_and_opens_each_file_once() {
    const ROWS: i64 = 960_000;
    if child_argument().is_some() {
        let (folder, ctx) = lineitem(ROWS, Compression::UNCOMPRESSED).await;
        let scan = plan(&ctx, Q6).await.unwrap();
        let mut watcher = Watcher::new(folder.path());
        assert_eq!(execute(&ctx, scan).await.unwrap().rows(), revenue(ROWS));
        return assert_eq!(watcher.take(libc::IN_OPEN), [1; FILES as usize]);
    }
    let stats = on_emulator("", &[]);
    let (copies, bytes) = (stats.calls("cuMemcpyHtoDAsync"), stats.bytes_to_device);
    assert!(bytes > 12 << 20 && copies <= bytes / (2 << 20) + 2, "{copies} copies for {bytes}");
    assert_eq!(stats.pinned_allocations, 1, "the pinned pool grows once");
}

#[tokio::test]
async fn a_query_from_the_cache_reads_no_file_and_runs_only_filter_and_fold() {
    const ROWS: i64 = 240_000;
    if let Some(argument) = child_argument() {
        let (codec, repeats) = argument.split_once(' ').unwrap();
        let (folder, ctx) = lineitem(ROWS, codec.parse().unwrap()).await;
        run(&ctx, "SET hybrid_scan.gpu_cache_bytes = 268435456").await;
        let first = query(&ctx, Q6).await;
        let mut watcher = Watcher::new(folder.path());
        for _ in 0..repeats.parse().unwrap() {
            let again = query(&ctx, Q6).await;
            assert_eq!(again.rows(), revenue(ROWS));
            assert_eq!(again.metric("bytes_scanned"), 0);
            assert_eq!(again.metric("gpu_cache_hits"), 4 * 4 * FILES as usize);
            let [cold, warm] = [&first, &again].map(|answer| answer.metric("bytes_to_device"));
            assert!(warm * 50 < cold, "{warm} bytes after {cold}");
        }
        return assert_eq!(watcher.take(libc::IN_OPEN | libc::IN_ACCESS), [0; 0]);
    }
    for (codec, kernel) in [("snappy", "snappy"), ("zstd(1)", "zstd")] {
        let [once, twice] = [0, 1].map(|repeats| on_emulator(&format!("{codec} {repeats}"), &[]));
        assert!(once.kernels.keys().any(|name| name.starts_with(kernel)), "{:?}", once.kernels);
        for (name, stats) in &twice.kernels {
            let is_repeated = stats.launches > once.kernels[name].launches;
            let may_repeat = ["filter_", "fold_", "mask_", "copy_"];
            assert!(!is_repeated || may_repeat.iter().any(|own| name.starts_with(own)), "{name}");
        }
    }
}

#[tokio::test]
async fn the_cache_forgets_a_file_that_changes() {
    let (folder, ctx) = lineitem(2400, Compression::SNAPPY).await;
    run(&ctx, "SET hybrid_scan.gpu_cache_bytes = 67108864").await;
    assert_eq!(query(&ctx, Q6).await.rows(), revenue(2400));
    let path = |file| folder.path().join(format!("{file}.parquet"));
    for file in 1..FILES {
        std::fs::copy(path(0), path(file)).unwrap();
    }
    let [of_one] = revenue(400);
    assert_eq!(
        query(&ctx, Q6).await.rows(),
        [(FILES * of_one.parse::<i64>().unwrap()).to_string()]
    );
}
