//! Has `COPY` write one file under another name first. DataFusion finishes the file that it is
//! writing even when the query fails, which would replace a good file with part of a result.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};

/// A file that is being written, and is removed unless it is published.
pub struct StagedFile {
    store: Arc<dyn ObjectStore>,
    written: Option<Path>,
    target: Path,
    is_local: bool,
}

impl StagedFile {
    /// Redirects `plan`, if it is a `COPY` to one file.
    pub async fn of(plan: &mut LogicalPlan, state: &SessionState) -> Result<Option<Self>> {
        let LogicalPlan::Copy(copy) = plan else {
            return Ok(None);
        };
        let url = ListingTableUrl::parse(&copy.output_url)?;
        let is_single = match copy.options.get("single_file_output") {
            Some(choice) => choice.eq_ignore_ascii_case("true"),
            None => !url.is_collection() && url.file_extension().is_some(),
        };
        if !is_single || !copy.partition_by.is_empty() {
            return Ok(None);
        }
        let (store, target) = (state.runtime_env().object_store(&url)?, url.prefix().clone());
        // An object store renames by copying, which is only worth it to protect an object.
        let is_local = url.scheme() == "file";
        if is_local || store.head(&target).await.is_ok() {
            // No listing takes a file with this extension for Parquet.
            copy.output_url += &format!(".{}.partial", std::process::id());
        }
        let written = Some(ListingTableUrl::parse(&copy.output_url)?.prefix().clone());
        Ok(Some(Self { store, written, target, is_local }))
    }

    pub async fn publish(mut self) -> Result<()> {
        if let Some(written) = self.written.as_ref().filter(|written| **written != self.target) {
            self.store.rename(written, &self.target).await?;
        }
        self.written = None;
        Ok(())
    }
}

impl Drop for StagedFile {
    /// A failure here only leaves a file that nothing reads.
    fn drop(&mut self) {
        let (Some(written), store) = (self.written.take(), Arc::clone(&self.store)) else {
            return;
        };
        match self.is_local {
            true => drop(std::fs::remove_file(format!("/{written}"))),
            false => drop(tokio::spawn(async move { store.delete(&written).await })),
        }
    }
}
