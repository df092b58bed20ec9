//! Page headers.

use super::Fault;
use super::thrift::{BINARY, Compact, DAMAGED, FALSE, I32, I64, LIST, STRUCT, TRUE};

/// The most values a page may hold, nulls included.
const MAX_PAGE_VALUES: u32 = 1 << 29;

/// The most bytes that a value of fixed length may have.
pub(super) const MAX_WIDTH: i32 = 16 << 20;

/// The longest path from a schema's root to a leaf.
const MAX_SCHEMA_DEPTH: usize = 128;

pub(super) const TOO_WIDE: Fault = Fault("fixed-length values claim more than 16 MiB each");
const BAD_SCHEMA: Fault = Fault("the schema lacks fields, or is more than 128 levels deep");

/// How a page's values or levels are laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// `PLAIN`.
    Plain,
    /// `RLE_DICTIONARY`, or `PLAIN_DICTIONARY` on a data page.
    Dictionary,
    /// `RLE`, for levels and booleans.
    Rle,
    /// `DELTA_BINARY_PACKED`.
    DeltaBinaryPacked,
    /// `DELTA_LENGTH_BYTE_ARRAY`.
    DeltaLengthByteArray,
    /// `DELTA_BYTE_ARRAY`.
    DeltaByteArray,
    /// `BYTE_STREAM_SPLIT`.
    ByteStreamSplit,
    /// `ALP`, which only arrow-rs reads.
    Alp,
    /// One that nobody reads.
    Other,
}

impl Encoding {
    fn from_thrift(code: u32) -> Self {
        match code {
            0 => Self::Plain,
            2 | 8 => Self::Dictionary,
            3 => Self::Rle,
            5 => Self::DeltaBinaryPacked,
            6 => Self::DeltaLengthByteArray,
            7 => Self::DeltaByteArray,
            9 => Self::ByteStreamSplit,
            10 => Self::Alp,
            _ => Self::Other,
        }
    }
}

/// What a page holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageKind {
    /// `PLAIN` values, with no levels.
    Dictionary,
    /// Repetition levels, definition levels and values, compressed together. Each kind of level
    /// is present only if its maximum is above zero, behind a 4-byte length.
    V1 {
        /// Whether the repetition levels are `RLE`, not the deprecated `BIT_PACKED`.
        rle_repetition: bool,
        /// The same of the definition levels.
        rle_definition: bool,
    },
    /// Uncompressed repetition and definition levels, then the values.
    V2 {
        /// Rows that start in the page.
        rows: u32,
        /// Null values, by the writer's word. Our decoders count them from the levels.
        nulls: u32,
        /// Bytes of repetition levels. They can be present at a maximum level of zero.
        repetition_len: u32,
        /// Bytes of definition levels, likewise.
        definition_len: u32,
        /// Whether the writer says that the values are compressed.
        compressed: bool,
    },
    /// A page that readers skip.
    Other,
}

/// A parsed page header. Every size is below 2 GiB.
#[derive(Clone, Copy, Debug)]
pub struct PageHeader {
    /// What the page holds.
    pub kind: PageKind,
    /// The values' encoding.
    pub encoding: Encoding,
    /// Values, nulls included.
    pub values: u32,
    /// Bytes of the header itself.
    pub len: u32,
    /// Bytes of the body as stored.
    pub stored_len: u32,
    /// Bytes of the body once decompressed, levels included.
    pub plain_len: u32,
    /// CRC-32 of the stored body.
    pub crc: Option<u32>,
}

impl PageHeader {
    /// Parses the header that `bytes` start with. [`Fault::TRUNCATED`] asks for more bytes.
    pub fn parse(bytes: &[u8]) -> Result<Self, Fault> {
        let mut input = Compact(bytes);
        let mut top = Fields::default();
        let mut nested = [None; 9];
        input.read_struct(&mut |input, id, kind| match (id, kind) {
            (5 | 7 | 8, STRUCT) => {
                let fields = nested[id as usize].insert(Fields::default());
                input.read_struct(&mut |input, id, kind| fields.read(input, id, kind, 1))
            }
            _ => top.read(input, id, kind, 0),
        })?;

        let part = |id: usize| nested[id].ok_or(DAMAGED);
        let (kind, values, encoding) = match top.size(1)? {
            0 => {
                let v1 = part(5)?;
                let is_rle = |id| v1.size(id) == Ok(3);
                let kind = PageKind::V1 { rle_repetition: is_rle(4), rle_definition: is_rle(3) };
                (kind, v1.size(1)?, Encoding::from_thrift(v1.size(2)?))
            }
            2 => {
                let dictionary = part(7)?;
                let encoding = match Encoding::from_thrift(dictionary.size(2)?) {
                    Encoding::Plain | Encoding::Dictionary => Encoding::Plain,
                    _ => Encoding::Other,
                };
                (PageKind::Dictionary, dictionary.size(1)?, encoding)
            }
            3 => {
                let v2 = part(8)?;
                let kind = PageKind::V2 {
                    rows: v2.size(3)?,
                    nulls: v2.size(2).unwrap_or(0),
                    repetition_len: v2.size(6)?,
                    definition_len: v2.size(5)?,
                    compressed: v2.0[7] != Some(0),
                };
                (kind, v2.size(1)?, Encoding::from_thrift(v2.size(4)?))
            }
            _ => (PageKind::Other, 0, Encoding::Other),
        };
        if values > MAX_PAGE_VALUES {
            return Err(Fault("page claims more than 2^29 values"));
        }
        let header = Self {
            kind,
            encoding,
            values,
            len: i32::try_from(bytes.len() - input.0.len()).map_err(|_| DAMAGED)? as u32,
            plain_len: top.size(2)?,
            stored_len: top.size(3)?,
            crc: top.0[4].map(|crc| crc as u32),
        };
        if header.levels_len() > header.stored_len.min(header.plain_len) as usize {
            return Err(Fault("levels are longer than their page"));
        }
        Ok(header)
    }

