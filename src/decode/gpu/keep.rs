//! Loads whole chunks into the cache.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::cache::{CacheLimit, Resident};
use super::decoder::HOST_TESTED_ENTRIES;
use super::heap::Block;
use super::index::{Home, NewPage, brought_len, cached_len, index};
use super::memory::Lease;
use super::pages::{LoadedPages, ensure_covered, flat_extent};
use super::queue::Queue;
use super::stage::Extent;
use super::stage::copy::Copies;
use super::workers::Lane;
use super::workspace::Workspace;
use crate::Result;
use crate::decode::{Chunk, Form, Page, Physical, WholeChunk};

/// A pass labels its own pages from zero up. A cached page keeps one label in every pass, so those
/// are counted in the whole process and have this bit set.
const CACHED_LABEL: u32 = 1 << 31;

fn all_pages(chunk: &Chunk) -> impl Iterator<Item = &Page> {
    chunk.dictionary.iter().chain(&chunk.pages).map(|page| &**page)
}

/// A chunk and its room in the cache: first the table of its pages' rows, then each page.
struct Placed<'a> {
    chunk: &'a Chunk,
    block: Block<Lease>,
    label: u32,
    page_lens: Vec<usize>,
}

impl<'a> Placed<'a> {
    fn extents_len(chunk: &Chunk) -> usize {
        chunk.pages.len() * size_of::<Extent>()
    }

    fn try_new(queue: &Queue, chunk: &'a Chunk, limit: CacheLimit) -> Result<Option<Self>> {
        static LABELS: AtomicU32 = AtomicU32::new(0);
        ensure_covered(chunk)?;
        let page_lens = all_pages(chunk).map(|page| cached_len(chunk, page));
        let page_lens = page_lens.collect::<Result<Vec<_>>>()?;
        let len = brought_len(Self::extents_len(chunk)) + page_lens.iter().sum::<usize>();
        let label = CACHED_LABEL | LABELS.fetch_add(1, Relaxed);
        let block = queue.gpu.cache.take(&queue.gpu.memory, len, limit);
        Ok(block.map(|block| Self { chunk, block, label, page_lens }))
    }

    fn pages(&self) -> impl Iterator<Item = NewPage<'a>> {
        let (chunk, label) = (self.chunk, self.label);
        let mut next = self.block.address() + brought_len(Self::extents_len(chunk)) as u64;
        all_pages(chunk).zip(&self.page_lens).map(move |(page, &len)| {
            next += len as u64;
            NewPage { chunk, page, label, home: Home::Cache(next - len as u64) }
        })
    }
}

/// The addresses of a chunk's `DevicePage`s, in the order of [`all_pages`], and of its extents.
type Addresses = (Vec<u64>, u64);

/// Queues the loading of every chunk that has a place.
fn launch(
    queue: &mut Queue,
    pages: &mut LoadedPages,
    placed: &[&Placed],
) -> Result<Vec<Addresses>> {
    let mut copies = Copies::default();
    let new = placed.iter().flat_map(|placed| placed.pages()).collect();
    let mut addresses = index(queue, new, &mut copies)?.into_iter();
    let mut all = Vec::new();
    for Placed { chunk, block, label, page_lens } in placed {
        pages.name(*label, &chunk.origin);
        let own: Vec<_> = addresses.by_ref().take(page_lens.len()).collect();
        let of_data = &own[own.len() - chunk.pages.len()..];
        let extents = chunk.pages.iter().zip(of_data).map(|(page, &at)| flat_extent(page, at));
        let extents = queue.put(&extents.collect::<Vec<_>>())?;
        let mut home = Home::Cache(block.address());
        all.push((own, home.bring(&mut copies, extents, Placed::extents_len(chunk))));
    }
    copies.launch(queue)?;
    Ok(all)
}

/// What the host keeps of a cached chunk: the pages' headers, and a dictionary that it will read.
fn remember(ordinal: usize, placed: Placed, (addresses, extents): Addresses) -> Result<WholeChunk> {
    let chunk = placed.chunk;
    let dictionary = |page: &Arc<Page>| {
        let is_read_on_host = page.header.values as usize <= HOST_TESTED_ENTRIES
            || chunk.column.physical == Physical::ByteArray
            || chunk.column.is_bytes()
            || chunk.column.form == Form::Dictionary;
        let kept = if is_read_on_host {
            page.decompressed().map(|page| page.deep_copy())
        } else {
            Ok(page.without_body())
        };
        kept.map(Arc::new).map_err(|fault| chunk.origin.error(fault))
    };
    Ok(WholeChunk {
        dictionary: chunk.dictionary.as_ref().map(dictionary).transpose()?,
        pages: chunk.pages.iter().map(|page| Arc::new(page.without_body())).collect(),
        resident: Some(Arc::new(Resident {
            ordinal,
            label: placed.label,
            addresses: all_pages(chunk).map(|page| page.offset).zip(addresses).collect(),
            extents: (extents, chunk.pages.len()),
            _block: placed.block,
        })),
    })
}

/// Loads whole `chunks` into memory of the cache's, and returns those that it found room for.
pub fn keep(
    workspace: &mut Workspace,
    lane: &mut Lane,
    chunks: &[Chunk],
    limit: CacheLimit,
) -> Result<Vec<Option<WholeChunk>>> {
    let placed = chunks.iter().map(|chunk| Placed::try_new(&workspace.queue, chunk, limit));
    let placed = placed.collect::<Result<Vec<_>>>()?;
    let with_room: Vec<_> = placed.iter().flatten().collect();
    let addresses = match with_room.is_empty() {
        true => Vec::new(),
        false => workspace.call(lane, |own| launch(&mut own.queue, &mut own.pages, &with_room))?,
    };
    let (ordinal, mut addresses) = (workspace.queue.gpu.context.ordinal, addresses.into_iter());
    let finish = |placed: Option<Placed>| {
        let with_addresses = placed.and_then(|placed| Some((placed, addresses.next()?)));
        with_addresses.map(|(placed, own)| remember(ordinal, placed, own)).transpose()
    };
    placed.into_iter().map(finish).collect()
}
