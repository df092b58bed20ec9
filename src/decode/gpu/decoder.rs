//! The async handle to one pass on one GPU.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use bytes::Bytes;
use futures::channel::oneshot;
use parking_lot::Mutex;

use super::cache::{CacheLimit, Claim, Entry};
use super::device::Gpu;
use super::exit::ensure_own_process;
use super::instructions::MOST_STEPS;
use super::pages::Reads;
use super::workers::Lane;
use super::workspace::{Workspace, without_panic};
use super::{keep, pinned, upload};
use crate::decode::{
    Cached, Calculation, Calls, Capabilities, Chunk, ChunkKey, ColumnReader, Counters, Decoder,
    Demand, Fill, Measure, PageMemory, Program, RowMask, Slice, Totals, WholeChunk,
};
use crate::{Error, Result};

/// A dictionary of up to this many entries is tested on the host, where finding that nothing passes
/// saves reading the pages. The kernels test a larger one.
pub const HOST_TESTED_ENTRIES: usize = 4096;

/// A pass's dealings with the cache.
pub struct CacheUse {
    pub limit: CacheLimit,
    /// Device memory that the pass can still spend on loading whole chunks. A pass over a part of
    /// a row group was not admitted for all of it.
    pub spare_bytes: usize,
    pub claims: HashMap<ChunkKey, Claim>,
}

/// The [`Decoder`] of one pass on one GPU.
///
/// Its calls run on threads of the device's, so they need no runtime and block none. A call whose
/// future is dropped runs to its end there, and only then is the pass's memory reused.
pub struct GpuDecoder {
    gpu: &'static Gpu,
    streams: usize,
    counters: Arc<Counters>,
    cache: Option<CacheUse>,
    workspace: Arc<Mutex<Workspace>>,
}

impl GpuDecoder {
    pub(super) fn new(workspace: Workspace, streams: usize, cache: Option<CacheUse>) -> Self {
        let (gpu, counters) = (workspace.queue.gpu, Arc::clone(&workspace.queue.counters));
        Self { gpu, streams, counters, cache, workspace: Arc::new(Mutex::new(workspace)) }
    }

    /// The ordinal of its device.
    #[cfg(feature = "internals")]
    pub fn ordinal(&self) -> usize {
        self.gpu.context.ordinal
    }

    /// Runs `work` on a worker, once one of the streams is free.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Workspace, &mut Lane) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        ensure_own_process()?;
        let timer = self.counters.time_gpu_queued.start();
        let worker = self.gpu.workers.borrow(self.streams).await?;
        drop(timer);
        let (report, outcome) = oneshot::channel();
        let (workspace, context) = (Arc::clone(&self.workspace), self.gpu.context);
        worker.run(
            move |lane| context.enter(|| without_panic(|| work(&mut workspace.lock(), lane))),
            move |outcome| {
                let _ = report.send(outcome);
                pinned::trim();
            },
        );
        (outcome.await)
            .unwrap_or_else(|_| Err(Error::Device("the device's thread has ended".into())))
    }
}

impl PageMemory for GpuDecoder {
    fn read(&mut self, len: usize, fill: Fill) -> Result<Bytes> {
        ensure_own_process()?;
        self.workspace.lock().queue.staging.read(len, fill)
    }
}

#[async_trait]
impl Decoder for GpuDecoder {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            calls: Calls::Queued,
            calculated_steps: MOST_STEPS,
            has_cache: self.cache.is_some(),
            host_tested_entries: HOST_TESTED_ENTRIES,
            takes_stored: upload::takes_stored,
        }
    }

    fn look_up(&mut self, key: &ChunkKey, demand: Demand) -> Cached {
        let Some(cache) = self.cache.as_mut().filter(|_| key.file.version.is_some()) else {
            return Cached::No;
        };
        let loading_bytes = demand.stored_bytes + demand.scratch_bytes;
        let fits = loading_bytes <= cache.spare_bytes && demand.plain_bytes <= cache.limit.bytes;
        match self.gpu.cache.entry(key) {
            Entry::Found(chunk) => {
                self.counters.cache_hits.fetch_add(1, Relaxed);
                Cached::Yes(chunk.fresh_copy())
            }
            Entry::Vacant(claim) if fits => {
                cache.spare_bytes -= loading_bytes;
                cache.claims.insert(key.clone(), claim);
                Cached::Wanted
            }
            Entry::Vacant(_) | Entry::Loading => Cached::No,
        }
    }

    async fn keep(&mut self, chunks: Vec<(ChunkKey, Chunk)>) -> Result<Vec<Option<WholeChunk>>> {
        let Some(CacheUse { limit, claims, .. }) = &mut self.cache else {
            return Ok(chunks.iter().map(|_| None).collect());
        };
        let (claims, chunks): (Vec<_>, Vec<_>) =
            chunks.into_iter().map(|(key, chunk)| (claims.remove(&key), chunk)).unzip();
        let limit = *limit;
        let kept = self.run(move |workspace, lane| keep::keep(workspace, lane, &chunks, limit));
        let add = |(chunk, claim): (Option<WholeChunk>, Option<Claim>)| {
            let (chunk, claim) = chunk.zip(claim)?;
            claim.fulfil(Arc::new(chunk.fresh_copy()));
            Some(chunk)
        };
        Ok(kept.await?.into_iter().zip(claims).map(add).collect())
    }

    fn load_early(&mut self, chunk: Chunk) {
        // Whether a dictionary of strings is read on the device depends on how many rows pass.
        let reads = Reads::dictionary_if(!chunk.column.is_bytes());
        self.workspace.lock().pages.load_early(chunk, reads);
    }

    async fn filter(&mut self, work: Vec<(Slice, Program)>) -> Result<Vec<RowMask>> {
        self.run(move |workspace, lane| workspace.filter(lane, &work)).await
    }

    async fn filter_calculated(&mut self, work: Vec<Calculation>) -> Result<Option<Vec<RowMask>>> {
        self.run(move |workspace, lane| workspace.filter_calculated(lane, &work)).await
    }

    async fn fold(
        &mut self,
        work: Vec<Calculation>,
        slots: usize,
        measures: Vec<Measure>,
    ) -> Result<Option<Totals>> {
        self.run(move |workspace, lane| workspace.fold(lane, &work, slots, &measures)).await
    }

    async fn select(&mut self, slices: Vec<Slice>) -> Result<Vec<Vec<Box<dyn ColumnReader>>>> {
        self.run(move |workspace, lane| workspace.select(lane, &slices)).await
    }
}
