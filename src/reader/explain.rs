//! What a file's indexes hold, and what they would skip.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use parking_lot::Mutex;

use super::FileReader;
use super::options::Filtered;
use crate::decode::Column;
use crate::decode::cpu::CpuDecoder;
use crate::filter::{Conjunct, keys_of};
use crate::metadata::{FileMetadata, IndexKind, table_of};
use crate::prune::{self, Observer, Pruner, Stage};
use crate::scan::row_groups::units;
use crate::scan::slice::SliceScan;
use crate::scan::unit::ScanFile;
use crate::{Error, Result};

/// What one stage does to the whole file.
#[derive(Default)]
pub(crate) struct Outcome {
    name: &'static str,
    groups: u64,
    rows: u64,
    left: u64,
    notes: BTreeSet<String>,
}

const STAGES: [(Stage, &str); 4] = [
    (Stage::Statistics, "statistics"),
    (Stage::PageIndex, "page index"),
    (Stage::BloomFilters, "bloom filters"),
    (Stage::Dictionaries, "dictionaries"),
];

/// Watches a scan's pruner.
struct Explainer {
    metadata: Arc<FileMetadata>,
    outcomes: Mutex<[Outcome; STAGES.len()]>,
}

impl Explainer {
    fn update(&self, stage: Stage, change: impl FnOnce(&mut Outcome)) {
        if let Some(position) = STAGES.iter().position(|(own, _)| *own == stage) {
            change(&mut self.outcomes.lock()[position]);
        }
    }
}

impl Observer for Explainer {
    fn skipped(&self, stage: Stage, row_groups: usize, rows: u64) {
        self.update(stage, |outcome| {
            outcome.groups += row_groups as u64;
            outcome.rows += rows;
        });
    }

    fn tried(&self, stage: Stage, conjunct: &Conjunct, row_group: usize) {
        let obstacles = prune::obstacles(stage, conjunct, &self.metadata, row_group);
        self.update(stage, |outcome| outcome.notes.extend(obstacles));
    }
}

pub(crate) fn stage_table(outcomes: &[Outcome]) -> Result<RecordBatch> {
    table_of! { || outcomes.iter(),
        "stage": StringArray = |stage| Some(stage.name),
        "row_groups_skipped": UInt64Array = |stage| Some(stage.groups),
        "rows_skipped": UInt64Array = |stage| Some(stage.rows),
        "rows_left": UInt64Array = |stage| Some(stage.left),
        "obstacles": StringArray = |stage| Some(Vec::from_iter(stage.notes.iter().cloned()).join("; ")),
    }
}

impl FileReader {
    /// Reads the whole page index, so that [`FileMetadata::describe_pages`] can show it.
    ///
    /// [`FileMetadata::describe_pages`]: crate::FileMetadata::describe_pages
    pub async fn load_page_index(&self) -> Result<()> {
        let wanted = self
            .metadata
            .chunks()
            .flat_map(|(group, leaf)| IndexKind::BOTH.map(|kind| (group, leaf, kind)));
        self.metadata.load_indexes(&self.current().await?.0, wanted.collect()).await
    }

    /// For each row group, whether its bloom filter for the leaf `column`, a dotted path, may hold
    /// `value`: `None` if it has none, or if writers disagree on how such a value is hashed.
    ///
    /// ```
    /// # use datafusion_hybrid_scan::object_store::{ObjectStoreExt, memory::InMemory};
    /// # use datafusion_hybrid_scan::{internals::doc_file, *};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let store = std::sync::Arc::new(InMemory::new());
    /// # store.put(&"a".into(), doc_file().into()).await?;
    /// let reader = FileReader::open(store, &"a".into(), ReadOptions::new()).await?;
    /// assert_eq!(reader.probe_bloom_filters("id", 300.into()).await?[1], Some(true));
    ///
    /// let stages = reader.with_options(|all| all.with_sql_filter("id = 300"))?.explain_pruning().await?;
    /// println!("{}", arrow::util::pretty::pretty_format_batches(&[stages])?);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn probe_bloom_filters(
        &self,
        column: &str,
        value: ScalarValue,
    ) -> Result<Vec<Option<bool>>> {
        let (leaf, data_type) = self.metadata.leaf(column)?;
        // A cast may round a number, and the answer would then be about another.
        let is_exact = |stored: &ScalarValue| {
            let given = value.data_type();
            !given.is_numeric() || stored.cast_to(&given).is_ok_and(|back| back == value)
        };
        let stored = value.cast_to(&data_type).ok();
        let Some(stored) = stored.filter(|stored| !stored.is_null() && is_exact(stored)) else {
            return Err(Error::InvalidArgument(format!(
                "{value} is not a value of {column}, which is {data_type}"
            )));
        };
        let (stored, leaves) = (stored.to_array()?, self.metadata.head.leaves());
        let probes = match keys_of(&stored) {
            Some(keys) => Column::new(&leaves.column(leaf), &data_type)
                .and_then(|column| prune::physical_bytes(&column, keys[0]?)),
            None => cast(&stored, &DataType::Binary)
                .ok()
                .map(|bytes| vec![bytes.as_binary::<i32>().value(0).to_vec()]),
        };
        let ((source, metadata), mut answers) = (self.current().await?, Vec::new());
        for group in 0..self.metadata.num_row_groups() {
            let filter = metadata.load_blooms(&source, group, &[leaf]).await?.remove(0);
            answers.push(
                filter
                    .zip(probes.as_ref())
                    .map(|(filter, probes)| prune::might_contain(&filter, probes)),
            );
        }
        Ok(answers)
    }

    /// What each pruning stage skips for the reader's filter, in the order that a scan applies
    /// them, and what stops a stage from skipping more. It decodes no data page.
    pub async fn explain_pruning(&self) -> Result<RecordBatch> {
        let (source, metadata) = self.current().await?;
        let outcomes = STAGES.map(|(_, name)| Outcome { name, ..Outcome::default() }).into();
        let explainer = Arc::new(Explainer { metadata: Arc::clone(&metadata), outcomes });
        let mut query = self.request.query(&[], Filtered::Yes, 1)?;
        query.pruner = Pruner::new(query.settings(), Arc::clone(&explainer) as _);

        // These are the steps of a pass, up to where it would hand pages to its decoder.
        let every_group = (0..metadata.num_row_groups()).map(|group| (group, None)).collect();
        let file = ScanFile::new(source, Arc::clone(&metadata), query.plan(&metadata, None, &[])?);
        for unit in units(&query, file, every_group, None).await? {
            let mut slice = SliceScan::start(&query, &unit).await?;
            slice.prune(&query).await?;
            let mut decoder = CpuDecoder::new(&query.metrics.decode);
            for condition in std::mem::take(&mut slice.pending) {
                if slice.mask.any() {
                    slice.bind(&query, &condition.conjunct, 0, &mut decoder).await?;
                }
            }
        }
        let (outcomes, mut left) = (&mut *explainer.outcomes.lock(), metadata.num_rows());
        for outcome in outcomes.iter_mut() {
            left -= outcome.rows;
            outcome.left = left;
        }
        stage_table(outcomes)
    }
}
