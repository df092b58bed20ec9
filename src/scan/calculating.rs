//! Has a decoder that can calculate do so on its own rows, so that only masks and states come back.
//!
//! Each function here may find that the decoder cannot, and the host then works on selected rows.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{Int64Array, RecordBatch};

use super::decoding::{Decoding, Purpose, Selection};
use super::slice::SliceScan;
use crate::Result;
use crate::aggregate::{DeviceFold, Folding, SliceFold};
use crate::decode::cpu::{Words, coded_entries};
use crate::decode::{Bounds, Calculation, Form, Operand, RowMask, Slice, UNBOUNDED};
use crate::filter::Bound;
use crate::formula::{Formulas, Predicate, Reads, Source};
use crate::metadata::{Tree, Zones};

/// After a decoder has given up this many calls of a query, it is not asked again.
const MOST_GIVEN_UP: usize = 3;

impl Decoding<'_> {
    /// Whether it is worth reading the pages to try these formulas.
    pub(super) fn may_calculate(&self, formulas: &Formulas, inputs: &Bound) -> bool {
        let has_operand = |source: &Source| match *source {
            Source::Part(part) => matches!(formulas.parts[part].reads, Reads::One(_)),
            Source::Input(input) => {
                inputs.inputs[input].flat.as_ref().is_some_and(|own| own.number().is_some())
            }
            Source::Presence(_) => true,
        };
        let is_flat = |input: &Arc<crate::metadata::Input>| matches!(&input.tree, Some(Tree::Leaf(_, own, data_type)) if own.data_type == *data_type);
        (formulas.steps.len() < self.decoder.capabilities().calculated_steps)
            && self.query.calls_given_up.load(Relaxed) < MOST_GIVEN_UP
            && formulas.sources.iter().all(has_operand)
            && inputs.inputs.iter().all(is_flat)
    }

    /// Reads the pages of `selections`, and gives each its `formulas` with no results.
    async fn calculations(
        &mut self,
        selections: &mut [Selection<'_>],
        formulas: &[&Formulas],
        purpose: Purpose,
    ) -> Result<Option<Vec<Calculation>>> {
        self.prepare_selections(selections).await?;
        let mut all = Vec::new();
        for (selection, formulas) in selections.iter_mut().zip(formulas) {
            let (slice, _) = self.gather(selection, purpose).await?;
            let operands = formulas.sources.iter().map(|source| operand(*source, formulas, &slice));
            let is_whole = slice.chunks.len() == selection.inputs.inputs.len();
            let Some(operands) = is_whole.then(|| operands.collect()).flatten() else {
                return Ok(None);
            };
            all.push(Calculation {
                slice,
                operands,
                steps: formulas.steps.clone(),
                results: Vec::new(),
            });
        }
        Ok(Some(all))
    }

    fn noted<T>(&self, result: Option<T>) -> Option<T> {
        self.query.calls_given_up.fetch_add(result.is_none().into(), Relaxed);
        result
    }

    /// The rows of each selection that pass its predicate.
    pub(super) async fn filter_calculated(
        &mut self,
        selections: &mut [Selection<'_>],
        predicates: &[&Predicate],
    ) -> Result<Option<Vec<RowMask>>> {
        let formulas = Vec::from_iter(predicates.iter().map(|own| &*own.formulas));
        let Some(mut work) = self.calculations(selections, &formulas, Purpose::Filtering).await?
        else {
            return Ok(None);
        };
        work.iter_mut()
            .zip(predicates)
            .for_each(|(own, predicate)| own.results.push(predicate.last));
        let _timer = self.query.metrics.time_filter.start();
        let masks = self.decoder.filter_calculated(work).await?;
        Ok(self.noted(masks))
    }

    /// The states of all the slices' rows.
    pub(super) async fn fold(
        &mut self,
        slices: &mut [SliceScan],
        folding: &Folding,
    ) -> Result<Option<RecordBatch>> {
        let files = Vec::from_iter(slices.iter().map(|slice| Arc::clone(slice.file())));
        let plans = files.iter().map(|file| {
            let (plan, inputs) = (file.plan.fold.as_deref()?, &file.plan.projection);
            (DeviceFold::may_suit(folding, plan) && self.may_calculate(&plan.formulas, inputs))
                .then_some(plan)
        });
        let Some(plans) = plans.collect::<Option<Vec<_>>>().filter(|plans| !plans.is_empty())
        else {
            return Ok(None);
        };
        let mut selections = Vec::from_iter(slices.iter_mut().zip(&files).map(|(slice, file)| {
            Selection { mask: slice.mask.clone(), slice, inputs: &file.plan.projection }
        }));
        let formulas = Vec::from_iter(plans.iter().map(|plan| &*plan.formulas));
        let Some(work) = self.calculations(&mut selections, &formulas, Purpose::Returning).await?
        else {
            return Ok(None);
        };
        let slice = |((calculation, plan), selection): ((Calculation, _), &Selection)| {
            let operand_bounds =
                calculation.operands.iter().map(|own| bounds(own, selection)).collect();
            SliceFold { plan, calculation, operand_bounds }
        };
        let slices = work.into_iter().zip(plans).zip(&selections).map(slice).collect();
        let Some((table, work)) = DeviceFold::new(folding, slices) else {
            return Ok(None);
        };
        let _timer = self.query.metrics.time_select.start();
        let totals = self.decoder.fold(work, table.slots(), table.measures()).await?;
        self.noted(totals).map(|totals| table.into_states(&totals)).transpose()
    }
}

/// `slice` has a chunk for each input.
fn operand(source: Source, formulas: &Formulas, slice: &Slice) -> Option<Operand> {
    let part = match source {
        Source::Input(input) => return Some(Operand::Number(input)),
        Source::Presence(input) => return Some(Operand::Presence(input)),
        Source::Part(part) => &formulas.parts[part],
    };
    let Reads::One(input) = part.reads else {
        return None;
    };
    let chunk = Some(&slice.chunks[input]).filter(|chunk| chunk.is_all_codes())?;
    let words = Words::of(&part.on_entries(Some(&coded_entries(chunk, Form::Coded)?))?)?;
    Some(Operand::Lookup(input, Int64Array::new(words.values(), words.nulls)))
}

/// What a selection's statistics, or a table of words, say of an operand.
fn bounds(operand: &Operand, selection: &Selection) -> Bounds {
    let bounds = || match operand {
        Operand::Presence(_) => Some((0, 0)),
        Operand::Lookup(_, words) => Some(Words::of(&(Arc::new(words.clone()) as _))?.bounds),
        Operand::Number(input) => {
            let (input, group) = (&selection.inputs.inputs[*input], selection.slice.group());
            let data_type = input.field.data_type();
            let zones = Zones::of_row_groups(
                &group.file.metadata,
                input.leaves[0],
                data_type,
                &[group.index],
            );
            let known = |bound| Words::of(bound).filter(|own| !own.is_all_null());
            Some((known(&zones.min)?.bounds.0, known(&zones.max)?.bounds.1))
        }
    };
    bounds().unwrap_or(UNBOUNDED)
}
