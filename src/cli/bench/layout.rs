//! The ways in which generated tables are stored.

use std::sync::Arc;

use clap::ValueEnum;
use datafusion::arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use parquet::basic::{Compression, ZstdLevel};
use parquet::errors::Result;
use parquet::file::properties::WriterProperties;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Layout {
    /// All tables as tpchgen-cli writes them: Snappy, dictionaries, pages of 20,000 rows
    ArrowRs,
    /// Only lineitem, as Polars rewrites it: zstd, plain decimals, nullable columns, large pages
    Polars,
}

const POLARS_ZSTD_LEVEL: i32 = 3;

/// Polars ends a page at 1 MiB, and counts 17 bytes for a decimal although it stores 8.
const POLARS_DECIMAL_PAGE_ROWS: usize = (1 << 20) / 17;

/// Polars gives up a dictionary when about three quarters of a row group's values are distinct.
/// Keys that are drawn at random from this many get there, in row groups of 115,000 rows.
const POLARS_MOST_KEYS: f64 = 190_000.0;

impl Layout {
    /// The schema to store, given the generator's.
    pub fn schema(self, generated: SchemaRef) -> SchemaRef {
        let nullable = |field: &FieldRef| field.as_ref().clone().with_nullable(true);
        match self {
            Self::ArrowRs => generated,
            Self::Polars => {
                Arc::new(Schema::new(generated.fields().iter().map(nullable).collect::<Vec<_>>()))
            }
        }
    }

    /// The most rows to give the writer at once. It ends a page only between two such writes.
    pub fn rows_per_write(self) -> usize {
        match self {
            Self::ArrowRs => usize::MAX,
            Self::Polars => 500,
        }
    }

    pub fn properties(self, schema: &Schema, scale: f64) -> Result<WriterProperties> {
        let mut builder = WriterProperties::builder();
        if self == Self::ArrowRs {
            return Ok(builder.set_compression(Compression::SNAPPY).build());
        }
        builder = builder
            .set_compression(Compression::ZSTD(ZstdLevel::try_new(POLARS_ZSTD_LEVEL)?))
            .set_data_page_row_count_limit(usize::MAX);
        for field in schema.fields() {
            let name = field.name().as_str();
            let is_decimal = matches!(field.data_type(), DataType::Decimal128(..));
            let has_dictionary = match name {
                "l_partkey" => 200_000.0 * scale < POLARS_MOST_KEYS,
                "l_suppkey" => 10_000.0 * scale < POLARS_MOST_KEYS,
                "l_comment" => false,
                _ => !is_decimal,
            };
            builder = builder.set_column_dictionary_enabled(name.into(), has_dictionary);
            if is_decimal {
                builder = builder
                    .set_column_data_page_row_count_limit(name.into(), POLARS_DECIMAL_PAGE_ROWS);
            }
        }
        Ok(builder.build())
    }
}
