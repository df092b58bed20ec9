//! Decodes the selected rows of one chunk, a batch at a time.

use std::cell::RefCell;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::buffer::{MutableBuffer, NullBuffer};
use arrow::datatypes::ArrowNativeType;

use super::entries::Entries;
use super::open::{Encoded, Opened, Ranked};
use super::plain::{Converted, Plain};
use super::rle::SLACK;
use super::simd::{ones, vectorized};
use super::{OpenedPages, Picks, Wanted};
use crate::Result;
use crate::decode::{
    Chunk, Column, ColumnReader, Conversion, Encoding, Fault, Form, Page, RowMask, Values, assemble,
};

/// The CPU decoder's [`ColumnReader`].
pub struct CpuReader {
    chunk: Chunk,
    wanted: Arc<Wanted>,
    pages: Arc<OpenedPages>,
    /// Rows not yet read.
    remaining: usize,
    /// The current page's position in the chunk, and its state if it has been opened.
    page: (usize, Option<Opened>),
    entries: Entries,
}

/// Gives `work` room for the codes and the indices of so many rows.
fn with_scratch<T>(rows: usize, work: impl FnOnce(&mut [u32], &mut [u32]) -> T) -> T {
    thread_local!(static SCRATCH: RefCell<[Vec<u32>; 2]> = RefCell::default());
    SCRATCH.with_borrow_mut(|[codes, indices]| {
        if codes.len() < rows + SLACK {
            codes.resize(rows + SLACK, 0);
            indices.resize(rows + SLACK, 0);
        }
        work(codes, indices)
    })
}

impl ColumnReader for CpuReader {
    fn read(&mut self, rows: &[u32]) -> Result<ArrayRef> {
        self.read_as(rows, Form::Declared)
    }

    fn read_as(&mut self, rows: &[u32], form: Form) -> Result<ArrayRef> {
        let own = self.chunk.column.form;
        let form = if own == Form::Declared { form } else { own };
        match form {
            Form::Narrow if let Some(narrow) = self.chunk.column.narrowed() => {
                self.chunk.column = Arc::new(narrow);
            }
            Form::Coded | Form::Dictionary if let Some(entries) = self.entries_for(rows, form) => {
                let read = |_: &mut _, indices: &mut _| self.read_coded(rows, entries, indices);
                return with_scratch(rows.len(), read)
                    .map_err(|fault| self.chunk.origin.error(fault));
            }
            _ => {}
        }
        let (values, valid) =
            with_scratch(rows.len(), |codes, indices| self.decode(rows, codes, indices))
                .map_err(|fault| self.chunk.origin.error(fault))?;
        finish(&self.chunk.column, values, valid).map_err(|error| self.chunk.origin.error(error))
    }
}

impl CpuReader {
    pub(super) fn new(chunk: Chunk, wanted: Arc<Wanted>, pages: Arc<OpenedPages>) -> Self {
        Self {
            remaining: wanted.mask.count(),
            chunk,
            wanted,
            pages,
            page: (0, None),
            entries: Entries::default(),
        }
    }

    /// Returns the values that are not null, and which of `rows` those are.
    fn decode(
        &mut self,
        rows: &[u32],
        codes: &mut [u32],
        indices: &mut [u32],
    ) -> Result<(Converted, RowMask), Fault> {
        let conversion = self.chunk.column.conversion;
        let mut out = Converted::with_capacity(rows.len(), self.chunk.column.width());
        let mut valid = RowMask::filled(rows.len(), false);
        // Codes wait for the batch's last page, which lets a few of them skip most of a dictionary.
        let mut waiting = 0;
        let mut done = 0;
        while done < rows.len() {
            let (picks, values) = self.next_piece(rows, &mut done, &mut valid, indices)?;
            if let Encoded::Codes(runs) = values {
                runs.take(&picks, &mut codes[waiting..])?;
                waiting += picks.len();
                continue;
            }
            let earlier = &mut codes[..std::mem::take(&mut waiting)];
            self.entries.look_up(&self.chunk, earlier, Some(self.remaining), &mut out)?;
            if let Some(Encoded::Plain(plain)) = self.page.1.as_ref().map(|page| &page.values) {
                plain.convert(conversion, &picks, &mut out)?;
            }
        }
        let uses = Some(self.remaining).filter(|&remaining| remaining > rows.len());
        self.entries.look_up(&self.chunk, &mut codes[..waiting], uses, &mut out)?;
        self.note_read(rows.len());
        Ok((out, valid))
    }

