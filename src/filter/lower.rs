//! Takes a predicate apart into what the decoders can do by themselves.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNode;
use datafusion::functions::unicode::left::LeftFunc;
use datafusion::functions::unicode::substr::SubstrFunc;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CastExpr, Column, DynamicFilterPhysicalExpr, InListExpr, IsNotNullExpr, IsNullExpr,
    LambdaExpr, LikeExpr, Literal, NegativeExpr, NotExpr, TryCastExpr,
};
use datafusion::physical_expr::utils::{collect_columns, reassign_expr_columns};
use datafusion::physical_expr::{
    PhysicalExprRef, ScalarFunctionExpr, conjunction, split_conjunction,
};
use datafusion::physical_optimizer::pruning::PruningPredicateBuilder;
use datafusion::physical_plan::joins::HashTableLookupExpr;

use super::sets::{Set, is_bytes, values};
use super::{Binder, Bound, Conjunct, InKeySet, Node, Term, TermExpr, TermKind};
use crate::Result;
use crate::decode::Comparison;
use crate::formula::Predicate;

/// Whether what a disjunction demands of one column in all its branches becomes a conjunct of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Implied {
    Added,
    Left,
}

/// Splits `predicate`, which is over the file's schema, into conjuncts. Native tests of the same
/// column become one.
pub(crate) fn conjuncts(
    predicate: &PhysicalExprRef,
    binder: Binder,
    max_in_list: usize,
    implied: Implied,
) -> Result<Vec<Conjunct>> {
    let lower = |expr: PhysicalExprRef| -> Result<(Bound, Lowered)> {
        let bound = binder.bind([expr])?;
        let shape = Lowering { bound: &bound, max_in_list }.lower(&bound.exprs[0], false);
        Ok((bound, shape))
    };
    let mut parts: Vec<PhysicalExprRef> =
        split_conjunction(predicate).into_iter().cloned().collect();
    if implied == Implied::Added {
        let extra: Vec<_> = parts.iter().flat_map(implied_by).collect();
        parts.splice(0..0, extra);
    }
    let mut groups: Vec<(usize, Vec<PhysicalExprRef>, (Bound, Lowered))> = Vec::new();
    for (position, expr) in parts.into_iter().enumerate() {
        let column = |(bound, shape): &(Bound, Lowered)| match shape {
            Lowered::Native(input, _, set) if set.combines() => {
                Some(bound.inputs[*input].path.clone())
            }
            _ => None,
        };
        let lowered = lower(Arc::clone(&expr))?;
        let own = column(&lowered);
        match groups.iter_mut().find(|group| own.is_some() && column(&group.2) == own) {
            Some(group) => group.1.push(expr),
            None => groups.push((position, vec![expr], lowered)),
        }
    }
    let finish = |(position, exprs, lowered): (usize, Vec<_>, _)| {
        let (mut residual, shape) =
            if exprs.len() > 1 { lower(conjunction(exprs))? } else { lowered };
        let node = shape.into_node();
        let can_fail = !node.is_native() && can_fail(&residual.exprs[0]);
        let predicate = || Predicate::new(&residual.exprs[0], Arc::clone(&residual.schema));
        // The value at the end of a way is no term, but it may come with a dictionary.
        let has_way = residual.inputs.iter().any(|input| !input.way.is_empty());
        let formula = (!node.is_native()).then(predicate).flatten();
        let formula = formula.filter(|own| has_way || own.has_steps_of_its_own());
        residual.forms.extend(formula.iter().flat_map(|own| own.formulas.forms([])));
        Ok(Conjunct { position, residual, node, formula, can_fail })
    };
    groups.into_iter().map(finish).collect()
}

/// For `a > 1 OR (a = 1 AND b < 2)`, gives `a > 1 OR a = 1`.
fn implied_by(expr: &PhysicalExprRef) -> Vec<PhysicalExprRef> {
    fn only(expr: &PhysicalExprRef, column: &Column) -> Option<PhysicalExprRef> {
        if collect_columns(expr).iter().all(|other| other == column) {
            return Some(Arc::clone(expr));
        }
        let binary = expr.downcast_ref::<BinaryExpr>()?;
        match (*binary.op(), only(binary.left(), column), only(binary.right(), column)) {
            (op @ (Operator::And | Operator::Or), Some(left), Some(right)) => {
                Some(Arc::new(BinaryExpr::new(left, op, right)))
            }
            (Operator::And, left, right) => left.or(right),
            _ => None,
        }
    }
    let mut columns = Vec::from_iter(collect_columns(expr));
    columns.sort_by_key(Column::index);
    let implied = columns.iter().filter_map(|column| only(expr, column));
    implied.filter(|_| columns.len() > 1).collect()
}

