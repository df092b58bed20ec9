//! A partition's share of DataFusion's memory pool.
//!
//! The stock scan reserves nothing, so the operators above a scan expect to have the pool to
//! themselves. Ours counts its passes there, but sizes them to take a quarter of a finite pool at
//! most, and never makes a query fail that would run on the stock scan with a workable pool.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};

/// A scan aims for no more than one part in this many of a finite pool.
const POOL_FRACTION: usize = 4;
/// A partition should be able to hold the pass that it is returning, and the next.
const PASSES_A_PARTITION: usize = 2;

/// Hands out the memory for one partition's passes.
pub(super) struct Budget {
    pool: Arc<dyn MemoryPool>,
    /// Empty. Each pass's reservation is made from it, and their sum is the partition's.
    consumer: MemoryReservation,
    /// How many partitions the scan has.
    partitions: usize,
}

impl Budget {
    pub fn new(pool: &Arc<dyn MemoryPool>, name: String, partitions: usize) -> Self {
        let consumer = MemoryConsumer::new(name).register(pool);
        Self { pool: Arc::clone(pool), consumer, partitions: partitions.max(1) }
    }

    fn limit(&self) -> usize {
        match self.pool.memory_limit() {
            MemoryLimit::Finite(limit) => limit,
            _ => usize::MAX,
        }
    }

    /// The bytes of the pool that the whole scan aims to stay under.
    fn allowance(&self) -> usize {
        self.limit() / POOL_FRACTION
    }

    /// The size to cut passes to.
    pub fn pass_bytes(&self) -> usize {
        self.allowance() / PASSES_A_PARTITION / self.partitions
    }

    fn grant(&self, reservation: MemoryReservation) -> Grant {
        Grant { most: reservation.size().max(self.allowance() / self.partitions), reservation }
    }

    /// Memory for a pass ahead of need, if the pool has it to spare.
    pub fn offer(&self, bytes: usize) -> Option<Grant> {
        let reservation = self.consumer.new_empty();
        let is_spare = self.pool.reserved().saturating_add(bytes) <= self.allowance();
        (is_spare && reservation.try_grow(bytes).is_ok()).then(|| self.grant(reservation))
    }

    /// Memory for a pass that must run: `wanted` bytes, or as much as the pool has, down to `least`.
    /// That much may overdraw a pool that others have filled, since they can spill and a scan cannot.
    /// It fails only if the whole pool is smaller.
    pub fn insist(&self, wanted: usize, least: usize) -> Result<Grant> {
        let (reservation, mut bytes) = (self.consumer.new_empty(), wanted.max(least));
        while let Err(exhausted) = reservation.try_grow(bytes) {
            if bytes > least {
                bytes = least.max(bytes / 2);
            } else if least > self.limit() {
                return Err(exhausted);
            } else {
                reservation.grow(least);
                break;
            }
        }
        Ok(self.grant(reservation))
    }
}

/// One pass's memory, which returns to the pool when this is dropped.
pub(super) struct Grant {
    reservation: MemoryReservation,
    /// The most that it counts.
    most: usize,
}

impl Grant {
    pub fn bytes(&self) -> usize {
        self.reservation.size()
    }

    /// Counts what the pass has turned out to hold. A page cannot be cut, so that can be far more
    /// than was granted. What passes the partition's allowance goes uncounted, as all of it does in
    /// the stock scan: counting it would only fail the operators above.
    pub fn settle(&self, held: usize) {
        self.reservation.resize(held.min(self.most));
    }
}

#[cfg(test)]
mod tests {
    use datafusion::execution::memory_pool::{GreedyMemoryPool, UnboundedMemoryPool};

    use super::*;

    fn budget(limit: usize, partitions: usize) -> (Budget, Arc<dyn MemoryPool>) {
        let pool: Arc<dyn MemoryPool> = Arc::new(GreedyMemoryPool::new(limit));
        (Budget::new(&pool, "test".into(), partitions), pool)
    }

    #[test]
    fn passes_ahead_stop_at_a_quarter_of_the_pool() {
        let (budget, pool) = budget(1600, 2);
        assert_eq!(budget.pass_bytes(), 100);
        let grants: Vec<_> = std::iter::from_fn(|| budget.offer(100)).collect();
        assert_eq!((grants.len(), pool.reserved()), (4, 400));
        drop(grants);
        assert_eq!(pool.reserved(), 0);
    }

    #[test]
    fn a_needed_pass_shrinks_then_overdraws_and_fails_only_on_a_tiny_pool() {
        let (budget, pool) = budget(1000, 1);
        let other = MemoryConsumer::new("other").register(&pool);
        other.grow(900);
        assert_eq!(budget.insist(400, 10).unwrap().bytes(), 100);
        other.grow(100);
        assert_eq!(budget.insist(400, 10).unwrap().bytes(), 10);
        assert!(budget.insist(400, 1001).is_err());
        assert_eq!(pool.reserved(), 1000);
    }

    #[test]
    fn a_page_past_the_allowance_leaves_the_pool_to_others() {
        let (budget, pool) = budget(1000, 1);
        let grant = budget.insist(100, 10).unwrap();
        grant.settle(50_000);
        assert_eq!(pool.reserved(), 250);

        let unbounded: Arc<dyn MemoryPool> = Arc::new(UnboundedMemoryPool::default());
        let grant = Budget::new(&unbounded, "test".into(), 16).insist(100, 10).unwrap();
        grant.settle(50_000);
        assert_eq!(unbounded.reserved(), 50_000);
    }
}
