//! Finding a chunk's pages by their headers, where the page index is missing or wrong.

use std::sync::Arc;

use bytes::Bytes;
use parquet::file::metadata::ColumnIndexBuilder;
use parquet::file::page_index::offset_index::PageLocation;

use super::FileMetadata;
use super::index::IndexKind;
use crate::Result;
use crate::decode::{Fault, HeaderStatistics, Origin, Page, PageHeader};
use crate::error::guarded;
use crate::io::Source;

/// Enough for all but a header with long strings in its statistics.
const USUAL_HEADER: u64 = 512;
/// After a local page shorter than this, the next read takes in many pages and their headers.
const SHORT_PAGE: u64 = 8 << 10;
const LOCAL_WINDOW: u64 = 256 << 10;
/// A request for one header would take about as long as one for this many bytes.
const REMOTE_WINDOW: u64 = 8 << 20;

const WRONG_ROWS: &str = "pages do not hold the rows that the footer claims";

/// What to take from a chunk's page headers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Learn {
    Places,
    /// Their statistics too, which can stand in for a page index that the file lacks.
    PlacesAndBounds,
}

/// Adds the statistics in a page's header, which `bytes` start with, if it has them.
fn with_page(
    mut index: ColumnIndexBuilder,
    header: &PageHeader,
    bytes: &[u8],
) -> Option<ColumnIndexBuilder> {
    let HeaderStatistics { min, max, nulls } = HeaderStatistics::parse(bytes).ok()?;
    let is_null = nulls? == i64::from(header.values);
    let (min, max) = if is_null { Default::default() } else { min.zip(max)? };
    index.append(is_null, min.to_vec(), max.to_vec(), nulls?, None);
    Some(index)
}

impl FileMetadata {
    /// Few readers use these statistics, so a writer's could be wrong unnoticed. Only those that
    /// build a page index from the same numbers are believed.
    fn has_sound_header_statistics(&self) -> bool {
        let writer = self.head.writer();
        let major = |version: &str| version.split('.').next()?.parse::<u32>().ok();
        let since = |name, first| writer.strip_prefix(name).and_then(major) >= Some(first);
        since("parquet-cpp-arrow version ", 14) || since("parquet-rs version ", 50)
    }

    /// Whether a chunk's headers say which rows each page holds. Those of a list's pages do not.
    pub(crate) fn is_walkable(&self, row_group: usize, leaf: usize) -> bool {
        !self.is_encrypted(row_group, leaf)
            && self.head.leaves().columns()[leaf].max_rep_level() == 0
    }

    /// Whether [`walk_pages`](Self::walk_pages) may yet find bounds for a chunk's pages.
    pub(crate) fn may_learn_bounds(&self, row_group: usize, leaf: usize) -> bool {
        !self.is_loaded(row_group, leaf, IndexKind::Bounds)
            && IndexKind::BOTH.iter().all(|&kind| self.index_range(row_group, leaf, kind).is_none())
            && self.has_sound_header_statistics()
            && self.is_walkable(row_group, leaf)
    }

    /// Visits each data page's offset, its header and bytes that start with that, until `visit`
    /// returns false or the chunk ends.
    async fn each_header(
        &self,
        source: &Source,
        origin: &Origin,
        leaf: usize,
        mut visit: impl FnMut(u64, &PageHeader, &[u8]) -> bool,
    ) -> Result<()> {
        let chunk = self.chunk_range(origin.row_group, leaf)?;
        let (mut offset, mut ahead, mut last_page_len) = (chunk.start, Bytes::new(), SHORT_PAGE);
        while offset < chunk.end {
            let header = match PageHeader::parse(&ahead) {
                Err(Fault::TRUNCATED) if offset + (ahead.len() as u64) < chunk.end => {
                    let least = match source.is_remote() {
                        true => REMOTE_WINDOW,
                        false if last_page_len < SHORT_PAGE => LOCAL_WINDOW,
                        false => USUAL_HEADER,
                    };
                    let len = least.max(16 * ahead.len() as u64);
                    ahead = source.read_one(offset..chunk.end.min(offset + len)).await?;
                    continue;
                }
                parsed => parsed.map_err(|fault| origin.error(fault))?,
            };
            if header.is_data() && header.values > 0 && !visit(offset, &header, &ahead) {
                break;
            }
            last_page_len = header.page_len() as u64;
            offset += last_page_len;
            ahead = ahead.slice(header.page_len().min(ahead.len())..);
        }
        Ok(())
    }

