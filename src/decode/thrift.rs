//! Thrift's compact protocol, as far as page headers and footers use it.

use super::Fault;

pub const DAMAGED: Fault = Fault("page header is damaged");

// The kinds of value. A boolean field has its value in its kind.
pub const TRUE: u8 = 1;
pub const FALSE: u8 = 2;
const BYTE: u8 = 3;
const I16: u8 = 4;
pub const I32: u8 = 5;
pub const I64: u8 = 6;
const DOUBLE: u8 = 7;
pub const BINARY: u8 = 8;
pub const LIST: u8 = 9;
const SET: u8 = 10;
const MAP: u8 = 11;
pub const STRUCT: u8 = 12;
const UUID: u8 = 13;

const MAX_DEPTH: u32 = 16;

/// A cursor over bytes and ULEB128 varints, which Parquet's encodings share with Thrift.
pub struct Compact<'a>(pub &'a [u8]);

impl<'a> Compact<'a> {
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Fault> {
        self.0.split_off(..len).ok_or(Fault::TRUNCATED)
    }

    #[inline(always)]
    pub fn byte(&mut self) -> Result<u8, Fault> {
        self.0.split_off_first().copied().ok_or(Fault::TRUNCATED)
    }

    #[inline(always)]
    pub fn varint(&mut self) -> Result<u64, Fault> {
        let first = self.byte()?;
        if first < 0x80 {
            return Ok(first.into());
        }
        let mut value = u64::from(first & 0x7f);
        for shift in (1..10).map(|index| 7 * index) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(Fault("varint is longer than 64 bits"))
    }

    #[inline(always)]
    pub fn signed(&mut self) -> Result<i64, Fault> {
        let zigzag = self.varint()?;
        Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// Calls `field` with the id and the kind of each field of a struct. It must read or skip the value.
    #[inline]
    pub fn read_struct(
        &mut self,
        field: &mut impl FnMut(&mut Self, i64, u8) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut id = 0;
        while let Some((id, kind)) = self.field(&mut id)? {
            field(self, id, kind)?;
        }
        Ok(())
    }

    /// The id and the kind of a struct's next field, or `None` at its end. `id` starts at zero.
    #[inline(always)]
    pub fn field(&mut self, id: &mut i64) -> Result<Option<(i64, u8)>, Fault> {
        let byte = self.byte()?;
        *id = match byte >> 4 {
            _ if byte == 0 => return Ok(None),
            0 => self.signed()?,
            delta => id.wrapping_add(delta.into()),
        };
        Ok(Some((*id, byte & 0xf)))
    }

    #[inline(always)]
    pub fn int(&mut self) -> Result<i32, Fault> {
        self.signed()?.try_into().map_err(|_| DAMAGED)
    }

    /// Skips a field's value.
    #[inline(always)]
    pub fn skip(&mut self, kind: u8, depth: u32) -> Result<(), Fault> {
        match kind {
            TRUE | FALSE => Ok(()),
            I16 | I32 | I64 => self.varint().map(drop),
            BINARY => self.binary().map(drop),
            _ => {
                // On a copy, so that the caller's cursor can stay in registers.
                let mut copy = Compact(self.0);
                copy.skip_other(kind, depth)?;
                self.0 = copy.0;
                Ok(())
            }
        }
    }

    fn skip_other(&mut self, kind: u8, depth: u32) -> Result<(), Fault> {
        let len = match kind {
            _ if depth > MAX_DEPTH => return Err(DAMAGED),
            BYTE => 1,
            DOUBLE => 8,
            UUID => 16,
            LIST | SET => {
                let (count, kind) = self.list_header()?;
                return (0..count).try_for_each(|_| self.skip_element(kind, depth));
            }
            MAP => {
                let count = self.varint()?;
                let kinds = if count == 0 { 0 } else { self.byte()? };
                return (0..count).try_for_each(|_| {
                    self.skip_element(kinds >> 4, depth)?;
                    self.skip_element(kinds & 0xf, depth)
                });
            }
            STRUCT => {
                return self.read_struct(&mut |input, _, kind| input.skip(kind, depth + 1));
            }
            _ => return Err(DAMAGED),
        };
        self.take(len).map(drop)
    }

    #[inline(always)]
    pub fn binary(&mut self) -> Result<&'a [u8], Fault> {
        let len = self.varint()?;
        self.take(len as usize)
    }

    /// How many elements a list has, and of what kind.
    #[inline(always)]
    pub fn list_header(&mut self) -> Result<(u64, u8), Fault> {
        let byte = self.byte()?;
        let count = match byte >> 4 {
            15 => self.varint()?,
            count => count.into(),
        };
        Ok((count, byte & 0xf))
    }

    /// Unlike a boolean field, a boolean element takes a byte.
    #[inline(always)]
    fn skip_element(&mut self, kind: u8, depth: u32) -> Result<(), Fault> {
        let kind = if matches!(kind, TRUE | FALSE) { BYTE } else { kind };
        self.skip(kind, depth + 1)
    }
}
