//! Running a scan in parallel and still returning its rows in file order.
//!
//! The files are cut into consecutive pieces, each a partition of one plan. A few run at a time,
//! and they are drained in turn.

use std::sync::Arc;

use datafusion::common::DataFusionError;
use datafusion::common::runtime::SpawnedTask;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::FileGroup;
use datafusion::execution::TaskContext;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::{Semaphore, mpsc};

use crate::query::{BatchStream, Plan};

/// Batches that a piece may hold for a consumer that streams.
const BATCHES_AHEAD: usize = 16;

/// Cuts `files` into pieces of `bytes`. A row group belongs to the piece that it starts in.
pub fn cut(files: &[PartitionedFile], bytes: u64) -> Vec<FileGroup> {
    let (mut pieces, mut piece, mut room) = (Vec::new(), Vec::new(), bytes);
    for file in files {
        let (mut start, size) = (0, file.object_meta.size);
        while start < size {
            // Opening a small file twice costs more than an uneven piece.
            let len = if size <= bytes { size } else { room.min(size - start) };
            piece.push(match len == size {
                true => file.clone(),
                false => file.clone().with_range(start as i64, (start + len) as i64),
            });
            (start, room) = (start + len, room.saturating_sub(len));
            if room == 0 {
                pieces.push(FileGroup::new(std::mem::take(&mut piece)));
                room = bytes;
            }
        }
    }
    if pieces.is_empty() || !piece.is_empty() {
        pieces.push(FileGroup::new(piece));
    }
    pieces
}

/// The batches of each partition in turn, with `threads` of them running.
pub fn in_order(
    plan: Plan,
    context: Arc<TaskContext>,
    threads: usize,
    keeps_all: bool,
) -> BatchStream {
    let pieces = plan.properties().partitioning.partition_count();
    let (undrained, batches) = match keeps_all {
        true => (pieces, Semaphore::MAX_PERMITS),
        false => (2 * threads, BATCHES_AHEAD),
    };
    let [running, undrained] = [threads, undrained].map(|count| Arc::new(Semaphore::new(count)));
    let (started, mut in_turn) = mpsc::unbounded_channel();

    // Pieces start in order, so the one that the consumer waits for is never short of a permit.
    let starter = SpawnedTask::spawn(async move {
        for piece in 0..pieces {
            // Each batch holds this permit, so a piece with no rows keeps no other waiting.
            let place = Arc::new(Arc::clone(&undrained).acquire_owned().await);
            let thread = Arc::clone(&running).acquire_owned().await;
            let (plan, context) = (Arc::clone(&plan), Arc::clone(&context));
            let (sender, receiver) = mpsc::channel(batches);
            let task = SpawnedTask::spawn(async move {
                let _thread = thread;
                let mut batches = plan.execute(piece, context)?;
                while let Some(batch) = batches.try_next().await?
                    && sender.send((batch, Arc::clone(&place))).await.is_ok()
                {}
                Ok::<_, DataFusionError>(())
            });
            if started.send((receiver, task)).is_err() {
                break;
            }
        }
    });

    let pieces = stream::poll_fn(move |cx| {
        let _cancelled_with_the_stream = &starter;
        in_turn.poll_recv(cx)
    });
    let drain = |(receiver, task): (mpsc::Receiver<_>, SpawnedTask<_>)| {
        stream::try_unfold((receiver, task), |(mut receiver, task)| async move {
            if let Some((batch, _place)) = receiver.recv().await {
                return Ok(Some((batch, (receiver, task))));
            }
            let ended = task.join().await.map_err(|e| DataFusionError::ExecutionJoin(e.into()))?;
            Result::map(ended, |()| None)
        })
    };
    pieces.flat_map(drain).boxed()
}
