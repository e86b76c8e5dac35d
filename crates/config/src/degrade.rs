//! Settings for graceful degradation: fallbacks, deferred writes, resource pressure and plans.

use std::fmt;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use seawall_policy::pressure::PressureOptions;
use seawall_text::Selector;
use serde::{Deserialize, Serialize};

use super::{
    ConfigHeaderValue, NonZeroDuration, OneOrMany, Rate, Ratio, ResourceName, ResponseStatus,
    ScalarOrTable, Size, SpannedValue, display_inner, keywords, parse_literal, text_value,
};
use crate::HttpUrl;

keywords!(
    /// The short form of a fallback.
    FallbackKeyword {
        /// Serve a cached response that is stale by up to one hour.
        Stale = "stale",
        /// Spool the write, and deliver it when the upstream recovers.
        Defer = "defer",
    }
);

/// What a request receives when its upstream cannot serve it: exactly one of a stale response,
/// another upstream, a direct response or deferral.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FallbackConfig {
    /// Serve the last successful response, up to this long after it expired.
    pub stale: Option<NonZeroDuration>,
    /// Forward the request to this upstream instead.
    pub upstream: Option<ResourceName>,
    /// The status of a direct response. The default is 200.
    pub status: Option<ResponseStatus>,
    /// The body of a direct response. The default is empty.
    pub body: Option<String>,
    /// The Content-Type of a direct response. The default is JSON or plain text, by the body.
    pub content_type: Option<ConfigHeaderValue>,
    /// Whether the write is deferred. Only the keyword "defer" sets it.
    #[serde(skip)]
    pub defer: bool,
}

impl From<FallbackKeyword> for FallbackConfig {
    fn from(keyword: FallbackKeyword) -> Self {
        match keyword {
            FallbackKeyword::Stale => Self { stale: Some(parse_literal("1h")), ..Self::default() },
            FallbackKeyword::Defer => Self { defer: true, ..Self::default() },
        }
    }
}

/// Size limits for deferred writes.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DeferConfig {
    /// The maximum total size of all pending and dead-lettered writes.
    pub max_size: Size,
    /// The maximum body size of one write.
    pub max_body: Size,
}

impl Default for DeferConfig {
    fn default() -> Self {
        Self { max_size: parse_literal("1GiB"), max_body: parse_literal("1MiB") }
    }
}

/// Resource signals that degrade routes in order of priority.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PressureConfig {
    /// The source of CPU utilization: "host", "cgroup" or "cgroup:DIRECTORY".
    pub cpu: Option<CpuSource>,
    /// A metric of the upstream's CPU utilization, used instead of `cpu`.
    pub cpu_gauge: Option<GaugeConfig>,
    /// A metric of the utilization of a pool, such as a connection pool.
    pub pool_gauge: Option<GaugeConfig>,
    /// Low-priority routes are degraded while any of these dependencies is down.
    pub dependencies: SpannedValue<OneOrMany<ResourceName>>,
    /// The CPU utilization above which low-priority routes are degraded.
    pub low_above_cpu: Ratio,
    /// The CPU utilization above which normal-priority routes are degraded too.
    pub normal_above_cpu: Ratio,
    /// The pool utilization above which normal-priority routes are degraded too.
    pub normal_above_pool: Ratio,
}

impl Default for PressureConfig {
    fn default() -> Self {
        let PressureOptions {
            low_cpu_threshold: low_above_cpu,
            normal_cpu_threshold: normal_above_cpu,
            normal_pool_threshold: normal_above_pool,
        } = PressureOptions::default();
        Self {
            cpu: None,
            cpu_gauge: None,
            pool_gauge: None,
            dependencies: SpannedValue::default(),
            low_above_cpu: Ratio(low_above_cpu),
            normal_above_cpu: Ratio(normal_above_cpu),
            normal_above_pool: Ratio(normal_above_pool),
        }
    }
}

/// The source of CPU utilization.
#[derive(Clone, Debug)]
pub enum CpuSource {
    /// All CPUs of the host.
    Host,
    /// The version 2 cgroup in this directory, or this process's cgroup if `None`.
    Cgroup(Option<PathBuf>),
}

impl FromStr for CpuSource {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text.to_ascii_lowercase().as_str(), text.strip_prefix("cgroup:")) {
            ("host", _) => Ok(Self::Host),
            ("cgroup", _) => Ok(Self::Cgroup(None)),
            (_, Some(directory)) => Ok(Self::Cgroup(Some(directory.into()))),
            _ => Err(r#"expected "host", "cgroup" or "cgroup:DIRECTORY""#.into()),
        }
    }
}

impl fmt::Display for CpuSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::Cgroup(None) => f.write_str("cgroup"),
            Self::Cgroup(Some(directory)) => write!(f, "cgroup:{}", directory.display()),
        }
    }
}

text_value!(CpuSource);

/// A utilization metric to scrape from a Prometheus endpoint.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GaugeConfig {
    /// The URL to scrape.
    pub url: HttpUrl,
    /// The metric's name, with any labels that must match. Of several series, the highest is used.
    pub metric: MetricSelector,
    /// The value that corresponds to 100% utilization.
    #[serde(default = "default_full_scale")]
    pub full: NonZeroU32,
}

/// A Prometheus series selector.
#[derive(Clone, Debug)]
pub struct MetricSelector(
    /// The metric's name and the labels that must match.
    pub Selector,
);

impl FromStr for MetricSelector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self(text.parse()?))
    }
}

display_inner!(MetricSelector);
text_value!(MetricSelector);

fn default_full_scale() -> NonZeroU32 {
    NonZeroU32::MIN
}

/// A set of override actions that are applied and reverted together.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PlanConfig {
    /// The actions. A plan cannot contain another plan.
    pub actions: Vec<SpannedValue<OverrideAction>>,
}

keywords!(
    /// The type of a runtime override. The keywords are part of the stored format.
    ActionKind {
        /// Serve a route's fallback instead of calling its upstream.
        Degrade = "degrade",
        /// Turn off a feature that is not a route.
        Switch = "switch",
        /// Replace the default quota of a rate limit.
        Limit = "limit",
        /// Count what an upstream's admission control would reject, and reject nothing.
        Observe = "observe",
        /// Reject the clients in an IP range.
        Deny = "deny",
        /// Remove an endpoint from load balancing.
        Drain = "drain",
        /// Remove all endpoints of a zone from load balancing.
        DrainZone = "drain-zone",
        /// Pin the percentage of callers that a route's canary receives.
        Canary = "canary",
        /// Apply all actions of a plan.
        Plan = "plan",
    }
);

/// A runtime override that an operator can set. It is also part of the stored format.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OverrideAction {
    /// The type of the override.
    pub action: ActionKind,
    /// The route, switch, limit, upstream, address, endpoint, zone or plan that it applies to.
    pub target: String,
    /// The percentage of callers, for `degrade`, `switch` and `canary`. The default is 100%.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<Ratio>,
    /// The new rate, for `limit`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<Rate>,
    /// The new burst size, for `limit`. The default is the rate's count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub burst: Option<NonZeroU32>,
}

impl fmt::Display for OverrideAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.action, self.target.escape_debug())?;
        if let Some(share) = self.share {
            write!(f, " {share}")?;
        }
        if let Some(rate) = self.rate {
            write!(f, " {rate}")?;
        }
        if let Some(burst) = self.burst {
            write!(f, " burst {burst}")?;
        }
        Ok(())
    }
}

/// The fallbacks of a route in order, each written as a keyword or a table.
pub type FallbackList = SpannedValue<OneOrMany<ScalarOrTable<FallbackKeyword, FallbackConfig>>>;
