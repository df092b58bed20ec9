//! Hand-made Parquet files, for what arrow-rs will not write. Numbers before `=>` are the field
//! ids of `parquet.thrift`.

use std::io::Write;

use parquet::bloom_filter::Sbbf;

use super::thrift::{Struct, Value, fields, list, varint, zigzag};

pub const BOOLEAN: i32 = 0;
pub const INT32: i32 = 1;
pub const INT96: i32 = 3;
pub const DOUBLE: i32 = 5;
pub const BYTE_ARRAY: i32 = 6;
pub const FIXED_BYTES: i32 = 7;

pub const PLAIN: i32 = 0;
pub const RLE: i32 = 3;
pub const DELTA: i32 = 5;
pub const DELTA_LENGTH: i32 = 6;
pub const DELTA_BYTES: i32 = 7;
pub const CODES: i32 = 8;
pub const STREAM_SPLIT: i32 = 9;

pub const UNCOMPRESSED: i32 = 0;
pub const SNAPPY: i32 = 1;
pub const GZIP: i32 = 2;
pub const BROTLI: i32 = 4;
pub const LZ4: i32 = 5;
pub const ZSTD: i32 = 6;
pub const LZ4_RAW: i32 = 7;
pub const CODECS: [i32; 7] = [UNCOMPRESSED, SNAPPY, GZIP, BROTLI, LZ4, ZSTD, LZ4_RAW];

pub fn compress(codec: i32, plain: &[u8]) -> Vec<u8> {
    match codec {
        SNAPPY => snap::raw::Encoder::new().compress_vec(plain).unwrap(),
        GZIP => {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            encoder.write_all(plain).unwrap();
            encoder.finish().unwrap()
        }
        BROTLI => {
            let mut encoder = brotli::CompressorWriter::new(Vec::new(), 4096, 1, 18);
            encoder.write_all(plain).unwrap();
            encoder.into_inner()
        }
        LZ4 | LZ4_RAW => lz4_flex::block::compress(plain),
        ZSTD => zstd::bulk::compress(plain, 1).unwrap(),
        _ => plain.to_vec(),
    }
}

pub fn ints(values: impl IntoIterator<Item = i32>) -> Vec<u8> {
    values.into_iter().flat_map(i32::to_le_bytes).collect()
}

/// `bytes` behind their 4-byte length.
pub fn prefixed(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&(bytes.as_ref().len() as u32).to_le_bytes(), bytes.as_ref()].concat()
}

pub fn strings(values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    values.into_iter().flat_map(prefixed).collect()
}

fn bits(width: usize, values: &[u64], padded_len: usize) -> Vec<u8> {
    let mut bytes = vec![0; padded_len * width / 8];
    for bit in 0..values.len() * width {
        bytes[bit / 8] |= ((values[bit / width] >> (bit % width) & 1) as u8) << (bit % 8);
    }
    bytes
}

/// One bit-packed run.
pub fn packed(width: usize, values: impl IntoIterator<Item = u64>) -> Vec<u8> {
    let values = Vec::from_iter(values);
    let groups = values.len().div_ceil(8);
    [varint(groups as u64 * 2 + 1), bits(width, &values, groups * 8)].concat()
}

/// One run of a repeated value.
pub fn repeated(width: usize, count: u64, value: u32) -> Vec<u8> {
    [&varint(count * 2), &value.to_le_bytes()[..width.div_ceil(8)]].concat()
}

/// `DELTA_BINARY_PACKED`, with deltas that do not wrap and nonsense for unused widths.
pub fn deltas(values: &[i64], block: usize, miniblock: usize) -> Vec<u8> {
    let header = [block, block / miniblock, values.len()].map(|number| varint(number as u64));
    let mut bytes = [header.concat(), zigzag(values[0])].concat();
    for deltas in Vec::from_iter(values.windows(2).map(|pair| pair[1] - pair[0])).chunks(block) {
        let least = *deltas.iter().min().unwrap();
        let above = Vec::from_iter(deltas.iter().map(|delta| (delta - least) as u64));
        let (mut widths, mut bodies) = (vec![0xee; block / miniblock], Vec::new());
        for (width, values) in widths.iter_mut().zip(above.chunks(miniblock)) {
            *width = 64 - values.iter().max().unwrap().leading_zeros() as u8;
            bodies.extend(bits(*width as usize, values, miniblock));
        }
        bytes.extend([zigzag(least), widths, bodies].concat());
    }
    bytes
}

