//! Keeps expressions shallow. DataFusion walks them by recursion, and a parser makes a chain of `OR`s
//! as deep as it is long: a long one takes time with the square of its length, or overflows the stack.

use std::ops::ControlFlow;

use datafusion::common::{Result, plan_err};
use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, Value, Visit, VisitMut, Visitor, VisitorMut,
};
use itertools::Itertools;

/// The most levels that [`limit_depth`] lets an expression have. A chain of terms has one for each.
pub const MAX_EXPRESSION_DEPTH: usize = 20_000;

/// A stack that lets a thread plan and run such an expression. Only the part that is used takes memory.
pub const STACK_BYTES: usize = 128 << 20;

/// A chain of up to this many terms stays as it was written.
const SHORT_CHAIN: usize = 64;

/// Stops at an expression that is too deep.
struct Depth(usize);

impl Visitor for Depth {
    type Break = ();

    fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.0 += 1;
        if self.0 > MAX_EXPRESSION_DEPTH {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.0 -= 1;
        ControlFlow::Continue(())
    }
}

/// Makes each long chain of `OR`s a balanced tree, with its terms in the same order.
struct Balance;

impl VisitorMut for Balance {
    type Break = ();

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        let links = std::iter::successors(Some(&*expr), |link| match link {
            Expr::BinaryOp { left, op: BinaryOperator::Or, .. } => Some(left),
            _ => None,
        });
        if links.take(SHORT_CHAIN + 1).count() > SHORT_CHAIN {
            let (mut rest, mut terms) =
                (Box::new(std::mem::replace(expr, Expr::value(Value::Null))), Vec::new());
            while let Expr::BinaryOp { left, op: BinaryOperator::Or, right } = *rest {
                terms.push(right);
                rest = left;
            }
            let or = |left, right| Box::new(Expr::BinaryOp { left, op: BinaryOperator::Or, right });
            *expr =
                *terms.into_iter().chain([rest]).rev().tree_reduce(or).expect("there are terms");
        }
        ControlFlow::Continue(())
    }
}

/// Returns false if `sql` is too deep.
fn make_shallow(sql: &mut (impl Visit + VisitMut)) -> bool {
    Visit::visit(sql, &mut Depth(0)).is_continue()
        && VisitMut::visit(sql, &mut Balance).is_continue()
}

fn refuse<T>(sql: T) -> Result<T> {
    // Dropping it would recurse as deep.
    std::mem::forget(sql);
    plan_err!(
        "an expression has more than {MAX_EXPRESSION_DEPTH} levels, or terms in one chain: \
         use IN, or a join with a table of the values"
    )
}

/// Balances the long chains of `OR`s in parsed SQL, or refuses it if it is deeper than
/// [`MAX_EXPRESSION_DEPTH`].
pub fn limit_depth<T: Visit + VisitMut>(mut sql: T) -> Result<T> {
    if make_shallow(&mut sql) { Ok(sql) } else { refuse(sql) }
}

/// The same for one of DataFusion's own statements.
pub fn limit_statement_depth(mut statement: Statement) -> Result<Statement> {
    fn visit(statement: &mut Statement) -> bool {
        match statement {
            Statement::Statement(sql) => make_shallow(sql),
            Statement::Explain(explain) => visit(&mut explain.statement),
            Statement::CopyTo(copy) => match &mut copy.source {
                CopyToSource::Query(sql) => make_shallow(sql),
                CopyToSource::Relation(_) => true,
            },
            _ => true,
        }
    }
    if visit(&mut statement) { Ok(statement) } else { refuse(statement) }
}
