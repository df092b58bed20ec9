//! Views to strings with offsets, which is how Python gets them.
//!
//! Arrow's cast appends to a builder a row at a time, which is slow for short values.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, ByteView, GenericByteArray, GenericByteViewArray, MAX_INLINE_VIEW_LEN,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::{
    ArrowNativeType, BinaryType, ByteArrayType, ByteViewType, DataType, LargeBinaryType,
    LargeUtf8Type, Utf8Type,
};
use arrow::error::ArrowError;

/// The same as [`cast`], and faster from views to offsets.
pub fn cast_column(array: &ArrayRef, target: &DataType) -> Result<ArrayRef, ArrowError> {
    use DataType::*;
    let flat = match (array.data_type(), target) {
        (Utf8View, Utf8) => flatten::<_, Utf8Type>(array.as_string_view()),
        (Utf8View, LargeUtf8) => flatten::<_, LargeUtf8Type>(array.as_string_view()),
        (BinaryView, Binary) => flatten::<_, BinaryType>(array.as_binary_view()),
        (BinaryView, LargeBinary) => flatten::<_, LargeBinaryType>(array.as_binary_view()),
        _ => None,
    };
    flat.map_or_else(|| cast(array, target), Ok)
}

/// Gives `None` if the offsets cannot hold the bytes.
fn flatten<V, T>(array: &GenericByteViewArray<V>) -> Option<ArrayRef>
where
    V: ByteViewType,
    T: ByteArrayType<Native = V::Native>,
{
    let (nulls, buffers) = (array.nulls(), array.data_buffers());
    let is_null = |row| nulls.is_some_and(|nulls| nulls.is_null(row));
    let views =
        || (array.views().iter().enumerate()).map(|(row, &v)| v * u128::from(!is_null(row)));
    let total: usize = views().map(|view| view as u32 as usize).sum();
    T::Offset::from_usize(total)?;

    // An inline value is stored with its padding, which the next one overwrites.
    let mut bytes = vec![0; total + size_of::<u128>()];
    let (mut offsets, mut end) = (Vec::with_capacity(array.len() + 1), 0);
    offsets.push(T::Offset::default());
    offsets.extend(views().map(|view| {
        let ByteView { length, buffer_index, offset, .. } = view.into();
        let (len, out) = (length as usize, &mut bytes[end..]);
        if length <= MAX_INLINE_VIEW_LEN {
            out[..size_of::<u128>()].copy_from_slice(&(view >> 32).to_le_bytes());
        } else {
            out[..len].copy_from_slice(&buffers[buffer_index as usize][offset as usize..][..len]);
        }
        end += len;
        T::Offset::usize_as(end)
    }));
    bytes.truncate(total);
    // SAFETY: the offsets ascend from zero to the length of the bytes, and each pair encloses
    // nothing or one value of `array`, which has the same native type.
    Some(Arc::new(unsafe {
        let offsets = OffsetBuffer::new_unchecked(offsets.into());
        GenericByteArray::<T>::new_unchecked(offsets, bytes.into(), nulls.cloned())
    }))
}

#[cfg(test)]
mod tests {
    use arrow::array::{BooleanArray, StringViewArray, StringViewBuilder};
    use arrow::compute::nullif;

    use super::*;

    #[test]
    fn agrees_with_arrow() {
        let mut builder = StringViewBuilder::new().with_fixed_block_size(64);
        (0..200).for_each(|n| builder.append_value("é".repeat(n % 5) + &"x".repeat(n % 23)));
        let whole: ArrayRef = Arc::new(builder.finish());
        // These nulls keep their views.
        let hidden = BooleanArray::from_iter((0..200).map(|n| Some(n % 3 == 0)));
        let nullable = nullif(&whole, &hidden).unwrap();
        for text in [nullable.slice(7, 150), whole.slice(9, 0), nullable, whole] {
            let binary = cast(&text, &DataType::BinaryView).unwrap();
            for (views, target) in [
                (&text, DataType::Utf8),
                (&text, DataType::LargeUtf8),
                (&binary, DataType::Binary),
                (&binary, DataType::LargeBinary),
            ] {
                let flat = cast_column(views, &target).unwrap();
                flat.to_data().validate_full().unwrap();
                assert_eq!(&flat, &cast(views, &target).unwrap());
            }
        }
    }

    #[test]
    fn more_bytes_than_the_offsets_hold_is_an_error() {
        let one = StringViewArray::from(vec!["x".repeat(1 << 20)]);
        let views = vec![one.views()[0]; 2048].into();
        let many = StringViewArray::new(views, one.data_buffers().to_vec(), None);
        assert!(cast_column(&(Arc::new(many) as ArrayRef), &DataType::Utf8).is_err());
    }
}
