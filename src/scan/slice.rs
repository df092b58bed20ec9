//! One unit as a pass works on it: pruning, and binding conjuncts to its pages.

use std::sync::Arc;

use super::Query;
use super::adapt::{self, Step};
use super::file::Unit;
use super::pages::{Need, Pages};
use crate::Result;
use crate::decode::{self, Chunk, Decoder, Program, RowMask, Test, cpu};
use crate::filter::{Conjunct, Form, Leaf, Node};
use crate::metadata::Input;
use crate::prune::{self, Verdict};

/// The GPU tests a larger dictionary itself. A smaller one is tested on the host, where finding
/// that nothing passes saves reading the pages.
const SMALL_DICTIONARY: usize = 4096;

pub(super) struct SliceScan {
    pub pages: Pages,
    /// The rows that have passed so far, and have not been returned.
    pub mask: RowMask,
    /// The conjuncts still to apply, the next first.
    pub pending: Vec<Step>,
    /// The generation of each dynamic filter that has been applied.
    seen: Vec<u64>,
    /// Whether the page index has ruled out rows.
    pub narrowed: bool,
    /// For its owner to know it by, once other slices have dropped out.
    pub label: usize,
}

/// How a conjunct will be applied to a slice.
pub(super) enum Binding {
    /// The dictionaries show that all rows pass, or none.
    Settled(bool),
    Program(Vec<Chunk>, Program),
    /// DataFusion must evaluate it.
    Residual,
}

impl SliceScan {
    pub fn new(pages: Pages, mask: RowMask, pending: Vec<Step>) -> Self {
        Self { pages, mask, pending, seen: Vec::new(), narrowed: false, label: 0 }
    }

    /// Moves the unit's ends to page boundaries of its largest column, so that no two units
    /// decompress the same page of that column. Neighbouring units agree on the result.
    pub async fn start(unit: &Unit) -> Result<Self> {
        let (metadata, group) = (&unit.file.metadata, unit.row_group);
        let mut pages = Pages::new(Arc::clone(&unit.file), group, 0);
        let mut rows = unit.rows.clone();
        let largest = unit
            .file
            .leaves
            .iter()
            .max_by_key(|&&leaf| metadata.chunk(group, leaf).uncompressed_size());
        if let Some(&leaf) = largest.filter(|_| !unit.is_whole()) {
            metadata.load_indexes(&unit.file.source, vec![(group, leaf, false)]).await?;
            pages.locate(leaf).await?;
            let starts = metadata.pages(group, leaf).unwrap_or_default();
            let snap = |row: u32| match row {
                0 => 0,
                _ => {
                    let next = starts.partition_point(|page| page.first_row_index < row.into());
                    starts
                        .get(next)
                        .map_or(metadata.rows(group), |page| page.first_row_index as u32)
                }
            };
            rows = snap(rows.start)..snap(rows.end);
        }
        pages.first_row = rows.start;
        let mask = match &unit.selection {
            Some(selection) => selection.slice(rows.start as usize..rows.end as usize),
            None => RowMask::filled(rows.len(), true),
        };
        let open = unit.file.plan.fixed.iter().zip(&unit.settled).filter(|(_, settled)| !**settled);
        Ok(Self::new(pages, mask, open.map(|(step, _)| step.clone()).collect()))
    }

    fn is_first(&self) -> bool {
        self.pages.first_row == 0
    }

    fn clear(&mut self) {
        self.mask = RowMask::filled(self.mask.len(), false);
    }

    /// Takes in the dynamic filters that have changed, prunes by the metadata, and puts the
    /// conjuncts that are left in order.
    pub async fn prune(&mut self, query: &Query) -> Result<()> {
        let (file, group) = (Arc::clone(&self.pages.file), self.pages.row_group);
        let mut steps = std::mem::take(&mut self.pending);
        for step in query.dynamic_steps(&file.plan, &mut self.seen) {
            match prune::by_statistics(&step.conjunct, &file.metadata, &[group])[0] {
                Verdict::None if query.settings().pruning => {
                    query.metrics.pruned_by_statistics.add(self.is_first().into());
                    self.clear();
                }
                Verdict::All => {}
                _ => steps.push(step),
            }
        }
        if query.settings().enable_page_index && self.mask.any() {
            let leaves = steps.iter().flat_map(|step| step.conjunct.leaves());
            let wanted = leaves.flat_map(|leaf| [false, true].map(|bounds| (group, leaf, bounds)));
            file.metadata.load_indexes(&file.source, wanted.collect()).await?;
            for leaf in steps.iter().flat_map(|step| step.conjunct.leaves()) {
                self.pages.learn_bounds(leaf).await?;
            }
            let removed = self.prune_pages(&steps);
            query.metrics.rows_pruned_by_page_index.add(removed);
            self.narrowed |= removed > 0;
        }
        for step in steps.iter().filter(|_| query.settings().bloom_filter_on_read) {
            if self.mask.any() && self.fails_bloom_filters(&step.conjunct, true).await? {
                query.metrics.pruned_by_bloom_filter.add(self.is_first().into());
                self.clear();
            }
        }
        steps.retain(|step| step.pays(file.plan.projection.inputs.len()));
        self.pending = adapt::order(steps, &file.metadata, group);
        Ok(())
    }

