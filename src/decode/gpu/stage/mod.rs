//! Launchers of the decoding kernels, one file for each source in `kernels/`, and the twins of the
//! structs that they share. Addresses are `u64`, with zero for null. The fields are described in
//! the kernels' headers.

pub mod bytes;
pub mod calculate;
pub mod copy;
pub mod delta;
pub mod filter;
pub mod fold;
pub mod gather;
mod interpreter;
pub mod levels;
pub mod list;
pub mod mask;
pub mod plain;
pub mod runs;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::queue::Queue;
use crate::Result;
use crate::decode::{Chunk, Column, Conversion, Encoding, Number};

/// Threads of a block, in every decoding kernel.
pub const BLOCK: usize = 128;

/// A module's name, its PTX and its kernels.
type Module = (&'static str, &'static str, &'static [&'static str]);

macro_rules! module {
    ($name:literal: $($kernel:expr),+) => {
        pub(super) const MODULE: super::Module = (
            $name,
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/ptx/", $name, ".ptx")),
            &[$($kernel),+],
        );
    };
}
use module;

/// The modules to load.
pub const MODULES: &[Module] = &[
    runs::MODULE,
    levels::MODULE,
    plain::MODULE,
    delta::MODULE,
    mask::MODULE,
    filter::MODULE,
    calculate::MODULE,
    fold::MODULE,
    gather::MODULE,
    bytes::MODULE,
    list::MODULE,
    copy::MODULE,
];

/// Blocks for so many warps.
fn blocks_for(warps: usize) -> usize {
    warps.div_ceil(BLOCK / 32)
}

/// Decompressed bytes of a chunk's data pages.
pub fn plain_len(chunk: &Chunk) -> usize {
    chunk.pages.iter().map(|page| page.plain_len()).sum()
}

/// Whether any of a chunk's pages holds dictionary codes.
pub fn has_codes(chunk: &Chunk) -> bool {
    (chunk.pages.iter()).any(|page| page.header.encoding == Encoding::Dictionary)
}

/// The twin of `Runs` in `kernels/page.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Runs {
    pub data: u64,
    pub index: u64,
    pub len: u32,
    pub width: u32,
}

/// The twin of `Page` in `kernels/page.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DevicePage {
    pub repetition: Runs,
    pub definition: Runs,
    pub codes: Runs,
    pub data: u64,
    pub valid: u64,
    pub starts: u64,
    pub offsets: u64,
    pub len: u32,
    pub values: u32,
    pub present: u32,
    pub available: u32,
    pub rows: u32,
    pub label: u32,
    pub width: u32,
    pub encoding: u8,
    pub max_level: u8,
    pub is_v1: u8,
    pub element_level: u8,
}

const _: () = assert!(size_of::<DevicePage>() == 136);

/// The `Encoding` of `kernels/page.cuh`.
pub fn encoding(encoding: Encoding) -> u8 {
    match encoding {
        Encoding::Plain => 0,
        Encoding::Dictionary => 1,
        Encoding::Rle => 2,
        Encoding::DeltaBinaryPacked => 3,
        Encoding::DeltaLengthByteArray => 4,
        Encoding::DeltaByteArray => 5,
        Encoding::ByteStreamSplit => 6,
        Encoding::Alp | Encoding::Other => unreachable!("such a chunk is not covered"),
    }
}

/// Consecutive pages on the device, and the host's copy of them.
#[derive(Clone, Copy)]
pub struct PageTable<'a> {
    pub address: u64,
    pub pages: &'a [DevicePage],
}

impl PageTable<'_> {
    /// Some of the pages.
    pub fn slice(self, range: Range<usize>) -> Self {
        Self {
            address: self.address + (range.start * size_of::<DevicePage>()) as u64,
            pages: &self.pages[range],
        }
    }

    fn run(self, queue: &mut Queue, kernel: &'static str, blocks: usize) -> Result<()> {
        queue.timed_bytes = self.pages.iter().map(|page| page.len as usize).sum();
        queue.run_at(kernel, self.address, self.pages.len(), blocks)
    }
}

/// The twin of `Extent` in `kernels/value.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Extent {
    pub page: u64,
    pub first: u32,
    pub end: u32,
}

/// The twin of `Column` in `kernels/value.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DeviceColumn {
    pub extents: u64,
    pub dictionary: u64,
    pub nanos_per_unit: i64,
    pub extent_count: u32,
    pub entries: u32,
    pub width: u32,
    pub conversion: u8,
    pub number: u8,
    pub level: u8,
    pub is_utf8: u8,
}

const _: () = assert!(size_of::<DeviceColumn>() == 40);

impl DeviceColumn {
    /// A column with no pages that converts as `column` does.
    pub fn converting(column: &Column) -> Self {
        let mut own = Self::zeroed();
        let (conversion, number) = match column.conversion {
            Conversion::Bits => (0, Some(Number::Unsigned)),
            Conversion::Little { number, .. } => (1, Some(number)),
            Conversion::Copy => (2, None),
            Conversion::BigEndian { .. } => (3, column.number()),
            Conversion::Views { utf8 } => {
                own.is_utf8 = utf8.into();
                (4, None)
            }
            Conversion::Int96 { nanos_per_unit } => {
                own.nanos_per_unit = nanos_per_unit;
                (5, Some(Number::Signed))
            }
            Conversion::Presence(level) => {
                own.level = level;
                (6, Some(Number::Unsigned))
            }
        };
        Self {
            width: column.width() as u32,
            conversion,
            number: match number {
                None => 0,
                Some(Number::Signed) => 1,
                Some(Number::Unsigned) => 2,
                Some(Number::Float) => 3,
            },
            ..own
        }
    }
}
