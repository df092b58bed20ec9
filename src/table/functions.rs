//! SQL table functions that show a file's metadata.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{Result, ScalarValue, plan_err};
use datafusion::datasource::{MemTable, TableType};
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;
use futures::TryStreamExt;
use parquet::file::metadata::{FileMetaData, ParquetMetaData};
use parquet::schema::types::{SchemaDescriptor, Type};

use super::location::FreshListing;
use super::parse_location;
use crate::metadata::table_of;
use crate::{FileMetadata, FileReader, ReadOptions};

/// Adds the table functions `parquet_file`, `parquet_key_values`, `parquet_schema`,
/// `parquet_metadata`, `parquet_page_index` and `parquet_bloom_probe`.
///
/// They let SQL read the footer of any file that the process can, so
/// [`enable_hybrid_scan`](crate::HybridScanExt::enable_hybrid_scan) does not add them.
///
/// ```
/// # use datafusion_hybrid_scan::datafusion::prelude::*;
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # std::fs::write(folder.path().join("a.parquet"), datafusion_hybrid_scan::doc_file())?;
/// # std::env::set_current_dir(folder.path())?;
/// let ctx = SessionContext::new();
/// datafusion_hybrid_scan::register_metadata_functions(&ctx);
/// let chunks = ctx.sql("SELECT min, max FROM parquet_metadata('a.parquet')").await?;
/// assert_eq!(chunks.count().await?, 8);
/// # Ok(())
/// # }
/// ```
pub fn register_metadata_functions(ctx: &SessionContext) {
    let functions: [(_, Option<Describe>); 6] = [
        ("parquet_file", Some(FileMetadata::describe_file)),
        ("parquet_key_values", Some(FileMetadata::describe_key_values)),
        ("parquet_schema", Some(FileMetadata::describe_schema)),
        ("parquet_metadata", Some(FileMetadata::describe_chunks)),
        (PAGE_INDEX, Some(FileMetadata::describe_pages)),
        ("parquet_bloom_probe", None),
    ];
    for (name, describe) in functions {
        ctx.register_udtf(name, Arc::new(Function { name, describe }));
    }
}

const PAGE_INDEX: &str = "parquet_page_index";

type Describe = fn(&FileMetadata) -> crate::Result<RecordBatch>;

#[derive(Clone, Copy, Debug)]
struct Function {
    name: &'static str,
    /// The bloom probe has none.
    describe: Option<Describe>,
}

fn probes(answers: &[Option<bool>]) -> crate::Result<RecordBatch> {
    table_of! { || answers.iter().enumerate(),
        "row_group": UInt64Array = |(group, _)| Some(group as u64),
        "may_contain": BooleanArray = |(_, answer)| *answer,
    }
}

impl TableFunctionImpl for Function {
    fn call_with_args(&self, args: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let literals: Option<Vec<_>> = args.exprs().iter().map(Expr::as_literal).collect();
        let text = |value: &ScalarValue| value.try_as_str().flatten().map(str::to_owned);
        let (location, probe) = match (literals.as_deref(), self.describe) {
            (Some([location]), Some(_)) if let Some(location) = text(location) => (location, None),
            (Some([location, column, value]), None)
                if let Some((location, column)) = text(location).zip(text(column)) =>
            {
                (location, Some((column, ScalarValue::clone(value))))
            }
            (_, Some(_)) => return plan_err!("{} takes a location", self.name),
            (_, None) => {
                return plan_err!("{} takes a location, a column's name and a value", self.name);
            }
        };
        // The columns are the same for every file, so one without any shows them.
        let leaves = SchemaDescriptor::new(Arc::new(Type::group_type_builder("").build()?));
        let nothing = ParquetMetaData::new(
            FileMetaData::new(1, 0, None, None, Arc::new(leaves), None),
            Vec::new(),
        );
        let sample = match self.describe {
            Some(describe) => describe(&FileMetadata::try_new("", nothing)?)?,
            None => probes(&[])?,
        };
        let file = Arc::new(Field::new("file", DataType::Utf8, false));
        let schema = Schema::new(Vec::from_iter(
            [file].into_iter().chain(sample.schema().fields().iter().cloned()),
        ));
        Ok(Arc::new(Call { function: *self, location, probe, schema: Arc::new(schema) }))
    }
}

#[derive(Debug)]
struct Call {
    function: Function,
    location: String,
    probe: Option<(String, ScalarValue)>,
    schema: SchemaRef,
}

#[async_trait]
impl TableProvider for Call {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let fresh = FreshListing::new(state);
        let location = fresh.name(&parse_location(&self.location)?);
        let store = state.runtime_env().object_store(&location)?;
        let extension =
            if location.is_collection() && location.get_glob().is_none() { ".parquet" } else { "" };
        let mut objects: Vec<_> =
            location.list_all_files(state, &*store, extension).await?.try_collect().await?;
        if objects.is_empty() {
            return plan_err!("no Parquet files at {}", self.location);
        }
        objects.sort_unstable_by(|a, b| a.location.cmp(&b.location));
        let options =
            ReadOptions::new().with_parquet_options(state.default_table_options().parquet);
        let mut batches = Vec::new();
        for object in objects {
            let reader =
                FileReader::open(Arc::clone(&store), &object.location, options.clone()).await?;
            if self.function.name == PAGE_INDEX {
                reader.load_page_index().await?;
            }
            let rows = match (self.function.describe, &self.probe) {
                (Some(describe), _) => describe(reader.metadata())?,
                (None, Some((column, value))) => {
                    probes(&reader.probe_bloom_filters(column, value.clone()).await?)?
                }
                (None, None) => unreachable!("a probe has its arguments"),
            };
            let file: ArrayRef =
                Arc::new(StringArray::new_repeated(&object.location, rows.num_rows()));
            batches.push(RecordBatch::try_new(self.schema(), [&[file], rows.columns()].concat())?);
        }
        MemTable::try_new(self.schema(), vec![batches])?
            .scan(state, projection, filters, limit)
            .await
    }
}
