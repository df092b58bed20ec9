//! Opens a file: prunes its row groups by their statistics, and cuts the rest into units of work.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::compute::sort_to_indices;
use datafusion::common::config::TableParquetOptions;
use datafusion::common::parquet_config::RowGroupRangeAssignment;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::{
    ParquetAccessPlan, ParquetRowSelection, RowGroupAccess,
};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_optimizer::pruning::FilePruner;
use object_store::ObjectStore;
use object_store::path::Path;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, RowSelection};

use super::query::FilePlan;
use super::{Order, Query};
use crate::decode::RowMask;
use crate::decode::gpu::Demand;
use crate::error::guarded;
use crate::metadata::{FileMetadata, FooterOptions, MetadataCache, Source, Zones};
use crate::prune::{self, Verdict};
use crate::{Error, Result};

/// A unit is cut smaller than this only to save memory, and never to share out work.
const LEAST_SHARED: usize = 16 << 20;
/// Finding a remote chunk's pages without an index takes a request for each, so only a row group
/// larger than this is worth it.
const MOST_UNINDEXED: usize = 512 << 20;

/// An open file, with the query's plan for it.
pub(super) struct ScanFile {
    pub source: Source,
    pub metadata: Arc<FileMetadata>,
    pub plan: Arc<FilePlan>,
    /// The leaves that the scan is known to read.
    pub leaves: Vec<usize>,
    /// Whether statistics ruled out most of the file. The rest is then likely to match.
    pub is_clustered: bool,
    general: OnceLock<ArrowReaderMetadata>,
}

impl ScanFile {
    pub fn new(source: Source, metadata: Arc<FileMetadata>, plan: Arc<FilePlan>) -> Self {
        let filtered = plan.fixed.iter().flat_map(|step| step.conjunct.leaves());
        let mut leaves: Vec<_> = filtered.chain(plan.payload_leaves()).collect();
        leaves.sort_unstable();
        leaves.dedup();
        Self { source, metadata, plan, leaves, is_clustered: false, general: OnceLock::new() }
    }

    /// The file as arrow-rs needs it.
    pub fn for_arrow(&self) -> Result<&ArrowReaderMetadata> {
        if let Some(metadata) = self.general.get() {
            return Ok(metadata);
        }
        let options = ArrowReaderOptions::new().with_schema(Arc::clone(&self.plan.schema));
        let metadata =
            guarded(|| ArrowReaderMetadata::try_new(Arc::clone(self.metadata.parquet()), options))
                .map_err(|cause| Error::file(self.metadata.name(), cause))?;
        Ok(self.general.get_or_init(|| metadata))
    }
}

/// Some rows of a row group. The ends move to page boundaries when the unit is read.
#[derive(Clone)]
pub(super) struct Unit {
    pub file: Arc<ScanFile>,
    pub row_group: usize,
    pub rows: Range<u32>,
    /// The rows of the whole row group that the caller allows.
    pub selection: Option<Arc<RowMask>>,
    /// For each fixed conjunct, whether the statistics show that every row passes.
    pub settled: Vec<bool>,
}

impl Unit {
    pub fn is_whole(&self) -> bool {
        self.rows.len() == self.file.metadata.rows(self.row_group) as usize
    }

    /// Its share of the row group's pages.
    pub fn demand(&self) -> Demand {
        let metadata = &self.file.metadata;
        let share = self.rows.len() as f64 / f64::from(metadata.rows(self.row_group));
        let total = |size: &dyn Fn(usize) -> i64| {
            let sizes = self.file.leaves.iter().map(|&leaf| size(leaf).clamp(0, 1 << 40) as f64);
            (sizes.sum::<f64>() * share) as usize
        };
        Demand {
            stored_bytes: total(&|leaf| metadata.chunk(self.row_group, leaf).compressed_size()),
            plain_bytes: total(&|leaf| metadata.chunk(self.row_group, leaf).uncompressed_size()),
            values: total(&|leaf| metadata.chunk(self.row_group, leaf).num_values())
                .max(self.rows.len()),
        }
    }

    /// About the most host memory that a pass needs for it.
    pub fn bytes(&self) -> usize {
        let demand = self.demand();
        demand.stored_bytes + demand.plain_bytes + self.rows.len() / 2
    }

