//! Rows by their position among all of a scan's files.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_err, plan_err};
use datafusion::datasource::physical_plan::FileGroup;
use datafusion::datasource::physical_plan::parquet::{
    ParquetAccessPlan, ParquetRowSelection, RowGroupAccess,
};
use datafusion::execution::TaskContext;
use futures::TryStreamExt;
use parquet::arrow::arrow_reader::RowSelection;

use super::HybridScanExec;
use super::exec::Placement;
use crate::Error;
use crate::reader::shuffle;
use crate::scan::unit::Unit;

/// Puts the rows of a [`take`](HybridScanExec::take) in the order that was asked for.
#[derive(Debug)]
pub struct Shuffle {
    ascending: Vec<u64>,
    indices: Vec<u64>,
}

impl HybridScanExec {
    /// A scan of the rows that [`execute_in_order`](Self::execute_in_order) gives at `indices`, so
    /// deleted rows do not count. It returns each once and in that order. If that is not the order
    /// of `indices`, there is also a shuffle. This scan must have no filter and no limit.
    pub async fn take(
        &self,
        context: &TaskContext,
        indices: Vec<u64>,
    ) -> Result<(Self, Option<Shuffle>)> {
        if self.source().spec.predicate.is_some() || self.config().limit.is_some() {
            return plan_err!("rows cannot be taken by position under a filter or a limit");
        }
        let mut ascending = indices.clone();
        ascending.sort_unstable();
        ascending.dedup();

        let mut surveys = self.with_new_metrics().surveys(context)?;
        let (mut files, mut rest, mut start) = (Vec::new(), &ascending[..], 0);
        while let Some(&next) = rest.first() {
            let Some((mut file, (row_groups, units))) = surveys.try_next().await? else {
                return Err(Error::OutOfRange { what: "row", index: next, len: start }.into());
            };
            let mut access = ParquetAccessPlan::new_none(row_groups);
            for unit in &units {
                let rows = unit.group.allowed.as_ref().map_or(unit.rows.len(), |rows| rows.count());
                let end = start + rows as u64;
                let (own, later) = rest.split_at(rest.partition_point(|&index| index < end));
                if !own.is_empty() {
                    access
                        .set(unit.group.index, RowGroupAccess::Selection(select(unit, own, start)));
                }
                (start, rest) = (end, later);
            }
            if next < start {
                // A file cannot have both, and the plan has none of the rows that this left out.
                if file.extensions.contains::<ParquetRowSelection>() {
                    file.extensions = Default::default();
                }
                files.push(file.with_extension(access));
            }
        }
        let mut config = self.config().clone();
        config.file_groups = vec![FileGroup::new(files)];
        config.output_partitioning = None;
        let shuffle = (ascending != indices).then_some(Shuffle { ascending, indices });
        Ok((Self::new(config, Placement::OneProcess), shuffle))
    }
}

/// The rows of a row group at ascending `indices`, where the first that is not deleted is at `start`.
fn select(unit: &Unit, indices: &[u64], start: u64) -> RowSelection {
    let (mut last_row, mut last_rank) = (0, 0);
    let rows = indices.iter().map(|index| {
        let rank = (index - start) as usize;
        last_row = match &unit.group.allowed {
            Some(live) => live.nth_from(last_row, rank - last_rank).expect("they were counted"),
            None => rank,
        };
        last_rank = rank;
        last_row..last_row + 1
    });
    RowSelection::from_consecutive_ranges(rows, unit.group.rows() as usize)
}

impl Shuffle {
    /// `batches` are all that the scan has returned, in order.
    pub fn apply(
        &self,
        batches: &[RecordBatch],
        schema: &SchemaRef,
        batch_size: usize,
    ) -> Result<Vec<RecordBatch>> {
        let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
        if rows != self.ascending.len() {
            return internal_err!("{} rows were taken, and {rows} came", self.ascending.len());
        }
        let mut positions = self.ascending.iter().map(|&position| position as i64);
        let number = |batch: &RecordBatch| {
            let own = Int64Array::from_iter_values(positions.by_ref().take(batch.num_rows()));
            let columns = batch.columns().iter().cloned().chain([Arc::new(own) as ArrayRef]);
            RecordBatch::try_from_iter_with_nullable(columns.map(|column| ("", column, true)))
        };
        let numbered = batches.iter().map(number).collect::<Result<Vec<_>, _>>()?;
        Ok(shuffle(&numbered, &self.indices, schema, batch_size.max(1))?)
    }
}
