//! The parts of dates, and of timestamps in UTC or in no zone, as steps.

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::functions::datetime::date_part::DatePartFunc;
use datafusion::physical_expr::ScalarFunctionExpr;

use super::Formulas;
use crate::decode::{Arithmetic, DAYS, Step, StepId, Unary};
use crate::filter::constant;

const SECONDS_A_DAY: i64 = 86_400;

/// How many of a timestamp's units make a second, if its days all start at midnight UTC.
fn units_a_second(data_type: &DataType) -> Option<i64> {
    let DataType::Timestamp(unit, zone) = data_type else {
        return None;
    };
    matches!(zone.as_deref(), None | Some("UTC" | "+00:00")).then_some(match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => 1_000_000_000,
    })
}

impl Formulas {
    /// The days since 1970 of a date or a timestamp.
    fn days(&mut self, step: StepId, data_type: &DataType) -> Option<StepId> {
        let days = match data_type {
            DataType::Date32 => step,
            _ => self.step(Step::FloorDivide(step, units_a_second(data_type)? * SECONDS_A_DAY)),
        };
        Some(self.within(days, DAYS))
    }

    pub(super) fn cast_date(
        &mut self,
        step: StepId,
        from: &DataType,
        to: &DataType,
    ) -> Option<StepId> {
        match (from, to) {
            (DataType::Timestamp(..), DataType::Date32) => self.days(step, from),
            (DataType::Date32, DataType::Timestamp(..)) => {
                let (days, units) = (self.days(step, from)?, units_a_second(to)?);
                Some(self.with_constant(days, Arithmetic::Multiply, units * SECONDS_A_DAY))
            }
            _ => None,
        }
    }

    pub(super) fn date_part(&mut self, call: &ScalarFunctionExpr, depth: usize) -> Option<StepId> {
        call.fun().inner().downcast_ref::<DatePartFunc>()?;
        let [part, value] = call.args() else {
            return None;
        };
        let (part, data_type) =
            (constant(part)?.try_as_str()??.to_lowercase(), self.type_of(value)?);
        let value = self.lower(value, depth).filter(|_| *call.return_type() == DataType::Int32)?;
        let days = self.days(value, &data_type)?;
        Some(match &*part {
            "year" => self.step(Step::Unary(Unary::Year, days)),
            "month" => self.step(Step::Unary(Unary::Month, days)),
            "day" => self.step(Step::Unary(Unary::Day, days)),
            "quarter" => {
                let month = self.step(Step::Unary(Unary::Month, days));
                let months = self.with_constant(month, Arithmetic::Add, 2);
                self.step(Step::FloorDivide(months, 3))
            }
            // The first of the days was a Monday, and Sunday is 0.
            "dow" => self.cycle(days, 1 - DAYS.0, 7),
            "hour" | "minute" => {
                let (seconds, period) = if part == "hour" { (3600, 24) } else { (60, 60) };
                let count =
                    self.step(Step::FloorDivide(value, units_a_second(&data_type)? * seconds));
                // This also makes the result depend on `days`, which may be given up.
                let at_midnight =
                    self.with_constant(days, Arithmetic::Multiply, SECONDS_A_DAY / seconds);
                let since_midnight =
                    self.step(Step::Integer(count, Arithmetic::Subtract, at_midnight));
                let since_midnight = self.within(since_midnight, (0, SECONDS_A_DAY / seconds - 1));
                self.cycle(since_midnight, 0, period)
            }
            _ => return None,
        })
    }

    /// `(count + offset) % period`, where that sum is never negative.
    fn cycle(&mut self, count: StepId, offset: i64, period: i64) -> StepId {
        let shifted = self.with_constant(count, Arithmetic::Add, offset);
        self.with_constant(shifted, Arithmetic::Remainder, period)
    }
}
