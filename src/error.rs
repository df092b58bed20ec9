//! The crate's error type.

use std::ops::Range;

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a scan failed. In SQL it arrives as [`DataFusionError::External`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file is not Parquet, is truncated, or has a damaged footer.
    #[error("{file}: {cause}")]
    File {
        /// The file's path.
        file: String,
        /// What is wrong with it.
        cause: String,
    },
    /// A column chunk is damaged, or exceeds a documented limit.
    #[error("{file}: row group {row_group}, column {column}: {cause}")]
    Chunk {
        /// The file's path.
        file: String,
        /// The row group's position in the file.
        row_group: usize,
        /// The column's dotted path.
        column: String,
        /// What is wrong with it.
        cause: String,
    },
    /// The store could not deliver the file, or the file changed during the scan.
    #[error("{file}: {source}")]
    Store {
        /// The file's path.
        file: String,
        /// The store's own error.
        source: Box<dyn std::error::Error + Send + Sync>,
    },
    /// There is no usable GPU, or it failed.
    #[error("GPU: {0}")]
    Device(String),
    /// The caller's buffers lack bytes that the step needs.
    #[error("{file}: no buffer holds bytes {range:?}")]
    MissingBytes {
        /// The file's path.
        file: String,
        /// The bytes that were needed.
        range: Range<u64>,
    },
    /// A buffer or a mask is not as long as what it stands for.
    #[error("{what} has length {actual}, expected {expected}")]
    Length {
        /// Which argument.
        what: &'static str,
        /// The length that it must have.
        expected: u64,
        /// The length that it has.
        actual: u64,
    },
    /// An index names a row or row group that does not exist.
    #[error("{what} {index} is out of range: there are {len}")]
    OutOfRange {
        /// What is being counted.
        what: &'static str,
        /// The index given.
        index: u64,
        /// How many there are.
        len: u64,
    },
    /// Any other argument that cannot be honoured.
    #[error("{0}")]
    InvalidArgument(String),
    /// An expression could not be planned or evaluated, or the memory pool is exhausted.
    #[error(transparent)]
    DataFusion(#[from] DataFusionError),
}

impl Error {
    pub(crate) fn file(file: &str, cause: impl ToString) -> Self {
        Self::File { file: file.to_owned(), cause: cause.to_string() }
    }

    pub(crate) fn store(
        file: &str,
        source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        Self::Store { file: file.to_owned(), source: source.into() }
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::DataFusion(error.into())
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        match error {
            Error::DataFusion(error) => error,
            other => Self::External(Box::new(other)),
        }
    }
}

impl From<Error> for ArrowError {
    fn from(error: Error) -> Self {
        Self::ExternalError(Box::new(error))
    }
}

/// Runs arrow-rs code that can panic on damaged input, and gives either failure as text.
pub(crate) fn guarded<T, E: ToString>(run: impl FnOnce() -> Result<T, E>) -> Result<T, String> {
    match std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)) {
        Ok(result) => result.map_err(|error| error.to_string()),
        Err(panic) => {
            let message = (panic.downcast_ref::<String>().map(String::as_str))
                .or_else(|| panic.downcast_ref::<&str>().copied());
            Err(format!("damaged data: {}", message.unwrap_or("unreadable")))
        }
    }
}