    /// Applies the page indexes that are loaded, and returns how many rows they rule out.
    pub fn prune_pages(&mut self, steps: &[Step]) -> usize {
        let (before, first) = (self.mask.count(), self.pages.first_row);
        for step in steps {
            let rows = first..first + self.mask.len() as u32;
            let (metadata, group) = (&self.pages.file.metadata, self.pages.row_group);
            if let Some(survivors) = prune::by_page_index(&step.conjunct, metadata, group, rows) {
                self.mask.intersect(&survivors);
            }
        }
        before - self.mask.count()
    }

    /// Whether bloom filters show that no row passes. If `thrifty`, a filter that is larger than
    /// its column is not read.
    pub async fn fails_bloom_filters(&self, conjunct: &Conjunct, thrifty: bool) -> Result<bool> {
        let (file, group) = (&self.pages.file, self.pages.row_group);
        let mut verdicts = Vec::new();
        for leaf in conjunct.node.leaves() {
            let column = conjunct.inputs()[leaf.input].leaves[0];
            let chunk = file.metadata.chunk(group, column);
            let most = if thrifty { chunk.compressed_size().max(64 << 10) } else { i64::MAX };
            let mut verdict = Verdict::Unknown;
            if chunk.bloom_filter_offset().is_some()
                && chunk.bloom_filter_length().is_none_or(|len| i64::from(len) <= most)
                && let Some(probes) = prune::bloom_probes(conjunct, leaf)
                && let Some(filter) = file.metadata.load_bloom(&file.source, group, column).await?
                && !prune::might_contain(&filter, &probes)
            {
                verdict = Verdict::None;
            }
            verdicts.push(verdict);
        }
        Ok(verdict_of(&conjunct.node, verdicts) == Verdict::None)
    }

    /// Whether a tuned decoder may be able to read an input.
    pub fn is_tuned(&self, input: &Input, lists: bool) -> bool {
        let is_list = matches!(&input.tree, Some(crate::metadata::Tree::Leaf(_, column)) if column.list.is_some());
        input.tree.is_some() && (lists || !is_list) && !self.is_encrypted(input)
    }

    fn is_encrypted(&self, input: &Input) -> bool {
        let metadata = &self.pages.file.metadata;
        input.leaves.iter().any(|&leaf| metadata.is_encrypted(self.pages.row_group, leaf))
    }

    /// What returning `inputs` needs.
    pub fn needs(&self, inputs: &[Arc<Input>], lists: bool) -> Vec<Need> {
        let own = |input: &Arc<Input>| {
            let general = !self.is_tuned(input, lists);
            input.leaves.clone().into_iter().map(move |leaf| (leaf, general))
        };
        inputs.iter().flat_map(own).collect()
    }

    /// Whether a leaf is returned, or tested by a conjunct that is still pending.
    pub fn is_reused(&self, leaf: usize) -> bool {
        let later = self.pending.iter().flat_map(|step| step.conjunct.leaves());
        later.chain(self.pages.file.plan.payload_leaves()).any(|other| other == leaf)
    }

    /// Reads the pages of `needs` that hold rows of `mask`.
    pub async fn load(
        &mut self,
        needs: &[Need],
        mask: &RowMask,
        decoder: &mut dyn Decoder,
    ) -> Result<()> {
        self.pages.locate_if_useful(needs, mask).await?;
        // arrow-rs can keep what it is given, and pinned memory is scarce.
        let (general, tuned): (Vec<_>, Vec<_>) = needs.iter().partition(|(_, general)| *general);
        let ranges = self.pages.missing(&general, mask, decoder)?;
        self.pages.fetch(ranges, None).await?;
        let ranges = self.pages.missing(&tuned, mask, decoder)?;
        self.pages.fetch(ranges, Some(decoder)).await
    }

    /// Which entries of the chunk's dictionary pass `leaf`, if the host should find out: a native
    /// test up to `most_native` entries, and an expression up to as many as there are rows.
    fn test_dictionary(
        &self,
        leaf: &Leaf,
        chunk: &Chunk,
        most_native: usize,
    ) -> Result<Option<RowMask>> {
        let Some(entries) = chunk.dictionary.as_ref().map(|page| page.header.values as usize)
        else {
            return Ok(None);
        };
        match &leaf.form {
            Form::Native(test) if entries <= most_native && !matches!(**test, Test::Always(_)) => {
                // An entry that cannot be converted may belong to no wanted row.
                Ok(cpu::test_dictionary(chunk, test).ok())
            }
            Form::Expr(expr) if entries <= self.mask.count().max(64) => {
                Ok(cpu::dictionary_values(chunk).and_then(|values| expr.evaluate(&values)).ok())
            }
            _ => Ok(None),
        }
    }

