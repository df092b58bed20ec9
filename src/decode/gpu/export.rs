//! Results that stay on the device, through Arrow's C Device data interface.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use arrow::datatypes::DataType;

use super::GpuDecoder;
use super::driver::{Context, Event, EventKind};
use super::memory::Arena;
use super::select::{Part, Shape};
use super::stage::gather::{Form, Summary};
use super::workers::Lane;
use super::workspace::Workspace;
use crate::decode::{Column, Conversion, Slice};
use crate::{Error, Result};

/// The `device_type` of CUDA device memory.
pub const ARROW_DEVICE_CUDA: i32 = 2;

/// `struct ArrowArray` of the C data interface. It is released on drop, unless a consumer has
/// moved it and cleared its `release`.
///
/// Safe code can read its fields but not change them, since dropping it frees what they point to.
/// It derefs to [`ArrowArrayFields`].
///
/// ```compile_fail
/// fn spoil(array: &mut datafusion_hybrid_scan::ArrowArray) {
///     array.private_data = std::ptr::dangling_mut();
/// }
/// ```
#[repr(transparent)]
#[derive(Debug)]
pub struct ArrowArray(ArrowArrayFields);

/// The fields of an [`ArrowArray`].
#[repr(C)]
#[derive(Debug)]
#[non_exhaustive]
pub struct ArrowArrayFields {
    /// Rows.
    pub length: i64,
    /// Null rows, or -1 if there are some and they have not been counted.
    pub null_count: i64,
    /// Always zero.
    pub offset: i64,
    /// The length of `buffers`.
    pub n_buffers: i64,
    /// The length of `children`.
    pub n_children: i64,
    /// Device addresses, in an array on the host.
    pub buffers: *mut *const c_void,
    /// The child arrays, on the host.
    pub children: *mut *mut ArrowArray,
    /// Always null.
    pub dictionary: *mut ArrowArray,
    /// Frees the array. The consumer's own work on it must have finished.
    pub release: Option<unsafe extern "C" fn(*mut ArrowArray)>,
    /// The producer's own.
    pub private_data: *mut c_void,
}

impl std::ops::Deref for ArrowArray {
    type Target = ArrowArrayFields;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// `struct ArrowDeviceArray` of the C Device data interface.
#[repr(C)]
#[derive(Debug)]
pub struct ArrowDeviceArray {
    /// A struct array with one child for each column.
    pub array: ArrowArray,
    /// The device's ordinal.
    pub device_id: i64,
    /// [`ARROW_DEVICE_CUDA`].
    pub device_type: i32,
    /// Points to a `CUevent` after which the buffers may be read.
    pub sync_event: *mut c_void,
    /// Zeros.
    pub reserved: [i64; 3],
}

const _: () = assert!(size_of::<ArrowArray>() == 80 && size_of::<ArrowDeviceArray>() == 128);

// SAFETY: the pointers lead only to what the array owns, and any thread may release it.
unsafe impl Send for ArrowDeviceArray {}

/// What all arrays of one result keep alive.
struct Shared {
    context: &'static Context,
    event: Event,
    _memory: Arena,
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: the last array that pointed to the event has been released.
        let destroy = || unsafe { self.context.destroy(self.event) };
        let _ = self.context.enter(destroy);
    }
}

/// Each array has its own, since a consumer may move a child out and release it later.
struct Private {
    buffers: Vec<*const c_void>,
    children: Vec<*mut ArrowArray>,
    shared: Arc<Shared>,
}

unsafe extern "C" fn release(array: *mut ArrowArray) {
    // SAFETY: the interface passes a live array from `ArrowArray::new`, once. That boxed its
    // private data and its children.
    unsafe {
        (*array).0.release = None;
        let private = Box::from_raw((*array).0.private_data.cast::<Private>());
        private.children.iter().for_each(|&child| drop(Box::from_raw(child)));
    }
}

impl Drop for ArrowArray {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: an array that has its callback has not been released or moved.
            unsafe { release(self) }
        }
    }
}

impl ArrowArray {
    /// Moves the array out and leaves this one marked as released, as a consumer of the interface
    /// does to take an array or one of its children.
    pub fn take(&mut self) -> Self {
        let moved = Self(ArrowArrayFields { ..self.0 });
        self.0.release = None;
        moved
    }

    /// `buffers` start with the validity, which is zero if no row is null.
    fn new(shared: &Arc<Shared>, length: usize, buffers: &[u64], children: Vec<Self>) -> Self {
        let mut private = Box::new(Private {
            buffers: buffers
                .iter()
                .map(|&address| null::<c_void>().with_addr(address as usize))
                .collect(),
            children: children.into_iter().map(|child| Box::into_raw(Box::new(child))).collect(),
            shared: shared.clone(),
        });
        Self(ArrowArrayFields {
            length: length as i64,
            null_count: if buffers[0] == 0 { 0 } else { -1 },
            offset: 0,
            n_buffers: buffers.len() as i64,
            n_children: private.children.len() as i64,
            buffers: private.buffers.as_mut_ptr(),
            children: private.children.as_mut_ptr(),
            dictionary: null_mut(),
            release: Some(release),
            private_data: Box::into_raw(private).cast(),
        })
    }

    fn private(&self) -> Result<&Private> {
        if self.release.is_none() {
            return Err(Error::InvalidArgument("the array has been moved".into()));
        }
        // SAFETY: an array that has its callback still owns what `ArrowArray::new` boxed.
        Ok(unsafe { &*self.private_data.cast::<Private>() })
    }

    fn child_arrays(&self) -> Result<Vec<&Self>> {
        // SAFETY: the array owns its children.
        Ok(self.private()?.children.iter().map(|&child| unsafe { &*child }).collect())
    }

