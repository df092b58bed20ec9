//! Which of the files under a location belong to its table, as far as their names tell.

use datafusion::datasource::listing::ListingTableUrl;
use glob::MatchOptions;
use itertools::Itertools;
use object_store::path::Path;

use super::Finder;
use crate::io::target_under;

const PARQUET_EXTENSIONS: [&str; 3] = ["parquet", "parq", "pq"];
/// Writers append these to the names of Parquet files, and of files of other kinds.
const CODEC_EXTENSIONS: [&str; 7] = ["br", "gz", "gzip", "lz4", "snappy", "zst", "zstd"];

/// The rule that a table chooses its files by.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Choice {
    /// Whatever is Parquet, in any subfolder.
    Parquet,
    /// Names with this ending, in any subfolder.
    Ending(String),
    /// Names with this ending, in the subfolders that DataFusion's own tables read.
    Stock(String),
}

/// What a file's name says of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Parquet,
    Unsure,
    Other,
}

/// Whether a file is one that writers and file systems leave beside the data.
fn is_marker(name: &str) -> bool {
    let is_hidden = name.starts_with(['_', '.']) && !name.ends_with(".parquet");
    is_hidden || name.starts_with("._") || name.ends_with(".crc")
}

/// Whether a folder is a writer's own, as `_temporary` and `_delta_log` are. A glob can still name it.
fn is_hidden(folder: &str, location: &ListingTableUrl) -> bool {
    let is_named =
        || glob_of(location).is_some_and(|glob| glob.split('/').any(|part| part == folder));
    let is_private = folder.starts_with('.') || folder.starts_with('_') && !folder.contains('=');
    (is_private || folder == "lost+found") && !is_named()
}

fn glob_of(location: &ListingTableUrl) -> Option<&str> {
    location.get_glob().as_ref().map(|glob| glob.as_str())
}

fn by_extension(name: &str) -> Kind {
    let Some((_, extension)) = name.rsplit_once('.') else {
        return Kind::Unsure;
    };
    let is_among = |known: &[&str]| known.iter().any(|own| own.eq_ignore_ascii_case(extension));
    // Spark's `.c000`, and the end of a number or of an id, are no extension.
    let is_number = extension.bytes().filter(u8::is_ascii_digit).count() * 2 > extension.len();
    match is_among(&PARQUET_EXTENSIONS) {
        true => Kind::Parquet,
        false if is_among(&CODEC_EXTENSIONS) || is_number || extension.len() > 12 => Kind::Unsure,
        false => Kind::Other,
    }
}

impl Finder {
    /// What to make of a file that was listed under `location`.
    pub(super) fn kind(&self, location: &ListingTableUrl, file: &Path) -> Kind {
        let (name, glob) = (file.filename().unwrap_or_default(), glob_of(location));
        let mut below = Vec::from_iter(location.strip_prefix(file).into_iter().flatten());
        below.pop();
        if is_marker(name)
            || below.iter().any(|folder| is_hidden(folder, location))
            || !self.reaches(location, file)
        {
            return Kind::Other;
        }
        match (&self.choice, glob) {
            (Choice::Ending(ending) | Choice::Stock(ending), _) if !name.ends_with(ending) => {
                Kind::Other
            }
            (Choice::Ending(_) | Choice::Stock(_), _) => Kind::Parquet,
            (Choice::Parquet, Some(glob)) if !glob.ends_with('*') => Kind::Parquet,
            (Choice::Parquet, Some(_)) if by_extension(name) == Kind::Other => Kind::Unsure,
            (Choice::Parquet, _) => by_extension(name),
        }
    }

    /// Whether a file is in a folder that the table reads, and matches the location's glob.
    fn reaches(&self, location: &ListingTableUrl, file: &Path) -> bool {
        let Some(glob) = location.get_glob() else {
            return !matches!(self.choice, Choice::Stock(_))
                || location.contains(file, self.skips_subfolders);
        };
        let whole = Vec::from_iter(location.strip_prefix(file).into_iter().flatten());
        // As in DataFusion, a glob is matched against the path less its Hive folders, or against the
        // first part of that. `*/*.parquet` would then miss those, so the whole path is tried too.
        let is_plain = |&(at, part): &(usize, &&str)| at + 1 == whole.len() || !part.contains('=');
        let mut plain = whole.iter().enumerate().filter(is_plain).map(|(_, part)| *part);
        let by_segment = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let matches_plain = match self.skips_subfolders {
            true => plain.next().is_some_and(|first| glob.matches(first)),
            false => glob.matches(&plain.join("/")),
        };
        matches_plain
            || glob.as_str().contains('/') && glob.matches_with(&whole.join("/"), by_segment)
    }

    /// Whether a `link` is only another name, as `latest` may be, for a folder that is read anyway.
    pub(super) fn is_alias(&self, location: &ListingTableUrl, link: &Path) -> bool {
        let is_read = |target: Path| {
            location
                .strip_prefix(&target)
                .into_iter()
                .flatten()
                .all(|folder| !is_hidden(folder, location))
        };
        let is_partition = link.filename().is_some_and(|name| name.contains('='));
        !is_partition
            && location.get_glob().is_none()
            && target_under(location.prefix(), link).is_some_and(is_read)
    }

    /// Whether a folder under `location` can hold any of its files.
    pub(super) fn enters(&self, location: &ListingTableUrl, folder: &Path) -> bool {
        let name = folder.filename().unwrap_or_default();
        let is_reached = match glob_of(location) {
            _ if name.contains('=') || !self.skips_subfolders => true,
            Some(glob) => glob.contains('/') || location.contains(folder, true),
            None => !matches!(self.choice, Choice::Stock(_)),
        };
        is_reached && !is_hidden(name, location)
    }
}
