//! Makes Arrow arrays of the values that have come down, a batch at a time.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, make_view};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use bytemuck::cast_slice;
use bytes::Bytes;

use super::coded;
use super::stage::gather::{Form, IS_CODE};
use crate::decode::cpu::coded_entries;
use crate::decode::{self, Chunk, Conversion, Fault, Page, Values, assemble};
use crate::{Error, Result};

/// The longest string that a view holds itself.
const INLINE: usize = 12;

/// A part on the host, and how far it has been read.
pub struct Arrived {
    pub form: Form,
    pub width: usize,
    pub values: Bytes,
    /// Empty if no row is null.
    pub validity: Bytes,
    /// The strings that have not been read.
    pub contents: Bytes,
    pub next: usize,
}

/// Where `count` rows from `first` on end, if that is within the `len` that were selected.
pub fn rows_end(first: usize, count: usize, len: usize) -> Result<usize> {
    match first + count {
        end if end <= len => Ok(end),
        end => {
            Err(Error::OutOfRange { what: "selected row", index: end as u64 - 1, len: len as u64 })
        }
    }
}

/// Arrow counts all of a buffer that it allocated, but only the slice of one that it did not.
fn bits(bytes: &Bytes, rows: &Range<usize>) -> BooleanBuffer {
    let own = bytes.slice(rows.start / 8..rows.end.div_ceil(8));
    BooleanBuffer::new(own.into(), rows.start % 8, rows.len())
}

impl Arrived {
    fn len(&self) -> usize {
        self.values.len().checked_div(self.width).unwrap_or(self.values.len() * 8)
    }

    /// Moves over the next `count` rows, and returns them with their nulls.
    fn advance(&mut self, count: usize) -> Result<(Range<usize>, Option<NullBuffer>)> {
        let rows = self.next..rows_end(self.next, count, self.len())?;
        self.next = rows.end;
        let nulls =
            (!self.validity.is_empty()).then(|| NullBuffer::new(bits(&self.validity, &rows)));
        Ok((rows, nulls))
    }

    fn values(&self, rows: &Range<usize>) -> Bytes {
        self.values.slice(rows.start * self.width..rows.end * self.width)
    }
}

/// A dictionary of strings, as views of the first buffer of an array.
#[derive(Default)]
struct Dictionary {
    views: Vec<u128>,
    long: Buffer,
}

impl Dictionary {
    /// Stands for an entry that is not UTF-8, which is a fault only if a row has it.
    const NOT_UTF8: u128 = !0;

    /// Long entries are copied, so that an array holds nothing else of the page.
    fn read(page: &Page, is_utf8: bool) -> Result<Self, Fault> {
        let plain = page.decompress(usize::MAX)?;
        let (mut rest, mut views, mut long) = (&plain[..], Vec::new(), Vec::new());
        for _ in 0..page.header.values {
            let (len, after) = rest.split_first_chunk().ok_or(Fault::TRUNCATED)?;
            let entry;
            (entry, rest) = (after.split_at_checked(u32::from_le_bytes(*len) as usize))
                .ok_or(Fault::TRUNCATED)?;
            let is_sound = !is_utf8 || simdutf8::basic::from_utf8(entry).is_ok();
            views.push(if is_sound {
                make_view(entry, 0, long.len() as u32)
            } else {
                Self::NOT_UTF8
            });
            if entry.len() > INLINE {
                long.extend_from_slice(entry);
            }
        }
        long.shrink_to_fit();
        let long = Buffer::from_vec(long);
        Ok(Self { views, long })
    }

    fn view(&self, code: u32) -> Result<u128, Fault> {
        match self.views.get(code as usize) {
            None => Err(Fault::BAD_CODE),
            Some(&Self::NOT_UTF8) => Err(Fault::BAD_UTF8),
            Some(&view) => Ok(view),
        }
    }

    fn views<T: Copy + Into<u32>>(
        &self,
        codes: &[T],
        nulls: Option<&NullBuffer>,
    ) -> Result<Vec<u128>, Fault> {
        let mut views = vec![0; codes.len()];
        let mut fill = |row: usize| self.view(codes[row].into()).map(|view| views[row] = view);
        match nulls {
            Some(nulls) => nulls.valid_indices().try_for_each(&mut fill)?,
            None => (0..codes.len()).try_for_each(&mut fill)?,
        }
        Ok(views)
    }
}

/// Makes arrays of a column's values.
pub struct ArrayMaker {
    from: Arrived,
    /// It has no data pages, and a dictionary only if codes of strings have come down.
    chunk: Chunk,
    /// Whether that page may lie in pinned memory, as it does until the first batch.
    is_pinned: bool,
    /// The two forms of the dictionary, each made when a batch first needs it.
    dictionary: Option<Dictionary>,
    entries: Option<Option<ArrayRef>>,
}

