//! A limit on how deep an expression is. DataFusion walks expressions by recursion, and a chain of
//! `OR`s is as deep as it is long, so a long enough one would overflow any stack.

use std::ops::ControlFlow;

use datafusion::common::{Result, plan_err};
use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::{Expr, Visit, Visitor};

/// The most levels that [`check_depth`] lets an expression have. A chain of terms has one for each.
pub const MAX_EXPRESSION_DEPTH: usize = 20_000;

/// A stack that lets a thread plan and run such an expression. Only the part that is used takes memory.
pub const STACK_BYTES: usize = 128 << 20;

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

fn is_too_deep(sql: &impl Visit) -> bool {
    sql.visit(&mut Depth(0)).is_break()
}

fn refuse<T>(sql: T) -> Result<T> {
    // Dropping it would recurse as deep.
    std::mem::forget(sql);
    plan_err!(
        "an expression has more than {MAX_EXPRESSION_DEPTH} levels, or terms in one chain: \
         use IN, or a join with a table of the values"
    )
}

/// Gives back a parsed expression, unless it is deeper than [`MAX_EXPRESSION_DEPTH`].
pub fn check_depth<T: Visit>(sql: T) -> Result<T> {
    if is_too_deep(&sql) { refuse(sql) } else { Ok(sql) }
}

/// The same for every expression of a statement.
pub fn check_statement_depth(statement: Statement) -> Result<Statement> {
    let mut inner = &statement;
    while let Statement::Explain(explain) = inner {
        inner = &explain.statement;
    }
    let is_refused = match inner {
        Statement::Statement(sql) => is_too_deep(sql),
        Statement::CopyTo(copy) => {
            matches!(&copy.source, CopyToSource::Query(sql) if is_too_deep(sql))
        }
        _ => false,
    };
    if is_refused { refuse(statement) } else { Ok(statement) }
}
