//! Rust errors as the exceptions of `hybrid_scan.errors`.

use std::error::Error as StdError;
use std::io::ErrorKind;

use datafusion::common::{DataFusionError, SchemaError};
use datafusion_hybrid_scan::{Error, object_store, redact};
use pyo3::prelude::*;

/// The exception for an error, or `None` where only its cause can tell.
fn class_of(error: &(dyn StdError + 'static)) -> Option<&'static str> {
    if let Some(error) = error.downcast_ref::<Error>() {
        return match error {
            Error::File { .. } | Error::Chunk { .. } => Some("InvalidFileError"),
            Error::Store { .. } => Some("StorageError"),
            Error::Device(_) => Some("DeviceError"),
            Error::OutOfRange { .. } => Some("RowIndexError"),
            Error::DataFusion(error) => class_of(error),
            _ => Some("QueryError"),
        };
    }
    if let Some(error) = error.downcast_ref::<object_store::Error>() {
        return Some(match error {
            object_store::Error::NotFound { .. } => "MissingFileError",
            object_store::Error::PermissionDenied { .. }
            | object_store::Error::Unauthenticated { .. } => "AccessDeniedError",
            _ => "StorageError",
        });
    }
    if let Some(error) = error.downcast_ref::<std::io::Error>() {
        return Some(match error.kind() {
            ErrorKind::NotFound => "MissingFileError",
            ErrorKind::PermissionDenied => "AccessDeniedError",
            _ => "StorageError",
        });
    }
    match error.downcast_ref::<DataFusionError>()?.find_root() {
        DataFusionError::Plan(text) if text.starts_with("no Parquet ") => Some("MissingFileError"),
        DataFusionError::SchemaError(error, _)
            if matches!(**error, SchemaError::FieldNotFound { .. }) =>
        {
            Some("MissingColumnError")
        }
        DataFusionError::ResourcesExhausted(_) => Some("MemoryLimitError"),
        DataFusionError::Internal(_) | DataFusionError::ExecutionJoin(_) => Some("HybridScanError"),
        _ => Some("QueryError"),
    }
}

/// The text of an error, without the secrets that a URL may hold.
pub fn message(error: &DataFusionError) -> String {
    let text = match error {
        DataFusionError::External(cause) => cause.to_string(),
        other => other.strip_backtrace(),
    };
    // The C stream interface ends a message at its first NUL.
    redact(&text).replace('\0', "\\0")
}

/// The innermost cause that is recognized decides the class.
pub fn to_python(py: Python<'_>, error: &DataFusionError) -> PyErr {
    let causes = std::iter::successors(Some(error as &dyn StdError), |&error| error.source());
    let class = causes.filter_map(class_of).last().unwrap_or("HybridScanError");
    let exception = py
        .import("hybrid_scan.errors")
        .and_then(|errors| errors.call_method1(class, (message(error),)));
    exception.map_or_else(|failure| failure, PyErr::from_value)
}

/// Turns a failure into its exception.
pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T, E: Into<DataFusionError>> OrRaise<T> for Result<T, E> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| to_python(py, &error.into()))
    }
}
