//! Bounds as a footer stores them, as Arrow arrays.

use std::sync::Arc;

use arrow::array::{
    ArrayData, ArrayRef, BinaryViewArray, BooleanArray, NullBufferBuilder, StringViewArray,
    make_array,
};
use arrow::buffer::MutableBuffer;
use arrow::error::ArrowError;

use crate::decode::{Column, Conversion, Number, cast_column};

/// An array of a column's type, from `PLAIN` values with no length before them. One that is missing
/// or is no value of that type is null.
pub(super) fn to_array<'a>(
    column: &Column,
    bounds: impl ExactSizeIterator<Item = Option<&'a [u8]>>,
) -> Result<ArrayRef, ArrowError> {
    let views: ArrayRef = match column.conversion {
        Conversion::Bits => {
            let truth = |bound: Option<&[u8]>| Some(*bound?.first()? != 0);
            return Ok(Arc::new(BooleanArray::from_iter(bounds.map(truth))));
        }
        // A bound that was cut short can end within a character.
        Conversion::Views { utf8: true } => {
            Arc::new(StringViewArray::from_iter(bounds.map(|bound| str::from_utf8(bound?).ok())))
        }
        Conversion::Views { utf8: false } => Arc::new(BinaryViewArray::from_iter(bounds)),
        _ => return fixed_width(column, bounds),
    };
    cast_column(&views, &column.data_type)
}

fn fixed_width<'a>(
    column: &Column,
    bounds: impl ExactSizeIterator<Item = Option<&'a [u8]>>,
) -> Result<ArrayRef, ArrowError> {
    let (len, width) = (bounds.len(), column.width());
    let (mut values, mut nulls) =
        (MutableBuffer::from_len_zeroed(len * width), NullBufferBuilder::new(len));
    for (bound, value) in bounds.zip(values.chunks_exact_mut(width)) {
        let is_whole = |bound: &&[u8]| column.physical.width().is_none_or(|own| own == bound.len());
        nulls.append(bound.filter(is_whole).is_some_and(|bound| match column.conversion {
            Conversion::Little { number, .. } => resize(bound, number, value),
            Conversion::BigEndian { .. } => {
                resize(&Vec::from_iter(bound.iter().rev().copied()), Number::Signed, value)
            }
            Conversion::Copy => resize(bound, Number::Unsigned, value),
            _ => false,
        }));
    }
    let data = ArrayData::builder(column.data_type.clone()).len(len).nulls(nulls.finish());
    Ok(make_array(data.add_buffer(values.into()).build()?))
}

/// Writes a little-endian number at the width of `out`. Returns false if it does not fit.
#[inline]
fn resize(stored: &[u8], number: Number, out: &mut [u8]) -> bool {
    // Copies of a known length need no call.
    if let (Ok(stored), Ok(out)) =
        (<&[u8; 8]>::try_from(stored), <&mut [u8; 8]>::try_from(&mut *out))
    {
        *out = *stored;
        return true;
    }
    let (kept, cut) = stored.split_at(stored.len().min(out.len()));
    let is_negative = number == Number::Signed && kept.last().is_some_and(|&top| top >= 0x80);
    let extension = if is_negative { 0xff } else { 0 };
    let (low, high) = out.split_at_mut(kept.len());
    low.copy_from_slice(kept);
    high.fill(extension);
    !stored.is_empty() && cut.iter().all(|&byte| byte == extension)
}
