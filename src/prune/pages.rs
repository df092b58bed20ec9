//! The rows that the page index leaves.

use std::ops::Range;

use super::Verdict;
use super::statistics::{InputZones, judge_zones};
use crate::decode::RowMask;
use crate::filter::{Conjunct, Node, Term};
use crate::metadata::{FileMetadata, Zones};

/// Those of a row group's `rows` that may pass, or `None` if all may.
pub(super) fn survivors(
    conjunct: &Conjunct,
    metadata: &FileMetadata,
    row_group: usize,
    rows: Range<u32>,
) -> Option<RowMask> {
    let mut zones = InputZones::new(conjunct, |input| {
        Zones::of_pages(metadata, input.leaves[0], input.field.data_type(), row_group)
    });
    combine(&conjunct.node, rows.len(), &mut |term| {
        let verdicts = judge_zones(term, zones.of(term)?);
        let pages = metadata.pages(row_group, conjunct.inputs()[term.input].leaves[0])?;
        let mut mask = None;
        for (page, verdict) in metadata.page_rows(row_group, pages).zip(verdicts) {
            if verdict == Verdict::None {
                let within = |row: u32| (row.clamp(rows.start, rows.end) - rows.start) as usize;
                let mask = mask.get_or_insert_with(|| RowMask::filled(rows.len(), true));
                mask.fill(within(page.start)..within(page.end), false);
            }
        }
        mask
    })
}

fn combine(
    node: &Node,
    len: usize,
    term: &mut impl FnMut(&Term) -> Option<RowMask>,
) -> Option<RowMask> {
    match node {
        Node::All(parts) => {
            parts.iter().filter_map(|part| combine(part, len, term)).reduce(|mut all, part| {
                all.intersect(&part);
                all
            })
        }
        Node::Any(parts) => parts.iter().try_fold(RowMask::filled(len, false), |mut any, part| {
            any.union(&combine(part, len, term)?);
            Some(any)
        }),
        Node::Term(own) => term(own),
        Node::Compare(..) | Node::Opaque => None,
    }
}
