//! A file of a scan in a form that pickles, for another process to read.

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read, Seek, SeekFrom};

use arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue, plan_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::ParquetAccessPlan;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion_hybrid_scan::object_store::ObjectMeta;
use datafusion_hybrid_scan::object_store::path::Path;
use datafusion_hybrid_scan::{DeletedRows, Error, FileMetadata};

/// One version of a file: its path, size, time, ETag, version, partition values, number of row groups,
/// and deleted rows, as little-endian positions of 8 bytes.
pub type FileEntry =
    (String, u64, String, Option<String>, Option<String>, Vec<Option<String>>, usize, Vec<u8>);
/// Some row groups of one file, or all of them.
pub type Part = (FileEntry, Option<Vec<usize>>);

/// Whether a file's ETag and time are this machine's own. A copy on another node has others, and so
/// may the same file on a FUSE mount. A file that a log lists has no ETag, and is never replaced.
fn is_tagged_locally(store: &ObjectStoreUrl, object: &ObjectMeta) -> bool {
    *store == ObjectStoreUrl::local_filesystem() && object.e_tag.is_some()
}

/// The same local file as it is now, with a hash of its footer for an ETag. It must have the same
/// size, and be what `is_same` expects.
fn retagged(
    object: &ObjectMeta,
    is_same: fn(&ObjectMeta, &ObjectMeta) -> bool,
) -> Result<ObjectMeta> {
    let name = object.location.as_ref();
    let changed = || io::Error::other("the file changed after the read was planned");
    let read = || -> io::Result<ObjectMeta> {
        let mut file = File::open(format!("/{name}"))?;
        let found = file.metadata()?;
        if found.len() != object.size {
            return Err(changed());
        }
        let len = FileMetadata::footer_len(name, &tail(&mut file, 8)?).map_err(|_| changed())?;
        let mut hasher = DefaultHasher::new();
        hasher.write(&tail(&mut file, len.min(found.len()))?);
        let e_tag = Some(format!("footer-{:x}", hasher.finish()));
        let now = ObjectMeta { last_modified: found.modified()?.into(), e_tag, ..object.clone() };
        if is_same(object, &now) { Ok(now) } else { Err(changed()) }
    };
    Ok(read().map_err(|error| Error::Store { file: name.to_owned(), source: error.into() })?)
}

fn tail(file: &mut File, len: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len as usize];
    file.seek(SeekFrom::End(-(len as i64)))?;
    file.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// A file of `store`, which has so many `row_groups`.
pub fn describe(
    store: &ObjectStoreUrl,
    file: &PartitionedFile,
    row_groups: usize,
) -> Result<FileEntry> {
    let mut object = file.object_meta.clone();
    if is_tagged_locally(store, &object) {
        object = retagged(&object, |then, now| then.last_modified == now.last_modified)?;
    }
    let ObjectMeta { location, last_modified, size, e_tag, version } = object;
    let text = |value: &ScalarValue| {
        Ok(value.cast_to(&DataType::Utf8)?.try_as_str().flatten().map(str::to_owned))
    };
    let values = file.partition_values.iter().map(text).collect::<Result<_>>()?;
    let deleted = file.extension::<DeletedRows>().map_or(&[][..], DeletedRows::positions);
    let deleted = deleted.iter().flat_map(|row| row.to_le_bytes()).collect();
    let time = last_modified.to_rfc3339();
    Ok((location.into(), size, time, e_tag, version, values, row_groups, deleted))
}

/// The file that [`describe`] gave, for a table of this `schema`.
pub fn restore(
    store: &ObjectStoreUrl,
    schema: &TableSchema,
    part: Part,
) -> Result<PartitionedFile> {
    let ((path, size, time, e_tag, version, values, count, deleted), groups) = part;
    let last_modified = time.parse().map_err(|_| plan_datafusion_err!("{time} is not a time"))?;
    let mut object =
        ObjectMeta { location: Path::parse(path)?, last_modified, size, e_tag, version };
    if is_tagged_locally(store, &object) {
        object = retagged(&object, |then, now| then.e_tag == now.e_tag)?;
    }
    let values = (values.into_iter().zip(schema.table_partition_cols()))
        .map(|(value, column)| ScalarValue::Utf8(value).cast_to(column.data_type()));
    let mut file = PartitionedFile::new_from_meta(object)
        .with_partition_values(values.collect::<Result<_>>()?);
    if let Some(groups) = groups {
        let mut access = ParquetAccessPlan::new_none(count);
        groups.iter().for_each(|&group| access.scan(group));
        file.extensions.insert(access);
    }
    if !deleted.is_empty() {
        let positions = deleted.as_chunks::<8>().0.iter().map(|row| u64::from_le_bytes(*row));
        file.extensions.insert(DeletedRows::new(positions));
    }
    Ok(file)
}
