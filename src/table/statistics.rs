//! What the optimizer is told of a file. It answers queries from exact values and prunes by
//! inexact bounds, so a bound that may not hold is left out.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::compute::kernels::cmp;
use arrow::compute::{SortOptions, sort_to_indices};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::stats::Precision;
use datafusion::common::{ColumnStatistics, HashMap, ScalarValue, Statistics};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use parquet::file::metadata::SortingColumn;

use crate::metadata::{End, FileMetadata, Int96, Zones, file_schema, first_leaves, widens};
use crate::{DeletedRows, Result};

/// A file with this many keeps the summary of each column for later queries.
const MANY_ROW_GROUPS: usize = 32;

/// What a column holds in a file that lacks it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Missing {
    Null,
    /// The table's own adapter decides.
    Unknown,
}

/// Gives files their statistics and order, for the columns of one scan.
pub(super) struct Describer {
    table: SchemaRef,
    int96: Int96,
    missing: Missing,
    /// The kind of file that was described last.
    last: Option<Layout>,
}

/// Where the table's columns are in one kind of file.
struct Layout {
    example: Arc<FileMetadata>,
    /// The file's columns, as they are decoded.
    schema: SchemaRef,
    /// For each of the table's columns, its position there and its first leaf.
    places: Vec<Option<(usize, usize)>>,
}

impl Describer {
    pub fn new(table: SchemaRef, int96: Int96, missing: Missing) -> Self {
        Self { table, int96, missing, last: None }
    }

    fn layout(&mut self, file: &Arc<FileMetadata>) -> Result<Layout> {
        if let Some(last) = self.last.take_if(|last| Arc::ptr_eq(&last.example.head, &file.head)) {
            return Ok(last);
        }
        let schema = file_schema(file, Some(&self.table), &self.int96)?;
        let names = schema.fields().iter().map(|field| field.name());
        let by_name: HashMap<_, _> = names.zip(first_leaves(schema.fields()).enumerate()).collect();
        let places =
            self.table.fields().iter().map(|field| by_name.get(field.name()).copied()).collect();
        drop(by_name);
        Ok(Layout { example: Arc::clone(file), schema, places })
    }

    /// `files` have the same head. Bounds are converted for all of them at once, since doing that for
    /// a small file alone costs as much as reading it.
    pub fn describe(
        &mut self,
        files: Vec<(PartitionedFile, Arc<FileMetadata>)>,
    ) -> Result<Vec<PartitionedFile>> {
        let Some((_, first)) = files.first() else {
            return Ok(Vec::new());
        };
        let layout = self.layout(first)?;
        let (mut groups, mut spans) = (Vec::new(), Vec::new());
        for (_, file) in &files {
            let (start, own) = (groups.len(), 0..file.num_row_groups());
            groups.extend(own.filter(|&group| file.rows(group) > 0).map(|group| (&**file, group)));
            spans.push(start..groups.len());
        }
        let columns =
            Vec::from_iter(layout.places.iter().zip(self.table.fields()).map(|(place, field)| {
                let (position, leaf) = (*place)?;
                let stored = Some(layout.schema.field(position).data_type())
                    .filter(|own| !own.is_nested())?;
                Some(Chunks {
                    groups: &groups,
                    leaf,
                    stored,
                    zones: OnceCell::new(),
                    data_type: field.data_type(),
                })
            }));
        let describe = |((_, file), span): (&(_, Arc<FileMetadata>), Range<usize>)| {
            let rows = file.num_rows() as usize;
            let column = |index: usize| {
                let mut column = match &columns[index] {
                    Some(chunks) => chunks.describe(span.clone()),
                    None => ColumnStatistics::new_unknown(),
                };
                if layout.places[index].is_none() && self.missing == Missing::Null {
                    column.null_count = Precision::Exact(rows);
                }
                if let Some(width) = self.table.field(index).data_type().primitive_width() {
                    column.byte_size = Precision::Exact(width.saturating_mul(rows));
                }
                column
            };
            let statistics = Statistics {
                num_rows: Precision::Exact(rows),
                total_byte_size: Precision::Absent,
                column_statistics: (0..columns.len()).map(column).collect(),
            };
            (statistics, ordering(file, &layout.schema, &self.table, &groups[span]))
        };
        let described = Vec::from_iter(files.iter().zip(spans).map(describe));
        self.last = Some(layout);
        let finish = |((file, _), (statistics, ordering)): ((PartitionedFile, _), _)| {
            file.with_statistics(Arc::new(statistics)).with_ordering(ordering)
        };
        Ok(files.into_iter().zip(described).map(finish).collect())
    }
}

