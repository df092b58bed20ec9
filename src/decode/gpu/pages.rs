//! The pages that a pass can read on the device: those that it has loaded, each of them once, and
//! those that it has found in the cache.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::cache::Resident;
use super::index::{Home, NewPage, index};
use super::queue::Queue;
use super::stage::copy::Copies;
use super::stage::{DeviceColumn, Extent};
use crate::decode::{Chunk, Fault, FileId, Origin, Page};
use crate::{Error, Result};

/// How much of a chunk the kernels will read.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reads {
    /// Its data pages alone: the host deals with its dictionary, if it has one.
    DataPages,
    DictionaryToo,
}

impl Reads {
    /// [`DictionaryToo`](Self::DictionaryToo) if that is `needed`.
    pub fn dictionary_if(needed: bool) -> Self {
        if needed { Self::DictionaryToo } else { Self::DataPages }
    }
}

/// A pass's pages.
#[derive(Default)]
pub struct LoadedPages {
    /// The address of each page's `DevicePage`, by file and offset.
    addresses: HashMap<Arc<FileId>, HashMap<u64, u64>>,
    /// By the label that the kernels report a page under.
    origins: HashMap<u32, Origin>,
    /// Chunks to load along with those of the next call.
    early: Vec<(Chunk, Reads)>,
}

/// The chunk's place in the cache, if it came from there.
fn resident<'a>(queue: &Queue, chunk: &'a Chunk) -> Result<Option<&'a Resident>> {
    let own = |resident: &'a Arc<dyn std::any::Any + Send + Sync>| {
        (resident.downcast_ref::<Resident>())
            .filter(|resident| resident.ordinal == queue.gpu.context.ordinal)
            .ok_or_else(|| Error::Device("a chunk is in another device's cache".into()))
    };
    chunk.resident.as_ref().map(own).transpose()
}

/// Refuses a chunk that the kernels cannot read.
pub fn ensure_covered(chunk: &Chunk) -> Result<()> {
    match chunk.pages.is_empty() || !chunk.is_covered() {
        true => Err(chunk.origin.error("the kernels were given pages that they do not cover")),
        false => Ok(()),
    }
}

/// The rows that a flat chunk's page holds, for the kernels. `address` is its `DevicePage`'s.
pub fn flat_extent(page: &Page, address: u64) -> Extent {
    let end = page.rows.end.min(page.rows.start.saturating_add(page.header.values));
    Extent { page: address, first: page.rows.start, end }
}

impl LoadedPages {
    /// Forgets every page. After a call that failed, some may be half indexed.
    pub fn forget(&mut self) {
        self.addresses.clear();
    }

    /// Says whose faults the kernels report under `label`.
    pub fn name(&mut self, label: u32, origin: &Origin) {
        self.origins.entry(label).or_insert_with(|| origin.clone());
    }

    /// The error for a kernel's report.
    pub fn error(&self, label: u32, fault: Fault) -> Error {
        match self.origins.get(&label) {
            Some(origin) => origin.error(fault),
            None => {
                Error::Device(format!("a kernel reported on page {label}, which does not exist"))
            }
        }
    }

    /// Has the next [`load`](Self::load) take this chunk too.
    pub fn load_early(&mut self, chunk: Chunk, reads: Reads) {
        self.early.push((chunk, reads));
    }

    /// Queues all that makes `chunks` readable.
    pub fn load(&mut self, queue: &mut Queue, chunks: &[(&Chunk, Reads)]) -> Result<()> {
        let early = std::mem::take(&mut self.early);
        let early = early.iter().map(|(chunk, reads)| (chunk, *reads));
        let mut new = Vec::new();
        for (chunk, reads) in chunks.iter().copied().chain(early) {
            ensure_covered(chunk)?;
            let first_uses = chunk.pages.iter().filter(|page| page.first_use()).count();
            queue.counters.gpu_pages.fetch_add(first_uses as u64, Relaxed);
            if let Some(resident) = resident(queue, chunk)? {
                self.name(resident.label, &chunk.origin);
                continue;
            }
            let label = self.origins.len() as u32;
            self.name(label, &chunk.origin);
            let known = self.addresses.entry(chunk.origin.file.clone()).or_default();
            let dictionary = chunk.dictionary.as_ref().filter(|_| reads == Reads::DictionaryToo);
            for page in dictionary.into_iter().chain(&chunk.pages) {
                known.entry(page.offset).or_insert_with(|| {
                    new.push(NewPage { chunk, page, label, home: Home::Pass });
                    0
                });
            }
        }
        let places: Vec<_> = new.iter().map(|new| (new.chunk, new.page.offset)).collect();
        let addresses = index(queue, new, &mut Copies::default())?;
        let placed: Vec<_> = places.into_iter().zip(addresses).collect();
        for own in placed.chunk_by(|(a, _), (b, _)| std::ptr::eq(a.0, b.0)) {
            let known = self.addresses.entry(own[0].0.0.origin.file.clone()).or_default();
            known.extend(own.iter().map(|&((_, offset), address)| (offset, address)));
        }
        Ok(())
    }

    /// Finds the address of a page's `DevicePage`, or zero if it has not been loaded.
    fn finder<'a>(&'a self, queue: &Queue, chunk: &'a Chunk) -> Result<impl Fn(&Page) -> u64 + 'a> {
        let resident = resident(queue, chunk)?;
        let loaded = resident.is_none().then(|| self.addresses.get(&chunk.origin.file)).flatten();
        Ok(move |page: &Page| {
            let known = resident.map(|resident| &resident.addresses).or(loaded);
            known.and_then(|known| known.get(&page.offset)).copied().unwrap_or(0)
        })
    }

    /// Each data page of a loaded list column, with the rows that it has a share in.
    pub fn list_rows(&self, queue: &Queue, chunk: &Chunk) -> Result<Vec<Extent>> {
        let address = self.finder(queue, chunk)?;
        let extent = |page: &Arc<Page>| Extent {
            page: address(page),
            first: page.rows.start,
            end: page.rows.end,
        };
        Ok(chunk.pages.iter().map(extent).collect())
    }

    /// Describes a loaded chunk to the kernels.
    pub fn column(&self, queue: &mut Queue, chunk: &Chunk) -> Result<DeviceColumn> {
        let address = self.finder(queue, chunk)?;
        let (extents, extent_count) = match resident(queue, chunk)? {
            _ if chunk.column.list.is_some() => {
                (queue.put(&level_extents(chunk, &address)?)?, chunk.pages.len())
            }
            Some(resident) => resident.extents,
            None => {
                let extents = chunk.pages.iter().map(|page| flat_extent(page, address(page)));
                (queue.put(&extents.collect::<Vec<_>>())?, chunk.pages.len())
            }
        };
        let dictionary = chunk.dictionary.as_deref();
        Ok(DeviceColumn {
            extents,
            extent_count: extent_count as u32,
            dictionary: dictionary.map_or(0, address),
            entries: dictionary.map_or(0, |page| page.header.values),
            ..DeviceColumn::converting(&chunk.column)
        })
    }
}

/// The pages of a list column, with their levels numbered across all of them.
fn level_extents(chunk: &Chunk, address: impl Fn(&Page) -> u64) -> Result<Vec<Extent>> {
    let mut levels = 0u32;
    let extent = |page: &Arc<Page>| {
        let end = levels.checked_add(page.header.values).filter(|&end| end <= i32::MAX as u32);
        let end = end.ok_or_else(|| Error::Device("a pass has 2^31 list elements".into()))?;
        Ok(Extent { page: address(page), first: std::mem::replace(&mut levels, end), end })
    };
    chunk.pages.iter().map(extent).collect()
}
