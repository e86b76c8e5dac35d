//! Settings of a route's content: static files, CORS and buffering.

use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    ConfigDuration, ConfigHeaderName, HostPattern, HttpMethod, OneOrMany, display_inner, host,
    keywords, parse_literal, text_value,
};

/// The files that a route serves.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StaticFilesConfig {
    /// The directory that the route's `path` stands for.
    pub root: PathBuf,
    /// A file in `root` that is served in place of a missing one, as a single-page app needs.
    pub fallback: Option<String>,
}

impl From<PathBuf> for StaticFilesConfig {
    fn from(root: PathBuf) -> Self {
        Self { root, fallback: None }
    }
}

/// The cross-origin requests that browsers may send to a route.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CorsConfig {
    /// The allowed origins, such as `https://app.example.com`, `https://*.example.com` or `*`.
    pub origins: OneOrMany<OriginPattern>,
    /// The allowed methods. The default is all that the route matches.
    #[serde(default)]
    pub methods: OneOrMany<HttpMethod>,
    /// The allowed request headers. The default is all.
    #[serde(default)]
    pub headers: OneOrMany<ConfigHeaderName>,
    /// The response headers that scripts may read, besides those that explain a rejection.
    #[serde(default)]
    pub expose_headers: OneOrMany<ConfigHeaderName>,
    /// Allow requests with cookies.
    #[serde(default)]
    pub credentials: bool,
    /// How long a browser may reuse the response to a preflight.
    #[serde(default = "default_max_age")]
    pub max_age: ConfigDuration,
}

fn default_max_age() -> ConfigDuration {
    parse_literal("10m")
}

/// An origin, a pattern for the subdomains of one, or `*`.
#[derive(Clone, Debug)]
pub struct OriginPattern(
    /// As a browser serializes it: in lower case, with no default port and no trailing slash.
    pub String,
);

impl OriginPattern {
    /// Whether it is `*`.
    pub fn is_any(&self) -> bool {
        self.0 == "*"
    }

    /// Whether it covers `origin`, the value of an `Origin` header.
    pub fn matches_origin(&self, origin: &str) -> bool {
        let Some((prefix, suffix)) = self.0.split_once('*') else { return self.0 == origin };
        let subdomain = origin.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix));
        let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        self.is_any() || subdomain.is_some_and(|name| name.bytes().all(is_name_byte))
    }
}

impl FromStr for OriginPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let origin = text.trim_end_matches('/').to_ascii_lowercase();
        let is_valid = origin.split_once("://").is_some_and(|(scheme, authority)| {
            !scheme.contains('*') && host::split_port(authority).0.parse::<HostPattern>().is_ok()
        });
        if !is_valid && origin != "*" {
            let examples = r#""https://app.example.com", "https://*.example.com" or "*""#;
            return Err(format!("expected an origin with no path, such as {examples}"));
        }
        let default_port = if origin.starts_with("https:") { ":443" } else { ":80" };
        Ok(Self(origin.strip_suffix(default_port).unwrap_or(&origin).into()))
    }
}

display_inner!(OriginPattern);
text_value!(OriginPattern);

keywords!(
    /// Whether a route's bodies are buffered, so that a slow client holds no worker of the upstream.
    Buffering {
        /// All are, except those of gRPC, tunnels and event streams.
        Auto = "auto",
        /// Bodies stream in both directions at once.
        Off = "off",
    }
);
