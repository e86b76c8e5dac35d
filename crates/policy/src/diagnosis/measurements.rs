//! The input of a diagnosis. Counts are for the time since the previous sample.

use std::time::Duration;

use super::{ClassSample, NextStep};
use crate::Time;
use crate::balance::EjectionReason;
use crate::request_class::RequestClass;
use crate::slo::RequestOutcome;

/// One sample of everything that a gateway measures.
pub struct Measurements<'a> {
    /// The time since the previous sample.
    pub elapsed: Duration,
    /// Every upstream.
    pub upstreams: Vec<UpstreamSample<'a>>,
    /// Every route that has ever had a request.
    pub routes: Vec<RouteSample<'a>>,
    /// The callers with the most usage in the last few seconds.
    pub callers: Vec<CallerSample>,
    /// The gateway's own resources.
    pub host: HostSample,
    /// The gateways that share this one's Redis. `None` if that is unavailable.
    pub fleet: Option<Vec<MemberSample>>,
    /// Returns the display text of a class, such as `GET /users/*`.
    pub format_class: &'a dyn Fn(RequestClass) -> String,
}

/// The measurements of one upstream.
#[derive(Default)]
pub struct UpstreamSample<'a> {
    /// The name of the upstream.
    pub name: &'a str,
    /// The classes that had activity. A class may occur more than once.
    pub classes: Vec<ClassSample>,
    /// The classes whose circuit breaker is rejecting requests.
    pub open_classes: Vec<RequestClass>,
    /// The number of requests that may be waiting for one of its responses to fill the cache.
    pub coalesced_count: usize,
    /// The endpoints that are not drained.
    pub endpoints: Vec<EndpointSample>,
    /// Set if overrides drain endpoints.
    pub drain: Option<DrainSample>,
    /// The current concurrency limit.
    pub concurrency_limit: Option<u32>,
    /// Whether admission control only counts its rejections.
    pub is_observe_only: bool,
}

/// The state of one endpoint.
pub struct EndpointSample {
    /// Its address.
    pub address: String,
    /// Its zone.
    pub zone: Option<String>,
    /// `None` while it is in rotation.
    pub ejection_reason: Option<EjectionReason>,
    /// When the first request after its last response was sent, if several have been.
    pub unanswered_since: Option<Time>,
}

/// The drained endpoints of an upstream.
pub struct DrainSample {
    /// Their number.
    pub endpoint_count: usize,
    /// How to undrain some of them.
    pub next_step: NextStep,
}

/// The requests of one route that have ended.
pub struct RouteSample<'a> {
    /// The name of the route.
    pub name: &'a str,
    /// Whether its priority is critical.
    pub is_critical: bool,
    /// The upstreams that it sends requests to.
    pub upstream_names: Vec<&'a str>,
    /// The number of requests by outcome.
    pub outcome_counts: Vec<(RequestOutcome, u64)>,
    /// The number of requests whose client disconnected so late that it counts as a timeout.
    pub client_timeout_count: u64,
}

/// One caller's part of the recent usage.
#[derive(Clone)]
pub struct CallerSample {
    /// Its address, or the hash of its key.
    pub name: String,
    /// Whether `name` is an address, which can be denied.
    pub is_address: bool,
    /// The number of its requests.
    pub request_count: u64,
    /// Its ratio of all requests.
    pub request_ratio: f64,
    /// Its ratio of all service time.
    pub service_time_ratio: f64,
}

/// The resources of the gateway's process.
#[derive(Default)]
pub struct HostSample {
    /// The highest ratio of time for which a worker was not idle.
    pub busy_ratio: f64,
    /// The number of worker threads.
    pub worker_count: usize,
    /// The number of open client connections.
    pub connection_count: usize,
    /// The number of client connections that were refused for lack of descriptors.
    pub refused_connection_count: u64,
    /// The local resource for lack of which an upstream connection failed, with its remedy.
    pub exhausted_resource: Option<&'static str>,
    /// The file system of the state directory, if it responds.
    pub disk: Option<DiskSample>,
    /// The number of requests.
    pub request_count: u64,
    /// The number of those that were rejected because of their address.
    pub denied_count: u64,
    /// How to lift the newest override that denies addresses, if there is one.
    pub deny_step: Option<NextStep>,
}

/// The space on a file system.
#[derive(Clone, Copy)]
pub struct DiskSample {
    /// The bytes that the process can still write.
    pub available_bytes: u64,
    /// The size of the file system, in bytes.
    pub total_bytes: u64,
}

/// The latest heartbeat of one gateway.
pub struct MemberSample {
    /// Its host name and process ID.
    pub name: String,
    /// When it was sent, by the sender's clock, in seconds since the Unix epoch.
    pub sent_at_seconds: i64,
    /// Whether the gateway is draining, so that its heartbeats are expected to stop.
    pub is_leaving: bool,
}
