//! Plans the result of a `select`: what form each column takes on the device, and how much room it needs.

use arrow::array::ArrayRef;
use bytemuck::{Zeroable, cast_slice};

use super::coded;
use super::memory::{Arena, Lifetime};
use super::pages::{LoadedPages, Reads};
use super::queue::{Landing, Queue};
use super::stage::copy::UNIT;
use super::stage::gather::{self, Form, Output, Summary, TILE};
use super::stage::list::{self, List, SPAN_BYTES};
use super::stage::mask::{Masks, Unpacked, bits_len};
use super::stage::{Extent, has_codes, plain_len};
use crate::decode::{Chunk, Conversion, Demand, Encoding, Nesting, Slice};
use crate::{Error, Result};

/// The host reads a dictionary of strings if it has at most this many entries for each selected
/// value. Otherwise the device copies the few strings that are wanted.
const ENTRIES_A_VALUE: usize = 8;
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

/// One array of the result: a flat column, or the levels or the entries of a leaf in a list.
#[derive(Clone, Copy)]
pub struct Part {
    pub form: Form,
    /// Bytes for each row of `values`, or zero for a bit.
    pub width: usize,
    /// Its rows. For the entries of a list it is only a bound.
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
    /// A leaf in a list: its levels, and its entries. The levels are bitmaps in `values` or, in a
    /// result that stays on the device, a list's `offsets` and `validity`.
    List(P, P),
}

/// What the host knows of the number of a part's rows before the device has run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Count {
    Known,
    /// A list's levels and entries are counted on the device.
    Bounded,
}

impl<P> Shape<P> {
    /// The same shape of other parts.
    pub fn try_map<Q>(self, mut map: impl FnMut(P, Count) -> Result<Q>) -> Result<Shape<Q>> {
        Ok(match self {
            Self::Flat(part) => Shape::Flat(map(part, Count::Known)?),
            Self::List(levels, entries) => {
                Shape::List(map(levels, Count::Bounded)?, map(entries, Count::Bounded)?)
            }
        })
    }
}

