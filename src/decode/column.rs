//! What the CPU and GPU decoders need to know about a column.

use arrow::datatypes::{DataType, TimeUnit};
use parquet::basic::Type;
use parquet::schema::types::ColumnDescriptor;

use super::{Encoding, Form, Nesting};

/// How one `PLAIN` value is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Physical {
    /// One bit.
    Boolean,
    /// `INT32` or `INT64`, of this many bytes.
    Integer(usize),
    /// `FLOAT`, `DOUBLE` or `INT96`, of this many bytes.
    Opaque(usize),
    /// `FIXED_LEN_BYTE_ARRAY` of this many bytes, at least one.
    FixedBytes(usize),
    /// A 4-byte length, then that many bytes.
    ByteArray,
}

impl Physical {
    /// Bytes a value, if they all have the same whole number.
    pub fn width(self) -> Option<usize> {
        match self {
            Self::Integer(width) | Self::Opaque(width) | Self::FixedBytes(width) => Some(width),
            Self::Boolean | Self::ByteArray => None,
        }
    }

    /// Whether the format defines `encoding` for this type.
    pub fn allows(self, encoding: Encoding) -> bool {
        match encoding {
            Encoding::Plain => true,
            Encoding::Dictionary => self != Self::Boolean,
            Encoding::Rle => self == Self::Boolean,
            Encoding::DeltaBinaryPacked => matches!(self, Self::Integer(_)),
            Encoding::DeltaLengthByteArray => self == Self::ByteArray,
            Encoding::DeltaByteArray => matches!(self, Self::ByteArray | Self::FixedBytes(_)),
            Encoding::ByteStreamSplit => self.width().is_some(),
            Encoding::Alp | Encoding::Other => false,
        }
    }
}

/// How the bits of a number are ordered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    /// Two's complement.
    Signed,
    /// Unsigned.
    Unsigned,
    /// IEEE 754, ordered by [`float_key`](super::float_key).
    Float,
}

/// How a stored value becomes an Arrow value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conversion {
    /// A bit stays a bit.
    Bits,
    /// A little-endian number of 4 or 8 bytes is cut or extended to `width` bytes (1 to 32).
    Little {
        /// Bytes of the Arrow value.
        width: usize,
        /// How the Arrow value is extended and ordered.
        number: Number,
    },
    /// Fixed-length bytes are copied.
    Copy,
    /// A big-endian decimal, of fixed or variable length, is sign-extended to `width` little-endian
    /// bytes. A stored value of no bytes is zero; one longer than `width` is
    /// [`BAD_DECIMAL`](super::Fault::BAD_DECIMAL) unless the excess is only sign extension.
    BigEndian {
        /// Bytes of the Arrow value: 4, 8, 16 or 32.
        width: usize,
    },
    /// Bytes become an Arrow view.
    Views {
        /// Whether each value returned must be checked as UTF-8.
        utf8: bool,
    },
    /// Nanoseconds of the day (`i64`) and a Julian day (`i32`) become an `i64` since 1970, as
    /// [`Conversion::int96`] defines.
    Int96 {
        /// Nanoseconds in the Arrow value's unit.
        nanos_per_unit: i64,
    },
    /// Only the levels are read: a boolean, never null, that is true where the definition level
    /// reaches this. It tells which rows of an enclosing struct are not null.
    Presence(u8),
}

impl Conversion {
    /// The value of an INT96 timestamp, if it fits.
    #[inline]
    pub fn int96(stored: &[u8; 12], nanos_per_unit: i64) -> Option<i64> {
        const JULIAN_DAY_OF_1970: i128 = 2_440_588;
        const NANOS_PER_DAY: i64 = 86_400_000_000_000;
        let mut nanos = i64::from_le_bytes(*stored.first_chunk()?);
        let mut day = i32::from_le_bytes(*stored.last_chunk()?);
        // After the year 287,564, Spark's count of Julian microseconds wraps. It then writes a
        // negative time on a day that it cannot otherwise reach, so 2^64 of them are added back.
        if nanos < 0 && (-106_751_991..=-104_311_404).contains(&day) {
            (day, nanos) = (day + 213_503_981, nanos + 115_309_551_616_000);
        }
        let days = i128::from(day) - JULIAN_DAY_OF_1970;
        let whole_days = days * i128::from(NANOS_PER_DAY / nanos_per_unit);
        i64::try_from(whole_days + i128::from(nanos / nanos_per_unit)).ok()
    }
}

/// A leaf column that the CPU and GPU decoders can read.
#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    /// How its values are stored.
    pub physical: Physical,
    /// The definition level of a value that is not null.
    pub max_level: u8,
    /// How a value is converted.
    pub conversion: Conversion,
    /// The Arrow type of a value.
    pub data_type: DataType,
    /// Set if it is in a list, or in several. Such a column can only be selected.
    pub list: Option<Nesting>,
    /// The form that its values may be returned in.
    pub form: Form,
}

