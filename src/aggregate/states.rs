//! The states of a table's slots, in the form that DataFusion's final aggregates merge.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::{filter, take};
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};
use datafusion::physical_expr::GroupsAccumulatorAdapter;

use super::Folding;
use super::spec::{Aggregate, Native};
use crate::Result;
use crate::decode::cpu::{Slots, total_order};
use crate::decode::{Measure, Totals};
use crate::formula::{decimals, to_array};

/// DataFusion's own accumulator, for an aggregate or for values that no measure covers.
pub(super) enum Stock {
    OneGroup(Box<dyn Accumulator>),
    Groups(Box<dyn GroupsAccumulator>),
    /// The states of rows that are each a group.
    Converted(Vec<ArrayRef>),
}

fn groups_accumulator(aggregate: &Aggregate) -> Result<Box<dyn GroupsAccumulator>> {
    let function = Arc::clone(&aggregate.function);
    Ok(match function.groups_accumulator_supported() {
        true => function.create_groups_accumulator()?,
        false => Box::new(GroupsAccumulatorAdapter::new(move || function.create_accumulator())),
    })
}

/// The arguments of one aggregate for a batch's rows.
pub(super) struct Arguments {
    pub arrays: Vec<ArrayRef>,
    pub passing: Option<BooleanArray>,
}

impl Stock {
    pub fn try_new(aggregate: &Aggregate, folding: &Folding) -> Result<Self> {
        Ok(match folding.keys {
            0 => Self::OneGroup(aggregate.function.create_accumulator()?),
            _ => Self::Groups(groups_accumulator(aggregate)?),
        })
    }

    pub fn converted(aggregate: &Aggregate, own: &Arguments) -> Result<Self> {
        let states =
            groups_accumulator(aggregate)?.convert_to_state(&own.arrays, own.passing.as_ref());
        Ok(Self::Converted(states?))
    }

    /// `len` is how many slots the table has.
    pub fn add(&mut self, own: Arguments, slots: Slots, len: usize) -> Result<()> {
        match (self, slots, &own.passing) {
            (Self::OneGroup(state), _, None) => state.update_batch(&own.arrays)?,
            (Self::OneGroup(state), _, Some(passing)) => {
                let arrays = own.arrays.iter().map(|array| filter(array, passing));
                state.update_batch(&arrays.collect::<Result<Vec<_>, _>>()?)?
            }
            (Self::Groups(states), Slots::Each(slots), passing) => {
                let slots = Vec::from_iter(slots.iter().map(|&slot| slot as usize));
                states.update_batch(&own.arrays, &slots, passing.as_ref(), len)?
            }
            _ => unreachable!("rows have slots of their own if there are keys"),
        }
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::OneGroup(state) => state.size(),
            Self::Groups(states) => states.size(),
            Self::Converted(_) => 0,
        }
    }

    fn into_states(self, used: &Used) -> Result<Vec<ArrayRef>> {
        let all = match self {
            Self::OneGroup(mut state) => {
                state.state()?.iter().map(|value| value.to_array()).collect::<Result<_, _>>()?
            }
            Self::Groups(mut states) => states.state(EmitTo::All)?,
            Self::Converted(states) => states,
        };
        match used {
            Used::All => Ok(all),
            Used::Only(slots) => all.iter().map(|own| Ok(take(own, slots, None)?)).collect(),
        }
    }
}

/// The slots that have rows.
pub(super) enum Used {
    All,
    Only(UInt32Array),
}

impl Used {
    pub fn slots(totals: &Totals) -> UInt32Array {
        let slots = (0..).zip(&totals.rows).filter(|(_, rows)| **rows > 0);
        UInt32Array::from(Vec::from_iter(slots.map(|(slot, _)| slot)))
    }

    fn pick<T: Copy>(&self, all: &[T]) -> Vec<T> {
        match self {
            Self::All => all.to_vec(),
            Self::Only(slots) => slots.values().iter().map(|&slot| all[slot as usize]).collect(),
        }
    }
}

/// The batch of the `used` slots, which have these `keys`. An aggregate that has a `stock`
/// accumulator takes its states from that.
pub(super) fn into_batch(
    folding: &Folding,
    keys: Vec<ArrayRef>,
    totals: &Totals,
    stock: impl IntoIterator<Item = Option<Stock>>,
    used: &Used,
) -> Result<RecordBatch> {
    let (mut columns, mut stock) = (keys, stock.into_iter());
    let rows = ScalarBuffer::from_iter(used.pick(&totals.rows).into_iter().map(|own| own as i64));
    for aggregate in &folding.aggregates {
        if let Some(stock) = stock.next().flatten() {
            columns.extend(stock.into_states(used)?);
            continue;
        }
        let (native, position) = aggregate.native.expect("any other has an accumulator");
        let (measured, total) = (&folding.measured[position], &totals.measures[position]);
        let (mut counts, mut valid) = (rows.clone(), None);
        if !total.nulls.is_empty() {
            counts = rows
                .iter()
                .zip(used.pick(&total.nulls))
                .map(|(all, own)| all - own as i64)
                .collect();
            valid = Some(NullBuffer::from_iter(counts.iter().map(|&count| count > 0)));
        }
        let next_type = |columns: &Vec<_>| folding.schema.field(columns.len()).data_type();
        if native != Native::Total {
            let valid = valid.clone().filter(|_| native == Native::Average);
            columns.push(to_array(counts, valid, next_type(&columns))?);
        }
        let data_type = match native {
            Native::Count => continue,
            _ => next_type(&columns),
        };
        columns.push(match measured.measure {
            Measure::Sum => decimals(used.pick(&total.sums), valid, data_type)?,
            Measure::Min | Measure::Max if measured.is_float => to_array(
                used.pick(&total.words).into_iter().map(total_order).collect(),
                valid,
                data_type,
            )?,
            _ => to_array(used.pick(&total.words).into(), valid, data_type)?,
        });
    }
    Ok(RecordBatch::try_new(Arc::clone(&folding.schema), columns)?)
}
