//! What a scan is asked for, and its plan for each kind of file.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicIsize;

use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::common::config::{ParquetOptions, TableParquetOptions};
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

use super::adapt::{Step, Tally};
use super::spare::Cores;
use super::{HybridScanOptions, Metrics};
use crate::filter::{self, Binder, Bound, Conjunct};
use crate::metadata::{FileMetadata, Input, Int96, file_schema};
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
}

pub(crate) fn int96_options(options: &ParquetOptions) -> Int96 {
    Int96 {
        unit: options.coerce_int96.map(Into::into),
        timezone: options.coerce_int96_tz.as_ref().map(|zone| zone.as_str().into()),
    }
}

/// One execution of a scan, shared by its partitions.
pub(crate) struct Query {
    pub spec: QuerySpec,
    pub output: SchemaRef,
    pub options: HybridScanOptions,
    pub batch_size: usize,
    pub metrics: Arc<Metrics>,
    pub cores: Arc<Cores>,
    adapter: Arc<dyn PhysicalExprAdapterFactory>,
    fixed: Vec<PhysicalExprRef>,
    dynamic: Vec<PhysicalExprRef>,
    names_file: bool,
    /// The column that stands for a row's position in its file, if the query uses that.
    row_index: Option<FieldRef>,
    plans: Mutex<VecDeque<Arc<FilePlan>>>,
    /// By dynamic filter, if any, then by the conjunct's columns and kind: a key that holds
    /// across files and across a dynamic filter's versions.
    tallies: Mutex<HashMap<String, Arc<Mutex<Tally>>>>,
    /// Above zero while returning a pass in pieces has been letting dynamic filters catch up.
    pub(super) piece_credit: AtomicIsize,
}

type Generation = (u64, Vec<Step>);

