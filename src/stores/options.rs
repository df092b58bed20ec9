//! A caller's configuration of its stores, on top of the environment's.

use std::hash::{BuildHasher, Hash, RandomState};
use std::str::FromStr;
use std::sync::LazyLock;

use datafusion::common::{Result, plan_err};
use url::Url;

use super::root;
use super::secrets::Secrets;

/// The starts of the environment variables that configure stores, in lower case.
const PREFIXES: [&str; 3] = ["aws_", "azure_", "google_"];
/// A part of a URL's query that is shorter than this is no signature or token.
const SHORTEST_SIGNATURE: usize = 12;

/// Keys as `object_store` spells them, and their values. It has no `Debug`, which would show those.
#[derive(Clone, Default)]
pub(super) struct Options(Vec<(String, String)>);

/// A number that tells values apart within this process, and says nothing of them.
pub(super) fn digest(value: impl Hash) -> u64 {
    static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEYS.hash_one(value)
}

/// It also takes the `aws.region` of DataFusion's own command, and the S3 keys of pandas.
fn canonical(key: &str) -> String {
    match key.to_ascii_lowercase().as_str() {
        "key" => "aws_access_key_id".into(),
        "secret" => "aws_secret_access_key".into(),
        "anon" => "skip_signature".into(),
        other => other.replace('.', "_"),
    }
}

fn parses<K: FromStr>(key: &str) -> bool {
    key.parse::<K>().is_ok()
}

/// Whether some kind of store in this build takes the key.
pub(super) fn is_known(key: &str) -> bool {
    let kinds: &[fn(&str) -> bool] = &[
        #[cfg(feature = "aws")]
        parses::<object_store::aws::AmazonS3ConfigKey>,
        #[cfg(feature = "azure")]
        parses::<object_store::azure::AzureConfigKey>,
        #[cfg(feature = "gcp")]
        parses::<object_store::gcp::GoogleConfigKey>,
        #[cfg(feature = "http")]
        parses::<object_store::ClientConfigKey>,
    ];
    let key = canonical(key);
    kinds.iter().any(|takes| takes(&key))
}

fn is_secret(key: &str) -> bool {
    ["key", "token", "secret", "service_account", "credentials"].iter().any(|own| key.contains(own))
}

/// Whether it says who is asking, as the key that encrypts a bucket does not.
fn is_credential(key: &str) -> bool {
    is_secret(key) && !key.contains("sse_") && !key.contains("encryption")
}

/// The variables that configure stores, as keys, in the order of those.
fn environment() -> Vec<(String, String)> {
    let mut pairs = Vec::from_iter(std::env::vars_os().filter_map(|(name, value)| {
        let key = name.to_str()?.to_ascii_lowercase();
        let is_ours = PREFIXES.iter().any(|prefix| key.starts_with(prefix));
        is_ours.then_some((key, value.into_string().ok()?))
    }));
    pairs.sort_unstable();
    pairs
}

impl Options {
    pub fn try_new(given: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        let mut pairs = Vec::new();
        for (name, value) in given {
            if !is_known(&name) {
                return plan_err!(
                    "{name} is not a storage option, as aws_access_key_id and aws_region are"
                );
            }
            let key = canonical(&name);
            // These go into a request's headers. A service account's key is JSON, and does not.
            let is_header = key.contains("access_key") || key.ends_with("token");
            if is_header && value.contains(char::is_control) {
                return plan_err!("the storage option {name} has a line break or the like in it");
            }
            // Whoever gives such an endpoint means it. An `allow_http` of their own comes later.
            if (key.contains("endpoint") || key.ends_with("base_url")) && value.starts_with("http:")
            {
                pairs.insert(0, ("allow_http".to_owned(), "true".to_owned()));
            }
            pairs.push((key, value));
        }
        Ok(Self(pairs))
    }

    /// `builder` with those of the options that are keys of its kind.
    pub fn apply<B, K: FromStr>(&self, builder: B, set: impl Fn(B, K, String) -> B) -> B {
        self.0.iter().fold(builder, |builder, (key, value)| match key.parse() {
            Ok(key) => set(builder, key, value.clone()),
            Err(_) => builder,
        })
    }

    /// A builder with the variables that start with `prefix`, and then the options.
    pub fn builder<B: Default, K: FromStr>(
        &self,
        prefix: &str,
        from_env: fn() -> B,
        set: impl Fn(B, K, String) -> B,
    ) -> B {
        if !self.0.iter().any(|(key, _)| is_credential(key) && parses::<K>(key)) {
            return self.apply(from_env(), set);
        }
        // The environment's session token, say, would spoil the keys that were given.
        let mut inherited = environment();
        inherited.retain(|(key, _)| key.starts_with(prefix) && !is_credential(key));
        self.apply(Self(inherited).apply(B::default(), &set), &set)
    }

    /// Differs between any two stores that may have different files at one path.
    pub fn fingerprint(&self, url: &Url) -> u64 {
        let whole = url.query().map(|_| url.as_str());
        digest((root(url), whole, &self.0, environment()))
    }

    /// What the errors of the store at `url` must not show.
    pub fn secrets(&self, url: &Url) -> Secrets {
        let configured = self.0.iter().cloned().chain(environment());
        let configured = configured.filter(|(key, _)| is_secret(key) && is_known(key));
        let encoded = url.query().into_iter().flat_map(|query| query.split(['&', '=']));
        let decoded = url.query_pairs().map(|(_, value)| value.into_owned());
        let signed = encoded.map(str::to_owned).chain(decoded);
        let signed = signed.filter(|value| value.len() >= SHORTEST_SIGNATURE);
        Secrets::new(configured.map(|(_, value)| value).chain(signed))
    }
}
