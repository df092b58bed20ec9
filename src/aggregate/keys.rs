//! A batch's keys, and the numbering of those that are not small integers.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupClustering;

use crate::Result;
use crate::decode::cpu::Words;
use crate::formula::{Values, to_array};

/// One key of each of a batch's rows.
pub(super) enum Key {
    Words(Words),
    Values(Values),
}

impl Key {
    pub fn flat(&self, data_type: &DataType) -> Result<ArrayRef> {
        match self {
            Self::Words(words) => to_array(words.values(), words.nulls.clone(), data_type),
            Self::Values(values) => values.flat(),
        }
    }

    /// Those of some rows.
    pub fn at(&self, rows: &UInt32Array, data_type: &DataType) -> Result<ArrayRef> {
        match self {
            Self::Words(words) => Self::Words(words.look_up(rows.values())).flat(data_type),
            Self::Values(values) => Ok(take(&values.flat()?, rows, None)?),
        }
    }
}

/// Numbers the distinct values of some keys, by DataFusion's own rules of which are equal.
pub(super) struct Numbering {
    schema: SchemaRef,
    values: Box<dyn GroupValues>,
    /// The entries that were seen last, and their numbers.
    entries: Option<(ArrayRef, Vec<u32>)>,
    scratch: Vec<usize>,
}

impl Numbering {
    pub fn try_new(schema: SchemaRef) -> Result<Self> {
        let values = new_group_values(Arc::clone(&schema), &GroupClustering::None)?;
        Ok(Self { schema, values, entries: None, scratch: Vec::new() })
    }

    pub fn len(&self) -> usize {
        self.values.len()
    }

    pub fn bytes(&self) -> usize {
        self.values.size()
    }

    /// The number of each of one key's `entries`.
    pub fn of_entries(&mut self, entries: &ArrayRef) -> Result<&[u32]> {
        if self.entries.as_ref().is_none_or(|(last, _)| !Arc::ptr_eq(last, entries)) {
            self.values.intern(std::slice::from_ref(entries), &mut self.scratch)?;
            let numbers = self.scratch.iter().map(|&number| number as u32).collect();
            self.entries = Some((Arc::clone(entries), numbers));
        }
        Ok(self.entries.as_ref().map_or(&[], |(_, numbers)| numbers))
    }

    /// Adds `stride` times each row's number to its slot. Sums may wrap.
    pub fn add_to(&mut self, keys: &[Key], stride: u32, slots: &mut [u32]) -> Result<()> {
        let add =
            |slot: &mut u32, number: u32| *slot = slot.wrapping_add(number.wrapping_mul(stride));
        if let [Key::Values(Values::Coded(codes, entries))] = keys {
            let numbers = self.of_entries(entries)?;
            slots.iter_mut().zip(codes).for_each(|(slot, &code)| add(slot, numbers[code as usize]));
            return Ok(());
        }
        let arrays =
            keys.iter().zip(self.schema.fields()).map(|(key, own)| key.flat(own.data_type()));
        self.values.intern(&arrays.collect::<Result<Vec<_>>>()?, &mut self.scratch)?;
        slots.iter_mut().zip(&self.scratch).for_each(|(slot, &number)| add(slot, number as u32));
        Ok(())
    }

    /// For each key, its value for each number.
    pub fn into_values(mut self) -> Result<Vec<ArrayRef>> {
        Ok(self.values.emit(EmitTo::All)?)
    }
}
