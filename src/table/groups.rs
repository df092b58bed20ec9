//! Which partition of a scan starts with which files.

use std::collections::HashMap;

use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::physical_expr::{LexOrdering, Partitioning};
use datafusion_datasource::file_scan_config::output_range_partitioning_from_split_points;
use object_store::path::Path;

use crate::files::Found;

/// The groups of a table that declares how its rows are partitioned. As in DataFusion's own tables,
/// all its files in the order of their paths are cut into equal runs.
pub(super) struct DeclaredGroups {
    pub partitioning: Partitioning,
    group_of: HashMap<Path, usize>,
}

impl DeclaredGroups {
    pub fn new(partitioning: Partitioning, all: &[Found]) -> Self {
        let mut paths = Vec::from_iter(all.iter().map(|file| file.stored.meta.location.clone()));
        paths.sort_unstable();
        let each = paths.len().div_ceil(partitioning.partition_count().max(1));
        let group_of = paths.into_iter().enumerate().map(|(at, path)| (path, at / each)).collect();
        Self { partitioning, group_of }
    }

    pub fn group(&self, files: Vec<PartitionedFile>) -> Vec<FileGroup> {
        let mut groups = vec![FileGroup::default(); self.partitioning.partition_count().max(1)];
        files.into_iter().for_each(|file| groups[self.group_of[file.path()]].push(file));
        groups
    }
}

/// Shares out the files among partitions, and says if those then divide the rows by their values.
pub(super) fn grouped(
    state: &dyn Session,
    schema: &TableSchema,
    files: Vec<PartitionedFile>,
    ordering: Option<&LexOrdering>,
) -> Result<(Vec<FileGroup>, Option<Partitioning>)> {
    let (settings, table) = (state.config_options(), schema.table_schema());
    let wanted = settings.execution.target_partitions.max(1);
    let least = settings.optimizer.preserve_file_partitions;
    if least > 0 && !schema.table_partition_cols().is_empty() {
        let (groups, points) =
            FileGroup::new(files.clone()).group_by_partition_values_with_split_points(wanted);
        if groups.len() >= least {
            let keys = schema.table_partition_cols().iter().cloned().collect();
            return Ok((
                groups,
                output_range_partitioning_from_split_points(table, &keys, points)?,
            ));
        }
    }
    let groups = in_runs(files, wanted);
    let sorted = ordering.filter(|_| settings.execution.split_file_groups_by_statistics).and_then(
        |ordering| {
            FileScanConfig::split_groups_by_statistics_with_target_partitions(
                table, &groups, ordering, wanted,
            )
            .ok()
        },
    );
    Ok((sorted.filter(|sorted| sorted.len() <= wanted).unwrap_or(groups), None))
}

/// So many groups of consecutive files, or fewer.
fn in_runs(files: Vec<PartitionedFile>, count: usize) -> Vec<FileGroup> {
    let (each, mut files) = (files.len().div_ceil(count), files.into_iter());
    let next = || {
        Some(FileGroup::new(files.by_ref().take(each).collect())).filter(|group| !group.is_empty())
    };
    std::iter::from_fn(next).collect()
}

/// The sort keys that all files start with.
pub(super) fn common_order(files: &[PartitionedFile]) -> Option<LexOrdering> {
    let first = files.first()?.ordering.as_ref()?;
    let shared = |file: &PartitionedFile| {
        file.ordering.iter().flatten().zip(first).take_while(|(own, first)| own == first).count()
    };
    LexOrdering::new(first.iter().take(files.iter().map(shared).min()?).cloned())
}
