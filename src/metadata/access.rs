//! The way from a list, a map or a variant to one value for each of its rows.
//!
//! An input with such a way reads only the leaves on it, and compares constants with dictionaries.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::ScalarValue;

use super::schema::{element, with_element};
use super::tree::Tree;
use crate::decode::{Column, Form};
use crate::variant::{Reach, is_stored};

/// One step of the way. A step from NULL gives NULL.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    /// The field of this name. Its struct is read with no other.
    Field(String),
    /// `list[index]`, which counts from 1, or from -1 at the end. There may be none.
    Element(i64),
    /// `map[key]`: the value of the first such key, if there is one.
    Lookup(ScalarValue),
    /// `array_has(list, value)`.
    Has(ScalarValue),
    /// `variant_get(variant, ...)`, from a stored variant.
    Variant(Reach),
}

impl Access {
    /// The type of its result, if it can start from `from`.
    pub fn result(&self, from: &DataType) -> Option<DataType> {
        // DataFusion does not compare floats by their bits.
        let is_comparable = |own: &DataType, constant: &ScalarValue| {
            let (own, other) = (
                if let DataType::Dictionary(_, values) = own { values } else { own },
                constant.data_type(),
            );
            !constant.is_null()
                && (own.is_string() && other.is_string()
                    || *own == other && !own.is_floating() && !own.is_nested())
        };
        match (self, from, element(from).map(|own| own.data_type())) {
            (Self::Variant(reach), ..) => is_stored(from).then(|| reach.result_type()),
            _ if is_stored(from) => None,
            (Self::Field(name), DataType::Struct(fields), _) => {
                Some(fields.find(name)?.1.data_type().clone())
            }
            (Self::Lookup(key), DataType::Map(..), Some(DataType::Struct(pair))) => {
                is_comparable(pair[0].data_type(), key).then(|| pair[1].data_type().clone())
            }
            (_, DataType::Map(..) | DataType::ListView(_) | DataType::LargeListView(_), _) => None,
            (Self::Element(_), _, inner) => inner.cloned(),
            (Self::Has(value), _, inner) => {
                is_comparable(inner?, value).then_some(DataType::Boolean)
            }
            _ => None,
        }
    }
}

/// A type with only those fields of its structs that `way` goes through.
pub(super) fn narrowed(data_type: &DataType, way: &[Access]) -> DataType {
    let with_way = |field: &Field, way| {
        Arc::new(field.clone().with_data_type(narrowed(field.data_type(), way)))
    };
    match (way.split_first(), data_type, element(data_type)) {
        (Some((Access::Field(name), rest)), DataType::Struct(fields), _) => DataType::Struct(
            fields.find(name).map(|(_, field)| with_way(field, rest)).into_iter().collect(),
        ),
        (Some((Access::Variant(reach), _)), ..) => reach.narrowed(data_type),
        (Some((Access::Element(_), rest)), _, Some(inner)) => {
            with_element(data_type, with_way(inner, rest))
        }
        (Some((Access::Lookup(_), rest)), _, Some(inner))
            if let DataType::Struct(pair) = inner.data_type() =>
        {
            let pair = DataType::Struct([Arc::clone(&pair[0]), with_way(&pair[1], rest)].into());
            with_element(data_type, Arc::new(Field::clone(inner).with_data_type(pair)))
        }
        _ => data_type.clone(),
    }
}

/// Has the leaves that `way` compares, and a string that it ends at, read as codes.
pub(super) fn ask_for_codes(tree: &mut Tree, way: &[Access]) {
    match (way.split_first(), tree) {
        (None, Tree::Leaf(_, column, data_type)) if data_type.is_string() => {
            code(column, data_type)
        }
        (Some((Access::Field(_), rest)), Tree::Struct(.., children)) => {
            ask_for_codes(&mut children[0], rest)
        }
        (Some((Access::Element(_), rest)), Tree::List(.., element)) => ask_for_codes(element, rest),
        (Some((Access::Has(_), _)), Tree::List(.., element)) => code_leaf(element),
        (Some((Access::Lookup(_), rest)), Tree::List(.., pair)) => {
            if let Tree::Struct(.., pair) = &mut **pair {
                code_leaf(&mut pair[0]);
                ask_for_codes(&mut pair[1], rest);
            }
        }
        _ => {}
    }
}

fn code_leaf(tree: &mut Tree) {
    if let Tree::Leaf(_, column, data_type) = tree {
        code(column, data_type);
    }
}

fn code(column: &mut Arc<Column>, data_type: &DataType) {
    if column.data_type == *data_type {
        Arc::make_mut(column).form = Form::Coded;
    }
}
