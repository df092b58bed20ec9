//! A table for another library's DataFusion, through `datafusion-ffi`.
//!
//! That library's stores, caches and `hybrid_scan.*` settings do not cross the boundary. So each scan
//! is planned and run in a session of our own, and the other library sees one node.

use std::ffi::CStr;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{self, TableProvider};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Column, Result, Statistics, project_schema};
use datafusion::datasource::TableType;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExprRef};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs, StatisticsContext,
    displayable,
};
use datafusion_ffi::proto::logical_extension_codec::FFI_LogicalExtensionCodec;
use datafusion_ffi::table_provider::FFI_TableProvider;
use datafusion_hybrid_scan::{HybridScanExt, HybridTable};
use itertools::Itertools;
use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::query::Plan;
use crate::session::Session;

pub const PROVIDER: &CStr = c"datafusion_table_provider";
pub const CODEC: &CStr = c"datafusion_logical_extension_codec";

#[pyclass(frozen, module = "hybrid_scan._native")]
pub struct Provider(Arc<SharedTable>);

#[pymethods]
impl Provider {
    /// Lists the files and reads their footers.
    #[new]
    fn new(py: Python<'_>, session: &Session, locations: Vec<String>) -> PyResult<Self> {
        session.ctx.enable_hybrid_scan();
        let table = session.open_table(py, locations)?;
        Ok(Self(Arc::new(SharedTable { session: session.clone(), table })))
    }

    /// `codec` is the other library's, and lets its own functions be in filters.
    fn export<'py>(&self, codec: &Bound<'py, PyCapsule>) -> PyResult<Bound<'py, PyCapsule>> {
        let (py, shared) = (codec.py(), self.0.session.shared);
        shared.check_process()?;
        let pointer = codec.pointer_checked(Some(CODEC))?.cast::<FFI_LogicalExtensionCodec>();
        // SAFETY: a capsule of this name holds a codec, and it is alive. The caller has checked
        // that the `datafusion` package, if that made it, has our version and so our layout.
        let (codec, theirs) = unsafe { (pointer.as_ref(), (pointer.as_ref().version)()) };
        let ours = datafusion_ffi::version();
        if theirs != ours {
            let cause = format!("this table is for DataFusion {ours}, not {theirs}");
            return Err(PyImportError::new_err(cause));
        }
        let (table, runtime) = (Arc::clone(&self.0), Some(shared.handle()));
        let provider = FFI_TableProvider::new_with_ffi_codec(table, true, runtime, codec.clone());
        PyCapsule::new_with_value(py, provider, PROVIDER)
    }
}

struct SharedTable {
    session: Session,
    table: Arc<HybridTable>,
}

impl fmt::Debug for SharedTable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(&self.table, f)
    }
}

#[async_trait]
impl TableProvider for SharedTable {
    fn schema(&self) -> SchemaRef {
        self.table.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    /// A filter that stayed in the other library's plan could not be moved into the scan later.
    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Exact; filters.len()])
    }

    async fn scan(
        &self,
        _: &dyn catalog::Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan> {
        let Session { shared, ctx } = &self.session;
        let schema = project_schema(&self.schema(), projection.map(<[usize]>::to_vec).as_ref())?;
        let mut frame = ctx.read_table(Arc::clone(&self.table) as Arc<dyn TableProvider>)?;
        if let Some(filter) = conjunction(unnormalize_cols(filters.to_vec())) {
            frame = frame.filter(filter)?;
        }
        let names = schema.fields().iter().map(|field| field.name());
        let columns = names.map(|name| Expr::Column(Column::new_unqualified(name))).collect_vec();
        let frame = frame.select(columns)?.limit(0, limit)?;
        let inner = shared.spawn(async move { frame.create_physical_plan().await }).join().await?;
        let properties = PlanProperties::new(
            EquivalenceProperties::new(inner.schema()),
            Partitioning::UnknownPartitioning(inner.properties().partitioning.partition_count()),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Ok(Arc::new(SealedExec { inner, context: ctx.task_ctx(), properties: properties.into() }))
    }
}

/// Runs a plan in the context that it was made for, whatever it is given.
struct SealedExec {
    inner: Plan,
    context: Arc<TaskContext>,
    properties: Arc<PlanProperties>,
}

impl fmt::Debug for SealedExec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl DisplayAs for SealedExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let plan = displayable(&*self.inner).indent(false).to_string();
        f.write_str(&plan.lines().map(str::trim).join(" <- "))
    }
}

impl ExecutionPlan for SealedExec {
    fn name(&self) -> &'static str {
        "HybridScan"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.inner.execute(partition, Arc::clone(&self.context))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.inner.metrics()
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        StatisticsContext::new().compute(&*self.inner, args)
    }
}