impl ArrayMaker {
    /// Codes of anything but strings must come with their `entries`.
    pub fn new(chunk: &Chunk, from: Arrived, entries: Option<ArrayRef>) -> Self {
        let (is_pinned, mut chunk) = (chunk.resident.is_none(), coded::dictionary_of(chunk));
        if entries.is_some() || matches!(from.form, Form::Values | Form::Lengths) {
            chunk.dictionary = None;
        }
        Self { from, chunk, is_pinned, dictionary: None, entries: entries.map(Some) }
    }

    /// The entries to return codes with, if the column's form or else `form` asks for that.
    fn entries(&mut self, form: decode::Form) -> Option<ArrayRef> {
        use decode::Form::{Coded, Declared, Dictionary};
        let (chunk, uses) = (&self.chunk, self.from.len());
        let form = if chunk.column.form == Declared { form } else { chunk.column.form };
        if self.from.form != Form::Codes || !matches!(form, Coded | Dictionary) {
            return None;
        }
        let make = || coded::pays(chunk, form, uses).then(|| coded_entries(chunk, form))?;
        self.entries.get_or_insert_with(make).clone()
    }

    /// The next `count` values, in `form` if they have come down so.
    pub fn read(&mut self, count: usize, form: decode::Form) -> Result<ArrayRef> {
        // The entries of strings refer to their page, and must not hold a pass's slab.
        if std::mem::take(&mut self.is_pinned) {
            self.chunk.dictionary =
                self.chunk.dictionary.take().map(|page| Arc::new(page.deep_copy()));
        }
        let (rows, nulls) = self.from.advance(count)?;
        if let Some(entries) = self.entries(form) {
            return Ok(coded::array(&self.from.values(&rows), self.from.width, nulls, entries));
        }
        let from = &self.from;
        let values = match from.form {
            Form::Values if from.width == 0 => Values::Bits(bits(&from.values, &rows)),
            // An empty slice is not aligned.
            Form::Values if count == 0 => Values::Fixed(Buffer::from_slice_ref::<u8, _>([])),
            Form::Values => Values::Fixed(from.values(&rows).into()),
            _ if count == 0 => Values::Views(Vec::new().into(), Vec::new()),
            _ => (self.strings(&rows, nulls.as_ref()))
                .map_err(|fault| self.chunk.origin.error(fault))?,
        };
        // SAFETY: each view is zero, or was made from bytes of the buffer that it names. Those
        // were checked as UTF-8 where the column needs it, by `Dictionary::read` or `bytes_copy`.
        Ok(unsafe { assemble(&self.chunk.column, values, nulls) }?)
    }

    fn strings(
        &mut self,
        rows: &Range<usize>,
        nulls: Option<&NullBuffer>,
    ) -> Result<Values, Fault> {
        if let (None, Some(page)) = (&self.dictionary, &self.chunk.dictionary) {
            let is_utf8 = self.chunk.column.conversion == Conversion::Views { utf8: true };
            self.dictionary = Some(Dictionary::read(page, is_utf8)?);
        }
        let (dictionary, from) = (&*self.dictionary.get_or_insert_default(), &mut self.from);
        let words = from.values(rows);
        let mut buffers =
            Vec::from_iter(Some(dictionary.long.clone()).filter(|long| !long.is_empty()));
        let views = match (from.form, from.width) {
            (Form::Codes, 1) => dictionary.views(&words, nulls)?,
            (Form::Codes, 2) => dictionary.views::<u16>(cast_slice(&words), nulls)?,
            (Form::Codes, _) => dictionary.views::<u32>(cast_slice(&words), nulls)?,
            _ => {
                let (mut views, mut at, mut has_long) = (Vec::with_capacity(rows.len()), 0, false);
                for &word in cast_slice::<u8, u32>(&words) {
                    if word & IS_CODE != 0 {
                        views.push(dictionary.view(word ^ IS_CODE)?);
                        continue;
                    }
                    let string =
                        from.contents.get(at..at + word as usize).ok_or(Fault::TRUNCATED)?;
                    let offset =
                        u32::try_from(at).or(Err(Fault("a batch has 4 GiB of strings")))?;
                    views.push(make_view(string, buffers.len() as u32, offset));
                    has_long |= string.len() > INLINE;
                    at += string.len();
                }
                let own = from.contents.split_to(at);
                buffers.extend(has_long.then(|| own.into()));
                views
            }
        };
        Ok(Values::Views(views.into(), buffers))
    }
}
