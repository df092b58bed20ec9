//! Walking the folders of a location, without entering the partitions that a filter rules out.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::TableReference;
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::cache::TableScopedPath;
use datafusion::execution::cache::cache_manager::CachedFileList;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;

use super::choice::Kind;
use super::{Finder, Found, Partitions};
use crate::io::{Depth, Listing, StoredFile};
use crate::task::spawn;
use crate::{Error, Result};

/// Local folders that one task lists. Fewer would not repay its start.
const FOLDERS_A_TASK: usize = 32;
/// Up to this many rounds of requests, listing a level of remote folders one by one is worth the
/// chance of ruling out some of the next.
const ROUNDS_A_LEVEL: usize = 8;

/// What our listings of a store are filed under in DataFusion's cache.
fn cache_name(store: &ObjectStoreUrl) -> TableReference {
    TableReference::partial("hybrid_scan", store.as_str())
}

/// Drops the cached listings of a store that is about to be written to.
pub(crate) fn forget_listings(runtime: &RuntimeEnv, store: &ObjectStoreUrl) -> Result<()> {
    let cache = runtime.cache_manager.get_list_files_cache();
    Ok(cache.map_or(Ok(()), |cache| cache.drop_table_entries(&cache_name(store)))?)
}

impl Finder {
    /// The files in the `partitions` that its filter leaves, by location and then by path. Each
    /// comes once. Some may be [unsure](Found::is_unsure).
    pub async fn list(self: &Arc<Self>, partitions: &Partitions) -> Result<Vec<Found>> {
        let all = self.list_each(partitions).await.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(self.without_repeats(all))
    }

    pub(super) fn without_repeats(&self, by_location: Vec<Vec<Found>>) -> Vec<Found> {
        let (mut all, mut seen) =
            (Vec::from_iter(by_location.into_iter().flatten()), HashSet::new());
        if self.locations.len() > 1 {
            all.retain(|file| seen.insert(file.stored.meta.location.clone()));
        }
        all
    }

    /// The same for each location apart.
    pub(super) async fn list_each(
        self: &Arc<Self>,
        partitions: &Partitions,
    ) -> Vec<Result<Vec<Found>>> {
        let each = (0..self.locations.len()).map(|index| self.list_location(index, partitions));
        stream::iter(Vec::from_iter(each)).buffered(self.requests).collect().await
    }

    async fn list_location(
        self: &Arc<Self>,
        index: usize,
        partitions: &Partitions,
    ) -> Result<Vec<Found>> {
        let location = &self.locations[index];
        if !location.is_collection()
            && let Some(stored) = self.store.head(location.prefix()).await?
        {
            return Ok(vec![Found { stored, location: index, is_unsure: false }]);
        }
        let files = match self.cached_listing(location).await? {
            Some(files) => files,
            None => self.walk(location, partitions).await?,
        };
        // An empty file in a folder is a writer's leftover.
        let choose = |stored: StoredFile| {
            let kind = self.kind(location, &stored.meta.location);
            let is_chosen = kind != Kind::Other && stored.meta.size > 0;
            is_chosen.then_some(Found { stored, location: index, is_unsure: kind == Kind::Unsure })
        };
        let mut found = Vec::from_iter(files.into_iter().filter_map(choose));
        found.sort_unstable_by(|a, b| a.stored.meta.location.cmp(&b.stored.meta.location));
        Ok(found)
    }

    /// DataFusion's listing cache never expires unless the user gives it a time to live. Without one
    /// it would hide new and overwritten files, so it is not used.
    async fn cached_listing(&self, location: &ListingTableUrl) -> Result<Option<Vec<StoredFile>>> {
        let caches = &self.runtime.cache_manager;
        let Some(cache) = caches.get_list_files_cache_ttl().and(caches.get_list_files_cache())
        else {
            return Ok(None);
        };
        let (table, path) = (Some(cache_name(&location.object_store())), location.prefix().clone());
        let key = TableScopedPath { table, path };
        let listing = match cache.get(&key) {
            Some(listing) => listing,
            None => {
                let all = self.store.inner.list(Some(&key.path)).try_collect().await;
                let listing = CachedFileList::new(
                    all.map_err(|error| Error::store(key.path.as_ref(), error))?,
                );
                cache.put(&key, listing.clone());
                listing
            }
        };
        Ok(Some(listing.files.iter().map(|meta| self.store.file(meta.clone())).collect()))
    }

    /// Goes down a level at a time.
    async fn walk(
        self: &Arc<Self>,
        location: &ListingTableUrl,
        partitions: &Partitions,
    ) -> Result<Vec<StoredFile>> {
        let (mut files, mut level) = (Vec::new(), vec![location.prefix().clone()]);
        let (each, at_once) = match self.store.is_file_system() {
            true => (FOLDERS_A_TASK, self.threads),
            false => (1, self.requests),
        };
        while !level.is_empty() {
            let is_narrow = level.len() <= ROUNDS_A_LEVEL * self.requests;
            let with_depth = |folder: &Path| {
                let may_prune = is_narrow && partitions.may_prune_below(location, folder);
                (folder.clone(), if may_prune { Depth::OneLevel } else { Depth::Any })
            };
            let is_one_task = level.len() <= each;
            let tasks =
                level.chunks(each).map(|folders| Vec::from_iter(folders.iter().map(with_depth)));
            let run = |folders: Vec<(Path, Depth)>| {
                let store = self.store.clone();
                let list = async move {
                    let mut listing = Listing::default();
                    for (folder, depth) in folders {
                        store.list(&folder, depth, &mut listing).await?;
                    }
                    Ok(listing)
                };
                if is_one_task { Box::pin(list) } else { spawn(list) }
            };
            let listings = stream::iter(Vec::from_iter(tasks)).map(run).buffer_unordered(at_once);
            level = Vec::new();
            for listing in listings.try_collect::<Vec<_>>().await? {
                files.extend(listing.files);
                level.extend(
                    listing.folders.into_iter().filter(|folder| self.enters(location, folder)),
                );
            }
            partitions.prune_folders(location, &mut level);
        }
        Ok(files)
    }
}
