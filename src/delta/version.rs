//! One version of a table, and those of its files that a query has to read.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::config::ParquetOptions;
use datafusion::common::stats::Precision;
use datafusion::common::{ColumnStatistics, DFSchema, ScalarValue, Statistics};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::split_conjunction;
use delta_kernel::actions::deletion_vector::DeletionVectorDescriptor;
use delta_kernel::{Engine, KernelResult, SnapshotRef};
use object_store::ObjectMeta;
use object_store::path::Path;
use parquet::arrow::ArrowSchemaConverter;
use url::Url;

use super::actions::Actions;
use super::bounds::{self, is_lossless};
use super::schema::{plain_field, stored_field};
use crate::filter::{self, Binder, Implied};
use crate::metadata::{Input, Zones, widens};
use crate::prune::{Verdict, judge_conjunct};
use crate::{Error, Result};

/// The row count of a file for which the log has none, as [`Zones`] have it.
const UNKNOWN_ROWS: u64 = u64::MAX;

pub(crate) struct Version {
    pub number: u64,
    pub schema: SchemaRef,
    /// The partition columns, in the schema's order.
    pub keys: Vec<String>,
    pub(super) snapshot: SnapshotRef,
    /// What identifies the log's file for this version, if anything does.
    pub(super) commit: Option<(Path, ObjectMeta)>,
    pub(super) memory_size: usize,
    files: Vec<File>,
    columns: HashMap<String, Column>,
}

struct File {
    object: ObjectMeta,
    /// With the deleted ones.
    rows: u64,
    deletion_vector: Option<DeletionVectorDescriptor>,
    /// Whether its statistics are those of all its stored rows.
    is_tight: bool,
}

/// What the log says of one column in each file.
struct Column {
    position: usize,
    /// If it is a partition column.
    values: Option<ArrayRef>,
    zones: Option<Zones>,
}

impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "version {}, of {} files", self.number, self.files.len())
    }
}

fn files_of(actions: &Actions, root: &Url) -> KernelResult<Vec<File>> {
    let rows = actions.counts(&["stats_parsed", "numRecords"]);
    let rows = rows.unwrap_or_else(|| vec![None; actions.count()]);
    let tight = actions.optional(&["stats_parsed", "tightBounds"], &DataType::Boolean);
    let is_wide = |file: usize| {
        tight.as_ref().is_some_and(|own| own.is_valid(file) && !own.as_boolean().value(file))
    };
    let mut files = Vec::with_capacity(rows.len());
    for (object, deletion_vector) in
        actions.objects(root)?.into_iter().zip(actions.deletion_vectors()?)
    {
        let at = files.len();
        let is_tight = deletion_vector.is_none() && !is_wide(at);
        files.push(File {
            object,
            rows: rows[at].unwrap_or(UNKNOWN_ROWS),
            deletion_vector,
            is_tight,
        });
    }
    Ok(files)
}

impl Version {
    pub(super) fn read(
        engine: &dyn Engine,
        root: &Url,
        snapshot: SnapshotRef,
        commit: Option<(Path, ObjectMeta)>,
    ) -> KernelResult<Self> {
        let actions = Actions::read(engine, &snapshot)?;
        let files = files_of(&actions, root)?;
        let rows = Vec::from_iter(files.iter().map(|file| file.rows));
        let (table, logged) = (snapshot.table_configuration(), snapshot.schema());
        let (mode, key_names) = (table.column_mapping_mode(), table.logical_partition_columns());
        let (mut fields, mut keys, mut columns) = (Vec::new(), Vec::new(), HashMap::new());
        for (position, own) in logged.fields().enumerate() {
            let name = own.physical_name(mode);
            let (field, values, zones) = if key_names.contains(&own.name) {
                let field = plain_field(&own.name, own.data_type(), mode)?;
                let values =
                    actions.required(&["partitionValues_parsed", name], field.data_type())?;
                let zones = bounds::of_partition(&values, &rows);
                keys.push(own.name.clone());
                (field, Some(values), zones)
            } else {
                let field = stored_field(own, mode)?;
                let flat = Some(field.data_type()).filter(|own| !own.is_nested() && !own.is_null());
                let zones = flat.and_then(|flat| bounds::of_stored(&actions, name, flat, &rows));
                (field, None, zones)
            };
            columns.insert(own.name.clone(), Column { position, values, zones });
            fields.push(field);
        }
        let of_file = |file: &File| size_of::<File>() + file.object.location.as_ref().len();
        let of_zones = |own: &Zones| {
            let bounds = own.min.get_array_memory_size() + own.max.get_array_memory_size();
            bounds + size_of_val(&*own.rows) + size_of_val(&*own.nulls)
        };
        let all_zones = columns.values().filter_map(|column| column.zones.as_ref());
        let memory_size = snapshot.estimated_owned_heap_size_bytes()
            + files.iter().map(of_file).chain(all_zones.map(of_zones)).sum::<usize>();
        let (number, schema) = (snapshot.version(), Arc::new(Schema::new(fields)));
        Ok(Self { number, schema, keys, snapshot, commit, memory_size, files, columns })
    }

    pub fn field(&self, name: &str) -> Option<&Field> {
        Some(self.schema.field(self.columns.get(name)?.position))
    }

