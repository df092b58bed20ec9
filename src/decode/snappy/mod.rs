//! Snappy, decompressed in part.

use super::Fault;

const CORRUPT: Fault = Fault("Snappy data is damaged");

/// Where the `len` bytes start in `src`, if the stream is one literal.
pub fn literal_start(_src: &[u8], _len: usize) -> Option<usize> {
    None
}

/// How long the output of [`decompress`] must be.
pub fn capacity(len: usize, _want: usize) -> usize {
    len
}

/// Decompresses at least the first `want` of the `len` bytes that `src` stands for, and returns
/// how many it did. `out` has [`capacity`] bytes.
pub fn decompress(src: &[u8], out: &mut [u8], len: usize, _want: usize) -> Result<usize, Fault> {
    let written = snap::raw::Decoder::new().decompress(src, out);
    written.ok().filter(|&written| written == len).ok_or(CORRUPT)
}

/// Copies to `out`, one after another, the `width` bytes at `base + index * width` of the `len`
/// bytes that `src` stands for, for each of the strictly ascending `indices`.
pub fn extract(
    src: &[u8],
    len: usize,
    base: usize,
    width: usize,
    indices: &[u32],
    out: &mut [u8],
) -> Result<(), Fault> {
    let mut plain = vec![0; len];
    decompress(src, &mut plain, len, len)?;
    for (&index, out) in indices.iter().zip(out.chunks_exact_mut(width)) {
        let start = base + index as usize * width;
        out.copy_from_slice(plain.get(start..start + width).ok_or(Fault::TRUNCATED)?);
    }
    Ok(())
}

/// Whether [`extract`] of `count` values is faster than [`decompress`] of the first `want` bytes.
pub fn extract_pays(_count: usize, _width: usize, _want: usize) -> bool {
    false
}
