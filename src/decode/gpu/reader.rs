//! Brings a result to the host, and cuts it into batches.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, ListArray, make_view};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, OffsetBuffer};
use bytemuck::cast_slice;
use bytes::Bytes;

use super::queue::{Landing, Queue};
use super::select::{Count, Gathered, Part, Region, Shape};
use super::stage::copy::{Copies, UNIT};
use super::stage::gather::{Form, IS_CODE, Summary};
use crate::decode::{
    Chunk, Column, ColumnReader, Conversion, Fault, Origin, Page, Values, assemble,
};
use crate::{Error, Result};

/// From this size, a buffer of known length is left to a copy engine. Shorter ones share a launch.
const SHORTEST_COPY: usize = 4 << 20;
/// The longest string that a view holds itself.
const INLINE: usize = 12;

/// A part on its way to the host.
#[derive(Clone, Copy)]
pub struct Arriving {
    part: Part,
    values: Landing,
    /// Whether a copy engine brings the values, which are then counted already.
    is_copied: bool,
    validity: Option<Landing>,
    contents: Option<Landing>,
}

/// Queues the download of a result.
pub fn download(queue: &mut Queue, gathered: &Gathered) -> Result<Vec<Shape<Arriving>>> {
    let mut downloads = Copies::default();
    let mut download = |part: Part, count: Count| {
        let mut add = |queue: &mut Queue, region: Region, field: usize| {
            let (landing, found_len) = (queue.landing(region.len)?, part.summary + field as u64);
            downloads.add_found(region.address, landing.address, region.len, found_len);
            Ok::<_, Error>(landing)
        };
        let is_copied = count == Count::Known && part.values.len >= SHORTEST_COPY;
        let values = match is_copied {
            true => queue.fetch(part.values.address, part.values.len)?,
            false => add(queue, part.values, offset_of!(Summary, values_len))?,
        };
        let mut optional =
            |region: Region, field| (region.len > 0).then(|| add(queue, region, field));
        Ok(Arriving {
            part,
            values,
            is_copied,
            validity: optional(part.validity, offset_of!(Summary, validity_len)).transpose()?,
            contents: optional(part.contents, offset_of!(Summary, contents_len)).transpose()?,
        })
    };
    let shapes = gathered.shapes.iter().map(|shape| shape.try_map(&mut download));
    let shapes = shapes.collect::<Result<_>>()?;
    downloads.launch(queue)?;
    Ok(shapes)
}

/// Makes the reader of a chunk whose download has finished.
pub fn reader(
    queue: &mut Queue,
    chunk: &Chunk,
    shape: Shape<Arriving>,
    summaries: &[Summary],
) -> Result<Box<dyn ColumnReader>> {
    let shape = shape.try_map(|arriving, _| {
        let (part, summary) = (arriving.part, summaries[arriving.part.index]);
        let mut collect = |landing: Option<Landing>, len: u64, is_counted: bool| {
            if !is_counted {
                queue.count_download((len as usize).next_multiple_of(UNIT));
            }
            landing.map_or(Bytes::new(), |landing| queue.landed(landing).into_result(len as usize))
        };
        Ok(Arrived {
            form: part.form,
            width: part.width,
            values: collect(Some(arriving.values), summary.values_len, arriving.is_copied),
            validity: collect(arriving.validity, summary.validity_len, false),
            contents: collect(arriving.contents, summary.contents_len, arriving.contents.is_none()),
            next: 0,
        })
    })?;
    let has_codes = |rows: &Arrived| matches!(rows.form, Form::Codes | Form::LengthsOrCodes);
    let (Shape::Flat(leaf) | Shape::List(_, leaf) | Shape::Presence(leaf)) = &shape;
    Ok(Box::new(GpuReader {
        maker: ArrayMaker {
            column: chunk.column.clone(),
            origin: chunk.origin.clone(),
            unread: chunk.dictionary.clone().filter(|_| has_codes(leaf)),
            dictionary: Dictionary::default(),
        },
        shape,
    }))
}

