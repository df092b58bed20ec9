//! Decompression on the host.

use std::cell::RefCell;
use std::io::{self, Read};

use bytes::{Buf, Bytes};
use parquet::basic::CompressionCodec;
use zstd::zstd_safe::{DCtx, InBuffer, OutBuffer, ResetDirective};

use super::{Fault, PooledBuffer, snappy};

const CORRUPT: Fault = Fault("compressed data is damaged");
const WRONG_SIZE: Fault = Fault("page does not decompress to the size that its header claims");

/// A page that claims more bytes than this, at a ratio that few real pages reach, must prove it.
const TRUSTED_LEN: usize = 16 << 20;
const TRUSTED_RATIO: usize = 32;

/// A compression codec.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codec {
    /// None.
    Uncompressed,
    /// Snappy's raw format.
    Snappy,
    /// One or more gzip members.
    Gzip,
    /// Brotli.
    Brotli,
    /// The deprecated `LZ4`: Hadoop's framing, the frame format or one raw block.
    Lz4,
    /// One LZ4 block.
    Lz4Raw,
    /// One or more Zstandard frames.
    Zstd,
}

impl Codec {
    /// The codec of a column chunk.
    pub fn of(stated: CompressionCodec) -> Result<Self, Fault> {
        Ok(match stated {
            CompressionCodec::UNCOMPRESSED => Self::Uncompressed,
            CompressionCodec::SNAPPY => Self::Snappy,
            CompressionCodec::GZIP => Self::Gzip,
            CompressionCodec::BROTLI => Self::Brotli,
            CompressionCodec::LZ4 => Self::Lz4,
            CompressionCodec::LZ4_RAW => Self::Lz4Raw,
            CompressionCodec::ZSTD => Self::Zstd,
            CompressionCodec::LZO => return Err(Fault("the LZO codec is not supported")),
        })
    }

    /// Refuses a claim that `stored` decompresses to more than the format can express, and a
    /// large claim that is false. Whoever decompresses it will allocate `plain` bytes first.
    pub(super) fn check_sizes(self, stored: &[u8], plain: usize) -> Result<(), Fault> {
        let best_ratio = match self {
            Self::Uncompressed => 1,
            // 64 bytes from a 3-byte copy.
            Self::Snappy => 22,
            Self::Lz4 | Self::Lz4Raw => 255,
            Self::Gzip => 1032,
            // 128 KiB from a 4-byte block.
            Self::Zstd => 1 << 15,
            Self::Brotli => 1 << 22,
        };
        if plain > stored.len().saturating_mul(best_ratio) {
            return Err(Fault("page claims a size that its data cannot have"));
        }
        if plain <= TRUSTED_LEN.max(stored.len().saturating_mul(TRUSTED_RATIO)) {
            return Ok(());
        }
        let stream: Box<dyn Read> = match self {
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(stored).map_err(|_| CORRUPT)?),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(stored)),
            Self::Brotli => Box::new(brotli::Decompressor::new(stored, 16 << 10)),
            // An LZ4 block cannot be read as a stream, but its ratio is small.
            _ => return Ok(()),
        };
        let len = io::copy(&mut stream.take(plain as u64), &mut io::sink()).map_err(|_| CORRUPT)?;
        (len == plain as u64).then_some(()).ok_or(WRONG_SIZE)
    }

    /// Decompresses `stored`, which stands for `len` bytes. It may stop once it has `want`.
    pub fn decompress(self, stored: Bytes, len: usize, want: usize) -> Result<Bytes, Fault> {
        let want = want.min(len);
        let literal_start = match self {
            Self::Uncompressed => Some(0),
            Self::Snappy => snappy::literal_start(&stored, len),
            _ => None,
        };
        if let Some(start) = literal_start {
            return Ok(stored.slice(start..start + len));
        }
        if self == Self::Snappy {
            let mut buffer = PooledBuffer::try_new(snappy::capacity(len, want))?;
            let written = snappy::decompress(&stored, buffer.as_mut(), len, want)?;
            return Ok(buffer.freeze(written));
        }
        #[cfg(target_arch = "x86_64")]
        if self == Self::Zstd
            && let Some(plain) = super::zstandard::decompress(&stored, len, want)
        {
            return Ok(plain);
        }
        // LZ4 blocks cannot stop early, and zstd's streaming form pays for an extra copy.
        let stops_early = match self {
            Self::Zstd => want + ZSTD_BLOCK / 2 < len - len / 8 && len > ZSTD_BLOCK,
            _ => matches!(self, Self::Gzip | Self::Brotli),
        };
        let want = if stops_early { want } else { len };
        let mut buffer = PooledBuffer::try_new(want)?;
        let out = buffer.as_mut();
        let extent = if want == len { Extent::Whole } else { Extent::Start };
        match self {
            Self::Zstd => zstd(&stored, out, extent),
            Self::Gzip => read(flate2::bufread::MultiGzDecoder::new(&*stored), out, extent),
            Self::Brotli => read(brotli::Decompressor::new(&*stored, 16 << 10), out, extent),
            Self::Lz4 => lz4_hadoop(&stored, out)
                .or_else(|_| read(lz4_flex::frame::FrameDecoder::new(&*stored), out, Extent::Whole))
                .or_else(|_| lz4_block(&stored, out)),
            _ => lz4_block(&stored, out),
        }?;
        Ok(buffer.freeze(want))
    }
}

