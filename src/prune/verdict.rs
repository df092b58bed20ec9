//! What is known of whether some rows pass a predicate.

use crate::filter::{Node, Term};

/// How many of some rows pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Verdict {
    None,
    Unknown,
    All,
}

impl Verdict {
    /// The verdict on rows that are null, if there can be any.
    pub fn of_nulls(term: &Term, may_be_null: bool) -> Option<Self> {
        may_be_null.then_some(if term.null_passes { Self::All } else { Self::None })
    }

    /// For all rows, given the verdicts on those with a value and on those that are null. Each is
    /// `None` if there are no such rows.
    pub fn of_both(values: Option<Self>, nulls: Option<Self>) -> Self {
        match (values, nulls) {
            (Some(values), Some(nulls)) if values != nulls => Self::Unknown,
            _ => values.or(nulls).unwrap_or(Self::None),
        }
    }
}

/// The verdict on each of `count` zones, from those on the terms, which are asked for in order.
pub(super) fn judge(
    node: &Node,
    count: usize,
    term: &mut impl FnMut(&Term) -> Vec<Verdict>,
) -> Vec<Verdict> {
    let (parts, start, combine): (_, _, fn(_, _) -> _) = match node {
        Node::All(parts) => (parts, Verdict::All, Verdict::min),
        Node::Any(parts) => (parts, Verdict::None, Verdict::max),
        Node::Term(own) => return term(own),
        Node::Compare(..) | Node::Opaque => return vec![Verdict::Unknown; count],
    };
    parts.iter().fold(vec![start; count], |so_far, part| {
        let verdicts = so_far.into_iter().zip(judge(part, count, term));
        verdicts.map(|(a, b)| combine(a, b)).collect()
    })
}

/// The same for one zone.
pub(super) fn judge_one(node: &Node, mut term: impl FnMut(&Term) -> Verdict) -> Verdict {
    judge(node, 1, &mut |own| vec![term(own)])[0]
}
