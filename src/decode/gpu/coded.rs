//! Returns dictionary codes as they are, in the array that [`Form::Coded`] describes.

use std::sync::Arc;

use arrow::array::{ArrayRef, DictionaryArray, UInt32Array};
use arrow::buffer::NullBuffer;

use crate::decode::cpu::coded_entries;
use crate::decode::{Chunk, Form};

/// Whether `form` asks for codes, and so many `uses` repay converting the chunk's dictionary.
pub fn pays(chunk: &Chunk, form: Form, uses: usize) -> bool {
    let dictionary = chunk.dictionary.as_ref().filter(|page| page.has_body());
    dictionary.is_some_and(|page| match form {
        Form::Coded => page.header.values as usize <= uses,
        Form::Dictionary => true,
        Form::Declared | Form::Narrow => false,
    })
}

/// The chunk with nothing but its dictionary, which may still lie in pinned memory.
pub fn dictionary_of(chunk: &Chunk) -> Chunk {
    Chunk {
        column: chunk.column.clone(),
        origin: chunk.origin.clone(),
        dictionary: chunk.dictionary.clone(),
        pages: Vec::new(),
        reused: false,
        resident: None,
    }
}

/// The entries of a chunk whose values have a fixed width. Converting copies those, so they do not
/// refer to the page.
pub fn entries(chunk: &Chunk, form: Form) -> Option<ArrayRef> {
    coded_entries(&dictionary_of(chunk), form)
}

/// The array of `codes`, of `width` bytes each. Its `nulls` get the last of the `entries`.
pub fn array(codes: &[u8], width: usize, nulls: Option<NullBuffer>, entries: ArrayRef) -> ArrayRef {
    fn widen<const N: usize>(codes: &[u8], key: impl Fn([u8; N]) -> u32) -> Vec<u32> {
        codes.as_chunks().0.iter().map(|&code| key(code)).collect()
    }
    // The kernel has refused any larger code. Bounding them again costs next to nothing.
    let null = entries.len() as u32 - 1;
    let mut keys = match width {
        1 => widen(codes, |[code]| u32::from(code).min(null)),
        2 => widen(codes, |code| u32::from(u16::from_le_bytes(code)).min(null)),
        _ => widen(codes, |code| u32::from_le_bytes(code).min(null)),
    };
    if let Some(nulls) = nulls {
        (!nulls.inner()).set_indices().for_each(|row| keys[row] = null);
    }
    // SAFETY: no key is above that of the last entry.
    Arc::new(unsafe { DictionaryArray::new_unchecked(UInt32Array::from(keys), entries) })
}
