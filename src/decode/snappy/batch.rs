//! Validates and replays a batch of tags with AVX2.
//!
//! A batch's input is first copied to the slack after the output. Literals and copies are then
//! alike: a move from one position in the buffer to another.

use std::arch::x86_64::*;

use super::scalar::{self, Cursor, MAX_COPY};
use super::scan::{BATCH, CHUNK, GROUP, LITERAL, LITERAL_BIAS, MARGIN, SLOTS, Tags};
use super::{CORRUPT, Fault, SLACK};

/// Bytes of the latest output that fit a register.
const WINDOW: usize = 16;
/// A batch that a rare tag cuts shorter than this does not earn its fixed costs.
const FEW_TAGS: usize = 24;

const _: () = assert!(MAX_COPY + BATCH + MARGIN + MAX_COPY <= SLACK);
const _: () = assert!(BATCH / 2 * MAX_COPY <= u16::MAX as usize);

/// Decodes most of the first `want` bytes, and returns where [`scalar::run`] should go on.
#[target_feature(enable = "avx2,popcnt")]
pub(super) fn run(src: &[u8], out: &mut [u8], want: usize) -> Result<Cursor, Fault> {
    let mut at = Cursor::default();
    if want < 512 || want > i32::MAX as usize - SLACK || out.len() < want + SLACK {
        return Ok(at);
    }
    let stage = want + MAX_COPY;
    let mut tags = Tags::new();
    let mut plan = Plan::new();
    let mut span = BATCH;
    let mut detour = 0;
    at = scalar::run(src, out, at, WINDOW)?;
    while at.output < want && span >= CHUNK && src.len() - at.input >= CHUNK + MARGIN {
        let input = &src[at.input..src.len().min(at.input + span + MARGIN)];
        let (consumed, stopped) = tags.scan(input);
        out[stage..][..consumed].copy_from_slice(&input[..consumed]);
        let batch = Batch {
            tags: &tags,
            start: at.output,
            want,
            stage,
        };
        let made = match Style::of(&tags) {
            Style::Window => plan.run::<0>(batch, out),
            Style::Move8 => plan.run::<8>(batch, out),
            Style::Move16 => plan.run::<16>(batch, out),
            Style::Move32 => plan.run::<32>(batch, out),
            Style::Move64 => plan.run::<64>(batch, out),
        };
        let Some(made) = made? else {
            span /= 4;
            continue;
        };
        at.input += consumed;
        at.output += made;
        if stopped {
            // Where rare tags are common, stay away for longer each time.
            detour = if tags.count < FEW_TAGS {
                (2 * detour + 64).min(32 << 10)
            } else {
                1
            };
            at = scalar::run(src, out, at, want.min(at.output + detour))?;
        }
    }
    Ok(at)
}

/// How to replay a batch. Each is right for any tags, and fast for some.
enum Style {
    Window,
    Move8,
    Move16,
    Move32,
    Move64,
}

impl Style {
    /// Chooses by a sample of the tags.
    #[target_feature(enable = "avx2,popcnt")]
    fn of(tags: &Tags) -> Self {
        let sample = tags.count.next_multiple_of(GROUP).min(4 * GROUP);
        let [mut near, mut over8, mut over16, mut over32] = [0; 4];
        for group in 0..sample / GROUP {
            let (lens, values) = load_group(tags, group);
            let lens = _mm256_and_si256(lens, words(usize::from(!LITERAL)));
            let count = |mask| _mm256_movemask_epi8(mask).count_ones() as usize / 2;
            near += count(at_most(values, words(WINDOW)));
            over8 += count(_mm256_cmpgt_epi16(lens, words(8)));
            over16 += count(_mm256_cmpgt_epi16(lens, words(16)));
            over32 += count(_mm256_cmpgt_epi16(lens, words(32)));
        }
        if near * 8 > sample {
            Self::Window
        } else if over32 * 16 > sample {
            Self::Move64
        } else if over16 * 32 > sample {
            Self::Move32
        } else if over8 > 0 {
            Self::Move16
        } else {
            Self::Move8
        }
    }
}

#[derive(Clone, Copy)]
struct Batch<'a> {
    tags: &'a Tags,
    start: usize,
    want: usize,
    stage: usize,
}

#[repr(C, align(32))]
struct Plan {
    from: [i32; SLOTS],
    to: [u16; SLOTS],
    shuffle: [u16; SLOTS],
    awkward: [u32; SLOTS / GROUP],
}

static SLIDES: Slides = {
    let mut table = [[[0; WINDOW]; WINDOW + 1]; MAX_COPY + 1];
    let mut at = 0;
    while at < (MAX_COPY + 1) * (WINDOW + 1) * WINDOW {
        let (len, offset, byte) = (
            at / WINDOW / (WINDOW + 1),
            at / WINDOW % (WINDOW + 1),
            at % WINDOW,
        );
        table[len][offset][byte] = match (byte + len).checked_sub(WINDOW) {
            None => byte + len,
            Some(new) if offset == 0 => 0x80 | new,
            Some(new) => WINDOW - offset + new % offset,
        } as u8;
        at += 1;
    }
    Slides(table)
};

