//! Parquet files of one column, generated in memory, for checking decoders.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BooleanArray, ListArray, MapArray, RecordBatch,
    StringArray, StructArray, make_array, new_empty_array,
};
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow::compute::{cast, concat, take};
use arrow::datatypes::{DataType, Field, Schema};
use bytes::Bytes;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::basic::{Compression, Encoding};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterVersion};

use super::shred::shred;
use crate::decode::{Chunk, Column, ColumnReader, Demand, Elements, FileId, Origin, Page, RowMask};
use crate::{Error, Result};

/// A seeded source of numbers (SplitMix64).
#[derive(Clone, Debug)]
pub struct Random(pub u64);

impl Random {
    /// The next 64 bits.
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// A number below `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    /// About one in `one_in` of `rows`, and at least one.
    pub fn mask(&mut self, rows: usize, one_in: usize) -> RowMask {
        let mut mask = RowMask::filled(rows, false);
        (0..rows).filter(|_| self.below(one_in) == 0).for_each(|row| mask.set(row));
        mask.set(self.below(rows));
        mask
    }

    /// Stretches of repeated, rising, few and arbitrary numbers, so that every kind of run occurs.
    fn numbers(&mut self, rows: usize) -> Vec<i64> {
        let mut numbers = Vec::new();
        while numbers.len() < rows {
            let (kind, base) = (self.below(4), self.bits() as i64 >> self.below(64));
            numbers.extend((0..1 + self.below(70) as i64).map(|step| match kind {
                0 => base,
                1 => base.wrapping_add(3 * step),
                2 => self.below(7) as i64 - 3,
                _ => self.bits() as i64,
            }));
        }
        numbers.truncate(rows);
        numbers
    }

    /// `rows` values of a type that the decoders cover, or of lists, maps and structs of such.
    pub fn array(&mut self, data_type: &DataType, rows: usize, nullable: bool) -> Result<ArrayRef> {
        let nulls =
            nullable.then(|| self.numbers(rows).iter().map(|n| n % 5 != 0).collect::<NullBuffer>());
        let numbers = self.numbers(rows);
        let values = match data_type {
            DataType::List(element) | DataType::Map(element, _) => {
                let is_null = |row| nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
                let len = |(row, n): (usize, &i64)| {
                    if is_null(row) { 0 } else { n.rem_euclid(6) as usize }
                };
                let offsets =
                    OffsetBuffer::<i32>::from_lengths(numbers.iter().enumerate().map(len));
                let values =
                    self.array(element.data_type(), offsets[rows] as usize, element.is_nullable())?;
                let element = element.clone();
                return Ok(if let DataType::Map(..) = data_type {
                    let pairs = values.as_struct().clone();
                    Arc::new(MapArray::try_new(element, offsets, pairs, nulls, false)?)
                } else {
                    Arc::new(ListArray::try_new(element, offsets, values, nulls)?)
                });
            }
            DataType::Struct(fields) => {
                let each =
                    fields.iter().map(|own| self.array(own.data_type(), rows, own.is_nullable()));
                let children = each.collect::<Result<_>>()?;
                return Ok(Arc::new(StructArray::try_new(fields.clone(), children, nulls)?));
            }
            DataType::Boolean => {
                BooleanArray::from_iter(numbers.iter().map(|n| Some(n & 1 == 1))).into_data()
            }
            &DataType::FixedSizeBinary(width) => fixed(data_type, width as usize, &numbers)?,
            _ => match data_type.primitive_width() {
                Some(width) => fixed(data_type, width, &numbers)?,
                None => cast(&StringArray::from_iter_values(numbers.iter().map(text)), data_type)?
                    .to_data(),
            },
        };
        Ok(make_array(values.into_builder().nulls(nulls).build()?))
    }
}

fn text(number: &i64) -> String {
    const STARTS: [&str; 5] = ["", "a", "naïve ", "https://example.org/a/long/prefix/", "語🦀"];
    match number {
        0 => String::new(),
        _ => format!("{}{number}", STARTS[(number >> 4).rem_euclid(5) as usize]),
    }
}

fn fixed(data_type: &DataType, width: usize, numbers: &[i64]) -> Result<ArrayData> {
    let digits = match *data_type {
        DataType::Decimal32(digits, _)
        | DataType::Decimal64(digits, _)
        | DataType::Decimal128(digits, _)
        | DataType::Decimal256(digits, _) => digits.min(38),
        _ => 38,
    };
    let bytes = numbers.iter().flat_map(|&number| {
        let scale = if width > 8 { (1 << 60) + 1 } else { 1 };
        let value = i128::from(number) * scale % 10i128.pow(digits.into());
        (0..width).map(move |byte| (value >> (8 * byte).min(127)) as u8)
    });
    let buffer = Buffer::from_slice_ref(bytes.collect::<Vec<_>>());
    Ok(ArrayData::builder(data_type.clone()).len(numbers.len()).add_buffer(buffer).build()?)
}

