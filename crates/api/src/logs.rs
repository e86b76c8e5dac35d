//! The event log and the access log.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Resource;

/// The recent state changes.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct EventList {
    /// The events, oldest first.
    pub events: Vec<Event>,
}

impl Resource for EventList {
    const PATH: &str = "/api/events";
}

/// A state change.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Event {
    /// When it occurred, in RFC 3339 format.
    pub time: String,
    /// The type of the subject, such as `upstream`, `route`, `breaker`, `config` or `process`.
    pub kind: String,
    /// The name of the subject. It may be empty.
    pub subject: String,
    /// The name of the event, as in the labels of `seawall_events_total`.
    pub event: String,
    /// A description for operators.
    pub text: String,
    /// Whether it is logged as a warning.
    #[serde(rename = "is_bad")]
    pub is_warning: bool,
}

/// A completed request. The response is a stream of these, one per line.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct AccessLogEntry {
    /// The time of the request, in RFC 3339 format.
    pub time: String,
    /// The client's address.
    pub client: String,
    /// The request method.
    pub method: String,
    /// The request target.
    pub path: String,
    /// The HTTP version.
    pub protocol: String,
    /// The status code of the response.
    pub status: u16,
    /// The size of the response body in bytes.
    #[serde(rename = "bytes")]
    pub body_bytes: u64,
    /// The duration of the request, in milliseconds.
    pub duration_ms: f64,
    /// The size of the request body in bytes, as far as it was read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_bytes: Option<u64>,
    /// The time that it waited for admission, in milliseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue_ms: Option<f64>,
    /// The time from its admission to the upstream's response head, in milliseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upstream_ms: Option<f64>,
    /// Its request class, such as `GET /users/*`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class: Option<String>,
    /// The `outcome` label of `seawall_requests_total`.
    pub outcome: String,
    /// The requested host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// The name of the matched route.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<String>,
    /// The address of the upstream endpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// The reason for which the request was retried.
    #[serde(rename = "retried", skip_serializing_if = "Option::is_none")]
    pub retry_reason: Option<String>,
    /// The caller's standing if the request was shed: `established`, `new` or `over_share`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standing: Option<String>,
    /// The request ID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    /// The trace ID of the `traceparent` header.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<String>,
    /// The `User-Agent` header.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_agent: Option<String>,
    /// The `Referer` header.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub referer: Option<String>,
}

impl Resource for AccessLogEntry {
    const PATH: &str = "/api/tail";
}
