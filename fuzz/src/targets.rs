//! What the parser targets do with their input. None may panic, hang or leave its buffers.
//!
//! The test suite includes this file too, so it finds the decoders as `super::decode`.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, TimeUnit};
use bytes::Bytes;
use futures::executor::block_on;
use parquet::basic::{Repetition, Type as Physical};
use parquet::schema::types::{ColumnDescriptor, ColumnPath, Type};

use super::decode::cpu::CpuDecoder;
use super::decode::gpu::sample::{concat_plain, positions};
use super::decode::{
    ByteRange, Chunk, Codec, Column, ColumnTest, Compression, Decoder, Elements, Encoding, FileId,
    Form, KeySet, Levels, Nesting, Origin, Page, PageCount, PageHeader, PageKind, Program, RowMask,
    Slice, Test, snappy,
};

/// By their number in `parquet.thrift`. The place of LZO is taken by Snappy.
pub const CODECS: [Codec; 8] = {
    use Codec::*;
    [Uncompressed, Snappy, Gzip, Snappy, Brotli, Lz4, Zstd, Lz4Raw]
};

/// How a column is stored, its width if that is its own, and what it is read as.
pub const TYPES: [(Physical, i32, DataType); 12] = [
    (Physical::BOOLEAN, 0, DataType::Boolean),
    (Physical::INT32, 0, DataType::Int32),
    (Physical::INT32, 0, DataType::UInt8),
    (Physical::INT64, 0, DataType::Int64),
    (Physical::INT64, 0, DataType::Decimal128(18, 2)),
    (Physical::DOUBLE, 0, DataType::Float64),
    (Physical::INT96, 0, DataType::Timestamp(TimeUnit::Microsecond, None)),
    (Physical::BYTE_ARRAY, 0, DataType::Utf8View),
    (Physical::BYTE_ARRAY, 0, DataType::BinaryView),
    (Physical::BYTE_ARRAY, 0, DataType::Decimal128(38, 0)),
    (Physical::FIXED_LEN_BYTE_ARRAY, 11, DataType::Decimal128(25, 2)),
    (Physical::FIXED_LEN_BYTE_ARRAY, 3, DataType::FixedSizeBinary(3)),
];

/// The forms that a chunk is read in.
const FORMS: [Form; 3] = [Form::Declared, Form::Coded, Form::Dictionary];

/// A page header. Returns whether it is sound, as the other targets do of their input.
pub fn header(input: &[u8]) -> bool {
    let Ok(header) = PageHeader::parse(input) else {
        return false;
    };
    let again = PageHeader::parse(&input[..header.len as usize]);
    assert_eq!(again.map(|again| again.page_len()), Ok(header.page_len()));
    true
}

/// A codec, the plain length in three bytes, how many 256ths of it to want, and stored bytes.
pub fn codec(input: &[u8]) -> bool {
    let [codec, low, middle, high, share, stored @ ..] = input else {
        return false;
    };
    let codec = CODECS[usize::from(*codec) % CODECS.len()];
    let len = u32::from_le_bytes([*low, *middle, *high % 16, 0]);
    let header = PageHeader {
        kind: PageKind::Dictionary,
        encoding: Encoding::Plain,
        values: 0,
        len: 0,
        stored_len: stored.len() as u32,
        plain_len: len,
        crc: None,
    };
    let Ok(page) = Page::try_new(header, Bytes::copy_from_slice(stored), codec, 0, 0..0) else {
        return false;
    };
    let (len, want) = (page.plain_len(), len as usize * usize::from(*share) / 256);
    let (start, whole) = (page.decompress(want), page.decompress(usize::MAX));
    let (mut byte, is_snappy) = ([0], page.codec == Codec::Snappy);
    let extracted = is_snappy.then(|| snappy::extract(stored, len, want, 1, &[0], &mut byte));
    let Ok(whole) = whole else {
        return false;
    };
    assert_eq!(whole.len(), len);
    if page.codec == Codec::Zstd {
        assert!(zstd::bulk::decompress(stored, len).is_ok_and(|plain| plain == whole));
    }
    assert!(start.is_ok_and(|start| start.len() >= want && whole.starts_with(&start)));
    assert!(extracted.is_none_or(|result| result.is_ok() && byte[0] == whole[want]));
    true
}

/// A type, the greatest definition level, the lists' depth and their element level, a form, a codec,
/// the rows in two bytes, and a chunk's pages. They are filtered and selected, in full and in part.
pub fn chunk(input: &[u8]) -> bool {
    chunk_on(input, |_| Box::new(CpuDecoder::new(&Arc::default()))).is_some()
}