/// How a [`Sample`] is written.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The values' encoding, once the dictionary is full.
    pub encoding: Encoding,
    /// Bytes at which the dictionary is full. With zero there is none.
    pub dictionary_bytes: usize,
    /// Whether data pages are V2.
    pub v2: bool,
    /// The codec.
    pub compression: Compression,
    /// Rows of a page.
    pub page_rows: usize,
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            encoding: Encoding::PLAIN,
            dictionary_bytes: 0,
            v2: false,
            compression: Compression::UNCOMPRESSED,
            page_rows: 300,
        }
    }
}

impl Layout {
    /// Every way to encode `data_type`, in uncompressed V1 pages.
    pub fn encodings(data_type: &DataType) -> Vec<Self> {
        use {DataType::*, Encoding::*};
        let encodings: &[Encoding] = match data_type {
            List(element) => return Self::encodings(element.data_type()),
            Boolean => &[PLAIN, RLE],
            Float32 | Float64 => &[PLAIN, BYTE_STREAM_SPLIT],
            Float16 | FixedSizeBinary(_) | Decimal128(19.., _) | Decimal256(19.., _) => {
                &[PLAIN, DELTA_BYTE_ARRAY, BYTE_STREAM_SPLIT]
            }
            _ if data_type.is_primitive() => &[PLAIN, DELTA_BINARY_PACKED, BYTE_STREAM_SPLIT],
            _ => &[PLAIN, DELTA_LENGTH_BYTE_ARRAY, DELTA_BYTE_ARRAY],
        };
        let dictionaries: &[usize] = if data_type == &Boolean { &[] } else { &[1 << 30, 400] };
        let plain = Self::default();
        (encodings.iter().map(|&encoding| Self { encoding, ..plain }))
            .chain(dictionaries.iter().map(|&dictionary_bytes| Self { dictionary_bytes, ..plain }))
            .collect()
    }
}

/// A file of one row group and one column.
#[derive(Clone, Debug)]
pub struct Sample {
    /// The name that errors give. No two samples in one pass may share it.
    pub name: String,
    /// The values that were written.
    pub data: ArrayRef,
    /// The whole file.
    pub file: Bytes,
}

impl Sample {
    /// Writes `data`. The column is nullable if `data` has a validity bitmap.
    pub fn write(name: &str, data: ArrayRef, layout: Layout) -> Result<Self> {
        let version =
            if layout.v2 { WriterVersion::PARQUET_2_0 } else { WriterVersion::PARQUET_1_0 };
        let properties = WriterProperties::builder()
            .set_writer_version(version)
            .set_encoding(layout.encoding)
            .set_dictionary_enabled(layout.dictionary_bytes > 0)
            .set_dictionary_page_size_limit(layout.dictionary_bytes.max(1))
            .set_compression(layout.compression)
            .set_statistics_enabled(EnabledStatistics::None)
            .set_data_page_size_limit(1 << 30)
            .set_data_page_row_count_limit(layout.page_rows)
            .set_write_batch_size(layout.page_rows.min(100));
        let field = Field::new("x", data.data_type().clone(), data.nulls().is_some());
        let batch = RecordBatch::try_new(Arc::new(Schema::new(vec![field])), vec![data.clone()])?;
        let file = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build()))
            .and_then(|mut writer| writer.write(&batch).and_then(|()| writer.into_inner()));
        Ok(Self {
            name: name.to_owned(),
            data,
            file: file.map_err(|error| Error::file(name, error))?.into(),
        })
    }

    /// The file's footer.
    pub fn metadata(&self) -> Result<ParquetMetaData> {
        let metadata = ParquetMetaDataReader::new().parse_and_finish(&self.file);
        metadata.map_err(|error| Error::file(&self.name, error))
    }

    /// The pages of each of the column's leaves.
    #[cfg(feature = "internals")]
    pub fn chunks(&self) -> Result<Vec<Chunk>> {
        (0..self.metadata()?.row_group(0).num_columns()).map(|leaf| self.leaf_chunk(leaf)).collect()
    }

    /// The pages of its first leaf.
    pub fn chunk(&self) -> Result<Chunk> {
        self.leaf_chunk(0)
    }

    /// What a decoder has to return for these `rows` of a leaf in a list.
    pub fn elements(&self, leaf: usize, rows: &RowMask) -> Result<Elements> {
        Ok(shred(&self.data, leaf, rows)?.1)
    }

    fn leaf_chunk(&self, index: usize) -> Result<Chunk> {
        let metadata = self.metadata()?;
        let stored = metadata.row_group(0).column(index);
        let leaf = stored.column_descr_ptr();
        let (nesting, none) = shred(&self.data, index, &RowMask::default())?;
        let list = Some(nesting).filter(|nesting| nesting.depth > 0);
        let column = Column::new(&leaf, none.values.data_type());
        let column =
            column.ok_or_else(|| Error::file(&self.name, "the decoders do not cover its type"))?;
        let origin = Origin {
            file: Arc::new(FileId {
                name: self.name.clone(),
                version: Some(crc32fast::hash(&self.file).to_string()),
            }),
            row_group: 0,
            leaf,
        };
        let column = Arc::new(Column { list, ..column });
        Chunk::from_file(column, origin, stored, self.data.len() as u32, &self.file)
    }

    /// The column as arrow-rs reads it.
    pub fn read_with_arrow(&self) -> Result<ArrayRef> {
        let failed = |error: &dyn ToString| Error::file(&self.name, error.to_string());
        let mut reader = ParquetRecordBatchReaderBuilder::try_new(self.file.clone())
            .and_then(|builder| builder.with_batch_size(self.data.len()).build())
            .map_err(|error| failed(&error))?;
        let batch = reader.next().transpose().map_err(|error| failed(&error))?;
        Ok(batch.map_or_else(
            || new_empty_array(self.data.data_type()),
            |batch| batch.column(0).clone(),
        ))
    }
}

