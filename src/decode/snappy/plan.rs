//! Validates and replays one batch of tags with AVX2.
//!
//! The batch's input is first copied to a stage ahead of its output. Literals and copies are then
//! alike: each moves bytes from one position in the buffer to another. A tag stores a fixed number
//! of bytes, and later tags overwrite the excess.

use std::arch::x86_64::*;

use super::scalar::MAX_COPY;
use super::tags::{BATCH, GROUP, LITERAL, LITERAL_BIAS, MARGIN, SLOTS, Tags};
use super::{CORRUPT, Fault, SLACK};

/// Bytes of the latest output that a register holds.
pub(super) const WINDOW: usize = 16;
/// The most output that a batch makes, since a tag takes at least two bytes.
const MAX_MADE: usize = BATCH / 2 * MAX_COPY;
/// The stage moves in steps of this, so that it is mostly in cache.
const STAGE_STEP: usize = 16 << 10;

const _: () = assert!(MAX_COPY + BATCH + MARGIN <= SLACK);
const _: () = assert!(MAX_MADE + STAGE_STEP + SLACK <= u16::MAX as usize);

/// Tags, and their place in the output.
#[derive(Clone, Copy)]
pub(super) struct Batch<'a> {
    pub tags: &'a Tags,
    /// The bytes that they were decoded from.
    pub input: &'a [u8],
    /// Bytes of output before them: at least [`WINDOW`].
    pub start: usize,
    /// Where output must end. The buffer has [`SLACK`] bytes more.
    pub want: usize,
}

/// What 16 tags do. Positions count from the start of the batch's output.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
struct Group {
    /// Where each tag's bytes come from, in the order that [`Self::source`] knows.
    sources: [i32; GROUP],
    /// Where each tag's bytes start or, for slides, end.
    targets: [u16; GROUP],
    /// For slides, the byte offset of each tag's entry in [`SLIDES`].
    slides: [u16; GROUP],
    /// Two bits for each tag, set if it needs more than the style's usual step.
    awkward: u32,
}

impl Group {
    /// Widening words to 32 bits swaps the middle quarters.
    #[inline]
    fn source(&self, tag: usize) -> isize {
        self.sources[tag & 3 | (tag & 4) << 1 | (tag & 8) >> 1] as isize
    }

    #[inline]
    fn is_awkward(&self, tag: usize) -> bool {
        self.awkward >> (2 * tag) & 1 != 0
    }
}

#[repr(align(64))]
struct Aligned<T>(T);

/// By length and offset, the shuffle that turns the window before a tag into the one after it.
/// Offset 0 is for bytes from elsewhere, whose places have their top bit set, for a shuffle, and
/// the bit for 16, for a permute of two vectors.
static SLIDES: Aligned<[[[u8; WINDOW]; WINDOW + 1]; MAX_COPY + 1]> = {
    let mut table = [[[0; WINDOW]; WINDOW + 1]; MAX_COPY + 1];
    let mut at = 0;
    while at < size_of_val(&table) {
        let (entry, byte) = (at / WINDOW, at % WINDOW);
        let (len, offset) = (entry / (WINDOW + 1), entry % (WINDOW + 1));
        table[len][offset][byte] = match (byte + len).checked_sub(WINDOW) {
            None => byte + len,
            Some(new) if offset == 0 => 0x90 | new,
            Some(new) => WINDOW - offset + new % offset,
        } as u8;
        at += 1;
    }
    Aligned(table)
};

/// By offset modulo 16, the places in the window of the bytes of the longest copy.
static PERIODS: Aligned<[[u8; MAX_COPY]; WINDOW]> = {
    let mut table = [[0; MAX_COPY]; WINDOW];
    let mut at = 0;
    while at < size_of_val(&table) {
        let (offset, byte) = (at / MAX_COPY + 1, at % MAX_COPY);
        table[offset % WINDOW][byte] = (WINDOW - offset + byte % offset) as u8;
        at += 1;
    }
    Aligned(table)
};

