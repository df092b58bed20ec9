//! A predicate and metadata to the files, row groups and rows that may pass.
//!
//! There is one [`Pruner`], whose [`Stage`]s each take what the one before has left:
//!
//! ```text
//! files ─▶ Files ─▶ row groups ─▶ Statistics ─▶ PageIndex ─▶ BloomFilters ─▶ Dictionaries ─▶ rows
//!          `file`                 `row_groups`  └─────── `rows` ─────────┘   `dictionaries`
//! ```
//!
//! A scan runs the stages that its settings allow, and a step of the step-by-step reader runs one.
//! An [`Observer`] is told what each did: the scan's metrics, or `hscan inspect --where`.

mod bloom;
mod dictionary;
mod obstacles;
mod pages;
mod statistics;
mod verdict;

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::config::ParquetOptions;
use parking_lot::Mutex;
use parquet::bloom_filter::Sbbf;

pub(crate) use self::bloom::{bloom_leaves, might_contain, physical_bytes};
pub(crate) use self::dictionary::{PassingEntries, reads_values};
pub(crate) use self::obstacles::obstacles;
pub(crate) use self::statistics::judge_conjunct;
pub(crate) use self::verdict::Verdict;
use crate::Result;
use crate::decode::{Chunk, RowMask};
use crate::filter::Conjunct;
use crate::io::Source;
use crate::metadata::{FileMetadata, IndexKind, Input, Zones};

/// A bloom filter up to this size is read even if it is larger than its column chunk.
const SMALL_BLOOM_FILTER: i64 = 64 << 10;

/// The ways to skip rows, in the order that they are tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Partition values, and the statistics that the planner has of a whole file.
    Files,
    /// The statistics of row groups.
    Statistics,
    PageIndex,
    BloomFilters,
    Dictionaries,
}

/// Is told what each stage does.
pub(crate) trait Observer: Send + Sync {
    /// A stage has ruled out `rows`, and with them all of so many `zones`: files for
    /// [`Stage::Files`], and row groups for the others.
    fn skipped(&self, stage: Stage, zones: usize, rows: u64);

    /// A stage has tried a conjunct on a row group, which is still to be read.
    fn tried(&self, _stage: Stage, _conjunct: &Conjunct, _row_group: usize) {}
}

/// The bloom filters of one row group that have been read, by leaf.
pub(crate) type BloomFilters = Mutex<HashMap<usize, Option<Arc<Sbbf>>>>;

/// Consecutive rows of one row group, of which some may pass.
pub(crate) struct Candidate<'a> {
    pub metadata: &'a FileMetadata,
    pub source: &'a Source,
    pub row_group: usize,
    pub bloom_filters: &'a BloomFilters,
    /// The row that bit 0 of `mask` stands for.
    pub first_row: u32,
    pub mask: &'a mut RowMask,
}

/// A row group that its statistics do not rule out.
pub(crate) struct Survivor {
    /// Its position among those that were given.
    pub position: usize,
    /// For each conjunct, whether the statistics show that every row passes.
    pub settled: Vec<bool>,
}

/// Runs the stages.
#[derive(Clone)]
pub(crate) struct Pruner {
    stages: Vec<Stage>,
    observer: Arc<dyn Observer>,
}

impl Pruner {
    /// With the stages that `settings` leave on.
    pub fn new(settings: &ParquetOptions, observer: Arc<dyn Observer>) -> Self {
        let stages = [
            (Stage::Files, settings.pruning),
            (Stage::Statistics, settings.pruning),
            (Stage::PageIndex, settings.enable_page_index),
            (Stage::BloomFilters, settings.bloom_filter_on_read),
            (Stage::Dictionaries, true),
        ];
        let stages = stages.into_iter().filter_map(|(stage, is_on)| is_on.then_some(stage));
        Self { stages: stages.collect(), observer }
    }

    /// With one stage alone.
    pub fn only(stage: Stage, observer: Arc<dyn Observer>) -> Self {
        Self { stages: vec![stage], observer }
    }

    pub fn runs(&self, stage: Stage) -> bool {
        self.stages.contains(&stage)
    }

    /// Whether a file may have a row that passes, given what is known of each of its columns.
    pub fn file(&self, conjuncts: &[&Conjunct], zone: impl Fn(&Input) -> Zones) -> bool {
        let rules_out =
            |conjunct: &&Conjunct| judge_conjunct(conjunct, 1, &zone)[0] == Verdict::None;
        let is_skipped = self.runs(Stage::Files) && conjuncts.iter().any(rules_out);
        self.observer.skipped(Stage::Files, is_skipped.into(), 0);
        !is_skipped
    }

    fn statistics(
        &self,
        conjunct: &Conjunct,
        file: &FileMetadata,
        groups: &[usize],
    ) -> Vec<Verdict> {
        if !self.runs(Stage::Statistics) {
            return vec![Verdict::Unknown; groups.len()];
        }
        judge_conjunct(conjunct, groups.len(), |input| {
            Zones::of_row_groups(file, input.leaves[0], input.field.data_type(), groups)
        })
    }

    /// Those of `groups` that their statistics leave.
    pub fn row_groups(
        &self,
        conjuncts: &[&Conjunct],
        metadata: &FileMetadata,
        groups: &[usize],
    ) -> Vec<Survivor> {
        let verdicts: Vec<_> =
            conjuncts.iter().map(|conjunct| self.statistics(conjunct, metadata, groups)).collect();
        let (mut survivors, mut skipped_rows) = (Vec::new(), 0);
        for (position, &group) in groups.iter().enumerate() {
            let own = || verdicts.iter().map(|verdicts| verdicts[position]);
            if own().any(|verdict| verdict == Verdict::None) {
                skipped_rows += u64::from(metadata.rows(group));
                continue;
            }
            self.note_tried(Stage::Statistics, conjuncts, group);
            let settled = own().map(|verdict| verdict == Verdict::All).collect();
            survivors.push(Survivor { position, settled });
        }
        self.observer.skipped(Stage::Statistics, groups.len() - survivors.len(), skipped_rows);
        survivors
    }

