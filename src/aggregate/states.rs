//! The states of a table's slots, in the form that DataFusion's final aggregates merge.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::take;

use super::Folding;
use super::spec::Native;
use super::stock::Stock;
use crate::Result;
use crate::decode::cpu::total_order;
use crate::decode::{Measure, Totals};
use crate::formula::{decimals, to_array};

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
            for all in stock.into_states()? {
                columns.push(if let Used::Only(slots) = used {
                    take(&all, slots, None)?
                } else {
                    all
                });
            }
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
