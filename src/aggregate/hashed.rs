//! A hash table for a partial aggregate's keys, which waits for memory far less than DataFusion's.
//!
//! A batch goes through it in three loops, in each of which the loads of many rows overlap:
//!
//! 1. Each row finds a number by 32 bits of its hash alone, or takes a new one.
//! 2. The keys of the new numbers are stored.
//! 3. Each row's keys are compared with those of its number. If they differ, the row gets a number of
//!    its own. So equal keys can have several numbers, which a final aggregate does not mind.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, BinaryViewArray, make_array};
use arrow::buffer::{Buffer, MutableBuffer, NullBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::{ArrowNativeType, DataType};
use datafusion::common::hash_utils::{RandomState, create_hashes};

use crate::Result;
use crate::decode::cpu::simd::prefetch;

/// How many rows ahead of the current one memory is asked for.
const AHEAD: usize = 16;
/// A view holds a string of up to this many bytes itself.
const INLINE: u32 = 12;
/// Longer strings are copied to blocks of about this size.
const BLOCK: usize = 1 << 20;

fn prefetch_at<T: bytemuck::Pod>(all: &[T], index: usize) {
    prefetch(bytemuck::cast_slice(all), index * size_of::<T>());
}

pub(super) struct HashedKeys {
    /// Open addressing. An entry is 32 bits of a hash, whose first choose its place, above its
    /// number plus one. Zero is empty, and over half of them are.
    entries: Vec<u64>,
    len: usize,
    columns: Vec<Stored>,
}

/// One key's value for each number.
struct Stored {
    data_type: DataType,
    /// Numbers, or views into `blocks`.
    values: MutableBuffer,
    blocks: Vec<Vec<u8>>,
    /// Whether each is not NULL. It ends with the one after the last that is NULL, which stands for
    /// all from there on.
    valid: Vec<bool>,
}

/// Calls a generic method with the unsigned integer that is as wide as the values.
macro_rules! by_width {
    ($own:ident.$method:ident($($argument:expr),*)) => {
        match $own.data_type.primitive_width() {
            Some(1) => $own.$method::<u8>($($argument),*),
            Some(2) => $own.$method::<u16>($($argument),*),
            Some(4) => $own.$method::<u32>($($argument),*),
            Some(8) => $own.$method::<u64>($($argument),*),
            _ => $own.$method::<u128>($($argument),*),
        }
    };
}

/// An array's numbers or views.
fn natives<T: ArrowNativeType>(array: &ArrayRef) -> ScalarBuffer<T> {
    let data = array.to_data();
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}

impl HashedKeys {
    /// `None` unless each key is a string or a number.
    pub fn new<'a>(types: impl Iterator<Item = &'a DataType>) -> Option<Self> {
        let stored = |data_type: &DataType| {
            let is_number = data_type.is_numeric()
                || matches!(data_type, DataType::Date32 | DataType::Timestamp(..));
            let fits = is_number && data_type.primitive_width()? <= 16;
            (fits || data_type.is_string() || matches!(data_type, DataType::BinaryView)).then(
                || Stored {
                    data_type: data_type.clone(),
                    values: MutableBuffer::new(0),
                    blocks: Vec::new(),
                    valid: vec![true],
                },
            )
        };
        Some(Self {
            entries: vec![0; 64],
            len: 0,
            columns: types.map(stored).collect::<Option<_>>()?,
        })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes(&self) -> usize {
        let bytes = |own: &Stored| {
            own.values.capacity()
                + own.valid.capacity()
                + own.blocks.iter().map(Vec::capacity).sum::<usize>()
        };
        size_of_val(&self.entries[..]) + self.columns.iter().map(bytes).sum::<usize>()
    }

    /// The number of each row.
    pub fn number(&mut self, keys: &[ArrayRef]) -> Result<Vec<u32>> {
        let as_stored = |key: &ArrayRef| match key.data_type().primitive_width() {
            // Floats are compared by their bits, and DataFusion would give both zeros one hash.
            Some(width) if key.data_type().is_floating() => {
                let bits = [DataType::UInt16, DataType::UInt32, DataType::UInt64];
                let data = key.to_data().into_builder().data_type(bits[width / 4].clone());
                data.build().map(make_array)
            }
            Some(_) => Ok(Arc::clone(key)),
            None => cast(&cast(key, &view_type(key.data_type()))?, &DataType::BinaryView),
        };
        let keys = keys.iter().map(as_stored).collect::<Result<Vec<_>, _>>()?;
        let mut hashes = vec![0; keys[0].len()];
        create_hashes(&keys, &RandomState::with_seed(0x9e37_79b9), &mut hashes)?;
        let (mut numbers, new_rows) = self.find(&hashes);
        self.store(&keys, &new_rows);

        let mut strays = Vec::new();
        for (stored, key) in self.columns.iter().zip(&keys) {
            by_width!(stored.find_strays(key, &numbers, &mut strays));
        }
        strays.sort_unstable();
        strays.dedup();
        (strays.iter().zip(self.len as u32..))
            .for_each(|(&row, number)| numbers[row as usize] = number);
        self.store(&keys, &strays);
        Ok(numbers)
    }

    /// Each hash's number, and the rows that have taken new ones.
    fn find(&mut self, hashes: &[u64]) -> (Vec<u32>, Vec<u32>) {
        let (mut numbers, mut new_rows) = (vec![0; hashes.len()], Vec::new());
        for (row, (&hash, number)) in hashes.iter().zip(&mut numbers).enumerate() {
            let place = |hash: u64| (((hash >> 32) * self.entries.len() as u64) >> 32) as usize;
            prefetch_at(&self.entries, place(hashes[(row + AHEAD).min(hashes.len() - 1)]));
            let mut at = place(hash);
            *number = loop {
                let entry = self.entries[at];
                if entry == 0 {
                    let number = self.len + new_rows.len();
                    self.entries[at] = hash >> 32 << 32 | (number as u64 + 1);
                    new_rows.push(row as u32);
                    if 2 * number >= self.entries.len() {
                        self.grow(number);
                    }
                    break number as u32;
                }
                if entry >> 32 == hash >> 32 {
                    break entry as u32 - 1;
                }
                at = (at + 1) & (self.entries.len() - 1);
            };
        }
        (numbers, new_rows)
    }

    /// Entries are about in the order of their hashes, so this writes the new table from end to end.
    #[cold]
    fn grow(&mut self, numbers: usize) {
        // A fresh page that is read before it is written faults twice, so the zeros are written here.
        let len = (4 * numbers + 1).next_power_of_two().min(1 << 32);
        let mut entries = std::hint::black_box(Vec::with_capacity(len));
        entries.resize(len, 0);
        for &entry in self.entries.iter().filter(|&&entry| entry != 0) {
            let mut at = (((entry >> 32) * entries.len() as u64) >> 32) as usize;
            while entries[at] != 0 {
                at = (at + 1) & (entries.len() - 1);
            }
            entries[at] = entry;
        }
        self.entries = entries;
    }

    fn store(&mut self, keys: &[ArrayRef], rows: &[u32]) {
        for (stored, key) in self.columns.iter_mut().zip(keys).filter(|_| !rows.is_empty()) {
            by_width!(stored.append(key, rows));
        }
        self.len += rows.len();
    }

    /// For each key, its value for each number.
    pub fn into_values(self) -> Result<Vec<ArrayRef>> {
        self.columns.into_iter().map(|stored| stored.into_array(self.len)).collect()
    }
}

fn view_type(data_type: &DataType) -> DataType {
    if data_type.is_string() { DataType::Utf8View } else { DataType::BinaryView }
}

impl Stored {
    fn append<T: ArrowNativeType>(&mut self, key: &ArrayRef, rows: &[u32]) {
        let (values, strings, nulls) = (natives::<T>(key), key.as_binary_view_opt(), key.nulls());
        self.values.reserve(rows.len() * size_of::<T>());
        for &row in rows {
            let row = row as usize;
            match strings {
                _ if nulls.is_some_and(|nulls| nulls.is_null(row)) => {
                    self.valid.resize(self.values.len() / size_of::<T>(), true);
                    self.valid.extend([false, true]);
                    self.values.push(T::default());
                }
                Some(strings) if strings.views()[row] as u32 > INLINE => self.copy(strings, row),
                _ => self.values.push(values[row]),
            }
        }
    }

    fn copy(&mut self, strings: &BinaryViewArray, row: usize) {
        let bytes = strings.value(row);
        if self.blocks.last().is_none_or(|last| last.len() + bytes.len() > last.capacity()) {
            let room = (BLOCK >> 8usize.saturating_sub(self.blocks.len())).max(bytes.len());
            self.blocks.push(Vec::with_capacity(room));
        }
        let block = self.blocks.len() - 1;
        let place = (self.blocks[block].len() as u128) << 96 | (block as u128) << 64;
        self.values.push(place | u128::from(strings.views()[row] as u64));
        self.blocks[block].extend_from_slice(bytes);
    }

    /// A long string's block, and its offset there.
    fn place(&self, view: u128) -> (&[u8], usize) {
        (&self.blocks[(view >> 64) as u32 as usize], (view >> 96) as usize)
    }

    /// Adds the rows whose value is not that of their number.
    fn find_strays<T: ArrowNativeType + bytemuck::Pod + Into<u128>>(
        &self,
        key: &ArrayRef,
        numbers: &[u32],
        strays: &mut Vec<u32>,
    ) {
        let (values, stored) = (natives::<T>(key), self.values.typed_data::<T>());
        let strings = key.as_binary_view_opt().filter(|_| !self.blocks.is_empty());
        let (nulls, is_view) = (key.nulls(), self.data_type.primitive_width().is_none());
        let has_nulls = nulls.is_some() || self.valid.len() > 1;
        if !has_nulls && !is_view {
            // So short a loop has many loads under way without being told to.
            let rows = (0..).zip(values.iter().zip(numbers));
            let differing = rows.filter(|&(_, (value, &number))| *value != stored[number as usize]);
            return strays.extend(differing.map(|(row, _): (u32, _)| row));
        }
        let ahead = |row: usize| numbers[row.min(numbers.len() - 1)] as usize;
        for (row, (&value, &number)) in values.iter().zip(numbers).enumerate() {
            prefetch_at(stored, ahead(row + 2 * AHEAD));
            let (own, other) = (value.into(), stored[number as usize].into());
            if strings.is_some()
                && let next = stored[ahead(row + AHEAD)].into()
                && next as u32 > INLINE
            {
                let (block, offset) = self.place(next);
                prefetch(block, offset);
                prefetch(block, offset + next as u32 as usize - 1);
            }
            // No branch depends on whether a value is NULL, which cannot be predicted.
            let [is_valid, other_is_valid] = match has_nulls {
                true => [
                    nulls.is_none_or(|own| own.is_valid(row)),
                    self.valid[(number as usize).min(self.valid.len() - 1)],
                ],
                false => [true; 2],
            };
            // A stored NULL is zero.
            let own = own & u128::from(is_valid).wrapping_neg();
            let is_equal = if is_view && own as u32 > INLINE {
                // The first half of a view is the string's length and its first four bytes.
                own as u64 == other as u64
                    && strings.is_some_and(|strings| {
                        let (block, offset) = self.place(other);
                        *strings.value(row) == block[offset..][..own as u32 as usize]
                    })
            } else {
                own == other
            };
            if !is_equal | (is_valid != other_is_valid) {
                strays.push(row as u32);
            }
        }
    }

    fn into_array(mut self, len: usize) -> Result<ArrayRef> {
        let nulls = (self.valid.len() > 1).then(|| {
            self.valid.resize(len, true);
            NullBuffer::from(self.valid)
        });
        let is_view = self.data_type.primitive_width().is_none();
        let data = ArrayData::builder(if is_view {
            view_type(&self.data_type)
        } else {
            self.data_type.clone()
        })
        .len(len)
        .add_buffer(self.values.into())
        .add_buffers(self.blocks.into_iter().map(Buffer::from_vec))
        .nulls(nulls);
        // SAFETY: there are `len` values, each zero or copied from an array of this type. The view
        // of a long string has the place that `copy` gave its bytes.
        Ok(cast(&make_array(unsafe { data.build_unchecked() }), &self.data_type)?)
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{Int16Array, StringArray, UInt32Array};
    use arrow::compute::take;

    use super::*;

    #[test]
    fn each_zero_keeps_one_number() {
        let mut table = HashedKeys::new([DataType::Float32].iter()).unwrap();
        let zeros = Arc::new(arrow::array::Float32Array::from(vec![0.0, -0.0, -0.0, 0.0]));
        assert_eq!(table.number(&[zeros]).unwrap(), [0, 1, 1, 0]);
    }

    /// Among this many keys, some pairs share the 32 bits of their hashes.
    #[test]
    fn every_row_finds_its_own_keys_under_its_number() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut table = HashedKeys::new([DataType::Utf8, DataType::Int16].iter()).unwrap();
        let mut batches = Vec::new();
        for _ in 0..30 {
            let mut draw = |most| Some(rng.u32(..most)).filter(|own| own % 50 != 0);
            let text =
                (0..8000).map(|_| draw(3000).map(|own| format!("{own:0>0$}", own as usize % 20)));
            let text: ArrayRef = Arc::new(StringArray::from_iter(text));
            let small =
                Arc::new(Int16Array::from_iter((0..8000).map(|_| draw(200).map(|own| own as i16))));
            let keys = [text, small];
            batches.push((UInt32Array::from(table.number(&keys).unwrap()), keys));
        }
        let (len, (numbers, keys)) = (table.len(), &batches[0]);
        let again = table.number(keys).unwrap();
        assert!(
            table.len() - len < 10
                && again.iter().zip(numbers.values()).filter(|(a, b)| a != b).count() < 10
        );
        let entries = table.entries.iter().filter(|&&entry| entry != 0).count();
        assert!(entries < len, "no two keys had the same bits");
        let values = table.into_values().unwrap();
        for (numbers, keys) in batches {
            for (all, key) in values.iter().zip(keys) {
                assert_eq!(&take(all, &numbers, None).unwrap(), &key);
            }
        }
    }
}
