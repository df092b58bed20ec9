//! The pages of one column in one row group.

use std::any::Any;
use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parquet::basic::Type;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::schema::types::ColumnDescPtr;

use super::header::{MAX_WIDTH, TOO_WIDE};
use super::{Codec, Column, Compression, Encoding, Fault, Page, PageHeader, PageKind, general};
use crate::{Error, Result};

/// A page of a list that claims more values than this must show that it has levels for them.
const TRUSTED_VALUES: u32 = 1 << 20;

/// Which file some bytes came from.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    /// The name that errors give.
    pub name: String,
    /// With `name`, tells this content apart from any other. Without it nothing may be cached.
    pub version: Option<String>,
}

/// What a cache knows a column chunk by.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ChunkKey {
    /// Its file.
    pub file: Arc<FileId>,
    /// Its row group's position in the file.
    pub row_group: usize,
    /// Its leaf column's position in the row group.
    pub leaf: usize,
}

/// How many data pages some bytes hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PageCount {
    /// One, which an offset index or an earlier look at the headers has located.
    One,
    /// As many as follow each other there.
    Any,
}

/// Which column chunk some pages belong to.
#[derive(Clone, Debug)]
pub struct Origin {
    /// The file.
    pub file: Arc<FileId>,
    /// The row group's position in the file.
    pub row_group: usize,
    /// The leaf column.
    pub leaf: ColumnDescPtr,
}

impl Origin {
    /// An error that names this chunk.
    pub fn error(&self, cause: impl Display) -> Error {
        Error::Chunk {
            file: self.file.name.clone(),
            row_group: self.row_group,
            column: self.leaf.path().string(),
            cause: cause.to_string(),
        }
    }

    /// The rows of a data page that starts at `first_row`, if its header tells.
    pub fn rows_of(&self, header: &PageHeader, first_row: u32) -> Option<Range<u32>> {
        let count = match header.kind {
            _ if self.leaf.max_rep_level() == 0 => header.values,
            PageKind::V2 { rows, .. } => rows,
            _ => return None,
        };
        Some(first_row..first_row.saturating_add(count))
    }

    /// Decoders make room for a dictionary's entries, and for nulls, before they read any.
    fn check_counts(&self, page: &Page) -> Result<(), Fault> {
        let least_bits = match self.leaf.physical_type() {
            Type::BOOLEAN => 1,
            Type::INT32 | Type::FLOAT | Type::BYTE_ARRAY => 32,
            Type::INT64 | Type::DOUBLE => 64,
            Type::INT96 => 96,
            Type::FIXED_LEN_BYTE_ARRAY => match self.leaf.type_length() {
                width @ 0..=MAX_WIDTH => 8 * width as u64,
                _ => return Err(TOO_WIDE),
            },
        };
        let claimed = u64::from(page.header.values) * least_bits;
        if page.header.kind == PageKind::Dictionary && claimed > 8 * page.plain_len() as u64 {
            return Err(Fault("dictionary claims more entries than its page can hold"));
        }
        // Only in a flat column do the footer's rows bound a page's values.
        if page.header.values > TRUSTED_VALUES {
            general::check_repetition(page, &self.leaf)?;
        }
        Ok(())
    }

    /// Splits `bytes`, which lie at `offset` in the file, into pages. Together the data pages
    /// must hold exactly `rows`.
    pub fn parse_pages(
        &self,
        compression: Compression,
        mut bytes: Bytes,
        mut offset: u64,
        rows: Range<u32>,
        count: PageCount,
    ) -> Result<Vec<Page>> {
        let flat = self.leaf.max_rep_level() == 0;
        let mut pages = Vec::new();
        let mut next_row = rows.start;
        // Some writers pad a chunk, so a flat one ends with its last row.
        let is_done = |next_row| flat && !rows.is_empty() && next_row >= rows.end;
        while !bytes.is_empty() && !is_done(next_row) {
            let header = PageHeader::parse(&bytes).map_err(|fault| self.error(fault))?;
            if header.page_len() > bytes.len() {
                return Err(self.error("page is longer than its column chunk"));
            }
            let page_rows = match self.rows_of(&header, next_row) {
                _ if !header.is_data() => 0..0,
                Some(own) if flat => own,
                // List rows can span pages, unless an offset index placed this one.
                _ => rows.clone(),
            };
            if header.is_data() {
                next_row = page_rows.end;
            }
            let raw = bytes.split_to(header.page_len());
            if header.kind == PageKind::Dictionary || (header.is_data() && header.values > 0) {
                let page = Page::try_new(header, raw, compression, offset, page_rows)
                    .and_then(|page| self.check_counts(&page).map(|()| page));
                pages.push(page.map_err(|fault| self.error(fault))?);
            }
            offset += header.page_len() as u64;
            if count == PageCount::One && header.is_data() {
                break;
            }
        }
        if next_row != rows.end {
            return Err(self.error("pages do not hold the rows that the footer claims"));
        }
        if (pages.iter().skip(1)).any(|page| page.header.kind == PageKind::Dictionary) {
            return Err(self.error("dictionary page is not the chunk's first"));
        }
        Ok(pages)
    }
}

