//! Evaluates formulas on the host, a batch at a time.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, NullArray, RecordBatch, RecordBatchOptions, UInt32Array,
};
use arrow::buffer::ScalarBuffer;
use arrow::compute::take;
use arrow::datatypes::{DataType, Int64Type, UInt32Type};

use super::{Formulas, Part, Predicate, Reads, Source, to_array};
use crate::Result;
use crate::decode::cpu::{Words, calculate};
use crate::decode::{RowMask, cast_column};

/// A batch of inputs, each in its own type or in a [`Form`](crate::decode::Form).
pub(crate) struct Columns {
    pub arrays: Vec<ArrayRef>,
    pub rows: usize,
}

/// A value for each row.
#[derive(Clone)]
pub(crate) enum Values {
    Flat(ArrayRef),
    /// Each row's position among some entries. Batches that follow may share those.
    Coded(ScalarBuffer<u32>, ArrayRef),
}

impl Values {
    pub fn flat(&self) -> Result<ArrayRef> {
        Ok(match self {
            Self::Flat(array) => Arc::clone(array),
            Self::Coded(codes, entries) => {
                take(entries, &UInt32Array::new(codes.clone(), None), None)?
            }
        })
    }
}

impl Part {
    /// The batch that has `input` of each input that it reads.
    fn batch(&self, rows: usize, input: impl Fn(usize) -> Result<ArrayRef>) -> Result<RecordBatch> {
        let unread: ArrayRef = Arc::new(NullArray::new(rows));
        let fields = self.schema.fields().iter().enumerate();
        let columns = fields.map(|(position, field)| match field.data_type() {
            DataType::Null => Ok(Arc::clone(&unread)),
            data_type => declared(input(position)?, data_type),
        });
        let (columns, options) = (columns.collect::<Result<_>>()?, RecordBatchOptions::new());
        let options = options.with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(Arc::clone(&self.schema), columns, &options)?)
    }

    /// Its value for each of the `entries` of its one input or, if it has none, its only value.
    /// There is no result if it fails, since no row may have the entry that it fails on.
    pub fn on_entries(&self, entries: Option<&ArrayRef>) -> Option<ArrayRef> {
        let rows = entries.map_or(1, |entries| entries.len());
        let entries = |_| Ok(Arc::clone(entries.expect("a part that reads an input has entries")));
        self.expr.evaluate(&self.batch(rows, entries).ok()?).ok()?.into_array(rows).ok()
    }

    /// Its value for each row. Rows that are not `selected` get NULL, and cannot make it fail.
    pub fn on_rows(&self, columns: &Columns, selected: Option<&BooleanArray>) -> Result<ArrayRef> {
        let batch =
            self.batch(columns.rows, |position| Ok(Arc::clone(&columns.arrays[position])))?;
        let values = match selected {
            Some(selected) => self.expr.evaluate_selection(&batch, selected)?,
            None => self.expr.evaluate(&batch)?,
        };
        Ok(values.into_array(columns.rows)?)
    }
}

/// An input in its own type.
fn declared(array: ArrayRef, data_type: &DataType) -> Result<ArrayRef> {
    if let Some((codes, entries)) = coded(&array, data_type) {
        return declared(Values::Coded(codes, entries).flat()?, data_type);
    }
    match array.as_primitive_opt::<Int64Type>() {
        _ if array.data_type() == data_type => Ok(array),
        Some(narrow) => to_array(narrow.values().clone(), narrow.nulls().cloned(), data_type),
        None => Ok(cast_column(&array, data_type)?),
    }
}

/// The codes and entries of an input that is not in its own type.
fn coded(array: &ArrayRef, declared: &DataType) -> Option<(ScalarBuffer<u32>, ArrayRef)> {
    let coded =
        array.as_dictionary_opt::<UInt32Type>().filter(|_| array.data_type() != declared)?;
    Some((coded.keys().values().clone(), Arc::clone(coded.values())))
}

/// Something that was worked out for the last entries that were seen.
struct Remembered<T>(Option<(Option<ArrayRef>, T)>);

impl<T> Remembered<T> {
    fn of(&mut self, entries: Option<&ArrayRef>, make: impl FnOnce() -> T) -> &T {
        let address = |entries: Option<&ArrayRef>| entries.map(|own| Arc::as_ptr(own).addr());
        self.0.take_if(|(last, _)| address(last.as_ref()) != address(entries));
        &self.0.get_or_insert_with(|| (entries.cloned(), make())).1
    }
}

/// Evaluates one set of formulas on consecutive batches.
pub(crate) struct Evaluator {
    pub formulas: Arc<Formulas>,
    parts: Vec<Remembered<Option<ArrayRef>>>,
    operands: Vec<Remembered<Option<Words>>>,
}

impl Evaluator {
    pub fn new(formulas: Arc<Formulas>) -> Self {
        Self {
            parts: formulas.parts.iter().map(|_| Remembered(None)).collect(),
            operands: formulas.sources.iter().map(|_| Remembered(None)).collect(),
            formulas,
        }
    }

    fn input(&self, position: usize, columns: &Columns) -> Values {
        let array = &columns.arrays[position];
        coded(array, self.formulas.schema.field(position).data_type()).map_or_else(
            || Values::Flat(Arc::clone(array)),
            |(codes, all)| Values::Coded(codes, all),
        )
    }

    /// The values of the part at `position`.
    pub fn part(&mut self, position: usize, columns: &Columns) -> Result<Values> {
        let part = &self.formulas.parts[position];
        let (codes, entries) = match part.reads {
            Reads::Nothing => (vec![0; columns.rows].into(), None),
            Reads::One(input) if let Values::Coded(codes, entries) = self.input(input, columns) => {
                (codes, Some(entries))
            }
            _ => return part.on_rows(columns, None).map(Values::Flat),
        };
        match self.parts[position].of(entries.as_ref(), || part.on_entries(entries.as_ref())) {
            Some(results) => Ok(Values::Coded(codes, Arc::clone(results))),
            None => part.on_rows(columns, None).map(Values::Flat),
        }
    }

    /// The result of each step, unless it was given up.
    pub fn steps(&mut self, columns: &Columns) -> Vec<Option<Words>> {
        let formulas = Arc::clone(&self.formulas);
        calculate(&formulas.steps, columns.rows, |position| self.operand(position, columns))
    }

    /// The rows for which a predicate of these formulas is true.
    pub fn passing(&mut self, predicate: &Predicate, columns: &Columns) -> Result<RowMask> {
        let truths = match self.steps(columns).swap_remove(predicate.last) {
            Some(words) => words.truths(),
            None => {
                self.formulas.parts[predicate.whole].on_rows(columns, None)?.as_boolean().clone()
            }
        };
        Ok(RowMask::from_selection(&truths))
    }

    fn operand(&mut self, position: usize, columns: &Columns) -> Option<Words> {
        let values = match self.formulas.sources[position] {
            Source::Presence(input) => return Some(Words::presence(&columns.arrays[input])),
            Source::Input(input) => self.input(input, columns),
            // It may be failing only in a branch that is not taken.
            Source::Part(part) => self.part(part, columns).ok()?,
        };
        match &values {
            Values::Flat(array) => Words::of(array),
            Values::Coded(codes, entries) => {
                let words = self.operands[position].of(Some(entries), || Words::of(entries));
                Some(words.as_ref()?.look_up(codes))
            }
        }
    }
}
