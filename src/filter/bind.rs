//! Finds the inputs that expressions over a file's schema really read.

use std::mem::discriminant;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::functions::core::getfield::GetFieldFunc;
use datafusion::functions_nested::array_has::ArrayHas;
use datafusion::functions_nested::extract::ArrayElement;
use datafusion::physical_expr::expressions::{
    CastExpr, Column, LambdaExpr, LambdaVariable, Literal,
};
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use parquet::schema::types::SchemaDescriptor;

use crate::decode::Form;
use crate::metadata::{Access, Input, element};
use crate::variant::{Reach, VariantGet, is_stored};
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

/// Some steps, and the type of their result.
type Way = (Vec<Access>, DataType);

/// Binds expressions to one file's columns.
#[derive(Clone, Copy)]
pub(crate) struct Binder<'a> {
    pub schema: &'a Schema,
    pub parquet: &'a SchemaDescriptor,
    /// The column that stands for a row's position in its file, if any does.
    pub row_index: Option<&'a FieldRef>,
    /// The `value` leaves of its variants that are known to be all NULL.
    pub unused_values: &'a [usize],
}

impl Binder<'_> {
    /// Replaces each column, and each access to a struct's field, an element or a key, with an input.
    pub fn bind(&self, exprs: impl IntoIterator<Item = PhysicalExprRef>) -> Result<Bound> {
        let mut inputs: Vec<Arc<Input>> = Vec::new();
        let mut positions = std::collections::HashMap::new();
        let mut column_for = |path: Vec<usize>, target: Option<&DataType>, way: Option<Way>| {
            let key = (path.clone(), target.cloned(), way.clone());
            let position = *positions.entry(key).or_insert_with(|| {
                inputs.push(Arc::new(match (self.row_index, target, way) {
                    (Some(field), ..) if path.is_empty() => Input::row_index(Arc::clone(field)),
                    (_, Some(start), Some(way)) => {
                        Input::by_way(self.schema, self.parquet, (path, start), way)
                    }
                    _ => Input::new(self.schema, self.parquet, path, target),
                }));
                inputs.len() - 1
            });
            Arc::new(Column::new(&name(&inputs[position], position), position)) as PhysicalExprRef
        };
        let mut bind = |expr: PhysicalExprRef| {
            let replaced = |expr| Ok(Transformed::new(expr, true, TreeNodeRecursion::Jump));
            if let Some(cast) = expr.downcast_ref::<CastExpr>()
                && cast.cast_type().is_nested()
                && let Some((path, from)) = self.path(cast.expr())
                && goes_by_name(from, cast.cast_type())
            {
                let narrowed = column_for(path, Some(cast.cast_type()), None);
                return replaced(Arc::clone(&expr).with_new_children(vec![narrowed])?);
            }
            if let Some((path, wanted)) = self.shredded(&expr) {
                return replaced(Arc::new(CastExpr::new(
                    column_for(path, None, None),
                    wanted,
                    None,
                )));
            }
            if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>()
                && let Some((path, start, (way, own))) = self.way(&expr)
                && !way.is_empty()
                && (own == *call.return_type()
                    || !own.is_nested() && !call.return_type().is_nested())
            {
                let (is_cast, wanted) = (own != *call.return_type(), call.return_type().clone());
                let values = column_for(path, Some(&start), Some((way, own)));
                return replaced(if is_cast {
                    Arc::new(CastExpr::new(values, wanted, None))
                } else {
                    values
                });
            }
            match (self.path(&expr), expr.downcast_ref::<Column>()) {
                (Some((path, _)), _) => replaced(column_for(path, None, None)),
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

    /// If `expr` is a path into a variant that has all its values in one typed leaf: that leaf, and
    /// the type that is asked for.
    fn shredded(&self, expr: &PhysicalExprRef) -> Option<(Vec<usize>, DataType)> {
        let call = ScalarFunctionExpr::try_downcast_func::<VariantGet>(expr.as_ref())?;
        let (path, stored, (way, _)) = self.way(&call.args()[0])?;
        let (typed, others) = reach(&call.args()[1..])?.typed_leaf(&stored)?;
        let below = |inner: Vec<usize>| [&path[..], &inner].concat();
        let is_unused = |inner| {
            self.unused_values
                .contains(&Input::new(self.schema, self.parquet, below(inner), None).leaves[0])
        };
        (way.is_empty() && is_stored(&stored) && others.is_none_or(is_unused))
            .then(|| (below(typed), call.return_type().clone()))
    }

    /// If `expr` only reaches into a column: the path to the first list or map that it meets, the
    /// type of that, and the way on. A cast of a nested type on the way is left for the caller to
    /// make of the value at its end.
    fn way(&self, expr: &PhysicalExprRef) -> Option<(Vec<usize>, DataType, Way)> {
        if let Some((path, data_type)) = self.path(expr) {
            return Some((path, data_type.clone(), (Vec::new(), data_type.clone())));
        }
        if let Some(cast) = expr.downcast_ref::<CastExpr>() {
            let (path, start, own) = self.way(cast.expr())?;
            // A cast to anything else may change what is an element, or which there are.
            let is_alike = match (&own.1, cast.cast_type()) {
                (DataType::Map(..), to) => matches!(to, DataType::Map(..)),
                (DataType::Struct(_), to) => matches!(to, DataType::Struct(_)),
                (from, to) => {
                    element(from).is_some()
                        && matches!(to, DataType::List(_) | DataType::LargeList(_))
                }
            };
            // One cast of the value at the end cannot stand for two, or for one that makes NULLs.
            let is_one = self.conversions(expr)?.0 <= 1 && !cast.cast_options().safe;
            return (is_alike && is_one && goes_by_name(&own.1, cast.cast_type()))
                .then_some((path, start, own));
        }
        let call = expr.downcast_ref::<ScalarFunctionExpr>()?;
        // Each later argument is a step. A function with none, such as `abs`, is no part of a way.
        let (base, arguments) = call.args().split_first().filter(|(_, rest)| !rest.is_empty())?;
        let (path, start, (mut way, mut data_type)) = self.way(base)?;
        let function = call.fun().inner();
        // Nothing reaches further into what `variant_get` has made.
        if matches!(way.last(), Some(Access::Variant(_))) {
            return None;
        }
        if function.is::<VariantGet>() {
            let access = Access::Variant(reach(arguments)?);
            let result = access.result(&data_type)?;
            way.push(access);
            return Some((path, start, (way, result)));
        }
        for argument in arguments {
            let constant = argument.downcast_ref::<Literal>()?.value().clone();
            way.push(match (&data_type, constant) {
                (DataType::Struct(_), name) if function.is::<GetFieldFunc>() => {
                    Access::Field(name.try_as_str()??.into())
                }
                (_, key) if function.is::<GetFieldFunc>() => Access::Lookup(key),
                (_, ScalarValue::Int64(Some(index))) if function.is::<ArrayElement>() => {
                    Access::Element(i32::try_from(index).ok()?.into())
                }
                (_, value) if function.is::<ArrayHas>() => Access::Has(value),
                _ => return None,
            });
            data_type = way.last()?.result(&data_type)?;
        }
        Some((path, start, (way, data_type)))
    }

    /// How many casts on the way to `expr` may change a value, and the type of `expr`.
    fn conversions<'a>(&'a self, expr: &'a PhysicalExprRef) -> Option<(usize, &'a DataType)> {
        if let Some((_, data_type)) = self.path(expr) {
            return Some((0, data_type));
        }
        let (before, from) = self.conversions(expr.children().first()?)?;
        let Some(cast) = expr.downcast_ref::<CastExpr>() else {
            return Some((before, expr.downcast_ref::<ScalarFunctionExpr>()?.return_type()));
        };
        let keeps_elements = (element(from).zip(element(cast.cast_type())))
            .is_some_and(|(from, to)| from.data_type() == to.data_type());
        Some((before + usize::from(!keeps_elements), cast.cast_type()))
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
            let (position, field) = fields.find(name).filter(|_| !is_stored(data_type))?;
            path.push(position);
            data_type = field.data_type();
        }
        Some((path, data_type))
    }
}

