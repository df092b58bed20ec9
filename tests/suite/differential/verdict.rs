//! Whether a scan's answer agrees with the oracle's.

use arrow::array::AsArray;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};

use crate::common::{self, Answer};

/// The relative error allowed in a sum of floats of one sign. A million terms stay within it.
const ROUNDING: f64 = 1e-9;

/// How a scan's rows must relate to the oracle's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expect {
    Same,
    /// The same, but either zero may be a minimum or a maximum.
    SameNumbers,
    /// This many of them, in order.
    First(usize),
    /// Any this many of them.
    Any(usize),
    /// As `SameNumbers`, but the last column agrees only to rounding, and a NaN there has any sign.
    Rounded,
    /// As `SameNumbers`, and if the oracle's arithmetic fails, so must the scan's.
    MustFailAlike,
    /// As `SameNumbers`, but if the oracle's arithmetic fails, the scan may fail or answer.
    MayFail,
}

/// Whether an error comes from a value, and not from the query's text or from a fault.
pub fn is_arithmetic(error: &str) -> bool {
    let causes = ["divide by zero", "overflow", "cast error", "to store in a decimal"];
    let error = error.to_lowercase();
    !error.contains("panic") && causes.iter().any(|&cause| error.contains(cause))
}

/// Compares the outcome of a scan with the arithmetic `error` of the oracle.
pub fn compare_failure(
    expect: Expect,
    error: &str,
    actual: Result<Answer, String>,
) -> Result<(), String> {
    match actual {
        Err(own) if is_arithmetic(&own) => Ok(()),
        Err(own) => Err(format!("{own}, where the oracle fails with: {error}")),
        Ok(_) if expect == Expect::MayFail => Ok(()),
        Ok(_) => Err(format!("it answers, where the oracle fails with: {error}")),
    }
}

pub fn compare(expect: Expect, expected: &Answer, actual: &Answer) -> Result<(), String> {
    let signed_zeros = matches!(expect, Expect::Same | Expect::First(_) | Expect::Any(_));
    let [mut expected, mut actual] = [expected, actual].map(|own| rows(own, signed_zeros));
    if let Expect::First(limit) = expect {
        expected.truncate(limit);
    } else {
        expected.sort_unstable();
        actual.sort_unstable();
    }
    if expect == Expect::Rounded {
        for (own, other) in actual.iter_mut().zip(&expected) {
            let last = own.len() - 1;
            if is_close(&own[last], &other[last]) {
                own[last].clone_from(&other[last]);
            }
        }
    }
    let agrees = match expect {
        Expect::Any(limit) => {
            let mut unused = expected.iter();
            actual.len() == limit.min(expected.len())
                && actual.iter().all(|row| unused.any(|other| other == row))
        }
        _ => actual == expected,
    };
    if agrees {
        return Ok(());
    }
    let same = actual.iter().zip(&expected).take_while(|(a, b)| a == b).count();
    let (got, wanted) = (actual.get(same), expected.get(same));
    Err(format!(
        "{} rows for {}; row {same} is {got:?}, not {wanted:?}",
        actual.len(),
        expected.len()
    ))
}

/// Whether two cells of [`rows`] are floats that differ by rounding at most.
fn is_close(a: &str, b: &str) -> bool {
    match [a, b].map(|cell| cell.trim_end_matches('-').parse::<f64>()) {
        [Ok(a), Ok(b)] if a.is_finite() && b.is_finite() => (a - b).abs() <= ROUNDING * b.abs(),
        [Ok(a), Ok(b)] => a.is_nan() && b.is_nan(),
        _ => false,
    }
}

/// The rows as text. A float is written in full, with the sign of a NaN.
fn rows(answer: &Answer, signed_zeros: bool) -> Vec<Vec<String>> {
    let mut all = Vec::new();
    for batch in &answer.batches {
        let mut rows = common::cells(std::slice::from_ref(batch));
        let columns = batch.columns().iter().enumerate();
        for (index, column) in columns.filter(|(_, column)| column.data_type().is_floating()) {
            let wide = cast(column, &DataType::Float64).unwrap();
            for (row, value) in rows.iter_mut().zip(wide.as_primitive::<Float64Type>()) {
                match value {
                    Some(0.0) if !signed_zeros => row[index] = "0".into(),
                    Some(nan) if nan.is_nan() && nan.is_sign_negative() => row[index].push('-'),
                    _ => {}
                }
            }
        }
        all.append(&mut rows);
    }
    all
}
