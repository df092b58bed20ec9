//! Holds the states that a final aggregate is to merge, and hands them out a few groups at a time.
//!
//! A final aggregate of a million groups waits for memory at nearly every state. If it is run once for
//! each *piece*, which has all the states of some groups, its table stays in the processor's cache.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::execution::memory_pool::MemoryReservation;

/// States are put into this many buckets by the hash of their keys. A piece is some of those.
const BUCKETS: usize = 64;
/// Buckets are added to a piece until it has this many batches of states.
const PIECE_BATCHES: usize = 2;

/// A batch whose states are in the order of their buckets.
struct Bucketed {
    states: RecordBatch,
    /// Where each bucket starts, and where the last one ends.
    starts: [usize; BUCKETS + 1],
    _memory: MemoryReservation,
}

pub(crate) struct Pieces {
    /// How many of the first columns are keys.
    keys: usize,
    held: Vec<Bucketed>,
}

/// Views leave their strings where they were, so that those of a piece would lie far apart.
fn in_row_order(column: ArrayRef) -> ArrayRef {
    match column.data_type() {
        DataType::Utf8View => Arc::new(column.as_string_view().gc()),
        DataType::BinaryView => Arc::new(column.as_binary_view().gc()),
        _ => column,
    }
}

impl Pieces {
    pub fn new(keys: usize) -> Self {
        Self { keys, held: Vec::new() }
    }

    /// Whether slices of a column are cheap to join. A dictionary's are not.
    pub fn can_hold(data_type: &DataType) -> bool {
        match data_type {
            DataType::List(element) => Self::can_hold(element.data_type()),
            _ => !data_type.is_nested() && !matches!(data_type, DataType::Dictionary(..)),
        }
    }

    /// About the bytes that it takes to hold `states`. They are copied out of the buffers that they may
    /// share with other batches, and each row gets its own copy of a string.
    pub fn bytes_of(states: &RecordBatch) -> usize {
        let of_views = |strings: usize| states.num_rows() * size_of::<u128>() + strings;
        let bytes = |column: &ArrayRef| match column.data_type() {
            DataType::Utf8View => of_views(column.as_string_view().total_buffer_bytes_used()),
            DataType::BinaryView => of_views(column.as_binary_view().total_buffer_bytes_used()),
            _ => column.get_buffer_memory_size(),
        };
        states.columns().iter().map(bytes).sum()
    }

    /// Holds `states`, and their `memory` with them. Those of one group keep their order.
    pub fn add(&mut self, states: &RecordBatch, memory: MemoryReservation) -> Result<()> {
        let mut hashes = vec![0; states.num_rows()];
        // A seed of its own, so that a bucket's keys do not crowd together in DataFusion's table.
        let seed = RandomState::with_seed(0x51ce_5eed);
        create_hashes(&states.columns()[..self.keys], &seed, &mut hashes)?;
        let bucket = |hash: &u64| (hash >> (64 - BUCKETS.ilog2())) as usize;
        let mut starts = [0; BUCKETS + 1];
        hashes.iter().for_each(|hash| starts[bucket(hash) + 1] += 1);
        (1..=BUCKETS).for_each(|at| starts[at] += starts[at - 1]);
        let (mut next, mut order) = (starts, vec![0; hashes.len()]);
        for (row, hash) in (0..).zip(&hashes) {
            order[next[bucket(hash)]] = row;
            next[bucket(hash)] += 1;
        }
        let (schema, columns, _) =
            take_record_batch(states, &UInt32Array::from(order))?.into_parts();
        let states = RecordBatch::try_new(schema, columns.into_iter().map(in_row_order).collect())?;
        self.held.push(Bucketed { states, starts, _memory: memory });
        Ok(())
    }

    /// The buckets of each piece.
    pub fn cut(&self, batch_size: usize) -> Vec<Range<usize>> {
        let (mut pieces, mut start) = (Vec::new(), 0);
        for end in 1..=BUCKETS {
            let states: usize =
                self.held.iter().map(|own| own.starts[end] - own.starts[start]).sum();
            if states / PIECE_BATCHES >= batch_size || end == BUCKETS {
                pieces.push(std::mem::replace(&mut start, end)..end);
            }
        }
        pieces
    }

    /// The states of some `buckets`, in batches of about `batch_size`.
    pub fn states(&self, buckets: Range<usize>, batch_size: usize) -> Result<Vec<RecordBatch>> {
        let (mut batches, mut slices, mut rows) = (Vec::new(), Vec::new(), 0);
        for (position, Bucketed { states, starts, .. }) in self.held.iter().enumerate() {
            let (start, end) = (starts[buckets.start], starts[buckets.end]);
            slices.push(states.slice(start, end - start));
            rows += end - start;
            if rows >= batch_size || position + 1 == self.held.len() {
                batches.push(concat_batches(states.schema_ref(), &std::mem::take(&mut slices))?);
                rows = 0;
            }
        }
        Ok(batches)
    }

    /// All the states. Each batch's memory is given back as it is taken.
    pub fn into_states(self) -> impl Iterator<Item = RecordBatch> {
        self.held.into_iter().map(|own| own.states)
    }
}
