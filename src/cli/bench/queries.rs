//! Suites of named queries.

use datafusion::common::Result;

use super::published::Published;
use crate::cli::failure;

pub const SCAN: &str = include_str!("../../../benches/scan.sql");
const TPCH: &str = include_str!("../../../benches/tpch.sql");

#[derive(Clone)]
pub struct Query {
    pub name: String,
    pub sql: String,
    pub published: Option<Published>,
}

/// The queries that `only` names, or all of them if it is empty.
pub fn parse(suite: &str, only: &[String]) -> Result<Vec<Query>> {
    let query = |block: &str| {
        let (name, sql) = block.split_once('\n').unwrap_or((block, ""));
        Query { name: name.trim().into(), sql: sql.into(), published: None }
    };
    let mut queries: Vec<_> = format!("\n{suite}").split("\n-- name:").skip(1).map(query).collect();
    if queries.is_empty() {
        return Err(failure("the suite has no \"-- name: NAME\" line".into()));
    }
    let matches = |pattern: &str, query: &Query| match pattern.strip_suffix('*') {
        Some(prefix) => query.name.starts_with(prefix),
        None => query.name == pattern,
    };
    if let Some(unknown) = only.iter().find(|name| !queries.iter().any(|q| matches(name, q))) {
        let names: Vec<_> = queries.iter().map(|query| query.name.as_str()).collect();
        return Err(failure(format!(
            "no query is named {unknown}: there are {}",
            names.join(", ")
        )));
    }
    queries.retain(|query| only.is_empty() || only.iter().any(|name| matches(name, query)));
    Ok(queries)
}

pub fn tpch(scale: f64, only: &[String]) -> Result<Vec<Query>> {
    // The specification divides Q11's fraction by the scale factor.
    let mut queries = parse(&TPCH.replace("0.0001", &format!("{:.12}", 0.0001 / scale)), only)?;
    if scale == 1.0 {
        queries.iter_mut().for_each(|query| query.published = Published::of(&query.name));
    }
    Ok(queries)
}