pub(crate) fn can_fail(expr: &PhysicalExprRef) -> bool {
    let safe = match expr.downcast_ref::<BinaryExpr>() {
        Some(binary) => {
            binary.op().is_logic_operator()
                || binary.op().swap().is_some() && !binary.op().is_numerical_operators()
        }
        None => {
            expr.is::<Column>()
                || expr.is::<Literal>()
                || expr.is::<NotExpr>()
                || expr.is::<IsNullExpr>()
                || expr.is::<IsNotNullExpr>()
                || expr.is::<InListExpr>()
                || expr.is::<LikeExpr>()
                || expr.is::<InKeySet>()
                || expr.is::<HashTableLookupExpr>()
        }
    };
    !safe || expr.children().into_iter().any(can_fail)
}

/// Whether it can give two answers for the same values.
pub(crate) fn is_unstable(expr: &PhysicalExprRef) -> bool {
    let unstable = |node: &PhysicalExprRef| {
        Ok(node.is_volatile_node() || node.is::<DynamicFilterPhysicalExpr>())
    };
    expr.exists(unstable).unwrap_or(true)
}

/// Whether it has a lambda, whose variables are numbered after the columns of one particular input.
pub(crate) fn has_lambda(expr: &PhysicalExprRef) -> bool {
    expr.exists(|node| Ok(node.is::<LambdaExpr>())).unwrap_or(true)
}

/// How many parts of a join must pass.
#[derive(Clone, Copy, PartialEq, Eq)]
enum MustPass {
    All,
    Any,
}

/// A [`Node`] whose native tests can still be combined.
enum Lowered {
    /// An input, whether a null passes, and the values that do.
    Native(usize, bool, Set),
    Join(MustPass, Vec<Lowered>),
    Done(Node),
}

impl Lowered {
    fn into_node(self) -> Node {
        match self {
            Self::Native(input, null_passes, set) => Node::Term(Term {
                input,
                null_passes,
                kind: TermKind::Native(Arc::new(set.into_test())),
            }),
            Self::Join(must_pass, parts) => {
                let parts = parts.into_iter().map(Self::into_node).collect();
                if must_pass == MustPass::All { Node::All(parts) } else { Node::Any(parts) }
            }
            Self::Done(node) => node,
        }
    }

    fn join(must_pass: MustPass, parts: Vec<Self>) -> Self {
        let all = must_pass == MustPass::All;
        let mut natives: BTreeMap<usize, (bool, Vec<Set>)> = BTreeMap::new();
        let mut others = Vec::new();
        for part in parts {
            match part {
                Self::Native(input, null_passes, set) if set.combines() => {
                    let (nulls, sets) = natives.entry(input).or_insert((all, Vec::new()));
                    *nulls = if all { *nulls && null_passes } else { *nulls || null_passes };
                    sets.push(set);
                }
                other => others.push(other),
            }
        }
        let combined = natives.into_iter().map(|(input, (null_passes, sets))| {
            Self::Native(
                input,
                null_passes,
                if all { Set::intersection(sets) } else { Set::union(sets) },
            )
        });
        let mut parts: Vec<_> = combined.chain(others).collect();
        if parts.len() == 1 { parts.remove(0) } else { Self::Join(must_pass, parts) }
    }
}

struct Lowering<'a> {
    bound: &'a Bound,
    max_in_list: usize,
}

