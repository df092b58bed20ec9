//! Applies a [`Test`] to values that can be reached by index.

use arrow::datatypes::ArrowNativeType;
use memchr::memmem::Finder;

use super::Picks;
use super::plain::{Converted, Plain};
use super::simd::{self, ones, vectorized};
use super::strings::Strings;
use crate::decode::{
    ByteRange, Column, Conversion, Fault, KeySet, Number, Passing, Pattern, RowMask, Sieve, Sifted,
    Test, fingerprint, float_key,
};

/// Values converted at a time, so that they stay in the first-level cache.
const BLOCK: usize = 2048;

/// Returns those of the `wanted` values that pass `test`.
pub fn apply(
    column: &Column,
    test: &Test,
    plain: &Plain,
    wanted: &RowMask,
) -> Result<RowMask, Fault> {
    Ok(match (test, plain) {
        _ if !wanted.any() => wanted.clone(),
        (Test::Always(true), _) => wanted.clone(),
        (Test::Always(false), _) => RowMask::filled(wanted.len(), false),
        (Test::Keys(keys), Plain::Bits(bits)) => {
            let [off, on] = [0, 1].map(|key| if keys.overlaps(key, key) { !0 } else { 0 });
            let words = (wanted.words().iter().zip(bits.words()))
                .map(|(wanted, bits)| wanted & (bits & on | !bits & off));
            RowMask::from_words(words.collect(), wanted.len())
        }
        (Test::Keys(keys), _) => numbers(column, Keys::Ranges(keys), plain, wanted)?,
        (Test::Sifted(test), _) => sifted(column, test, plain, wanted)?,
        (Test::Bytes(ranges), Plain::Strings(strings)) => byte_ranges(ranges, strings, wanted),
        (Test::Like(pattern), Plain::Strings(strings)) => like(pattern, strings, wanted),
        _ => unreachable!("only byte arrays have byte tests"),
    })
}

fn sifted(
    column: &Column,
    test: &Sifted,
    plain: &Plain,
    wanted: &RowMask,
) -> Result<RowMask, Fault> {
    let sieve = &*test.sieve;
    let mut members = match plain {
        Plain::Strings(strings) if column.is_bytes() => {
            each(wanted, |index| sieve.contains(fingerprint(strings.get(index)) as i64))
        }
        Plain::Bits(bits) => each(wanted, |index| sieve.contains(bits.get(index).into())),
        _ => numbers(column, Keys::Sieve(sieve), plain, wanted)?,
    };
    if test.passing != Passing::InSieve && matches!(sieve, Sieve::Bloom(_)) {
        members = apply(column, &test.ranges, plain, &members)?;
    }
    Ok(if test.passing == Passing::OutsideRanges { others(wanted, &members) } else { members })
}

fn others(wanted: &RowMask, matched: &RowMask) -> RowMask {
    let mut rest = wanted.clone();
    rest.subtract(matched);
    rest
}

