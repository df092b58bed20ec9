//! Casts between numbers as steps, with the limits and the rounding of Arrow's `cast`.

use arrow::datatypes::DataType;

use super::Formulas;
use crate::decode::{Arithmetic, Bounds, Step, StepId, UNBOUNDED, Unary};

/// An `f64` holds every integer up to this one.
const EXACT_FLOAT: i64 = (1 << 53) - 1;

fn decimal(data_type: &DataType) -> Option<(u32, u32)> {
    match *data_type {
        DataType::Decimal32(precision, scale)
        | DataType::Decimal64(precision, scale)
        | DataType::Decimal128(precision, scale) => {
            Some((precision.into(), scale.try_into().ok()?))
        }
        _ => None,
    }
}

/// The digits that a decimal has after its point.
pub(super) fn scale_of(data_type: &DataType) -> Option<u32> {
    decimal(data_type).map(|(_, scale)| scale)
}

impl Formulas {
    /// The same words, given up outside `bounds`.
    pub(super) fn within(&mut self, step: StepId, bounds: Bounds) -> StepId {
        if bounds == UNBOUNDED { step } else { self.step(Step::Within(step, bounds.0, bounds.1)) }
    }

    /// The same words, given up if the integer that a type is stored in does not hold them.
    pub(super) fn stored_as(&mut self, step: StepId, data_type: &DataType) -> Option<StepId> {
        let unused = 64 - 8 * data_type.primitive_width()?.min(8);
        let bounds = match data_type.is_unsigned_integer() {
            true => (0, (u64::MAX >> unused).min(i64::MAX as u64) as i64),
            false => (i64::MIN >> unused, i64::MAX >> unused),
        };
        Some(self.within(step, bounds))
    }

    /// An integer with so many more `digits`.
    pub(super) fn shifted(&mut self, step: StepId, digits: u32) -> Option<StepId> {
        Some(self.with_constant(step, Arithmetic::Multiply, 10i64.checked_pow(digits)?))
    }

    /// An integer with so many fewer `digits`, rounded half away from zero.
    fn rounded(&mut self, step: StepId, digits: u32) -> Option<StepId> {
        let divisor = 10i64.checked_pow(digits)?;
        let whole = self.with_constant(step, Arithmetic::Divide, divisor);
        let rest = self.with_constant(step, Arithmetic::Remainder, divisor);
        let carry = self.with_constant(rest, Arithmetic::Divide, divisor / 2);
        Some(self.step(Step::Integer(whole, Arithmetic::Add, carry)))
    }

    pub(super) fn cast(&mut self, step: StepId, from: &DataType, to: &DataType) -> Option<StepId> {
        use DataType::*;
        // An integer is a decimal with no digits after its point.
        let from_scale = if from.is_integer() { Some(0) } else { scale_of(from) };
        match (from, to, from_scale) {
            _ if from == to => Some(step),
            (Float32, Float64, _) => Some(step),
            (Float32 | Float64, _, _) if to.is_integer() => {
                let whole = self.step(Step::Unary(Unary::ToInteger, step));
                self.stored_as(whole, to)
            }
            (_, Float64, _) if from.is_integer() => {
                Some(self.step(Step::Unary(Unary::ToFloat, step)))
            }
            (_, Float32, _) if from.is_integer() => {
                let double = self.exact_float(step);
                Some(self.step(Step::Unary(Unary::ToSingle, double)))
            }
            // Both floats are exact, so that the quotient is rounded once.
            (_, Float64, Some(scale @ ..=18)) => {
                let divisor = (10u64.pow(scale) as f64).to_bits() as i64;
                let (unscaled, divisor) =
                    (self.exact_float(step), self.step(Step::Constant(Some(divisor))));
                Some(self.step(Step::Float(unscaled, Arithmetic::Divide, divisor)))
            }
            (_, _, Some(scale)) if to.is_integer() => {
                let whole = self.with_constant(step, Arithmetic::Divide, 10i64.checked_pow(scale)?);
                self.stored_as(whole, to)
            }
            (_, _, Some(from)) if let Some((precision, scale)) = decimal(to) => {
                let scaled = match scale.checked_sub(from) {
                    Some(digits) => self.shifted(step, digits)?,
                    None => self.rounded(step, from - scale)?,
                };
                let limit = 10i64.checked_pow(precision);
                Some(self.within(scaled, limit.map_or(UNBOUNDED, |limit| (1 - limit, limit - 1))))
            }
            (Boolean, _, _) if to.is_integer() => Some(step),
            (Date32, Int32 | Int64, _) | (Int32, Date32, _) | (Timestamp(..), Int64, _) => {
                Some(step)
            }
            _ => self.cast_date(step, from, to),
        }
    }

    fn exact_float(&mut self, integer: StepId) -> StepId {
        let exact = self.within(integer, (-EXACT_FLOAT, EXACT_FLOAT));
        self.step(Step::Unary(Unary::ToFloat, exact))
    }
}