/// A part on the host, and how far it has been read.
struct Arrived {
    form: Form,
    width: usize,
    values: Bytes,
    /// Empty if no row is null.
    validity: Bytes,
    /// The strings that have not been read.
    contents: Bytes,
    next: usize,
}

/// Arrow counts all of a buffer that it allocated, but only the slice of one that it did not.
fn bits(bytes: &Bytes, rows: &Range<usize>) -> BooleanBuffer {
    let own = bytes.slice(rows.start / 8..rows.end.div_ceil(8));
    BooleanBuffer::new(own.into(), rows.start % 8, rows.len())
}

impl Arrived {
    /// Moves over the next `count` rows, and returns them with their nulls.
    fn advance(&mut self, count: usize) -> Result<(Range<usize>, Option<NullBuffer>)> {
        let rows = self.next..self.next + count;
        let len = self.values.len().checked_div(self.width).unwrap_or(self.values.len() * 8);
        if rows.end > len {
            return Err(Error::OutOfRange {
                what: "selected row",
                index: rows.end as u64 - 1,
                len: len as u64,
            });
        }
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

    /// Long entries are copied, since the page may lie in pinned memory.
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
struct ArrayMaker {
    column: Arc<Column>,
    origin: Origin,
    /// The dictionary page, until the first batch needs it.
    unread: Option<Arc<Page>>,
    dictionary: Dictionary,
}

impl ArrayMaker {
    fn read(&mut self, from: &mut Arrived, count: usize) -> Result<ArrayRef> {
        let (rows, nulls) = from.advance(count)?;
        let values = match from.form {
            Form::Values if from.width == 0 => Values::Bits(bits(&from.values, &rows)),
            // An empty slice is not aligned.
            Form::Values if count == 0 => Values::Fixed(Buffer::from_slice_ref::<u8, _>([])),
            Form::Values => Values::Fixed(from.values(&rows).into()),
            _ if count == 0 => Values::Views(Vec::new().into(), Vec::new()),
            _ => (self.strings(from, &rows, nulls.as_ref()))
                .map_err(|fault| self.origin.error(fault))?,
        };
        // SAFETY: each view is zero, or was made from bytes of the buffer that it names. Those
        // were checked as UTF-8 where the column needs it, by `Dictionary::read` or `bytes_copy`.
        Ok(unsafe { assemble(&self.column, values, nulls) }?)
    }

    fn strings(
        &mut self,
        from: &mut Arrived,
        rows: &Range<usize>,
        nulls: Option<&NullBuffer>,
    ) -> Result<Values, Fault> {
        if let Some(page) = &self.unread {
            let is_utf8 = self.column.conversion == Conversion::Views { utf8: true };
            (self.dictionary, self.unread) = (Dictionary::read(page, is_utf8)?, None);
        }
        let (dictionary, words) = (&self.dictionary, from.values(rows));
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

struct GpuReader {
    maker: ArrayMaker,
    shape: Shape<Arrived>,
}

impl ColumnReader for GpuReader {
    fn read(&mut self, rows: &[u32]) -> Result<ArrayRef> {
        let count = rows.len();
        match &mut self.shape {
            Shape::Flat(values) => self.maker.read(values, count),
            Shape::Presence(lists) => {
                let (_, nulls) = lists.advance(count)?;
                let present =
                    nulls.map_or_else(|| BooleanBuffer::new_set(count), NullBuffer::into_inner);
                Ok(Arc::new(BooleanArray::new(present, None)))
            }
            Shape::List(lists, elements) => {
                let (rows, nulls) = lists.advance(count)?;
                let lengths = lists.values(&rows);
                let lengths =
                    lengths.as_chunks().0.iter().map(|&len| u32::from_le_bytes(len) as usize);
                let offsets = OffsetBuffer::<i32>::from_lengths(lengths);
                let values = self.maker.read(elements, offsets[count] as usize)?;
                let list = self.maker.column.list.as_ref().expect("only a list has this shape");
                let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
                let array = ListArray::try_new(list.element.clone(), offsets, values, nulls);
                Ok(Arc::new(array.map_err(|error| self.maker.origin.error(error))?))
            }
        }
    }
}