#[repr(align(16))]
struct Slides([[[u8; WINDOW]; WINDOW + 1]; MAX_COPY + 1]);

impl Plan {
    fn new() -> Self {
        Self {
            from: [0; SLOTS],
            to: [0; SLOTS],
            shuffle: [0; SLOTS],
            awkward: [0; SLOTS / GROUP],
        }
    }

    #[inline(never)]
    #[target_feature(enable = "avx2,popcnt")]
    fn run<const W: usize>(
        &mut self,
        batch: Batch,
        out: &mut [u8],
    ) -> Result<Option<usize>, Fault> {
        let Batch {
            tags,
            start,
            want,
            stage,
        } = batch;
        let groups = tags.count.div_ceil(GROUP).min(SLOTS / GROUP);
        let literals = _mm256_set1_epi32((stage - start + 1) as i32 - LITERAL_BIAS as i32);
        let mut made = _mm256_setzero_si256();
        let mut lowest = _mm256_setzero_si256();
        let mut least = words(1);
        for group in 0..groups {
            let (marked, values) = load_group(tags, group);
            let lens = _mm256_and_si256(marked, words(usize::from(!LITERAL)));
            let mut ends = _mm256_add_epi16(lens, _mm256_slli_epi64::<16>(lens));
            ends = _mm256_add_epi16(ends, _mm256_slli_epi64::<32>(ends));
            ends = _mm256_add_epi16(
                ends,
                _mm256_shuffle_epi8(
                    ends,
                    _mm256_set_epi64x(0x0706_0706_0706_0706, -1, 0x0706_0706_0706_0706, -1),
                ),
            );
            let totals = _mm256_shuffle_epi8(ends, words(0x0f0e));
            let lower = _mm256_permute2x128_si256::<0x08>(totals, totals);
            ends = _mm256_add_epi16(_mm256_add_epi16(ends, lower), made);
            made = _mm256_add_epi16(
                made,
                _mm256_add_epi16(totals, _mm256_permute2x128_si256::<1>(totals, totals)),
            );
            let to = _mm256_sub_epi16(ends, lens);
            least = _mm256_min_epu16(least, values);
            let mut staged = marked;
            let mut positions = values;
            let mut awkward = _mm256_cmpgt_epi16(lens, words(if W == 0 { WINDOW } else { W }));
            if W == 0 {
                let near = at_most(values, words(WINDOW));
                staged = _mm256_or_si256(staged, near);
                positions = _mm256_blendv_epi8(values, words(LITERAL_BIAS), near);
                let row = _mm256_mullo_epi16(lens, words(WINDOW + 1));
                let shuffle =
                    _mm256_slli_epi16::<4>(_mm256_add_epi16(row, _mm256_and_si256(near, values)));
                unsafe {
                    _mm256_storeu_si256(
                        self.shuffle.as_mut_ptr().add(group * GROUP).cast(),
                        shuffle,
                    )
                };
            } else {
                awkward =
                    _mm256_or_si256(awkward, at_most(values, _mm256_subs_epu16(lens, words(1))));
            }
            self.awkward[group] = _mm256_movemask_epi8(awkward) as u32;
            unsafe {
                _mm256_storeu_si256(
                    self.to.as_mut_ptr().add(group * GROUP).cast(),
                    if W == 0 { ends } else { to },
                )
            };
            let [to, positions, staged] = [to, positions, staged].map(|v| {
                [
                    _mm256_cvtepu16_epi32(_mm256_castsi256_si128(v)),
                    _mm256_cvtepu16_epi32(_mm256_extracti128_si256::<1>(v)),
                ]
            });
            for half in 0..2 {
                let copy = _mm256_sub_epi32(to[half], positions[half]);
                let literal = _mm256_add_epi32(literals, positions[half]);
                let from = _mm256_blendv_epi8(
                    copy,
                    literal,
                    _mm256_cmpgt_epi32(staged[half], _mm256_set1_epi32(127)),
                );
                lowest = _mm256_min_epi32(lowest, from);
                unsafe {
                    _mm256_storeu_si256(
                        self.from.as_mut_ptr().add(group * GROUP + half * 8).cast(),
                        from,
                    )
                };
            }
        }
        let made = _mm256_extract_epi16::<0>(made) as u16 as usize;
        if start + made > want {
            return Ok(None);
        }
        let bad = _mm256_or_si256(
            _mm256_cmpgt_epi32(_mm256_set1_epi32(-(start as i32)), lowest),
            _mm256_cmpeq_epi16(least, words(0)),
        );
        if _mm256_movemask_epi8(bad) != 0 {
            return Err(CORRUPT);
        }
        unsafe {
            let base = out.as_mut_ptr().add(start);
            if W == 0 {
                self.slide(tags, groups, base)
            } else {
                self.replay::<W>(tags, groups, base)
            }
        }
        Ok(Some(made))
    }

