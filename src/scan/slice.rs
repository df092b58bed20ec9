//! One unit as a pass works on it: its mask, its pages, and the conjuncts still to apply.

use std::sync::Arc;

use super::Query;
use super::condition::{self, Condition};
use super::fetch::SliceBytes;
use super::pages::SlicePages;
use super::unit::{ScanFile, ScanGroup, Unit};
use crate::Result;
use crate::decode::{
    Capabilities, Chunk, Codec, Column, ColumnTest, Decoder, HostMemory, PageMemory, Program,
    RowMask,
};
use crate::filter::{Conjunct, Node, TermKind};
use crate::metadata::{IndexKind, Input};
use crate::prune::{Candidate, PassingEntries, Stage, Verdict, reads_values};

pub(crate) struct SliceScan {
    pub pages: SlicePages,
    /// The rows that have passed so far, and have not been returned.
    pub mask: RowMask,
    /// The conjuncts still to apply, the next first.
    pub pending: Vec<Condition>,
    /// The generation of each dynamic filter that has been applied.
    seen: Vec<u64>,
    /// Whether pruning has ruled out some of its rows.
    pub is_narrowed: bool,
}

/// How a conjunct will be applied to a slice.
pub(crate) enum Binding {
    /// The dictionaries show that all rows pass, or that none does. The mask says which.
    Settled,
    Program(Vec<Chunk>, Program),
    /// DataFusion must evaluate it.
    Residual,
}

/// The leaves that some inputs are made of, by who decodes them.
#[derive(Default)]
pub(super) struct Needs {
    pub tuned: Vec<(usize, Arc<Column>)>,
    pub general: Vec<usize>,
}

impl Needs {
    pub fn extend(&mut self, other: Self) {
        self.tuned.extend(other.tuned);
        self.general.extend(other.general);
    }
}

impl SliceScan {
    /// Moves the unit's ends to page boundaries of its largest column, so that no two units
    /// decompress the same page of that column. Neighbouring units agree on the result.
    pub async fn start(query: &Query, unit: &Unit) -> Result<Self> {
        let (group, ScanFile { metadata, source, plan, .. }) = (&unit.group, &**unit.file());
        let (mut bytes, mut rows) = (SliceBytes::new(Arc::clone(group)), unit.rows.clone());
        let has_neighbours = !unit.is_whole() && group.cut_short.is_none();
        let divisible =
            plan.leaves.iter().filter(|&&leaf| has_neighbours && group.is_divisible(leaf));
        let size = |leaf: &&usize| metadata.chunk(group.index, **leaf).plain_bytes;
        if let Some(&largest) = divisible.max_by_key(size) {
            let offsets = plan.leaves.iter().map(|&leaf| (group.index, leaf, IndexKind::Offsets));
            metadata.load_indexes(source, offsets.collect()).await?;
            bytes.locate(largest).await?;
            // Another scan may learn the pages of a chunk that is not walked here at any time, and
            // the neighbours would then disagree.
            let pages = match group.may_walk(largest) {
                true => metadata.pages(group.index, largest),
                false => metadata.indexed_pages(group.index, largest),
            };
            if let Some(pages) = pages {
                let snap = |row: u32| {
                    let next =
                        pages.get(pages.partition_point(|page| page.first_row_index < row.into()));
                    next.map_or(group.rows(), |page| page.first_row_index as u32)
                };
                rows = snap(rows.start)..snap(rows.end);
            }
        }
        bytes.first_row = rows.start;
        let mask = match &group.allowed {
            Some(allowed) => allowed.slice(rows.start as usize..rows.end as usize),
            None => RowMask::filled(rows.len(), true),
        };
        let open = plan.fixed.iter().zip(&group.settled).filter(|(_, settled)| !**settled);
        Ok(Self {
            pages: SlicePages::new(bytes, Arc::clone(&query.metrics)),
            mask,
            pending: open.map(|(condition, _)| condition.clone()).collect(),
            seen: Vec::new(),
            is_narrowed: false,
        })
    }