    fn addresses(&self) -> Result<Vec<u64>> {
        Ok(self.private()?.buffers.iter().map(|buffer| buffer.addr() as u64).collect())
    }

    fn share(&self) -> Result<Self> {
        let children = self.child_arrays()?.into_iter().map(Self::share).collect::<Result<_>>()?;
        Ok(Self::new(&self.private()?.shared, self.length as usize, &self.addresses()?, children))
    }

    /// The address of the values, or of a list's offsets, if there is no other buffer to heed.
    fn only_buffer(&self) -> Result<u64> {
        match self.addresses()?[..] {
            [0, address] => Ok(address),
            [_, _] => Err(Error::InvalidArgument("it has nulls".into())),
            _ => Err(Error::InvalidArgument("its values differ in width".into())),
        }
    }
}

impl ArrowDeviceArray {
    /// Another array of the same buffers, to be released apart from this one.
    pub fn share(&self) -> Result<Self> {
        Ok(Self { array: self.array.share()?, ..*self })
    }

    /// The address and the shape of a column's values as a row-major tensor, once they may be read.
    /// The column must have no nulls and, if it has lists, all of one length.
    pub fn tensor(&self, column: usize) -> Result<(u64, Vec<i64>)> {
        let (shared, columns) = (&self.array.private()?.shared, self.array.child_arrays()?);
        let (index, len) = (column as u64, columns.len() as u64);
        let array = columns.get(column).ok_or(Error::OutOfRange { what: "column", index, len })?;
        let (context, address) = (shared.context, array.only_buffer()?);
        context.enter(|| context.wait_for(shared.event))?;
        let Some(elements) = array.child_arrays()?.pop() else {
            return Ok((address, vec![array.length]));
        };
        let mut offsets = vec![0i32; array.length as usize + 1];
        context.enter(|| context.download_now(bytemuck::cast_slice_mut(&mut offsets), address))?;
        let width = offsets.get(1).map_or(0, |&end| i64::from(end));
        if (0i64..).zip(&offsets).any(|(row, &offset)| i64::from(offset) != row * width) {
            return Err(Error::InvalidArgument("its lists differ in length".into()));
        }
        Ok((elements.only_buffer()?, vec![array.length, width]))
    }

    /// Waits for all the work on the array's device, such as a consumer's that still reads it.
    pub fn wait_for_device(&self) -> Result<()> {
        let context = self.array.private()?.shared.context;
        context.enter(|| context.wait_for_all())
    }
}

/// The type that the values of `column` have in an [`ArrowDeviceArray`], without the list that they
/// may be in. Strings and binary have 32-bit offsets there, whatever their type on the host.
pub fn device_type(column: &Column) -> DataType {
    match column.conversion {
        Conversion::Views { utf8: true } => DataType::Utf8,
        Conversion::Views { utf8: false } => DataType::Binary,
        _ => column.data_type.clone(),
    }
}

fn column(shared: &Arc<Shared>, shape: Shape, summaries: &[Summary]) -> Result<ArrowArray> {
    let validity = |part: Part| match summaries[part.index].validity_len {
        0 => 0,
        _ => part.validity.address,
    };
    let leaf = |part: Part, length| {
        if summaries[part.index].total > i32::MAX as u64 {
            return Err(Error::InvalidArgument(
                "a slice has 2 GiB of strings in one column".into(),
            ));
        }
        let buffers = match part.form {
            Form::Values => vec![validity(part), part.values.address],
            _ => vec![validity(part), part.offsets.address, part.contents.address],
        };
        Ok(ArrowArray::new(shared, length, &buffers, Vec::new()))
    };
    Ok(match shape {
        Shape::Flat(part) => leaf(part, part.count)?,
        Shape::List(lists, elements) => {
            let elements = leaf(elements, summaries[lists.index].entries as usize)?;
            let buffers = [validity(lists), lists.offsets.address];
            ArrowArray::new(shared, lists.count, &buffers, vec![elements])
        }
    })
}

fn export(
    workspace: &mut Workspace,
    lane: &mut Lane,
    slices: &[Slice],
) -> Result<Vec<ArrowDeviceArray>> {
    let mut memory = workspace.queue.staging.arena.sibling();
    let (shapes, summaries) =
        workspace
            .gather(lane, slices, Some(&mut memory), |_, gathered| Ok(gathered.shapes.clone()))?;
    let context = workspace.queue.gpu.context;
    let shared =
        Arc::new(Shared { context, event: context.event(EventKind::Untimed)?, _memory: memory });
    context.record(shared.event, workspace.queue.stream(lane)?)?;
    let mut shapes = shapes.into_iter();
    let array = |slice: &Slice| {
        let own = shapes.by_ref().take(slice.chunks.len());
        let columns = own.map(|shape| column(&shared, shape, &summaries)).collect::<Result<_>>()?;
        Ok(ArrowDeviceArray {
            array: ArrowArray::new(&shared, slice.mask.count(), &[0], columns),
            device_id: context.ordinal as i64,
            device_type: ARROW_DEVICE_CUDA,
            sync_event: (&raw const shared.event.0).cast_mut().cast(),
            reserved: [0; 3],
        })
    };
    slices.iter().map(array).collect()
}

impl GpuDecoder {
    /// Like [`select`](crate::decode::Decoder::select), but the rows stay on the device: one struct
    /// array for each slice, whose children have their columns' [`device_type`]. A leaf in one
    /// list comes as a list of that, and a leaf in more is refused.
    ///
    /// The arrays outlive the decoder, and count against the memory limit until all are released.
    pub async fn select_on_device(&mut self, slices: Vec<Slice>) -> Result<Vec<ArrowDeviceArray>> {
        self.run(move |workspace, lane| export(workspace, lane, &slices)).await
    }
}
