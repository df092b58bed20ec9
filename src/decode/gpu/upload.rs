//! Gets stored pages onto the device, in few copies.

use std::any::Any;
use std::sync::Arc;

use bytes::Bytes;

use super::cache::{Key, Resident};
use super::codec;
use super::memory::Lifetime;
use super::pinned::{Pinned, is_pinned};
use super::queue::Queue;
use crate::decode::{Chunk, Codec, Page, snappy};
use crate::{Error, Result};

/// A copy costs the driver about as much as staging this many bytes costs the host.
const SHORTEST_DIRECT: usize = 32 << 10;
/// Bounds a staging buffer, and how much of the cache one page can keep alive.
const LONGEST_COPY: usize = 8 << 20;

/// Where a page's body is on the device.
#[derive(Clone, Copy, Default)]
pub struct Stored {
    /// A V2 page's levels.
    pub levels: u64,
    /// The rest.
    pub payload: u64,
    /// Bytes of the payload.
    pub len: u32,
    /// What it has yet to be decompressed with.
    pub codec: Option<Codec>,
}

/// A page that is to go up.
struct Source<'a> {
    /// Its position among the pages asked for.
    index: usize,
    page: &'a Page,
    /// As it will be on the device.
    payload: Bytes,
    codec: Option<Codec>,
    /// Whether `payload` is part of the page as it was read, in pinned memory.
    is_pinned: bool,
    key: Option<Key>,
}

impl Source<'_> {
    fn is_followed_by(&self, next: &Self) -> bool {
        let touches = self.page.raw.as_ptr_range().end == next.page.raw.as_ptr();
        self.is_pinned && next.is_pinned && touches && self.key.is_some() == next.key.is_some()
    }

    /// Bytes that go up. A direct copy takes the headers along, to be one copy.
    fn len(&self, is_direct: bool) -> usize {
        if is_direct { self.page.raw.len() } else { self.page.levels().len() + self.payload.len() }
    }

    fn stored_at(&self, address: u64, is_direct: bool) -> Stored {
        let offset = |part: &[u8]| (part.as_ptr().addr() - self.page.raw.as_ptr().addr()) as u64;
        let levels = self.page.levels();
        let (levels, payload) = match is_direct {
            true if self.payload.is_empty() => (offset(levels), 0),
            true => (offset(levels), offset(&self.payload)),
            false => (0, levels.len() as u64),
        };
        Stored {
            levels: address + levels,
            payload: address + payload,
            len: self.payload.len() as u32,
            codec: self.codec,
        }
    }
}

/// A pass's uploads, and its dealings with the cache.
#[derive(Default)]
pub struct Uploads {
    /// The cache's size and the memory limit, if pages are to be kept.
    cache: Option<(usize, usize)>,
    /// Keeps the cache from reusing what this pass has pointers to.
    held: Vec<Arc<dyn Any + Send + Sync>>,
    /// What enters the cache once it has arrived.
    arriving: Vec<(Key, Page)>,
}

impl Uploads {
    /// Uploads that keep up to `cache_bytes` of pages under `limit`.
    pub fn new(cache_bytes: usize, limit: usize) -> Self {
        Self { cache: (cache_bytes > 0).then_some((cache_bytes, limit)), ..Self::default() }
    }

    /// Ends a call. Its pages enter the cache only if it `succeeded`.
    pub fn settle(&mut self, queue: &Queue, succeeded: bool) {
        for (key, page) in self.arriving.drain(..).filter(|_| succeeded) {
            queue.device().cache.insert(key, page);
        }
    }

    /// Queues the upload of those `pages` that are not resident, and says where each will be.
    pub fn upload(&mut self, queue: &mut Queue, pages: &[(&Chunk, &Page)]) -> Result<Vec<Stored>> {
        let mut stored = vec![Stored::default(); pages.len()];
        let mut sources = Vec::new();
        for (index, &(chunk, page)) in pages.iter().enumerate() {
            match &page.resident {
                Some(resident) => stored[index] = self.hold(queue, resident)?,
                None => sources.push(self.source(index, chunk, page)?),
            }
        }
        // Pages to stage, apart by whether the cache takes them.
        let mut loose = [Vec::new(), Vec::new()];
        for run in sources.chunk_by(Source::is_followed_by) {
            let len: usize = run.iter().map(|source| source.len(true)).sum();
            if run[0].is_pinned && len >= SHORTEST_DIRECT {
                self.send(queue, &run.iter().collect::<Vec<_>>(), true, &mut stored)?;
            } else {
                loose[usize::from(run[0].key.is_some())].extend(run);
            }
        }
        for sources in loose {
            self.send(queue, &sources, false, &mut stored)?;
        }
        Ok(stored)
    }

