//! Pages in memory to a row mask or to Arrow arrays. Nothing here does I/O.
//!
//! The [`cpu`] and [`gpu`] decoders implement [`Decoder`] for the columns that a [`Column`]
//! can describe. [`general`] gives every other column to arrow-rs.

mod assemble;
mod buffer;
mod chunk;
mod codec;
mod column;
pub mod cpu;
mod flatten;
pub mod general;
pub mod gpu;
mod header;
mod mask;
mod page;
mod program;
pub mod snappy;
#[cfg(target_arch = "x86_64")]
mod zstandard;

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use arrow::array::ArrayRef;
use async_trait::async_trait;

pub use assemble::{Values, assemble};
pub use buffer::{HostBuffer, Memory, PooledBuffer};
pub use chunk::{Chunk, FileId, Origin};
pub use codec::Codec;
pub use column::{Column, Conversion, List, Number, Physical};
pub use flatten::cast_column;
pub use header::{Encoding, HeaderStatistics, PageHeader, PageKind};
pub use mask::RowMask;
pub use page::Page;
pub use program::{ByteRange, Comparison, KeySet, Leaf, Pattern, Program, Test, float_key};

use crate::Result;

/// What is wrong with a page. [`Origin::error`] adds where the page is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Fault(pub &'static str);

impl Fault {
    /// The bytes end before the values do.
    pub const TRUNCATED: Self = Self("page ends before its values do");
    /// A dictionary code has no entry.
    pub const BAD_CODE: Self = Self("dictionary code is out of range");
    /// A level is above the column's maximum.
    pub const BAD_LEVEL: Self = Self("level is out of range");
    /// A selected string is not UTF-8.
    pub const BAD_UTF8: Self = Self("invalid UTF-8 in a string");
    /// A byte-array decimal is wider than its type.
    pub const BAD_DECIMAL: Self = Self("decimal is wider than its precision allows");
    /// A selected INT96 value does not fit the column's unit.
    pub const INT96_OVERFLOW: Self = Self(
        "INT96 timestamp does not fit the column's unit; \
         set datafusion.execution.parquet.coerce_int96 to 'us' before registering the table",
    );
}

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

/// One pass's state on one device.
///
/// Dropping the decoder, or any of its futures, is safe at any point.
#[async_trait]
pub trait Decoder: Any + Send {
    /// Returns `len` bytes for the scan to read pages into, in the memory this device likes best.
    fn read_buffer(&mut self, len: usize) -> Result<HostBuffer>;

    /// Returns the page whose header is at `offset`, if the device keeps a copy from an earlier
    /// scan. Such a page has no bytes on the host, and only this decoder can use it.
    fn resident_page(&mut self, _origin: &Origin, _offset: u64) -> Option<Arc<Page>> {
        None
    }

    /// Narrows each slice's mask to the rows that pass its program, whose columns are positions
    /// in the slice's chunks. A pass may be filtered any number of times.
    async fn filter(&mut self, work: Vec<(Slice, Program)>) -> Result<Vec<RowMask>>;

    /// Returns, for each chunk of each slice, a reader of the rows in the slice's mask.
    /// A pass may select any number of times, and filter again afterwards.
    async fn select(&mut self, slices: Vec<Slice>) -> Result<Vec<Vec<Box<dyn ColumnReader>>>>;
}

/// Gives one column's selected rows, a batch at a time.
pub trait ColumnReader: Send {
    /// Returns the next `rows.len()` selected values. `rows` are their positions in the row
    /// group: over all calls, exactly the rows of the mask, in order.
    fn read(&mut self, rows: &[u32]) -> Result<ArrayRef>;
}

/// What the decoders did, for the scan's metrics. A page counts once a pass.
#[derive(Debug, Default)]
pub struct Counters {
    /// Data pages decoded by the CPU decoder.
    pub cpu_pages: AtomicU64,
    /// Data pages decoded by the kernels.
    pub gpu_pages: AtomicU64,
    /// Data pages given to arrow-rs.
    pub general_pages: AtomicU64,
    /// Bytes that crossed the bus to the device.
    pub bytes_to_device: AtomicU64,
    /// Bytes that crossed the bus to the host.
    pub bytes_from_device: AtomicU64,
    /// Kernel launches.
    pub launches: AtomicU64,
    /// Times the host waited for the device.
    pub syncs: AtomicU64,
}
