//! Finds tags with AVX2, 32 bytes of input at a time.
//!
//! Every byte is read as if it began a tag, which gives each a link to the next tag. Following
//! links within a 16-byte lane is one shuffle, and a lane holds at most eight tags, so three
//! doublings tell where any entry into the lane leaves it. Only that last look-up is serial.
//!
//! A link is a position in the lane plus [`BIAS`], so those that leave have their top bit set.
//! Long literals and 4-byte offsets are rare: they end a scan, and are left to the caller.
//!
//! The work is split over several loops so that each has a short chain of dependent instructions.

use std::arch::x86_64::*;

use super::Fault;
use super::scalar::{self, Cursor};
use super::tags::{BATCH, End, LITERAL, LITERAL_BIAS, MARGIN, Tags};
use crate::decode::cpu::simd::prefetch;

/// How far ahead the input is fetched. It was read a whole pass earlier, and has left the cache.
pub(super) const AHEAD: usize = 4096;

/// Bytes of input in one step.
const CHUNK: usize = 32;
/// A longer literal has its length in further bytes, and is rare.
pub(super) const LONGEST_SHORT_LITERAL: u8 = 60;

/// How to read a tag's first byte, for each value of its two low bits.
pub(super) struct ByKind {
    /// Which of its six high bits add to the length.
    pub len_bits: [u8; 4],
    /// The marked length if those are zero.
    pub least_len: [u8; 4],
    /// The tag's bytes besides a literal's own, or 255 if it is rare.
    pub head: [u8; 4],
}

pub(super) const BY_KIND: ByKind =
    ByKind { len_bits: [63, 7, 63, 63], least_len: [LITERAL + 1, 4, 1, 1], head: [1, 2, 3, 255] };

const BIAS: u8 = 0x70;
/// A rare tag links to 255, which is at least this after two lanes. No other link gets as far.
const STOPPED: u8 = 255 - CHUNK as u8;

/// The low and the high bytes of each position in a batch, plus [`LITERAL_BIAS`].
static POSITIONS: [[__m256i; 2]; BATCH / CHUNK] = {
    let mut table = [[[0; CHUNK]; 2]; BATCH / CHUNK];
    let mut at = 0;
    while at < BATCH {
        let [low, high] = ((at + LITERAL_BIAS) as u16).to_le_bytes();
        table[at / CHUNK][0][at % CHUNK] = low;
        table[at / CHUNK][1][at % CHUNK] = high;
        at += 1;
    }
    // SAFETY: any 32 bytes are a vector.
    unsafe { std::mem::transmute(table) }
};

/// What is known of 32 bytes of input.
#[derive(Clone, Copy)]
struct Stretch {
    /// The marked length of a tag at each byte.
    lens: __m256i,
    /// Links from each byte over four tags, over two, and over one.
    links: [__m256i; 3],
    /// In each half of each lane, links to the lane's tags and then links that leave it.
    starts: __m256i,
}

/// Scratch space for scans.
pub(super) struct Scanner {
    chunks: [Stretch; BATCH / CHUNK],
}

impl Scanner {
    #[target_feature(enable = "avx2")]
    pub fn new() -> Self {
        let zero = splat(0);
        Self { chunks: [Stretch { lens: zero, links: [zero; 3], starts: zero }; BATCH / CHUNK] }
    }

