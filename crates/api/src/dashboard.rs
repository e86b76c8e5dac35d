//! The dashboard's data, login links and buttons.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{AuditEntry, CacheUsage, Command, Event, Finding, JobStatus, Resource, Status};

/// The status, and the other data that the dashboard displays.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Overview {
    /// The state of this gateway.
    #[serde(flatten)]
    pub status: Status,
    /// One sample per second, oldest first.
    pub timeline: Vec<TrafficSample>,
    /// The latest events, newest first.
    pub events: Vec<Event>,
    /// The latest heartbeat of each gateway that shares this gateway's Redis.
    pub fleet: Vec<Heartbeat>,
    /// The configured jobs.
    pub jobs: Vec<NamedJobStatus>,
    /// The names of the configured plans.
    pub plans: Vec<String>,
    /// The actions of each plan, as text.
    #[serde(default)]
    pub plan_actions: BTreeMap<String, Vec<String>>,
    /// The latest changes by operators, newest first.
    #[serde(default)]
    pub history: Vec<AuditEntry>,
    /// The size of the L1 cache. Null if no route has a cache.
    pub cache: Option<CacheUsage>,
    /// The labels of the demo's buttons.
    pub buttons: Vec<String>,
}

impl Resource for Overview {
    const PATH: &str = "/api/overview";
}

/// Traffic in one sample interval. Rates are in requests per second.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct TrafficSample {
    /// Unix time in seconds.
    pub time: i64,
    /// The rate of all requests.
    pub offered: f64,
    /// The rate of served requests.
    pub served: f64,
    /// The rate of requests that were refused to protect the upstream.
    pub shed: f64,
    /// The rate of requests that a fallback served.
    pub degraded: f64,
    /// The rate of requests that failed at the upstream.
    pub failed: f64,
    /// The rate of requests that a rate limit, a waiting room or an access rule rejected.
    #[serde(default)]
    pub limited: f64,
    /// The rate of the remaining requests: those that were invalid, or whose client disconnected.
    #[serde(default)]
    pub other: f64,
    /// The mean latency, in milliseconds.
    pub mean_ms: Option<f64>,
    /// The 99th percentile of latency, in milliseconds.
    pub p99_ms: Option<f64>,
    /// The sum of the upstreams' concurrency limits.
    pub limit: Option<u32>,
    /// The number of admitted requests in progress.
    pub in_flight: u32,
}

/// The summary that a gateway publishes to its fleet.
// Gateways of different releases exchange this JSON through Redis.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Heartbeat {
    /// The gateway's host name and process ID.
    pub name: String,
    /// The gateway's zone.
    pub zone: Option<String>,
    /// Its latest traffic sample.
    #[serde(rename = "now")]
    pub latest_sample: TrafficSample,
    /// Its first finding.
    #[serde(rename = "trouble")]
    pub first_finding: Option<Finding>,
    /// Whether it is draining, so that its heartbeats are expected to stop.
    #[serde(rename = "leaving", default)]
    pub is_leaving: bool,
}

/// A job's name and status.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct NamedJobStatus {
    /// The name of the job.
    pub name: String,
    /// Its next tick and recent runs.
    #[serde(rename = "report")]
    pub status: JobStatus,
}

/// A request for a single-use login link.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct LoginLinkRequest {}

impl Command for LoginLinkRequest {
    const PATH: &str = "/api/link";
    type Response = LoginLink;
}

/// A single-use login link.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct LoginLink {
    /// The link. The gateway returns only its path and fragment.
    pub link: String,
}

/// A request to press a button of the demo.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct ButtonRequest {
    /// Index into the `buttons` of `/api/overview`.
    #[serde(rename = "button")]
    pub index: usize,
}

impl Command for ButtonRequest {
    const PATH: &str = "/api/press";
    type Response = ButtonResponse;
}

/// The result of pressing a button.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct ButtonResponse {
    /// The label of the button.
    #[serde(rename = "text")]
    pub label: String,
}
