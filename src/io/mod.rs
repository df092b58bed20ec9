//! Byte ranges from a store or a local file, tied to one version of it.
//!
//! A [`Store`] names the version of a listed file, as a [`StoredFile`]. Caches know the file by
//! that, and a [`Source`] reads it, or fails if it has changed.

mod listing;
mod local;
mod object;
mod source;
mod version;

pub(crate) use listing::{Depth, Listing, target_under};
pub(crate) use local::Stamp;
pub(crate) use source::{MakeReader, Source, Traffic};
pub(crate) use version::{Locality, Store, StoredFile};

/// The cause that a read gives when its file is no longer the version that was asked for.
pub(crate) const CHANGED: &str = "the file changed while it was being read";
