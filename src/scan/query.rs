//! What a scan is asked for, and its plan for each kind of file.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::atomic::{AtomicIsize, AtomicUsize};
use std::sync::{Arc, OnceLock};

use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::common::config::{ParquetOptions, TableParquetOptions};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::ParquetFileReaderFactory;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::functions::core::file_row_index::FileRowIndexFunc;
use datafusion::functions::core::input_file_name::InputFileNameFunc;
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{
    PhysicalExpr, PhysicalExprRef, PhysicalExprSimplifier, conjunction, split_conjunction,
};
use datafusion::physical_expr_adapter::rewrite::{
    expr_references_scalar_udf, rewrite_file_row_index_expr, rewrite_input_file_name_in_projection,
};
use datafusion::physical_expr_adapter::schema_rewriter::replace_columns_with_literals_keeping_metadata;
use datafusion::physical_expr_adapter::{
    DefaultPhysicalExprAdapterFactory, PhysicalExprAdapter, PhysicalExprAdapterFactory,
};
use parking_lot::Mutex;
use parquet::schema::types::SchemaDescPtr;

use super::condition::{Condition, Tally};
use super::file_filter::{FileFilter, Known};
use super::progress::Progress;
use super::spare::Cores;
use super::{HybridScanOptions, Metrics};
use crate::aggregate::{FoldPlan, Folding};
use crate::filter::{self, Binder, Bound, Conjunct, Implied};
use crate::metadata::{
    FileMetadata, Input, Int96, decoded_schema, file_schema, hollowed_fields, mapped,
};
use crate::prune::Pruner;
use crate::variant::{VariantGet, unshredded_schema, unused_values};
use crate::{Error, Result};

/// Plans kept for files to come. Files of one kind are mostly listed together.
const KEPT_PLANS: usize = 32;

/// The order to read a file's rows in.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Order {
    #[default]
    Stored,
    /// Exactly back to front.
    Reversed,
    /// The last row group first.
    RowGroupsReversed,
    /// Row groups by their bounds on a column, so that a top-k finds its rows early.
    Roughly(String, SortOptions),
}

/// The part of a query that the plan decides.
#[derive(Clone, Debug)]
pub(crate) struct QuerySpec {
    pub table: TableSchema,
    pub projection: ProjectionExprs,
    pub predicate: Option<PhysicalExprRef>,
    pub order: Order,
    pub parquet: TableParquetOptions,
    /// A caller's own way to read the files, in place of the store.
    pub readers: Option<Arc<dyn ParquetFileReaderFactory>>,
    /// Whether the table's columns are found in a file by their [ids or stored names](mapped).
    pub is_mapped: bool,
}

/// One execution of a scan, shared by its partitions.
pub(crate) struct Query {
    pub spec: QuerySpec,
    pub output: SchemaRef,
    pub options: HybridScanOptions,
    pub batch_size: usize,
    pub metrics: Arc<Metrics>,
    pub cores: Arc<Cores>,
    pub progress: Progress,
    pub pruner: Pruner,
    file_filter: OnceLock<Option<FileFilter>>,
    /// The table's own way of fitting expressions to a file, if it has one.
    adapter: Option<Arc<dyn PhysicalExprAdapterFactory>>,
    fixed: Vec<PhysicalExprRef>,
    dynamic: Vec<PhysicalExprRef>,
    names_file: bool,
    reaches_into_variants: bool,
    /// The column that stands for a row's position in its file, if the query uses that.
    row_index: Option<FieldRef>,
    plans: Mutex<VecDeque<Arc<FilePlan>>>,
    /// By dynamic filter, if any, then by the conjunct's columns and kind: a key that holds
    /// across files and across a dynamic filter's versions.
    tallies: Mutex<HashMap<String, Arc<Mutex<Tally>>>>,
    /// A top-k tightens its dynamic filter as it sees rows. So a pass can return a few rows, apply
    /// the tighter filter to the rest, and go on in that way. This goes up by one each time that has
    /// removed over half of the rest, and down otherwise. Passes do it while it is above zero.
    pub(super) piece_credit: AtomicIsize,
    /// Set if the scan returns states. Its projection is then the expressions of this.
    pub folding: Option<Arc<Folding>>,
    /// How often a decoder has given up a calculation.
    pub(super) calls_given_up: AtomicUsize,
}

