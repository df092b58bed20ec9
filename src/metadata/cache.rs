//! Footers in DataFusion's metadata cache, under its byte limit.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use datafusion::common::HashMap;
use datafusion::execution::cache::cache_manager::{
    self, CachedFileMetadataEntry, FileMetadataCache,
};
use object_store::ObjectMeta;
use object_store::path::Path;

use super::{FileMetadata, FooterOptions};
use crate::Result;
use crate::io::{Source, StoredFile};

/// Our entries in the cache. One is used only for the version of the file that it was read from.
#[derive(Clone)]
pub(crate) struct MetadataCache(Arc<FileMetadataCache>);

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
    pub fn new(cache: Arc<FileMetadataCache>) -> Self {
        Self(cache)
    }

    /// A footer that was decrypted is never cached, since the next reader may lack the keys.
    fn entry(file: &StoredFile, options: &FooterOptions) -> Option<(Path, ObjectMeta)> {
        file.cache_entry().filter(|_| !options.has_keys())
    }

    pub fn get(&self, file: &StoredFile, options: &FooterOptions) -> Option<Arc<FileMetadata>> {
        let (key, version) = Self::entry(file, options)?;
        let cached = self.0.get(&key).filter(|cached| cached.meta == version)?;
        let entry = cached.file_metadata.as_any().downcast_ref::<Entry>()?;
        let metadata = Arc::clone(&entry.metadata);
        if metadata.memory_size() != entry.size {
            self.put(&key, version, &metadata);
        }
        Some(metadata)
    }

    fn put(&self, key: &Path, version: ObjectMeta, metadata: &Arc<FileMetadata>) {
        let entry = Entry { metadata: Arc::clone(metadata), size: metadata.memory_size() };
        self.0.put(key, CachedFileMetadataEntry::new(version, Arc::new(entry)));
    }

    /// The footer from the cache, or else from `source`, which reads `file`.
    pub async fn load(
        &self,
        file: &StoredFile,
        source: &Source,
        options: &FooterOptions,
    ) -> Result<Arc<FileMetadata>> {
        if let Some(metadata) = self.get(file, options) {
            return Ok(metadata);
        }
        if source.is_local() {
            settle(file.stamp.map_or(file.meta.last_modified.into(), |stamp| stamp.changed)).await;
        }
        let metadata = Arc::new(FileMetadata::load(source, options).await?);
        if let Some((key, version)) = Self::entry(file, options) {
            self.put(&key, version, &metadata);
        }
        Ok(metadata)
    }
}

/// File systems stamp times with a clock that ticks at least this often.
const TICK: Duration = Duration::from_millis(11);

/// Waits out the tick in which a file was `modified`. A second write within it could leave the
/// file's size and times as they are, and so leave a stale footer in the cache.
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
