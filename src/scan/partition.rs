//! One partition's stream. It carries out what its `schedule` decides.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::RecordBatch;
use datafusion::execution::memory_pool::MemoryPool;
use futures::future::{BoxFuture, MaybeDone, maybe_done};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use tokio::sync::Semaphore;

use super::budget::{Budget, Grant};
use super::devices::{GpuOffer, cpu_decoder};
use super::pass::Pass;
use super::planner::{Filled, PassPlan, PassSize};
use super::schedule::{Action, GpuRole, Limits, Next, ReadAhead, Situation};
use super::spare::Running;
use super::unit::Unit;
use super::unit_queue::Front;
use super::{Execution, Query, UnitQueue};
use crate::Result;
use crate::aggregate::Folder;
use crate::task::{spawn, step_aside};

/// A unit of fewer rows is not cut further to save memory.
const LEAST_ROWS: usize = 4096;
/// The rows that one pass of a [`ReadAhead::Bounded`] read decodes before its consumer gets to it.
const DECODED_AHEAD: usize = 64 << 20;

/// A pass of fewer bytes ends before another thread has woken up for the next.
const WORTH_A_TASK: usize = 512 << 10;

/// What becomes of a pass that was started.
enum Outcome {
    Ready(Box<Pass>, Grant),
    /// A GPU failed on these units, before any of their rows was returned.
    Failed(Vec<Unit>),
}

/// When the rows of a pass will be asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Now,
    Later,
}

/// A pass that runs as a task.
struct Ahead {
    outcome: MaybeDone<BoxFuture<'static, Result<Outcome>>>,
    stored_bytes: usize,
}

/// The threads that decode an ordered read's passes side by side.
#[derive(Clone)]
struct Threads {
    count: usize,
    permits: Arc<Semaphore>,
    read_ahead: ReadAhead,
    /// Small units share a pass up to this size.
    gathered_bytes: usize,
}

/// The state of one partition.
pub(crate) struct Partition {
    query: Arc<Query>,
    queue: Arc<UnitQueue>,
    budget: Budget,
    partitions: usize,
    /// Set if it may take its siblings' work.
    siblings: Option<Arc<Execution>>,
    /// Its position among them.
    number: usize,
    threads: Option<Threads>,
    /// Rows still to return, at most.
    limit: Option<usize>,
    /// Set if it returns states instead of rows.
    folder: Option<Box<Folder>>,
    required_gpus: Option<GpuOffer>,
    ahead: VecDeque<Ahead>,
    /// Units to read on the CPU before any other.
    rerun: Arc<UnitQueue>,
    returned_passes: usize,
    _running: Option<Running>,
}

impl Partition {
    /// One of so many `partitions` of a scan. `name` is what the memory pool calls it.
    pub fn new(
        query: Arc<Query>,
        queue: Arc<UnitQueue>,
        (pool, name): (&Arc<dyn MemoryPool>, String),
        partitions: usize,
    ) -> Self {
        Self {
            _running: Some(query.cores.enter()),
            query,
            queue,
            budget: Budget::new(pool, name, partitions),
            partitions: partitions.max(1),
            siblings: None,
            number: 0,
            threads: None,
            limit: None,
            folder: None,
            required_gpus: None,
            ahead: VecDeque::new(),
            rerun: Arc::new(UnitQueue::of_units(Vec::new())),
            returned_passes: 0,
        }
    }

    /// Makes it return no more than `limit` rows.
    pub fn with_limit(self, limit: Option<usize>) -> Self {
        Self { limit, ..self }
    }

    /// Makes it return the states of its rows, if there is a `folder` for its query's folding.
    pub fn with_folder(self, folder: Option<Folder>) -> Self {
        Self { folder: folder.map(Box::new), ..self }
    }

    /// Lets it take other partitions' work once its own is done, and return rows in any order.
    pub fn helping(self, siblings: Arc<Execution>, number: usize) -> Self {
        Self { siblings: Some(siblings), number, ..self }
    }

