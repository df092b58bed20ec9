//! Byte ranges of one version of one file.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::{GetOptions, GetResultPayload, ObjectMeta, ObjectStore};
use parking_lot::Mutex;

use crate::decode::general::Parts;
use crate::decode::{FileId, HostBuffer};
use crate::{Error, Result};

/// For local files and for stores: the widest gap worth reading across, and the longest read
/// worth growing. A local read should fit the cache; a request should amortize its latency.
const LOCAL: (u64, u64) = (4 << 10, 1 << 20);
const REMOTE: (u64, u64) = (64 << 10, 8 << 20);
const CONCURRENT_REQUESTS: usize = 32;

/// Gives memory to read into.
pub(crate) type Allocate<'a> = &'a mut (dyn FnMut(usize) -> Result<HostBuffer> + Send);

/// What was asked of the store.
#[derive(Debug, Default)]
pub(crate) struct Traffic {
    pub requests: AtomicU64,
    pub bytes: AtomicU64,
}

#[derive(Debug)]
pub(crate) struct Source {
    pub id: Arc<FileId>,
    pub size: u64,
    backing: Backing,
}

#[derive(Debug)]
enum Backing {
    Store(Box<Object>),
    /// What the caller has brought.
    Given(Parts),
}

#[derive(Debug)]
struct Object {
    store: Arc<dyn ObjectStore>,
    meta: ObjectMeta,
    /// What the store first said of it. A caller's own list of files has no ETags to compare.
    first_reply: OnceLock<ObjectMeta>,
    traffic: Arc<Traffic>,
    local: AtomicBool,
    /// The file that the store handed over, and when it was last modified. It is read on the
    /// calling thread, since a hop to another costs more than a read from the page cache.
    file: Mutex<Option<Arc<(File, SystemTime)>>>,
}

impl Source {
    /// `meta`'s version of an object. `local` may be false for a store of unknown kind.
    pub fn new(
        store: Arc<dyn ObjectStore>,
        meta: ObjectMeta,
        local: bool,
        traffic: Arc<Traffic>,
    ) -> Self {
        let (size, time) = (meta.size, meta.last_modified.timestamp_micros());
        let version = (meta.e_tag.as_ref().or(meta.version.as_ref()))
            .map(|tag| format!("{store} {size} {time} {tag}"));
        let name = meta.location.to_string();
        Self {
            id: Arc::new(FileId { name, version }),
            size,
            backing: Backing::Store(Box::new(Object {
                store,
                meta,
                first_reply: OnceLock::new(),
                traffic,
                local: local.into(),
                file: Mutex::default(),
            })),
        }
    }

    /// Parts of a file that are already in memory.
    pub fn given(id: Arc<FileId>, parts: Parts) -> Self {
        Self { id, size: u64::MAX, backing: Backing::Given(parts) }
    }

    /// Whether a small read is cheap.
    pub fn is_local(&self) -> bool {
        matches!(&self.backing, Backing::Store(object) if object.local.load(Relaxed))
    }

    /// Whether it has only what the caller brought.
    pub fn is_given(&self) -> bool {
        matches!(self.backing, Backing::Given(_))
    }

    /// Gives up the file descriptor until the next read.
    pub fn close(&self) {
        if let Backing::Store(object) = &self.backing {
            object.file.lock().take();
        }
    }

    /// Reads one range into ordinary memory.
    pub async fn read_one(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.read(&[range], &mut HostBuffer::pooled).await?.remove(0))
    }

    /// Reads `ranges`, in any order, with as few requests as pay.
    pub async fn read(&self, ranges: &[Range<u64>], allocate: Allocate<'_>) -> Result<Vec<Bytes>> {
        let name = &self.id.name;
        if let Some(range) = ranges.iter().find(|range| range.end > self.size) {
            let cause = format!("bytes {range:?} lie past the end of the file, at {}", self.size);
            return Err(Error::file(name, cause));
        }
        let fetched;
        let parts = match &self.backing {
            Backing::Given(parts) => parts,
            Backing::Store(object) => {
                let merged = coalesce(ranges, if self.is_local() { LOCAL } else { REMOTE });
                fetched = object.read(name, merged, allocate).await?;
                &fetched
            }
        };
        let cut = |range: &Range<u64>| match range.end - range.start {
            0 => Ok(Bytes::new()),
            len => (parts.get(range.start, len as usize))
                .ok_or_else(|| Error::MissingBytes { file: name.clone(), range: range.clone() }),
        };
        ranges.iter().map(cut).collect()
    }
}

fn coalesce(ranges: &[Range<u64>], (gap, longest): (u64, u64)) -> Vec<Range<u64>> {
    let mut merged: Vec<_> = ranges.iter().filter(|range| !range.is_empty()).cloned().collect();
    merged.sort_unstable_by_key(|range| range.start);
    merged.dedup_by(|next, last| {
        let near = next.start <= last.end + gap && next.end - last.start <= longest;
        let joins = near || next.start < last.end;
        if joins {
            last.end = last.end.max(next.end);
        }
        joins
    });
    merged
}

