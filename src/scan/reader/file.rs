//! Random access to one file in an object store.

use std::num::NonZero;
use std::sync::{Arc, LazyLock};

use arrow::array::{RecordBatch, RecordBatchReader};
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use datafusion::execution::memory_pool::{MemoryPool, UnboundedMemoryPool};
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use tokio::runtime::{Handle, Runtime};

use super::block_on;
use super::options::{ReadOptions, Request};
use super::rows::{Rows, Sweeps, in_groups, shuffle};
use crate::decode::gpu::Gpus;
use crate::metadata::{FileMetadata, Source};
use crate::scan::file::{Allowed, ScanFile, Unit, units};
use crate::scan::{Device, Partition, Query, Queue, footer_options, spawn};
use crate::{Error, Result};

static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));

/// Reads rows of one Parquet file by position. Cloning is cheap, and clones share the metadata.
///
/// ```
/// use std::sync::Arc;
/// use datafusion_hybrid_scan::object_store::{ObjectStoreExt, memory::InMemory, path::Path};
/// use datafusion_hybrid_scan::{FileReader, ReadOptions, Rows};
/// use futures::TryStreamExt;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let (store, path) = (Arc::new(InMemory::new()), Path::from("example.parquet"));
/// store.put(&path, datafusion_hybrid_scan::doc_file().into()).await?;
///
/// let reader = FileReader::open(store, &path, ReadOptions::new().with_columns(["name"])).await?;
/// assert_eq!(reader.metadata().num_rows(), 1000);
/// let batches: Vec<_> = reader.stream(Rows::Indices(vec![999, 3, 3])).try_collect().await?;
/// assert_eq!(batches[0].num_rows(), 3);
///
/// let small = reader.with_options(|options| options.with_sql_filter("id < 20"))?;
/// let mut rows = 0;
/// for task in small.tasks(Rows::Ranges(vec![10..600])).await? {
///     rows += task.await?.iter().map(|batch| batch.num_rows()).sum::<usize>();
/// }
/// assert_eq!(rows, 10);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct FileReader {
    store: Arc<dyn ObjectStore>,
    object: ObjectMeta,
    pub(super) metadata: Arc<FileMetadata>,
    pub(super) request: Request,
    local: bool,
    pool: Arc<dyn MemoryPool>,
}

/// Reads and decodes some consecutive rows of a read when it is awaited, on the task that awaits
/// it. A read's tasks can run in any order and at once.
pub struct DecodeTask(BoxFuture<'static, Result<Vec<RecordBatch>>>);

impl IntoFuture for DecodeTask {
    type Output = Result<Vec<RecordBatch>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        self.0
    }
}

impl FileReader {
    /// Reads a file's footer. `options` are the base of every read.
    pub async fn open(
        store: Arc<dyn ObjectStore>,
        path: &Path,
        options: ReadOptions,
    ) -> Result<Self> {
        let object = store.head(path).await.map_err(|error| Error::store(path.as_ref(), error))?;
        Self::open_listed(store, object, options).await
    }

    /// The same with one request fewer, for a file that a listing has described.
    pub async fn open_listed(
        store: Arc<dyn ObjectStore>,
        object: ObjectMeta,
        options: ReadOptions,
    ) -> Result<Self> {
        let source = Source::new(Arc::clone(&store), object.clone(), false, Arc::default());
        let path = &object.location;
        let footer = footer_options(&options.parquet, &RuntimeEnv::default(), path).await?;
        let metadata = Arc::new(FileMetadata::load(&source, &footer).await?);
        Ok(Self {
            local: source.is_local(),
            ..Self::with_metadata(store, object, metadata, options)?
        })
    }

    /// Opens a file with no I/O, from the [`object`](Self::object) and
    /// [`metadata`](Self::metadata) of an earlier reader. If the file has changed, reads fail.
    pub fn with_metadata(
        store: Arc<dyn ObjectStore>,
        object: ObjectMeta,
        metadata: Arc<FileMetadata>,
        options: ReadOptions,
    ) -> Result<Self> {
        let request = Request::try_new(&metadata, options)?;
        Ok(Self {
            store,
            object,
            metadata,
            request,
            local: false,
            pool: Arc::new(UnboundedMemoryPool::default()),
        })
    }

