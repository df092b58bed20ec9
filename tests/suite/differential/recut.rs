//! Rewrites a file so that its pages end anywhere, also in the middle of a row.
//!
//! Parquet allows that in version 1 pages with no offset index. Other writers do it, but arrow-rs
//! never does, so these pages are put together by hand. They are not compressed.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;
use parquet::basic::{Encoding, Type};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::column::writer::ColumnCloseResult;
use parquet::data_type::{AsBytes, DataType};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::file::writer::{SerializedFileWriter, SerializedPageWriter, TrackedWrite};
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor};

use super::data::pick;

/// A file with the same schema, row groups and rows as `file`.
pub fn file(rng: &mut Rng, file: Vec<u8>) -> Vec<u8> {
    let reader = SerializedFileReader::new(Bytes::from(file)).unwrap();
    let metadata = reader.metadata().file_metadata();
    let properties = WriterProperties::builder()
        .set_key_value_metadata(metadata.key_value_metadata().cloned())
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true)
        .build();
    let schema = metadata.schema_descr();
    let root = schema.root_schema_ptr();
    let mut writer = SerializedFileWriter::new(Vec::new(), root, Arc::new(properties)).unwrap();
    for index in 0..reader.num_row_groups() {
        let source = reader.get_row_group(index).unwrap();
        let rows = source.metadata().num_rows() as usize;
        let mut group = writer.next_row_group().unwrap();
        for (column, leaf) in schema.columns().iter().enumerate() {
            let chunk = Chunk::read(source.get_column_reader(column).unwrap(), rows);
            let (bytes, metadata) = chunk.write(rng, leaf);
            let summary = ColumnCloseResult {
                bytes_written: bytes.len() as u64,
                rows_written: rows as u64,
                metadata,
                bloom_filter: None,
                column_index: None,
                offset_index: None,
            };
            group.append_column(&bytes, summary).unwrap();
        }
        group.close().unwrap();
    }
    writer.into_inner().unwrap()
}

/// A column chunk, decoded. An entry is a value, a NULL or an empty list.
struct Chunk {
    entries: usize,
    /// A level for each entry, or none at all if the leaf has no levels of that kind.
    repetition: Vec<i16>,
    definition: Vec<i16>,
    /// The bytes of each entry that is a value.
    values: Vec<Vec<u8>>,
}

impl Chunk {
    fn read(reader: ColumnReader, rows: usize) -> Self {
        match reader {
            ColumnReader::BoolColumnReader(typed) => Self::read_typed(typed, rows),
            ColumnReader::Int32ColumnReader(typed) => Self::read_typed(typed, rows),
            ColumnReader::Int64ColumnReader(typed) => Self::read_typed(typed, rows),
            ColumnReader::Int96ColumnReader(typed) => Self::read_typed(typed, rows),
            ColumnReader::FloatColumnReader(typed) => Self::read_typed(typed, rows),
            ColumnReader::DoubleColumnReader(typed) => Self::read_typed(typed, rows),
            ColumnReader::ByteArrayColumnReader(typed) => Self::read_typed(typed, rows),
            ColumnReader::FixedLenByteArrayColumnReader(typed) => Self::read_typed(typed, rows),
        }
    }

    fn read_typed<T: DataType>(mut reader: ColumnReaderImpl<T>, rows: usize) -> Self {
        let (mut repetition, mut definition) = (Vec::<i16>::new(), Vec::<i16>::new());
        let mut typed: Vec<T::T> = Vec::new();
        let (records, _, entries) = reader
            .read_records(rows, Some(&mut definition), Some(&mut repetition), &mut typed)
            .unwrap();
        assert_eq!(records, rows);
        let values = typed.iter().map(|value| AsBytes::as_bytes(value).to_vec()).collect();
        Self { entries, repetition, definition, values }
    }

