//! A predicate evaluated once for each entry of a dictionary that all of a chunk's pages use.

use super::Verdict;
use super::verdict::judge_one;
use crate::decode::{Chunk, RowMask, Test, cpu};
use crate::filter::{Conjunct, Term, TermKind};

/// An expression is worth evaluating on this many entries, however few rows are wanted.
const FEW_ENTRIES: usize = 64;

/// For each of a conjunct's terms, in order: which entries of its column's dictionary pass, where
/// that has been found out.
pub(crate) struct PassingEntries(pub Vec<Option<RowMask>>);

/// Whether a term depends on its column's values, and not only on which of them are null.
pub(crate) fn reads_values(term: &Term) -> bool {
    !matches!(&term.kind, TermKind::Native(test) if matches!(**test, Test::Always(_)))
}

impl PassingEntries {
    /// Nothing found out yet.
    pub fn unknown(conjunct: &Conjunct) -> Self {
        Self(vec![None; conjunct.node.terms().len()])
    }

    /// Tests the terms of each input that has a dictionary in `dictionaries`. A native test is run
    /// on up to `most_native` entries, and an expression on about as many as there are `rows`.
    pub(super) fn test(
        &mut self,
        conjunct: &Conjunct,
        dictionaries: &[Option<&Chunk>],
        most_native: usize,
        rows: usize,
    ) {
        let test = |term: &Term| {
            let chunk = dictionaries[term.input].filter(|_| reads_values(term))?;
            let page = chunk.dictionary.as_ref().filter(|page| page.has_body())?;
            let entries = page.header.values as usize;
            // An entry that cannot be converted, or that an expression fails on, may belong to no
            // wanted row. So a failure only leaves the answer unknown.
            match &term.kind {
                TermKind::Native(test) if entries <= most_native => {
                    cpu::test_dictionary(chunk, test).ok()
                }
                TermKind::Expr(expr) if entries <= rows.max(FEW_ENTRIES) => {
                    cpu::dictionary_values(chunk).and_then(|values| expr.evaluate(&values)).ok()
                }
                _ => None,
            }
        };
        for (term, passing) in conjunct.node.terms().into_iter().zip(&mut self.0) {
            *passing = passing.take().or_else(|| test(term));
        }
    }

    /// What they say of the conjunct.
    pub(super) fn verdict(&self, conjunct: &Conjunct) -> Verdict {
        let mut passing = self.0.iter();
        judge_one(&conjunct.node, |term| {
            let Some(Some(passing)) = passing.next() else {
                return Verdict::Unknown;
            };
            let values = match passing.count() {
                0 => Verdict::None,
                count if count == passing.len() => Verdict::All,
                _ => Verdict::Unknown,
            };
            let may_be_null = conjunct.inputs()[term.input].field.is_nullable();
            Verdict::of_both(Some(values), Verdict::of_nulls(term, may_be_null))
        })
    }
}
