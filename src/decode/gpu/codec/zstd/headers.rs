//! Reads the headers of zstd's frames, blocks and sections (RFC 8878, 3.1), and hops over what
//! lies between them.

use super::super::Cause;

const MAX_BLOCK: u64 = 128 * 1024;

/// A stretch of a page: the host's copy of its bytes, and their address on the device.
#[derive(Clone, Copy)]
pub(super) struct Bytes<'a> {
    pub host: &'a [u8],
    pub address: u64,
}

impl Bytes<'_> {
    pub fn len(&self) -> u32 {
        self.host.len() as u32
    }

    /// Splits off the first `len` bytes.
    fn take(&mut self, len: u32) -> Option<Self> {
        let (taken, rest) = self.host.split_at_checked(len as usize)?;
        let taken = Self { host: taken, address: self.address };
        *self = Self { host: rest, address: self.address + u64::from(len) };
        Some(taken)
    }

    /// Splits off a little-endian number of up to 8 bytes.
    fn number(&mut self, len: u32) -> Option<u64> {
        let bytes = self.take(len)?.host.iter().rev();
        Some(bytes.fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// The same for a field of a frame, which only the end of the page can cut short.
    pub fn field(&mut self, len: u32) -> Result<u64, Cause> {
        self.number(len).ok_or(Cause::Truncated)
    }
}

pub(super) struct FrameHeader {
    /// The most bytes that a block may take or make.
    pub largest_block: u32,
    pub content_len: Option<u64>,
    pub has_checksum: bool,
}

impl FrameHeader {
    /// Reads the next frame's header. A skippable frame is passed over whole, and gives `None`.
    pub fn read(page: &mut Bytes) -> Result<Option<Self>, Cause> {
        const CHECKSUM: u64 = 4;
        const RESERVED: u64 = 8;
        const SINGLE_SEGMENT: u64 = 32;
        const MAX_WINDOW_LOG: u64 = 31;

        match page.field(4)? {
            0xfd2f_b528 => {}
            0x184d_2a50..=0x184d_2a5f => {
                let len = page.field(4)? as u32;
                return page.take(len).map(|_| None).ok_or(Cause::Truncated);
            }
            _ => return Err(Cause::BadFrame),
        }
        let flags = page.field(1)?;
        let single_segment = flags & SINGLE_SEGMENT != 0;
        let window_code = if single_segment { 0 } else { page.field(1)? };
        let dictionary = page.field([0, 1, 2, 4][flags as usize % 4])?;
        let content_len = match flags / 64 {
            0 if single_segment => Some(page.field(1)?),
            0 => None,
            1 => Some(page.field(2)? + 256),
            code => Some(page.field(1 << code)?),
        };
        let window_log = 10 + window_code / 8;
        if flags & RESERVED != 0 || window_log > MAX_WINDOW_LOG {
            return Err(Cause::BadFrame);
        }
        if dictionary != 0 {
            return Err(Cause::NeedsDictionary);
        }
        // All of the output stays at hand, so the window limits only the size of a block.
        let window = match content_len {
            Some(len) if single_segment => len,
            _ => (8 + window_code % 8) << (window_log - 3),
        };
        let largest_block = window.min(MAX_BLOCK) as u32;
        Ok(Some(Self { largest_block, content_len, has_checksum: flags & CHECKSUM != 0 }))
    }
}

/// How a block's literals are stored.
pub(super) enum Coding<'a> {
    Raw,
    Run,
    /// With no tree, the last one of the frame serves again.
    Huffman {
        tree: Option<Bytes<'a>>,
        streams: u32,
    },
}

/// The sections of a block. A raw or run-length block reads as one that has only literals.
pub(super) struct BlockHeaders<'a> {
    pub is_last: bool,
    pub coding: Coding<'a>,
    pub literal_count: u32,
    /// The raw bytes, the byte of the run, or the Huffman streams.
    pub literals: Bytes<'a>,
    pub sequence_count: u32,
    /// The sequences section from its byte of modes on, if there are any sequences.
    pub sequences: Bytes<'a>,
}

impl<'a> BlockHeaders<'a> {
    pub fn read(page: &mut Bytes<'a>, frame: &FrameHeader) -> Result<Self, Cause> {
        const RAW: u32 = 0;
        const RUN: u32 = 1;
        const RESERVED: u32 = 3;

        let header = page.field(3)? as u32;
        let (is_last, kind, size) = (header % 2 == 1, header / 2 % 4, header / 8);
        if kind == RESERVED || size > frame.largest_block {
            return Err(Cause::BadBlock);
        }
        let mut body = page.take(if kind == RUN { 1 } else { size }).ok_or(Cause::Truncated)?;
        let ((coding, literal_count, literals), sequence_count) = match kind {
            RAW => ((Coding::Raw, size, body), 0),
            RUN => ((Coding::Run, size, body), 0),
            _ => (
                read_literals(&mut body).ok_or(Cause::BadLiterals)?,
                read_sequence_count(&mut body).ok_or(Cause::BadSequences)?,
            ),
        };
        Ok(Self { is_last, coding, literal_count, literals, sequence_count, sequences: body })
    }

    /// Whether the tables of literal lengths, offsets and match lengths are those of earlier
    /// blocks. There must be sequences.
    pub fn repeats_tables(&self) -> [bool; 3] {
        const REPEATED: u8 = 3;
        [6, 4, 2].map(|shift| self.sequences.host[0] >> shift & 3 == REPEATED)
    }
}

/// Splits off a literals section. Returns its coding, the number of literals, and their bytes.
fn read_literals<'a>(body: &mut Bytes<'a>) -> Option<(Coding<'a>, u32, Bytes<'a>)> {
    const RAW: u8 = 0;
    const RUN: u8 = 1;
    const WITH_TREE: u8 = 2;

    let first = body.host.first()?;
    let (kind, format) = (first % 4, usize::from(first / 4 % 4));
    if kind == RAW || kind == RUN {
        let (header_len, flag_bits) = [(1, 3), (2, 4), (1, 3), (3, 4)][format];
        let count = (body.number(header_len)? >> flag_bits) as u32;
        let (coding, len) = if kind == RAW { (Coding::Raw, count) } else { (Coding::Run, 1) };
        return Some((coding, count, body.take(len)?));
    }
    let (header_len, width, streams) = [(3, 10, 1), (3, 10, 4), (4, 14, 4), (5, 18, 4)][format];
    let sizes = body.number(header_len)? >> 4;
    let mut stored = body.take((sizes >> width) as u32)?;
    let tree = if kind == WITH_TREE { Some(take_tree(&mut stored)?) } else { None };
    Some((Coding::Huffman { tree, streams }, (sizes % (1 << width)) as u32, stored))
}

/// A tree's first byte is the size of its coded weights, or counts weights of half a byte each.
fn take_tree<'a>(stored: &mut Bytes<'a>) -> Option<Bytes<'a>> {
    let header = u32::from(*stored.host.first()?);
    stored.take(1 + if header < 128 { header } else { (header - 127).div_ceil(2) })
}

/// Splits off the count, and checks that a byte of modes follows it if there are any sequences.
fn read_sequence_count(body: &mut Bytes) -> Option<u32> {
    const RESERVED_MODE_BITS: u8 = 3;

    let count = match body.number(1)? {
        first @ ..128 => first,
        first @ 128..255 => (first - 128) << 8 | body.number(1)?,
        _ => 0x7f00 + body.number(2)?,
    };
    let is_sound = match body.host.first() {
        Some(modes) => count > 0 && modes & RESERVED_MODE_BITS == 0,
        None => count == 0,
    };
    is_sound.then_some(count as u32)
}
