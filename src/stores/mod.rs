//! Object stores, made from options and the environment when a URL first needs one.

// Each kind of store is a feature, and uses its own part of what is here.
#![cfg_attr(not(all(feature = "aws", feature = "http")), allow(unused))]

mod alias;
mod fixed;
mod guarded;
mod options;
mod secrets;
#[cfg(feature = "http")]
mod web;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

pub(crate) use alias::with_own_store;
pub use alias::{register_given_files, register_signed_urls};
use datafusion::common::{Result, plan_err};
use datafusion::execution::object_store::ObjectStoreRegistry;
pub use fixed::GivenFile;
use guarded::Guarded;
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use options::Options;
use parking_lot::Mutex;
pub use secrets::redact;
use url::{Position, Url};

/// A registry for a `RuntimeEnv` that makes S3, GCS, Azure and HTTP stores on first use, from its
/// options and the usual environment variables. Each kind needs its cargo feature.
///
/// With it, SQL can reach any bucket that the process's credentials can, and any web server. A
/// hybrid table's location may be a presigned URL, and the `OPTIONS` of its `CREATE EXTERNAL TABLE`
/// may have the keys of [`try_new`](Self::try_new), which then hold for that table alone.
#[derive(Default)]
pub struct CloudStores {
    options: Options,
    stores: Mutex<HashMap<String, Arc<dyn ObjectStore>>>,
    #[cfg(feature = "http")]
    web: web::Clients,
}

/// The user name is kept, since Azure's URLs put the container there.
fn root(url: &Url) -> &str {
    &url[..Position::BeforePath]
}

fn is_web(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

impl CloudStores {
    /// Stores with `object_store`'s configuration keys, such as `aws_access_key_id` and
    /// `aws_endpoint`. Each kind of store takes the keys that it knows, ahead of the environment's,
    /// and a key that none knows is an error. A credential here replaces all of the environment's.
    pub fn try_new(options: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        Ok(Self { options: Options::try_new(options)?, ..Self::default() })
    }

    fn connect(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        fn shared(store: impl ObjectStore) -> Arc<dyn ObjectStore> {
            Arc::new(store)
        }
        let (root, options) = (root(url), &self.options);
        let built: object_store::Result<Arc<dyn ObjectStore>> = match url.scheme() {
            "file" if !url.has_host() => return Ok(shared(LocalFileSystem::new())),
            #[cfg(feature = "aws")]
            "s3" | "s3a" => {
                use object_store::aws::AmazonS3Builder as Builder;
                use object_store::aws::AmazonS3ConfigKey::{self, Endpoint, S3Endpoint};
                // The environment's `AWS_ENDPOINT_URL_S3` would win over an option's endpoint.
                let set = |builder: Builder, key: AmazonS3ConfigKey, value: String| {
                    builder.with_config(if key == Endpoint { S3Endpoint } else { key }, value)
                };
                options.builder("aws_", Builder::from_env, set).with_url(root).build().map(shared)
            }
            #[cfg(feature = "gcp")]
            "gs" => {
                use object_store::gcp::GoogleCloudStorageBuilder as Builder;
                let builder = options.builder("google_", Builder::from_env, Builder::with_config);
                builder.with_url(root).build().map(shared)
            }
            #[cfg(feature = "azure")]
            "az" | "azure" | "adl" | "abfs" | "abfss" => {
                use object_store::azure::MicrosoftAzureBuilder as Builder;
                let builder = options.builder("azure_", Builder::from_env, Builder::with_config);
                builder.with_url(root).build().map(shared)
            }
            #[cfg(feature = "http")]
            "http" | "https" => self.web.connect(url, options),
            _ => {
                return plan_err!(
                    "{} is in no kind of store that this build supports",
                    redact(root)
                );
            }
        };
        let secrets = options.secrets(url);
        let store = built.map_err(|error| secrets.hide(error))?;
        Ok(Arc::new(Guarded::new(store, options.fingerprint(url), secrets)))
    }
}

impl ObjectStoreRegistry for CloudStores {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.stores.lock().insert(root(url).into(), store)
    }

    /// A web URL with a query gets a store that has just that file.
    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        if is_web(url) && url.query().is_some() {
            return self.connect(url);
        }
        let mut stores = self.stores.lock();
        if !stores.contains_key(root(url)) {
            stores.insert(root(url).into(), self.connect(url)?);
        }
        Ok(Arc::clone(&stores[root(url)]))
    }
}

/// A store's own `Debug` may show its credentials.
impl fmt::Debug for CloudStores {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("CloudStores").finish_non_exhaustive()
    }
}
