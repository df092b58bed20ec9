//! Reads the row groups of a plaintext footer, in one pass and with no allocation for a chunk.
//! arrow-rs reads the rest, which files share: see [`Head`](super::head::Head).
//!
//! The numbers in the matches are the field ids of `parquet.thrift`.

use parquet::basic::{CompressionCodec, EncodingMask, Type};
use parquet::file::metadata::SortingColumn;

use super::chunk_entry::{ChunkEntry, Stated};
use crate::decode::Fault;
use crate::decode::thrift::{BINARY, Compact, FALSE, I32, I64, LIST, STRUCT, TRUE};

const INCOMPLETE: Fault = Fault("a required field is missing");

/// A row group, but for its chunks.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct GroupEntry {
    pub rows: i64,
    pub chunks: usize,
    pub plain_bytes: i64,
    pub sorting: Option<Vec<SortingColumn>>,
}

/// A footer's row groups.
#[derive(Debug, Default, PartialEq)]
pub(super) struct RowGroups {
    pub groups: Vec<GroupEntry>,
    /// Each row group's, one after the other.
    pub chunks: Vec<ChunkEntry>,
    /// The bytes of the chunks' bounds.
    pub bounds: Vec<u8>,
}

pub(super) struct SplitFooter {
    pub body: RowGroups,
    /// The same footer with no row groups and no rows.
    pub head: Vec<u8>,
    /// Whether it names an encryption algorithm, or other files. `body` has neither.
    pub needs_arrow: bool,
}

/// `footer` is a `FileMetaData`.
pub(super) fn split(footer: &[u8]) -> Result<SplitFooter, Fault> {
    let (mut input, mut id) = (Compact(footer), 0);
    let mut split =
        SplitFooter { body: RowGroups::default(), head: Vec::new(), needs_arrow: false };
    let position = |input: &Compact| footer.len() - input.0.len();
    let mut copied = 0;
    while let Some(field) = input.field(&mut id)? {
        let start = position(&input);
        let replacement = match field {
            (3, I64) => input.signed().map(|_| 0)?,
            (4, LIST) => {
                split.body = RowGroups::default();
                let count = structs(&mut input)?;
                for index in 0..count {
                    row_group(&mut input, &mut split.body)?;
                    if index == 0 {
                        // The others are likely to be like it, and no chunk is under 16 bytes.
                        let expected = split.body.chunks.len().saturating_mul(count - 1);
                        split.body.chunks.reserve_exact(expected.min(input.0.len() / 16));
                    }
                }
                STRUCT
            }
            (id, kind) => {
                split.needs_arrow |= id == 8;
                input.skip(kind, 0)?;
                continue;
            }
        };
        // One byte is the number zero, or the header of an empty list.
        split.head.extend_from_slice(&footer[copied..start]);
        split.head.push(replacement);
        copied = position(&input);
    }
    split.head.extend_from_slice(&footer[copied..position(&input)]);
    split.needs_arrow |=
        split.body.chunks.iter().any(|chunk| chunk.is_elsewhere || chunk.is_encrypted);
    split.body.chunks.shrink_to_fit();
    split.body.bounds.shrink_to_fit();
    Ok(split)
}

/// The length of a list of structs.
#[inline(always)]
fn structs(input: &mut Compact) -> Result<usize, Fault> {
    match input.list_header()? {
        (count @ 0, _) | (count, STRUCT) => Ok(count as usize),
        _ => Err(Fault("a list has elements of the wrong type")),
    }
}

fn row_group(input: &mut Compact, body: &mut RowGroups) -> Result<(), Fault> {
    let (mut group, mut id, mut rows) = (GroupEntry::default(), 0, None);
    let first_chunk = body.chunks.len();
    while let Some(field) = input.field(&mut id)? {
        match field {
            (1, LIST) => {
                let count = structs(input)?;
                input.0 = chunks(Compact(input.0), count, body)?;
            }
            (2, I64) => group.plain_bytes = input.signed()?,
            (3, I64) => rows = Some(input.signed()?),
            (4, LIST) => {
                let keys = (0..structs(input)?).map(|_| sorting_column(input));
                group.sorting = Some(keys.collect::<Result<_, _>>()?);
            }
            (_, kind) => input.skip(kind, 1)?,
        }
    }
    (group.rows, group.chunks) = (rows.ok_or(INCOMPLETE)?, body.chunks.len() - first_chunk);
    body.groups.push(group);
    Ok(())
}

fn sorting_column(input: &mut Compact) -> Result<SortingColumn, Fault> {
    let (mut id, mut leaf, mut flags) = (0, None, [None; 2]);
    while let Some(field) = input.field(&mut id)? {
        match field {
            (1, I32) => leaf = Some(input.int()?),
            (2 | 3, TRUE | FALSE) => flags[field.0 as usize - 2] = Some(field.1 == TRUE),
            (_, kind) => input.skip(kind, 2)?,
        }
    }
    match (leaf, flags) {
        (Some(column_idx), [Some(descending), Some(nulls_first)]) => {
            Ok(SortingColumn { column_idx, descending, nulls_first })
        }
        _ => Err(INCOMPLETE),
    }
}

/// Returns the bytes after them. It has a cursor of its own, and all that it calls is inlined, so
/// that the cursor stays in registers.
fn chunks<'a>(
    mut input: Compact<'a>,
    count: usize,
    body: &mut RowGroups,
) -> Result<&'a [u8], Fault> {
    for _ in 0..count {
        body.chunks.push(chunk(&mut input, &mut body.bounds)?);
    }
    Ok(input.0)
}

