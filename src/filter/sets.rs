//! The algebra of native tests: comparisons to sets, and union, intersection and complement.

use std::cmp::Ordering;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;

use crate::decode::{ByteRange, KeySet, Pattern, Test, float_key};

/// The type of a dictionary's entries, or else the type itself.
pub(super) fn values(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, values) => values,
        other => other,
    }
}

pub(super) fn has_keys(data_type: &DataType) -> bool {
    use DataType::*;
    (data_type.is_numeric() || data_type.is_temporal() || *data_type == Boolean)
        && !matches!(data_type, Interval(_) | Decimal256(..))
}

/// The key of each of `values`, if their type has keys.
pub(crate) fn keys_of(values: &ArrayRef) -> Option<Vec<Option<i128>>> {
    let data_type = values.data_type();
    if let Some(booleans) = values.as_boolean_opt() {
        return Some(booleans.iter().map(|value| value.map(i128::from)).collect());
    }
    let width = data_type.primitive_width().filter(|_| has_keys(data_type))?;
    let data = values.to_data();
    let stored = data.buffers()[0][data.offset() * width..].chunks_exact(width);
    let key = |stored: &[u8]| {
        let mut bytes = [0; 16];
        bytes[..width].copy_from_slice(stored);
        let (bits, unused) = (i128::from_le_bytes(bytes), 128 - 8 * width);
        match data_type {
            _ if data_type.is_floating() => float_key(bits as u64, width).into(),
            _ if data_type.is_unsigned_integer() => bits,
            _ => bits << unused >> unused,
        }
    };
    let keys = stored.take(values.len()).enumerate();
    Some(keys.map(|(index, stored)| values.is_valid(index).then(|| key(stored))).collect())
}

/// Half-open ranges over an order with a first element. `None` ends a range that has no end.
type Ranges<T> = Vec<(T, Option<T>)>;

/// What byte strings and keys have in common.
trait Point: Clone + Ord {
    const FIRST: Self;
    fn successor(&self) -> Option<Self>;
}

impl Point for i128 {
    const FIRST: Self = i128::MIN;
    fn successor(&self) -> Option<Self> {
        self.checked_add(1)
    }
}

impl Point for Vec<u8> {
    const FIRST: Self = Vec::new();
    fn successor(&self) -> Option<Self> {
        Some([self, &[0][..]].concat())
    }
}

/// Sorts `ranges`, drops the empty ones and joins those that touch.
fn normalize<T: Point>(mut ranges: Ranges<T>) -> Ranges<T> {
    ranges.retain(|(start, end)| end.as_ref().is_none_or(|end| start < end));
    ranges.sort_unstable();
    ranges.dedup_by(|next, last| {
        let touches = last.1.as_ref().is_none_or(|end| next.0 <= *end);
        if touches {
            last.1 = last.1.take().zip(next.1.take()).map(|(a, b)| a.max(b));
        }
        touches
    });
    ranges
}

fn complement<T: Point>(ranges: Ranges<T>) -> Ranges<T> {
    let mut gaps = Vec::new();
    let mut from = Some(T::FIRST);
    for (start, end) in ranges {
        gaps.extend(std::mem::replace(&mut from, end).map(|from| (from, Some(start))));
    }
    gaps.extend(from.map(|from| (from, None)));
    normalize(gaps)
}

/// The values that stand in relation `op` to any of `points`.
fn related<T: Point>(op: Operator, points: impl Iterator<Item = T>) -> Ranges<T> {
    normalize(Vec::from_iter(points.map(|point| match op {
        Operator::Lt => (T::FIRST, Some(point)),
        Operator::LtEq => (T::FIRST, point.successor()),
        _ => (point.clone(), point.successor()),
    })))
}

/// A set of values that are not null.
#[derive(Clone, Debug)]
pub(super) enum Set {
    Always(bool),
    Keys(Ranges<i128>),
    Bytes(Ranges<Vec<u8>>),
    Like(Pattern),
}

impl Set {
    /// The values that are `=`, `<` or `<=` any of the `points` that is not null.
    pub fn related(op: Operator, points: &ArrayRef) -> Option<Self> {
        if let Some(keys) = keys_of(points) {
            return Some(Self::Keys(related(op, keys.into_iter().flatten())));
        }
        if !is_bytes(points.data_type()) {
            return None;
        }
        let points = cast(points, &DataType::BinaryView).ok()?;
        let points = points.as_binary_view().iter().flatten().map(<[u8]>::to_vec);
        Some(Self::Bytes(related(op, points)))
    }

