//! One pass on one device, and the async handle to it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use async_trait::async_trait;
use futures::channel::oneshot;
use parking_lot::Mutex;

use super::device::{Device, Jobs};
use super::memory::Arena;
use super::pages::Pages;
use super::pinned::{self, Pinned};
use super::queue::Queue;
use super::select::{self, Selection};
use super::stage::filter;
use super::stage::gather::Summary;
use super::stage::mask::Masks;
use super::{reader, runtime};
use crate::decode::{ColumnReader, Decoder, HostBuffer, Origin, Page, Program, RowMask, Slice};
use crate::{Error, Result};

/// A pass's state. Its methods block, so they run on the pass's own thread.
pub struct Pass {
    // Before the queue, whose end admits the next pass.
    pages: Pages,
    masks: Masks,
    pub queue: Queue,
}

/// Turns a bug into an error, so that the device is still waited for and the caller still woken.
fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::Device("the decoder panicked".into())))
}

impl Pass {
    /// Lets `work` queue what it will, and waits once for all of it.
    pub fn call<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.queue.begin()?;
        let queued = without_panic(|| work(self));
        let outcome = match (queued, self.queue.finish()) {
            (Err(error), _) | (_, Err(error)) => Err(error),
            (_, Ok(Some((label, fault)))) => Err(self.pages.error(label, fault)),
            (Ok(queued), Ok(None)) => Ok(queued),
        };
        self.pages.settle(&self.queue, outcome.is_ok());
        outcome
    }

    fn filter(&mut self, work: &[(Slice, Program)]) -> Result<Vec<RowMask>> {
        let packed =
            self.call(|pass| filter::launch(&mut pass.queue, &mut pass.pages, &pass.masks, work))?;
        Ok(self.masks.collect(&mut self.queue, packed))
    }

    /// Decodes a selection, into `kept` if it is to stay on the device, and lets `then` queue more.
    /// If strings outgrow the room that was guessed for them, it runs again with the true sizes.
    pub fn gather<T>(
        &mut self,
        slices: &[Slice],
        mut kept: Option<&mut Arena>,
        then: impl Fn(&mut Queue, &Selection) -> Result<T>,
    ) -> Result<(T, Vec<Summary>)> {
        let mut summaries = Vec::new();
        for _ in 0..2 {
            let (selection, more) = self.call(|Self { pages, masks, queue }| {
                let kept = kept.as_deref_mut();
                let selection = select::launch(queue, pages, masks, slices, kept, &summaries)?;
                then(queue, &selection).map(|more| (selection, more))
            })?;
            summaries = selection.summaries(&mut self.queue);
            if Selection::has_fit(&summaries) {
                return Ok((more, summaries));
            }
        }
        Err(Error::Device("the size of a selection changed between runs".into()))
    }

    fn select(&mut self, slices: &[Slice]) -> Result<Vec<Vec<Box<dyn ColumnReader>>>> {
        let (shapes, summaries) = self.gather(slices, None, reader::download)?;
        let mut shapes = shapes.into_iter();
        let readers = |slice: &Slice| {
            let chunks = slice.chunks.iter().zip(&mut shapes);
            chunks
                .map(|(chunk, shape)| reader::reader(&mut self.queue, chunk, shape, &summaries))
                .collect()
        };
        slices.iter().map(readers).collect()
    }
}

/// The [`Decoder`] of one pass on one GPU.
///
/// Its calls run on a thread of the device's, so they need no runtime and block none. A call whose
/// future is dropped runs to its end there, and only then is the pass's memory reused.
pub struct GpuDecoder {
    device: &'static Device,
    jobs: Jobs,
    uses_cache: bool,
    pass: Arc<Mutex<Pass>>,
}

impl GpuDecoder {
    pub(super) fn new(jobs: Jobs, queue: Queue, pages: Pages, uses_cache: bool) -> Self {
        let masks = Masks::default();
        Self {
            device: queue.device(),
            jobs,
            uses_cache,
            pass: Arc::new(Mutex::new(Pass { pages, masks, queue })),
        }
    }

    /// The ordinal of its device.
    pub fn ordinal(&self) -> usize {
        self.device.context.ordinal
    }

    /// Runs `work` on the pass's thread.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Pass) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        runtime::ensure_own_process()?;
        let (report, outcome) = oneshot::channel();
        let (pass, context) = (self.pass.clone(), self.device.context);
        let job = move || {
            if report.is_canceled() {
                return;
            }
            let outcome = context.enter(|| without_panic(|| work(&mut pass.lock())));
            // Whoever is woken may drop the decoder and expect its stream to be free.
            drop(pass);
            let _ = report.send(outcome);
            pinned::trim();
        };
        let _ = self.jobs.send(Box::new(job));
        (outcome.await)
            .unwrap_or_else(|_| Err(Error::Device("the device's thread has ended".into())))
    }
}

#[async_trait]
impl Decoder for GpuDecoder {
    fn read_buffer(&mut self, len: usize) -> Result<HostBuffer> {
        runtime::ensure_own_process()?;
        Ok(HostBuffer(Box::new(Pinned::take(self.device.context, len)?)))
    }

    fn resident_page(&mut self, origin: &Origin, offset: u64) -> Option<Arc<Page>> {
        let is_kept = self.uses_cache && origin.file.version.is_some();
        is_kept.then(|| self.device.cache.get((origin.file.clone(), offset)))?
    }

    async fn filter(&mut self, work: Vec<(Slice, Program)>) -> Result<Vec<RowMask>> {
        self.run(move |pass| pass.filter(&work)).await
    }

    async fn select(&mut self, slices: Vec<Slice>) -> Result<Vec<Vec<Box<dyn ColumnReader>>>> {
        self.run(move |pass| pass.select(&slices)).await
    }
}
