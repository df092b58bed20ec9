//! Follows an input's [way](Access) through a batch of lists or maps.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, DictionaryArray, Scalar, UInt32Array};
use arrow::buffer::{BooleanBuffer, NullBuffer, ScalarBuffer};
use arrow::compute::kernels::cmp::eq;
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, UInt32Type};
use datafusion::common::ScalarValue;

use crate::Result;
use crate::decode::RowMask;
use crate::decode::cpu::test_codes;
use crate::metadata::Access;

/// For each step, the last dictionary that its constant was compared with, and the equal entries.
#[derive(Default)]
pub(crate) struct Compared(Vec<Option<(ArrayRef, RowMask)>>);

/// Where each of a list array's or a map array's entries starts among its elements, and those.
fn elements(array: &ArrayRef) -> (ScalarBuffer<i64>, ArrayRef) {
    let widened = |offsets: &[i32]| offsets.iter().map(|&own| i64::from(own)).collect();
    match array.data_type() {
        DataType::List(_) => {
            (widened(array.as_list::<i32>().offsets()), Arc::clone(array.as_list::<i32>().values()))
        }
        DataType::Map(..) => {
            (widened(array.as_map().offsets()), Arc::new(array.as_map().entries().clone()))
        }
        &DataType::FixedSizeList(_, len) => {
            let offsets = (0..=array.len() as i64).map(|row| row * i64::from(len)).collect();
            (offsets, Arc::clone(array.as_fixed_size_list().values()))
        }
        _ => (
            array.as_list::<i64>().offsets().inner().clone(),
            Arc::clone(array.as_list::<i64>().values()),
        ),
    }
}

/// For each row, its position in the array that the way has reached, unless it has met a NULL.
struct Positions {
    /// That of a NULL is zero.
    all: Vec<u32>,
    valid: Option<NullBuffer>,
}

impl Positions {
    /// Moves each row by `step`, which is given the range of its elements.
    fn step(&mut self, offsets: &[i64], step: impl Fn(Range<usize>) -> Option<usize>) {
        let valid = BooleanBuffer::collect_bool(self.all.len(), |row| {
            let (at, is_valid) =
                (self.all[row] as usize, self.valid.as_ref().is_none_or(|own| own.is_valid(row)));
            let next =
                is_valid.then(|| step(offsets[at] as usize..offsets[at + 1] as usize)).flatten();
            self.all[row] = next.unwrap_or(0) as u32;
            next.is_some()
        });
        self.valid = Some(valid.into());
    }

    fn drop_nulls_of(&mut self, array: &ArrayRef) {
        if let Some(nulls) = array.nulls().filter(|nulls| nulls.null_count() > 0) {
            let own = BooleanBuffer::collect_bool(self.all.len(), |row| {
                nulls.is_valid(self.all[row] as usize)
            });
            self.valid = NullBuffer::union(self.valid.as_ref(), Some(&own.into()));
        }
    }
}

impl Compared {
    /// Which of `values` equal the constant of the step at `position`.
    fn equal(
        &mut self,
        position: usize,
        values: &ArrayRef,
        constant: &ScalarValue,
    ) -> Result<RowMask> {
        let compare = |values: &ArrayRef| -> Result<RowMask> {
            let own_type = values
                .as_any_dictionary_opt()
                .map_or(values.data_type(), |own| own.values().data_type());
            Ok(RowMask::from_selection(&eq(
                values,
                &Scalar::new(cast(&constant.to_array()?, own_type)?),
            )?))
        };
        let Some(coded) =
            values.as_dictionary_opt::<UInt32Type>().filter(|own| own.null_count() == 0)
        else {
            return compare(values);
        };
        self.0.resize(self.0.len().max(position + 1), None);
        let (_, equal) = match self.0[position].take() {
            Some(last) if Arc::ptr_eq(&last.0, coded.values()) => self.0[position].insert(last),
            _ => self.0[position].insert((Arc::clone(coded.values()), compare(coded.values())?)),
        };
        Ok(test_codes(coded.keys().values(), equal))
    }

    /// The value at the end of `way`, for each row of `array`. It is coded if its leaf is, and the
    /// way's own type is not a dictionary.
    pub fn follow(
        &mut self,
        mut array: ArrayRef,
        way: &[Access],
        result: &DataType,
    ) -> Result<ArrayRef> {
        let mut rows = Positions { all: (0..array.len() as u32).collect(), valid: None };
        for (position, access) in way.iter().enumerate() {
            rows.drop_nulls_of(&array);
            if let Access::Field(_) = access {
                array = Arc::clone(array.as_struct().column(0));
                continue;
            }
            if let Access::Variant(reach) = access {
                let own = take(&array, &UInt32Array::new(rows.all.into(), rows.valid), None)?;
                return Ok(reach.get(&own)?);
            }
            let offsets;
            (offsets, array) = elements(&array);
            match access {
                &Access::Element(index) => rows.step(&offsets, |own| {
                    let at = if index < 0 { own.len() as i64 + index } else { index - 1 };
                    usize::try_from(at).ok().filter(|&at| at < own.len()).map(|at| own.start + at)
                }),
                Access::Lookup(key) => {
                    let equal = self.equal(position, array.as_struct().column(0), key)?;
                    rows.step(&offsets, |own| equal.first_in(own));
                    array = Arc::clone(array.as_struct().column(1));
                }
                Access::Has(value) => {
                    let (equal, valid) = (self.equal(position, &array, value)?, rows.valid.clone());
                    rows.step(&offsets, |own| equal.first_in(own));
                    let found = rows.valid.expect("a step sets it").into_inner();
                    return Ok(Arc::new(BooleanArray::new(found, valid)));
                }
                Access::Field(_) | Access::Variant(_) => unreachable!("it has no elements"),
            }
        }
        let Some(coded) =
            array.as_dictionary_opt::<UInt32Type>().filter(|_| array.data_type() != result)
        else {
            return Ok(take(&array, &UInt32Array::new(rows.all.into(), rows.valid), None)?);
        };
        let (codes, null) = (coded.keys().values(), coded.values().len() as u32 - 1);
        let is_valid = |row| rows.valid.as_ref().is_none_or(|own| own.is_valid(row));
        let own = rows
            .all
            .iter()
            .enumerate()
            .map(|(row, &at)| if is_valid(row) { codes[at as usize] } else { null });
        Ok(Arc::new(DictionaryArray::try_new(
            UInt32Array::from_iter_values(own),
            Arc::clone(coded.values()),
        )?))
    }
}
