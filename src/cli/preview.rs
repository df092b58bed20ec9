//! A result's first rows, fitted to the terminal, and its size.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::Schema;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use arrow::util::pretty::pretty_format_batches;
use console::{measure_text_width, truncate_str};
use datafusion::common::Result;
use indicatif::HumanCount;
use terminal_size::{Width, terminal_size};

const ROWS: usize = 40;
/// Columns are left out before any is cut narrower than this, which holds a date or a large number.
const NARROWEST: usize = 12;
/// Each column's border and padding. The table has one more border.
const FRAME: usize = 3;
const WIDTH_WITHOUT_TERMINAL: usize = 80;

pub struct Preview {
    /// Each column's name, and then its first values.
    columns: Vec<Vec<String>>,
    rows: usize,
    width: usize,
}

impl Preview {
    pub fn new(schema: &Schema) -> Self {
        let width = terminal_size().map_or(WIDTH_WITHOUT_TERMINAL, |(Width(own), _)| own.into());
        let names = schema.fields().iter().map(|field| vec![cell(field.name(), width)]);
        Self { columns: names.collect(), rows: 0, width }
    }

    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let wanted = ROWS.saturating_sub(self.rows).min(batch.num_rows());
        self.rows += batch.num_rows();
        if wanted == 0 {
            return Ok(());
        }
        let options = FormatOptions::new().with_null("NULL");
        for (cells, column) in self.columns.iter_mut().zip(batch.columns()) {
            let formatter = ArrayFormatter::try_new(column, &options)?;
            for row in 0..wanted {
                // A value that cannot be shown gives its error as the text, as in a table.
                cells.push(cell(&formatter.value(row).to_string(), self.width));
            }
        }
        Ok(())
    }

    pub fn render(&self) -> Result<String> {
        let widest = |cells: &Vec<String>| cells.iter().map(|own| measure_text_width(own)).max();
        let widths = Vec::from_iter(self.columns.iter().filter_map(widest));
        let fits = |columns: usize, cut: usize| {
            widths[..columns].iter().map(|&own| own.min(cut) + FRAME).sum::<usize>() < self.width
        };
        let shown = (1..=widths.len()).take_while(|&count| fits(count, NARROWEST)).count().max(1);
        let cut = (1..=self.width).rfind(|&cut| fits(shown, cut)).unwrap_or(1);

        let column = |cells: &Vec<String>| {
            let mut cells = cells.iter().map(|own| truncate_str(own, cut, "…").into_owned());
            let name = cells.next().unwrap_or_default();
            (name, Arc::new(StringArray::from_iter_values(cells)) as ArrayRef)
        };
        let batch = RecordBatch::try_from_iter(self.columns[..shown].iter().map(column))?;
        let table = pretty_format_batches(&[batch])?;
        let (rows, columns) = (size(self.rows, ROWS, "row"), size(widths.len(), shown, "column"));
        Ok(format!("{table}\n{rows}, {columns}\n"))
    }
}

/// One line of at most `width`. Control characters are escaped, or data could drive the terminal.
fn cell(text: &str, width: usize) -> String {
    let mut line = String::new();
    for character in text.chars() {
        match character.is_control() {
            true => line.extend(character.escape_default()),
            false => line.push(character),
        }
    }
    truncate_str(&line, width, "…").into_owned()
}

fn size(count: usize, shown: usize, noun: &str) -> String {
    let plural = if count == 1 { "" } else { "s" };
    let part = if shown < count { format!(" (first {shown} shown)") } else { String::new() };
    format!("{} {noun}{plural}{part}", HumanCount(count as u64))
}