/// The `statistics` of `files` as they are stored, less their [`DeletedRows`]. Only the number of rows
/// can stay exact, since any value may have gone.
pub(super) fn without_deleted<'a>(
    statistics: Arc<Statistics>,
    files: impl Iterator<Item = &'a PartitionedFile>,
) -> Arc<Statistics> {
    let deleted = |file: &PartitionedFile| {
        let positions = file.extensions.get::<DeletedRows>()?.positions();
        let last = *positions.last()?;
        let rows = file.statistics.as_ref().and_then(|own| own.num_rows.get_value());
        Some(match rows {
            // A file that has been cut into ranges counts once.
            _ if file.range.as_ref().is_some_and(|range| range.start > 0) => Precision::Exact(0),
            Some(&rows) if last < rows as u64 => Precision::Exact(positions.len()),
            // It has to be read, to see that it has such rows.
            _ => Precision::Inexact(positions.len()),
        })
    };
    let Some(deleted) = files.filter_map(deleted).reduce(|sum, own| sum.add(&own)) else {
        return statistics;
    };
    let rows = statistics.num_rows.sub(&deleted);
    Arc::new(Arc::unwrap_or_clone(statistics).to_inexact().with_num_rows(rows))
}

/// The order of a file's rows, as far as `sorting_columns` and the statistics together show it.
///
/// It ends at the first key that is not a flat column of the table with all its values kept. The
/// keys after such a one are sorted only among rows that agree on it.
fn ordering(
    metadata: &FileMetadata,
    stored: &SchemaRef,
    table: &SchemaRef,
    groups: &[(&FileMetadata, usize)],
) -> Option<LexOrdering> {
    let declared = |&(_, group): &(_, usize)| metadata.sorting(group);
    let keys = declared(groups.first()?)
        .filter(|keys| groups.iter().all(|own| declared(own) == Some(keys)))?;
    let leaves = metadata.head.leaves();
    let sort = |key: &SortingColumn| {
        let leaf =
            usize::try_from(key.column_idx).ok().filter(|&leaf| leaf < leaves.num_columns())?;
        let field = stored.fields().get(leaves.get_column_root_idx(leaf))?;
        let (position, in_table) = table.column_with_name(field.name())?;
        let is_kept =
            !field.data_type().is_nested() && widens(field.data_type(), in_table.data_type());
        let zones = is_kept.then(|| Zones::of_files(metadata, leaf, field.data_type(), groups))?;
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

/// One flat column's chunks in some files.
struct Chunks<'a> {
    groups: &'a [(&'a FileMetadata, usize)],
    leaf: usize,
    stored: &'a DataType,
    /// `None` if the cast to the table's type may change values or their order.
    zones: OnceCell<Option<Zones>>,
    /// The table's type.
    data_type: &'a DataType,
}

impl Chunks<'_> {
    /// Of the file that has this `span` of the row groups.
    fn describe(&self, span: Range<usize>) -> ColumnStatistics {
        if span.len() < MANY_ROW_GROUPS {
            return self.summarize(span);
        }
        let (file, key) =
            (self.groups[span.start].0, (self.leaf, self.stored.clone(), self.data_type.clone()));
        file.summaries.lock().entry(key).or_insert_with(|| self.summarize(span)).clone()
    }

    fn summarize(&self, span: Range<usize>) -> ColumnStatistics {
        let chunks =
            || self.groups[span.clone()].iter().map(|(file, group)| file.chunk(*group, self.leaf));
        let bytes =
            chunks().map(|chunk| chunk.plain_bytes.max(0) as usize).fold(0, usize::saturating_add);
        let mut column = ColumnStatistics::new_unknown().with_byte_size(Precision::Inexact(bytes));
        let of_all = || Zones::of_files(self.groups[0].0, self.leaf, self.stored, self.groups);
        let Some(zones) =
            self.zones.get_or_init(|| widens(self.stored, self.data_type).then(of_all))
        else {
            return column;
        };
        if let Some(nulls) = zones.nulls[span.clone()].iter().copied().sum::<Option<u64>>() {
            column.null_count = Precision::Exact(nulls as usize);
        }
        if let Some(most) =
            chunks().try_fold(0, |most, chunk| Some(chunk.statistics.distinct.count()?.max(most)))
        {
            column.distinct_count = Precision::Inexact(most as usize);
        }
        let is_bounded =
            |zone| zones.is_all_null(zone) || zones.min.is_valid(zone) && !zones.nan[zone];
        if span.clone().all(is_bounded) {
            column.min_value = self.extreme(&zones.min, span.clone(), End::Min).unwrap_or_default();
            column.max_value = self.extreme(&zones.max, span, End::Max).unwrap_or_default();
        }
        column
    }

    fn extreme(
        &self,
        bounds: &ArrayRef,
        span: Range<usize>,
        end: End,
    ) -> Option<Precision<ScalarValue>> {
        let (descending, table) = (end == End::Max, self.data_type);
        let options = Some(SortOptions { descending, nulls_first: false });
        let zone = span.start
            + match span.len() {
                1 => 0,
                len => *sort_to_indices(&bounds.slice(span.start, len), options, Some(1))
                    .ok()?
                    .values()
                    .first()? as usize,
            };
        let value =
            ScalarValue::try_from_array(bounds, zone).ok().filter(|value| !value.is_null())?;
        let (file, group) = self.groups[zone];
        let is_flagged = file.chunk(group, self.leaf).is_exact(end);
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
