//! The threads and caches that a process's calls share, and waiting for them from Python.

use std::sync::Arc;
use std::time::Duration;

use datafusion::common::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion_hybrid_scan::STACK_BYTES;
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinHandle;

use crate::error::to_python;
use crate::memory::give_back_when_idle;

/// The longest that Ctrl-C goes unnoticed.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Shared {
    process: u32,
    runtime: Runtime,
    /// Holds the cache of footers.
    pub caches: Arc<RuntimeEnv>,
}

impl Shared {
    /// A forked child has none of its parent's threads, so it makes its own. The parent's runtime
    /// is leaked there, since dropping it would wait for those threads.
    pub fn get(_: Python<'_>) -> PyResult<&'static Self> {
        static CURRENT: Mutex<Option<&Shared>> = Mutex::new(None);
        let mut current = CURRENT.lock();
        if let Some(shared) = current.filter(|shared| !shared.is_inherited()) {
            return Ok(shared);
        }
        let runtime = Builder::new_multi_thread()
            .thread_name("hybrid-scan")
            .thread_stack_size(STACK_BYTES)
            .enable_all()
            .build()?;
        give_back_when_idle(runtime.handle().clone())?;
        let shared = Self { process: std::process::id(), runtime, caches: Arc::default() };
        Ok(current.insert(Box::leak(Box::new(shared))))
    }

    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    pub fn check_process(&self) -> PyResult<()> {
        match self.is_inherited() {
            true => Err(PyRuntimeError::new_err(
                "this read was started before a fork; start it again in this process",
            )),
            false => Ok(()),
        }
    }

    pub fn handle(&self) -> Handle {
        self.runtime.handle().clone()
    }

    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Task<T> {
        Task(self.runtime.spawn(work))
    }

    /// Runs `work` on the shared threads. A signal whose handler raises cancels it.
    pub fn run<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> PyResult<T> {
        self.check_process()?;
        let mut task = self.spawn(work);
        self.wait(py, task.join())?.map_err(|error| to_python(py, &error))
    }

    /// Waits without the GIL. The only error is one that a signal handler raises.
    pub fn wait<T: Send>(
        &self,
        py: Python<'_>,
        event: impl Future<Output = T> + Send,
    ) -> PyResult<T> {
        let mut event = std::pin::pin!(event);
        loop {
            py.check_signals()?;
            let slice = async { tokio::time::timeout(SIGNAL_INTERVAL, &mut event).await };
            if let Ok(outcome) = py.detach(|| self.block_on(slice)) {
                return Ok(outcome);
            }
        }
    }

    pub fn block_on<T>(&self, event: impl Future<Output = T>) -> T {
        self.runtime.block_on(event)
    }
}

/// Work that is cancelled when this is dropped.
pub struct Task<T>(JoinHandle<Result<T>>);

impl<T> Task<T> {
    /// A panic becomes an error, since it must not unwind into a consumer's C code.
    pub async fn join(&mut self) -> Result<T> {
        (&mut self.0).await.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
