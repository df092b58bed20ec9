//! What a footer says of one column chunk, in a form with no allocation of its own.

use std::ops::Range;

use parquet::basic::{CompressionCodec, Encoding, EncodingMask, Type};
use parquet::data_type::{ByteArray, FixedLenByteArray, Int96};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::statistics::{Statistics, ValueStatistics};
use parquet::schema::types::ColumnDescPtr;

use crate::decode::{ChunkClaims, Demand};

/// An offset, a length or a count that a footer may leave out. A negative one counts as left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stated<T>(pub T);

impl<T: Copy + From<i8> + PartialOrd> Stated<T> {
    pub fn get(self) -> Option<T> {
        (self.0 >= T::from(0)).then_some(self.0)
    }
}

impl<T: From<i8>> Default for Stated<T> {
    fn default() -> Self {
        Self(T::from(-1))
    }
}

impl<T: From<i8>> From<Option<T>> for Stated<T> {
    fn from(value: Option<T>) -> Self {
        value.map_or_else(Self::default, Self)
    }
}

impl Stated<i64> {
    pub fn count(self) -> Option<u64> {
        self.0.try_into().ok()
    }
}

/// Whether a writer says that a bound is one of the chunk's values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Exactness {
    #[default]
    Unstated,
    Exact,
    Loose,
}

impl From<bool> for Exactness {
    fn from(is_exact: bool) -> Self {
        if is_exact { Self::Exact } else { Self::Loose }
    }
}

/// The lower or the upper bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Min,
    Max,
}

/// A chunk's statistics, as the writer gave them. [`Zones`](super::Zones) judges them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct StatedStatistics {
    pub nulls: Stated<i64>,
    pub distinct: Stated<i64>,
    pub nans: Stated<i64>,
    /// Where the bounds start in the file's buffer of them. The upper one follows the lower.
    bounds_start: u32,
    bound_lens: [Stated<i32>; 2],
    /// By [`End`].
    pub exactness: [Exactness; 2],
    /// Whether the bounds come from the old fields, which compare everything as signed.
    pub is_deprecated: bool,
}

impl StatedStatistics {
    /// Appends the lower and the upper bound to the file's `buffer`.
    #[inline]
    pub fn set_bounds(&mut self, bounds: [Option<&[u8]>; 2], buffer: &mut Vec<u8>) {
        self.bounds_start = buffer.len() as u32;
        for (bound, len) in bounds.into_iter().zip(&mut self.bound_lens) {
            buffer.extend_from_slice(bound.unwrap_or_default());
            *len = bound.map(|bound| bound.len() as i32).into();
        }
    }

