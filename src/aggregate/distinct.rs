//! The states of `count(DISTINCT x)`: for each slot, a list of its values.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, ListArray, UInt32Array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{and, filter, is_not_null, take};
use arrow::datatypes::{DataType, FieldRef, UInt32Type};

use super::hashed::HashedKeys;
use super::spec::Aggregate;
use crate::Result;

/// A list may have a value twice, since the final aggregate puts them all in a set.
pub(super) struct DistinctValues {
    /// Of a slot and a value.
    pairs: HashedKeys,
    element: FieldRef,
    slots: usize,
}

impl DistinctValues {
    /// `None` for any other aggregate, and for floats, which DataFusion does not compare by their bits.
    pub fn new(aggregate: &Aggregate) -> Option<Self> {
        let states =
            aggregate.function.state_fields().ok().filter(|_| aggregate.counts_distinct())?;
        let [DataType::List(element)] =
            Vec::from_iter(states.iter().map(|own| own.data_type()))[..]
        else {
            return None;
        };
        let data_type = aggregate
            .argument_type
            .as_ref()
            .filter(|own| *own == element.data_type() && !own.is_floating())?;
        let pairs = HashedKeys::new([&DataType::UInt32, data_type].into_iter())?;
        Some(Self { pairs, element: Arc::clone(element), slots: 0 })
    }

    /// Adds the `passing` rows, to a table of `len` slots.
    pub fn add(
        &mut self,
        slots: Vec<u32>,
        values: &ArrayRef,
        passing: Option<&BooleanArray>,
        len: usize,
    ) -> Result<()> {
        self.slots = len;
        let mut pair = [Arc::new(UInt32Array::from(slots)) as ArrayRef, Arc::clone(values)];
        if passing.is_some() || values.null_count() > 0 {
            let counted = is_not_null(values)?;
            let counted = passing.map_or(Ok(counted.clone()), |passing| and(&counted, passing))?;
            pair = [filter(&pair[0], &counted)?, filter(&pair[1], &counted)?];
        }
        self.pairs.number(&pair).map(drop)
    }

    pub fn bytes(&self) -> usize {
        self.pairs.bytes()
    }

    pub fn into_lists(self) -> Result<ArrayRef> {
        let columns = self.pairs.into_values()?;
        let slots = columns[0].as_primitive::<UInt32Type>().values();
        let mut lens = vec![0; self.slots];
        slots.iter().for_each(|&slot| lens[slot as usize] += 1);
        let offsets = OffsetBuffer::<i32>::from_lengths(lens);
        let (mut next, mut order) = (offsets.to_vec(), vec![0; slots.len()]);
        for (pair, &slot) in (0..).zip(slots) {
            order[next[slot as usize] as usize] = pair;
            next[slot as usize] += 1;
        }
        let values = take(&columns[1], &UInt32Array::from(order), None)?;
        Ok(Arc::new(ListArray::try_new(self.element, offsets, values, None)?))
    }
}
