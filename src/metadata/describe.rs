//! A footer as typed statistics, and as tables for people.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt64Array};
use arrow::datatypes::DataType;
use arrow::util::display::array_value_to_string;

use super::chunk_entry::{Stated, StatedStatistics};
use super::{FileMetadata, Zones, leaf_types};
use crate::{Error, Result};

/// Statistics are converted on several threads once each would have this many chunks.
const CHUNKS_A_THREAD: usize = 16 << 10;

/// A batch with a row for each item of `$rows()`, and nullable columns that closures compute.
macro_rules! table_of {
    ($rows:expr, $($name:literal: $array:ident = $value:expr,)*) => {
        arrow::array::RecordBatch::try_from_iter_with_nullable([$((
            $name,
            std::sync::Arc::new(arrow::array::$array::from_iter($rows().map($value))) as arrow::array::ArrayRef,
            true,
        )),*])
        .map_err($crate::Error::from)
    };
}
pub(crate) use table_of;

/// One leaf column's statistics, with an element for each row group. An unknown one is null.
#[derive(Clone, Debug)]
pub struct ChunkStatistics {
    /// The leaf's dotted path.
    pub column: String,
    /// Lower bounds, in the column's Arrow type. They exclude NaN, may be cut short, and are null
    /// where the writer's cannot be trusted.
    pub min: ArrayRef,
    /// Upper bounds, likewise.
    pub max: ArrayRef,
    /// Nulls, as the writer counted them.
    pub null_count: UInt64Array,
    /// Distinct values, as the writer counted them.
    pub distinct_count: UInt64Array,
}

fn text(values: &ArrayRef, index: usize) -> Option<String> {
    values.is_valid(index).then(|| array_value_to_string(values, index).ok()).flatten()
}

impl FileMetadata {
    /// The Arrow type of each leaf's values.
    fn leaf_types(&self) -> Result<Vec<&DataType>> {
        let mut types = Vec::new();
        self.schema()?.fields().iter().for_each(|field| leaf_types(field.data_type(), &mut types));
        Ok(Vec::from_iter(types.into_iter().map(|data_type| match data_type {
            DataType::Dictionary(_, values) => values,
            other => other,
        })))
    }

    fn path(&self, leaf: usize) -> String {
        self.head.leaves().columns()[leaf].path().string()
    }

    /// The position and type of the leaf with this dotted path.
    pub(crate) fn leaf(&self, path: &str) -> Result<(usize, DataType)> {
        let found =
            self.leaf_types()?.into_iter().enumerate().find(|(leaf, _)| self.path(*leaf) == path);
        let (leaf, data_type) = found.ok_or_else(|| {
            Error::InvalidArgument(format!("{} has no leaf column {path}", self.name()))
        })?;
        Ok((leaf, data_type.clone()))
    }

    /// The writer's key-value metadata.
    pub fn key_values(&self) -> Vec<(&str, Option<&str>)> {
        let entries = self.head.file().key_value_metadata().into_iter().flatten();
        entries.map(|entry| (entry.key.as_str(), entry.value.as_deref())).collect()
    }

