//! Which row groups of an open file are read, and in what order.

use std::sync::Arc;

use arrow::compute::sort_to_indices;
use datafusion::common::parquet_config::RowGroupRangeAssignment;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::{
    ParquetAccessPlan, ParquetRowSelection, RowGroupAccess,
};
use parquet::arrow::arrow_reader::RowSelection;

use super::condition::Condition;
use super::unit::{ScanFile, Unit};
use super::{Limit, Order, Query};
use crate::decode::RowMask;
use crate::filter::Conjunct;
use crate::metadata::{FileMetadata, IndexKind, Zones};
use crate::prune::{Stage, Survivor};
use crate::{DeletedRows, Error, Result};

/// Row groups, each with the rows to read if not all.
pub(crate) type Allowed = Vec<(usize, Option<Arc<RowMask>>)>;

/// The offset by which a row group belongs to one byte range of its file.
pub(crate) fn anchor(
    metadata: &FileMetadata,
    row_group: usize,
    rule: RowGroupRangeAssignment,
) -> i64 {
    let leaves = 0..metadata.head.leaves().num_columns();
    let start = |leaf| metadata.chunk_range(row_group, leaf).ok().map(|range| range.start as i64);
    let mut starts = leaves.clone().filter_map(start);
    match rule {
        RowGroupRangeAssignment::StartOffset => starts.next().unwrap_or(0),
        RowGroupRangeAssignment::Midpoint => {
            let len = leaves
                .map(|leaf| metadata.chunk(row_group, leaf).stored_bytes)
                .fold(0, i64::saturating_add);
            starts.min().unwrap_or(0).saturating_add(len / 2)
        }
    }
}

/// What a file's byte range, its deleted rows and the caller's access plan leave to read.
pub(super) fn allowed_rows(
    file: &PartitionedFile,
    metadata: &FileMetadata,
    rule: RowGroupRangeAssignment,
) -> Result<Allowed> {
    let invalid = |cause: &str| Error::InvalidArgument(format!("{}: {cause}", metadata.name()));
    let groups = metadata.num_row_groups();
    let plan = match (
        file.extensions.get::<ParquetAccessPlan>(),
        file.extensions.get::<ParquetRowSelection>(),
    ) {
        (None, None) => ParquetAccessPlan::new_all(groups),
        (Some(plan), None) if plan.len() == groups => plan.clone(),
        (Some(_), None) => {
            return Err(invalid("the access plan has the wrong number of row groups"));
        }
        (None, Some(rows)) => ParquetAccessPlan::try_new_from_overall_row_selection(
            rows.selection().clone(),
            metadata.parquet().row_groups(),
        )
        .map_err(|error| invalid(&error.strip_backtrace()))?,
        (Some(_), Some(_)) => {
            return Err(invalid("there is both an access plan and a row selection"));
        }
    };
    // Every row group must fall in exactly one range, even if the footer misplaces it.
    let last = file.object_meta.size as i64 - 1;
    let in_range = |group| {
        file.range
            .as_ref()
            .is_none_or(|range| range.contains(anchor(metadata, group, rule).min(last).max(0)))
    };
    let mut allowed = Vec::new();
    for (group, access) in
        plan.into_inner().into_iter().enumerate().filter(|(group, _)| in_range(*group))
    {
        match access {
            RowGroupAccess::Skip => {}
            RowGroupAccess::Scan => allowed.push((group, None)),
            RowGroupAccess::Selection(rows) => {
                let mask = mask_of(&rows, metadata.rows(group) as usize);
                let mask =
                    mask.ok_or_else(|| invalid("a row selection is not as long as its row group"))?;
                allowed.push((group, Some(Arc::new(mask))));
            }
        }
    }
    if let Some(deleted) = file.extensions.get::<DeletedRows>() {
        leave_out(deleted, metadata, &mut allowed)?;
    }
    Ok(allowed)
}