    /// The strings whose first so many `characters` are one of `starts`.
    pub fn starting<'a>(characters: usize, starts: impl Iterator<Item = &'a str>) -> Self {
        let range = |start: &str| match start.chars().count().cmp(&characters) {
            Ordering::Less => Some((start.into(), Vec::from(start).successor())),
            Ordering::Equal => Some(prefix_range(start.as_bytes())).map(|own| (own.start, own.end)),
            Ordering::Greater => None,
        };
        Self::Bytes(normalize(starts.filter_map(range).collect()))
    }

    /// The strings that match a `LIKE` pattern, unless it has `_` or an escape.
    pub fn like(pattern: &str) -> Option<Self> {
        if pattern.contains(['_', '\\']) {
            return None;
        }
        let mut parts = pattern.split('%').map(|part| part.as_bytes().to_vec());
        let prefix = parts.next()?;
        let Some(suffix) = parts.next_back() else {
            return Some(Self::Bytes(related(Operator::Eq, [prefix].into_iter())));
        };
        let middle: Vec<_> = parts.filter(|part| !part.is_empty()).collect();
        if middle.is_empty() && suffix.is_empty() {
            let range = prefix_range(&prefix);
            return Some(Self::Bytes(vec![(range.start, range.end)]));
        }
        Some(Self::Like(Pattern { prefix, middle, suffix, negated: false }))
    }

    pub fn complement(self) -> Self {
        match self {
            Self::Always(all) => Self::Always(!all),
            Self::Keys(ranges) => Self::Keys(complement(ranges)),
            Self::Bytes(ranges) => Self::Bytes(complement(ranges)),
            Self::Like(pattern) => Self::Like(Pattern { negated: !pattern.negated, ..pattern }),
        }
    }

    /// Whether [`union`](Self::union) and intersection have a result.
    pub fn combines(&self) -> bool {
        !matches!(self, Self::Like(_))
    }

    /// The union of sets of one column that all [combine](Self::combines).
    pub fn union(sets: impl IntoIterator<Item = Self>) -> Self {
        let (mut keys, mut bytes) = (Vec::new(), Vec::new());
        for set in sets {
            match set {
                Self::Always(true) => return set,
                Self::Keys(ranges) => keys.extend(ranges),
                Self::Bytes(ranges) => bytes.extend(ranges),
                Self::Always(false) => {}
                Self::Like(_) => unreachable!("patterns do not combine"),
            }
        }
        if bytes.is_empty() { Self::Keys(normalize(keys)) } else { Self::Bytes(normalize(bytes)) }
            .simplified()
    }

    pub fn intersection(sets: impl IntoIterator<Item = Self>) -> Self {
        Self::union(sets.into_iter().map(Self::complement)).complement()
    }

    fn simplified(self) -> Self {
        fn constant<T: Point>(ranges: &Ranges<T>) -> Option<bool> {
            (ranges.is_empty() || *ranges == [(T::FIRST, None)]).then_some(!ranges.is_empty())
        }
        let all = match &self {
            Self::Keys(ranges) => constant(ranges),
            Self::Bytes(ranges) => constant(ranges),
            _ => None,
        };
        all.map_or(self, Self::Always)
    }

    pub fn into_test(self) -> Test {
        match self.simplified() {
            Self::Always(all) => Test::Always(all),
            Self::Keys(ranges) => {
                let inclusive =
                    |(start, end): (_, Option<i128>)| (start, end.map_or(i128::MAX, |end| end - 1));
                Test::Keys(KeySet::new(ranges.into_iter().map(inclusive).collect())).indexed()
            }
            Self::Bytes(ranges) => Test::Bytes(
                ranges.into_iter().map(|(start, end)| ByteRange { start, end }).collect(),
            )
            .indexed(),
            Self::Like(pattern) => Test::Like(pattern),
        }
    }
}

pub(super) fn is_bytes(data_type: &DataType) -> bool {
    use DataType::*;
    matches!(data_type, Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView)
}

/// The byte strings that start with `prefix`.
pub(crate) fn prefix_range(prefix: &[u8]) -> ByteRange {
    let end = prefix.iter().rposition(|&byte| byte < 0xff);
    ByteRange {
        start: prefix.to_vec(),
        end: end.map(|last| [&prefix[..last], &[prefix[last] + 1]].concat()),
    }
}
