//! Decodes the elements of the selected rows of a leaf in a list, and no others.

use std::sync::Arc;

use arrow::array::ArrayRef;

use super::entries::Entries;
use super::open::{self, Encoded, Opened};
use super::plain::Converted;
use super::reader::finish;
use super::rle::SLACK;
use super::{OpenedPages, Picks, Wanted};
use crate::decode::{Chunk, ColumnReader, Elements, Fault, Levels, Nesting, RowMask};
use crate::{Error, Result};

const BAD_ROWS: Fault = Fault("pages do not hold the rows that the footer claims");
/// Elements that are decoded at a time, so that their codes and indices stay in the cache.
const PIECE: usize = 16 << 10;

/// The CPU decoder's [`ColumnReader`] for a leaf in a list.
pub struct ListReader {
    chunk: Chunk,
    nesting: Nesting,
    wanted: Arc<Wanted>,
    pages: Arc<OpenedPages>,
    entries: Entries,
    /// Rows not yet read.
    remaining: usize,
    /// The position of the page to open next, and the row that the next row start stands for.
    next: (usize, u32),
    page: Option<OpenPage>,
    /// About how many levels a row has.
    row_levels: f64,
}

/// A page that has wanted levels.
struct OpenPage {
    /// Only the wanted ones, which of those start a row, and which are elements.
    levels: Levels,
    starts: RowMask,
    is_element: RowMask,
    /// How many of those have been read.
    read: usize,
    /// Which of the wanted elements are not NULL, and the first that has not been read.
    valid: (RowMask, usize),
    /// Which of the page's values are those, and the first that has not been read.
    values: (RowMask, usize),
    opened: Opened,
}

/// A batch, so far.
struct Gathered {
    levels: Levels,
    values: Converted,
    valid: RowMask,
    /// Codes that come after `values`, and have not been looked up.
    codes: Vec<u32>,
    keeps_codes: bool,
}

impl ColumnReader for ListReader {
    fn read(&mut self, _: &[u32]) -> Result<ArrayRef> {
        Err(Error::InvalidArgument("a list is read with its levels".into()))
    }

    fn read_elements(&mut self, rows: &[u32]) -> Result<Elements> {
        let (origin, uses) = (self.chunk.origin.clone(), self.expected(self.remaining));
        let coded = self.entries.coded(&self.chunk, self.chunk.column.form, uses);
        let mut batch =
            self.gather(rows.len(), coded.is_some()).map_err(|fault| origin.error(fault))?;
        let values = match coded.filter(|_| batch.values.len == 0) {
            Some(entries) => Entries::array(batch.codes, &batch.valid, entries)
                .map_err(|fault| origin.error(fault))?,
            None => {
                self.look_up(&mut batch).map_err(|fault| origin.error(fault))?;
                finish(&self.chunk.column, batch.values, batch.valid)
                    .map_err(|error| origin.error(error))?
            }
        };
        self.remaining = self.remaining.saturating_sub(rows.len());
        Ok(Elements { levels: batch.levels, values })
    }
}

impl ListReader {
    pub(super) fn new(
        chunk: Chunk,
        nesting: Nesting,
        wanted: Arc<Wanted>,
        pages: Arc<OpenedPages>,
    ) -> Self {
        let levels: f64 = chunk.pages.iter().map(|page| f64::from(page.header.values)).sum();
        let rows: usize =
            chunk.pages.chunk_by(|a, b| a.rows == b.rows).map(|own| own[0].rows.len()).sum();
        Self {
            remaining: wanted.mask.count(),
            row_levels: levels / rows.max(1) as f64,
            chunk,
            nesting,
            wanted,
            pages,
            entries: Entries::default(),
            next: (0, 0),
            page: None,
        }
    }

    /// About how many elements so many rows have.
    fn expected(&self, rows: usize) -> usize {
        (rows as f64 * self.row_levels).ceil() as usize
    }

    fn gather(&mut self, rows: usize, keeps_codes: bool) -> Result<Gathered, Fault> {
        // The headers only claim their counts, so they are not trusted with much memory.
        let (column, room) = (&self.chunk.column, self.expected(rows).min(1 << 22));
        let mut batch = Gathered {
            levels: Levels::empty(self.nesting.depth, column.max_level),
            values: Converted::with_capacity(if keeps_codes { 0 } else { room }, column.width()),
            valid: RowMask::default(),
            codes: Vec::new(),
            keeps_codes,
        };
        let mut missing = rows;
        while let Some(mut page) = self.current_page(missing)? {
            // A row ends where the next starts, which may be in a later page.
            let end = page.starts.nth_from(page.read, missing).unwrap_or(page.starts.len());
            let own = std::mem::replace(&mut page.read, end)..end;
            missing -= page.starts.slice(own.clone()).count();
            batch.levels.append(&page.levels.map(|mask| mask.slice(own.clone())));
            let mut left = page.is_element.slice(own).count();
            while left > 0 {
                self.decode(&mut page, left.min(PIECE), &mut batch)?;
                left -= left.min(PIECE);
            }
            if end < page.starts.len() {
                self.page = Some(page);
                break;
            }
        }
        if missing > 0 { Err(BAD_ROWS) } else { Ok(batch) }
    }