    fn note_read(&mut self, rows: usize) {
        self.remaining = self.remaining.saturating_sub(rows);
        if self.remaining == 0 {
            (self.page.1, self.entries) = (None, Entries::default());
        }
    }

    /// Takes those of `rows`, from `*done` on, that one page holds, and marks the `valid` ones.
    /// Returns their indices among the page's values, and those values.
    fn next_piece<'a>(
        &mut self,
        rows: &'a [u32],
        done: &mut usize,
        valid: &mut RowMask,
        indices: &'a mut [u32],
    ) -> Result<(Picks<'a>, &mut Encoded), Fault> {
        let page_rows = self.seek(rows[*done])?;
        let piece = &rows[*done..];
        let piece = &piece[..piece.partition_point(|&row| row < page_rows.end)];
        let mut picks = Picks::ascending(piece, page_rows.start);
        let opened = self.page.1.as_mut().ok_or(Fault::TRUNCATED)?;
        match &opened.stored {
            Some(stored) => picks = skip_nulls(stored, &picks, valid, *done, indices),
            None => valid.fill(*done..*done + piece.len(), true),
        }
        *done += piece.len();
        Ok((picks, &mut opened.values))
    }

    /// The entries to return `rows` with, if those all have codes and `form` asks for that.
    fn entries_for(&mut self, rows: &[u32], form: Form) -> Option<ArrayRef> {
        let is_coded = |page: &&Arc<Page>| page.header.encoding == Encoding::Dictionary;
        let (first, last) = (*rows.first()?, *rows.last()?);
        let pages =
            self.chunk.pages.iter().skip(self.page.0).skip_while(|page| page.rows.end <= first);
        pages
            .clone()
            .take_while(|page| page.rows.start <= last)
            .all(|page| is_coded(&page))
            .then_some(())?;
        let uses = pages.take_while(is_coded).map(|page| page.rows.len()).sum::<usize>();
        self.entries.coded(&self.chunk, form, uses.min(self.remaining))
    }

    fn read_coded(
        &mut self,
        rows: &[u32],
        entries: ArrayRef,
        indices: &mut [u32],
    ) -> Result<ArrayRef, Fault> {
        let mut codes = vec![0; rows.len() + SLACK];
        let (mut valid, mut done, mut count) = (RowMask::filled(rows.len(), false), 0, 0);
        while done < rows.len() {
            // A page of nothing but nulls has no runs.
            if let (picks, Encoded::Codes(runs)) =
                self.next_piece(rows, &mut done, &mut valid, indices)?
            {
                runs.take(&picks, &mut codes[count..])?;
                count += picks.len();
            }
        }
        codes.truncate(count);
        self.note_read(rows.len());
        Entries::array(codes, &valid, entries)
    }

    /// Opens the page that holds `row`, and returns its rows.
    fn seek(&mut self, row: u32) -> Result<std::ops::Range<u32>, Fault> {
        let page = loop {
            let page = self.chunk.pages.get(self.page.0).ok_or(Fault::TRUNCATED)?;
            if row < page.rows.end {
                break page;
            }
            self.page = (self.page.0 + 1, None);
        };
        if self.page.1.is_none() {
            let wanted = self.wanted.among(&page.rows).ok_or(Fault::TRUNCATED)?;
            self.page.1 = Some(match self.chunk.column.conversion {
                Conversion::Presence(level) => {
                    let present = self.pages.levels(&self.chunk, page, level, wanted.len())?;
                    Opened { stored: None, values: Encoded::Plain(Plain::Bits(present)) }
                }
                _ => {
                    let opened = self.pages.open(&self.chunk, page, &wanted)?;
                    self.pages.keep(&self.chunk, page, &opened, &wanted, &wanted);
                    opened
                }
            });
        }
        Ok(page.rows.clone())
    }
}

