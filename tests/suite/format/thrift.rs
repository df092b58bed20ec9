//! Enough of Thrift's compact protocol to write any footer or page header, sound or not.

use std::collections::BTreeMap;

#[derive(Clone, Debug)]
pub enum Value {
    Bool(bool),
    I32(i32),
    I64(i64),
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Struct(Struct),
    /// A type's code, and bytes to write as they are.
    Raw(u8, Vec<u8>),
    /// A field that is not written.
    Absent,
}

/// Fields by id.
#[derive(Clone, Debug, Default)]
pub struct Struct(BTreeMap<u8, Value>);

/// A [`Struct`] of `id => value` pairs.
macro_rules! fields {
    ($($id:expr => $value:expr),* $(,)?) => {
        $crate::format::thrift::Struct::default()$(.with($id, $value))*
    };
}
pub(crate) use fields;

macro_rules! values_from {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
values_from!(bool => Bool, i32 => I32, i64 => I64, &str => Bytes, Vec<u8> => Bytes, Struct => Struct);

pub fn list(items: impl IntoIterator<Item = impl Into<Value>>) -> Value {
    Value::List(items.into_iter().map(Into::into).collect())
}

pub fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

pub fn zigzag(value: i64) -> Vec<u8> {
    varint((value << 1 ^ value >> 63) as u64)
}

impl Struct {
    pub fn with(mut self, id: u8, value: impl Into<Value>) -> Self {
        self.0.insert(id, value.into());
        self
    }

    /// Takes the fields of `other`, and merges the structs that both have.
    pub fn merge(mut self, other: &Self) -> Self {
        for (&id, value) in &other.0 {
            let merged = match (self.0.remove(&id), value) {
                (Some(Value::Struct(own)), Value::Struct(other)) => own.merge(other).into(),
                _ => value.clone(),
            };
            self.0.insert(id, merged);
        }
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let (mut bytes, mut last) = (Vec::new(), 0);
        for (&id, value) in self.0.iter().filter(|field| !matches!(field.1, Value::Absent)) {
            assert!(id - last < 16);
            bytes.push((id - last) << 4 | value.code());
            if !matches!(value, Value::Bool(_)) {
                bytes.extend(value.bytes());
            }
            last = id;
        }
        bytes.push(0);
        bytes
    }
}

impl Value {
    fn code(&self) -> u8 {
        match self {
            Self::Bool(value) => 2 - u8::from(*value),
            Self::I32(_) => 5,
            Self::I64(_) => 6,
            Self::Bytes(_) => 8,
            Self::List(_) => 9,
            Self::Struct(_) => 12,
            Self::Raw(code, _) => *code,
            Self::Absent => 0,
        }
    }

    fn bytes(&self) -> Vec<u8> {
        match self {
            Self::Bool(_) => vec![self.code()],
            Self::I32(value) => zigzag((*value).into()),
            Self::I64(value) => zigzag(*value),
            Self::Bytes(bytes) => [varint(bytes.len() as u64), bytes.clone()].concat(),
            Self::List(items) => {
                let mut bytes = vec![0xf0 | items.first().map_or(12, Self::code)];
                bytes.extend(varint(items.len() as u64));
                bytes.extend(items.iter().flat_map(Self::bytes));
                bytes
            }
            Self::Struct(fields) => fields.bytes(),
            Self::Raw(_, bytes) => bytes.clone(),
            Self::Absent => Vec::new(),
        }
    }
}