/// Every page of a column chunk.
#[derive(Debug)]
pub struct WholeChunk {
    /// The dictionary page, if there is one.
    pub dictionary: Option<Arc<Page>>,
    /// The data pages, in order.
    pub pages: Vec<Arc<Page>>,
    /// If a decoder has cached the chunk, its own record of where. The data pages then have no
    /// bytes on the host, nor has a dictionary that only the decoder will read.
    pub resident: Option<Arc<dyn Any + Send + Sync>>,
}

impl WholeChunk {
    /// What [`Origin::parse_pages`] has found in all the bytes of a chunk.
    pub fn new(pages: Vec<Page>) -> Self {
        let mut pages = pages.into_iter().map(Arc::new).peekable();
        let dictionary = pages.next_if(|page| !page.header.is_data());
        Self { dictionary, pages: pages.collect(), resident: None }
    }

    /// The same chunk for another pass, which counts the pages that it uses afresh.
    pub fn fresh_copy(&self) -> Self {
        Self {
            dictionary: self.dictionary.clone(),
            pages: self.pages.iter().map(|page| Arc::new(page.fresh_copy())).collect(),
            resident: self.resident.clone(),
        }
    }
}

/// The pages of one column that a [`Slice`](super::Slice) needs.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// How to decode them.
    pub column: Arc<Column>,
    /// Where they come from.
    pub origin: Origin,
    /// The dictionary page, present if any of `pages` needs it.
    pub dictionary: Option<Arc<Page>>,
    /// In order, every data page that holds a wanted row. None is empty.
    pub pages: Vec<Arc<Page>>,
    /// Whether the pass may want these pages again, so that what is decompressed is worth keeping.
    pub reused: bool,
    /// See [`WholeChunk::resident`].
    pub resident: Option<Arc<dyn Any + Send + Sync>>,
}

impl Chunk {
    /// All of a chunk of `rows` rows, from the bytes of its whole file.
    pub fn from_file(
        column: Arc<Column>,
        origin: Origin,
        metadata: &ColumnChunkMetaData,
        rows: u32,
        file: &Bytes,
    ) -> Result<Self> {
        let codec = Codec::of(metadata.compression_codec()).map_err(|fault| origin.error(fault))?;
        let (start, len) = metadata.byte_range();
        let bytes = file.slice(start as usize..(start + len) as usize);
        let pages = origin.parse_pages(codec.into(), bytes, start, 0..rows, PageCount::Any)?;
        let WholeChunk { dictionary, pages, resident } = WholeChunk::new(pages);
        Ok(Self { column, origin, dictionary, pages, reused: false, resident })
    }

    /// Whether the CPU and GPU decoders read every page here. They are given no other chunk.
    pub fn is_covered(&self) -> bool {
        let has_levels = self.column.max_level > 0;
        let is_list = self.column.list.is_some();
        let covered = |page: &Arc<Page>| {
            let rle_levels = match page.header.kind {
                PageKind::V1 { rle_repetition, rle_definition } => {
                    (rle_definition || !has_levels) && (rle_repetition || !is_list)
                }
                _ => true,
            };
            rle_levels && self.column.physical.allows(page.header.encoding)
        };
        self.pages.iter().chain(&self.dictionary).all(covered)
    }

    /// Whether every page holds dictionary codes.
    pub fn is_all_codes(&self) -> bool {
        (self.pages.iter()).all(|page| page.header.encoding == Encoding::Dictionary)
    }

    /// The dictionary page, for a data page that holds codes.
    pub fn require_dictionary(&self) -> Result<&Arc<Page>, Fault> {
        (self.dictionary.as_ref()).ok_or(Fault("dictionary page is missing"))
    }
}