    /// The page to go on in, if `missing` rows or the rest of the last row may be in one.
    fn current_page(&mut self, missing: usize) -> Result<Option<OpenPage>, Fault> {
        while self.page.is_none()
            && let Some(page) = self.chunk.pages.get(self.next.0)
        {
            // Pages whose own rows are not known all have those of the chunk.
            let shares_rows =
                |other: usize| self.chunk.pages.get(other).is_some_and(|own| own.rows == page.rows);
            let follows = shares_rows(self.next.0.wrapping_sub(1));
            let is_continued = follows && self.wanted.has(self.next.1.wrapping_sub(1));
            if missing == 0 && !is_continued {
                break;
            }
            let (first_row, mut body) =
                (if follows { self.next.1 } else { page.rows.start }, open::Body::new(page));
            self.pages.count(page);
            let continues = body.repetition(self.nesting.depth)?;
            let starts = continues[0].complement();
            let end_row = first_row.saturating_add(starts.count() as u32);
            let is_last = !shares_rows(self.next.0 + 1);
            if end_row > page.rows.end
                || is_last && end_row < page.rows.end
                || !follows && !starts.get(0)
            {
                return Err(BAD_ROWS);
            }
            self.next = (self.next.0 + 1, end_row);
            let wanted = self.wanted.levels(&starts, first_row..end_row, is_continued);
            let Some(len) = wanted.last().map(|last| last + 1) else {
                continue;
            };
            let (wanted, column) = (wanted.truncated(len), &self.chunk.column);
            let (defined, start) = body.definition(column.max_level, len)?;
            let all = Levels {
                continues: continues.into_iter().map(|own| own.truncated(len)).collect(),
                defined,
            };
            let mut elements = all.entries(self.nesting);
            elements.intersect(&wanted);
            let valid = Some(all.reaching(column.max_level)).filter(|valid| valid.count() < len);
            let levels =
                if wanted.count() == len { all } else { all.map(|own| own.among(&wanted)) };
            let opened = body.values(column, start, valid, &elements)?;
            let valid = match &opened.stored {
                Some(stored) => stored.rows.slice(0..elements.len()).among(&elements),
                None => RowMask::filled(elements.count(), true),
            };
            self.page = Some(OpenPage {
                starts: levels.continues[0].complement(),
                is_element: levels.entries(self.nesting),
                levels,
                read: 0,
                valid: (valid, 0),
                values: (opened.values_of(&elements), 0),
                opened,
            });
        }
        Ok(self.page.take())
    }

    /// Adds a page's next `count` wanted elements to the batch.
    fn decode(
        &mut self,
        page: &mut OpenPage,
        count: usize,
        batch: &mut Gathered,
    ) -> Result<(), Fault> {
        let (valid, next) = &mut page.valid;
        let valid = valid.slice(std::mem::replace(next, *next + count)..*next);
        batch.valid.append(&valid);
        let count = valid.count();
        if count == 0 {
            return Ok(());
        }
        let ((values, next), mut positions) = (&mut page.values, Vec::new());
        let first = values.nth_from(*next, 0).ok_or(Fault::TRUNCATED)?;
        let picks = if values.slice(first..first + count).count() == count {
            *next = first + count;
            Picks::Range(first..*next)
        } else {
            values.positions(next, count, 0, &mut positions);
            Picks::At(&positions, 0)
        };
        match &mut page.opened.values {
            Encoded::Codes(runs) => {
                let waiting = batch.codes.len();
                batch.codes.resize(waiting + picks.len() + SLACK, 0);
                runs.take(&picks, &mut batch.codes[waiting..])?;
                batch.codes.truncate(waiting + picks.len());
                if batch.keeps_codes || batch.codes.len() < PIECE {
                    Ok(())
                } else {
                    self.look_up(batch)
                }
            }
            Encoded::Plain(plain) => {
                self.look_up(batch)?;
                if self.chunk.column.width() == 0 {
                    batch.values.bits.grow(batch.valid.len());
                }
                plain.convert(self.chunk.column.conversion, &picks, &mut batch.values)
            }
        }
    }

    fn look_up(&mut self, batch: &mut Gathered) -> Result<(), Fault> {
        let uses = self.expected(self.remaining);
        self.entries.look_up(&self.chunk, &mut batch.codes, Some(uses), &mut batch.values)?;
        batch.codes.clear();
        Ok(())
    }
}

impl Wanted {
    fn has(&self, row: u32) -> bool {
        let bit = row.wrapping_sub(self.first_row) as usize;
        bit < self.mask.len() && self.mask.get(bit)
    }

    /// Which of a page's levels are in wanted rows. `starts` are those that start its `rows`, and
    /// the levels before them are wanted if that row `is_continued`.
    fn levels(&self, starts: &RowMask, rows: std::ops::Range<u32>, is_continued: bool) -> RowMask {
        let Some(own) = self.among(&rows).or_else(|| is_continued.then(RowMask::default)) else {
            return RowMask::default();
        };
        let (mut wanted, mut places) = (RowMask::filled(starts.len(), false), Vec::new());
        let first = starts.nth_from(0, 0).unwrap_or(starts.len());
        wanted.fill(0..first, is_continued);
        if own.count() == rows.len() {
            wanted.fill(first..starts.len(), true);
            return wanted;
        }
        starts.positions(&mut 0, own.len() + 1, 0, &mut places);
        places.push(starts.len() as u32);
        for (from, to) in own.into_bitmap().set_slices() {
            wanted.fill(places[from] as usize..places[to] as usize, true);
        }
        wanted
    }
}
