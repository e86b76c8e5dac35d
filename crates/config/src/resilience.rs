//! Settings of sharding, health checks, retries, circuit breakers and backend selection.
//!
//! The defaults of retries, circuit breakers and canaries come from the policy crate.

use std::collections::BTreeMap;
use std::num::{NonZeroU8, NonZeroU32};
use std::str::FromStr;

use http::uri::PathAndQuery;
use schemars::JsonSchema;
use seawall_policy::{breaker, canary, retry};
use serde::{Deserialize, Serialize};

use super::{
    ConfigDuration, NonZeroDuration, OneOrMany, Ratio, RequestKey, ResourceName, SpannedValue,
    display_inner, parse_literal, text_value,
};

/// Sharding: selects the endpoint by a consistent hash of a part of the request.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ShardConfig {
    /// The part of the request to hash.
    pub key: RequestKey,
    /// Fail a request rather than send it to an endpoint that does not own its key.
    #[serde(default)]
    pub strict: bool,
}

impl From<RequestKey> for ShardConfig {
    fn from(key: RequestKey) -> Self {
        Self { key, strict: false }
    }
}

/// Active health checks. A status from 200 to 399 is healthy.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HealthCheckConfig {
    /// The path to GET. A gRPC server is detected, and gets `grpc.health.v1.Health/Check` instead.
    pub path: RequestTarget,
    /// The Host to send. The default is the one that the upstream's routes send.
    pub host: Option<HostHeader>,
    /// The service to name in a gRPC check. With it, every check is a gRPC check.
    pub grpc_service: Option<String>,
    /// The interval between checks of each endpoint.
    pub every: NonZeroDuration,
    /// The timeout of one check.
    pub timeout: NonZeroDuration,
}

impl Default for HealthCheckConfig {
    fn default() -> Self {
        Self {
            path: parse_literal("/healthz"),
            host: None,
            grpc_service: None,
            every: parse_literal("1s"),
            timeout: parse_literal("2s"),
        }
    }
}

/// The value of a `Host` header.
#[derive(Clone, Debug)]
pub struct HostHeader(
    /// The host and optional port, without user information.
    pub http::uri::Authority,
);

impl FromStr for HostHeader {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let authority = text.parse().ok().filter(|_| !text.contains('@'));
        authority.map(Self).ok_or(r#"expected a host name, such as "shop.example.com""#.into())
    }
}

display_inner!(HostHeader);
text_value!(HostHeader);

/// A request target in origin form: an absolute path with an optional query.
#[derive(Clone, Debug)]
pub struct RequestTarget(
    /// The path and query, starting with `/`.
    pub PathAndQuery,
);

impl FromStr for RequestTarget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let target = text.parse().ok().filter(|_| text.starts_with('/'));
        target.map(Self).ok_or(r#"expected a path, such as "/healthz""#.into())
    }
}

display_inner!(RequestTarget);
text_value!(RequestTarget);

/// Retries of failed requests that are safe to send again.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RetryConfig {
    /// The maximum number of attempts for one request, including the first. 1 disables retries.
    pub attempts: NonZeroU8,
    /// The retry budget: the maximum extra load from retries, as a percentage of requests.
    pub budget: Ratio,
    /// The number of retries that the budget allows before any request has added to it.
    pub reserve: u32,
    /// The maximum backoff before the first retry.
    pub backoff: ConfigDuration,
}

impl Default for RetryConfig {
    fn default() -> Self {
        let retry::RetryOptions { max_attempts: attempts, budget_ratio: share, reserve, backoff } =
            retry::RetryOptions::default();
        let attempts = NonZeroU8::new(attempts as u8).unwrap_or(NonZeroU8::MIN);
        Self { attempts, budget: Ratio(share), reserve, backoff: ConfigDuration(backoff) }
    }
}

impl From<&RetryConfig> for retry::RetryOptions {
    fn from(&RetryConfig { attempts, budget, reserve, backoff }: &RetryConfig) -> Self {
        Self {
            max_attempts: attempts.get().into(),
            budget_ratio: budget.0,
            reserve,
            backoff: backoff.0,
        }
    }
}

/// A non-empty list of strictly increasing percentages.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "OneOrMany<Ratio>")]
pub struct RampSteps(Vec<Ratio>);

impl TryFrom<OneOrMany<Ratio>> for RampSteps {
    type Error = &'static str;

