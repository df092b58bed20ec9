//! What real writers put in Parquet files, one habit a test, on both devices.

pub mod build;
mod encodings;
mod pages;
mod pruning;
pub mod thrift;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int32Array, RecordBatch};
use arrow::compute::cast;
use datafusion::common::Result;
use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::{Device, HybridScanExt};
use tempfile::TempDir;

use self::build::File;
use crate::common::{self, Answer};

/// The name that [`Scan`] gives its file.
pub const NAME: &str = "made.parquet";

/// A session whose table `t` is one local file. `register_parquet` would leave the first reading
/// of its footer to DataFusion.
pub struct Scan {
    ctx: SessionContext,
    _folder: TempDir,
}

impl Scan {
    pub async fn open(device: Device, file: &[u8]) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join(NAME);
        std::fs::write(&path, file)?;
        let ctx = common::session(device);
        common::run(&ctx, "SET datafusion.execution.target_partitions = 1").await;
        ctx.register_hybrid_parquet("t", path.to_str().unwrap(), Default::default()).await?;
        Ok(Self { ctx, _folder: folder })
    }

    pub async fn query(&self, sql: &str) -> Result<Answer> {
        common::try_query(&self.ctx, sql).await
    }
}

/// Checks that column `x` holds `values`: whole, in part, under `filters`, and in aggregates.
async fn holds(file: &File, values: impl Array + 'static, filters: &[&str]) {
    let mut queries = Vec::from_iter(
        (["true", "id % 7 = 3", "x IS NULL"].iter().chain(filters))
            .map(|filter| format!("SELECT id, x FROM t WHERE {filter}")),
    );
    let is_flat = !values.data_type().is_nested();
    queries.extend(is_flat.then(|| "SELECT min(x), max(x), count(x), count(*) FROM t".into()));
    let ids: ArrayRef = Arc::new(Int32Array::from_iter_values(0..values.len() as i32));
    for device in common::DEVICES {
        let scan = Scan::open(device, &file.bytes()).await.unwrap();
        let schema = scan.ctx.table_provider("t").await.unwrap().schema();
        let columns = vec![ids.clone(), cast(&values, schema.field(1).data_type()).unwrap()];
        let oracle = SessionContext::new_with_config(common::config().with_target_partitions(1));
        oracle.register_batch("t", RecordBatch::try_new(schema, columns).unwrap()).unwrap();
        for sql in &queries {
            let actual = scan.query(sql).await;
            let actual = actual.unwrap_or_else(|error| panic!("{sql} on {device}: {error}"));
            assert_eq!(
                actual.rows(),
                common::query(&oracle, sql).await.rows(),
                "{sql} on {device}"
            );
            if is_flat && !common::scans(&actual.plan).is_empty() {
                assert_eq!(actual.metric("general_pages"), 0, "{sql} on {device}");
            }
        }
    }
}

/// [`holds`], for integers.
async fn holds_ints(file: &File, values: impl IntoIterator<Item = impl Into<Option<i32>>>) {
    let values = Int32Array::from_iter(values.into_iter().map(Into::into));
    holds(file, values, &["x = 7", "x > 20"]).await;
}

/// Checks that `filter` passes no row, and that the stage with this metric finds that out.
async fn prunes(file: &File, filter: &str, metric: &str) {
    for device in common::DEVICES {
        let scan = Scan::open(device, &file.bytes()).await.unwrap();
        let answer = scan.query(&format!("SELECT id FROM t WHERE {filter}")).await.unwrap();
        assert_eq!(answer.num_rows(), 0, "{filter} on {device}");
        assert!(answer.metric(metric) > 0, "{filter} on {device}: no {metric}");
    }
}
