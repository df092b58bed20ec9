//! The plan for a table whose files are known without a listing.

use std::sync::Arc;

use arrow::datatypes::{Field, FieldRef};
use datafusion::catalog::Session;
use datafusion::common::config::TableParquetOptions;
use datafusion::common::stats::Precision;
use datafusion::common::{Result, ScalarValue, Statistics, plan_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, FileScanConfigBuilder};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::Expr;
use datafusion_datasource::compute_all_files_statistics;

use super::HybridScanExec;
use super::columns::{Columns, Kept};
use super::exec::Placement;
use super::source::HybridSource;
use crate::files::Partitions;
use crate::metadata::has_mapping;

#[derive(Clone, Debug)]
pub(super) struct Given {
    pub store: ObjectStoreUrl,
    pub schema: TableSchema,
    pub files: Vec<PartitionedFile>,
}

/// Every column and row of given files.
fn source(schema: TableSchema, parquet: TableParquetOptions) -> HybridSource {
    let mut source = HybridSource::new(schema, parquet);
    source.spec.is_mapped = has_mapping(source.spec.table.file_schema().fields());
    source
}

impl HybridScanExec {
    /// As [`try_new`](Self::try_new), but it finds columns in files by their ids or stored names, as
    /// a table of [given files](crate::HybridTable::from_files) does.
    pub fn try_new_mapped(config: FileScanConfig) -> Result<Self> {
        let by_name = Self::try_new(config)?;
        let (spec, mut config) = (by_name.source().spec.clone(), by_name.config().clone());
        config.file_source = source(spec.table, spec.parquet).with(|own| {
            (own.projection, own.predicate, own.order, own.readers) =
                (spec.projection, spec.predicate, spec.order, spec.readers);
        });
        Ok(Self::new(config, Placement::OneProcess))
    }
}

impl Given {
    pub fn partition_names(&self) -> Vec<&str> {
        self.schema.table_partition_cols().iter().map(|key| key.name().as_str()).collect()
    }

    fn check_partition_values(&self) -> Result<()> {
        let expected = self.schema.table_partition_cols().len();
        match self.files.iter().find(|file| file.partition_values.len() != expected) {
            Some(file) => plan_err!("{} does not have {expected} partition values", file.path()),
            None => Ok(()),
        }
    }

    /// The files that pass those of `filters` that partition values [decide](Partitions::decide).
    pub fn filtered(&self, state: &dyn Session, filters: &[Expr]) -> Result<Self> {
        let (names, keys) = (self.partition_names(), self.schema.table_partition_cols());
        let decided = Vec::from_iter(filters.iter().filter(|own| Partitions::decide(&names, own)));
        if decided.is_empty() {
            return Ok(self.clone());
        }
        self.check_partition_values()?;
        let typed = |(value, key): (&ScalarValue, &FieldRef)| match value.data_type() {
            own if own == *key.data_type() => Ok(Some(value.clone())),
            _ => value.cast_to(key.data_type()).map(Some),
        };
        let values = |file: &PartitionedFile| {
            file.partition_values.iter().zip(keys).map(typed).collect::<Result<Vec<_>>>()
        };
        let values = self.files.iter().map(values).collect::<Result<Vec<_>>>()?;
        // A filter is shown nulls for the columns that it does not read.
        let nullable = keys.iter().map(|key| Field::clone(key).with_nullable(true)).collect();
        let passes = Partitions::try_new(state, nullable, &decided)?.test(&values)?;
        let kept = self.files.iter().zip(passes).filter(|(_, passes)| *passes);
        let files = kept.map(|(file, _)| file.clone()).collect();
        Ok(Self { store: self.store.clone(), schema: self.schema.clone(), files })
    }

    /// A scan of the files, in as many as `partitions`.
    pub fn into_scan(
        self,
        parquet: &TableParquetOptions,
        partitions: usize,
        projection: Option<&[usize]>,
        limit: Option<usize>,
    ) -> Result<HybridScanExec> {
        self.check_partition_values()?;
        let Self { store, schema: table, mut files } = self;
        let (first_partition, is_plain) =
            (table.file_schema().fields().len(), table.virtual_columns().is_empty());
        let kept = if is_plain { Kept::Read } else { Kept::All };
        let Columns { schema, positions, projection } =
            Columns::new(table.table_schema(), first_partition, projection, kept)?;
        let schema = if is_plain { schema } else { table };

        // A file with no rows would lend its partition values to the table's bounds.
        files.retain(|file| {
            file.statistics.as_ref().is_none_or(|own| own.num_rows != Precision::Exact(0))
        });
        let has_statistics = is_plain && files.iter().all(|file| file.statistics.is_some());
        let has_ranges = files.iter().any(|file| file.range.is_some());
        let (stored, keys) = positions.split_at(schema.file_schema().fields().len());
        let keys = &keys[..schema.table_partition_cols().len()];
        let narrow = |mut file: PartitionedFile| {
            let value = |&at: &usize| file.partition_values[at - first_partition].clone();
            let values = keys.iter().map(value).collect();
            (file.partition_values, file.ordering) = (values, None);
            match file.statistics.take() {
                Some(all) => file.with_statistics(Arc::new(of_columns(&all, stored))),
                None => file,
            }
        };
        let mut groups =
            FileGroup::new(files.into_iter().map(narrow).collect()).split_files(partitions.max(1));
        groups.resize_with(groups.len().max(1), FileGroup::default);
        let all = Arc::clone(schema.table_schema());
        let (groups, statistics) = match has_statistics && !has_ranges {
            true => compute_all_files_statistics(groups, all, true, false)?,
            false => (groups, Statistics::new_unknown(&all)),
        };
        let config = FileScanConfigBuilder::new(store, Arc::new(source(schema, parquet.clone())))
            .with_file_groups(groups)
            .with_statistics(statistics)
            .with_projection_indices(Some(projection))?
            .with_limit(limit);
        Ok(HybridScanExec::new(config.build(), Placement::OneProcess))
    }
}

/// What a file's statistics say of some of its columns.
fn of_columns(all: &Statistics, columns: &[usize]) -> Statistics {
    let column = |&at: &usize| all.column_statistics.get(at).cloned().unwrap_or_default();
    Statistics {
        num_rows: all.num_rows,
        total_byte_size: all.total_byte_size.to_inexact(),
        column_statistics: columns.iter().map(column).collect(),
    }
}
