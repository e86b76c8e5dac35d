//! The `/api/status` document.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    DeferredCounts, DependencyStatus, DrillStatus, Finding, FiringAlert, HotKey, OverrideAction,
    OverrideStatus, PrivateHeader, Resource, Summary, TopUsage,
};

/// The state of one gateway.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Status {
    /// The gateway's version.
    pub version: String,
    /// The gateway's process ID.
    pub pid: u32,
    /// Whether `/readyz` succeeds.
    #[serde(rename = "ready")]
    pub is_ready: bool,
    /// The number of open client connections.
    #[serde(rename = "connections")]
    pub connection_count: usize,
    /// Whether Redis is up. Null if none is configured.
    #[serde(rename = "redis_up")]
    pub is_redis_up: Option<bool>,
    /// Whether the L2 cache's Redis is up. Null if there is no L2 cache.
    #[serde(rename = "cache_redis_up")]
    pub is_cache_redis_up: Option<bool>,
    /// The active overrides.
    #[serde(rename = "settings")]
    pub overrides: Vec<OverrideStatus>,
    /// The routes.
    pub routes: Vec<RouteStatus>,
    /// The upstreams.
    pub upstreams: Vec<UpstreamStatus>,
    /// The dependencies, by name.
    pub dependencies: BTreeMap<String, DependencyStatus>,
    /// The current problems, each cause before its effects.
    #[serde(rename = "troubles")]
    pub findings: Vec<Finding>,
    /// Whether requests succeed.
    #[serde(default)]
    pub summary: Summary,
    /// The recent drill results and the active faults.
    #[serde(flatten)]
    pub drill_status: DrillStatus,
    /// The firing alerts.
    pub alerts: Vec<FiringAlert>,
    /// The rate limits.
    #[serde(rename = "limits")]
    pub rate_limits: Vec<RateLimitStatus>,
    /// The unrecognized request headers that made responses uncacheable.
    #[serde(default)]
    pub private_headers: Vec<PrivateHeader>,
    /// The most frequently requested cache entries.
    pub hot_keys: Vec<HotKey>,
    /// The number of undelivered deferred writes.
    pub deferred: DeferredCounts,
    /// The top callers and request classes of the last minute.
    #[serde(default)]
    pub top: TopUsage,
    /// The certificates of listeners and upstreams.
    #[serde(default)]
    pub certificates: Vec<CertificateStatus>,
}

impl Resource for Status {
    const PATH: &str = "/api/status";
}

/// A certificate that the gateway presents or trusts.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct CertificateStatus {
    /// Its file as the config names it, or `acme`.
    pub name: String,
    /// When it expires, in RFC 3339 format. Null if it has not been issued yet.
    #[schemars(with = "Option<String>")]
    pub expires_at: Option<Timestamp>,
    /// Whether it has expired, or is so near to that that its renewal is overdue.
    pub is_expiring: bool,
    /// Why it was not renewed or replaced.
    pub problem: Option<String>,
}

impl CertificateStatus {
    /// A sentence about its expiry.
    pub fn describe_expiry(&self) -> String {
        let Some(expires_at) = self.expires_at else {
            return format!("certificate {} has not been issued yet", self.name);
        };
        let verb = if expires_at < Timestamp::now() { "expired" } else { "expires" };
        format!(
            "certificate {} {verb} on {}",
            self.name,
            expires_at.strftime("%Y-%m-%d at %H:%M UTC")
        )
    }
}

/// The state of a route.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct RouteStatus {
    /// The name of the route.
    pub name: String,
    /// Its admission priority. Null if it has no upstream.
    pub priority: Option<String>,
    /// The number of requests by outcome, since the process started. Zero counts are omitted.
    #[serde(rename = "outcomes")]
    pub outcome_counts: BTreeMap<String, u64>,
    /// The same for the last minute.
    #[serde(rename = "last_minute", default)]
    pub recent_outcome_counts: BTreeMap<String, u64>,
    /// The ratio of callers for whom the route is degraded.
    #[serde(rename = "degraded")]
    pub degraded_ratio: f64,
    /// The upstreams whose circuit breaker is not closed.
    pub open_breakers: Vec<String>,
    /// For each of those upstreams, the request classes that the breaker is not closed for, such as
    /// `GET /users/*`.
    #[serde(default)]
    pub open_breaker_classes: BTreeMap<String, Vec<String>>,
    /// Its error budget. Null if it has no SLO.
    #[serde(rename = "budget")]
    pub error_budget: Option<ErrorBudgetStatus>,
    /// The ratio of callers that its canary receives. Null if it has no canary.
    #[serde(rename = "canary")]
    pub canary_ratio: Option<f64>,
}

