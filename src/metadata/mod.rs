//! Footers, page indexes and bloom filters: loaded once, and shared.

mod access;
mod bloom;
mod bounds;
mod cache;
mod chunk_entry;
mod describe;
mod footer;
mod head;
mod headers;
mod hollow;
mod index;
mod input;
mod mapping;
mod schema;
mod thrift_footer;
mod tree;
mod zones;

pub(crate) use access::Access;
pub(crate) use cache::MetadataCache;
pub(crate) use chunk_entry::End;
pub use describe::ChunkStatistics;
pub(crate) use describe::table_of;
pub use footer::FileMetadata;
pub(crate) use footer::FooterOptions;
pub(crate) use headers::Learn;
pub(crate) use hollow::hollowed_fields;
pub(crate) use index::IndexKind;
pub(crate) use input::{Input, first_leaves};
pub use mapping::STORED_NAMES_KEY;
pub(crate) use mapping::{has_mapping, mapped};
pub(crate) use schema::{
    Int96, decoded_schema, element, file_schema, leaf_types, widens, wider, with_element,
    with_stored_names, with_string_types,
};
pub(crate) use tree::{Presence, Tree};
pub(crate) use zones::Zones;