#[derive(Clone)]
pub struct Page {
    header: Struct,
    /// The levels of a V2 page.
    levels: Vec<u8>,
    payload: Vec<u8>,
    /// What to store, if not the payload under the chunk's codec.
    stored: Option<Vec<u8>>,
    /// `None` for a dictionary.
    values: Option<i32>,
}

impl Page {
    pub fn dictionary(entries: i32, payload: Vec<u8>) -> Self {
        let header = fields![1 => 2, 7 => fields![1 => entries, 2 => PLAIN]];
        Self { header, levels: Vec::new(), payload, stored: None, values: None }
    }

    /// `payload` starts with the levels, if the column has any.
    pub fn v1(values: i32, encoding: i32, payload: Vec<u8>) -> Self {
        let header = fields![1 => 0, 5 => fields![1 => values, 2 => encoding, 3 => RLE, 4 => RLE]];
        Self { header, levels: Vec::new(), payload, stored: None, values: Some(values) }
    }

    /// Its header counts no nulls.
    pub fn v2(values: i32, encoding: i32, levels: Vec<u8>, payload: Vec<u8>) -> Self {
        let len = levels.len() as i32;
        let own = fields![1 => values, 2 => 0, 3 => values, 4 => encoding, 5 => len, 6 => 0];
        let header = fields![1 => 3, 8 => own];
        Self { header, levels, payload, stored: None, values: Some(values) }
    }

    pub fn plain(values: std::ops::Range<i32>) -> Self {
        Self::v1(values.len() as i32, PLAIN, ints(values))
    }

    /// Codes of a required column.
    pub fn codes(values: i32, width: u8, runs: Vec<u8>) -> Self {
        Self::v1(values, CODES, [vec![width], runs].concat())
    }

    pub fn header(self, fields: Struct) -> Self {
        Self { header: self.header.merge(&fields), ..self }
    }

    pub fn stored(self, stored: Vec<u8>) -> Self {
        Self { stored: Some(stored), ..self }
    }

    pub fn bytes(&self, codec: i32) -> Vec<u8> {
        let stored = self.stored.clone().unwrap_or_else(|| compress(codec, &self.payload));
        let [plain_len, stored_len] =
            [&self.payload, &stored].map(|payload| (self.levels.len() + payload.len()) as i32);
        let header = fields![2 => plain_len, 3 => stored_len].merge(&self.header);
        [header.bytes(), self.levels.clone(), stored].concat()
    }
}

/// One row group of a column `id`, which numbers the rows, and a column `x`. Each [`Struct`]
/// overrides the fields that would be written.
#[derive(Clone, Default)]
pub struct File {
    pub physical: i32,
    pub pages: Vec<Page>,
    pub codec: i32,
    /// The rows, if not as many as the values.
    pub rows: Option<i32>,
    /// The `SchemaElement` of `x`, which is required by default.
    pub element: Struct,
    /// Its `ColumnMetaData`.
    pub chunk: Struct,
    pub row_group: Struct,
    pub footer: Struct,
    /// With this `ColumnIndex` comes an offset index.
    pub column_index: Option<Struct>,
    /// What that adds to each page's size.
    pub size_error: i32,
    pub bloom: Option<Sbbf>,
    /// Whether to leave out `column_orders`, as old writers do.
    pub unordered: bool,
}

impl File {
    pub fn new(physical: i32, pages: impl Into<Vec<Page>>) -> Self {
        Self { physical, pages: pages.into(), ..Self::default() }
    }

