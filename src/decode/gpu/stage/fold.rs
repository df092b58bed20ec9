//! Launches `kernels/fold.cu`, and reads the table that it fills.
//!
//! ```text
//! │ gave up │ lens │ rows │ each measure's words │ each measure's carries and nulls │
//! └──────────── always downloaded ───────────────┴── each only if it is not zeros ──┘
//! ```

use bytemuck::{Pod, Zeroable, cast_slice};

use super::copy::{Copies, UNIT};
use super::interpreter::Calculations;
use super::mask::Masks;
use super::{BLOCK, module};
use crate::Result;
use crate::decode::gpu::memory::Lifetime;
use crate::decode::gpu::pages::LoadedPages;
use crate::decode::gpu::queue::{Landing, Queue};
use crate::decode::{Calculation, Measure, Total, Totals};

const CLEAR: &str = "fold_clear";
const FOLD: &str = "fold_rows";
module!("fold": CLEAR, FOLD);

/// With no more rows than this, counts and carries fit 32 bits.
const MOST_ROWS: usize = i32::MAX as usize;
/// What each thread zeroes.
const CLEARED_BYTES: usize = 8 * UNIT;

/// The twin of `Measure` in `kernels/fold.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct DeviceMeasure {
    words: u32,
    carries: u32,
    nulls: u32,
    lens: u32,
    kind: u32,
}

const _: () = assert!(size_of::<DeviceMeasure>() == 20);

/// The twin of `Kind` in `kernels/fold.cu`.
fn kind(measure: Measure) -> u32 {
    match measure {
        Measure::Count => 0,
        Measure::Sum => 1,
        Measure::FloatSum => 2,
        Measure::Min => 3,
        Measure::Max => 4,
    }
}

/// The twin of `Table` in `kernels/fold.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Table {
    cells: u64,
    measures: u64,
    bytes: u32,
    rows: u32,
    slots: u32,
    measure_count: u32,
}

const _: () = assert!(size_of::<Table>() == 32);

/// Where a table's arrays are, in bytes from its start.
struct Layout {
    slots: usize,
    rows: u32,
    measures: Vec<DeviceMeasure>,
    /// The end of what is always downloaded, and of the table.
    dense_end: u32,
    end: u32,
}

impl Layout {
    /// `None` if the table would be 4 GiB or more.
    fn try_new(slots: usize, measures: &[Measure]) -> Option<Self> {
        let mut end = UNIT as u32;
        let mut array = |items: usize, width: usize| {
            let len = items.checked_mul(width)?.checked_next_multiple_of(UNIT)?;
            let start = end;
            end = start.checked_add(len.try_into().ok()?)?;
            Some(start)
        };
        let mut placed = vec![DeviceMeasure::zeroed(); measures.len()];
        for own in &mut placed {
            own.lens = array(2, 8)?;
        }
        let rows = array(slots, 4)?;
        for (own, &measure) in placed.iter_mut().zip(measures) {
            own.kind = kind(measure);
            own.words = array(slots, if measure == Measure::Count { 0 } else { 8 })?;
        }
        let dense_end = array(0, 0)?;
        for (own, &measure) in placed.iter_mut().zip(measures) {
            own.carries = array(slots, if measure == Measure::Sum { 4 } else { 0 })?;
            own.nulls = array(slots, 4)?;
        }
        Some(Self { slots, rows, measures: placed, dense_end, end })
    }
}

/// A table on its way to the host.
pub struct Folded {
    layout: Layout,
    dense: Landing,
    /// Each measure's carries, if it is a sum, and its nulls.
    sparse: Vec<(Option<Landing>, Landing)>,
}

/// The `count` items that are `offset` bytes into `bytes`.
fn items<T: Pod>(bytes: &[u8], offset: u32, count: usize) -> &[T] {
    cast_slice(&bytes[offset as usize..][..count * size_of::<T>()])
}

/// The first `len` bytes of a landing that the copy kernel has written.
fn copied<T: Pod, U: From<T>>(queue: &mut Queue, landing: Landing, len: u64) -> Vec<U> {
    queue.count_download(len as usize);
    let landed = queue.landed(landing);
    cast_slice(&landed.as_ref()[..len as usize]).iter().map(|&item: &T| item.into()).collect()
}

