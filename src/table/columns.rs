//! The columns that one scan knows of. Planning takes time for each, so they are few.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::datasource::table_schema::TableSchema;

/// Which of a table's columns a scan is given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kept {
    All,
    Read,
}

pub(super) struct Columns {
    pub schema: TableSchema,
    /// Their positions in the table.
    pub positions: Vec<usize>,
    /// The position among them of each column that the query reads.
    pub projection: Vec<usize>,
}

impl Columns {
    /// The `table`'s columns from `first_partition` on are partition columns.
    pub fn new(
        table: &Schema,
        first_partition: usize,
        projection: Option<&[usize]>,
        kept: Kept,
    ) -> Result<Self> {
        let mut positions = Vec::from_iter(0..table.fields().len());
        let projection = projection.map_or_else(|| positions.clone(), <[usize]>::to_vec);
        if kept == Kept::Read && projection.len() < positions.len() {
            // A column whose name differs only in case stays, so that it is not taken for this one.
            let folded = |position: &usize| table.field(*position).name().to_lowercase();
            let read: HashSet<_> = projection.iter().map(folded).collect();
            positions.retain(|position| read.contains(&folded(position)));
        }
        let (stored, partitions) =
            positions.split_at(positions.partition_point(|&at| at < first_partition));
        let partitions =
            Vec::from_iter(partitions.iter().map(|&at| Arc::clone(&table.fields()[at])));
        let schema = TableSchema::builder(Arc::new(table.project(stored)?))
            .with_table_partition_cols(partitions);
        let projection =
            projection.iter().map(|read| positions.partition_point(|at| at < read)).collect();
        Ok(Self { schema: schema.build(), positions, projection })
    }
}