/// Scratch space for a batch. A run returns how many bytes the batch made, or `None`, leaving
/// the output so far as it was, if they would pass [`Batch::want`].
pub(super) struct Plan([Group; SLOTS / GROUP]);

impl Plan {
    pub fn new() -> Self {
        Self([Group::default(); SLOTS / GROUP])
    }

    /// Replays with one load and one store of `WIDTH` bytes for each tag.
    #[inline(never)]
    #[target_feature(enable = "avx2")]
    pub fn run_moves<const WIDTH: usize>(
        &mut self,
        batch: Batch,
        out: &mut [u8],
    ) -> Result<Option<usize>, Fault> {
        let Some((groups, made)) = self.prepare::<false, WIDTH>(batch, out)? else {
            return Ok(None);
        };
        let base = out.as_mut_ptr().wrapping_add(batch.start);
        for group in groups {
            let places = |tag: usize| {
                (
                    base.wrapping_offset(group.source(tag)),
                    base.wrapping_add(group.targets[tag].into()),
                )
            };
            if group.awkward == 0 {
                for tag in 0..GROUP {
                    let (from, to) = places(tag);
                    // SAFETY: see `prepare`.
                    unsafe { from.copy_to(to, WIDTH) };
                }
                continue;
            }
            for tag in 0..GROUP {
                let (from, to) = places(tag);
                let offset = to.addr().wrapping_sub(from.addr());
                // SAFETY: see `prepare`.
                unsafe {
                    if !group.is_awkward(tag) {
                        from.copy_to(to, WIDTH);
                    } else if offset <= WINDOW {
                        repeat(_mm_loadu_si128(to.sub(WINDOW).cast()), offset, to);
                    } else {
                        copy_forward(from, to);
                    }
                }
            }
        }
        Ok(Some(made))
    }

    /// Does [`Self::slides`] with two shuffles for each tag.
    #[inline(never)]
    #[target_feature(enable = "avx2")]
    pub fn run_slides<const RUNS: bool>(
        &mut self,
        batch: Batch,
        out: &mut [u8],
    ) -> Result<Option<usize>, Fault> {
        self.slides::<RUNS>(batch, out, |window, slide, new| {
            let inverse = _mm_xor_si128(slide, _mm_set1_epi8(i8::MIN));
            _mm_or_si128(_mm_shuffle_epi8(window, slide), _mm_shuffle_epi8(new, inverse))
        })
    }

    /// Does [`Self::slides`] with one permute for each tag, so that the next waits less for it.
    #[inline(never)]
    #[target_feature(enable = "avx2,avx512vl,avx512vbmi")]
    pub fn run_permuted_slides<const RUNS: bool>(
        &mut self,
        batch: Batch,
        out: &mut [u8],
    ) -> Result<Option<usize>, Fault> {
        self.slides::<RUNS>(batch, out, |window, slide, new| {
            _mm_permutex2var_epi8(window, slide, new)
        })
    }

