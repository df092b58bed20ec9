//! x

#[doc(hidden)]
pub mod decode;
mod error;

pub use error::{Error, Result};
