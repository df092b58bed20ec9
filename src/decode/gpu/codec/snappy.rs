//! Launches `kernels/snappy.cu`.

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};

use super::{Job, Launcher, Module, WARP};

const PROBE: &str = "snappy_probe";
const STITCH: &str = "snappy_stitch";
const DECODE: &str = "snappy_decode";
const REDO: &str = "snappy_redo";

pub(super) const MODULE: Module =
    ("snappy", include_str!("../../../../kernels/ptx/snappy.ptx"), &[PROBE, STITCH, DECODE, REDO]);

/// The output after which common compressors restart.
const FRAGMENT: usize = 64 * 1024;
const SPANS_PER_FRAGMENT: u32 = 4;
const SPAN_BYTES: usize = 16;
/// Splitting parses a page twice, which two fragments do not repay.
const LARGEST_UNSPLIT: usize = 2 * FRAGMENT;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    jobs: u64,
    spans: u64,
    redo: u64,
    error: u64,
    job_count: u32,
    split_count: u32,
}

const _: () = assert!(size_of::<Args>() == 40);

/// The fragments of a page, if it is worth splitting.
fn split(dst_len: usize) -> Option<u32> {
    (dst_len > LARGEST_UNSPLIT).then(|| dst_len.div_ceil(FRAGMENT) as u32)
}

fn spans_len(fragments: u32) -> usize {
    (fragments * SPANS_PER_FRAGMENT) as usize * SPAN_BYTES
}

/// `jobs` are largest first, so those that are split lead.
pub(super) fn launch<L: Launcher>(
    launcher: &mut L,
    jobs: &mut [Job],
    error: u64,
) -> Result<(), L::Error> {
    let (mut fragments, mut split_fragments, mut split_count) = (0, 0, 0);
    for job in jobs.iter_mut() {
        job.slot = fragments;
        if let Some(count) = split(job.dst_len as usize) {
            fragments += count;
            split_fragments += count;
            split_count += 1;
        } else {
            fragments += 1;
        }
    }
    let mut args = Args {
        jobs: launcher.upload(cast_slice(jobs))?,
        spans: 0,
        redo: 0,
        error,
        job_count: jobs.len() as u32,
        split_count,
    };
    if split_count == 0 {
        return launcher.launch(DECODE, fragments, WARP, bytes_of(&args));
    }
    args.spans = launcher.scratch(spans_len(split_fragments))?;
    args.redo = launcher.scratch(split_count as usize * size_of::<u32>())?;
    let args = bytes_of(&args);
    launcher.launch(PROBE, split_fragments * SPANS_PER_FRAGMENT, WARP, args)?;
    launcher.launch(STITCH, split_count, WARP, args)?;
    launcher.launch(DECODE, fragments, WARP, args)?;
    launcher.launch(REDO, split_count, WARP, args)
}
