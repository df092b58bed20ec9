//! Batches that stay on the GPU, for the Arrow C Device interface and DLPack.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::datatypes::{DataType, SchemaRef};
use arrow::ffi::FFI_ArrowSchema;
use datafusion::common::{DataFusionError, Result};
use datafusion_hybrid_scan::{self as scan, ArrowDeviceArray, Error};
use parking_lot::Mutex;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::capsule::Batches;
use crate::dlpack::{self, Number};
use crate::error::OrRaise;
use crate::runtime::Shared;

async fn off_the_workers<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
}

#[pyclass(frozen, module = "hybrid_scan._native")]
pub struct DeviceStream {
    shared: &'static Shared,
    batches: Arc<Mutex<scan::DeviceBatches>>,
}

impl DeviceStream {
    pub fn start(
        py: Python<'_>,
        shared: &'static Shared,
        start: impl FnOnce() -> Result<scan::DeviceBatches> + Send + 'static,
    ) -> PyResult<Self> {
        Ok(Self { shared, batches: Arc::new(Mutex::new(shared.run(py, off_the_workers(start))?)) })
    }
}

#[pymethods]
impl DeviceStream {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<DeviceBatch>> {
        let batches = Arc::clone(&self.batches);
        let next = off_the_workers(move || Ok(batches.lock().next().transpose()?));
        Ok(self.shared.run(py, next)?.map(DeviceBatch::from))
    }
}

/// An array that tensors point into.
struct Held {
    array: Mutex<ArrowDeviceArray>,
    is_lent: AtomicBool,
}

impl Drop for Held {
    /// PyTorch lets go of a tensor while kernels that read it are still queued.
    fn drop(&mut self) {
        if *self.is_lent.get_mut() {
            // A device that cannot be waited for is lost, and runs nothing more.
            let _ = self.array.get_mut().wait_for_device();
        }
    }
}

#[pyclass(frozen, module = "hybrid_scan._native")]
pub struct DeviceBatch {
    schema: SchemaRef,
    held: Arc<Held>,
    #[pyo3(get)]
    num_rows: i64,
    #[pyo3(get)]
    ordinal: i32,
}

impl From<scan::DeviceBatch> for DeviceBatch {
    fn from(scan::DeviceBatch { schema, array }: scan::DeviceBatch) -> Self {
        let (num_rows, ordinal) = (array.array.length, array.device_id as i32);
        let held = Arc::new(Held { array: Mutex::new(array), is_lent: AtomicBool::new(false) });
        Self { schema, held, num_rows, ordinal }
    }
}

#[pymethods]
impl DeviceBatch {
    /// No rows, for their schema.
    fn empty(&self) -> Batches {
        Batches::empty(Arc::clone(&self.schema))
    }

    /// The capsules of `__arrow_c_device_array__`.
    fn export<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Bound<'py, PyCapsule>, Bound<'py, PyCapsule>)> {
        let schema = FFI_ArrowSchema::try_from(&*self.schema).or_raise(py)?;
        let array = self.held.array.lock().share();
        Ok((
            PyCapsule::new_with_value(py, schema, c"arrow_schema")?,
            PyCapsule::new_with_value(py, array.or_raise(py)?, c"arrow_device_array")?,
        ))
    }

    /// A column as a DLPack capsule. Its values are there by now, for a consumer on any stream.
    fn tensor<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyCapsule>> {
        let column = self.schema.index_of(name).or_raise(py)?;
        let data_type = self.schema.field(column).data_type();
        let number = match data_type {
            DataType::List(element) => Number::of(element.data_type()),
            flat => Number::of(flat),
        };
        let number = number.ok_or_else(|| {
            PyTypeError::new_err(format!("column {name} is {data_type}, not numbers"))
        })?;
        let (address, shape) = match py.detach(|| self.held.array.lock().tensor(column)) {
            Err(Error::InvalidArgument(cause)) => {
                return Err(PyValueError::new_err(format!("column {name} is no tensor: {cause}")));
            }
            other => other.or_raise(py)?,
        };
        self.held.is_lent.store(true, Ordering::Relaxed);
        dlpack::export(py, (self.ordinal, address), number, &shape, Arc::clone(&self.held))
    }
}
