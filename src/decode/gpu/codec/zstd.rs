//! Launches `kernels/zstd.cu`.

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};

use super::{Job, Launcher, Module, WARP};

const DECODE: &str = "zstd_decode";

pub(super) const MODULE: Module =
    ("zstd", include_str!("../../../../kernels/ptx/zstd.ptx"), &[DECODE]);

const MAX_BLOCK: usize = 128 * 1024;
/// The bytes that a step of `Job::slot` stands for.
const SLOT_BYTES: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    jobs: u64,
    literals: u64,
    error: u64,
}

const _: () = assert!(size_of::<Args>() == 24);

/// Room for the literals of one block. It is never zero, which a device cannot allocate.
pub(super) fn scratch_len(dst_len: usize) -> usize {
    dst_len.clamp(1, MAX_BLOCK).next_multiple_of(SLOT_BYTES)
}

pub(super) fn launch<L: Launcher>(
    launcher: &mut L,
    jobs: &mut [Job],
    error: u64,
) -> Result<(), L::Error> {
    let mut len = 0;
    for job in jobs.iter_mut() {
        job.slot = u32::try_from(len / SLOT_BYTES).expect("a pass is smaller than 64 GiB");
        len += scratch_len(job.dst_len as usize);
    }
    let args =
        Args { jobs: launcher.upload(cast_slice(jobs))?, literals: launcher.scratch(len)?, error };
    launcher.launch(DECODE, jobs.len() as u32, WARP, bytes_of(&args))
}
