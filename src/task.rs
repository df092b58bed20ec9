//! Work that goes on whether or not anyone is polling for its result.

use std::task::Poll;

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

/// Moves this task to where an idle thread can take it.
///
/// Tokio keeps the task that was woken last for the thread that woke it. So the partition that builds
/// a join's table holds up the sibling that waited for it. `yield_now` would not help, since it wakes
/// no other thread until this one runs out of work.
pub(crate) async fn step_aside() {
    let mut has_waited = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}