    pub fn codec(self, codec: i32) -> Self {
        Self { codec, ..self }
    }

    pub fn element(self, fields: Struct) -> Self {
        Self { element: self.element.merge(&fields), ..self }
    }

    pub fn optional(self) -> Self {
        self.element(fields![3 => 1])
    }

    /// Makes `x` a list of required values.
    pub fn list(self, rows: i32) -> Self {
        Self { rows: Some(rows), ..self.element(fields![3 => 2]) }
    }

    pub fn utf8(self) -> Self {
        self.element(fields![6 => 0])
    }

    pub fn chunk(self, fields: Struct) -> Self {
        Self { chunk: self.chunk.merge(&fields), ..self }
    }

    pub fn statistics(self, fields: Struct) -> Self {
        self.chunk(fields![12 => fields])
    }

    pub fn footer(self, fields: Struct) -> Self {
        Self { footer: self.footer.merge(&fields), ..self }
    }

    /// The pages of `x` start at byte 4.
    pub fn bytes(&self) -> Vec<u8> {
        let mut file = b"PAR1".to_vec();
        let mut append = |bytes: Vec<u8>| {
            file.extend(&bytes);
            ((file.len() - bytes.len()) as i64, bytes.len() as i32)
        };
        let (mut values, mut len, mut locations, mut x) = (0, 0, Vec::new(), fields![]);
        for page in &self.pages {
            let (offset, page_len) = append(page.bytes(self.codec));
            len += i64::from(page_len);
            let Some(count) = page.values else {
                x = x.with(11, offset);
                continue;
            };
            if locations.is_empty() {
                x = x.with(9, offset);
            }
            locations.push(
                fields![1 => offset, 2 => page_len + self.size_error, 3 => i64::from(values)],
            );
            values += count;
        }
        let rows = self.rows.unwrap_or(values);
        let (id_offset, id_len) = append(Page::plain(0..rows).bytes(UNCOMPRESSED));
        let chunk = |name, physical: i32, codec: i32, values: i32, len: i64| {
            let names = fields![1 => physical, 2 => list([PLAIN]), 3 => list([name]), 4 => codec];
            names.merge(&fields![5 => i64::from(values), 6 => len, 7 => len, 9 => 0i64])
        };
        let id = chunk("id", INT32, UNCOMPRESSED, rows, id_len.into()).with(9, id_offset);
        x = chunk("x", self.physical, self.codec, values, len).merge(&x);
        if let Some(bloom) = &self.bloom {
            let mut bytes = Vec::new();
            bloom.write(&mut bytes).unwrap();
            let (offset, len) = append(bytes);
            x = x.with(14, offset).with(15, len);
        }
        let mut x = fields![2 => 0i64, 3 => x.merge(&self.chunk)];
        if let Some(index) = &self.column_index {
            let bounds = append(index.bytes());
            let offsets = append(fields![1 => list(locations)].bytes());
            x = x.merge(&fields![4 => offsets.0, 5 => offsets.1, 6 => bounds.0, 7 => bounds.1]);
        }
        let (rows, columns) = (i64::from(rows), list([fields![2 => 0i64, 3 => id], x]));
        let row_group = fields![1 => columns, 2 => len, 3 => rows].merge(&self.row_group);
        let schema = list([
            fields![4 => "schema", 5 => 2],
            fields![1 => INT32, 3 => 0, 4 => "id"],
            fields![1 => self.physical, 3 => 0, 4 => "x"].merge(&self.element),
        ]);
        let mut footer = fields![1 => 1, 2 => schema, 3 => rows, 4 => list([row_group])];
        if !self.unordered {
            footer = footer.with(7, orders(1));
        }
        let footer = footer.merge(&self.footer).bytes();
        file.extend([&footer[..], &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat());
        file
    }
}

/// The `column_orders` in which `x` has this member of the union.
pub fn orders(member: u8) -> Value {
    list([fields![1 => fields![]], fields![member => fields![]]])
}
