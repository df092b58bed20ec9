//! Finds a table's columns in a file that may have them under other names, as the files of a Delta
//! or an Iceberg table do.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use parquet::arrow::{PARQUET_FIELD_ID_META_KEY, parquet_to_arrow_schema};

use super::FileMetadata;
use super::schema::{element, with_element};
use crate::error::guarded;
use crate::variant::is_stored;
use crate::{Error, Result};

/// The key of a field's metadata that lists, one a line, the names that it has in files. See
/// [`HybridTable::from_files`](crate::HybridTable::from_files).
pub const STORED_NAMES_KEY: &str = "hybrid_scan:stored_names";

fn id_of(field: &Field) -> Option<&String> {
    field.metadata().get(PARQUET_FIELD_ID_META_KEY)
}

/// Whether any of these fields, or of those within them, says how to find it in a file.
pub(crate) fn has_mapping(fields: &Fields) -> bool {
    fn says(field: &FieldRef) -> bool {
        id_of(field).is_some()
            || field.metadata().contains_key(STORED_NAMES_KEY)
            || element(field.data_type()).is_some_and(says)
            || matches!(field.data_type(), DataType::Struct(inner) if has_mapping(inner))
    }
    fields.iter().any(says)
}

/// A file's `stored` schema with the `table`'s names. Fields that the table does not have get names
/// that it cannot have, since a dropped column's name may have been given to a new one.
pub(crate) fn mapped(file: &FileMetadata, stored: &Schema, table: &Fields) -> Result<SchemaRef> {
    // The schema that a writer has recorded need not have the ids.
    let with_ids = guarded(|| parquet_to_arrow_schema(file.head.leaves(), None))
        .map_err(|cause| Error::file(file.name(), cause))?;
    let fields = map_fields(stored.fields(), with_ids.fields(), table);
    Ok(Arc::new(Schema::new_with_metadata(fields, stored.metadata().clone())))
}

fn map_fields(stored: &Fields, with_ids: &Fields, table: &Fields) -> Fields {
    let ids = with_ids.iter().enumerate().filter_map(|(at, own)| Some((id_of(own)?, at)));
    let by_id = HashMap::<_, _>::from_iter(ids);
    let names = || stored.iter().enumerate().map(|(at, own)| (own.name(), at));
    let by_name = HashMap::<_, _>::from_iter(names().map(|(name, at)| (name.as_str(), at)));
    let by_case = HashMap::<_, _>::from_iter(names().map(|(name, at)| (name.to_lowercase(), at)));
    let find = |wanted: &Field| match (id_of(wanted), wanted.metadata().get(STORED_NAMES_KEY)) {
        (Some(id), _) if !by_id.is_empty() => by_id.get(id),
        (_, Some(names)) => names.split('\n').find_map(|name| by_name.get(name)),
        _ => by_name.get(wanted.name().as_str()).or(by_case.get(&wanted.name().to_lowercase())),
    };
    let mut wanted = vec![None; stored.len()];
    for field in table {
        // Of two names that differ only in case, the one that is spelt as in the file has it.
        if let Some(&at) = find(field)
            && (wanted[at].is_none() || stored[at].name() == field.name())
        {
            wanted[at] = Some(field);
        }
    }
    let map = |(at, own): (usize, &FieldRef)| match wanted[at] {
        Some(wanted) => map_field(own, &with_ids[at], wanted).with_name(wanted.name()),
        None => Field::clone(own).with_name(format!("\0{at}")),
    };
    stored.iter().enumerate().map(map).collect()
}

/// It takes the table's metadata too, since DataFusion casts a field whose metadata differs.
fn map_field(own: &Field, with_ids: &Field, wanted: &Field) -> Field {
    let mut metadata = own.metadata().clone();
    metadata.remove(PARQUET_FIELD_ID_META_KEY);
    metadata.extend(wanted.metadata().clone());
    let data_type = map_type([own, with_ids, wanted].map(Field::data_type));
    own.clone().with_metadata(metadata).with_data_type(data_type)
}

fn map_type(types: [&DataType; 3]) -> DataType {
    use DataType::{Map, Struct};
    match (types, types.map(element)) {
        ([Struct(own), Struct(with_ids), Struct(wanted)], _) if !is_stored(types[0]) => {
            Struct(map_fields(own, with_ids, wanted))
        }
        // A map's key and value go by their positions, as a list's element does.
        ([Map(..), ..], [Some(entry), Some(b), Some(c)])
            if let [Struct(own), Struct(b), Struct(c)] =
                [entry, b, c].map(|own| own.data_type())
                && b.len() == own.len()
                && c.len() == own.len() =>
        {
            let pair = own.iter().zip(b).zip(c).map(|((own, b), c)| map_field(own, b, c));
            let entry = Field::clone(entry).with_data_type(Struct(pair.collect()));
            with_element(types[0], Arc::new(entry))
        }
        (_, [Some(own), Some(with_ids), Some(wanted)]) => {
            with_element(types[0], Arc::new(map_field(own, with_ids, wanted)))
        }
        _ => types[0].clone(),
    }
}
