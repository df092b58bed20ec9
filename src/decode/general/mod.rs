//! arrow-rs, for the columns that neither tuned decoder reads.

mod checks;
mod pages;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray};
use arrow::compute::{concat, nullif};
use arrow::datatypes::{FieldRef, Fields};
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
    file: &'a ParquetMetaData,
    row_group: usize,
    /// By position among the column's leaves.
    leaves: Vec<(usize, LeafPages)>,
}

impl RowGroups for OneColumn<'_> {
    fn num_rows(&self) -> usize {
        self.file.row_group(self.row_group).num_rows() as usize
    }

    fn column_chunks(&self, leaf: usize) -> Result<Box<dyn PageIterator>, ParquetError> {
        let found = self.leaves.binary_search_by_key(&leaf, |(position, _)| *position);
        Ok(Box::new(OneFeed(found.ok().map(|found| Feed::new(&self.leaves[found].1)))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::once(self.file.row_group(self.row_group)))
    }

    fn metadata(&self) -> &ParquetMetaData {
        self.file
    }
}

/// The [`ColumnReader`] over arrow-rs.
pub struct GeneralReader {
    batches: ParquetRecordBatchReader,
    origin: Origin,
    depth: usize,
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
        let row_group = wanted.origin.row_group;
        let source = OneColumn { file, row_group, leaves: positions().zip(pages).collect() };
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
        Ok(Self { batches, origin: wanted.origin.clone(), depth: wanted.depth, ahead: None })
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
        Ok(array)
    }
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
