//! Rows that are still in a file, but no longer in its table.

use std::ops::Range;
use std::sync::Arc;

/// The positions of a file's deleted rows, counted from 0, as a Delta deletion vector or an Iceberg
/// position delete gives them. As an extension of a `PartitionedFile`, it leaves them out of a scan.
///
/// A position past the file's last row fails the scan. Statistics that come with the file describe
/// it as it is stored, with these rows.
///
/// ```
/// # use datafusion_hybrid_scan::DeletedRows;
/// # use datafusion_hybrid_scan::datafusion::datasource::listing::PartitionedFile;
/// let file = PartitionedFile::new("t/a.parquet", 4096).with_extension(DeletedRows::new([7, 2, 7]));
/// assert_eq!(file.extension::<DeletedRows>().unwrap().positions(), [2, 7]);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeletedRows(Arc<[u64]>);

impl DeletedRows {
    /// The positions may be in any order, and may repeat.
    pub fn new(positions: impl IntoIterator<Item = u64>) -> Self {
        let mut positions = Vec::from_iter(positions);
        positions.sort_unstable();
        positions.dedup();
        Self(positions.into())
    }

    /// Each position once, in ascending order.
    pub fn positions(&self) -> &[u64] {
        &self.0
    }

    /// Those that are among `rows`.
    pub(crate) fn among(&self, rows: &Range<u64>) -> &[u64] {
        let before = |row: u64| self.0.partition_point(|&own| own < row);
        &self.0[before(rows.start)..before(rows.end)]
    }
}
