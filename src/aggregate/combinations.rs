//! Numbers the combinations of several keys.
//!
//! A key that comes as dictionary codes is first numbered by itself, which takes one look at each entry
//! of a dictionary. The table of combinations then hashes, compares and stores that number, not a string.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Field, Schema};
use itertools::Itertools;

use super::Folding;
use super::keys::{Key, Numbering};
use crate::Result;
use crate::formula::Values;

pub(super) struct Combinations {
    /// For each key, its own numbering if it has one.
    own: Vec<Option<Numbering>>,
    all: Numbering,
}

impl Combinations {
    /// A table that suits batches like the one with these `keys`.
    pub fn try_new(folding: &Folding, keys: &[Key]) -> Result<Self> {
        let own = |(position, key): (usize, &Key)| {
            let is_coded = keys.len() > 1 && matches!(key, Key::Values(Values::Coded(..)));
            is_coded.then(|| Numbering::of_key(folding, position)).transpose()
        };
        let own: Vec<_> = keys.iter().enumerate().map(own).try_collect()?;
        let field = |(own, key): (&Option<_>, &Arc<Field>)| match own {
            Some(_) => Field::new(key.name(), DataType::UInt32, false),
            None => Field::clone(key),
        };
        let fields = Vec::from_iter(own.iter().zip(folding.schema.fields()).map(field));
        Ok(Self { own, all: Numbering::try_new(Arc::new(Schema::new(fields)))? })
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// See [`Numbering::are_all_used`].
    pub fn are_all_used(&self) -> bool {
        self.all.are_all_used()
    }

    pub fn bytes(&self) -> usize {
        self.own.iter().flatten().chain([&self.all]).map(Numbering::bytes).sum()
    }

    /// The number of each of so many `rows`.
    pub fn number(&mut self, keys: &[Key], rows: usize) -> Result<Vec<u32>> {
        let stand_in = |(own, key): (&mut Option<Numbering>, &Key)| match own {
            Some(own) => {
                let numbers = UInt32Array::from(own.number(std::slice::from_ref(key), rows)?);
                Ok(Key::Values(Values::Flat(Arc::new(numbers))))
            }
            None => Ok(key.clone()),
        };
        let keys = self.own.iter_mut().zip(keys).map(stand_in).collect::<Result<Vec<_>>>()?;
        self.all.number(&keys, rows)
    }

    /// For each key, its value for each number.
    pub fn into_values(self) -> Result<Vec<ArrayRef>> {
        let values = |(own, column): (Option<Numbering>, ArrayRef)| match own {
            Some(own) => Ok(take(&own.into_values()?[0], &column, None)?),
            None => Ok(column),
        };
        self.own.into_iter().zip(self.all.into_values()?).map(values).collect()
    }
}