fn leave_out(deleted: &DeletedRows, metadata: &FileMetadata, allowed: &mut Allowed) -> Result<()> {
    let count = metadata.num_rows();
    if let Some(last) = deleted.positions().last().filter(|&&last| last >= count) {
        let cause = format!("row {last} is said to be deleted, but there are only {count} rows");
        return Err(Error::file(metadata.name(), cause));
    }
    for (group, mask) in allowed {
        let rows = metadata.file_rows(*group);
        let own = deleted.among(&rows);
        if own.is_empty() {
            continue;
        }
        let mut gone = RowMask::filled(metadata.rows(*group) as usize, false);
        own.iter().for_each(|row| gone.set((row - rows.start) as usize));
        let mut kept = gone.complement();
        if let Some(selected) = mask.as_deref() {
            kept.intersect(selected);
        }
        *mask = Some(Arc::new(kept));
    }
    Ok(())
}

fn mask_of(selection: &RowSelection, rows: usize) -> Option<RowMask> {
    let mut mask = RowMask::filled(rows, false);
    let mut start = 0usize;
    for selector in selection.iter() {
        let end = start.checked_add(selector.row_count).filter(|&end| end <= rows)?;
        mask.fill(start..end, !selector.skip);
        start = end;
    }
    (start == rows).then_some(mask)
}

/// Under a limit of at most this many rows, only the start of a row group is looked at.
const FEW_ROWS: usize = 64 << 10;

/// Prunes the `allowed` row groups by their statistics. Returns a unit for each of the rest, and the
/// conditions of the dynamic filters as they were then.
pub(super) fn surviving_units(
    query: &Query,
    mut file: ScanFile,
    mut allowed: Allowed,
    limit: Option<Limit>,
) -> Result<(Vec<Unit>, Vec<Condition>)> {
    let (metadata, plan, metrics) =
        (Arc::clone(&file.metadata), Arc::clone(&file.plan), &query.metrics);
    let _timer = metrics.time_prune.start();
    allowed.retain(|(group, rows)| {
        metadata.rows(*group) > 0 && rows.as_ref().is_none_or(|rows| rows.any())
    });
    put_in_order(&mut allowed, &query.spec.order, &file)?;
    let groups: Vec<usize> = allowed.iter().map(|(group, _)| *group).collect();
    metrics.row_groups.add(groups.len());

    let dynamic = query.dynamic_conditions(&plan, &mut Vec::new());
    let conjuncts: Vec<_> = plan.fixed.iter().chain(&dynamic).map(|own| &*own.conjunct).collect();
    let survivors = query.pruner.row_groups(&conjuncts, &metadata, &groups);
    file.is_clustered = survivors.len() * 2 <= groups.len();

    let file = Arc::new(file);
    let unit = |Survivor { position, mut settled }| {
        settled.truncate(plan.fixed.len());
        Unit::whole(&file, groups[position], allowed[position].1.clone(), settled)
    };
    let mut units: Vec<Unit> = survivors.into_iter().map(unit).collect();
    if !plan.fixed.is_empty() {
        metrics.fully_matched.add(units.iter().filter(|unit| is_matched(unit)).count());
    }
    if let Some(Limit::Any(rows)) = limit.filter(|_| dynamic.is_empty()) {
        metrics.pruned_by_limit.add(keep_enough(&mut units, rows));
    }
    if let Some(Limit::Any(rows) | Limit::First(rows)) = limit
        && (1..=FEW_ROWS).contains(&rows)
        && dynamic.is_empty()
        && query.spec.order != Order::Reversed
        && let Some(first) = units.first_mut()
        && is_matched(first)
        && first.group.allowed.is_none()
        && rows < first.rows.len()
    {
        first.cut_short(rows as u32);
        units.truncate(1);
    }
    units.iter().try_for_each(check_claims)?;
    Ok((units, dynamic))
}

