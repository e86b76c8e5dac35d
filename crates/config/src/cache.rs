//! Settings of the response cache.

use std::fmt;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use seawall_policy::cache::FreshnessOptions;
use serde::Deserialize;

use super::{
    ConfigDuration, ConfigHeaderName, NonZeroDuration, OneOrMany, Rate, Ratio, RedisUrl,
    RequestKey, Size, SpannedValue, parse_literal, text_value,
};
use crate::HttpUrl;

/// Settings of the response cache, which all routes share.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CacheConfig {
    /// The size limit of the L1 cache, which is in this process.
    pub memory: Size,
    /// The maximum number of L1 entries. By default only `memory` limits them.
    pub entries: Option<NonZeroU32>,
    /// The maximum size of a cached body. A larger response is streamed and not stored.
    pub max_body: Size,
    /// Request headers that identify no user. A trailing `*` matches any suffix.
    pub ignore_headers: SpannedValue<OneOrMany<ConfigHeaderName>>,
    /// Forward Surrogate-Key and Cache-Tag to clients, for a downstream CDN that purges by them.
    pub forward_tags: bool,
    /// The URL of a separate Redis for the L2 cache. The default is the one in `[redis]`.
    pub redis: Option<SpannedValue<RedisUrl>>,
    /// The size limit of the L2 cache, for the whole fleet.
    pub redis_memory: Size,
    /// The timeout of an L2 lookup, after which the request continues without it.
    pub redis_timeout: NonZeroDuration,
    /// A file of URLs to prefetch at startup and after each reload.
    pub warm: Option<SpannedValue<PathBuf>>,
    /// The rate at which the URLs in `warm` are fetched.
    pub warm_rate: Rate,
}

impl Default for CacheConfig {
    fn default() -> Self {
        Self {
            memory: parse_literal("256MiB"),
            entries: None,
            max_body: parse_literal("8MiB"),
            ignore_headers: SpannedValue::default(),
            forward_tags: false,
            redis: None,
            redis_memory: parse_literal("256MiB"),
            redis_timeout: NonZeroDuration(seawall_store::cache::RedisCache::DEFAULT_TIMEOUT),
            warm: None,
            warm_rate: parse_literal("10/s"),
        }
    }
}

/// Caching for one route. An empty table caches by the upstream's response headers alone.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RouteCacheConfig {
    /// The maximum TTL of a response whose headers give no freshness lifetime.
    pub ttl: Option<NonZeroDuration>,
    /// The TTL of such a response with status 404 or 410, if it is shorter than `ttl`.
    pub missing_ttl: ConfigDuration,
    /// TTL jitter: each such TTL is shortened at random by up to this percentage.
    pub spread: Ratio,
    /// Additional parts of the request to include in the cache key.
    pub key: OneOrMany<RequestKey>,
    /// Query parameters to exclude from the cache key. A trailing `*` matches any suffix.
    pub ignore_query: OneOrMany<String>,
    /// With Redis, the maximum TTL of an L1 entry. "0s" disables the L1 cache.
    pub local: ConfigDuration,
    /// A list of the ids that exist, to protect the upstream from requests for other ids.
    pub known: Option<SpannedValue<KnownIdsConfig>>,
}

impl Default for RouteCacheConfig {
    fn default() -> Self {
        let options = FreshnessOptions::default();
        Self {
            ttl: None,
            missing_ttl: ConfigDuration(options.negative_ttl),
            spread: Ratio(options.jitter),
            key: OneOrMany::default(),
            ignore_query: OneOrMany::default(),
            local: parse_literal("5s"),
            known: None,
        }
    }
}

/// The ids that exist. Requests for other ids reach the upstream only at a limited rate.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KnownIdsConfig {
    /// The file or URL of the list, with one id on each line.
    pub from: ListSource,
    /// The part of a request that contains its id. The default is the first segment below the
    /// route's path.
    pub id: Option<RequestKey>,
    /// The interval at which the list is reloaded.
    #[serde(default = "default_reload_interval")]
    pub every: NonZeroDuration,
    /// The rate at which requests for unlisted ids are still forwarded.
    #[serde(default = "default_miss_rate")]
    pub misses: Rate,
}

fn default_reload_interval() -> NonZeroDuration {
    parse_literal("5m")
}

fn default_miss_rate() -> Rate {
    parse_literal("10/s")
}

/// Where a list of ids is loaded from.
#[derive(Clone, Debug, PartialEq)]
pub enum ListSource {
    /// A file, relative to the config's directory.
    File(PathBuf),
    /// An HTTP or HTTPS URL.
    Url(HttpUrl),
}

impl FromStr for ListSource {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("://") { text.parse().map(Self::Url) } else { Ok(Self::File(text.into())) }
    }
}

impl fmt::Display for ListSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Url(url) => url.fmt(f),
        }
    }
}

text_value!(ListSource);
