//! Writes results to standard output.

use std::io::{self, Write};
use std::mem::take;
use std::sync::Arc;

use clap::ValueEnum;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::arrow::util::pretty::pretty_format_batches_with_options;
use datafusion::arrow::{csv, json};
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::TryStreamExt;
use tokio::task::block_in_place;

use crate::cli::preview::Preview;
use crate::cli::progress;
use crate::cli::signals::Ticket;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// The first rows, fitted to the terminal, and the count
    Preview,
    /// Aligned columns, once the whole result is there
    Table,
    /// CSV with a header
    Csv,
    /// One JSON object a line
    Ndjson,
    /// One Arrow IPC stream a query
    Arrow,
    /// Nothing: the batches are only drained
    None,
}

/// Writes a result and returns its number of rows.
pub async fn write(
    format: Format,
    mut stream: SendableRecordBatchStream,
    ticket: Ticket,
) -> Result<usize> {
    let mut encoder = Encoder::try_new(format, RecordBatch::new_empty(stream.schema()))?;
    let show = |bytes: Vec<u8>| {
        // The prompt may be back already.
        ticket.check()?;
        if !bytes.is_empty() {
            progress::clear_for_output();
        }
        print(&bytes)
    };
    let mut rows = 0;
    while let Some(batch) = stream.try_next().await? {
        rows += batch.num_rows();
        // A slow reader must not hold up the tasks that are queued on this worker.
        block_in_place(|| show(encoder.encode(batch)?))?;
    }
    block_in_place(|| show(encoder.finish()?))?;
    Ok(rows)
}

/// Arrow's writers are given memory, since some would turn a closed pipe's error into text.
pub fn print(bytes: &[u8]) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(bytes)?;
    Ok(out.flush()?)
}

enum Encoder {
    Preview(Preview),
    Table(Vec<RecordBatch>),
    /// With the header, until that is written.
    Csv(Vec<u8>),
    Ndjson,
    Arrow(Box<StreamWriter<Vec<u8>>>),
    None,
}

impl Encoder {
    fn try_new(format: Format, empty: RecordBatch) -> Result<Self> {
        Ok(match format {
            Format::Preview => Self::Preview(Preview::new(empty.schema_ref())),
            Format::Table => Self::Table(vec![empty]),
            Format::Csv => Self::Csv(append_csv(Vec::new(), &empty, true)?),
            Format::Ndjson => Self::Ndjson,
            Format::Arrow => {
                Self::Arrow(StreamWriter::try_new(Vec::new(), &empty.schema())?.into())
            }
            Format::None => Self::None,
        })
    }

    fn encode(&mut self, batch: RecordBatch) -> Result<Vec<u8>> {
        Ok(match self {
            Self::Preview(preview) => {
                preview.add(&batch)?;
                Vec::new()
            }
            Self::Table(batches) => {
                batches.push(batch);
                Vec::new()
            }
            Self::Csv(header) => append_csv(take(header), &batch, false)?,
            Self::Ndjson => {
                let builder = json::WriterBuilder::new().with_explicit_nulls(true);
                let mut writer = builder.build::<_, json::writer::LineDelimited>(Vec::new());
                writer.write(&batch)?;
                writer.into_inner()
            }
            Self::Arrow(writer) => {
                let columns = batch.columns().iter().map(compact).collect();
                writer.write(&RecordBatch::try_new(batch.schema(), columns)?)?;
                take(writer.get_mut())
            }
            Self::None => Vec::new(),
        })
    }

    fn finish(self) -> Result<Vec<u8>> {
        Ok(match self {
            Self::Preview(preview) => preview.render()?.into_bytes(),
            Self::Table(batches) => {
                let options = FormatOptions::new().with_null("NULL");
                format!("{}\n", pretty_format_batches_with_options(&batches, &options)?).into()
            }
            Self::Csv(header) => header,
            Self::Arrow(writer) => writer.into_inner()?,
            Self::Ndjson | Self::None => Vec::new(),
        })
    }
}

/// Views may point into whole pages, all of which IPC would write with every batch.
fn compact(column: &ArrayRef) -> ArrayRef {
    match column.data_type() {
        DataType::Utf8View => Arc::new(column.as_string_view().gc()),
        DataType::BinaryView => Arc::new(column.as_binary_view().gc()),
        _ => Arc::clone(column),
    }
}

/// Nested values, which Arrow's CSV writer refuses, are written as a table shows them.
fn append_csv(out: Vec<u8>, batch: &RecordBatch, header: bool) -> Result<Vec<u8>> {
    let flatten = |column: &ArrayRef| -> Result<ArrayRef, ArrowError> {
        if !column.data_type().is_nested() {
            return Ok(Arc::clone(column));
        }
        let formatter = ArrayFormatter::try_new(column, &FormatOptions::new())?;
        let texts = (0..column.len()).map(|row| formatter.value(row).try_to_string());
        Ok(Arc::new(StringArray::from(texts.collect::<Result<Vec<_>, _>>()?)))
    };
    let columns = batch.columns().iter().map(flatten).collect::<Result<Vec<_>, _>>()?;
    let names = batch.schema_ref().fields().iter().map(|field| field.name());
    let mut writer = csv::WriterBuilder::new().with_header(header).build(out);
    writer.write(&RecordBatch::try_from_iter(names.zip(columns))?)?;
    Ok(writer.into_inner())
}