    /// Makes it decode on `count` threads at once. Its rows still come in order.
    pub fn on_threads(self, count: usize, read_ahead: ReadAhead) -> Self {
        self.query.cores.allowed.store(count, Relaxed);
        let gathered_bytes = if self.queue.is_local() { WORTH_A_TASK } else { 0 };
        let threads =
            Threads { count, permits: Arc::new(Semaphore::new(count)), read_ahead, gathered_bytes };
        // The threads count as running instead of the partition, which only hands their rows on.
        if count > 1 { Self { threads: Some(threads), _running: None, ..self } } else { self }
    }

    /// The batches. The stream ends at the first error, and frees everything when it ends.
    pub fn into_stream(self) -> BoxStream<'static, Result<RecordBatch>> {
        let next = |(mut partition, mut current): (Box<Self>, Option<_>)| async move {
            partition.siblings.iter().for_each(|all| all.note_asked(partition.number));
            if partition.returned_passes == 0 && partition.partitions > 1 {
                step_aside().await;
            }
            let batch = partition.next_batch(&mut current).await?;
            if let (Some(all), Some(_)) = (&partition.siblings, &batch) {
                all.note_answered(partition.number);
            }
            Ok(batch.map(|batch| (batch, (partition, current))))
        };
        futures::stream::try_unfold((Box::new(self), None), next).boxed()
    }

    async fn next_batch(
        &mut self,
        current: &mut Option<(Box<Pass>, Grant)>,
    ) -> Result<Option<RecordBatch>> {
        while self.limit != Some(0) {
            if let Some((pass, _)) = current {
                if let Some(folder) = &mut self.folder {
                    if let Some(states) = folder.pop() {
                        return Ok(Some(states));
                    }
                    if pass.fold_next(folder)? {
                        tokio::task::coop::consume_budget().await;
                        continue;
                    }
                } else if let Some(batch) = pass.next().await? {
                    let rows = batch.num_rows().min(self.limit.unwrap_or(usize::MAX));
                    self.limit = self.limit.map(|limit| limit - rows);
                    let is_cut = rows < batch.num_rows();
                    return Ok(Some(if is_cut { batch.slice(0, rows) } else { batch }));
                }
                *current = None;
                // Many passes in a row can return nothing, and the query may have been cancelled.
                match self.threads {
                    None => tokio::task::yield_now().await,
                    // After a yield, this thread would first run the pass that it has just started,
                    // and the others would get none meanwhile.
                    Some(_) => tokio::task::coop::consume_budget().await,
                }
            }
            *current = self.next_pass().boxed().await?;
            self.returned_passes += 1;
            if current.is_none() {
                self.limit = Some(0);
            }
        }
        self.folder.as_mut().map_or(Ok(None), |folder| folder.flush().map(|()| folder.pop()))
    }

    /// Follows the schedule until there is a pass whose rows come next.
    async fn next_pass(&mut self) -> Result<Option<(Box<Pass>, Grant)>> {
        if self.required_gpus.is_none() {
            self.required_gpus = GpuOffer::required(&self.query).await?;
        }
        let (mut pass, mut is_gpu_full, mut is_memory_short) = (None, false, false);
        loop {
            let (queue, front) = self.front()?;
            let caution = Limits::caution(&self.query, self.limit, self.returned_passes);
            let gpus = self.gpus(&front, caution);
            let next_bytes = match &front {
                Front::Unit(unit) => unit.demand().stored_bytes.min(self.cpu_size().unit_bytes),
                _ => 0,
            };
            let situation = Situation {
                next: self.kind_of(&front),
                gpu: gpus.as_ref().map_or(GpuRole::None, |gpus| gpus.role),
                has_pass: pass.is_some(),
                ahead: self.ahead.len(),
                ahead_bytes: self.ahead_bytes() + next_bytes,
                is_oldest_ready: (self.ahead.front_mut())
                    .is_some_and(|oldest| (&mut oldest.outcome).now_or_never().is_some()),
                is_order_free: self.siblings.is_some(),
                is_gpu_full,
                is_memory_short,
            };
            if !situation.has_pass
                && let Front::Unit(unit) = self.rerun.front()?
            {
                pass = self.run_here(&Arc::clone(&self.rerun), &unit).await?;
                continue;
            }
            let need =
                if situation.has_pass || !self.ahead.is_empty() { Need::Later } else { Need::Now };
            match (situation.action(&self.limits(gpus.as_ref(), caution)), front, gpus) {
                (Action::StartOnGpu, Front::Unit(unit), Some(gpus)) => {
                    let mut size = gpus.pass_size(self.partitions);
                    size.gathered_bytes = size.gathered_bytes.min(queue.most_bytes());
                    match self.grant(&unit, &size, need)? {
                        Some(grant) => {
                            is_gpu_full = !self.start_on_gpu(&queue, gpus, grant).await?
                        }
                        None => is_memory_short = true,
                    }
                }
                (Action::StartAhead, Front::Unit(unit), _) => {
                    match self.grant(&unit, &self.cpu_size(), need)? {
                        Some(grant) => self.start_ahead(&queue, grant)?,
                        None => is_memory_short = true,
                    }
                }
                (Action::RunHere, Front::Unit(unit), _) => {
                    pass = self.run_here(&queue, &unit).await?
                }
                (Action::TakeOldest, ..) => {
                    pass = self.take_oldest().await?;
                    (is_gpu_full, is_memory_short) = (false, false);
                }
                (Action::AwaitUnit, Front::Opening(opening), _) => drop(opening.await),
                (Action::Finish, ..) if self.expects_siblings() => tokio::task::yield_now().await,
                (Action::ReturnRows | Action::Finish, ..) => return Ok(pass),
                (action, ..) => unreachable!("{action:?} in {situation:?}"),
            }
        }
    }

    /// The queue to take from next, which is a sibling's once its own is empty, and its front.
    fn front(&self) -> Result<(Arc<UnitQueue>, Front)> {
        let mut queue = Arc::clone(&self.queue);
        loop {
            let front = queue.front()?;
            // A partition that has much ahead leaves a sibling's last units to that sibling.
            let busiest = || self.siblings.as_ref()?.busiest_queue(2 * self.ahead_bytes());
            match matches!(front, Front::Nothing).then(busiest).flatten() {
                Some(busiest) => queue = busiest,
                None => return Ok((queue, front)),
            }
        }
    }

    fn expects_siblings(&self) -> bool {
        self.siblings.as_ref().is_some_and(|all| all.opener.is_large && all.expects_siblings())
    }

    fn ahead_bytes(&self) -> usize {
        self.ahead.iter().map(|ahead| ahead.stored_bytes).sum()
    }

    fn kind_of(&self, front: &Front) -> Next {
        match front {
            Front::Unit(unit) if self.threads.is_some() || unit.file().source.is_remote() => {
                Next::Ahead
            }
            Front::Unit(_) => Next::Local,
            Front::Opening(_) => Next::Opening,
            Front::Nothing => Next::Nothing,
        }
    }

    fn gpus(&self, front: &Front, caution: Option<usize>) -> Option<GpuOffer> {
        // The cores are quicker to the first rows, which may be all that a cautious scan needs.
        let is_warm =
            caution.is_none() || self.returned_passes > 1 || self.query.options.gpu_cache_bytes > 0;
        let optional = || {
            (is_warm && matches!(front, Front::Unit(_))).then(|| GpuOffer::optional(&self.query))
        };
        self.required_gpus.clone().or_else(|| optional().flatten())
    }

    fn limits(&self, gpus: Option<&GpuOffer>, caution: Option<usize>) -> Limits {
        let gpu_passes = gpus.map_or(0, |gpus| gpus.passes_ahead(self.partitions));
        let limits = Limits { gpu_passes, caution, ..Limits::prefetch(&self.query.options) };
        match &self.threads {
            Some(Threads { count, read_ahead: ReadAhead::Bounded, .. }) => {
                Limits { cpu_passes: 2 * count, cpu_bytes: usize::MAX, ..limits }
            }
            Some(Threads { count, .. }) => Limits {
                cpu_passes: limits.cpu_passes.max(2 * count),
                cpu_bytes: limits.cpu_bytes.max(2 * count * self.query.options.pass_bytes),
                ..limits
            },
            None => limits,
        }
    }

    /// The size of a CPU pass.
    fn cpu_size(&self) -> PassSize {
        let sharers = match (&self.threads, &self.siblings) {
            (Some(threads), _) => threads.count,
            (None, Some(_)) => self.partitions,
            (None, None) => 1,
        };
        let gathered_bytes = self.threads.as_ref().map_or(0, |threads| threads.gathered_bytes);
        let share_bytes = match sharers > 1 && self.queue.is_local() {
            true => self.query.progress.remaining_bytes() / sharers,
            false => usize::MAX,
        };
        PassSize { gathered_bytes, share_bytes, ..PassSize::shared(&self.query, sharers) }
    }

    /// Memory for a pass of up to `size` that starts with `unit`. For one that is needed later,
    /// there is none if the pool has none to spare.
    fn grant(&self, unit: &Unit, size: &PassSize, need: Need) -> Result<Option<Grant>> {
        let least = (unit.bytes() as f64 * LEAST_ROWS as f64 / unit.rows.len() as f64) as usize;
        let wanted = unit.bytes().min(size.unit_bytes).max(size.gathered_bytes);
        let least = least.min(unit.bytes()).min(wanted);
        let wanted = wanted.min(self.budget.pass_bytes()).max(least);
        if need == Need::Later {
            // A unit that cannot be cut to that size would hold far more than was granted.
            return Ok(self.budget.offer(wanted.max(unit.indivisible_bytes())));
        }
        let name = unit.file().metadata.name();
        Ok(Some(self.budget.insist(wanted, least).map_err(|error| error.context(name))?))
    }

    /// Takes the units of a CPU pass. There are none if a sibling has just taken them.
    fn plan_for_cpu(&self, queue: &UnitQueue, grant: &Grant) -> Result<Option<PassPlan>> {
        let (mut plan, size) = (PassPlan::default(), self.cpu_size().at_most(grant.bytes()));
        while queue.fill(&mut plan, &size, &self.query.spec.order) == Filled::OutOfUnits
            && matches!(queue.front()?, Front::Unit(_))
        {}
        self.query.progress.note_taken(plan.bytes);
        Ok((!plan.units.is_empty()).then_some(plan))
    }

    async fn run_here(
        &mut self,
        queue: &UnitQueue,
        unit: &Unit,
    ) -> Result<Option<(Box<Pass>, Grant)>> {
        let grant =
            self.grant(unit, &self.cpu_size(), Need::Now)?.expect("a needed pass gets memory");
        let Some(plan) = self.plan_for_cpu(queue, &grant)? else {
            return Ok(None);
        };
        let pass = Pass::start(&self.query, &plan, cpu_decoder(&self.query), self.limit).await?;
        grant.settle(pass.held);
        Ok(Some((pass, grant)))
    }

    fn start_ahead(&mut self, queue: &UnitQueue, grant: Grant) -> Result<()> {
        let Some(plan) = self.plan_for_cpu(queue, &grant)? else {
            return Ok(());
        };
        let (query, limit, threads) = (Arc::clone(&self.query), self.limit, self.threads.clone());
        self.push_ahead(plan.demand().stored_bytes, async move {
            // A remote pass mostly waits, so it takes a thread only once its bytes have come.
            let is_remote = plan.units[0].file().source.is_remote();
            let early_turn = Threads::turn(threads.as_ref().filter(|_| !is_remote), &query).await;
            let mut pass = Pass::start(&query, &plan, cpu_decoder(&query), limit).await?;
            grant.settle(pass.held);
            let late_turn = Threads::turn(threads.as_ref().filter(|_| is_remote), &query).await;
            Threads::decode_ahead(threads.as_ref(), &mut pass).await?;
            drop((early_turn, late_turn));
            Ok(Outcome::Ready(pass, grant))
        });
        Ok(())
    }

    /// Gathers units into a GPU pass and starts it. Returns false if the GPUs turn it down.
    async fn start_on_gpu(
        &mut self,
        queue: &UnitQueue,
        gpus: GpuOffer,
        grant: Grant,
    ) -> Result<bool> {
        let mut size = gpus.pass_size(self.partitions).at_most(grant.bytes());
        if self.limit.is_some() && self.returned_passes == 0 {
            size.gathered_bytes = 0;
        }
        let mut plan = PassPlan::default();
        while queue.fill(&mut plan, &size, &self.query.spec.order) == Filled::OutOfUnits {
            match queue.front()? {
                Front::Unit(_) => {}
                // Waiting for the next file to open lets small files share a pass.
                Front::Opening(opening) if gpus.role == GpuRole::Only && self.limit.is_none() => {
                    drop(opening.await)
                }
                Front::Opening(_) | Front::Nothing => break,
            }
        }
        if plan.units.is_empty() {
            return Ok(true);
        }
        let decoder = gpus.try_decoder(plan.demand());
        if decoder.is_none() && gpus.role == GpuRole::Helping {
            self.queue.put_back(plan.units);
            return Ok(false);
        }
        self.query.progress.note_taken(plan.bytes);
        grant.settle(plan.bytes);
        let (query, limit, threads) = (Arc::clone(&self.query), self.limit, self.threads.clone());
        self.push_ahead(plan.demand().stored_bytes, async move {
            let start = async {
                let decoder = match decoder {
                    Some(decoder) => decoder,
                    None => gpus.decoder(plan.demand()).await?,
                };
                Pass::start(&query, &plan, decoder, limit).await
            };
            let mut pass = match start.await {
                Err(error) if gpus.forgives(&error) => return Ok(Outcome::Failed(plan.units)),
                started => started?,
            };
            grant.settle(pass.held);
            let _turn = Threads::turn(threads.as_ref(), &query).await;
            Threads::decode_ahead(threads.as_ref(), &mut pass).await?;
            Ok(Outcome::Ready(pass, grant))
        });
        Ok(true)
    }

    fn push_ahead(
        &mut self,
        stored_bytes: usize,
        pass: impl Future<Output = Result<Outcome>> + Send + 'static,
    ) {
        self.ahead.push_back(Ahead { outcome: maybe_done(spawn(pass)), stored_bytes });
    }

    async fn take_oldest(&mut self) -> Result<Option<(Box<Pass>, Grant)>> {
        let Ahead { mut outcome, .. } = self.ahead.pop_front().expect("there is a pass ahead");
        (&mut outcome).await;
        match std::pin::Pin::new(&mut outcome).take_output().expect("it has finished")? {
            Outcome::Ready(pass, grant) => Ok(Some((pass, grant))),
            Outcome::Failed(units) => {
                self.rerun.put_back(units);
                Ok(None)
            }
        }
    }
}

impl Threads {
    /// Waits for one of the `threads`, if there are any, and holds it until the result is dropped.
    async fn turn(threads: Option<&Self>, query: &Query) -> Option<impl Send + use<>> {
        let permit = Arc::clone(&threads?.permits).acquire_owned().await;
        Some((permit, query.cores.enter()))
    }

    async fn decode_ahead(threads: Option<&Self>, pass: &mut Pass) -> Result<()> {
        match threads.map(|threads| threads.read_ahead) {
            Some(ReadAhead::Bounded) => pass.decode_ahead(DECODED_AHEAD).await,
            Some(ReadAhead::Unbounded) => pass.decode_ahead(usize::MAX).await,
            None => Ok(()),
        }
    }
}
