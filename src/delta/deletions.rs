//! Deletion vectors.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::datasource::listing::PartitionedFile;
use delta_kernel::actions::deletion_vector::DeletionVectorDescriptor;
use delta_kernel::{Engine, KernelError, KernelResult};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use url::Url;

use super::{Log, path_in_store};
use crate::{DeletedRows, Error, Result};

impl Log {
    /// Gives [`DeletedRows`] to those of a [version](super::Version)'s `files` that have any.
    pub async fn add_deleted_rows(&self, files: &mut [PartitionedFile]) -> Result<()> {
        let (root, mut vectors, mut paths) =
            (self.root.get_url().clone(), Vec::new(), HashSet::new());
        for (position, file) in files.iter().enumerate() {
            if let Some(vector) = file.extensions.get::<DeletionVectorDescriptor>() {
                paths.extend(path_of(vector, &root).map_err(|error| self.error(error))?);
                vectors.push((position, vector.clone()));
            }
        }
        if vectors.is_empty() {
            return Ok(());
        }
        // The kernel reads a whole file for each vector, one at a time, and many vectors share a file.
        let (fetched, mut fetches) = (Arc::new(InMemory::new()), Vec::new());
        for path in paths {
            fetches.push(copy(Arc::clone(&self.store.inner), Arc::clone(&fetched), path));
        }
        stream::iter(fetches).buffer_unordered(self.requests).try_collect::<()>().await?;
        let decode_all = move |engine: &dyn Engine| -> KernelResult<Vec<(usize, DeletedRows)>> {
            let mut all = Vec::new();
            for (position, vector) in vectors {
                all.push((position, decode(engine, &vector, &root)?));
            }
            Ok(all)
        };
        for (position, deleted) in self.with_kernel(fetched, decode_all).await? {
            files[position].extensions.insert(deleted);
        }
        Ok(())
    }
}

/// `None` for a vector that is in the log itself.
fn path_of(vector: &DeletionVectorDescriptor, root: &Url) -> KernelResult<Option<Path>> {
    vector.absolute_path(root)?.map(|url| path_in_store(root, &url)).transpose()
}

async fn copy(from: Arc<dyn ObjectStore>, to: Arc<InMemory>, path: Path) -> Result<()> {
    let failed = |error: object_store::Error| Error::store(path.as_ref(), error);
    let bytes = from.get(&path).await.map_err(failed)?.bytes().await.map_err(failed)?;
    to.put(&path, bytes.into()).await.map_err(failed)?;
    Ok(())
}

fn decode(
    engine: &dyn Engine,
    vector: &DeletionVectorDescriptor,
    root: &Url,
) -> KernelResult<DeletedRows> {
    let (rows, stated) = (vector.read(engine.storage_handler(), root)?, vector.cardinality);
    if rows.len() != stated as u64 {
        let cause = format!("a deletion vector has {} rows, and the log says {stated}", rows.len());
        return Err(KernelError::generic(cause));
    }
    Ok(DeletedRows::new(rows))
}
