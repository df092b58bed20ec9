//! Puts decoded leaves together as the structs, lists, maps and dictionaries that they are part of.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, DictionaryArray, FixedSizeListArray, LargeListArray,
    ListArray, MapArray, NullArray, StructArray, UInt32Array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{CastOptions, cast_with_options, take};
use arrow::datatypes::{DataType, Field, FieldRef, UInt32Type};
use arrow::error::ArrowError;

use crate::Result;
use crate::decode::{ColumnReader, Levels, Origin, cast_column};
use crate::metadata::{Presence, Tree, element};

/// Builds one batch of a tree.
pub(super) struct Assembly<'a> {
    /// One for each of the tree's columns.
    pub readers: std::slice::IterMut<'a, Box<dyn ColumnReader>>,
    pub rows: &'a [u32],
    /// The tree's first leaf, for errors to name.
    pub origin: &'a Origin,
}

impl Assembly<'_> {
    fn reader(&mut self) -> &mut dyn ColumnReader {
        &mut **self.readers.next().expect("each column has a reader")
    }

    /// The array, and the levels of its first leaf if that is in a list. A leaf that was asked for in
    /// another form stays so, and what encloses it then has another type than the tree says.
    pub fn build(&mut self, tree: &Tree) -> Result<(ArrayRef, Option<Levels>)> {
        let (rows, origin) = (self.rows, self.origin);
        let (array, levels) = match tree {
            Tree::Leaf(_, column, data_type) => {
                let (values, levels) = match column.list {
                    Some(_) => self
                        .reader()
                        .read_elements(rows)
                        .map(|own| (own.values, Some(own.levels)))?,
                    None => (self.reader().read(rows)?, None),
                };
                let is_asked_for = column.data_type == *data_type;
                (if is_asked_for { Ok(values) } else { converted(values, data_type) }, levels)
            }
            Tree::Struct(fields, presence, children) => {
                let present = matches!(presence, Presence::Column(..))
                    .then(|| self.reader().read(rows))
                    .transpose()?;
                let children =
                    children.iter().map(|child| self.build(child)).collect::<Result<Vec<_>>>()?;
                let (arrays, levels): (Vec<_>, Vec<_>) = children.into_iter().unzip();
                let levels = levels.into_iter().next().flatten();
                let nulls = match (presence, &levels) {
                    (&Presence::Levels(nesting, level), Some(levels)) => {
                        levels.nulls(nesting, level)
                    }
                    _ => present
                        .map(|present| NullBuffer::new(present.as_boolean().values().clone())),
                };
                let fields = fields
                    .iter()
                    .zip(&arrays)
                    .map(|(field, array)| holding(field, array))
                    .collect();
                (StructArray::try_new(fields, arrays, nulls).map(|own| Arc::new(own) as _), levels)
            }
            Tree::List(data_type, [own, inside], element) => {
                let (values, levels) = self.build(element)?;
                let levels = levels.expect("a leaf in a list has levels");
                let offsets = levels.offsets(*own, *inside).map_err(|fault| origin.error(fault))?;
                let nulls = levels.nulls(*own, inside.element_level - 1);
                (list(data_type, offsets, values, nulls), Some(levels))
            }
        };
        Ok((array.map_err(|error| origin.error(error))?, levels))
    }
}

/// The field, or one like it that has the type of `array`.
fn holding(field: &FieldRef, array: &ArrayRef) -> FieldRef {
    match field.data_type() == array.data_type() {
        true => Arc::clone(field),
        false => Arc::new(Field::new(field.name(), array.data_type().clone(), true)),
    }
}

