//! Plans the result of a `select`: what form each column takes on the device, and how much room it needs.

use bytemuck::{Zeroable, cast_slice};

use super::memory::{Arena, Lifetime};
use super::pages::{LoadedPages, Reads};
use super::queue::{Landing, Queue};
use super::stage::copy::UNIT;
use super::stage::gather::{self, Form, Output, Summary, TILE};
use super::stage::mask::{Masks, Unpacked, bits_len};
use super::stage::{Extent, has_codes, list, plain_len};
use crate::Result;
use crate::decode::{Chunk, Conversion, Demand, Encoding, Slice};

/// The host reads a dictionary of strings if it has at most this many entries for each selected
/// row. Otherwise the device copies the few strings that are wanted.
const ENTRIES_A_ROW: usize = 8;
/// A guess at how many bytes a `DELTA_BYTE_ARRAY` value takes from those before it.
const SHARED_BYTES: usize = 32;

/// A buffer of the result on the device.
#[derive(Clone, Copy, Default)]
pub struct Region {
    /// Where it is, or zero if there is none.
    pub address: u64,
    /// Its capacity.
    pub len: usize,
}

/// One array of the result: a flat column, a list, or a list's elements.
#[derive(Clone, Copy)]
pub struct Part {
    pub form: Form,
    /// Bytes for each row of `values`, or zero for a bit.
    pub width: usize,
    /// Its rows. For a list's elements it is only a bound.
    pub count: usize,
    /// Its position among the summaries, and the summary's address.
    pub index: usize,
    pub summary: u64,
    pub values: Region,
    pub validity: Region,
    pub contents: Region,
    /// Arrow's offsets, in a result that stays on the device.
    pub offsets: Region,
}

/// One chunk's share of the result.
#[derive(Clone, Copy)]
pub enum Shape<P = Part> {
    Flat(P),
    /// The lists, and their elements.
    List(P, P),
    /// Whether a struct around a list is there. The answer is the part's validity.
    Presence(P),
}

/// What the host knows of the number of a part's rows before the device has run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Count {
    Known,
    /// A list's elements are counted on the device.
    Bounded,
}

impl<P> Shape<P> {
    /// The same shape of other parts.
    pub fn try_map<Q>(self, mut map: impl FnMut(P, Count) -> Result<Q>) -> Result<Shape<Q>> {
        Ok(match self {
            Self::Flat(part) => Shape::Flat(map(part, Count::Known)?),
            Self::List(lists, elements) => {
                Shape::List(map(lists, Count::Known)?, map(elements, Count::Bounded)?)
            }
            Self::Presence(part) => Shape::Presence(map(part, Count::Known)?),
        })
    }
}

/// The result of a call whose gathering has been queued.
pub struct Gathered {
    /// For each chunk of each slice, in order.
    pub shapes: Vec<Shape>,
    summaries: Landing,
}

impl Gathered {
    /// What the device found, once the call has finished.
    pub fn summaries(&self, queue: &mut Queue) -> Vec<Summary> {
        cast_slice(queue.landed(self.summaries).as_ref()).to_vec()
    }

    /// Whether every string had room.
    pub fn has_fit(summaries: &[Summary]) -> bool {
        summaries.iter().all(|summary| summary.total == summary.contents_len)
    }
}

#[derive(PartialEq, Eq)]
enum Nulls {
    Possible,
    Impossible,
}

struct Layouter<'a> {
    queue: &'a mut Queue,
    pages: &'a LoadedPages,
    /// Holds a result that stays on the device.
    kept: Option<&'a mut Arena>,
    /// What an earlier attempt found, if its strings did not fit.
    earlier: &'a [Summary],
    summaries: u64,
    parts: usize,
    lists: Vec<Output>,
    leaves: Vec<Output>,
}

/// At least as many as the chunk's selected values, when `rows` of it are selected.
fn most_values(chunk: &Chunk, rows: usize) -> usize {
    match chunk.column.list {
        Some(_) => chunk.pages.iter().map(|page| page.header.values as usize).sum(),
        None => rows,
    }
}

/// About the device memory that a slice's result takes, by the same measure as its [`Demand`].
pub fn result_bytes(slice: &Slice) -> usize {
    let rows = slice.mask.count();
    slice.chunks.iter().map(|chunk| most_values(chunk, rows) * Demand::RESULT_BYTES_A_VALUE).sum()
}

