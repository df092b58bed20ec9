//! Local files: their descriptors, and telling whether they have changed.
//!
//! They are read on the calling thread, since a hop to another costs more than a read from the page
//! cache, and with `pread`, since a memory map would turn a truncated file into a SIGBUS.

use std::collections::VecDeque;
use std::fs::{self, File, Metadata};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use object_store::ObjectMeta;
use parking_lot::Mutex;

use super::{CHANGED, StoredFile};

/// What the file system knows of a file's last change. A program can put a file's size and
/// modification time back as they were, as `rsync` and `cp -p` do, but not this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    /// The device and the inode.
    identity: (u64, u64),
    /// When its contents or its attributes last changed.
    pub changed: SystemTime,
}

impl Stamp {
    #[cfg(unix)]
    pub fn of(metadata: &Metadata) -> Self {
        use std::os::unix::fs::MetadataExt;
        let age = Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
        Self { identity: (metadata.dev(), metadata.ino()), changed: SystemTime::UNIX_EPOCH + age }
    }

    #[cfg(not(unix))]
    pub fn of(metadata: &Metadata) -> Self {
        Self { identity: (0, 0), changed: metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH) }
    }

    /// Of the file at a path, as it is now.
    pub fn of_path(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().as_ref().map(Self::of)
    }

    pub(super) fn inode(&self) -> u64 {
        self.identity.1
    }

    /// Of a file in the store at `file:`.
    pub(super) fn of_listed(meta: &ObjectMeta) -> Option<Self> {
        Self::of_path(&path_of(&meta.location))
    }
}

/// Locations in the store at `file:` are paths from the root.
pub(super) fn path_of(location: &object_store::path::Path) -> PathBuf {
    ["/", location.as_ref()].concat().into()
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let age = self.changed.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        write!(f, "{:x}-{:x}-{:x}", self.identity.0, self.identity.1, age.as_nanos())
    }
}

/// A file's descriptor, while it has one.
type Descriptor = Mutex<Option<Arc<File>>>;

/// How many descriptors the scans of a process keep: a quarter of those that it may have.
fn most_open() -> usize {
    const WITHOUT_LIMIT: usize = 4096;
    #[cfg(unix)]
    {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: the pointer is to a live struct.
        unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
        (limit.rlim_cur / 4).clamp(1, WITHOUT_LIMIT as _) as usize
    }
    #[cfg(not(unix))]
    WITHOUT_LIMIT
}

/// Keeps `file` open in `slot`, and closes the one that has been open longest if there are too many.
fn keep_open(slot: &Arc<Descriptor>, file: File) -> Arc<File> {
    static MOST: LazyLock<usize> = LazyLock::new(most_open);
    static OPEN: Mutex<VecDeque<Weak<Descriptor>>> = Mutex::new(VecDeque::new());
    let file = Arc::clone(slot.lock().insert(Arc::new(file)));
    let mut open = OPEN.lock();
    open.push_back(Arc::downgrade(slot));
    let oldest = (open.len() > *MOST).then(|| open.pop_front()?.upgrade()).flatten();
    drop(open);
    drop(oldest.and_then(|oldest| oldest.lock().take()));
    file
}

/// One version of a local file. It stays open between reads, unless too many others are open.
#[derive(Debug)]
pub(crate) struct LocalFile {
    pub path: PathBuf,
    pub stamp: Stamp,
    contents: (u64, Option<SystemTime>),
    slot: Arc<Descriptor>,
}

/// What a write changes. Unlike a [`Stamp`], a `chmod` or a new link during a scan does not.
fn contents(metadata: &Metadata) -> (u64, Option<SystemTime>) {
    (metadata.len(), metadata.modified().ok())
}

impl LocalFile {
    /// Takes over a file that a store has opened, and whose version it gave as `meta`.
    pub(super) fn adopt(file: File, path: PathBuf, meta: &ObjectMeta) -> io::Result<Self> {
        let (stamp, slot) = (Stamp::of(&file.metadata()?), Arc::default());
        keep_open(&slot, file);
        Ok(Self { path, stamp, contents: (meta.size, Some(meta.last_modified.into())), slot })
    }

    /// Opens a file of the local file system, if it is still the version that was `listed`.
    pub(super) fn open_listed(listed: &StoredFile) -> io::Result<Self> {
        let (meta, path) = (&listed.meta, path_of(&listed.meta.location));
        let file = File::open(&path)?;
        let (found, slot) = (file.metadata()?, Arc::default());
        let (stamp, contents) = (Stamp::of(&found), contents(&found));
        // A caller's own list of files has no ETags, and times that need not be the file system's.
        let is_same = found.len() == meta.size
            && (meta.e_tag.is_none() || contents.1 == Some(meta.last_modified.into()))
            && listed.stamp.is_none_or(|earlier| earlier.identity == stamp.identity);
        keep_open(&slot, file);
        is_same
            .then_some(Self { path, stamp, contents, slot })
            .ok_or_else(|| io::Error::other(CHANGED))
    }

    /// The open file.
    pub(super) fn open(&self) -> io::Result<OpenFile<'_>> {
        let kept = self.slot.lock().clone();
        let reopen = || {
            let file = File::open(&self.path)?;
            match Stamp::of(&file.metadata()?).identity == self.stamp.identity {
                true => Ok(keep_open(&self.slot, file)),
                false => Err(io::Error::other(CHANGED)),
            }
        };
        Ok(OpenFile { version: self, file: kept.map_or_else(reopen, Ok)? })
    }
}

/// A [`LocalFile`] with a descriptor, for the time of a few reads.
pub(super) struct OpenFile<'a> {
    version: &'a LocalFile,
    file: Arc<File>,
}

impl OpenFile<'_> {
    /// Fills `out` with the bytes from `offset` on.
    pub fn read(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        read_at(&self.file, out, offset).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other(CHANGED),
            _ => error,
        })
    }

    /// Fails if what has been read may be of another version.
    pub fn finish(self) -> io::Result<()> {
        let is_same = contents(&self.file.metadata()?) == self.version.contents;
        is_same.then_some(()).ok_or_else(|| io::Error::other(CHANGED))
    }
}

#[cfg(unix)]
fn read_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
fn read_at(file: &File, mut out: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !out.is_empty() {
        match std::os::windows::fs::FileExt::seek_read(file, out, offset)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => (out, offset) = (&mut out[read..], offset + read as u64),
        }
    }
    Ok(())
}
