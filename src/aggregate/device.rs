//! One pass folded by its decoder, into a dense table that all its slices share.

use arrow::array::{Int64Array, RecordBatch};

use super::groups::{Axis, Groups};
use super::keys::Numbering;
use super::plan::KeyPlan;
use super::states::{Used, into_batch};
use super::{FoldPlan, Folding};
use crate::Result;
use crate::decode::cpu::coded_entries;
use crate::decode::{
    Arithmetic, Bounds, Calculation, Comparison, Form, Measure, Operand, Step, StepId, Totals,
    UNBOUNDED,
};
use crate::formula::Reads;

/// A table may have this many slots however few the rows are, and otherwise one for every two rows.
/// A larger one would take longer to download than the rows.
const FEW_SLOTS: usize = 4096;
const MOST_SLOTS: usize = 1 << 20;

/// One slice of the pass.
pub(crate) struct SliceFold<'a> {
    pub plan: &'a FoldPlan,
    /// The plan's steps, on a chunk for each of its inputs. It has no results yet.
    pub calculation: Calculation,
    /// What statistics say of each operand. Should they be wrong, the decoder gives up.
    pub operand_bounds: Vec<Bounds>,
}

/// The table of a pass.
pub(crate) struct DeviceFold<'a> {
    folding: &'a Folding,
    groups: Groups,
}

impl<'a> DeviceFold<'a> {
    /// Whether it has only aggregates that a decoder can fold.
    pub fn may_suit(folding: &Folding, plan: &FoldPlan) -> bool {
        folding.aggregates.iter().all(|own| own.native.is_some())
            && plan.measures.iter().all(Option::is_some)
    }

    /// The table for some slices that [may suit](Self::may_suit), and their calculations of each
    /// row's slot and words. There is none if the keys cannot be told small.
    pub fn new(
        folding: &'a Folding,
        mut slices: Vec<SliceFold>,
    ) -> Option<(Self, Vec<Calculation>)> {
        let rows: usize = slices.iter().map(|own| own.calculation.slice.mask.count()).sum();
        let most = (rows / 2).clamp(FEW_SLOTS, MOST_SLOTS);
        let mut slots =
            Vec::from_iter(slices.iter_mut().map(|own| own.push(Step::Constant(Some(0)))));
        let (mut axes, mut stride) = (Vec::new(), 1);
        for key in 0..folding.keys {
            let (axis, positions) = range(&mut slices, key, most / stride)
                .or_else(|| numbered(&mut slices, key, most / stride, folding))?;
            for ((slice, slot), position) in slices.iter_mut().zip(&mut slots).zip(positions) {
                let offset = slice.with_constant(position, Arithmetic::Multiply, stride as i64);
                *slot = slice.push(Step::Integer(*slot, Arithmetic::Add, offset));
            }
            stride *= axis.len();
            axes.push(axis);
        }
        let finish = |(slice, slot): (SliceFold, StepId)| {
            let results = [slot].into_iter().chain(slice.plan.measures.iter().flatten().copied());
            Calculation { results: results.collect(), ..slice.calculation }
        };
        let calculations = slices.into_iter().zip(slots).map(finish).collect();
        Some((Self { folding, groups: Groups::Dense(axes) }, calculations))
    }

    pub fn slots(&self) -> usize {
        self.groups.slots()
    }

    pub fn measures(&self) -> Vec<Measure> {
        self.folding.measures()
    }

    pub fn into_states(self, totals: &Totals) -> Result<RecordBatch> {
        let slots = Used::slots(totals);
        let keys = self.groups.into_keys(&slots, self.folding)?;
        into_batch(self.folding, keys, totals, [], &Used::Only(slots))
    }
}

