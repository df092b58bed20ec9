//! `hscan inspect`: metadata without data.

use std::collections::BTreeSet;

use clap::ValueEnum;
use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::json::WriterBuilder;
use datafusion::arrow::json::writer::JsonArray;
use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::catalog::TableFunctionArgs;
use datafusion::common::Result;
use datafusion::prelude::{SessionContext, lit};

use crate::Device;
use crate::cli::output::print;
use crate::cli::parse_pair;
use crate::cli::session::{Engine, Session};

#[derive(clap::Args)]
pub struct Args {
    /// A Parquet file, folder, glob or object-store URL
    location: String,
    /// What to show [default: file,schema, unless there is a --probe or a --where]
    #[arg(long, value_enum, value_delimiter = ',', value_name = "SECTIONS")]
    show: Vec<Section>,
    /// Asks each row group's bloom filter whether it may hold a value
    #[arg(long, value_name = "COLUMN=VALUE", value_parser = parse_pair)]
    probe: Option<(String, String)>,
    /// Shows what each pruning stage skips for a predicate, and what keeps it from skipping more
    #[arg(long = "where", value_name = "PREDICATE", allow_hyphen_values = true)]
    predicate: Option<String>,
    /// How the sections are written
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Section {
    /// Rows, row groups and the writer
    File,
    /// Each leaf column's physical, logical and Arrow type, and its size
    Schema,
    /// The writer's key-value metadata
    KeyValues,
    /// Each column chunk's statistics, sizes, offsets, encodings and codec
    Chunks,
    /// The page index
    Pages,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// A table for each section
    Table,
    /// One object, with an array of rows for each section
    Json,
}

/// A section's title, the table function that gives it, and the arguments after the location.
type Call<'a> = (&'static str, &'static str, Vec<&'a str>);

impl Args {
    fn calls(&self) -> Vec<Call<'_>> {
        let mut sections = BTreeSet::from_iter(self.show.iter().copied());
        if sections.is_empty() && self.probe.is_none() && self.predicate.is_none() {
            sections.extend([Section::File, Section::Schema]);
        }
        let call = |section| match section {
            Section::File => ("file", "parquet_file", vec![]),
            Section::Schema => ("schema", "parquet_schema", vec![]),
            Section::KeyValues => ("key-values", "parquet_key_values", vec![]),
            Section::Chunks => ("chunks", "parquet_metadata", vec![]),
            Section::Pages => ("pages", "parquet_page_index", vec![]),
        };
        let mut calls: Vec<Call> = sections.into_iter().map(call).collect();
        if let Some((column, value)) = &self.probe {
            calls.push(("bloom-probe", "parquet_bloom_probe", vec![column, value]));
        }
        if let Some(predicate) = &self.predicate {
            calls.push(("pruning", "parquet_pruning", vec![predicate]));
        }
        calls
    }
}

/// Calls a table function on values, which therefore need no quoting. The first batch is empty.
async fn rows(ctx: &SessionContext, function: &str, values: &[&str]) -> Result<Vec<RecordBatch>> {
    let values = Vec::from_iter(values.iter().copied().map(lit));
    let table = (ctx.table_function(function)?)
        .create_table_provider_with_args(TableFunctionArgs::new(&values, &ctx.state()))?;
    let mut batches = vec![RecordBatch::new_empty(table.schema())];
    batches.extend(ctx.read_table(table)?.collect().await?);
    Ok(batches)
}

/// The paths would take most of a terminal's width, and tell nothing if they are all the same.
fn table(mut batches: Vec<RecordBatch>) -> Result<String> {
    let mut paths = batches.iter().flat_map(|batch| batch.column(0).as_string::<i32>());
    let first = paths.next();
    if paths.all(|path| Some(path) == first) {
        batches.iter_mut().for_each(|batch| drop(batch.remove_column(0)));
    }
    Ok(pretty_format_batches(&batches)?.to_string())
}

fn json(batches: &[RecordBatch]) -> Result<String> {
    let builder = WriterBuilder::new().with_explicit_nulls(true);
    let mut writer = builder.build::<_, JsonArray>(Vec::new());
    batches.iter().try_for_each(|batch| writer.write(batch))?;
    writer.finish()?;
    Ok(String::from_utf8_lossy(&writer.into_inner()).into_owned())
}

pub async fn run(args: Args) -> Result<()> {
    let session = Session::try_new(Engine::Hybrid, Device::Cpu)?;
    let mut sections = Vec::new();
    for (title, function, mut values) in args.calls() {
        values.insert(0, &args.location);
        let batches = rows(&session.ctx, function, &values).await?;
        sections.push(match args.format {
            Format::Table => format!("{title}\n{}\n", table(batches)?),
            Format::Json => format!("\"{title}\":{}", json(&batches)?),
        });
    }
    let text = match args.format {
        Format::Table => sections.join("\n"),
        Format::Json => format!("{{{}}}\n", sections.join(",")),
    };
    print(text.as_bytes())
}
