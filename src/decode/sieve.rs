//! Large sets that are quick to ask: the keys of a join's build side, or a long `IN` list.
//!
//! `kernels/sieve.cuh` has the twins of the hash functions and of the two tests.

use std::hint::black_box;
use std::sync::Arc;

use super::cpu::simd::widest;
use super::{ByteRange, KeySet, RowMask, Test};

/// A bloom filter has at least this many bits a member, which lets under 1% of other values pass.
const BLOOM_BITS: usize = 16;
/// A bitmap of up to this many bits stays in the second-level cache, however few of them are set.
const SMALL_BITMAP: u128 = 1 << 23;
/// A longer bitmap may have this many bits a member: as many as a join's hash table takes for it.
const BITMAP_BITS: u128 = 256;
/// The kernels number a bitmap's bits in a `u32`.
const LONGEST_BITMAP: u128 = u32::MAX as u128;

/// So many groups of 64 values are looked up in a bitmap together.
const GROUPS: usize = 16;

/// Up to this many ranges are quicker to test one by one.
const FEW_RANGES: usize = 4;
/// Strings are settled by their first bytes, unless there are more than this.
const FEW_STRINGS: usize = 16;

/// A set that may also hold some values that were not put in.
#[derive(Clone, Debug, PartialEq)]
pub enum Sieve {
    /// Exactly the keys `lowest + i` for each `i` of `bits`.
    Bitmap {
        /// The key that the first bit stands for.
        lowest: i64,
        /// At least one bit.
        bits: RowMask,
    },
    /// A blocked bloom filter of fingerprints, in which a member sets four bits of one word.
    /// A number's fingerprint is the low 64 bits of its key. There is at least one word.
    Bloom(Vec<u64>),
}

/// A [`Test`] that starts with a sieve.
#[derive(Clone, Debug, PartialEq)]
pub struct Sifted {
    /// Holds every member.
    pub sieve: Arc<Sieve>,
    /// Also holds every member, as sorted ranges that statistics can be compared with.
    pub ranges: Box<Test>,
    /// Which values pass.
    pub passing: Passing,
}

/// Which values pass a [`Sifted`] test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passing {
    /// Those in the sieve. The ranges may hold far more, and need not be looked at. A decoder that
    /// has no room for the sieve passes all values.
    InSieve,
    /// Those in the ranges, which are exact. A bloom filter only rules out most others sooner, and
    /// a bitmap has just the same keys.
    InRanges,
    /// Those that are not in the ranges, which are exact.
    OutsideRanges,
}

/// Spreads the bits of a word.
#[inline(always)]
pub fn scramble(word: u64) -> u64 {
    let product = word.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

/// The fingerprint of several values, from that of those before and that of the next.
#[inline(always)]
pub fn chain(before: u64, next: u64) -> u64 {
    scramble(before).wrapping_add(next)
}

/// The fingerprint of a string: its length, chained with each 8 bytes as a little-endian number.
#[inline]
pub fn fingerprint(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<8>();
    let whole = words.iter().map(|word| u64::from_le_bytes(*word)).fold(bytes.len() as u64, chain);
    match rest {
        [] => whole,
        _ => chain(whole, rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte))),
    }
}

/// Which of a bloom filter's `words` a fingerprint belongs to, and its bits there.
#[inline(always)]
fn place(fingerprint: u64, words: usize) -> (usize, u64) {
    let hash = scramble(scramble(fingerprint));
    let bit = |field: u64| 1 << (hash >> (6 * field) & 63);
    ((((hash >> 32) * words as u64) >> 32) as usize, bit(0) | bit(1) | bit(2) | bit(3))
}

impl Sieve {
    /// How many bits a bitmap of `count` keys from `low` to `high` has, unless they are too sparse.
    fn bitmap_len(low: i64, high: i64, count: usize) -> Option<usize> {
        let len = u128::from(high.abs_diff(low)) + 1;
        let most = SMALL_BITMAP.max(BITMAP_BITS * count as u128).min(LONGEST_BITMAP);
        (len <= most).then_some(len as usize)
    }

    /// About the most bytes that a sieve of `count` members takes.
    pub fn most_bytes(count: usize) -> usize {
        (SMALL_BITMAP as usize).max(BITMAP_BITS as usize * count) / 8
    }

    /// An empty sieve for up to `count` keys from `low` to `high`.
    pub fn for_keys(low: i64, high: i64, count: usize) -> Self {
        match Self::bitmap_len(low, high, count) {
            Some(len) => Self::Bitmap { lowest: low, bits: RowMask::filled(len, false) },
            None => Self::for_fingerprints(count),
        }
    }

    /// An empty bloom filter for up to `count` fingerprints.
    pub fn for_fingerprints(count: usize) -> Self {
        // A small one is made roomy, since that costs nothing.
        Self::Bloom(vec![0; (count * BLOOM_BITS / 64).clamp(256, u32::MAX as usize)])
    }

    /// Adds keys that it was made for, or fingerprints.
    pub fn extend(&mut self, members: impl IntoIterator<Item = i64>) {
        let members = members.into_iter();
        match self {
            Self::Bitmap { lowest, bits } => {
                members.for_each(|key| bits.set(key.wrapping_sub(*lowest) as usize));
            }
            Self::Bloom(words) => members.for_each(|member| {
                let (word, bits) = place(member as u64, words.len());
                words[word] |= bits;
            }),
        }
    }

