//! Serialization of plans, for engines that run partitions in other processes.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DataFusionError, Result, not_impl_err, plan_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::{
    ParquetAccessPlan, ParquetRowSelection, RowGroupAccess,
};
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, FileSource, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::TaskContext;
use datafusion::functions::core::file_row_index::FileRowIndexFunc;
use datafusion::physical_expr::expressions::{CastExpr, lit};
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use parquet::arrow::arrow_reader::{RowSelection, RowSelector};
use prost::Message;

use super::HybridScanExec;
use super::carrier::{Carrier, Kind, Node, join_keys};
use super::exec::Placement;
use crate::DeletedRows;
use crate::optimizer::{DeferredExec, HybridAggregateExec, PiecewiseExec, SharedExec};
use crate::scan::Order;

/// The datafusion-proto codec, logical and physical, for [`HybridTable`](crate::HybridTable),
/// [`HybridScanExec`] and the nodes that the optimizer rules add.
///
/// A decoded scan never shares work between its partitions, so each can run anywhere. It takes
/// the `hybrid_scan.*` settings of the session that executes it. Both ends must run the same
/// version of this crate.
#[derive(Clone, Copy, Debug, Default)]
pub struct HybridScanCodec;

/// What the stock scan's message, which travels as the node's input, does not carry.
#[derive(Clone, Message)]
pub(super) struct Scan {
    #[prost(uint32, tag = 1)]
    order: u32,
    #[prost(string, tag = 2)]
    column: String,
    #[prost(bool, tag = 3)]
    descending: bool,
    #[prost(bool, tag = 4)]
    nulls_first: bool,
    #[prost(message, repeated, tag = 5)]
    files: Vec<Access>,
    #[prost(bool, tag = 6)]
    is_mapped: bool,
}

/// The rows of one file: a selection, an access plan, or neither, less those that are deleted.
#[derive(Clone, Message)]
struct Access {
    #[prost(message, optional, tag = 1)]
    selection: Option<Runs>,
    #[prost(message, repeated, tag = 2)]
    row_groups: Vec<Runs>,
    #[prost(uint64, repeated, tag = 3)]
    deleted: Vec<u64>,
}

/// Numbers of rows, negative for those skipped. With none, `all` tells whether to read all or none.
#[derive(Clone, Message)]
struct Runs {
    #[prost(sint64, repeated, tag = 1)]
    runs: Vec<i64>,
    #[prost(bool, tag = 2)]
    all: bool,
}

impl Runs {
    fn of(selection: &RowSelection) -> Self {
        let runs = selection.iter().map(|run| run.row_count as i64 * if run.skip { -1 } else { 1 });
        Self { runs: runs.collect(), all: false }
    }

    fn selection(&self) -> RowSelection {
        let selector =
            |&run: &i64| RowSelector { row_count: run.unsigned_abs() as usize, skip: run < 0 };
        self.runs.iter().map(selector).collect()
    }
}

impl Access {
    fn of(file: &PartitionedFile) -> Self {
        let plan =
            file.extensions.get::<ParquetAccessPlan>().map_or(&[][..], ParquetAccessPlan::inner);
        let deleted = file.extensions.get::<DeletedRows>();
        let runs = |access: &RowGroupAccess| match access {
            RowGroupAccess::Selection(rows) => Runs::of(rows),
            whole => Runs { runs: Vec::new(), all: whole.should_scan() },
        };
        Self {
            selection: file
                .extensions
                .get::<ParquetRowSelection>()
                .map(|rows| Runs::of(rows.selection())),
            row_groups: plan.iter().map(runs).collect(),
            deleted: deleted.map_or_else(Vec::new, |own| own.positions().to_vec()),
        }
    }

    fn restore(self, file: &mut PartitionedFile) {
        if let Some(runs) = self.selection {
            file.extensions.insert(ParquetRowSelection::new(runs.selection()));
        }
        if !self.deleted.is_empty() {
            file.extensions.insert(DeletedRows::new(self.deleted));
        }
        let access = |runs: &Runs| match (runs.runs.is_empty(), runs.all) {
            (true, true) => RowGroupAccess::Scan,
            (true, false) => RowGroupAccess::Skip,
            (false, _) => RowGroupAccess::Selection(runs.selection()),
        };
        if !self.row_groups.is_empty() {
            file.extensions
                .insert(ParquetAccessPlan::new(self.row_groups.iter().map(access).collect()));
        }
    }
}

impl HybridScanExec {
    pub(super) fn carrier(&self) -> Result<Arc<dyn ExecutionPlan>> {
        let files = self.config().file_groups.iter().flat_map(FileGroup::iter);
        let mut scan = Scan { files: files.map(Access::of).collect(), ..Scan::default() };
        scan.is_mapped = self.source().spec.is_mapped;
        scan.order = match &self.source().spec.order {
            Order::Stored => 1,
            Order::Reversed => 2,
            Order::RowGroupsReversed => 3,
            Order::Roughly(column, options) => {
                (scan.column, scan.descending, scan.nulls_first) =
                    (column.clone(), options.descending, options.nulls_first);
                4
            }
        };
        Ok(Carrier::of(Kind::Scan(scan), self.to_stock()?))
    }

