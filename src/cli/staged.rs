//! Keeps what a statement writes aside until it has succeeded. DataFusion finishes the files that it
//! is writing even when the query fails, which would replace a good file with part of a result.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, fs};

use async_trait::async_trait;
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::execution::object_store::ObjectStoreRegistry;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use futures::stream::BoxStream;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult,
};
use parking_lot::Mutex;
use tempfile::TempDir;
use url::Url;

use crate::cli::{at, explain};

/// The files of the newest statement that writes, for a signal to find.
static NEWEST: Mutex<Option<Staging>> = Mutex::new(None);

/// Whether running `plan` may write files.
pub fn writes(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Analyze(analyze) => writes(&analyze.input),
        _ => matches!(plan, LogicalPlan::Copy(_) | LogicalPlan::Dml(_)),
    }
}

/// One statement's files, until they are published or discarded. After that it can write no more.
#[derive(Clone, Debug)]
pub struct Staging(Arc<Mutex<Option<Files>>>);

#[derive(Debug, Default)]
struct Files {
    /// A hidden folder in each folder that is written to, since a rename stays on one file system.
    folders: HashMap<PathBuf, TempDir>,
    local: Vec<Move<PathBuf>>,
    remote: Vec<(Arc<dyn ObjectStore>, Move<Path>)>,
    /// Why a file could not be staged. DataFusion's writers report that as a bug of their own.
    refusal: Option<String>,
}

#[derive(Debug)]
struct Move<P> {
    written: P,
    target: P,
}

impl Staging {
    pub fn begin() -> Self {
        NEWEST.lock().insert(Self(Arc::new(Mutex::new(Some(Files::default()))))).clone()
    }

    pub fn newest() -> Option<Self> {
        NEWEST.lock().clone()
    }

    /// A context in which every store writes here.
    pub fn task(&self, state: &SessionState) -> Arc<TaskContext> {
        let mut runtime = RuntimeEnv::clone(state.runtime_env());
        let inner = runtime.object_store_registry;
        runtime.object_store_registry = Arc::new(StagingStores { inner, staging: self.clone() });
        Arc::new(TaskContext::from(state).with_runtime(Arc::new(runtime)))
    }

    /// Publishes the files if the statement succeeded, and discards them if it did not.
    pub async fn finish<T>(&self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Ok(value) => self.publish().await.map(|()| value),
            Err(error) => {
                let refusal = self.0.lock().as_mut().and_then(|files| files.refusal.take());
                self.discard().await;
                Err(refusal.map_or(error, |cause| exec_datafusion_err!("{cause}")))
            }
        }
    }

    async fn publish(&self) -> Result<()> {
        let files = self.0.lock().take().ok_or_else(|| exec_datafusion_err!("cancelled"))?;
        for Move { written, target } in &files.local {
            let replace = || {
                if let Ok(existing) = fs::metadata(target) {
                    fs::set_permissions(written, existing.permissions())?;
                }
                target.parent().map_or(Ok(()), fs::create_dir_all)?;
                fs::rename(written, target)
            };
            replace().map_err(at(target))?;
        }
        for (store, Move { written, target }) in &files.remote {
            if written != target {
                store.rename(written, target).await?;
            }
        }
        Ok(())
    }

    /// Removes the local files at once, and returns the work of removing the others.
    pub fn discard(&self) -> impl Future<Output = ()> + Send + use<> {
        let remote = self.0.lock().take().map(|files| files.remote).unwrap_or_default();
        async move {
            for (store, Move { written, .. }) in remote {
                match store.delete(&written).await {
                    Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
                    Err(error) => log::warn!("{written} could not be removed: {error}"),
                }
            }
        }
    }

    fn add(&self, add: impl FnOnce(&mut Files) -> Result<Path>) -> object_store::Result<Path> {
        let added = match &mut *self.0.lock() {
            Some(files) => add(files).inspect_err(|error| files.refusal = Some(explain(error))),
            None => Err(exec_datafusion_err!("the statement has ended")),
        };
        added.map_err(|error| object_store::Error::Generic { store: "COPY", source: error.into() })
    }
}

impl Files {
    /// Where to write the local file `target`.
    fn add_local(&mut self, target: &Path) -> Result<Path> {
        let target = LocalFileSystem::new().path_to_filesystem(target)?;
        // A link stays, and the file that it leads to is replaced or made.
        let unmade = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
        let target = fs::canonicalize(&target).ok().or_else(|| unmade(&target)).unwrap_or(target);
        let nearest = target.ancestors().skip(1).find(|own| own.exists()).unwrap_or(&target);
        let folder = match self.folders.entry(nearest.to_owned()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let mut builder = tempfile::Builder::new();
                #[cfg(unix)]
                builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
                entry.insert(builder.prefix(".hscan-").tempdir_in(nearest).map_err(at(&target))?)
            }
        };
        // No listing takes a file with this extension for data.
        let written = folder.path().join(format!("{}.partial", self.local.len()));
        let location = Path::from_absolute_path(&written).map_err(object_store::Error::from)?;
        self.local.push(Move { written, target });
        Ok(location)
    }
}

#[derive(Debug)]
struct StagingStores {
    inner: Arc<dyn ObjectStoreRegistry>,
    staging: Staging,
}

impl ObjectStoreRegistry for StagingStores {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.inner.register_store(url, store)
    }

    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        let (inner, staging) = (self.inner.get_store(url)?, self.staging.clone());
        Ok(Arc::new(StagingStore { inner, staging, is_local: url.scheme() == "file" }))
    }
}

/// Reads as `inner` does. It also prints as that does, which is how a scan recognises a store.
struct StagingStore {
    inner: Arc<dyn ObjectStore>,
    staging: Staging,
    is_local: bool,
}

impl StagingStore {
    /// Where to write `target`.
    async fn redirect(&self, target: &Path) -> object_store::Result<Path> {
        if self.is_local {
            return self.staging.add(|files| files.add_local(target));
        }
        // An object store renames by copying, which is only worth it to protect an object.
        let written = match self.inner.head(target).await {
            Ok(_) => Path::parse(format!("{target}.{}.partial", std::process::id()))?,
            // Credentials that can only write are not told whether it exists.
            Err(
                object_store::Error::NotFound { .. } | object_store::Error::PermissionDenied { .. },
            ) => target.clone(),
            Err(error) => return self.staging.add(|_| Err(error.into())),
        };
        self.staging.add(|files| {
            let change = Move { written: written.clone(), target: target.clone() };
            files.remote.push((Arc::clone(&self.inner), change));
            Ok(written)
        })
    }
}

impl fmt::Debug for StagingStore {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(&self.inner, f)
    }
}

impl fmt::Display for StagingStore {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.inner, f)
    }
}

#[async_trait]
impl ObjectStore for StagingStore {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> object_store::Result<PutResult> {
        self.inner.put_opts(&self.redirect(path).await?, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> object_store::Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(&self.redirect(path).await?, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> object_store::Result<GetResult> {
        self.inner.get_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, object_store::Result<Path>>,
    ) -> BoxStream<'static, object_store::Result<Path>> {
        self.inner.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, object_store::Result<ObjectMeta>> {
        self.inner.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> object_store::Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn copy_opts(
        &self,
        from: &Path,
        to: &Path,
        options: CopyOptions,
    ) -> object_store::Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}
