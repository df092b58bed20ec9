//! arrow-rs, for the columns that neither tuned decoder reads.

use std::cmp::Reverse;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray};
use arrow::compute::{concat, nullif};
use bytes::{Buf, Bytes};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder, RowSelection,
    RowSelectionPolicy,
};
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};
use parquet::schema::types::ColumnDescriptor;

use super::header::Compact;
pub use super::header::check_schema;
use super::{ColumnReader, Conversion, Encoding, Fault, Origin, Page, PageKind, RowMask};
use crate::Result;
use crate::error::guarded;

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

/// One field of one row group, for arrow-rs to read.
pub struct Request<'a> {
    /// The file, with the Arrow types to read it as.
    pub metadata: &'a ArrowReaderMetadata,
    /// The field's first leaf.
    pub origin: Origin,
    /// All of its leaves.
    pub leaves: &'a [usize],
    /// How many structs enclose it.
    pub depth: usize,
    /// Each leaf's whole chunk or, if the metadata has its offset index, the wanted pages.
    pub parts: Parts,
    /// Whether `parts` lacks any page.
    pub has_gaps: bool,
    /// The row that bit 0 of `mask` stands for.
    pub first_row: u32,
    /// The wanted rows.
    pub mask: &'a RowMask,
    /// How many rows most reads will ask for.
    pub batch_size: usize,
}

/// The [`ColumnReader`] over arrow-rs.
pub struct GeneralReader {
    batches: ParquetRecordBatchReader,
    origin: Origin,
    depth: usize,
    /// Rows decoded but not yet read.
    ahead: Option<ArrayRef>,
}

impl GeneralReader {
    /// Sets up the read. Nothing is decoded yet.
    pub fn try_new(request: Request) -> Result<Self> {
        let Request { metadata, origin, mask, first_row, .. } = request;
        let mut rows = RowMask::filled(first_row as usize + mask.len(), false);
        rows.add_at(first_row as usize, mask);
        let projection = ProjectionMask::leaves(metadata.parquet_schema(), request.leaves.to_vec());
        let mut builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(request.parts, metadata.clone())
                .with_row_groups(vec![origin.row_group])
                .with_projection(projection)
                .with_batch_size(request.batch_size)
                .with_row_selection(RowSelection::from_boolean_buffer(rows.into_bitmap()));
        if request.has_gaps {
            // The other strategy decodes the rows between those selected.
            builder = builder.with_row_selection_policy(RowSelectionPolicy::Selectors);
        }
        Ok(Self {
            batches: guarded(|| builder.build()).map_err(|cause| origin.error(cause))?,
            origin,
            depth: request.depth,
            ahead: None,
        })
    }

    fn next(&mut self) -> Result<ArrayRef, String> {
        let batch = guarded(|| self.batches.next().transpose())?;
        let batch = batch.filter(|batch| batch.num_rows() > 0);
        let batch = batch.ok_or("pages hold fewer rows than the footer claims")?;
        let mut array = Arc::clone(batch.column(0));
        for _ in 0..self.depth {
            let child = array.as_struct().column(0);
            array = match array.nulls().filter(|_| !child.data_type().is_null()) {
                Some(nulls) => nullif(child, &BooleanArray::new(!nulls.inner(), None))
                    .map_err(|error| error.to_string())?,
                None => Arc::clone(child),
            };
        }
        Ok(array)
    }
}

impl ColumnReader for GeneralReader {
    fn read(&mut self, rows: &[u32]) -> Result<ArrayRef> {
        let mut parts: Vec<ArrayRef> = Vec::new();
        let mut missing = rows.len();
        while missing > 0 {
            let array = match self.ahead.take() {
                Some(array) => array,
                None => self.next().map_err(|cause| self.origin.error(cause))?,
            };
            let used = missing.min(array.len());
            self.ahead = (used < array.len()).then(|| array.slice(used, array.len() - used));
            parts.push(array.slice(0, used));
            missing -= used;
        }
        let parts: Vec<_> = parts.iter().map(AsRef::as_ref).collect();
        concat(&parts).map_err(|error| self.origin.error(error))
    }
}