    /// The stock scan of the same files, columns and predicate.
    fn to_stock(&self) -> Result<Arc<dyn ExecutionPlan>> {
        let (spec, mut config) = (&self.source().spec, self.config().clone());
        if config.expr_adapter_factory.is_some() || spec.readers.is_some() {
            return not_impl_err!(
                "a scan with its own expression adapter or readers cannot be serialized"
            );
        }
        let mut source =
            ParquetSource::new(spec.table.clone()).with_table_parquet_options(spec.parquet.clone());
        if let Some(predicate) = &spec.predicate {
            source = source.with_predicate(Arc::clone(predicate));
        }
        let is_row_index = |expr: &PhysicalExprRef| {
            ScalarFunctionExpr::try_downcast_func::<FileRowIndexFunc>(&**expr).is_some()
        };
        let projection = replace(&spec.projection, is_row_index, &row_index_stand_in())?;
        config.file_source =
            source.try_pushdown_projection(&projection)?.ok_or_else(|| malformed("projection"))?;
        Ok(DataSourceExec::from_data_source(config))
    }
}

/// The stock scan turns `file_row_index()` into a column that it cannot serialize. This has the
/// same type, and no query has it, since it would fail.
fn row_index_stand_in() -> PhysicalExprRef {
    Arc::new(CastExpr::new(lit("hybrid_scan.file_row_index"), DataType::Int64, None))
}

fn replace(
    projection: &ProjectionExprs,
    is_replaced: impl Fn(&PhysicalExprRef) -> bool,
    replacement: &PhysicalExprRef,
) -> Result<ProjectionExprs> {
    let swap = |expr| match is_replaced(&expr) {
        true => Ok(Transformed::yes(Arc::clone(replacement))),
        false => Ok(Transformed::no(expr)),
    };
    projection.clone().try_map_exprs(|expr| Ok(expr.transform_up(swap)?.data))
}

pub(super) fn malformed(cause: impl std::fmt::Display) -> DataFusionError {
    plan_datafusion_err!("not a serialized hybrid scan: {cause}")
}

impl PhysicalExtensionCodec for HybridScanCodec {
    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        buf: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let Some(carrier) = node.downcast_ref::<Carrier>() else {
            return not_impl_err!("HybridScanCodec does not encode {}", node.name());
        };
        buf.extend(carrier.node.encode_to_vec());
        Ok(())
    }

    fn try_decode(
        &self,
        buf: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let stock = inputs.first().ok_or_else(|| malformed("it has no input"))?;
        let node = match Node::decode(buf).map_err(malformed)?.kind {
            Some(Kind::Scan(scan)) => return scan.restore(stock),
            Some(Kind::Aggregate(())) => HybridAggregateExec::of(stock),
            Some(Kind::JoinKeys(are_nulls_equal)) => join_keys(stock, are_nulls_equal),
            Some(Kind::Deferred(())) => Some(Arc::new(DeferredExec(Arc::clone(stock))) as _),
            Some(Kind::Piecewise(())) => PiecewiseExec::of(stock),
            Some(Kind::Shared(())) => Some(Arc::new(SharedExec::alone(Arc::clone(stock))) as _),
            None => None,
        };
        node.ok_or_else(|| malformed("its input does not suit its kind"))
    }
}

impl Scan {
    fn restore(self, stock: &Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
        let (scan, stock) = (self, stock.downcast_ref::<DataSourceExec>());
        let config = stock.and_then(|stock| stock.data_source().downcast_ref::<FileScanConfig>());
        let mut config = config.ok_or_else(|| malformed("its input is not a file scan"))?.clone();
        if scan.files.len() != config.file_groups.iter().map(FileGroup::len).sum::<usize>() {
            return Err(malformed("the files do not match"));
        }
        let mut access = scan.files.into_iter();
        for group in &mut config.file_groups {
            let mut files = group.files().to_vec();
            files.iter_mut().zip(&mut access).for_each(|(file, access)| access.restore(file));
            *group = FileGroup::new(files);
        }
        let order = match scan.order {
            1 => Order::Stored,
            2 => Order::Reversed,
            3 => Order::RowGroupsReversed,
            4 => Order::Roughly(scan.column, SortOptions::new(scan.descending, scan.nulls_first)),
            _ => return Err(malformed("unknown order")),
        };
        let exec = HybridScanExec::try_new(config)?;
        let mut config = exec.config().clone();
        let row_index: PhysicalExprRef = Arc::new(ScalarFunctionExpr::try_new(
            Arc::new(FileRowIndexFunc::new().into()),
            Vec::new(),
            &exec.schema(),
            Arc::default(),
        )?);
        let stand_in = row_index_stand_in();
        let is_stand_in = |expr: &PhysicalExprRef| {
            expr.is::<CastExpr>() && expr.children() == stand_in.children()
        };
        let projection = replace(&exec.source().spec.projection, is_stand_in, &row_index)?;
        config.file_source = exec.source().with(|spec| {
            (spec.order, spec.projection, spec.is_mapped) = (order, projection, scan.is_mapped)
        });
        Ok(Arc::new(HybridScanExec::new(config, Placement::Distributed)))
    }
}
