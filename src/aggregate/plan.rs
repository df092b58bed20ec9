//! A [`Folding`] as formulas over one kind of input.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{CaseExpr, lit};

use super::Folding;
use super::spec::Measured;
use crate::decode::{Form, Measure, Step, StepId, Unary};
use crate::filter::constant;
use crate::formula::Formulas;

#[derive(Debug)]
pub(crate) struct FoldPlan {
    pub formulas: Arc<Formulas>,
    /// The best form to read each input in.
    pub forms: Vec<Form>,
    /// For each of the folding's expressions, its position among the parts.
    pub(super) parts: Vec<usize>,
    pub(super) keys: Vec<KeyPlan>,
    /// For each measure, the step of its words.
    pub(super) measures: Vec<Option<StepId>>,
}

/// Where a key's values come from, unless its steps are given up.
#[derive(Debug)]
pub(super) enum KeyPlan {
    /// An integer of some kind.
    Words(StepId),
    /// A position among these constants.
    Choice(StepId, ArrayRef),
    Part,
}

impl FoldPlan {
    /// `exprs` are those of `folding`, over `inputs`.
    pub fn new(folding: &Folding, exprs: &[PhysicalExprRef], inputs: SchemaRef) -> Self {
        let mut formulas = Formulas::new(inputs);
        let key = |key: usize| {
            let (expr, data_type) = (&exprs[key], folding.key_type(key));
            let words = (!data_type.is_floating()).then(|| formulas.words(expr)).flatten();
            (words.map(KeyPlan::Words).or_else(|| choice(&mut formulas, expr, data_type)))
                .unwrap_or(KeyPlan::Part)
        };
        let keys: Vec<_> = (0..folding.keys).map(key).collect();
        let measures =
            folding.measured.iter().map(|own| measure(&mut formulas, own, exprs)).collect();
        let parts = Vec::from_iter(exprs.iter().map(|expr| formulas.part(expr)));

        let of_keys = (0..keys.len()).filter(|&key| matches!(keys[key], KeyPlan::Part));
        let stock =
            folding.aggregates.iter().filter(|own| own.native.is_none() && own.ignores_repeats());
        let forms = formulas
            .forms(of_keys.chain(stock.map(|own| own.arguments.start)).map(|expr| parts[expr]));
        Self { formulas: Arc::new(formulas), forms, parts, keys, measures }
    }
}

/// The plan of a `CASE` whose results are all constants, as a key.
fn choice(
    formulas: &mut Formulas,
    expr: &PhysicalExprRef,
    data_type: &DataType,
) -> Option<KeyPlan> {
    let (case, null) = (expr.downcast_ref::<CaseExpr>()?, lit(ScalarValue::Null));
    let (conditions, results): (Vec<_>, Vec<_>) = case.when_then_expr().iter().cloned().unzip();
    let results = results.iter().chain([case.else_expr().unwrap_or(&null)]);
    let results =
        results.map(|own| constant(own)?.cast_to(data_type).ok()).collect::<Option<Vec<_>>>()?;
    let otherwise = Some(lit(conditions.len() as i64));
    let branches = conditions.into_iter().zip((0i64..).map(lit)).collect();
    let position: PhysicalExprRef =
        Arc::new(CaseExpr::try_new(case.expr().cloned(), branches, otherwise).ok()?);
    let results = ScalarValue::iter_to_array(results).ok()?;
    Some(KeyPlan::Choice(formulas.words(&position)?, results))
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
