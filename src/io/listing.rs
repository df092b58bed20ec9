//! What a store has at a path, or under it.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::time::SystemTime;

use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt};

use super::local::path_of;
use super::{Stamp, Store, StoredFile};
use crate::{Error, Result};

/// How far below a folder to list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Depth {
    OneLevel,
    /// As far as is cheapest.
    Any,
}

#[derive(Default)]
pub(crate) struct Listing {
    pub files: Vec<StoredFile>,
    /// Those whose contents have not been listed.
    pub folders: Vec<Path>,
    /// Those of the folders that are symbolic links.
    pub links: Vec<Path>,
}

/// `None` for something that is not there, or has gone since its folder was read.
fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

/// Where a `link` leads, as a path under `root`, if that is where it leads.
pub(crate) fn target_under(root: &Path, link: &Path) -> Option<Path> {
    let [real_root, target] = [root, link].map(|path| path_of(path).canonicalize().ok());
    Path::parse(format!("{root}/{}", target?.strip_prefix(real_root?).ok()?.to_str()?)).ok()
}

impl Store {
    /// The file at `path`, if there is one.
    pub async fn head(&self, path: &Path) -> Result<Option<StoredFile>> {
        if self.is_file_system() {
            let found = if_present(fs::metadata(path_of(path)))
                .map_err(|error| Error::store(path.as_ref(), error))?;
            return Ok(found
                .filter(Metadata::is_file)
                .map(|found| self.local_file(path.clone(), &found)));
        }
        match self.inner.head(path).await {
            Ok(meta) => Ok(Some(self.file(meta))),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(Error::store(path.as_ref(), error)),
        }
    }

    /// Adds to `listing` what is in `folder`.
    pub async fn list(&self, folder: &Path, depth: Depth, listing: &mut Listing) -> Result<()> {
        if self.is_file_system() {
            return self
                .list_local(folder, listing)
                .map_err(|error| Error::store(folder.as_ref(), error));
        }
        let failed = |error| Error::store(folder.as_ref(), error);
        let objects = match depth {
            Depth::Any => self.inner.list(Some(folder)).try_collect().await.map_err(failed)?,
            Depth::OneLevel => {
                let level = self.inner.list_with_delimiter(Some(folder)).await.map_err(failed)?;
                listing.folders.extend(level.common_prefixes);
                level.objects
            }
        };
        listing.files.extend(objects.into_iter().map(|meta| self.file(meta)));
        Ok(())
    }

    /// One level, on the calling thread. The store's own listing takes several system calls for each
    /// file and hops between threads, which costs more than reading a small file does.
    fn list_local(&self, folder: &Path, listing: &mut Listing) -> io::Result<()> {
        let own_path = path_of(folder);
        for entry in if_present(fs::read_dir(&own_path))?.into_iter().flatten() {
            let entry = entry?;
            let (name, kind) = (entry.file_name(), entry.file_type()?);
            let unusable = || io::Error::other(format!("the name {name:?} is not printable UTF-8"));
            let path = name.to_str().and_then(|name| Path::parse(format!("{folder}/{name}")).ok());
            let path = match path {
                Some(path) => path,
                None if kind.is_dir() || name.to_string_lossy().contains(".parq") => {
                    return Err(unusable());
                }
                None => continue,
            };
            if kind.is_dir() {
                listing.folders.push(path);
                continue;
            }
            let found =
                if kind.is_symlink() { fs::metadata(entry.path()) } else { entry.metadata() };
            match if_present(found)? {
                Some(found) if found.is_file() => listing.files.push(self.local_file(path, &found)),
                Some(found) if found.is_dir() => {
                    // A link to a folder on the way to itself would never end.
                    let target = entry.path().canonicalize()?;
                    let is_within = |outer: &std::path::Path| {
                        outer.canonicalize().is_ok_and(|outer| outer.starts_with(&target))
                    };
                    if !own_path.ancestors().any(is_within) {
                        listing.folders.push(path.clone());
                        listing.links.push(path);
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn local_file(&self, location: Path, found: &Metadata) -> StoredFile {
        let (stamp, size) = (Stamp::of(found), found.len());
        let modified = found.modified().unwrap_or(SystemTime::UNIX_EPOCH);
        // The tag that the store itself gives, so that it would serve a request that names it.
        let micros =
            modified.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros();
        let e_tag = Some(format!("\"{:x}-{micros:x}-{size:x}\"", stamp.inode()));
        let meta =
            ObjectMeta { location, last_modified: modified.into(), size, e_tag, version: None };
        StoredFile { store: self.clone(), meta, stamp: Some(stamp) }
    }
}
