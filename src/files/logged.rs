//! Tables that are kept under a log. Their folders also hold rows that have been deleted or replaced,
//! and columns under former names, so a listing of their files is not the table.

use object_store::path::Path;

use super::Found;
use crate::{Error, Result};

/// The folders of such tables that a listing has come across, and their formats.
#[derive(Default)]
pub(super) struct LoggedTables(Vec<(Path, &'static str)>);

impl LoggedTables {
    /// Looks at a file or a folder that was listed.
    pub fn note(&mut self, path: &Path) {
        let text = path.as_ref();
        let before = |folder: &str| {
            let is_whole = |&(at, _): &(usize, &str)| {
                (at == 0 || text[..at].ends_with('/'))
                    && text[at + folder.len()..].chars().next().is_none_or(|next| next == '/')
            };
            text.match_indices(folder).find(is_whole).map(|(at, _)| &text[..at])
        };
        let found = if let Some(root) = before("_delta_log") {
            (root, "a Delta Lake")
        } else if let Some(root) = before(".hoodie") {
            (root, "a Hudi")
        } else if let Some((folder, name)) = text.rsplit_once('/')
            && let Some(root) = folder
                .strip_suffix("metadata")
                .filter(|root| root.is_empty() || root.ends_with('/'))
            && (name.ends_with(".metadata.json") || name.ends_with(".metadata.json.gz"))
        {
            (root, "an Iceberg")
        } else {
            return;
        };
        let root = Path::parse(found.0).unwrap_or_default();
        if self.0.last().is_none_or(|last| last.0 != root) {
            self.0.push((root, found.1));
        }
    }

    /// Fails if any of `files` is in one of them.
    pub fn refuse(&self, files: &[Found]) -> Result<()> {
        let has_files = |(root, _): &&(Path, _)| {
            files.iter().any(|file| file.stored.meta.location.prefix_matches(root))
        };
        let Some((root, format)) = self.0.iter().find(has_files) else {
            return Ok(());
        };
        let cause = format!(
            "this is {format} table, whose files also hold deleted rows and former columns. Read it with \
             that format's own library or, for just the files, give a glob that ends in /**/*.parquet"
        );
        Err(Error::file(root.as_ref(), cause))
    }
}
