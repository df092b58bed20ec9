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
use super::options::{Filtered, ReadOptions, Request};
use super::rows::{Rows, Sweeps, shuffle};
use crate::io::{CHANGED, Locality, Source, Stamp, Store};
use crate::metadata::FileMetadata;
use crate::metadata::FooterOptions;
use crate::scan::planner::{PassSize, passes};
use crate::scan::row_groups::{Allowed, units};
use crate::scan::unit::{ScanFile, Unit};
use crate::scan::{Device, Partition, Query, ReadAhead, UnitQueue, trusted_gpus};
use crate::task::spawn;
use crate::{Error, Result};

/// A remote read has at least this many passes under way, however few cores there are.
const LEAST_REMOTE_PASSES: usize = 8;
/// Row groups smaller than this share a [`DecodeTask`].
const LEAST_TASK_BYTES: usize = 1 << 20;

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
/// store.put(&path, datafusion_hybrid_scan::internals::doc_file().into()).await?;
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
    store: Store,
    object: ObjectMeta,
    pub(super) metadata: Arc<FileMetadata>,
    pub(super) request: Request,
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
        let unknown = Store::unnamed(Arc::clone(&store), Locality::Remote);
        let source = Source::new(unknown.file(object.clone()), Arc::default());
        let metadata = read_footer(&source, &object, &options).await?;
        Self::with_metadata(store, object, metadata, options)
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
        let locality =
            if metadata.local_file.is_some() { Locality::Local } else { Locality::Remote };
        Ok(Self {
            store: Store::unnamed(store, locality),
            object,
            metadata,
            request,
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

    /// A source of the file for one read, and the metadata to read it by.
    pub(super) async fn current(&self) -> Result<(Arc<Source>, Arc<FileMetadata>)> {
        let source = Source::new(self.store.file(self.object.clone()), Arc::default());
        let mut metadata = Arc::clone(&self.metadata);
        // A file can be rewritten with its size and time kept. Its stamp shows that, but also changes
        // with its permissions or links. So the footer decides, and nothing else is carried over.
        if let Some((path, stamp)) = &self.metadata.local_file
            && Stamp::of_path(path) != Some(*stamp)
        {
            metadata = read_footer(&source, &self.object, &self.request.options).await?;
            if !metadata.has_same_footer(&self.metadata) {
                return Err(Error::store(metadata.name(), CHANGED));
            }
        }
        // Nothing tells this store from another, so a device's cache goes by the parsed footer.
        let version = match &metadata.local_file {
            Some((_, stamp)) => stamp.to_string(),
            None => format!("footer {}", metadata.serial),
        };
        Ok((Arc::new(source.with_version(version)), metadata))
    }

    /// The units of some sweeps, in order.
    async fn units(&self, query: &Query, sweeps: Vec<Allowed>) -> Result<Vec<Unit>> {
        let ((source, metadata), mut all) = (self.current().await?, Vec::new());
        let plan = query.plan(&metadata, None, &[])?;
        for allowed in sweeps {
            let file = ScanFile::new(Arc::clone(&source), Arc::clone(&metadata), Arc::clone(&plan));
            all.extend(units(query, file, allowed, None).await?);
        }
        Ok(all)
    }

    fn partition(&self, query: &Arc<Query>, units: Vec<Unit>) -> Partition {
        let queue = Arc::new(UnitQueue::of_units(units));
        Partition::new(Arc::clone(query), queue, (&self.pool, "FileReader".into()), 1)
    }

    /// The rows of `query` in some sweeps, decoded on several threads.
    async fn read(
        &self,
        query: Query,
        sweeps: Vec<Allowed>,
        read_ahead: ReadAhead,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let units = self.units(&query, sweeps).await?;
        let usual = match self.store.locality {
            Locality::Local => *CORES,
            Locality::Remote => LEAST_REMOTE_PASSES.max(*CORES),
        };
        let threads = self.request.options.read_ahead.unwrap_or(usual).max(1);
        Ok(self.partition(&Arc::new(query), units).on_threads(threads, read_ahead).into_stream())
    }

    /// Reads a sweep, and puts its rows in the order of `indices`.
    async fn read_shuffled(self, sweep: Allowed, indices: Vec<u64>) -> Result<Vec<RecordBatch>> {
        let size = self.request.batch_size();
        let query = self.request.numbered_query(size.max(8192))?;
        let batches = self.read(query, vec![sweep], ReadAhead::Unbounded).await?;
        shuffle(&batches.try_collect::<Vec<_>>().await?, &indices, &self.schema(), size)
    }

    fn query(&self) -> Result<Query> {
        self.request.query(&self.request.selected, Filtered::Yes, self.request.batch_size())
    }

    /// Prunes, and cuts a read into tasks whose results, in order, are its batches. Indices that
    /// do not ascend make one task, which holds all their rows.
    pub async fn tasks(&self, rows: Rows) -> Result<Vec<DecodeTask>> {
        let sweeps = match rows.plan(&self.metadata)? {
            Sweeps::InOrder(sweeps) => sweeps,
            Sweeps::Shuffled(sweep, indices) => {
                return Ok(vec![DecodeTask(self.clone().read_shuffled(sweep, indices).boxed())]);
            }
        };
        let query = Arc::new(self.query()?);
        let (units, settings) = (self.units(&query, sweeps).await?, &query.options);
        let has_gpu = settings.device == Device::Gpu
            || trusted_gpus(settings, query.progress.total_bytes()).is_some();
        let gathered_bytes = if has_gpu { settings.gpu_pass_bytes } else { LEAST_TASK_BYTES };
        let size = PassSize { gathered_bytes, ..PassSize::shared(&query, *CORES) };
        let task = |units| {
            let partition = self.partition(&query, units);
            DecodeTask(partition.into_stream().try_collect().boxed())
        };
        Ok(passes(units, &size).into_iter().map(|pass| task(pass.units)).collect())
    }

    /// The batches of a read, decoded on the current tokio runtime with bounded read-ahead.
    /// The stream ends at its first error.
    pub fn stream(&self, rows: Rows) -> BoxStream<'static, Result<RecordBatch>> {
        let reader = self.clone();
        let start = async move {
            match rows.plan(&reader.metadata)? {
                Sweeps::InOrder(sweeps) => {
                    reader.read(reader.query()?, sweeps, ReadAhead::Bounded).await
                }
                Sweeps::Shuffled(sweep, indices) => {
                    let batches = reader.read_shuffled(sweep, indices).await?;
                    Ok(stream::iter(batches).map(Ok).boxed())
                }
            }
        };
        stream::once(start).try_flatten().boxed()
    }

    /// [`open`](Self::open) for a caller with no async runtime.
    ///
    /// ```
    /// # use datafusion_hybrid_scan::object_store::local::LocalFileSystem;
    /// # use datafusion_hybrid_scan::{internals::doc_file, *};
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

async fn read_footer(
    source: &Source,
    object: &ObjectMeta,
    options: &ReadOptions,
) -> Result<Arc<FileMetadata>> {
    let footer =
        FooterOptions::of(&options.parquet, &RuntimeEnv::default(), &object.location).await?;
    FileMetadata::load(source, &footer).await.map(Arc::new)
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
