//! Which rows of a file to read, and putting them in the order asked for.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, RecordBatchOptions};
use arrow::compute::interleave_record_batch;
use arrow::datatypes::{Int64Type, SchemaRef};
use arrow::error::ArrowError;

use crate::decode::RowMask;
use crate::metadata::FileMetadata;
use crate::scan::row_groups::Allowed;
use crate::{Error, Result};

/// Rows of a file, by position. They are returned in the order given, as often as given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rows {
    /// Every row.
    All,
    /// Those in each range.
    Ranges(Vec<Range<u64>>),
    /// These.
    Indices(Vec<u64>),
}

/// How to read some [`Rows`].
pub(super) enum Sweeps {
    /// One after another, each from the file's start towards its end.
    InOrder(Vec<Allowed>),
    /// One, whose rows are then put in this order.
    Shuffled(Allowed, Vec<u64>),
}

impl Rows {
    pub(super) fn plan(self, metadata: &FileMetadata) -> Result<Sweeps> {
        let len = metadata.num_rows();
        let outside = |index| Err(Error::OutOfRange { what: "row", index, len });
        match self {
            Self::All => Ok(Sweeps::InOrder(vec![allowed(metadata, std::iter::once(0..len))])),
            Self::Ranges(mut ranges) => {
                if let Some(range) = ranges.iter().find(|range| range.start > range.end) {
                    return Err(Error::InvalidArgument(format!(
                        "the range {range:?} runs backwards"
                    )));
                }
                if let Some(range) = ranges.iter().find(|range| range.end > len) {
                    return outside(range.end - 1);
                }
                ranges.retain(|range| !range.is_empty());
                let sweeps = ranges.chunk_by(|a, b| a.end <= b.start);
                // Each sweep decompresses its pages anew, which many short ones must not do.
                let rows: u64 = ranges.iter().map(|range| range.end - range.start).sum();
                let count = sweeps.clone().count() as u64;
                if count > 1 && rows / count < SHORT_SWEEP {
                    return Self::Indices(ranges.into_iter().flatten().collect()).plan(metadata);
                }
                Ok(Sweeps::InOrder(
                    sweeps.map(|sweep| allowed(metadata, sweep.iter().cloned())).collect(),
                ))
            }
            Self::Indices(indices) => {
                if let Some(&index) = indices.iter().find(|&&index| index >= len) {
                    return outside(index);
                }
                let mut sorted = indices.clone();
                sorted.sort_unstable();
                sorted.dedup();
                let sweep = allowed(metadata, sorted.iter().map(|&index| index..index + 1));
                Ok(if sorted == indices {
                    Sweeps::InOrder(vec![sweep])
                } else {
                    Sweeps::Shuffled(sweep, indices)
                })
            }
        }
    }
}

/// Ranges out of order that are shorter than this on average are read as indices.
const SHORT_SWEEP: u64 = 16 << 10;

/// The row groups and rows of ascending `ranges`.
fn allowed(metadata: &FileMetadata, ranges: impl Iterator<Item = Range<u64>>) -> Allowed {
    let mut groups: Vec<(usize, Option<RowMask>)> = Vec::new();
    for Range { mut start, end } in ranges {
        while start < end {
            let group = metadata.row_group_of(start);
            let all = metadata.file_rows(group);
            let own = (start - all.start) as usize..(end.min(all.end) - all.start) as usize;
            let len = metadata.rows(group) as usize;
            if groups.last().is_none_or(|last| last.0 != group) {
                groups.push((group, (own.len() < len).then(|| RowMask::filled(len, false))));
            }
            if let Some((_, Some(mask))) = groups.last_mut() {
                mask.fill(own, true);
            }
            start = all.end;
        }
    }
    groups.into_iter().map(|(group, mask)| (group, mask.map(Arc::new))).collect()
}

/// The rows of `batches` at `indices`, less those that a filter removed. The last column of
/// `batches` holds their ascending positions in the file, and the others are `schema`'s.
pub(crate) fn shuffle(
    batches: &[RecordBatch],
    indices: &[u64],
    schema: &SchemaRef,
    batch_size: usize,
) -> Result<Vec<RecordBatch>> {
    let last = schema.fields().len();
    let batches = Vec::from_iter(batches.iter().filter(|batch| batch.num_rows() > 0));
    let positions: Vec<&[i64]> = batches
        .iter()
        .map(|batch| &batch.column(last).as_primitive::<Int64Type>().values()[..])
        .collect();
    let find = |&index: &u64| {
        let batch = positions.partition_point(|own| own[own.len() - 1] < index as i64);
        Some((batch, positions.get(batch)?.binary_search(&(index as i64)).ok()?))
    };
    let places: Vec<(usize, usize)> = indices.iter().filter_map(find).collect();
    let mut pending: Vec<_> = places.chunks(batch_size).rev().collect();
    let mut shuffled = Vec::new();
    while let Some(places) = pending.pop() {
        match interleave_record_batch(&batches, places) {
            Ok(batch) => {
                let options = RecordBatchOptions::new().with_row_count(Some(places.len()));
                shuffled.push(RecordBatch::try_new_with_options(
                    Arc::clone(schema),
                    batch.columns()[..last].to_vec(),
                    &options,
                )?);
            }
            Err(ArrowError::OffsetOverflowError(_) | ArrowError::DictionaryKeyOverflowError)
                if places.len() > 1 =>
            {
                let (first, second) = places.split_at(places.len() / 2);
                pending.extend([second, first]);
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(shuffled)
}
