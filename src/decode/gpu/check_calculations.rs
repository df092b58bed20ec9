//! Checks a device's calculations and folds against the host's own arithmetic.

use std::sync::Arc;

use arrow::array::Int64Array;

use super::Gpus;
use super::sample::{Layout, Random, Sample, demand};
use crate::Result;
use crate::decode::{
    Arithmetic, Calculation, Comparison, Decoder, Demand, Measure, Operand, RowMask, Sieve, Slice,
    Step, Total, Totals, Unary, chain, civil_date, float_key,
};

const ROWS: usize = 600;
/// One table that fits a block's shared memory, and one that does not.
const SLOTS: [usize; 2] = [3, 50];
/// The values are below this, either way.
const RANGE: i64 = 500_000;

/// The steps that the others start from: a value, a constant, and each as a float.
const VALUE: usize = 0;
const SEVEN: usize = 1;
const FLOAT: usize = 2;
const FLOAT_SEVEN: usize = 3;
/// The step that divides the two floats.
const QUOTIENT: usize = 13;

/// A step, its measure, and its word for a value.
type Expected = (Step, Measure, fn(i64) -> i64);

fn bits(float: f64) -> i64 {
    float.to_bits() as i64
}

fn expectations() -> Vec<Expected> {
    use {Arithmetic::*, Measure::*};
    let mut sieve = Sieve::for_keys(0, 999, 1000);
    sieve.extend(0..1000);
    let float = |operator| Step::Float(FLOAT, operator, FLOAT_SEVEN);
    vec![
        (Step::Operand(0), Count, |x| x),
        (Step::Constant(Some(7)), Sum, |_| 7),
        (Step::Unary(Unary::ToFloat, VALUE), FloatSum, |x| bits(x as f64)),
        (Step::Unary(Unary::ToFloat, SEVEN), Max, |_| bits(7.0)),
        (Step::Integer(VALUE, Add, SEVEN), Min, |x| x + 7),
        (Step::Integer(VALUE, Subtract, SEVEN), Max, |x| x - 7),
        (Step::Integer(VALUE, Multiply, VALUE), Sum, |x| x * x),
        (Step::Integer(VALUE, Divide, SEVEN), Sum, |x| x / 7),
        (Step::Integer(VALUE, Remainder, SEVEN), Sum, |x| x % 7),
        (Step::FloorDivide(VALUE, 7), Sum, |x| x.div_euclid(7)),
        // Floats are summed as the integers of their bits, so that any wrong bit shows.
        (float(Add), Sum, |x| bits(x as f64 + 7.0)),
        (float(Subtract), Sum, |x| bits(x as f64 - 7.0)),
        (float(Multiply), Sum, |x| bits(x as f64 * 7.0)),
        (float(Divide), Sum, |x| bits(x as f64 / 7.0)),
        (Step::Unary(Unary::ToSingle, QUOTIENT), Sum, |x| bits(((x as f64 / 7.0) as f32).into())),
        (Step::Unary(Unary::ToInteger, QUOTIENT), Sum, |x| x / 7),
        (float(Remainder), Sum, |x| bits(x as f64 % 7.0)),
        (Step::Unary(Unary::FloatKey, FLOAT), Sum, |x| float_key((x as f64).to_bits(), 8)),
        (Step::Unary(Unary::Year, VALUE), Sum, |x| civil_date(x)[0]),
        (Step::Unary(Unary::Month, VALUE), Sum, |x| civil_date(x)[1]),
        (Step::Unary(Unary::Day, VALUE), Sum, |x| civil_date(x)[2]),
        (Step::Chain(VALUE, SEVEN), Sum, |x| chain(x as u64, 7) as i64),
        (Step::InSieve(VALUE, Arc::new(sieve)), Sum, |x| (0..1000).contains(&x).into()),
        (Step::Compare(VALUE, Comparison::Less, SEVEN), Sum, |x| (x < 7).into()),
    ]
}

