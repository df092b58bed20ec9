//! Web servers, and URLs whose query is a signature.

use std::collections::HashMap;
use std::sync::Arc;

use futures::FutureExt;
use object_store::client::{HttpClient, HttpConnector, ReqwestConnector};
use object_store::http::HttpBuilder;
use object_store::path::Path;
use object_store::{ClientOptions, GetOptions, GetRange, ObjectStore, Result};
use parking_lot::Mutex;
use url::Url;

use super::fixed::{Fetch, FixedFiles};
use super::options::{Options, digest};
use super::root;

/// The connections of one registry. Each presigned URL is a store, and they should share those.
#[derive(Default)]
pub(super) struct Clients {
    plain: SharedClient,
    secure: SharedClient,
}

#[derive(Clone, Debug, Default)]
struct SharedClient(Arc<Mutex<Option<HttpClient>>>);

impl HttpConnector for SharedClient {
    fn connect(&self, options: &ClientOptions) -> Result<HttpClient> {
        let mut shared = self.0.lock();
        let client = match shared.clone() {
            Some(client) => client,
            None => ReqwestConnector::default().connect(options)?,
        };
        Ok(shared.insert(client).clone())
    }
}

impl Clients {
    /// The server of `url` or, if that has a query, just its file.
    pub fn connect(&self, url: &Url, options: &Options) -> Result<Arc<dyn ObjectStore>> {
        let is_plain = url.scheme() == "http";
        let builder = HttpBuilder::new()
            .with_client_options(ClientOptions::new().with_allow_http(is_plain))
            .with_http_connector(if is_plain { self.plain.clone() } else { self.secure.clone() });
        let builder = options.apply(builder, HttpBuilder::with_config);
        if url.query().is_none() {
            return Ok(Arc::new(builder.with_url(root(url)).build()?));
        }
        // The empty path of this store is the URL exactly as it was signed.
        let store = Arc::new(builder.with_url(url.as_str()).build()?);
        let fetch: Fetch = Box::new(move |mut request: GetOptions| {
            // A signature is for one method. The reply to a range also gives the file's size.
            if std::mem::take(&mut request.head) {
                request.range = Some(GetRange::Bounded(0..1));
            }
            let store = Arc::clone(&store);
            async move { store.get_opts(&Path::default(), request).await }.boxed()
        });
        let files = HashMap::from([(Path::from_url_path(url.path())?, fetch)]);
        Ok(Arc::new(FixedFiles { tag: digest(url.as_str()), files }))
    }
}
