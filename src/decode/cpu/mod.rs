//! The CPU decoder.

mod calculate;
mod delta;
mod entries;
mod filter;
mod fold;
mod lists;
mod open;
mod picks;
mod plain;
mod reader;
mod rle;
pub(crate) mod simd;
mod strings;
mod test;
mod walk;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

pub use self::calculate::{Words, bounds_of, calculate, total_order};
pub use self::entries::{coded_entries, dictionary_values};
pub use self::fold::Slots;
use self::open::Opened;
use self::picks::Picks;
use super::{
    Calls, Capabilities, Chunk, ColumnReader, Counters, Decoder, Fault, Fill, HostMemory, Page,
    PageMemory, Program, RowMask, Slice, Test,
};
use crate::Result;

/// Decodes on the calling thread: `filter` as it is polled, and `select` as its readers are read.
pub struct CpuDecoder(Arc<OpenedPages>);

impl CpuDecoder {
    /// A decoder for one pass.
    pub fn new(counters: &Arc<Counters>) -> Self {
        Self(Arc::new(OpenedPages { counters: Arc::clone(counters), kept: Mutex::default() }))
    }
}

impl PageMemory for CpuDecoder {
    fn read(&mut self, len: usize, fill: Fill) -> Result<Bytes> {
        HostMemory.read(len, fill)
    }
}

#[async_trait]
impl Decoder for CpuDecoder {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            calls: Calls::Inline,
            calculated_steps: 0,
            has_cache: false,
            host_tested_entries: usize::MAX,
            takes_stored: |_| true,
        }
    }

    async fn filter(&mut self, work: Vec<(Slice, Program)>) -> Result<Vec<RowMask>> {
        let run = |(slice, program): (Slice, Program)| {
            let (first_row, mask) = (slice.first_row, slice.mask);
            filter::run(&self.0, &program, &slice.chunks, Wanted { first_row, mask })
        };
        work.into_iter().map(run).collect()
    }

    async fn select(&mut self, slices: Vec<Slice>) -> Result<Vec<Vec<Box<dyn ColumnReader>>>> {
        let readers = |slice: Slice| {
            let (first_row, mask) = (slice.first_row, slice.mask);
            let wanted = Arc::new(Wanted { first_row, mask });
            let reader = |chunk: Chunk| -> Box<dyn ColumnReader> {
                let (wanted, pages) = (Arc::clone(&wanted), Arc::clone(&self.0));
                match chunk.column.list {
                    Some(nesting) => {
                        Box::new(lists::ListReader::new(chunk, nesting, wanted, pages))
                    }
                    None => Box::new(reader::CpuReader::new(chunk, wanted, pages)),
                }
            };
            slice.chunks.into_iter().map(reader).collect()
        };
        Ok(slices.into_iter().map(readers).collect())
    }
}

/// Which of a chunk's dictionary entries pass `test`.
pub fn test_dictionary(chunk: &Chunk, test: &Test) -> Result<RowMask> {
    filter::test_dictionary(chunk, test).map_err(|fault| chunk.origin.error(fault))
}

/// Which of `codes` are in `passing`, which has a bit for each entry.
pub fn test_codes(codes: &[u32], passing: &RowMask) -> RowMask {
    let (groups, rest) = codes.as_chunks::<64>();
    let mut words = vec![u64::MAX; groups.len() + 1];
    simd::widest(
        #[inline(always)]
        |isa| {
            isa.keep_members(groups, passing, &mut words);
            words[groups.len()] = isa.test_word(rest, |code| passing.get(code as usize));
        },
    );
    RowMask::from_words(words, codes.len())
}

/// The rows of a slice that are still wanted.
struct Wanted {
    first_row: u32,
    mask: RowMask,
}

impl Wanted {
    /// The wanted ones of `rows`, from their first to the last that is wanted, if any is.
    fn among(&self, rows: &std::ops::Range<u32>) -> Option<RowMask> {
        let start = rows.start.max(self.first_row);
        let offset = |row: u32| (row.saturating_sub(self.first_row) as usize).min(self.mask.len());
        let shared = self.mask.slice(offset(start)..offset(rows.end));
        let len = shared.last()? + 1;
        let before = (start - rows.start) as usize;
        if before == 0 {
            return Some(shared.truncated(len));
        }
        let mut rows = RowMask::filled(before + len, false);
        rows.add_at(before, &shared);
        Some(rows)
    }
}

/// Opens a pass's pages, and remembers those that are filtered and then wanted again.
struct OpenedPages {
    counters: Arc<Counters>,
    /// By file and offset: a page, and the rows that it is good for.
    kept: Mutex<HashMap<(usize, u64), (Opened, RowMask)>>,
}

impl OpenedPages {
    fn key(chunk: &Chunk, page: &Page) -> (usize, u64) {
        (Arc::as_ptr(&chunk.origin.file).addr(), page.offset)
    }

    fn count(&self, page: &Page) {
        if page.first_use() {
            self.counters.cpu_pages.fetch_add(1, Relaxed);
        }
    }

    fn levels(&self, chunk: &Chunk, page: &Page, least: u8, rows: usize) -> Result<RowMask, Fault> {
        self.count(page);
        open::levels(&chunk.column, page, least, rows)
    }

    fn open(&self, chunk: &Chunk, page: &Page, rows: &RowMask) -> Result<Opened, Fault> {
        self.count(page);
        if let Some((opened, good_for)) = self.kept.lock().remove(&Self::key(chunk, page)) {
            let mut others = rows.clone();
            others.subtract(&good_for.slice(0..rows.len()));
            if !others.any() {
                return Ok(opened);
            }
        }
        open::data_page(&chunk.column, page, rows)
    }

    /// Remembers a page that was opened for `rows`, of which `passed` are likely to be wanted.
    fn keep(&self, chunk: &Chunk, page: &Page, opened: &Opened, rows: &RowMask, passed: &RowMask) {
        if !chunk.reused {
            return;
        }
        let entry = match passed.count() {
            0 => return,
            // Copying a few values lets the next page use this one's buffer, still in the cache.
            few if few * 16 < rows.len() => (opened.narrowed(passed), passed.clone()),
            _ => (opened.clone(), rows.clone()),
        };
        self.kept.lock().insert(Self::key(chunk, page), entry);
    }
}
