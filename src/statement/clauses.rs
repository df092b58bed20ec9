//! Mends or refuses the clauses that DataFusion would answer wrongly.

use std::ops::ControlFlow;

use datafusion::common::{Result, not_impl_err};
use datafusion::execution::SessionState;
use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArguments, GroupByExpr, LimitClause, Query, Select, SelectFlavor, SelectItem,
    SetExpr, SetOperator, SetQuantifier, TableAlias, TableFactor, VisitMut, VisitorMut,
};

use crate::limit_statement_depth;

/// Does what [`parse_statement`](super::parse_statement) promises, to a statement that is parsed.
pub(super) fn mend_statement(statement: Statement, state: &SessionState) -> Result<Statement> {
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

const DUPLICATES: &str =
    "ALL after EXCEPT or INTERSECT; drop it, or number equal rows with row_number()";

/// Whether it has `EXCEPT ALL` or `INTERSECT ALL`, for which DataFusion keeps or drops all equal rows alike.
fn counts_duplicates(body: &SetExpr) -> bool {
    let SetExpr::SetOperation { op, set_quantifier, left, right } = body else {
        return false;
    };
    *op != SetOperator::Union
        && matches!(set_quantifier, SetQuantifier::All | SetQuantifier::AllByName)
        || counts_duplicates(left)
        || counts_duplicates(right)
}

fn check_alias(alias: Option<&TableAlias>) -> Refusal {
    let has_types = alias.is_some_and(|own| own.columns.iter().any(|own| own.data_type.is_some()));
    refuse_any([(has_types, "types in a list of column names; use CAST")])
}

impl VisitorMut for Mender<'_> {
    type Break = &'static str;

    fn pre_visit_query(&mut self, query: &mut Query) -> Refusal {
        let is_limited_by = matches!(&query.limit_clause, Some(LimitClause::LimitOffset { limit_by, .. }) if !limit_by.is_empty());
        query
            .with
            .iter()
            .flat_map(|with| &with.cte_tables)
            .try_for_each(|own| check_alias(Some(&own.alias)))?;
        refuse_any([
            (is_limited_by, "LIMIT BY; use QUALIFY with row_number()"),
            (counts_duplicates(&query.body), DUPLICATES),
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
        let has_pattern = |item: &SelectItem| match item {
            SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options) => {
                options.opt_ilike.is_some()
            }
            _ => false,
        };
        refuse_any([
            (select.projection.iter().any(has_pattern), "ILIKE after a *; name the columns"),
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
        if let TableFactor::Table { alias, .. }
        | TableFactor::Derived { alias, .. }
        | TableFactor::Function { alias, .. }
        | TableFactor::UNNEST { alias, .. }
        | TableFactor::NestedJoin { alias, .. } = table
        {
            check_alias(alias.as_ref())?;
        }
        match table {
            TableFactor::Table {
                args,
                sample,
                partitions,
                version,
                with_ordinality,
                json_path,
                ..
            } => refuse_any([
                (sample.is_some(), SAMPLE),
                (
                    !partitions.is_empty(),
                    "PARTITION after a table; filter on its partition columns",
                ),
                (
                    args.as_ref().is_some_and(|args| args.settings.is_some()),
                    "SETTINGS in a call; use SET",
                ),
                (version.is_some(), "a version of a table"),
                (*with_ordinality, ORDINALITY),
                (json_path.is_some(), "a JSON path after a table"),
            ]),
            TableFactor::Function { with_ordinality, .. } => {
                refuse_any([(*with_ordinality, ORDINALITY)])
            }
            TableFactor::Derived { sample, .. } => refuse_any([(sample.is_some(), SAMPLE)]),
            _ => ControlFlow::Continue(()),
        }
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> Refusal {
        let Expr::Function(call) = expr else {
            return ControlFlow::Continue(());
        };
        let name = call.name.to_string().to_lowercase();
        let is_aggregate = self.0.aggregate_functions().contains_key(&name);
        let is_window = !is_aggregate && self.0.window_functions().contains_key(&name);
        let is_scalar =
            !is_aggregate && !is_window && self.0.scalar_functions().contains_key(&name);
        let (is_distinct, has_clauses) = match &call.args {
            FunctionArguments::List(list) => {
                (list.duplicate_treatment.is_some(), !list.clauses.is_empty())
            }
            _ => (false, false),
        };
        let is_ordered = has_clauses
            || !call.within_group.is_empty()
            || call.over.is_some()
            || call.null_treatment.is_some();
        refuse_any([
            (call.parameters != FunctionArguments::None, "two lists of arguments to a function"),
            (
                (is_scalar || is_window) && (is_distinct || call.filter.is_some()),
                "DISTINCT or FILTER on a function that is no aggregate",
            ),
            (is_scalar && is_ordered, "ORDER BY, OVER or IGNORE NULLS on a function of one row"),
        ])
    }
}
