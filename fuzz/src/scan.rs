//! What the whole-file target does with its input. The test suite includes this file too.

use std::sync::Arc;

use datafusion_hybrid_scan::HybridScanExt;
use datafusion_hybrid_scan::datafusion::common::Result;
use datafusion_hybrid_scan::datafusion::prelude::{SessionContext, ident, lit};
use datafusion_hybrid_scan::object_store::memory::InMemory;
use datafusion_hybrid_scan::object_store::{ObjectStoreExt, path::Path};
use futures::TryStreamExt;

/// Reads `file` whole, and filtered on its first and last columns. Returns the first error.
pub async fn scan(ctx: &SessionContext, file: &[u8]) -> Result<()> {
    let store = Arc::new(InMemory::new());
    store.put(&Path::from("input.parquet"), file.to_vec().into()).await?;
    ctx.register_object_store(&"memory://fuzz".parse().unwrap(), store);
    ctx.register_hybrid_parquet("t", "memory://fuzz/input.parquet", Default::default()).await?;
    let table = ctx.table("t").await?;
    let fields = table.schema().fields();
    let mut filters = vec![lit(true)];
    filters.extend(
        fields.first().map(|field| ident(field.name()).in_list(vec![lit(3), lit(90)], false)),
    );
    filters.extend(fields.last().map(|field| ident(field.name()).is_not_null()));
    let mut outcome = Ok(());
    for filter in filters {
        let read = async {
            let mut batches = table.clone().filter(filter)?.execute_stream().await?;
            while let Some(batch) = batches.try_next().await? {
                batch.columns().iter().for_each(|own| own.to_data().validate_full().unwrap());
            }
            Ok(())
        };
        outcome = outcome.and(read.await);
    }
    outcome
}