    /// Replays with the latest output in a register, for sorted numbers and runs. Their copies
    /// are of bytes just written, and a load that spans several pending stores waits for them all.
    /// With `RUNS`, every tag pays a little so that long copies from the window need no branch.
    /// `slid` is given the window, an entry of [`SLIDES`] and new bytes, and makes the next window.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn slides<const RUNS: bool>(
        &mut self,
        batch: Batch,
        out: &mut [u8],
        slid: impl Fn(__m128i, __m128i, __m128i) -> __m128i,
    ) -> Result<Option<usize>, Fault> {
        let prepared = if RUNS {
            self.prepare::<true, MAX_COPY>(batch, out)
        } else {
            self.prepare::<true, WINDOW>(batch, out)
        };
        let Some((groups, made)) = prepared? else {
            return Ok(None);
        };
        let base = out.as_mut_ptr().wrapping_add(batch.start);
        // SAFETY: see `prepare`.
        let mut window = unsafe { _mm_loadu_si128(base.sub(WINDOW).cast()) };
        let mut to = base;
        for (group, (_, offsets)) in groups.iter().zip(batch.tags.groups()) {
            // SAFETY: see `prepare`. An awkward tag is longer than the window.
            let mut step = |tag: usize, awkward: bool| unsafe {
                let (from, end) =
                    (base.offset(group.source(tag)), base.add(group.targets[tag].into()));
                let offset = usize::from(offsets[tag]);
                if awkward && offset > WINDOW {
                    copy_forward(from, to);
                    window = _mm_loadu_si128(from.offset(end.offset_from(to)).sub(WINDOW).cast());
                } else {
                    if RUNS || awkward {
                        repeat(window, offset, to);
                    }
                    let slide = _mm_load_si128(
                        (&raw const SLIDES).byte_add(group.slides[tag].into()).cast(),
                    );
                    window = slid(window, slide, _mm_loadu_si128(from.cast()));
                }
                _mm_storeu_si128(end.sub(WINDOW).cast(), window);
                to = end;
            };
            if group.awkward == 0 {
                for tag in 0..GROUP {
                    step(tag, false);
                }
            } else {
                for tag in 0..GROUP {
                    step(tag, group.is_awkward(tag));
                }
            }
        }
        Ok(Some(made))
    }

    /// Stages the input, and plans the tags for a usual step that makes up to `WIDTH` bytes.
    ///
    /// In the groups that it returns, every source and target has [`MAX_COPY`] bytes of `out`
    /// after it, every target has [`WINDOW`] bytes before it, and every slide is in its table.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn prepare<const SLIDE: bool, const WIDTH: usize>(
        &mut self,
        batch: Batch,
        out: &mut [u8],
    ) -> Result<Option<(&[Group], usize)>, Fault> {
        let Batch { tags, input, start, want } = batch;
        assert!(WINDOW <= start && start <= want && want + SLACK <= out.len());
        let stage = want.min((start + MAX_MADE).next_multiple_of(STAGE_STEP)) + MAX_COPY;
        out[stage..][..input.len()].copy_from_slice(input);
        let literals = words((stage - start + 1).wrapping_sub(LITERAL_BIAS));

        let mut made = words(0);
        let mut furthest = words(0);
        let mut least = words(1);
        for (group, (marked, values)) in self.0.iter_mut().zip(tags.groups()) {
            let (marked, values) = (load(marked), load(values));
            let lens = unmarked(marked);
            let ends = running_sums(lens, &mut made);
            let starts = _mm256_sub_epi16(ends, lens);
            let mut staged = _mm256_srai_epi16::<15>(marked);
            let mut on_stage = _mm256_add_epi16(values, literals);
            let awkward = if SLIDE {
                // A copy from the window ignores what it loads, so let it load what cannot stall.
                let near = at_most(values, words(WINDOW));
                staged = _mm256_or_si256(staged, near);
                on_stage =
                    _mm256_add_epi16(_mm256_max_epu16(values, words(LITERAL_BIAS)), literals);
                let row = _mm256_mullo_epi16(lens, words(WINDOW + 1));
                let entry = _mm256_add_epi16(row, _mm256_and_si256(near, values));
                store(&mut group.slides, _mm256_slli_epi16::<4>(entry));
                let long = _mm256_cmpgt_epi16(lens, words(WINDOW));
                if WIDTH > WINDOW { _mm256_andnot_si256(near, long) } else { long }
            } else {
                // Longer than a step, or overlapping its own output.
                _mm256_cmpgt_epi16(lens, _mm256_min_epu16(values, words(WIDTH)))
            };
            group.awkward = _mm256_movemask_epi8(awkward) as u32;
            store(&mut group.targets, if SLIDE { ends } else { starts });

            // How far before the batch a copy starts.
            let reach = _mm256_andnot_si256(staged, _mm256_subs_epu16(values, starts));
            furthest = _mm256_max_epu16(furthest, reach);
            least = _mm256_min_epu16(least, values);
            let low = _mm256_blendv_epi8(_mm256_sub_epi16(starts, values), on_stage, staged);
            let high = _mm256_sub_epi16(words(0), _mm256_min_epu16(reach, words(1)));
            let sources = [_mm256_unpacklo_epi16(low, high), _mm256_unpackhi_epi16(low, high)];
            // SAFETY: any 64 bytes are valid as either type.
            group.sources = unsafe { std::mem::transmute::<[__m256i; 2], [i32; GROUP]>(sources) };
        }

        let made = usize::from(_mm256_extract_epi16::<0>(made) as u16);
        if made > want - start {
            return Ok(None);
        }
        let too_far = _mm256_subs_epu16(furthest, words(start.min(u16::MAX.into())));
        let bad = _mm256_or_si256(too_far, _mm256_cmpeq_epi16(least, words(0)));
        if _mm256_testz_si256(bad, bad) == 0 {
            return Err(CORRUPT);
        }
        Ok(Some((&self.0[..tags.count().div_ceil(GROUP)], made)))
    }
}

