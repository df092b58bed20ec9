//! Launchers of the decompression kernels, one file for each source in `kernels/`.
//!
//! Nothing here calls the driver: the caller's [`Launcher`] does.

use bytemuck::{Pod, Zeroable};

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
    /// Overwritten by the launchers: where this page's share of their scratch space starts.
    pub slot: u32,
}

const _: () = assert!(size_of::<Job>() == 32);

impl Job {
    /// A job that decompresses `src_len` bytes at `src` to exactly `dst_len` bytes at `dst`.
    pub fn new(src: u64, src_len: u32, dst: u64, dst_len: u32, page: u32) -> Self {
        Self {
            src,
            dst,
            src_len,
            dst_len,
            page,
            slot: 0,
        }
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

/// The name, the PTX and the kernels of each module to load.
pub const MODULES: &[(&str, &str, &[&str])] = &[];

/// Whether [`decompress`] takes this codec.
pub fn on_device(_codec: Codec) -> bool {
    false
}

/// Queues the decompression of all `jobs`. A corrupt page is reported in the word at `error`.
pub fn decompress<L: Launcher>(
    _launcher: &mut L,
    _codec: Codec,
    _jobs: Vec<Job>,
    _error: u64,
) -> Result<(), L::Error> {
    Ok(())
}

/// An upper bound on the device memory that [`decompress`] asks for on behalf of one page.
pub fn scratch_len(_codec: Codec, _dst_len: usize) -> usize {
    size_of::<Job>()
}

/// Describes a cause below 0x100 in the error word.
pub fn cause(_code: u32) -> &'static str {
    "corrupt compressed data"
}
