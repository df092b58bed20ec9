//! A block's literals (RFC 8878, 3.1.1.3.1).

use zstd::zstd_safe::{DCtx, InBuffer, OutBuffer, ResetDirective};

use super::sequences::{Padded, SLACK};
use super::{BLOCK, MAGIC, load};

const RAW: usize = 0;
const RUN: usize = 1;

/// The literals as a block stores them.
pub(super) struct Section<'a> {
    kind: usize,
    /// How many there are.
    pub len: usize,
    /// With their header.
    bytes: &'a [u8],
}

impl<'a> Section<'a> {
    /// Takes it off the front of its block.
    pub fn take(block: &mut &'a [u8]) -> Option<Self> {
        let header = u64::from_le_bytes(load(block, 0)) as usize;
        let bits = |from: usize, count: usize| header >> from & ((1 << count) - 1);
        let (kind, format) = (bits(0, 2), bits(2, 2));
        let (len, size) = if kind <= RUN {
            let (from, count) = [(3, 5), (4, 12), (3, 5), (4, 20)][format];
            let len = bits(from, count);
            (len, (from + count) / 8 + if kind == RAW { len } else { 1 })
        } else {
            let count = [10, 10, 14, 18][format];
            (bits(4, count), (4 + 2 * count) / 8 + bits(4 + count, count))
        };
        (len <= BLOCK).then_some(Self { kind, len, bytes: block.split_off(..size)? })
    }
}

/// Decodes a frame's sections in turn. The library is given each Huffman-coded one as a block with
/// no sequences, in a frame that stays open so that a later one can use the same tree.
pub(super) struct Literals {
    context: DCtx<'static>,
    is_open: bool,
    stored: Vec<u8>,
    plain: Vec<u8>,
}

impl Literals {
    pub fn new() -> Self {
        let plain = vec![0; BLOCK + SLACK];
        Self { context: DCtx::create(), is_open: false, stored: Vec::new(), plain }
    }

    /// Makes ready for another frame.
    pub fn forget(&mut self) {
        self.is_open = false;
    }

    pub fn decode(&mut self, &Section { kind, len, bytes }: &Section) -> Option<Padded<'_>> {
        match kind {
            RAW => self.plain[..len].copy_from_slice(&bytes[bytes.len() - len..]),
            RUN => self.plain[..len].fill(*bytes.last()?),
            _ => self.huffman(bytes, len)?,
        }
        Some(Padded::new(&self.plain, len))
    }

    fn huffman(&mut self, section: &[u8], len: usize) -> Option<()> {
        const NO_FLAGS_AND_A_BLOCK_OF_WINDOW: [u8; 2] = [0, 7 << 3];
        const COMPRESSED_BLOCK: usize = 2 << 1;
        const NO_SEQUENCES: u8 = 0;
        self.stored.clear();
        if !std::mem::replace(&mut self.is_open, true) {
            self.context.reset(ResetDirective::SessionOnly).ok()?;
            self.stored.extend(MAGIC);
            self.stored.extend(NO_FLAGS_AND_A_BLOCK_OF_WINDOW);
        }
        self.stored.extend(&((section.len() + 1) << 3 | COMPRESSED_BLOCK).to_le_bytes()[..3]);
        self.stored.extend(section);
        self.stored.push(NO_SEQUENCES);
        let mut input = InBuffer::around(&self.stored);
        let mut output = OutBuffer::around(&mut self.plain[..len]);
        self.context.decompress_stream(&mut output, &mut input).ok()?;
        (input.pos() == self.stored.len() && output.pos() == len).then_some(())
    }
}
