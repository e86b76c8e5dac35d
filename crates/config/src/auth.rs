//! Settings of authentication: an external service, and JSON Web Tokens.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{ConfigHeaderName, HttpUrl, ListSource, NonZeroDuration, OneOrMany, parse_literal};

/// A service that decides whether each request of a route is allowed.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ForwardAuthConfig {
    /// The URL that gets a GET with the request's headers. A 2xx response allows the request.
    pub url: HttpUrl,
    /// The headers of that response that are added to the request. Clients cannot send them.
    #[serde(default)]
    pub copy_headers: OneOrMany<ConfigHeaderName>,
    /// The timeout for that response.
    #[serde(default = "default_timeout")]
    pub timeout: NonZeroDuration,
}

fn default_timeout() -> NonZeroDuration {
    parse_literal("5s")
}

impl From<HttpUrl> for ForwardAuthConfig {
    fn from(url: HttpUrl) -> Self {
        Self { url, copy_headers: OneOrMany::default(), timeout: default_timeout() }
    }
}

/// The verification of the JSON Web Token in `Authorization: Bearer`.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JwtConfig {
    /// The file or the URL of the JSON Web Key Set.
    pub jwks: ListSource,
    /// The value that `iss` must have.
    pub issuer: Option<String>,
    /// A value that `aud` must have.
    pub audience: Option<String>,
}