    /// One bit for each of `values`, 64 to a word of `results`: whether the sieve has its `member`.
    pub fn test<T: Copy>(&self, values: &[T], member: impl Fn(T) -> i64, results: &mut [u64]) {
        let (groups, rest) = values.as_chunks::<64>();
        widest(
            #[inline(always)]
            |isa| match self {
                Self::Bitmap { lowest, bits } => {
                    let index = |value| member(value).wrapping_sub(*lowest) as u64;
                    let mut codes = [[0; 64]; GROUPS];
                    for (groups, results) in groups.chunks(GROUPS).zip(results.chunks_mut(GROUPS)) {
                        for ((values, codes), result) in
                            groups.iter().zip(&mut codes).zip(&mut *results)
                        {
                            (0..64).for_each(|at| codes[at] = index(values[at]) as u32);
                            *result =
                                isa.test_word(values, |value| index(value) < bits.len() as u64);
                        }
                        isa.keep_members(&codes[..groups.len()], bits, results);
                    }
                }
                Self::Bloom(words) => {
                    for (values, result) in groups.iter().zip(&mut *results) {
                        // The hashes vectorize, as long as the loads have a loop of their own.
                        let (mut places, mut missing) = ([0; 64], [0; 64]);
                        for at in 0..64 {
                            (places[at], missing[at]) =
                                place(member(values[at]) as u64, words.len());
                        }
                        for (bits, &place) in missing.iter_mut().zip(black_box(&places)) {
                            *bits &= !words[place];
                        }
                        *result = isa.test_word(&missing, |bits| bits == 0);
                    }
                }
            },
        );
        if !rest.is_empty() {
            let add = |word, &own| word << 1 | u64::from(self.contains(member(own)));
            results[groups.len()] = rest.iter().rfold(0, add);
        }
    }

    /// Whether it has a key or a fingerprint.
    #[inline(always)]
    pub fn contains(&self, member: i64) -> bool {
        match self {
            Self::Bitmap { lowest, bits } => {
                let index = member.wrapping_sub(*lowest) as u64;
                let inside = index < bits.len() as u64;
                inside & bits.get(std::hint::select_unpredictable(inside, index as usize, 0))
            }
            Self::Bloom(words) => {
                let (word, bits) = place(member as u64, words.len());
                words[word] & bits == bits
            }
        }
    }

    /// False if it has no key from `low` to `high`.
    pub fn may_overlap(&self, low: i128, high: i128) -> bool {
        let Self::Bitmap { lowest, bits } = self else {
            return true;
        };
        let bit = |key: i128| key.saturating_sub((*lowest).into()).clamp(0, bits.len() as i128);
        bits.any_in(bit(low) as usize..bit(high.saturating_add(1)) as usize)
    }

    /// The bytes that it takes.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Bitmap { bits, .. } => size_of_val(bits.words()),
            Self::Bloom(words) => size_of_val(&words[..]),
        }
    }
}

impl Test {
    /// The same test with a sieve in front, if it has many ranges and they suit one.
    pub fn indexed(self) -> Self {
        let sifted = match &self {
            Self::Keys(keys) if keys.ranges().len() > FEW_RANGES => sift_keys(keys),
            Self::Bytes(ranges) if ranges.len() > FEW_STRINGS => sift_strings(ranges),
            _ => None,
        };
        sifted.map_or(self, |(sieve, ranges, passing)| {
            Self::Sifted(Sifted { sieve: Arc::new(sieve), ranges: Box::new(ranges), passing })
        })
    }
}

fn sift_keys(keys: &KeySet) -> Option<(Sieve, Test, Passing)> {
    // A set that is open at both ends, as `NOT IN` is, is told by its gaps.
    let (members, passing) = match keys.ranges() {
        all @ [(i128::MIN, _), .., (_, i128::MAX)] => {
            let gaps = all.windows(2).map(|pair| (pair[0].1 + 1, pair[1].0 - 1));
            (KeySet::new(gaps.collect()), Passing::OutsideRanges)
        }
        _ => (keys.clone(), Passing::InRanges),
    };
    let ranges = members.ranges();
    let low = i64::try_from(ranges.first()?.0).ok()?;
    let high = i64::try_from(ranges.last()?.1).ok()?;
    let count = ranges.iter().map(|(low, high)| high.abs_diff(*low) + 1).sum::<u128>();
    // A sieve has each key by itself, so it is no use for a few long ranges.
    let count = (count <= BITMAP_BITS * ranges.len() as u128).then_some(count as usize)?;
    let mut sieve = Sieve::for_keys(low, high, count);
    sieve.extend(ranges.iter().flat_map(|&(low, high)| low as i64..=high as i64));
    Some((sieve, Test::Keys(members), passing))
}

fn sift_strings(ranges: &[ByteRange]) -> Option<(Sieve, Test, Passing)> {
    let (members, passing) = match ranges {
        [first, .., last] if first.start.is_empty() && last.end.is_none() => {
            let gap = |pair: &[ByteRange]| {
                Some(ByteRange { start: pair[0].end.clone()?, end: Some(pair[1].start.clone()) })
            };
            (ranges.windows(2).map(gap).collect::<Option<_>>()?, Passing::OutsideRanges)
        }
        _ => (ranges.to_vec(), Passing::InRanges),
    };
    let mut sieve = Sieve::for_fingerprints(members.len());
    for range in &members {
        sieve.extend([fingerprint(range.only_value()?) as i64]);
    }
    Some((sieve, Test::Bytes(members), passing))
}
