//! Why a stage did not skip a row group, in words for `hscan inspect --where`.

use super::Stage;
use super::bloom::probes;
use crate::decode::Test;
use crate::filter::{Conjunct, Term, TermKind};
use crate::metadata::{FileMetadata, Zones};

/// What keeps `stage` from ruling out more of a row group by a conjunct.
pub(crate) fn obstacles(
    stage: Stage,
    conjunct: &Conjunct,
    metadata: &FileMetadata,
    row_group: usize,
) -> Vec<String> {
    let terms = conjunct.node.terms();
    if terms.is_empty() && !conjunct.inputs().is_empty() {
        return vec![format!("cannot judge {}", conjunct.residual.exprs[0])];
    }
    let sentence = |term: &Term| {
        let reason = obstacle(stage, conjunct, term, metadata, row_group)?;
        Some(format!("{} {reason}", conjunct.inputs()[term.input].field.name()))
    };
    terms.into_iter().filter_map(sentence).collect()
}

fn obstacle(
    stage: Stage,
    conjunct: &Conjunct,
    term: &Term,
    metadata: &FileMetadata,
    row_group: usize,
) -> Option<&'static str> {
    let input = &conjunct.inputs()[term.input];
    let (leaf, data_type) = (input.leaves[0], input.field.data_type());
    let chunk = metadata.chunk(row_group, leaf);
    let has_codes =
        || chunk.encodings.encodings().any(|coding| coding.to_string().ends_with("DICTIONARY"));
    Some(match stage {
        Stage::Statistics => {
            of_bounds(term, &Zones::of_row_groups(metadata, leaf, data_type, &[row_group]))
        }
        Stage::PageIndex => match Zones::of_pages(metadata, leaf, data_type, row_group) {
            Some(zones) if zones.rows.len() > 1 => of_bounds(term, &zones),
            Some(_) => "has one page a row group",
            None => "has no page index",
        },
        Stage::BloomFilters if probes(conjunct, term).is_none() => {
            "is not tested by = or a short IN"
        }
        Stage::BloomFilters if chunk.bloom_offset.get().is_none() => "has no bloom filter",
        Stage::Dictionaries if !has_codes() => "has no dictionary",
        Stage::Dictionaries if metadata.chunk(row_group, leaf).is_all_codes() == Some(false) => {
            "outgrew its dictionary"
        }
        Stage::Files | Stage::BloomFilters | Stage::Dictionaries => return None,
    })
}

fn of_bounds(term: &Term, zones: &Zones) -> &'static str {
    let is_unanchored = |test: &Test| matches!(test, Test::Like(like) if like.prefix.is_empty());
    match &term.kind {
        TermKind::Expr(expr) if expr.pruning.is_none() => {
            "is inside an expression that bounds say nothing of"
        }
        _ if zones.min.null_count() == zones.rows.len() => "has no usable bounds",
        _ if zones.nan.contains(&true) => "has no NaN count, so only a closed range is pruned",
        TermKind::Native(test) if is_unanchored(test) => "is matched by a pattern with no prefix",
        _ => "has bounds that allow matches",
    }
}
