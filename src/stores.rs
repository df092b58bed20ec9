//! Object stores, made from the environment when a URL first needs one.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use datafusion::common::{Result, plan_err};
use datafusion::execution::object_store::ObjectStoreRegistry;
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use parking_lot::Mutex;
use url::{Position, Url};

/// A registry for a `RuntimeEnv` that makes S3, GCS, Azure and HTTP stores on first use, from the
/// usual environment variables. Each kind needs its cargo feature.
///
/// With it, SQL can reach any bucket that the process's credentials can, and any web server.
#[derive(Default)]
pub struct CloudStores(Mutex<HashMap<String, Arc<dyn ObjectStore>>>);

/// The user name is kept, since Azure's URLs put the container there.
fn root(url: &Url) -> &str {
    &url[..Position::BeforePath]
}

fn connect(url: &Url) -> Result<Arc<dyn ObjectStore>> {
    let root = root(url);
    Ok(match url.scheme() {
        "file" if !url.has_host() => Arc::new(LocalFileSystem::new()),
        #[cfg(feature = "aws")]
        "s3" | "s3a" => {
            Arc::new(object_store::aws::AmazonS3Builder::from_env().with_url(root).build()?)
        }
        #[cfg(feature = "gcp")]
        "gs" => Arc::new(
            object_store::gcp::GoogleCloudStorageBuilder::from_env().with_url(root).build()?,
        ),
        #[cfg(feature = "azure")]
        "az" | "azure" | "adl" | "abfs" | "abfss" => {
            Arc::new(object_store::azure::MicrosoftAzureBuilder::from_env().with_url(root).build()?)
        }
        #[cfg(feature = "http")]
        scheme @ ("http" | "https") => {
            let options = object_store::ClientOptions::new().with_allow_http(scheme == "http");
            Arc::new(
                object_store::http::HttpBuilder::new()
                    .with_url(root)
                    .with_client_options(options)
                    .build()?,
            )
        }
        _ => return plan_err!("{root} is in no kind of store that this build supports"),
    })
}

impl ObjectStoreRegistry for CloudStores {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.0.lock().insert(root(url).into(), store)
    }

    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        let mut stores = self.0.lock();
        if !stores.contains_key(root(url)) {
            stores.insert(root(url).into(), connect(url)?);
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

/// Hides the password and the query, which may hold a signature, of each URL in a message.
pub fn redact(message: &str) -> String {
    let hide = |word: &str| {
        let Some((scheme, rest)) = word.split_once("://") else { return word.to_owned() };
        let spaces = &rest[rest.trim_end().len()..];
        let (rest, query) = match rest.split_once('?') {
            Some((rest, query)) if query.contains('=') => (rest, format!("?***{spaces}")),
            _ => (rest, String::new()),
        };
        let authority = &rest[..rest.find('/').unwrap_or(rest.len())];
        match authority.rfind('@').filter(|&at| authority[..at].contains(':')) {
            Some(at) => format!("{scheme}://***{}{query}", &rest[at..]),
            None => format!("{scheme}://{rest}{query}"),
        }
    };
    message.split_inclusive(char::is_whitespace).map(hide).collect()
}