    /// Finds the pages of a [walkable](Self::is_walkable) chunk.
    pub(crate) async fn walk_pages(
        &self,
        source: &Source,
        origin: &Origin,
        leaf: usize,
        learn: Learn,
    ) -> Result<()> {
        let (group, rows) = (origin.row_group, self.rows(origin.row_group));
        let learns_bounds = learn == Learn::PlacesAndBounds && self.may_learn_bounds(group, leaf);
        let mut bounds =
            learns_bounds.then(|| ColumnIndexBuilder::new(origin.leaf.physical_type()));
        let (mut pages, mut row) = (Vec::new(), 0u32);
        let visit = |offset, header: &PageHeader, bytes: &[u8]| {
            pages.push(location(offset, header, row.into()));
            row = row.saturating_add(header.values);
            bounds = bounds.take().and_then(|bounds| with_page(bounds, header, bytes));
            row < rows
        };
        self.each_header(source, origin, leaf, visit).await?;
        if row != rows {
            return Err(origin.error(WRONG_ROWS));
        }
        let count = pages.len();
        self.learn_pages(group, leaf, pages);
        if learns_bounds {
            let bounds = bounds.and_then(|bounds| guarded(|| bounds.build()).ok());
            self.set_bounds(group, leaf, bounds, 64 * count);
        }
        self.pages(group, leaf).map(drop).ok_or_else(|| origin.error(WRONG_ROWS))
    }

    /// The pages of a [walkable](Self::is_walkable) chunk that hold its first `rows`, and the next.
    pub(crate) async fn first_pages(
        &self,
        source: &Source,
        origin: &Origin,
        leaf: usize,
        rows: u32,
    ) -> Result<Vec<PageLocation>> {
        let (mut pages, mut end, all) = (Vec::new(), 0u32, self.rows(origin.row_group));
        let visit = |offset, header: &PageHeader, _: &[u8]| {
            let first = end;
            pages.push(location(offset, header, first.into()));
            end = end.saturating_add(header.values);
            first < rows && end < all
        };
        self.each_header(source, origin, leaf, visit).await?;
        if (rows..=all).contains(&end) { Ok(pages) } else { Err(origin.error(WRONG_ROWS)) }
    }

    /// Remembers where the data pages of a [walkable](Self::is_walkable) chunk have been found.
    pub(crate) fn learn_parsed_pages(&self, row_group: usize, leaf: usize, pages: &[Arc<Page>]) {
        let place = |page: &Arc<Page>| location(page.offset, &page.header, page.rows.start.into());
        self.learn_pages(row_group, leaf, pages.iter().map(place).collect());
    }

    /// Replaces the places and sizes in a chunk's offset index with those of the headers. Some
    /// writers leave the header out of a page's size. Returns false if the two disagree on the rows
    /// too, since pages may have been pruned by those.
    pub(crate) async fn correct_pages(
        &self,
        source: &Source,
        origin: &Origin,
        leaf: usize,
    ) -> Result<bool> {
        let Some(indexed) = self.indexed_pages(origin.row_group, leaf) else {
            return Ok(false);
        };
        let (mut rows, mut pages) = (self.page_rows(origin.row_group, indexed), Vec::new());
        let is_flat = origin.leaf.max_rep_level() == 0;
        let visit = |offset, header: &PageHeader, _: &[u8]| {
            let own = rows.next().filter(|own| !is_flat || own.len() == header.values as usize);
            pages.extend(own.as_ref().map(|own| location(offset, header, own.start.into())));
            own.is_some() && pages.len() < indexed.len()
        };
        self.each_header(source, origin, leaf, visit).await?;
        Ok(pages.len() == indexed.len() && self.set_learned(origin.row_group, leaf, pages))
    }
}

fn location(offset: u64, header: &PageHeader, first_row_index: i64) -> PageLocation {
    let compressed_page_size = header.page_len().try_into().unwrap_or(0);
    PageLocation { offset: offset as i64, compressed_page_size, first_row_index }
}
