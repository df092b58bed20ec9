//! For tests: a DataFusion that loads a table through the FFI, as the `datafusion` package does.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::catalog::TableProvider;
use datafusion::datasource::empty::EmptyTable;
use datafusion::execution::TaskContextProvider;
use datafusion::physical_plan::collect;
use datafusion::prelude::SessionContext;
use datafusion_ffi::table_provider::{FFI_TableProvider, ForeignTableProvider};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::capsule::Batches;
use crate::error::OrRaise;
use crate::provider::{CODEC, PROVIDER};
use crate::runtime::Shared;

/// Runs `sql` in a stock session, in which `table` is named `t`.
#[pyfunction]
pub fn query_through_ffi(table: &Bound<'_, PyAny>, sql: String) -> PyResult<Batches> {
    let (py, ctx) = (table.py(), SessionContext::new());
    let functions: Arc<dyn TaskContextProvider> = Arc::new(ctx.clone());
    // Only to have the default codec made, as its own type is in a crate that we do not name.
    let nothing = EmptyTable::new(Arc::new(Schema::empty()));
    let codec = FFI_TableProvider::new(Arc::new(nothing), false, None, &functions, None)
        .logical_codec
        .clone();

    let codec = PyCapsule::new_with_value(py, codec, CODEC)?;
    let capsule =
        table.call_method1("__datafusion_table_provider__", (codec,))?.cast_into::<PyCapsule>()?;
    let pointer = capsule.pointer_checked(Some(PROVIDER))?.cast::<FFI_TableProvider>();
    // SAFETY: a capsule of this name holds a provider, and it is alive.
    let provider = unsafe { pointer.as_ref() }.clone();
    // The usual conversion would see that it is of this library, and go around the FFI.
    let foreign: Arc<dyn TableProvider> = Arc::new(ForeignTableProvider(provider));
    ctx.register_table("t", foreign).or_raise(py)?;
    let run = async move {
        let plan = ctx.sql(&sql).await?.create_physical_plan().await?;
        Ok(Batches { schema: plan.schema(), batches: collect(plan, ctx.task_ctx()).await? })
    };
    Shared::get(py)?.run(py, run)
}
