//! Sharing one scan among processes: the row groups that may match, in runs of about equal size.

use datafusion::datasource::listing::PartitionedFile;

/// A scan's files, and those of their row groups that statistics do not rule out.
/// [`HybridScanExec::prune`](crate::HybridScanExec::prune) gives it.
#[derive(Clone, Debug, Default)]
pub struct PrunedScan {
    /// Each file, with any [`DeletedRows`](crate::DeletedRows), and how many row groups it has in all.
    pub files: Vec<(PartitionedFile, usize)>,
    /// The row groups that are left, in order.
    pub row_groups: Vec<RowGroupPart>,
}

/// A row group of a [`PrunedScan`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowGroupPart {
    /// Its file's position in [`PrunedScan::files`].
    pub file: usize,
    /// Its position in that file.
    pub position: usize,
    /// Its rows that have not been deleted, whether or not they pass the filter.
    pub rows: u64,
    /// The stored bytes of the columns that are read.
    pub bytes: u64,
}

impl PrunedScan {
    /// The stored bytes that are left to read.
    pub fn bytes(&self) -> u64 {
        self.row_groups.iter().map(|group| group.bytes).sum()
    }

    /// Cuts the row groups into `count` runs of about equal bytes, or one for each if they are fewer.
    ///
    /// Runs are consecutive, so that they keep the files' order and few of them open each file. No
    /// row groups make one empty run, since some consumers need a part to learn the schema from.
    pub fn split(&self, count: usize) -> Vec<&[RowGroupPart]> {
        let (mut runs, mut rest, mut rest_bytes) = (Vec::new(), &self.row_groups[..], self.bytes());
        for runs_left in (2..=count.min(rest.len()) as u64).rev() {
            // A row group joins this run if its middle is within the run's share.
            let (mut len, mut bytes) = (1, rest[0].bytes);
            while len + runs_left as usize <= rest.len()
                && (2 * bytes + rest[len].bytes) * runs_left <= 2 * rest_bytes
            {
                (len, bytes) = (len + 1, bytes + rest[len].bytes);
            }
            runs.push(&rest[..len]);
            (rest, rest_bytes) = (&rest[len..], rest_bytes - bytes);
        }
        runs.push(rest);
        runs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_consecutive_and_of_about_equal_bytes() {
        let cases: [(&[u64], usize, &[usize]); 5] = [
            (&[1; 6], 3, &[2, 2, 2]),
            (&[9, 1, 1, 1, 3, 3], 2, &[1, 5]),
            (&[1, 1, 1, 100], 3, &[2, 1, 1]),
            (&[5, 5], 9, &[1, 1]),
            (&[], 4, &[0]),
        ];
        for (sizes, count, lens) in cases {
            let part = |(position, &bytes)| RowGroupPart { file: 0, position, rows: 1, bytes };
            let row_groups = sizes.iter().enumerate().map(part).collect();
            let scan = PrunedScan { files: Vec::new(), row_groups };
            let runs = scan.split(count);
            assert_eq!(Vec::from_iter(runs.iter().map(|run| run.len())), lens);
            assert_eq!(runs.concat(), scan.row_groups);
        }
    }
}
