//! Makes a `COPY` write what and where it says, or refuses it.

use std::fs;
use std::path::Path;

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::parser::{CopyToStatement, Statement};
use datafusion::sql::sqlparser::ast::Value;
use url::Url;

use crate::cli::at;
use crate::table::by_location::with_home;

/// Each extension, and DataFusion's name for its compression.
const COMPRESSIONS: [(&str, &str); 4] =
    [(".gz", "gzip"), (".bz2", "bzip2"), (".xz", "xz"), (".zst", "zstd")];

/// Mends `statement` if it is a `COPY`.
pub fn mend(statement: &mut Statement, state: &SessionState) -> Result<()> {
    let copy = match statement {
        Statement::Explain(explain) => return mend(&mut explain.statement, state),
        Statement::CopyTo(copy) => copy,
        _ => return Ok(()),
    };
    // DataFusion would go by the extension instead.
    if let Some(format) = &copy.stored_as
        && state.get_file_format_factory(format).is_none()
    {
        return plan_err!("there is no format {format}; use PARQUET, CSV, JSON or ARROW");
    }
    compress_as_named(copy);
    if !copy.target.contains("://") {
        copy.target = with_home(&copy.target);
        check_local_target(copy)?;
        escape_glob(&mut copy.target)?;
    }
    Ok(())
}

/// Refuses `COPY (SELECT FROM t)`, which would write a file with nothing in it.
pub fn check_columns(plan: &LogicalPlan) -> Result<()> {
    match plan {
        LogicalPlan::Analyze(analyze) => check_columns(&analyze.input),
        LogicalPlan::Copy(copy) if copy.input.schema().fields().is_empty() => {
            plan_err!("the query of this COPY has no columns; use SELECT *")
        }
        _ => Ok(()),
    }
}

/// Has a name such as `a.csv.gz` choose the format and the compression, unless the statement does.
fn compress_as_named(copy: &mut CopyToStatement) {
    for (extension, compression) in COMPRESSIONS {
        let Some(stem) = copy.target.strip_suffix(extension) else { continue };
        let named = Path::new(stem).extension().map(|own| own.to_string_lossy().to_uppercase());
        let format = copy.stored_as.clone().or(named);
        if matches!(format.as_deref(), Some("CSV" | "JSON")) {
            copy.stored_as = format;
            // Of two options with one name, the later counts.
            let value = Value::SingleQuotedString(compression.into());
            copy.options.insert(0, ("format.compression".into(), value));
        }
    }
}

fn check_local_target(copy: &CopyToStatement) -> Result<()> {
    let path = Path::new(&copy.target);
    let Some(existing) = fs::metadata(path).ok().filter(|own| !own.is_dir()) else {
        return Ok(());
    };
    let cause = if !existing.is_file() {
        "is no regular file; for a pipe, run the query with --format csv"
    } else if path.extension().is_none() || !copy.partitioned_by.is_empty() {
        "is a file, but a COPY with partitions or no extension writes a folder"
    } else if existing.permissions().readonly() {
        "is read-only"
    } else {
        return Ok(());
    };
    plan_err!("{} {cause}", copy.target)
}

/// DataFusion takes a path with these characters for a glob, and writes somewhere else.
fn escape_glob(target: &mut String) -> Result<()> {
    if target.contains(['*', '?', '[']) {
        let given = Path::new(target.as_str());
        let path = std::path::absolute(given).map_err(at(given))?;
        let url = match target.ends_with('/') || path.is_dir() {
            true => Url::from_directory_path(&path),
            false => Url::from_file_path(&path),
        };
        let url = url.map_err(|()| plan_datafusion_err!("{} is no path", path.display()))?;
        *target = url.into();
    }
    Ok(())
}
