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
use super::logged::LoggedTables;
use super::{Choice, Finder, Found, Partitions};
use crate::io::{Depth, Listing, StoredFile};
use crate::task::spawn;
use crate::{Error, Result};

/// Local folders that one task lists. Fewer would not repay its start.
const FOLDERS_A_TASK: usize = 32;
/// If a filter leaves most of a level's remote folders, and they would take more rounds of requests
/// than this, it is quicker to list all their files at once.
const ROUNDS_A_LEVEL: usize = 8;

/// What the listings of a store's unnamed tables are filed under in DataFusion's cache.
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

    /// The file that a location names, if it names one.
    pub(super) async fn named_file(&self, index: usize) -> Result<Option<StoredFile>> {
        let location = &self.locations[index];
        if location.is_collection() {
            return Ok(None);
        }
        self.named[index].get_or_try_init(|| self.store.head(location.prefix())).await.cloned()
    }

    async fn list_location(
        self: &Arc<Self>,
        index: usize,
        partitions: &Partitions,
    ) -> Result<Vec<Found>> {
        let location = &self.locations[index];
        if let Some(stored) = self.named_file(index).await? {
            let is_passed_over = stored.meta.size == 0 && matches!(self.choice, Choice::Stock(_));
            return Ok(Vec::from_iter((!is_passed_over).then_some(Found {
                stored,
                location: index,
                is_unsure: false,
            })));
        }
        let mut logged = LoggedTables::default();
        let files = match self.cached_listing(location, partitions).await? {
            Some(files) => files,
            None => self.walk(location, partitions, &mut logged).await?,
        };
        files.iter().for_each(|file| logged.note(&file.meta.location));
        // An empty file in a folder is a writer's leftover.
        let choose = |stored: StoredFile| {
            let kind = self.kind(location, &stored.meta.location);
            let is_chosen = kind != Kind::Other && stored.meta.size > 0;
            is_chosen.then_some(Found { stored, location: index, is_unsure: kind == Kind::Unsure })
        };
        let mut found = Vec::from_iter(files.into_iter().filter_map(choose));
        if location.get_glob().is_none() {
            logged.refuse(&found)?;
        }
        found.sort_unstable_by(|a, b| a.stored.meta.location.cmp(&b.stored.meta.location));
        Ok(found)
    }

    /// DataFusion's listing cache never expires unless the user gives it a time to live. Without one
    /// it would hide new and overwritten files, so it is not used.
    async fn cached_listing(
        &self,
        location: &ListingTableUrl,
        partitions: &Partitions,
    ) -> Result<Option<Vec<StoredFile>>> {
        let caches = &self.runtime.cache_manager;
        let Some(cache) = caches.get_list_files_cache_ttl().and(caches.get_list_files_cache())
        else {
            return Ok(None);
        };
        // DataFusion drops what is under a table's name when that is written to or dropped.
        let table = location
            .get_table_ref()
            .clone()
            .unwrap_or_else(|| cache_name(&location.object_store()));
        let key = TableScopedPath { table: Some(table), path: location.prefix().clone() };
        let listing = match cache.get(&key) {
            Some(listing) => listing,
            None if partitions.may_prune_below(location, location.prefix()) => return Ok(None),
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
        &self,
        location: &ListingTableUrl,
        partitions: &Partitions,
        logged: &mut LoggedTables,
    ) -> Result<Vec<StoredFile>> {
        let (mut files, mut level) = (Vec::new(), vec![location.prefix().clone()]);
        while !level.is_empty() {
            let depth = |folder: &Path| match partitions.may_prune_below(location, folder) {
                true => Depth::OneLevel,
                false => Depth::Any,
            };
            let mut listing = self.list_level(&level, depth).await?;
            listing.folders.iter().for_each(|folder| logged.note(folder));
            let aliases = HashSet::<_>::from_iter(
                listing.links.iter().filter(|link| self.is_alias(location, link)),
            );
            listing
                .folders
                .retain(|folder| self.enters(location, folder) && !aliases.contains(folder));
            let before = listing.folders.len();
            partitions.prune_folders(location, &mut listing.folders);
            let is_crowded =
                listing.folders.len() > (ROUNDS_A_LEVEL * self.requests).max(before / 2);
            if is_crowded && !self.store.is_file_system() {
                listing = self.list_level(&level, |_| Depth::Any).await?;
            }
            files.append(&mut listing.files);
            level = listing.folders;
        }
        Ok(files)
    }

    async fn list_level(&self, level: &[Path], depth: impl Fn(&Path) -> Depth) -> Result<Listing> {
        let (each, at_once) = match self.store.is_file_system() {
            true => (FOLDERS_A_TASK, self.threads),
            false => (1, self.requests),
        };
        let with_depth = |folder: &Path| (folder.clone(), depth(folder));
        let tasks = Vec::from_iter(
            level.chunks(each).map(|folders| Vec::from_iter(folders.iter().map(with_depth))),
        );
        let is_one_task = tasks.len() == 1;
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
        let (mut listings, mut all) =
            (stream::iter(tasks).map(run).buffer_unordered(at_once), Listing::default());
        while let Some(Listing { files, folders, links }) = listings.try_next().await? {
            all.files.extend(files);
            all.folders.extend(folders);
            all.links.extend(links);
        }
        Ok(all)
    }
}
