//! Rows by position, such as the hits of a search index, with no async runtime.

mod data;

use std::sync::Arc;

use datafusion_hybrid_scan::arrow::util::pretty::pretty_format_batches;
use datafusion_hybrid_scan::object_store::local::LocalFileSystem;
use datafusion_hybrid_scan::object_store::path::Path;
use datafusion_hybrid_scan::{FileReader, ReadOptions, Rows};

fn main() -> data::Result {
    let folder = tempfile::tempdir()?;
    let path = Path::from_filesystem_path(data::write_orders(folder.path())?)?;

    let store = Arc::new(LocalFileSystem::new());
    let reader = FileReader::open_blocking(store, &path, ReadOptions::new())?;
    let in_oslo = reader.with_options(|all| all.with_sql_filter("city = 'Oslo'"))?;
    let hits = Rows::Indices(vec![99_999, 12, 50_000, 12, 7]);
    for reader in [reader, in_oslo] {
        let batches = reader.blocking(hits.clone()).collect::<Result<Vec<_>, _>>()?;
        println!("{}", pretty_format_batches(&batches)?);
    }
    Ok(())
}
