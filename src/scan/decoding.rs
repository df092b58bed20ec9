//! Drives one decoder: gets it the pages of some slices, and has it decode their rows.

use std::sync::Arc;

use datafusion::physical_expr::expressions::Column;
use futures::future::try_join_all;

use super::Query;
use super::batches::{Batches, InForm, InputReader};
use super::slice::{Needs, SliceScan};
use crate::Result;
use crate::decode::{Cached, Calls, Chunk, ChunkKey, Decoder, HostMemory, RowMask, Slice};
use crate::filter::Bound;
use crate::metadata::Tree;

/// A batch that comes from this many stored bytes takes far longer than waking a thread.
const SHARED_BYTES: usize = 192 << 10;
/// Batches are cut short so that one of average rows is no larger.
const BATCH_BYTES: i64 = 256 << 20;

/// A query on one decoder.
pub(crate) struct Decoding<'a> {
    pub query: &'a Query,
    pub decoder: &'a mut dyn Decoder,
}

/// Why rows are decoded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Returning,
    /// For DataFusion to evaluate a conjunct on. The same pages may be wanted again afterwards.
    Filtering,
}

/// Rows of one slice to decode.
pub(crate) struct Selection<'a> {
    pub slice: &'a mut SliceScan,
    pub inputs: &'a Bound,
    pub mask: RowMask,
}

/// The pages that one slice is about to need.
pub(super) struct Upcoming<'a> {
    pub slice: &'a mut SliceScan,
    pub needs: Needs,
    pub mask: RowMask,
}

