//! The one interface of the CPU and GPU decoders.

use arrow::array::ArrayRef;
use async_trait::async_trait;

use super::{
    Calculation, Chunk, ChunkKey, Codec, Demand, Elements, Measure, PageMemory, Program, RowMask,
    Totals, WholeChunk,
};
use crate::{Error, Result};

/// Consecutive rows of one row group, and the pages that hold those still wanted.
#[derive(Clone, Debug)]
pub struct Slice {
    /// The row, counted from the row group's first, that bit 0 of `mask` stands for.
    pub first_row: u32,
    /// The rows still wanted: at least one.
    pub mask: RowMask,
    /// The columns to work on.
    pub chunks: Vec<Chunk>,
}

/// How a decoder does the work of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Calls {
    /// On the caller's thread, and rows only as they are read. A call costs no more than its work,
    /// so it pays to ask for little at a time.
    Inline,
    /// Elsewhere and all at once, while the caller waits. It pays to make few, large calls.
    Queued,
}

/// What a scan has to know of a decoder.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// How it does its work.
    pub calls: Calls,
    /// The most steps of a [`Calculation`] that it takes. With none, the host calculates on the rows
    /// that it selects.
    pub calculated_steps: usize,
    /// Whether [`Decoder::look_up`] can find or want anything.
    pub has_cache: bool,
    /// The largest dictionary that the scan should test for it. It tests larger ones itself.
    pub host_tested_entries: usize,
    /// Whether pages of a codec are best read into the decoder's own [`PageMemory`].
    pub takes_stored: fn(Codec) -> bool,
}

/// Whether a decoder has kept a column chunk from an earlier scan.
pub enum Cached {
    /// It has. Only this decoder can use these pages.
    Yes(WholeChunk),
    /// It has not, but would [keep](Decoder::keep) the chunk if it were given all of it.
    Wanted,
    /// It has not.
    No,
}

/// One pass's state on one device.
///
/// Dropping the decoder, or any of its futures, is safe at any point.
#[async_trait]
pub trait Decoder: PageMemory {
    /// The same on every call.
    fn capabilities(&self) -> Capabilities;

    /// Looks in the decoder's cache for a chunk, all of which has this `demand`.
    fn look_up(&mut self, _key: &ChunkKey, _demand: Demand) -> Cached {
        Cached::No
    }

    /// Offers whole chunks that were [wanted](Cached::Wanted). Returns each as the cache now has
    /// it, or `None` if there was no room for it.
    async fn keep(&mut self, chunks: Vec<(ChunkKey, Chunk)>) -> Result<Vec<Option<WholeChunk>>> {
        Ok(chunks.iter().map(|_| None).collect())
    }

    /// Says that these pages are likely to be selected, so that the next call may as well load them.
    fn load_early(&mut self, _chunk: Chunk) {}

    /// Narrows each slice's mask to the rows that pass its program, whose columns are positions
    /// in the slice's chunks. A pass may be filtered any number of times.
    async fn filter(&mut self, work: Vec<(Slice, Program)>) -> Result<Vec<RowMask>>;

    /// Narrows each slice's mask to the rows for which its calculation's one result is true.
    /// Returns `None` if it gives up on any row.
    async fn filter_calculated(&mut self, _work: Vec<Calculation>) -> Result<Option<Vec<RowMask>>> {
        Ok(None)
    }

    /// Folds the wanted rows of all slices into one table of so many `slots`. A calculation's first
    /// result is the row's slot, and the others are its words for `measures`. Returns `None` if it
    /// gives up on any row, as it does on a slot that is NULL or out of range.
    async fn fold(
        &mut self,
        _work: Vec<Calculation>,
        _slots: usize,
        _measures: Vec<Measure>,
    ) -> Result<Option<Totals>> {
        Ok(None)
    }

    /// Returns, for each chunk of each slice, a reader of the rows in the slice's mask.
    /// A pass may select any number of times, and filter again afterwards.
    async fn select(&mut self, slices: Vec<Slice>) -> Result<Vec<Vec<Box<dyn ColumnReader>>>>;
}

/// A cheaper form of a column's values that the reader of a batch can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Only the column's own type will do.
    Declared,
    /// A `Decimal128` may come as the `Int64` of its unscaled values.
    Narrow,
    /// The values may come as a dictionary array with `UInt32` keys. No key is null, but the last
    /// entry is. Batches of one chunk share their entries.
    Coded,
    /// The same, and they do come so wherever the pages hold codes, however many the entries are.
    Dictionary,
}

/// Gives one column's selected rows, a batch at a time.
pub trait ColumnReader: Send {
    /// Returns the next `rows.len()` selected values. `rows` are their positions in the row
    /// group: over all calls, exactly the rows of the mask, in order. They may come in the column's
    /// [`form`](super::Column::form).
    fn read(&mut self, rows: &[u32]) -> Result<ArrayRef>;

    /// The same for a column in a [list](super::Column::list), which `read` refuses.
    fn read_elements(&mut self, _rows: &[u32]) -> Result<Elements> {
        Err(Error::InvalidArgument("the column is in no list".into()))
    }

    /// The same as `read`, in `form` if the reader has them so.
    fn read_as(&mut self, rows: &[u32], _form: Form) -> Result<ArrayRef> {
        self.read(rows)
    }
}
