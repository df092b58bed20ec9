//! DataFusion expressions to small filter programs, and the residual that DataFusion evaluates.

mod bind;
mod key_set;
mod lower;
mod sets;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use arrow::compute::cast;
use arrow::datatypes::SchemaRef;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_optimizer::pruning::PruningPredicate;

pub(crate) use bind::{Binder, Bound};
pub(crate) use key_set::{InKeySet, Members, is_collectable};
pub(crate) use lower::{Implied, can_fail, conjuncts, constant, has_lambda, is_unstable};
pub(crate) use sets::{keys_of, prefix_range};

use crate::decode::{Comparison, RowMask, Test};
use crate::formula::Predicate;
use crate::metadata::Input;
use crate::{Error, Result};

/// One of the predicates that a row must all pass.
#[derive(Debug)]
pub(crate) struct Conjunct {
    /// Its position among those written, or that of the first that was merged into it.
    pub position: usize,
    /// The whole predicate, for DataFusion to evaluate.
    pub residual: Bound,
    /// The same predicate, taken apart.
    pub node: Node,
    /// The same predicate as arithmetic, if it has any and is not native.
    pub formula: Option<Predicate>,
    /// Whether evaluating it on a row can be an error.
    pub can_fail: bool,
}

/// A predicate with its negations pushed into its terms. Inputs are positions in the conjunct's.
#[derive(Clone, Debug)]
pub(crate) enum Node {
    All(Vec<Node>),
    Any(Vec<Node>),
    Term(Term),
    Compare(usize, Comparison, usize),
    /// Only the residual knows.
    Opaque,
}

/// A predicate on one input that is one value a row.
#[derive(Clone, Debug)]
pub(crate) struct Term {
    pub input: usize,
    pub null_passes: bool,
    pub kind: TermKind,
}

#[derive(Clone, Debug)]
pub(crate) enum TermKind {
    /// The decoders evaluate it.
    Native(Arc<Test>),
    /// DataFusion evaluates it, on a dictionary or on statistics.
    Expr(Arc<TermExpr>),
}

#[derive(Debug)]
pub(crate) struct TermExpr {
    /// Over a schema of the one input.
    expr: PhysicalExprRef,
    schema: SchemaRef,
    pub pruning: Option<Arc<PruningPredicate>>,
}

impl TermExpr {
    /// Which of `values` pass.
    pub fn evaluate(&self, values: &ArrayRef) -> Result<RowMask> {
        let values = cast(values, self.schema.field(0).data_type())?;
        evaluate(&self.expr, &self.schema, values.len(), vec![values])
    }
}

/// Which of `rows` rows a predicate is true for.
pub(crate) fn evaluate(
    expr: &PhysicalExprRef,
    schema: &SchemaRef,
    rows: usize,
    columns: Vec<ArrayRef>,
) -> Result<RowMask> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    let batch = RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options)?;
    let results = expr.evaluate(&batch)?.into_array(rows)?;
    match results.as_boolean_opt() {
        Some(results) => Ok(RowMask::from_selection(results)),
        None if results.data_type().is_null() => Ok(RowMask::filled(rows, false)),
        None => Err(Error::InvalidArgument(format!("the filter {expr} is not a boolean"))),
    }
}

impl Conjunct {
    pub fn inputs(&self) -> &[Arc<Input>] {
        &self.residual.inputs
    }

    /// The leaf columns that it reads.
    pub fn leaves(&self) -> impl Iterator<Item = usize> + '_ {
        self.inputs().iter().flat_map(|input| input.leaves.iter().copied())
    }
}

impl Node {
    /// Its terms, in a fixed order.
    pub fn terms(&self) -> Vec<&Term> {
        match self {
            Self::All(parts) | Self::Any(parts) => parts.iter().flat_map(Self::terms).collect(),
            Self::Term(term) => vec![term],
            Self::Compare(..) | Self::Opaque => Vec::new(),
        }
    }

    pub fn has_opaque(&self) -> bool {
        match self {
            Self::All(parts) | Self::Any(parts) => parts.iter().any(Self::has_opaque),
            other => matches!(other, Self::Opaque),
        }
    }

    /// Whether the decoders need no help with it.
    pub fn is_native(&self) -> bool {
        !self.has_opaque()
            && self.terms().iter().all(|term| matches!(term.kind, TermKind::Native(_)))
    }
}
