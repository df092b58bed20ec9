//! TPC-H's published answers at scale factor 1.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::util::display::array_value_to_string;
use tpchgen::q_and_a::answers_sf1;

#[derive(Clone, Copy)]
pub struct Published {
    query: i32,
    table: &'static str,
}

impl Published {
    pub fn of(name: &str) -> Option<Self> {
        let query = name.strip_prefix('q')?.parse().ok()?;
        Some(Self { query, table: answers_sf1::answer(query)? })
    }

    /// Describes the first place where `batches` differ.
    pub fn difference(&self, batches: &[RecordBatch]) -> Option<String> {
        let lines: Vec<_> = self.table.trim().lines().skip(1).collect();
        let count: usize = batches.iter().map(RecordBatch::num_rows).sum();
        if count != lines.len() {
            return Some(format!("{count} rows, not {}", lines.len()));
        }
        let rows =
            batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |row| (batch, row)));
        for (number, ((batch, row), line)) in (1..).zip(rows.zip(lines)) {
            for (index, (column, expected)) in
                batch.columns().iter().zip(line.split('|')).enumerate()
            {
                let actual = array_value_to_string(column, row).unwrap_or_default();
                let (actual, expected) = (actual.trim(), expected.trim());
                if !self.agrees(index, actual, expected) {
                    return Some(format!("row {number} has {actual}, not {expected}"));
                }
            }
        }
        None
    }

    fn agrees(&self, column: usize, actual: &str, expected: &str) -> bool {
        // The table has two decimals, but Q17's figure is 0.034 from the exact one.
        let tolerance = if self.query == 17 { 0.05 } else { 0.01 };
        match (actual.parse::<f64>(), expected.parse::<f64>()) {
            // Q11's keys have lost their last two digits.
            _ if (self.query, column) == (11, 0) => {
                actual.get(..actual.len().saturating_sub(2)) == Some(expected)
            }
            (Ok(actual), Ok(expected)) => (actual - expected).abs() <= tolerance,
            _ => actual == expected,
        }
    }
}
