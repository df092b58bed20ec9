//! Arithmetic as the decoders do it: a list of steps on 64-bit words, each of which may be NULL.
//!
//! A word is an integer, a truth (0 or 1), or the bits of an `f64`. Decimals are their unscaled
//! integers, and dates and times their counts. SQL's types are gone by now: `filter::arithmetic` has
//! turned their rules into steps, once for both devices.
//!
//! The steps cover only ordinary values. Where a result does not fit, or SQL would wrap or fail, a
//! decoder *gives up*, and DataFusion evaluates the same rows. So giving up is always right, and
//! never an error. A NULL is never a reason to.

use std::sync::Arc;

use arrow::array::Int64Array;

use super::{Comparison, Sieve, Slice};

/// The position of a step, which stands for its result.
pub type StepId = usize;

/// One operation, on the results of earlier steps. Unless it says otherwise, its result is NULL if
/// any of those is.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// The [`Operand`] at this position.
    Operand(usize),
    /// This word, or NULL.
    Constant(Option<i64>),
    /// On integers. It gives up on overflow and on a divisor of zero. Division truncates.
    Integer(StepId, Arithmetic, StepId),
    /// On floats, by IEEE 754. A device whose NaNs differ from the host's gives up on a NaN result.
    Float(StepId, Arithmetic, StepId),
    /// An integer divided by this positive one, and rounded down.
    FloorDivide(StepId, i64),
    /// The same integer. It gives up on one outside these inclusive bounds.
    Within(StepId, i64, i64),
    /// A function of one word.
    Unary(Unary, StepId),
    /// Compares two integers.
    Compare(StepId, Comparison, StepId),
    /// SQL's `AND`: false if either is, even if the other is NULL.
    And(StepId, StepId),
    /// SQL's `OR`: true if either is, even if the other is NULL.
    Or(StepId, StepId),
    /// Whether a word is NULL. The result never is.
    IsNull(StepId),
    /// The second if the first is true, and the third if that is false or NULL.
    If(StepId, StepId, StepId),
    /// [`chain`](super::chain) of two fingerprints.
    Chain(StepId, StepId),
    /// Whether a sieve has a key or a fingerprint.
    InSieve(StepId, Arc<Sieve>),
}

/// An operator of two numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// `+`
    Add,
    /// `-`
    Subtract,
    /// `*`
    Multiply,
    /// `/`
    Divide,
    /// `%`, with the sign of the dividend.
    Remainder,
}

/// A function of one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unary {
    /// The float nearest to an integer.
    ToFloat,
    /// A float without its fraction. It gives up on a NaN, and from 2^62 on, either way.
    ToInteger,
    /// The `f32` nearest to a float, as an `f64` again.
    ToSingle,
    /// The [`float_key`](super::float_key) of a float, by which SQL compares it.
    FloatKey,
    /// A float with all but its sign bit flipped if that is set: an integer in IEEE 754's total
    /// order. Doing it again gives the float back.
    TotalOrder,
    /// The year of a count of days since 1970. Like the next two, it gives up outside [`DAYS`].
    Year,
    /// Its month, from 1.
    Month,
    /// Its day of the month, from 1.
    Day,
}

/// The days of the years 1 to 9999.
pub const DAYS: (i64, i64) = (-719_162, 2_932_896);

/// The year, month and day of one of the [`DAYS`].
#[inline(always)]
pub fn civil_date(days: i64) -> [i64; 3] {
    // Counted from 1 March of the year 0, a leap day is the last of its year, and of its century.
    let quarters = (days as u32).wrapping_add(719_468).wrapping_mul(4) | 3;
    let (century, quarters) = (quarters / 146_097, (quarters % 146_097) | 3);
    let (year, day_of_year) = (100 * century + quarters / 1461, quarters % 1461 / 4);
    // From March on, every five months have 153 days.
    let month = (5 * day_of_year + 2) / 153;
    let day = day_of_year - (153 * month + 2) / 5 + 1;
    let is_next_year = u32::from(month >= 10);
    [(year + is_next_year).into(), (month + 3 - 12 * is_next_year).into(), day.into()]
}

/// Where a queued decoder finds the words of a [`Step::Operand`]. Columns are positions among a
/// slice's chunks.
#[derive(Clone, Debug)]
pub enum Operand {
    /// A column with a [`number`](super::Column::number): its key or, if it is a float, its value.
    /// The decoder gives up on a key that is no `i64`.
    Number(usize),
    /// Zero for each value of any flat column, of which only the levels are read.
    Presence(usize),
    /// For a column that [is all codes](super::Chunk::is_all_codes): a word for each dictionary
    /// entry, and then one for the rows that are NULL.
    Lookup(usize, Int64Array),
}

/// Steps to take for each wanted row of a slice, which may have no chunks.
#[derive(Clone, Debug)]
pub struct Calculation {
    /// The rows, and the columns of the operands.
    pub slice: Slice,
    /// What the steps start from.
    pub operands: Vec<Operand>,
    /// Each after those that it uses.
    pub steps: Vec<Step>,
    /// The steps whose results are asked for.
    pub results: Vec<StepId>,
}

