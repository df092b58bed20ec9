//! Parquet as `ListingTable` sees it: schemas, statistics, and the plan node.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::config::TableParquetOptions;
use datafusion::common::{GetExt, Result, Statistics, plan_err};
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::datasource::file_format::parquet::{ParquetFormat, ParquetFormatFactory};
use datafusion::datasource::file_format::{FileFormat, FileFormatFactory, FileMeta};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, FileSource};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::cache::cache_manager::CachedFileMetadata;
use datafusion::execution::cache::{SchemaFingerprint, TableScopedPath};
use datafusion::physical_plan::ExecutionPlan;
use futures::{StreamExt, TryStreamExt};
use object_store::{ObjectMeta, ObjectStore};

use super::exec::Placement;
use super::location::is_in;
use super::source::HybridSource;
use super::{HybridScanExec, statistics};
use crate::Error;
use crate::io::{Source, Store};
use crate::metadata::{
    FileMetadata, MetadataCache, file_schema, first_leaves, merge_schemas, with_string_types,
};
use crate::scan::{footer_options, int96_options};
use crate::task::spawn;

/// The format of one table.
#[derive(Debug)]
pub(super) struct HybridFormat {
    pub options: TableParquetOptions,
    /// The table's locations. A file that one of them names is never taken for a marker.
    locations: Vec<ListingTableUrl>,
    store: OnceLock<Store>,
    /// False if the table's own adapter decides what a missing column holds.
    missing_is_null: bool,
    fingerprint: OnceLock<Arc<SchemaFingerprint>>,
}

impl HybridFormat {
    pub fn new(
        options: TableParquetOptions,
        locations: &[ListingTableUrl],
        missing_is_null: bool,
    ) -> Self {
        Self {
            options,
            locations: locations.to_vec(),
            store: OnceLock::new(),
            missing_is_null,
            fingerprint: OnceLock::new(),
        }
    }

    /// Whether a listed file is outside the table's globs, or is a marker: one that writers and
    /// file systems leave beside the data.
    fn is_stray(&self, state: &dyn Session, object: &ObjectMeta) -> bool {
        let (path, mut locations) = (&object.location, self.locations.iter());
        let name = path.filename().unwrap_or_default();
        let hidden = name.starts_with(['_', '.']) && !name.ends_with(".parquet");
        if hidden || name.starts_with("._") || name.ends_with(".crc") {
            return !locations.any(|location| location.prefix() == path);
        }
        self.locations.iter().any(|location| location.get_glob().is_some())
            && !locations.any(|location| is_in(state, location, path))
    }

    fn store(&self, store: &Arc<dyn ObjectStore>) -> &Store {
        self.store.get_or_init(|| Store::at(&self.locations[0].object_store(), Arc::clone(store)))
    }

    /// Reads a footer and works on it in a task of its own, so that many files use many cores.
    async fn with_footer<T: Send + 'static>(
        &self,
        state: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        object: &ObjectMeta,
        work: impl FnOnce(Arc<FileMetadata>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let options = footer_options(&self.options, state.runtime_env(), &object.location).await?;
        let file = self.store(store).file(object.clone());
        let source = Source::new(file.clone(), Arc::default());
        let cache = MetadataCache::new(state.runtime_env().cache_manager.get_file_metadata_cache());
        spawn(async move { work(cache.load(&file, &source, &options).await?) }).await
    }

    fn is_encrypted(&self) -> bool {
        self.options.crypto.file_decryption.is_some() || self.options.crypto.factory_id.is_some()
    }
}

/// Reads as dictionaries the string and binary columns that have one in some row group.
fn with_dictionaries(metadata: &FileMetadata, fields: &Fields) -> Fields {
    let promote = |(field, leaf): (&Arc<Field>, usize)| {
        let is_bytes = matches!(
            field.data_type(),
            DataType::Utf8 | DataType::LargeUtf8 | DataType::Binary | DataType::LargeBinary
        );
        let mut groups = 0..metadata.num_row_groups();
        match is_bytes
            && groups.any(|group| metadata.chunk(group, leaf).dictionary_page_offset().is_some())
        {
            true => Field::clone(field).with_data_type(DataType::Dictionary(
                DataType::Int32.into(),
                field.data_type().clone().into(),
            )),
            false => Field::clone(field),
        }
    };
    fields.iter().zip(first_leaves(fields)).map(promote).collect()
}

#[async_trait]
impl FileFormat for HybridFormat {
    fn get_ext(&self) -> String {
        ParquetFormat::new().get_ext()
    }

    fn get_ext_with_compression(&self, compression: &FileCompressionType) -> Result<String> {
        ParquetFormat::new().get_ext_with_compression(compression)
    }

    fn compression_type(&self) -> Option<FileCompressionType> {
        None
    }

