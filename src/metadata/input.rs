//! Which leaf columns an Arrow field is made of, and which decoder can read them.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use parquet::schema::types::SchemaDescriptor;

use super::access::{Access, ask_for_codes, narrowed};
use super::hollow::hollowed;
use super::tree::{Builder, Place, Tree, count_leaves};
use crate::decode::{Column, Form, Nesting};
use crate::variant::unshredded;

/// A column of a file, or a field within its structs.
#[derive(Debug)]
pub(crate) struct Input {
    /// The position of the column, then that of each struct field on the way.
    pub path: Vec<usize>,
    /// Its values, at the end of the `way`.
    pub field: FieldRef,
    /// The type of what is decoded, and the way from that to its values. Most inputs have none.
    pub decoded: DataType,
    pub way: Vec<Access>,
    /// Its leaves, in order. The row index has none.
    pub leaves: Vec<usize>,
    /// How the tuned decoders build it, if they can.
    pub tree: Option<Tree>,
    /// How a filter reads it, if it is one flat leaf. A dictionary type is read as its values.
    pub flat: Option<Arc<Column>>,
}

/// The position of each field's first leaf among those of all `fields`.
pub(crate) fn first_leaves(fields: &Fields) -> impl Iterator<Item = usize> + '_ {
    let counts = fields.iter().map(|field| count_leaves(field.data_type()));
    counts.scan(0, |next, count| Some(std::mem::replace(next, *next + count)))
}

/// The same for one of a file's top-level columns, without counting all those before it.
fn first_leaf_of_column(parquet: &SchemaDescriptor, column: usize) -> usize {
    let (mut low, mut high) = (0, parquet.num_columns());
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if parquet.get_column_root_idx(middle) < column {
            (middle + 1, high)
        } else {
            (low, middle)
        };
    }
    low
}

impl Input {
    /// The position of each row in its file.
    pub fn row_index(field: FieldRef) -> Self {
        let (decoded, way) = (field.data_type().clone(), Vec::new());
        Self {
            path: vec![usize::MAX],
            field,
            decoded,
            way,
            leaves: Vec::new(),
            tree: None,
            flat: None,
        }
    }

    /// The field at `path` in `schema`, the Arrow form of `parquet`. If it will be cast to
    /// `target`, only those fields of its structs are read that the cast keeps.
    pub fn new(
        schema: &Schema,
        parquet: &SchemaDescriptor,
        path: Vec<usize>,
        target: Option<&DataType>,
    ) -> Self {
        let (mut fields, mut first, mut level) = (schema.fields(), 0, 0);
        let mut field = &fields[path[0]];
        for (depth, &position) in path.iter().enumerate() {
            first += match depth {
                0 => first_leaf_of_column(parquet, position),
                _ => first_leaves(fields).nth(position).unwrap_or(0),
            };
            field = &fields[position];
            level += u8::from(field.is_nullable());
            if let DataType::Struct(children) = field.data_type() {
                fields = children;
            }
        }
        let mut builder = Builder { parquet, next: first, leaves: Vec::new() };
        let place = Place { nesting: Nesting::default(), level };
        let (data_type, mut tree) = builder.build(field.data_type(), target, place);
        let values = match &data_type {
            DataType::Dictionary(_, values) => values,
            other => other,
        };
        // Views are cast last, a batch at a time, so that no array of offsets overflows.
        let values = match values {
            DataType::Utf8 => &DataType::Utf8View,
            DataType::Binary => &DataType::BinaryView,
            other => other,
        };
        let flat = (!data_type.is_nested()).then(|| Column::new(&parquet.column(first), values));
        let flat = flat.flatten().map(Arc::new);
        if let (Some(Tree::Leaf(_, column, own_type)), Some(flat)) = (&mut tree, &flat)
            && column.form == Form::Declared
        {
            (*column, *own_type) = (Arc::clone(flat), flat.data_type.clone());
        }
        let field = Field::clone(field).with_data_type(data_type.clone()).with_nullable(level > 0);
        let field = unshredded(&Arc::new(field));
        Self {
            path,
            decoded: data_type,
            way: Vec::new(),
            field: target.map_or_else(|| Arc::clone(&field), |target| hollowed(&field, target)),
            leaves: builder.leaves,
            tree,
            flat,
        }
    }

    /// The values of type `result` that `way` leads to from the list or the map at `path`, which has
    /// the type `start`.
    pub fn by_way(
        schema: &Schema,
        parquet: &SchemaDescriptor,
        (path, start): (Vec<usize>, &DataType),
        (way, result): (Vec<Access>, DataType),
    ) -> Self {
        let mut own = Self::new(schema, parquet, path, Some(&narrowed(start, &way)));
        own.tree.iter_mut().for_each(|tree| ask_for_codes(tree, &way));
        Self { field: Arc::new(Field::new(own.field.name(), result, true)), way, ..own }
    }

    /// The leaf whose statistics describe this input, if it is one value a row.
    pub fn leaf(&self) -> Option<usize> {
        self.leaves.first().copied().filter(|_| !self.decoded.is_nested())
    }
}
