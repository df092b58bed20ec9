//! Which slot of the table a row's keys belong to, and which keys a slot stands for.

use arrow::array::{ArrayRef, UInt32Array};
use arrow::buffer::NullBuffer;
use arrow::compute::take;

use super::Folding;
use super::combinations::Combinations;
use super::keys::{Key, Numbering};
use crate::Result;
use crate::decode::Bounds;
use crate::decode::cpu::simd::widest;
use crate::formula::to_array;

/// The values that one key can have in a dense table.
pub(super) enum Axis {
    /// The integers within these bounds, and then NULL.
    Range(Bounds),
    /// Up to so many values of any kind.
    Numbered(Numbering, usize),
}

impl Axis {
    pub fn len(&self) -> usize {
        match self {
            Self::Range((low, high)) => (high.abs_diff(*low) as usize).saturating_add(2),
            Self::Numbered(_, room) => *room,
        }
    }

    /// Adds `stride` times each row's position to its slot. Returns false if one has none.
    fn add_to(&mut self, key: &Key, stride: u32, slots: &mut [u32]) -> Result<bool> {
        let (words, (low, high)) = match (self, key) {
            (Self::Numbered(numbering, room), _) => {
                numbering.add_to(std::slice::from_ref(key), stride, slots)?;
                return Ok(numbering.len() <= *room);
            }
            (Self::Range(bounds), Key::Words(words)) => (words, *bounds),
            (Self::Range(_), Key::Values(_)) => return Ok(false),
        };
        let holds = |bounds: Bounds| low <= bounds.0 && bounds.1 <= high;
        if !(holds(words.bounds) || words.is_all_null() || holds(words.measured_bounds())) {
            return Ok(false);
        }
        let values = words.or(high.wrapping_add(1));
        widest(
            #[inline(always)]
            |_| {
                for (slot, value) in slots.iter_mut().zip(&values) {
                    *slot += value.wrapping_sub(low) as u32 * stride;
                }
            },
        );
        Ok(true)
    }
}

/// The slots of a table.
pub(super) enum Groups {
    /// One for each combination of the keys' positions, the first key changing fastest.
    Dense(Vec<Axis>),
    /// One for each combination that has been seen.
    Hashed(Combinations),
}

impl Groups {
    pub fn slots(&self) -> usize {
        match self {
            Self::Dense(axes) => axes.iter().map(Axis::len).fold(1, usize::saturating_mul),
            Self::Hashed(table) => table.len(),
        }
    }

    /// Whether every slot is known to have been given to a row.
    pub fn are_all_used(&self) -> bool {
        matches!(self, Self::Hashed(table) if table.are_all_used())
    }

    pub fn bytes(&self) -> usize {
        let bytes = |axis: &Axis| if let Axis::Numbered(own, _) = axis { own.bytes() } else { 0 };
        match self {
            Self::Dense(axes) => axes.iter().map(bytes).sum(),
            Self::Hashed(table) => table.bytes(),
        }
    }

    /// Each row's slot, if all have one.
    pub fn assign(&mut self, keys: &[Key], rows: usize) -> Result<Option<Vec<u32>>> {
        let axes = match self {
            Self::Hashed(table) => return table.number(keys, rows).map(Some),
            Self::Dense(axes) => axes,
        };
        let (mut slots, mut stride) = (vec![0; rows], 1);
        for (axis, key) in axes.iter_mut().zip(keys) {
            if !axis.add_to(key, stride, &mut slots)? {
                return Ok(None);
            }
            stride *= axis.len() as u32;
        }
        Ok(Some(slots))
    }

    /// The keys of the `used` slots.
    pub fn into_keys(self, used: &UInt32Array, folding: &Folding) -> Result<Vec<ArrayRef>> {
        let axes = match self {
            Self::Dense(axes) => axes,
            Self::Hashed(table) if table.len() == used.len() => {
                return table.into_values();
            }
            Self::Hashed(table) => {
                let all = table.into_values()?;
                return all.iter().map(|values| Ok(take(values, used, None)?)).collect();
            }
        };
        let mut stride = 1;
        let key = |(key, axis): (usize, Axis)| {
            let len = axis.len() as u32;
            let positions: UInt32Array = used.unary(|slot| slot / stride % len);
            stride *= len;
            match axis {
                Axis::Numbered(numbering, _) => {
                    Ok(take(&numbering.into_values()?[0], &positions, None)?)
                }
                Axis::Range((low, _)) => {
                    let positions = positions.values();
                    let valid = NullBuffer::from_iter(positions.iter().map(|&own| own != len - 1));
                    let words = positions.iter().map(|&own| low.wrapping_add(own.into())).collect();
                    to_array(words, Some(valid), folding.key_type(key))
                }
            }
        };
        axes.into_iter().enumerate().map(key).collect()
    }
}
