//! The states of the aggregates and the values that no measure covers. Most come from DataFusion's
//! own accumulators.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, UInt32Array};
use arrow::compute::{filter, take};
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};
use datafusion::physical_expr::GroupsAccumulatorAdapter;

use super::Folding;
use super::distinct::DistinctValues;
use super::spec::Aggregate;
use crate::Result;
use crate::decode::cpu::Slots;

/// The most pairs of a slot and a code that are remembered.
const MOST_PAIRS: usize = 1 << 24;

/// The arguments of one aggregate for a batch's rows.
pub(super) struct Arguments {
    pub arrays: Vec<ArrayRef>,
    pub passing: Option<BooleanArray>,
}

enum States {
    OneGroup(Box<dyn Accumulator>),
    Groups(Box<dyn GroupsAccumulator>),
    Distinct(DistinctValues),
    /// Those of rows that are each a group.
    Converted(Vec<ArrayRef>),
}

/// One aggregate's states, for all the slots of a table.
pub(super) struct Stock {
    states: States,
    /// The last entries of a coded argument, and a bit for each slot and code that has been added.
    added: Option<(ArrayRef, Vec<u64>)>,
}

fn groups_accumulator(aggregate: &Aggregate) -> Result<Box<dyn GroupsAccumulator>> {
    let function = Arc::clone(&aggregate.function);
    Ok(match function.groups_accumulator_supported() {
        true => function.create_groups_accumulator()?,
        false => Box::new(GroupsAccumulatorAdapter::new(move || function.create_accumulator())),
    })
}

impl Stock {
    pub fn try_new(aggregate: &Aggregate, folding: &Folding) -> Result<Self> {
        let states = match folding.keys {
            _ if let Some(values) = DistinctValues::new(aggregate) => States::Distinct(values),
            0 => States::OneGroup(aggregate.function.create_accumulator()?),
            _ => States::Groups(groups_accumulator(aggregate)?),
        };
        Ok(Self { states, added: None })
    }

    /// The states of a batch's rows, each by itself.
    pub fn converted(aggregate: &Aggregate, own: &Arguments) -> Result<Self> {
        let states =
            groups_accumulator(aggregate)?.convert_to_state(&own.arrays, own.passing.as_ref())?;
        Ok(Self { states: States::Converted(states), added: None })
    }

    /// `len` is how many slots the table has.
    pub fn add(&mut self, own: Arguments, slots: Slots, len: usize) -> Result<()> {
        match (&mut self.states, slots, &own.passing) {
            (States::Distinct(values), _, passing) => {
                let slots = match slots {
                    Slots::First(rows) => vec![0; rows],
                    Slots::Each(slots) => slots.to_vec(),
                };
                values.add(slots, &own.arrays[0], passing.as_ref(), len)?
            }
            (States::OneGroup(state), _, None) => state.update_batch(&own.arrays)?,
            (States::OneGroup(state), _, Some(passing)) => {
                let arrays = own.arrays.iter().map(|array| filter(array, passing));
                state.update_batch(&arrays.collect::<Result<Vec<_>, _>>()?)?
            }
            (States::Groups(states), Slots::Each(slots), passing) => {
                let slots = Vec::from_iter(slots.iter().map(|&slot| slot as usize));
                states.update_batch(&own.arrays, &slots, passing.as_ref(), len)?
            }
            _ => unreachable!("rows have slots of their own if there are keys"),
        }
        Ok(())
    }

    /// The same for an aggregate that [ignores repeats](Aggregate::ignores_repeats), and whose
    /// argument has `codes`. Each slot is given each of the `entries` once.
    pub fn add_coded(
        &mut self,
        codes: &[u32],
        entries: &ArrayRef,
        slots: Slots,
        len: usize,
    ) -> Result<()> {
        self.added.take_if(|(last, _)| !Arc::ptr_eq(last, entries));
        let (_, added) = self.added.get_or_insert_with(|| (Arc::clone(entries), Vec::new()));
        added.resize((len * entries.len()).min(MOST_PAIRS).div_ceil(64), 0);
        let (mut new_slots, mut new_codes, width) = (Vec::new(), Vec::new(), entries.len());
        let mut offer = |slot: u32, code: u32| {
            let pair = slot as usize * width + code as usize;
            match added.get_mut(pair / 64) {
                Some(word) if *word >> (pair % 64) & 1 == 1 => return,
                Some(word) => *word |= 1 << (pair % 64),
                None => {}
            }
            new_slots.push(slot);
            new_codes.push(code);
        };
        match slots {
            Slots::First(_) => codes.iter().for_each(|&code| offer(0, code)),
            Slots::Each(slots) => {
                slots.iter().zip(codes).for_each(|(&slot, &code)| offer(slot, code))
            }
        }
        let arrays = vec![take(entries, &UInt32Array::from(new_codes), None)?];
        self.add(Arguments { arrays, passing: None }, Slots::Each(&new_slots), len)
    }

    pub fn bytes(&self) -> usize {
        let states = match &self.states {
            States::OneGroup(state) => state.size(),
            States::Groups(states) => states.size(),
            States::Distinct(values) => values.bytes(),
            States::Converted(_) => 0,
        };
        states + self.added.as_ref().map_or(0, |(_, added)| size_of_val(&added[..]))
    }

    /// Those of every slot.
    pub fn into_states(self) -> Result<Vec<ArrayRef>> {
        Ok(match self.states {
            States::OneGroup(mut state) => {
                state.state()?.iter().map(|value| value.to_array()).collect::<Result<_, _>>()?
            }
            States::Groups(mut states) => states.state(EmitTo::All)?,
            States::Distinct(values) => vec![values.into_lists()?],
            States::Converted(states) => states,
        })
    }
}
