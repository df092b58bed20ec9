//! The three `DELTA` encodings.

use bytes::Bytes;

use super::simd::{self, vectorized, widest};
use super::strings::Strings;
use crate::decode::mask::low_bits;
use crate::decode::thrift::Compact;
use crate::decode::{Fault, PooledBuffer};

const DAMAGED: Fault = Fault("DELTA encoding is damaged");
/// Deltas unpacked at a time.
const STEP: usize = 256;
/// This many bytes at a value's start are made in vectors.
const HEAD: usize = 64;

/// The first `count` integers of a `DELTA_BINARY_PACKED` stream, as `PLAIN` ones of `width` bytes.
pub fn integers(data: &[u8], width: usize, count: usize) -> Result<Bytes, Fault> {
    let (values, _) = match width {
        4 => unpack::<4>(data, count)?,
        _ => unpack::<8>(data, count)?,
    };
    Ok(values)
}

/// Also returns where the whole stream ends. Sums are 64 bits wide and then cut to `N` bytes,
/// since some writers give 32-bit columns deltas of 33 bits.
fn unpack<const N: usize>(data: &[u8], count: usize) -> Result<(Bytes, usize), Fault> {
    let mut input = Compact(data);
    let (block, miniblocks, total) = (input.varint()?, input.varint()?, input.varint()?);
    let mut last = input.signed()?;
    let per_miniblock = block.checked_div(miniblocks).ok_or(DAMAGED)? as usize;
    if block > 1 << 31
        || block % miniblocks != 0
        || per_miniblock == 0
        || !per_miniblock.is_multiple_of(8)
    {
        return Err(DAMAGED);
    }
    if total < count as u64 {
        return Err(Fault::TRUNCATED);
    }
    let mut buffer = PooledBuffer::try_new(count * N)?;
    let mut out = buffer.as_mut().as_chunks_mut::<N>().0;
    let cut = |value: i64| simd::load::<N>(&value.to_le_bytes(), 0);
    if let Some(first) = out.split_off_first_mut() {
        *first = cut(last);
    }
    let mut left = (total as usize).saturating_sub(1);
    let mut narrow = [[0; 8]; STEP / 8];
    vectorized(
        #[inline(always)]
        |isa| {
            while left > 0 {
                let least = input.signed()?;
                for &width in input.take(miniblocks as usize)? {
                    let (width, held) = (usize::from(width), left.min(per_miniblock));
                    if held == 0 {
                        break;
                    }
                    if width > 64 {
                        return Err(DAMAGED);
                    }
                    let packed = input.0;
                    if (held * width).div_ceil(8) > packed.len() {
                        return Err(Fault::TRUNCATED);
                    }
                    input.take((per_miniblock / 8 * width).min(packed.len()))?;
                    left -= held;
                    let wanted = out.split_off_mut(..held.min(out.len())).ok_or(DAMAGED)?;
                    for (step, out) in wanted.chunks_mut(STEP).enumerate() {
                        let packed = &packed[step * (STEP / 8) * width..];
                        let mut next = |delta: u64| {
                            last = last.wrapping_add(least.wrapping_add(delta as i64));
                            cut(last)
                        };
                        if width <= 32 {
                            isa.unpack(packed, width, &mut narrow[..out.len().div_ceil(8)]);
                            for (out, &delta) in out.iter_mut().zip(narrow.as_flattened()) {
                                *out = next(delta.into());
                            }
                        } else {
                            for (index, out) in out.iter_mut().enumerate() {
                                let bit = index * width;
                                let wide = u128::from_le_bytes(simd::load(packed, bit / 8));
                                *out = next((wide >> (bit % 8)) as u64 & low_bits(width));
                            }
                        }
                    }
                }
            }
            Ok(())
        },
    )?;
    Ok((buffer.freeze(count * N), data.len() - input.0.len()))
}

fn lengths(stored: &[u8]) -> impl ExactSizeIterator<Item = usize> {
    (stored.as_chunks().0.iter()).map(|&length| u32::from_le_bytes(length) as usize)
}

/// Where each of consecutive strings starts, and where the last ends, which must be within `limit`.
fn offsets(lengths: impl ExactSizeIterator<Item = usize>, limit: usize) -> Result<Vec<u32>, Fault> {
    let mut offsets = Vec::new();
    offsets.try_reserve_exact(lengths.len() + 1).or(Err(DAMAGED))?;
    offsets.push(0);
    let mut end = 0;
    offsets.extend(lengths.map(|length| {
        end += length;
        end as u32
    }));
    (end <= limit).then_some(offsets).ok_or(Fault::TRUNCATED)
}

/// The first `count` values of a `DELTA_LENGTH_BYTE_ARRAY` page.
pub fn length_byte_array(data: Bytes, count: usize) -> Result<Strings, Fault> {
    let (stored, start) = unpack::<4>(&data, count)?;
    let offsets = offsets(lengths(&stored), data.len() - start)?;
    Ok(Strings::adjoining(data.slice(start..), offsets))
}

