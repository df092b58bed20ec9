//! The plan for a table whose files are listed afresh for each query.

use std::sync::Arc;

use arrow::datatypes::{Fields, Schema};
use datafusion::catalog::{ScanArgs, Session};
use datafusion::common::config::TableParquetOptions;
use datafusion::common::{DFSchema, Result, ScalarValue, Statistics, project_schema};
use datafusion::datasource::TableProvider;
use datafusion::datasource::listing::{ListingTable, PartitionedFile};
use datafusion::datasource::physical_plan::FileScanConfigBuilder;
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::{Partitioning, create_physical_partitioning};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion_datasource::compute_all_files_statistics;
use futures::StreamExt;

use super::HybridScanExec;
use super::columns::{Columns, Kept};
use super::exec::Placement;
use super::groups::{DeclaredGroups, common_order, grouped};
use super::source::HybridSource;
use super::statistics::{Describer, Missing};
use crate::Error;
use crate::files::{Choice, Conflict, Finder, Findings, Found, Partitions};
use crate::metadata::{FileMetadata, Int96};
use crate::scan::PlannedFooter;

/// A plan keeps footers of up to this many bytes for its scan. The cache may not hold them all.
const KEPT_FOOTERS: usize = 256 << 20;
/// Files of one kind are described together, until their footers take this many bytes.
const DESCRIBED_AT_ONCE: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Listed {
    /// It holds the locations, the schema and all that was declared, and plans inserts. Its own
    /// listing is never used for a scan.
    pub stock: ListingTable,
    pub choice: Choice,
    pub findings: Findings,
}

impl Listed {
    pub fn partition_names(&self) -> Vec<&str> {
        self.stock.options().table_partition_cols.iter().map(|(name, _)| name.as_str()).collect()
    }

    /// The position of the first partition column.
    fn first_partition(&self) -> usize {
        self.stock.schema().fields().len() - self.stock.options().table_partition_cols.len()
    }

    /// Planning takes time for each column of a scan, so it gets only those that the query reads.
    /// It gets all if something that was declared may refer to others.
    fn columns(&self, state: &dyn Session, projection: Option<&[usize]>) -> Result<Columns> {
        let options = self.stock.options();
        let needs_all = self.stock.expr_adapter_factory().is_some()
            || !options.file_sort_order.is_empty()
            || options.output_partitioning.is_some()
            || state.config_options().optimizer.preserve_file_partitions > 0;
        let kept = if needs_all { Kept::All } else { Kept::Read };
        Columns::new(&self.stock.schema(), self.first_partition(), projection, kept)
    }

    fn declared_partitioning(&self, state: &dyn Session) -> Result<Option<Partitioning>> {
        let plan = |declared| {
            let schema = DFSchema::try_from(self.stock.schema())?;
            create_physical_partitioning(
                declared,
                &schema,
                state.execution_props(),
                &Default::default(),
            )
        };
        self.stock.options().output_partitioning.as_ref().map(plan).transpose()
    }

    fn refuse_conflicts(&self, read: &Schema) -> Result<()> {
        match self
            .findings
            .conflicts
            .iter()
            .find(|conflict| read.fields().find(&conflict.column).is_some())
        {
            Some(Conflict { file, cause, .. }) => Err(Error::file(file, cause).into()),
            None => Ok(()),
        }
    }

