//! Reading bloom filters.

use std::ops::Range;

use bytes::Bytes;
use parquet::DecodeResult;
use parquet::bloom_filter::{Sbbf, SbbfPushDecoder};

use super::index::byte_range;
use super::{FileMetadata, IndexKind};
use crate::Result;
use crate::decode::{HostMemory, Parts};
use crate::error::guarded;
use crate::io::Source;

impl FileMetadata {
    /// Where a chunk's bloom filter is, if the footer gives its length.
    fn declared_bloom_range(&self, row_group: usize, leaf: usize) -> Option<Range<u64>> {
        let chunk = self.chunk(row_group, leaf);
        byte_range(chunk.bloom_offset.get(), chunk.bloom_len.get())
            .filter(|_| !self.is_encrypted(row_group, leaf))
    }

    /// Where a chunk's bloom filter is. Old writers give no length; then this ends where the next
    /// thing that the footer knows of starts, or is `None` if nothing does.
    pub(crate) fn bloom_range(&self, row_group: usize, leaf: usize) -> Option<Range<u64>> {
        let chunk = self.chunk(row_group, leaf);
        let start = chunk.bloom_offset.get().filter(|_| !self.is_encrypted(row_group, leaf))?;
        let to_next = || {
            let starts = self.chunks().flat_map(|(group, leaf)| {
                let chunk = self.chunk(group, leaf);
                let pages = [chunk.dictionary_offset.get(), Some(chunk.data_offset)];
                [chunk.bloom_offset.get(), chunk.index_offsets[IndexKind::Bounds as usize].get()]
                    .into_iter()
                    .chain(pages)
            });
            i32::try_from(starts.flatten().filter(|&next| next > start).min()? - start).ok()
        };
        byte_range(Some(start), chunk.bloom_len.get().or_else(to_next))
    }

    /// Reads the bloom filter of each of a row group's `leaves`, with neighbours in one request.
    /// A missing or damaged one is `None`.
    pub(crate) async fn load_blooms(
        &self,
        source: &Source,
        row_group: usize,
        leaves: &[usize],
    ) -> Result<Vec<Option<Sbbf>>> {
        let ranges = leaves.iter().filter_map(|&leaf| self.declared_bloom_range(row_group, leaf));
        let ranges: Vec<_> = ranges.filter(|range| range.end <= source.size).collect();
        let read = source.read(&ranges, &mut HostMemory).await?;
        let read = Parts::new(ranges.iter().map(|range| range.start).zip(read).collect());
        let mut filters = Vec::new();
        for &leaf in leaves {
            filters.push(self.decode_bloom(source, &read, row_group, leaf).await?);
        }
        Ok(filters)
    }

    /// Takes what it can from `read`, and the rest from `source`.
    async fn decode_bloom(
        &self,
        source: &Source,
        read: &Parts,
        row_group: usize,
        leaf: usize,
    ) -> Result<Option<Sbbf>> {
        let decoder = guarded(|| SbbfPushDecoder::try_new(&self.arrow_chunk(row_group, leaf)));
        let Some(mut decoder) =
            decoder.ok().flatten().filter(|_| !self.is_encrypted(row_group, leaf))
        else {
            return Ok(None);
        };
        loop {
            let ranges = match guarded(|| decoder.try_decode()) {
                Ok(DecodeResult::Data(filter)) => {
                    return Ok(Some(filter).filter(|filter| filter.num_blocks() > 0));
                }
                Ok(DecodeResult::NeedsData(ranges)) => ranges,
                _ => return Ok(None),
            };
            for range in ranges {
                if range.is_empty() || range.end > source.size {
                    return Ok(None);
                }
                let bytes: Bytes = match read.get(range.start, (range.end - range.start) as usize) {
                    Some(bytes) => bytes,
                    None => source.read_one(range.clone()).await?,
                };
                if guarded(|| decoder.push_range(range, bytes)).is_err() {
                    return Ok(None);
                }
            }
        }
    }
}
