//! Requests to an object store, each checked to be of the same version of one file.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::{GetOptions, GetResult, GetResultPayload, ObjectMeta};

use super::local::LocalFile;
use super::{CHANGED, Locality, StoredFile};
use crate::decode::PageMemory;
use crate::task::spawn;
use crate::{Error, Result};

const CONCURRENT_REQUESTS: usize = 32;

/// One version of a file, and what has been learnt by reading it.
#[derive(Debug)]
pub(super) struct Object {
    file: StoredFile,
    /// What the store first said of it. A caller's own list of files has no ETags to compare.
    first_reply: OnceLock<ObjectMeta>,
    /// A local store answers the first request with the file itself, which serves the others.
    pub local: OnceLock<LocalFile>,
    /// Held during that first request, so that the file is opened once.
    opening: tokio::sync::Mutex<()>,
    opening_directly: parking_lot::Mutex<()>,
}

impl Object {
    pub fn new(file: StoredFile) -> Self {
        let (first_reply, local, opening, opening_directly) = Default::default();
        Self { file, first_reply, local, opening, opening_directly }
    }

    pub fn locality(&self) -> Locality {
        self.local.get().map_or(self.file.store.locality, |_| Locality::Local)
    }

    fn error(&self, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
        Error::store(self.file.meta.location.as_ref(), cause)
    }

    /// The bytes of each of `ranges`. Those of a local file are read into `memory`.
    pub async fn read(
        self: &Arc<Self>,
        ranges: &[Range<u64>],
        memory: &mut dyn PageMemory,
    ) -> Result<Vec<Bytes>> {
        if self.file.store.is_file_system() {
            self.open_directly()?;
        } else if self.local.get().is_none() {
            let is_local = self.locality() == Locality::Local;
            let replies: Vec<_> = futures::stream::iter(ranges.to_vec())
                .map(|range| self.request(range))
                .buffered(if is_local { 1 } else { CONCURRENT_REQUESTS })
                .try_collect()
                .await?;
            if let Some(replies) = replies.into_iter().collect() {
                return Ok(replies);
            }
        }
        let local = self.local.get().expect("a request gives bytes or opens the file");
        let open = local.open().map_err(|error| self.error(error))?;
        let read = |range: &Range<u64>| {
            let mut fill = |out: &mut [u8]| open.read(out, range.start).map_err(|e| self.error(e));
            memory.read((range.end - range.start) as usize, &mut fill)
        };
        let parts = ranges.iter().map(read).collect::<Result<_>>()?;
        open.finish().map_err(|error| self.error(error))?;
        Ok(parts)
    }

    /// The store would open the file on another thread, and the hop costs more than a small read.
    fn open_directly(&self) -> Result<()> {
        if self.local.get().is_none() {
            let _alone = self.opening_directly.lock();
            if self.local.get().is_none() {
                let file = LocalFile::open_listed(&self.file).map_err(|error| self.error(error))?;
                self.local.get_or_init(|| file);
            }
        }
        Ok(())
    }

    /// The bytes of `range`, or `None` once the file is open locally.
    async fn request(self: &Arc<Self>, range: Range<u64>) -> Result<Option<Bytes>> {
        if self.local.get().is_some() {
            return Ok(None);
        }
        if self.file.store.locality == Locality::Remote {
            return self.fetch(range).await;
        }
        // As a task, so that it never holds the lock or a permit while nobody is polling it.
        let this = Arc::clone(self);
        spawn(async move {
            let _held = (this.opening.lock().await, this.file.store.opens.acquire().await);
            if this.local.get().is_some() { Ok(None) } else { this.fetch(range).await }
        })
        .await
    }

    async fn fetch(&self, range: Range<u64>) -> Result<Option<Bytes>> {
        let failed = |error| match error {
            object_store::Error::Precondition { .. } => self.error(CHANGED),
            error => self.error(error),
        };
        let reply = self.get(&range).await.map_err(failed)?;
        if !self.is_same_version(&reply.meta) {
            return Err(self.error(CHANGED));
        }
        if let GetResultPayload::File(file, path) = reply.payload {
            let file = LocalFile::adopt(file, path, &reply.meta).map_err(|e| self.error(e))?;
            self.local.get_or_init(|| file);
            return Ok(None);
        }
        match reply.bytes().await.map_err(failed)? {
            bytes if bytes.len() as u64 == range.end - range.start => Ok(Some(bytes)),
            bytes => Err(self.error(format!("the store gave {} bytes for {range:?}", bytes.len()))),
        }
    }

    /// Asks by ETag if there is one, since asking by version takes a permission of its own in S3.
    /// The version is the way to a file that is no longer the current one.
    async fn get(&self, range: &Range<u64>) -> object_store::Result<GetResult> {
        use object_store::Error::{NotFound, Precondition};
        let StoredFile { store, meta, .. } = &self.file;
        // A weak ETag never satisfies `If-Match`.
        let tag = meta.e_tag.clone().filter(|tag| !tag.starts_with("W/"));
        let get = |version| {
            let (range, if_match) = (Some(range.clone().into()), tag.clone());
            let options = GetOptions { range, if_match, version, ..GetOptions::default() };
            store.inner.get_opts(&meta.location, options)
        };
        if tag.is_none() {
            return get(meta.version.clone()).await;
        }
        match get(None).await {
            Err(error @ (Precondition { .. } | NotFound { .. })) if meta.version.is_some() => {
                get(meta.version.clone()).await.or(Err(error))
            }
            reply => reply,
        }
    }

    /// Some servers ignore conditions, so each reply is checked too.
    fn is_same_version(&self, reply: &ObjectMeta) -> bool {
        let (asked, first) = (&self.file.meta, self.first_reply.get_or_init(|| reply.clone()));
        let is_like_first = match &first.e_tag {
            Some(_) => reply.e_tag == first.e_tag,
            None => reply.last_modified == first.last_modified,
        };
        let tags = asked.e_tag.as_ref().zip(reply.e_tag.as_ref());
        reply.size == asked.size
            && is_like_first
            && tags.is_none_or(|(a, b)| opaque(a) == opaque(b))
    }
}

/// An ETag without the quotes that Azure has in a reply but not in a listing.
fn opaque(tag: &str) -> &str {
    tag.trim_start_matches("W/").trim_matches('"')
}