    /// Evaluates a conjunct on the dictionaries that the footer says all pages use, before any
    /// page is read. Returns each leaf's passing entries, if they were found.
    pub async fn test_dictionaries(
        &mut self,
        conjunct: &Conjunct,
        most_native: usize,
        decoder: &mut dyn Decoder,
    ) -> Result<Vec<Option<RowMask>>> {
        let mut results = Vec::new();
        for leaf in conjunct.node.leaves() {
            let input = &conjunct.inputs()[leaf.input];
            let position = input.leaves[0];
            let all_codes =
                self.pages.file.metadata.is_all_codes(self.pages.row_group, position) == Some(true);
            let only_levels =
                matches!(&leaf.form, Form::Native(test) if matches!(**test, Test::Always(_)));
            let mut passing = None;
            if let Some(column) = input.flat.as_ref().filter(|_| all_codes && !only_levels)
                && let Some(page) = self.pages.dictionary(position, decoder).await?
                && page.header.encoding == decode::Encoding::Plain
            {
                let chunk =
                    self.pages.dictionary_chunk(position, column, page, self.is_reused(position));
                passing = self.test_dictionary(leaf, &chunk, most_native)?;
            }
            results.push(passing);
        }
        Ok(results)
    }

    /// What each leaf's `passing` entries say of a conjunct.
    pub fn dictionary_verdict(&self, conjunct: &Conjunct, passing: &[Option<RowMask>]) -> Verdict {
        let verdicts = conjunct.node.leaves().into_iter().zip(passing).map(|(leaf, passing)| {
            let Some(passing) = passing else {
                return Verdict::Unknown;
            };
            let values = match passing.count() {
                0 => Verdict::None,
                count if count == passing.len() => Verdict::All,
                _ => Verdict::Unknown,
            };
            let may_be_null = conjunct.inputs()[leaf.input].field.is_nullable();
            Verdict::with_nulls(Some(values), may_be_null, leaf.null_passes)
        });
        verdict_of(&conjunct.node, verdicts.collect())
    }

    /// Decides how to apply a conjunct, and reads what that takes. The chunks of a program are
    /// numbered from `first_chunk`.
    pub async fn bind(
        &mut self,
        conjunct: &Conjunct,
        first_chunk: usize,
        gpu: bool,
        decoder: &mut dyn Decoder,
    ) -> Result<Binding> {
        let most_native = if gpu { SMALL_DICTIONARY } else { usize::MAX };
        let mut passing = self.test_dictionaries(conjunct, most_native, decoder).await?;
        match self.dictionary_verdict(conjunct, &passing) {
            Verdict::None => return Ok(Binding::Settled(false)),
            Verdict::All => return Ok(Binding::Settled(true)),
            Verdict::Unknown => {}
        }
        let inputs = conjunct.inputs();
        if conjunct.node.has_opaque()
            || inputs.iter().any(|input| input.flat.is_none() || self.is_encrypted(input))
        {
            return Ok(Binding::Residual);
        }

        let mask = self.mask.clone();
        let needs: Vec<Need> = conjunct.leaves().map(|leaf| (leaf, false)).collect();
        self.load(&needs, &mask, decoder).await?;
        let mut chunks = Vec::new();
        for (input, column) in inputs.iter().filter_map(|input| Some((input, input.flat.as_ref()?)))
        {
            let reused = self.is_reused(input.leaves[0]);
            match self.pages.chunk(input.leaves[0], column, &mask, reused, decoder).await? {
                Some(chunk) => chunks.push(chunk),
                None => return Ok(Binding::Residual),
            }
        }
        let group = self.pages.row_group;
        for (leaf, passing) in conjunct.node.leaves().into_iter().zip(&mut passing) {
            let chunk = &chunks[leaf.input];
            let was_tried =
                self.pages.file.metadata.is_all_codes(group, inputs[leaf.input].leaves[0])
                    == Some(true);
            if !chunk.is_all_codes() {
                *passing = None;
            } else if !was_tried {
                *passing = self.test_dictionary(leaf, chunk, most_native)?;
            }
        }
        if self.dictionary_verdict(conjunct, &passing) == Verdict::None {
            return Ok(Binding::Settled(false));
        }
        Ok(match program(&conjunct.node, first_chunk, &mut passing.into_iter()) {
            Some(program) => Binding::Program(chunks, program),
            None => Binding::Residual,
        })
    }

    /// Applies a [`Binding::Settled`].
    pub fn settle(&mut self, query: &Query, passes: bool) {
        if !passes {
            query.metrics.pruned_by_dictionary.add(self.is_first().into());
            self.clear();
        }
    }
}

fn verdict_of(node: &Node, of_leaves: Vec<Verdict>) -> Verdict {
    let mut of_leaves = of_leaves.into_iter();
    prune::judge(node, 1, &mut |_| vec![of_leaves.next().unwrap_or(Verdict::Unknown)])[0]
}

/// The program for a node, if each of its leaves is native or has its `passing` entries.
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
        Node::Leaf(leaf) => {
            let codes = passing.next()?.map(Arc::new);
            let test = match &leaf.form {
                Form::Native(test) => Some(Arc::clone(test)),
                Form::Expr(_) => codes.as_ref().map(|_| None)?,
            };
            Program::Leaf(decode::Leaf {
                column: first + leaf.input,
                null_passes: leaf.null_passes,
                test,
                codes,
            })
        }
    })
}
