//! The pass planner: cuts and gathers units into passes of a given size. Every reader uses it.

use std::collections::VecDeque;

use super::unit::Unit;
use super::{Order, Query};
use crate::decode::Demand;

/// No unit is cut into parts of fewer rows, whatever the size that is asked for.
const LEAST_PART_ROWS: usize = 64;

/// A unit is cut smaller than this only to save memory, or at the end of a scan.
const LEAST_SHARED: usize = 16 << 20;
/// The least bytes and rows of a part at the end of a scan. Each part decodes the dictionaries again,
/// and writers commonly let one grow to about this many entries.
const LEAST_LAST: (usize, usize) = (1 << 20, 128 << 10);

/// How large a pass may be. Bytes are those of [`Unit::bytes`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct PassSize {
    /// A larger unit is cut, as far as its pages allow.
    pub unit_bytes: usize,
    /// Each thread's share of what is left of the scan. A larger unit is cut where that is cheap, so that
    /// the threads end together.
    pub share_bytes: usize,
    /// Units share a pass while together they are no larger. With zero, each has its own.
    pub gathered_bytes: usize,
    pub device: Option<DeviceRoom>,
}

/// The limit on a pass that runs on a device with memory of its own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceRoom {
    pub bytes: usize,
    /// The share of rows, from 0 to 1, that the pass should have room to return at once.
    pub returned_share: f64,
}

impl PassSize {
    /// One unit of at most `bytes`.
    pub fn one_unit(bytes: usize) -> Self {
        Self { unit_bytes: bytes, share_bytes: usize::MAX, gathered_bytes: 0, device: None }
    }

    /// For the CPU, where so many `threads` share a scan and each should get some of it.
    pub fn shared(query: &Query, threads: usize) -> Self {
        let size = Self::one_unit(query.options.pass_bytes);
        match threads {
            0 | 1 => size,
            _ => size.at_most((query.progress.total_bytes() / threads).max(LEAST_SHARED)),
        }
    }

    /// Units that are not cut, up to `bytes` in all.
    pub fn whole_units(bytes: usize) -> Self {
        Self { gathered_bytes: bytes, ..Self::one_unit(usize::MAX) }
    }

    /// The same, but with no more than `bytes` either way.
    pub fn at_most(self, bytes: usize) -> Self {
        let (unit_bytes, gathered_bytes) =
            (self.unit_bytes.min(bytes), self.gathered_bytes.min(bytes));
        Self { unit_bytes, gathered_bytes, ..self }
    }

    /// Into how many equal parts to cut a unit.
    fn parts(&self, unit: &Unit) -> usize {
        let for_host = unit.bytes().div_ceil(self.unit_bytes.max(1));
        let for_device =
            |room: DeviceRoom| unit.demand().device_bytes().div_ceil(room.bytes.max(1));
        let for_threads = unit.bytes().div_ceil(self.share_bytes.max(LEAST_LAST.0));
        let for_threads = for_threads.min(unit.rows.len() / LEAST_LAST.1);
        let wanted = for_host.max(for_threads).max(self.device.map_or(1, for_device));
        if wanted <= 1 {
            return 1;
        }
        // Each part reads again the chunks whose pages cannot be found. No part is made smaller than
        // those, so that cutting at most doubles the work.
        let affordable = unit.bytes() / unit.indivisible_bytes().max(1);
        wanted.min(affordable).min(unit.rows.len() / LEAST_PART_ROWS).max(1)
    }
}

/// The units of one pass.
#[derive(Default)]
pub(crate) struct PassPlan {
    pub units: Vec<Unit>,
    /// The sum of their [`Unit::bytes`].
    pub bytes: usize,
    /// Their pages, and room for the expected result.
    demand: Demand,
    /// The result of the largest, if all its rows pass. A result that turns out larger than
    /// expected comes down a few units at a time, so there must always be room for one.
    largest_result: usize,
}

/// Why [`PassPlan::fill`] has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Filled {
    Full,
    OutOfUnits,
}

impl PassPlan {
    /// What a device must admit it for.
    pub fn demand(&self) -> Demand {
        Demand { result_bytes: self.demand.result_bytes.max(self.largest_result), ..self.demand }
    }

    /// Takes from the front of `waiting` as much as fits, and at least something. The rest of a unit
    /// that is cut stays there.
    pub fn fill(&mut self, waiting: &mut VecDeque<Unit>, size: &PassSize, order: &Order) -> Filled {
        while self.units.is_empty() || self.bytes < size.gathered_bytes {
            let Some(next) = waiting.front_mut() else {
                return Filled::OutOfUnits;
            };
            let (part, rest) = cut(next, size.parts(next), order);
            let mut own = part.demand();
            let largest_result = self.largest_result.max(own.result_bytes);
            let share = size.device.map_or(1.0, |room| room.returned_share);
            let returned = share * part.file().plan.returned_share_of_leaves();
            own.result_bytes = (own.result_bytes as f64 * returned) as usize;
            let (bytes, demand) = (self.bytes.saturating_add(part.bytes()), self.demand + own);
            let grown = Self { units: Vec::new(), bytes, demand, largest_result };
            let fits = bytes <= size.gathered_bytes
                && size.device.is_none_or(|room| grown.demand().device_bytes() <= room.bytes);
            if !fits && !self.units.is_empty() {
                break;
            }
            match rest {
                Some(rest) => *next = rest,
                None => drop(waiting.pop_front()),
            }
            *self = Self { units: std::mem::take(&mut self.units), ..grown };
            self.units.push(part);
        }
        Filled::Full
    }
}

/// The one of so many `parts` of a unit that is read first, and the others together.
fn cut(unit: &Unit, parts: usize, order: &Order) -> (Unit, Option<Unit>) {
    let (rows, len) = (&unit.rows, unit.rows.len().div_ceil(parts) as u32);
    let (first, rest) = match order {
        Order::Reversed => (rows.end - len..rows.end, rows.start..rows.end - len),
        _ => (rows.start..rows.start + len, rows.start + len..rows.end),
    };
    let part = |rows| Unit { rows, ..unit.clone() };
    (part(first), (!rest.is_empty()).then(|| part(rest)))
}

/// All the passes of some units, which are read in their stored order.
pub(crate) fn passes(units: Vec<Unit>, size: &PassSize) -> Vec<PassPlan> {
    let (mut waiting, mut passes) = (VecDeque::from(units), Vec::new());
    while !waiting.is_empty() {
        let mut pass = PassPlan::default();
        pass.fill(&mut waiting, size, &Order::Stored);
        passes.push(pass);
    }
    passes
}
