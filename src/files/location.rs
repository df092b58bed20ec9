//! Table locations.

use datafusion::common::Result;
use datafusion::datasource::listing::ListingTableUrl;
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
    // Links stay as they are: their names may be Hive folders, and they may be turned elsewhere later.
    let path = match location.split('/').any(|part| part == "..") {
        true => std::fs::canonicalize(location),
        false => std::path::absolute(location),
    };
    if let Some(path) = path.ok().filter(|path| path.exists()) {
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