    /// `limit` includes the rows that the query skips.
    pub async fn scan(
        &self,
        state: &dyn Session,
        parquet: &TableParquetOptions,
        args: &ScanArgs<'_>,
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let output = project_schema(
            &self.stock.schema(),
            args.projection().map(<[usize]>::to_vec).as_ref(),
        )?;
        self.refuse_conflicts(&output)?;
        let (columns, names) = (self.columns(state, args.projection())?, self.partition_names());
        let (decided, others): (Vec<&Expr>, Vec<_>) = args
            .filters()
            .unwrap_or_default()
            .iter()
            .partition(|filter| Partitions::decide(&names, filter));
        let keys = Fields::from(&self.stock.schema().fields()[self.first_partition()..]);
        let partitions = Partitions::try_new(state, keys, &decided)?;

        let locations = self.stock.table_paths();
        let finder =
            Finder::try_new(state, locations.clone(), self.choice.clone(), parquet.clone())?;
        // A declared partitioning places each file by its position among all of them.
        let (declared, unfiltered) = (self.declared_partitioning(state)?, Partitions::default());
        let mut found =
            finder.list(if declared.is_some() { &unfiltered } else { &partitions }).await?;
        let declared = declared.map(|partitioning| DeclaredGroups::new(partitioning, &found));
        self.findings.check(&mut found)?;
        // Reading the footers for their statistics shows which files are Parquet too.
        let has_statistics = state.config().collect_statistics();
        let (found, values) = match partitions.apply(&finder, &found) {
            Ok(kept) if has_statistics || !kept.0.iter().any(|file| file.is_unsure) => kept,
            Ok((kept, _)) => partitions.apply(&finder, &finder.only_parquet(kept).await?)?,
            // A folder whose value does not fit may hold only files of other kinds.
            Err(_) => partitions.apply(&finder, &finder.only_parquet(found).await?)?,
        };
        let own_keys = &columns.positions[columns.schema.file_schema().fields().len()..];
        let first_partition = self.first_partition();
        let own_values = |all: Vec<ScalarValue>| {
            own_keys.iter().map(|at| all[at - first_partition].clone()).collect()
        };
        let listed = found.iter().zip(values).map(|(file, values)| {
            PartitionedFile::new_from_meta(file.stored.meta.clone())
                .with_partition_values(own_values(values))
        });
        let (mut files, count) = (Vec::from_iter(listed), found.len());
        let mut described = count;
        if has_statistics {
            let missing = match self.stock.expr_adapter_factory() {
                Some(_) => Missing::Unknown,
                None => Missing::Null,
            };
            let describer = Describer::new(
                Arc::clone(columns.schema.file_schema()),
                Int96::of(&parquet.global),
                missing,
            );
            let enough = limit.filter(|_| others.is_empty() && declared.is_none());
            (files, described) = describe(&finder, found, files, describer, enough).await?;
        }
        if files.is_empty() {
            return Ok(Arc::new(EmptyExec::new(output)));
        }

        let schema = Arc::clone(columns.schema.table_schema());
        let ordering = self.stock.try_create_output_ordering(state.execution_props(), &[])?;
        let ordering =
            if ordering.is_empty() { Vec::from_iter(common_order(&files)) } else { ordering };
        let (groups, partitioning) = match declared {
            Some(declared) => (declared.group(files), Some(declared.partitioning)),
            None => grouped(state, &columns.schema, files, ordering.first())?,
        };
        let (groups, statistics) = match has_statistics {
            true => compute_all_files_statistics(groups, schema, true, described < count)?,
            false => (groups, Statistics::new_unknown(&schema)),
        };
        let constraints = self.stock.constraints().and_then(|all| all.project(&columns.positions));
        let source = Arc::new(HybridSource::new(columns.schema, parquet.clone()));
        let config = FileScanConfigBuilder::new(locations[0].object_store(), source)
            .with_file_groups(groups)
            .with_constraints(constraints.unwrap_or_default())
            .with_statistics(statistics)
            .with_projection_indices(Some(columns.projection))?
            .with_limit(limit)
            .with_output_ordering(ordering)
            .with_output_partitioning(partitioning)
            .with_expr_adapter(self.stock.expr_adapter_factory().cloned());
        Ok(Arc::new(HybridScanExec::new(config.build(), Placement::OneProcess)))
    }
}

/// Gives `files` their statistics and order, and drops those with no rows. It stops once it has
/// `enough` rows, and also returns how many files it has looked at.
async fn describe(
    finder: &Arc<Finder>,
    found: Vec<Found>,
    files: Vec<PartitionedFile>,
    mut describer: Describer,
    enough: Option<usize>,
) -> Result<(Vec<PartitionedFile>, usize)> {
    let (mut footers, mut described) = (finder.footers(found), Vec::with_capacity(files.len()));
    let (mut run, mut run_bytes) = (Vec::<(PartitionedFile, Arc<FileMetadata>)>::new(), 0);
    let (mut seen, mut rows, mut all_bytes) = (0, 0, 0);
    for mut file in files {
        if enough.is_some_and(|enough| seen > 0 && rows >= enough as u64) {
            break;
        }
        seen += 1;
        let footer = footers.next().await.expect("each file has an entry").1?;
        let Some(footer) = footer.filter(|footer| footer.num_rows() > 0) else {
            continue;
        };
        let is_alike = run.last().is_none_or(|(_, last)| Arc::ptr_eq(&last.head, &footer.head));
        if !is_alike || run_bytes > DESCRIBED_AT_ONCE {
            described.extend(describer.describe(std::mem::take(&mut run))?);
            run_bytes = 0;
        }
        let bytes = footer.memory_size();
        (rows, run_bytes, all_bytes) =
            (rows + footer.num_rows(), run_bytes + bytes, all_bytes + bytes);
        if all_bytes <= KEPT_FOOTERS {
            file.extensions.insert(PlannedFooter(Arc::clone(&footer)));
        }
        run.push((file, footer));
    }
    described.extend(describer.describe(run)?);
    Ok((described, seen))
}
