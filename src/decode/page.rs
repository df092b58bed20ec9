//! One page as stored, checked against what its header claims.

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::{Codec, Fault, PageHeader, PageKind};

/// A page that has passed its checksum, and whose claimed sizes are possible.
///
/// Its body is [`levels`](Self::levels), which only V2 pages have, then the
/// [`payload`](Self::payload), which is compressed with `codec`.
#[derive(Debug)]
pub struct Page {
    /// The parsed header.
    pub header: PageHeader,
    /// The payload's codec, which can be none in a compressed chunk.
    pub codec: Codec,
    /// Where the header is in the file.
    pub offset: u64,
    /// The page's rows, counted from the row group's first. See [`Chunk::rows_known`].
    ///
    /// [`Chunk::rows_known`]: super::Chunk::rows_known
    pub rows: Range<u32>,
    /// The header and the body. Empty in a resident page.
    pub raw: Bytes,
    /// What keeps the copy on the device alive, in a page from [`Decoder::resident_page`].
    ///
    /// [`Decoder::resident_page`]: super::Decoder::resident_page
    pub resident: Option<Arc<dyn Any + Send + Sync>>,
    kept: OnceLock<Bytes>,
    counted: AtomicBool,
}

impl Page {
    /// Checks the page that `raw` holds exactly, and whose header is `header`.
    pub fn try_new(
        header: PageHeader,
        raw: Bytes,
        chunk_codec: Codec,
        offset: u64,
        rows: Range<u32>,
    ) -> Result<Self, Fault> {
        let body = &raw[header.len as usize..];
        if header.crc.is_some_and(|crc| crc != crc32fast::hash(body)) {
            return Err(Fault("page checksum does not match"));
        }
        let stored = &body[header.levels_len()..];
        let plain = header.plain_len as usize - header.levels_len();
        let codec = match header.kind {
            PageKind::V2 { compressed, .. } if !compressed => Codec::Uncompressed,
            _ if plain == 0 => Codec::Uncompressed,
            _ => chunk_codec,
        };
        codec.check_sizes(stored, plain)?;
        Ok(Self {
            header,
            codec,
            offset,
            rows,
            raw,
            resident: None,
            kept: OnceLock::new(),
            counted: AtomicBool::new(false),
        })
    }

    /// The same page with no bytes on the host, and `resident` in their place.
    pub fn to_resident(&self, resident: Option<Arc<dyn Any + Send + Sync>>) -> Self {
        Self {
            rows: self.rows.clone(),
            raw: Bytes::new(),
            resident,
            kept: OnceLock::new(),
            counted: AtomicBool::new(false),
            ..*self
        }
    }

    /// A V2 page's repetition and definition levels.
    pub fn levels(&self) -> &[u8] {
        &self.raw[self.header.len as usize..][..self.header.levels_len()]
    }

    /// The rest of the body, as stored.
    pub fn payload(&self) -> Bytes {
        self.raw.slice(self.header.len as usize + self.header.levels_len()..)
    }

    /// Bytes of the payload once decompressed.
    pub fn plain_len(&self) -> usize {
        let len = match self.codec {
            Codec::Uncompressed if self.header.plain_len as usize > self.header.levels_len() => {
                self.header.stored_len
            }
            _ => self.header.plain_len,
        };
        len as usize - self.header.levels_len()
    }

    /// At least the first `want` bytes of the decompressed payload, or all of it if it is
    /// shorter. With `keep`, a whole payload is kept for later calls.
    pub fn decompress(&self, want: usize, keep: bool) -> Result<Bytes, Fault> {
        if let Some(kept) = self.kept.get() {
            return Ok(kept.clone());
        }
        let plain = (self.codec).decompress(self.payload(), self.plain_len(), want)?;
        Ok(if keep && plain.len() == self.plain_len() {
            self.kept.get_or_init(|| plain).clone()
        } else {
            plain
        })
    }

    /// Whether [`decompress`](Self::decompress) has nothing left to do.
    pub fn is_kept(&self) -> bool {
        self.kept.get().is_some()
    }

    /// True the first time only, so that a page that is filtered and then selected counts once.
    pub fn first_use(&self) -> bool {
        !self.counted.swap(true, Relaxed)
    }
}