impl Column {
    /// Describes `leaf` read as `data_type`, unless that takes arrow-rs.
    pub fn new(leaf: &ColumnDescriptor, data_type: &DataType) -> Option<Self> {
        use DataType::*;
        let physical = match leaf.physical_type() {
            Type::BOOLEAN => Physical::Boolean,
            Type::INT32 => Physical::Integer(4),
            Type::INT64 => Physical::Integer(8),
            Type::FLOAT => Physical::Opaque(4),
            Type::DOUBLE => Physical::Opaque(8),
            Type::INT96 => Physical::Opaque(12),
            Type::BYTE_ARRAY => Physical::ByteArray,
            Type::FIXED_LEN_BYTE_ARRAY => {
                Physical::FixedBytes(usize::try_from(leaf.type_length()).ok().filter(|&n| n > 0)?)
            }
        };
        let width = data_type.primitive_width().unwrap_or(0);
        let little = |number| Conversion::Little { width, number };
        let conversion = match (physical, data_type) {
            (Physical::Boolean, Boolean) => Conversion::Bits,
            (Physical::Integer(4), UInt8 | UInt16 | UInt32) | (Physical::Integer(8), UInt64) => {
                little(Number::Unsigned)
            }
            (Physical::Integer(4), Int8 | Int16 | Int32 | Date32 | Time32(_))
            | (Physical::Integer(8), Int64 | Date64 | Time64(_) | Timestamp(..) | Duration(_)) => {
                little(Number::Signed)
            }
            (Physical::Integer(stored), _) if data_type.is_decimal() && width >= stored => {
                little(Number::Signed)
            }
            (Physical::Opaque(4), Float32) | (Physical::Opaque(8), Float64) => {
                little(Number::Float)
            }
            (Physical::Opaque(12), Timestamp(unit, _)) => Conversion::Int96 {
                nanos_per_unit: match unit {
                    TimeUnit::Second => 1_000_000_000,
                    TimeUnit::Millisecond => 1_000_000,
                    TimeUnit::Microsecond => 1_000,
                    TimeUnit::Nanosecond => 1,
                },
            },
            (Physical::FixedBytes(_) | Physical::ByteArray, _) if data_type.is_decimal() => {
                Conversion::BigEndian { width }
            }
            (Physical::FixedBytes(2), Float16) => Conversion::Copy,
            (Physical::FixedBytes(stored), FixedSizeBinary(len)) if stored == *len as usize => {
                Conversion::Copy
            }
            (Physical::ByteArray, Utf8 | LargeUtf8 | Utf8View) => Conversion::Views { utf8: true },
            (Physical::ByteArray, Binary | LargeBinary | BinaryView) => {
                Conversion::Views { utf8: false }
            }
            _ => return None,
        };
        Some(Self {
            physical,
            max_level: u8::try_from(leaf.max_def_level()).ok()?,
            conversion,
            data_type: data_type.clone(),
            list: None,
            form: Form::Declared,
        })
    }

    /// The same as [`new`](Self::new) or, for a type that no decoder converts to, the column of
    /// one that can be cast to it.
    pub fn nearest(leaf: &ColumnDescriptor, data_type: &DataType) -> Option<Self> {
        use DataType::*;
        let nearest = match (data_type, leaf.physical_type()) {
            _ if let Some(column) = Self::new(leaf, data_type) => return Some(column),
            (Date64, Type::INT32) => Date32,
            (&(Decimal32(precision, scale) | Decimal64(precision, scale)), _) => {
                Decimal128(precision, scale)
            }
            (Null, Type::BOOLEAN) => Boolean,
            (Null, Type::INT32) => Int32,
            (Null, Type::INT64) => Int64,
            (Null, Type::BYTE_ARRAY) => BinaryView,
            _ => return None,
        };
        Self::new(leaf, &nearest)
    }

    /// The column that tells where this one's definition level reaches `level`.
    pub fn presence(&self, level: u8) -> Self {
        Self {
            conversion: Conversion::Presence(level),
            data_type: DataType::Boolean,
            form: Form::Declared,
            ..self.clone()
        }
    }

    /// The column of a `Decimal128`'s unscaled values as `Int64`, if they are stored in so few bytes.
    pub fn narrowed(&self) -> Option<Self> {
        let conversion = match (&self.data_type, self.conversion, self.physical.width()?) {
            (DataType::Decimal128(..), Conversion::Little { number, .. }, _) => {
                Conversion::Little { width: 8, number }
            }
            (DataType::Decimal128(..), _, ..=8) => Conversion::BigEndian { width: 8 },
            _ => return None,
        };
        Some(Self { conversion, data_type: DataType::Int64, ..self.clone() })
    }

    /// Bytes of one Arrow value: 16 for a view, and 0 for a bit.
    pub fn width(&self) -> usize {
        match self.conversion {
            Conversion::Bits | Conversion::Presence(_) => 0,
            Conversion::Little { width, .. } | Conversion::BigEndian { width } => width,
            Conversion::Copy => self.physical.width().unwrap_or(0),
            Conversion::Views { .. } => 16,
            Conversion::Int96 { .. } => 8,
        }
    }

    /// How the Arrow value maps to a key of a [`KeySet`](super::KeySet), if it has one.
    /// A boolean's key is 0 or 1.
    pub fn number(&self) -> Option<Number> {
        match self.conversion {
            _ if self.width() > 16 || self.list.is_some() => None,
            Conversion::Bits => Some(Number::Unsigned),
            Conversion::Little { number, .. } => Some(number),
            Conversion::BigEndian { .. } | Conversion::Int96 { .. } => Some(Number::Signed),
            Conversion::Copy | Conversion::Views { .. } | Conversion::Presence(_) => None,
        }
    }

    /// Whether values are strings or binary of any length.
    pub fn is_bytes(&self) -> bool {
        matches!(self.conversion, Conversion::Views { .. }) && self.list.is_none()
    }
}
