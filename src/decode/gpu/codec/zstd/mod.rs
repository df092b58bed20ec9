//! Launches `kernels/zstd.cu`.

mod headers;
mod plan;

use bytemuck::{Pod, Zeroable, bytes_of};

use self::plan::Plan;
use super::{Job, Launcher, Module, WARP, upload_table};

const LITERALS: &str = "zstd_literals";
const SEQUENCES: &str = "zstd_sequences";
const EXECUTE: &str = "zstd_execute";
const CHECKSUM: &str = "zstd_checksum";

pub(super) const MODULE: Module = (
    "zstd",
    include_str!("../../../../../kernels/ptx/zstd.ptx"),
    &[LITERALS, SEQUENCES, EXECUTE, CHECKSUM],
);

/// The sections that a warp of [`SEQUENCES`] takes. The twin of `CHAINS` in the kernels.
const CHAINS: u32 = 8;
/// The threads of [`EXECUTE`] for each page. The twin of `PAGE_THREADS` in the kernels.
const PAGE_THREADS: u32 = 512;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    pages: u64,
    frames: u64,
    blocks: u64,
    literals: u64,
    sections: u64,
    error: u64,
    section_count: u32,
    unused: u32,
}

const _: () = assert!(size_of::<Args>() == 56);

pub(super) fn launch<L: Launcher>(
    launcher: &mut L,
    pages: &[(Job, &[u8])],
    error: u64,
) -> Result<(), L::Error> {
    let mut plan = Plan::of(pages);
    match plan.scratch_len() {
        0 => {}
        len => plan.place(launcher.scratch(len)?),
    }
    let args = Args {
        pages: upload_table(launcher, &plan.pages)?,
        frames: upload_table(launcher, &plan.frames)?,
        blocks: upload_table(launcher, &plan.blocks)?,
        literals: upload_table(launcher, &plan.literals)?,
        sections: upload_table(launcher, &plan.sections)?,
        error,
        section_count: plan.sections.len() as u32,
        unused: 0,
    };
    for (kernel, grid, threads) in [
        (LITERALS, plan.literals.len() as u32, WARP),
        (SEQUENCES, args.section_count.div_ceil(CHAINS), WARP),
        (EXECUTE, plan.pages.len() as u32, PAGE_THREADS),
        (CHECKSUM, if plan.has_checksums() { plan.frames.len() as u32 } else { 0 }, WARP),
    ] {
        if grid > 0 {
            launcher.launch(kernel, grid, threads, bytes_of(&args))?;
        }
    }
    Ok(())
}
