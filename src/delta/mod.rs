//! Delta Lake tables. `delta_kernel` reads the log; the files that it lists are ours to scan.
//!
//! A [`Log`] gives a [`Version`] of its table: the schema, and all the files with their statistics.
//! That is kept, so a query of a table that has not changed reads nothing of the log.
//! `docs/lakes.md` states what is supported.

mod actions;
mod bounds;
mod deletions;
mod kernel;
mod schema;
mod version;

use std::any::Any;
use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::common::HashMap;
use datafusion::datasource::listing::{ListingTableUrl, PartitionedFile};
use datafusion::execution::cache::cache_manager::{
    CachedFileMetadataEntry, FileMetadata, FileMetadataCache,
};
use delta_kernel::{Engine, KernelError, KernelResult, Snapshot};
use object_store::ObjectMeta;
use object_store::path::Path;
use url::{Position, Url};
pub(crate) use version::Version;

use crate::io::{Store, StoredFile};
use crate::{Error, Result, redact};

/// A table's log, as one session reaches it.
pub(crate) struct Log {
    root: ListingTableUrl,
    store: Store,
    cache: Arc<FileMetadataCache>,
    /// How many requests the store is sent at once.
    requests: usize,
}

/// A version in the cache of footers, where tables that live for one query find it.
struct Cached(Arc<Version>);

impl FileMetadata for Cached {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn memory_size(&self) -> usize {
        self.0.memory_size
    }

    fn extra_info(&self) -> HashMap<String, String> {
        HashMap::default()
    }
}

impl Log {
    /// `root` is the table's folder.
    pub fn new(state: &dyn Session, root: ListingTableUrl) -> Result<Self> {
        let (runtime, url) = (state.runtime_env(), root.object_store());
        Ok(Self {
            store: Store::at(&url, runtime.object_store(&url)?),
            root,
            cache: runtime.cache_manager.get_file_metadata_cache(),
            requests: state.config_options().execution.meta_fetch_concurrency.get(),
        })
    }

    /// The `wanted` version, or else the newest. `last` is an earlier answer to the same question.
    pub async fn version(
        &self,
        wanted: Option<u64>,
        last: Option<Arc<Version>>,
    ) -> Result<Arc<Version>> {
        let (entry, mut earlier) = (self.cache_entry(wanted)?, None);
        if let Some(last) = last.or_else(|| self.cached(&entry.as_ref()?.0)) {
            let next = async {
                match wanted {
                    Some(_) => Ok(None),
                    None => self.commit(last.number + 1).await,
                }
            };
            let (own, next) = futures::future::try_join(self.commit(last.number), next).await?;
            // A table that has been dropped and written anew has the same numbers, on other files.
            if last.commit.is_some() && last.commit == own.and_then(|own| own.cache_entry()) {
                if next.is_none() {
                    return Ok(last);
                }
                earlier = Some(Arc::clone(&last.snapshot));
            }
        }
        let root = self.root.get_url().to_string();
        let build = move |engine: &dyn Engine| match (earlier, wanted) {
            (Some(earlier), _) => Snapshot::builder_from(earlier).build(engine),
            (None, Some(number)) => {
                // The kernel's error names the first version that it lacks.
                let named = |error: KernelError| match error {
                    KernelError::ObjectStore(_) => error,
                    other => KernelError::generic(format!(
                        "version {number}: {}",
                        other.without_backtrace()
                    )),
                };
                Snapshot::builder_for(root).at_version(number).build(engine).map_err(named)
            }
            (None, None) => Snapshot::builder_for(root).build(engine),
        };
        let snapshot = self.with_kernel(Arc::clone(&self.store.inner), build).await?;
        let commit = self.commit(snapshot.version()).await?.and_then(|own| own.cache_entry());
        let root = self.root.get_url().clone();
        let read = move |engine: &dyn Engine| Version::read(engine, &root, snapshot, commit);
        let version = Arc::new(self.with_kernel(Arc::clone(&self.store.inner), read).await?);
        if let Some((key, meta)) = entry {
            let cached = Arc::new(Cached(Arc::clone(&version)));
            self.cache.put(&key, CachedFileMetadataEntry::new(meta, cached));
        }
        Ok(version)
    }

    fn path(&self, name: &str) -> Result<Path> {
        let path = format!("{}/_delta_log/{name}", self.root.prefix());
        Path::parse(&path).map_err(|error| Error::store(&path, error))
    }

    /// The file that made a version, if it is there.
    async fn commit(&self, number: u64) -> Result<Option<StoredFile>> {
        let path = self.path(&format!("{number:020}.json"))?;
        self.store.head(&path).await
    }

    /// The cache is keyed by files, so a version goes under the name of one that no log has.
    fn cache_entry(&self, wanted: Option<u64>) -> Result<Option<(Path, ObjectMeta)>> {
        let name = wanted.map_or_else(|| "newest".to_owned(), |number| number.to_string());
        let mut meta = PartitionedFile::new("", 0).object_meta;
        (meta.location, meta.version) = (self.path(&name)?, Some(name));
        Ok(StoredFile { store: self.store.clone(), meta, stamp: None }.cache_entry())
    }

    fn cached(&self, key: &Path) -> Option<Arc<Version>> {
        let entry = self.cache.get(key)?;
        let cached = entry.file_metadata.as_any().downcast_ref::<Cached>()?;
        Some(Arc::clone(&cached.0))
    }
}

/// Where the store of the table at `root` has the file at `url`.
fn path_in_store(root: &Url, url: &Url) -> KernelResult<Path> {
    // Hadoop has other names for S3.
    let store =
        |url: &Url| url[..Position::BeforePath].replace("s3a:", "s3:").replace("s3n:", "s3:");
    if store(url) != store(root) {
        let file = redact(url.as_str());
        return Err(KernelError::unsupported(format!("{file} is in another store than the log")));
    }
    Path::from_url_path(url.path()).map_err(KernelError::generic)
}