    /// Bytes of a V2 page's levels; zero for other pages.
    pub fn levels_len(&self) -> usize {
        match self.kind {
            PageKind::V2 { repetition_len, definition_len, .. } => {
                repetition_len as usize + definition_len as usize
            }
            _ => 0,
        }
    }

    /// Bytes from this header to the next.
    pub fn page_len(&self) -> usize {
        self.len as usize + self.stored_len as usize
    }

    /// Whether this is a V1 or V2 data page.
    pub fn is_data(&self) -> bool {
        matches!(self.kind, PageKind::V1 { .. } | PageKind::V2 { .. })
    }
}

/// Refuses a plaintext footer whose schema would make arrow-rs abort the process: it recurses
/// into groups, and allocates for the children and the widths that elements claim.
pub fn check_schema(footer: &[u8]) -> Result<(), Fault> {
    const SCHEMA: i64 = 2;
    const TYPE_LENGTH: usize = 2;
    const CHILDREN: usize = 5;
    /// Ends the walk, since the rest of a footer can be long.
    const SOUND: Fault = Fault("");
    let walk = Compact(footer).read_struct(&mut |input, id, kind| {
        if (id, kind) != (SCHEMA, LIST) {
            return input.skip(kind, 0);
        }
        let (count, _) = input.list_header()?;
        // For each group around the next element, the children still to come.
        let mut open: Vec<u32> = Vec::new();
        for later in (0..count.min(footer.len() as u64)).rev() {
            let mut element = Fields::default();
            input.read_struct(&mut |input, id, kind| element.read(input, id, kind, 1))?;
            while open.pop_if(|left| *left == 0).is_some() {}
            if let Some(left) = open.last_mut() {
                *left -= 1;
            }
            open.push(element.0[CHILDREN].unwrap_or(0) as u32);
            if open.len() > MAX_SCHEMA_DEPTH || u64::from(open[open.len() - 1]) > later {
                return Err(BAD_SCHEMA);
            }
            if element.0[TYPE_LENGTH] > Some(MAX_WIDTH) {
                return Err(TOO_WIDE);
            }
        }
        Err(SOUND)
    });
    match walk {
        Ok(()) | Err(SOUND) => Ok(()),
        Err(fault @ (BAD_SCHEMA | TOO_WIDE)) => Err(fault),
        Err(_) => Err(Fault("it is damaged")),
    }
}

/// The statistics that some writers put in a data page's header.
#[derive(Debug, Default)]
pub struct HeaderStatistics<'a> {
    /// The lower bound, as a `PLAIN` value with no length.
    pub min: Option<&'a [u8]>,
    /// The upper bound.
    pub max: Option<&'a [u8]>,
    /// How many values are null.
    pub nulls: Option<i64>,
}

impl<'a> HeaderStatistics<'a> {
    /// Those of the header that `bytes` start with. The deprecated bounds are left out.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Fault> {
        let mut found = Self::default();
        Compact(bytes).read_struct(&mut |input, outer, kind| {
            if !matches!((outer, kind), (5 | 8, STRUCT)) {
                return input.skip(kind, 0);
            }
            // In both page versions the field has the id of the struct that holds it.
            input.read_struct(&mut |input, inner, kind| {
                if (inner, kind) != (outer, STRUCT) {
                    return input.skip(kind, 1);
                }
                input.read_struct(&mut |input, id, kind| {
                    match (id, kind) {
                        (3, I64) => found.nulls = Some(input.signed()?),
                        (5, BINARY) => found.max = Some(input.binary()?),
                        (6, BINARY) => found.min = Some(input.binary()?),
                        _ => input.skip(kind, 2)?,
                    }
                    Ok(())
                })
            })
        })?;
        Ok(found)
    }
}

/// The 32-bit and boolean fields of one struct, by field id.
#[derive(Clone, Copy, Default)]
struct Fields([Option<i32>; 9]);

impl Fields {
    fn read(&mut self, input: &mut Compact, id: i64, kind: u8, depth: u32) -> Result<(), Fault> {
        let value = match kind {
            TRUE => 1,
            FALSE => 0,
            I32 => input.int()?,
            _ => return input.skip(kind, depth),
        };
        if let Some(field) = usize::try_from(id).ok().and_then(|id| self.0.get_mut(id)) {
            *field = Some(value);
        }
        Ok(())
    }

    fn size(&self, id: usize) -> Result<u32, Fault> {
        (self.0[id].and_then(|value| u32::try_from(value).ok())).ok_or(DAMAGED)
    }
}