impl Object {
    async fn read(
        &self,
        name: &str,
        ranges: Vec<Range<u64>>,
        allocate: Allocate<'_>,
    ) -> Result<Parts> {
        let bytes = ranges.iter().map(|range| range.end - range.start).sum();
        self.traffic.requests.fetch_add(ranges.len() as u64, Relaxed);
        self.traffic.bytes.fetch_add(bytes, Relaxed);

        // A local store answers the first request with the file, which then serves the others.
        let concurrency = if self.local.load(Relaxed) { 1 } else { CONCURRENT_REQUESTS };
        let replies: Vec<_> = futures::stream::iter(ranges.clone())
            .map(|range| self.request(name, range))
            .buffered(concurrency)
            .try_collect()
            .await?;
        let mut parts = Vec::with_capacity(ranges.len());
        let mut used = None;
        for (range, reply) in ranges.into_iter().zip(replies) {
            let len = (range.end - range.start) as usize;
            let bytes = match reply {
                Reply::Bytes(bytes) if bytes.len() == len => bytes,
                Reply::Bytes(bytes) => {
                    let cause = format!("the store gave {} bytes for {range:?}", bytes.len());
                    return Err(Error::store(name, cause));
                }
                Reply::File(file) => {
                    let mut buffer = allocate(len)?;
                    read_at(&file.0, buffer.as_mut(), range.start).map_err(|error| match error
                        .kind()
                    {
                        std::io::ErrorKind::UnexpectedEof => Error::store(name, CHANGED),
                        _ => Error::store(name, error),
                    })?;
                    used = Some(file);
                    Bytes::from_owner(buffer)
                }
            };
            parts.push((range.start, bytes));
        }
        if let Some((file, modified)) = used.as_deref() {
            let now = file.metadata().map_err(|error| Error::store(name, error))?;
            if now.len() != self.meta.size || now.modified().ok() != Some(*modified) {
                return Err(Error::store(name, CHANGED));
            }
        }
        Ok(Parts::new(parts))
    }

    async fn request(&self, name: &str, range: Range<u64>) -> Result<Reply> {
        if let Some(file) = self.file.lock().clone() {
            return Ok(Reply::File(file));
        }
        let failed = |error| match error {
            object_store::Error::Precondition { .. } => Error::store(name, CHANGED),
            error => Error::store(name, error),
        };
        // A weak ETag never satisfies `If-Match`.
        let tag = self.meta.e_tag.as_ref();
        let options = GetOptions {
            range: Some(range.into()),
            if_match: tag.filter(|tag| !tag.starts_with("W/")).cloned(),
            version: self.meta.version.clone(),
            ..GetOptions::default()
        };
        let reply = self.store.get_opts(&self.meta.location, options).await.map_err(failed)?;
        let first = self.first_reply.get_or_init(|| reply.meta.clone());
        let is_like_first = match &first.e_tag {
            Some(_) => reply.meta.e_tag == first.e_tag,
            None => reply.meta.last_modified == first.last_modified,
        };
        // Some servers ignore conditions, so the reply is checked too.
        if reply.meta.size != self.meta.size
            || !is_like_first
            || tag.zip(reply.meta.e_tag.as_ref()).is_some_and(|(a, b)| opaque(a) != opaque(b))
        {
            return Err(Error::store(name, CHANGED));
        }
        match reply.payload {
            GetResultPayload::File(file, _) => {
                let file = Arc::new((file, reply.meta.last_modified.into()));
                self.local.store(true, Relaxed);
                Ok(Reply::File(Arc::clone(self.file.lock().insert(file))))
            }
            GetResultPayload::Stream(_) => reply.bytes().await.map(Reply::Bytes).map_err(failed),
        }
    }
}

/// An ETag without the quotes that Azure has in a reply but not in a listing.
fn opaque(tag: &str) -> &str {
    tag.trim_start_matches("W/").trim_matches('"')
}

const CHANGED: &str = "the file changed while it was being read";

enum Reply {
    Bytes(Bytes),
    File(Arc<(File, SystemTime)>),
}

#[cfg(unix)]
fn read_at(file: &File, out: &mut [u8], offset: u64) -> std::io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
fn read_at(file: &File, mut out: &mut [u8], mut offset: u64) -> std::io::Result<()> {
    while !out.is_empty() {
        match std::os::windows::fs::FileExt::seek_read(file, out, offset)? {
            0 => return Err(std::io::ErrorKind::UnexpectedEof.into()),
            read => (out, offset) = (&mut out[read..], offset + read as u64),
        }
    }
    Ok(())
}