/// The query, for files that share a schema and partition values.
pub(super) struct FilePlan {
    stored: SchemaRef,
    parquet: SchemaDescPtr,
    constants: HashMap<String, ScalarValue>,
    /// The types that the columns are read as.
    pub schema: SchemaRef,
    /// The same, and the row index.
    readable: SchemaRef,
    row_index: Option<FieldRef>,
    adapter: Arc<dyn PhysicalExprAdapter>,
    pub fixed: Vec<Step>,
    /// For each dynamic filter, the generation last seen and its conjuncts.
    dynamic: Vec<Mutex<Option<Generation>>>,
    pub projection: Bound,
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
        let mut exprs = spec.projection.expr_iter().chain(spec.predicate.clone());
        let numbers_rows = exprs.any(|expr| expr_references_scalar_udf::<FileRowIndexFunc>(&expr));
        drop(exprs);
        let own = numbers_rows
            .then(|| Arc::new(Field::new("__hybrid_scan_row_index", DataType::Int64, true)));
        Ok(Self {
            row_index: spec.table.virtual_columns().first().cloned().or(own),
            output: Arc::new(spec.projection.project_schema(spec.table.table_schema())?),
            spec,
            options,
            batch_size: batch_size.max(1),
            metrics,
            cores: Arc::default(),
            adapter: adapter.unwrap_or_else(|| Arc::new(DefaultPhysicalExprAdapterFactory)),
            fixed,
            dynamic,
            names_file,
            plans: Mutex::default(),
            tallies: Mutex::default(),
            piece_credit: AtomicIsize::new(8),
        })
    }

    pub(super) fn settings(&self) -> &ParquetOptions {
        &self.spec.parquet.global
    }

    /// Whether a dynamic filter may still change.
    pub(super) fn is_changing(&self) -> bool {
        self.dynamic_filters().any(|filter| !filter.is_complete())
    }

    fn dynamic_filters(&self) -> impl Iterator<Item = &DynamicFilterPhysicalExpr> {
        self.dynamic.iter().filter_map(|filter| filter.downcast_ref())
    }

    /// The plan for a file with these partition values.
    pub(super) fn plan(
        &self,
        metadata: &FileMetadata,
        partition: &[ScalarValue],
    ) -> Result<Arc<FilePlan>> {
        let names = self.spec.table.table_partition_cols().iter().map(|field| field.name().clone());
        let constants = names.zip(partition.iter().cloned()).collect();
        let (stored, parquet) =
            (metadata.schema()?, metadata.parquet().file_metadata().schema_descr());
        let fits = |plan: &&Arc<FilePlan>| {
            plan.constants == constants
                && plan.stored.fields() == stored.fields()
                && plan.parquet.root_schema() == parquet.root_schema()
        };
        if let Some(plan) = self.plans.lock().iter().find(fits) {
            return Ok(Arc::clone(plan));
        }
        let plan = Arc::new(self.make_plan(metadata, constants).map_err(|error| match error {
            Error::DataFusion(error) => error.context(metadata.name()).into(),
            other => other,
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
        constants: HashMap<String, ScalarValue>,
    ) -> Result<FilePlan> {
        let table = &self.spec.table;
        let schema =
            file_schema(metadata, Some(table.file_schema()), &int96_options(self.settings()))?;
        let row_index = self.row_index.clone();
        let with_row_index = |schema: &SchemaRef| match &row_index {
            Some(field) => Arc::new(Schema::new(Vec::from_iter(
                schema.fields().iter().chain([field]).cloned(),
            ))),
            None => Arc::clone(schema),
        };
        let readable = with_row_index(&schema);
        let mut plan = FilePlan {
            stored: Arc::clone(metadata.schema()?),
            parquet: metadata.parquet().file_metadata().schema_descr_ptr(),
            constants,
            adapter: self
                .adapter
                .create(with_row_index(table.file_schema()), Arc::clone(&readable))?,
            schema,
            readable,
            row_index,
            fixed: Vec::new(),
            dynamic: self.dynamic.iter().map(|_| Mutex::default()).collect(),
            projection: Bound::default(),
        };
        let projection =
            rewrite_input_file_name_in_projection(self.spec.projection.clone(), metadata.name())?;
        let exprs = projection.expr_iter().map(|expr| self.adapt(&plan, expr));
        plan.projection = plan.binder().bind(exprs.collect::<Result<Vec<_>>>()?)?;
        if !self.fixed.is_empty() {
            plan.fixed = self.steps(&plan, conjunction(self.fixed.clone()), None)?;
        }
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

    fn steps(
        &self,
        plan: &FilePlan,
        predicate: PhysicalExprRef,
        dynamic: Option<usize>,
    ) -> Result<Vec<Step>> {
        let (predicate, optional) = (self.adapt(plan, predicate)?, dynamic.is_some());
        let conjuncts = filter::conjuncts(
            &predicate,
            plan.binder(),
            self.settings().max_in_list_size,
            optional,
        )?;
        let step = |conjunct: Conjunct| {
            let columns: Vec<_> =
                conjunct.inputs().iter().map(|input| input.field.name()).collect();
            let position = if optional { 0 } else { conjunct.position };
            let key = format!("{dynamic:?} {position} {columns:?} {}", conjunct.node.is_native());
            Step {
                tally: Arc::clone(self.tallies.lock().entry(key).or_default()),
                conjunct: Arc::new(conjunct),
                optional,
            }
        };
        Ok(conjuncts.into_iter().map(step).collect())
    }

    /// The conjuncts of the dynamic filters that have changed since the generations in `seen`.
    pub(super) fn dynamic_steps(&self, plan: &FilePlan, seen: &mut Vec<u64>) -> Vec<Step> {
        seen.resize(self.dynamic.len(), u64::MAX);
        let mut steps = Vec::new();
        for (index, filter) in self.dynamic_filters().enumerate() {
            let generation = filter.snapshot_generation();
            if std::mem::replace(&mut seen[index], generation) == generation {
                continue;
            }
            let mut known = plan.dynamic[index].lock();
            known.take_if(|known| known.0 != generation);
            let (_, own) = known.get_or_insert_with(|| {
                let current = filter.current().map_err(Error::from);
                let steps = current.and_then(|current| self.steps(plan, current, Some(index)));
                // The plan is right without it, so one that does not fit this file is left out.
                (generation, steps.unwrap_or_default())
            });
            steps.extend(own.iter().cloned());
        }
        steps
    }
}

impl FilePlan {
    fn binder(&self) -> Binder<'_> {
        Binder { schema: &self.schema, parquet: &self.parquet, row_index: self.row_index.as_ref() }
    }

    /// A top-level column of the file.
    pub fn column(&self, name: &str) -> Option<Input> {
        let position = self.schema.fields().find(name)?.0;
        Some(Input::new(&self.schema, &self.parquet, vec![position], None))
    }

    /// The leaves that are returned.
    pub fn payload_leaves(&self) -> impl Iterator<Item = usize> + '_ {
        self.projection.inputs.iter().flat_map(|input| input.leaves.iter().copied())
    }
}
