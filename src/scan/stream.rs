//! One partition's stream: which device takes the next units, and how far ahead of the consumer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::array::RecordBatch;
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use futures::future::BoxFuture;
use futures::stream::{BoxStream, FuturesOrdered};
use futures::{FutureExt, StreamExt};

use super::file::Unit;
use super::pass::{Engine, Pass};
use super::queue::spawn;
use super::spare::Running;
use super::{Device, Order, Query, Queue};
use crate::decode::cpu::CpuDecoder;
use crate::decode::gpu::{Demand, Gpus};
use crate::{Error, Result};

/// A unit of fewer rows is not cut further to save memory.
const LEAST_ROWS: usize = 4096;
/// A scan aims for no more than this fraction of a finite pool. The stock scan reserves nothing,
/// so the operators above expect to have the pool to themselves.
const POOL_FRACTION: usize = 4;
/// GPU passes that one partition has in flight, at least.
const GPU_AHEAD: usize = 2;

/// A pass and the memory set aside for it, or the units that a GPU failed on.
enum Started {
    Pass(Box<Pass>, MemoryReservation),
    Failed(Vec<Unit>),
}

/// The state of one partition.
pub(crate) struct Partition {
    query: Arc<Query>,
    queue: Arc<Queue>,
    pool: Arc<dyn MemoryPool>,
    /// Empty. Each pass's reservation is made from it, and their sum is the partition's.
    memory: MemoryReservation,
    /// How many partitions the scan has.
    siblings: usize,
    _running: Running,
    /// Rows still to return, at most.
    limit: Option<usize>,
    /// Passes started ahead, in order, and the bytes of each.
    ahead: FuturesOrdered<BoxFuture<'static, Result<Started>>>,
    ahead_bytes: VecDeque<usize>,
    /// Units to read on the CPU before any other.
    rerun: VecDeque<Unit>,
    current: Option<(Box<Pass>, MemoryReservation)>,
    /// How many passes have been handed to the consumer.
    passes: usize,
    gpus: Option<Gpus>,
}

impl Partition {
    pub fn new(
        query: Arc<Query>,
        queue: Arc<Queue>,
        pool: &Arc<dyn MemoryPool>,
        name: String,
        limit: Option<usize>,
    ) -> Self {
        Self {
            _running: query.cores.enter(),
            query,
            queue,
            pool: Arc::clone(pool),
            memory: MemoryConsumer::new(name).register(pool),
            siblings: 1,
            limit,
            ahead: FuturesOrdered::new(),
            ahead_bytes: VecDeque::new(),
            rerun: VecDeque::new(),
            current: None,
            passes: 0,
            gpus: None,
        }
    }

    /// Makes it take only its part of the scan's memory.
    pub fn one_of(self, partitions: usize) -> Self {
        Self { siblings: partitions.max(1), ..self }
    }

