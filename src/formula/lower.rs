//! Operators and `CASE` as steps, by the rules of DataFusion and of Arrow's kernels.
//!
//! The steps need only be right where they give a result. Wherever DataFusion would wrap, fail or
//! need more than 64 bits, they give up and it evaluates those rows itself.

use arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, Column, IsNotNullExpr, IsNullExpr, NegativeExpr, NotExpr,
    TryCastExpr,
};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};

use super::casts::scale_of;
use super::{Formulas, Source};
use crate::decode::cpu::Words;
use crate::decode::{Arithmetic, Comparison, Step, StepId, Unary};
use crate::filter::{InKeySet, constant, is_unstable};

/// What lies deeper in an expression, or comes after so many steps, is left to DataFusion. Finding a
/// node's type, or a step's twin, takes time for each of the others.
const DEEPEST: usize = 32;
const MOST_STEPS: usize = 1024;

impl Formulas {
    /// The step that has the values of `expr`, if words can hold them.
    pub fn words(&mut self, expr: &PhysicalExprRef) -> Option<StepId> {
        if is_unstable(expr) { None } else { self.lower(expr, DEEPEST) }
    }

    /// A step that is NULL where `expr` is.
    pub fn presence(&mut self, expr: &PhysicalExprRef) -> Option<StepId> {
        match expr.downcast_ref::<Column>() {
            Some(column) => Some(self.operand(Source::Presence(column.index()))),
            None => self.words(expr),
        }
    }

    pub(super) fn type_of(&self, expr: &PhysicalExprRef) -> Option<DataType> {
        expr.data_type(&self.schema).ok()
    }

    pub(super) fn lower(&mut self, expr: &PhysicalExprRef, depth: usize) -> Option<StepId> {
        let data_type = self.type_of(expr).filter(Words::can_hold)?;
        if let Some(column) = expr.downcast_ref::<Column>() {
            return Some(self.operand(Source::Input(column.index())));
        }
        if let Some(value) = constant(expr) {
            let words = Words::of(&value.to_array().ok()?)?;
            return Some(self.step(Step::Constant((!value.is_null()).then(|| words.values()[0]))));
        }
        let before = (self.steps.len(), self.sources.len());
        let own = (depth > 0 && before.0 < MOST_STEPS && !self.tests_one_string(expr, &data_type))
            .then(|| self.node(expr, &data_type, depth - 1));
        own.flatten().or_else(|| {
            self.steps.truncate(before.0);
            self.sources.truncate(before.1);
            let part = self.part(expr);
            Some(self.operand(Source::Part(part)))
        })
    }

    /// Whether it is a predicate that is best evaluated on a dictionary as a whole.
    fn tests_one_string(&self, expr: &PhysicalExprRef, data_type: &DataType) -> bool {
        let is_string = |column: &Column| self.schema.field(column.index()).data_type().is_string();
        *data_type == DataType::Boolean
            && !expr.is::<IsNullExpr>()
            && !expr.is::<IsNotNullExpr>()
            && matches!(&Vec::from_iter(collect_columns(expr))[..], [only] if is_string(only))
    }

