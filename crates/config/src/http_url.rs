//! A URL in the config, which may carry basic authentication.

use crate::EndpointAddress;
use crate::text_value;
use base64::prelude::BASE64_STANDARD;
use base64::prelude::Engine;
use http::HeaderValue;
use http::Uri;
use http::uri::PathAndQuery;
use percent_encoding::percent_decode_str;
use std::fmt;
use std::str::FromStr;

/// An `http://` or `https://` URL, with optional credentials for basic authentication.
#[derive(Clone, Debug, PartialEq)]
pub struct HttpUrl {
    origin: EndpointAddress,
    /// The path and the query.
    pub target: PathAndQuery,
    /// Basic authentication from the URL's user and password. It is marked as sensitive, so `Debug`
    /// does not show it.
    pub authorization: Option<HeaderValue>,
}

impl FromStr for HttpUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.parse().map(Uri::into_parts).ok();
        let parts =
            parts.and_then(|parts| Some((parts.scheme?, parts.authority?, parts.path_and_query?)));
        let (scheme, authority, target) = parts.ok_or(
            "expected a URL that starts with http:// or https://, with any password percent-encoded",
        )?;
        let mut authority_parts = authority.as_str().rsplitn(2, '@');
        let host_and_port = authority_parts.next().unwrap_or_default();
        let authorization = authority_parts.next().and_then(encode_basic_auth);
        Ok(Self { origin: format!("{scheme}://{host_and_port}").parse()?, target, authorization })
    }
}

/// The `Authorization` header for the percent-encoded `user:password` of a URL (RFC 7617).
fn encode_basic_auth(user_info: &str) -> Option<HeaderValue> {
    let mut credentials: Vec<u8> = percent_decode_str(user_info).collect();
    if !user_info.contains(':') {
        credentials.push(b':');
    }
    let mut value =
        HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(credentials))).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// Omits the credentials and the query, which may contain a secret.
impl fmt::Display for HttpUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.origin, self.target.path())
    }
}

impl HttpUrl {
    /// The scheme, the host and the port.
    pub fn origin(&self) -> &EndpointAddress {
        &self.origin
    }

    /// Returns a copy whose path ends in `suffix`, which is appended unless it is already present.
    pub fn with_path_suffix(&self, suffix: &str) -> Self {
        let base = self.target.path().trim_end_matches('/').trim_end_matches(suffix);
        let query = self.target.query().map(|query| format!("?{query}")).unwrap_or_default();
        let target =
            format!("{base}{suffix}{query}").parse().unwrap_or_else(|_| self.target.clone());
        Self { target, ..self.clone() }
    }
}

text_value!(HttpUrl);