fn entries(chunk: &Chunk) -> usize {
    chunk.dictionary.as_ref().map_or(0, |page| page.header.values as usize)
}

fn form(chunk: &Chunk, rows: usize, kept: Option<&Arena>) -> Form {
    let is_worth_reading = entries(chunk) <= most_values(chunk, rows) * ENTRIES_A_ROW;
    match chunk.column.conversion {
        Conversion::Views { .. } if kept.is_some() || !has_codes(chunk) || !is_worth_reading => {
            Form::Lengths
        }
        Conversion::Views { .. } if chunk.is_all_codes() => Form::Codes,
        Conversion::Views { .. } => Form::LengthsOrCodes,
        _ => Form::Values,
    }
}

fn reads_dictionary(chunk: &Chunk, form: Form) -> bool {
    let reads_values = !matches!(chunk.column.conversion, Conversion::Presence(_));
    reads_values && has_codes(chunk) && matches!(form, Form::Values | Form::Lengths)
}

/// Room for `count` strings. It is a bound unless strings repeat bytes that are stored once.
fn string_bytes(chunk: &Chunk, form: Form, count: usize) -> usize {
    let (mut bytes, mut coded, mut sharing) = (0, 0, 0);
    for page in &chunk.pages {
        let values = page.header.values as usize;
        match page.header.encoding {
            Encoding::Dictionary => coded += values,
            Encoding::DeltaByteArray => {
                (bytes, sharing) = (bytes + page.plain_len(), sharing + values)
            }
            _ => bytes += page.plain_len(),
        }
    }
    if let Some(dictionary) = chunk.dictionary.as_ref().filter(|_| reads_dictionary(chunk, form)) {
        let len = dictionary.plain_len();
        bytes += len + len.div_ceil(entries(chunk).max(1)) * coded.min(count);
    }
    bytes + SHARED_BYTES * sharing.min(count)
}

impl Layouter<'_> {
    /// A buffer that only this call's kernels use.
    fn scratch(&mut self, len: usize) -> Result<Region> {
        let len = len.max(1).next_multiple_of(UNIT);
        Ok(Region { address: self.queue.take(len, Lifetime::Call)?, len })
    }

    /// A buffer of the Arrow array.
    fn region(&mut self, len: usize) -> Result<Region> {
        let Some(arena) = &mut self.kept else {
            return self.scratch(len);
        };
        let len = len.max(1).next_multiple_of(UNIT);
        Ok(Region { address: arena.take(len, Lifetime::Pass)?, len })
    }

    /// Takes the buffers that every part has, and completes `output` with them.
    fn part(
        &mut self,
        output: &mut Output,
        form: Form,
        width: usize,
        nulls: Nulls,
    ) -> Result<Part> {
        let count = output.count as usize;
        let has_lengths = matches!(form, Form::Lengths | Form::LengthsOrCodes);
        let values_len = if width == 0 { bits_len(count) } else { count * width };
        let mut part = Part {
            form,
            width,
            count,
            index: self.parts,
            summary: self.summaries + (self.parts * size_of::<Summary>()) as u64,
            values: if has_lengths { self.scratch(values_len) } else { self.region(values_len) }?,
            validity: Region::default(),
            contents: Region::default(),
            offsets: Region::default(),
        };
        self.parts += 1;
        if nulls == Nulls::Possible {
            part.validity = self.region(bits_len(count))?;
        }
        if has_lengths {
            output.sums = self.scratch(count.div_ceil(TILE) * 8)?.address;
        }
        if has_lengths && self.kept.is_some() {
            part.offsets = self.region((count + 1) * 4)?;
        }
        *output = Output {
            summary: part.summary,
            values: part.values.address,
            validity: part.validity.address,
            offsets: part.offsets.address,
            width: width as u32,
            form: form as u8,
            ..*output
        };
        Ok(part)
    }

    fn leaf(&mut self, chunk: &Chunk, form: Form, mut output: Output) -> Result<Part> {
        let column = &chunk.column;
        let width = match form {
            Form::Values => column.width(),
            Form::Codes if entries(chunk) <= 1 << 8 => 1,
            Form::Codes if entries(chunk) <= 1 << 16 => 2,
            _ => 4,
        };
        let nullable =
            column.max_level > 0 && !matches!(column.conversion, Conversion::Presence(_));
        let nulls = if nullable { Nulls::Possible } else { Nulls::Impossible };
        let mut part = self.part(&mut output, form, width, nulls)?;
        if output.sums != 0 {
            let found = self.earlier.get(part.index).map(|summary| summary.total as usize);
            let len = found.unwrap_or_else(|| string_bytes(chunk, form, part.count));
            part.contents = self.region(len)?;
            (output.contents, output.capacity) = (part.contents.address, part.contents.len as u64);
        }
        self.leaves.push(output);
        Ok(part)
    }

    fn chunk(&mut self, chunk: &Chunk, form: Form, rows: Output) -> Result<Shape> {
        let column = self.pages.column(self.queue, chunk)?;
        let mut output = Output { column, ..rows };
        let Some(list) = &chunk.column.list else {
            return self.leaf(chunk, form, output).map(Shape::Flat);
        };
        let most = most_values(chunk, 0);
        output.shared_rows = self.queue.put(&self.pages.list_rows(self.queue, chunk)?)?;
        output.own_rows = self.scratch(chunk.pages.len() * size_of::<Extent>())?.address;
        output.capacity = most as u64;
        output.element_level = list.element_level;
        output.valid_level = list.element_level.saturating_sub(1);
        let lists = self.part(&mut output, Form::Lengths, 4, Nulls::Possible)?;
        if let Conversion::Presence(valid_level) = chunk.column.conversion {
            self.lists.push(Output { valid_level, ..output });
            return Ok(Shape::Presence(lists));
        }
        output.contents = self.scratch(most * 4)?.address;
        self.lists.push(output);
        let elements = Output {
            column,
            rows: output.contents,
            parent: output.summary,
            count: most as u32,
            ..Output::zeroed()
        };
        Ok(Shape::List(lists, self.leaf(chunk, form, elements)?))
    }
}

