//! The embedding API: the steps, random access, and the metadata tools.

mod agreement;
mod device;
#[cfg(feature = "cli")]
mod inspect;
mod metadata;
mod misuse;
mod sizes;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion_hybrid_scan::{Buffers, FileMetadata, FileReader, HybridScanReader, ReadOptions};
use futures::executor::block_on;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;

use crate::common::{events, file_bytes, layout};

/// 1,000 [`events`] in four row groups of five pages, with bloom filters.
fn sample() -> Bytes {
    file_bytes(&events(0..1000), layout(250, 50).set_bloom_filter_enabled(true))
}

fn part(file: &Bytes, range: &Range<u64>) -> Bytes {
    file.slice(range.start as usize..range.end as usize)
}

/// Exactly these bytes, so that a step which reads more than it named fails.
fn bring(file: &Bytes, ranges: datafusion_hybrid_scan::Result<Vec<Range<u64>>>) -> Buffers {
    let ranges = ranges.unwrap();
    Buffers::try_new(&ranges, ranges.iter().map(|range| part(file, range))).unwrap()
}

/// A reader that has seen only the footer and, if `indexed`, any page index.
fn steps(file: &Bytes, indexed: bool, options: ReadOptions) -> HybridScanReader {
    let len = FileMetadata::footer_len("a", &file[file.len() - 8..]).unwrap() as usize;
    let metadata = FileMetadata::from_footer("a", file.slice(file.len() - len..)).unwrap();
    if let Some(range) = metadata.page_index_range().filter(|_| indexed) {
        metadata.setup_page_index(&part(file, &range)).unwrap();
    }
    HybridScanReader::try_new(Arc::new(metadata), options).unwrap()
}

fn open(file: &Bytes, options: ReadOptions) -> FileReader {
    let store = Arc::new(InMemory::new());
    block_on(store.put(&"a".into(), file.clone().into())).unwrap();
    FileReader::open_blocking(store, &"a".into(), options).unwrap()
}
