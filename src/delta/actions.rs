//! The `add` actions that make up a version, one for each file, as Arrow columns.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch, new_empty_array};
use arrow::compute::{cast, concat, is_null, nullif};
use arrow::datatypes::{DataType, Int32Type, Int64Type};
use delta_kernel::actions::deletion_vector::DeletionVectorDescriptor;
use delta_kernel::engine::arrow_data::EngineDataArrowExt;
use delta_kernel::scan::{PartitionValuesOptions, StatsOptions};
use delta_kernel::{Engine, KernelError, KernelResult, SnapshotRef};
use object_store::ObjectMeta;
use url::Url;

use super::path_in_store;

/// The end of the year 9999, in milliseconds. A time far beyond it cannot be represented.
const LAST_TIME: i64 = 253_402_300_799_999;

/// Rows in the kernel's scan row schema.
pub(super) struct Actions(Vec<RecordBatch>);

/// A field within structs. It is null wherever one of those is.
fn field_at(batch: &RecordBatch, path: &[&str]) -> Option<ArrayRef> {
    let mut array = Arc::clone(batch.column_by_name(path[0])?);
    for name in &path[1..] {
        let child = array.as_struct_opt()?.column_by_name(name)?;
        let inner = match array.null_count() {
            0 => Arc::clone(child),
            _ => nullif(child, &is_null(&array).ok()?).ok()?,
        };
        array = inner;
    }
    Some(array)
}

impl Actions {
    /// Replays the log.
    pub fn read(engine: &dyn Engine, snapshot: &SnapshotRef) -> KernelResult<Self> {
        let scan = (Arc::clone(snapshot).scan_builder())
            .with_stats(StatsOptions::all_struct())
            .with_partition_values(PartitionValuesOptions::with_struct())
            .without_row_transforms()
            .build()?;
        let mut batches = Vec::new();
        for part in scan.scan_metadata(engine)? {
            batches.push(part?.scan_files.apply_selection_vector()?.try_into_record_batch()?);
        }
        batches.retain(|batch| batch.num_rows() > 0);
        Ok(Self(batches))
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(RecordBatch::num_rows).sum()
    }

    /// Each file's value at `path`, unless the actions have no such field.
    pub fn optional(&self, path: &[&str], data_type: &DataType) -> Option<ArrayRef> {
        let mut parts = vec![new_empty_array(data_type)];
        for batch in &self.0 {
            parts.push(cast(&field_at(batch, path)?, data_type).ok()?);
        }
        concat(&Vec::from_iter(parts.iter().map(|part| part.as_ref()))).ok()
    }

    pub fn required(&self, path: &[&str], data_type: &DataType) -> KernelResult<ArrayRef> {
        let missing = || KernelError::generic(format!("the log has no {}", path.join(".")));
        self.optional(path, data_type).ok_or_else(missing)
    }

    /// Counts from the files' statistics, which any file may lack.
    pub fn counts(&self, path: &[&str]) -> Option<Vec<Option<u64>>> {
        let counts = self.optional(path, &DataType::Int64)?;
        let counts: &Int64Array = counts.as_primitive();
        Some(counts.iter().map(|count| u64::try_from(count?).ok()).collect())
    }

    /// Paths are URLs, or escaped like those and relative to `root`.
    pub fn objects(&self, root: &Url) -> KernelResult<Vec<ObjectMeta>> {
        let paths = self.required(&["path"], &DataType::Utf8)?;
        let sizes = self.required(&["size"], &DataType::Int64)?;
        let times = self.required(&["modificationTime"], &DataType::Int64)?;
        let object = |((path, size), time): ((Option<&str>, Option<i64>), Option<i64>)| {
            let Some((path, size)) = path.zip(size.and_then(|size| u64::try_from(size).ok()))
            else {
                return Err(KernelError::generic("the log adds a file with no path or no size"));
            };
            let url =
                root.join(path).map_err(|_| KernelError::generic(format!("{path} is no URL")))?;
            let age = Duration::from_millis(time.unwrap_or(0).clamp(0, LAST_TIME) as u64);
            Ok(ObjectMeta {
                location: path_in_store(root, &url)?,
                last_modified: (SystemTime::UNIX_EPOCH + age).into(),
                size,
                e_tag: None,
                version: None,
            })
        };
        let named = paths.as_string::<i32>().iter().zip(sizes.as_primitive::<Int64Type>());
        named.zip(times.as_primitive::<Int64Type>()).map(object).collect()
    }

    pub fn deletion_vectors(&self) -> KernelResult<Vec<Option<DeletionVectorDescriptor>>> {
        let part = |name: &str, data_type| self.required(&["deletionVector", name], &data_type);
        let kinds = part("storageType", DataType::Utf8)?;
        let places = part("pathOrInlineDv", DataType::Utf8)?;
        let offsets = part("offset", DataType::Int32)?;
        let sizes = part("sizeInBytes", DataType::Int32)?;
        let counts = part("cardinality", DataType::Int64)?;
        let mut vectors = vec![None; kinds.len()];
        for file in (0..kinds.len()).filter(|&file| kinds.is_valid(file)) {
            vectors[file] = Some(DeletionVectorDescriptor::try_new(
                kinds.as_string::<i32>().value(file).parse()?,
                places.as_string::<i32>().value(file),
                offsets.is_valid(file).then(|| offsets.as_primitive::<Int32Type>().value(file)),
                sizes.as_primitive::<Int32Type>().value(file),
                counts.as_primitive::<Int64Type>().value(file),
            )?);
        }
        Ok(vectors)
    }
}
