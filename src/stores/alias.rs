//! Stores that belong to one table.
//!
//! DataFusion finds a store by a URL's scheme and host alone. So a table with its own credentials or
//! signatures is moved to a scheme of its own, such as `s3+00c0ffee00c0ffee://bucket/path`, which
//! holds no secret and leaves the bucket's other tables as they were.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::common::{Result, plan_err};
use datafusion::execution::object_store::ObjectStoreRegistry;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::logical_expr::CreateExternalTable;
use futures::FutureExt;
use object_store::path::Path;
use object_store::{GetOptions, ObjectStore};
use url::{Position, Url};

use super::fixed::{Fetch, FixedFiles, GivenFile};
use super::options::{digest, is_known};
use super::{CloudStores, is_web, redact};
use crate::parse_location;

/// The scheme that a user wrote, for messages.
pub(super) fn without_tag(scheme: &str) -> &str {
    let is_tag = |tag: &str| tag.len() == 16 && tag.bytes().all(|byte| byte.is_ascii_hexdigit());
    scheme.rsplit_once('+').filter(|(_, tag)| is_tag(tag)).map_or(scheme, |(own, _)| own)
}

fn tagged(location: &str, tag: u64) -> String {
    location.replacen("://", &format!("+{tag:016x}://"), 1)
}

fn register(runtime: &RuntimeEnv, location: &str, store: Arc<dyn ObjectStore>) -> Result<()> {
    runtime.register_object_store(parse_location(location)?.object_store().as_ref(), store);
    Ok(())
}

/// With any other registry, SQL reaches only the stores that the program has registered.
/// A registry cannot be downcast.
fn has_cloud_stores(runtime: &RuntimeEnv) -> bool {
    format!("{:?}", runtime.object_store_registry).starts_with("CloudStores ")
}

fn web_url(location: &str) -> Option<Url> {
    Url::parse(location).ok().filter(is_web)
}

fn any_is_signed(locations: &[String]) -> bool {
    locations.iter().filter_map(|location| web_url(location)).any(|url| url.query().is_some())
}

/// Registers a store of `files`, and returns a location for each.
pub fn register_given_files(runtime: &RuntimeEnv, files: Vec<GivenFile>) -> Result<Vec<String>> {
    static STORES: AtomicU64 = AtomicU64::new(0);
    let tag = STORES.fetch_add(1, Ordering::Relaxed);
    let root = tagged("given://files/", tag);
    let names = Vec::from_iter((0..files.len()).map(|at| format!("input-{at}")));
    let paths = names.iter().map(|name| Path::from(name.as_str()));
    let files = paths.zip(files.into_iter().map(GivenFile::into_fetch)).collect();
    register(runtime, &root, Arc::new(FixedFiles { tag, files }))?;
    Ok(names.iter().map(|name| format!("{root}{name}")).collect())
}

/// If the runtime has [`CloudStores`] and some of a table's `locations` are presigned URLs,
/// registers a store of them and returns locations in that, which hold no signature. Otherwise it
/// returns them as they are. [`HybridTable`](crate::HybridTable) does this itself.
pub fn register_signed_urls(runtime: &RuntimeEnv, locations: Vec<String>) -> Result<Vec<String>> {
    match any_is_signed(&locations) && has_cloud_stores(runtime) {
        true => register_urls(runtime, &*runtime.object_store_registry, &locations),
        false => Ok(locations),
    }
}

fn register_urls(
    runtime: &RuntimeEnv,
    stores: &dyn ObjectStoreRegistry,
    locations: &[String],
) -> Result<Vec<String>> {
    let (mut files, mut urls) = (HashMap::new(), HashMap::new());
    let (mut unsigned, mut fingerprints) = (Vec::new(), Vec::new());
    for location in locations {
        let Some(url) = web_url(location) else {
            return plan_err!("{} and a presigned URL are in different stores", redact(location));
        };
        // A location that ends in a slash would be taken for a folder.
        let ending = if url.path().ends_with('/') { "file" } else { "" };
        let (host, path) = (&url[Position::BeforeHost..Position::AfterPort], url.path());
        let shown = format!("{}://{host}{path}{ending}", url.scheme());
        let name = Path::from_url_path(format!("{path}{ending}"))?;
        if urls.insert(name.clone(), url.clone()).is_some_and(|earlier| earlier != url) {
            return plan_err!("{shown} is in one table twice, with different queries");
        }
        let (store, path) = (stores.get_store(&url)?, Path::from_url_path(path)?);
        fingerprints.push((store.to_string(), name.clone()));
        let fetch: Fetch = Box::new(move |request: GetOptions| {
            let (store, path) = (Arc::clone(&store), path.clone());
            async move { store.get_opts(&path, request).await }.boxed()
        });
        files.insert(name, fetch);
        unsigned.push(shown);
    }
    let tag = digest(fingerprints);
    let moved = Vec::from_iter(unsigned.iter().map(|location| tagged(location, tag)));
    register(runtime, &moved[0], Arc::new(FixedFiles { tag, files }))?;
    Ok(moved)
}

/// `command` without its storage options and signatures, and at locations in a store that has them.
pub(crate) fn with_own_store(
    runtime: &RuntimeEnv,
    command: &CreateExternalTable,
) -> Result<CreateExternalTable> {
    // DataFusion's planner files a key that has no dot under `format`.
    fn bare(key: &str) -> &str {
        key.strip_prefix("format.").unwrap_or(key)
    }
    let mut command = command.clone();
    if !has_cloud_stores(runtime) {
        return Ok(command);
    }
    let taken = command.options.extract_if(|key, _| is_known(bare(key)));
    let mut options = Vec::from_iter(taken.map(|(key, value)| (bare(&key).to_owned(), value)));
    options.sort_unstable();
    if any_is_signed(&command.locations) {
        command.definition = command.definition.as_deref().map(redact);
    }
    if options.is_empty() {
        command.locations = register_signed_urls(runtime, command.locations)?;
        return Ok(command);
    }
    let stores = CloudStores::try_new(options)?;
    if any_is_signed(&command.locations) {
        command.locations = register_urls(runtime, &stores, &command.locations)?;
        return Ok(command);
    }
    for location in &mut command.locations {
        let url = parse_location(location)?;
        if url.scheme() != "file" {
            let store = stores.get_store(url.get_url())?;
            *location = tagged(location, digest(store.to_string()));
            register(runtime, location, store)?;
        }
    }
    Ok(command)
}
