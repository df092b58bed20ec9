//! The keys of a join's build side, as a predicate for the scans of its other side.
//!
//! It may pass rows that have no match, since the join compares the keys again.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::{cast, max_binary_view, min_binary_view};
use arrow::datatypes::{DataType, Schema};
use datafusion::common::NullEquality;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::{PhysicalExpr, PhysicalExprRef};
use itertools::Itertools;

use super::keys_of;
use super::sets::{has_keys, is_bytes, values};
use crate::Result;
use crate::decode::cpu::{Words, bounds_of};
use crate::decode::{ByteRange, KeySet, Passing, RowMask, Sieve, Sifted, Test, chain, fingerprint};

/// Up to this many keys are also listed one by one, for statistics and Parquet's bloom filters.
const LISTED_KEYS: usize = 1024;

/// Whether keys of this type can be collected.
pub(crate) fn is_collectable(data_type: &DataType) -> bool {
    has_keys(values(data_type)) || is_bytes(values(data_type))
}

/// One array of keys, as a sieve takes them.
struct Fingerprints {
    /// That of a NULL is arbitrary.
    all: ScalarBuffer<i64>,
    nulls: Option<NullBuffer>,
    /// Whether each is the whole key of a number.
    are_keys: bool,
}

impl Fingerprints {
    fn of(array: &ArrayRef) -> Result<Self> {
        let array = cast(array, values(array.data_type()))?;
        let (data_type, nulls) = (array.data_type(), array.logical_nulls());
        if let Some(words) = Some(&array).filter(|_| !data_type.is_floating()).and_then(Words::of) {
            return Ok(Self { all: words.values(), nulls, are_keys: true });
        }
        if let Some(keys) = keys_of(&array) {
            let are_keys = keys.iter().flatten().all(|&key| i64::try_from(key).is_ok());
            let all = keys.iter().map(|key| key.unwrap_or(0) as i64).collect();
            return Ok(Self { all, nulls, are_keys });
        }
        let bytes = cast(&array, &DataType::BinaryView)?;
        let all = bytes.as_binary_view().iter().map(|own| own.map_or(0, fingerprint) as i64);
        Ok(Self { all: all.collect(), nulls, are_keys: false })
    }

    /// Of rows that have a key in each of `columns`.
    fn of_rows(columns: &[ArrayRef]) -> Result<Self> {
        let mut own = Self::of(&columns[0])?;
        for next in &columns[1..] {
            let next = Self::of(next)?;
            let all =
                own.all.iter().zip(&next.all).map(|(&a, &b)| chain(a as u64, b as u64) as i64);
            let nulls = NullBuffer::union(own.nulls.as_ref(), next.nulls.as_ref());
            own = Self { all: all.collect(), nulls, are_keys: false };
        }
        Ok(own)
    }

    fn without_nulls(self) -> ScalarBuffer<i64> {
        match &self.nulls {
            Some(valid) => valid.valid_indices().map(|row| self.all[row]).collect(),
            None => self.all,
        }
    }
}

/// What is kept of a build side's keys: of one column, or of several together.
#[derive(Debug)]
pub(crate) struct Members {
    /// Nothing if there is no key but NULL.
    sieve: Option<Arc<Sieve>>,
    /// The same for the decoders, if there is one column.
    test: Arc<Test>,
    null_passes: bool,
    count: usize,
}

impl Members {
    /// Each of `batches` has the key's columns.
    pub fn collect(batches: &[Vec<ArrayRef>], nulls: NullEquality) -> Result<Self> {
        let parts: Vec<_> = batches.iter().map(|own| Fingerprints::of_rows(own)).try_collect()?;
        let has_nulls = parts.iter().flat_map(|own| &own.nulls).any(|own| own.null_count() > 0);
        let (null_passes, are_keys) = (
            has_nulls && nulls == NullEquality::NullEqualsNull,
            parts.iter().all(|own| own.are_keys),
        );
        let parts = Vec::from_iter(parts.into_iter().map(Fingerprints::without_nulls));
        let (all, count) =
            (|| parts.iter().flatten().copied(), parts.iter().map(|own| own.len()).sum());
        if count == 0 {
            return Ok(Self {
                sieve: None,
                test: Arc::new(Test::Always(false)),
                null_passes,
                count,
            });
        }
        let bounds = parts.iter().filter(|own| !own.is_empty()).map(|own| bounds_of(own));
        let (low, high) = bounds.fold((i64::MAX, i64::MIN), |a, b| (a.0.min(b.0), a.1.max(b.1)));
        let mut sieve = if are_keys {
            Sieve::for_keys(low, high, count)
        } else {
            Sieve::for_fingerprints(count)
        };
        parts.iter().for_each(|own| sieve.extend(own.iter().copied()));

        let is_full = matches!(&sieve, Sieve::Bitmap { bits, .. } if bits.count() == bits.len());
        let ranges = match batches[0][..] {
            _ if are_keys && count <= LISTED_KEYS => {
                Test::Keys(KeySet::new(all().map(|key| (key.into(), key.into())).collect()))
            }
            _ if are_keys => Test::Keys(KeySet::new(vec![(low.into(), high.into())])),
            [ref only] if is_bytes(values(only.data_type())) => strings(batches, count)?,
            _ => Test::Always(true),
        };
        let is_listed = count <= LISTED_KEYS && !matches!(ranges, Test::Always(_));
        let is_exact = matches!(sieve, Sieve::Bitmap { .. });
        let passing = if is_listed && !is_exact { Passing::InRanges } else { Passing::InSieve };
        let sieve = Arc::new(sieve);
        let test = match &ranges {
            Test::Keys(keys) if is_full || is_listed && keys.ranges().len() <= 2 => ranges,
            _ => Test::Sifted(Sifted {
                sieve: Arc::clone(&sieve),
                ranges: Box::new(ranges),
                passing,
            }),
        };
        Ok(Self { sieve: Some(sieve), test: Arc::new(test), null_passes, count })
    }