#[inline(always)]
fn as_words(head: &[u8; HEAD]) -> [u64; HEAD / 8] {
    bytemuck::cast(*head)
}

/// The first `count` values of a `DELTA_BYTE_ARRAY` page.
pub fn byte_array(data: Bytes, count: usize) -> Result<Strings, Fault> {
    /// A window on it has ones for as many bytes as are shared.
    static SHARED: [[u8; HEAD]; 2] = [[0xff; HEAD], [0; HEAD]];
    let (prefixes, start) = unpack::<4>(&data, count)?;
    let (suffixes, len) = unpack::<4>(&data[start..], count)?;
    let parts = || lengths(&prefixes).zip(lengths(&suffixes));
    let mut from = start + len;
    if lengths(&suffixes).sum::<usize>() > data.len() - from {
        return Err(Fault::TRUNCATED);
    }
    let offsets = offsets(parts().map(|(shared, own)| shared + own), i32::MAX as usize)
        .or(Err(Fault("DELTA_BYTE_ARRAY page expands to more than 2 GiB")))?;
    let len = offsets[count] as usize;
    let mut buffer = PooledBuffer::try_new(len + HEAD)?;
    let (out, data) = (buffer.as_mut(), &*data);
    let mut values = parts();
    let (mut previous, mut start) = (0, 0);
    widest(
        #[inline(always)]
        move |_| {
            loop {
                // With no call in this loop, the last value's head stays in registers. Loading it back
                // from the output would make each value wait for the store of the one before.
                let mut head = as_words(&simd::load(out, previous));
                // It ends with a value that needs a copy, of which it has `made` so many bytes.
                let (shared, own, made) = loop {
                    let Some((shared, own)) = values.next() else {
                        return Ok(());
                    };
                    if previous + shared > start {
                        return Err(DAMAGED);
                    }
                    let new = data.get(from.wrapping_sub(shared)..).and_then(<[u8]>::first_chunk);
                    let Some(new) = new.filter(|_| shared <= HEAD) else {
                        break (shared, own, 0);
                    };
                    let kept = SHARED.as_flattened()[HEAD - shared..]
                        .first_chunk()
                        .expect("it is twice as long");
                    let (kept, new) = (as_words(kept), as_words(new));
                    for at in 0..HEAD / 8 {
                        head[at] = head[at] & kept[at] | new[at] & !kept[at];
                    }
                    out[start..][..HEAD].copy_from_slice(bytemuck::bytes_of(&{ head }));
                    if shared + own > HEAD {
                        break (shared, own, HEAD);
                    }
                    (previous, start, from) = (start, start + shared + own, from + own);
                };
                if made == 0 {
                    out.copy_within(previous..previous + shared, start);
                }
                let rest = &data[from..][made.saturating_sub(shared)..own];
                out[start + shared.max(made)..][..rest.len()].copy_from_slice(rest);
                (previous, start, from) = (start, start + shared + own, from + own);
            }
        },
    )?;
    Ok(Strings::adjoining(buffer.freeze(len), offsets))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A `DELTA_BINARY_PACKED` stream of 128 numbers under 256, after a zero.
    fn packed(numbers: &[u8; 128]) -> Vec<u8> {
        // Blocks of 128 in one miniblock, 129 values, and deltas of 16 bits from -256.
        let mut stream = vec![0x80, 1, 1, 0x81, 1, 0, 0xff, 3, 16];
        for (&before, &own) in [0].iter().chain(numbers).zip(numbers) {
            stream.extend((256 + u16::from(own) - u16::from(before)).to_le_bytes());
        }
        stream
    }

    #[test]
    fn prefixes_and_suffixes_may_end_on_either_side_of_a_head() {
        let mut rng = fastrand::Rng::with_seed(1);
        for longest in [3, HEAD - 1, HEAD, HEAD + 1, 2 * HEAD, 255].repeat(20) {
            let (mut values, mut suffixes) = (vec![Vec::new()], Vec::new());
            let [mut shared, mut own] = [[0; 128]; 2];
            for (at, (shared, own)) in shared.iter_mut().zip(&mut own).enumerate() {
                let mut value: Vec<u8> = values[at][..rng.usize(..=values[at].len())].into();
                *shared = value.len() as u8;
                *own = rng.usize(..=longest - value.len()) as u8;
                value.extend((0..*own).map(|_| rng.u8(..)));
                suffixes.extend_from_slice(&value[usize::from(*shared)..]);
                values.push(value);
            }
            let page = [packed(&shared), packed(&own), suffixes].concat();
            let strings = byte_array(page.into(), values.len()).unwrap();
            assert_eq!(Vec::from_iter((0..values.len()).map(|at| strings.get(at))), values);
        }
    }
}