    /// Every chunk's typed statistics, by leaf column.
    ///
    /// ```
    /// # use datafusion_hybrid_scan::arrow::{array::AsArray, datatypes::Int64Type};
    /// # use datafusion_hybrid_scan::{internals::doc_file, *};
    /// let metadata = FileMetadata::from_footer("example.parquet", doc_file())?;
    /// let ids = &metadata.statistics()?[0];
    /// assert_eq!(ids.max.as_primitive::<Int64Type>().values(), &[249, 499, 749, 999]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn statistics(&self) -> Result<Vec<ChunkStatistics>> {
        let groups: Vec<usize> = (0..self.num_row_groups()).collect();
        let of_leaf = |leaf: usize, data_type: &DataType| {
            let Zones { min, max, .. } = Zones::of_row_groups(self, leaf, data_type, &groups);
            let counts = |count: fn(&StatedStatistics) -> Stated<i64>| {
                groups
                    .iter()
                    .map(|&group| count(&self.chunk(group, leaf).statistics).count())
                    .collect()
            };
            let (null_count, distinct_count) =
                (counts(|own| own.nulls), counts(|own| own.distinct));
            ChunkStatistics { column: self.path(leaf), min, max, null_count, distinct_count }
        };
        let leaves = Vec::from_iter(self.leaf_types()?.into_iter().enumerate());
        let of_leaves = |some: &[(usize, &DataType)]| {
            Vec::from_iter(some.iter().map(|&(leaf, own)| of_leaf(leaf, own)))
        };
        let threads = match leaves.len() * groups.len() / CHUNKS_A_THREAD {
            0 | 1 => return Ok(of_leaves(&leaves)),
            most => thread::available_parallelism().map_or(1, |cores| cores.get().min(most)),
        };
        let (own, others) = leaves.split_at(leaves.len().div_ceil(threads));
        thread::scope(|scope| {
            let helpers = Vec::from_iter(
                others.chunks(own.len()).map(|some| scope.spawn(|| of_leaves(some))),
            );
            let mut all = of_leaves(own);
            all.extend(
                helpers
                    .into_iter()
                    .flat_map(|helper| helper.join().unwrap_or_else(|panic| resume_unwind(panic))),
            );
            Ok(all)
        })
    }

    /// One row on the whole file.
    pub fn describe_file(&self) -> Result<RecordBatch> {
        let file = self.head.file();
        table_of! { || std::iter::once(()),
            "num_rows": UInt64Array = |()| Some(self.num_rows()),
            "row_groups": UInt64Array = |()| Some(self.num_row_groups() as u64),
            "leaf_columns": UInt64Array = |()| Some(file.schema_descr().num_columns() as u64),
            "format_version": Int32Array = |()| Some(file.version()),
            "created_by": StringArray = |()| file.created_by(),
            "has_page_index": BooleanArray = |()| Some(self.page_index_range().is_some()),
        }
    }

    /// A row for each key of the key-value metadata.
    pub fn describe_key_values(&self) -> Result<RecordBatch> {
        table_of! { || self.key_values().into_iter(),
            "key": StringArray = |entry| Some(entry.0),
            "value": StringArray = |entry| entry.1,
        }
    }

    /// A row for each leaf column: its physical, logical and Arrow type, and its size in the file.
    ///
    /// ```
    /// # use datafusion_hybrid_scan::{internals::doc_file, *};
    /// let metadata = FileMetadata::from_footer("example.parquet", doc_file())?;
    /// assert_eq!(metadata.describe_schema()?.num_rows(), 2);
    /// assert_eq!(metadata.describe_chunks()?.num_rows(), 8);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn describe_schema(&self) -> Result<RecordBatch> {
        let (leaves, types) = (self.head.leaves().columns(), self.leaf_types()?);
        let chunks = |leaf| (0..self.num_row_groups()).map(move |group| self.chunk(group, leaf));
        table_of! { || 0..types.len(),
            "column": StringArray = |leaf| Some(self.path(leaf)),
            "physical_type": StringArray = |leaf| Some(leaves[leaf].physical_type().to_string()),
            "type_length": Int32Array = |leaf| Some(leaves[leaf].type_length()).filter(|&len| len > 0),
            "logical_type": StringArray = |leaf| match leaves[leaf].logical_type_ref() {
                Some(logical) => Some(format!("{logical:?}")),
                None => Some(leaves[leaf].converted_type().to_string()).filter(|name| name != "NONE"),
            },
            "arrow_type": StringArray = |leaf| Some(types[leaf].to_string()),
            "max_definition_level": Int16Array = |leaf| Some(leaves[leaf].max_def_level()),
            "max_repetition_level": Int16Array = |leaf| Some(leaves[leaf].max_rep_level()),
            "compressed_bytes": Int64Array = |leaf| chunks(leaf).map(|chunk| chunk.stored_bytes).try_fold(0, i64::checked_add),
            "uncompressed_bytes": Int64Array = |leaf| chunks(leaf).map(|chunk| chunk.plain_bytes).try_fold(0, i64::checked_add),
        }
    }

    /// A row for each column chunk, with its [statistics](Self::statistics) as text.
    pub fn describe_chunks(&self) -> Result<RecordBatch> {
        let statistics = self.statistics()?;
        let chunks = || {
            self.chunks().map(|(group, leaf)| (group, &statistics[leaf], self.chunk(group, leaf)))
        };
        table_of! { chunks,
            "row_group": UInt64Array = |(group, ..)| Some(group as u64),
            "column": StringArray = |(_, leaf, _)| Some(&leaf.column),
            "num_rows": UInt64Array = |(group, ..)| Some(self.rows(group).into()),
            "num_values": Int64Array = |(.., chunk)| Some(chunk.values),
            "min": StringArray = |(group, leaf, _)| text(&leaf.min, group),
            "max": StringArray = |(group, leaf, _)| text(&leaf.max, group),
            "null_count": UInt64Array = |(.., chunk)| chunk.statistics.nulls.count(),
            "distinct_count": UInt64Array = |(.., chunk)| chunk.statistics.distinct.count(),
            "codec": StringArray = |(.., chunk)| Some(format!("{:?}", chunk.codec)),
            "encodings": StringArray = |(.., chunk)| Some(Vec::from_iter(chunk.encodings.encodings().map(|e| e.to_string())).join(",")),
            "compressed_bytes": Int64Array = |(.., chunk)| Some(chunk.stored_bytes),
            "uncompressed_bytes": Int64Array = |(.., chunk)| Some(chunk.plain_bytes),
            "dictionary_page_offset": Int64Array = |(.., chunk)| chunk.dictionary_offset.get(),
            "data_page_offset": Int64Array = |(.., chunk)| Some(chunk.data_offset),
            "bloom_filter_offset": Int64Array = |(.., chunk)| chunk.bloom_offset.get(),
        }
    }

    /// A row for each data page in the part of the page index that has been loaded.
    pub fn describe_pages(&self) -> Result<RecordBatch> {
        let (types, mut pages) = (self.leaf_types()?, Vec::new());
        for (group, leaf) in self.chunks() {
            let zones = Zones::of_pages(self, leaf, types[leaf], group).map(Arc::new);
            let located = self.indexed_pages(group, leaf).unwrap_or_default();
            for (page, (place, rows)) in
                located.iter().zip(self.page_rows(group, located)).enumerate()
            {
                pages.push((group, leaf, page, place, rows, zones.clone()));
            }
        }
        table_of! { || pages.iter(),
            "row_group": UInt64Array = |page| Some(page.0 as u64),
            "column": StringArray = |page| Some(self.path(page.1)),
            "page": UInt64Array = |page| Some(page.2 as u64),
            "offset": Int64Array = |page| Some(page.3.offset),
            "compressed_bytes": Int32Array = |page| Some(page.3.compressed_page_size),
            "first_row": UInt64Array = |page| Some(page.4.start.into()),
            "num_rows": UInt64Array = |page| Some(page.4.len() as u64),
            "min": StringArray = |page| text(&page.5.as_ref()?.min, page.2),
            "max": StringArray = |page| text(&page.5.as_ref()?.max, page.2),
            "null_count": UInt64Array = |page| page.5.as_ref()?.nulls[page.2],
        }
    }
}
