//! One page as stored, checked against what its header claims.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;

use super::{Codec, Fault, PageHeader, PageKind};

/// How the pages of a chunk are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    /// With this codec, but for V2 pages that say otherwise.
    Declared(Codec),
    /// With this codec, whatever a page says. Arrow C++ before 3.0 marked every V2 page as
    /// uncompressed.
    Always(Codec),
}

impl From<Codec> for Compression {
    fn from(codec: Codec) -> Self {
        Self::Declared(codec)
    }
}

impl Compression {
    fn codec_of(self, header: &PageHeader) -> Codec {
        // Bytes that are not compressed cannot have two sizes, so then the mark is wrong.
        let is_marked_plain = matches!(header.kind, PageKind::V2 { compressed: false, .. })
            && header.stored_len == header.plain_len;
        match self {
            _ if header.plain_len as usize == header.levels_len() => Codec::Uncompressed,
            Self::Declared(_) if is_marked_plain => Codec::Uncompressed,
            Self::Declared(codec) | Self::Always(codec) => codec,
        }
    }
}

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
    /// The page's rows, counted from the row group's first. They are not known for a list column
    /// without an offset index, where a row can span pages: each page then has all the rows.
    pub rows: Range<u32>,
    /// The header and the body. Empty in a page [`without_body`](Self::without_body).
    pub raw: Bytes,
    kept: OnceLock<Bytes>,
    counted: AtomicBool,
}

impl Page {
    /// Checks the page that `raw` holds exactly, and whose header is `header`.
    pub fn try_new(
        header: PageHeader,
        raw: Bytes,
        compression: impl Into<Compression>,
        offset: u64,
        rows: Range<u32>,
    ) -> Result<Self, Fault> {
        let body = &raw[header.len as usize..];
        if header.crc.is_some_and(|crc| crc != crc32fast::hash(body)) {
            return Err(Fault("page checksum does not match"));
        }
        let stored = &body[header.levels_len()..];
        let plain = header.plain_len as usize - header.levels_len();
        let codec = compression.into().codec_of(&header);
        codec.check_sizes(stored, plain)?;
        Ok(Self {
            header,
            codec,
            offset,
            rows,
            raw,
            kept: OnceLock::new(),
            counted: AtomicBool::new(false),
        })
    }

    /// The same page with other bytes, and not yet used.
    fn with_raw(&self, raw: Bytes) -> Self {
        let (rows, kept, counted) = (self.rows.clone(), OnceLock::new(), AtomicBool::new(false));
        Self { rows, raw, kept, counted, ..*self }
    }

    /// The same page, not yet used.
    pub fn fresh_copy(&self) -> Self {
        self.with_raw(self.raw.clone())
    }

    /// The same page in memory of its own, so that it keeps no larger buffer alive.
    pub fn deep_copy(&self) -> Self {
        self.with_raw(Bytes::copy_from_slice(&self.raw))
    }

    /// What is known of the page, for a decoder that has its bytes elsewhere.
    pub fn without_body(&self) -> Self {
        self.with_raw(Bytes::new())
    }

    /// Whether the host has the page's bytes.
    pub fn has_body(&self) -> bool {
        self.raw.len() == self.header.page_len()
    }

    /// The same page as if it had been stored uncompressed, and with a header of no bytes.
    pub fn decompressed(&self) -> Result<Self, Fault> {
        let raw = match (self.levels(), self.decompress(usize::MAX)?) {
            ([], payload) => payload,
            (levels, payload) => [levels, &payload].concat().into(),
        };
        let len = raw.len() as u32;
        let header =
            PageHeader { len: 0, stored_len: len, plain_len: len, crc: None, ..self.header };
        Ok(Self { header, codec: Codec::Uncompressed, ..self.with_raw(raw) })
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

    /// At least the first `want` bytes of the decompressed payload, or all of it if it is shorter.
    pub fn decompress(&self, want: usize) -> Result<Bytes, Fault> {
        match self.kept.get() {
            Some(kept) => Ok(kept.clone()),
            None => self.codec.decompress(self.payload(), self.plain_len(), want),
        }
    }

    /// The whole decompressed payload, which the page then keeps for later calls.
    pub fn decompress_and_keep(&self) -> Result<Bytes, Fault> {
        let plain = self.decompress(usize::MAX)?;
        Ok(self.kept.get_or_init(|| plain).clone())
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
