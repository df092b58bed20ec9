//! How much memory some rows take to decode, judged by the footer alone.

use std::ops::Add;

use parquet::basic::{CompressionCodec, Encoding, EncodingMask, Type};

/// No real chunk is this large, and sums of such sizes cannot overflow.
const LARGEST_CLAIM: i64 = 1 << 40;

/// What a footer says of a column chunk that bears on its [`Demand`].
#[derive(Clone, Copy, Debug)]
pub struct ChunkClaims {
    /// How its values are stored.
    pub physical: Type,
    /// How its pages are compressed.
    pub codec: CompressionCodec,
    /// The encodings that they use.
    pub encodings: EncodingMask,
    /// Its values, nulls included.
    pub values: i64,
    /// Its pages as stored.
    pub stored_bytes: i64,
    /// The same pages decompressed.
    pub plain_bytes: i64,
}

/// What decoding some pages holds at most. The first two count on the host, and all on a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    /// The pages as stored.
    pub stored_bytes: usize,
    /// The same pages decompressed.
    pub plain_bytes: usize,
    /// What a codec works in, and strings in the result.
    pub scratch_bytes: usize,
    /// The indexes that let any thread read any value.
    pub index_bytes: usize,
    /// The result's values of fixed width.
    pub result_bytes: usize,
}

impl Demand {
    /// A returned value's row number, and its Arrow form.
    pub const RESULT_BYTES_A_VALUE: usize = 24;

    /// For all of a column chunk.
    pub fn of_chunk(chunk: &ChunkClaims) -> Self {
        let [stored, plain, values] = [chunk.stored_bytes, chunk.plain_bytes, chunk.values]
            .map(|claim| claim.clamp(0, LARGEST_CLAIM) as usize);
        // Between their kernels, zstd keeps a page's literals and sequences, and Snappy its tags.
        let of_codec = match chunk.codec {
            CompressionCodec::ZSTD => plain + plain / 2,
            CompressionCodec::SNAPPY => stored / 4,
            _ => 0,
        };
        // Strings are in the result once more, and each has an offset, which is as long as the
        // length that it is stored with.
        let of_strings = usize::from(chunk.physical == Type::BYTE_ARRAY);
        let deltas = [
            Encoding::DELTA_BINARY_PACKED,
            Encoding::DELTA_LENGTH_BYTE_ARRAY,
            Encoding::DELTA_BYTE_ARRAY,
        ];
        let has_deltas = deltas.into_iter().any(|encoding| chunk.encodings.is_set(encoding));
        // Levels and codes take under a byte a value, and decoded deltas up to 12.
        let index_bytes_a_value = if has_deltas { 13 } else { 1 };
        Self {
            stored_bytes: stored,
            plain_bytes: plain,
            scratch_bytes: of_codec + of_strings * plain,
            index_bytes: index_bytes_a_value * values + of_strings * plain.min(4 * values),
            result_bytes: Self::RESULT_BYTES_A_VALUE * values,
        }
    }

    /// For a `share` of the same rows, from 0 to 1.
    pub fn scaled(self, share: f64) -> Self {
        self.zip(self, |bytes, _| (bytes as f64 * share) as usize)
    }

    fn zip(self, other: Self, combine: impl Fn(usize, usize) -> usize) -> Self {
        Self {
            stored_bytes: combine(self.stored_bytes, other.stored_bytes),
            plain_bytes: combine(self.plain_bytes, other.plain_bytes),
            scratch_bytes: combine(self.scratch_bytes, other.scratch_bytes),
            index_bytes: combine(self.index_bytes, other.index_bytes),
            result_bytes: combine(self.result_bytes, other.result_bytes),
        }
    }

    /// The pages, stored and decompressed together.
    pub fn page_bytes(&self) -> usize {
        self.stored_bytes.saturating_add(self.plain_bytes)
    }

    /// The device memory that is set aside for such a pass. One that needs more takes it if the
    /// limit allows, and fails with [`Error::Device`](crate::Error::Device) if not.
    pub fn device_bytes(&self) -> usize {
        /// Error words and tables.
        const FIXED: usize = 128 << 10;
        let parts = [self.page_bytes(), self.scratch_bytes, self.index_bytes, self.result_bytes];
        FIXED + parts.iter().map(|&bytes| bytes.min(usize::MAX >> 8)).sum::<usize>()
    }
}

impl Add for Demand {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, usize::saturating_add)
    }
}

impl std::iter::Sum for Demand {
    fn sum<I: Iterator<Item = Self>>(demands: I) -> Self {
        demands.fold(Self::default(), Add::add)
    }
}