    /// Decodes the tags that start in the whole chunks before the last [`MARGIN`] bytes of `src`,
    /// up to [`BATCH`] bytes or a rare tag.
    #[target_feature(enable = "avx2,popcnt")]
    pub fn decode(&mut self, src: &[u8], tags: &mut Tags) -> End {
        let (chunks, end) = self.find(src);
        let mut count = 0;
        for (at, (chunk, [low, high])) in chunks.iter().zip(&POSITIONS).enumerate() {
            // SAFETY: `MARGIN` bytes follow each chunk that `find` returns.
            let load =
                |ahead| unsafe { _mm256_loadu_si256(src.as_ptr().add(at * CHUNK + ahead).cast()) };
            let (first, second, third) = (load(0), load(1), load(2));
            // A blend goes by each byte's top bit. Of the copies here, odd ones have short offsets.
            let top_bits = _mm256_and_si256(_mm256_srli_epi16::<5>(first), splat(7));
            let third = _mm256_blendv_epi8(third, top_bits, _mm256_slli_epi16::<7>(first));
            let high = _mm256_blendv_epi8(third, *high, chunk.lens);
            let low = _mm256_blendv_epi8(second, *low, chunk.lens);
            let pick = |all| _mm256_shuffle_epi8(all, chunk.starts);
            let (lens, low, high) = (pick(chunk.lens), pick(low), pick(high));
            let lens = lanes(_mm256_unpacklo_epi8(lens, lens));
            let values = lanes(_mm256_unpacklo_epi8(low, high));
            let inside = !_mm256_movemask_epi8(chunk.starts) as u32;
            for (lane, inside) in [inside & 0xff, inside >> 24].into_iter().enumerate() {
                // SAFETY: each lane adds at most 8 tags, and there are 8 slots for each.
                unsafe {
                    _mm_storeu_si128(tags.lens.as_mut_ptr().add(count).cast(), lens[lane]);
                    _mm_storeu_si128(tags.values.as_mut_ptr().add(count).cast(), values[lane]);
                }
                count += inside.count_ones() as usize;
            }
        }
        tags.pad_after(count - usize::from(end.stopped));
        end
    }

    /// Finds where the tags start, the rare one included.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn find(&mut self, src: &[u8]) -> (&[Stretch], End) {
        let (input, _) = src[..src.len().saturating_sub(MARGIN)].as_chunks::<CHUNK>();
        let mut entry = _mm_set1_epi8(BIAS as i8);
        let mut count = 0;
        for (chunk, bytes) in self.chunks.iter_mut().zip(input) {
            prefetch(bytes, AHEAD);
            let (lens, one) = lens_and_links(bytes);
            let two = follow(one, one);
            let four = follow(two, two);
            *chunk = Stretch { lens, links: [four, two, one], starts: cross(four, &mut entry) };
            count += 1;
            if low_byte(entry) >= STOPPED {
                break;
            }
        }
        let chunks = &mut self.chunks[..count];
        for Stretch { links, starts, .. } in &mut *chunks {
            for links in *links {
                *starts = _mm256_unpacklo_epi8(*starts, follow(links, *starts));
            }
        }
        let stopped = low_byte(entry) >= STOPPED;
        let input = if stopped {
            (count - 1) * CHUNK + last_start(chunks[count - 1].starts)
        } else {
            count * CHUNK + usize::from(low_byte(entry) - BIAS)
        };
        (chunks, End { input, stopped })
    }
}