    pub fn group(&self) -> &Arc<ScanGroup> {
        &self.pages.bytes.group
    }

    pub fn file(&self) -> &Arc<ScanFile> {
        &self.group().file
    }

    /// The row that bit 0 of the mask stands for.
    pub fn first_row(&self) -> u32 {
        self.pages.bytes.first_row
    }

    fn candidate(&mut self) -> Candidate<'_> {
        let SliceBytes { group, first_row, .. } = &self.pages.bytes;
        Candidate {
            metadata: &group.file.metadata,
            source: &group.file.source,
            row_group: group.index,
            bloom_filters: &group.bloom_filters,
            first_row: *first_row,
            mask: &mut self.mask,
        }
    }

    /// Takes in the dynamic filters that have changed, prunes by the metadata, and puts the
    /// conjuncts that are left in order.
    pub async fn prune(&mut self, query: &Query) -> Result<()> {
        let _timer = query.metrics.time_prune.start();
        let (group, before) = (Arc::clone(self.group()), self.mask.count());
        let mut conditions = std::mem::take(&mut self.pending);
        for condition in query.dynamic_conditions(&group.file.plan, &mut self.seen) {
            if query.pruner.late_conjunct(&condition.conjunct, &mut self.candidate())
                != Verdict::All
            {
                conditions.push(condition);
            }
        }
        let conjuncts: Vec<_> = conditions.iter().map(|condition| &*condition.conjunct).collect();
        if query.pruner.runs(Stage::PageIndex) && self.mask.any() {
            for leaf in conjuncts.iter().flat_map(|conjunct| conjunct.leaves()).collect::<Vec<_>>()
            {
                self.pages.bytes.learn_bounds(leaf).await?;
            }
        }
        let is_shared = group.file.source.is_remote() && self.mask.len() < group.rows() as usize;
        let turn = if is_shared { Some(group.turn.lock().await) } else { None };
        query.pruner.rows(&conjuncts, &mut self.candidate()).await?;
        drop(turn);
        self.is_narrowed |= self.mask.count() < before;
        conditions.retain(|condition| condition.pays(group.file.plan.projection.inputs.len()));
        self.pending = condition::order(conditions, &group.file.metadata, group.index);
        Ok(())
    }

    fn is_encrypted(&self, input: &Input) -> bool {
        input.leaves.iter().any(|&leaf| self.file().metadata.is_encrypted(self.group().index, leaf))
    }

    /// What returning `inputs` needs.
    pub(super) fn needs(&self, inputs: &[Arc<Input>]) -> Needs {
        let mut needs = Needs::default();
        for input in inputs {
            match input.tree.as_ref().filter(|_| !self.is_encrypted(input)) {
                Some(tree) => {
                    tree.for_each(&mut |leaf, column| needs.tuned.push((leaf, Arc::clone(column))))
                }
                None => needs.general.extend(&input.leaves),
            }
        }
        needs
    }

    /// The leaf and the column of each of a conjunct's inputs, if a decoder can test them all.
    fn testable(&self, conjunct: &Conjunct) -> Option<Vec<(usize, Arc<Column>)>> {
        let column = |input: &Arc<Input>| {
            let column = input.flat.clone().filter(|_| !self.is_encrypted(input))?;
            Some((input.leaves[0], column))
        };
        conjunct
            .inputs()
            .iter()
            .map(column)
            .collect::<Option<_>>()
            .filter(|_| !conjunct.node.has_opaque())
    }

    /// What applying the pending conjuncts needs.
    pub(super) fn filter_needs(&self) -> Needs {
        let mut needs = Needs::default();
        for Condition { conjunct, .. } in &self.pending {
            needs.extend(match self.testable(conjunct) {
                Some(tuned) => Needs { tuned, general: Vec::new() },
                None => self.needs(conjunct.inputs()),
            });
        }
        needs
    }

    /// Whether a leaf is returned, or tested by a conjunct that is still pending.
    pub(super) fn is_reused(&self, leaf: usize) -> bool {
        let mut later = self.pending.iter().flat_map(|condition| condition.conjunct.leaves());
        self.file().plan.returns(leaf) || later.any(|other| other == leaf)
    }

    /// Whether a leaf's pages are best read into the decoder's own memory.
    pub(super) fn goes_to(&self, leaf: usize, decoder: &Capabilities) -> bool {
        Codec::of(self.file().metadata.chunk(self.group().index, leaf).codec)
            .is_ok_and(decoder.takes_stored)
    }

    /// The memory to read a leaf's pages into.
    pub(super) fn memory<'a>(
        &self,
        leaf: usize,
        decoder: &'a mut dyn Decoder,
        host: &'a mut HostMemory,
    ) -> &'a mut dyn PageMemory {
        if self.goes_to(leaf, &decoder.capabilities()) { decoder } else { host }
    }

    /// The leaves of `needs` that the decoder does not have in its cache.
    pub(super) fn uncached<'a>(&'a self, needs: &'a Needs) -> impl Iterator<Item = usize> + 'a {
        let tuned = needs.tuned.iter().map(|(leaf, _)| *leaf);
        tuned.filter(|leaf| !self.pages.cached.contains_key(leaf))
    }

    /// Reads the pages of `needs` that hold rows of `mask`.
    pub(super) async fn load(
        &mut self,
        needs: &Needs,
        mask: &RowMask,
        decoder: &mut dyn Decoder,
    ) -> Result<()> {
        let capabilities = decoder.capabilities();
        let (for_decoder, mut for_host): (Vec<_>, Vec<_>) =
            self.uncached(needs).partition(|&leaf| self.goes_to(leaf, &capabilities));
        // arrow-rs can keep what it is given, and a decoder's own memory may be scarce.
        for_host.extend(&needs.general);
        let bytes = &mut self.pages.bytes;
        for (leaves, memory) in
            [(for_host, &mut HostMemory as &mut dyn PageMemory), (for_decoder, decoder)]
        {
            if !leaves.is_empty() {
                bytes.locate_if_useful(&leaves, mask).await?;
                bytes.fetch(bytes.ranges(&leaves, mask)?, memory).await?;
            }
        }
        Ok(())
    }

    /// The dictionary stage for a conjunct, on the columns whose footer says that all their pages
    /// hold codes. It reads no data page.
    pub async fn judge_by_dictionaries(
        &mut self,
        query: &Query,
        conjunct: &Conjunct,
        decoder: &mut dyn Decoder,
    ) -> Result<(Verdict, PassingEntries)> {
        let mut dictionaries = vec![None; conjunct.inputs().len()];
        for position in self.judged_early(conjunct) {
            let (input, mut host) = (&conjunct.inputs()[position], HostMemory);
            let (leaf, column) = (input.leaves[0], input.flat.as_ref().expect("it was chosen so"));
            let memory = self.memory(leaf, decoder, &mut host);
            let chunk = self.pages.dictionary(leaf, column, memory).await?;
            dictionaries[position] =
                chunk.map(|chunk| Chunk { reused: self.is_reused(leaf), ..chunk });
        }
        let mut passing = PassingEntries::unknown(conjunct);
        let dictionaries: Vec<_> = dictionaries.iter().map(Option::as_ref).collect();
        Ok((self.judge(query, conjunct, &dictionaries, &mut passing, decoder), passing))
    }

    /// The positions of the inputs whose dictionaries can be tested before any data page is read.
    pub fn judged_early(&self, conjunct: &Conjunct) -> Vec<usize> {
        let (metadata, group) = (&self.file().metadata, self.group().index);
        let terms = conjunct.node.terms();
        let is_judged = |&position: &usize| {
            let input = &conjunct.inputs()[position];
            input.flat.is_some()
                && metadata.chunk(group, input.leaves[0]).is_all_codes() == Some(true)
                && terms.iter().any(|term| term.input == position && reads_values(term))
        };
        (0..conjunct.inputs().len()).filter(is_judged).collect()
    }

    fn judge(
        &mut self,
        query: &Query,
        conjunct: &Conjunct,
        dictionaries: &[Option<&Chunk>],
        passing: &mut PassingEntries,
        decoder: &dyn Decoder,
    ) -> Verdict {
        let _timer = query.metrics.time_dictionaries.start();
        let most = decoder.capabilities().host_tested_entries;
        query.pruner.dictionaries(conjunct, dictionaries, most, passing, &mut self.candidate())
    }

    /// Decides how to apply a conjunct, and reads what that takes. The chunks of a program are
    /// numbered from `first_chunk`.
    pub async fn bind(
        &mut self,
        query: &Query,
        conjunct: &Conjunct,
        first_chunk: usize,
        decoder: &mut dyn Decoder,
    ) -> Result<Binding> {
        let (verdict, mut passing) = self.judge_by_dictionaries(query, conjunct, decoder).await?;
        if verdict != Verdict::Unknown {
            return Ok(Binding::Settled);
        }
        let Some(tuned) = self.testable(conjunct) else {
            return Ok(Binding::Residual);
        };
        let (needs, mask) = (Needs { tuned, general: Vec::new() }, self.mask.clone());
        self.load(&needs, &mask, decoder).await?;
        let (mut chunks, mut host) = (Vec::new(), HostMemory);
        for (leaf, column) in &needs.tuned {
            let memory = self.memory(*leaf, decoder, &mut host);
            match self.pages.chunk(*leaf, column, &mask, memory).await? {
                Some(chunk) => chunks.push(Chunk { reused: self.is_reused(*leaf), ..chunk }),
                None => return Ok(Binding::Residual),
            }
        }

        // The pages' own headers now say which columns are all codes, whatever the footer did.
        for (term, passing) in conjunct.node.terms().into_iter().zip(&mut passing.0) {
            passing.take_if(|_| !chunks[term.input].is_all_codes());
        }
        let early = self.judged_early(conjunct);
        let is_new =
            |position: usize| !early.contains(&position) && chunks[position].is_all_codes();
        let late: Vec<_> = (0..chunks.len()).map(|at| is_new(at).then(|| &chunks[at])).collect();
        if late.iter().any(Option::is_some)
            && self.judge(query, conjunct, &late, &mut passing, decoder) == Verdict::None
        {
            return Ok(Binding::Settled);
        }
        Ok(match program(&conjunct.node, first_chunk, &mut passing.0.into_iter()) {
            Some(program) => Binding::Program(chunks, program),
            None => Binding::Residual,
        })
    }
}

/// The program for a node, if each of its terms is native or has its `passing` entries.
fn program(
    node: &Node,
    first: usize,
    passing: &mut impl Iterator<Item = Option<RowMask>>,
) -> Option<Program> {
    let mut each = |parts: &[Node]| {
        parts.iter().map(|part| program(part, first, passing)).collect::<Option<_>>()
    };
    Some(match node {
        Node::All(parts) => Program::All(each(parts)?),
        Node::Any(parts) => Program::Any(each(parts)?),
        Node::Compare(left, comparison, right) => {
            Program::Compare(first + left, *comparison, first + right)
        }
        Node::Opaque => return None,
        Node::Term(term) => {
            let codes = passing.next()?.map(Arc::new);
            let test = match &term.kind {
                TermKind::Native(test) => Some(Arc::clone(test)),
                TermKind::Expr(_) => codes.as_ref().map(|_| None)?,
            };
            let (column, null_passes) = (first + term.input, term.null_passes);
            Program::Column(ColumnTest { column, null_passes, test, codes })
        }
    })
}
