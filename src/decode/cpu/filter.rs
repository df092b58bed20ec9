//! Runs a [`Program`] on the CPU.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::kernels::cmp;
use arrow::datatypes::{DataType, Float32Type, Float64Type, Int64Type};

use super::open::{self, Encoded};
use super::reader::CpuReader;
use super::{OpenedPages, Wanted, test};
use crate::Result;
use crate::decode::{
    Chunk, ColumnReader, ColumnTest, Comparison, Fault, Page, Program, RowMask, Test, float_key,
};

/// Rows that two columns are compared in at a time.
const BATCH: usize = 4096;

/// Returns those of the `wanted` rows that pass.
pub(super) fn run(
    pages: &Arc<OpenedPages>,
    program: &Program,
    chunks: &[Chunk],
    mut wanted: Wanted,
) -> Result<RowMask> {
    let first_row = wanted.first_row;
    let run = |part, mask| run(pages, part, chunks, Wanted { first_row, mask });
    match program {
        _ if !wanted.mask.any() => Ok(wanted.mask),
        Program::All(parts) => parts.iter().try_fold(wanted.mask, |mask, part| run(part, mask)),
        Program::Any(parts) => {
            let mut passed = RowMask::filled(wanted.mask.len(), false);
            for part in parts {
                let more = run(part, wanted.mask.clone())?;
                wanted.mask.subtract(&more);
                passed.union(&more);
            }
            Ok(passed)
        }
        Program::Column(column_test) => {
            let chunk = &chunks[column_test.column];
            run_column_test(pages, column_test, chunk, &wanted)
                .map_err(|fault| chunk.origin.error(fault))
        }
        Program::Compare(left, comparison, right) => {
            compare(pages, [&chunks[*left], &chunks[*right]], *comparison, wanted)
        }
    }
}

/// Which of a chunk's dictionary entries pass.
pub(super) fn test_dictionary(chunk: &Chunk, test: &Test) -> Result<RowMask, Fault> {
    let page = chunk.require_dictionary()?;
    let entries = page.header.values as usize;
    let plain = open::dictionary(&chunk.column, page, entries, chunk.reused)?;
    test::apply(&chunk.column, test, &plain, &RowMask::filled(entries, true))
}

fn run_column_test(
    pages: &OpenedPages,
    column_test: &ColumnTest,
    chunk: &Chunk,
    wanted: &Wanted,
) -> Result<RowMask, Fault> {
    let mut codes = column_test.codes.clone();
    let mut passed = RowMask::filled(wanted.mask.len(), false);
    for page in &chunk.pages {
        if let Some(rows) = wanted.among(&page.rows) {
            let own = test_page(pages, column_test, chunk, page, &rows, &mut codes)?;
            match page.rows.start.checked_sub(wanted.first_row) {
                Some(offset) => passed.add_at(offset as usize, &own),
                None => {
                    let before = (wanted.first_row - page.rows.start) as usize;
                    passed.add_at(0, &own.slice(before..own.len()));
                }
            }
        }
    }
    Ok(passed)
}

/// Returns those of a page's `rows` that pass. `codes` holds the dictionary's result, once known.
fn test_page(
    pages: &OpenedPages,
    column_test: &ColumnTest,
    chunk: &Chunk,
    page: &Page,
    rows: &RowMask,
    codes: &mut Option<Arc<RowMask>>,
) -> Result<RowMask, Fault> {
    let column = &chunk.column;
    // The rows that have a value and pass, given which rows have a value.
    let with_nulls = |mut passed: RowMask, valid: &RowMask| {
        if column_test.null_passes {
            let mut nulls = rows.clone();
            nulls.subtract(valid);
            passed.union(&nulls);
        }
        passed
    };
    if let Some(&Test::Always(passes)) = column_test.test.as_deref() {
        let valid = pages.levels(chunk, page, column.max_level, rows.len())?;
        let mut passed = if passes { rows.clone() } else { RowMask::filled(rows.len(), false) };
        passed.intersect(&valid);
        return Ok(with_nulls(passed, &valid));
    }

    let opened = pages.open(chunk, page, rows)?;
    let values = opened.values_of(rows);
    let mut passed = match (&opened.values, &*codes, &column_test.test) {
        _ if !values.any() => values,
        (Encoded::Codes(runs), Some(codes), _) => runs.clone().test(codes, &values)?,
        (Encoded::Codes(runs), None, Some(test)) => {
            let codes = codes.insert(Arc::new(test_dictionary(chunk, test)?));
            runs.clone().test(codes, &values)?
        }
        (Encoded::Plain(plain), _, Some(test)) => test::apply(column, test, plain, &values)?,
        (_, _, None) => unreachable!("a leaf has a test unless it has codes for every page"),
    };
    if let Some(stored) = &opened.stored {
        let valid = stored.rows.slice(0..rows.len());
        let mut spread = valid.clone();
        spread.retain(&passed);
        passed = with_nulls(spread, &valid);
    }
    pages.keep(chunk, page, &opened, rows, &passed);
    Ok(passed)
}

fn compare(
    pages: &Arc<OpenedPages>,
    chunks: [&Chunk; 2],
    comparison: Comparison,
    wanted: Wanted,
) -> Result<RowMask> {
    let kernel = match comparison {
        Comparison::Equal => cmp::eq,
        Comparison::NotEqual => cmp::neq,
        Comparison::Less => cmp::lt,
        Comparison::LessOrEqual => cmp::lt_eq,
    };
    let wanted = Arc::new(wanted);
    let [mut left, mut right] =
        chunks.map(|chunk| CpuReader::new(chunk.clone(), Arc::clone(&wanted), Arc::clone(pages)));
    let mut results = RowMask::filled(wanted.mask.count(), false);
    let (mut next, mut rows) = (0, Vec::new());
    for done in (0..results.len()).step_by(BATCH) {
        rows.clear();
        (wanted.mask).positions(&mut next, BATCH, wanted.first_row, &mut rows);
        let result = kernel(&comparable(left.read(&rows)?), &comparable(right.read(&rows)?))?;
        results.add_at(done, &RowMask::from_selection(&result));
    }
    let mut passed = wanted.mask.clone();
    passed.retain(&results);
    Ok(passed)
}

/// Arrow's kernels tell the two zeros apart, and keys do not.
fn comparable(values: ArrayRef) -> ArrayRef {
    match values.data_type() {
        DataType::Float32 => Arc::new(
            (values.as_primitive::<Float32Type>())
                .unary::<_, Int64Type>(|value| float_key(value.to_bits().into(), 4)),
        ),
        DataType::Float64 => Arc::new(
            (values.as_primitive::<Float64Type>())
                .unary::<_, Int64Type>(|value| float_key(value.to_bits(), 8)),
        ),
        _ => values,
    }
}
