//! `FROM 'location'`: tables that a query names by their files.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{DynamicFileCatalog, TableProvider, UrlTableFactory};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::datasource::dynamic_file::DynamicListTableFactory;
use datafusion::execution::SessionState;
use datafusion::prelude::SessionContext;
use futures::future::BoxFuture;

use super::HybridTable;
use crate::parse_location;

/// Makes the table of the Parquet files at a location.
pub(crate) type OpenParquet =
    for<'a> fn(&'a SessionState, &'a str) -> BoxFuture<'a, Result<Arc<dyn TableProvider>>>;

/// Lets a session's queries name a location in place of a table, as in `FROM 'events/*.parquet'`.
/// Parquet is read as a [`HybridTable`], and other formats as DataFusion reads them.
///
/// SQL can then read any file that the process can, so
/// [`enable_hybrid_scan`](crate::HybridScanExt::enable_hybrid_scan) does not do this.
pub fn enable_file_tables(ctx: &SessionContext) {
    enable_file_tables_with(ctx, |state, location| {
        Box::pin(async move {
            let table = HybridTable::try_new(state, [location], Default::default()).await?;
            Ok(Arc::new(table) as Arc<dyn TableProvider>)
        })
    });
}

/// The same, with another kind of Parquet table.
pub(crate) fn enable_file_tables_with(ctx: &SessionContext, open: OpenParquet) {
    let stock = DynamicListTableFactory::default();
    stock.session_store().with_state(ctx.state_weak_ref());
    let catalogs = Arc::clone(ctx.state_ref().read().catalog_list());
    let files = Arc::new(FileTables { open, stock });
    ctx.register_catalog_list(Arc::new(DynamicFileCatalog::new(catalogs, files)));
}

#[derive(Debug)]
struct FileTables {
    open: OpenParquet,
    stock: DynamicListTableFactory,
}

impl FileTables {
    fn state(&self) -> Result<SessionState> {
        let session = self.stock.session_store().get_session().upgrade();
        session
            .and_then(|session| session.read().as_any().downcast_ref::<SessionState>().cloned())
            .ok_or_else(|| internal_datafusion_err!("the session has ended"))
    }
}

/// No shell has seen a string in SQL.
pub(crate) fn with_home(name: &str) -> String {
    match name.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => format!("{}/{rest}", home.display()),
        None => name.to_owned(),
    }
}

#[async_trait]
impl UrlTableFactory for FileTables {
    async fn try_new(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let is_location = name.contains(['/', '.', '*', '@']);
        if !is_location && !Path::new(name).exists() {
            return Ok(None);
        }
        let (name, state) = (with_home(name), self.state()?);
        let error = match (self.open)(&state, &name).await {
            Ok(table) => return Ok(Some(table)),
            Err(error) if name.ends_with(".parquet") || error.to_string().contains("Delta") => {
                return Err(error);
            }
            Err(error) => error,
        };
        // Only a location with no Parquet file, or one named file, can be of another format.
        let is_folder = parse_location(&name)
            .is_ok_and(|location| location.is_collection() && location.get_glob().is_none());
        if is_folder && !error.to_string().contains("no Parquet files") {
            return Err(error);
        }
        self.stock.try_new(&name).await.ok().flatten().map(Some).ok_or(error)
    }
}