type Generation = (u64, Vec<Condition>);

/// The query, for files that share a schema and partition values.
pub(crate) struct FilePlan {
    /// The file's own names and types.
    pub stored: SchemaRef,
    parquet: SchemaDescPtr,
    constants: HashMap<String, ScalarValue>,
    /// See [`Binder::unused_values`].
    unused_values: Vec<usize>,
    /// The types that the columns are read as.
    pub schema: SchemaRef,
    /// The same as the table sees them, and the row index.
    readable: SchemaRef,
    row_index: Option<FieldRef>,
    adapter: Arc<dyn PhysicalExprAdapter>,
    pub fixed: Vec<Condition>,
    /// For each dynamic filter, the generation last seen and its conjuncts.
    dynamic: Vec<Mutex<Option<Generation>>>,
    pub projection: Bound,
    /// How the projection's inputs are folded, if they are.
    pub fold: Option<Arc<FoldPlan>>,
    /// The leaves that are returned, in the file's order.
    returned_leaves: Vec<usize>,
    /// Those, and the leaves that the fixed conjuncts test.
    pub leaves: Vec<usize>,
}

impl Query {
    pub fn try_new(
        spec: QuerySpec,
        adapter: Option<Arc<dyn PhysicalExprAdapterFactory>>,
        options: HybridScanOptions,
        batch_size: usize,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        let conjuncts = spec.predicate.iter().flat_map(split_conjunction).cloned();
        let (dynamic, fixed) = conjuncts.partition(|expr| expr.is::<DynamicFilterPhysicalExpr>());
        let names_file = spec
            .projection
            .iter()
            .any(|column| expr_references_scalar_udf::<InputFileNameFunc>(&column.expr));
        let exprs = Vec::from_iter(spec.projection.expr_iter().chain(spec.predicate.clone()));
        let numbers_rows = exprs.iter().any(expr_references_scalar_udf::<FileRowIndexFunc>);
        let own = numbers_rows
            .then(|| Arc::new(Field::new("__hybrid_scan_row_index", DataType::Int64, true)));
        Ok(Self {
            row_index: spec.table.virtual_columns().first().cloned().or(own),
            output: Arc::new(spec.projection.project_schema(spec.table.table_schema())?),
            pruner: Pruner::new(&spec.parquet.global, Arc::clone(&metrics) as _),
            spec,
            options,
            batch_size: batch_size.max(1),
            metrics,
            cores: Arc::default(),
            progress: Progress::default(),
            file_filter: OnceLock::new(),
            adapter,
            fixed,
            dynamic,
            names_file,
            reaches_into_variants: exprs.iter().any(expr_references_scalar_udf::<VariantGet>),
            plans: Mutex::default(),
            tallies: Mutex::default(),
            piece_credit: AtomicIsize::new(8),
            folding: None,
            calls_given_up: AtomicUsize::new(0),
        })
    }

    pub fn settings(&self) -> &ParquetOptions {
        &self.spec.parquet.global
    }

    /// Whether a dynamic filter may still change.
    pub fn is_changing(&self) -> bool {
        self.dynamic_filters().any(|filter| !filter.is_complete())
    }

    /// Ends once no dynamic filter may change, which can be never.
    pub async fn settled(self: Arc<Self>) {
        for filter in self.dynamic_filters() {
            filter.wait_complete().await;
        }
    }

    fn dynamic_filters(&self) -> impl Iterator<Item = &DynamicFilterPhysicalExpr> {
        self.dynamic.iter().filter_map(|filter| filter.downcast_ref())
    }

    /// Whether a file may have a row that passes, by what is known of it without its footer.
    pub(super) fn may_match(&self, file: &PartitionedFile) -> bool {
        let make = || {
            // An adapter may give a column other values than those that the statistics describe.
            let known = if self.adapter.is_some() { Known::Partitions } else { Known::AllColumns };
            FileFilter::new(&self.spec, &self.fixed, &self.dynamic, known)
        };
        let filter = self.file_filter.get_or_init(make).as_ref();
        filter.is_none_or(|filter| filter.may_match(&self.pruner, file))
    }

