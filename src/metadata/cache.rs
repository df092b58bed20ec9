//! Footers in DataFusion's metadata cache, under its byte limit.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use datafusion::common::HashMap;
use datafusion::execution::cache::cache_manager::{
    self, CachedFileMetadataEntry, FileMetadataCache,
};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore};

use super::{FileMetadata, FooterOptions, Source};
use crate::Result;

/// One store's entries in the cache. An entry is used only for the same size, time, ETag and version.
#[derive(Clone)]
pub(crate) struct MetadataCache {
    cache: Arc<FileMetadataCache>,
    prefix: Path,
}

/// The cache expects an entry's size to stay as it was, and page indexes arrive later.
struct Entry {
    metadata: Arc<FileMetadata>,
    size: usize,
}

impl cache_manager::FileMetadata for Entry {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn memory_size(&self) -> usize {
        self.size
    }

    fn extra_info(&self) -> HashMap<String, String> {
        HashMap::default()
    }
}

impl MetadataCache {
    pub fn new(cache: Arc<FileMetadataCache>, store: &dyn ObjectStore) -> Self {
        let prefix = Path::from_iter(["hybrid_scan", &store.to_string()]);
        Self { cache, prefix }
    }

    /// A path that no other store's object, and no entry of the stock scan, has.
    pub fn key(&self, meta: &ObjectMeta) -> Path {
        self.prefix.parts().chain(meta.location.parts()).collect()
    }

    pub fn get(&self, meta: &ObjectMeta) -> Option<Arc<FileMetadata>> {
        let cached = self.cache.get(&self.key(meta)).filter(|cached| cached.meta == *meta)?;
        let entry = cached.file_metadata.as_any().downcast_ref::<Entry>()?;
        let metadata = Arc::clone(&entry.metadata);
        if metadata.memory_size() != entry.size {
            self.put(meta, &metadata);
        }
        Some(metadata)
    }

    fn put(&self, meta: &ObjectMeta, metadata: &Arc<FileMetadata>) {
        let entry = Entry { metadata: Arc::clone(metadata), size: metadata.memory_size() };
        let entry = CachedFileMetadataEntry::new(meta.clone(), Arc::new(entry));
        self.cache.put(&self.key(meta), entry);
    }

    /// A footer that was decrypted is never cached, since the next reader may lack the keys.
    pub async fn load(
        &self,
        source: &Source,
        meta: &ObjectMeta,
        options: &FooterOptions,
    ) -> Result<Arc<FileMetadata>> {
        if options.has_keys() {
            return FileMetadata::load(source, options).await.map(Arc::new);
        }
        if let Some(metadata) = self.get(meta) {
            return Ok(metadata);
        }
        if source.is_local() {
            settle(meta.last_modified.into()).await;
        }
        let metadata = Arc::new(FileMetadata::load(source, options).await?);
        self.put(meta, &metadata);
        Ok(metadata)
    }
}

/// File systems stamp times with a clock that ticks at least this often.
const TICK: Duration = Duration::from_millis(11);

/// Waits out the tick in which a file was `modified`. A second write within it could leave the
/// file's size and time as they are, and so leave a stale footer in the cache.
async fn settle(modified: SystemTime) {
    let Some(left) = modified.elapsed().ok().and_then(|age| TICK.checked_sub(age)) else {
        return;
    };
    // The caller's runtime may have no timer.
    match tokio::runtime::Handle::try_current() {
        Ok(runtime) => drop(runtime.spawn_blocking(move || std::thread::sleep(left)).await),
        Err(_) => std::thread::sleep(left),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_footer_is_not_cached_within_a_tick_of_the_last_write() {
        let modified = SystemTime::now();
        settle(modified).await;
        assert!(modified.elapsed().unwrap() > Duration::from_millis(10));
    }
}
