//! Generates TPC-H tables, a row group on each core at a time.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatchReader;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::utils::get_available_parallelism;
use futures::{StreamExt, stream};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::Compression;
use parquet::file::metadata::ParquetMetaDataReader;

use super::layout::Layout;
use crate::cli::runner::join_error;
use crate::cli::{at, failure};

#[derive(Clone, Copy)]
pub struct Table {
    name: &'static str,
    /// At scale factor 1, or zero if the table does not grow.
    rows: f64,
    /// At scale factor 1, for about 7 MiB in each.
    row_groups: f64,
    /// Takes the scale factor, a part's number from 1, and the number of parts.
    part: fn(f64, i32, i32) -> Box<dyn RecordBatchReader>,
}

macro_rules! table {
    ($name:literal, $generator:ident, $arrow:ident, $rows:literal, $row_groups:literal) => {
        Table {
            name: $name,
            rows: $rows,
            row_groups: $row_groups,
            part: |scale, part, parts| {
                let generator = tpchgen::generators::$generator::new(scale, part, parts);
                Box::new(tpchgen_arrow::$arrow::new(generator))
            },
        }
    };
}

pub const LINEITEM: Table = table!("lineitem", LineItemGenerator, LineItemArrow, 6e6, 52.3);

pub const TABLES: [Table; 8] = [
    table!("region", RegionGenerator, RegionArrow, 0.0, 0.0),
    table!("nation", NationGenerator, NationArrow, 0.0, 0.0),
    table!("supplier", SupplierGenerator, SupplierArrow, 1e4, 0.22),
    table!("customer", CustomerGenerator, CustomerArrow, 15e4, 3.4),
    table!("part", PartGenerator, PartArrow, 2e5, 1.9),
    table!("partsupp", PartSuppGenerator, PartSuppArrow, 8e5, 15.4),
    table!("orders", OrderGenerator, OrderArrow, 15e5, 15.3),
    LINEITEM,
];

/// Writes those of the tables that `folder` lacks. It overwrites nothing.
pub async fn generate(folder: &Path, tables: &[Table], scale: f64, layout: Layout) -> Result<()> {
    let path = |table: &Table| folder.join(format!("{}.parquet", table.name));
    for table in TABLES.iter().filter(|table| path(table).exists()) {
        table.check(&path(table), scale, layout)?;
    }
    let missing: Vec<_> = tables.iter().filter(|table| !path(table).exists()).collect();
    if !missing.is_empty() {
        fs::create_dir_all(folder).map_err(at(folder))?;
        eprintln!("generating TPC-H data at scale factor {scale} in {}", folder.display());
    }
    for table in missing {
        // Only a whole file gets its name, so an interrupted run can be resumed.
        let partial = path(table).with_extension(format!("{}.partial", std::process::id()));
        if let Err(error) = table.write(&partial, scale, layout).await {
            let _ = fs::remove_file(&partial);
            return Err(error);
        }
        fs::rename(&partial, path(table)).map_err(at(&partial))?;
    }
    Ok(())
}

impl Table {
    /// Fails unless the file is whole and of this scale, and has zstd if it stands for Polars's.
    fn check(&self, path: &Path, scale: f64, layout: Layout) -> Result<()> {
        let unusable = |why| failure(format!("{}: {why}; use another folder", path.display()));
        let file = File::open(path).map_err(at(path))?;
        let footer = ParquetMetaDataReader::new().parse_and_finish(&file);
        let footer = footer.map_err(|error| unusable(error.to_string()))?;
        let mut chunks = footer.row_groups().iter().flat_map(|group| group.columns());
        if layout == Layout::Polars
            && !chunks.all(|chunk| matches!(chunk.compression(), Compression::ZSTD(_)))
        {
            return Err(unusable("it is not in the polars layout".into()));
        }
        let rows = footer.file_metadata().num_rows();
        let expected = self.rows * scale;
        // An order has a random number of items, which evens out as the table grows.
        if expected > 0.0 && (rows as f64 - expected).abs() > 5.0 * expected.sqrt() {
            return Err(unusable(format!("{rows} rows are not scale factor {scale}")));
        }
        Ok(())
    }

    async fn write(self, path: &Path, scale: f64, layout: Layout) -> Result<()> {
        let parts = ((self.row_groups * scale).ceil() as i32).clamp(1, i16::MAX.into());
        let schema = layout.schema((self.part)(scale, 1, parts).schema());
        let file = BufWriter::new(File::create(path).map_err(at(path))?);
        let properties = layout.properties(&schema, scale)?;
        let (mut writer, factory) =
            ArrowWriter::try_new(file, Arc::clone(&schema), Some(properties))?
                .into_serialized_writer()?;
        let factory = Arc::new(factory);
        let start = |index| {
            let (schema, factory) = (Arc::clone(&schema), Arc::clone(&factory));
            SpawnedTask::spawn_blocking(move || {
                encode(
                    (self.part)(scale, index + 1, parts),
                    &schema,
                    layout,
                    &factory,
                    index as usize,
                )
            })
        };
        let mut groups =
            stream::iter(0..parts).map(start).buffered(get_available_parallelism() + 1);
        while let Some(chunks) = groups.next().await {
            let mut group = writer.next_row_group()?;
            for chunk in chunks.map_err(join_error)?? {
                chunk.append_to_row_group(&mut group)?;
            }
            group.close()?;
        }
        writer.close()?;
        Ok(())
    }
}

fn encode(
    batches: Box<dyn RecordBatchReader>,
    schema: &Schema,
    layout: Layout,
    factory: &ArrowRowGroupWriterFactory,
    row_group: usize,
) -> Result<Vec<ArrowColumnChunk>> {
    let mut writers = factory.create_column_writers(row_group)?;
    for batch in batches {
        let batch = batch?;
        for start in (0..batch.num_rows()).step_by(layout.rows_per_write()) {
            let rows = batch.slice(start, layout.rows_per_write().min(batch.num_rows() - start));
            for ((writer, field), column) in
                writers.iter_mut().zip(schema.fields()).zip(rows.columns())
            {
                compute_leaves(field, column)?.iter().try_for_each(|leaf| writer.write(leaf))?;
            }
        }
    }
    writers.into_iter().map(|writer| Ok(writer.close()?)).collect()
}