/// The result of a call whose gathering has been queued.
pub struct Gathered {
    /// For each chunk of each slice, in order.
    pub shapes: Vec<Shape>,
    /// For each of them, the entries of its dictionary if the plan has had to make them.
    pub entries: Vec<Option<ArrayRef>>,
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
    lists: Vec<(List, usize)>,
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

/// About how many values the chunk has in so many of its `rows`.
fn expected_values(chunk: &Chunk, rows: usize) -> usize {
    if chunk.column.list.is_none() {
        return rows;
    }
    let sharing = chunk.pages.chunk_by(|a, b| a.rows == b.rows);
    let all_rows: usize = sharing.map(|pages| pages[0].rows.len()).sum();
    most_values(chunk, rows).saturating_mul(rows).div_ceil(all_rows.max(1))
}

/// The form that `rows` of a chunk take on the device.
///
/// The host can always turn the codes of strings into values. It can use other codes only if their
/// dictionary converts, so those entries are made here, and returned too.
fn form(chunk: &Chunk, rows: usize, kept: Option<&Arena>) -> (Form, Option<ArrayRef>) {
    let is_string = matches!(chunk.column.conversion, Conversion::Views { .. });
    let plain = if is_string { Form::Lengths } else { Form::Values };
    if kept.is_some() || !has_codes(chunk) {
        return (plain, None);
    }
    let (uses, asked) = (expected_values(chunk, rows), chunk.column.form);
    let is_coded = chunk.is_all_codes() && coded::pays(chunk, asked, uses);
    if !is_string {
        let entries = is_coded.then(|| coded::entries(chunk, asked)).flatten();
        return (if entries.is_some() { Form::Codes } else { plain }, entries);
    }
    match is_coded || entries(chunk) <= uses.saturating_mul(ENTRIES_A_VALUE) {
        true if chunk.is_all_codes() => (Form::Codes, None),
        true => (Form::LengthsOrCodes, None),
        false => (plain, None),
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

    /// The next part, as yet without buffers.
    fn empty_part(&mut self, form: Form, width: usize, count: usize) -> Part {
        let (index, none) = (self.parts, Region::default());
        self.parts += 1;
        let summary = self.summaries + (index * size_of::<Summary>()) as u64;
        Part {
            form,
            width,
            count,
            index,
            summary,
            values: none,
            validity: none,
            contents: none,
            offsets: none,
        }
    }

    /// Takes the buffers that every leaf has, and completes `output` with them.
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
        let mut part = self.empty_part(form, width, count);
        part.values = if has_lengths { self.scratch(values_len) } else { self.region(values_len) }?;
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
        let nullable = column.max_level > column.list.unwrap_or_default().element_level
            && !matches!(column.conversion, Conversion::Presence(_));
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

    /// Plans the levels of the `selected` rows of a leaf in a list. Returns their part, and the
    /// output that reads their entries.
    fn levels(
        &mut self,
        chunk: &Chunk,
        nesting: Nesting,
        selected: Output,
    ) -> Result<(Part, Output)> {
        let (count, most) = (selected.count as usize, most_values(chunk, 0));
        let (pages, max_level) = (chunk.pages.len(), chunk.column.max_level);
        let mut part = self.empty_part(Form::Values, 0, count);
        if self.kept.is_none() {
            let planes = usize::from(nesting.depth) + usize::from(max_level);
            part.values = self.scratch(planes * most.div_ceil(32) * 4)?;
        } else if nesting.depth == 1 {
            part.validity = self.region(bits_len(count))?;
            part.offsets = self.region((count + 1) * 4)?;
        } else {
            return Err(Error::InvalidArgument("a list of lists cannot stay on the GPU".into()));
        }
        let list = List {
            levels: selected.column.extents,
            shared_rows: self.queue.put(&self.pages.list_rows(self.queue, chunk)?)?,
            own_rows: self.scratch(pages * size_of::<Extent>())?.address,
            entries_before: self.scratch((pages + 1) * 4)?.address,
            rows: selected.rows,
            spans: self.scratch(count * SPAN_BYTES)?.address,
            sums: self.scratch(count.div_ceil(TILE) * 8)?.address,
            summary: part.summary,
            positions: self.scratch(most * 4)?.address,
            planes: part.values.address,
            validity: part.validity.address,
            offsets: part.offsets.address,
            first_row: selected.first_row,
            count: selected.count,
            page_count: pages as u32,
            depth: nesting.depth,
            max_level,
            element_level: nesting.element_level,
            ..List::zeroed()
        };
        self.lists.push((list, most));
        let entries = Output {
            column: selected.column,
            rows: list.positions,
            parent: part.summary,
            count: most as u32,
            ..Output::zeroed()
        };
        Ok((part, entries))
    }

    fn chunk(&mut self, chunk: &Chunk, form: Form, rows: Output) -> Result<Shape> {
        let selected = Output { column: self.pages.column(self.queue, chunk)?, ..rows };
        let Some(nesting) = chunk.column.list else {
            return self.leaf(chunk, form, selected).map(Shape::Flat);
        };
        let (levels, entries) = self.levels(chunk, nesting, selected)?;
        Ok(Shape::List(levels, self.leaf(chunk, form, entries)?))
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
    let (mut chunks, mut entries) = (Vec::new(), Vec::new());
    for (index, slice) in slices.iter().enumerate() {
        for chunk in &slice.chunks {
            let (form, own) = form(chunk, counts[index], kept.as_deref());
            chunks.push((index, chunk, form));
            entries.push(own);
        }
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
    list::launch(queue, &lists)?;
    gather::launch(queue, leaves)?;
    Ok(Gathered { shapes, entries, summaries: queue.fetch(summaries, summaries_len)? })
}
