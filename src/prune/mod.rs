//! A predicate and metadata to the row groups and rows that may pass.

mod bloom;
mod statistics;

use std::ops::Range;

pub(crate) use bloom::{bloom_probes, might_contain, physical_bytes};

use crate::decode::RowMask;
use crate::filter::{Conjunct, Leaf, Node};
use crate::metadata::{FileMetadata, Zones};

/// How many of some rows pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Verdict {
    None,
    Unknown,
    All,
}

impl Verdict {
    /// For rows of which some may be null and some may have a value, given the verdict on values.
    pub fn with_nulls(values: Option<Self>, may_be_null: bool, null_passes: bool) -> Self {
        let nulls = may_be_null.then_some(if null_passes { Self::All } else { Self::None });
        match (values, nulls) {
            (Some(values), Some(nulls)) if values != nulls => Self::Unknown,
            _ => values.or(nulls).unwrap_or(Self::None),
        }
    }
}

/// The verdict on each of `count` zones, from those on the leaves, which are asked for in order.
pub(crate) fn judge(
    node: &Node,
    count: usize,
    leaf: &mut impl FnMut(&Leaf) -> Vec<Verdict>,
) -> Vec<Verdict> {
    let (parts, start, combine): (_, _, fn(_, _) -> _) = match node {
        Node::All(parts) => (parts, Verdict::All, Verdict::min),
        Node::Any(parts) => (parts, Verdict::None, Verdict::max),
        Node::Leaf(own) => return leaf(own),
        Node::Compare(..) | Node::Opaque => return vec![Verdict::Unknown; count],
    };
    parts.iter().fold(vec![start; count], |so_far, part| {
        let verdicts = so_far.into_iter().zip(judge(part, count, leaf));
        verdicts.map(|(a, b)| combine(a, b)).collect()
    })
}

/// The verdict of the statistics on each of `row_groups`.
pub(crate) fn by_statistics(
    conjunct: &Conjunct,
    metadata: &FileMetadata,
    row_groups: &[usize],
) -> Vec<Verdict> {
    judge(&conjunct.node, row_groups.len(), &mut |leaf| {
        let input = &conjunct.inputs()[leaf.input];
        let zones =
            Zones::of_row_groups(metadata, input.leaves[0], input.field.data_type(), row_groups);
        statistics::judge_zones(leaf, &zones)
    })
}

/// Those of a row group's `rows` that may pass by the page index, or `None` if all may.
pub(crate) fn by_page_index(
    conjunct: &Conjunct,
    metadata: &FileMetadata,
    row_group: usize,
    rows: Range<u32>,
) -> Option<RowMask> {
    fn survivors(
        node: &Node,
        len: usize,
        leaf: &impl Fn(&Leaf) -> Option<RowMask>,
    ) -> Option<RowMask> {
        match node {
            Node::All(parts) => (parts.iter().filter_map(|part| survivors(part, len, leaf)))
                .reduce(|mut all, part| {
                    all.intersect(&part);
                    all
                }),
            Node::Any(parts) => {
                parts.iter().try_fold(RowMask::filled(len, false), |mut any, part| {
                    any.union(&survivors(part, len, leaf)?);
                    Some(any)
                })
            }
            Node::Leaf(own) => leaf(own),
            Node::Compare(..) | Node::Opaque => None,
        }
    }
    survivors(&conjunct.node, rows.len(), &|leaf| {
        let input = &conjunct.inputs()[leaf.input];
        let zones = Zones::of_pages(metadata, input.leaves[0], input.field.data_type(), row_group)?;
        let pages = metadata.page_rows(row_group, metadata.pages(row_group, input.leaves[0])?);
        let mut mask = None;
        for (page, verdict) in pages.zip(statistics::judge_zones(leaf, &zones)) {
            if verdict == Verdict::None {
                let within = |row: u32| (row.clamp(rows.start, rows.end) - rows.start) as usize;
                let mask = mask.get_or_insert_with(|| RowMask::filled(rows.len(), true));
                mask.fill(within(page.start)..within(page.end), false);
            }
        }
        mask
    })
}

/// Whether a leaf is a pattern that no bounds can rule out.
pub(crate) fn is_unanchored(leaf: &Leaf) -> bool {
    let crate::filter::Form::Native(test) = &leaf.form else {
        return false;
    };
    matches!(&**test, crate::decode::Test::Like(pattern) if pattern.prefix.is_empty())
}