    /// The statistics stage for a conjunct that has turned up after its row group's turn, as those
    /// of a dynamic filter do.
    pub fn late_conjunct(&self, conjunct: &Conjunct, candidate: &mut Candidate) -> Verdict {
        let verdict = self.statistics(conjunct, candidate.metadata, &[candidate.row_group])[0];
        if verdict == Verdict::None {
            self.rule_out(Stage::Statistics, candidate);
        }
        verdict
    }

    /// Narrows a candidate by the page index, and then by bloom filters.
    pub async fn rows(&self, conjuncts: &[&Conjunct], candidate: &mut Candidate<'_>) -> Result<()> {
        for stage in [Stage::PageIndex, Stage::BloomFilters] {
            if !self.runs(stage) || conjuncts.is_empty() || !candidate.mask.any() {
                continue;
            }
            match stage {
                Stage::PageIndex => self.page_index(conjuncts, candidate).await?,
                _ => self.bloom_filters(conjuncts, candidate).await?,
            }
            if candidate.mask.any() {
                self.note_tried(stage, conjuncts, candidate.row_group);
            }
        }
        Ok(())
    }

    async fn page_index(
        &self,
        conjuncts: &[&Conjunct],
        candidate: &mut Candidate<'_>,
    ) -> Result<()> {
        let Candidate { metadata, source, row_group, first_row, .. } = *candidate;
        let leaves = conjuncts.iter().flat_map(|conjunct| conjunct.leaves());
        let wanted = leaves.flat_map(|leaf| IndexKind::BOTH.map(|kind| (row_group, leaf, kind)));
        metadata.load_indexes(source, wanted.collect()).await?;
        let (before, rows) =
            (candidate.mask.count(), first_row..first_row + candidate.mask.len() as u32);
        for conjunct in conjuncts {
            if let Some(survivors) = pages::survivors(conjunct, metadata, row_group, rows.clone()) {
                candidate.mask.intersect(&survivors);
            }
        }
        let after = candidate.mask.count();
        let row_groups = usize::from(after == 0 && first_row == 0);
        self.observer.skipped(Stage::PageIndex, row_groups, (before - after) as u64);
        Ok(())
    }

    async fn bloom_filters(
        &self,
        conjuncts: &[&Conjunct],
        candidate: &mut Candidate<'_>,
    ) -> Result<()> {
        let Candidate { metadata, source, row_group, bloom_filters, .. } = *candidate;
        // One that the caller has brought costs nothing more to use.
        let is_worth_reading = |&leaf: &usize| {
            let chunk = metadata.chunk(row_group, leaf);
            let most = chunk.stored_bytes.max(SMALL_BLOOM_FILTER);
            source.is_given() || chunk.bloom_len.get().is_none_or(|len| i64::from(len) <= most)
        };
        let mut leaves = bloom_leaves(conjuncts, metadata, row_group);
        if leaves.is_empty() {
            return Ok(());
        }
        leaves.retain(|leaf| is_worth_reading(leaf) && !bloom_filters.lock().contains_key(leaf));
        let read = metadata.load_blooms(source, row_group, &leaves).await?;
        let mut filters = bloom_filters.lock();
        filters.extend(leaves.into_iter().zip(read.into_iter().map(|read| read.map(Arc::new))));
        let filter = |leaf| filters.get(&leaf)?.as_deref();
        if conjuncts.iter().any(|conjunct| bloom::verdict(conjunct, filter) == Verdict::None) {
            self.rule_out(Stage::BloomFilters, candidate);
        }
        Ok(())
    }

    /// Tests a conjunct on the dictionaries of those of its inputs whose pages all hold codes, and
    /// adds what it finds to `passing`. A native test is run on up to `most_native` entries.
    ///
    /// The scan calls this for one conjunct at a time, just before it would read that conjunct's
    /// pages, so that it reads no dictionary of a row group that an earlier conjunct has emptied.
    pub fn dictionaries(
        &self,
        conjunct: &Conjunct,
        dictionaries: &[Option<&Chunk>],
        most_native: usize,
        passing: &mut PassingEntries,
        candidate: &mut Candidate,
    ) -> Verdict {
        passing.test(conjunct, dictionaries, most_native, candidate.mask.count());
        let verdict = passing.verdict(conjunct);
        match verdict {
            Verdict::None => self.rule_out(Stage::Dictionaries, candidate),
            _ => self.observer.tried(Stage::Dictionaries, conjunct, candidate.row_group),
        }
        verdict
    }

    fn note_tried(&self, stage: Stage, conjuncts: &[&Conjunct], row_group: usize) {
        conjuncts.iter().for_each(|conjunct| self.observer.tried(stage, conjunct, row_group));
    }

    fn rule_out(&self, stage: Stage, candidate: &mut Candidate) {
        let (rows, len) = (candidate.mask.count(), candidate.mask.len());
        // A row group that is read in parts counts with its first.
        let row_groups = usize::from(candidate.first_row == 0 && rows > 0);
        self.observer.skipped(stage, row_groups, rows as u64);
        *candidate.mask = RowMask::filled(len, false);
    }
}
