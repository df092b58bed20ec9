//! Statistics that can be trusted, of row groups or of pages.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, new_null_array};
use arrow::compute::kernels::cmp;
use arrow::compute::{is_not_null, nullif, or};
use arrow::datatypes::{DataType, Field};
use datafusion::common::ScalarValue;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::basic::{ColumnOrder, SortOrder, Type};
use parquet::errors::ParquetError;
use parquet::file::metadata::page_index::PageIndexProvider;

use super::{End, FileMetadata, bounds};
use crate::decode::Column;
use crate::error::guarded;

/// Bounds on values of a greater fixed length are not used.
const MAX_BOUND_WIDTH: i32 = 4096;

/// What the statistics promise about one leaf in each of some row groups or pages.
#[derive(Debug)]
pub(crate) struct Zones {
    /// Bounds on the values that are neither null nor NaN; null where unknown. They may be wider
    /// than the values, and a zero stands for both.
    pub min: ArrayRef,
    pub max: ArrayRef,
    pub rows: Vec<u64>,
    pub nulls: Vec<Option<u64>>,
    /// Whether a NaN is possible.
    pub nan: Vec<bool>,
}

/// One leaf's statistics, before they are judged.
struct LeafStatistics<'a> {
    metadata: &'a FileMetadata,
    index: usize,
    field: Field,
}

impl<'a> LeafStatistics<'a> {
    fn new(metadata: &'a FileMetadata, index: usize, data_type: &DataType) -> Self {
        let data_type = match data_type {
            DataType::Dictionary(_, values) => values,
            other => other,
        };
        let field = Field::new("", data_type.clone(), true);
        Self { metadata, index, field }
    }

    /// Whether bounds are in the order that SQL uses. The `deprecated` ones compare signed.
    fn is_ordered(&self, deprecated: bool) -> bool {
        let file = self.metadata.head.file();
        let leaf = &file.schema_descr().columns()[self.index];
        let is_bytes =
            matches!(leaf.physical_type(), Type::BYTE_ARRAY | Type::FIXED_LEN_BYTE_ARRAY);
        let declared = file.column_orders().and_then(|orders| orders.get(self.index));
        match (leaf.sort_order(), declared) {
            (SortOrder::UNDEFINED | SortOrder::INT96_TIMESTAMP, _) => false,
            (_, Some(ColumnOrder::UNKNOWN)) => false,
            _ if leaf.physical_type() == Type::INT96 => false,
            _ if leaf.physical_type() == Type::BOOLEAN => true,
            (SortOrder::SIGNED | SortOrder::TOTAL_ORDER, _) if !is_bytes => true,
            (_, None | Some(ColumnOrder::UNDEFINED)) => false,
            _ => !deprecated,
        }
    }

    /// Writers disagree on whether a null struct counts as a null of its fields.
    fn counts_nulls(&self) -> bool {
        let leaves = self.metadata.head.leaves();
        leaves.columns()[self.index].path().parts().len() == 1
    }

    /// Judges the bounds that `read` gives, of which only the `ordered` ones can be right.
    fn zones(
        &self,
        read: impl FnOnce() -> Result<[ArrayRef; 2], ParquetError>,
        ordered: Vec<bool>,
        rows: Vec<u64>,
        mut nulls: Vec<Option<u64>>,
        nans: impl Iterator<Item = Option<u64>>,
    ) -> Zones {
        let leaves = self.metadata.head.leaves();
        let data_type = self.field.data_type();
        let bounds = guarded(|| {
            // Room is made for each zone's bounds, whether or not it has any.
            if leaves.columns()[self.index].type_length() > MAX_BOUND_WIDTH {
                return Err(ParquetError::General("the values are too wide".into()));
            }
            let [min, max] = read()?;
            let mut wrong = BooleanArray::from_iter(ordered.iter().map(|&ordered| Some(!ordered)));
            if data_type.is_floating() {
                let is_nan = |bounds: &ArrayRef| {
                    let wide = arrow::compute::cast(bounds, &DataType::Float64)?;
                    let wide =
                        arrow::array::AsArray::as_primitive::<arrow::datatypes::Float64Type>(&wide);
                    Ok::<_, ParquetError>(BooleanArray::from_unary(wide, f64::is_nan))
                };
                wrong = or(&wrong, &or(&is_nan(&min)?, &is_nan(&max)?)?)?;
            }
            wrong = or(&wrong, &cmp::gt(&min, &max)?)?;
            // Null here means that a bound is missing, and then the other is not used either.
            let known = is_not_null(&wrong)?;
            let wrong = BooleanArray::new(wrong.values() | &!known.values(), None);
            Ok::<_, ParquetError>([nullif(&min, &wrong)?, nullif(&max, &wrong)?])
        });
        let bounds =
            bounds.ok().filter(|[min, _]| min.len() == rows.len() && min.data_type() == data_type);
        let [min, max] = bounds.unwrap_or_else(|| {
            let unknown = new_null_array(data_type, rows.len());
            [Arc::clone(&unknown), unknown]
        });
        let required = leaves.columns()[self.index].max_def_level() == 0;
        for (zone, (nulls, &rows)) in nulls.iter_mut().zip(&rows).enumerate() {
            let possible = |&nulls: &u64| nulls < rows || nulls == rows && min.is_null(zone);
            *nulls = if required {
                Some(0)
            } else {
                nulls.filter(possible).filter(|_| self.counts_nulls())
            };
        }
        let nan = nans.map(|count| data_type.is_floating() && count != Some(0)).collect();
        Zones { min, max, rows, nulls, nan }
    }
}

