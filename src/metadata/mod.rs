//! Footers, page indexes and bloom filters: loaded once, and shared.

mod bloom;
mod cache;
mod describe;
mod footer;
mod headers;
mod index;
mod input;
mod schema;
mod zones;

pub(crate) use cache::MetadataCache;
pub use describe::ChunkStatistics;
pub(crate) use describe::table_of;
pub use footer::FileMetadata;
pub(crate) use footer::FooterOptions;
pub(crate) use headers::Learn;
pub(crate) use index::IndexKind;
pub(crate) use input::{Input, Tree, first_leaves};
pub(crate) use schema::{
    Int96, decoded_schema, file_schema, leaf_types, merge_schemas, widens, with_string_types,
};
pub(crate) use zones::Zones;
