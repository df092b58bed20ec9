//! Which leaf columns an Arrow field is made of, and which decoder can read them.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use parquet::schema::types::SchemaDescriptor;

use super::schema::element;
use crate::decode::{Column, List};

/// A column of a file, or a field within its structs.
#[derive(Debug)]
pub(crate) struct Input {
    /// The position of the column, then that of each struct field on the way.
    pub path: Vec<usize>,
    pub field: FieldRef,
    /// Its leaves, in order. The row index has none.
    pub leaves: Vec<usize>,
    /// How the tuned decoders build it, if they can.
    pub tree: Option<Tree>,
    /// How a filter reads it, if it is one flat leaf. A dictionary type is read as its values.
    pub flat: Option<Arc<Column>>,
}

/// The decoded columns that make an array.
#[derive(Debug)]
pub(crate) enum Tree {
    Leaf(usize, Arc<Column>),
    /// The fields, the column that tells which rows are not null, and the children.
    Struct(Fields, Option<Box<Tree>>, Vec<Tree>),
}

impl Tree {
    /// Visits the columns in the order that they are built in.
    pub fn for_each(&self, visit: &mut impl FnMut(usize, &Arc<Column>)) {
        match self {
            Self::Leaf(leaf, column) => visit(*leaf, column),
            Self::Struct(_, present, children) => {
                (present.as_deref().into_iter().chain(children))
                    .for_each(|tree| tree.for_each(visit));
            }
        }
    }
}

fn count_leaves(data_type: &DataType) -> usize {
    match (data_type, element(data_type)) {
        (DataType::Struct(fields), _) => {
            fields.iter().map(|field| count_leaves(field.data_type())).sum()
        }
        (_, Some(inner)) => count_leaves(inner.data_type()),
        _ => 1,
    }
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
        Self { path: vec![usize::MAX], field, leaves: Vec::new(), tree: None, flat: None }
    }

    /// The field at `path` in `schema`, the Arrow form of `parquet`. Of a struct that will be
    /// cast to `target`, only the fields that the cast keeps are read.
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
        let (data_type, mut tree) = builder.build(field.data_type(), target, level);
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
        if let (Some(Tree::Leaf(_, column)), Some(flat)) = (&mut tree, &flat) {
            *column = Arc::clone(flat);
        }
        Self {
            path,
            field: Arc::new(Field::clone(field).with_data_type(data_type).with_nullable(level > 0)),
            leaves: builder.leaves,
            tree,
            flat,
        }
    }

    /// The leaf whose statistics describe this input, if it is one value a row.
    pub fn leaf(&self) -> Option<usize> {
        self.leaves.first().copied().filter(|_| !self.field.data_type().is_nested())
    }
}

struct Builder<'a> {
    parquet: &'a SchemaDescriptor,
    next: usize,
    leaves: Vec<usize>,
}

impl Builder<'_> {
    /// Takes the leaves of a field that is not null from definition level `level` on.
    fn build(
        &mut self,
        data_type: &DataType,
        target: Option<&DataType>,
        level: u8,
    ) -> (DataType, Option<Tree>) {
        let DataType::Struct(fields) = data_type else {
            let (first, count) = (self.next, count_leaves(data_type));
            self.next += count;
            self.leaves.extend(first..first + count);
            let column = self.column(first, data_type);
            return (data_type.clone(), column.map(|column| Tree::Leaf(first, Arc::new(column))));
        };
        let targets = match target {
            Some(DataType::Struct(targets)) => Some(targets),
            _ => None,
        };
        let targets = targets
            .filter(|targets| fields.iter().any(|field| targets.find(field.name()).is_some()));
        let (mut kept, mut children) = (Vec::new(), Vec::new());
        for field in fields {
            let target = targets.and_then(|targets| targets.find(field.name()));
            if targets.is_some() && target.is_none() {
                self.next += count_leaves(field.data_type());
                continue;
            }
            let level = level.saturating_add(field.is_nullable().into());
            let (data_type, tree) =
                self.build(field.data_type(), target.map(|found| found.1.data_type()), level);
            kept.push(Field::clone(field).with_data_type(data_type));
            children.push(
                tree.filter(|tree| !matches!(tree, Tree::Leaf(_, column) if column.list.is_some())),
            );
        }
        let kept = Fields::from(kept);
        let tree = children.into_iter().collect::<Option<Vec<_>>>().and_then(|children| {
            let mut present = None;
            children.first()?.for_each(&mut |leaf, column| {
                present.get_or_insert_with(|| {
                    Box::new(Tree::Leaf(leaf, Arc::new(column.presence(level))))
                });
            });
            Some(Tree::Struct(kept.clone(), present.filter(|_| level > 0), children))
        });
        (DataType::Struct(kept), tree)
    }

    fn column(&self, leaf: usize, data_type: &DataType) -> Option<Column> {
        let leaf = self.parquet.columns().get(leaf)?;
        let DataType::List(element) = data_type else {
            return Column::new(leaf, data_type);
        };
        let mut column = Column::new(leaf, element.data_type())?;
        column.list = Some(List {
            element: Arc::clone(element),
            element_level: column.max_level.checked_sub(element.is_nullable().into())?,
        });
        Some(column)
    }
}