    /// Cuts it into as many as `parts`.
    pub fn split(self, parts: usize) -> Vec<Self> {
        let step = self.rows.len().div_ceil(parts.clamp(1, 1 << 16));
        let part = |start: u32| Self {
            rows: start..self.rows.end.min(start + step as u32),
            ..self.clone()
        };
        self.rows.clone().step_by(step).map(part).collect()
    }
}

/// How to read the footer of the file at `path`.
#[cfg_attr(not(feature = "encryption"), expect(unused_variables))]
pub(crate) async fn footer_options(
    options: &TableParquetOptions,
    runtime: &RuntimeEnv,
    path: &Path,
) -> Result<FooterOptions> {
    Ok(FooterOptions {
        size_hint: options.global.metadata_size_hint,
        #[cfg(feature = "encryption")]
        keys: match (&options.crypto.file_decryption, &options.crypto.factory_id) {
            (Some(keys), _) => Some(Arc::new(keys.clone().try_into()?)),
            (None, Some(id)) => {
                let factory = runtime.parquet_encryption_factory(id)?;
                factory
                    .get_file_decryption_properties(&options.crypto.factory_options, path)
                    .await?
            }
            (None, None) => None,
        },
    })
}

/// Opens the files of one scan.
pub(crate) struct Opener {
    pub query: Arc<Query>,
    pub runtime: Arc<RuntimeEnv>,
    pub store: Arc<dyn ObjectStore>,
    pub cache: MetadataCache,
    pub local: bool,
    /// The rows that each partition returns at most.
    pub limit: Option<usize>,
    /// Whether any rows will do for that limit.
    pub any_rows: bool,
}

impl Opener {
    /// A file's units, in the order to read them. `sharers` partitions depend on it for work.
    pub(super) async fn open(&self, file: PartitionedFile, sharers: usize) -> Result<Vec<Unit>> {
        let (query, meta) = (&self.query, &file.object_meta);
        let options = footer_options(&query.spec.parquet, &self.runtime, &meta.location).await?;
        let traffic = Arc::clone(&query.metrics.traffic);
        let source = Source::new(Arc::clone(&self.store), meta.clone(), self.local, traffic);
        let metadata = match self.cache.get(meta).filter(|_| !options.has_keys()) {
            Some(metadata) => metadata,
            None if self.rules_out(&file)? => {
                query.metrics.files_pruned.add(1);
                return Ok(Vec::new());
            }
            None => self.cache.load(&source, meta, &options).await?,
        };
        query.metrics.files_opened.add(1);
        let allowed = allowed_rows(&file, &metadata, query.settings().row_group_range_assignment)?;
        let plan = query.plan(&metadata, &file.partition_values)?;
        let limit = self.limit.map(|limit| (limit, self.any_rows));
        units(query, ScanFile::new(source, metadata, plan), allowed, limit, sharers).await
    }

    /// Whether the statistics that the planner gathered make the footer needless.
    fn rules_out(&self, file: &PartitionedFile) -> Result<bool> {
        let spec = &self.query.spec;
        let predicate = spec.predicate.clone().filter(|_| self.query.settings().pruning);
        let pruner = predicate.and_then(|predicate| {
            FilePruner::try_new(predicate, spec.table.table_schema(), file, Default::default())
        });
        Ok(pruner.map_or(Ok(false), |mut pruner| pruner.should_prune())?)
    }
}

/// Row groups, each with the rows to read if not all.
pub(super) type Allowed = Vec<(usize, Option<Arc<RowMask>>)>;

/// The offset by which a row group belongs to one byte range of its file.
pub(super) fn anchor(
    metadata: &FileMetadata,
    row_group: usize,
    rule: RowGroupRangeAssignment,
) -> i64 {
    let group = metadata.parquet().row_group(row_group);
    let start = |leaf| metadata.chunk_range(row_group, leaf).ok().map(|range| range.start as i64);
    let mut starts = (0..group.num_columns()).filter_map(start);
    match rule {
        RowGroupRangeAssignment::StartOffset => starts.next().unwrap_or(0),
        RowGroupRangeAssignment::Midpoint => {
            let len = group
                .columns()
                .iter()
                .fold(0i64, |len, chunk| len.saturating_add(chunk.compressed_size()));
            starts.min().unwrap_or(0).saturating_add(len / 2)
        }
    }
}

