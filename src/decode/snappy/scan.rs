//! Finds tags with AVX2, 32 bytes of input at a time.
//!
//! Every byte is read as if it began a tag, which gives each a link to the next tag. Following
//! links within a 16-byte lane is one shuffle, and a lane holds at most eight tags, so three
//! doublings tell where any entry into the lane leaves it. Only that last look-up is serial.
//!
//! A link is a position in the lane plus [`BIAS`], so those that leave have their top bit set.
//! Long literals and 4-byte offsets are rare: they end a scan, and are left to the caller.

use std::arch::x86_64::*;

use super::scalar::Cursor;

/// Bytes of input in one step.
pub(super) const CHUNK: usize = 32;
/// The most input in which one batch's tags start.
pub(super) const BATCH: usize = 1024;
/// Bytes after the last chunk that must exist, since its literals run on.
pub(super) const MARGIN: usize = 64;
/// Tags that are worked on together.
pub(super) const GROUP: usize = 16;
/// Room for a batch's tags and their padding.
pub(super) const SLOTS: usize = BATCH / 2 + GROUP;
/// Marks a literal's length.
pub(super) const LITERAL: u8 = 0x80;
/// Added to a literal's position, so that no test for a small offset matches it.
pub(super) const LITERAL_BIAS: usize = 256;

const BIAS: u8 = 0x70;
/// A rare tag links to 255, which is at least this after two lanes. No other link gets as far.
const STOPPED: u8 = 255 - CHUNK as u8;

/// The tags of one batch, padded to whole groups with empty literals.
#[repr(C, align(32))]
pub(super) struct Tags {
    /// A copy's offset, or the position of a literal's tag byte plus [`LITERAL_BIAS`].
    pub values: [u16; SLOTS],
    /// Up to 64, with [`LITERAL`] set on literals.
    pub lens: [u8; SLOTS],
    /// Tags before the padding.
    pub count: usize,
}

impl Tags {
    pub fn new() -> Self {
        Self {
            values: [0; SLOTS],
            lens: [0; SLOTS],
            count: 0,
        }
    }

    /// Takes the tags that start in the whole chunks before the last [`MARGIN`] bytes of `src`,
    /// up to a rare one. Returns where they end, and whether a rare tag is there.
    #[target_feature(enable = "avx2,popcnt")]
    pub fn scan(&mut self, src: &[u8]) -> (usize, bool) {
        let chunks = src.len().saturating_sub(MARGIN).min(BATCH) / CHUNK;
        let mut entry = _mm_set1_epi8(BIAS as i8);
        let mut count = 0;
        let mut stop = None;
        let mut position_low = _mm256_add_epi8(
            lane_positions(),
            _mm256_set_m128i(_mm_set1_epi8(16), _mm_setzero_si128()),
        );
        let mut position_high = splat((LITERAL_BIAS >> 8) as u8);
        for chunk in 0..chunks {
            // SAFETY: `MARGIN` bytes follow the chunk.
            let [first, second, third] = [0, 1, 2].map(|ahead| unsafe {
                _mm256_loadu_si256(src.as_ptr().add(chunk * CHUNK + ahead).cast())
            });
            let bytes = Bytes::new(first);
            let starts = bytes.starts(&mut entry);

            let lens = _mm256_or_si256(bytes.lens, _mm256_and_si256(bytes.literal, splat(LITERAL)));
            let top_bits = _mm256_and_si256(_mm256_srli_epi16::<5>(first), splat(7));
            let high = _mm256_blendv_epi8(third, top_bits, bytes.short_copy);
            let high = _mm256_blendv_epi8(high, position_high, bytes.literal);
            let low = _mm256_blendv_epi8(second, position_low, bytes.literal);
            let [lens, low, high] = [lens, low, high].map(|all| _mm256_shuffle_epi8(all, starts));
            let values = _mm256_unpacklo_epi8(low, high);
            let inside = !_mm256_movemask_epi8(starts) as u32;
            for (lens, values, inside) in [
                (
                    _mm256_castsi256_si128(lens),
                    _mm256_castsi256_si128(values),
                    inside & 0xff,
                ),
                (
                    _mm256_extracti128_si256::<1>(lens),
                    _mm256_extracti128_si256::<1>(values),
                    inside >> 24,
                ),
            ] {
                // SAFETY: each lane adds at most 8 tags, and there are 8 slots for each.
                unsafe {
                    _mm_storel_epi64(self.lens.as_mut_ptr().add(count).cast(), lens);
                    _mm_storeu_si128(self.values.as_mut_ptr().add(count).cast(), values);
                }
                count += inside.count_ones() as usize;
            }
            if low_byte(entry) >= STOPPED {
                count -= 1;
                stop = Some(chunk * CHUNK + last_start(starts));
                break;
            }
            position_low = _mm256_add_epi8(position_low, splat(CHUNK as u8));
            if chunk % 8 == 7 {
                position_high = _mm256_add_epi8(position_high, splat(1));
            }
        }
        self.lens[count..][..GROUP].fill(LITERAL);
        self.values[count..][..GROUP].fill(LITERAL_BIAS as u16);
        self.count = count;
        (
            stop.unwrap_or(chunks * CHUNK + usize::from(low_byte(entry) - BIAS)),
            stop.is_some(),
        )
    }
}

