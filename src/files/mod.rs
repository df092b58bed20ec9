//! From locations to a table's files, their partition values and one schema.
//! `docs/tables.md` states the rules.

mod choice;
mod deleted;
mod footers;
mod hive;
mod infer;
mod list;
mod location;
mod logged;
mod merge;

use std::sync::Arc;

pub(crate) use choice::Choice;
use datafusion::catalog::Session;
use datafusion::common::config::TableParquetOptions;
use datafusion::common::{Result, plan_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::runtime_env::RuntimeEnv;
pub use deleted::DeletedRows;
pub(crate) use hive::Partitions;
pub(crate) use infer::{Findings, Inferred, PartitionColumns, Unreadable};
pub(crate) use list::forget_listings;
pub use location::parse_location;
pub(crate) use merge::Conflict;
use tokio::sync::OnceCell;

use crate::io::{Store, StoredFile};

/// Finds the files at some locations of one store, and reads their footers.
pub(crate) struct Finder {
    pub locations: Vec<ListingTableUrl>,
    /// For each location, the file that it names, once the store has been asked.
    named: Vec<OnceCell<Option<StoredFile>>>,
    choice: Choice,
    store: Store,
    runtime: Arc<RuntimeEnv>,
    parquet: TableParquetOptions,
    /// DataFusion's `listing_table_ignore_subdirectory`.
    skips_subfolders: bool,
    /// The name of a folder whose partition value is null.
    null_name: String,
    threads: usize,
    /// How many requests a remote store is sent at once.
    requests: usize,
}

/// A file that a location stands for.
#[derive(Clone, Debug)]
pub(crate) struct Found {
    pub stored: StoredFile,
    /// Its location's position.
    location: usize,
    /// Whether only its contents can tell if it is Parquet.
    pub is_unsure: bool,
}

impl Finder {
    pub fn try_new(
        state: &dyn Session,
        locations: Vec<ListingTableUrl>,
        choice: Choice,
        parquet: TableParquetOptions,
    ) -> Result<Arc<Self>> {
        let Some(first) = locations.first() else {
            return plan_err!("a table needs at least one location");
        };
        let url = first.object_store();
        if let Some(other) = locations.iter().find(|other| other.object_store() != url) {
            return plan_err!("{first} and {other} are in different stores");
        }
        let (runtime, settings) =
            (Arc::clone(state.runtime_env()), &state.config_options().execution);
        Ok(Arc::new(Self {
            store: Store::at(&url, runtime.object_store(&url)?),
            named: vec![OnceCell::new(); locations.len()],
            locations,
            choice,
            runtime,
            parquet,
            skips_subfolders: settings.listing_table_ignore_subdirectory,
            null_name: settings.listing_table_hive_default_partition_name.clone(),
            threads: settings.target_partitions.max(1),
            requests: settings.meta_fetch_concurrency.get(),
        }))
    }
}