/// Turns rows of a page into indices of its values, and marks in `valid`, from `first` on,
/// the rows that have one.
fn skip_nulls<'a>(
    stored: &Ranked,
    rows: &Picks,
    valid: &mut RowMask,
    first: usize,
    indices: &'a mut [u32],
) -> Picks<'a> {
    match *rows {
        Picks::Range(ref rows) => {
            valid.add_at(first, &stored.rows.slice(rows.clone()));
            Picks::Range(stored.rank(rows.start)..stored.rank(rows.end))
        }
        Picks::At(rows, base) => vectorized(
            #[inline(always)]
            move |_| {
                let mut count = 0;
                for (group, rows) in rows.chunks(64).enumerate() {
                    let mut word = 0;
                    for &row in rows {
                        let (rank, present) = stored.rank_and_bit((row - base) as usize);
                        indices[count] = rank;
                        count += present as usize;
                        word = (word | present).rotate_right(1);
                    }
                    valid.add_word(first + group * 64, word >> (64 - rows.len()));
                }
                Picks::ascending(&indices[..count], 0)
            },
        ),
    }
}

/// Makes the array whose `valid` rows hold `converted`, and whose other rows are null.
pub fn finish(
    column: &Column,
    converted: Converted,
    valid: RowMask,
) -> Result<ArrayRef, arrow::error::ArrowError> {
    let has_nulls = converted.len < valid.len();
    let values = match column.width() {
        0 => {
            let mut bits = valid.clone();
            bits.retain(&converted.bits);
            Values::Bits(bits.into_bitmap())
        }
        width => {
            let mut buffer = converted.values;
            if has_nulls {
                buffer = spread(&buffer, width, &valid);
            }
            match column.conversion {
                Conversion::Views { .. } => Values::Views(buffer.into(), converted.buffers),
                _ => Values::Fixed(buffer.into()),
            }
        }
    };
    let nulls = has_nulls.then(|| NullBuffer::new(valid.into_bitmap()));
    // SAFETY: every view is zero or from `Strings::append_views`, which checks the text and
    // keeps the buffer; a dictionary's are renumbered to where its buffer was added.
    unsafe { assemble(column, values, nulls) }
}

/// Moves consecutive values to the `valid` rows. The other rows are zero.
fn spread(packed: &MutableBuffer, width: usize, valid: &RowMask) -> MutableBuffer {
    fn typed<T: ArrowNativeType>(packed: &MutableBuffer, out: &mut MutableBuffer, valid: &RowMask) {
        let mut packed = packed.typed_data::<T>();
        vectorized(
            #[inline(always)]
            |_| {
                for (out, &word) in out.typed_data_mut::<T>().chunks_mut(64).zip(valid.words()) {
                    let own;
                    (own, packed) = packed.split_at(word.count_ones() as usize);
                    if own.len() == out.len() {
                        out.copy_from_slice(own);
                    } else {
                        (own.iter().zip(ones(word))).for_each(|(&value, row)| out[row] = value);
                    }
                }
            },
        );
    }
    let mut out = MutableBuffer::from_len_zeroed(valid.len() * width);
    match width {
        _ if packed.is_empty() => {}
        1 => typed::<u8>(packed, &mut out, valid),
        2 => typed::<u16>(packed, &mut out, valid),
        4 => typed::<u32>(packed, &mut out, valid),
        8 => typed::<u64>(packed, &mut out, valid),
        16 => typed::<u128>(packed, &mut out, valid),
        _ => (packed.chunks_exact(width).zip(valid.iter()))
            .for_each(|(value, row)| out[row * width..][..width].copy_from_slice(value)),
    }
    out
}
