//! Bytes from here and there in one file.

use std::cmp::Reverse;

use bytes::{Buf, Bytes};
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

/// Parts of a file, each with its offset.
#[derive(Clone, Debug, Default)]
pub struct Parts(Vec<(u64, Bytes)>);

impl Parts {
    /// The same parts, in any order.
    pub fn new(parts: Vec<(u64, Bytes)>) -> Self {
        let mut all = Self::default();
        all.extend(parts);
        all
    }

    /// Adds parts, and drops any that lies within another.
    pub fn extend(&mut self, parts: impl IntoIterator<Item = (u64, Bytes)>) {
        let end = |(start, bytes): &(u64, Bytes)| start + bytes.len() as u64;
        self.0.extend(parts);
        self.0.sort_by_key(|part| (part.0, Reverse(end(part))));
        self.0.dedup_by(|next, last| end(next) <= end(last));
    }

    /// The rest of the part that holds the byte at `offset`.
    fn from(&self, offset: u64) -> Option<Bytes> {
        let (start, bytes) = self.0[..self.0.partition_point(|part| part.0 <= offset)].last()?;
        let skipped = (offset - start) as usize;
        (skipped <= bytes.len()).then(|| bytes.slice(skipped..))
    }

    /// The `len` bytes at `offset`, if one part has them all.
    pub fn get(&self, offset: u64, len: usize) -> Option<Bytes> {
        (self.from(offset).filter(|bytes| bytes.len() >= len)).map(|bytes| bytes.slice(..len))
    }
}

impl Length for Parts {
    fn len(&self) -> u64 {
        (self.0.last()).map_or(0, |(start, bytes)| start + bytes.len() as u64)
    }
}

fn outside(offset: u64) -> ParquetError {
    ParquetError::General(format!("page at {offset} lies outside its column chunk"))
}

impl ChunkReader for Parts {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        self.from(start).map(Buf::reader).ok_or_else(|| outside(start))
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        self.get(start, length).ok_or_else(|| outside(start))
    }
}
