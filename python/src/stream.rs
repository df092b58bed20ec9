//! One run of a query, read a batch at a time by Python or through the C stream interface.

use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use arrow::array::{RecordBatch, RecordBatchReader};
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use datafusion::common::Result;
use datafusion_hybrid_scan::ReadAhead;
use futures::TryStreamExt;
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use tokio::sync::mpsc;

use crate::capsule::Batches;
use crate::error::{OrRaise, message};
use crate::query::Query;
use crate::runtime::Task;

/// Batches that wait for the consumer, beyond what the query itself reads ahead.
const READY_BATCHES: usize = 1;
/// Batches stop being gathered after this long, since the consumer may want only the first few rows.
const GATHERING_TIME: Duration = Duration::from_millis(20);

enum State {
    /// Some consumers ask for a stream only to see its schema.
    Unstarted,
    Running(mpsc::Receiver<RecordBatch>, Task<()>),
    Ended,
}

#[pyclass(module = "hybrid_scan._native")]
pub struct Stream {
    query: Query,
    state: State,
    creator: ThreadId,
}

impl Stream {
    pub fn new(query: Query) -> Self {
        Self { query, state: State::Unstarted, creator: thread::current().id() }
    }

    async fn receive(&mut self) -> Result<Option<RecordBatch>> {
        if let State::Unstarted = self.state {
            let ((sender, receiver), query) = (mpsc::channel(READY_BATCHES), self.query.clone());
            let task = self.query.shared.spawn(async move {
                let mut batches = query.start(ReadAhead::Bounded).await?;
                while let Some(batch) = batches.try_next().await?
                    && sender.send(batch).await.is_ok()
                {}
                Ok(())
            });
            self.state = State::Running(receiver, task);
        }
        let State::Running(receiver, task) = &mut self.state else { return Ok(None) };
        if let Some(batch) = receiver.recv().await {
            return Ok(Some(batch));
        }
        let outcome = task.join().await;
        self.state = State::Ended;
        outcome.map(|()| None)
    }

    async fn receive_many(&mut self, mut rows: usize) -> Result<Vec<RecordBatch>> {
        let (start, mut batches) = (Instant::now(), Vec::new());
        while let Some(batch) = self.receive().await? {
            rows = rows.saturating_sub(batch.num_rows());
            batches.push(batch);
            if rows == 0 || start.elapsed() > GATHERING_TIME {
                break;
            }
        }
        Ok(batches)
    }

    /// The next batch, for a consumer that cannot pass an exception on.
    fn receive_or_interrupt(&mut self, py: Python<'_>) -> PyResult<Result<Option<RecordBatch>>> {
        let shared = self.query.shared;
        shared.wait(py, self.receive()).inspect_err(|error| {
            if error.is_instance_of::<PyKeyboardInterrupt>(py) {
                // SAFETY: it has no preconditions. Python raises again once the consumer returns.
                unsafe { pyo3::ffi::PyErr_SetInterrupt() }
            }
        })
    }
}

#[pymethods]
impl Stream {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&mut self, py: Python<'_>) -> PyResult<Option<Batches>> {
        self.gather(py, 0)
    }

    /// At least one batch, and up to about so many `rows`, for a consumer that pays for each call.
    fn gather(&mut self, py: Python<'_>, rows: usize) -> PyResult<Option<Batches>> {
        let shared = self.query.shared;
        shared.check_process()?;
        let batches = shared.wait(py, self.receive_many(rows))?.or_raise(py)?;
        Ok((!batches.is_empty()).then(|| Batches { schema: self.schema(), batches }))
    }
}

impl Iterator for Stream {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        let failure = |text: String| Some(Err(ArrowError::ExternalError(text.into())));
        let shared = self.query.shared;
        if shared.is_inherited() {
            return failure("this read was started before a fork".into());
        }
        // A consumer's own threads must not ask for the GIL: their caller may be holding it.
        let is_python = thread::current().id() == self.creator;
        let attached = is_python
            .then(|| Python::try_attach(|py| self.receive_or_interrupt(py).ok()))
            .flatten();
        match attached.unwrap_or_else(|| Some(shared.block_on(self.receive()))) {
            Some(Ok(batch)) => batch.map(Ok),
            Some(Err(error)) => failure(message(&error)),
            None => failure("the read was interrupted by a signal".into()),
        }
    }
}

impl RecordBatchReader for Stream {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.query.schema)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // Cancelling would take locks that a thread of the parent may have held at the fork.
        if self.query.shared.is_inherited() {
            std::mem::forget(std::mem::replace(&mut self.state, State::Ended));
        }
    }
}
