//! One line makes a DataFusion session use the hybrid scan for its Parquet tables.

mod data;

use datafusion_hybrid_scan::HybridScanExt;
use datafusion_hybrid_scan::datafusion::prelude::SessionContext;

#[tokio::main]
async fn main() -> data::Result {
    let folder = tempfile::tempdir()?;
    let path = data::write_orders(folder.path())?;

    let ctx = SessionContext::new().enable_hybrid_scan();
    ctx.register_parquet("orders", path.to_string_lossy(), Default::default()).await?;
    let query = "SELECT id, cents FROM orders WHERE city = 'Oslo' AND cents < 20";
    ctx.sql(query).await?.show().await?;
    // The scan's metrics tell what each stage skipped.
    ctx.sql(&format!("EXPLAIN ANALYZE {query}")).await?.show().await?;
    Ok(())
}
