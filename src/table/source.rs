//! What the optimizer pushes into the scan. Inside a `FileScanConfig` it only plans.

use std::fmt;
use std::sync::Arc;

use datafusion::common::config::{ConfigOptions, TableParquetOptions};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_err};
use datafusion::datasource::physical_plan::{FileOpener, FileScanConfig, FileSource};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::functions::core::input_file_name::InputFileNameFunc;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, DynamicFilterPhysicalExpr};
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{
    EquivalenceProperties, PhysicalExprRef, PhysicalSortExpr, conjunction_opt, split_conjunction,
};
use datafusion::physical_expr_adapter::rewrite::expr_references_scalar_udf;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::filter_pushdown::{FilterPushdownPropagation, PushedDown};
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::{
    DisplayFormatType, SortOrderPushdownResult, apply_expression_roots,
};
use object_store::ObjectStore;

use crate::scan::{Order, QuerySpec};

#[derive(Clone, Debug)]
pub(super) struct HybridSource {
    pub spec: QuerySpec,
    /// Always empty, since the plan node keeps the metrics.
    metrics: ExecutionPlanMetricsSet,
}

impl HybridSource {
    /// Every column and row of a table.
    pub fn new(table: TableSchema, parquet: TableParquetOptions) -> Self {
        let all: Vec<usize> = (0..table.table_schema().fields().len()).collect();
        Self {
            spec: QuerySpec {
                projection: ProjectionExprs::from_indices(&all, table.table_schema()),
                table,
                predicate: None,
                order: Order::Stored,
                parquet,
                readers: None,
                is_mapped: false,
            },
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    pub fn with(&self, change: impl FnOnce(&mut QuerySpec)) -> Arc<dyn FileSource> {
        let mut source = self.clone();
        change(&mut source.spec);
        Arc::new(source)
    }

    /// Whether the `other` would make the same rows of a file, but for what dynamic filters remove.
    pub fn asks_the_same(&self, other: &Self) -> bool {
        let fixed = |spec: &QuerySpec| {
            let conjuncts = spec.predicate.iter().flat_map(split_conjunction).cloned();
            Vec::from_iter(conjuncts.filter(|own| !own.is::<DynamicFilterPhysicalExpr>()))
        };
        let (
            QuerySpec { table, projection, predicate: _, order, parquet, readers, is_mapped },
            other,
        ) = (&self.spec, &other.spec);
        (table.file_schema(), table.table_schema())
            == (other.table.file_schema(), other.table.table_schema())
            && (projection, order, is_mapped) == (&other.projection, &other.order, &other.is_mapped)
            && fixed(&self.spec) == fixed(other)
            && *parquet == other.parquet
            && readers.is_none()
            && other.readers.is_none()
    }

    pub fn takes(&self, filter: &PhysicalExprRef) -> bool {
        !expr_references_scalar_udf::<InputFileNameFunc>(filter)
            && (!filter.is::<DynamicFilterPhysicalExpr>() || self.takes_dynamic(filter))
    }

    /// Whether to take the filter that a join, a top-k or an aggregate will fill in as it runs.
    fn takes_dynamic(&self, filter: &PhysicalExprRef) -> bool {
        // A join computes the bounds of its keys for whoever takes its filter, and fails on maps.
        let has_bounds = |key: &&PhysicalExprRef| {
            let data_type = key.data_type(self.spec.table.table_schema());
            !data_type.is_ok_and(|data_type| data_type.is_nested() || data_type.is_null())
        };
        // The filter repeats a test that its operator makes too, so it must give the same answer.
        !is_volatile(filter) && filter.children().iter().all(has_bounds)
    }
}

/// Whether a conjunct says that a column equals something. Told that some other expression equals a
/// literal, the planner would put that expression in place of the literal in unrelated sort keys.
fn equates_a_column(conjunct: &PhysicalExprRef) -> bool {
    conjunct.downcast_ref::<BinaryExpr>().is_some_and(|test| {
        *test.op() == Operator::Eq && (test.left().is::<Column>() || test.right().is::<Column>())
    })
}

impl FileSource for HybridSource {
    fn create_file_opener(
        &self,
        _: Arc<dyn ObjectStore>,
        _: &FileScanConfig,
        _: usize,
    ) -> Result<Arc<dyn FileOpener>> {
        internal_err!("only HybridScanExec can execute a hybrid scan")
    }

    fn table_schema(&self) -> &TableSchema {
        &self.spec.table
    }

    fn with_batch_size(&self, _: usize) -> Arc<dyn FileSource> {
        self.with(|_| ())
    }

    fn filter(&self) -> Option<PhysicalExprRef> {
        self.spec.predicate.clone()
    }

    /// DataFusion learns only equalities from this.
    fn exact_filter(&self) -> Option<PhysicalExprRef> {
        let conjuncts = split_conjunction(self.spec.predicate.as_ref()?).into_iter();
        conjunction_opt(conjuncts.filter(|expr| equates_a_column(expr)).cloned())
    }

    fn projection(&self) -> Option<&ProjectionExprs> {
        Some(&self.spec.projection)
    }

    fn metrics(&self) -> &ExecutionPlanMetricsSet {
        &self.metrics
    }

    fn file_type(&self) -> &str {
        "parquet"
    }

    fn fmt_extra(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let order = match &self.spec.order {
            Order::Stored => None,
            Order::Reversed => Some("reversed".to_owned()),
            Order::RowGroupsReversed => Some("row groups reversed".to_owned()),
            Order::Roughly(column, options) => Some(format!("row groups by {column} {options}")),
        };
        let predicate = self.spec.predicate.as_ref().map(ToString::to_string);
        for (name, value) in [("predicate", predicate), ("read_order", order)] {
            match (value, format) {
                (Some(value), DisplayFormatType::TreeRender) => writeln!(f, "{name}={value}")?,
                (Some(value), _) => write!(f, ", {name}={value}")?,
                (None, _) => {}
            }
        }
        Ok(())
    }

    fn try_pushdown_filters(
        &self,
        filters: Vec<PhysicalExprRef>,
        _: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Arc<dyn FileSource>>> {
        let takes = |filter: &PhysicalExprRef| self.takes(filter);
        let answers = filters
            .iter()
            .map(|filter| if takes(filter) { PushedDown::Yes } else { PushedDown::No });
        let answer = FilterPushdownPropagation::with_parent_pushdown_result(answers.collect());
        if !filters.iter().any(takes) {
            return Ok(answer);
        }
        Ok(answer.with_updated_node(self.with(|spec| {
            spec.predicate = conjunction_opt(
                spec.predicate.take().into_iter().chain(filters.into_iter().filter(takes)),
            );
        })))
    }

    fn try_pushdown_projection(
        &self,
        projection: &ProjectionExprs,
    ) -> Result<Option<Arc<dyn FileSource>>> {
        let merged = self.spec.projection.try_merge(projection)?;
        Ok(Some(self.with(|spec| spec.projection = merged)))
    }

    fn try_pushdown_sort(
        &self,
        order: &[PhysicalSortExpr],
        known: &EquivalenceProperties,
    ) -> Result<SortOrderPushdownResult<Arc<dyn FileSource>>> {
        let Some(first) = order.first() else {
            return Ok(SortOrderPushdownResult::Unsupported);
        };
        let reading = |order| self.with(|spec| spec.order = order);
        if known.ordering_satisfy(order.iter().cloned())? {
            return Ok(SortOrderPushdownResult::Exact { inner: self.with(|_| ()) });
        }
        // A sort that knows its input to be in order on a prefix stops early, which is worth more.
        if known.ordering_satisfy([first.clone()])? {
            return Ok(SortOrderPushdownResult::Unsupported);
        }
        let is_reverse = known.ordering_satisfy(order.iter().map(PhysicalSortExpr::reverse))?;
        if is_reverse && self.spec.parquet.global.enable_exact_reverse_scan {
            let flipped =
                if self.spec.order == Order::Reversed { Order::Stored } else { Order::Reversed };
            return Ok(SortOrderPushdownResult::Exact { inner: reading(flipped) });
        }
        let in_files = |column: &&Column| {
            self.spec.table.file_schema().column_with_name(column.name()).is_some()
        };
        let inner = match first.expr.downcast_ref::<Column>().filter(in_files) {
            Some(column) => reading(Order::Roughly(column.name().to_owned(), first.options)),
            None if is_reverse => reading(Order::RowGroupsReversed),
            None => return Ok(SortOrderPushdownResult::Unsupported),
        };
        Ok(SortOrderPushdownResult::Inexact { inner })
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        let projected = self.spec.projection.iter().map(|column| &column.expr);
        apply_expression_roots(self.spec.predicate.iter().chain(projected), f)
    }
}