/// Whether a cast finds each struct's fields by their names. Below a list that changes its kind,
/// DataFusion leaves the cast to Arrow, which may go by their positions.
fn goes_by_name(from: &DataType, to: &DataType) -> bool {
    fn has_struct(own: &DataType) -> bool {
        matches!(own, DataType::Struct(_))
            || element(own).is_some_and(|own| has_struct(own.data_type()))
    }
    if let (DataType::Struct(from), DataType::Struct(to)) = (from, to) {
        let mut pairs = to.iter().filter_map(|to| Some((from.find(to.name())?.1, to)));
        return pairs.all(|(from, to)| goes_by_name(from.data_type(), to.data_type()));
    }
    let is_same_kind = discriminant(from) == discriminant(to);
    match element(from).zip(element(to)).map(|(from, to)| (from.data_type(), to.data_type())) {
        Some((from, to)) if is_same_kind => goes_by_name(from, to),
        Some((from, to)) => from == to || !has_struct(from),
        None => true,
    }
}

/// What the later `arguments` of a `variant_get` ask for.
fn reach(arguments: &[PhysicalExprRef]) -> Option<Reach> {
    VariantGet::reach(arguments.iter().map(|own| own.downcast_ref().map(Literal::value))).ok()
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
    match input.path.len() > 1 || input.decoded.is_nested() {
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
