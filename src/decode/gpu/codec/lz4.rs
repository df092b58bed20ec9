//! Launches `kernels/lz4.cu`.

use bytemuck::{Pod, Zeroable, bytes_of};

use super::{Job, Launcher, Module, WARP, upload_table};

const DECODE: &str = "lz4_decode";

pub(super) const MODULE: Module =
    ("lz4", include_str!("../../../../kernels/ptx/lz4.ptx"), &[DECODE]);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    jobs: u64,
    error: u64,
}

const _: () = assert!(size_of::<Args>() == 16);

pub(super) fn launch<L: Launcher>(
    launcher: &mut L,
    jobs: &[Job],
    error: u64,
) -> Result<(), L::Error> {
    let args = Args { jobs: upload_table(launcher, jobs)?, error };
    launcher.launch(DECODE, jobs.len() as u32, WARP, bytes_of(&args))
}
