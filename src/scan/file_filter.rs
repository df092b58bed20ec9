//! The predicate on what is known of a file before its footer is read: its partition values, and the
//! statistics that the planner has gathered.
//!
//! It is taken apart and judged by the same code as for row groups. That code wants Parquet
//! columns, so the table's own are given the Parquet types that a writer would choose for them.

use std::sync::Arc;

use arrow::datatypes::{FieldRef, Schema};
use datafusion::common::stats::Precision;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_expr::utils::collect_columns;
use parking_lot::Mutex;
use parquet::arrow::ArrowSchemaConverter;
use parquet::schema::types::SchemaDescriptor;

use super::QuerySpec;
use crate::filter::{self, Binder, Conjunct, Implied};
use crate::metadata::{Input, Zones};
use crate::prune::Pruner;

/// The columns that can be judged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Known {
    Partitions,
    AllColumns,
}

/// A dynamic filter's generation, and its conjuncts at that time.
type Snapshot = (u64, Arc<Vec<Conjunct>>);

pub(super) struct FileFilter {
    /// The flat columns that the predicate reads, and the position of each in the table.
    schema: Schema,
    positions: Vec<usize>,
    parquet: SchemaDescriptor,
    /// The table's columns from this position on are partition columns.
    first_partition: usize,
    max_in_list: usize,
    fixed: Vec<Conjunct>,
    dynamic: Vec<(PhysicalExprRef, Mutex<Option<Snapshot>>)>,
}

impl FileFilter {
    /// `None` if the predicate reads no column that can be judged.
    pub fn new(
        spec: &QuerySpec,
        fixed: &[PhysicalExprRef],
        dynamic: &[PhysicalExprRef],
        known: Known,
    ) -> Option<Self> {
        let (table, first_partition) =
            (spec.table.table_schema(), spec.table.file_schema().fields().len());
        let first = if known == Known::AllColumns { 0 } else { first_partition };
        let judged = first..first_partition + spec.table.table_partition_cols().len();
        let columns = collect_columns(spec.predicate.as_ref()?);
        let mut positions =
            Vec::from_iter(columns.iter().filter_map(|own| table.index_of(own.name()).ok()));
        positions.retain(|at| judged.contains(at) && !table.field(*at).data_type().is_nested());
        let fields: Vec<FieldRef> =
            positions.iter().map(|&at| Arc::clone(&table.fields()[at])).collect();
        let schema = (!fields.is_empty()).then(|| Schema::new(fields))?;
        let mut filter = Self {
            parquet: ArrowSchemaConverter::new().convert(&schema).ok()?,
            schema,
            positions,
            first_partition,
            max_in_list: spec.parquet.global.max_in_list_size,
            fixed: Vec::new(),
            dynamic: dynamic.iter().map(|filter| (Arc::clone(filter), Mutex::default())).collect(),
        };
        filter.fixed = fixed.iter().flat_map(|expr| filter.conjuncts(expr)).collect();
        Some(filter)
    }

    /// Those of a predicate's conjuncts that read only the columns here.
    fn conjuncts(&self, predicate: &PhysicalExprRef) -> Vec<Conjunct> {
        let binder = Binder {
            schema: &self.schema,
            parquet: &self.parquet,
            row_index: None,
            unused_values: &[],
        };
        let lower = |part| filter::conjuncts(part, binder, self.max_in_list, Implied::Left);
        split_conjunction(predicate).into_iter().flat_map(lower).flatten().collect()
    }

    pub fn may_match(&self, pruner: &Pruner, file: &PartitionedFile) -> bool {
        let current = |(filter, last): &(PhysicalExprRef, Mutex<Option<Snapshot>>)| {
            let generation = filter.snapshot_generation();
            let mut last = last.lock();
            if last.as_ref().is_none_or(|last| last.0 != generation) {
                let now = filter.downcast_ref::<DynamicFilterPhysicalExpr>()?.current().ok()?;
                *last = Some((generation, Arc::new(self.conjuncts(&now))));
            }
            last.as_ref().map(|last| Arc::clone(&last.1))
        };
        let dynamic: Vec<_> = self.dynamic.iter().filter_map(current).collect();
        let conjuncts =
            Vec::from_iter(self.fixed.iter().chain(dynamic.iter().flat_map(|own| &**own)));
        pruner.file(&conjuncts, |input| self.zone(input, file))
    }

    fn zone(&self, input: &Input, file: &PartitionedFile) -> Zones {
        let (position, unknown) =
            (self.positions[input.path[0]], Zones::unknown(input.field.data_type()));
        if let Some(partition) = position.checked_sub(self.first_partition) {
            let Some(value) = file.partition_values.get(partition) else {
                return unknown;
            };
            let zone =
                Zones { rows: vec![1], nulls: vec![Some(value.is_null().into())], ..unknown };
            return zone.with_bounds(value, value);
        }
        let statistics = file.statistics.as_deref();
        let Some((all, own)) =
            statistics.and_then(|all| Some((all, all.column_statistics.get(position)?)))
        else {
            return unknown;
        };
        let exact = |count: Precision<usize>| match count {
            Precision::Exact(count) => Some(count as u64),
            _ => None,
        };
        let rows = vec![exact(all.num_rows).unwrap_or(u64::MAX)];
        let zone = Zones { rows, nulls: vec![exact(own.null_count)], ..unknown };
        match (&own.min_value, &own.max_value) {
            (Precision::Exact(min), Precision::Exact(max)) => zone.with_bounds(min, max),
            _ => zone,
        }
    }
}
