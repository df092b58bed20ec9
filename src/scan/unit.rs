//! The work that an open file is divided into.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::{Fields, Schema};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};

use super::query::FilePlan;
use crate::decode::{Demand, RowMask};
use crate::error::guarded;
use crate::io::Source;
use crate::metadata::{FileMetadata, IndexKind, with_stored_names};
use crate::prune::BloomFilters;
use crate::{Error, Result};

/// Finding a remote chunk's pages without an index means fetching it twice, which only a row group
/// larger than this is worth.
const MOST_UNINDEXED: usize = 512 << 20;

/// An open file, with the query's plan for it.
pub(crate) struct ScanFile {
    pub source: Arc<Source>,
    pub metadata: Arc<FileMetadata>,
    pub plan: Arc<FilePlan>,
    /// Whether statistics ruled out most of the file. The rest is then likely to match.
    pub is_clustered: bool,
    for_arrow: OnceLock<ArrowReaderMetadata>,
}

impl ScanFile {
    pub fn new(source: Arc<Source>, metadata: Arc<FileMetadata>, plan: Arc<FilePlan>) -> Self {
        Self { source, metadata, plan, is_clustered: false, for_arrow: OnceLock::new() }
    }

    /// The file as arrow-rs needs it to read encrypted columns.
    pub fn for_arrow(&self) -> Result<&ArrowReaderMetadata> {
        if let Some(metadata) = self.for_arrow.get() {
            return Ok(metadata);
        }
        let fields = self.plan.schema.fields().iter().zip(self.plan.stored.fields());
        let fields: Fields =
            fields.map(|(fitted, stored)| with_stored_names(fitted, stored)).collect();
        let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
        let metadata =
            guarded(|| ArrowReaderMetadata::try_new(Arc::clone(self.metadata.parquet()), options))
                .map_err(|cause| Error::file(self.metadata.name(), cause))?;
        Ok(self.for_arrow.get_or_init(|| metadata))
    }
}

/// A row group that is to be read, and what all its units share.
pub(crate) struct ScanGroup {
    pub file: Arc<ScanFile>,
    /// Its position in the file.
    pub index: usize,
    /// The rows that the caller allows, if not all.
    pub allowed: Option<Arc<RowMask>>,
    /// Set if a limit needs only so many first rows. Its pages are then found only that far.
    pub cut_short: Option<u32>,
    /// For each fixed conjunct, whether the statistics show that every row passes.
    pub settled: Vec<bool>,
    /// For all its rows.
    demand: Demand,
    pub bloom_filters: BloomFilters,
    /// Units of a remote row group take turns to read what they all need, so that it is read once.
    pub turn: tokio::sync::Mutex<()>,
}

impl ScanGroup {
    pub fn rows(&self) -> u32 {
        self.file.metadata.rows(self.index)
    }

    /// Whether it pays to find a chunk's pages by their headers.
    pub fn may_walk(&self, leaf: usize) -> bool {
        self.file.metadata.is_walkable(self.index, leaf)
            && (!self.file.source.is_remote() || self.demand.page_bytes() > MOST_UNINDEXED)
    }

    /// Whether a part of a chunk can be read without the rest.
    pub fn is_divisible(&self, leaf: usize) -> bool {
        let index = self.file.metadata.index_range(self.index, leaf, IndexKind::Offsets);
        index.is_some() || self.may_walk(leaf)
    }
}

/// Some rows of a row group. The ends move to page boundaries when the unit is read.
#[derive(Clone)]
pub(crate) struct Unit {
    pub group: Arc<ScanGroup>,
    pub rows: Range<u32>,
}

impl Unit {
    /// All of a row group, which has at least one row.
    pub fn whole(
        file: &Arc<ScanFile>,
        index: usize,
        allowed: Option<Arc<RowMask>>,
        settled: Vec<bool>,
    ) -> Self {
        let chunks = file.plan.leaves.iter().map(|&leaf| file.metadata.chunk(index, leaf));
        let group = ScanGroup {
            file: Arc::clone(file),
            index,
            allowed,
            cut_short: None,
            settled,
            demand: chunks.map(|chunk| chunk.demand()).sum(),
            bloom_filters: BloomFilters::default(),
            turn: tokio::sync::Mutex::default(),
        };
        Self { rows: 0..group.rows(), group: Arc::new(group) }
    }

    /// Keeps only the first `rows` of a unit that is still the only one of its row group.
    pub fn cut_short(&mut self, rows: u32) {
        Arc::get_mut(&mut self.group).expect("it is the only unit").cut_short = Some(rows);
        self.rows.end = rows;
    }

    pub fn file(&self) -> &Arc<ScanFile> {
        &self.group.file
    }

    pub fn is_whole(&self) -> bool {
        self.rows.len() == self.group.rows() as usize
    }

    /// Its share of the row group's pages.
    pub fn demand(&self) -> Demand {
        let mut demand =
            self.group.demand.scaled(self.rows.len() as f64 / f64::from(self.group.rows()));
        demand.index_bytes += self.mask_bytes();
        demand
    }

    /// A bit a row, for each of the few masks that a pass has at once.
    fn mask_bytes(&self) -> usize {
        self.rows.len() / 2
    }

    /// About the most host memory that a pass needs for it.
    pub fn bytes(&self) -> usize {
        self.demand().page_bytes().saturating_add(self.mask_bytes())
    }

    /// The bytes of the chunks that each part of it would have to read whole.
    pub fn indivisible_bytes(&self) -> usize {
        let ScanGroup { file, index, .. } = &*self.group;
        let leaves = file.plan.leaves.iter().filter(|&&leaf| !self.group.is_divisible(leaf));
        let demand: Demand = leaves.map(|&leaf| file.metadata.chunk(*index, leaf).demand()).sum();
        demand.page_bytes()
    }
}
