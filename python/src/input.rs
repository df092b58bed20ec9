//! Bytes and open files as input.

use std::io;
use std::ops::Range;

use datafusion_hybrid_scan::GivenFile;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

#[derive(FromPyObject)]
pub enum Input {
    Bytes(PyBackedBytes),
    /// A size, and a function from an offset and a length to bytes.
    File(u64, Py<PyAny>),
}

impl From<Input> for GivenFile {
    fn from(input: Input) -> Self {
        match input {
            Input::Bytes(bytes) => Self::new(bytes.len() as u64, move |range| {
                Ok(bytes[range.start as usize..range.end as usize].to_vec())
            }),
            Input::File(size, read) => Self::new(size, move |range| call(&read, range)),
        }
    }
}

fn call(read: &Py<PyAny>, range: Range<u64>) -> io::Result<Vec<u8>> {
    let attempt = |py: Python<'_>| -> PyResult<Vec<u8>> {
        let bytes = read.bind(py).call1((range.start, range.end - range.start))?;
        Ok(bytes.extract::<PyBackedBytes>()?.to_vec())
    };
    let outcome = Python::try_attach(|py| attempt(py).map_err(|error| error.to_string()));
    outcome.unwrap_or_else(|| Err("Python is exiting".into())).map_err(io::Error::other)
}
