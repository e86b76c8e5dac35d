//! The top callers and request classes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Resource;

/// The callers and request classes that used the most on this gateway in the last minute.
///
/// Each list has the first eight by requests, by service time and by rejections, in descending
/// order of requests. The figures in a list are lower bounds.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct TopUsage {
    /// The usage of all requests.
    pub total: Usage,
    /// The top client addresses.
    pub addresses: Vec<CallerUsage>,
    /// The top caller keys, each from any address.
    pub keys: Vec<CallerUsage>,
    /// The top request classes.
    pub classes: Vec<ClassUsage>,
    /// The peers that forwarded most requests, and are not in `trusted_proxies`.
    pub untrusted_proxies: Vec<String>,
}

impl Resource for TopUsage {
    const PATH: &str = "/api/top";
}

/// What a group of requests has used.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct Usage {
    /// The number of requests, rejected ones included.
    #[serde(rename = "requests")]
    pub request_count: u64,
    /// The time that the requests spent at an upstream, in milliseconds.
    pub service_time_ms: f64,
    /// The number of requests that were shed, or that Seawall rejected with 403, 429 or 503.
    #[serde(rename = "rejections")]
    pub rejection_count: u64,
}

/// The usage of a client address or a caller key.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct CallerUsage {
    /// An IPv4 address, an IPv6 /64 range, or eight hexadecimal digits of a key's hash.
    pub caller: String,
    /// Whether it has more than half of the requests or of the service time.
    #[serde(rename = "dominant")]
    pub is_dominant: bool,
    /// Its usage.
    #[serde(flatten)]
    pub usage: Usage,
}

/// The usage of a request class.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct ClassUsage {
    /// The name of its route.
    pub route: String,
    /// Its method and path template, such as `GET /users/*`.
    pub class: String,
    /// Its usage.
    #[serde(flatten)]
    pub usage: Usage,
}
