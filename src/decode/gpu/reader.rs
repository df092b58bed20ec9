//! Brings a result to the host, and cuts it into batches.

use std::mem::offset_of;

use arrow::array::ArrayRef;
use arrow::buffer::{BooleanBuffer, Buffer};
use bytes::Bytes;

use super::arrays::{ArrayMaker, Arrived, rows_end};
use super::queue::{Landing, Queue};
use super::select::{Count, Gathered, Part, Region, Shape};
use super::stage::copy::{Copies, UNIT};
use super::stage::gather::Summary;
use crate::decode::{self, Chunk, Column, ColumnReader, Elements, Levels, Nesting, RowMask};
use crate::{Error, Result};

/// From this size, a buffer of known length is left to a copy engine. Shorter ones share a launch.
const SHORTEST_COPY: usize = 4 << 20;

/// A part on its way to the host.
#[derive(Clone, Copy)]
struct Arriving {
    part: Part,
    values: Landing,
    /// Whether a copy engine brings the values, which are then counted already.
    is_copied: bool,
    validity: Option<Landing>,
    contents: Option<Landing>,
}

/// A chunk's share of a result, on its way to the host.
pub struct Download {
    shape: Shape<Arriving>,
    /// See [`Gathered::entries`].
    entries: Option<ArrayRef>,
}

/// Queues the download of a result.
pub fn download(queue: &mut Queue, gathered: &Gathered) -> Result<Vec<Download>> {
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
    let each = gathered.shapes.iter().zip(&gathered.entries).map(|(shape, entries)| {
        Ok(Download { shape: shape.try_map(&mut download)?, entries: entries.clone() })
    });
    let all = each.collect::<Result<_>>()?;
    downloads.launch(queue)?;
    Ok(all)
}

/// Makes the reader of a chunk whose download has finished.
pub fn reader(
    queue: &mut Queue,
    chunk: &Chunk,
    download: Download,
    summaries: &[Summary],
) -> Result<Box<dyn ColumnReader>> {
    let shape = download.shape.try_map(|arriving, _| {
        let (part, summary) = (arriving.part, summaries[arriving.part.index]);
        let mut collect = |landing: Option<Landing>, len: u64, is_counted: bool| {
            if !is_counted {
                queue.count_download((len as usize).next_multiple_of(UNIT));
            }
            landing.map_or(Bytes::new(), |landing| queue.landed(landing).into_result(len as usize))
        };
        let arrived = Arrived {
            form: part.form,
            width: part.width,
            values: collect(Some(arriving.values), summary.values_len, arriving.is_copied),
            validity: collect(arriving.validity, summary.validity_len, false),
            contents: collect(arriving.contents, summary.contents_len, arriving.contents.is_none()),
            next: 0,
        };
        Ok((arrived, part))
    })?;
    let (levels, (values, _)) = match shape {
        Shape::Flat(values) => (None, values),
        Shape::List((planes, part), entries) => {
            let count = summaries[part.index].levels as usize;
            (Some(ArrivedLevels::new(&chunk.column, planes.values, count, part.count)), entries)
        }
    };
    Ok(Box::new(GpuReader { maker: ArrayMaker::new(chunk, values, download.entries), levels }))
}

/// The levels of all selected rows, and how far they have been read.
struct ArrivedLevels {
    nesting: Nesting,
    levels: Levels,
    /// Those that start a row.
    starts: RowMask,
    next: usize,
    rows: usize,
    rows_read: usize,
}

impl ArrivedLevels {
    /// From the `planes` that `list_levels` has written for so many `rows`, of `count` bits each.
    fn new(column: &Column, planes: Bytes, count: usize, rows: usize) -> Self {
        let (nesting, planes) = (column.list.unwrap_or_default(), Buffer::from(planes));
        let plane = |index: usize| {
            let first = index * count.next_multiple_of(32);
            RowMask::from_bitmap(&BooleanBuffer::new(planes.clone(), first, count))
        };
        let depth = usize::from(nesting.depth);
        let levels = Levels {
            continues: (0..depth).map(plane).collect(),
            defined: (depth..depth + usize::from(column.max_level)).map(plane).collect(),
        };
        let starts = levels.continues[0].complement();
        Self { nesting, levels, starts, next: 0, rows, rows_read: 0 }
    }

    /// Moves over the next `count` rows, and returns their levels.
    fn advance(&mut self, count: usize) -> Result<Levels> {
        self.rows_read = rows_end(self.rows_read, count, self.rows)?;
        let end = self.starts.nth_from(self.next, count).unwrap_or(self.starts.len());
        let own = std::mem::replace(&mut self.next, end)..end;
        Ok(self.levels.map(|plane| plane.slice(own.clone())))
    }
}

struct GpuReader {
    maker: ArrayMaker,
    /// For a leaf in a list.
    levels: Option<ArrivedLevels>,
}

impl ColumnReader for GpuReader {
    fn read(&mut self, rows: &[u32]) -> Result<ArrayRef> {
        self.read_as(rows, decode::Form::Declared)
    }

    fn read_as(&mut self, rows: &[u32], form: decode::Form) -> Result<ArrayRef> {
        match self.levels {
            Some(_) => Err(Error::InvalidArgument("a list is read with its levels".into())),
            None => self.maker.read(rows.len(), form),
        }
    }

    fn read_elements(&mut self, rows: &[u32]) -> Result<Elements> {
        let Some(all) = &mut self.levels else {
            return Err(Error::InvalidArgument("the column is in no list".into()));
        };
        let levels = all.advance(rows.len())?;
        let count = levels.entries(all.nesting).count();
        Ok(Elements { values: self.maker.read(count, decode::Form::Declared)?, levels })
    }
}