/// Walks towards `until` bytes of output, and returns where [`scalar::skim`] should go on.
#[target_feature(enable = "avx2")]
pub(super) fn skim(src: &[u8], mut at: Cursor, until: usize) -> Result<Cursor, Fault> {
    /// Input between checks, which is walked again a tag at a time if a check fails.
    const STRETCH: usize = 8 * CHUNK;
    // The position stays on a grid and `entry` carries over, so no load waits for a check.
    let (mut position, mut entry) = (at.input, _mm_set1_epi8(BIAS as i8));
    let mut detour = 0;
    while at.output < until && src.len() - position >= STRETCH + MARGIN {
        let (mut total, mut ones, mut highest) = (splat(0), splat(0), splat(0));
        for bytes in src[position..][..STRETCH].as_chunks().0 {
            prefetch(bytes, AHEAD);
            let (lens, one) = lens_and_links(bytes);
            let two = follow(one, one);
            let four = follow(two, two);
            let entries = cross(four, &mut entry);
            highest = _mm256_max_epu8(highest, entries);
            // Lengths add up along the links. Four make 1 to 256, so one less fits a byte.
            let lens = _mm256_and_si256(lens, splat(!LITERAL));
            let pairs = _mm256_add_epi8(lens, _mm256_shuffle_epi8(lens, one));
            let fours = _mm256_add_epi8(pairs, _mm256_shuffle_epi8(pairs, two));
            let starts = _mm256_unpacklo_epi8(entries, follow(four, entries));
            let sums = _mm256_shuffle_epi8(_mm256_sub_epi8(fours, splat(1)), starts);
            total = _mm256_add_epi64(total, _mm256_sad_epu8(sums, splat(0)));
            ones = _mm256_sub_epi8(ones, _mm256_cmpgt_epi8(starts, splat(255)));
        }
        let doubts = _mm256_subs_epu8(highest, splat(STOPPED - 1));
        let common = _mm256_testz_si256(doubts, doubts) != 0 && low_byte(entry) < STOPPED;
        let [low, high] = lanes(_mm256_add_epi64(total, _mm256_sad_epu8(ones, splat(0))));
        // Eight bytes hold each sum four times.
        let made = _mm_cvtsi128_si64(_mm_add_epi64(low, high)) as usize / 4;
        position += STRETCH;
        if common && made <= until - at.output {
            at.input = position + usize::from(low_byte(entry) - BIAS);
            at.output += made;
            detour = 0;
        } else {
            at = scalar::skim(src, at, until, position + detour)?;
            // Where rare tags are common, stay away for longer each time.
            detour = (2 * detour + STRETCH).min(8 << 10);
            (position, entry) = (at.input, _mm_set1_epi8(BIAS as i8));
        }
    }
    Ok(at)
}

/// Returns links to the first tag of each lane, in all its bytes. Every byte of `entry` links to
/// this chunk's first tag, and afterwards to the next chunk's.
#[inline]
#[target_feature(enable = "avx2")]
fn cross(four: __m256i, entry: &mut __m128i) -> __m256i {
    let exits = lanes(_mm256_sub_epi8(follow(four, four), splat(16)));
    let leave = |exits, entry| {
        let passed = _mm_sub_epi8(entry, _mm_set1_epi8(16));
        _mm_max_epu8(_mm_shuffle_epi8(exits, entry), passed)
    };
    let middle = leave(exits[0], *entry);
    let entries = _mm256_set_m128i(middle, *entry);
    *entry = leave(exits[1], middle);
    entries
}

/// What each byte would mean as the first of a tag: its marked length, and its link.
#[inline]
#[target_feature(enable = "avx2")]
fn lens_and_links(bytes: &[u8; CHUNK]) -> (__m256i, __m256i) {
    // SAFETY: the load is of one array.
    let first = unsafe { _mm256_loadu_si256(bytes.as_ptr().cast()) };
    let kind = _mm256_and_si256(first, splat(3));
    let by_kind =
        |table: [u8; 4]| _mm256_shuffle_epi8(_mm256_set1_epi32(i32::from_le_bytes(table)), kind);
    let high = _mm256_and_si256(_mm256_srli_epi16::<2>(first), by_kind(BY_KIND.len_bits));
    let lens = _mm256_add_epi8(high, by_kind(BY_KIND.least_len));
    let body = _mm256_subs_epu8(lens, splat(LITERAL));
    let is_long = _mm256_cmpgt_epi8(body, splat(LONGEST_SHORT_LITERAL));
    let head = _mm256_or_si256(by_kind(BY_KIND.head), is_long);
    let here = _mm256_add_epi8(lane_positions(), splat(BIAS));
    (lens, _mm256_adds_epu8(_mm256_add_epi8(here, body), head))
}

/// Links go forward and the shuffle zeroes those that have left, so the maximum keeps them.
#[inline]
#[target_feature(enable = "avx2")]
fn follow(links: __m256i, from: __m256i) -> __m256i {
    _mm256_max_epu8(_mm256_shuffle_epi8(links, from), from)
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
    _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))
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

#[inline]
#[target_feature(enable = "avx2")]
fn lanes(both: __m256i) -> [__m128i; 2] {
    [_mm256_castsi256_si128(both), _mm256_extracti128_si256::<1>(both)]
}