    fn try_from(OneOrMany(steps): OneOrMany<Ratio>) -> Result<Self, Self::Error> {
        if steps.is_empty() || !steps.is_sorted_by(|previous, next| previous.0 < next.0) {
            return Err(r#"expected increasing percentages, such as ["1%", "10%", "100%"]"#);
        }
        Ok(Self(steps))
    }
}

impl RampSteps {
    fn from_ratios(ratios: Vec<f64>) -> Self {
        Self(ratios.into_iter().map(Ratio).collect())
    }

    fn to_ratios(&self) -> Vec<f64> {
        self.0.iter().map(|ratio| ratio.0).collect()
    }
}

/// A circuit breaker, which stops requests to a failing upstream. Each route has one for each of
/// its upstreams.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BreakerConfig {
    /// Whether the circuit breaker is enabled.
    pub enabled: bool,
    /// The failure rate above which the breaker opens for a request class, even though some of its
    /// requests succeed. By default, it opens only when they have stopped succeeding.
    pub failures: Option<Ratio>,
    /// The minimum number of requests in `window` before the failure rate is evaluated.
    pub min_requests: NonZeroU32,
    /// The length of the sliding window for the failure rate.
    pub window: NonZeroDuration,
    /// The number of consecutive failures, over 10 s or more, that also opens the breaker. 0
    /// disables this rule.
    pub streak: u32,
    /// The latency above which a request counts as a failure.
    pub slow: Option<NonZeroDuration>,
    /// The maximum duration of one open period.
    pub max_open: NonZeroDuration,
    /// The percentages of traffic that the half-open breaker admits, in order.
    pub steps: RampSteps,
    /// The time after which a step is evaluated with fewer than 10 results.
    pub max_step: NonZeroDuration,
}

impl Default for BreakerConfig {
    fn default() -> Self {
        let options = breaker::Options::default();
        Self {
            enabled: true,
            failures: options.failure_ratio.map(Ratio),
            min_requests: NonZeroU32::new(options.min_requests).unwrap_or(NonZeroU32::MIN),
            window: NonZeroDuration(options.window),
            streak: options.streak.unwrap_or(0),
            slow: options.slow_threshold.map(NonZeroDuration),
            max_open: NonZeroDuration(options.max_open),
            steps: RampSteps::from_ratios(options.steps),
            max_step: NonZeroDuration(options.max_step),
        }
    }
}

impl From<&BreakerConfig> for breaker::Options {
    fn from(settings: &BreakerConfig) -> Self {
        Self {
            failure_ratio: settings.failures.map(|ratio| ratio.0),
            min_requests: settings.min_requests.get(),
            window: settings.window.0,
            streak: Some(settings.streak).filter(|&streak| streak > 0),
            slow_threshold: settings.slow.map(|slow| slow.0),
            max_open: settings.max_open.0,
            steps: settings.steps.to_ratios(),
            max_step: settings.max_step.0,
        }
    }
}

/// Cells: independent deployments of a service, selected by a key such as the region or tenant.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CellsConfig {
    /// The part of a request that selects the cell.
    pub key: RequestKey,
    /// The upstream for each value of `key`. Other values use the route's `upstream`, or are
    /// rejected if it has none.
    pub upstreams: BTreeMap<String, SpannedValue<ResourceName>>,
}

/// Read/write splitting with read-your-writes consistency.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadSplitConfig {
    /// The upstream for GET, HEAD, OPTIONS and TRACE requests.
    pub upstream: SpannedValue<ResourceName>,
    /// How long after a write the same caller's reads go to the route's `upstream`.
    #[serde(default = "default_follow_writes")]
    pub follow_writes: ConfigDuration,
}

fn default_follow_writes() -> ConfigDuration {
    parse_literal("5s")
}

/// A canary release, which receives a growing percentage of callers and is rolled back if it
/// performs worse.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CanaryConfig {
    /// The upstream that runs the new version.
    pub upstream: SpannedValue<ResourceName>,
    /// The percentages of callers, in order. The last one remains in effect.
    #[serde(default = "default_canary_steps")]
    pub steps: RampSteps,
    /// The duration of each step.
    #[serde(default = "default_canary_interval")]
    pub every: NonZeroDuration,
    /// An arbitrary release identifier. Changing it restarts the rollout, even after a rollback.
    #[serde(default)]
    pub release: String,
}

fn default_canary_steps() -> RampSteps {
    RampSteps::from_ratios(canary::CanaryOptions::default().steps)
}

fn default_canary_interval() -> NonZeroDuration {
    NonZeroDuration(canary::CanaryOptions::default().step_interval)
}

impl From<&CanaryConfig> for canary::CanaryOptions {
    fn from(settings: &CanaryConfig) -> Self {
        Self { steps: settings.steps.to_ratios(), step_interval: settings.every.0 }
    }
}
