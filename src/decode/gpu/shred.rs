//! Takes an Arrow array apart into the levels and entries of one leaf, a level at a time. It is the
//! plain reference that the decoders' [`Elements`] are checked against.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::DataType;

use crate::Result;
use crate::decode::{Elements, Levels, Nesting, RowMask};

/// One level, as far down the fields as the walk has come.
#[derive(Clone, Copy)]
struct Level {
    repetition: u8,
    definition: u8,
    /// Its row in the current field's array, until it meets a null or an empty list.
    row: Option<usize>,
}

impl Level {
    /// The level once it has passed a field that could have ended it.
    fn passed(self, row: usize) -> Self {
        Self { definition: self.definition + 1, row: Some(row), ..self }
    }

    /// What it becomes in a list with these `offsets`, which is the `depth`th on the way.
    fn in_list(self, offsets: &[i32], depth: u8) -> Vec<Self> {
        let rows = self.row.map_or(0..0, |row| offsets[row] as usize..offsets[row + 1] as usize);
        if rows.is_empty() {
            return vec![Self { row: None, ..self }];
        }
        let later = rows.clone().skip(1).map(|row| Self { repetition: depth, ..self.passed(row) });
        [self.passed(rows.start)].into_iter().chain(later).collect()
    }
}

/// How many leaves a type has.
fn leaves(data_type: &DataType) -> usize {
    match data_type {
        DataType::List(field) | DataType::Map(field, _) => leaves(field.data_type()),
        DataType::Struct(fields) => fields.iter().map(|field| leaves(field.data_type())).sum(),
        _ => 1,
    }
}

/// Where the `leaf`th leaf of `data` is, and its elements in `rows`. The column is nullable if
/// `data` has a validity bitmap.
pub fn shred(data: &ArrayRef, mut leaf: usize, rows: &RowMask) -> Result<(Nesting, Elements)> {
    let start = |row| Level { repetition: 0, definition: 0, row: Some(row) };
    let mut levels: Vec<_> = rows.iter().map(start).collect();
    let (mut array, mut nullable) = (data.clone(), data.nulls().is_some());
    let (mut nesting, mut max_level) = (Nesting::default(), 0);
    loop {
        if nullable {
            max_level += 1;
            for level in &mut levels {
                let row = level.row.filter(|&row| array.is_valid(row));
                *level = row.map_or(Level { row: None, ..*level }, |row| level.passed(row));
            }
        }
        let (field, offsets, child) = match array.data_type() {
            DataType::List(field) => {
                let list = array.as_list::<i32>();
                (field, Some(list.value_offsets()), list.values().clone())
            }
            DataType::Map(field, _) => {
                let map = array.as_map();
                (field, Some(map.value_offsets()), Arc::new(map.entries().clone()) as ArrayRef)
            }
            DataType::Struct(fields) => {
                let mut index = 0;
                while let Some(rest) = leaf.checked_sub(leaves(fields[index].data_type())) {
                    (leaf, index) = (rest, index + 1);
                }
                (&fields[index], None, array.as_struct().column(index).clone())
            }
            _ => break,
        };
        if let Some(offsets) = offsets {
            max_level += 1;
            nesting = Nesting { depth: nesting.depth + 1, element_level: max_level };
            levels = levels.iter().flat_map(|own| own.in_list(offsets, nesting.depth)).collect();
        }
        (nullable, array) = (field.is_nullable(), child);
    }
    let planes = |count: u8, of: fn(&Level) -> u8| {
        let above = |limit| levels.iter().map(|level| of(level) > limit).collect();
        (0..count).map(|limit| RowMask::from_bitmap(&above(limit))).collect()
    };
    let entries = levels.iter().filter(|level| level.definition >= nesting.element_level);
    let rows: UInt32Array = entries.map(|level| level.row.map(|row| row as u32)).collect();
    let levels = Levels {
        continues: planes(nesting.depth, |level| level.repetition),
        defined: planes(max_level, |level| level.definition),
    };
    Ok((nesting, Elements { levels, values: take(&array, &rows, None)? }))
}
