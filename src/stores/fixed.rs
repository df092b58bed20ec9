//! A read-only store of a few files that each have their own way of being read.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;
use std::{fmt, io};

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload,
    ObjectMeta, ObjectStore, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

/// Answers the requests for one file.
pub(super) type Fetch =
    Box<dyn Fn(GetOptions) -> BoxFuture<'static, Result<GetResult>> + Send + Sync>;

type ReadRange = dyn Fn(Range<u64>) -> io::Result<Vec<u8>> + Send + Sync;

/// A file that is in no store, for [`register_given_files`](super::register_given_files).
pub struct GivenFile {
    size: u64,
    read: Arc<ReadRange>,
}

impl GivenFile {
    /// A file of `size` bytes that do not change. `read` is given ranges within those. It may block,
    /// and is called on several threads at once.
    pub fn new(
        size: u64,
        read: impl Fn(Range<u64>) -> io::Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        Self { size, read: Arc::new(read) }
    }

    pub(super) fn into_fetch(self) -> Fetch {
        Box::new(move |options| read_given(self.size, Arc::clone(&self.read), options).boxed())
    }
}

fn unreadable(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::Generic { store: "input", source: cause.into() }
}

async fn read_given(size: u64, read: Arc<ReadRange>, options: GetOptions) -> Result<GetResult> {
    let range = match &options.range {
        Some(range) => range.as_range(size).map_err(unreadable)?,
        None => 0..size,
    };
    let wanted = range.clone();
    // Nothing is read until the body is asked for, as that of a `head` never is.
    let body = stream::once(async move {
        let outcome =
            tokio::task::spawn_blocking(move || read(wanted)).await.map_err(unreadable)?;
        outcome.map(Bytes::from).map_err(unreadable)
    });
    // With no time and no tag, nothing of it is cached.
    let (location, last_modified) = (Path::default(), SystemTime::UNIX_EPOCH.into());
    Ok(GetResult {
        payload: GetResultPayload::Stream(body.boxed()),
        meta: ObjectMeta { location, last_modified, size, e_tag: None, version: None },
        range,
        attributes: Default::default(),
        extensions: Default::default(),
    })
}

/// Its files are found only by name: a listing is empty.
pub(super) struct FixedFiles {
    /// Tells it from others in the cache of footers.
    pub tag: u64,
    pub files: HashMap<Path, Fetch>,
}

fn read_only() -> Error {
    Error::NotSupported { source: "a presigned URL or a given file can only be read".into() }
}

impl fmt::Display for FixedFiles {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "FixedFiles({:016x})", self.tag)
    }
}

impl fmt::Debug for FixedFiles {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[async_trait]
impl ObjectStore for FixedFiles {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let Some(fetch) = self.files.get(path) else {
            return Err(Error::NotFound { path: path.to_string(), source: "no such file".into() });
        };
        let mut reply = fetch(options).await?;
        reply.meta.location = path.clone();
        Ok(reply)
    }

    fn list(&self, _: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        stream::empty().boxed()
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        let (common_prefixes, objects, extensions) = Default::default();
        Ok(ListResult { common_prefixes, objects, extensions })
    }

    async fn put_opts(&self, _: &Path, _: PutPayload, _: PutOptions) -> Result<PutResult> {
        Err(read_only())
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        Err(read_only())
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        paths.map(|_| Err(read_only())).boxed()
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        Err(read_only())
    }
}
