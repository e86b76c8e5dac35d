//! Cache purges and statistics.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ChangeResponse, Command};

/// The entries to purge. A URL with no host matches every host.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PurgeRequest {
    /// Every variant of one URL.
    Url(String),
    /// A path prefix, matched by whole segments.
    Prefix(String),
    /// Every response that lists this tag in `Cache-Tag` or `Surrogate-Key`.
    Tag(String),
}

impl Command for PurgeRequest {
    const PATH: &str = "/api/purge";
    type Response = ChangeResponse;
}

/// A frequently requested cache entry.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct HotKey {
    /// The URL of the entry.
    pub url: String,
    /// Its recent hit rate.
    pub hits_per_second: u32,
}

/// An unrecognized request header that made a route's responses uncacheable.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct PrivateHeader {
    /// The name of the route.
    pub route: String,
    /// The name of the header.
    pub header: String,
    /// The number of responses that were not cached.
    #[serde(rename = "responses")]
    pub response_count: u64,
}

/// The size of the L1 cache.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct CacheUsage {
    /// The number of entries.
    #[serde(rename = "entries")]
    pub entry_count: usize,
    /// Their total size in bytes.
    #[serde(rename = "bytes")]
    pub used_bytes: u64,
}
