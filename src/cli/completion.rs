//! Completes the names of tables and columns at the prompt.

use std::collections::BTreeSet;

use datafusion::common::TableReference;
use datafusion::common::utils::quote_identifier;
use rustyline::completion::Completer;
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::validate::Validator;
use rustyline::{Context, Helper};

use crate::cli::session::Session;

pub struct Names(BTreeSet<String>);

impl Names {
    /// The session's tables and their columns, as they are now.
    pub async fn of(session: &Session) -> Self {
        let mut names = BTreeSet::new();
        for name in session.table_names() {
            if let Ok(table) = session.ctx.table_provider(TableReference::bare(&*name)).await {
                names.extend(table.schema().fields().iter().map(|field| field.name().clone()));
            }
            names.insert(name);
        }
        Self(names)
    }
}

impl Completer for Names {
    type Candidate = String;

    /// What was typed matches in any case, and a name is given the quotes that it needs.
    fn complete(
        &self,
        line: &str,
        cursor: usize,
        _: &Context<'_>,
    ) -> rustyline::Result<(usize, Vec<String>)> {
        let typed = &line[..cursor];
        let start = match typed.rfind('"').filter(|_| typed.matches('"').count() % 2 == 1) {
            Some(open_quote) => open_quote,
            None => typed.trim_end_matches(|own: char| own.is_alphanumeric() || own == '_').len(),
        };
        let prefix = typed[start..].trim_start_matches('"').to_lowercase();
        let matching = self.0.iter().filter(|name| name.to_lowercase().starts_with(&prefix));
        Ok((start, matching.map(|name| quote_identifier(name).into_owned()).collect()))
    }
}

impl Hinter for Names {
    type Hint = String;
}

impl Highlighter for Names {}

impl Validator for Names {}

impl Helper for Names {}
