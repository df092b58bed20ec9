//! How the leaves of a field are put together, and which of them a query needs.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields};
use parquet::schema::types::SchemaDescriptor;

use super::schema::{element, with_element};
use crate::decode::{Column, Form, Nesting};
use crate::variant::is_stored;

/// The decoded columns that make an array.
#[derive(Debug)]
pub(crate) enum Tree {
    /// A leaf, and the type of its values. That differs from its column's if it is a dictionary, or
    /// one that the decoders do not convert to.
    Leaf(usize, Arc<Column>, DataType),
    Struct(Fields, Presence, Vec<Tree>),
    /// Any kind of list, or a map: its type, where it and its elements are, and its element.
    List(DataType, [Nesting; 2], Box<Tree>),
}

/// What tells which of a struct's entries are not NULL.
#[derive(Debug)]
pub(crate) enum Presence {
    Always,
    /// A column of its first leaf's levels.
    Column(usize, Arc<Column>),
    /// The levels that come with its first leaf, which is in a list: where the struct is, and the
    /// definition level from which it is there.
    Levels(Nesting, u8),
}

impl Tree {
    /// Visits the columns in the order that they are built in.
    pub fn for_each(&self, visit: &mut impl FnMut(usize, &Arc<Column>)) {
        match self {
            Self::Leaf(leaf, column, _) => visit(*leaf, column),
            Self::Struct(_, presence, children) => {
                if let Presence::Column(leaf, column) = presence {
                    visit(*leaf, column);
                }
                children.iter().for_each(|tree| tree.for_each(visit));
            }
            Self::List(.., element) => element.for_each(visit),
        }
    }

    fn first_leaf(&self) -> (usize, &Arc<Column>) {
        match self {
            Self::Leaf(leaf, column, _) => (*leaf, column),
            Self::Struct(.., children) => children[0].first_leaf(),
            Self::List(.., element) => element.first_leaf(),
        }
    }
}

pub(super) fn count_leaves(data_type: &DataType) -> usize {
    match (data_type, element(data_type)) {
        (DataType::Struct(fields), _) => {
            fields.iter().map(|field| count_leaves(field.data_type())).sum()
        }
        (_, Some(inner)) => count_leaves(inner.data_type()),
        _ => 1,
    }
}

/// Where a field is, and the definition level from which it is not NULL.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub nesting: Nesting,
    pub level: u8,
}

impl Place {
    fn of_child(self, field: &Field) -> Self {
        Self { level: self.level.saturating_add(field.is_nullable().into()), ..self }
    }
}

pub(super) struct Builder<'a> {
    pub parquet: &'a SchemaDescriptor,
    /// The first leaf that has not been passed.
    pub next: usize,
    /// Those that are read.
    pub leaves: Vec<usize>,
}

impl Builder<'_> {
    /// Takes the leaves of a field. Of its structs, only the fields that `target` also has are kept.
    /// Returns the type of what is kept and, unless that takes arrow-rs, its tree.
    pub fn build(
        &mut self,
        data_type: &DataType,
        target: Option<&DataType>,
        place: Place,
    ) -> (DataType, Option<Tree>) {
        if let DataType::Struct(fields) = data_type {
            let wanted = match target {
                Some(DataType::Struct(wanted)) => Some(wanted),
                _ => None,
            };
            // A table's variant has only some of the fields that it is made from.
            let wanted = wanted.filter(|_| !is_stored(data_type) || target.is_some_and(is_stored));
            let wanted =
                wanted.filter(|all| fields.iter().any(|own| all.find(own.name()).is_some()));
            let target = |_, name: &str| {
                wanted.map_or(Some(None), |all| Some(Some(all.find(name)?.1.data_type())))
            };
            return self.fields(fields, target, place);
        }
        let Some(inner) = element(data_type) else {
            self.leaves.push(self.next);
            self.next += 1;
            return (data_type.clone(), self.leaf(self.next - 1, data_type, place));
        };
        let level = place.level.saturating_add(1);
        let nesting =
            Nesting { depth: place.nesting.depth.saturating_add(1), element_level: level };
        let (inside, target) = (Place { nesting, level }.of_child(inner), target.and_then(element));
        let (kept, tree) = match (data_type, inner.data_type(), target.map(|own| own.data_type())) {
            // A map keeps its key and its value, whatever they are called.
            (DataType::Map(..), DataType::Struct(pair), wanted) => {
                let target = |position, _: &str| match wanted {
                    Some(DataType::Struct(wanted)) => {
                        Some(wanted.get(position).map(|own: &Arc<Field>| own.data_type()))
                    }
                    _ => Some(None),
                };
                self.fields(pair, target, inside)
            }
            (_, inner, target) => self.build(inner, target, inside),
        };
        let kept = with_element(data_type, Arc::new(Field::clone(inner).with_data_type(kept)));
        (kept.clone(), tree.map(|tree| Tree::List(kept, [place.nesting, nesting], Box::new(tree))))
    }

    /// `target` gives nothing for a field that is left out.
    fn fields<'t>(
        &mut self,
        fields: &Fields,
        target: impl Fn(usize, &str) -> Option<Option<&'t DataType>>,
        place: Place,
    ) -> (DataType, Option<Tree>) {
        let (mut kept, mut children) = (Vec::new(), Vec::new());
        for (position, field) in fields.iter().enumerate() {
            let Some(target) = target(position, field.name()) else {
                self.next += count_leaves(field.data_type());
                continue;
            };
            let (data_type, tree) = self.build(field.data_type(), target, place.of_child(field));
            kept.push(Field::clone(field).with_data_type(data_type));
            children.push(tree);
        }
        let kept = Fields::from(kept);
        let tree = children.into_iter().collect::<Option<Vec<_>>>().and_then(|children| {
            let (leaf, column) = children.first()?.first_leaf();
            let presence = match column.list {
                _ if place.level == place.nesting.element_level => Presence::Always,
                Some(_) => Presence::Levels(place.nesting, place.level),
                None => Presence::Column(leaf, Arc::new(column.presence(place.level))),
            };
            Some(Tree::Struct(kept.clone(), presence, children))
        });
        (DataType::Struct(kept), tree)
    }

    fn leaf(&self, leaf: usize, data_type: &DataType, place: Place) -> Option<Tree> {
        let stored = self.parquet.columns().get(leaf)?;
        let mut column = match data_type {
            DataType::Dictionary(_, values) => {
                Column { form: Form::Dictionary, ..Column::nearest(stored, values)? }
            }
            _ => Column::nearest(stored, data_type)?,
        };
        // Arrow calls a map's keys required even where the file does not.
        let agrees = stored.max_rep_level() == i16::from(place.nesting.depth)
            && column.max_level >= place.level;
        column.list = (place.nesting.depth > 0).then_some(place.nesting);
        agrees.then(|| Tree::Leaf(leaf, Arc::new(column), data_type.clone()))
    }
}