/// Whether `totals` are those of `rows`, each of which is a slot and a value.
fn agrees(totals: &Totals, expected: &[Expected], rows: &[(usize, Option<i64>)]) -> bool {
    let slot_agrees = |(slot, &count): (usize, &u64)| {
        let values: Vec<_> = rows.iter().filter(|row| row.0 == slot).map(|row| row.1).collect();
        let total_agrees = |(id, total): (usize, &Total)| {
            let (_, measure, word) = expected[id];
            let is_constant = matches!(id, SEVEN | FLOAT_SEVEN);
            let words = values.iter().filter_map(|value| value.or(is_constant.then_some(0)));
            let (present, words) = (words.clone().count(), words.map(word));
            total.nulls.get(slot).copied().unwrap_or(0) == (values.len() - present) as u64
                && match measure {
                    Measure::Count => true,
                    Measure::Sum => total.sums[slot] == words.map(i128::from).sum::<i128>(),
                    // Small integers, whose sum is the same in any order.
                    Measure::FloatSum => {
                        let float = |word: i64| f64::from_bits(word as u64);
                        float(total.words[slot]) == words.map(float).sum::<f64>()
                    }
                    Measure::Min => words.min().is_none_or(|least| total.words[slot] == least),
                    Measure::Max => words.max().is_none_or(|most| total.words[slot] == most),
                }
        };
        count == values.len() as u64 && totals.measures.iter().enumerate().all(total_agrees)
    };
    totals.rows.iter().enumerate().all(slot_agrees)
}

/// Returns the call at which the kernels and the host differ, if they do.
pub async fn compare(gpus: &Gpus) -> Result<Option<&'static str>> {
    let mut random = Random(1);
    let value = |_| {
        let value = (random.below(2 * RANGE as usize) as i64 - RANGE) >> random.below(12);
        (random.below(9) > 0).then_some(value)
    };
    let values: Vec<_> = (0..ROWS).map(value).collect();
    let data = Arc::new(Int64Array::from(values.clone()));
    let chunk = Sample::write("self-check", data, Layout::default())?.chunk()?;
    let demand = Demand { result_bytes: 1 << 16, ..demand([&chunk]) };
    let mut decoder = gpus.admit(demand, &Arc::default()).await?;
    let (mask, expected) = (random.mask(ROWS, 2), expectations());
    let calculation = |more: &[Step], results| Calculation {
        slice: Slice { first_row: 0, mask: mask.clone(), chunks: vec![chunk.clone()] },
        operands: vec![Operand::Number(0)],
        steps: expected.iter().map(|(step, ..)| step).chain(more).cloned().collect(),
        results,
    };
    let next = expected.len();

    let mut wanted = RowMask::filled(ROWS, false);
    mask.iter().filter(|&row| values[row].is_some_and(|x| x < 7)).for_each(|row| wanted.set(row));
    if decoder.filter_calculated(vec![calculation(&[], vec![next - 1])]).await?
        != Some(vec![wanted])
    {
        return Ok(Some("a calculation passed other rows"));
    }
    let too_narrow = calculation(&[Step::Within(VALUE, 0, RANGE)], vec![next - 1]);
    if decoder.filter_calculated(vec![too_narrow]).await?.is_some() {
        return Ok(Some("a calculation gave up on fewer rows"));
    }
    for slots in SLOTS {
        // The slot is the square of the value, or of seven for a NULL, modulo the slots.
        let slot = [
            Step::IsNull(VALUE),
            Step::If(next, SEVEN, VALUE),
            Step::Integer(next + 1, Arithmetic::Multiply, next + 1),
            Step::Constant(Some(slots as i64)),
            Step::Integer(next + 2, Arithmetic::Remainder, next + 3),
        ];
        let work = vec![calculation(&slot, [next + 4].into_iter().chain(0..next).collect())];
        let totals = decoder.fold(work, slots, expected.iter().map(|own| own.1).collect()).await?;
        let row = |row: usize| (values[row].unwrap_or(7).pow(2) as usize % slots, values[row]);
        let rows: Vec<_> = mask.iter().map(row).collect();
        if !totals.is_some_and(|totals| agrees(&totals, &expected, &rows)) {
            return Ok(Some("a fold gave other totals"));
        }
    }
    Ok(None)
}
