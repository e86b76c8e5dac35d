//! Target URL and request headers. Errors never quote their input, which may contain a secret.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::Context;
use http::{HeaderMap, HeaderName, HeaderValue, Uri, header};
use seawall_wire::tls::{Roots, TlsClientConfig};
use seawall_wire::{ConnectTarget, Protocol};
use serde::Deserialize;

/// The request timeout usually expires before this one.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Far more than servers accept, and low enough that two sets fit in one `HeaderMap`.
const MAX_HEADER_COUNT: usize = 1000;

/// An `http` or `https` URL. `Display` omits the query.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Url {
    is_tls: bool,
    authority: String,
    host: String,
    port: u16,
    pub(crate) path: String,
    pub(crate) query: Option<String>,
}

impl FromStr for Url {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const INVALID_URL: &str = "expected a URL such as http://127.0.0.1:8080/path";
        let absolute_url =
            if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
        let uri: Uri = absolute_url.parse().or(Err(INVALID_URL))?;
        let authority =
            uri.authority().filter(|authority| !authority.host().is_empty()).ok_or(INVALID_URL)?;
        if authority.as_str().contains('@') {
            return Err("a URL must not contain credentials: send an Authorization header instead");
        }
        let is_tls = match uri.scheme_str() {
            Some("http") => false,
            Some("https") => true,
            _ => return Err(INVALID_URL),
        };
        let default_port = if is_tls { 443 } else { 80 };
        let has_port = authority.as_str() != authority.host();
        Ok(Self {
            is_tls,
            authority: authority.to_string(),
            host: authority.host().trim_matches(['[', ']']).into(),
            port: if has_port { authority.port_u16().ok_or(INVALID_URL)? } else { default_port },
            path: uri.path().into(),
            query: uri.query().map(Into::into),
        })
    }
}

impl TryFrom<String> for Url {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.is_tls { "https" } else { "http" };
        let query = if self.query.is_some() { "?…" } else { "" };
        write!(f, "{scheme}://{}{}{query}", self.authority, self.path)
    }
}

/// Headers to send with each request.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Headers(pub(crate) HeaderMap);

/// Reason why a set of [`Headers`] is invalid.
#[derive(Debug, thiserror::Error)]
pub enum HeadersError {
    /// A line is not a valid `Name: value` pair.
    #[error(r#"expected "Name: value""#)]
    InvalidLine,
    /// A TOML value is not a table of valid header names and values.
    #[error(r#"expected headers such as {{ accept = "text/html" }}, each on one line"#)]
    InvalidTable,
    /// The set exceeds the maximum header count.
    #[error("{count} headers exceed the limit of 1,000 headers")]
    TooMany {
        /// Number of headers in the set.
        count: usize,
    },
}

impl Headers {
    /// Parses lines of the form `Name: value`.
    pub fn parse(lines: &[String]) -> Result<Self, HeadersError> {
        let parse_line = |line: &String| {
            let (name, value) = line.split_once(':')?;
            parse_header(name, value)
        };
        let pairs: Option<Vec<_>> = lines.iter().map(parse_line).collect();
        Self::from_pairs(pairs.ok_or(HeadersError::InvalidLine)?)
    }

    fn from_pairs(pairs: Vec<(HeaderName, HeaderValue)>) -> Result<Self, HeadersError> {
        match pairs.len() {
            ..=MAX_HEADER_COUNT => Ok(Self(pairs.into_iter().collect())),
            count => Err(HeadersError::TooMany { count }),
        }
    }

    /// Returns a copy in which `overrides` replace the headers of the same name.
    pub fn with_overrides(&self, overrides: &Self) -> Self {
        let mut merged = self.0.clone();
        merged.extend(overrides.0.clone());
        Self(merged)
    }

    pub(crate) fn get_host(&self) -> Option<&str> {
        self.0.get(header::HOST)?.to_str().ok()
    }
}

fn parse_header(name: &str, value: &str) -> Option<(HeaderName, HeaderValue)> {
    name.parse().ok().zip(value.trim().parse().ok())
}

impl TryFrom<toml::Value> for Headers {
    type Error = HeadersError;

    fn try_from(table: toml::Value) -> Result<Self, Self::Error> {
        let entries: BTreeMap<String, String> =
            table.try_into().map_err(|_| HeadersError::InvalidTable)?;
        let pairs: Option<Vec<_>> =
            entries.iter().map(|(name, value)| parse_header(name, value)).collect();
        Self::from_pairs(pairs.ok_or(HeadersError::InvalidTable)?)
    }
}

/// A URL whose host is resolved once. All requests of a run go to that one address.
#[derive(Clone)]
pub struct LoadTarget {
    /// The URL before resolution.
    pub url: Url,
    pub(crate) connect_target: ConnectTarget,
    pub(crate) protocol: Protocol,
}

impl LoadTarget {
    /// Resolves the host of `url`. For `https`, `roots` selects the trusted certificates.
    pub async fn resolve(url: Url, protocol: Protocol, roots: Roots<'_>) -> anyhow::Result<Self> {
        let address = seawall_wire::resolve_reachable(&url.host, url.port).await;
        let connect_target = ConnectTarget {
            address: address.with_context(|| format!("cannot resolve {}", url.host))?,
            authority: url.authority.clone(),
            tls: url
                .is_tls
                .then(|| TlsClientConfig::new(roots, None)?.for_server_name(&url.host))
                .transpose()?,
            connect_timeout: CONNECT_TIMEOUT,
        };
        Ok(Self { url, connect_target, protocol })
    }
}
