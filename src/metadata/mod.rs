//! Footers, page indexes and bloom filters: loaded once, and shared.

mod cache;
mod footer;
mod index;
mod input;
mod schema;
mod source;
mod zones;

pub(crate) use cache::MetadataCache;
pub use footer::FileMetadata;
pub(crate) use footer::FooterOptions;
pub(crate) use input::{Input, Tree, first_leaves};
pub(crate) use schema::{Int96, element, file_schema, merge_schemas, widens};
pub(crate) use source::{Source, Traffic};
pub(crate) use zones::Zones;