impl Folded {
    /// The totals of the same `measures`, once the call has finished, unless a row gave up.
    pub fn collect(self, queue: &mut Queue, measures: &[Measure]) -> Option<Totals> {
        let (dense, slots) = (queue.landed(self.dense), self.layout.slots);
        let dense = dense.as_ref();
        if items::<u32>(dense, 0, 1) != [0] {
            return None;
        }
        let rows = items::<u32>(dense, self.layout.rows, slots).iter().map(|&rows| rows.into());
        let mut totals = Totals { rows: rows.collect(), measures: Vec::new() };
        for ((measure, placed), (carries, nulls)) in
            measures.iter().zip(&self.layout.measures).zip(self.sparse)
        {
            let lens = items::<u64>(dense, placed.lens, 2);
            let mut total =
                Total { nulls: copied::<u32, _>(queue, nulls, lens[1]), ..Total::default() };
            let words = || items::<i64>(dense, placed.words, slots).iter().copied();
            match measure {
                Measure::Count => {}
                Measure::Sum => {
                    total.sums = words().map(i128::from).collect();
                    let carries = carries.map(|own| copied::<i32, i128>(queue, own, lens[0]));
                    for (sum, carries) in total.sums.iter_mut().zip(carries.into_iter().flatten()) {
                        *sum += carries << 64;
                    }
                }
                // The sign and payload of a NaN need not be what the host's would be.
                Measure::FloatSum if words().any(|word| f64::from_bits(word as u64).is_nan()) => {
                    return None;
                }
                Measure::FloatSum => total.words = words().collect(),
                // These two undo the kernel's `kept_form`.
                Measure::Min => total.words = words().map(|word| word ^ i64::MAX).collect(),
                Measure::Max => total.words = words().map(|word| word ^ i64::MIN).collect(),
            }
            totals.measures.push(total);
        }
        Some(totals)
    }
}

/// Queues all of a fold call. Returns `None` if the calculations or the table are too large.
pub fn launch(
    queue: &mut Queue,
    pages: &mut LoadedPages,
    masks: &Masks,
    work: &[Calculation],
    (slots, measures): (usize, &[Measure]),
) -> Result<Option<Folded>> {
    let rows: usize = work.iter().map(|own| own.slice.mask.len()).sum();
    let layout = Layout::try_new(slots, measures).filter(|_| rows <= MOST_ROWS);
    let calculations = Calculations::try_new(work, 1 + measures.len())?;
    let Some((layout, mut calculations)) = layout.zip(calculations) else { return Ok(None) };
    let bytes = layout.end as usize;
    let Some(mut jobs) = calculations.describe(queue, pages, masks, bytes)? else {
        return Ok(None);
    };
    let cells = queue.take(bytes, Lifetime::Call)?;
    let table = Table {
        cells,
        measures: queue.put(&layout.measures)?,
        bytes: layout.end,
        rows: layout.rows,
        slots: slots as u32,
        measure_count: measures.len() as u32,
    };
    let table = queue.put(&[table])?;
    queue.timed_bytes = bytes;
    queue.run_at(CLEAR, table, 1, bytes.div_ceil(BLOCK * CLEARED_BYTES))?;
    for job in &mut jobs {
        (job.output, job.gave_up) = (table, cells);
    }
    calculations.run(queue, FOLD, &jobs)?;

    let (mut copies, len) = (Copies::default(), (slots * 4).next_multiple_of(UNIT));
    let mut download = |array: u32, found_len: u32| -> Result<Landing> {
        let landing = queue.landing(len)?;
        let [from, found_len] = [array, found_len].map(|offset| cells + u64::from(offset));
        copies.add_found(from, landing.address, len, found_len);
        Ok(landing)
    };
    let mut sparse = Vec::new();
    for (&measure, placed) in measures.iter().zip(&layout.measures) {
        let carries = (measure == Measure::Sum).then(|| download(placed.carries, placed.lens));
        sparse.push((carries.transpose()?, download(placed.nulls, placed.lens + 8)?));
    }
    copies.launch(queue)?;
    let dense = queue.fetch(cells, layout.dense_end as usize)?;
    Ok(Some(Folded { layout, dense, sparse }))
}
