//! A few values from a stream.

use super::{Fault, Path, capacity};

/// See [`super::extract()`].
pub(super) fn extract(
    path: Path,
    src: &[u8],
    len: usize,
    base: usize,
    width: usize,
    indices: &[u32],
    out: &mut [u8],
) -> Result<(), Fault> {
    let mut plain = vec![0; capacity(len, len)];
    path.decompress(src, &mut plain, len, len)?;
    for (&index, out) in indices.iter().zip(out.chunks_exact_mut(width)) {
        let start = base + index as usize * width;
        out.copy_from_slice(
            plain[..len]
                .get(start..start + width)
                .ok_or(Fault::TRUNCATED)?,
        );
    }
    Ok(())
}