    /// Where a bound is in the file's buffer: a `PLAIN` value with no length before it.
    #[inline]
    pub fn bound(&self, end: End) -> Option<Range<usize>> {
        let before = if end == End::Max { self.bound_lens[0].get().unwrap_or(0) } else { 0 };
        let start = self.bounds_start as usize + before as usize;
        Some(start..start + self.bound_lens[end as usize].get()? as usize)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ChunkEntry {
    pub physical: Type,
    pub codec: CompressionCodec,
    pub encodings: EncodingMask,
    /// The encodings of the data pages alone, if the writer has counted them.
    pub data_encodings: Option<EncodingMask>,
    pub values: i64,
    pub stored_bytes: i64,
    pub plain_bytes: i64,
    pub data_offset: i64,
    pub dictionary_offset: Stated<i64>,
    pub bloom_offset: Stated<i64>,
    pub bloom_len: Stated<i32>,
    /// By [`IndexKind`](super::IndexKind).
    pub index_offsets: [Stated<i64>; 2],
    pub index_lens: [Stated<i32>; 2],
    pub statistics: StatedStatistics,
    /// Only arrow-rs can read such a chunk's pages and indexes.
    pub is_encrypted: bool,
    /// Its pages are in another file, as they are for a table's `_metadata` summary.
    pub is_elsewhere: bool,
}

impl ChunkEntry {
    /// With nothing stated.
    pub fn new(physical: Type) -> Self {
        Self {
            physical,
            codec: CompressionCodec::UNCOMPRESSED,
            encodings: EncodingMask::default(),
            data_encodings: None,
            values: 0,
            stored_bytes: 0,
            plain_bytes: 0,
            data_offset: 0,
            dictionary_offset: Stated::default(),
            bloom_offset: Stated::default(),
            bloom_len: Stated::default(),
            index_offsets: Default::default(),
            index_lens: Default::default(),
            statistics: StatedStatistics::default(),
            is_encrypted: false,
            is_elsewhere: false,
        }
    }

    /// What decoding all of it takes.
    pub fn demand(&self) -> Demand {
        let Self { physical, codec, encodings, values, stored_bytes, plain_bytes, .. } = *self;
        Demand::of_chunk(&ChunkClaims {
            physical,
            codec,
            encodings,
            values,
            stored_bytes,
            plain_bytes,
        })
    }

    /// Whether a bound is one of the values. Writers shorten long bytes, and old ones do not say.
    pub fn is_exact(&self, end: End) -> bool {
        match self.statistics.exactness[end as usize] {
            Exactness::Unstated => {
                !matches!(self.physical, Type::BYTE_ARRAY | Type::FIXED_LEN_BYTE_ARRAY)
            }
            stated => stated == Exactness::Exact,
        }
    }

    /// From arrow-rs's form. The bounds are appended to the file's `buffer`.
    pub fn from_arrow(chunk: &ColumnChunkMetaData, buffer: &mut Vec<u8>) -> Self {
        let mut statistics = StatedStatistics::default();
        if let Some(given) = chunk.statistics() {
            let count = |count: Option<u64>| count.map(|count| count as i64).into();
            statistics.nulls = count(given.null_count_opt());
            statistics.distinct = count(given.distinct_count_opt());
            statistics.nans = count(given.nan_count_opt());
            statistics.exactness = [given.min_is_exact().into(), given.max_is_exact().into()];
            statistics.is_deprecated = given.is_min_max_deprecated();
            statistics.set_bounds([given.min_bytes_opt(), given.max_bytes_opt()], buffer);
        }
        Self {
            codec: chunk.compression_codec(),
            encodings: *chunk.encodings_mask(),
            data_encodings: chunk.page_encoding_stats_mask().copied(),
            values: chunk.num_values(),
            stored_bytes: chunk.compressed_size(),
            plain_bytes: chunk.uncompressed_size(),
            data_offset: chunk.data_page_offset(),
            dictionary_offset: chunk.dictionary_page_offset().into(),
            bloom_offset: chunk.bloom_filter_offset().into(),
            bloom_len: chunk.bloom_filter_length().into(),
            index_offsets: [chunk.offset_index_offset().into(), chunk.column_index_offset().into()],
            index_lens: [chunk.offset_index_length().into(), chunk.column_index_length().into()],
            statistics,
            #[cfg(feature = "encryption")]
            is_encrypted: chunk.crypto_metadata().is_some(),
            is_elsewhere: chunk.file_path().is_some_and(|path| !path.is_empty()),
            ..Self::new(chunk.column_type())
        }
    }

    /// In arrow-rs's form. `buffer` has the file's bounds.
    pub fn to_arrow(self, leaf: ColumnDescPtr, buffer: &[u8]) -> ColumnChunkMetaData {
        let mut chunk = ColumnChunkMetaData::builder(leaf)
            .set_compression_codec(self.codec)
            .set_encodings_mask(self.encodings)
            .set_num_values(self.values)
            .set_total_compressed_size(self.stored_bytes)
            .set_total_uncompressed_size(self.plain_bytes)
            .set_data_page_offset(self.data_offset)
            .set_dictionary_page_offset(self.dictionary_offset.get())
            .set_bloom_filter_offset(self.bloom_offset.get())
            .set_bloom_filter_length(self.bloom_len.get())
            .set_offset_index_offset(self.index_offsets[0].get())
            .set_offset_index_length(self.index_lens[0].get())
            .set_column_index_offset(self.index_offsets[1].get())
            .set_column_index_length(self.index_lens[1].get());
        if let Some(encodings) = self.data_encodings {
            chunk = chunk.set_page_encoding_stats_mask(encodings);
        }
        if self.statistics != StatedStatistics::default() {
            chunk = chunk.set_statistics(self.arrow_statistics(buffer));
        }
        chunk.build().expect("the builder checks nothing")
    }

    fn arrow_statistics(&self, buffer: &[u8]) -> Statistics {
        fn typed<T>(
            chunk: &ChunkEntry,
            buffer: &[u8],
            value: fn(&[u8]) -> Option<T>,
        ) -> ValueStatistics<T> {
            let own = &chunk.statistics;
            let [min, max] = [End::Min, End::Max].map(|end| value(&buffer[own.bound(end)?]));
            let is_exact = [(End::Min, &min), (End::Max, &max)]
                .map(|(end, bound)| bound.is_some() && chunk.is_exact(end));
            ValueStatistics::new(
                min,
                max,
                own.distinct.count(),
                own.nulls.count(),
                own.is_deprecated,
            )
            .with_nan_count(own.nans.count())
            .with_min_is_exact(is_exact[0])
            .with_max_is_exact(is_exact[1])
        }
        macro_rules! number {
            ($type:ty) => {
                typed(self, buffer, |bytes| bytes.try_into().ok().map(<$type>::from_le_bytes))
                    .into()
            };
        }
        match self.physical {
            Type::BOOLEAN => typed(self, buffer, |bytes| Some(*bytes.first()? != 0)).into(),
            Type::INT32 => number!(i32),
            Type::INT64 => number!(i64),
            Type::FLOAT => number!(f32),
            Type::DOUBLE => number!(f64),
            Type::INT96 => typed(self, buffer, |bytes| {
                Some(Int96::from(
                    bytemuck::try_pod_read_unaligned::<[u32; 3]>(bytes).ok()?.to_vec(),
                ))
            })
            .into(),
            Type::BYTE_ARRAY => typed(self, buffer, |bytes| Some(ByteArray::from(bytes))).into(),
            Type::FIXED_LEN_BYTE_ARRAY => {
                typed(self, buffer, |bytes| Some(FixedLenByteArray::from(bytes.to_vec()))).into()
            }
        }
    }

    /// Whether every data page holds dictionary codes, if the footer says.
    pub fn is_all_codes(&self) -> Option<bool> {
        let used = self.data_encodings?;
        Some(used.is_only(Encoding::RLE_DICTIONARY) || used.is_only(Encoding::PLAIN_DICTIONARY))
    }
}