/// Writes the longest copy of the last `offset` bytes of `window`, or junk if it has fewer.
///
/// # Safety
/// [`MAX_COPY`] bytes at `to` may be written.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn repeat(window: __m128i, offset: usize, to: *mut u8) {
    let window = _mm256_broadcastsi128_si256(window);
    for at in [0, 32] {
        // SAFETY: the period and the target both have 64 bytes.
        unsafe {
            let places = _mm256_loadu_si256(PERIODS.0[offset % WINDOW].as_ptr().add(at).cast());
            _mm256_storeu_si256(to.add(at).cast(), _mm256_shuffle_epi8(window, places));
        }
    }
}

/// Makes the longest copy from a source that is not in the window.
///
/// # Safety
/// [`MAX_COPY`] bytes at `from` may be read, and as many at `to` written.
#[inline]
unsafe fn copy_forward(from: *const u8, to: *mut u8) {
    for at in (0..MAX_COPY).step_by(WINDOW) {
        // SAFETY: the caller's promise.
        unsafe { from.add(at).copy_to(to.add(at), WINDOW) };
    }
}

/// Inclusive prefix sums that go on from `total`, every word of which is then the last sum.
#[inline]
#[target_feature(enable = "avx2")]
fn running_sums(terms: __m256i, total: &mut __m256i) -> __m256i {
    let sums = _mm256_add_epi16(terms, _mm256_slli_epi64::<16>(terms));
    let sums = _mm256_add_epi16(sums, _mm256_slli_epi64::<32>(sums));
    let fourth = _mm256_set_epi64x(0x0706_0706_0706_0706, -1, 0x0706_0706_0706_0706, -1);
    let sums = _mm256_add_epi16(sums, _mm256_shuffle_epi8(sums, fourth));
    let own = _mm256_shuffle_epi8(sums, words(0x0f0e));
    let other = _mm256_permute4x64_epi64::<0x4e>(own);
    let before = _mm256_add_epi16(*total, _mm256_blend_epi32::<0x0f>(other, words(0)));
    *total = _mm256_add_epi16(*total, _mm256_add_epi16(own, other));
    _mm256_add_epi16(sums, before)
}

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn load(words: &[u16; GROUP]) -> __m256i {
    // SAFETY: the load is of one array.
    unsafe { _mm256_loadu_si256(words.as_ptr().cast()) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn store(target: &mut [u16; GROUP], words: __m256i) {
    // SAFETY: the store is of one array.
    unsafe { _mm256_storeu_si256(target.as_mut_ptr().cast(), words) }
}

/// The lengths in the words of [`Tags::groups`].
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn unmarked(lens: __m256i) -> __m256i {
    _mm256_and_si256(lens, words(usize::from(!LITERAL)))
}

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn words(word: usize) -> __m256i {
    _mm256_set1_epi16(word as i16)
}

/// Compares unsigned words.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn at_most(left: __m256i, right: __m256i) -> __m256i {
    _mm256_cmpeq_epi16(_mm256_min_epu16(left, right), left)
}
