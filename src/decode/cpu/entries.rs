//! A chunk's dictionary, as a reader uses it: to look codes up, or to return with them.

use std::sync::Arc;

use arrow::array::{ArrayRef, DictionaryArray, UInt32Array};
use arrow::buffer::Buffer;
use arrow::compute::kernels::length::length;

use super::plain::{self, Converted, Plain};
use super::reader::finish;
use super::rle::check_codes;
use super::simd::vectorized;
use super::{Picks, Words, open};
use crate::Result;
use crate::decode::{Chunk, Fault, Form, RowMask};

/// An expression may copy an entry for each row of a batch, so [`Form::Coded`] has none longer.
const LONGEST_CODED: i64 = 2048;

/// A dictionary, in the form that suits how often it is used.
enum Dictionary {
    Stored(Plain),
    /// A view of every entry.
    Views(Buffer, Vec<Buffer>),
}

/// Each part is made when it is first needed.
#[derive(Default)]
pub struct Entries {
    dictionary: Option<Dictionary>,
    coded: Option<Option<ArrayRef>>,
}

/// A chunk's dictionary entries.
pub fn dictionary_values(chunk: &Chunk) -> Result<ArrayRef> {
    with_nulls(chunk, 0)
}

/// The entries of a coded `form`: the dictionary's, and then a null. There are none if an entry is
/// damaged, which matters only if a wanted row has it.
pub fn coded_entries(chunk: &Chunk, form: Form) -> Option<ArrayRef> {
    chunk.dictionary.as_ref().filter(|page| page.has_body())?;
    let entries = with_nulls(chunk, 1).ok()?;
    let lengths = (form == Form::Coded).then(|| length(&entries).ok()).flatten();
    let longest = lengths.and_then(|lengths| Words::of(&lengths)).map_or(0, |own| own.bounds.1);
    (longest <= LONGEST_CODED).then_some(entries)
}

fn with_nulls(chunk: &Chunk, nulls: usize) -> Result<ArrayRef> {
    let convert = || {
        let page = chunk.require_dictionary()?;
        let entries = page.header.values as usize;
        let stored = open::dictionary(&chunk.column, page, entries, chunk.reused)?;
        let mut values = Converted::with_capacity(entries, chunk.column.width());
        stored.convert(chunk.column.conversion, &Picks::Range(0..entries), &mut values)?;
        Ok(values)
    };
    let values: Converted = convert().map_err(|fault: Fault| chunk.origin.error(fault))?;
    let mut valid = RowMask::filled(values.len + nulls, false);
    valid.fill(0..values.len, true);
    finish(&chunk.column, values, valid).map_err(|error| chunk.origin.error(error))
}

impl Entries {
    /// The entries to return codes with, if `form` asks for that and so many `uses` repay it.
    pub fn coded(&mut self, chunk: &Chunk, form: Form, uses: usize) -> Option<ArrayRef> {
        let count = chunk.dictionary.as_ref()?.header.values as usize;
        let make =
            || (form == Form::Dictionary || count <= uses).then(|| coded_entries(chunk, form))?;
        matches!(form, Form::Coded | Form::Dictionary)
            .then(|| self.coded.get_or_insert_with(make).clone())?
    }

    /// The coded array whose `valid` rows have `codes`.
    pub fn array(
        mut codes: Vec<u32>,
        valid: &RowMask,
        entries: ArrayRef,
    ) -> Result<ArrayRef, Fault> {
        let null = entries.len() - 1;
        vectorized(
            #[inline(always)]
            |_| check_codes(&codes, null),
        )?;
        if codes.len() < valid.len() {
            let mut all = vec![null as u32; valid.len()];
            valid.iter().zip(codes).for_each(|(row, code)| all[row] = code);
            codes = all;
        }
        // SAFETY: every code is that of an entry, as was just checked, or of the null after them.
        Ok(Arc::new(unsafe { DictionaryArray::new_unchecked(UInt32Array::from(codes), entries) }))
    }

    /// Appends the entries for `codes`. `uses` is about how many codes there are from these on, or
    /// `None` if these are the last.
    pub fn look_up(
        &mut self,
        chunk: &Chunk,
        codes: &mut [u32],
        uses: Option<usize>,
        out: &mut Converted,
    ) -> Result<(), Fault> {
        if codes.is_empty() {
            return Ok(());
        }
        let (column, page) = (&chunk.column, chunk.require_dictionary()?);
        let entries = page.header.values as usize;
        vectorized(
            #[inline(always)]
            |_| check_codes(codes, entries),
        )?;
        let as_views = column.is_bytes() && entries <= 2 * uses.unwrap_or(codes.len());
        let dictionary = match &mut self.dictionary {
            Some(dictionary) => dictionary,
            none if uses.is_none() && !as_views && !chunk.reused => {
                none.insert(Dictionary::Stored(open::dictionary_for(column, page, codes)?))
            }
            none => {
                let stored = open::dictionary(column, page, entries, chunk.reused)?;
                let mut views = Converted::default();
                let all = Picks::Range(0..entries);
                // A bad entry is an error only if a selected row has it.
                none.insert(
                    if as_views && stored.convert(column.conversion, &all, &mut views).is_ok() {
                        Dictionary::Views(views.values.into(), views.buffers)
                    } else {
                        Dictionary::Stored(stored)
                    },
                )
            }
        };
        let picks = Picks::At(codes, 0);
        match dictionary {
            Dictionary::Stored(stored) => stored.convert(column.conversion, &picks, out)?,
            Dictionary::Views(views, buffers) => {
                let shift = (out.buffers.len() as u128) << 64;
                if shift == 0 {
                    plain::gather(views, &picks, &mut out.values, u128::from_le_bytes);
                } else {
                    plain::gather(views, &picks, &mut out.values, |view| {
                        let view = u128::from_le_bytes(view);
                        view + if view as u32 > 12 { shift } else { 0 }
                    });
                }
                out.buffers.extend_from_slice(buffers);
                out.len += codes.len();
            }
        }
        Ok(())
    }
}
