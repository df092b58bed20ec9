//! A table's columns, from the footers and the paths of its files.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use datafusion::common::plan_datafusion_err;
use futures::StreamExt;
use object_store::path::Path;

use super::merge::{merge, with_wide_keys};
use super::{Conflict, Finder, Found, Partitions};
use crate::metadata::{FileMetadata, Int96, file_schema, first_leaves, with_string_types};
use crate::variant::unshredded_schema;
use crate::{Error, Result, redact};

/// What a caller has said of a table's partition columns.
pub(crate) enum PartitionColumns {
    Inferred,
    Named(Vec<String>),
    Typed(Vec<(String, DataType)>),
}

/// What to do about a location with no file, or a file whose footer cannot be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unreadable {
    Fail,
    Skip,
}

pub(crate) struct Inferred {
    /// The columns of the files.
    pub schema: SchemaRef,
    pub partitions: Vec<(String, DataType)>,
    pub findings: Findings,
    /// Each location or file that was skipped, and why.
    pub skipped: Vec<(String, Error)>,
}

/// What a table's queries have to know of its files as they were when it was made.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    pub conflicts: Vec<Conflict>,
    /// Files that were unreadable.
    pub left_out: HashSet<Path>,
    /// Locations that were files. If one has gone, that is an error and not an empty folder.
    pub named: HashSet<Path>,
}

impl Inferred {
    /// For a table whose columns are all given.
    pub fn declared(schema: SchemaRef, partitions: Vec<(String, DataType)>) -> Self {
        Self { schema, partitions, findings: Findings::default(), skipped: Vec::new() }
    }
}

impl Findings {
    /// Drops the files that were left out, and fails if one that was named is not there.
    pub fn check(&self, files: &mut Vec<Found>) -> Result<()> {
        files.retain(|file| !self.left_out.contains(&file.stored.meta.location));
        let mut missing = HashSet::<_>::from_iter(&self.named);
        files.iter().for_each(|file| _ = missing.remove(&file.stored.meta.location));
        let gone =
            |path: &Path| Error::store(path.as_ref(), io::Error::from(io::ErrorKind::NotFound));
        missing.into_iter().min().map_or(Ok(()), |path| Err(gone(path)))
    }
}

/// The distinct schemas of some files.
#[derive(Default)]
struct Schemas {
    /// Each, and the name of the first file that has it.
    distinct: Vec<(String, SchemaRef)>,
    positions: HashMap<Fields, usize>,
    /// The last file, and its schema's position.
    last: Option<(Arc<FileMetadata>, usize)>,
    row_groups: usize,
}

impl Finder {
    /// Reads every footer.
    pub async fn infer(
        self: &Arc<Self>,
        partitions: PartitionColumns,
        unreadable: Unreadable,
    ) -> Result<Inferred> {
        let (mut skipped, mut left_out) = (Vec::new(), HashSet::new());
        let mut skip = |name: String, error| match unreadable {
            Unreadable::Fail => Err(error),
            Unreadable::Skip => {
                skipped.push((name, error));
                Ok(())
            }
        };
        let nothing_at =
            |location| Error::from(plan_datafusion_err!("no Parquet files at {location}"));
        let mut listed = Vec::new();
        for (location, files) in
            self.locations.iter().zip(self.list_each(&Partitions::default()).await)
        {
            match files.and_then(|files| {
                if files.is_empty() { Err(nothing_at(location)) } else { Ok(files) }
            }) {
                Ok(files) => listed.push(files),
                Err(error) => skip(self.shown(location.prefix()), error)?,
            }
        }
        let (mut schemas, mut files) = (Schemas::default(), Vec::new());
        let mut footers = self.footers(self.without_repeats(listed));
        while let Some((file, footer)) = footers.next().await {
            match footer
                .and_then(|footer| footer.map(|footer| self.add(&mut schemas, footer)).transpose())
            {
                Ok(schema) => files.extend(schema.map(|schema| (file, schema))),
                Err(error) => {
                    skip(self.shown(&file.stored.meta.location), error)?;
                    left_out.insert(file.stored.meta.location);
                }
            }
        }
        if files.is_empty() {
            return Err(match skipped.first() {
                Some((name, cause)) => plan_datafusion_err!(
                    "no Parquet file can be read; the first is {name}: {cause}"
                )
                .into(),
                None => nothing_at(&self.locations[0]),
            });
        }
        let (schema, mut conflicts) = self.merged(&schemas, &files);
        let partitions = self.partition_columns(partitions, &schema, &schemas, &files)?;
        conflicts.retain(|conflict| partitions.iter().all(|(name, _)| *name != conflict.column));
        let named = files.iter().map(|(file, _)| file).filter(|file| self.is_named(file));
        let named = named.map(|file| file.stored.meta.location.clone()).collect();
        Ok(Inferred {
            schema,
            partitions,
            findings: Findings { conflicts, left_out, named },
            skipped,
        })
    }