    /// A column's zones, one a file, with bounds of this type.
    fn zones(&self, name: &str, data_type: &DataType) -> Option<Zones> {
        let Zones { min, max, rows, nulls, nan } = self.columns.get(name)?.zones.as_ref()?;
        let fit = |bounds: &ArrayRef| {
            let fitted =
                widens(bounds.data_type(), data_type).then(|| cast(bounds, data_type).ok());
            fitted.flatten().unwrap_or_else(|| new_null_array(data_type, bounds.len()))
        };
        let (rows, nulls, nan) = (rows.clone(), nulls.clone(), nan.clone());
        Some(Zones { min: fit(min), max: fit(max), rows, nulls, nan })
    }

    /// The files that may have a row that passes `filters`, which read the `tested` columns. They are
    /// judged all at once, by the code that judges row groups.
    fn survivors(
        &self,
        state: &dyn Session,
        settings: &ParquetOptions,
        mut tested: Vec<Field>,
        filters: &[Expr],
    ) -> Result<Vec<usize>> {
        let mut left = Vec::from_iter(0..self.files.len());
        tested.retain(|own| self.columns.get(own.name()).is_some_and(|own| own.zones.is_some()));
        if tested.is_empty() || left.is_empty() || !settings.pruning {
            return Ok(left);
        }
        let schema = Schema::new(tested);
        let parquet = ArrowSchemaConverter::new().convert(&schema);
        let parquet = parquet.map_err(|error| Error::DataFusion(error.into()))?;
        let binder =
            Binder { schema: &schema, parquet: &parquet, row_index: None, unused_values: &[] };
        let names = DFSchema::try_from(schema.clone())?;
        // One that reads another column cannot be planned, and rules nothing out.
        let lower = |filter: &Expr| {
            let planned =
                state.create_physical_expr(unnormalize_col(filter.clone()), &names).ok()?;
            filter::conjuncts(&planned, binder, settings.max_in_list_size, Implied::Left).ok()
        };
        let zones = |input: &Input| {
            let name = schema.field(input.path[0]).name();
            self.zones(name, input.field.data_type()).expect("the columns here have zones")
        };
        for conjunct in filters.iter().flat_map(split_conjunction).filter_map(lower).flatten() {
            let verdicts = judge_conjunct(&conjunct, self.files.len(), zones);
            left.retain(|&file| verdicts[file] != Verdict::None);
        }
        Ok(left)
    }

    /// The same files for a scan of `schema`, whose columns this version has. Those with a deletion
    /// vector have its descriptor as an extension.
    pub fn files(
        &self,
        state: &dyn Session,
        settings: &ParquetOptions,
        schema: &TableSchema,
        tested: Vec<Field>,
        filters: &[Expr],
    ) -> Result<Vec<PartitionedFile>> {
        let mut values = Vec::new();
        for key in schema.table_partition_cols() {
            if let Some(own) = self.columns.get(key.name()).and_then(|own| own.values.as_ref()) {
                values.push(cast(own, key.data_type())?);
            }
        }
        let fields = schema.file_schema().fields();
        let columns = state.config().collect_statistics().then(|| {
            let zones = |own: &Field| self.zones(own.name(), own.data_type());
            Vec::from_iter(fields.iter().map(|own| (own.data_type(), zones(own))))
        });
        let mut files = Vec::new();
        for at in self.survivors(state, settings, tested, filters)? {
            let own = &self.files[at];
            let mut file = PartitionedFile::new_from_meta(own.object.clone());
            for column in &values {
                file.partition_values.push(ScalarValue::try_from_array(column, at)?);
            }
            if let Some(vector) = &own.deletion_vector {
                file.extensions.insert(vector.clone());
            }
            if let Some(columns) = columns.as_ref().filter(|_| own.rows != UNKNOWN_ROWS) {
                let describe = |(data_type, zones): &(&DataType, Option<Zones>)| {
                    own.describe(data_type, zones.as_ref(), at)
                };
                file.statistics = Some(Arc::new(Statistics {
                    num_rows: Precision::Exact(own.rows as usize),
                    total_byte_size: Precision::Absent,
                    column_statistics: columns.iter().map(describe).collect(),
                }));
            }
            files.push(file);
        }
        Ok(files)
    }
}

impl File {
    /// What the optimizer is told of a column, given its `zones`, of which this file's is `at`.
    fn describe(&self, data_type: &DataType, zones: Option<&Zones>, at: usize) -> ColumnStatistics {
        let mut column = ColumnStatistics::new_unknown();
        if let Some(width) = data_type.primitive_width() {
            column.byte_size = Precision::Exact(width.saturating_mul(self.rows as usize));
        }
        let Some(zones) = zones else {
            return column;
        };
        if let Some(nulls) = zones.nulls[at] {
            column.null_count = Precision::Exact(nulls as usize);
        }
        let bound = |bounds: &ArrayRef| match ScalarValue::try_from_array(bounds, at) {
            Ok(value) if value.is_null() || zones.nan[at] => Precision::Absent,
            Ok(value) if is_lossless(data_type) => Precision::Exact(value),
            Ok(value) => Precision::Inexact(value),
            Err(_) => Precision::Absent,
        };
        (column.min_value, column.max_value) = (bound(&zones.min), bound(&zones.max));
        if self.is_tight { column } else { column.to_inexact() }
    }
}
