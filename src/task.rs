//! Work that goes on whether or not anyone is polling for its result.

use datafusion::common::runtime::SpawnedTask;
use datafusion::error::DataFusionError;
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::Result;

/// Runs `work` as a task of its own, which ends if the result is dropped. Outside a tokio
/// runtime it runs as it is polled.
pub(crate) fn spawn<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> BoxFuture<'static, Result<T>> {
    if tokio::runtime::Handle::try_current().is_err() {
        return work.boxed();
    }
    let task = SpawnedTask::spawn(work);
    let cancelled = |error| DataFusionError::ExecutionJoin(Box::new(error));
    async move { task.join_unwind().await.map_err(cancelled)? }.boxed()
}
