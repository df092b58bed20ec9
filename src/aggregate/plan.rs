//! A [`Folding`] as formulas over one kind of input.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::physical_expr::PhysicalExprRef;

use super::Folding;
use super::spec::Measured;
use crate::decode::{Form, Measure, Step, StepId, Unary};
use crate::formula::Formulas;

#[derive(Debug)]
pub(crate) struct FoldPlan {
    pub formulas: Arc<Formulas>,
    /// For each of the folding's expressions, its position among the parts.
    pub(super) parts: Vec<usize>,
    /// For each key that is an integer of some kind, its step.
    pub(super) keys: Vec<Option<StepId>>,
    /// For each measure, the step of its words.
    pub(super) measures: Vec<Option<StepId>>,
}

impl FoldPlan {
    /// `exprs` are those of `folding`, over `inputs`.
    pub fn new(folding: &Folding, exprs: &[PhysicalExprRef], inputs: SchemaRef) -> Self {
        let mut formulas = Formulas::new(inputs);
        let key = |key: usize| {
            (!folding.key_type(key).is_floating()).then(|| formulas.words(&exprs[key])).flatten()
        };
        let keys = (0..folding.keys).map(key).collect();
        let measures =
            folding.measured.iter().map(|own| measure(&mut formulas, own, exprs)).collect();
        let parts = exprs.iter().map(|expr| formulas.part(expr)).collect();
        Self { formulas: Arc::new(formulas), parts, keys, measures }
    }

    /// The best form to read each input in.
    pub fn forms(&self) -> Vec<Form> {
        let keys = self.keys.iter().zip(&self.parts);
        self.formulas.forms(keys.filter(|(step, _)| step.is_none()).map(|(_, &part)| part))
    }
}

fn measure(formulas: &mut Formulas, own: &Measured, exprs: &[PhysicalExprRef]) -> Option<StepId> {
    let argument = &exprs[own.argument];
    let words = match own.measure {
        Measure::Count => formulas.presence(argument)?,
        Measure::Min | Measure::Max if own.is_float => {
            let floats = formulas.words(argument)?;
            formulas.step(Step::Unary(Unary::TotalOrder, floats))
        }
        _ => formulas.words(argument)?,
    };
    let Some(filter) = own.filter else {
        return Some(words);
    };
    let (passes, null) = (formulas.words(&exprs[filter])?, formulas.step(Step::Constant(None)));
    Some(formulas.step(Step::If(passes, words, null)))
}