impl Lowering<'_> {
    /// The rows for which `expr` is true or, if `negated`, false.
    fn lower(&self, expr: &PhysicalExprRef, negated: bool) -> Lowered {
        if let Some(not) = expr.downcast_ref::<NotExpr>() {
            return self.lower(not.arg(), !negated);
        }
        if let Some(binary) =
            expr.downcast_ref::<BinaryExpr>().filter(|binary| binary.op().is_logic_operator())
        {
            let (mut pending, mut parts) = (vec![expr], Vec::new());
            while let Some(next) = pending.pop() {
                match next.downcast_ref::<BinaryExpr>().filter(|next| next.op() == binary.op()) {
                    Some(next) => pending.extend([next.right(), next.left()]),
                    None => parts.push(self.lower(next, negated)),
                }
            }
            let is_and = (*binary.op() == Operator::And) != negated;
            return Lowered::join(if is_and { MustPass::All } else { MustPass::Any }, parts);
        }
        if let Some(value) = constant(expr) {
            // All of no parts pass, and never any of them.
            let passes = value == ScalarValue::Boolean(Some(!negated));
            return Lowered::Join(if passes { MustPass::All } else { MustPass::Any }, Vec::new());
        }
        if let Some((input, if_null, set)) = self.native(expr).or_else(|| self.starts(expr)) {
            let set = if negated { set.complement() } else { set };
            return Lowered::Native(input, if_null == Some(!negated), set);
        }
        let node = (self.in_list_with_null(expr, negated).map(Lowered::into_node))
            .or_else(|| self.in_key_set(expr).filter(|_| !negated))
            .or_else(|| self.compare(expr, negated))
            .or_else(|| self.term_expr(expr, negated));
        Lowered::Done(node.unwrap_or(Node::Opaque))
    }

    /// The input that `expr` is, under casts that keep every value's key or bytes, if the
    /// decoders can test it.
    fn input(&self, expr: &PhysicalExprRef) -> Option<usize> {
        if let Some(cast) = expr.downcast_ref::<CastExpr>() {
            let from = cast.expr().data_type(&self.bound.schema).ok()?;
            return self
                .input(cast.expr())
                .filter(|_| keeps_values(values(&from), values(cast.cast_type())));
        }
        let position = expr.downcast_ref::<Column>()?.index();
        self.bound.inputs[position].flat.as_ref().map(|_| position)
    }

    /// The constants as an array, if they have the type of `operand` and its input can be tested.
    fn points(
        &self,
        operand: &PhysicalExprRef,
        constants: &[PhysicalExprRef],
    ) -> Option<(usize, ArrayRef)> {
        let input = self.input(operand)?;
        let column = self.bound.inputs[input].flat.as_ref()?;
        let scalars = constants.iter().map(constant).collect::<Option<Vec<_>>>()?;
        let points = ScalarValue::iter_to_array(scalars).ok()?;
        let expected = operand.data_type(&self.bound.schema).ok()?;
        let testable = column.number().is_some() || column.is_bytes();
        if !testable || values(points.data_type()) != values(&expected) {
            return None;
        }
        Some((input, cast(&points, values(&expected)).ok()?))
    }

    /// A test of one input that is true or false for every value: its result for null, and the
    /// values for which it is true.
    fn native(&self, expr: &PhysicalExprRef) -> Option<(usize, Option<bool>, Set)> {
        if let Some(test) = expr.downcast_ref::<IsNullExpr>() {
            return Some((self.input(test.arg())?, Some(true), Set::Always(false)));
        }
        if let Some(test) = expr.downcast_ref::<IsNotNullExpr>() {
            return Some((self.input(test.arg())?, Some(false), Set::Always(true)));
        }
        if let Some(like) = expr.downcast_ref::<LikeExpr>().filter(|like| !like.case_insensitive())
        {
            let (input, _) = self.points(like.expr(), std::slice::from_ref(like.pattern()))?;
            let set = Set::like(constant(like.pattern())?.try_as_str()??)?;
            return Some((input, None, if like.negated() { set.complement() } else { set }));
        }
        if let Some(list) = expr.downcast_ref::<InListExpr>() {
            let (input, points) = self.points(list.expr(), list.list())?;
            let set = Set::related(Operator::Eq, &points).filter(|_| points.null_count() == 0)?;
            return Some((input, None, if list.negated() { set.complement() } else { set }));
        }
        let Some(binary) = expr.downcast_ref::<BinaryExpr>() else {
            let input = self.input(expr)?;
            let is_boolean = *self.bound.inputs[input].field.data_type() == DataType::Boolean;
            return is_boolean.then(|| (input, None, Set::Keys(vec![(1, None)])));
        };
        let side = |operand, constant| self.points(operand, std::slice::from_ref(constant));
        let (op, (input, point)) = match side(binary.left(), binary.right()) {
            Some(found) => (*binary.op(), found),
            None => (binary.op().swap()?, side(binary.right(), binary.left())?),
        };
        let is_null = point.is_null(0);
        let (relation, complement, if_null) = match op {
            Operator::IsNotDistinctFrom => (Operator::Eq, false, Some(is_null)),
            Operator::IsDistinctFrom => (Operator::Eq, true, Some(!is_null)),
            _ if is_null => return None,
            Operator::Eq | Operator::Lt | Operator::LtEq => (op, false, None),
            Operator::NotEq | Operator::GtEq | Operator::Gt => (op.negate()?, true, None),
            _ => return None,
        };
        let set = Set::related(relation, &point)?;
        Some((input, if_null, if complement { set.complement() } else { set }))
    }

    /// The same for the first characters of a string, if they are compared with constants for equality.
    fn starts(&self, expr: &PhysicalExprRef) -> Option<(usize, Option<bool>, Set)> {
        let (operand, constants, negated) = match expr.downcast_ref::<BinaryExpr>() {
            Some(binary) if matches!(binary.op(), Operator::Eq | Operator::NotEq) => (
                binary.left(),
                std::slice::from_ref(binary.right()),
                *binary.op() == Operator::NotEq,
            ),
            _ => expr
                .downcast_ref::<InListExpr>()
                .map(|own| (own.expr(), own.list(), own.negated()))?,
        };
        let call = operand.downcast_ref::<ScalarFunctionExpr>()?;
        let number = |expr| i64::try_from(constant(expr)?).ok();
        let (text, characters) = match (call.fun().inner(), call.args()) {
            (body, [text, characters]) if body.is::<LeftFunc>() => (text, characters),
            (body, [text, from, characters]) if body.is::<SubstrFunc>() && number(from)? == 1 => {
                (text, characters)
            }
            _ => return None,
        };
        let (input, characters) = (self.input(text)?, u32::try_from(number(characters)?).ok()?);
        self.bound.inputs[input].flat.as_ref().filter(|column| column.is_bytes())?;
        let constants = constants.iter().map(constant).collect::<Option<Vec<_>>>()?;
        let starts = constants.iter().map(|own| own.try_as_str()?).collect::<Option<Vec<_>>>()?;
        let set = Set::starting(characters as usize, starts.into_iter());
        Some((input, None, if negated { set.complement() } else { set }))
    }

    /// With a null in its list, `IN` is true or null, and never false.
    fn in_list_with_null(&self, expr: &PhysicalExprRef, negated: bool) -> Option<Lowered> {
        let list = expr.downcast_ref::<InListExpr>()?;
        let (input, points) = self.points(list.expr(), list.list())?;
        let set = Set::related(Operator::Eq, &points)?;
        Some(Lowered::Native(
            input,
            false,
            if negated == list.negated() { set } else { Set::Always(false) },
        ))
    }

    fn in_key_set(&self, expr: &PhysicalExprRef) -> Option<Node> {
        let (key, test, null_passes) = expr.downcast_ref::<InKeySet>()?.of_one_key()?;
        let input = self.input(key)?;
        let column = self.bound.inputs[input].flat.as_ref()?;
        (column.number().is_some() || column.is_bytes()).then_some(Node::Term(Term {
            input,
            null_passes,
            kind: TermKind::Native(test),
        }))
    }

    fn compare(&self, expr: &PhysicalExprRef, negated: bool) -> Option<Node> {
        let binary = expr.downcast_ref::<BinaryExpr>()?;
        let (left, right) = (self.input(binary.left())?, self.input(binary.right())?);
        let [a, b] = [left, right].map(|input| self.bound.inputs[input].flat.as_ref());
        let (a, b) = (a?, b?);
        if a.data_type != b.data_type || a.number().is_none() && !a.is_bytes() {
            return None;
        }
        Some(match if negated { binary.op().negate()? } else { *binary.op() } {
            Operator::Eq => Node::Compare(left, Comparison::Equal, right),
            Operator::NotEq => Node::Compare(left, Comparison::NotEqual, right),
            Operator::Lt => Node::Compare(left, Comparison::Less, right),
            Operator::LtEq => Node::Compare(left, Comparison::LessOrEqual, right),
            Operator::Gt => Node::Compare(right, Comparison::Less, left),
            Operator::GtEq => Node::Compare(right, Comparison::LessOrEqual, left),
            _ => return None,
        })
    }

    /// Any other predicate of one input.
    fn term_expr(&self, expr: &PhysicalExprRef, negated: bool) -> Option<Node> {
        let [column] = &Vec::from_iter(collect_columns(expr))[..] else {
            return None;
        };
        let input = column.index();
        self.bound.inputs[input].leaf().filter(|_| !is_unstable(expr))?;
        let field = Field::clone(self.bound.schema.field(input)).with_nullable(true);
        let null = new_null_array(field.data_type(), 1);
        let schema = Arc::new(Schema::new(vec![field]));
        let mut expr = reassign_expr_columns(Arc::clone(expr), &schema).ok()?;
        if negated {
            expr = Arc::new(NotExpr::new(expr));
        }
        let pruning = PruningPredicateBuilder::new()
            .with_file_schema(Arc::clone(&schema))
            .with_max_in_list_size(self.max_in_list)
            .build(Arc::clone(&expr))
            .filter(|_| keeps_order(&expr, &schema) && !may_pass_new_nulls(&expr));
        let kind = TermExpr { expr, schema, pruning };
        let null_passes =
            self.bound.inputs[input].field.is_nullable() && kind.evaluate(&null).ok()?.any();
        let kind = TermKind::Expr(Arc::new(kind));
        Some(Node::Term(Term { input, null_passes, kind }))
    }
}

