//! Settings of automatic certificates (ACME, RFC 8555).

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{HostPattern, HttpUrl, OneOrMany, parse_literal};

const LETS_ENCRYPT_URL: &str = "https://acme-v02.api.letsencrypt.org/directory";

/// A certificate that is obtained and renewed through ACME.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AcmeConfig {
    /// The DNS names of the certificate. Each must lead to this gateway.
    pub domains: OneOrMany<HostPattern>,
    /// The directory of the certificate authority, whose terms of service are accepted.
    #[serde(default = "default_directory_url")]
    pub directory_url: HttpUrl,
    /// A PEM file with the CA certificate for that URL. The default is the system's roots.
    pub ca: Option<PathBuf>,
    /// A contact address for a new account.
    pub email: Option<String>,
}

fn default_directory_url() -> HttpUrl {
    parse_literal(LETS_ENCRYPT_URL)
}
