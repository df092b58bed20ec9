//! arrow-rs, for the columns that neither tuned decoder reads.

mod checks;
mod pages;

use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, AsArray, BooleanArray, make_array};
use arrow::compute::{concat, nullif};
use arrow::datatypes::{DataType, FieldRef, Fields};
use arrow::error::ArrowError;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder, RowGroups,
    RowSelection, RowSelector,
};
use parquet::arrow::{ProjectionMask, parquet_to_arrow_field_levels};
use parquet::column::page::PageIterator;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};
use parquet::schema::types::{SchemaDescriptor, Type};

pub(super) use self::checks::check_repetition;
pub use self::pages::LeafPages;
use self::pages::{Feed, OneFeed};
use super::{ColumnReader, Origin, Parts, RowMask};
use crate::Result;
use crate::error::guarded;

/// Some rows of one field of one row group, for arrow-rs to read.
pub struct FieldRows<'a> {
    /// The field's first leaf.
    pub origin: Origin,
    /// The positions in the file of all its leaves, in order.
    pub leaves: &'a [usize],
    /// Its type. The names of its own fields may be spelt otherwise than in the file.
    pub data_type: &'a DataType,
    /// How many structs enclose it.
    pub depth: usize,
    /// The row that bit 0 of `mask` stands for.
    pub first_row: u32,
    /// The wanted rows.
    pub mask: &'a RowMask,
    /// How many rows most reads will ask for.
    pub batch_size: usize,
}

impl FieldRows<'_> {
    fn selection(&self) -> RowSelection {
        let mut rows = RowMask::filled(self.first_row as usize + self.mask.len(), false);
        rows.add_at(self.first_row as usize, self.mask);
        RowSelection::from_boolean_buffer(rows.into_bitmap())
    }

    /// The same selection, in a form that keeps arrow-rs out of the pages between its rows.
    ///
    /// If runs are short on average, arrow-rs decodes the unwanted rows too and then drops them.
    /// A long run at the end, which it trims before it reads, raises the average.
    fn selection_of_runs(&self) -> RowSelection {
        let rest = RowSelector::skip(usize::MAX >> 8);
        Vec::from(self.selection()).into_iter().chain([rest]).collect()
    }
}

/// A row group with one top-level column, some of whose leaves have pages.
struct OneColumn<'a> {
    /// arrow-rs looks at its row groups only to number rows, which it is never asked to.
    file: &'a ParquetMetaData,
    rows: usize,
    /// By position among the column's leaves.
    leaves: Vec<(usize, LeafPages)>,
}

impl RowGroups for OneColumn<'_> {
    fn num_rows(&self) -> usize {
        self.rows
    }

    fn column_chunks(&self, leaf: usize) -> Result<Box<dyn PageIterator>, ParquetError> {
        let found = self.leaves.binary_search_by_key(&leaf, |(position, _)| *position);
        Ok(Box::new(OneFeed(found.ok().map(|found| Feed::new(&self.leaves[found].1)))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::empty())
    }

    fn metadata(&self) -> &ParquetMetaData {
        self.file
    }
}

/// The [`ColumnReader`] over arrow-rs.
pub struct GeneralReader {
    batches: ParquetRecordBatchReader,
    /// The field's first leaf.
    pub origin: Origin,
    depth: usize,
    data_type: DataType,
    /// Rows decoded but not yet read.
    ahead: Option<ArrayRef>,
}

impl GeneralReader {
    /// A reader of `pages`, which has an entry for each of the field's leaves. `column` is the
    /// top-level column that the field is in, with the Arrow types to read it as.
    ///
    /// arrow-rs is shown a schema of that column alone. Its set-up takes time and memory for each
    /// column of the schema, which over all columns of a wide file would grow with their square.
    pub fn of_pages(
        wanted: FieldRows,
        file: &ParquetMetaData,
        column: &FieldRef,
        pages: Vec<LeafPages>,
    ) -> Result<Self> {
        let all = file.file_metadata().schema_descr();
        let root = all.get_column_root_idx(wanted.leaves[0]);
        let earlier = (0..wanted.leaves[0]).rev();
        let first = wanted.leaves[0]
            - earlier.take_while(|&leaf| all.get_column_root_idx(leaf) == root).count();
        let positions = || wanted.leaves.iter().map(|leaf| leaf - first);
        let selection = match pages.iter().any(LeafPages::has_gaps) {
            true => wanted.selection_of_runs(),
            false => wanted.selection(),
        };
        let rows = wanted.first_row as usize + wanted.mask.len();
        let source = OneColumn { file, rows, leaves: positions().zip(pages).collect() };
        Self::build(&wanted, || {
            let fields = vec![all.get_column_root_ptr(first)];
            let schema = Type::group_type_builder("column").with_fields(fields).build()?;
            let schema = SchemaDescriptor::new(Arc::new(schema));
            let projection = ProjectionMask::leaves(&schema, positions());
            let types = Fields::from([Arc::clone(column)]);
            let levels = parquet_to_arrow_field_levels(&schema, projection, Some(&types))?;
            let size = wanted.batch_size;
            ParquetRecordBatchReader::try_new_with_row_groups(
                &levels,
                &source,
                size,
                Some(selection),
            )
        })
    }

