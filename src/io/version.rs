//! Which version of which file, in a form that caches can be keyed by.

use std::sync::Arc;
use std::time::SystemTime;

use datafusion::execution::object_store::ObjectStoreUrl;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore};
use tokio::sync::Semaphore;

use super::Stamp;
use crate::decode::FileId;
use crate::redact;

/// Local files that one [`Store`] opens at once. Each holds a descriptor until its task has run.
const OPENS_AT_ONCE: usize = 16;

/// What a read costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Locality {
    /// A system call.
    Local,
    /// A request.
    Remote,
}

/// An object store, as one scan uses it.
#[derive(Clone, Debug)]
pub(crate) struct Store {
    pub inner: Arc<dyn ObjectStore>,
    pub locality: Locality,
    /// Tells it from other stores. What a store prints does not: every HTTP store prints the same.
    name: Option<Arc<str>>,
    is_file_system: bool,
    pub(super) opens: Arc<Semaphore>,
}

impl Store {
    /// The store that is registered at `url`.
    pub fn at(url: &ObjectStoreUrl, inner: Arc<dyn ObjectStore>) -> Self {
        let is_local = url.as_str().starts_with("file:");
        let printed = inner.to_string();
        let name = Path::from_iter(["hybrid_scan", &redact(url.as_str()), &printed]);
        // A store cannot be downcast. One that wraps this one may print as it does, but not in both forms.
        let is_file_system = cfg!(unix)
            && is_local
            && printed == "LocalFileSystem(file:///)"
            && format!("{inner:?}").starts_with("LocalFileSystem {");
        let locality = if is_local { Locality::Local } else { Locality::Remote };
        Self { name: Some(name.as_ref().into()), is_file_system, ..Self::unnamed(inner, locality) }
    }

    /// A store whose address is unknown, so that its files have no [`StoredFile::cache_entry`].
    pub fn unnamed(inner: Arc<dyn ObjectStore>, locality: Locality) -> Self {
        Self {
            inner,
            locality,
            name: None,
            is_file_system: false,
            opens: Arc::new(Semaphore::new(OPENS_AT_ONCE)),
        }
    }

    /// Whether it is the plain local file system, which is then listed and opened without it.
    pub fn is_file_system(&self) -> bool {
        self.is_file_system
    }

    /// The version of a file that `meta` describes.
    pub fn file(&self, meta: ObjectMeta) -> StoredFile {
        let is_at_own_path = self.locality == Locality::Local && self.name.is_some();
        let stamp = is_at_own_path.then(|| Stamp::of_listed(&meta)).flatten();
        StoredFile { store: self.clone(), meta, stamp }
    }
}

/// One version of one file.
#[derive(Clone, Debug)]
pub(crate) struct StoredFile {
    pub store: Store,
    pub meta: ObjectMeta,
    pub stamp: Option<Stamp>,
}

impl StoredFile {
    /// A key that no other store's file and no entry of the stock scan has, and what an entry under
    /// it must have been made from. `None` if nothing would show that the file has changed.
    pub fn cache_entry(&self) -> Option<(Path, ObjectMeta)> {
        let Self { store, meta, stamp } = self;
        let has_time = SystemTime::from(meta.last_modified) != SystemTime::UNIX_EPOCH;
        let version = stamp.map(|stamp| stamp.to_string()).or_else(|| meta.version.clone());
        if version.is_none() && meta.e_tag.is_none() && !has_time {
            return None;
        }
        let key =
            Path::parse([store.name.as_deref()?, "/", meta.location.as_ref()].concat()).ok()?;
        Some((key, ObjectMeta { version, ..meta.clone() }))
    }

    /// What errors and a device's cache know it by.
    pub fn id(&self) -> FileId {
        // The whole process shares that cache, so a size and a time alone are not enough.
        let entry = self.cache_entry();
        let entry = entry.filter(|(_, meta)| meta.e_tag.is_some() || meta.version.is_some());
        let version = entry.map(|(key, ObjectMeta { size, last_modified, e_tag, version, .. })| {
            format!("{key} {size} {} {e_tag:?} {version:?}", last_modified.timestamp_micros())
        });
        FileId { name: self.meta.location.to_string(), version }
    }
}
