//! Assembles the selected rows of some inputs into record batches.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, Int64Array, RecordBatch, RecordBatchOptions, make_array,
};
use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use arrow::error::ArrowError;

use super::access::Compared;
use super::nested::Assembly;
use super::spare::{Cores, read_columns};
use crate::Result;
use crate::decode::general::GeneralReader;
use crate::decode::{ColumnReader, Form, Origin, RowMask, cast_column};
use crate::error::guarded;
use crate::formula::Columns;
use crate::metadata::{Input, element};
use crate::variant::{is_stored, unshred};

/// The most bytes of one column's strings that are copied out of views for one batch.
const COPIED_BYTES: usize = 16 << 20;

/// Where one input's values come from.
pub(crate) enum InputReader {
    /// A reader for each column of the input's tree, and where the first of those is from.
    Tuned(Arc<Input>, Vec<Box<dyn ColumnReader>>, Origin, Compared),
    General(Arc<Input>, Box<GeneralReader>),
    /// The position in the file of the row group's first row.
    RowIndex(u64),
}

impl InputReader {
    pub fn read(&mut self, rows: &[u32]) -> Result<ArrayRef> {
        let (input, decoded, origin, compared) = match self {
            Self::Tuned(input, readers, origin, compared) => {
                let tree = input.tree.as_ref().expect("a tuned input has a tree");
                let (decoded, _) =
                    Assembly { readers: readers.iter_mut(), rows, origin }.build(tree)?;
                (input, decoded, &*origin, compared)
            }
            Self::General(input, reader) => {
                (input, reader.read(rows)?, &reader.origin, &mut Compared::default())
            }
            Self::RowIndex(first) => {
                let positions = rows.iter().map(|&row| (*first + u64::from(row)) as i64);
                return Ok(Arc::new(Int64Array::from_iter_values(positions)));
            }
        };
        let data_type = input.field.data_type();
        // The bytes of a variant are first looked at here.
        match &input.way[..] {
            [] if input.decoded == *data_type => return Ok(decoded),
            [] => guarded(|| as_bound(decoded, data_type)),
            way => guarded(|| compared.follow(decoded, way, data_type)),
        }
        .map_err(|cause| origin.error(cause))
    }
}

/// A decoded array as the type that expressions were bound to, in which variants are not shredded and
/// some structs are hollow.
fn as_bound(array: ArrayRef, wanted: &DataType) -> Result<ArrayRef, ArrowError> {
    let fields = match wanted {
        _ if array.data_type() == wanted || !wanted.is_nested() => return Ok(array),
        _ if is_stored(array.data_type()) => return unshred(&array),
        DataType::Struct(fields) => fields.to_vec(),
        other => element(other).into_iter().cloned().collect(),
    };
    let data = array.to_data();
    let child = |(own, field): (&ArrayData, FieldRef)| {
        Ok(as_bound(make_array(own.clone()), field.data_type())?.to_data())
    };
    let children =
        data.child_data().iter().zip(fields).map(child).collect::<Result<_, ArrowError>>()?;
    Ok(make_array(data.into_builder().data_type(wanted.clone()).child_data(children).build()?))
}

/// A reader that is always asked for one form.
pub(super) struct InForm(pub Box<dyn ColumnReader>, pub Form);

impl ColumnReader for InForm {
    fn read(&mut self, rows: &[u32]) -> Result<ArrayRef> {
        self.0.read_as(rows, self.1)
    }
}

/// The rows of one mask, as batches of some inputs.
pub(crate) struct Batches {
    schema: SchemaRef,
    readers: Vec<InputReader>,
    mask: RowMask,
    first_row: u32,
    batch_size: usize,
    /// The bit of the mask to go on from, and how many rows are left.
    next: usize,
    remaining: usize,
    rows: Vec<u32>,
    /// Decoded rows that did not fit the last batch.
    held_over: Option<Vec<ArrayRef>>,
    /// Whether expressions are evaluated on the batches, which may copy their strings.
    pub is_computed_on: bool,
    /// Whether some readers are [`InForm`].
    pub has_forms: bool,
    /// Set if a batch is enough work to share.
    pub cores: Option<Arc<Cores>>,
}

impl Batches {
    pub fn new(
        schema: SchemaRef,
        readers: Vec<InputReader>,
        mask: RowMask,
        first_row: u32,
        batch_size: usize,
    ) -> Self {
        Self {
            remaining: mask.count(),
            schema,
            readers,
            mask,
            first_row,
            batch_size,
            next: 0,
            rows: Vec::new(),
            held_over: None,
            is_computed_on: false,
            has_forms: false,
            cores: None,
        }
    }

    /// The next batch, if no input was asked for in a [`Form`].
    pub fn next(&mut self) -> Result<Option<RecordBatch>> {
        let Some(Columns { arrays, rows }) = self.next_columns()? else {
            return Ok(None);
        };
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(Some(RecordBatch::try_new_with_options(Arc::clone(&self.schema), arrays, &options)?))
    }

    pub fn next_columns(&mut self) -> Result<Option<Columns>> {
        let (mut len, mut columns) = match self.held_over.take() {
            Some(columns) => (columns[0].len(), columns),
            None if self.remaining == 0 => return Ok(None),
            None => {
                let len = self.remaining.min(self.batch_size);
                self.remaining -= len;
                self.rows.clear();
                if !self.readers.is_empty() {
                    self.mask.positions(&mut self.next, len, self.first_row, &mut self.rows);
                }
                let helpers = self.cores.as_ref().map_or(0, |cores| cores.spare());
                (len, read_columns(&mut self.readers, &self.rows, helpers)?)
            }
        };
        let fields = self.schema.fields();
        let fitting = (columns.iter().zip(fields))
            .filter(|(column, field)| {
                self.is_computed_on || column.data_type() != field.data_type()
            })
            .filter_map(|(column, _)| rows_that_fit(column));
        if let Some(fit) = fitting.min() {
            self.held_over =
                Some(columns.iter().map(|column| column.slice(fit, len - fit)).collect());
            columns.iter_mut().for_each(|column| *column = column.slice(0, fit));
            len = fit;
        }
        for (column, field) in columns.iter_mut().zip(fields) {
            let is_in_form =
                matches!(column.data_type(), DataType::Int64 | DataType::Dictionary(..));
            if column.data_type() != field.data_type() && !(self.has_forms && is_in_form) {
                *column = cast_column(column, field.data_type())?;
            }
        }
        Ok(Some(Columns { arrays: columns, rows: len }))
    }
}

/// How many views to put in a batch, if copying them all out would take too much memory. Views of
/// a dictionary's entries can stand for far more bytes than the file has.
fn rows_that_fit(column: &ArrayRef) -> Option<usize> {
    let views = match column.data_type() {
        DataType::Utf8View => column.as_string_view().views(),
        DataType::BinaryView => column.as_binary_view().views(),
        _ => return None,
    };
    let mut total = 0;
    let first_too_many = views.iter().position(|&view| {
        total += view as u32 as usize;
        total > COPIED_BYTES
    });
    Some(first_too_many?.max(1)).filter(|&rows| rows < views.len())
}
