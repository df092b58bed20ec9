//! Keeping credentials out of messages.

use std::sync::Arc;

use object_store::Error;

use super::alias::without_tag;

/// Hides the password and the query, which may hold a signature, of each URL in a message.
pub fn redact(message: &str) -> String {
    let hide = |word: &str| {
        let Some((scheme, rest)) = word.split_once("://") else { return word.to_owned() };
        let scheme = without_tag(scheme);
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

/// The credentials of one store. A server that refuses them may quote them in its reply.
#[derive(Clone)]
pub(super) struct Secrets(Arc<[String]>);

impl Secrets {
    pub fn new(values: impl IntoIterator<Item = String>) -> Self {
        Self(values.into_iter().filter(|value| !value.is_empty()).collect())
    }

    /// The same kind of error, without them.
    pub fn hide(&self, mut error: Error) -> Error {
        if let Error::Generic { source, .. }
        | Error::NotFound { source, .. }
        | Error::NotModified { source, .. }
        | Error::AlreadyExists { source, .. }
        | Error::Precondition { source, .. }
        | Error::PermissionDenied { source, .. }
        | Error::Unauthenticated { source, .. } = &mut error
        {
            let text = source.to_string();
            let hide = |text: String, secret: &String| text.replace(secret.as_str(), "***");
            let hidden = self.0.iter().fold(redact(&text), hide);
            if hidden != text {
                *source = hidden.into();
            }
        }
        error
    }
}