    /// The plan for a file with these partition values. A `declared` schema replaces the file's own.
    pub fn plan(
        &self,
        metadata: &FileMetadata,
        declared: Option<&SchemaRef>,
        partition: &[ScalarValue],
    ) -> Result<Arc<FilePlan>> {
        let names = self.spec.table.table_partition_cols().iter().map(|field| field.name().clone());
        let constants = names.zip(partition.iter().cloned()).collect();
        let (stored, parquet) =
            (declared.map_or_else(|| metadata.schema(), Ok)?, metadata.head.leaves());
        let unused = if self.reaches_into_variants { unused_values(metadata) } else { Vec::new() };
        let fits = |plan: &&Arc<FilePlan>| {
            plan.constants == constants
                && plan.unused_values == unused
                && (Arc::ptr_eq(&plan.stored, stored) || plan.stored.fields() == stored.fields())
                && (std::ptr::eq(&*plan.parquet, parquet)
                    || plan.parquet.root_schema() == parquet.root_schema())
        };
        if let Some(plan) = self.plans.lock().iter().find(fits) {
            return Ok(Arc::clone(plan));
        }
        let plan =
            Arc::new(self.make_plan(metadata, declared, constants, unused).map_err(|error| {
                match error {
                    Error::DataFusion(error) => error.context(metadata.name()).into(),
                    other => other,
                }
            })?);
        if !self.names_file {
            let mut plans = self.plans.lock();
            plans.truncate(KEPT_PLANS - 1);
            plans.push_front(Arc::clone(&plan));
        }
        Ok(plan)
    }

    fn make_plan(
        &self,
        metadata: &FileMetadata,
        declared: Option<&SchemaRef>,
        constants: HashMap<String, ScalarValue>,
        unused_values: Vec<usize>,
    ) -> Result<FilePlan> {
        let table = &self.spec.table;
        let stored = declared
            .map_or_else(|| metadata.schema().cloned(), |own| metadata.check_schema(own))?;
        let int96 = Int96::of(self.settings());
        let schema = match declared {
            _ if self.spec.is_mapped => {
                let renamed = mapped(metadata, &stored, table.file_schema().fields())?;
                decoded_schema(metadata, &renamed, Some(table.file_schema()), &int96)
            }
            Some(_) => decoded_schema(metadata, &stored, Some(table.file_schema()), &int96),
            None => file_schema(metadata, Some(table.file_schema()), &int96)?,
        };
        let row_index = self.row_index.clone();
        let with_row_index = |schema: &SchemaRef| match &row_index {
            Some(field) => Arc::new(Schema::new(Vec::from_iter(
                schema.fields().iter().chain([field]).cloned(),
            ))),
            None => Arc::clone(schema),
        };
        let mut readable = unshredded_schema(&schema);
        if self.adapter.is_none() && readable.fields().iter().any(|own| own.data_type().is_nested())
        {
            let fields = hollowed_fields(readable.fields(), table.file_schema().fields());
            readable = Arc::new(Schema::new_with_metadata(fields, readable.metadata().clone()));
        }
        let readable = with_row_index(&readable);
        let mut plan = FilePlan {
            stored,
            parquet: metadata.head.file().schema_descr_ptr(),
            constants,
            unused_values,
            adapter: (self.adapter.as_deref().unwrap_or(&DefaultPhysicalExprAdapterFactory))
                .create(with_row_index(table.file_schema()), Arc::clone(&readable))?,
            schema,
            readable,
            row_index,
            fixed: Vec::new(),
            dynamic: self.dynamic.iter().map(|_| Mutex::default()).collect(),
            projection: Bound::default(),
            fold: None,
            returned_leaves: Vec::new(),
            leaves: Vec::new(),
        };
        let projection =
            rewrite_input_file_name_in_projection(self.spec.projection.clone(), metadata.name())?;
        let exprs = projection.expr_iter().map(|expr| self.adapt(&plan, expr));
        plan.projection = plan.binder().bind(exprs.collect::<Result<Vec<_>>>()?)?;
        if let Some(folding) = &self.folding {
            let Bound { exprs, schema, forms, .. } = &mut plan.projection;
            let fold = FoldPlan::new(folding, exprs, Arc::clone(schema));
            (*forms, plan.fold) = (fold.forms.clone(), Some(Arc::new(fold)));
        }
        if !self.fixed.is_empty() {
            plan.fixed = self.conditions(&plan, conjunction(self.fixed.clone()), None)?;
        }
        let returned =
            || plan.projection.inputs.iter().flat_map(|input| input.leaves.iter().copied());
        let tested = plan.fixed.iter().flat_map(|condition| condition.conjunct.leaves());
        (plan.returned_leaves, plan.leaves) = (
            BTreeSet::from_iter(returned()).into_iter().collect(),
            BTreeSet::from_iter(returned().chain(tested)).into_iter().collect(),
        );
        Ok(plan)
    }

