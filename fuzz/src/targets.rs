//! What the parser targets do with their input. None may panic, hang or leave its buffers.
//!
//! The test suite includes this file too, so it finds the decoders as `super::decode`.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use bytes::Bytes;
use futures::executor::block_on;
use parquet::basic::{Repetition, Type as Physical};
use parquet::schema::types::{ColumnDescriptor, ColumnPath, Type};

use super::decode::cpu::CpuDecoder;
use super::decode::{
    ByteRange, Chunk, Codec, Column, ColumnTest, Compression, Decoder, Encoding, FileId, KeySet,
    Origin, Page, PageCount, PageHeader, PageKind, Program, RowMask, Slice, Test, snappy,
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

/// A type, the greatest definition level, a codec, the rows in two bytes, and a chunk's pages.
/// Its levels and values are filtered and selected, in full and in part.
pub fn chunk(input: &[u8]) -> bool {
    let [kind, level, codec, low, high, pages @ ..] = input else {
        return false;
    };
    let (physical, width, data_type) = &TYPES[usize::from(*kind) % TYPES.len()];
    let leaf = Type::primitive_type_builder("x", *physical).with_repetition(Repetition::OPTIONAL);
    let leaf = Arc::new(leaf.with_length(*width).build().unwrap());
    let leaf = Arc::new(ColumnDescriptor::new(leaf, (level % 4).into(), 0, ColumnPath::from("x")));
    let column = Arc::new(Column::new(&leaf, data_type).unwrap());
    let file = Arc::new(FileId { name: "input".into(), version: None });
    let origin = Origin { file, row_group: 0, leaf };
    let (codec, rows) =
        (CODECS[usize::from(*codec) % CODECS.len()], u16::from_le_bytes([*low, *high]));
    let bytes = Bytes::copy_from_slice(pages);
    let Ok(pages) =
        origin.parse_pages(Compression::Declared(codec), bytes, 0, 0..rows.into(), PageCount::Any)
    else {
        return false;
    };
    let (pages, mut dictionary): (Vec<_>, Vec<_>) =
        pages.into_iter().map(Arc::new).partition(|page| page.header.is_data());
    let dictionary = dictionary.pop();
    let chunk = Chunk { column, origin, dictionary, pages, reused: true, resident: None };
    let decode = |step| block_on(decode(chunk.clone(), rows.into(), step)).is_some();
    rows > 0 && chunk.is_covered() && [1, 37].map(decode) == [true; 2]
}

/// Filters and selects every `step`th row.
async fn decode(mut chunk: Chunk, rows: usize, step: usize) -> Option<()> {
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
    let positions = Vec::from_iter(mask.iter().map(|row| row as u32));
    let slice = Slice { first_row: 0, mask, chunks: vec![chunk] };
    let mut decoder = CpuDecoder::new(&Arc::default());
    let filtered = decoder.filter(vec![(slice.clone(), Program::Column(leaf))]).await;
    let mut reader = decoder.select(vec![slice]).await.ok()?.remove(0).remove(0);
    for batch in positions.chunks(100) {
        let values = reader.read(batch).ok()?;
        assert_eq!(values.len(), batch.len());
        values.to_data().validate_full().unwrap();
    }
    filtered.ok().map(drop)
}
