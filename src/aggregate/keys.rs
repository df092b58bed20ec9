//! A batch's keys, and the numbering of those that are not small integers.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupClustering;

use super::Folding;
use super::hashed::HashedKeys;
use super::runs::Runs;
use crate::Result;
use crate::decode::cpu::Words;
use crate::decode::cpu::simd::widest;
use crate::formula::{Values, to_array};

/// After a batch whose keys do not come in long runs, so many are not searched for any.
const BATCHES_UNSEARCHED: u32 = 32;

/// One key of each of a batch's rows.
#[derive(Clone)]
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

/// Numbers the values of some keys. Equal ones nearly always get the same number.
pub(super) struct Numbering {
    schema: SchemaRef,
    table: Table,
    /// The entries that were seen last, and their numbers.
    entries: Option<(ArrayRef, Vec<u32>)>,
    /// Batches to go until one is searched for runs.
    unsearched: u32,
}

enum Table {
    Ours(HashedKeys),
    /// For keys of any type.
    Stock(Box<dyn GroupValues>),
}

impl Table {
    fn number(&mut self, keys: &[ArrayRef]) -> Result<Vec<u32>> {
        match self {
            Self::Ours(table) => table.number(keys),
            Self::Stock(table) => {
                let mut numbers = Vec::new();
                table.intern(keys, &mut numbers)?;
                Ok(numbers.into_iter().map(|number| number as u32).collect())
            }
        }
    }
}

impl Numbering {
    pub fn try_new(schema: SchemaRef) -> Result<Self> {
        let table = match HashedKeys::new(schema.fields().iter().map(|key| key.data_type())) {
            Some(table) => Table::Ours(table),
            None => Table::Stock(new_group_values(Arc::clone(&schema), &GroupClustering::None)?),
        };
        Ok(Self { schema, table, entries: None, unsearched: 0 })
    }

    /// A numbering of the key at this position alone.
    pub fn of_key(folding: &Folding, key: usize) -> Result<Self> {
        Self::try_new(Arc::new(folding.schema.project(&[key])?))
    }

    pub fn len(&self) -> usize {
        match &self.table {
            Table::Ours(table) => table.len(),
            Table::Stock(table) => table.len(),
        }
    }

    /// Whether every number is known to be some row's. A dictionary's entries get theirs in any case.
    pub fn are_all_used(&self) -> bool {
        self.entries.is_none()
    }

    pub fn bytes(&self) -> usize {
        match &self.table {
            Table::Ours(table) => table.bytes(),
            Table::Stock(table) => table.size(),
        }
    }

    /// The number of each of one key's `entries`.
    pub fn of_entries(&mut self, entries: &ArrayRef) -> Result<&[u32]> {
        if self.entries.as_ref().is_none_or(|(last, _)| !Arc::ptr_eq(last, entries)) {
            let numbers = self.table.number(std::slice::from_ref(entries))?;
            self.entries = Some((Arc::clone(entries), numbers));
        }
        Ok(self.entries.as_ref().map_or(&[], |(_, numbers)| numbers))
    }

    /// The number of each of so many `rows`.
    pub fn number(&mut self, keys: &[Key], rows: usize) -> Result<Vec<u32>> {
        let mut numbers = vec![0; rows];
        self.add_to(keys, 1, &mut numbers)?;
        Ok(numbers)
    }

    /// Adds `stride` times each row's number to its slot. Sums may wrap.
    pub fn add_to(&mut self, keys: &[Key], stride: u32, slots: &mut [u32]) -> Result<()> {
        let add =
            |slot: &mut u32, number: u32| *slot = slot.wrapping_add(number.wrapping_mul(stride));
        if let [Key::Values(Values::Coded(codes, entries))] = keys {
            let numbers = self.of_entries(entries)?;
            if !add_looked_up(numbers, codes, stride, slots) {
                slots
                    .iter_mut()
                    .zip(codes)
                    .for_each(|(slot, &code)| add(slot, numbers[code as usize]));
            }
            return Ok(());
        }
        let types = || self.schema.fields().iter().map(|own| own.data_type());
        let runs = (self.unsearched == 0).then(|| Runs::of(keys, slots.len())).flatten();
        if let Some(runs) = runs.filter(|own| 8 * own.starts.len() <= slots.len()) {
            let arrays = keys.iter().zip(types()).map(|(key, own)| key.at(&runs.starts, own));
            let numbers = self.table.number(&arrays.collect::<Result<Vec<_>>>()?)?;
            slots
                .iter_mut()
                .zip(runs.slots)
                .for_each(|(slot, run)| add(slot, numbers[run as usize]));
            return Ok(());
        }
        self.unsearched = self.unsearched.checked_sub(1).unwrap_or(BATCHES_UNSEARCHED);
        let arrays = keys.iter().zip(types()).map(|(key, own)| key.flat(own));
        let numbers = self.table.number(&arrays.collect::<Result<Vec<_>>>()?)?;
        slots.iter_mut().zip(numbers).for_each(|(slot, number)| add(slot, number));
        Ok(())
    }

    /// For each key, its value for each number.
    pub fn into_values(self) -> Result<Vec<ArrayRef>> {
        match self.table {
            Table::Ours(table) => table.into_values(),
            Table::Stock(mut table) => Ok(table.emit(EmitTo::All)?),
        }
    }
}

/// Does the same as [`Numbering::add_to`] with shifts, if the numbers fit 4 bits each of one word.
fn add_looked_up(numbers: &[u32], codes: &[u32], stride: u32, slots: &mut [u32]) -> bool {
    if numbers.len() > 8 || numbers.iter().any(|&number| number >= 16) {
        return false;
    }
    let packed = numbers.iter().rfold(0, |packed, number| packed << 4 | number);
    widest(
        #[inline(always)]
        |_| {
            for (slot, code) in slots.iter_mut().zip(codes) {
                *slot = slot.wrapping_add((packed >> (code % 8 * 4) & 15).wrapping_mul(stride));
            }
        },
    );
    true
}
