//! What the optimizer is told of a file. It answers queries from exact values and prunes by
//! inexact bounds, so a bound that may not hold is left out.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::compute::kernels::cmp;
use arrow::compute::{SortOptions, sort_to_indices};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::stats::Precision;
use datafusion::common::{ColumnStatistics, ScalarValue, Statistics};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use parquet::file::metadata::SortingColumn;

use crate::Result;
use crate::metadata::{FileMetadata, Int96, Zones, file_schema, first_leaves, widens};

/// A file's statistics and order, for the columns of `table`. Unless `missing_is_null`, nothing
/// is claimed of a column that the file lacks.
pub(super) fn describe(
    metadata: &FileMetadata,
    table: &SchemaRef,
    int96: &Int96,
    missing_is_null: bool,
) -> Result<(Statistics, Option<LexOrdering>)> {
    let schema = file_schema(metadata, Some(table), int96)?;
    let leaves = schema.fields().iter().zip(first_leaves(schema.fields()));
    let leaves: std::collections::HashMap<_, _> =
        leaves.map(|(field, leaf)| (field.name(), (leaf, field.data_type()))).collect();
    let groups: Vec<usize> =
        (0..metadata.num_row_groups()).filter(|&group| metadata.rows(group) > 0).collect();
    let rows = metadata.num_rows() as usize;

    let columns = table.fields().iter().map(|field| {
        let mut column = ColumnStatistics::new_unknown();
        match leaves.get(field.name()) {
            None if missing_is_null => column.null_count = Precision::Exact(rows),
            Some(&(leaf, stored)) if !stored.is_nested() => {
                let own = Chunks { metadata, leaf, groups: &groups };
                column = own.describe(stored, field.data_type());
            }
            _ => {}
        }
        if let Some(width) = field.data_type().primitive_width() {
            column.byte_size = Precision::Exact(width.saturating_mul(rows));
        }
        column
    });
    let statistics = Statistics {
        num_rows: Precision::Exact(rows),
        total_byte_size: Precision::Absent,
        column_statistics: columns.collect(),
    };

    Ok((statistics, ordering(metadata, &schema, table, &groups)))
}

/// The order of a file's rows, as far as `sorting_columns` and the statistics together show it.
///
/// It ends at the first key that is not a flat column of the table with all its values kept. The
/// keys after such a one are sorted only among rows that agree on it.
fn ordering(
    metadata: &FileMetadata,
    stored: &SchemaRef,
    table: &SchemaRef,
    groups: &[usize],
) -> Option<LexOrdering> {
    let declared = |&group: &usize| metadata.parquet().row_group(group).sorting_columns();
    let keys = declared(groups.first()?)
        .filter(|keys| groups.iter().all(|own| declared(own) == Some(keys)))?;
    let leaves = metadata.parquet().file_metadata().schema_descr();
    let sort = |key: &SortingColumn| {
        let leaf =
            usize::try_from(key.column_idx).ok().filter(|&leaf| leaf < leaves.num_columns())?;
        let field = stored.fields().get(leaves.get_column_root_idx(leaf))?;
        let (position, in_table) = table.column_with_name(field.name())?;
        let is_kept =
            !field.data_type().is_nested() && widens(field.data_type(), in_table.data_type());
        let zones =
            is_kept.then(|| Zones::of_row_groups(metadata, leaf, field.data_type(), groups))?;
        let options = SortOptions::new(key.descending, key.nulls_first);
        let sort = PhysicalSortExpr::new(Arc::new(Column::new(field.name(), position)), options);
        (!zones.nan.contains(&true)).then_some((sort, zones))
    };
    let (sorts, zones): (Vec<_>, Vec<_>) = keys.iter().map_while(sort).unzip();
    // The format declares the order within each row group, and says nothing of that between them.
    let len = sorted_prefix(zones.first()?, sorts[0].options, sorts.len())?;
    LexOrdering::new(sorts.into_iter().take(len))
}

