//! Calling the kernel, which blocks, from a task.

use std::sync::Arc;
use std::thread;

use delta_kernel::{Engine, KernelError, KernelResult};
use delta_kernel_default_engine::DefaultEngineBuilder;
use delta_kernel_default_engine::executor::TaskExecutor;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use object_store::ObjectStore;
use tokio::runtime::{EnterGuard, Handle};
use tokio::sync::oneshot;

use super::Log;
use crate::{Error, Result, STACK_BYTES, redact};

/// Leaves the kernel's I/O to the runtime of the query, whichever kind that is. The kernel's own
/// executors either need a multi-threaded one, or keep a thread that a fork would lose.
struct QueryRuntime(Handle);

impl TaskExecutor for QueryRuntime {
    type Guard<'a> = EnterGuard<'a>;

    fn block_on<T>(&self, task: T) -> T::Output
    where
        T: Future + Send + 'static,
        T::Output: Send + 'static,
    {
        self.0.block_on(task)
    }

    fn spawn<F>(&self, task: F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.0.spawn(task);
    }

    fn spawn_blocking<T, R>(&self, task: T) -> BoxFuture<'_, KernelResult<R>>
    where
        T: FnOnce() -> R + Send + 'static,
        R: Send + 'static,
    {
        self.0.spawn_blocking(task).map_err(KernelError::join_failure).boxed()
    }

    fn enter(&self) -> EnterGuard<'_> {
        self.0.enter()
    }
}

impl Log {
    /// Runs `work` on a thread of its own. On one of the runtime's blocking threads it could wait
    /// forever for another, which a local store needs.
    pub(super) async fn with_kernel<T: Send + 'static>(
        &self,
        store: Arc<dyn ObjectStore>,
        work: impl FnOnce(&dyn Engine) -> KernelResult<T> + Send + 'static,
    ) -> Result<T> {
        let runtime = Handle::try_current().map_err(|cause| Error::store(&self.name(), cause))?;
        let (sender, receiver) = oneshot::channel();
        let run = move || {
            let executor = Arc::new(QueryRuntime(runtime));
            let engine = DefaultEngineBuilder::new(store).with_task_executor(executor).build();
            // The query may have been dropped.
            sender.send(work(&engine)).ok();
        };
        let thread = thread::Builder::new().name("delta-log".into()).stack_size(STACK_BYTES);
        thread.spawn(run).map_err(|cause| Error::store(&self.name(), cause))?;
        let panicked = |_| Err(KernelError::generic("the log is damaged"));
        receiver.await.unwrap_or_else(panicked).map_err(|error| self.error(error))
    }

    fn name(&self) -> String {
        redact(self.root.as_str())
    }

    pub(super) fn error(&self, error: KernelError) -> Error {
        match error {
            KernelError::ObjectStore(cause) => Error::store(&self.name(), cause),
            other => {
                let cause = format!("cannot read this Delta table: {}", other.without_backtrace());
                Error::file(&self.name(), cause)
            }
        }
    }
}