    /// The chunk's bytes, and metadata whose offsets count from their start.
    fn write(&self, rng: &mut Rng, leaf: &ColumnDescPtr) -> (Bytes, ColumnChunkMetaData) {
        let physical = leaf.physical_type();
        let mut sink = TrackedWrite::new(Vec::<u8>::new());
        let mut encodings = vec![Encoding::PLAIN, Encoding::RLE];
        let mut codes = None;
        if physical != Type::BOOLEAN && !self.values.is_empty() && rng.bool() {
            let (distinct, all) = dictionary(&self.values);
            let page = Page::DictionaryPage {
                buf: Bytes::from(plain(&distinct, physical)),
                num_values: distinct.len() as u32,
                encoding: Encoding::PLAIN,
                is_sorted: false,
            };
            append(&mut sink, page);
            encodings.push(Encoding::RLE_DICTIONARY);
            codes = Some((all, bit_width(distinct.len())));
        }
        let data_offset = sink.bytes_written() as i64;

        let most = pick(rng, &[2usize, 9, 60, 700]).max(self.entries / 20);
        let (mut start, mut first_value) = (0, 0);
        while start < self.entries {
            let end = self.entries.min(start + rng.usize(1..=most));
            let (mut body, count) = self.levels(leaf, start, end);
            let held = first_value..first_value + count;
            match &codes {
                Some((all, width)) => {
                    body.push(*width as u8);
                    body.extend(runs(&all[held], *width));
                }
                None => body.extend(plain(&self.values[held], physical)),
            }
            let page = Page::DataPage {
                buf: Bytes::from(body),
                num_values: (end - start) as u32,
                encoding: if codes.is_some() { Encoding::RLE_DICTIONARY } else { Encoding::PLAIN },
                def_level_encoding: Encoding::RLE,
                rep_level_encoding: Encoding::RLE,
                statistics: None,
            };
            append(&mut sink, page);
            (start, first_value) = (end, first_value + count);
        }

        let bytes = Bytes::from(sink.into_inner().unwrap());
        let metadata = ColumnChunkMetaData::builder(Arc::clone(leaf))
            .set_encodings(encodings)
            .set_num_values(self.entries as i64)
            .set_total_compressed_size(bytes.len() as i64)
            .set_total_uncompressed_size(bytes.len() as i64)
            .set_dictionary_page_offset(codes.is_some().then_some(0))
            .set_data_page_offset(data_offset);
        (bytes, metadata.build().unwrap())
    }

    /// The levels that start a page of the entries `start..end`, and how many values follow them.
    fn levels(&self, leaf: &ColumnDescriptor, start: usize, end: usize) -> (Vec<u8>, usize) {
        let defined = leaf.max_def_level();
        let mut bytes: Vec<u8> = Vec::new();
        for (levels, most) in
            [(&self.repetition, leaf.max_rep_level()), (&self.definition, defined)]
        {
            if most > 0 {
                let levels = Vec::from_iter(levels[start..end].iter().map(|&own| own as usize));
                let encoded = runs(&levels, bit_width(most as usize));
                bytes.extend((encoded.len() as u32).to_le_bytes());
                bytes.extend(encoded);
            }
        }
        let is_value = |entry: &usize| defined == 0 || self.definition[*entry] == defined;
        (bytes, (start..end).filter(is_value).count())
    }
}

fn append(sink: &mut TrackedWrite<Vec<u8>>, page: Page) {
    let size = page.buffer().len();
    SerializedPageWriter::new(sink).write_page(CompressedPage::new(page, size)).unwrap();
}

/// The distinct values, and the place of each value among them.
fn dictionary(values: &[Vec<u8>]) -> (Vec<Vec<u8>>, Vec<usize>) {
    let mut places: HashMap<&[u8], usize> = HashMap::new();
    let (mut distinct, mut codes) = (Vec::new(), Vec::new());
    for value in values {
        let code = *places.entry(value.as_slice()).or_insert(distinct.len());
        if code == distinct.len() {
            distinct.push(value.clone());
        }
        codes.push(code);
    }
    (distinct, codes)
}

/// The PLAIN encoding.
fn plain(values: &[Vec<u8>], physical: Type) -> Vec<u8> {
    let mut bytes: Vec<u8> = Vec::new();
    for (index, value) in values.iter().enumerate() {
        match physical {
            Type::BOOLEAN => {
                bytes.resize(index / 8 + 1, 0);
                bytes[index / 8] |= value[0] << (index % 8);
            }
            Type::BYTE_ARRAY => {
                bytes.extend((value.len() as u32).to_le_bytes());
                bytes.extend_from_slice(value);
            }
            _ => bytes.extend_from_slice(value),
        }
    }
    bytes
}

fn bit_width(most: usize) -> usize {
    (usize::BITS - most.leading_zeros()) as usize
}

/// The RLE encoding, with no bit-packed runs.
fn runs(numbers: &[usize], width: usize) -> Vec<u8> {
    // The header of a run of up to this many is one byte.
    const LONGEST: usize = 63;
    let mut bytes: Vec<u8> = Vec::new();
    for run in numbers.chunk_by(|a, b| a == b).flat_map(|run| run.chunks(LONGEST)) {
        bytes.push((run.len() * 2) as u8);
        bytes.extend_from_slice(&run[0].to_le_bytes()[..width.div_ceil(8)]);
    }
    bytes
}
