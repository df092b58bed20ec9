//! Arrow data to and from Python, through the C stream interface and with no copy.

use std::ffi::CStr;

use arrow::array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::ffi_stream::{FFI_ArrowArrayStream, RecordBatchStreamReader};
use datafusion::common::{Result, ScalarValue};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::OrRaise;

const STREAM: &CStr = c"arrow_array_stream";

pub fn export<'py>(
    py: Python<'py>,
    reader: impl RecordBatchReader + Send + 'static,
) -> PyResult<Bound<'py, PyCapsule>> {
    PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(reader)), STREAM)
}

/// Batches in memory. As an argument, anything that has `__arrow_c_stream__`.
#[pyclass(frozen, module = "hybrid_scan._native")]
pub struct Batches {
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
}

impl Batches {
    pub fn empty(schema: SchemaRef) -> Self {
        Self { schema, batches: Vec::new() }
    }

    /// The values of the first column.
    pub fn scalars(&self) -> Result<Vec<ScalarValue>> {
        let columns = self.batches.iter().filter_map(|batch| batch.columns().first());
        columns
            .flat_map(|column| {
                (0..column.len()).map(|row| ScalarValue::try_from_array(column, row))
            })
            .collect()
    }
}

impl From<RecordBatch> for Batches {
    fn from(batch: RecordBatch) -> Self {
        Self { schema: batch.schema(), batches: vec![batch] }
    }
}

impl FromPyObject<'_, '_> for Batches {
    type Error = PyErr;

    fn extract(source: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let capsule = source.call_method0("__arrow_c_stream__")?.cast_into::<PyCapsule>()?;
        let pointer = capsule.pointer_checked(Some(STREAM))?;
        // SAFETY: a capsule of this name holds an `ArrowArrayStream`, and it is alive. `from_raw`
        // leaves a released stream there, which the capsule's destructor passes over.
        let stream = unsafe { FFI_ArrowArrayStream::from_raw(pointer.as_ptr().cast()) };
        let read = || {
            let reader = RecordBatchStreamReader::try_new(stream)?;
            let schema = reader.schema();
            Ok::<_, ArrowError>(Self { schema, batches: reader.collect::<Result<_, _>>()? })
        };
        source.py().detach(read).or_raise(source.py())
    }
}

#[pymethods]
impl Batches {
    /// The protocol lets a producer ignore the schema that is requested.
    #[pyo3(signature = (requested_schema = None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        drop(requested_schema);
        let batches = self.batches.clone().into_iter().map(Ok);
        export(py, RecordBatchIterator::new(batches, self.schema.clone()))
    }
}