    async fn infer_schema(
        &self,
        state: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        objects: &[ObjectMeta],
    ) -> Result<SchemaRef> {
        let settings = &self.options.global;
        let mut files: Vec<_> =
            objects.iter().filter(|object| !self.is_stray(state, object)).cloned().collect();
        files.sort_unstable_by(|a, b| a.location.cmp(&b.location));
        let read = |object: ObjectMeta| async move {
            let (int96, dictionaries) =
                (int96_options(settings), settings.enable_rle_to_dictionary);
            let work = move |metadata: Arc<FileMetadata>| {
                let schema = file_schema(&metadata, None, &int96)?;
                let mut names = HashSet::new();
                if let Some(field) =
                    schema.fields().iter().find(|field| !names.insert(field.name()))
                {
                    return Err(Error::file(
                        metadata.name(),
                        format!("two columns are named {}", field.name()),
                    ));
                }
                let fields = if dictionaries {
                    with_dictionaries(&metadata, schema.fields())
                } else {
                    schema.fields().clone()
                };
                Ok((
                    metadata.name().to_owned(),
                    Schema::new_with_metadata(fields, schema.metadata().clone()),
                ))
            };
            self.with_footer(state, store, &object, work).await
        };
        let concurrency = state.config_options().execution.meta_fetch_concurrency.get();
        let mut schemas = futures::stream::iter(files).map(read).boxed().buffered(concurrency);
        let Some((_, mut merged)) = schemas.try_next().await? else {
            return plan_err!(
                "no Parquet data at {}: every file there is empty or a marker",
                self.locations[0]
            );
        };
        while let Some((name, schema)) = schemas.try_next().await? {
            merged.fields = merge_schemas(&merged.fields, schema.fields())
                .map_err(|cause| Error::file(&name, cause))?;
        }
        if settings.skip_metadata {
            let bare = merged.fields.iter().map(|field| {
                let kept =
                    field.metadata().iter().filter(|(key, _)| key.starts_with("ARROW:extension:"));
                Field::clone(field).with_metadata(HashMap::from_iter(
                    kept.map(|(key, value)| (key.clone(), value.clone())),
                ))
            });
            merged = Schema::new(bare.collect::<Fields>());
        }
        Ok(Arc::new(with_string_types(merged, settings)))
    }

    async fn infer_stats(
        &self,
        state: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        schema: SchemaRef,
        object: &ObjectMeta,
    ) -> Result<Statistics> {
        Ok(self.infer_stats_and_ordering(state, store, schema, object).await?.statistics)
    }

    /// `ListingTable` would cache these by size and time alone, which misses an overwrite.
    async fn infer_stats_and_ordering(
        &self,
        state: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        schema: SchemaRef,
        object: &ObjectMeta,
    ) -> Result<FileMeta> {
        if self.is_stray(state, object) {
            let no_rows = datafusion::common::stats::Precision::Exact(0);
            return Ok(FileMeta::new(Statistics::new_unknown(&schema).with_num_rows(no_rows)));
        }
        let cache = state.runtime_env().cache_manager.get_file_statistic_cache();
        let cache = cache.filter(|_| !self.is_encrypted() && self.missing_is_null);
        let entry = self.store(store).file(object.clone()).cache_entry();
        let cache = cache.filter(|_| entry.is_some());
        let (path, version) = entry.unwrap_or_else(|| (object.location.clone(), object.clone()));
        let key = TableScopedPath { table: None, path };
        let fingerprint =
            self.fingerprint.get_or_init(|| Arc::new(SchemaFingerprint::from_schema(&schema)));
        let known = cache.as_ref().and_then(|cache| cache.get(&key));
        let known = match known
            .filter(|known| known.meta == version && known.is_valid_for(&version, fingerprint))
        {
            Some(known) => known,
            None => {
                let (int96, missing_is_null) =
                    (int96_options(&self.options.global), self.missing_is_null);
                let describe = move |metadata: Arc<FileMetadata>| {
                    statistics::describe(&metadata, &schema, &int96, missing_is_null)
                };
                let (statistics, ordering) =
                    self.with_footer(state, store, object, describe).await?;
                let entry = CachedFileMetadata::new(
                    version,
                    Arc::clone(fingerprint),
                    Arc::new(statistics),
                    ordering,
                );
                cache.inspect(|cache| drop(cache.put(&key, entry.clone())));
                entry
            }
        };
        Ok(FileMeta::new(Arc::unwrap_or_clone(known.statistics)).with_ordering(known.ordering))
    }

    async fn create_physical_plan(
        &self,
        state: &dyn Session,
        mut config: FileScanConfig,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        for group in &mut config.file_groups {
            if group.iter().any(|file| self.is_stray(state, &file.object_meta)) {
                *group = FileGroup::new(
                    group
                        .iter()
                        .filter(|file| !self.is_stray(state, &file.object_meta))
                        .cloned()
                        .collect(),
                );
            }
        }
        Ok(Arc::new(HybridScanExec::new(config, Placement::OneProcess)))
    }

    fn file_source(&self, table: TableSchema) -> Arc<dyn FileSource> {
        Arc::new(HybridSource::new(table, self.options.clone()))
    }
}

/// Makes the format for one `CREATE EXTERNAL TABLE` of these locations.
#[derive(Debug)]
pub(super) struct HybridFormatFactory(pub Vec<ListingTableUrl>);

impl GetExt for HybridFormatFactory {
    fn get_ext(&self) -> String {
        ParquetFormatFactory::new().get_ext()
    }
}

impl FileFormatFactory for HybridFormatFactory {
    fn create(
        &self,
        state: &dyn Session,
        options: &HashMap<String, String>,
    ) -> Result<Arc<dyn FileFormat>> {
        let stock = ParquetFormatFactory::new().create(state, options)?;
        let options = stock.downcast_ref::<ParquetFormat>().map(ParquetFormat::options);
        Ok(Arc::new(HybridFormat::new(options.cloned().unwrap_or_default(), &self.0, true)))
    }

    fn default(&self) -> Arc<dyn FileFormat> {
        Arc::new(HybridFormat::new(TableParquetOptions::default(), &self.0, true))
    }
}