/// A page's payload after its levels.
fn values(page: &Page, leaf: &ColumnDescriptor) -> Result<Bytes, Fault> {
    let payload = page.decompress(usize::MAX, false)?;
    let mut input = Compact(&payload);
    if let PageKind::V1 { rle_repetition, rle_definition } = page.header.kind {
        let levels =
            [(leaf.max_rep_level(), rle_repetition), (leaf.max_def_level(), rle_definition)];
        for (max_level, is_rle) in levels.into_iter().filter(|&(max_level, _)| max_level > 0) {
            let len = match is_rle {
                true => input.take(4)?.get_u32_le() as usize,
                false => {
                    (page.header.values as usize * (max_level.ilog2() as usize + 1)).div_ceil(8)
                }
            };
            input.take(len)?;
        }
    }
    Ok(payload.slice_ref(input.0))
}

/// Fails if a data page has fewer repetition levels than it claims values. arrow-rs never returns
/// from skipping the rows of such a page.
pub fn check_repetition(page: &Page, leaf: &ColumnDescriptor) -> Result<(), Fault> {
    let Some(width) = leaf.max_rep_level().checked_ilog2().map(|log| log as usize + 1) else {
        return Ok(());
    };
    let mut payload;
    let mut runs = Compact(match page.header.kind {
        PageKind::V2 { repetition_len, .. } => &page.levels()[..repetition_len as usize],
        PageKind::V1 { rle_repetition: true, .. } => {
            payload = page.decompress(4, false)?;
            let len = Compact(&payload).take(4)?.get_u32_le() as usize;
            // A codec that cannot stop early has already given the whole page.
            if payload.len() < 4 + len {
                payload = page.decompress(4 + len, false)?;
            }
            payload.get(4..4 + len).ok_or(Fault::TRUNCATED)?
        }
        _ => return Ok(()),
    });
    let mut left = page.header.values as usize;
    while left > 0 {
        // A header of zero is padding, which ends the runs.
        let header = Some(runs.varint()? as usize).filter(|&header| header > 0);
        let header = header.ok_or(Fault::TRUNCATED)?;
        let is_packed = header & 1 == 1;
        let count = left.min((header / 2).saturating_mul(if is_packed { 8 } else { 1 }));
        runs.take(if is_packed { count * width } else { width }.div_ceil(8))?;
        left -= count;
    }
    Ok(())
}

/// Fails if a page holds an INT96 value that arrow-rs would silently wrap.
pub fn check_int96(page: &Page, leaf: &ColumnDescriptor, nanos_per_unit: i64) -> Result<(), Fault> {
    if page.header.encoding != Encoding::Plain {
        return Ok(());
    }
    let fits = |stored| Conversion::int96(stored, nanos_per_unit).is_some();
    values(page, leaf)?.as_chunks().0.iter().all(fits).then_some(()).ok_or(Fault::INT96_OVERFLOW)
}

/// Fails if a `DELTA` page of byte arrays claims more lengths than it has values. arrow-rs makes
/// room for them all, and aborts the process if it cannot.
pub fn check_lengths(page: &Page, leaf: &ColumnDescriptor) -> Result<(), Fault> {
    const DAMAGED: Fault = Fault("DELTA encoding is damaged");
    let streams = match page.header.encoding {
        Encoding::DeltaLengthByteArray => 1,
        Encoding::DeltaByteArray => 2,
        _ => return Ok(()),
    };
    let values = values(page, leaf)?;
    let mut input = Compact(&values);
    for later in (0..streams).rev().filter(|_| !values.is_empty()) {
        let (block, miniblocks, count) = (input.varint()?, input.varint()?, input.varint()?);
        let per_miniblock = block.checked_div(miniblocks).filter(|len| (1..1 << 32).contains(len));
        let per_miniblock = per_miniblock.filter(|_| count <= page.header.values.into());
        let per_miniblock = per_miniblock.ok_or(DAMAGED)? as usize;
        input.signed()?;
        // The suffixes' lengths start where the prefixes' end.
        let mut left = if later > 0 { (count as usize).saturating_sub(1) } else { 0 };
        while left > 0 {
            input.signed()?;
            for &width in input.take(miniblocks as usize)? {
                input.take(if left > 0 { per_miniblock * usize::from(width) / 8 } else { 0 })?;
                left = left.saturating_sub(per_miniblock);
            }
        }
    }
    Ok(())
}
