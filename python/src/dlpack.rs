//! Device memory as a DLPack capsule. The layouts are those of `dlpack.h`.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};

use arrow::datatypes::DataType;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// `kDLCUDA`.
pub const CUDA: i32 = 2;
/// A consumer that takes the tensor renames the capsule, and calls the deleter when it is done.
const UNUSED: &CStr = c"dltensor";

/// `DLDataType`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Number {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl Number {
    pub fn of(data_type: &DataType) -> Option<Self> {
        let kinds = [
            data_type.is_signed_integer(),
            data_type.is_unsigned_integer(),
            data_type.is_floating(),
        ];
        // `kDLInt`, `kDLUInt` and `kDLFloat` are 0, 1 and 2.
        let code = kinds.iter().position(|&is_kind| is_kind)? as u8;
        Some(Self { code, bits: 8 * data_type.primitive_width()? as u8, lanes: 1 })
    }
}

/// `DLManagedTensor`, with its `DLTensor` spelt out, and then what its pointers need.
#[repr(C)]
struct Managed {
    data: usize,
    device: [i32; 2],
    dimensions: i32,
    number: Number,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Managed),
    _held: Box<(Vec<i64>, Box<dyn Send>)>,
}

unsafe extern "C" fn delete(tensor: *mut Managed) {
    // SAFETY: it is given the box that `export` leaked, once.
    drop(unsafe { Box::from_raw(tensor) });
}

unsafe extern "C" fn delete_if_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the live capsule, which owns its tensor while it has its first name.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, UNUSED.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, UNUSED.as_ptr()).cast());
        }
    }
}

/// A row-major tensor at `address` on a GPU, which `owner` keeps allocated.
pub fn export<'py>(
    py: Python<'py>,
    (ordinal, address): (i32, u64),
    number: Number,
    shape: &[i64],
    owner: impl Send + 'static,
) -> PyResult<Bound<'py, PyCapsule>> {
    let strides = (1..=shape.len()).map(|inner| shape[inner..].iter().product::<i64>());
    let sizes = Vec::from_iter(shape.iter().copied().chain(strides));
    let tensor = Box::leak(Box::new(Managed {
        data: address as usize,
        device: [CUDA, ordinal],
        dimensions: shape.len() as i32,
        number,
        shape: sizes.as_ptr(),
        strides: sizes[shape.len()..].as_ptr(),
        byte_offset: 0,
        context: null_mut(),
        deleter: delete,
        _held: Box::new((sizes, Box::new(owner) as Box<dyn Send>)),
    }));
    let pointer = NonNull::from(tensor).cast();
    // SAFETY: the tensor lives until the capsule's destructor or its consumer deletes it.
    unsafe {
        PyCapsule::new_with_pointer_and_destructor(py, pointer, UNUSED, Some(delete_if_unused))
    }
}