    #[inline(never)]
    #[target_feature(enable = "avx2")]
    unsafe fn replay<const W: usize>(&self, tags: &Tags, groups: usize, base: *mut u8) {
        for group in 0..groups {
            let awkward = self.awkward[group];
            let from = &self.from.as_chunks::<GROUP>().0[group];
            let to = &self.to.as_chunks::<GROUP>().0[group];
            unsafe {
                if awkward == 0 {
                    for tag in 0..GROUP {
                        base.offset(from[tag] as isize)
                            .copy_to(base.add(to[tag].into()), W);
                    }
                    continue;
                }
                for tag in 0..GROUP {
                    let (from, to) = (base.offset(from[tag] as isize), base.add(to[tag].into()));
                    if awkward >> (2 * tag) & 1 == 0 {
                        from.copy_to(to, W);
                        continue;
                    }
                    let offset = to.addr().wrapping_sub(from.addr());
                    if offset <= WINDOW {
                        repeat(_mm_loadu_si128(to.sub(WINDOW).cast()), offset, to);
                    } else {
                        long(from, to);
                    }
                }
            }
        }
    }

    #[inline(never)]
    #[target_feature(enable = "avx2")]
    unsafe fn slide(&self, tags: &Tags, groups: usize, base: *mut u8) {
        unsafe {
            let behind = base.sub(WINDOW);
            let mut window = _mm_loadu_si128(behind.cast());
            for group in 0..groups {
                let awkward = self.awkward[group];
                let from = &self.from.as_chunks::<GROUP>().0[group];
                let ends = &self.to.as_chunks::<GROUP>().0[group];
                let shuffles = &self.shuffle.as_chunks::<GROUP>().0[group];
                let step = |window, tag: usize| {
                    let shuffle =
                        _mm_load_si128((&raw const SLIDES).byte_add(shuffles[tag].into()).cast());
                    let new = _mm_loadu_si128(base.offset(from[tag] as isize).cast());
                    let new = _mm_shuffle_epi8(new, _mm_xor_si128(shuffle, _mm_set1_epi8(i8::MIN)));
                    _mm_or_si128(_mm_shuffle_epi8(window, shuffle), new)
                };
                if awkward == 0 {
                    for tag in 0..GROUP {
                        window = step(window, tag);
                        _mm_storeu_si128(behind.add(ends[tag].into()).cast(), window);
                    }
                    continue;
                }
                for tag in 0..GROUP {
                    let last = behind.add(ends[tag].into());
                    if awkward >> (2 * tag) & 1 == 0 {
                        window = step(window, tag);
                    } else {
                        let len = usize::from(tags.lens[group * GROUP + tag] & !LITERAL);
                        let offset = usize::from(tags.values[group * GROUP + tag]);
                        let to = last.add(WINDOW).sub(len);
                        if offset <= WINDOW {
                            repeat(window, offset, to);
                            window = step(window, tag);
                        } else {
                            let from = base.offset(from[tag] as isize);
                            long(from, to);
                            window = _mm_loadu_si128(from.add(len - WINDOW).cast());
                        }
                    }
                    _mm_storeu_si128(last.cast(), window);
                }
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn repeat(window: __m128i, offset: usize, to: *mut u8) {
    for at in (0..MAX_COPY).step_by(WINDOW) {
        unsafe {
            let shuffle = _mm_load_si128(SLIDES.0[at + WINDOW][offset].as_ptr().cast());
            _mm_storeu_si128(to.add(at).cast(), _mm_shuffle_epi8(window, shuffle));
        }
    }
}

#[inline]
unsafe fn long(from: *const u8, to: *mut u8) {
    for at in (0..MAX_COPY).step_by(WINDOW) {
        unsafe { from.add(at).copy_to(to.add(at), WINDOW) };
    }
}

/// The marked lengths and the values of a group, as 16-bit words.
#[inline]
#[target_feature(enable = "avx2")]
fn load_group(tags: &Tags, group: usize) -> (__m256i, __m256i) {
    let lens = &tags.lens.as_chunks::<GROUP>().0[group];
    let values = &tags.values.as_chunks::<GROUP>().0[group];
    // SAFETY: each load is of one array.
    unsafe {
        let lens = _mm256_cvtepu8_epi16(_mm_loadu_si128(lens.as_ptr().cast()));
        (lens, _mm256_loadu_si256(values.as_ptr().cast()))
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn words(word: usize) -> __m256i {
    _mm256_set1_epi16(word as i16)
}

/// Compares unsigned words.
#[inline]
#[target_feature(enable = "avx2")]
fn at_most(left: __m256i, right: __m256i) -> __m256i {
    _mm256_cmpeq_epi16(_mm256_min_epu16(left, right), left)
}
