//! Table locations, and listing them afresh.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::catalog::Session;
use datafusion::common::{Result, TableReference};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::cache::cache_manager::ListFilesCache;
use glob::MatchOptions;
use object_store::path::Path;
use url::Url;

/// Parses a file, a folder, a glob or an object-store URL.
///
/// Unlike [`ListingTableUrl::parse`], it takes a path that exists as it is, whatever characters
/// it has, and it allows a glob in a URL.
///
/// ```
/// let location = datafusion_hybrid_scan::parse_location("s3://lake/events/2026-*.parquet")?;
/// assert_eq!(location.prefix().as_ref(), "events");
/// assert!(location.get_glob().is_some());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn parse_location(location: &str) -> Result<ListingTableUrl> {
    if let Ok(path) = std::fs::canonicalize(location) {
        let url = if path.is_dir() {
            Url::from_directory_path(&path)
        } else {
            Url::from_file_path(&path)
        };
        if let Ok(url) = url {
            return ListingTableUrl::try_new(url, None);
        }
    }
    let folder = location.find('*').and_then(|star| location[..star].rfind('/'));
    match folder.filter(|_| location.contains("://") && !location.starts_with("http")) {
        Some(slash) => {
            ListingTableUrl::parse(&location[..=slash])?.with_glob(&location[slash + 1..])
        }
        None => ListingTableUrl::parse(location),
    }
}

/// Whether a location's glob spans folders. DataFusion matches a glob against one segment of a
/// path, or against the path less its Hive folders, so such a location is listed whole and
/// [matched](is_in) here.
fn spans_folders(location: &ListingTableUrl) -> bool {
    location.get_glob().as_ref().is_some_and(|glob| glob.as_str().contains('/'))
}

/// Whether a file that was listed for a [named](FreshListing::name) location belongs to it.
pub(super) fn is_in(state: &dyn Session, location: &ListingTableUrl, file: &Path) -> bool {
    let top_only = state.config_options().execution.listing_table_ignore_subdirectory;
    let by_segment = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let matches = || {
        let rest = Vec::from_iter(location.strip_prefix(file)?).join("/");
        Some(location.get_glob().as_ref()?.matches_with(&rest, by_segment))
    };
    location.contains(file, top_only) || spans_folders(location) && matches() == Some(true)
}

/// While it lives, locations that it has [named](Self::name) are listed once, from the store.
///
/// DataFusion's listing cache never expires unless the user gives it a time to live, so it would
/// hide new and overwritten files. A name that nothing else has misses it.
pub(super) struct FreshListing(Option<(Arc<ListFilesCache>, TableReference)>);

impl FreshListing {
    pub fn new(state: &dyn Session) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let caches = &state.runtime_env().cache_manager;
        let cache =
            caches.get_list_files_cache().filter(|_| caches.get_list_files_cache_ttl().is_none());
        Self(cache.map(|cache| {
            (cache, TableReference::partial("hybrid_scan", NEXT.fetch_add(1, Relaxed).to_string()))
        }))
    }

    pub fn name(&self, location: &ListingTableUrl) -> ListingTableUrl {
        let whole = spans_folders(location).then(|| location.clone().with_glob("*").ok());
        let location = whole.flatten().unwrap_or_else(|| location.clone());
        match &self.0 {
            Some((_, name)) => location.with_table_ref(name.clone()),
            None => location,
        }
    }

    /// The name, if there is a cache to miss.
    pub fn table(&self) -> Option<&TableReference> {
        self.0.as_ref().map(|(_, name)| name)
    }
}

impl Drop for FreshListing {
    fn drop(&mut self) {
        if let Some((cache, name)) = &self.0
            && let Err(error) = cache.drop_table_entries(name)
        {
            log::debug!("a listing stays cached: {error}");
        }
    }
}