    fn hold(&mut self, queue: &Queue, resident: &Arc<dyn Any + Send + Sync>) -> Result<Stored> {
        self.held.push(resident.clone());
        (resident.downcast_ref::<Resident>())
            .filter(|resident| resident.ordinal == queue.device().context.ordinal)
            .map(|resident| resident.stored)
            .ok_or_else(|| Error::Device("a page is resident on another device".into()))
    }

    fn source<'a>(&self, index: usize, chunk: &Chunk, page: &'a Page) -> Result<Source<'a>> {
        let is_in_place = match page.codec {
            Codec::Uncompressed => true,
            Codec::Snappy => snappy::literal_start(&page.payload(), page.plain_len()).is_some(),
            _ => false,
        };
        let codec = Some(page.codec).filter(|&codec| !is_in_place && codec::on_device(codec));
        let payload = match codec {
            Some(_) => page.payload(),
            None => {
                (page.decompress(usize::MAX, false)).map_err(|fault| chunk.origin.error(fault))?
            }
        };
        let file = &chunk.origin.file;
        let is_kept = self.cache.is_some() && file.version.is_some() && page.header.is_data();
        Ok(Source {
            index,
            page,
            payload,
            codec,
            is_pinned: (is_in_place || codec.is_some()) && is_pinned(&page.raw),
            key: is_kept.then(|| (file.clone(), page.offset)),
        })
    }

    fn send(
        &mut self,
        queue: &mut Queue,
        mut sources: &[&Source],
        is_direct: bool,
        stored: &mut [Stored],
    ) -> Result<()> {
        let cached =
            self.cache.filter(|_| sources.first().is_some_and(|first| first.key.is_some()));
        let longest = cached.map_or(LONGEST_COPY, |(budget, _)| LONGEST_COPY.min(budget / 8));
        while let [first, rest @ ..] = sources {
            let mut len = first.len(is_direct);
            let fits = |source: &&&Source| {
                let fits = len + source.len(is_direct) <= longest;
                len += if fits { source.len(is_direct) } else { 0 };
                fits
            };
            let batch;
            (batch, sources) = sources.split_at(1 + rest.iter().take_while(fits).count());

            let device = queue.device();
            let block = cached.and_then(|(budget, limit)| {
                let words = len.max(1).next_multiple_of(4);
                device.cache.take(&device.memory, words, budget, limit).map(Arc::new)
            });
            self.held.extend(block.clone().map(|block| block as _));
            let mut address = match &block {
                Some(block) => block.address(),
                None => queue.take(len, Lifetime::Pass)?,
            };
            copy(queue, address, batch, len, is_direct)?;
            for source in batch {
                stored[source.index] = source.stored_at(address, is_direct);
                address += source.len(is_direct) as u64;
                if let (Some(block), Some(key)) = (&block, &source.key) {
                    let resident = Arc::new(Resident {
                        ordinal: device.context.ordinal,
                        stored: stored[source.index],
                        _block: block.clone(),
                    });
                    self.arriving.push((key.clone(), source.page.to_resident(Some(resident))));
                }
            }
        }
        Ok(())
    }
}

fn copy(queue: &mut Queue, to: u64, batch: &[&Source], len: usize, is_direct: bool) -> Result<()> {
    if is_direct {
        let parts: Vec<_> = batch.iter().map(|source| source.page.raw.clone()).collect();
        return queue.upload_direct(to, &parts);
    }
    let mut staging = Pinned::take(queue.device().context, len)?;
    let mut at = 0;
    for part in batch.iter().flat_map(|source| [source.page.levels(), &source.payload]) {
        staging.as_mut()[at..][..part.len()].copy_from_slice(part);
        at += part.len();
    }
    queue.upload_staged(to, staging)
}
