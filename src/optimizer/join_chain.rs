//! The inner joins on the way from a node down to the rows that probe them, in a form that can be put
//! together in another order.
//!
//! All columns have one numbering: those of the base, and then those of each join's build side.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{JoinType, Result};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::joins::{HashJoinExec, HashJoinExecBuilder};
use datafusion::physical_plan::projection::ProjectionExec;

use super::Plan;
use crate::filter::is_unstable;

pub(super) struct Chain<'a> {
    pub base: &'a Plan,
    /// From the bottom up.
    pub links: Vec<Link<'a>>,
    /// The top node's columns.
    outputs: Vec<PhysicalExprRef>,
}

pub(super) struct Link<'a> {
    pub join: &'a HashJoinExec,
    /// The numbers of its build side's columns.
    pub columns: Range<usize>,
    pub probe_keys: Vec<PhysicalExprRef>,
}

/// A plan that has been put together, and the number of each of its columns.
pub(super) struct Built {
    pub plan: Plan,
    pub numbers: Vec<usize>,
}

/// The numbers of the columns that some expressions read.
pub(super) fn columns_in<'a>(
    exprs: impl IntoIterator<Item = &'a PhysicalExprRef>,
) -> BTreeSet<usize> {
    exprs.into_iter().flat_map(collect_columns).map(|own| own.index()).collect()
}

fn with_columns(expr: &PhysicalExprRef, new: impl Fn(usize) -> PhysicalExprRef) -> PhysicalExprRef {
    let replace = |node: PhysicalExprRef| match node.downcast_ref::<Column>() {
        Some(column) => Ok(Transformed::yes(new(column.index()))),
        None => Ok(Transformed::no(node)),
    };
    Arc::clone(expr).transform_up(replace).expect("a column is replaced by one of its type").data
}

fn numbered(plan: &Plan, first: usize) -> Vec<PhysicalExprRef> {
    let schema = plan.schema();
    let names = schema.fields().iter().map(|field| field.name());
    names.zip(first..).map(|(name, number)| Arc::new(Column::new(name, number)) as _).collect()
}

impl<'a> Chain<'a> {
    /// It has at most so many `links`.
    pub fn of(plan: &'a Plan, links: usize) -> Self {
        if let Some(projection) = plan.downcast_ref::<ProjectionExec>()
            && !projection.expr().iter().any(|own| is_unstable(&own.expr))
        {
            let below = Self::of(projection.input(), links);
            let outputs = projection.expr().iter().map(|own| below.inlined(&own.expr)).collect();
            return Self { outputs, ..below };
        }
        let is_plain = |join: &&HashJoinExec| {
            *join.join_type() == JoinType::Inner
                && join.filter().is_none()
                && plan.fetch().is_none()
                && plan.dynamic_expressions_produced().is_empty()
        };
        let Some(join) =
            plan.downcast_ref::<HashJoinExec>().filter(|join| links > 0 && is_plain(join))
        else {
            return Self { base: plan, links: Vec::new(), outputs: numbered(plan, 0) };
        };
        let mut own = Self::of(join.right(), links - 1);
        let (first, probe_keys) =
            (own.width(), join.on().iter().map(|keys| own.inlined(&keys.1)).collect());
        let built = numbered(join.left(), first);
        own.links.push(Link { join, columns: first..first + built.len(), probe_keys });
        own.outputs = [built, own.outputs].concat();
        if let Some(kept) = &join.projection {
            own.outputs = kept.iter().map(|&column| Arc::clone(&own.outputs[column])).collect();
        }
        own
    }

    /// How many columns have numbers.
    pub fn width(&self) -> usize {
        self.links.last().map_or(self.base.schema().fields().len(), |last| last.columns.end)
    }

    /// An expression over the top node's columns, as one over the numbered ones.
    pub fn inlined(&self, expr: &PhysicalExprRef) -> PhysicalExprRef {
        with_columns(expr, |column| Arc::clone(&self.outputs[column]))
    }

    pub fn start(&self) -> Built {
        Built {
            plan: Arc::clone(self.base),
            numbers: (0..self.base.schema().fields().len()).collect(),
        }
    }
}

impl Built {
    /// The column that has this number.
    pub fn column(&self, number: usize) -> Column {
        let at = self.numbers.iter().position(|&own| own == number).expect("the column is kept");
        Column::new(self.plan.schema().field(at).name(), at)
    }

    /// An expression over the numbered columns, as one over this plan's.
    pub fn bound(&self, expr: &PhysicalExprRef) -> PhysicalExprRef {
        with_columns(expr, |number| Arc::new(self.column(number)))
    }

    /// Probes `links` in turn, and keeps only the columns that are `wanted` in the end.
    pub fn joined(mut self, links: &[&Link], wanted: &BTreeSet<usize>) -> Result<Self> {
        for (position, link) in links.iter().enumerate() {
            let later = columns_in(links[position + 1..].iter().flat_map(|own| &own.probe_keys));
            let all = link.columns.clone().chain(self.numbers.iter().copied()).enumerate();
            let (kept, numbers) =
                all.filter(|(_, own)| wanted.contains(own) || later.contains(own)).unzip();
            let keys = link.join.on().iter().zip(&link.probe_keys);
            let on =
                keys.map(|((build, _), probe)| (Arc::clone(build), self.bound(probe))).collect();
            let plan = HashJoinExecBuilder::new(
                Arc::clone(link.join.left()),
                self.plan,
                on,
                JoinType::Inner,
            )
            .with_projection(Some(kept))
            .with_partition_mode(*link.join.partition_mode())
            .with_null_equality(link.join.null_equality())
            .build_exec()?;
            self = Self { plan, numbers };
        }
        Ok(self)
    }
}
