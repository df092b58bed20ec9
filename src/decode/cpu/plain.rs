//! Values that can be reached by index, and their conversion to Arrow's layout.

use arrow::buffer::{Buffer, MutableBuffer};
use arrow::datatypes::{ArrowNativeType, i256};
use bytes::Bytes;

use super::Picks;
use super::simd::{self, vectorized};
use super::strings::Strings;
use crate::decode::{Conversion, Fault, Number, PooledBuffer, RowMask};

/// A page's or a dictionary's values, as stored but without any further encoding.
#[derive(Clone, Debug)]
pub enum Plain {
    /// Booleans.
    Bits(RowMask),
    /// Values of this many bytes.
    Fixed(Bytes, usize),
    /// Byte arrays.
    Strings(Strings),
}

/// Converted values, none of them null.
#[derive(Debug, Default)]
pub struct Converted {
    /// Values or views. Booleans are in `bits` instead.
    pub values: MutableBuffer,
    /// What the views point into.
    pub buffers: Vec<Buffer>,
    /// Booleans, as many as `len`; the rest are false.
    pub bits: RowMask,
    /// How many values there are.
    pub len: usize,
}

impl Converted {
    /// Room for `count` values of `width` bytes, or bits if that is 0.
    pub fn with_capacity(count: usize, width: usize) -> Self {
        Self {
            values: MutableBuffer::with_capacity(count * width),
            bits: RowMask::filled(if width == 0 { count } else { 0 }, false),
            ..Self::default()
        }
    }
}

impl Plain {
    /// The first `count` values of a `BYTE_STREAM_SPLIT` page.
    pub fn from_streams(data: &[u8], width: usize, count: usize) -> Result<Self, Fault> {
        #[inline(always)]
        fn interleave<const N: usize>(data: &[u8], out: &mut [u8]) {
            let out = out.as_chunks_mut::<N>().0;
            let mut streams = [data; N];
            for (byte, stream) in streams.iter_mut().enumerate() {
                *stream = &data[byte * (data.len() / N)..][..out.len()];
            }
            for (index, value) in out.iter_mut().enumerate() {
                // A plain loop, since `from_fn` is not always inlined, and is then not vectorized.
                for byte in 0..N {
                    value[byte] = streams[byte][index];
                }
            }
        }
        let stride = data.len() / width;
        if stride < count || stride * width != data.len() {
            return Err(Fault::TRUNCATED);
        }
        let mut buffer = PooledBuffer::try_new(count * width)?;
        let out = buffer.as_mut();
        vectorized(
            #[inline(always)]
            |_| match width {
                4 => interleave::<4>(data, out),
                8 => interleave::<8>(data, out),
                _ => {
                    for (index, value) in out.chunks_exact_mut(width).enumerate() {
                        for (byte, out) in value.iter_mut().enumerate() {
                            *out = data[byte * stride + index];
                        }
                    }
                }
            },
        );
        Ok(Self::Fixed(buffer.freeze(count * width), width))
    }

    /// A copy of some values, which frees the rest.
    pub fn subset(&self, picks: &Picks) -> Self {
        match self {
            Self::Bits(bits) => {
                let mut subset = Converted::with_capacity(picks.len(), 0);
                append_bits(bits, picks, &mut subset);
                Self::Bits(subset.bits)
            }
            Self::Fixed(data, width) => {
                let mut subset = Vec::with_capacity(picks.len() * width);
                picks.for_each(|index| subset.extend_from_slice(&data[index * width..][..*width]));
                Self::Fixed(subset.into(), *width)
            }
            Self::Strings(strings) => Self::Strings(strings.subset(picks)),
        }
    }

    /// Appends the values at `picks`, which must exist, to `out`.
    pub fn convert(
        &self,
        conversion: Conversion,
        picks: &Picks,
        out: &mut Converted,
    ) -> Result<(), Fault> {
        if picks.len() == 0 {
            return Ok(());
        }
        let values = &mut out.values;
        match (self, conversion) {
            (Self::Bits(bits), _) => append_bits(bits, picks, out),
            (Self::Strings(strings), Conversion::Views { utf8 }) => {
                strings.append_views(picks, utf8, values, &mut out.buffers)?;
            }
            (Self::Strings(strings), Conversion::BigEndian { width }) => {
                any_decimals(|index| strings.get(index), picks, width, values)?;
            }
            (Self::Fixed(data, stored), Conversion::Little { width, number }) => {
                little_endian(data, *stored, picks, width, number, values);
            }
            (Self::Fixed(data, stored), Conversion::BigEndian { width }) => {
                big_endian(data, *stored, picks, width, values)?;
            }
            (Self::Fixed(data, _), Conversion::Int96 { nanos_per_unit }) => {
                let mut fits = true;
                gather(data, picks, values, |stored| {
                    let value = Conversion::int96(&stored, nanos_per_unit);
                    fits &= value.is_some();
                    value.unwrap_or(0)
                });
                fits.then_some(()).ok_or(Fault::INT96_OVERFLOW)?;
            }
            (Self::Fixed(data, 16), _) => gather(data, picks, values, u128::from_le_bytes),
            (Self::Fixed(data, width), _) => picks.for_each(|index| {
                values.extend_from_slice(&data[index * width..][..*width]);
            }),
            (Self::Strings(_), _) => unreachable!("byte arrays become views or decimals"),
        }
        out.len += picks.len();
        Ok(())
    }
}

