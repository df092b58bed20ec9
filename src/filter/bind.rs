//! Finds the inputs that expressions over a file's schema really read.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::functions::core::getfield::GetFieldFunc;
use datafusion::physical_expr::expressions::{
    CastExpr, Column, LambdaExpr, LambdaVariable, Literal,
};
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use parquet::schema::types::SchemaDescriptor;

use crate::decode::Form;
use crate::metadata::Input;
use crate::{Error, Result};

/// Expressions whose columns are positions in `inputs`.
#[derive(Clone, Debug)]
pub(crate) struct Bound {
    pub exprs: Vec<PhysicalExprRef>,
    pub inputs: Vec<Arc<Input>>,
    pub schema: SchemaRef,
    /// The form that each input may be read in. With none, all have their own types.
    pub forms: Vec<Form>,
}

/// Binds expressions to one file's columns.
#[derive(Clone, Copy)]
pub(crate) struct Binder<'a> {
    pub schema: &'a Schema,
    pub parquet: &'a SchemaDescriptor,
    /// The column that stands for a row's position in its file, if any does.
    pub row_index: Option<&'a FieldRef>,
}

impl Binder<'_> {
    /// Replaces each column, and each access to a struct's field, with an input.
    pub fn bind(&self, exprs: impl IntoIterator<Item = PhysicalExprRef>) -> Result<Bound> {
        let mut inputs: Vec<Arc<Input>> = Vec::new();
        let mut positions = std::collections::HashMap::new();
        let mut column_for = |path: Vec<usize>, target: Option<&DataType>| -> PhysicalExprRef {
            let position = *positions.entry((path.clone(), target.cloned())).or_insert_with(|| {
                inputs.push(Arc::new(match self.row_index {
                    Some(field) if path.is_empty() => Input::row_index(Arc::clone(field)),
                    _ => Input::new(self.schema, self.parquet, path, target),
                }));
                inputs.len() - 1
            });
            Arc::new(Column::new(&name(&inputs[position], position), position))
        };
        let mut bind = |expr: PhysicalExprRef| {
            let replaced = |expr| Ok(Transformed::new(expr, true, TreeNodeRecursion::Jump));
            if let Some(cast) = expr.downcast_ref::<CastExpr>()
                && matches!(cast.cast_type(), DataType::Struct(_))
                && let Some((path, _)) = self.path(cast.expr())
            {
                let narrowed = column_for(path, Some(cast.cast_type()));
                return replaced(Arc::clone(&expr).with_new_children(vec![narrowed])?);
            }
            match (self.path(&expr), expr.downcast_ref::<Column>()) {
                (Some((path, _)), _) => replaced(column_for(path, None)),
                (None, Some(column)) => {
                    Err(Error::InvalidArgument(format!("there is no column {}", column.name()))
                        .into())
                }
                (None, None) => Ok(Transformed::no(expr)),
            }
        };
        let exprs = (exprs.into_iter().map(|expr| Ok(expr.transform_down(&mut bind)?.data)))
            .collect::<Result<Vec<_>>>()?;
        let renumber = |expr| number_variables(expr, inputs.len(), &[]);
        let exprs = exprs.into_iter().map(renumber).collect::<Result<_, _>>()?;
        let fields = (inputs.iter().enumerate())
            .map(|(position, input)| Field::clone(&input.field).with_name(name(input, position)));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        Ok(Bound { exprs, inputs, schema, forms: Vec::new() })
    }

    /// Where a column or a struct's field is, and its type. The row index has an empty path.
    fn path(&self, expr: &PhysicalExprRef) -> Option<(Vec<usize>, &DataType)> {
        if let Some(column) = expr.downcast_ref::<Column>() {
            let named = |field: &&FieldRef| field.name() == column.name();
            if let Some(field) = self.row_index.filter(named) {
                return Some((Vec::new(), field.data_type()));
            }
            let fields = self.schema.fields();
            let at_index =
                fields.get(column.index()).filter(named).map(|field| (column.index(), field));
            let (position, field) = at_index.or_else(|| fields.find(column.name()))?;
            return Some((vec![position], field.data_type()));
        }
        let access = ScalarFunctionExpr::try_downcast_func::<GetFieldFunc>(expr.as_ref())?;
        let (base, names) = access.args().split_first()?;
        let (mut path, mut data_type) = self.path(base)?;
        for name in names {
            let name = name.downcast_ref::<Literal>()?.value().try_as_str()??;
            let DataType::Struct(fields) = data_type else {
                return None;
            };
            let (position, field) = fields.find(name)?;
            path.push(position);
            data_type = field.data_type();
        }
        Some((path, data_type))
    }
}

/// A lambda's variables are numbered as if they were more columns, after the `inputs` real ones. So
/// they must move when the columns do. `scope` has those of the enclosing lambdas, outermost first.
fn number_variables(
    expr: PhysicalExprRef,
    inputs: usize,
    scope: &[&str],
) -> datafusion::common::Result<PhysicalExprRef> {
    let renumbered = expr.transform_down(|node| {
        if let Some(variable) = node.downcast_ref::<LambdaVariable>()
            && let Some(depth) = scope.iter().rposition(|&name| name == variable.name())
        {
            let field = Arc::clone(variable.field());
            return Ok(Transformed::yes(Arc::new(LambdaVariable::new(inputs + depth, field)) as _));
        }
        let Some(lambda) = node.downcast_ref::<LambdaExpr>() else {
            return Ok(Transformed::no(node));
        };
        let own = lambda.params().iter().map(String::as_str);
        let scope: Vec<_> = scope.iter().copied().chain(own).collect();
        let body = number_variables(Arc::clone(lambda.body()), inputs, &scope)?;
        let lambda = Arc::clone(&node).with_new_children(vec![body])?;
        Ok(Transformed::new(lambda, true, TreeNodeRecursion::Jump))
    });
    Ok(renumbered?.data)
}

/// Fields of different structs can share a name, and parts of DataFusion go by name.
fn name(input: &Input, position: usize) -> String {
    match input.path.len() > 1 || matches!(input.field.data_type(), DataType::Struct(_)) {
        true => format!("{}#{position}", input.field.name()),
        false => input.field.name().clone(),
    }
}

impl Default for Bound {
    fn default() -> Self {
        Self {
            exprs: Vec::new(),
            inputs: Vec::new(),
            schema: Arc::new(Schema::empty()),
            forms: Vec::new(),
        }
    }
}