    /// Whether a file is a location itself.
    fn is_named(&self, file: &Found) -> bool {
        file.stored.meta.location == *self.locations[file.location].prefix()
    }

    /// A path as a user would write it.
    fn shown(&self, path: &Path) -> String {
        match self.locations[0].scheme() {
            "file" => format!("/{path}"),
            _ => redact(&format!("{}{path}", self.locations[0].object_store())),
        }
    }

    /// Returns the position of the file's schema.
    fn add(&self, schemas: &mut Schemas, file: Arc<FileMetadata>) -> Result<usize> {
        let settings = &self.parquet.global;
        schemas.row_groups += file.num_row_groups();
        if let Some((last, position)) = &schemas.last
            && Arc::ptr_eq(&last.head, &file.head)
            && !settings.enable_rle_to_dictionary
        {
            return Ok(*position);
        }
        let mut schema = file_schema(&file, None, &Int96::of(settings))?;
        let mut names = HashSet::new();
        if let Some(field) = schema.fields().iter().find(|field| !names.insert(field.name())) {
            return Err(Error::file(
                file.name(),
                format!("two columns are named {}", field.name()),
            ));
        }
        if settings.enable_rle_to_dictionary {
            let fields = with_dictionaries(&file, schema.fields());
            schema = Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()));
        }
        let schema = unshredded_schema(&schema);
        let position =
            *schemas.positions.entry(schema.fields().clone()).or_insert(schemas.distinct.len());
        if position == schemas.distinct.len() {
            schemas.distinct.push((file.name().to_owned(), schema));
        }
        schemas.last = Some((file, position));
        Ok(position)
    }

    fn merged(&self, schemas: &Schemas, files: &[(Found, usize)]) -> (SchemaRef, Vec<Conflict>) {
        let settings = &self.parquet.global;
        let each = schemas.distinct.iter().map(|(file, schema)| (file.as_str(), schema.fields()));
        let (mut fields, conflicts) = merge(&Vec::from_iter(each));
        // One named file keeps the writer's types if that is safe, or if its metadata is asked for.
        let is_one_file = matches!(files, [(only, _)] if self.is_named(only));
        if !is_one_file || schemas.row_groups > 1 && settings.skip_metadata {
            fields = fields.iter().map(with_wide_keys).collect();
        }
        let schema = match settings.skip_metadata {
            true => Schema::new(fields.iter().map(without_metadata).collect::<Fields>()),
            false => Schema::new_with_metadata(fields, schemas.distinct[0].1.metadata().clone()),
        };
        (Arc::new(with_string_types(schema, settings)), conflicts)
    }

    fn partition_columns(
        &self,
        wanted: PartitionColumns,
        stored: &Schema,
        schemas: &Schemas,
        files: &[(Found, usize)],
    ) -> Result<Vec<(String, DataType)>> {
        let names = match wanted {
            PartitionColumns::Typed(columns) => {
                let names = Vec::from_iter(columns.iter().map(|(name, _)| name.clone()));
                return self
                    .check_keys(&names, files.iter().map(|(file, _)| file))
                    .map(|()| columns);
            }
            PartitionColumns::Named(names) => {
                self.check_keys(&names, files.iter().map(|(file, _)| file))?;
                names
            }
            PartitionColumns::Inferred => self.keys(stored, schemas, files)?,
        };
        let typed = |name: String| {
            let values = BTreeSet::from_iter(
                files.iter().filter_map(|(file, _)| self.folders(file).value(&name)),
            );
            let stored = stored.fields().find(&name).map(|(_, field)| field.data_type());
            let data_type = self.partition_type(&Vec::from_iter(values), stored);
            (name, data_type)
        };
        Ok(names.into_iter().map(typed).collect())
    }

    /// The keys that become columns, in the order that they first appear.
    fn keys(
        &self,
        stored: &Schema,
        schemas: &Schemas,
        files: &[(Found, usize)],
    ) -> Result<Vec<String>> {
        let (mut keys, mut seen) = (Vec::new(), HashSet::new());
        for (file, _) in files {
            let (location, folders) = (&self.locations[file.location], self.folders(file));
            // A folder's own name is no part of its table. Those on the way to a file or a glob are,
            // unless the files have such a column themselves.
            let picks_files = location.get_glob().is_some() || self.is_named(file);
            let above = folders
                .keys_above()
                .filter(|key| picks_files && stored.fields().find(key).is_none());
            keys.extend(above.chain(folders.keys_below()).filter(|key| seen.insert(key.clone())));
        }
        let mut columns = Vec::new();
        for key in keys {
            let has = Vec::from_iter(
                schemas.distinct.iter().map(|(_, own)| own.fields().find(&key).is_some()),
            );
            let only_inside = files
                .iter()
                .find(|(file, schema)| has[*schema] && self.folders(file).value(&key).is_none());
            match only_inside {
                None => columns.push(key.into_owned()),
                Some(_) if has.iter().all(|&has| has) => {}
                Some((file, _)) => {
                    let cause = format!(
                        "it has a column {key}, which other files have only as a folder {key}="
                    );
                    return Err(Error::file(file.stored.meta.location.as_ref(), cause));
                }
            }
        }
        Ok(columns)
    }

    /// Fails if there are `files`, and one of the declared `keys` names no folder of any.
    pub fn check_keys<'a>(
        &self,
        keys: &[String],
        files: impl Iterator<Item = &'a Found> + Clone,
    ) -> Result<()> {
        let is_absent =
            |key: &&String| files.clone().all(|file| self.folders(file).value(key).is_none());
        match (files.clone().next(), keys.iter().find(is_absent)) {
            (Some(_), Some(key)) => {
                Err(plan_datafusion_err!("no file at {} is in a folder {key}=", self.locations[0])
                    .into())
            }
            _ => Ok(()),
        }
    }
}

/// The same field with only the metadata that makes it an extension type.
fn without_metadata(field: &FieldRef) -> FieldRef {
    if field.metadata().is_empty() {
        return Arc::clone(field);
    }
    let kept = field.metadata().iter().filter(|(key, _)| key.starts_with("ARROW:extension:"));
    let kept = HashMap::from_iter(kept.map(|(key, value)| (key.clone(), value.clone())));
    Arc::new(Field::clone(field).with_metadata(kept))
}

/// Reads as dictionaries the string and binary columns that have one in some row group.
fn with_dictionaries(metadata: &FileMetadata, fields: &Fields) -> Fields {
    use DataType::*;
    let promote = |(field, leaf): (&FieldRef, usize)| {
        let mut chunks = (0..metadata.num_row_groups()).map(|group| metadata.chunk(group, leaf));
        let is_bytes = matches!(field.data_type(), Utf8 | LargeUtf8 | Binary | LargeBinary);
        match is_bytes && chunks.any(|chunk| chunk.dictionary_offset.get().is_some()) {
            true => Field::clone(field)
                .with_data_type(Dictionary(Int32.into(), field.data_type().clone().into())),
            false => Field::clone(field),
        }
    };
    fields.iter().zip(first_leaves(fields)).map(promote).collect()
}