fn append_bits(bits: &RowMask, picks: &Picks, out: &mut Converted) {
    let mut at = out.len;
    match picks {
        Picks::Range(range) => out.bits.add_at(at, &bits.slice(range.clone())),
        Picks::At(..) => picks.for_each(|index| {
            out.bits.add_word(at, bits.get(index).into());
            at += 1;
        }),
    }
}

/// Appends `convert` of the `N`-byte values at `picks`.
pub fn gather<const N: usize, T: ArrowNativeType>(
    data: &[u8],
    picks: &Picks,
    out: &mut MutableBuffer,
    mut convert: impl FnMut([u8; N]) -> T,
) {
    let values = data.as_chunks::<N>().0;
    vectorized(
        #[inline(always)]
        |_| match *picks {
            Picks::Range(ref range) => simd::append(out, &values[range.clone()], |v| convert(*v)),
            Picks::At(indices, base) => {
                simd::append(out, indices, |&i| convert(values[(i - base) as usize]));
            }
        },
    );
}

fn little_endian(
    data: &[u8],
    stored: usize,
    picks: &Picks,
    width: usize,
    number: Number,
    out: &mut MutableBuffer,
) {
    debug_assert!(width <= stored || number == Number::Signed);
    let (int32, int64) = (i32::from_le_bytes, i64::from_le_bytes);
    match (stored, width) {
        (4, 1) => gather(data, picks, out, |v| int32(v) as i8),
        (4, 2) => gather(data, picks, out, |v| int32(v) as i16),
        (4, 4) => gather(data, picks, out, int32),
        (4, 8) => gather(data, picks, out, |v| i64::from(int32(v))),
        (4, 16) => gather(data, picks, out, |v| i128::from(int32(v))),
        (4, _) => gather(data, picks, out, |v| i256::from(int32(v))),
        (_, 8) => gather(data, picks, out, int64),
        (_, 16) => gather(data, picks, out, |v| i128::from(int64(v))),
        _ => gather(data, picks, out, |v| i256::from(int64(v))),
    }
}

fn big_endian(
    data: &[u8],
    stored: usize,
    picks: &Picks,
    width: usize,
    out: &mut MutableBuffer,
) -> Result<(), Fault> {
    // The bytes that follow a value are loaded with it, and shifted out.
    let short = |index| i64::from_be_bytes(simd::load(data, index * stored)) >> (64 - 8 * stored);
    let long = |index| i128::from_be_bytes(simd::load(data, index * stored)) >> (128 - 8 * stored);
    match (stored, width) {
        (..=8, 8) => picks.append(out, short),
        (..=8, 16) => picks.append(out, |index| i128::from(short(index))),
        (..=16, 16) => picks.append(out, long),
        _ => any_decimals(|index| &data[index * stored..][..stored], picks, width, out)?,
    }
    Ok(())
}

fn any_decimals<'a>(
    stored: impl Fn(usize) -> &'a [u8],
    picks: &Picks,
    width: usize,
    out: &mut MutableBuffer,
) -> Result<(), Fault> {
    let mut fits = true;
    picks.for_each(|index| {
        let value = sign_extend(stored(index), width);
        fits &= value.is_some();
        out.extend_from_slice(&value.unwrap_or_default()[..width]);
    });
    fits.then_some(()).ok_or(Fault::BAD_DECIMAL)
}

/// A big-endian integer as a little-endian one, if it fits `width` bytes.
fn sign_extend(stored: &[u8], width: usize) -> Option<[u8; 32]> {
    let (excess, kept) = stored.split_at(stored.len().saturating_sub(width));
    let sign = kept.first().map_or(0, |&top| (top as i8 >> 7) as u8);
    let mut value = [sign; 32];
    (value.iter_mut().zip(kept.iter().rev())).for_each(|(out, &byte)| *out = byte);
    excess.iter().all(|&byte| byte == sign).then_some(value)
}
