//! DataFusion expressions as the [`Step`]s that both decoders take, and their evaluation on the host.
//!
//! What has no steps, such as a function of a string, is a [`Part`] that DataFusion evaluates: on a
//! dictionary if it can, and otherwise on the rows. Its result is then an operand of the steps.

mod casts;
mod dates;
mod evaluate;
mod lower;
mod words;

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::utils::collect_columns;

pub(crate) use evaluate::{Columns, Evaluator, Values};
pub(crate) use words::{decimals, to_array};

use crate::decode::{Form, Step, StepId};
use crate::filter::is_unstable;

/// Some expressions over the same inputs.
#[derive(Clone, Debug)]
pub(crate) struct Formulas {
    /// The inputs.
    pub schema: SchemaRef,
    pub steps: Vec<Step>,
    /// What each [`Step::Operand`] stands for.
    pub sources: Vec<Source>,
    pub parts: Vec<Part>,
}

/// Where an operand comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// The values of the input at this position.
    Input(usize),
    /// Only which of them are NULL.
    Presence(usize),
    /// The part at this position.
    Part(usize),
}

/// An expression for DataFusion to evaluate.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    expr: PhysicalExprRef,
    /// The inputs, with the type `Null` for those that it does not read.
    schema: SchemaRef,
    pub reads: Reads,
}

/// What a part's value depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reads {
    Nothing,
    /// This input alone, so that it can be evaluated on a dictionary.
    One(usize),
    /// Several inputs, or chance.
    Rows,
}

/// One boolean expression.
#[derive(Debug)]
pub(crate) struct Predicate {
    pub formulas: Arc<Formulas>,
    /// The step that has its result.
    pub last: StepId,
    /// The part that is all of it, for when the steps are given up.
    whole: usize,
}

impl Predicate {
    /// `None` unless it is a boolean that is the same for the same `inputs`.
    pub fn new(expr: &PhysicalExprRef, inputs: SchemaRef) -> Option<Self> {
        let mut formulas = Formulas::new(inputs);
        let last =
            formulas.words(expr).filter(|_| formulas.type_of(expr) == Some(DataType::Boolean))?;
        Some(Self { whole: formulas.part(expr), formulas: Arc::new(formulas), last })
    }

    /// False if all that it does with its inputs is left to DataFusion.
    pub fn has_steps_of_its_own(&self) -> bool {
        self.formulas.sources.iter().any(|source| !matches!(source, Source::Part(_)))
    }
}

impl Formulas {
    pub fn new(schema: SchemaRef) -> Self {
        Self { schema, steps: Vec::new(), sources: Vec::new(), parts: Vec::new() }
    }

    /// Adds a step, unless it is there already.
    pub fn step(&mut self, step: Step) -> StepId {
        position_or_push(&mut self.steps, step)
    }

    fn operand(&mut self, source: Source) -> StepId {
        let position = position_or_push(&mut self.sources, source);
        self.step(Step::Operand(position))
    }

    /// Adds an expression as a part, and returns its position.
    pub fn part(&mut self, expr: &PhysicalExprRef) -> usize {
        let is_unstable = is_unstable(expr);
        let known = self.parts.iter().position(|part| part.expr == Arc::clone(expr));
        if let Some(position) = known.filter(|_| !is_unstable) {
            return position;
        }
        let read = Vec::from_iter(collect_columns(expr).iter().map(|column| column.index()));
        let field = |(position, field): (usize, &Arc<Field>)| match read.contains(&position) {
            true => Field::clone(field).with_nullable(true),
            false => Field::new(field.name(), DataType::Null, true),
        };
        let fields = Vec::from_iter(self.schema.fields().iter().enumerate().map(field));
        let reads = match read[..] {
            _ if is_unstable => Reads::Rows,
            [] => Reads::Nothing,
            [input] => Reads::One(input),
            _ => Reads::Rows,
        };
        self.parts.push(Part { expr: Arc::clone(expr), schema: Schema::new(fields).into(), reads });
        self.parts.len() - 1
    }

    /// The best form to read each input in, if the steps are taken and these `parts` are evaluated.
    pub fn forms(&self, parts: impl IntoIterator<Item = usize>) -> Vec<Form> {
        let plain = |field: &Arc<Field>| match field.data_type() {
            DataType::Decimal128(..) => Form::Narrow,
            _ => Form::Declared,
        };
        let mut forms = Vec::from_iter(self.schema.fields().iter().map(plain));
        for source in self.sources.iter().copied().chain(parts.into_iter().map(Source::Part)) {
            let input = match source {
                Source::Part(part) if let Reads::One(input) = self.parts[part].reads => input,
                Source::Presence(input) if self.schema.field(input).data_type().is_string() => {
                    input
                }
                _ => continue,
            };
            if !matches!(self.schema.field(input).data_type(), DataType::Dictionary(..)) {
                forms[input] = Form::Coded;
            }
        }
        forms
    }
}

fn position_or_push<T: PartialEq>(all: &mut Vec<T>, one: T) -> usize {
    all.iter().position(|own| *own == one).unwrap_or_else(|| {
        all.push(one);
        all.len() - 1
    })
}
