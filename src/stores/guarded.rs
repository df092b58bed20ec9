//! A store that shows no credentials, and that caches can tell from any other.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

use super::secrets::Secrets;

pub(super) struct Guarded {
    inner: Arc<dyn ObjectStore>,
    fingerprint: u64,
    secrets: Secrets,
}

impl Guarded {
    pub fn new(inner: Arc<dyn ObjectStore>, fingerprint: u64, secrets: Secrets) -> Self {
        Self { inner, fingerprint, secrets }
    }

    fn guard<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| self.secrets.hide(error))
    }

    fn guard_each<T: 'static>(
        &self,
        items: BoxStream<'static, Result<T>>,
    ) -> BoxStream<'static, Result<T>> {
        let secrets = self.secrets.clone();
        items.map_err(move |error| secrets.hide(error)).boxed()
    }
}

/// Footers are cached under this. An S3 store prints only its bucket, whatever its endpoint.
impl fmt::Display for Guarded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {:016x}", self.inner, self.fingerprint)
    }
}

impl fmt::Debug for Guarded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[async_trait]
impl ObjectStore for Guarded {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.guard(self.inner.get_opts(path, options).await)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.guard_each(self.inner.list(prefix))
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        self.guard_each(self.inner.list_with_offset(prefix, offset))
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.guard(self.inner.list_with_delimiter(prefix).await)
    }

    async fn put_opts(&self, path: &Path, data: PutPayload, how: PutOptions) -> Result<PutResult> {
        self.guard(self.inner.put_opts(path, data, how).await)
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.guard(self.inner.put_multipart_opts(path, options).await)
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.guard_each(self.inner.delete_stream(paths))
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.guard(self.inner.copy_opts(from, to, options).await)
    }
}
