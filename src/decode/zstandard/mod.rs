//! Zstandard (RFC 8878), decompressed in part.
//!
//! The library makes whole blocks of 128 KiB, which is most of a usual page, and spends most of
//! its time on a block's sequences. `sequences` can stop after any of them, and is faster with the
//! layout that `tables` gives. Huffman-coded `literals` are still left to the library, and so is
//! every frame that is unusual or damaged.

mod literals;
mod sequences;
mod tables;
#[cfg(test)]
mod tests;

use std::cell::RefCell;

use bytes::Bytes;

use self::literals::{Literals, Section};
use self::sequences::{Output, SLACK};
use self::tables::Tables;
use super::PooledBuffer;
use super::cpu::simd::{avx2, load, vectorized};

const MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
/// The most that a block stores or makes.
const BLOCK: usize = 128 << 10;
/// The library starts sooner, which counts for a frame shorter than this.
const SHORTEST: usize = 4 << 10;
/// The library copies literals less, which counts with more than this many for each sequence.
const MOST_LITERALS: usize = 64;

/// The first `want` of the `len` bytes that `frame` stands for, or `None` if the library should
/// be asked. Damage after those bytes goes unnoticed.
pub fn decompress(frame: &[u8], len: usize, want: usize) -> Option<Bytes> {
    thread_local!(static DECODER: RefCell<FrameDecoder> = RefCell::new(FrameDecoder::new()));
    if len < SHORTEST || !*avx2::AVAILABLE {
        return None;
    }
    let mut buffer = PooledBuffer::try_new(want + SLACK).ok()?;
    // A whole frame goes on to its end, unless it makes too much.
    let stop = if want < len { want } else { len + 1 };
    let mut out = Output::new(buffer.as_mut(), stop);
    DECODER.with_borrow_mut(|decoder| decoder.frame(frame, len, &mut out))?;
    (want..=len).contains(&out.made()).then(|| buffer.freeze(want))
}

/// Takes a little-endian number of `len` bytes off the front of `src`.
fn take_number(src: &mut &[u8], len: usize) -> Option<usize> {
    Some(u64::from_le_bytes(load(src.split_off(..len)?, 0)) as usize)
}

/// Takes the header of a frame of `len` bytes off the front of `src`, and returns its longest
/// block. There is none for a frame with a checksum or a dictionary.
fn take_header(src: &mut &[u8], len: usize) -> Option<usize> {
    *src = src.strip_prefix(&MAGIC)?;
    let flags = take_number(src, 1).filter(|flags| flags & 15 == 0)?;
    let is_single_segment = flags & 32 != 0;
    let window = match is_single_segment {
        true => len,
        false => {
            let descriptor = take_number(src, 1).filter(|descriptor| descriptor >> 3 < 22)?;
            (8 + (descriptor & 7)) << (7 + (descriptor >> 3))
        }
    };
    let claimed = match flags >> 6 {
        0 if !is_single_segment => len,
        1 => take_number(src, 2)? + 256,
        code => take_number(src, 1 << code)?,
    };
    (claimed == len).then_some(window.min(BLOCK))
}

/// What a block hands on to the next.
struct FrameDecoder {
    literals: Literals,
    tables: Box<Tables>,
}

impl FrameDecoder {
    fn new() -> Self {
        Self { literals: Literals::new(), tables: Box::new(Tables::new()) }
    }

    fn frame(&mut self, frame: &[u8], len: usize, out: &mut Output) -> Option<()> {
        let mut src = frame;
        let longest = take_header(&mut src, len)?;
        self.literals.forget();
        self.tables.forget();
        while !out.is_full() {
            let (header, before) = (take_number(&mut src, 3)?, out.made());
            let size = Some(header >> 3).filter(|&size| size <= longest)?;
            match header >> 1 & 3 {
                0 => out.append(src.split_off(..size)?),
                1 => {
                    out.append(src.split_off(..1).filter(|_| size > 0)?);
                    out.repeat(1, size - 1)?;
                }
                2 => {
                    src.split_off(..size)?;
                    self.block(&frame[..frame.len() - src.len()], size, out)?;
                }
                _ => return None,
            }
            if out.made() - before > longest {
                return None;
            }
            if header & 1 == 1 {
                return src.is_empty().then_some(());
            }
        }
        Some(())
    }

    /// Decodes the compressed block that is the last `size` bytes of `src`.
    fn block(&mut self, src: &[u8], size: usize, out: &mut Output) -> Option<()> {
        let mut rest = &src[src.len() - size..];
        let section = Section::take(&mut rest)?;
        let count = match take_number(&mut rest, 1)? {
            count @ ..128 => count,
            255 => take_number(&mut rest, 2)? + 0x7f00,
            high => (high - 128) << 8 | take_number(&mut rest, 1)?,
        };
        if out.made() == 0 && section.len > count * MOST_LITERALS {
            return None;
        }
        let mut literals = self.literals.decode(&section)?;
        if count > 0 {
            vectorized(
                #[inline(always)]
                |_| self.tables.read(&mut rest),
            )?;
            sequences::run(&self.tables, src, rest.len(), count, &mut literals, out)?;
        } else if !rest.is_empty() {
            return None;
        }
        if !out.is_full() {
            out.append(literals.take(literals.left())?);
        }
        Some(())
    }
}
