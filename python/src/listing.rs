//! The files of a read, as they were when it was planned.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use datafusion::catalog::TableProvider;
use datafusion::common::Result;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::SessionState;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::Expr;
use datafusion_hybrid_scan::{HybridScanExec, HybridTable};

#[derive(Clone)]
pub struct Listing {
    pub store: ObjectStoreUrl,
    /// The columns that the read uses.
    pub schema: TableSchema,
    /// By location and then by path.
    pub files: Vec<PartitionedFile>,
    /// Whether columns are found in the files by the ids and names in their metadata.
    pub is_mapped: bool,
}

impl Listing {
    /// The files that `filters` allow by their partitions or their log, for a read of these `columns`.
    pub async fn of(
        state: &SessionState,
        table: &HybridTable,
        columns: &[usize],
        filters: &[Expr],
    ) -> Result<Self> {
        let plan = table.scan(state, Some(columns), filters, None).await?;
        let is_mapped = table.has_mapped_columns();
        Ok(match plan.downcast_ref::<HybridScanExec>().map(HybridScanExec::config) {
            Some(config) => Self {
                store: config.object_store_url.clone(),
                schema: config.file_source.table_schema().clone(),
                files: config.file_groups.iter().flat_map(|group| group.iter()).cloned().collect(),
                is_mapped,
            },
            None => Self {
                store: ObjectStoreUrl::local_filesystem(),
                schema: plan.schema().into(),
                files: Vec::new(),
                is_mapped,
            },
        })
    }
}

/// A table schema whose last `partition_columns` fields come from paths.
pub fn split_schema(schema: &Schema, partition_columns: usize) -> TableSchema {
    let stored = schema.fields().len().saturating_sub(partition_columns);
    let (stored, partitions): (&[Arc<Field>], _) = schema.fields().split_at(stored);
    let stored = Schema::new_with_metadata(stored.to_vec(), schema.metadata().clone());
    TableSchema::builder(Arc::new(stored)).with_table_partition_cols(partitions.to_vec()).build()
}
