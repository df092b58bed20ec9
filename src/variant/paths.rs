//! A path into a variant: what it gives, and which of a stored variant's leaves that needs.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray};
use arrow::compute::{and, is_null, nullif};
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::error::ArrowError;
use parquet_variant::{VariantPath, VariantPathElement};
use parquet_variant_compute::{GetOptions, variant_get};

use super::{as_variant, parts, unshred};
use crate::metadata::{FileMetadata, widens};

/// What `variant_get` is asked.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Reach {
    path: String,
    /// Without one, the result is a variant.
    as_type: Option<DataType>,
}

fn child<'a>(data_type: &'a DataType, name: &str) -> Option<(usize, &'a FieldRef)> {
    if let DataType::Struct(fields) = data_type { fields.find(name) } else { None }
}

impl Reach {
    pub(super) fn try_new(path: &str, as_type: Option<&str>) -> Result<Self, ArrowError> {
        let own = Self { path: path.into(), as_type: as_type.map(str::parse).transpose()? };
        own.steps().map(drop).map(|()| own)
    }

    fn steps(&self) -> Result<VariantPath<'_>, ArrowError> {
        VariantPath::try_from(&*self.path)
    }

    pub fn result_type(&self) -> DataType {
        self.as_type.clone().unwrap_or_else(|| DataType::Struct(parts()))
    }

    pub(super) fn result_field(&self, name: &str) -> Field {
        let field = Field::new(name, self.result_type(), true);
        if self.as_type.is_some() { field } else { as_variant(field) }
    }

    /// The values at the path. One that is missing, or does not convert to the type, is NULL.
    pub fn get(&self, variants: &ArrayRef) -> Result<ArrayRef, ArrowError> {
        // Arrow converts to a list or a struct correctly only from a variant that is not shredded.
        if self.as_type.as_ref().is_some_and(DataType::is_nested) {
            let whole = Self { as_type: None, ..self.clone() }.get(variants)?;
            return variant_get(
                &whole,
                GetOptions::new().with_as_type(Some(Arc::new(self.result_field("")))),
            );
        }
        let as_type = self.as_type.as_ref().map(|_| Arc::new(self.result_field("")));
        let values =
            variant_get(variants, GetOptions::new_with_path(self.steps()?).with_as_type(as_type))?;
        if self.as_type.is_some() {
            return Ok(values);
        }
        // A shredded field that an object lacks has no value of either kind. Unshredding would make
        // that a variant's own null.
        let parts = ["value", "typed_value"].map(|name| values.as_struct().column_by_name(name));
        let mut is_missing = BooleanArray::from(vec![!self.steps()?.is_empty(); values.len()]);
        for part in parts.into_iter().flatten() {
            is_missing = and(&is_missing, &is_null(part)?)?;
        }
        nullif(&unshred(&values)?, &is_missing)
    }

    /// The type of a `stored` variant, with only the fields that the path can lead to.
    pub fn narrowed(&self, stored: &DataType) -> DataType {
        fn narrow(own: &DataType, steps: &[VariantPathElement]) -> DataType {
            let (Some((VariantPathElement::Field { name }, rest)), DataType::Struct(parts)) =
                (steps.split_first(), own)
            else {
                return own.clone();
            };
            let object = child(own, "typed_value")
                .filter(|(_, object)| matches!(object.data_type(), DataType::Struct(_)));
            let with = |field: &Field, data_type| Arc::new(field.clone().with_data_type(data_type));
            // An object's shredded fields are never in its `value`, and its others always are.
            let needed = match object
                .and_then(|(_, object)| Some((object, child(object.data_type(), name)?.1)))
            {
                Some((object, field)) => with(
                    object,
                    DataType::Struct([with(field, narrow(field.data_type(), rest))].into()),
                ),
                None if let Some((_, value)) = child(own, "value") => Arc::clone(value),
                None => return own.clone(),
            };
            DataType::Struct(
                parts
                    .iter()
                    .filter(|own| own.name() == "metadata")
                    .cloned()
                    .chain([needed])
                    .collect(),
            )
        }
        self.steps().map_or_else(|_| stored.clone(), |steps| narrow(stored, &steps))
    }

    /// If a `stored` variant has a leaf of the path's values that converts to the type without loss:
    /// the positions of the fields on the way to it, and to the `value` beside it, which has any others.
    pub fn typed_leaf(&self, stored: &DataType) -> Option<(Vec<usize>, Option<Vec<usize>>)> {
        let (mut positions, mut own) = (Vec::new(), stored);
        for step in self.steps().ok()?.iter() {
            let VariantPathElement::Field { name } = step else {
                return None;
            };
            let (first, object) = child(own, "typed_value")?;
            let (second, field) = child(object.data_type(), name)?;
            positions.extend([first, second]);
            own = field.data_type();
        }
        let ((typed, leaf), wanted) = (child(own, "typed_value")?, self.as_type.as_ref()?);
        let leaf = leaf.data_type();
        let is_lossless = leaf == wanted && !leaf.is_nested()
            || leaf.is_string() && wanted.is_string()
            || leaf.is_signed_integer() && wanted.is_signed_integer() && widens(leaf, wanted);
        let to = |last: usize| [&positions[..], &[last]].concat();
        is_lossless.then(|| (to(typed), child(own, "value").map(|(value, _)| to(value))))
    }
}

/// The leaves named `value` that are NULL in every row of a file, by its statistics.
pub(crate) fn unused_values(file: &FileMetadata) -> Vec<usize> {
    let is_unused = |&leaf: &usize| {
        let is_all_null = |group| {
            file.chunk(group, leaf).statistics.nulls.count() == Some(file.rows(group).into())
        };
        let own = &file.head.leaves().columns()[leaf];
        own.name() == "value"
            && own.max_rep_level() == 0
            && (0..file.num_row_groups()).all(is_all_null)
    };
    (0..file.head.leaves().num_columns()).filter(is_unused).collect()
}