/// What a file's byte range and the caller's access plan leave to read.
fn allowed_rows(
    file: &PartitionedFile,
    metadata: &FileMetadata,
    rule: RowGroupRangeAssignment,
) -> Result<Allowed> {
    let invalid = |cause: &str| Error::InvalidArgument(format!("{}: {cause}", metadata.name()));
    let groups = metadata.parquet().row_groups();
    let plan = match (
        file.extensions.get::<ParquetAccessPlan>(),
        file.extensions.get::<ParquetRowSelection>(),
    ) {
        (None, None) => ParquetAccessPlan::new_all(groups.len()),
        (Some(plan), None) if plan.len() == groups.len() => plan.clone(),
        (Some(_), None) => {
            return Err(invalid("the access plan has the wrong number of row groups"));
        }
        (None, Some(rows)) => {
            ParquetAccessPlan::try_new_from_overall_row_selection(rows.selection().clone(), groups)
                .map_err(|error| invalid(&error.strip_backtrace()))?
        }
        (Some(_), Some(_)) => {
            return Err(invalid("there is both an access plan and a row selection"));
        }
    };
    // Every row group must fall in exactly one range, even if the footer misplaces it.
    let last = file.object_meta.size as i64 - 1;
    let in_range = |group| {
        file.range
            .as_ref()
            .is_none_or(|range| range.contains(anchor(metadata, group, rule).min(last).max(0)))
    };
    let mut allowed = Vec::new();
    for (group, access) in
        plan.into_inner().into_iter().enumerate().filter(|(group, _)| in_range(*group))
    {
        match access {
            RowGroupAccess::Skip => {}
            RowGroupAccess::Scan => allowed.push((group, None)),
            RowGroupAccess::Selection(rows) => {
                let mask = mask_of(&rows, metadata.rows(group) as usize);
                let mask =
                    mask.ok_or_else(|| invalid("a row selection is not as long as its row group"))?;
                allowed.push((group, Some(Arc::new(mask))));
            }
        }
    }
    Ok(allowed)
}

fn mask_of(selection: &RowSelection, rows: usize) -> Option<RowMask> {
    let mut mask = RowMask::filled(rows, false);
    let mut start = 0usize;
    for selector in selection.iter() {
        let end = start.checked_add(selector.row_count).filter(|&end| end <= rows)?;
        mask.fill(start..end, !selector.skip);
        start = end;
    }
    (start == rows).then_some(mask)
}