impl Zones {
    /// Of a flat leaf, read as `data_type`, in each of `row_groups`.
    pub fn of_row_groups(
        metadata: &FileMetadata,
        leaf: usize,
        data_type: &DataType,
        row_groups: &[usize],
    ) -> Self {
        let zones = Vec::from_iter(row_groups.iter().map(|&group| (metadata, group)));
        Self::of_files(metadata, leaf, data_type, &zones)
    }

    /// The same for row groups of any files that have the head of the file `like`.
    pub fn of_files<'a>(
        like: &FileMetadata,
        leaf: usize,
        data_type: &DataType,
        row_groups: &[(&'a FileMetadata, usize)],
    ) -> Self {
        let own = LeafStatistics::new(like, leaf, data_type);
        // A leaf's chunks lie far apart, so each is visited once.
        let gather = |&(file, group): &(&'a FileMetadata, usize)| {
            let bounds = [file.bound(group, leaf, End::Min), file.bound(group, leaf, End::Max)];
            (file.chunk(group, leaf).statistics, bounds)
        };
        let gathered = Vec::from_iter(row_groups.iter().map(gather));
        let statistics = || gathered.iter().map(|(statistics, _)| statistics);
        let is_ordered = [false, true].map(|deprecated| own.is_ordered(deprecated));
        let read = |end: End| {
            let column = Column::new(&like.head.leaves().columns()[leaf], own.field.data_type());
            let column = column.ok_or_else(|| ParquetError::NYI("bounds of this type".into()))?;
            let stored = gathered.iter().map(|(_, bounds)| bounds[end as usize]);
            Ok::<_, ParquetError>(bounds::to_array(&column, stored)?)
        };
        own.zones(
            || Ok([read(End::Min)?, read(End::Max)?]),
            statistics().map(|own| is_ordered[usize::from(own.is_deprecated)]).collect(),
            row_groups.iter().map(|(file, group)| file.rows(*group).into()).collect(),
            statistics().map(|own| own.nulls.count()).collect(),
            statistics().map(|own| own.nans.count()),
        )
    }

    /// Of each page of a flat chunk, if both its indexes are loaded and agree.
    pub fn of_pages(
        metadata: &FileMetadata,
        leaf: usize,
        data_type: &DataType,
        row_group: usize,
    ) -> Option<Self> {
        let own = LeafStatistics::new(metadata, leaf, data_type);
        let indexes: &dyn PageIndexProvider = &*metadata.indexes;
        let index = indexes.column_index(row_group, leaf)?;
        let pages = metadata.pages(row_group, leaf)?;
        let count = pages.len();
        let complete =
            |counts: Option<&Vec<i64>>| counts.is_none_or(|counts| counts.len() == count);
        if index.num_pages() != count as u64
            || !complete(index.null_counts())
            || !complete(index.nan_counts())
        {
            return None;
        }
        let rows: Vec<u64> =
            metadata.page_rows(row_group, pages).map(|rows| rows.len() as u64).collect();
        let mut nulls = Vec::with_capacity(count);
        for (page, &rows) in rows.iter().enumerate() {
            let counted = index.null_count(page).and_then(|nulls| u64::try_from(nulls).ok());
            // Some writers mark a page null when they have no bounds for it.
            if index.is_null_page(page) && counted == Some(0) {
                return None;
            }
            nulls.push(counted.filter(|&nulls| index.is_null_page(page) == (nulls == rows)));
        }
        let groups = [row_group];
        Some(own.zones(
            || {
                let converter = StatisticsConverter::from_column_index(
                    leaf,
                    &own.field,
                    metadata.head.leaves(),
                )?;
                Ok([
                    converter.data_page_mins(indexes, &groups)?,
                    converter.data_page_maxes(indexes, &groups)?,
                ])
            },
            vec![own.is_ordered(false); count],
            rows,
            nulls,
            (0..count).map(|page| index.nan_count(page).map(|nans| nans as u64)),
        ))
    }

    /// Of one zone that nothing is known of.
    pub fn unknown(data_type: &DataType) -> Self {
        let values = match data_type {
            DataType::Dictionary(_, values) => values,
            other => other,
        };
        let [min, max] = [(); 2].map(|()| new_null_array(values, 1));
        Self { min, max, rows: vec![u64::MAX], nulls: vec![None], nan: vec![values.is_floating()] }
    }

    /// The same zone with these bounds, if they have its type.
    pub fn with_bounds(self, min: &ScalarValue, max: &ScalarValue) -> Self {
        let array = |bound: &ScalarValue| {
            let value = match bound {
                ScalarValue::Dictionary(_, value) => value,
                other => other,
            };
            let is_nan = value.data_type().is_floating()
                && matches!(value.cast_to(&DataType::Float64), Ok(ScalarValue::Float64(Some(wide))) if wide.is_nan());
            let is_usable =
                !value.is_null() && !is_nan && value.data_type() == *self.min.data_type();
            value.to_array().ok().filter(|_| is_usable)
        };
        match array(min).zip(array(max)) {
            Some((min, max)) => Self { min, max, ..self },
            None => self,
        }
    }

    /// Whether every row of a zone is null.
    pub fn is_all_null(&self, zone: usize) -> bool {
        self.nulls[zone] == Some(self.rows[zone])
    }
}
