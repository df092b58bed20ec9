//! Mends the SQL that DataFusion would answer wrongly, for programs that set up its session.

use std::ops::ControlFlow;

use datafusion::common::{Result, not_impl_err};
use datafusion::execution::SessionState;
use datafusion::prelude::SessionConfig;
use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArguments, GroupByExpr, LimitClause, Query, Select, SelectFlavor, SelectItem,
    TableFactor, VisitMut, VisitorMut,
};

use crate::limit_statement_depth;

/// Makes UTC the time zone of a session that has none. Without one, DataFusion takes a `TIMESTAMPTZ`
/// and `now()` for local times, and compares them with a zoned column as times in that column's zone.
pub fn with_a_time_zone(mut config: SessionConfig) -> SessionConfig {
    let zone = &mut config.options_mut().execution.time_zone;
    *zone = zone.take().or_else(|| "+00:00".parse().ok());
    config
}

/// Prepares a statement for planning. It [limits its depth](limit_statement_depth), makes a bare
/// `FROM t` select every column wherever it stands, and refuses the clauses that DataFusion parses
/// and then ignores.
pub fn mend_statement(statement: Statement, state: &SessionState) -> Result<Statement> {
    fn visit(statement: &mut Statement, mender: &mut Mender) -> Refusal {
        match statement {
            Statement::Statement(sql) => sql.visit(mender),
            Statement::Explain(explain) => visit(&mut explain.statement, mender),
            Statement::CopyTo(copy) => match &mut copy.source {
                CopyToSource::Query(sql) => sql.visit(mender),
                CopyToSource::Relation(_) => ControlFlow::Continue(()),
            },
            _ => ControlFlow::Continue(()),
        }
    }
    let mut statement = limit_statement_depth(statement)?;
    match visit(&mut statement, &mut Mender(state)) {
        ControlFlow::Continue(()) => Ok(statement),
        ControlFlow::Break(clause) => not_impl_err!("{clause}"),
    }
}

struct Mender<'a>(&'a SessionState);

/// Stops at a clause that is not supported.
type Refusal = ControlFlow<&'static str>;

fn refuse_any<const N: usize>(clauses: [(bool, &'static str); N]) -> Refusal {
    clauses
        .into_iter()
        .find(|(is_used, _)| *is_used)
        .map_or(ControlFlow::Continue(()), |own| ControlFlow::Break(own.1))
}

const SAMPLE: &str = "TABLESAMPLE; for a tenth of the rows, use WHERE random() < 0.1";
const ORDINALITY: &str = "WITH ORDINALITY; use row_number() OVER ()";

impl VisitorMut for Mender<'_> {
    type Break = &'static str;

    fn pre_visit_query(&mut self, query: &mut Query) -> Refusal {
        let is_limited_by = matches!(&query.limit_clause, Some(LimitClause::LimitOffset { limit_by, .. }) if !limit_by.is_empty());
        refuse_any([
            (is_limited_by, "LIMIT BY; use QUALIFY with row_number()"),
            (query.settings.is_some(), "SETTINGS in a query; use SET"),
            (query.format_clause.is_some(), "FORMAT in a query"),
            (query.for_clause.is_some(), "FOR JSON, FOR XML and FOR BROWSE"),
        ])
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> Refusal {
        if select.flavor == SelectFlavor::FromFirstNoSelect {
            select.flavor = SelectFlavor::Standard;
            select.projection = vec![SelectItem::Wildcard(Default::default())];
        }
        let (GroupByExpr::All(modifiers) | GroupByExpr::Expressions(_, modifiers)) =
            &select.group_by;
        refuse_any([
            (
                !modifiers.is_empty(),
                "a modifier after GROUP BY; use GROUP BY ROLLUP (...), CUBE (...) or GROUPING SETS",
            ),
            (select.prewhere.is_some(), "PREWHERE; use WHERE"),
            (!select.connect_by.is_empty(), "CONNECT BY; use WITH RECURSIVE"),
            (select.exclude.is_some(), "EXCLUDE after the SELECT list; put it after the *"),
            (select.value_table_mode.is_some(), "SELECT AS STRUCT and SELECT AS VALUE"),
        ])
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> Refusal {
        match table {
            TableFactor::Table {
                sample, partitions, version, with_ordinality, json_path, ..
            } => refuse_any([
                (sample.is_some(), SAMPLE),
                (
                    !partitions.is_empty(),
                    "PARTITION after a table; filter on its partition columns",
                ),
                (version.is_some(), "a version of a table"),
                (*with_ordinality, ORDINALITY),
                (json_path.is_some(), "a JSON path after a table"),
            ]),
            TableFactor::Derived { sample, .. } => refuse_any([(sample.is_some(), SAMPLE)]),
            _ => ControlFlow::Continue(()),
        }
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> Refusal {
        let Expr::Function(call) = expr else {
            return ControlFlow::Continue(());
        };
        let name = call.name.to_string().to_lowercase();
        let is_scalar = self.0.scalar_functions().contains_key(&name)
            && !self.0.aggregate_functions().contains_key(&name);
        let is_distinct = matches!(&call.args, FunctionArguments::List(list) if list.duplicate_treatment.is_some());
        refuse_any([
            (call.parameters != FunctionArguments::None, "two lists of arguments to a function"),
            (
                is_scalar && (is_distinct || call.filter.is_some()),
                "DISTINCT or FILTER on a function that is no aggregate",
            ),
        ])
    }
}
