//! From SQL text to a statement that DataFusion answers rightly, for programs that set up its session.

mod clauses;
mod select_lists;

use datafusion::common::{Result, plan_datafusion_err};
use datafusion::execution::SessionState;
use datafusion::sql::parser::{DFParserBuilder, Statement};
use datafusion::sql::sqlparser::dialect::{Dialect, dialect_from_str};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use itertools::Itertools;

use clauses::mend_statement;
use select_lists::with_select_lists;

/// Parses one statement. It [limits its depth](crate::limit_statement_depth), makes a bare `FROM t`
/// select every column wherever it stands, and refuses the clauses that DataFusion would ignore.
pub fn parse_statement(state: &SessionState, text: &str) -> Result<Statement> {
    parse(state, &tokenize(state, text)?)
}

pub(crate) fn tokenize(state: &SessionState, script: &str) -> Result<Vec<TokenWithSpan>> {
    let dialect = dialect(state)?;
    Ok(Tokenizer::new(&*dialect, script).tokenize_with_location().map_err(ParserError::from)?)
}

/// Parses the tokens of one statement.
pub(crate) fn parse(state: &SessionState, tokens: &[TokenWithSpan]) -> Result<Statement> {
    let dialect = dialect(state)?;
    let mut parser = DFParserBuilder::new(with_select_lists(tokens))
        .with_dialect(&*dialect)
        .with_recursion_limit(state.config_options().sql_parser.recursion_limit.get())
        .build()?;
    let statements = parser.parse_statements()?.into_iter();
    let only = statements.exactly_one().map_err(|all| {
        plan_datafusion_err!("expected one SQL statement, and found {}", all.count())
    })?;
    mend_statement(only, state)
}

fn dialect(state: &SessionState) -> Result<Box<dyn Dialect>> {
    let name = &state.config_options().sql_parser.dialect;
    dialect_from_str(name).ok_or_else(|| plan_datafusion_err!("there is no SQL dialect {name}"))
}

pub(crate) fn keyword(token: &Token) -> Keyword {
    match token {
        Token::Word(word) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}
