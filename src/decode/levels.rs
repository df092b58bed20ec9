//! The repetition and definition levels of a leaf in a list, and the shapes that they describe.
//!
//! Both decoders return levels in this form, and this is the only code that interprets them.
//!
//! A leaf has a level for each of its values, and one for each NULL or empty list or struct on the
//! way to them. A field under `depth` lists has an *entry* at each level that starts an element of the
//! innermost of those lists:
//!
//! ```text
//! rows         [[1, 2], []]   NULL   [[NULL]]
//! repetition     0  2   1     0        0
//! definition     5  5   3     0        4
//! outer lists    x            x        x        depth 0
//! inner lists    x      x              x        depth 1, from definition level 2
//! numbers        x  x                  x        depth 2, from definition level 4
//! ```

use arrow::array::ArrayRef;
use arrow::buffer::NullBuffer;

use super::{Fault, RowMask};

/// A list's elements in some rows.
#[derive(Clone, Debug)]
pub struct Elements {
    /// All the levels of those rows.
    pub levels: Levels,
    /// One for each entry of the leaf itself, NULL or not.
    pub values: ArrayRef,
}

/// Consecutive levels, as a bit each for every question that can be asked of them.
#[derive(Clone, Debug, PartialEq)]
pub struct Levels {
    /// `continues[r]`: whether the repetition level is above `r`. There is at least one.
    pub continues: Vec<RowMask>,
    /// `defined[d]`: whether the definition level is above `d`.
    pub defined: Vec<RowMask>,
}

/// Where a field is in its column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Nesting {
    /// How many lists enclose it.
    pub depth: u8,
    /// The definition level from which the innermost of them has an element, or zero.
    pub element_level: u8,
}

impl Levels {
    /// None yet, of a leaf that has these greatest levels.
    pub fn empty(depth: u8, max_level: u8) -> Self {
        let masks = |count: u8| vec![RowMask::default(); count.into()];
        Self { continues: masks(depth), defined: masks(max_level) }
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.continues[0].len()
    }

    /// The same masks, each changed.
    pub fn map(&self, change: impl Fn(&RowMask) -> RowMask) -> Self {
        let all = |masks: &[RowMask]| masks.iter().map(&change).collect();
        Self { continues: all(&self.continues), defined: all(&self.defined) }
    }

    /// Adds `other` at the end.
    pub fn append(&mut self, other: &Self) {
        let own = self.continues.iter_mut().chain(&mut self.defined);
        own.zip(other.continues.iter().chain(&other.defined))
            .for_each(|(own, more)| own.append(more));
    }

    /// Those whose definition level is at least `level`.
    pub fn reaching(&self, level: u8) -> RowMask {
        match level.checked_sub(1) {
            Some(below) => self.defined[usize::from(below)].clone(),
            None => RowMask::filled(self.count(), true),
        }
    }

    /// Those that are the entries of a field.
    pub fn entries(&self, field: Nesting) -> RowMask {
        let mut entries = self.reaching(field.element_level);
        self.continues.get(usize::from(field.depth)).inspect(|deeper| entries.subtract(deeper));
        entries
    }

    /// The NULLs among the entries of a field that is there from definition level `level` on.
    pub fn nulls(&self, field: Nesting, level: u8) -> Option<NullBuffer> {
        let valid = (level > field.element_level)
            .then(|| self.reaching(level).among(&self.entries(field)))?;
        Some(NullBuffer::new(valid.into_bitmap())).filter(|nulls| nulls.null_count() > 0)
    }

    /// Where each entry of a `list` starts among those of its `element`, and where the last ends.
    pub fn offsets(&self, list: Nesting, element: Nesting) -> Result<Vec<u32>, Fault> {
        // A level can add to a list only if it and the level before it are both in an element.
        let (added, inside) =
            (&self.continues[usize::from(list.depth)], self.reaching(element.element_level));
        let (mut own, mut earlier) = (added.clone(), added.slice(1..added.len() + 1));
        own.subtract(&inside);
        earlier.subtract(&inside);
        if own.any() || earlier.any() || added.any_in(0..added.len().min(1)) {
            return Err(Fault("repetition and definition levels contradict each other"));
        }
        let (mut offsets, elements) = (Vec::new(), self.entries(element));
        u32::try_from(elements.len()).or(Err(Fault("a batch has 2^32 elements")))?;
        self.entries(list).positions(&mut 0, usize::MAX, 0, &mut offsets);
        offsets.push(elements.len() as u32);
        elements.rank_all(&mut offsets);
        Ok(offsets)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn levels(repetition: &[u8], definition: &[u8]) -> Levels {
        let above = |levels: &[u8], limit| {
            RowMask::from_bitmap(&levels.iter().map(|&own| own > limit).collect())
        };
        Levels {
            continues: (0..2).map(|limit| above(repetition, limit)).collect(),
            defined: (0..5).map(|limit| above(definition, limit)).collect(),
        }
    }

    #[test]
    fn the_example_has_its_shape_and_damaged_levels_have_none() {
        let [outer, inner, numbers] =
            [(0, 0), (1, 2), (2, 4)].map(|(depth, element_level)| Nesting { depth, element_level });
        let example = levels(&[0, 2, 1, 0, 0], &[5, 5, 3, 0, 4]);
        assert_eq!(example.offsets(outer, inner).unwrap(), [0, 2, 2, 3]);
        assert_eq!(example.offsets(inner, numbers).unwrap(), [0, 2, 2, 3]);
        assert_eq!(example.nulls(outer, 1), Some(vec![true, false, true].into()));
        assert_eq!(example.nulls(inner, 3), None);
        for (repetition, definition) in [([0, 1], [1, 5]), ([0, 1], [5, 1]), ([1, 0], [5, 5])] {
            assert!(levels(&repetition, &definition).offsets(outer, inner).is_err());
        }
    }
}
