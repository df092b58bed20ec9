//! Calculations and folds, one row at a time, in the plainest way.

use arrow::temporal_conversions::date32_to_datetime;

use super::*;

/// A word, or NULL.
pub(super) type Word = Option<i64>;

pub(super) fn bits(float: f64) -> i64 {
    float.to_bits() as i64
}

fn float(word: i64) -> f64 {
    f64::from_bits(word as u64)
}

/// `None` if the GPU must give up, here and below.
fn unary(function: Unary, a: i64) -> Option<i64> {
    let date = |part: &str| {
        let date = date32_to_datetime((DAYS.0..=DAYS.1).contains(&a).then_some(a as i32)?)?;
        date.format(part).to_string().parse().ok()
    };
    match function {
        Unary::ToFloat => Some(bits(a as f64)),
        Unary::ToInteger => (float(a).abs() < (1u64 << 62) as f64).then_some(float(a) as i64),
        Unary::ToSingle => (!float(a).is_nan()).then_some(bits((float(a) as f32).into())),
        Unary::FloatKey => Some(float_key(a as u64, 8)),
        Unary::TotalOrder => Some(if a < 0 { a ^ i64::MAX } else { a }),
        Unary::Year => date("%Y"),
        Unary::Month => date("%m"),
        Unary::Day => date("%d"),
    }
}

/// A step none of whose arguments is NULL.
fn on_values(step: &Step, of: impl Fn(StepId) -> i64) -> Option<i64> {
    match *step {
        Step::Integer(a, operator, b) => match operator {
            Arithmetic::Add => of(a).checked_add(of(b)),
            Arithmetic::Subtract => of(a).checked_sub(of(b)),
            Arithmetic::Multiply => of(a).checked_mul(of(b)),
            Arithmetic::Divide => of(a).checked_div(of(b)),
            Arithmetic::Remainder => of(a).checked_rem(of(b)),
        },
        Step::Float(a, operator, b) => {
            let (a, b) = (float(of(a)), float(of(b)));
            let result = match operator {
                Arithmetic::Add => a + b,
                Arithmetic::Subtract => a - b,
                Arithmetic::Multiply => a * b,
                Arithmetic::Divide => a / b,
                Arithmetic::Remainder => a % b,
            };
            (!result.is_nan()).then_some(bits(result))
        }
        Step::FloorDivide(a, by) => Some(of(a).div_euclid(by)),
        Step::Within(a, low, high) => Some(of(a)).filter(|word| (low..=high).contains(word)),
        Step::Unary(function, a) => unary(function, of(a)),
        Step::Compare(a, comparison, b) => Some(i64::from(match comparison {
            Comparison::Equal => of(a) == of(b),
            Comparison::NotEqual => of(a) != of(b),
            Comparison::Less => of(a) < of(b),
            Comparison::LessOrEqual => of(a) <= of(b),
        })),
        Step::Chain(a, b) => Some(chain(of(a) as u64, of(b) as u64) as i64),
        Step::InSieve(a, ref sieve) => Some(sieve.contains(of(a)).into()),
        _ => unreachable!("{step:?} can have a value though an argument is NULL"),
    }
}

/// A step's word, given the row's `operands` and the words of the `earlier` steps.
pub(super) fn take(step: &Step, operands: &[Word], earlier: &[Word]) -> Option<Word> {
    let decided_by = |truth: i64, a: StepId, b: StepId| match (earlier[a], earlier[b]) {
        (a, b) if a == Some(truth) || b == Some(truth) => Some(truth),
        (a, b) => a.and(b),
    };
    Some(match *step {
        Step::Operand(position) => operands[position],
        Step::Constant(word) => word,
        Step::And(a, b) => decided_by(0, a, b),
        Step::Or(a, b) => decided_by(1, a, b),
        Step::IsNull(a) => Some(earlier[a].is_none().into()),
        Step::If(a, b, c) => earlier[if earlier[a] == Some(1) { b } else { c }],
        _ if step.arguments().iter().any(|&id| earlier[id].is_none()) => None,
        _ => Some(on_values(step, |id| earlier[id].unwrap())?),
    })
}

/// Each wanted row of a calculation and its results. `operands` has those of each row of the file.
fn results(own: &Calculation, operands: &[Vec<Word>]) -> Option<Vec<(usize, Vec<Word>)>> {
    let of_row = |row: usize| {
        let mut words = Vec::new();
        for step in &own.steps {
            words.push(take(step, &operands[own.slice.first_row as usize + row], &words)?);
        }
        Some((row, own.results.iter().map(|&id| words[id]).collect()))
    };
    own.slice.mask.iter().map(of_row).collect()
}

pub(super) fn filtered(work: &[Calculation], operands: &[Vec<Word>]) -> Option<Vec<RowMask>> {
    let mask = |own: &Calculation| {
        let mut mask = RowMask::filled(own.slice.mask.len(), false);
        let rows = results(own, operands)?.into_iter();
        rows.filter(|(_, words)| words[0] == Some(1)).for_each(|(row, _)| mask.set(row));
        Some(mask)
    };
    work.iter().map(mask).collect()
}

pub(super) fn folded(
    work: &[Calculation],
    operands: &[Vec<Word>],
    slots: usize,
    measures: &[Measure],
) -> Option<Totals> {
    let mut groups = vec![Vec::new(); slots];
    for own in work {
        for (_, words) in results(own, operands)? {
            groups.get_mut(usize::try_from(words[0]?).ok()?)?.push(words);
        }
    }
    let total = |(index, measure): (usize, &Measure)| {
        let mut total = Total::default();
        for rows in &groups {
            let words = rows.iter().filter_map(|words| words[1 + index]);
            total.nulls.push((rows.len() - words.clone().count()) as u64);
            match measure {
                Measure::Count => {}
                Measure::Sum => total.sums.push(words.map(i128::from).sum()),
                Measure::FloatSum => {
                    let sum = words.map(float).fold(0.0, |sum, own| sum + own);
                    total.words.push((!sum.is_nan()).then_some(bits(sum))?);
                }
                Measure::Min => total.words.push(words.min().unwrap_or(i64::MAX)),
                Measure::Max => total.words.push(words.max().unwrap_or(i64::MIN)),
            }
        }
        if total.nulls.iter().all(|&nulls| nulls == 0) {
            total.nulls.clear();
        }
        Some(total)
    };
    Some(Totals {
        rows: groups.iter().map(|rows| rows.len() as u64).collect(),
        measures: measures.iter().enumerate().map(total).collect::<Option<_>>()?,
    })
}
