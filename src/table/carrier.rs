//! How our plan nodes are serialized: each as the stock nodes that say most of what it does.
//!
//! DataFusion then encodes the expressions itself, and gives dynamic filters and subqueries their
//! identity. A [`Carrier`] exists only during serialization, to put those nodes under one of ours.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{NullEquality, Result, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{PhysicalExprRef, conjunction, split_conjunction};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use prost::{Message, Oneof};

use super::proto::Scan;
use crate::optimizer::{
    DeferredExec, HybridAggregateExec, JoinKeysExec, PiecewiseExec, SharedExec,
};

type Plan = Arc<dyn ExecutionPlan>;

/// What the stock nodes do not say.
#[derive(Clone, Message)]
pub(super) struct Node {
    #[prost(oneof = "Kind", tags = "1, 2, 3, 4, 5, 6")]
    pub kind: Option<Kind>,
}

#[derive(Clone, Oneof)]
pub(super) enum Kind {
    #[prost(message, tag = 1)]
    Scan(Scan),
    #[prost(message, tag = 2)]
    Aggregate(()),
    /// Whether a NULL key equals another.
    #[prost(bool, tag = 3)]
    JoinKeys(bool),
    #[prost(message, tag = 4)]
    Deferred(()),
    #[prost(message, tag = 5)]
    Piecewise(()),
    #[prost(message, tag = 6)]
    Shared(()),
}

#[derive(Debug)]
pub(crate) struct Carrier {
    pub(super) node: Node,
    stock: Plan,
}

impl Carrier {
    pub(super) fn of(kind: Kind, stock: Plan) -> Plan {
        Arc::new(Self { node: Node { kind: Some(kind) }, stock })
    }

    pub fn of_aggregate(node: &HybridAggregateExec) -> Plan {
        Self::of(Kind::Aggregate(()), Arc::clone(&node.stock))
    }

    pub fn of_deferred(node: &DeferredExec) -> Plan {
        Self::of(Kind::Deferred(()), Arc::clone(&node.0))
    }

    pub fn of_piecewise(node: &PiecewiseExec) -> Plan {
        Self::of(Kind::Piecewise(()), Arc::clone(&node.stock))
    }

    pub fn of_shared(node: &SharedExec) -> Plan {
        Self::of(Kind::Shared(()), Arc::clone(node.children()[0]))
    }

    /// Its filters, over a projection of its keys.
    pub fn of_join_keys(node: &JoinKeysExec) -> Result<Plan> {
        let keys = node.keys.iter().cloned().zip((0..).map(JoinKeysExec::key_name));
        let keys = ProjectionExec::try_new(keys, Arc::clone(node.children()[0]))?;
        let stock = FilterExec::try_new(conjunction(node.filters.clone()), Arc::new(keys))?;
        Ok(Self::of(Kind::JoinKeys(node.nulls == NullEquality::NullEqualsNull), Arc::new(stock)))
    }
}

/// Undoes [`Carrier::of_join_keys`].
pub(super) fn join_keys(stock: &Plan, are_nulls_equal: bool) -> Option<Plan> {
    let filter = stock.downcast_ref::<FilterExec>()?;
    let keys = filter.input().downcast_ref::<ProjectionExec>()?;
    Some(Arc::new(JoinKeysExec::new(
        Arc::clone(keys.input()),
        keys.projection_expr().expr_iter().collect(),
        split_conjunction(filter.predicate()).into_iter().cloned().collect(),
        if are_nulls_equal {
            NullEquality::NullEqualsNull
        } else {
            NullEquality::NullEqualsNothing
        },
    )))
}

impl DisplayAs for Carrier {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for Carrier {
    fn name(&self) -> &'static str {
        "a node of the hybrid scan"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.stock.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.stock]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self { node: self.node.clone(), stock: children.swap_remove(0) }))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        internal_err!("a carrier is only serialized")
    }
}