/// Prunes the `allowed` row groups, and cuts the rest into units. A `limit` is a number of rows,
/// and whether any rows will do.
pub(super) async fn units(
    query: &Query,
    mut file: ScanFile,
    mut allowed: Allowed,
    limit: Option<(usize, bool)>,
    sharers: usize,
) -> Result<Vec<Unit>> {
    let (metadata, plan, metrics) =
        (Arc::clone(&file.metadata), Arc::clone(&file.plan), &query.metrics);
    allowed.retain(|(group, rows)| {
        metadata.rows(*group) > 0 && rows.as_ref().is_none_or(|rows| rows.any())
    });
    put_in_order(&mut allowed, &query.spec.order, &file)?;
    let groups: Vec<usize> = allowed.iter().map(|(group, _)| *group).collect();
    metrics.row_groups.add(groups.len());

    let dynamic = query.dynamic_steps(&plan, &mut Vec::new());
    let steps = || plan.fixed.iter().chain(&dynamic);
    let verdicts: Vec<_> = (steps().map(|step| match query.settings().pruning {
        true => prune::by_statistics(&step.conjunct, &metadata, &groups),
        false => vec![Verdict::Unknown; groups.len()],
    }))
    .collect();
    let survives =
        |index: &usize| verdicts.iter().all(|verdicts| verdicts[*index] != Verdict::None);
    let survivors: Vec<usize> = (0..groups.len()).filter(survives).collect();
    metrics.pruned_by_statistics.add(groups.len() - survivors.len());
    file.is_clustered = survivors.len() * 2 <= groups.len();

    let file = Arc::new(file);
    let unit = |index: usize| Unit {
        file: Arc::clone(&file),
        row_group: groups[index],
        rows: 0..metadata.rows(groups[index]),
        selection: allowed[index].1.clone(),
        settled: verdicts[..plan.fixed.len()]
            .iter()
            .map(|verdicts| verdicts[index] == Verdict::All)
            .collect(),
    };
    let mut units: Vec<Unit> = survivors.into_iter().map(unit).collect();
    let is_matched = |unit: &Unit| unit.settled.iter().all(|&settled| settled);
    if !plan.fixed.is_empty() {
        metrics.fully_matched.add(units.iter().filter(|unit| is_matched(unit)).count());
    }
    if let Some((limit, true)) = limit.filter(|_| dynamic.is_empty()) {
        let mut rows = 0;
        let enough = units.iter().filter(|unit| is_matched(unit)).position(|unit| {
            rows += unit.selection.as_ref().map_or(unit.rows.len(), |rows| rows.count());
            rows >= limit
        });
        if let Some(last) = enough {
            metrics.pruned_by_limit.add(units.len() - last - 1);
            units.retain(is_matched);
            units.truncate(last + 1);
        }
    }

    // Passes are sized by what the footer claims, so a claim is checked first.
    for (unit, &leaf) in
        units.iter().flat_map(|unit| file.leaves.iter().map(move |leaf| (unit, leaf)))
    {
        if metadata.chunk_range(unit.row_group, leaf)?.end > file.source.size {
            let origin = metadata.origin(&file.source.id, unit.row_group, leaf);
            return Err(origin.error("the chunk reaches past the end of the file"));
        }
    }
    let total: usize = units.iter().map(Unit::bytes).sum();
    let shared = if sharers > 1 { (total / sharers).max(LEAST_SHARED) } else { usize::MAX };
    let target = query.options.pass_bytes.min(shared).max(1);
    if query.settings().enable_page_index {
        let mut wanted = Vec::new();
        for unit in &units {
            let is_partial = limit.is_some() || unit.selection.is_some() || unit.bytes() > target;
            if is_partial || !is_matched(unit) || !dynamic.is_empty() || query.is_changing() {
                wanted.extend(file.leaves.iter().map(|&leaf| (unit.row_group, leaf, false)));
            }
            let open =
                steps().enumerate().filter(|(index, _)| unit.settled.get(*index) != Some(&true));
            for leaf in open.flat_map(|(_, step)| step.conjunct.leaves()) {
                wanted.extend([false, true].map(|bounds| (unit.row_group, leaf, bounds)));
            }
        }
        metadata.load_indexes(&file.source, wanted).await?;
    }

    let split = |unit: Unit| {
        let indexed =
            file.leaves.iter().all(|&leaf| metadata.pages(unit.row_group, leaf).is_some());
        let target =
            if indexed || file.source.is_local() { target } else { target.max(MOST_UNINDEXED) };
        let parts = unit.bytes().div_ceil(target);
        let mut parts = unit.split(parts);
        if query.spec.order == Order::Reversed {
            parts.reverse();
        }
        parts
    };
    Ok(units.into_iter().flat_map(split).collect())
}

fn put_in_order(allowed: &mut Allowed, order: &Order, file: &ScanFile) -> Result<()> {
    match order {
        Order::Stored => {}
        Order::Reversed | Order::RowGroupsReversed => allowed.reverse(),
        Order::Roughly(name, options) => {
            let Some(input) = file.plan.column(name).filter(|input| input.flat.is_some()) else {
                return Ok(());
            };
            let groups: Vec<usize> = allowed.iter().map(|(group, _)| *group).collect();
            let zones = Zones::of_row_groups(
                &file.metadata,
                input.leaves[0],
                input.field.data_type(),
                &groups,
            );
            let best = if options.descending { zones.max } else { zones.min };
            let ranks = sort_to_indices(&best, Some(*options), None)?;
            *allowed =
                ranks.values().iter().map(|&index| allowed[index as usize].clone()).collect();
        }
    }
    Ok(())
}