/// The selected values, in their plain form, and for a leaf in a list each batch's levels.
pub type Selected = (ArrayRef, Vec<Levels>);

/// The same on any `decoder`. Returns both selections if the chunk is sound.
pub fn chunk_on(
    input: &[u8],
    decoder: impl Fn(&Chunk) -> Box<dyn Decoder>,
) -> Option<[Selected; 2]> {
    let [kind, level, depth, element_level, form, codec, low, high, pages @ ..] = input else {
        return None;
    };
    // Each list takes a definition level.
    let level = level % 8;
    let depth = (depth % 4).min(level);
    let element_level = (element_level % 8).clamp(depth, level);
    let (physical, width, data_type) = &TYPES[usize::from(*kind) % TYPES.len()];
    let leaf = Type::primitive_type_builder("x", *physical).with_repetition(Repetition::OPTIONAL);
    let leaf = Arc::new(leaf.with_length(*width).build().unwrap());
    let leaf =
        Arc::new(ColumnDescriptor::new(leaf, level.into(), depth.into(), ColumnPath::from("x")));
    let column = Arc::new(Column {
        list: (depth > 0).then_some(Nesting { depth, element_level }),
        form: FORMS[usize::from(*form) % FORMS.len()],
        ..Column::new(&leaf, data_type).unwrap()
    });
    let file = Arc::new(FileId { name: "input".into(), version: None });
    let origin = Origin { file, row_group: 0, leaf };
    let (codec, rows) =
        (CODECS[usize::from(*codec) % CODECS.len()], u16::from_le_bytes([*low, *high]));
    let bytes = Bytes::copy_from_slice(pages);
    let pages = origin
        .parse_pages(Compression::Declared(codec), bytes, 0, 0..rows.into(), PageCount::Any)
        .ok()?;
    let (pages, mut dictionary): (Vec<_>, Vec<_>) =
        pages.into_iter().map(Arc::new).partition(|page| page.header.is_data());
    let dictionary = dictionary.pop();
    let chunk = Chunk { column, origin, dictionary, pages, reused: true, resident: None };
    (rows > 0 && chunk.is_covered()).then_some(())?;
    let decode = |step| block_on(decode(decoder(&chunk), chunk.clone(), rows.into(), step));
    let [all, some] = [1, 37].map(decode);
    Some([all?, some?])
}

/// Filters and selects every `step`th row.
async fn decode(
    mut decoder: Box<dyn Decoder>,
    mut chunk: Chunk,
    rows: usize,
    step: usize,
) -> Option<Selected> {
    let mut mask = RowMask::filled(rows, false);
    (0..rows).step_by(step).for_each(|row| mask.set(row));
    chunk.pages.retain(|page| mask.any_in(page.rows.start as usize..page.rows.end as usize));
    let test = match chunk.column.number() {
        Some(_) => Test::Keys(KeySet::new(vec![(1, 70)])),
        None if chunk.column.is_bytes() => {
            Test::Bytes(vec![ByteRange { start: b"a".into(), end: None }])
        }
        None => Test::Always(true),
    };
    let leaf = ColumnTest { column: 0, null_passes: true, test: Some(Arc::new(test)), codes: None };
    let (rows, list) = (positions(&mask), chunk.column.list);
    let slice = Slice { first_row: 0, mask, chunks: vec![chunk] };
    let filtered = match list {
        None => decoder.filter(vec![(slice.clone(), Program::Column(leaf))]).await.is_ok(),
        Some(_) => true,
    };
    let mut reader = decoder.select(vec![slice]).await.ok()?.remove(0).remove(0);
    let (mut batches, mut all_levels) = (Vec::new(), Vec::new());
    for (batch, &form) in rows.chunks(100).zip(FORMS[..2].iter().cycle()) {
        let (values, count) = match list {
            None => (reader.read_as(batch, form).ok()?, batch.len()),
            Some(leaf) => {
                let Elements { levels, values } = reader.read_elements(batch).ok()?;
                assert_eq!(levels.entries(Nesting::default()).count(), batch.len());
                let outer = Nesting { depth: leaf.depth - 1, element_level: leaf.depth - 1 };
                let count = *levels.offsets(outer, leaf).ok()?.last().unwrap() as usize;
                all_levels.push(levels);
                (values, count)
            }
        };
        assert_eq!(values.len(), count);
        values.to_data().validate_full().unwrap();
        batches.push(values);
    }
    filtered.then(|| (concat_plain(&batches).unwrap(), all_levels))
}
