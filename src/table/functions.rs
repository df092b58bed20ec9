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
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectMeta;
use parquet::file::metadata::{FileMetaData, ParquetMetaData};
use parquet::schema::types::{SchemaDescriptor, Type};

use crate::files::{Choice, Finder, Partitions, parse_location};
use crate::metadata::table_of;
use crate::reader::stage_table;
use crate::{FileMetadata, FileReader, ReadOptions};

/// Adds the table functions `parquet_file`, `parquet_key_values`, `parquet_schema`,
/// `parquet_metadata`, `parquet_page_index`, `parquet_bloom_probe` and `parquet_pruning`.
///
/// They let SQL read the footer of any file that the process can, so
/// [`enable_hybrid_scan`](crate::HybridScanExt::enable_hybrid_scan) does not add them.
///
/// ```
/// # use datafusion_hybrid_scan::datafusion::prelude::*;
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # std::fs::write(folder.path().join("a.parquet"), datafusion_hybrid_scan::internals::doc_file())?;
/// # std::env::set_current_dir(folder.path())?;
/// let ctx = SessionContext::new();
/// datafusion_hybrid_scan::register_metadata_functions(&ctx);
/// let chunks = ctx.sql("SELECT min, max FROM parquet_metadata('a.parquet')").await?;
/// assert_eq!(chunks.count().await?, 8);
/// # Ok(())
/// # }
/// ```
pub fn register_metadata_functions(ctx: &SessionContext) {
    let functions = [
        ("parquet_file", Kind::Footer(FileMetadata::describe_file)),
        ("parquet_key_values", Kind::Footer(FileMetadata::describe_key_values)),
        ("parquet_schema", Kind::Footer(FileMetadata::describe_schema)),
        ("parquet_metadata", Kind::Footer(FileMetadata::describe_chunks)),
        ("parquet_page_index", Kind::Pages),
        ("parquet_bloom_probe", Kind::Probe),
        ("parquet_pruning", Kind::Pruning),
    ];
    for (name, kind) in functions {
        ctx.register_udtf(name, Arc::new(Function { name, kind }));
    }
}

type Describe = fn(&FileMetadata) -> crate::Result<RecordBatch>;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Footer(Describe),
    Pages,
    Probe,
    Pruning,
}

#[derive(Debug)]
struct Function {
    name: &'static str,
    kind: Kind,
}

/// What a call asks of each file.
#[derive(Debug)]
enum Question {
    Footer(Describe),
    Pages,
    Probe(String, ScalarValue),
    Pruning(String),
}

impl Question {
    async fn answer(&self, reader: &FileReader) -> crate::Result<RecordBatch> {
        match self {
            Self::Footer(describe) => describe(reader.metadata()),
            Self::Pages => {
                reader.load_page_index().await?;
                reader.metadata().describe_pages()
            }
            Self::Probe(column, value) => {
                probes(&reader.probe_bloom_filters(column, value.clone()).await?)
            }
            Self::Pruning(predicate) => {
                reader.with_options(|all| all.with_sql_filter(predicate))?.explain_pruning().await
            }
        }
    }

    /// The columns are the same for every file, so the answer for an empty one shows them.
    fn columns(&self) -> Result<SchemaRef> {
        let leaves = SchemaDescriptor::new(Arc::new(Type::group_type_builder("").build()?));
        let file = FileMetaData::new(1, 0, None, None, Arc::new(leaves), None);
        let nothing = FileMetadata::try_new("", ParquetMetaData::new(file, Vec::new()))?;
        let answer = match self {
            Self::Footer(describe) => describe(&nothing),
            Self::Pages => nothing.describe_pages(),
            Self::Probe(..) => probes(&[]),
            Self::Pruning(_) => stage_table(&[]),
        };
        Ok(answer?.schema())
    }
}

fn probes(answers: &[Option<bool>]) -> crate::Result<RecordBatch> {
    table_of! { || answers.iter().enumerate(),
        "row_group": UInt64Array = |(group, _)| Some(group as u64),
        "may_contain": BooleanArray = |(_, answer)| *answer,
    }
}

impl Function {
    fn parse(&self, arguments: &[Expr]) -> Option<(String, Question)> {
        let text = |value: &Expr| Some(value.as_literal()?.try_as_str()??.to_owned());
        let (location, rest) = arguments.split_first()?;
        let question = match (self.kind, rest) {
            (Kind::Footer(describe), []) => Question::Footer(describe),
            (Kind::Pages, []) => Question::Pages,
            (Kind::Probe, [column, value]) => {
                Question::Probe(text(column)?, value.as_literal()?.clone())
            }
            (Kind::Pruning, [predicate]) => Question::Pruning(text(predicate)?),
            _ => return None,
        };
        Some((text(location)?, question))
    }
}

impl TableFunctionImpl for Function {
    fn call_with_args(&self, args: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let Some((location, question)) = self.parse(args.exprs()) else {
            let more = match self.kind {
                Kind::Footer(_) | Kind::Pages => "",
                Kind::Probe => ", a column's name and a value",
                Kind::Pruning => " and a predicate, as strings",
            };
            return plan_err!("{} takes a location{more}", self.name);
        };
        let mut fields = vec![Arc::new(Field::new("file", DataType::Utf8, false))];
        fields.extend(question.columns()?.fields().iter().cloned());
        Ok(Arc::new(Call { location, question, schema: Arc::new(Schema::new(fields)) }))
    }
}

#[derive(Debug)]
struct Call {
    location: String,
    question: Question,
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
        let unsigned =
            crate::register_signed_urls(state.runtime_env(), vec![self.location.clone()])?;
        let (location, parquet) =
            (parse_location(&unsigned[0])?, state.default_table_options().parquet);
        let store = state.runtime_env().object_store(&location)?;
        let finder = Finder::try_new(state, vec![location], Choice::Parquet, parquet)?;
        let files = finder.only_parquet(finder.list(&Partitions::default()).await?).await?;
        let objects = Vec::from_iter(files.into_iter().map(|file| file.stored.meta));
        if objects.is_empty() {
            return plan_err!("no Parquet files at {}", self.location);
        }
        let options =
            ReadOptions::new().with_parquet_options(state.default_table_options().parquet);
        let of_file = |object: ObjectMeta| {
            let (store, options) = (Arc::clone(&store), options.clone());
            async move {
                let reader = FileReader::open_listed(store, object, options).await?;
                let rows = self.question.answer(&reader).await?;
                let path = &reader.object().location;
                let file: ArrayRef = Arc::new(StringArray::new_repeated(path, rows.num_rows()));
                Result::<_>::Ok(RecordBatch::try_new(
                    self.schema(),
                    [&[file], rows.columns()].concat(),
                )?)
            }
        };
        let at_once = state.config_options().execution.meta_fetch_concurrency;
        let batches =
            stream::iter(objects).map(of_file).buffered(at_once.get()).try_collect().await?;
        MemTable::try_new(self.schema(), vec![batches])?
            .scan(state, projection, filters, limit)
            .await
    }
}
