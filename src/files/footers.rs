//! The footers of many files, read side by side.

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, stream};

use super::{Finder, Found};
use crate::Result;
use crate::io::{Locality, Source};
use crate::metadata::{FileMetadata, FooterOptions, MetadataCache};
use crate::task::spawn;

/// One task reads the footers of local files up to this count or this size together. The size keeps
/// large footers on tasks of their own, and few of them in memory.
const FILES_A_TASK: usize = 128;
const BYTES_A_TASK: u64 = 8 << 20;

/// A file's footer, or `None` if the file was [unsure](Found::is_unsure) and is of another kind.
type Footer = Result<Option<Arc<FileMetadata>>>;

impl Finder {
    /// Each of `files` with its footer, in order. Only a few are read ahead of the consumer.
    pub fn footers(self: &Arc<Self>, files: Vec<Found>) -> BoxStream<'static, (Found, Footer)> {
        let (each, at_once) = match self.store.locality {
            Locality::Local => {
                (FILES_A_TASK.min(files.len().div_ceil(self.threads)), 2 * self.threads)
            }
            Locality::Remote => (1, self.requests),
        };
        let (is_alone, mut files) = (files.len() == 1, files.into_iter().peekable());
        let batches = std::iter::from_fn(move || {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while let Some(file) = files.next_if(|_| batch.len() < each && bytes < BYTES_A_TASK) {
                bytes += file.stored.meta.size;
                batch.push(file);
            }
            (!batch.is_empty()).then_some(batch)
        });
        let finder = Arc::clone(self);
        let read = move |batch: Vec<Found>| {
            let (finder, first) = (Arc::clone(&finder), batch[0].clone());
            let read = async move {
                let mut read = Vec::with_capacity(batch.len());
                for file in batch {
                    let footer = finder.footer(&file).await;
                    read.push((file, footer));
                }
                Ok(read)
            };
            let read = if is_alone { read.boxed() } else { spawn(read) };
            read.map(|read| {
                stream::iter(read.unwrap_or_else(|cancelled| vec![(first, Err(cancelled))]))
            })
        };
        stream::iter(batches).map(read).buffered(at_once).flatten().boxed()
    }

    /// Those of `files` that are Parquet. Only the unsure ones are looked into.
    pub async fn only_parquet(self: &Arc<Self>, mut files: Vec<Found>) -> Result<Vec<Found>> {
        let unsure = files.iter().filter(|file| file.is_unsure).cloned().collect();
        let (mut footers, mut is_parquet) = (self.footers(unsure), Vec::new());
        while let Some((_, footer)) = footers.next().await {
            is_parquet.push(footer?.is_some());
        }
        let mut is_parquet = is_parquet.into_iter();
        files.retain(|file| !file.is_unsure || is_parquet.next() == Some(true));
        Ok(files)
    }

    async fn footer(&self, file: &Found) -> Footer {
        let options =
            FooterOptions::of(&self.parquet, &self.runtime, &file.stored.meta.location).await?;
        let cache = MetadataCache::new(self.runtime.cache_manager.get_file_metadata_cache());
        if let Some(known) = cache.get(&file.stored, &options) {
            return Ok(Some(known));
        }
        let source = Source::new(file.stored.clone(), Arc::default());
        match cache.load(&file.stored, &source, &options).await {
            // A file that starts as Parquet does is a damaged one, and not of another kind.
            Err(damage) if file.is_unsure => {
                match &source.read_one(0..source.size.min(4)).await?[..] {
                    b"PAR1" | b"PARE" => Err(damage),
                    _ => Ok(None),
                }
            }
            footer => footer.map(Some),
        }
    }
}
