//! One schema from those of many files.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields};

use crate::metadata::{element, wider, with_element};

/// Something from a file, and that file's name.
type InFile<'a, T> = (&'a str, &'a T);

/// A column that has no one type for all files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Conflict {
    pub column: String,
    /// A file that does not agree with an earlier one, which the cause names.
    pub file: String,
    pub cause: String,
}

/// Columns that hold the values of every file. One with a conflict has its first file's type.
pub(super) fn merge(files: &[InFile<Fields>]) -> (Fields, Vec<Conflict>) {
    if let [(_, only)] = files {
        return (Fields::clone(only), Vec::new());
    }
    let mut conflicts = Vec::new();
    let column = |versions: Vec<InFile<FieldRef>>| {
        merge_field(&versions, files.len()).unwrap_or_else(|conflict| {
            let (column, first) = (spelling(&versions), Field::clone(versions[0].1));
            conflicts.push(Conflict { column: column.clone(), ..conflict });
            Arc::new(first.with_name(column).with_nullable(true))
        })
    };
    (by_name(files).into_iter().map(column).collect(), conflicts)
}

/// The versions of each field, in the order that the fields first appear. Names that differ only in
/// case are those of one field, unless a file has both.
fn by_name<'a>(files: &[InFile<'a, Fields>]) -> Vec<Vec<InFile<'a, FieldRef>>> {
    let mut ambiguous = HashSet::new();
    for (_, fields) in files {
        let mut own = HashSet::new();
        let names = fields.iter().map(|field| field.name().to_lowercase());
        ambiguous.extend(names.filter_map(|name| own.replace(name)));
    }
    let (mut positions, mut all) = (HashMap::new(), Vec::<Vec<_>>::new());
    for &(file, fields) in files {
        for field in fields {
            let folded = field.name().to_lowercase();
            let key = if ambiguous.contains(&folded) { field.name().clone() } else { folded };
            let position = *positions.entry(key).or_insert(all.len());
            all.resize_with(all.len().max(position + 1), Vec::new);
            all[position].push((file, field));
        }
    }
    all
}

/// The one in lower case if a file has that, since SQL then needs no quotes, or else the first.
fn spelling<'a>(versions: &[InFile<'a, FieldRef>]) -> &'a String {
    let mut names = versions.iter().map(|(_, field)| field.name());
    names.find(|name| !name.chars().any(char::is_uppercase)).unwrap_or(versions[0].1.name())
}

/// `versions` come from some of so many `files`.
fn merge_field(versions: &[InFile<FieldRef>], files: usize) -> Result<FieldRef, Conflict> {
    let may_be_null =
        |(_, field): &InFile<FieldRef>| field.is_nullable() || field.data_type().is_null();
    let merged = Field::clone(versions[0].1)
        .with_name(spelling(versions))
        .with_data_type(merge_type(versions)?)
        .with_nullable(versions.len() < files || versions.iter().any(may_be_null));
    Ok(Arc::new(merged))
}

fn merge_type(versions: &[InFile<FieldRef>]) -> Result<DataType, Conflict> {
    use DataType::*;
    let types = versions.iter().map(|&(file, field)| (file, field.data_type()));
    let types = Vec::from_iter(types.filter(|(_, own)| !own.is_null()));
    let Some(&(first_file, first)) = types.first() else {
        return Ok(Null);
    };
    let conflict = |(earlier, a): InFile<DataType>, (file, b): InFile<DataType>| {
        let cause = format!("column {} is {b} here, and {a} in {earlier}", spelling(versions));
        Conflict { column: String::new(), file: file.to_owned(), cause }
    };
    let shape =
        |own: &DataType| (matches!(own, Struct(_)), matches!(own, Map(..)), element(own).is_some());
    if let Some(&other) = types.iter().find(|(_, own)| shape(own) != shape(first)) {
        return Err(conflict((first_file, first), other));
    }
    let structs = |types: &[InFile<DataType>]| -> Result<DataType, Conflict> {
        let fields = Vec::from_iter(types.iter().filter_map(|&(file, own)| match own {
            Struct(fields) => Some((file, fields)),
            _ => None,
        }));
        let merged =
            by_name(&fields).into_iter().map(|versions| merge_field(&versions, fields.len()));
        Ok(Struct(merged.collect::<Result<_, _>>()?))
    };
    let elements =
        Vec::from_iter(types.iter().filter_map(|&(file, own)| Some((file, element(own)?))));
    match first {
        _ if types.iter().all(|(_, own)| *own == first) => Ok(first.clone()),
        Struct(_) => structs(&types),
        // Writers name the key and the value as they like, so those go by position.
        Map(entries, _) => {
            let part = |position: usize| {
                let parts =
                    elements.iter().filter_map(|&(file, entries)| match entries.data_type() {
                        Struct(parts) => Some((file, parts.get(position)?)),
                        _ => None,
                    });
                merge_field(&Vec::from_iter(parts), elements.len())
            };
            let parts = Struct(vec![part(0)?, part(1)?].into());
            Ok(Map(Arc::new(Field::clone(entries).with_data_type(parts)), false))
        }
        _ if !elements.is_empty() => {
            let inner = merge_field(&elements, elements.len())?;
            let merged = with_element(first, Arc::clone(&inner));
            let is_one_kind =
                types.iter().all(|(_, own)| with_element(own, Arc::clone(&inner)) == merged);
            Ok(if is_one_kind { merged } else { LargeList(inner) })
        }
        _ => types.iter().try_fold(first.clone(), |so_far, &(file, own)| {
            common(&so_far, own).ok_or_else(|| {
                let earlier = types.iter().find(|(_, earlier)| common(earlier, own).is_none());
                conflict(earlier.copied().unwrap_or((first_file, first)), (file, own))
            })
        }),
    }
}

/// A type for the values of both. Only one of floats may round some.
fn common(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType::*;
    let loosely = |a: &DataType, b: &DataType| match (a, b) {
        (Dictionary(_, values), _) => common(values, b),
        _ if a.is_floating() && (b.is_numeric() || *b == Boolean) => Some(Float64),
        (_, Boolean) if a.is_integer() => Some(a.clone()),
        (Timestamp(_, None), Date32) => Some(a.clone()),
        _ => None,
    };
    match (a, b) {
        (Dictionary(_, a), Dictionary(_, b)) => {
            Some(Dictionary(Int32.into(), common(a, b)?.into()))
        }
        _ => (wider(a, b).or_else(|| wider(b, a)))
            .or_else(|| loosely(a, b))
            .or_else(|| loosely(b, a)),
    }
}

/// The same field with dictionary keys of 32 bits or more. A writer's narrow keys hold the labels of
/// one row group, and a sort or an aggregate puts those of many together.
pub(super) fn with_wide_keys(field: &FieldRef) -> FieldRef {
    use DataType::*;
    let data_type = match field.data_type() {
        Dictionary(keys, values) if keys.primitive_width() < Some(4) => {
            Dictionary(Int32.into(), values.clone())
        }
        Struct(fields) => Struct(fields.iter().map(with_wide_keys).collect()),
        own if let Some(inner) = element(own) => with_element(own, with_wide_keys(inner)),
        _ => return Arc::clone(field),
    };
    Arc::new(Field::clone(field).with_data_type(data_type))
}