impl Decoding<'_> {
    /// Does for many slices at once what would be slow for one at a time: filling the decoder's
    /// cache, and fetching from a store.
    pub(super) async fn prepare(&mut self, mut work: Vec<Upcoming<'_>>) -> Result<()> {
        if self.decoder.capabilities().has_cache {
            self.use_cache(&mut work).await?;
        }
        let remote = work.into_iter().filter(|work| work.slice.file().source.is_remote());
        let fetch = async |Upcoming { slice, needs, mask }: Upcoming| {
            let leaves: Vec<_> =
                slice.uncached(&needs).chain(needs.general.iter().copied()).collect();
            let bytes = &mut slice.pages.bytes;
            bytes.locate_if_useful(&leaves, &mask).await?;
            bytes.fetch(bytes.ranges(&leaves, &mask)?, &mut HostMemory).await
        };
        let fetches: Vec<_> = remote.map(fetch).collect();
        try_join_all(fetches).await.map(drop)
    }

    /// Gives the slices the chunks that the decoder has cached, and those that it takes in now.
    async fn use_cache(&mut self, work: &mut [Upcoming<'_>]) -> Result<()> {
        let (mut wanted, mut remote_fetches) = (Vec::new(), Vec::new());
        for (position, Upcoming { slice, needs, .. }) in work.iter_mut().enumerate() {
            let (file, row_group, mut ranges) =
                (Arc::clone(slice.file()), slice.group().index, Vec::new());
            for (leaf, column) in &needs.tuned {
                if slice.pages.cached.contains_key(leaf) {
                    continue;
                }
                let key = ChunkKey { file: Arc::clone(&file.source.id), row_group, leaf: *leaf };
                match self.decoder.look_up(&key, file.metadata.chunk(row_group, *leaf).demand()) {
                    Cached::Yes(chunk) => drop(slice.pages.cached.insert(*leaf, chunk)),
                    Cached::Wanted => {
                        ranges.push((*leaf, slice.pages.bytes.chunk_range(*leaf)?));
                        wanted.push((position, key, Arc::clone(column)));
                    }
                    Cached::No => {}
                }
            }
            let capabilities = self.decoder.capabilities();
            if file.source.is_local()
                && ranges.iter().all(|(leaf, _)| slice.goes_to(*leaf, &capabilities))
            {
                slice.pages.bytes.fetch(ranges, self.decoder).await?;
            } else {
                remote_fetches
                    .push(async move { slice.pages.bytes.fetch(ranges, &mut HostMemory).await });
            }
        }
        try_join_all(remote_fetches).await?;

        let (mut owners, mut chunks) = (Vec::new(), Vec::new());
        for (position, key, column) in wanted {
            if let Some(chunk) = work[position].slice.pages.whole_chunk(key.leaf, &column)? {
                owners.push((position, key.leaf));
                chunks.push((key, chunk));
            }
        }
        if !chunks.is_empty() {
            for ((position, leaf), kept) in owners.into_iter().zip(self.decoder.keep(chunks).await?)
            {
                work[position].slice.pages.cached.extend(kept.map(|chunk| (leaf, chunk)));
            }
        }
        Ok(())
    }

    pub(super) async fn prepare_selections(
        &mut self,
        selections: &mut [Selection<'_>],
    ) -> Result<()> {
        let upcoming = selections.iter_mut().map(|Selection { slice, inputs, mask }| Upcoming {
            needs: slice.needs(&inputs.inputs),
            slice,
            mask: mask.clone(),
        });
        self.prepare(upcoming.collect()).await
    }

    /// Reads the pages of `selections`, and returns their rows.
    pub async fn select(
        &mut self,
        mut selections: Vec<Selection<'_>>,
        purpose: Purpose,
    ) -> Result<Vec<Batches>> {
        self.prepare_selections(&mut selections).await?;
        let (mut slices, mut all_readers) = (Vec::new(), Vec::new());
        for selection in &mut selections {
            let (slice, readers) = self.gather(selection, purpose).await?;
            slices.extend(Some(slice).filter(|slice| !slice.chunks.is_empty()));
            all_readers.push(readers);
        }
        let timer = self.query.metrics.time_select.start();
        let decoded =
            if slices.is_empty() { Vec::new() } else { self.decoder.select(slices).await? };
        drop(timer);
        let mut decoded = decoded.into_iter().flatten();
        let finish = |(selection, mut readers): (Selection, Vec<InputReader>)| {
            for (position, reader) in readers.iter_mut().enumerate() {
                if let InputReader::Tuned(input, columns, ..) = reader
                    && let Some(tree) = &input.tree
                {
                    tree.for_each(&mut |_, _| columns.extend(decoded.next()));
                    if let (Tree::Leaf(..), Some(&form)) =
                        (tree, selection.inputs.forms.get(position))
                    {
                        *columns =
                            columns.drain(..).map(|own| Box::new(InForm(own, form)) as _).collect();
                    }
                }
            }
            self.batches(selection, readers)
        };
        Ok(selections.into_iter().zip(all_readers).map(finish).collect())
    }

    fn batches(&self, selection: Selection, readers: Vec<InputReader>) -> Batches {
        let size = batch_size(self.query, &selection);
        let Selection { slice, inputs, mask } = selection;
        let bytes_a_batch = slice.pages.bytes.held / mask.count().div_ceil(size).max(1);
        let is_heavy =
            self.decoder.capabilities().calls == Calls::Inline && bytes_a_batch >= SHARED_BYTES;
        let mut batches =
            Batches::new(Arc::clone(&inputs.schema), readers, mask, slice.first_row(), size);
        batches.cores = is_heavy.then(|| Arc::clone(&self.query.cores));
        batches.has_forms = !inputs.forms.is_empty();
        batches.is_computed_on = inputs.exprs.iter().any(|expr| !expr.is::<Column>());
        batches
    }

    /// The chunks that the decoder reads of an input's rows, or `None` if it cannot read them all.
    /// The slice has loaded their pages.
    pub(super) async fn chunks(
        &mut self,
        slice: &mut SliceScan,
        input: &Arc<crate::metadata::Input>,
        mask: &RowMask,
        purpose: Purpose,
    ) -> Result<Option<Vec<Chunk>>> {
        let columns = slice.needs(std::slice::from_ref(input)).tuned;
        let (mut chunks, mut host) = (Vec::new(), HostMemory);
        for (leaf, column) in &columns {
            let memory = slice.memory(*leaf, self.decoder, &mut host);
            let Some(chunk) = slice.pages.chunk(*leaf, column, mask, memory).await? else {
                return Ok(None);
            };
            chunks.push(Chunk {
                reused: purpose == Purpose::Filtering && slice.is_reused(*leaf),
                ..chunk
            });
        }
        Ok(Some(chunks).filter(|chunks| !chunks.is_empty()))
    }

    /// The chunks that the decoder reads of a selection, and a reader for each input. Those of
    /// the tuned inputs are still empty.
    pub async fn gather(
        &mut self,
        selection: &mut Selection<'_>,
        purpose: Purpose,
    ) -> Result<(Slice, Vec<InputReader>)> {
        let size = batch_size(self.query, selection);
        let Selection { slice, inputs, mask } = selection;
        let needs = slice.needs(&inputs.inputs);
        slice.load(&needs, mask, self.decoder).await?;
        let (mut chunks, mut readers) = (Vec::new(), Vec::new());
        for input in &inputs.inputs {
            readers.push(if input.leaves.is_empty() {
                InputReader::RowIndex(slice.file().metadata.file_rows(slice.group().index).start)
            } else if let Some(own) = self.chunks(slice, input, mask, purpose).await? {
                let origin = own[0].origin.clone();
                chunks.extend(own);
                InputReader::Tuned(Arc::clone(input), Vec::new(), origin, Default::default())
            } else {
                InputReader::General(
                    Arc::clone(input),
                    Box::new(slice.pages.general(input, mask, size).await?),
                )
            });
        }
        Ok((Slice { first_row: slice.first_row(), mask: mask.clone(), chunks }, readers))
    }
}

fn batch_size(query: &Query, selection: &Selection) -> usize {
    let (metadata, group) = (&selection.slice.file().metadata, selection.slice.group().index);
    let leaves = selection.inputs.inputs.iter().flat_map(|input| &input.leaves);
    let largest = leaves.map(|&leaf| metadata.chunk(group, leaf).plain_bytes).max();
    let row_bytes = largest.unwrap_or(0) / i64::from(metadata.rows(group));
    // arrow-rs makes room for a whole batch of each column, however few rows there are.
    let rows = selection.mask.count().max(1);
    query.batch_size.min((BATCH_BYTES / row_bytes.max(1)).max(1) as usize).min(rows)
}
