//! A small report: DataFrames aggregate, and the footer tells what the file costs to read.

mod data;

use datafusion_hybrid_scan::datafusion::functions_aggregate::expr_fn::{count, sum};
use datafusion_hybrid_scan::datafusion::prelude::*;
use datafusion_hybrid_scan::{HybridScanExt, register_metadata_functions};

#[tokio::main]
async fn main() -> data::Result {
    let folder = tempfile::tempdir()?;
    let path = data::write_orders(folder.path())?.display().to_string();
    let ctx = SessionContext::new().enable_hybrid_scan();
    register_metadata_functions(&ctx);
    let orders = ctx.read_parquet(&path, Default::default()).await?;

    println!("Large recent orders, by city");
    let totals = vec![count(lit(1)).alias("orders"), sum(col("cents")).alias("cents")];
    (orders.clone().filter(col("id").gt_eq(lit(90_000)).and(col("cents").gt(lit(45_000))))?)
        .aggregate(vec![col("city")], totals)?
        .sort_by(vec![col("city")])?
        .show()
        .await?;

    // As the sort finds dearer orders, the scan's filter tightens.
    println!("The dearest orders");
    orders.sort(vec![col("cents").sort(false, false)])?.limit(0, Some(3))?.show().await?;

    println!("Bytes, by column");
    let sizes = format!("SELECT * FROM parquet_schema('{}')", path.replace('\'', "''"));
    ctx.sql(&sizes).await?.select_columns(&["column", "compressed_bytes"])?.show().await?;
    Ok(())
}
