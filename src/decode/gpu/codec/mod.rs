//! Launchers of the decompression kernels, one file for each source in `kernels/`.
//!
//! Nothing here calls the driver: the caller's [`Launcher`] does.

mod lz4;
mod snappy;
mod zstd;

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable, cast_slice};

use crate::decode::Codec;

/// One compressed page body, and where its bytes go. The twin of `Job` in `kernels/codec.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Job {
    /// Device address of the compressed bytes, at any alignment.
    pub src: u64,
    /// Device address of the output, aligned to 16 bytes.
    pub dst: u64,
    /// Length of the compressed bytes, below 2 GiB like every size in a page header.
    pub src_len: u32,
    /// The exact length of the output, below 2 GiB.
    pub dst_len: u32,
    /// The label that an error in this page is reported under.
    pub page: u32,
    /// Overwritten by the launchers: where this page's share of one of their tables starts.
    pub slot: u32,
}

const _: () = assert!(size_of::<Job>() == 32);

impl Job {
    /// A job that decompresses `src_len` bytes at `src` to exactly `dst_len` bytes at `dst`.
    pub fn new(src: u64, src_len: u32, dst: u64, dst_len: u32, page: u32) -> Self {
        Self { src, dst, src_len, dst_len, page, slot: 0 }
    }
}

/// The device operations that decompression needs, all ordered on one stream.
pub trait Launcher {
    /// What the device can fail with.
    type Error;

    /// Copies `bytes` to the device and returns their address, aligned to 16 bytes.
    fn upload(&mut self, bytes: &[u8]) -> Result<u64, Self::Error>;

    /// Returns the address of `len` uninitialised bytes, aligned to 16 bytes.
    fn scratch(&mut self, len: usize) -> Result<u64, Self::Error>;

    /// Launches a kernel of [`MODULES`]; `args` is its one by-value parameter.
    fn launch(
        &mut self,
        kernel: &'static str,
        blocks: u32,
        threads: u32,
        args: &[u8],
    ) -> Result<(), Self::Error>;
}

/// The threads of a block, in all kernels here but one.
const WARP: u32 = 32;

type Module = (&'static str, &'static str, &'static [&'static str]);

/// The name, the PTX and the kernels of each module to load.
pub const MODULES: &[(&str, &str, &[&str])] = &[snappy::MODULE, lz4::MODULE, zstd::MODULE];

/// Whether [`decompress`] takes this codec.
pub fn on_device(codec: Codec) -> bool {
    matches!(codec, Codec::Snappy | Codec::Lz4Raw | Codec::Zstd)
}

/// Queues the decompression of all `pages`, each a job and the host's copy of its compressed bytes.
/// A corrupt page is reported in the word at `error`, and its output is then partly unwritten.
///
/// All uploads come before the first launch. `docs/gpu-codecs.md` bounds the memory that it takes.
///
/// # Panics
///
/// If there is work to do and the codec is not [`on_device`], or if a copy is not as long as its
/// job says.
pub fn decompress<L: Launcher>(
    launcher: &mut L,
    codec: Codec,
    mut pages: Vec<(Job, &[u8])>,
    error: u64,
) -> Result<(), L::Error> {
    assert!(pages.iter().all(|(job, host)| host.len() == job.src_len as usize));
    // Writers store an empty body as nothing at all, which is not a stream of every codec.
    pages.retain(|(job, _)| job.src_len != 0 || job.dst_len != 0);
    if pages.is_empty() {
        return Ok(());
    }
    // Blocks start roughly in order, and a large page that starts late holds up the launch.
    pages.sort_unstable_by_key(|(job, _)| Reverse(job.dst_len));
    let jobs = pages.iter().map(|&(job, _)| job);
    match codec {
        Codec::Snappy => snappy::launch(launcher, jobs, error),
        Codec::Lz4Raw => lz4::launch(launcher, &Vec::from_iter(jobs), error),
        Codec::Zstd => zstd::launch(launcher, &pages, error),
        _ => panic!("{codec:?} has no kernel"),
    }
}

/// Returns the address of `table` on the device. An empty one takes no memory, and is never read.
fn upload_table<L: Launcher, T: Pod>(launcher: &mut L, table: &[T]) -> Result<u64, L::Error> {
    if table.is_empty() { Ok(0) } else { launcher.upload(cast_slice(table)) }
}

/// The faults that the host can find in headers, numbered as in `Cause` of `kernels/codec.cuh`.
#[derive(Clone, Copy)]
enum Cause {
    Truncated = 1,
    WrongLength = 2,
    BadFrame = 4,
    NeedsDictionary = 5,
    BadBlock = 6,
    BadLiterals = 7,
    BadSequences = 8,
}

/// Describes a cause below 0x100 in the error word: a `Cause` of `kernels/codec.cuh`.
pub fn cause(code: u32) -> &'static str {
    match code {
        1 => "the compressed data is cut short",
        2 => "the data does not decompress to the size in the page header",
        3 => "a match starts outside the decompressed data",
        4 => "corrupt zstd frame header",
        5 => "the zstd frame needs a dictionary",
        6 => "corrupt zstd block header",
        7 => "corrupt zstd literals",
        8 => "corrupt zstd sequences",
        9 => "the zstd checksum does not match",
        _ => "corrupt compressed data",
    }
}
