//! A stand-in for a distant object store, which counts what is asked of it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::throttle::{ThrottleConfig, ThrottledStore};
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

/// Any scheme but `file` makes both scans read as they do from S3.
pub const URL: &str = "remote://bench/";

#[derive(Debug)]
pub struct Remote {
    inner: ThrottledStore<InMemory>,
    requests: AtomicU64,
    bytes: AtomicU64,
}

impl Remote {
    /// Copies a folder's tables to memory.
    pub async fn load(folder: &std::path::Path, latency: Duration) -> Result<Arc<Self>> {
        let (local, memory) = (LocalFileSystem::new_with_prefix(folder)?, InMemory::new());
        let mut objects = local.list(None);
        while let Some(ObjectMeta { location, .. }) = objects.try_next().await? {
            if location.parts().next().is_some_and(|table| table.as_ref().ends_with(".parquet")) {
                memory.put(&location, local.get(&location).await?.bytes().await?.into()).await?;
            }
        }
        let config = ThrottleConfig {
            wait_get_per_call: latency,
            wait_list_per_call: latency,
            wait_list_with_delimiter_per_call: latency,
            ..ThrottleConfig::default()
        };
        let inner = ThrottledStore::new(memory, config);
        Ok(Arc::new(Self { inner, requests: 0.into(), bytes: 0.into() }))
    }

    /// The requests and the bytes since the last call.
    pub fn take_counts(&self) -> (u64, u64) {
        (self.requests.swap(0, Relaxed), self.bytes.swap(0, Relaxed))
    }

    fn request(&self) -> &impl ObjectStore {
        self.requests.fetch_add(1, Relaxed);
        &self.inner
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(URL)
    }
}

/// `get_ranges` keeps its default, which merges near ranges into `get_opts` calls as the S3, GCS
/// and Azure stores do. [`ThrottledStore`]'s own would make any number of ranges one request.
#[async_trait]
impl ObjectStore for Remote {
    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        let has_body = !options.head;
        let result = self.request().get_opts(location, options).await?;
        if has_body {
            self.bytes.fetch_add(result.range.end - result.range.start, Relaxed);
        }
        Ok(result)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.request().list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.request().list_with_delimiter(prefix).await
    }

    async fn put_opts(
        &self,
        to: &Path,
        data: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.request().put_opts(to, data, options).await
    }

    async fn put_multipart_opts(
        &self,
        to: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.request().put_multipart_opts(to, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.request().delete_stream(paths)
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.request().copy_opts(from, to, options).await
    }
}