/// The same units, with the page indexes that they will want loaded in one go.
pub(crate) async fn units(
    query: &Query,
    file: ScanFile,
    allowed: Allowed,
    limit: Option<Limit>,
) -> Result<Vec<Unit>> {
    let (units, dynamic) = surviving_units(query, file, allowed, limit)?;
    if let Some(first) = units.first().filter(|_| query.pruner.runs(Stage::PageIndex)) {
        let ScanFile { metadata, source, plan, .. } = &**first.file();
        let conjuncts: Vec<_> =
            plan.fixed.iter().chain(&dynamic).map(|own| &*own.conjunct).collect();
        let reads_all = limit.is_none() && dynamic.is_empty() && !query.is_changing();
        let wanted = units.iter().flat_map(|unit| {
            let is_read_whole = reads_all && is_matched(unit) && unit.group.allowed.is_none();
            let is_one_pass = unit.bytes() <= query.options.pass_bytes;
            let leaves = if is_read_whole && is_one_pass { &[][..] } else { &plan.leaves };
            useful_indexes(unit, leaves, &conjuncts)
        });
        metadata.load_indexes(source, wanted.collect()).await?;
    }
    query.progress.note_opened(&units);
    Ok(units)
}

/// Whether the statistics show that every row passes the fixed conjuncts.
fn is_matched(unit: &Unit) -> bool {
    unit.group.settled.iter().all(|&settled| settled)
}

/// If row groups whose rows all pass have `rows` between them, drops the others and counts them.
fn keep_enough(units: &mut Vec<Unit>, rows: usize) -> usize {
    let (mut found, before) = (0, units.len());
    let last = units.iter().filter(|unit| is_matched(unit)).position(|unit| {
        found += unit.group.allowed.as_ref().map_or(unit.rows.len(), |rows| rows.count());
        found >= rows
    });
    if let Some(last) = last {
        units.retain(is_matched);
        units.truncate(last + 1);
    }
    before - units.len()
}

/// Passes are sized by what the footer claims, so a claim is checked first.
fn check_claims(unit: &Unit) -> Result<()> {
    let (ScanFile { metadata, source, plan, .. }, group) = (&**unit.file(), unit.group.index);
    for &leaf in &plan.leaves {
        if metadata.chunk_range(group, leaf)?.end > source.size {
            let origin = metadata.origin(&source.id, group, leaf);
            return Err(origin.error("the chunk reaches past the end of the file"));
        }
    }
    Ok(())
}

/// The indexes that let a unit read only some pages of `leaves`, and prune by `conjuncts`. Those of
/// all of a file's units are read together.
fn useful_indexes<'a>(
    unit: &'a Unit,
    leaves: &'a [usize],
    conjuncts: &'a [&Conjunct],
) -> impl Iterator<Item = (usize, usize, IndexKind)> + 'a {
    let (group, settled) = (unit.group.index, &unit.group.settled);
    let open = conjuncts.iter().enumerate().filter(|(index, _)| settled.get(*index) != Some(&true));
    let tested = open.flat_map(|(_, conjunct)| conjunct.leaves());
    (leaves.iter().map(move |&leaf| (group, leaf, IndexKind::Offsets)))
        .chain(tested.flat_map(move |leaf| IndexKind::BOTH.map(|kind| (group, leaf, kind))))
}

fn put_in_order(allowed: &mut Allowed, order: &Order, file: &ScanFile) -> Result<()> {
    match order {
        Order::Stored => {}
        Order::Reversed | Order::RowGroupsReversed => allowed.reverse(),
        Order::Roughly(name, options) => {
            let Some(input) = file.plan.column(name).filter(|input| input.flat.is_some()) else {
                return Ok(());
            };
            let groups: Vec<usize> = allowed.iter().map(|(group, _)| *group).collect();
            let zones = Zones::of_row_groups(
                &file.metadata,
                input.leaves[0],
                input.field.data_type(),
                &groups,
            );
            let best = if options.descending { zones.max } else { zones.min };
            let ranks = sort_to_indices(&best, Some(*options), None)?;
            *allowed =
                ranks.values().iter().map(|&index| allowed[index as usize].clone()).collect();
        }
    }
    Ok(())
}