impl SliceFold<'_> {
    fn push(&mut self, step: Step) -> StepId {
        self.calculation.steps.push(step);
        self.calculation.steps.len() - 1
    }

    fn with_constant(&mut self, step: StepId, operator: Arithmetic, constant: i64) -> StepId {
        let constant = self.push(Step::Constant(Some(constant)));
        self.push(Step::Integer(step, operator, constant))
    }

    fn bounds(&self, last: StepId) -> Bounds {
        let mut all: Vec<Bounds> = Vec::new();
        for step in &self.calculation.steps[..=last] {
            all.push(match *step {
                Step::Operand(position) => self.operand_bounds[position],
                _ => step.bounds(|earlier| all[earlier]).unwrap_or(match *step {
                    Step::Within(_, low, high) => (low, high),
                    _ => UNBOUNDED,
                }),
            });
        }
        all[last]
    }
}

/// The axis of an integer key, if it has at `most` so many positions, and each slice's step for them.
fn range(slices: &mut [SliceFold], key: usize, most: usize) -> Option<(Axis, Vec<StepId>)> {
    let step = |own: &SliceFold| {
        if let KeyPlan::Words(step) = own.plan.keys[key] { Some(step) } else { None }
    };
    let steps = slices.iter().map(step).collect::<Option<Vec<_>>>()?;
    let bounds = slices.iter().zip(&steps).map(|(slice, &step)| slice.bounds(step));
    let (low, high) =
        bounds.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).filter(|own| own.0 <= own.1)?;
    let axis = Some(Axis::Range((low, high))).filter(|axis| axis.len() <= most)?;
    let position = |(slice, step): (&mut SliceFold, StepId)| {
        let within = slice.push(Step::Within(step, low, high));
        let offset = slice.with_constant(within, Arithmetic::Subtract, low);
        let (is_null, last) = (Step::IsNull(step), Step::Constant(Some(axis.len() as i64 - 1)));
        let (is_null, last) = (slice.push(is_null), slice.push(last));
        slice.push(Step::If(is_null, last, offset))
    };
    let positions = slices.iter_mut().zip(steps).map(position).collect();
    Some((axis, positions))
}

/// The same for a key that is one of some constants, or depends on one column whose pages all hold
/// codes.
fn numbered(
    slices: &mut [SliceFold],
    key: usize,
    most: usize,
    folding: &Folding,
) -> Option<(Axis, Vec<StepId>)> {
    let (mut numbering, mut positions) = (Numbering::of_key(folding, key).ok()?, Vec::new());
    for slice in slices {
        let part = &slice.plan.formulas.parts[slice.plan.parts[key]];
        let step = match part.reads {
            _ if let KeyPlan::Choice(position, results) = &slice.plan.keys[key] => {
                let mut chosen = slice.push(Step::Constant(None));
                for (own, &number) in (0..).zip(numbering.of_entries(results).ok()?) {
                    let [own, number] =
                        [own, number.into()].map(|word| slice.push(Step::Constant(Some(word))));
                    let is_own = slice.push(Step::Compare(*position, Comparison::Equal, own));
                    chosen = slice.push(Step::If(is_own, number, chosen));
                }
                Step::Within(chosen, 0, most as i64)
            }
            Reads::Nothing => {
                Step::Constant(Some(numbering.of_entries(&part.on_entries(None)?).ok()?[0].into()))
            }
            Reads::One(input) => {
                let Calculation { slice, operands, .. } = &mut slice.calculation;
                let chunk = Some(&slice.chunks[input]).filter(|chunk| chunk.is_all_codes())?;
                let values = part.on_entries(Some(&coded_entries(chunk, Form::Coded)?))?;
                let numbers = numbering.of_entries(&values).ok()?.iter().map(|&own| own.into());
                operands.push(Operand::Lookup(input, Int64Array::from_iter_values(numbers)));
                Step::Operand(operands.len() - 1)
            }
            Reads::Rows => return None,
        };
        slice.operand_bounds.resize(slice.calculation.operands.len(), UNBOUNDED);
        positions.push((numbering.len() <= most).then(|| slice.push(step))?);
    }
    let len = numbering.len();
    Some((Axis::Numbered(numbering, len), positions))
}
