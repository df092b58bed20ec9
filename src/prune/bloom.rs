//! What bloom filters say about a predicate.

use parquet::bloom_filter::Sbbf;

use super::Verdict;
use super::verdict::judge_one;
use crate::decode::{Column, Conversion, Number, Passing, Physical, Test};
use crate::filter::{Conjunct, Term, TermKind};
use crate::metadata::FileMetadata;

/// With more values than this, a filter is likely to claim one.
const MAX_PROBES: usize = 256;

/// The leaves of a row group that have a bloom filter which could rule it out.
pub(crate) fn bloom_leaves(
    conjuncts: &[&Conjunct],
    metadata: &FileMetadata,
    row_group: usize,
) -> Vec<usize> {
    let mut leaves = Vec::new();
    for conjunct in conjuncts {
        for term in conjunct.node.terms() {
            let leaf = conjunct.inputs()[term.input].leaves[0];
            let has_filter = metadata.chunk(row_group, leaf).bloom_offset.get().is_some();
            if has_filter && !leaves.contains(&leaf) && probes(conjunct, term).is_some() {
                leaves.push(leaf);
            }
        }
    }
    leaves
}

/// What the `filter` of each leaf says of a conjunct.
pub(super) fn verdict<'a>(
    conjunct: &Conjunct,
    filter: impl Fn(usize) -> Option<&'a Sbbf>,
) -> Verdict {
    judge_one(&conjunct.node, |term| {
        let filter = filter(conjunct.inputs()[term.input].leaves[0]);
        let may_hold = filter.and_then(|own| Some(might_contain(own, &probes(conjunct, term)?)));
        if may_hold == Some(false) { Verdict::None } else { Verdict::Unknown }
    })
}

/// The stored forms of all the values that pass `term`, if they are few and a null does not.
pub(super) fn probes(conjunct: &Conjunct, term: &Term) -> Option<Vec<Vec<u8>>> {
    let column = conjunct.inputs()[term.input].flat.as_ref()?;
    let TermKind::Native(test) = &term.kind else {
        return None;
    };
    let mut probes = Vec::new();
    let test = match &**test {
        Test::Sifted(test) if test.passing != Passing::OutsideRanges => &*test.ranges,
        test => test,
    };
    match test {
        _ if term.null_passes => return None,
        Test::Keys(keys) => {
            for key in keys.ranges().iter().flat_map(|&(low, high)| low..=high).take(MAX_PROBES + 1)
            {
                probes.extend(physical_bytes(column, key)?);
            }
        }
        Test::Bytes(ranges) => {
            for range in ranges.iter().take(MAX_PROBES + 1) {
                probes.push(range.only_value()?.to_vec());
            }
        }
        Test::Always(_) | Test::Like(_) | Test::Sifted(_) => return None,
    }
    (probes.len() <= MAX_PROBES).then_some(probes)
}

/// Every way that a writer stores the value with this key, if they are all known.
pub(crate) fn physical_bytes(column: &Column, key: i128) -> Option<Vec<Vec<u8>>> {
    let stored = column.physical.width()?;
    let little = |bits: i128| bits.to_le_bytes()[..stored].to_vec();
    match (column.conversion, column.physical) {
        (Conversion::Little { number: Number::Float, .. }, _) => {
            let sign = 1 << (8 * stored - 1);
            let infinity =
                if stored == 4 { f32::INFINITY.to_bits().into() } else { f64::INFINITY.to_bits() };
            match key {
                // Writers disagree on which bits of a NaN they hash.
                _ if key.unsigned_abs() > infinity.into() => None,
                0 => Some(vec![little(0), little(sign)]),
                1.. => Some(vec![little(key)]),
                _ => Some(vec![little(sign | -key)]),
            }
        }
        // Some writers extend the sign of a narrow unsigned integer.
        (Conversion::Little { number: Number::Unsigned, width }, _) if width < stored => {
            let unused = 128 - 8 * width;
            Some(vec![little(key), little(key << unused >> unused)])
        }
        (Conversion::Little { .. }, _) => Some(vec![little(key)]),
        (Conversion::BigEndian { .. }, Physical::FixedBytes(..=16)) => {
            Some(vec![key.to_be_bytes()[16 - stored..].to_vec()])
        }
        _ => None,
    }
}

/// Whether `filter` may hold any of `probes`.
pub(crate) fn might_contain(filter: &Sbbf, probes: &[Vec<u8>]) -> bool {
    probes.iter().any(|probe| filter.check(probe.as_slice()))
}