    /// An expression over the table, as one over a file.
    fn adapt(&self, plan: &FilePlan, mut expr: PhysicalExprRef) -> Result<PhysicalExprRef> {
        if let Some(field) = &self.row_index {
            expr = rewrite_file_row_index_expr(
                expr,
                field.name(),
                self.spec.table.file_schema().fields().len(),
            )?;
        }
        if !plan.constants.is_empty() {
            let table = self.spec.table.table_schema();
            expr = replace_columns_with_literals_keeping_metadata(expr, &plan.constants, table)?;
        }
        Ok(PhysicalExprSimplifier::new(&plan.readable).simplify(plan.adapter.rewrite(expr)?)?)
    }

    fn conditions(
        &self,
        plan: &FilePlan,
        predicate: PhysicalExprRef,
        dynamic: Option<usize>,
    ) -> Result<Vec<Condition>> {
        let (predicate, optional) = (self.adapt(plan, predicate)?, dynamic.is_some());
        let conjuncts = filter::conjuncts(
            &predicate,
            plan.binder(),
            self.settings().max_in_list_size,
            if optional { Implied::Added } else { Implied::Left },
        )?;
        let condition = |conjunct: Conjunct| {
            let columns: Vec<_> =
                conjunct.inputs().iter().map(|input| input.field.name()).collect();
            let position = if optional { 0 } else { conjunct.position };
            let key = format!("{dynamic:?} {position} {columns:?} {}", conjunct.node.is_native());
            Condition {
                tally: Arc::clone(self.tallies.lock().entry(key).or_default()),
                conjunct: Arc::new(conjunct),
                optional,
            }
        };
        Ok(conjuncts.into_iter().map(condition).collect())
    }

    /// The conjuncts of the dynamic filters that have changed since the generations in `seen`.
    pub(super) fn dynamic_conditions(
        &self,
        plan: &FilePlan,
        seen: &mut Vec<u64>,
    ) -> Vec<Condition> {
        seen.resize(self.dynamic.len(), u64::MAX);
        let mut conditions = Vec::new();
        for (index, filter) in self.dynamic_filters().enumerate() {
            let generation = filter.snapshot_generation();
            if std::mem::replace(&mut seen[index], generation) == generation {
                continue;
            }
            let mut known = plan.dynamic[index].lock();
            known.take_if(|known| known.0 != generation);
            let (_, own) = known.get_or_insert_with(|| {
                let current = filter.current().map_err(Error::from);
                let conditions =
                    current.and_then(|current| self.conditions(plan, current, Some(index)));
                // The plan is right without it, so one that does not fit this file is left out.
                (generation, conditions.unwrap_or_default())
            });
            conditions.extend(own.iter().cloned());
        }
        conditions
    }
}

impl FilePlan {
    fn binder(&self) -> Binder<'_> {
        Binder {
            schema: &self.schema,
            parquet: &self.parquet,
            row_index: self.row_index.as_ref(),
            unused_values: &self.unused_values,
        }
    }

    /// A top-level column of the file.
    pub fn column(&self, name: &str) -> Option<Input> {
        let position = self.schema.fields().find(name)?.0;
        Some(Input::new(&self.schema, &self.parquet, vec![position], None))
    }

    pub fn fixed_conjuncts(&self) -> Vec<&Conjunct> {
        self.fixed.iter().map(|condition| &*condition.conjunct).collect()
    }

    pub fn has_filters(&self) -> bool {
        !self.fixed.is_empty() || !self.dynamic.is_empty()
    }

    /// Whether a leaf is returned.
    pub fn returns(&self, leaf: usize) -> bool {
        self.returned_leaves.binary_search(&leaf).is_ok()
    }

    /// The share of the leaves that are read, from 0 to 1, that are also returned.
    pub fn returned_share_of_leaves(&self) -> f64 {
        self.returned_leaves.len() as f64 / self.leaves.len().max(1) as f64
    }
}
