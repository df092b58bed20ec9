//! The files that some locations stand for, in the order that they are read.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::catalog::TableProvider;
use datafusion::common::{Result, plan_err};
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{ListingOptions, ListingTableUrl, PartitionedFile};
use datafusion::datasource::physical_plan::wrap_partition_type_in_dict;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::SessionState;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::Expr;
use datafusion::prelude::ParquetReadOptions;
use datafusion_hybrid_scan::object_store::path::Path;
use datafusion_hybrid_scan::{HybridScanExec, HybridTable, parse_location, redact};
use futures::{StreamExt, stream};

use crate::error::message;

/// A table's files, as they were when it was listed.
#[derive(Clone)]
pub struct Listing {
    pub store: ObjectStoreUrl,
    pub schema: TableSchema,
    pub files: Vec<PartitionedFile>,
}

/// A table, and what was left out of it.
pub struct Table {
    pub provider: HybridTable,
    urls: Vec<ListingTableUrl>,
    unreadable: HashSet<Path>,
    /// Each location that could not be read, and why.
    pub skipped: Vec<(String, String)>,
}

impl Table {
    pub async fn open(state: &SessionState, locations: &[String]) -> Result<Self> {
        Self::with_options(state, locations, ParquetReadOptions::default()).await
    }

    async fn with_options(
        state: &SessionState,
        locations: &[String],
        options: ParquetReadOptions<'_>,
    ) -> Result<Self> {
        let keeps_pandas_metadata = options.skip_metadata(false);
        Ok(Self {
            provider: HybridTable::try_new(state, locations, keeps_pandas_metadata).await?,
            urls: locations.iter().map(|text| parse_location(text)).collect::<Result<_>>()?,
            unreadable: HashSet::new(),
            skipped: Vec::new(),
        })
    }

    /// Leaves out locations with no file, and files whose footer cannot be read.
    pub async fn open_readable(state: &SessionState, locations: &[String]) -> Result<Self> {
        let (mut found, mut files, mut skipped) = (Vec::new(), Vec::new(), Vec::new());
        let concurrency = state.config_options().execution.meta_fetch_concurrency.get();
        let list = |location: String| async move {
            // With a schema given, no footer is read.
            let (no_columns, locations) = (Schema::empty(), [location]);
            let options = ParquetReadOptions::default().schema(&no_columns);
            let listing = async {
                Self::with_options(state, &locations, options).await?.list(state, &[]).await
            };
            let listing = listing.await;
            let [location] = locations;
            (location, listing)
        };
        let mut listings = stream::iter(locations.to_vec()).map(list).buffered(concurrency);
        while let Some((location, listing)) = listings.next().await {
            match listing {
                Ok(listing) if listing.files.is_empty() => {
                    skipped.push((redact(&location), "missing or empty".into()));
                }
                Ok(Listing { store, files: listed, .. }) => {
                    let paths = listed.into_iter().map(|file| file.object_meta.location);
                    files.extend(paths.map(|path| (location_of(&store, &path), path)));
                    found.push(location);
                }
                Err(error) => skipped.push((redact(&location), message(&error))),
            }
        }

        let check = |(location, path): (String, Path)| async move {
            let table = HybridTable::try_new(state, [location.clone()], Default::default()).await;
            (location, path, table.err())
        };
        let (mut readable, mut unreadable) = (Vec::new(), HashSet::new());
        let mut checks = stream::iter(files).map(check).buffered(concurrency);
        while let Some((location, path, error)) = checks.next().await {
            match error {
                Some(error) => {
                    skipped.push((redact(&location), message(&error)));
                    unreadable.insert(path);
                }
                None => readable.push(location),
            }
        }
        if let ([], Some((location, cause))) = (&readable[..], skipped.first()) {
            return plan_err!("no Parquet file can be read; the first is {location}: {cause}");
        }

        let schema = Self::open(state, &readable).await?.provider.schema();
        let names = ListingOptions::new(Arc::new(ParquetFormat::new()))
            .with_file_extension(".parquet")
            .infer_partitions(state, &parse_location(&found[0])?)
            .await?;
        let column = |name| (name, wrap_partition_type_in_dict(DataType::Utf8));
        let options = ParquetReadOptions::default()
            .schema(&schema)
            .table_partition_cols(names.into_iter().map(column).collect());
        Ok(Self { unreadable, skipped, ..Self::with_options(state, &found, options).await? })
    }

    /// The files in the Hive partitions that `filters` allow, by location and then by path.
    pub async fn list(&self, state: &SessionState, filters: &[Expr]) -> Result<Listing> {
        let plan = self.provider.scan(state, None, filters, None).await?;
        let store = self.urls[0].object_store();
        let Some(config) = plan.downcast_ref::<HybridScanExec>().map(HybridScanExec::config) else {
            return Ok(Listing { store, schema: self.provider.schema().into(), files: Vec::new() });
        };
        let ranks: HashMap<_, _> = (self.urls.iter().enumerate().rev())
            .map(|(rank, url)| (url.prefix().as_ref(), rank))
            .collect();
        let files = config.file_groups.iter().flat_map(|group| group.iter());
        let mut files: Vec<_> =
            files.filter(|file| !self.unreadable.contains(file.path())).cloned().collect();
        files.sort_by_cached_key(|file| {
            let path = file.path().as_ref();
            let prefixes = path.match_indices('/').map(|(end, _)| &path[..end]).chain(["", path]);
            (prefixes.filter_map(|prefix| ranks.get(prefix).copied()).min(), file.path().clone())
        });
        Ok(Listing { store, schema: config.file_source.table_schema().clone(), files })
    }
}

/// The text that [`parse_location`] takes for exactly this file.
fn location_of(store: &ObjectStoreUrl, path: &Path) -> String {
    if store.as_str().starts_with("file:") {
        return format!("/{path}");
    }
    let escape = |byte: u8| match byte {
        b'/' | b'.' | b'-' | b'_' | b'=' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    format!("{store}{}", path.as_ref().bytes().map(escape).collect::<String>())
}

/// A table schema whose last `partition_columns` fields come from paths.
pub fn split_schema(schema: &Schema, partition_columns: usize) -> TableSchema {
    let stored = schema.fields().len().saturating_sub(partition_columns);
    let (stored, partitions): (&[Arc<Field>], _) = schema.fields().split_at(stored);
    let stored = Schema::new_with_metadata(stored.to_vec(), schema.metadata().clone());
    TableSchema::builder(Arc::new(stored)).with_table_partition_cols(partitions.to_vec()).build()
}
