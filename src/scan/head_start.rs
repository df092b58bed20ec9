//! Lets a scan begin as soon as its join filters are known.
//!
//! A join asks for its probe side's rows only after one thread has built its table. The keys are known
//! before that, and the other threads have nothing to do.

use std::pin::pin;

use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_plan::spill::get_record_batch_memory_size;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::channel::oneshot;
use futures::future::select;
use futures::{StreamExt, TryStreamExt, stream};

use crate::task::spawn;

/// A partition stops once it has this many bytes of rows that nobody has asked for.
const MOST_UNASKED: usize = 8 << 20;

/// The same `batches`. A task reads them from when `start` ends until the first is asked for, and then
/// hands the stream over. What it has read counts in `memory`.
pub(crate) fn with_head_start(
    mut batches: SendableRecordBatchStream,
    start: impl Future<Output = ()> + Send + 'static,
    memory: MemoryReservation,
) -> SendableRecordBatchStream {
    let (schema, (ask, asked)) = (batches.schema(), oneshot::channel::<()>());
    let task = spawn(async move {
        let mut read = Vec::new();
        let reading = async {
            start.await;
            let mut has_room = true;
            while has_room && let Some(batch) = batches.next().await {
                let bytes = batch.as_ref().map_or(0, get_record_batch_memory_size);
                has_room = memory.try_grow(bytes).is_ok() && memory.size() < MOST_UNASKED;
                read.push(batch);
            }
        };
        select(asked, pin!(reading)).await;
        // The memory is given back once the last of those batches has been taken.
        let read = stream::iter(read).chain(stream::poll_fn(move |_| {
            memory.free();
            None.into()
        }));
        Ok(read.chain(batches))
    });
    let handed_over = stream::once(async move {
        drop(ask);
        task.await.map_err(datafusion::common::DataFusionError::from)
    });
    Box::pin(RecordBatchStreamAdapter::new(schema, handed_over.try_flatten().boxed()))
}