    /// A reader of the same file, with options that `change` makes of this one's.
    pub fn with_options(&self, change: impl FnOnce(ReadOptions) -> ReadOptions) -> Result<Self> {
        Ok(Self {
            request: Request::try_new(&self.metadata, change(self.request.options.clone()))?,
            ..self.clone()
        })
    }

    /// Counts the pages in flight in `pool`. Passes shrink to fit it.
    pub fn with_memory_pool(self, pool: Arc<dyn MemoryPool>) -> Self {
        Self { pool, ..self }
    }

    /// The version of the file that is read.
    pub fn object(&self) -> &ObjectMeta {
        &self.object
    }

    /// The footer: row count, column sizes, key-value metadata and statistics.
    pub fn metadata(&self) -> &Arc<FileMetadata> {
        &self.metadata
    }

    /// The schema of the batches.
    pub fn schema(&self) -> SchemaRef {
        let projected = self.request.table.project(&self.request.selected);
        Arc::new(projected.expect("the columns were found in this schema"))
    }

    pub(super) fn source(&self) -> Source {
        Source::new(Arc::clone(&self.store), self.object.clone(), self.local, Arc::default())
    }

    /// Prunes a sweep, and groups what is left into tasks.
    async fn sweep(&self, query: &Arc<Query>, allowed: Allowed) -> Result<Vec<DecodeTask>> {
        let file = ScanFile::new(
            self.source(),
            Arc::clone(&self.metadata),
            query.plan(&self.metadata, &[])?,
        );
        let units = units(query, file, allowed, None, *CORES).await?;
        let settings = &self.request.options.settings;
        let is_large = units.iter().map(Unit::bytes).sum::<usize>() >= settings.gpu_min_bytes;
        let has_gpu = match settings.device {
            Device::Auto => is_large && Gpus::trusted(&settings.gpu()).is_some(),
            device => device == Device::Gpu,
        };
        // Whether the read is large enough for a GPU is not for each task to judge.
        let mut query = Arc::clone(query);
        if has_gpu {
            let options = crate::HybridScanOptions { gpu_min_bytes: 0, ..settings.clone() };
            query = Arc::new(Query::try_new(
                query.spec.clone(),
                None,
                options,
                query.batch_size,
                Arc::default(),
            )?);
        }
        let task = |units| {
            let (query, pool) = (Arc::clone(&query), Arc::clone(&self.pool));
            DecodeTask(Box::pin(async move {
                let queue = Arc::new(Queue::of_units(units));
                Partition::new(query, queue, &pool, "FileReader".into(), None)
                    .into_stream()
                    .try_collect()
                    .await
            }))
        };
        let bytes = if has_gpu { settings.gpu_pass_bytes } else { 1 << 20 };
        Ok(in_groups(units, bytes, Unit::bytes).into_iter().map(task).collect())
    }

    /// Prunes, and cuts a read into tasks whose results, in order, are its batches. Indices that
    /// do not ascend make one task, which holds all their rows.
    pub async fn tasks(&self, rows: Rows) -> Result<Vec<DecodeTask>> {
        let (request, size) = (&self.request, self.request.batch_size());
        match rows.plan(&self.metadata)? {
            Sweeps::InOrder(sweeps) => {
                let (query, mut tasks) =
                    (request.query(&request.selected, true, false, size)?, Vec::new());
                for sweep in sweeps {
                    tasks.extend(self.sweep(&query, sweep).await?);
                }
                Ok(tasks)
            }
            Sweeps::Shuffled(sweep, indices) => {
                let query = request.query(&request.selected, true, true, size.max(8192))?;
                let (batches, schema) = (self.run(self.sweep(&query, sweep).await?), self.schema());
                let task = async move {
                    shuffle(&batches.try_collect::<Vec<_>>().await?, &indices, &schema, size)
                };
                Ok(vec![DecodeTask(task.boxed())])
            }
        }
    }