/// How many of `declared` sort columns hold across row groups, given the first column's zones.
fn sorted_prefix(zones: &Zones, options: SortOptions, declared: usize) -> Option<usize> {
    let pairs = zones.rows.len().saturating_sub(1);
    if pairs == 0 {
        return Some(declared);
    }
    let edge = if options.nulls_first { 0 } else { pairs };
    let nulls_at_edge =
        (zones.nulls.iter().enumerate()).all(|(zone, nulls)| zone == edge || *nulls == Some(0));
    let (lower, higher) = if options.descending { (1, 0) } else { (0, 1) };
    let (below, above) = (zones.max.slice(lower, pairs), zones.min.slice(higher, pairs));
    let holds = |order: arrow::array::BooleanArray| nulls_at_edge && order.true_count() == pairs;
    match holds(cmp::lt(&below, &above).ok()?) {
        true => Some(declared),
        false => holds(cmp::lt_eq(&below, &above).ok()?).then_some(1),
    }
}

/// One flat column's chunks.
struct Chunks<'a> {
    metadata: &'a FileMetadata,
    leaf: usize,
    groups: &'a [usize],
}

impl Chunks<'_> {
    fn describe(&self, stored: &DataType, table: &DataType) -> ColumnStatistics {
        let chunks = || self.groups.iter().map(|&group| self.metadata.chunk(group, self.leaf));
        let bytes = chunks().fold(0usize, |sum, chunk| {
            sum.saturating_add(chunk.uncompressed_size().max(0) as usize)
        });
        let mut column = ColumnStatistics::new_unknown().with_byte_size(Precision::Inexact(bytes));
        if !widens(stored, table) {
            return column;
        }
        let zones = Zones::of_row_groups(self.metadata, self.leaf, stored, self.groups);
        if let Some(nulls) = zones.nulls.iter().copied().sum::<Option<u64>>() {
            column.null_count = Precision::Exact(nulls as usize);
        }
        let distinct = chunks().map(|chunk| chunk.statistics()?.distinct_count_opt());
        if let Some(most) =
            distinct.collect::<Option<Vec<_>>>().and_then(|counts| counts.into_iter().max())
        {
            column.distinct_count = Precision::Inexact(most as usize);
        }
        let is_bounded =
            |zone| zones.is_all_null(zone) || zones.min.is_valid(zone) && !zones.nan[zone];
        if (0..self.groups.len()).all(is_bounded) {
            column.min_value = self.extreme(&zones.min, false, table).unwrap_or_default();
            column.max_value = self.extreme(&zones.max, true, table).unwrap_or_default();
        }
        column
    }

    fn extreme(
        &self,
        bounds: &ArrayRef,
        descending: bool,
        table: &DataType,
    ) -> Option<Precision<ScalarValue>> {
        let options = SortOptions { descending, nulls_first: false };
        let zone = match bounds.len() {
            1 => 0,
            _ => *sort_to_indices(bounds, Some(options), Some(1)).ok()?.values().first()? as usize,
        };
        let value =
            ScalarValue::try_from_array(bounds, zone).ok().filter(|value| !value.is_null())?;
        let statistics = self.metadata.chunk(self.groups[zone], self.leaf).statistics()?;
        let is_flagged =
            if descending { statistics.max_is_exact() } else { statistics.min_is_exact() };
        // A zero bound stands for both zeros, which sort apart.
        let is_zero = value.data_type().is_floating()
            && value
                .cast_to(&DataType::Float64)
                .is_ok_and(|value| matches!(value, ScalarValue::Float64(Some(0.0))));
        let value = match is_zero {
            true => ScalarValue::Float64(Some(if descending { 0.0 } else { -0.0 })),
            false => value,
        };
        let value = if value.data_type() == *table { value } else { value.cast_to(table).ok()? };
        Some(if is_flagged && !is_zero {
            Precision::Exact(value)
        } else {
            Precision::Inexact(value)
        })
    }
}
