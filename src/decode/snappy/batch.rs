//! Decompresses with AVX2 or AVX-512, a batch of tags at a time.

use std::arch::x86_64::*;

use super::Fault;
use super::plan::{Batch, Plan, WINDOW, at_most, load, unmarked, words};
use super::scalar::{self, Cursor};
use super::scan::Scanner;
use super::tags::{BATCH, End, GROUP, MARGIN, Tags};
use super::wide_scan::{CHUNK, WideScanner};

/// The steps that differ between the two sets of instructions. One can only be made where the
/// processor has its set.
trait Instructions {
    fn scan(&mut self, src: &[u8], tags: &mut Tags) -> End;
    fn run_slides<const RUNS: bool>(
        &self,
        plan: &mut Plan,
        batch: Batch,
        out: &mut [u8],
    ) -> Result<Option<usize>, Fault>;
}

struct Avx2(Scanner);
struct Avx512(WideScanner);

impl Instructions for Avx2 {
    fn scan(&mut self, src: &[u8], tags: &mut Tags) -> End {
        // SAFETY: only `run_avx2` makes one.
        unsafe { self.0.decode(src, tags) }
    }

    fn run_slides<const RUNS: bool>(
        &self,
        plan: &mut Plan,
        batch: Batch,
        out: &mut [u8],
    ) -> Result<Option<usize>, Fault> {
        // SAFETY: as above.
        unsafe { plan.run_slides::<RUNS>(batch, out) }
    }
}

impl Instructions for Avx512 {
    fn scan(&mut self, src: &[u8], tags: &mut Tags) -> End {
        // SAFETY: only `run_avx512` makes one.
        unsafe { self.0.decode(src, tags) }
    }

    fn run_slides<const RUNS: bool>(
        &self,
        plan: &mut Plan,
        batch: Batch,
        out: &mut [u8],
    ) -> Result<Option<usize>, Fault> {
        // SAFETY: as above.
        unsafe { plan.run_permuted_slides::<RUNS>(batch, out) }
    }
}

/// See [`run`].
#[target_feature(enable = "avx2,popcnt")]
pub(super) fn run_avx2(src: &[u8], out: &mut [u8], want: usize) -> Result<Cursor, Fault> {
    run(src, out, want, || Avx2(Scanner::new()))
}

/// See [`run`].
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi,popcnt")]
pub(super) fn run_avx512(src: &[u8], out: &mut [u8], want: usize) -> Result<Cursor, Fault> {
    run(src, out, want, || Avx512(WideScanner::new()))
}

/// Decodes most of the first `want` bytes, and returns where [`scalar::run`] should go on.
#[target_feature(enable = "avx2,popcnt")]
fn run<I: Instructions>(
    src: &[u8],
    out: &mut [u8],
    want: usize,
    make: impl FnOnce() -> I,
) -> Result<Cursor, Fault> {
    // Fill the window, and go on while literals are long: incompressible pages have nothing else.
    let mut at = Cursor::default();
    loop {
        let before = at.output;
        at = scalar::run(src, out, at, want.min(before + WINDOW))?;
        if at.output - before < BATCH || at.output >= want {
            break;
        }
    }
    // A short output would not repay the clearing of the scratch space.
    if want.saturating_sub(at.output) < 512 || out.len() - want < super::SLACK {
        return Ok(at);
    }
    let (mut instructions, mut tags, mut plan) = (make(), Tags::new(), Plan::new());
    let mut detour = 0;
    let mut span = BATCH;
    while at.output < want && span >= CHUNK && src.len() - at.input >= CHUNK + MARGIN {
        let input = &src[at.input..src.len().min(at.input + span + MARGIN)];
        let end = instructions.scan(input, &mut tags);
        let batch = Batch { tags: &tags, input: &input[..end.input], start: at.output, want };
        let made = match Style::of(&tags) {
            Style::Move8 => plan.run_moves::<8>(batch, out),
            Style::Move16 => plan.run_moves::<16>(batch, out),
            Style::Move32 => plan.run_moves::<32>(batch, out),
            Style::Move64 => plan.run_moves::<64>(batch, out),
            Style::Slide => instructions.run_slides::<false>(&mut plan, batch, out),
            Style::SlideRuns => instructions.run_slides::<true>(&mut plan, batch, out),
        };
        let Some(made) = made? else {
            span /= 4;
            continue;
        };
        at.input += end.input;
        at.output += made;
        // Aim a little short of the end, since a batch that passes it is wasted.
        let left = want - at.output;
        span = if left < 2 * made { (left * end.input / made * 7 / 8).min(BATCH) } else { BATCH };
        if end.stopped {
            // Where rare tags are common, batches are too short to earn their fixed costs.
            detour = if tags.count() < 24 { (2 * detour + 64).min(32 << 10) } else { 1 };
            at = scalar::run(src, out, at, want.min(at.output + detour))?;
        }
    }
    Ok(at)
}

/// How to replay a batch. Each is right for any tags, and fast for some.
enum Style {
    Move8,
    Move16,
    Move32,
    Move64,
    Slide,
    SlideRuns,
}

impl Style {
    /// Chooses by the first few groups. A tag that a style does not suit costs a wrong guess at
    /// a branch or a stalled load, which is as much as ten other tags.
    #[target_feature(enable = "avx2,popcnt")]
    fn of(tags: &Tags) -> Self {
        let [mut sample, mut near, mut over8, mut over16, mut over32] = [0; 5];
        for (lens, values) in tags.groups().take(4) {
            let count = |mask| _mm256_movemask_epi8(mask).count_ones() as usize / 2;
            let longer = |len| count(_mm256_cmpgt_epi16(unmarked(load(lens)), words(len)));
            sample += GROUP;
            near += count(at_most(load(values), words(WINDOW)));
            over8 += longer(8);
            over16 += longer(16);
            over32 += longer(32);
        }
        if near * 4 > sample {
            if over16 * 32 > sample { Self::SlideRuns } else { Self::Slide }
        } else if over32 * 24 > sample {
            Self::Move64
        } else if over16 > 0 {
            Self::Move32
        } else if over8 > 0 {
            Self::Move16
        } else {
            Self::Move8
        }
    }
}