    pub fn bytes(&self) -> usize {
        self.sieve.as_ref().map_or(0, |sieve| sieve.bytes())
    }
}

/// Ranges that hold all of a column's `count` strings.
fn strings(batches: &[Vec<ArrayRef>], count: usize) -> Result<Test> {
    let arrays: Vec<_> =
        batches.iter().map(|own| cast(&own[0], &DataType::BinaryView)).try_collect()?;
    let arrays = || arrays.iter().map(|array| array.as_binary_view());
    let range = |(low, high): (&[u8], &[u8])| ByteRange {
        start: low.to_vec(),
        end: Some([high, &[0]].concat()),
    };
    Ok(Test::Bytes(if count <= LISTED_KEYS {
        arrays()
            .flatten()
            .flatten()
            .sorted_unstable()
            .dedup()
            .map(|own| range((own, own)))
            .collect()
    } else {
        let low = arrays().filter_map(min_binary_view).min();
        low.zip(arrays().filter_map(max_binary_view).max()).map(range).into_iter().collect()
    }))
}

/// Whether some expressions' values may be among the [`Members`]. It is never NULL.
#[derive(Debug)]
pub(crate) struct InKeySet {
    keys: Vec<PhysicalExprRef>,
    members: Arc<Members>,
}

impl InKeySet {
    /// `keys` have the types of the members.
    pub fn new(keys: Vec<PhysicalExprRef>, members: Members) -> Self {
        Self { keys, members: Arc::new(members) }
    }

    pub fn keys(&self) -> &[PhysicalExprRef] {
        &self.keys
    }

    /// If it has one key: that, the values that pass, and whether a NULL does.
    pub(super) fn of_one_key(&self) -> Option<(&PhysicalExprRef, Arc<Test>, bool)> {
        let key = self.keys.iter().exactly_one().ok()?;
        Some((key, Arc::clone(&self.members.test), self.members.null_passes))
    }

    /// The sieve of the keys' chained fingerprints, if no row with a NULL passes.
    pub fn sieve_of_rows(&self) -> Option<Arc<Sieve>> {
        self.members.sieve.clone().filter(|_| !self.members.null_passes)
    }

    fn test(&self, columns: &[ArrayRef]) -> Result<BooleanArray> {
        let Fingerprints { all, nulls, .. } = Fingerprints::of_rows(columns)?;
        let mut words = vec![0; all.len().div_ceil(64)];
        self.members.sieve.iter().for_each(|sieve| sieve.test(&all, |own| own, &mut words));
        let passed = RowMask::from_words(words, all.len()).into_bitmap();
        let passed = match nulls {
            Some(valid) if self.members.null_passes => &passed | &!valid.inner(),
            Some(valid) => &passed & valid.inner(),
            None => passed,
        };
        Ok(BooleanArray::new(passed, None))
    }
}

impl PartialEq for InKeySet {
    fn eq(&self, other: &Self) -> bool {
        self.keys == other.keys && Arc::ptr_eq(&self.members, &other.members)
    }
}

impl Eq for InKeySet {}

impl Hash for InKeySet {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.keys.hash(state);
    }
}

impl fmt::Display for InKeySet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = match self.members.sieve.as_deref() {
            Some(Sieve::Bloom(_)) => "bloom filter",
            _ => "bitmap",
        };
        write!(f, "({}) IN {kind} of {} keys", self.keys.iter().join(", "), self.members.count)
    }
}

impl PhysicalExpr for InKeySet {
    fn data_type(&self, _: &Schema) -> datafusion::common::Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn nullable(&self, _: &Schema) -> datafusion::common::Result<bool> {
        Ok(false)
    }

    fn evaluate(&self, batch: &RecordBatch) -> datafusion::common::Result<ColumnarValue> {
        let column = |key: &PhysicalExprRef| key.evaluate(batch)?.into_array(batch.num_rows());
        let columns: Vec<_> = self.keys.iter().map(column).try_collect()?;
        Ok(ColumnarValue::Array(Arc::new(self.test(&columns)?)))
    }

    fn children(&self) -> Vec<&PhysicalExprRef> {
        self.keys.iter().collect()
    }

    fn with_new_children(
        self: Arc<Self>,
        keys: Vec<PhysicalExprRef>,
    ) -> datafusion::common::Result<PhysicalExprRef> {
        Ok(Arc::new(Self { keys, members: Arc::clone(&self.members) }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }

    /// The keys belong to the run that collected them, so a serialized plan starts without any.
    #[cfg(feature = "proto")]
    fn try_to_proto(
        &self,
        ctx: &datafusion::physical_expr_common::physical_expr::proto_encode::PhysicalExprEncodeCtx<
            '_,
        >,
    ) -> datafusion::common::Result<Option<datafusion_proto::protobuf::PhysicalExprNode>> {
        ctx.encode_child(&datafusion::physical_expr::expressions::lit(true)).map(Some)
    }
}
