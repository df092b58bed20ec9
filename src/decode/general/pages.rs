//! Hands arrow-rs pages that we have read, checked and decompressed. Writers' quirks and our
//! codecs then apply to every column alike, whichever decoder reads its values.

use std::collections::VecDeque;
use std::sync::Arc;

use parquet::basic::Encoding as Stored;
use parquet::column::page::{self, PageIterator, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};

use super::checks::{check_int96, check_lengths, check_repetition};
use crate::decode::{Encoding, Fault, Origin, Page, PageKind};

/// The pages of one leaf column that hold wanted rows.
#[derive(Clone)]
pub struct LeafPages {
    /// Where they come from.
    pub origin: Origin,
    /// For an INT96 column, how many nanoseconds its Arrow unit has.
    pub nanos_per_unit: Option<i64>,
    /// The dictionary page, if any of `pages` needs it.
    pub dictionary: Option<Arc<Page>>,
    /// The data pages, in order.
    pub pages: Vec<Arc<Page>>,
    /// See [`Page::rows`].
    pub rows_known: bool,
}

impl LeafPages {
    /// Whether a page that was not read lies between two that were.
    pub(super) fn has_gaps(&self) -> bool {
        self.rows_known && self.pages.windows(2).any(|pair| pair[0].rows.end < pair[1].rows.start)
    }
}

enum Entry {
    /// A page, and its rows if it is known to hold whole ones.
    Page(Arc<Page>, Option<usize>),
    /// So many rows whose pages were not read. They can only be skipped.
    Gap(usize),
}

/// arrow-rs's view of some [`LeafPages`].
pub(super) struct Feed {
    origin: Origin,
    nanos_per_unit: Option<i64>,
    entries: VecDeque<Entry>,
}

impl Feed {
    pub fn new(leaf: &LeafPages) -> Self {
        let claimed_rows = |page: &Arc<Page>| match page.header.kind {
            PageKind::V2 { rows, .. } => Some(rows as usize),
            _ => None,
        };
        // Some writers have cut rows across V2 pages, and then the counts do not add up.
        let total: Option<usize> = leaf.pages.iter().map(claimed_rows).sum();
        let claims_hold = total == leaf.pages.first().map(|page| page.rows.len());
        let dictionary = leaf.dictionary.clone().map(|page| Entry::Page(page, None));
        let (mut entries, mut next_row) = (VecDeque::from_iter(dictionary), 0);
        for page in &leaf.pages {
            let rows = match leaf.rows_known {
                true => Some(page.rows.len()),
                false => claimed_rows(page).filter(|_| claims_hold),
            };
            if page.rows.start > next_row {
                entries.push_back(Entry::Gap((page.rows.start - next_row) as usize));
            }
            next_row = page.rows.end;
            entries.push_back(Entry::Page(Arc::clone(page), rows));
        }
        Self { origin: leaf.origin.clone(), nanos_per_unit: leaf.nanos_per_unit, entries }
    }

    fn convert(&self, page: &Page) -> Result<page::Page, Fault> {
        let (page, leaf) = (page.decompressed()?, &self.origin.leaf);
        check_repetition(&page, leaf)?;
        check_lengths(&page, leaf)?;
        self.nanos_per_unit.map_or(Ok(()), |nanos| check_int96(&page, leaf, nanos))?;
        let (buf, num_values) = (page.raw.clone(), page.header.values);
        let encoding = match page.header.encoding {
            Encoding::Plain => Stored::PLAIN,
            Encoding::Dictionary => Stored::RLE_DICTIONARY,
            Encoding::Rle => Stored::RLE,
            Encoding::DeltaBinaryPacked => Stored::DELTA_BINARY_PACKED,
            Encoding::DeltaLengthByteArray => Stored::DELTA_LENGTH_BYTE_ARRAY,
            Encoding::DeltaByteArray => Stored::DELTA_BYTE_ARRAY,
            Encoding::ByteStreamSplit => Stored::BYTE_STREAM_SPLIT,
            Encoding::Alp => Stored::ALP,
            Encoding::Other => return Err(Fault("the page's encoding is not supported")),
        };
        #[expect(deprecated, reason = "old files have such levels")]
        let of_levels = |is_rle| if is_rle { Stored::RLE } else { Stored::BIT_PACKED };
        Ok(match page.header.kind {
            PageKind::V1 { rle_repetition, rle_definition } => page::Page::DataPage {
                buf,
                num_values,
                encoding,
                def_level_encoding: of_levels(rle_definition),
                rep_level_encoding: of_levels(rle_repetition),
                statistics: None,
            },
            PageKind::V2 { rows, nulls, repetition_len, definition_len, .. } => {
                page::Page::DataPageV2 {
                    buf,
                    num_values,
                    encoding,
                    num_nulls: nulls,
                    num_rows: rows,
                    def_levels_byte_len: definition_len,
                    rep_levels_byte_len: repetition_len,
                    is_compressed: false,
                    statistics: None,
                }
            }
            _ => page::Page::DictionaryPage { buf, num_values, encoding, is_sorted: false },
        })
    }
}

impl Iterator for Feed {
    type Item = Result<page::Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

impl PageReader for Feed {
    fn get_next_page(&mut self) -> Result<Option<page::Page>> {
        let converted = self.entries.pop_front().map(|entry| match entry {
            Entry::Page(page, _) => self.convert(&page),
            Entry::Gap(_) => Err(Fault("the offset index disagrees with the pages")),
        });
        let in_leaf = |fault| format!("{}: {fault}", self.origin.leaf.path().string());
        converted.transpose().map_err(|fault| ParquetError::General(in_leaf(fault)))
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        Ok(self.entries.front().map(|entry| match *entry {
            Entry::Gap(rows) => {
                PageMetadata { num_rows: Some(rows), num_levels: None, is_dict: false }
            }
            Entry::Page(ref page, num_rows) => PageMetadata {
                num_rows,
                num_levels: Some(page.header.values as usize),
                is_dict: !page.header.is_data(),
            },
        }))
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.entries.pop_front();
        Ok(())
    }
}

/// A column of one row group, which therefore has one [`Feed`].
pub(super) struct OneFeed(pub Option<Feed>);

impl Iterator for OneFeed {
    type Item = Result<Box<dyn PageReader>>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(Ok(Box::new(self.0.take()?)))
    }
}

impl PageIterator for OneFeed {}
