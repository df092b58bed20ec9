//! Opens the files of one scan.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::ParquetFileReaderFactory;
use datafusion::execution::runtime_env::RuntimeEnv;
use object_store::path::Path;
use parking_lot::Mutex;
use parquet::arrow::async_reader::AsyncFileReader;

use super::Query;
use super::row_groups::{Allowed, allowed_rows, surviving_units, units};
use super::unit::{ScanFile, Unit};
use crate::Result;
use crate::io::{MakeReader, Source, Store, StoredFile};
use crate::metadata::{FileMetadata, FooterOptions, MetadataCache};
use crate::task::spawn;

/// Files that are smaller than this together are not worth waiting a moment for help with.
const LARGE_FILES: u64 = 8 << 20;

/// A file's footer as it was when the scan was planned. It is an extension of the file.
#[derive(Debug)]
pub(crate) struct PlannedFooter(pub Arc<FileMetadata>);

/// Which rows a scan with a limit has to return.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Limit {
    /// The first so many.
    First(usize),
    /// Any so many.
    Any(usize),
}

/// A file that is being read. If the planner has cut it into byte ranges, they all share this, so
/// that it is opened once and its footer parsed once.
struct SharedFile {
    stored: StoredFile,
    source: Arc<Source>,
    metadata: tokio::sync::OnceCell<Arc<FileMetadata>>,
}

/// A caller's factory, and the file that it is asked for.
#[derive(Debug)]
struct CallersReaders(Arc<dyn ParquetFileReaderFactory>, PartitionedFile);

impl MakeReader for CallersReaders {
    fn reader(&self) -> Result<Box<dyn AsyncFileReader + Send>> {
        Ok(self.0.create_reader(
            0,
            self.1.clone(),
            self.1.metadata_size_hint,
            &Default::default(),
        )?)
    }
}

/// Opens files, and prunes them to units.
pub(crate) struct Opener {
    pub query: Arc<Query>,
    pub store: Store,
    pub limit: Option<Limit>,
    pub(super) is_large: bool,
    /// False for a scan of one file, whose row groups' statistics say all that the file's would.
    prunes_files: bool,
    runtime: Arc<RuntimeEnv>,
    cut_files: Mutex<HashMap<Path, Arc<SharedFile>>>,
}

impl Opener {
    /// For a scan of all of `files`.
    pub fn new<'a>(
        query: Query,
        runtime: Arc<RuntimeEnv>,
        store: Store,
        limit: Option<Limit>,
        files: impl Iterator<Item = &'a PartitionedFile>,
    ) -> Self {
        let files: Vec<_> = files.collect();
        let bytes = files.iter().map(|file| file.effective_size()).fold(0, u64::saturating_add);
        let prunes_files = files.iter().any(|file| file.path() != files[0].path());
        query.progress.expect_files(files.len());
        let (query, cut_files) = (Arc::new(query), Mutex::default());
        Self {
            query,
            store,
            limit,
            is_large: bytes >= LARGE_FILES,
            prunes_files,
            runtime,
            cut_files,
        }
    }

    /// A file's units, in the order to read them.
    pub async fn open(&self, file: PartitionedFile) -> Result<Vec<Unit>> {
        if self.prunes_files && !self.query.may_match(&file) {
            self.query.progress.note_opened(&[]);
            return Ok(Vec::new());
        }
        let (opened, allowed) = self.plan(&file).await?;
        units(&self.query, opened, allowed, self.limit).await
    }

    /// How many row groups a file has, and a unit for each that its statistics leave.
    pub async fn survey(&self, file: &PartitionedFile) -> Result<(usize, Vec<Unit>)> {
        let (opened, allowed) = self.plan(file).await?;
        let count = opened.metadata.num_row_groups();
        Ok((count, surviving_units(&self.query, opened, allowed, self.limit)?.0))
    }

    async fn plan(&self, file: &PartitionedFile) -> Result<(ScanFile, Allowed)> {
        let query = &self.query;
        let _timer = query.metrics.time_open.start();
        let open = self.open_file(file);
        let planned = file.extensions.get::<PlannedFooter>().map(|planned| &planned.0);
        let is_current = |planned: &&Arc<FileMetadata>| {
            open.stored
                .stamp
                .is_none_or(|now| planned.local_file.as_ref().is_some_and(|then| then.1 == now))
        };
        let metadata = match planned.filter(is_current) {
            Some(planned) => Arc::clone(planned),
            None => self.footer(&open).await?,
        };
        query.metrics.files_opened.add(file.range.as_ref().is_none_or(|at| at.start == 0).into());
        let allowed = allowed_rows(file, &metadata, query.settings().row_group_range_assignment)?;
        let plan = query.plan(&metadata, file.arrow_schema.as_ref(), &file.partition_values)?;
        Ok((ScanFile::new(Arc::clone(&open.source), metadata, plan), allowed))
    }

    fn open_file(&self, file: &PartitionedFile) -> Arc<SharedFile> {
        let open = || {
            let (stored, traffic) = (
                self.store.file(file.object_meta.clone()),
                Arc::clone(&self.query.metrics.traffic),
            );
            let source = match &self.query.spec.readers {
                Some(factory) => {
                    let readers = Box::new(CallersReaders(Arc::clone(factory), file.clone()));
                    Source::of_readers(
                        file.path().as_ref(),
                        file.object_meta.size,
                        readers,
                        traffic,
                    )
                }
                None => Source::new(stored.clone(), traffic),
            };
            Arc::new(SharedFile { stored, source: Arc::new(source), metadata: Default::default() })
        };
        if file.range.is_none() {
            return open();
        }
        let shared =
            Arc::clone(self.cut_files.lock().entry(file.path().clone()).or_insert_with(open));
        if shared.stored.meta == file.object_meta { shared } else { open() }
    }

    async fn footer(&self, file: &Arc<SharedFile>) -> Result<Arc<FileMetadata>> {
        let path = &file.stored.meta.location;
        let options = FooterOptions::of(&self.query.spec.parquet, &self.runtime, path).await?;
        if let Some(reader) = file.source.callers_reader()? {
            return FileMetadata::from_reader(path.as_ref(), reader, &options).await.map(Arc::new);
        }
        let cache = MetadataCache::new(self.runtime.cache_manager.get_file_metadata_cache());
        if let Some(known) =
            file.metadata.get().cloned().or_else(|| cache.get(&file.stored, &options))
        {
            return Ok(known);
        }
        if self.store.is_file_system() && Arc::strong_count(file) == 1 {
            return cache.load(&file.stored, &file.source, &options).await;
        }
        // As a task, so that other ranges of the file never wait for a partition that is not polled.
        let file = Arc::clone(file);
        spawn(async move {
            let load = || cache.load(&file.stored, &file.source, &options);
            file.metadata.get_or_try_init(load).await.cloned()
        })
        .await
    }
}