/// What a pass over all of `chunks` demands, whatever their codecs and encodings.
pub fn demand<'a>(chunks: impl IntoIterator<Item = &'a Chunk>) -> Demand {
    let pages = chunks.into_iter().flat_map(|chunk| chunk.pages.iter().chain(&chunk.dictionary));
    let of_page = |page: &Arc<Page>| {
        let (plain, values) = (page.header.plain_len as usize, page.header.values as usize);
        Demand {
            stored_bytes: page.header.page_len(),
            plain_bytes: plain,
            scratch_bytes: 3 * plain,
            index_bytes: 13 * values,
            result_bytes: Demand::RESULT_BYTES_A_VALUE * values,
        }
    };
    pages.map(of_page).sum()
}

/// A list whose elements may be null if they are `nullable`.
pub fn list_of(element: DataType, nullable: bool) -> DataType {
    DataType::List(Field::new_list_field(element, nullable).into())
}

/// A map whose values may be null.
#[cfg(feature = "internals")]
pub fn map_of(key: DataType, value: DataType) -> DataType {
    let pair = vec![Field::new("key", key, false), Field::new("value", value, true)];
    DataType::Map(Field::new_struct("entries", pair, false).into(), false)
}

/// The rows of `mask`, as a reader is given them.
pub fn positions(mask: &RowMask) -> Vec<u32> {
    mask.iter().map(|row| row as u32).collect()
}

/// Joins batches into one array, with the codes of any coded batch looked up.
pub fn concat_plain(batches: &[ArrayRef]) -> Result<ArrayRef> {
    let plain = |batch: &ArrayRef| match batch.as_any_dictionary_opt() {
        Some(coded) => take(coded.values(), coded.keys(), None),
        None => Ok(batch.clone()),
    };
    let arrays = batches.iter().map(plain).collect::<Result<Vec<_>, _>>()?;
    Ok(concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
}

/// Reads all the rows of `mask`, `batch` at a time, into one array.
pub fn read_all(reader: &mut dyn ColumnReader, mask: &RowMask, batch: usize) -> Result<ArrayRef> {
    let rows = positions(mask);
    concat_plain(&rows.chunks(batch).map(|rows| reader.read(rows)).collect::<Result<Vec<_>>>()?)
}

/// The same for a leaf in a list.
pub fn read_elements(
    reader: &mut dyn ColumnReader,
    mask: &RowMask,
    batch: usize,
) -> Result<Elements> {
    let rows = positions(mask);
    let batches = rows.chunks(batch).map(|rows| reader.read_elements(rows));
    let batches = batches.collect::<Result<Vec<_>>>()?;
    let values = concat_plain(&Vec::from_iter(batches.iter().map(|own| own.values.clone())))?;
    let mut levels = batches[0].levels.clone();
    batches[1..].iter().for_each(|later| levels.append(&later.levels));
    Ok(Elements { levels, values })
}
