//! A file's struct that has none of the fields that its table now has.
//!
//! Each of the table's fields is then NULL, and the file only tells where the struct itself is.
//! DataFusion refuses to cast between structs that share no name, unless the first is *hollow*: it has
//! no fields at all. So that is how such a struct is shown to it.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields};

use super::schema::{element, with_element};
use crate::variant::is_variant;

/// A file's fields, with every struct hollow that shares no name with its like among the `wanted`.
pub(crate) fn hollowed_fields(own: &Fields, wanted: &Fields) -> Fields {
    let of = |own: &FieldRef| match own.data_type().is_nested().then(|| wanted.find(own.name())) {
        Some(Some((_, wanted))) => hollowed(own, wanted.data_type()),
        _ => Arc::clone(own),
    };
    own.iter().map(of).collect()
}

/// The same for one field, which is to be cast to `wanted`.
pub(super) fn hollowed(field: &FieldRef, wanted: &DataType) -> FieldRef {
    use DataType::{Map, Struct};
    let data_type = match (field.data_type(), wanted) {
        (own, _) if own == wanted || is_variant(field) => return Arc::clone(field),
        (Struct(own), Struct(wanted)) => {
            let shares_a_name = own.iter().any(|own| wanted.find(own.name()).is_some());
            Struct(if shares_a_name { hollowed_fields(own, wanted) } else { Fields::empty() })
        }
        // A map's key and value go by their positions.
        (own @ Map(entry, _), Map(wanted, _))
            if let (Struct(pair), Struct(wanted)) = (entry.data_type(), wanted.data_type())
                && let ([key, value], [_, wanted]) = (&pair[..], &wanted[..]) =>
        {
            let pair = [Arc::clone(key), hollowed(value, wanted.data_type())];
            with_element(own, Arc::new(Field::clone(entry).with_data_type(Struct(pair.into()))))
        }
        (own, _)
            if !matches!(own, Map(..))
                && let Some((inner, wanted)) = element(own).zip(element(wanted)) =>
        {
            with_element(own, hollowed(inner, wanted.data_type()))
        }
        _ => return Arc::clone(field),
    };
    Arc::new(Field::clone(field).with_data_type(data_type))
}