/// The state of an error budget.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct ErrorBudgetStatus {
    /// The unspent ratio of the budget. Negative if it is overspent.
    #[serde(rename = "left")]
    pub remaining_ratio: f64,
    /// The recent error rate, as a multiple of the rate that the SLO allows.
    pub burn_rate: f64,
}

/// The state of an upstream.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct UpstreamStatus {
    /// The name of the upstream.
    pub name: String,
    /// The fixed concurrency limit, the limit of the congested request classes, or else the sum of
    /// the standby limits. Null while no active class has a baseline.
    #[serde(rename = "limit")]
    pub concurrency_limit: Option<u32>,
    /// The number of admitted requests in progress.
    pub in_flight: u32,
    /// The number of requests in the admission queue.
    pub queued: u32,
    /// The mean latency of recent responses, in milliseconds.
    pub latency_ms: Option<f64>,
    /// The estimated latency without queueing, in milliseconds.
    #[serde(rename = "base_latency_ms")]
    pub baseline_latency_ms: Option<f64>,
    /// The estimated ratio of its capacity that is in use.
    #[serde(rename = "capacity_used")]
    pub utilization: Option<f64>,
    /// Whether admission control counts rejections without enforcing them.
    #[serde(rename = "observing")]
    pub is_observe_only: bool,
    /// Its endpoints that are not drained.
    pub endpoints: Vec<EndpointStatus>,
    /// Its drained endpoints.
    #[serde(rename = "drained", default)]
    pub drained_endpoints: Vec<DrainedEndpoint>,
}

/// An endpoint that an override drains.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct DrainedEndpoint {
    /// The address of the endpoint.
    pub address: String,
    /// Its zone.
    pub zone: Option<String>,
    /// The value to send to `/api/lift` to undrain it.
    #[serde(rename = "lift")]
    pub unset_action: OverrideAction,
}

/// The state of an endpoint.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct EndpointStatus {
    /// The address of the endpoint.
    pub address: String,
    /// Its zone.
    pub zone: Option<String>,
    /// The reason for its ejection. Null if it is in rotation.
    #[serde(rename = "out")]
    pub ejection_reason: Option<String>,
    /// The ratio of the upstream's traffic that it receives.
    #[serde(rename = "share")]
    pub traffic_ratio: f64,
    /// The number of requests in progress.
    pub in_flight: u32,
    /// Its recent latency, in milliseconds.
    pub latency_ms: Option<f64>,
}

/// The state of a rate limit.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct RateLimitStatus {
    /// The name of the rate limit.
    pub name: String,
    /// The ratio of recent requests that it rejected.
    #[serde(rename = "refused_share")]
    pub rejection_ratio: f64,
    /// The keys with the most rejections.
    #[serde(rename = "top_refused")]
    pub top_rejected_keys: Vec<RejectedKey>,
}

/// The rejections of one rate limit key.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct RejectedKey {
    /// The key.
    pub key: String,
    /// The number of rejected requests.
    #[serde(rename = "refused")]
    pub rejection_count: u64,
}

#[test]
fn status_without_the_cache_keys_is_parsed() {
    let body = r#"{
        "version": "0.1.0", "pid": 1, "ready": true, "connections": 0, "redis_up": null,
        "settings": [], "routes": [], "upstreams": [], "dependencies": {}, "troubles": [],
        "drills": [], "faults": [], "alerts": [], "limits": [], "hot_keys": [],
        "deferred": { "waiting": 0, "set_aside": 0 }
    }"#;
    let status: Status = serde_json::from_str(body).unwrap();
    assert_eq!(status.is_cache_redis_up, None);
    assert!(status.private_headers.is_empty());
}