/// What each of 32 bytes would mean as the first of a tag.
struct Bytes {
    literal: __m256i,
    /// Copies with a 1-byte offset.
    short_copy: __m256i,
    lens: __m256i,
    links: __m256i,
}

impl Bytes {
    #[inline]
    #[target_feature(enable = "avx2")]
    fn new(first: __m256i) -> Self {
        let kind = _mm256_and_si256(first, splat(3));
        let literal = _mm256_cmpeq_epi8(kind, splat(0));
        let short_copy = _mm256_cmpeq_epi8(kind, splat(1));
        let by_kind = |table: [u8; 4]| {
            _mm256_shuffle_epi8(_mm256_set1_epi32(i32::from_le_bytes(table)), kind)
        };
        let high = _mm256_and_si256(_mm256_srli_epi16::<2>(first), by_kind([63, 7, 63, 63]));
        let lens = _mm256_add_epi8(high, by_kind([1, 4, 1, 1]));
        let body = _mm256_and_si256(lens, literal);
        let head = _mm256_or_si256(by_kind([1, 2, 3, 255]), _mm256_cmpgt_epi8(body, splat(60)));
        let here = _mm256_add_epi8(lane_positions(), splat(BIAS));
        let links = _mm256_adds_epu8(_mm256_add_epi8(here, body), head);
        Self {
            literal,
            short_copy,
            lens,
            links,
        }
    }

    /// Returns, in each half of each lane, links to the lane's tags and then links that leave it.
    /// Every byte of `entry` links to this chunk's first tag, and afterwards to the next chunk's.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn starts(&self, entry: &mut __m128i) -> __m256i {
        // Links go forward and the shuffle zeroes those that have left, so the maximum keeps them.
        let follow = |links, from| _mm256_max_epu8(_mm256_shuffle_epi8(links, from), from);
        let two = follow(self.links, self.links);
        let four = follow(two, two);
        let exits = _mm256_sub_epi8(follow(four, four), splat(16));
        let cross = |exits, entry| {
            _mm_max_epu8(
                _mm_shuffle_epi8(exits, entry),
                _mm_sub_epi8(entry, _mm_set1_epi8(16)),
            )
        };
        let middle = cross(_mm256_castsi256_si128(exits), *entry);
        let mut starts = _mm256_set_m128i(middle, *entry);
        *entry = cross(_mm256_extracti128_si256::<1>(exits), middle);
        for links in [four, two, self.links] {
            starts = _mm256_unpacklo_epi8(starts, follow(links, starts));
        }
        starts
    }
}

/// The position in its chunk of the last of `starts`, which hold at least one tag.
#[inline]
#[target_feature(enable = "avx2")]
fn last_start(starts: __m256i) -> usize {
    let slot = (!_mm256_movemask_epi8(starts)).cast_unsigned().ilog2() as usize;
    // SAFETY: any 32 bytes are valid as either type.
    let links = unsafe { std::mem::transmute::<__m256i, [u8; CHUNK]>(starts) };
    (slot & 16) + usize::from(links[slot] - BIAS)
}

#[inline]
#[target_feature(enable = "avx2")]
fn lane_positions() -> __m256i {
    _mm256_broadcastsi128_si256(_mm_setr_epi8(
        0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15,
    ))
}

#[inline]
#[target_feature(enable = "avx2")]
fn splat(byte: u8) -> __m256i {
    _mm256_set1_epi8(byte as i8)
}

#[inline]
#[target_feature(enable = "avx2")]
fn low_byte(bytes: __m128i) -> u8 {
    _mm_cvtsi128_si32(bytes) as u8
}