    fn node(&mut self, expr: &PhysicalExprRef, to: &DataType, depth: usize) -> Option<StepId> {
        if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
            return self.binary(binary, to, depth);
        }
        if let Some(case) = expr.downcast_ref::<CaseExpr>() {
            return self.case(case, to, depth);
        }
        if let Some(function) = expr.downcast_ref::<ScalarFunctionExpr>() {
            return self.date_part(function, depth);
        }
        if let Some(keys) = expr.downcast_ref::<InKeySet>() {
            return self.in_key_set(keys, depth);
        }
        let [argument] = expr.children()[..] else {
            return None;
        };
        if expr.is::<IsNullExpr>() || expr.is::<IsNotNullExpr>() {
            let presence = match argument.is::<Column>() {
                true => self.presence(argument)?,
                false => self.lower(argument, depth)?,
            };
            let is_null = self.step(Step::IsNull(presence));
            return Some(if expr.is::<IsNullExpr>() { is_null } else { self.not(is_null) });
        }
        let (from, step) = (self.type_of(argument)?, self.lower(argument, depth)?);
        if expr.is::<CastExpr>() || expr.is::<TryCastExpr>() {
            self.cast(step, &from, to)
        } else if expr.is::<NegativeExpr>() && (to.is_signed_integer() || to.is_decimal()) {
            let negated = self.with_constant(step, Arithmetic::Multiply, -1);
            self.stored_as(negated, to)
        } else {
            (expr.is::<NotExpr>() && from == DataType::Boolean).then(|| self.not(step))
        }
    }

    fn not(&mut self, truth: StepId) -> StepId {
        let zero = self.step(Step::Constant(Some(0)));
        self.step(Step::Compare(truth, Comparison::Equal, zero))
    }

    /// Integer arithmetic with a constant on the right.
    pub fn with_constant(&mut self, step: StepId, operator: Arithmetic, constant: i64) -> StepId {
        match (operator, constant) {
            (Arithmetic::Add | Arithmetic::Subtract, 0)
            | (Arithmetic::Multiply | Arithmetic::Divide, 1) => step,
            _ => {
                let constant = self.step(Step::Constant(Some(constant)));
                self.step(Step::Integer(step, operator, constant))
            }
        }
    }

    fn binary(&mut self, binary: &BinaryExpr, to: &DataType, depth: usize) -> Option<StepId> {
        let types = [self.type_of(binary.left())?, self.type_of(binary.right())?];
        let (a, b) = (self.lower(binary.left(), depth)?, self.lower(binary.right(), depth)?);
        let are_truths = types == [DataType::Boolean, DataType::Boolean];
        let operator = match binary.op() {
            Operator::And => return are_truths.then(|| self.step(Step::And(a, b))),
            Operator::Or => return are_truths.then(|| self.step(Step::Or(a, b))),
            Operator::Eq => return self.compare(a, Comparison::Equal, b, &types),
            Operator::NotEq => return self.compare(a, Comparison::NotEqual, b, &types),
            Operator::Lt => return self.compare(a, Comparison::Less, b, &types),
            Operator::LtEq => return self.compare(a, Comparison::LessOrEqual, b, &types),
            Operator::Gt => return self.compare(b, Comparison::Less, a, &types),
            Operator::GtEq => return self.compare(b, Comparison::LessOrEqual, a, &types),
            Operator::Plus => Arithmetic::Add,
            Operator::Minus => Arithmetic::Subtract,
            Operator::Multiply => Arithmetic::Multiply,
            Operator::Divide => Arithmetic::Divide,
            Operator::Modulo => Arithmetic::Remainder,
            _ => return None,
        };
        let are_like_result = types.iter().all(|own| own == to);
        match (&types, to) {
            (_, DataType::Float64) if are_like_result => {
                Some(self.step(Step::Float(a, operator, b)))
            }
            // An `f64` has enough bits that rounding twice gives the same as rounding once.
            (_, DataType::Float32) if are_like_result => {
                let double = self.step(Step::Float(a, operator, b));
                Some(self.step(Step::Unary(Unary::ToSingle, double)))
            }
            (_, _) if are_like_result && to.is_integer() => {
                let result = self.step(Step::Integer(a, operator, b));
                self.stored_as(result, to)
            }
            ([DataType::Date32, DataType::Date32], DataType::Int64) => {
                (operator == Arithmetic::Subtract).then(|| self.step(Step::Integer(a, operator, b)))
            }
            ([left, right], DataType::Decimal64(..) | DataType::Decimal128(..)) => {
                let scales = [scale_of(left)?, scale_of(right)?, scale_of(to)?];
                self.decimals(a, operator, b, scales)
            }
            _ => None,
        }
    }

    /// Arrow does not hold the result of an operator to its precision.
    fn decimals(
        &mut self,
        a: StepId,
        operator: Arithmetic,
        b: StepId,
        [left, right, result]: [u32; 3],
    ) -> Option<StepId> {
        let digits = match operator {
            Arithmetic::Multiply => (left + right == result).then_some([0, 0])?,
            Arithmetic::Divide => [(result + right).checked_sub(left)?, 0],
            _ => [result.checked_sub(left)?, result.checked_sub(right)?],
        };
        let (a, b) = (self.shifted(a, digits[0])?, self.shifted(b, digits[1])?);
        Some(self.step(Step::Integer(a, operator, b)))
    }

    fn compare(
        &mut self,
        a: StepId,
        comparison: Comparison,
        b: StepId,
        [left, right]: &[DataType; 2],
    ) -> Option<StepId> {
        let [a, b] = [a, b].map(|step| self.key(step, left));
        (left == right).then(|| self.step(Step::Compare(a, comparison, b)))
    }

    /// The integer that a value of this type is compared by.
    fn key(&mut self, step: StepId, data_type: &DataType) -> StepId {
        if data_type.is_floating() { self.step(Step::Unary(Unary::FloatKey, step)) } else { step }
    }

    /// Every branch is taken for every row. One that fails where it is not chosen gives up.
    fn case(&mut self, case: &CaseExpr, to: &DataType, depth: usize) -> Option<StepId> {
        let branch = |own: &mut Self, expr: Option<&PhysicalExprRef>| match expr {
            Some(expr) if own.type_of(expr)? == *to => own.lower(expr, depth),
            Some(expr) if !own.type_of(expr)?.is_null() => None,
            _ => Some(own.step(Step::Constant(None))),
        };
        let mut result = branch(self, case.else_expr())?;
        for (when, then) in case.when_then_expr().iter().rev() {
            let (mut condition, when_type) = (self.lower(when, depth)?, self.type_of(when)?);
            if let Some(base) = case.expr() {
                let types = [self.type_of(base).filter(|own| !own.is_floating())?, when_type];
                let base = self.lower(base, depth)?;
                condition = self.compare(base, Comparison::Equal, condition, &types)?;
            } else if when_type != DataType::Boolean {
                return None;
            }
            let then = branch(self, Some(then))?;
            let has_room = self.steps.len() < MOST_STEPS;
            result = has_room.then(|| self.step(Step::If(condition, then, result)))?;
        }
        Some(result)
    }

    fn in_key_set(&mut self, test: &InKeySet, depth: usize) -> Option<StepId> {
        let sieve = test.sieve_of_rows()?;
        let mut fingerprint = None;
        for expr in test.keys() {
            let (step, data_type) = (self.lower(expr, depth)?, self.type_of(expr)?);
            // The key of an `f32` is not that of the `f64` that it is read as.
            let key = (data_type != DataType::Float32).then(|| self.key(step, &data_type))?;
            fingerprint =
                Some(fingerprint.map_or(key, |before| self.step(Step::Chain(before, key))));
        }
        Some(self.step(Step::InSieve(fingerprint?, sieve)))
    }
}
