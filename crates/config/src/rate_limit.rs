//! Settings of rate limits, waiting rooms, request deduplication and Redis.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use seawall_store::redis;
use serde::Deserialize;

use super::{
    ConfigDuration, ConfigHeaderName, IpNetwork, NonZeroDuration, OneOrMany, RequestKey,
    ResourceName, Size, SpannedValue, display_inner, keywords, parse_literal, text_value,
};

/// A count per period, such as `"5/s"`, `"600/m"` or `"10/15m"`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    /// The number of requests in one period.
    pub count: NonZeroU32,
    /// The length of the period.
    pub period: Duration,
}

impl Rate {
    /// The rate in requests per second.
    pub fn per_second(self) -> f64 {
        f64::from(self.count.get()) / self.period.as_secs_f64()
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |(count, period): (&str, &str)| {
            let period = seawall_text::parse_period(period)?;
            Some(Self { count: count.trim().replace('_', "").parse().ok()?, period })
        };
        let expected =
            r#"expected a whole number above zero and a period, such as "5/s", "600/m" or "1/10s""#;
        text.split_once('/').and_then(parse).ok_or(expected.into())
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.period.as_millis() {
            1000 => write!(f, "{}/s", self.count),
            60_000 => write!(f, "{}/m", self.count),
            3_600_000 => write!(f, "{}/h", self.count),
            _ => write!(f, "{}/{}", self.count, ConfigDuration(self.period)),
        }
    }
}

keywords!(
    /// A rate limiting algorithm.
    Algorithm {
        /// Allows up to `burst` requests at once, and refills at the rate.
        TokenBucket = "token-bucket",
        /// Delays requests by up to `wait`, so that they are evenly spaced.
        LeakyBucket = "leaky-bucket",
        /// Limits the count in a window that ends at the current time.
        SlidingWindow = "sliding-window",
        /// Limits the count in each of a series of consecutive windows.
        FixedWindow = "fixed-window",
    }
);

/// A rate limit. All routes and upstreams that reference it share its buckets.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RateLimitConfig {
    /// The rate of each bucket in the default tier.
    pub rate: Rate,
    /// The capacity of a token bucket. The default is the rate's count.
    pub burst: Option<NonZeroU32>,
    /// The rate limiting algorithm.
    #[serde(default = "default_algorithm")]
    pub algorithm: Algorithm,
    /// The maximum time by which a leaky bucket delays a request.
    #[serde(default = "default_wait")]
    pub wait: ConfigDuration,
    /// The parts of a request that select its bucket. By default all requests share one bucket.
    #[serde(default)]
    pub key: OneOrMany<RequestKey>,
    /// Additional quotas, by tier name.
    #[serde(default)]
    pub tier: BTreeMap<ResourceName, SpannedValue<TierConfig>>,
    /// The header in which a trusted proxy sends the tier name.
    pub tier_header: Option<ConfigHeaderName>,
    /// The claim of a verified token that names the tier. It takes precedence over `tier_header`.
    pub tier_claim: Option<String>,
    /// Values of `key` that are exempt from the limit.
    #[serde(default)]
    pub exempt: OneOrMany<String>,
    /// Client addresses and CIDR ranges that are exempt from the limit.
    #[serde(default)]
    pub exempt_from: OneOrMany<IpNetwork>,
    /// Count the requests over the limit, but do not reject them.
    #[serde(default)]
    pub shadow: bool,
}

fn default_algorithm() -> Algorithm {
    Algorithm::TokenBucket
}

fn default_wait() -> ConfigDuration {
    parse_literal("2s")
}

/// A quota that replaces a rate limit's default for some callers.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TierConfig {
    /// The rate of each bucket in this tier.
    pub rate: Rate,
    /// The capacity of a token bucket. The default is the rate's count.
    pub burst: Option<NonZeroU32>,
    /// The values of the limit's `key` that belong to this tier.
    #[serde(default)]
    pub keys: OneOrMany<String>,
}

/// A waiting room: callers over the rate receive a ticket, and are admitted in FIFO order.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WaitingRoomConfig {
    /// The rate at which callers are admitted.
    pub rate: Rate,
    /// The number of callers admitted at once while the queue is empty. The default is the rate's
    /// count.
    pub burst: Option<NonZeroU32>,
    /// The maximum wait. A caller who would wait longer is rejected.
    #[serde(default = "default_max_wait")]
    pub max_wait: NonZeroDuration,
}

fn default_max_wait() -> NonZeroDuration {
    parse_literal("1h")
}

/// Request deduplication: a write is executed once for each `Idempotency-Key`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DedupeConfig {
    /// The TTL of an idempotency record.
    pub ttl: NonZeroDuration,
    /// Reject a write that has no idempotency key.
    pub required: bool,
    /// The maximum body size of a request with a key, and of a stored response.
    pub max_body: Size,
}

impl Default for DedupeConfig {
    fn default() -> Self {
        Self { ttl: parse_literal("24h"), required: false, max_body: parse_literal("1MiB") }
    }
}

/// Storage of the idempotency records of all routes.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DedupeStoreConfig {
    /// The maximum total size of the records in the state directory. In Redis, its own maxmemory
    /// applies.
    pub max_size: Size,
}

impl Default for DedupeStoreConfig {
    fn default() -> Self {
        Self { max_size: parse_literal("1GiB") }
    }
}

/// The Redis through which the gateways of a fleet share rate limits and other state.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RedisConfig {
    /// The URL of a single node, of Sentinel or of a Cluster.
    pub url: RedisUrl,
    /// A PEM file with the CA certificates to trust for TLS, instead of the system's.
    pub ca: Option<PathBuf>,
    /// The prefix of every Redis key. Gateways with the same prefix form one fleet.
    #[serde(default = "default_prefix")]
    pub prefix: ResourceName,
}

fn default_prefix() -> ResourceName {
    parse_literal("seawall")
}

/// The URL of a single Redis node, of Sentinel or of a Cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct RedisUrl(
    /// The parsed URL, which may contain credentials.
    pub redis::Url,
);

impl FromStr for RedisUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self).map_err(|error| format!("a Redis URL {error}"))
    }
}

display_inner!(RedisUrl);
text_value!(RedisUrl);
text_value!(Rate);