fn list(
    data_type: &DataType,
    offsets: Vec<u32>,
    values: ArrayRef,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef, ArrowError> {
    let declared = element(data_type).expect("it is a kind of list");
    let (field, total) = (holding(declared, &values), offsets[offsets.len() - 1] as usize);
    if total != values.len() {
        return Err(ArrowError::ParquetError("the leaves of a list have different lengths".into()));
    }
    let short = |offsets: Vec<u32>| match i32::try_from(total) {
        Ok(_) => Ok(OffsetBuffer::<i32>::new(offsets.into_iter().map(|own| own as i32).collect())),
        Err(_) => Err(ArrowError::OffsetOverflowError(total)),
    };
    Ok(match data_type {
        _ if field != *declared => {
            Arc::new(ListArray::try_new(field, short(offsets)?, values, nulls)?)
        }
        DataType::List(_) => Arc::new(ListArray::try_new(field, short(offsets)?, values, nulls)?),
        DataType::Map(_, is_sorted) => Arc::new(MapArray::try_new(
            field,
            short(offsets)?,
            values.as_struct().clone(),
            nulls,
            *is_sorted,
        )?),
        &DataType::FixedSizeList(_, len) => {
            let rows = offsets.len() - 1;
            let values = padded(&offsets, len as u32, values, nulls.as_ref())?;
            Arc::new(FixedSizeListArray::try_new_with_length(field, len, values, nulls, rows)?)
        }
        _ => {
            let offsets = OffsetBuffer::new(offsets.into_iter().map(i64::from).collect());
            cast_column(
                &(Arc::new(LargeListArray::try_new(field, offsets, values, nulls)?) as _),
                data_type,
            )?
        }
    })
}

/// The `values` of lists that each have `len`, with so many NULLs for each list that is NULL.
fn padded(
    offsets: &[u32],
    len: u32,
    values: ArrayRef,
    nulls: Option<&NullBuffer>,
) -> Result<ArrayRef, ArrowError> {
    let is_valid = |row| nulls.is_none_or(|nulls| nulls.is_valid(row));
    let lens = || offsets.windows(2).map(|ends| ends[1] - ends[0]).enumerate();
    if let Some((_, own)) = lens().find(|&(row, own)| own != len && is_valid(row)) {
        return Err(ArrowError::ParquetError(format!(
            "a list has {own} elements, and its type says {len}"
        )));
    }
    if nulls.is_none() {
        return Ok(values);
    }
    let positions =
        lens().flat_map(|(row, own)| (0..len).map(move |at| (own > 0).then(|| offsets[row] + at)));
    take(&values, &UInt32Array::from_iter(positions), None)
}

/// A leaf's values as a type that no decoder makes.
fn converted(values: ArrayRef, data_type: &DataType) -> Result<ArrayRef, ArrowError> {
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    let (keys, entries): (UInt32Array, ArrayRef) =
        match (data_type, values.as_dictionary_opt::<UInt32Type>()) {
            (DataType::Null, _) => return Ok(Arc::new(NullArray::new(values.len()))),
            (DataType::Dictionary(..), Some(coded)) => {
                let (codes, null) = (coded.keys().values(), coded.values().len() - 1);
                let has_nulls =
                    codes.iter().fold(0, |highest, &code| code.max(highest)) as usize == null;
                let valid = has_nulls.then(|| {
                    NullBuffer::from_iter(codes.iter().map(|&code| code as usize != null))
                });
                let keys = UInt32Array::new(codes.clone(), valid)
                    .unary(|code| if code as usize == null { 0 } else { code });
                (keys, coded.values().slice(0, null))
            }
            (DataType::Dictionary(..), None) if let Some(truths) = values.as_boolean_opt() => {
                let keys = UInt32Array::new(
                    truths.values().iter().map(u32::from).collect(),
                    truths.nulls().cloned(),
                );
                (keys, Arc::new(BooleanArray::from(vec![false, true])))
            }
            _ => return cast_with_options(&values, data_type, &strict),
        };
    let coded: ArrayRef = Arc::new(DictionaryArray::try_new(keys, entries)?);
    // A row group's dictionary can have more entries than the keys can number, and a batch use few.
    cast_with_options(&coded, data_type, &strict).or_else(|_| {
        let coded = coded.as_dictionary::<UInt32Type>();
        cast_with_options(&take(coded.values(), coded.keys(), None)?, data_type, &strict)
    })
}
