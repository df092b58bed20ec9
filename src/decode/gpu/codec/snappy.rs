//! Launches `kernels/snappy.cu`.

use bytemuck::{Pod, Zeroable, bytes_of};

use super::{Job, Launcher, Module, WARP, upload_table};

const PROBE: &str = "snappy_probe";
const STITCH: &str = "snappy_stitch";
const DECODE: &str = "snappy_decode";
const REDO: &str = "snappy_redo";

pub(super) const MODULE: Module =
    ("snappy", include_str!("../../../../kernels/ptx/snappy.ptx"), &[PROBE, STITCH, DECODE, REDO]);

/// The output that a warp of [`DECODE`] writes.
const FRAGMENT_BYTES: u32 = 64 * 1024;
/// The input that a warp parses in one step, and the scratch space for what it finds there.
const WINDOW_BYTES: u32 = 1024;
const WINDOW_SCRATCH: usize = 256;
/// The input that a warp of [`PROBE`] parses, and the scratch space for its totals.
const SPAN_BYTES: u32 = 8 * WINDOW_BYTES;
const SPAN_SCRATCH: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SnappyPage {
    job: Job,
    first_span: u32,
    first_fragment: u32,
    /// Zeros, for the kernels to set.
    flags: [u32; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    pages: u64,
    spans: u64,
    pieces: u64,
    error: u64,
    page_count: u32,
    unused: u32,
}

const _: () = assert!(size_of::<SnappyPage>() == 48 && size_of::<Args>() == 40);

pub(super) fn launch<L: Launcher>(
    launcher: &mut L,
    jobs: impl Iterator<Item = Job>,
    error: u64,
) -> Result<(), L::Error> {
    // A page has at least one of each, so that no launch or buffer is empty.
    let parts = |len: u32, part: u32| len.div_ceil(part).max(1);
    let (mut pages, mut windows, mut spans, mut fragments) = (Vec::new(), 0, 0, 0);
    for job in jobs {
        let job = Job { slot: windows, ..job };
        pages.push(SnappyPage { job, first_span: spans, first_fragment: fragments, flags: [0; 2] });
        windows += parts(job.src_len, WINDOW_BYTES);
        spans += parts(job.src_len, SPAN_BYTES);
        fragments += parts(job.dst_len, FRAGMENT_BYTES);
    }
    let page_count = pages.len() as u32;
    let args = Args {
        pages: upload_table(launcher, &pages)?,
        spans: launcher.scratch(spans as usize * SPAN_SCRATCH)?,
        pieces: launcher.scratch(windows as usize * WINDOW_SCRATCH)?,
        error,
        page_count,
        unused: 0,
    };
    [(PROBE, spans), (STITCH, page_count), (DECODE, fragments), (REDO, page_count)]
        .into_iter()
        .try_for_each(|(kernel, grid)| launcher.launch(kernel, grid, WARP, bytes_of(&args)))
}