/// A `ColumnChunk`. Its physical type is left for the schema to give.
#[inline(always)]
fn chunk(input: &mut Compact, bounds: &mut Vec<u8>) -> Result<ChunkEntry, Fault> {
    let (mut chunk, mut id, mut is_described) = (ChunkEntry::new(Type::BOOLEAN), 0, false);
    while let Some(field) = input.field(&mut id)? {
        match field {
            (1, BINARY) => chunk.is_elsewhere = !input.binary()?.is_empty(),
            (2, I64) => drop(input.varint()?),
            (3, STRUCT) => is_described = description(input, &mut chunk, bounds).map(|()| true)?,
            (4 | 6, I64) => {
                chunk.index_offsets[usize::from(field.0 == 6)] = Stated(input.signed()?)
            }
            (5 | 7, I32) => chunk.index_lens[usize::from(field.0 == 7)] = Stated(input.int()?),
            (id, kind) => {
                chunk.is_encrypted |= id == 8;
                input.skip(kind, 2)?;
            }
        }
    }
    if is_described || chunk.is_encrypted { Ok(chunk) } else { Err(INCOMPLETE) }
}

/// A `ColumnMetaData`.
#[inline(always)]
fn description(
    input: &mut Compact,
    chunk: &mut ChunkEntry,
    bounds: &mut Vec<u8>,
) -> Result<(), Fault> {
    const REQUIRED: u64 = 1 << 4 | 1 << 5 | 1 << 6 | 1 << 7 | 1 << 9;
    let (mut id, mut seen) = (0, 0u64);
    while let Some(field) = input.field(&mut id)? {
        match field {
            (2, LIST) => {
                let mut used = 0;
                // One old writer declares another type of integer for these.
                for _ in 0..input.list_header()?.0 {
                    used |= encoding_bit(input)?;
                }
                chunk.encodings = encodings(used)?;
            }
            (4, I32) => chunk.codec = codec(input.int()?)?,
            (5, I64) => chunk.values = input.signed()?,
            (6, I64) => chunk.plain_bytes = input.signed()?,
            (7, I64) => chunk.stored_bytes = input.signed()?,
            (9, I64) => chunk.data_offset = input.signed()?,
            (11, I64) => chunk.dictionary_offset = Stated(input.signed()?),
            (12, STRUCT) => statistics(input, chunk, bounds)?,
            (13, LIST) => chunk.data_encodings = Some(data_encodings(input)?),
            (14, I64) => chunk.bloom_offset = Stated(input.signed()?),
            (15, I32) => chunk.bloom_len = Stated(input.int()?),
            (_, kind) => {
                input.skip(kind, 3)?;
                continue;
            }
        }
        seen |= 1 << field.0;
    }
    if seen & REQUIRED == REQUIRED { Ok(()) } else { Err(INCOMPLETE) }
}

fn codec(code: i32) -> Result<CompressionCodec, Fault> {
    use CompressionCodec::*;
    let by_code = [UNCOMPRESSED, SNAPPY, GZIP, LZO, BROTLI, LZ4, ZSTD, LZ4_RAW];
    by_code.get(code as usize).copied().ok_or(Fault("a chunk has an unknown codec"))
}

const UNKNOWN_ENCODING: Fault = Fault("a chunk has an unknown encoding");

#[inline(always)]
fn encoding_bit(input: &mut Compact) -> Result<i32, Fault> {
    1i32.checked_shl(input.int()? as u32).ok_or(UNKNOWN_ENCODING)
}

#[inline(always)]
fn encodings(bits: i32) -> Result<EncodingMask, Fault> {
    EncodingMask::try_new(bits).map_err(|_| UNKNOWN_ENCODING)
}

/// The encodings of the data pages, from a list of `PageEncodingStats`.
#[inline(always)]
fn data_encodings(input: &mut Compact) -> Result<EncodingMask, Fault> {
    let mut used = 0;
    for _ in 0..structs(input)? {
        let (mut id, mut is_data, mut bit) = (0, None, None);
        while let Some(field) = input.field(&mut id)? {
            match field {
                (1, I32) => is_data = Some(matches!(input.int()?, 0 | 3)),
                (2, I32) => bit = Some(encoding_bit(input)?),
                (_, kind) => input.skip(kind, 4)?,
            }
        }
        let (is_data, bit) = is_data.zip(bit).ok_or(INCOMPLETE)?;
        used |= if is_data { bit } else { 0 };
    }
    encodings(used)
}

#[inline(always)]
fn statistics(
    input: &mut Compact,
    chunk: &mut ChunkEntry,
    bounds: &mut Vec<u8>,
) -> Result<(), Fault> {
    let (own, mut id) = (&mut chunk.statistics, 0);
    // The format has each upper bound before the lower.
    let (mut old, mut new) = ([None; 2], [None; 2]);
    while let Some(field) = input.field(&mut id)? {
        match field {
            (1 | 2, BINARY) => old[usize::from(field.0 == 1)] = Some(input.binary()?),
            (3, I64) => own.nulls = Stated(input.signed()?),
            (4, I64) => own.distinct = Stated(input.signed()?),
            (5 | 6, BINARY) => new[usize::from(field.0 == 5)] = Some(input.binary()?),
            (7 | 8, TRUE | FALSE) => {
                own.exactness[usize::from(field.0 == 7)] = (field.1 == TRUE).into()
            }
            (9, I64) => own.nans = Stated(input.signed()?),
            (_, kind) => input.skip(kind, 4)?,
        }
    }
    own.is_deprecated = new.iter().all(Option::is_none);
    own.set_bounds(if own.is_deprecated { old } else { new }, bounds);
    Ok(())
}