/// The numbers that pass.
#[derive(Clone, Copy)]
enum Keys<'a> {
    Ranges(&'a KeySet),
    Sieve(&'a Sieve),
}

fn numbers(column: &Column, keys: Keys, plain: &Plain, wanted: &RowMask) -> Result<RowMask, Fault> {
    // A decimal's key fits the integer that its stored form fits, which is cheaper to test.
    let (conversion, width) = match (column.conversion, column.physical.width()) {
        (Conversion::Little { width, number }, Some(stored)) => {
            let width = width.min(stored);
            (Conversion::Little { width, number }, width)
        }
        (Conversion::BigEndian { .. }, Some(..=8)) => (Conversion::BigEndian { width: 8 }, 8),
        (conversion, _) => (conversion, column.width()),
    };
    let test = match (column.number(), width) {
        (Some(Number::Float), 4) => test_keys::<u32, i32>,
        (Some(Number::Float), _) => test_keys::<u64, i64>,
        (Some(Number::Unsigned), 1) => test_keys::<u8, u8>,
        (Some(Number::Unsigned), 2) => test_keys::<u16, u16>,
        (Some(Number::Unsigned), 4) => test_keys::<u32, u32>,
        (Some(Number::Unsigned), _) => test_keys::<u64, u64>,
        (_, 1) => test_keys::<i8, i8>,
        (_, 2) => test_keys::<i16, i16>,
        (_, 4) => test_keys::<i32, i32>,
        (_, 8) => test_keys::<i64, i64>,
        _ => test_keys::<i128, i128>,
    };
    let end = wanted.last().map_or(0, |last| last + 1);
    let mut passed = RowMask::filled(wanted.len(), false);
    let mut values = Converted::default();
    let mut indices = Vec::new();
    let mut results = [0; BLOCK / 64];
    for (block, words) in wanted.words().chunks(BLOCK / 64).enumerate() {
        let (first, count) = (block * BLOCK, simd::count_ones(words));
        if count == 0 {
            continue;
        }
        let range = first..end.min(first + BLOCK);
        // An INT96 value can fail to convert, which only a wanted one may do.
        let sparse = count * 6 < range.len() || matches!(conversion, Conversion::Int96 { .. });
        let picks = if sparse {
            indices.clear();
            simd::positions(words, 0, BLOCK, first as u32, &mut indices);
            Picks::At(&indices, 0)
        } else {
            Picks::Range(range)
        };
        values.values.clear();
        plain.convert(conversion, &picks, &mut values)?;
        test(keys, &values, &mut results);
        if sparse {
            let mut words = words.to_vec();
            simd::deposit(&RowMask::from_words(results.to_vec(), count), &mut words);
            results[..words.len()].copy_from_slice(&words);
        }
        for (index, (wanted, result)) in words.iter().zip(results).enumerate() {
            passed.add_word(first + index * 64, wanted & result);
        }
    }
    Ok(passed)
}

/// An integer that keys are compared as.
trait Key: Copy + Ord + Into<i128> + TryFrom<i128> {
    const LOWEST: i128;
    const HIGHEST: i128;
}

/// The bits of an Arrow value whose key is a `K`.
trait Keyed<K>: ArrowNativeType {
    fn key(self) -> K;
}

macro_rules! integer_keys {
    ($($type:ty),*) => {$(
        impl Key for $type {
            const LOWEST: i128 = <$type>::MIN as i128;
            const HIGHEST: i128 = <$type>::MAX as i128;
        }

        impl Keyed<$type> for $type {
            #[inline(always)]
            fn key(self) -> Self {
                self
            }
        }
    )*};
}

integer_keys!(i8, i16, i32, i64, i128, u8, u16, u32, u64);

impl Keyed<i32> for u32 {
    #[inline(always)]
    fn key(self) -> i32 {
        float_key(self.into(), 4) as i32
    }
}

impl Keyed<i64> for u64 {
    #[inline(always)]
    fn key(self) -> i64 {
        float_key(self, 8)
    }
}

/// Writes one bit for each of `values` to `results`.
fn test_keys<T: Keyed<K>, K: Key>(keys: Keys, values: &Converted, results: &mut [u64]) {
    let values = values.values.typed_data::<T>();
    let keys = match keys {
        Keys::Ranges(keys) => keys,
        Keys::Sieve(sieve) => return sift(sieve, values, results),
    };
    let (groups, ranges) = (values.chunks(64), keys.ranges());
    vectorized(
        #[inline(always)]
        |isa| {
            if ranges.len() > 16 {
                for (result, values) in results.iter_mut().zip(groups) {
                    let key = |value: T| value.key().into();
                    *result = isa.test_word(values, |value| keys.overlaps(key(value), key(value)));
                }
            } else {
                results.fill(0);
                for &(low, high) in ranges {
                    let bounds = (low.max(K::LOWEST).try_into(), high.min(K::HIGHEST).try_into());
                    let (Ok::<K, _>(low), Ok::<K, _>(high)) = bounds else {
                        continue;
                    };
                    for (result, values) in results.iter_mut().zip(groups.clone()) {
                        *result |= isa.test_word(values, |v| (low <= v.key()) & (v.key() <= high));
                    }
                }
            }
        },
    );
}

fn sift<T: Keyed<K>, K: Key>(sieve: &Sieve, values: &[T], results: &mut [u64]) {
    let key = |value: T| -> i128 { value.key().into() };
    sieve.test(values, |value| key(value) as i64, results);
    vectorized(
        #[inline(always)]
        |isa| {
            // A bitmap is exact, so it must not take a wide key for its low bits.
            if K::HIGHEST > i64::MAX.into() && matches!(sieve, Sieve::Bitmap { .. }) {
                for (result, values) in results.iter_mut().zip(values.chunks(64)) {
                    *result &= isa.test_word(values, |value| i64::try_from(key(value)).is_ok());
                }
            }
        },
    );
}

/// Those of the `wanted` values that `passes`.
#[inline(always)]
fn each(wanted: &RowMask, passes: impl Fn(usize) -> bool) -> RowMask {
    let words = wanted.words().iter().enumerate().map(|(index, &word)| {
        ones(word).fold(0, |result, bit| result | u64::from(passes(index * 64 + bit)) << bit)
    });
    RowMask::from_words(words.collect(), wanted.len())
}

/// The first eight bytes of `data[range]`, as a number that orders as they do.
#[inline(always)]
fn head(data: &[u8], range: std::ops::Range<usize>) -> u64 {
    let unused = u64::MAX.unbounded_shr(range.len().min(8) as u32 * 8);
    u64::from_be_bytes(simd::load(data, range.start)) & !unused
}

fn head_of(bytes: &[u8]) -> u64 {
    head(bytes, 0..bytes.len())
}

/// If `ranges` are those of `= value` or of `<> value`: that value, and whether it is the former.
fn compared_value(ranges: &[ByteRange]) -> Option<(&[u8], bool)> {
    match ranges {
        [ByteRange { start, end: None }] if *start == [0] => Some((&[], false)),
        [only] => Some((only.only_value()?, true)),
        [ByteRange { start: lowest, end: Some(value) }, ByteRange { start, end: None }] => {
            (lowest.is_empty() && start.split_last() == Some((&0, value))).then_some((value, false))
        }
        _ => None,
    }
}

/// Most values are settled by their first eight bytes, without a call to `memcmp`.
fn byte_ranges(ranges: &[ByteRange], strings: &Strings, wanted: &RowMask) -> RowMask {
    let data = &**strings.data();
    if let Some((value, is_equality)) = compared_value(ranges) {
        let (first, is_short) = (head_of(value), value.len() <= 8);
        let mut equal = strings.with_len(value.len(), wanted);
        if !value.is_empty() {
            equal = each(&equal, |index| {
                let may_equal = head(data, strings.range(index)) == first;
                if is_short { may_equal } else { may_equal && strings.get(index) == value }
            });
        }
        return if is_equality { equal } else { others(wanted, &equal) };
    }
    let heads: Vec<(u64, u64)> = (ranges.iter())
        .map(|range| (head_of(&range.start), range.end.as_deref().map_or(u64::MAX, head_of)))
        .collect();
    let (lowest, highest) =
        (heads.first().map_or(0, |own| own.0), heads.last().map_or(0, |own| own.1));
    each(wanted, |index| {
        let range = strings.range(index);
        let own = head(data, range.clone());
        // One test for both ends, since a prefix mostly fails, and which end it fails at is random.
        if own.wrapping_sub(lowest) > highest.wrapping_sub(lowest) {
            return false;
        }
        let at = heads.partition_point(|&(_, end)| end < own);
        match heads.get(at) {
            Some(&(start, end)) if own == start || own == end => {
                let value = &data[range];
                ByteRange::first_reaching(&ranges[at..], value).is_some_and(|r| *r.start <= *value)
            }
            Some(&(start, _)) => start < own,
            None => false,
        }
    })
}

fn like(pattern: &Pattern, strings: &Strings, wanted: &RowMask) -> RowMask {
    let finders: Vec<Finder> = pattern.middle.iter().map(Finder::new).collect();
    let (prefix, suffix) = (&*pattern.prefix, &*pattern.suffix);
    let matches = |index| {
        let value = strings.get(index);
        // Most values differ in their outermost bytes.
        let differ = |part: Option<&u8>, own| part.is_some() && part != own;
        if differ(prefix.first(), value.first()) || differ(suffix.last(), value.last()) {
            return false;
        }
        // Comparing no bytes still loads from an empty part's address, which traps in microcode.
        let rest = if prefix.is_empty() { Some(value) } else { value.strip_prefix(prefix) };
        let inner =
            if suffix.is_empty() { rest } else { rest.and_then(|own| own.strip_suffix(suffix)) };
        let skip =
            |rest: &'_ [u8], finder: &Finder| Some(finder.find(rest)? + finder.needle().len());
        inner.is_some_and(|inner| {
            (finders.iter().try_fold(inner, |rest, finder| Some(&rest[skip(rest, finder)?..])))
                .is_some()
        })
    };
    let longest = finders.iter().max_by_key(|finder| finder.needle().len());
    let matched = match longest {
        // One search of the whole page costs far less than one for each value.
        Some(finder) if wanted.count() * 8 > wanted.len() => {
            let mut matched = RowMask::filled(wanted.len(), false);
            let data = &strings.data()[..strings.range(wanted.last().unwrap_or(0)).end];
            let alone = finders.len() == 1 && prefix.is_empty() && suffix.is_empty();
            let (mut from, mut index) = (0, 0);
            while let Some(hit) = finder.find(&data[from..]).map(|found| from + found) {
                index = strings.index_at(hit, index);
                let range = strings.range(index);
                let inside = range.start <= hit && hit + finder.needle().len() <= range.end;
                if wanted.get(index) && (alone && inside || matches(index)) {
                    matched.set(index);
                }
                from = range.end;
            }
            matched
        }
        _ => each(wanted, matches),
    };
    if pattern.negated { others(wanted, &matched) } else { matched }
}
