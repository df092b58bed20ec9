//! Finds tags with AVX-512, 64 bytes of input at a time.
//!
//! As in [`scan`](super::scan), every byte is read as if it began a tag, which links it to the next
//! tag. Here one permute follows links across the whole vector. A chunk holds at most 32 tags, so five
//! doublings tell where any entry leaves it, and the same five find the start of each tag.
//!
//! A link is a position in the chunk. From 64 on it has left, and following it changes nothing.
//!
//! In a single loop, each chunk is one chain of dependent instructions, too long for the processor
//! to overlap with the next. Four loops take two thirds of that time.

use std::arch::x86_64::*;

use super::scan::{AHEAD, BY_KIND, LONGEST_SHORT_LITERAL};
use super::tags::{BATCH, End, LITERAL, LITERAL_BIAS, MARGIN, Tags};
use crate::decode::cpu::simd::prefetch;

/// Bytes of input in one step.
pub(super) const CHUNK: usize = 64;
/// Where a rare tag links to. The longest other tag, at a chunk's last byte, links to 124.
const STOPPED: u8 = 127;

/// For each bit of a tag's number, the bytes of those of a vector's 32 words whose numbers have it.
const HAS_BIT: [u64; 5] = [
    0xcccc_cccc_cccc_cccc,
    0xf0f0_f0f0_f0f0_f0f0,
    0xff00_ff00_ff00_ff00,
    0xffff_0000_ffff_0000,
    0xffff_ffff_0000_0000,
];

const _: () = assert!(MARGIN == CHUNK, "the last chunk of the input is taken as the margin");

/// What is known of one chunk.
#[derive(Clone, Copy)]
struct Stretch {
    /// The marked length of a tag at each byte.
    lens: __m512i,
    /// Links from each byte over 1, 2, 4, 8 and 16 tags.
    links: [__m512i; 5],
    /// In both bytes of each word, links to the chunk's tags and then links that leave it.
    starts: __m512i,
}

/// Scratch space for scans.
pub(super) struct WideScanner {
    chunks: [Stretch; BATCH / CHUNK],
}

impl WideScanner {
    #[target_feature(enable = "avx512f")]
    pub fn new() -> Self {
        let zero = splat(0);
        Self { chunks: [Stretch { lens: zero, links: [zero; 5], starts: zero }; BATCH / CHUNK] }
    }

    /// Does what [`Scanner::decode`](super::scan::Scanner::decode) does.
    #[target_feature(enable = "avx512f,avx512bw,avx512vbmi,popcnt")]
    pub fn decode(&mut self, src: &[u8], tags: &mut Tags) -> End {
        let input = src.as_chunks().0;
        let (chunks, end) = self.find(&input[..input.len().saturating_sub(1)]);
        let (mut count, mut base) = (0, _mm512_set1_epi16(LITERAL_BIAS as i16));
        for (&Stretch { lens, starts, .. }, [own, next]) in chunks.iter().zip(input.array_windows())
        {
            let lens = _mm512_permutexvar_epi8(starts, lens);
            let first = _mm512_permutexvar_epi8(starts, load(own));
            let after_first = _mm512_add_epi16(starts, _mm512_set1_epi16(0x0201));
            let offsets = _mm512_permutex2var_epi8(load(own), after_first, load(next));
            // Of the copies here, odd ones have an offset's high byte in their first byte's top bits.
            let high_of_odd = _mm512_test_epi8_mask(first, _mm512_set1_epi16(0x0100));
            let top_bits = _mm512_slli_epi16::<8>(_mm512_srli_epi16::<13>(first));
            let offsets = _mm512_mask_blend_epi8(high_of_odd, offsets, top_bits);
            let (literals, positions) =
                (_mm512_movepi16_mask(lens), _mm512_srli_epi16::<8>(starts));
            let values = _mm512_mask_add_epi16(offsets, literals, positions, base);
            // SAFETY: each chunk adds at most 32 tags, and there are 32 slots for each.
            unsafe {
                _mm512_storeu_si512(tags.lens.as_mut_ptr().add(count).cast(), lens);
                _mm512_storeu_si512(tags.values.as_mut_ptr().add(count).cast(), values);
            }
            count += tags_in(starts);
            base = _mm512_add_epi16(base, _mm512_set1_epi16(CHUNK as i16));
        }
        tags.pad_after(count - usize::from(end.stopped));
        end
    }