/// How much of a page is decompressed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Extent {
    Start,
    Whole,
}

const ZSTD_BLOCK: usize = 128 << 10;

fn zstd(stored: &[u8], out: &mut [u8], extent: Extent) -> Result<(), Fault> {
    thread_local!(static CONTEXT: RefCell<DCtx<'static>> = RefCell::new(DCtx::create()));
    CONTEXT.with_borrow_mut(|context| {
        if extent == Extent::Whole {
            let written = context.decompress(out, stored).map_err(|_| CORRUPT)?;
            return (written == out.len()).then_some(()).ok_or(WRONG_SIZE);
        }
        (context.reset(ResetDirective::SessionOnly)).map_err(|_| CORRUPT)?;
        let mut input = InBuffer::around(stored);
        let mut output = OutBuffer::around(out);
        while output.pos() < output.capacity() {
            let before = (input.pos(), output.pos());
            (context.decompress_stream(&mut output, &mut input)).map_err(|_| CORRUPT)?;
            if before == (input.pos(), output.pos()) {
                return Err(WRONG_SIZE);
            }
        }
        Ok(())
    })
}

/// Fills `out`. Reading on to the end of a whole stream also checks its trailer.
fn read(mut decoder: impl Read, out: &mut [u8], extent: Extent) -> Result<(), Fault> {
    decoder.read_exact(out).map_err(|_| CORRUPT)?;
    if extent == Extent::Whole && decoder.read(&mut [0]).map_err(|_| CORRUPT)? != 0 {
        return Err(WRONG_SIZE);
    }
    Ok(())
}

fn lz4_block(stored: &[u8], out: &mut [u8]) -> Result<(), Fault> {
    let written = lz4_flex::block::decompress_into(stored, out).map_err(|_| CORRUPT)?;
    (written == out.len()).then_some(()).ok_or(WRONG_SIZE)
}

/// Hadoop writes blocks. Each is its decompressed length, and then as many chunks as make up that
/// length. A chunk is its stored length and one raw LZ4 block. Lengths are 4 bytes, big-endian.
fn lz4_hadoop(mut stored: &[u8], mut out: &mut [u8]) -> Result<(), Fault> {
    fn length(stored: &mut &[u8]) -> Result<usize, Fault> {
        stored.try_get_u32().map(|len| len as usize).map_err(|_| CORRUPT)
    }
    while !stored.is_empty() {
        let mut block = out.split_off_mut(..length(&mut stored)?).ok_or(CORRUPT)?;
        // A block of no bytes may or may not have a chunk.
        let mut has_chunk = !block.is_empty() || !stored.is_empty();
        while has_chunk {
            let len = length(&mut stored)?;
            let chunk = stored.split_off(..len).ok_or(CORRUPT)?;
            let written = lz4_flex::block::decompress_into(chunk, block).map_err(|_| CORRUPT)?;
            block = &mut block[written..];
            has_chunk = !block.is_empty();
        }
    }
    out.is_empty().then_some(()).ok_or(WRONG_SIZE)
}