    fn run(&self, tasks: Vec<DecodeTask>) -> BoxStream<'static, Result<RecordBatch>> {
        let usual = if self.local { *CORES } else { (*CORES).max(8) };
        let ahead = self.request.options.read_ahead.unwrap_or(usual).max(1);
        let inline = ahead == 1 || tasks.len() == 1;
        let started =
            stream::iter(tasks).map(move |task| if inline { task.0 } else { spawn(task.0) });
        started
            .buffered(ahead)
            .map_ok(|batches| stream::iter(batches).map(Ok))
            .try_flatten()
            .boxed()
    }

    /// The batches of a read, decoded on the current tokio runtime with bounded read-ahead.
    /// The stream ends at its first error.
    pub fn stream(&self, rows: Rows) -> BoxStream<'static, Result<RecordBatch>> {
        let reader = self.clone();
        let batches =
            stream::once(async move { reader.tasks(rows).await.map(|tasks| reader.run(tasks)) });
        let until_error = |failed: &mut bool, batch: Result<_>| {
            std::future::ready((!std::mem::replace(failed, batch.is_err())).then_some(batch))
        };
        batches.try_flatten().scan(false, until_error).boxed()
    }

    /// [`open`](Self::open) for a caller with no async runtime.
    ///
    /// ```
    /// # use datafusion_hybrid_scan::object_store::local::LocalFileSystem;
    /// # use datafusion_hybrid_scan::*;
    /// # let folder = tempfile::tempdir()?;
    /// # std::fs::write(folder.path().join("example.parquet"), doc_file())?;
    /// let store = std::sync::Arc::new(LocalFileSystem::new_with_prefix(folder.path())?);
    /// let reader = FileReader::open_blocking(store, &"example.parquet".into(), ReadOptions::new())?;
    /// let batches = reader.blocking(Rows::All).collect::<Result<Vec<_>, _>>()?;
    /// assert_eq!(batches.iter().map(|batch| batch.num_rows()).sum::<usize>(), 1000);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn open_blocking(
        store: Arc<dyn ObjectStore>,
        path: &Path,
        options: ReadOptions,
    ) -> Result<Self> {
        let path = path.clone();
        wait(async move { Self::open(store, &path, options).await })
    }

    /// [`stream`](Self::stream) for a caller with no async runtime.
    pub fn blocking(&self, rows: Rows) -> BlockingReader {
        BlockingReader { schema: self.schema(), batches: self.stream(rows) }
    }
}

/// Runs `future` on this thread, and what it spawns on a runtime that blocking readers share.
fn wait<T: Send + 'static>(future: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(Runtime::new);
    let runtime = RUNTIME
        .as_ref()
        .map_err(|error| Error::InvalidArgument(format!("cannot start threads: {error}")))?;
    // A future that yields is woken by its thread's scheduler, which this call would be blocking.
    let has_scheduler = Handle::try_current().is_ok();
    let _entered = runtime.enter();
    if has_scheduler { block_on(spawn(future)) } else { block_on(future) }
}

/// The batches of a [blocking read](FileReader::blocking). An error is an
/// [`ArrowError::ExternalError`] that holds an [`Error`].
pub struct BlockingReader {
    schema: SchemaRef,
    batches: BoxStream<'static, Result<RecordBatch>>,
}

impl Iterator for BlockingReader {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut batches = std::mem::replace(&mut self.batches, stream::empty().boxed());
        let next = wait(async move { Ok(batches.try_next().await?.map(|batch| (batch, batches))) });
        let keep_rest = |(batch, rest)| {
            self.batches = rest;
            batch
        };
        next.map(|next| next.map(keep_rest)).map_err(Into::into).transpose()
    }
}

impl RecordBatchReader for BlockingReader {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }
}