    /// Finds where the tags start, the rare one included.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512vbmi,popcnt")]
    fn find(&mut self, input: &[[u8; CHUNK]]) -> (&[Stretch], End) {
        let outside = _mm512_add_epi8(positions(), splat(CHUNK as u8));
        let doubled = |links| _mm512_permutex2var_epi8(links, links, outside);
        for (chunk, bytes) in self.chunks.iter_mut().zip(input) {
            prefetch(bytes, AHEAD);
            let (lens, one) = lens_and_links(load(bytes));
            (chunk.lens, chunk.links[0], chunk.links[1]) = (lens, one, doubled(one));
        }
        // Every byte of `exit` is the link that leaves the last chunk. No tag but a rare one spans
        // a chunk, so its low six bits are where the next one is entered.
        let (mut exit, mut count) = (splat(0), 0);
        for Stretch { links, starts, .. } in self.chunks.iter_mut().take(input.len()) {
            for level in 2..links.len() {
                links[level] = doubled(links[level - 1]);
            }
            *starts = _mm512_and_si512(exit, splat(CHUNK as u8 - 1));
            exit = _mm512_permutexvar_epi8(exit, doubled(links[4]));
            count += 1;
            if low_byte(exit) == STOPPED {
                break;
            }
        }
        let chunks = &mut self.chunks[..count];
        for Stretch { links, starts, .. } in &mut *chunks {
            for (&links, has_bit) in links.iter().zip(HAS_BIT) {
                *starts = _mm512_mask2_permutex2var_epi8(links, *starts, has_bit, outside);
            }
        }
        let stopped = low_byte(exit) == STOPPED;
        let input = if stopped {
            let starts = chunks[count - 1].starts;
            let last = _mm512_permutexvar_epi8(splat(2 * (tags_in(starts) as u8 - 1)), starts);
            (count - 1) * CHUNK + usize::from(low_byte(last))
        } else {
            count * CHUNK + usize::from(low_byte(exit)) % CHUNK
        };
        (chunks, End { input, stopped })
    }
}

/// What each byte would mean as the first of a tag: its marked length, and its link.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn lens_and_links(first: __m512i) -> (__m512i, __m512i) {
    let kind = _mm512_and_si512(first, splat(3));
    let by_kind = |table| _mm512_shuffle_epi8(_mm512_set1_epi32(i32::from_le_bytes(table)), kind);
    let high = _mm512_and_si512(_mm512_srli_epi16::<2>(first), by_kind(BY_KIND.len_bits));
    let lens = _mm512_add_epi8(high, by_kind(BY_KIND.least_len));
    let body = _mm512_subs_epu8(lens, splat(LITERAL));
    let links = _mm512_adds_epu8(_mm512_add_epi8(positions(), body), by_kind(BY_KIND.head));
    let is_short = _mm512_cmple_epu8_mask(body, splat(LONGEST_SHORT_LITERAL));
    (lens, _mm512_mask_min_epu8(splat(STOPPED), is_short, links, splat(STOPPED)))
}

/// How many of a chunk's [starts](Stretch::starts) are within it.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,popcnt")]
fn tags_in(starts: __m512i) -> usize {
    _mm512_cmplt_epu16_mask(starts, splat(CHUNK as u8)).count_ones() as usize
}

#[inline]
#[target_feature(enable = "avx512f")]
fn positions() -> __m512i {
    load(
        &const {
            let (mut all, mut at) = ([0; CHUNK], 0);
            while at < CHUNK {
                all[at] = at as u8;
                at += 1;
            }
            all
        },
    )
}

#[inline]
#[target_feature(enable = "avx512f")]
fn load(bytes: &[u8; CHUNK]) -> __m512i {
    // SAFETY: the load is of one array.
    unsafe { _mm512_loadu_si512(bytes.as_ptr().cast()) }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn splat(byte: u8) -> __m512i {
    _mm512_set1_epi8(byte as i8)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn low_byte(bytes: __m512i) -> u8 {
    _mm512_cvtsi512_si32(bytes) as u8
}
