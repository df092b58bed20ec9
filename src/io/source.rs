//! Byte ranges of one version of one file, with neighbours read together.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use parquet::arrow::async_reader::AsyncFileReader;

use super::object::Object;
use super::{Locality, Stamp, StoredFile};
use crate::decode::{FileId, HostMemory, PageMemory, Parts, Timer};
use crate::{Error, Result};

/// When two ranges are read as one.
#[derive(Clone, Copy)]
struct Coalescing {
    widest_gap: u64,
    longest_read: u64,
}

/// A local read should fit the processor's cache.
const LOCAL: Coalescing = Coalescing { widest_gap: 4 << 10, longest_read: 1 << 20 };
/// A request should be long enough to repay its latency, and short enough to leave work for others.
const REMOTE: Coalescing = Coalescing { widest_gap: 64 << 10, longest_read: 32 << 20 };

/// What was asked of the store.
#[derive(Debug, Default)]
pub(crate) struct Traffic {
    pub requests: AtomicU64,
    pub bytes: AtomicU64,
    pub time: Timer,
}

/// Reads one version of one file.
#[derive(Debug)]
pub(crate) struct Source {
    pub id: Arc<FileId>,
    pub size: u64,
    backing: Backing,
}

/// Makes a reader of one file.
pub(crate) trait MakeReader: std::fmt::Debug + Send + Sync {
    fn reader(&self) -> Result<Box<dyn AsyncFileReader + Send>>;
}

#[derive(Debug)]
enum Backing {
    Store(Arc<Object>, Arc<Traffic>),
    /// A caller's own readers, which answer for the version themselves.
    Readers(Box<dyn MakeReader>, Arc<Traffic>),
    /// What the caller has brought.
    Given(Parts),
}

impl Source {
    pub fn new(file: StoredFile, traffic: Arc<Traffic>) -> Self {
        let (id, size) = (Arc::new(file.id()), file.meta.size);
        Self { id, size, backing: Backing::Store(Arc::new(Object::new(file)), traffic) }
    }

    /// The same source, with a `version` for a device's cache that the caller vouches for.
    pub fn with_version(self, version: String) -> Self {
        Self { id: Arc::new(FileId { name: self.id.name.clone(), version: Some(version) }), ..self }
    }

    /// A file of `size` bytes that a caller reads for us.
    pub fn of_readers(
        name: &str,
        size: u64,
        readers: Box<dyn MakeReader>,
        traffic: Arc<Traffic>,
    ) -> Self {
        Self {
            size,
            backing: Backing::Readers(readers, traffic),
            ..Self::given(name, Parts::default())
        }
    }

    /// A reader of the caller's own, if that is how this file is read.
    pub fn callers_reader(&self) -> Result<Option<Box<dyn AsyncFileReader + Send>>> {
        match &self.backing {
            Backing::Readers(readers, _) => readers.reader().map(Some),
            _ => Ok(None),
        }
    }

    /// Parts of a file that are already in memory.
    pub fn given(name: &str, parts: Parts) -> Self {
        let id = Arc::new(FileId { name: name.to_owned(), version: None });
        Self { id, size: u64::MAX, backing: Backing::Given(parts) }
    }

    fn locality(&self) -> Option<Locality> {
        match &self.backing {
            Backing::Store(object, _) => Some(object.locality()),
            Backing::Readers(..) => Some(Locality::Remote),
            Backing::Given(_) => None,
        }
    }

    /// Whether any small read is cheap.
    pub fn is_local(&self) -> bool {
        self.locality() == Some(Locality::Local)
    }

    /// Whether each read is a request.
    pub fn is_remote(&self) -> bool {
        self.locality() == Some(Locality::Remote)
    }

    /// Whether it has only what the caller brought.
    pub fn is_given(&self) -> bool {
        self.locality().is_none()
    }

    /// If a read has found the file to be local: its path, and its stamp at that time.
    pub fn local_file(&self) -> Option<(&Path, Stamp)> {
        match &self.backing {
            Backing::Store(object, _) => object.local.get().map(|file| (&*file.path, file.stamp)),
            _ => None,
        }
    }

    /// Reads one range into ordinary memory.
    pub async fn read_one(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.read(&[range], &mut HostMemory).await?.remove(0))
    }

    /// Reads `ranges`, in any order, with as few requests as pay.
    pub async fn read(
        &self,
        ranges: &[Range<u64>],
        memory: &mut dyn PageMemory,
    ) -> Result<Vec<Bytes>> {
        let name = &self.id.name;
        if let Some(range) = ranges.iter().find(|range| range.end > self.size) {
            let cause = format!("bytes {range:?} lie past the end of the file, at {}", self.size);
            return Err(Error::file(name, cause));
        }
        let fetched;
        let parts = match &self.backing {
            Backing::Given(parts) => parts,
            _ if ranges.is_empty() => return Ok(Vec::new()),
            Backing::Store(_, traffic) | Backing::Readers(_, traffic) => {
                let merged = coalesce(ranges, if self.is_local() { LOCAL } else { REMOTE });
                let bytes = merged.iter().map(|range| range.end - range.start).sum();
                traffic.requests.fetch_add(merged.len() as u64, Relaxed);
                traffic.bytes.fetch_add(bytes, Relaxed);
                let _timer = traffic.time.start();
                let read = self.request(&merged, memory).await?;
                fetched = Parts::new(merged.iter().map(|range| range.start).zip(read).collect());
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

    async fn request(
        &self,
        ranges: &[Range<u64>],
        memory: &mut dyn PageMemory,
    ) -> Result<Vec<Bytes>> {
        match &self.backing {
            Backing::Store(object, _) => object.read(ranges, memory).await,
            Backing::Readers(readers, _) => {
                let read = readers.reader()?.get_byte_ranges(ranges.to_vec()).await;
                read.map_err(|error| Error::store(&self.id.name, error))
            }
            Backing::Given(_) => Ok(Vec::new()),
        }
    }
}

fn coalesce(ranges: &[Range<u64>], rule: Coalescing) -> Vec<Range<u64>> {
    let mut merged: Vec<_> = ranges.iter().filter(|range| !range.is_empty()).cloned().collect();
    merged.sort_unstable_by_key(|range| range.start);
    merged.dedup_by(|next, last| {
        let is_near =
            next.start <= last.end + rule.widest_gap && next.end - last.start <= rule.longest_read;
        let joins = is_near || next.start < last.end;
        if joins {
            last.end = last.end.max(next.end);
        }
        joins
    });
    merged
}