    /// The batches. The stream ends at the first error, and frees everything when it ends.
    pub fn into_stream(self) -> BoxStream<'static, Result<RecordBatch>> {
        let next = |mut partition: Box<Self>| async move {
            Ok(partition.next_batch().await?.map(|batch| (batch, partition)))
        };
        futures::stream::try_unfold(Box::new(self), next).boxed()
    }

    async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        while self.limit != Some(0) {
            if let Some((pass, _)) = &mut self.current {
                if let Some(batch) = pass.next().await? {
                    let rows = batch.num_rows().min(self.limit.unwrap_or(usize::MAX));
                    self.limit = self.limit.map(|limit| limit - rows);
                    return Ok(Some(if rows < batch.num_rows() {
                        batch.slice(0, rows)
                    } else {
                        batch
                    }));
                }
                self.current = None;
                // Many passes in a row can return nothing, and the query may have been cancelled.
                tokio::task::yield_now().await;
            }
            match self.next_pass().boxed().await? {
                Some(Started::Pass(pass, memory)) => self.current = Some((pass, memory)),
                Some(Started::Failed(units)) => self.rerun.extend(units),
                None => break,
            }
            self.passes += 1;
        }
        Ok(None)
    }

    async fn next_pass(&mut self) -> Result<Option<Started>> {
        if self.query.options.device == Device::Gpu && self.gpus.is_none() {
            self.gpus = Some(Gpus::require(&self.query.options.gpu()).await?);
        }
        if let Some(unit) = self.rerun.pop_front() {
            let memory = self.memory.new_empty();
            memory.grow(unit.bytes());
            return self.on_cpu(unit, memory).await.map(Some);
        }
        loop {
            self.start_ahead().await?;
            // Rather than wait for the GPU, a partition whose order is free takes other work.
            let is_free = self.queue.sharers > 1 && self.query.options.device == Device::Auto;
            let started = match self.ahead.next().now_or_never() {
                Some(Some(started)) => Some(started),
                Some(None) => None,
                None if is_free => None,
                None => self.ahead.next().await,
            };
            if let Some(started) = started {
                self.ahead_bytes.pop_front();
                return started.map(Some);
            }
            let Some(unit) = self.queue.next().await? else {
                self.ahead_bytes.pop_front();
                return self.ahead.next().await.transpose();
            };
            if !self.ahead.is_empty() && !unit.file.source.is_local() {
                self.queue.put_back(vec![unit]);
                self.ahead_bytes.pop_front();
                return self.ahead.next().await.transpose();
            }
            if self.gpus.is_none() && unit.file.source.is_local() {
                let (unit, memory) = self.insist(unit)?;
                return self.on_cpu(unit, memory).await.map(Some);
            }
            // Another partition put it back after `start_ahead` had looked.
            self.queue.put_back(vec![unit]);
        }
    }

    /// Starts the passes that run in the background: those on a GPU, and those of remote files.
    async fn start_ahead(&mut self) -> Result<()> {
        let options = &self.query.options.clone();
        let sharers = self.queue.sharers;
        let gpu_ahead =
            |gpus: &Gpus| (options.gpu_streams * gpus.count()).div_ceil(sharers).max(GPU_AHEAD);
        loop {
            let is_first = self.ahead.is_empty();
            // A limit or a top-k may need only the first passes.
            let is_cautious = self.limit.is_some() || self.query.is_changing();
            let share =
                self.queue.remaining().0.checked_div(self.queue.sharers - 1).unwrap_or(usize::MAX);
            let most =
                if is_cautious { (1 << (2 * self.passes).min(16)).min(share) } else { share };
            if !is_first && self.ahead.len() >= most {
                return Ok(());
            }
            let unit = match is_first {
                true => self.queue.next().await?,
                false => self.queue.next().now_or_never().transpose()?.flatten(),
            };
            let Some(unit) = unit else {
                return Ok(());
            };
            let is_large =
                || self.queue.remaining().1.saturating_add(unit.bytes()) >= options.gpu_min_bytes;
            let gpus = match options.device {
                Device::Auto if (!is_cautious || self.passes > 1) && is_large() => {
                    Gpus::trusted(&options.gpu())
                }
                _ => self.gpus.clone(),
            };
            let is_local = unit.file.source.is_local();
            let has_room = self.ahead_bytes.iter().sum::<usize>() + unit.demand().stored_bytes
                <= options.prefetch_bytes;
            self.queue.put_back(vec![unit]);
            if let Some(gpus) = gpus.filter(|gpus| self.ahead.len() < gpu_ahead(gpus))
                && self.start_on_gpu(gpus).await?
            {
                continue;
            }
            let may_prefetch = is_first || has_room && self.ahead.len() < options.prefetch_passes;
            if self.gpus.is_some() || is_local || !may_prefetch {
                return Ok(());
            }
            let Some((unit, memory)) = self.take(is_first).await? else {
                return Ok(());
            };
            self.ahead_bytes.push_back(unit.demand().stored_bytes);
            self.ahead.push_back(spawn(self.on_cpu(unit, memory)));
        }
    }

    /// The next unit and its memory. Unless it is `needed`, there is none if either takes waiting.
    async fn take(&mut self, needed: bool) -> Result<Option<(Unit, MemoryReservation)>> {
        if needed {
            return self.queue.next().await?.map(|unit| self.insist(unit)).transpose();
        }
        let Some(unit) = self.queue.next().now_or_never().transpose()?.flatten() else {
            return Ok(None);
        };
        let (unit, memory) = (self.cut_to_share(unit), self.memory.new_empty());
        let is_spare = self.pool.reserved().saturating_add(unit.bytes()) <= self.allowance();
        if !is_spare || memory.try_grow(unit.bytes()).is_err() {
            self.queue.put_back(vec![unit]);
            return Ok(None);
        }
        Ok(Some((unit, memory)))
    }

    /// The bytes of the pool that the whole scan aims to stay under.
    fn allowance(&self) -> usize {
        match self.pool.memory_limit() {
            MemoryLimit::Finite(limit) => limit / POOL_FRACTION,
            _ => usize::MAX,
        }
    }

    /// As much of a unit as lets every partition hold two passes within the allowance.
    fn cut_to_share(&self, unit: Unit) -> Unit {
        let share = (self.allowance() / (2 * self.siblings)).max(1);
        let parts = unit.bytes().div_ceil(share).min(unit.rows.len() / LEAST_ROWS);
        // Finding a remote chunk's pages without an index takes a request for each.
        let is_indexed = |&leaf: &usize| unit.file.metadata.pages(unit.row_group, leaf).is_some();
        let is_cheap = || {
            unit.file.source.is_local()
                || unit.file.leaves.iter().all(is_indexed)
                || unit.bytes() > self.allowance()
        };
        if parts > 1 && is_cheap() { self.first_part(unit, parts) } else { unit }
    }

    /// Reserves memory for a unit, or for as much of it as the pool allows. The smallest part may
    /// overdraw a pool that others have filled, since they can spill and a scan cannot.
    fn insist(&self, unit: Unit) -> Result<(Unit, MemoryReservation)> {
        let (mut unit, memory) = (self.cut_to_share(unit), self.memory.new_empty());
        while let Err(error) = memory.try_grow(unit.bytes()) {
            if unit.rows.len() > LEAST_ROWS {
                unit = self.first_part(unit, 2);
            } else if matches!(self.pool.memory_limit(), MemoryLimit::Finite(limit) if limit < unit.bytes())
            {
                return Err(error.context(unit.file.metadata.name()).into());
            } else {
                memory.grow(unit.bytes());
                break;
            }
        }
        Ok((unit, memory))
    }

    /// Cuts a unit, and puts all but the first part back.
    fn first_part(&self, unit: Unit, parts: usize) -> Unit {
        let mut parts = unit.split(parts);
        if self.query.spec.order == Order::Reversed {
            parts.reverse();
        }
        self.queue.put_back(parts.split_off(1));
        parts.remove(0)
    }

    fn on_cpu(
        &self,
        unit: Unit,
        memory: MemoryReservation,
    ) -> impl Future<Output = Result<Started>> + use<> {
        let (query, limit) = (Arc::clone(&self.query), self.limit);
        async move {
            let decoder = Box::new(CpuDecoder::new(&query.metrics.decode));
            let pass = Pass::start(query, &[unit], Engine { decoder, gpu: false }, limit).await?;
            Ok(started(pass, memory))
        }
    }

    /// Gathers units into a GPU pass and starts it. In `auto`, that takes a free stream.
    async fn start_on_gpu(&mut self, gpus: Gpus) -> Result<bool> {
        let strict = self.gpus.is_some();
        // The last passes shrink, so that the cores and the GPU finish together.
        let fair =
            if strict { usize::MAX } else { self.queue.remaining().1 / (2 * self.queue.sharers) };
        let (target, room) =
            (self.query.options.gpu_pass_bytes.min(fair), gpus.pass_memory().max(1));
        let (mut units, mut demand, memory) =
            (Vec::new(), Demand::default(), self.memory.new_empty());
        while units.is_empty() || memory.size() < target {
            let needed = strict && units.is_empty() && self.ahead.is_empty();
            if strict
                && self.limit.is_none()
                && let Some(unit) = self.queue.next().await?
            {
                // Waiting for the next file to open lets small files share a pass.
                self.queue.put_back(vec![unit]);
            }
            let Some((mut unit, own)) = self.take(needed).await? else {
                break;
            };
            let size = unit.demand().device_bytes();
            if demand.device_bytes() + size > room {
                if !units.is_empty() {
                    self.queue.put_back(vec![unit]);
                    break;
                }
                unit = self.first_part(unit, size.div_ceil(room));
            }
            demand = demand + unit.demand();
            own.free();
            memory.grow(unit.bytes());
            units.push(unit);
            if self.limit.is_some() && self.passes == 0 {
                break;
            }
        }
        let (query, limit) = (Arc::clone(&self.query), self.limit);
        let decoder = (!strict && !units.is_empty())
            .then(|| gpus.try_decoder(demand, &query.metrics.decode))
            .flatten();
        if units.is_empty() || !strict && decoder.is_none() {
            self.queue.put_back(units);
            return Ok(false);
        }
        self.ahead_bytes.push_back(demand.stored_bytes);
        self.ahead.push_back(spawn(async move {
            let decoder = match decoder {
                Some(decoder) => decoder,
                None => gpus.decoder(demand, &query.metrics.decode).await?,
            };
            match Pass::start(Arc::clone(&query), &units, Engine { decoder, gpu: true }, limit)
                .await
            {
                Ok(pass) => Ok(started(pass, memory)),
                Err(Error::Device(cause)) if !strict => {
                    static LOGGED: AtomicBool = AtomicBool::new(false);
                    // The loss of a device has been logged where it was found.
                    if Gpus::trusted(&query.options.gpu()).is_some() && !LOGGED.swap(true, Relaxed)
                    {
                        log::info!("a pass is run again on the CPU: {cause}");
                    }
                    query.metrics.passes_rerun.add(1);
                    Ok(Started::Failed(units))
                }
                Err(error) => Err(error),
            }
        }));
        Ok(true)
    }
}

/// A page can reach past its unit, so a pass can hold more than was set aside.
fn started(pass: Pass, memory: MemoryReservation) -> Started {
    memory.grow(pass.held.saturating_sub(memory.size()));
    Started::Pass(Box::new(pass), memory)
}
