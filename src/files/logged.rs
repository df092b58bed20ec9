//! Tables that are kept under a log. Their folders also hold rows that have been deleted or replaced,
//! and columns under former names, so a listing of their files is not the table.

use datafusion::datasource::listing::ListingTableUrl;
use futures::StreamExt;
use object_store::path::Path;

use super::{Finder, Found};
use crate::{Error, Result};

#[derive(Clone, Copy)]
enum Format {
    Delta,
    Iceberg,
    Hudi,
}

impl Format {
    /// What a table of this format is, and how to read it.
    fn advice(self) -> (&'static str, &'static str) {
        match self {
            Self::Delta => (
                "a Delta Lake",
                "Give its own folder as the only location, with no declared columns, to hscan, \
                 Python, register_hybrid_parquet or CREATE EXTERNAL TABLE",
            ),
            Self::Iceberg => ("an Iceberg", "Read it with hybrid_scan.read_iceberg in Python"),
            Self::Hudi => ("a Hudi", "Read it with Hudi's own library"),
        }
    }
}

impl Finder {
    /// If the only location is a Delta table: its folder, and the version that an ending such as
    /// `@v12` names. A plain folder costs one more request, and a file none.
    pub async fn delta_table(&self) -> Result<Option<(ListingTableUrl, Option<u64>)>> {
        let [location] = &self.locations[..] else {
            return Ok(None);
        };
        if location.get_glob().is_some() || self.named_file(0).await?.is_some() {
            return Ok(None);
        }
        let folder = |path: &str| {
            let mut url = location.get_url().clone();
            url.set_path(&format!("{}/", path.trim_end_matches('/')));
            ListingTableUrl::try_new(url, None)
        };
        let path = location.get_url().path().trim_end_matches('/');
        let own = folder(path)?;
        if self.has_delta_log(&own).await {
            return Ok(Some((own, None)));
        }
        let Some((root, Ok(version))) =
            path.rsplit_once("@v").map(|(root, number)| (root, number.parse::<u64>()))
        else {
            return Ok(None);
        };
        let root = folder(root)?;
        let is_version = !self.has_folder(own.prefix()).await && self.has_delta_log(&root).await;
        Ok(is_version.then_some((root, Some(version))))
    }

    async fn has_delta_log(&self, folder: &ListingTableUrl) -> bool {
        match Path::parse(format!("{}/_delta_log", folder.prefix())) {
            Ok(log) => self.has_folder(&log).await,
            Err(_) => false,
        }
    }

    /// If the store fails, the listing that follows reports that, or else refuses the table.
    async fn has_folder(&self, path: &Path) -> bool {
        if self.store.is_file_system() {
            return std::path::Path::new("/").join(path.as_ref()).is_dir();
        }
        let mut files = self.store.inner.list(Some(path));
        matches!(files.next().await, Some(Ok(_)))
    }
}

/// The folders of such tables that a listing has come across, and their formats.
#[derive(Default)]
pub(super) struct LoggedTables(Vec<(Path, Format)>);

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
            (root, Format::Delta)
        } else if let Some(root) = before(".hoodie") {
            (root, Format::Hudi)
        } else if let Some((folder, name)) = text.rsplit_once('/')
            && let Some(root) = folder
                .strip_suffix("metadata")
                .filter(|root| root.is_empty() || root.ends_with('/'))
            && (name.ends_with(".metadata.json") || name.ends_with(".metadata.json.gz"))
        {
            (root, Format::Iceberg)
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
        let (format, remedy) = format.advice();
        let cause = format!(
            "this is {format} table, whose files also hold deleted rows and former columns. \
             {remedy}. For just the files, give a glob that ends in /**/*.parquet"
        );
        Err(Error::file(root.as_ref(), cause))
    }
}
