//! One pass's state on its device, and the calls on it. They block, so they run on a worker.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::device::Admission;
use super::memory::Arena;
use super::pages::LoadedPages;
use super::queue::Queue;
use super::reader;
use super::select::{self, Gathered};
use super::stage::gather::Summary;
use super::stage::mask::Masks;
use super::stage::{calculate, filter, fold};
use super::workers::Lane;
use crate::decode::{Calculation, ColumnReader, Measure, Program, RowMask, Slice, Totals};
use crate::{Error, Result};

/// Everything that a pass has on its device.
pub struct Workspace {
    pub pages: LoadedPages,
    masks: Masks,
    pub queue: Queue,
    /// Device memory that was set aside for the result of one call.
    result_bytes: usize,
    // Last, so that the pass that is admitted next finds this one's memory free.
    _admission: Admission,
}

/// Turns a bug into an error, so that the caller is still woken.
pub fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::Device("the decoder panicked".into())))
}

impl Workspace {
    /// The workspace of a pass that has just been admitted.
    pub fn new(admission: Admission, queue: Queue, result_bytes: usize) -> Self {
        let (pages, masks) = Default::default();
        Self { pages, masks, queue, result_bytes, _admission: admission }
    }

    /// Lets `plan` queue what it will, and waits once for all of it.
    pub fn call<T>(
        &mut self,
        lane: &mut Lane,
        plan: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let counters = self.queue.counters.clone();
        let outcome = without_panic(|| {
            let timer = counters.time_gpu_tables.start();
            self.queue.begin()?;
            let planned = plan(self)?;
            drop(timer);
            match self.queue.submit(lane)? {
                Some((label, fault)) => Err(self.pages.error(label, fault)),
                None => Ok(planned),
            }
        });
        outcome.inspect_err(|_| self.pages.forget())
    }

    /// See [`Decoder::filter`](crate::decode::Decoder::filter).
    pub fn filter(&mut self, lane: &mut Lane, work: &[(Slice, Program)]) -> Result<Vec<RowMask>> {
        let packed = self
            .call(lane, |own| filter::launch(&mut own.queue, &mut own.pages, &own.masks, work))?;
        Ok(self.masks.collect(&mut self.queue, packed))
    }

    /// See [`Decoder::filter_calculated`](crate::decode::Decoder::filter_calculated).
    pub fn filter_calculated(
        &mut self,
        lane: &mut Lane,
        work: &[Calculation],
    ) -> Result<Option<Vec<RowMask>>> {
        let calculated = self.call(lane, |Self { pages, masks, queue, .. }| {
            calculate::launch(queue, pages, masks, work)
        })?;
        Ok(calculated.and_then(|calculated| calculated.collect(&mut self.queue, &mut self.masks)))
    }

    /// See [`Decoder::fold`](crate::decode::Decoder::fold).
    pub fn fold(
        &mut self,
        lane: &mut Lane,
        work: &[Calculation],
        slots: usize,
        measures: &[Measure],
    ) -> Result<Option<Totals>> {
        let folded = self.call(lane, |Self { pages, masks, queue, .. }| {
            fold::launch(queue, pages, masks, work, (slots, measures))
        })?;
        Ok(folded.and_then(|folded| folded.collect(&mut self.queue, measures)))
    }

    /// Decodes the slices' rows, into `kept` if they are to stay on the device, and lets `then` queue
    /// more. If strings outgrow the room that was guessed for them, it runs again with the true sizes.
    pub fn gather<T>(
        &mut self,
        lane: &mut Lane,
        slices: &[Slice],
        mut kept: Option<&mut Arena>,
        then: impl Fn(&mut Queue, &Gathered) -> Result<T>,
    ) -> Result<(T, Vec<Summary>)> {
        let mut summaries = Vec::new();
        for _ in 0..2 {
            let (gathered, more) = self.call(lane, |Self { pages, masks, queue, .. }| {
                let kept = kept.as_deref_mut();
                let gathered = select::launch(queue, pages, masks, slices, kept, &summaries)?;
                then(queue, &gathered).map(|more| (gathered, more))
            })?;
            summaries = gathered.summaries(&mut self.queue);
            if Gathered::has_fit(&summaries) {
                return Ok((more, summaries));
            }
        }
        Err(Error::Device("the size of a result changed between runs".into()))
    }

    /// See [`Decoder::select`](crate::decode::Decoder::select). If more rows have passed the filter
    /// than the pass was admitted for, they come down in several calls.
    pub fn select(
        &mut self,
        lane: &mut Lane,
        mut slices: &[Slice],
    ) -> Result<Vec<Vec<Box<dyn ColumnReader>>>> {
        let mut readers = Vec::new();
        while !slices.is_empty() {
            let mut bytes = 0;
            let fitting = slices.iter().take_while(|slice| {
                bytes += select::result_bytes(slice);
                bytes <= self.result_bytes
            });
            let now;
            (now, slices) = slices.split_at(fitting.count().max(1));
            let (downloads, summaries) = self.gather(lane, now, None, reader::download)?;
            let mut downloads = downloads.into_iter();
            for slice in now {
                let own = (slice.chunks.iter().zip(&mut downloads)).map(|(chunk, download)| {
                    reader::reader(&mut self.queue, chunk, download, &summaries)
                });
                readers.push(own.collect::<Result<_>>()?);
            }
        }
        Ok(readers)
    }
}
