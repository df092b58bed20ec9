//! The library's decoders, compiled here without DataFusion, and the targets that drive them.

#![allow(dead_code, unused_imports, reason = "the targets use only part of the decoders")]

// The library's error type wraps `datafusion::error::DataFusionError`, for which `error` stands in.
extern crate self as datafusion;

#[path = "../../src/decode/mod.rs"]
mod decode;
#[path = "../../src/error.rs"]
mod library_error;
#[cfg(feature = "scan")]
pub mod scan;
pub mod targets;

use error::{Error, Result};

mod error {
    pub(crate) use crate::library_error::*;

    #[derive(Debug, thiserror::Error)]
    pub enum DataFusionError {
        #[error(transparent)]
        Arrow(#[from] arrow::error::ArrowError),
        #[error(transparent)]
        External(Box<dyn std::error::Error + Send + Sync>),
    }
}