    /// A reader of a field with an encrypted leaf, whose pages only arrow-rs can parse. `parts` has
    /// the whole chunk of each leaf.
    pub fn of_encrypted(
        wanted: FieldRows,
        file: &ArrowReaderMetadata,
        parts: Parts,
    ) -> Result<Self> {
        let projection = ProjectionMask::leaves(file.parquet_schema(), wanted.leaves.to_vec());
        Self::build(&wanted, || {
            ParquetRecordBatchReaderBuilder::new_with_metadata(parts, file.clone())
                .with_row_groups(vec![wanted.origin.row_group])
                .with_projection(projection)
                .with_batch_size(wanted.batch_size)
                .with_row_selection(wanted.selection())
                .build()
        })
    }

    fn build(
        wanted: &FieldRows,
        build: impl FnOnce() -> Result<ParquetRecordBatchReader, ParquetError>,
    ) -> Result<Self> {
        let batches = guarded(build).map_err(|cause| wanted.origin.error(cause))?;
        Ok(Self {
            batches,
            origin: wanted.origin.clone(),
            depth: wanted.depth,
            data_type: wanted.data_type.clone(),
            ahead: None,
        })
    }

    fn next(&mut self) -> Result<ArrayRef, String> {
        let batch = guarded(|| self.batches.next().transpose())?;
        let batch = batch.filter(|batch| batch.num_rows() > 0);
        let batch = batch.ok_or("pages hold fewer rows than the footer claims")?;
        let mut array = Arc::clone(batch.column(0));
        for _ in 0..self.depth {
            let child = array.as_struct().column(0);
            array = match array.nulls().filter(|_| !child.data_type().is_null()) {
                Some(nulls) => nullif(child, &BooleanArray::new(!nulls.inner(), None))
                    .map_err(|error| error.to_string())?,
                None => Arc::clone(child),
            };
        }
        if *array.data_type() != self.data_type
            && array.data_type().equals_datatype(&self.data_type)
        {
            array = make_array(
                renamed(array.to_data(), &self.data_type).map_err(|error| error.to_string())?,
            );
        }
        Ok(array)
    }
}

/// The same values as a type that differs only in the names of its fields.
fn renamed(data: ArrayData, data_type: &DataType) -> Result<ArrayData, ArrowError> {
    use DataType::*;
    let fields = match data_type {
        Struct(fields) => &fields[..],
        List(inner)
        | LargeList(inner)
        | ListView(inner)
        | LargeListView(inner)
        | FixedSizeList(inner, _)
        | Map(inner, _) => std::slice::from_ref(inner),
        _ => return Ok(data),
    };
    let children = data.child_data().iter().zip(fields);
    let children = children
        .map(|(child, field)| renamed(child.clone(), field.data_type()))
        .collect::<Result<_, _>>()?;
    data.into_builder().data_type(data_type.clone()).child_data(children).build()
}

impl ColumnReader for GeneralReader {
    fn read(&mut self, rows: &[u32]) -> Result<ArrayRef> {
        let mut parts: Vec<ArrayRef> = Vec::new();
        let mut missing = rows.len();
        while missing > 0 {
            let array = match self.ahead.take() {
                Some(array) => array,
                None => self.next().map_err(|cause| self.origin.error(cause))?,
            };
            let used = missing.min(array.len());
            self.ahead = (used < array.len()).then(|| array.slice(used, array.len() - used));
            parts.push(array.slice(0, used));
            missing -= used;
        }
        let parts: Vec<_> = parts.iter().map(AsRef::as_ref).collect();
        concat(&parts).map_err(|error| self.origin.error(error))
    }
}