/// Whether every cast and negation in `expr` takes a column's bounds to bounds of its results.
/// DataFusion's pruning assumes so, even of a cast to a boolean or to a time of day.
fn keeps_order(expr: &PhysicalExprRef, schema: &Schema) -> bool {
    use DataType::*;
    let is_cast = expr.is::<CastExpr>() || expr.is::<TryCastExpr>();
    let types = || Some((expr.children()[0].data_type(schema).ok()?, expr.data_type(schema).ok()?));
    let is_ordered = |(from, to): (DataType, DataType)| match (values(&from), values(&to)) {
        // The least integer is its own negation.
        (from, _) if !is_cast => from.is_floating() || from.is_decimal(),
        (from, to) if from.is_numeric() && to.is_numeric() => true,
        (Date32 | Date64 | Timestamp(_, None), Date32 | Timestamp(_, None)) => true,
        (Timestamp(_, Some(_)), Timestamp(_, Some(_))) => true,
        (from, to) => keeps_values(from, to),
    };
    (!is_cast && !expr.is::<NegativeExpr>() || types().is_some_and(is_ordered))
        && expr.children().into_iter().all(|child| keeps_order(child, schema))
}

/// Whether a cast in `expr` can turn a value into a null that then passes. DataFusion's pruning
/// takes the column's own count of nulls for that of the cast.
fn may_pass_new_nulls(expr: &PhysicalExprRef) -> bool {
    let any =
        |test: fn(&PhysicalExprRef) -> bool| expr.exists(|node| Ok(test(node))).unwrap_or(true);
    let makes_nulls = |node: &PhysicalExprRef| {
        let is_lenient = |cast: &CastExpr| cast.cast_options().safe;
        node.is::<TryCastExpr>() || node.downcast_ref().is_some_and(is_lenient)
    };
    let passes_nulls = |node: &PhysicalExprRef| {
        let op = node.downcast_ref::<BinaryExpr>().map(BinaryExpr::op);
        matches!(op, Some(Operator::IsDistinctFrom | Operator::IsNotDistinctFrom))
            || node.is::<IsNullExpr>()
            || node.is::<IsNotNullExpr>()
    };
    any(makes_nulls) && any(passes_nulls)
}

