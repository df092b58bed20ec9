//! Variant columns. The `parquet-variant` crates do all the work on their values.
//!
//! Each file may *shred* a variant in its own way, into typed leaves for some of its fields. A table
//! has the one type that has none, so its files agree. A file's own form is its *stored* variant.

mod functions;
mod paths;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, StructArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use arrow::error::ArrowError;
use parquet::basic::LogicalType;
use parquet::schema::types::{SchemaDescriptor, Type};
use parquet_variant::VariantType;
use parquet_variant_compute::{VariantArray, unshred_variant};

pub(crate) use functions::{VariantGet, add_functions};
pub(crate) use paths::{Reach, unused_values};

use crate::metadata::{element, with_element};

/// The key in the metadata of a stored variant's `metadata` field, by which its type alone is known.
const STORED: &str = "hybrid_scan.stored_variant";

pub(crate) fn is_stored(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Struct(fields) if fields.iter().any(|own| own.metadata().contains_key(STORED)))
}

pub(crate) fn is_variant(field: &Field) -> bool {
    field.has_valid_extension_type::<VariantType>()
}

/// The fields of a table's variant.
fn parts() -> Fields {
    ["metadata", "value"]
        .into_iter()
        .map(|name| Field::new(name, DataType::BinaryView, false))
        .collect()
}

/// The same field, as a table's variant.
pub(crate) fn as_variant(field: Field) -> Field {
    field.with_data_type(DataType::Struct(parts())).with_extension_type(VariantType)
}

fn any_field(data_type: &DataType, test: &impl Fn(&Field) -> bool) -> bool {
    let check = |field: &FieldRef| test(field) || any_field(field.data_type(), test);
    match data_type {
        DataType::Struct(fields) => fields.iter().any(check),
        other => element(other).is_some_and(check),
    }
}

/// Whether a type is a stored variant, or has one in it.
fn has_stored(data_type: &DataType) -> bool {
    any_field(data_type, &|field| field.metadata().contains_key(STORED))
}

/// The first leaf of each group that a file calls a variant.
pub(crate) fn first_leaves(parquet: &SchemaDescriptor) -> HashSet<usize> {
    fn walk(node: &Type, next: &mut usize, found: &mut HashSet<usize>) {
        if node.is_primitive() {
            return *next += 1;
        }
        if matches!(node.get_basic_info().logical_type_ref(), Some(LogicalType::Variant { .. })) {
            found.insert(*next);
        }
        node.get_fields().iter().for_each(|child| walk(child, next, found));
    }
    let mut found = HashSet::new();
    walk(parquet.root_schema(), &mut 0, &mut found);
    found
}

/// A file's schema with its variants marked as stored ones, if it has any. They start at the leaves
/// `firsts`, or have Arrow's extension type. A column that the `table` has in a shredded form is left.
pub(crate) fn marked(
    schema: &Schema,
    firsts: &HashSet<usize>,
    table: Option<&Schema>,
) -> Option<Schema> {
    fn mark(
        field: &FieldRef,
        next: &mut usize,
        firsts: &HashSet<usize>,
        is_inside: bool,
    ) -> FieldRef {
        let is_annotated = firsts.contains(next) || is_variant(field);
        let data_type =
            match field.data_type() {
                DataType::Struct(fields) => {
                    let mut child =
                        |own: &FieldRef| match mark(own, next, firsts, is_inside || is_annotated) {
                            own if is_annotated
                                && own.name() == "metadata"
                                && !own.data_type().is_nested() =>
                            {
                                Arc::new(Field::clone(&own).with_metadata(HashMap::from([(
                                    STORED.to_owned(),
                                    String::new(),
                                )])))
                            }
                            own => own,
                        };
                    DataType::Struct(fields.iter().map(&mut child).collect())
                }
                other if let Some(inner) = element(other) => {
                    with_element(other, mark(inner, next, firsts, is_inside))
                }
                // A writer may note that a part was a dictionary, which no shredded value can be.
                DataType::Dictionary(_, values) if is_inside => {
                    *next += 1;
                    DataType::clone(values)
                }
                _ => {
                    *next += 1;
                    return Arc::clone(field);
                }
            };
        Arc::new(Field::clone(field).with_data_type(data_type))
    }
    let has_extension =
        |field: &FieldRef| is_variant(field) || any_field(field.data_type(), &is_variant);
    (!firsts.is_empty() || schema.fields().iter().any(has_extension)).then_some(())?;
    let mut next = 0;
    let column = |own: &FieldRef| {
        let (marked, in_table) = (
            mark(own, &mut next, firsts, false),
            table.and_then(|all| all.fields().find(own.name())),
        );
        let is_shredded = |(_, own): (usize, &FieldRef)| {
            any_field(own.data_type(), &|own| own.name() == "typed_value")
        };
        if in_table.is_some_and(is_shredded) { Arc::clone(own) } else { marked }
    };
    Some(Schema::new_with_metadata(
        Fields::from_iter(schema.fields().iter().map(column)),
        schema.metadata().clone(),
    ))
}

/// A field with its stored variants as a table has them.
pub(crate) fn unshredded(field: &FieldRef) -> FieldRef {
    let data_type = match field.data_type() {
        own if !has_stored(own) => return Arc::clone(field),
        own if is_stored(own) => return Arc::new(as_variant(Field::clone(field))),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(unshredded).collect()),
        own => {
            with_element(own, unshredded(element(own).expect("only nested types hold variants")))
        }
    };
    Arc::new(Field::clone(field).with_data_type(data_type))
}

pub(crate) fn unshredded_schema(schema: &Arc<Schema>) -> Arc<Schema> {
    if !schema.fields().iter().any(|field| has_stored(field.data_type())) {
        return Arc::clone(schema);
    }
    Arc::new(Schema::new_with_metadata(
        Fields::from_iter(schema.fields().iter().map(unshredded)),
        schema.metadata().clone(),
    ))
}

/// One variant array, with the type that a table has.
pub(crate) fn unshred(array: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let plain = unshred_variant(&VariantArray::try_new(array)?)?;
    let columns =
        [plain.metadata_column(), plain.value_column()].map(|own| cast(own, &DataType::BinaryView));
    let columns = columns.into_iter().collect::<Result<_, _>>()?;
    Ok(Arc::new(StructArray::try_new(parts(), columns, plain.nulls().cloned())?))
}