/// Queues the decoding of the slices' selected rows into device memory: into `kept`, if the result
/// is to stay there in Arrow's own layout. `earlier` has the sizes that a first attempt found.
pub fn launch(
    queue: &mut Queue,
    pages: &mut LoadedPages,
    masks: &Masks,
    slices: &[Slice],
    kept: Option<&mut Arena>,
    earlier: &[Summary],
) -> Result<Gathered> {
    let counts: Vec<_> = slices.iter().map(|slice| slice.mask.count()).collect();
    let mut chunks = Vec::new();
    for (index, slice) in slices.iter().enumerate() {
        let form = |chunk| form(chunk, counts[index], kept.as_deref());
        chunks.extend(slice.chunks.iter().map(|chunk| (index, chunk, form(chunk))));
    }
    let loads = chunks
        .iter()
        .map(|&(_, chunk, form)| (chunk, Reads::dictionary_if(reads_dictionary(chunk, form))));
    pages.load(queue, &loads.collect::<Vec<_>>())?;
    let rows = masks.unpack(queue, slices.iter(), Unpacked::Rows)?;

    let lists = chunks.iter().filter(|(_, chunk, _)| chunk.column.list.is_some()).count();
    let summaries_len = (chunks.len() + lists).max(1) * size_of::<Summary>();
    let summaries = queue.put(&vec![0u8; summaries_len])?;
    let mut layouter = Layouter {
        queue,
        pages,
        kept,
        earlier,
        summaries,
        parts: 0,
        lists: Vec::new(),
        leaves: Vec::new(),
    };
    let plan = |&(slice, chunk, form): &(usize, &Chunk, Form)| {
        let rows = Output {
            rows: rows[slice],
            first_row: slices[slice].first_row,
            count: counts[slice] as u32,
            ..Output::zeroed()
        };
        layouter.chunk(chunk, form, rows)
    };
    let shapes = chunks.iter().map(plan).collect::<Result<_>>()?;
    let Layouter { lists, leaves, .. } = layouter;
    queue.timed_bytes = chunks.iter().map(|(_, chunk, _)| plain_len(chunk)).sum();
    list::launch(queue, lists)?;
    gather::launch(queue, leaves)?;
    Ok(Gathered { shapes, summaries: queue.fetch(summaries, summaries_len)? })
}