/// The value of an expression that reads no column, such as a finished subquery.
pub(crate) fn constant(expr: &PhysicalExprRef) -> Option<ScalarValue> {
    if let Some(literal) = expr.downcast_ref::<Literal>() {
        return Some(literal.value().clone());
    }
    if !collect_columns(expr).is_empty() || is_unstable(expr) {
        return None;
    }
    let one_row = RecordBatchOptions::new().with_row_count(Some(1));
    let batch =
        RecordBatch::try_new_with_options(Arc::new(Schema::empty()), Vec::new(), &one_row).ok()?;
    ScalarValue::try_from_array(&expr.evaluate(&batch).ok()?.into_array(1).ok()?, 0).ok()
}

/// Whether a cast never fails, and leaves each value's key or bytes as they are.
fn keeps_values(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    let decimal = |data_type: &DataType| match *data_type {
        Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale) => Some((precision, scale)),
        _ => None,
    };
    match (decimal(from), decimal(to)) {
        _ if from == to => true,
        (Some(from), Some(to)) => from.1 == to.1 && from.0 <= to.0,
        _ if from.is_integer() && to.is_integer() => {
            from.primitive_width() < to.primitive_width()
                && (from.is_unsigned_integer() || to.is_signed_integer())
        }
        _ => is_bytes(from) && is_bytes(to) && (from.is_string() || !to.is_string()),
    }
}