/// How the words of many rows become one. NULLs are left out, and counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    /// Only the NULLs are counted.
    Count,
    /// Of integers, in 128 bits.
    Sum,
    /// Of floats, in any order.
    FloatSum,
    /// The least integer.
    Min,
    /// The greatest integer.
    Max,
}

/// One measure of the rows in each slot of a table of groups.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Total {
    /// For each slot, the rows whose word was NULL. It may be empty if there were none.
    pub nulls: Vec<u64>,
    /// For [`Measure::Sum`], each slot's sum.
    pub sums: Vec<i128>,
    /// For the other measures but `Count`, each slot's word. It means nothing if all were NULL.
    pub words: Vec<i64>,
}

/// Rows folded into the slots of a table of groups.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Totals {
    /// For each slot, how many rows it has.
    pub rows: Vec<u64>,
    /// One for each measure.
    pub measures: Vec<Total>,
}

/// The least and the greatest that some integers can be.
pub type Bounds = (i64, i64);

/// The bounds of words of which nothing is known, such as floats.
pub const UNBOUNDED: Bounds = (i64::MIN, i64::MAX);

impl Step {
    /// The steps whose results it uses.
    pub fn arguments(&self) -> Vec<StepId> {
        match *self {
            Self::Operand(_) | Self::Constant(_) => Vec::new(),
            Self::FloorDivide(a, _)
            | Self::Within(a, ..)
            | Self::Unary(_, a)
            | Self::IsNull(a)
            | Self::InSieve(a, _) => vec![a],
            Self::Integer(a, _, b)
            | Self::Float(a, _, b)
            | Self::Compare(a, _, b)
            | Self::And(a, b)
            | Self::Or(a, b)
            | Self::Chain(a, b) => vec![a, b],
            Self::If(a, b, c) => vec![a, b, c],
        }
    }

    /// The bounds of its results, given those `of` its arguments. `None` if they do not rule out an
    /// overflow or a word outside the step's limits. A divisor may still be zero.
    pub fn bounds(&self, of: impl Fn(StepId) -> Bounds) -> Option<Bounds> {
        let within = |(low, high): Bounds, limits: Bounds| {
            (limits.0 <= low && high <= limits.1).then_some((low, high))
        };
        let magnitude =
            |(low, high): Bounds| Some(low.checked_abs()?.max(high.checked_abs()?).max(1));
        Some(match *self {
            Self::Constant(word) => (word.unwrap_or(0), word.unwrap_or(0)),
            Self::Integer(a, operator, b) => {
                let (a, b) = (of(a), of(b));
                match operator {
                    Arithmetic::Add => (a.0.checked_add(b.0)?, a.1.checked_add(b.1)?),
                    Arithmetic::Subtract => (a.0.checked_sub(b.1)?, a.1.checked_sub(b.0)?),
                    Arithmetic::Multiply => {
                        let mut ends = [(a.0, b.0), (a.0, b.1), (a.1, b.0), (a.1, b.1)].into_iter();
                        ends.try_fold((i64::MAX, i64::MIN), |(low, high), (a, b)| {
                            a.checked_mul(b).map(|end| (low.min(end), high.max(end)))
                        })?
                    }
                    Arithmetic::Divide if b.0 == b.1 && b.0 > 0 => (a.0 / b.0, a.1 / b.0),
                    Arithmetic::Divide => (-magnitude(a)?, magnitude(a)?),
                    Arithmetic::Remainder => {
                        let most = magnitude(a)?.min(magnitude(b)? - 1);
                        (if a.0 < 0 { -most } else { 0 }, most)
                    }
                }
            }
            Self::FloorDivide(a, by) => (of(a).0.div_euclid(by), of(a).1.div_euclid(by)),
            Self::Within(a, low, high) => within(of(a), (low, high))?,
            Self::Unary(Unary::Year, a) => {
                let (low, high) = within(of(a), DAYS)?;
                (civil_date(low)[0], civil_date(high)[0])
            }
            Self::Unary(Unary::Month, a) => within(of(a), DAYS).map(|_| (1, 12))?,
            Self::Unary(Unary::Day, a) => within(of(a), DAYS).map(|_| (1, 31))?,
            Self::If(_, a, b) => (of(a).0.min(of(b).0), of(a).1.max(of(b).1)),
            Self::Compare(..)
            | Self::And(..)
            | Self::Or(..)
            | Self::IsNull(_)
            | Self::InSieve(..) => (0, 1),
            Self::Operand(_) | Self::Float(..) | Self::Unary(..) | Self::Chain(..) => UNBOUNDED,
        })
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{AsArray, Date32Array};
    use arrow::compute::{DatePart, date_part};
    use arrow::datatypes::Int32Type;

    use super::*;

    #[test]
    fn civil_dates_are_arrows() {
        let days = (DAYS.0..=DAYS.1).step_by(17).chain(-800..800).chain([DAYS.1]);
        let dates = Date32Array::from_iter_values(days.map(|day| day as i32));
        for (index, part) in [DatePart::Year, DatePart::Month, DatePart::Day].iter().enumerate() {
            let expected = date_part(&dates, *part).unwrap();
            let ours = dates.unary::<_, Int32Type>(|day| civil_date(day.into())[index] as i32);
            assert_eq!(&ours, expected.as_primitive::<Int32Type>());
        }
    }
}
