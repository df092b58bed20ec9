//! Snappy, decompressed in part.
//!
//! A stream is its output's length and then tags, each a literal or a copy of earlier output.
//! Parquet pages average 4 to 6 bytes a tag, so what counts is the cost of a tag, and a decoder
//! that takes them one by one waits on each for the position of the next. With AVX2, `scan` finds
//! and decodes the tags of a kilobyte at once, `plan` validates them together and replays them
//! almost without branches, and `batch` drives the two. With AVX-512, `wide_scan` finds the tags.
//! `scalar` does the rest, and everything on other processors. `extract` skips the blocks that hold
//! no wanted value.

#[cfg(target_arch = "x86_64")]
mod batch;
mod extract;
#[cfg(target_arch = "x86_64")]
mod plan;
mod scalar;
#[cfg(target_arch = "x86_64")]
mod scan;
#[cfg(target_arch = "x86_64")]
mod tags;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod wide_scan;

use super::Fault;
use scalar::{Cursor, Tag};

const CORRUPT: Fault = Fault("Snappy data is damaged");

/// Room after the output, for stores that overshoot and for a copy of a batch's input.
const SLACK: usize = 1280;

/// Where the `len` bytes start in `src`, if the stream is one literal.
pub fn literal_start(src: &[u8], len: usize) -> Option<usize> {
    let (tag, end) = Tag::read(src, first_tag(src, len).ok()?).ok()?;
    (tag == Tag::Literal { len } && end == src.len()).then(|| end - len)
}

/// How long the output of [`decompress`] must be.
pub fn capacity(len: usize, want: usize) -> usize {
    want.min(len).saturating_add(SLACK)
}

/// Decompresses at least the first `want` of the `len` bytes that `src` stands for, and returns
/// how many it did. `out` has [`capacity`] bytes, and those after the result are left arbitrary.
///
/// Damage after the first `want` bytes goes unnoticed.
pub fn decompress(src: &[u8], out: &mut [u8], len: usize, want: usize) -> Result<usize, Fault> {
    Path::best().decompress(src, out, len, want)
}

/// Copies to `out`, one after another, the `width` bytes at `base + index * width` of the `len`
/// bytes that `src` stands for, for each of the strictly ascending `indices`.
///
/// Damage that these bytes do not depend on may go unnoticed.
pub fn extract(
    src: &[u8],
    len: usize,
    base: usize,
    width: usize,
    indices: &[u32],
    out: &mut [u8],
) -> Result<(), Fault> {
    extract::extract(Path::best(), src, len, base, width, indices, out)
}

/// Whether [`extract()`] of `count` values is faster than [`decompress`] of the first `want` bytes.
pub fn extract_pays(count: usize, _width: usize, want: usize) -> bool {
    // Skimming is about three times as fast, but only what follows a block's last value is
    // skimmed. Measured on evenly spread values, the gain is gone at about ten to a block.
    want > extract::BLOCK && count <= want / (extract::BLOCK / 8)
}

/// Checks that the preamble says `len`, and returns where it ends.
fn first_tag(src: &[u8], len: usize) -> Result<usize, Fault> {
    let mut claimed = 0;
    for (at, &byte) in src.iter().take(5).enumerate() {
        claimed |= u64::from(byte & 0x7f) << (7 * at);
        if byte < 0x80 {
            let agrees = claimed == len as u64 && claimed <= u64::from(u32::MAX);
            return agrees.then_some(at + 1).ok_or(CORRUPT);
        }
    }
    Err(CORRUPT)
}

/// The instructions in use. A vector path is at most [`Path::best`], whose instructions include
/// those of the paths before it.
#[derive(Clone, Copy, Debug)]
enum Path {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Path {
    fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt") {
            return if *super::cpu::simd::avx512::AVAILABLE { Self::Avx512 } else { Self::Avx2 };
        }
        Self::Portable
    }

    fn decompress(
        self,
        src: &[u8],
        out: &mut [u8],
        len: usize,
        want: usize,
    ) -> Result<usize, Fault> {
        let want = want.min(len);
        let tags = &src[first_tag(src, len)?..];
        let end = self.fill(tags, out, want)?;
        let exact = end.output == len && end.input == tags.len();
        (exact || want < len && end.output <= len).then_some(want).ok_or(CORRUPT)
    }

    /// Writes the first `want` bytes that `tags` stand for, and returns where the last tag ends.
    fn fill(self, tags: &[u8], out: &mut [u8], want: usize) -> Result<Cursor, Fault> {
        if out.len() < want {
            return Err(Fault("no room for the Snappy output"));
        }
        let at = match self {
            Self::Portable => Cursor::default(),
            // SAFETY: `best` detected the features.
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => unsafe { batch::run_avx2(tags, out, want) }?,
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => unsafe { batch::run_avx512(tags, out, want) }?,
        };
        scalar::run(tags, out, at, want)
    }

    /// Walks from `at` to the first boundary at or after `until` bytes of output.
    fn skim(self, tags: &[u8], at: Cursor, until: usize) -> Result<Cursor, Fault> {
        let at = match self {
            Self::Portable => at,
            // SAFETY: `best` detected the features.
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 | Self::Avx512 => unsafe { scan::skim(tags, at, until) }?,
        };
        scalar::skim(tags, at, until, usize::MAX)
    }
}
