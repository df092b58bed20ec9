//! Gets stored pages onto the device.

use bytes::Bytes;

use super::codec;
use super::slab::ALIGNMENT;
use super::staging::Staging;
use crate::Result;
use crate::decode::{Chunk, Codec, Page, snappy};

/// Where a page's body is on the device.
pub struct DeviceBody {
    /// A V2 page's levels.
    pub levels: u64,
    /// The rest.
    pub payload: u64,
    /// Bytes of the payload.
    pub len: u32,
    /// What it has yet to be decompressed with, and the host's copy of the compressed bytes.
    pub compressed: Option<(Codec, Bytes)>,
}

/// Whether a page of this codec is of use to the device as it is stored.
pub fn takes_stored(codec: Codec) -> bool {
    codec == Codec::Uncompressed || codec::on_device(codec)
}

/// A page's payload as the device is to get it, and the codec that the device must then undo.
fn payload(chunk: &Chunk, page: &Page) -> Result<(Bytes, Option<Codec>)> {
    let is_one_literal = page.codec == Codec::Snappy
        && snappy::literal_start(&page.payload(), page.plain_len()).is_some();
    if codec::on_device(page.codec) && !is_one_literal {
        return Ok((page.payload(), Some(page.codec)));
    }
    // For a literal or an uncompressed page, this is a part of the stored bytes and not a copy.
    let plain = page.decompress(usize::MAX).map_err(|fault| chunk.origin.error(fault))?;
    Ok((plain, None))
}

/// Says where each of `pages` will be. Those that were read into the staging memory are on their
/// way already, and the others are copied there now.
pub fn upload(staging: &mut Staging, pages: &[(&Chunk, &Page)]) -> Result<Vec<DeviceBody>> {
    let is_loose = |page: &&Page| !takes_stored(page.codec) || staging.twin_of(&page.raw).is_none();
    let room = |page: &Page| {
        let len = if takes_stored(page.codec) { page.payload().len() } else { page.plain_len() };
        [len, page.levels().len()].iter().map(|len| len.next_multiple_of(ALIGNMENT)).sum::<usize>()
    };
    staging.reserve(pages.iter().map(|&(_, page)| page).filter(is_loose).map(room).sum())?;

    let mut place = |bytes: &[u8]| staging.twin_of(bytes).map_or_else(|| staging.put(bytes), Ok);
    let body = |&(chunk, page): &(&Chunk, &Page)| {
        let (payload, codec) = payload(chunk, page)?;
        Ok(DeviceBody {
            levels: place(page.levels())?,
            payload: place(&payload)?,
            len: payload.len() as u32,
            compressed: codec.map(|codec| (codec, payload)),
        })
    };
    pages.iter().map(body).collect()
}
