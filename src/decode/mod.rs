//! Pages in memory to a row mask or to Arrow arrays. Nothing here does I/O.
//!
//! The [`cpu`] and [`gpu`] decoders implement [`Decoder`] for the columns that a [`Column`]
//! can describe. [`general`] gives every other column to arrow-rs.

mod assemble;
mod buffer;
mod calculation;
mod chunk;
mod codec;
mod column;
mod counters;
pub mod cpu;
mod decoder;
mod demand;
mod flatten;
pub mod general;
pub mod gpu;
mod header;
mod levels;
mod mask;
mod page;
mod parts;
mod program;
mod sieve;
pub mod snappy;
pub(crate) mod thrift;
#[cfg(target_arch = "x86_64")]
mod zstandard;

pub use assemble::{Values, assemble};
pub use buffer::{Fill, HostMemory, PageMemory, PooledBuffer};
pub use calculation::{
    Arithmetic, Bounds, Calculation, DAYS, Measure, Operand, Step, StepId, Total, Totals,
    UNBOUNDED, Unary, civil_date,
};
pub use chunk::{Chunk, ChunkKey, FileId, Origin, PageCount, WholeChunk};
pub use codec::Codec;
pub use column::{Column, Conversion, Number, Physical};
pub use counters::{Counters, Timer};
pub use decoder::{Cached, Calls, Capabilities, ColumnReader, Decoder, Form, Slice};
pub use demand::{ChunkClaims, Demand};
pub use flatten::cast_column;
pub use header::{Encoding, HeaderStatistics, PageHeader, PageKind, check_schema};
pub use levels::{Elements, Levels, Nesting};
pub use mask::RowMask;
pub use page::{Compression, Page};
pub use parts::Parts;
pub use program::{ByteRange, ColumnTest, Comparison, KeySet, Pattern, Program, Test, float_key};
pub use sieve::{Passing, Sieve, Sifted, chain, fingerprint};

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
