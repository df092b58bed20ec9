//! Decoded buffers to an Arrow array.

use std::sync::Arc;

use arrow::array::{
    ArrayData, ArrayRef, BinaryViewArray, BooleanArray, StringViewArray, make_array,
};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, ScalarBuffer};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;

use super::{Column, Conversion, cast_column};

/// One converted value for each row, null or not.
#[derive(Clone, Debug)]
pub enum Values {
    /// For [`Conversion::Bits`] and [`Conversion::Presence`].
    Bits(BooleanBuffer),
    /// [`Column::width`] bytes a row, aligned for the Arrow type.
    Fixed(Buffer),
    /// For [`Conversion::Views`]: Arrow views, and the buffers that they point into.
    Views(ScalarBuffer<u128>, Vec<Buffer>),
}

/// Makes an array of the column's `data_type`.
///
/// # Safety
///
/// Every view, also that of a null, must be well formed, within its buffer and, in a string
/// column, UTF-8.
pub unsafe fn assemble(
    column: &Column,
    values: Values,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef, ArrowError> {
    let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
    match values {
        Values::Bits(bits) => Ok(Arc::new(BooleanArray::new(bits, nulls))),
        Values::Fixed(buffer) => ArrayData::builder(column.data_type.clone())
            .len(buffer.len() / column.width())
            .add_buffer(buffer)
            .nulls(nulls)
            .build()
            .map(make_array),
        Values::Views(views, buffers) => {
            let array: ArrayRef = if column.conversion == (Conversion::Views { utf8: true }) {
                // SAFETY: the caller vouches for the views and their text.
                Arc::new(unsafe { StringViewArray::new_unchecked(views, buffers.into(), nulls) })
            } else {
                // SAFETY: the caller vouches for the views.
                Arc::new(unsafe { BinaryViewArray::new_unchecked(views, buffers.into(), nulls) })
            };
            match column.data_type {
                DataType::Utf8View | DataType::BinaryView => Ok(array),
                _ => cast_column(&array, &column.data_type),
            }
        }
    }
}
