//! What to try after an error, where DataFusion's own message does not say.

use datafusion::common::utils::quote_identifier;
use datafusion::common::{DataFusionError, SchemaError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use itertools::Itertools;

use crate::cli::session::Session;
use crate::cli::{explain, failure};

const MOST_TABLES: usize = 20;

/// Adds a hint to the error of the statement that has these tokens, if there is one to give.
pub fn add(error: DataFusionError, session: &Session, tokens: &[TokenWithSpan]) -> DataFusionError {
    match hint(error.find_root(), session, tokens) {
        Some(hint) => failure(format!("{}\nhint: {hint}", explain(&error))),
        None => error,
    }
}

fn hint(error: &DataFusionError, session: &Session, tokens: &[TokenWithSpan]) -> Option<String> {
    match error {
        DataFusionError::SchemaError(cause, _) => column_hint(cause, tokens),
        DataFusionError::Plan(message) => {
            let name = message.strip_prefix("table '")?.strip_suffix("' not found")?;
            Some(table_hint(name, &session.table_names()))
        }
        DataFusionError::ResourcesExhausted(_) => Some(
            "raise --memory-limit; sorts and groups can spill to disk, but not every join".into(),
        ),
        _ => None,
    }
}

fn column_hint(error: &SchemaError, tokens: &[TokenWithSpan]) -> Option<String> {
    let SchemaError::FieldNotFound { field, valid_fields } = error else { return None };
    let names = valid_fields.iter().map(|own| own.name.as_str());
    if let Some(name) = in_another_case(&field.name, names) {
        return Some(format!("write the name as {}", quote_identifier(name)));
    }
    let is_quoted = tokens.iter().any(|own| {
        matches!(&own.token, Token::Word(word) if word.quote_style.is_some() && word.value == field.name)
    });
    let text = field.name.replace('\'', "''");
    is_quoted.then(|| format!("double quotes name a column; for text, write '{text}'"))
}

/// `missing` has its catalog and schema in front.
fn table_hint(missing: &str, tables: &[String]) -> String {
    let missing = missing.rsplit('.').next().unwrap_or(missing);
    if let Some(name) = in_another_case(missing, tables.iter().map(String::as_str)) {
        return format!("write the name as {}", quote_identifier(name));
    }
    let file = "a file goes in single quotes, as in FROM 'data.parquet'";
    let names = tables.iter().take(MOST_TABLES).map(|name| quote_identifier(name)).join(", ");
    match tables.len() {
        0 => format!("{file}; --table NAME=LOCATION names one"),
        1..=MOST_TABLES => format!("the tables are {names}; {file}"),
        _ => format!("SHOW TABLES lists the tables; {file}"),
    }
}

fn in_another_case<'a>(wanted: &str, mut names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    names.find(|name| *name != wanted && name.to_lowercase() == wanted.to_lowercase())
}
