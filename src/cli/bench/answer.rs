//! A query's result, reduced as it streams to what SQL promises of it.
//!
//! Results can be larger than memory, so rows are compared by a sum of their hashes. Floats vary
//! with the order of addition, so they are left out of the hash, and summed with it as a weight.

use std::mem::take;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Float64Array, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::logical_expr::{FetchType, LogicalPlan, SortExpr};

/// How far two sums of floats may be apart, as a share of their magnitude.
const TOLERANCE: f64 = 1e-9;

#[derive(Clone, Default)]
pub struct Answer {
    /// The output columns that the rows are ordered by.
    keys: Vec<usize>,
    limit: Option<usize>,
    pub rows: usize,
    /// A hash of the keys in their order.
    order: u64,
    settled: Sums,
    /// The latest rows with equal keys. If a limit cuts them off, any of their like would do.
    tied: Sums,
    tied_key: u64,
    /// The rows themselves, if they are wanted.
    pub batches: Option<Vec<RecordBatch>>,
}

#[derive(Clone, Default)]
struct Sums {
    hashes: u64,
    /// For each float column, the weighted sum and the sum of magnitudes.
    floats: Vec<(f64, f64)>,
}

impl Sums {
    fn add(&mut self, hashes: u64, floats: impl ExactSizeIterator<Item = (f64, f64)>) {
        self.hashes = self.hashes.wrapping_add(hashes);
        self.floats.resize(self.floats.len().max(floats.len()), (0.0, 0.0));
        for (sum, (weighted, magnitude)) in self.floats.iter_mut().zip(floats) {
            *sum = (sum.0 + weighted, sum.1 + magnitude);
        }
    }

    fn absorb(&mut self, other: Self) {
        self.add(other.hashes, other.floats.into_iter());
    }
}

impl Answer {
    /// An empty answer to `plan`, as it is before optimization.
    pub fn new(plan: &LogicalPlan, keep_rows: bool) -> Self {
        let mut answer = Self { batches: keep_rows.then(Vec::new), ..Self::default() };
        let position = |key: &SortExpr| plan.schema().maybe_index_of_column(key.expr.try_as_col()?);
        let mut node = plan;
        loop {
            node = match node {
                LogicalPlan::Limit(limit) => {
                    if let Ok(FetchType::Literal(fetch)) = limit.get_fetch_type() {
                        answer.limit = answer.limit.or(fetch);
                    }
                    &limit.input
                }
                LogicalPlan::Projection(projection) => &projection.input,
                LogicalPlan::Sort(sort) => {
                    answer.keys = sort.expr.iter().map_while(position).collect();
                    return answer;
                }
                _ => return answer,
            };
        }
    }

    pub fn push(mut self, batch: RecordBatch) -> Result<Self> {
        let rows = batch.num_rows();
        let [mut hashes, mut exact_keys, mut keys] = [(); 3].map(|()| vec![0; rows]);
        let mut floats = Vec::new();
        for (index, column) in batch.columns().iter().enumerate() {
            let is_key = self.keys.contains(&index);
            if is_key {
                mix_in(&mut keys, &hash(column)?);
            }
            let exact = if column.data_type().is_floating() {
                let values: Float64Array = cast(column, &DataType::Float64)?.as_primitive().clone();
                let kinds = values.iter().map(kind).collect();
                floats.push(values);
                kinds
            } else {
                hash(column)?
            };
            mix_in(&mut hashes, &exact);
            if is_key {
                mix_in(&mut exact_keys, &exact);
            }
        }
        for (row, hash) in hashes.into_iter().enumerate() {
            if keys[row] != self.tied_key {
                self.settled.absorb(take(&mut self.tied));
                self.tied_key = keys[row];
            }
            if !self.keys.is_empty() {
                self.order = mix(self.order, exact_keys[row]);
            }
            let weight = 1.0 + hash as f64 / u64::MAX as f64;
            let terms = floats.iter().map(|values| {
                let value = values.value(row);
                let value = if values.is_valid(row) && value.is_finite() { value } else { 0.0 };
                (weight * value, value.abs())
            });
            self.tied.add(hash, terms);
        }
        self.rows += rows;
        self.batches.iter_mut().for_each(|batches| batches.push(batch.clone()));
        Ok(self)
    }

    /// Joins the answers of a plan's partitions. An ordered result has only one.
    pub fn merge(parts: Vec<Self>) -> Self {
        let rows = parts.iter().map(|part| part.rows).sum();
        let mut whole = Self { rows, ..Self::default() };
        for part in parts {
            whole.order ^= part.order;
            whole.settled.absorb(part.settled);
            if part.limit != Some(rows) {
                whole.settled.absorb(part.tied);
            }
            if let Some(batches) = part.batches {
                whole.batches.get_or_insert_default().extend(batches);
            }
        }
        whole
    }

    /// Says how two merged answers differ.
    pub fn difference(&self, expected: &Self) -> Option<String> {
        let is_close = |(a, b): (&(f64, f64), &(f64, f64))| {
            a.0 == b.0 || (a.0 - b.0).abs() <= TOLERANCE * a.1.max(b.1)
        };
        if self.rows != expected.rows {
            Some(format!("{} rows, not {}", self.rows, expected.rows))
        } else if self.settled.hashes != expected.settled.hashes {
            Some("other values".into())
        } else if !self.settled.floats.iter().zip(&expected.settled.floats).all(is_close) {
            Some("other floats".into())
        } else {
            (self.order != expected.order).then(|| "another order".into())
        }
    }
}

/// What of a float must match exactly.
fn kind(value: Option<f64>) -> u64 {
    match value {
        None => 0,
        Some(value) if value.is_finite() => 1,
        Some(value) if value.is_nan() => 2,
        Some(infinity) => infinity.to_bits(),
    }
}

/// One column at a time, since DataFusion's hash of a row does not see which column is null.
fn hash(column: &ArrayRef) -> Result<Vec<u64>> {
    let mut hashes = vec![0; column.len()];
    create_hashes([column], &RandomState::default(), &mut hashes)?;
    Ok(hashes)
}

fn mix(hash: u64, value: u64) -> u64 {
    let product = (hash ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 29
}

fn mix_in(hashes: &mut [u64], values: &[u64]) {
    hashes.iter_mut().zip(values).for_each(|(hash, &value)| *hash = mix(*hash, value));
}
