//! Alerts and their receivers.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::labeled_enum::labeled_enum;
use crate::{Command, Resource};

// Alerts are listed in the order of these variants, which is alphabetical.
labeled_enum! {
    /// The condition that an alert reports.
    AlertName {
        /// A circuit breaker is not closed.
        BreakerOpen = "BreakerOpen",
        /// The L2 cache's Redis is unreachable or rejects writes.
        CacheRedisDown = "CacheRedisDown",
        /// A canary was rolled back.
        CanaryRolledBack = "CanaryRolledBack",
        /// An upstream's utilization is near its capacity.
        CapacityHigh = "CapacityHigh",
        /// A certificate expires soon, or has expired.
        CertificateExpiring = "CertificateExpiring",
        /// A certificate could not be obtained, or its replacement was rejected.
        CertificateNotRenewed = "CertificateNotRenewed",
        /// One request class fails, while others succeed.
        ClassFailing = "ClassFailing",
        /// One request class gets no response, while others do.
        ClassHanging = "ClassHanging",
        /// One request class is slower than its baseline, while others are not.
        ClassSlow = "ClassSlow",
        /// Almost all requests are rejected because of their address.
        ClientsDenied = "ClientsDenied",
        /// A dependency is unavailable.
        DependencyDown = "DependencyDown",
        /// An upstream has ejected endpoints.
        EndpointsEjected = "EndpointsOut",
        /// An error budget's burn rate is above the urgent threshold.
        FastBurn = "FastBurn",
        /// A worker of the gateway is almost never idle.
        GatewayCpu = "GatewayCpu",
        /// The gateway refuses connections, or cannot open them.
        GatewayDescriptors = "GatewayDescriptors",
        /// The disk of the state directory is almost full.
        GatewayDisk = "GatewayDisk",
        /// A gateway of the fleet has stopped its heartbeats without draining.
        GatewayLost = "GatewayLost",
        /// One caller overloads an upstream.
        HeavyCaller = "HeavyCaller",
        /// A rate limit rejects a high ratio of requests.
        LimitRejecting = "LimitRefusing",
        /// A node of a dependency fails its probes.
        NodeDown = "NodeDown",
        /// Redis is unreachable or rejects writes.
        RedisDown = "RedisDown",
        /// The last reload was rejected.
        ReloadRejected = "ReloadRejected",
        /// A replica lags too far to serve reads.
        ReplicaLagging = "ReplicaLagging",
        /// Requests of a route fail.
        RouteFailing = "RouteFailing",
        /// A failover could lose more writes than a route's RPO allows.
        RpoAtRisk = "RpoAtRisk",
        /// A route's outage has exceeded its RTO.
        RtoMissed = "RtoMissed",
        /// An error budget's burn rate is above the warning threshold.
        SlowBurn = "SlowBurn",
        /// Two nodes of a dependency report the primary role.
        SplitBrain = "TwoPrimaries",
        /// Requests of many classes fail at an upstream.
        UpstreamFailing = "UpstreamFailing",
        /// An upstream has more traffic than it can serve.
        UpstreamOverloaded = "UpstreamOverloaded",
        /// An upstream is slower than its baseline, without more traffic.
        UpstreamSlow = "UpstreamSlow",
        /// An upstream receives requests and sends no response.
        UpstreamUnresponsive = "UpstreamUnresponsive",
        /// Deferred writes are dead-lettered.
        WritesDeadLettered = "WritesSetAside",
    }
}

/// The firing alerts, and the notification state of each receiver.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct AlertList {
    /// The unresolved alerts.
    pub firing: Vec<FiringAlert>,
    /// The configured receivers.
    pub receivers: Vec<ReceiverStatus>,
}

impl Resource for AlertList {
    const PATH: &str = "/api/alerts";
}

/// An unresolved alert.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct FiringAlert {
    /// The condition.
    pub name: AlertName,
    /// The route, upstream or other resource that the condition is true of.
    pub subject: String,
    /// Whether the alert requires immediate action.
    #[serde(rename = "urgent")]
    pub is_urgent: bool,
    /// A description for operators.
    pub text: String,
    /// When the alert started, in RFC 3339 format.
    #[serde(rename = "since")]
    #[schemars(with = "String")]
    pub started_at: Timestamp,
}

/// The notification state of an Alertmanager or a chat webhook.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct ReceiverStatus {
    /// The receiver's URL without its path, which may be a secret.
    #[serde(rename = "receiver")]
    pub origin: String,
    /// The error of the latest notification, if it failed.
    #[serde(rename = "error")]
    pub last_error: Option<String>,
    /// The firing alerts that the receiver has accepted.
    #[serde(rename = "told")]
    pub delivered_alerts: Vec<DeliveredAlert>,
}

/// A firing alert that a receiver has accepted.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct DeliveredAlert {
    /// The condition.
    pub name: AlertName,
    /// The route, upstream or other resource that the condition is true of.
    pub subject: String,
    /// When the alert started, in RFC 3339 format.
    #[serde(rename = "since")]
    #[schemars(with = "String")]
    pub started_at: Timestamp,
}

/// A request to send each receiver a test message.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct TestReceiversRequest {}

impl Command for TestReceiversRequest {
    const PATH: &str = "/api/alerts/test";
    type Response = TestReceiversResponse;
}

/// The results of the test messages.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct TestReceiversResponse {
    /// One result per receiver.
    pub receivers: Vec<ReceiverTestResult>,
}

/// The result of one test message.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct ReceiverTestResult {
    /// The receiver's URL without its path, which may be a secret.
    #[serde(rename = "receiver")]
    pub origin: String,
    /// Whether the receiver accepted the message.
    #[serde(rename = "live")]
    pub is_delivered: bool,
    /// The error, if the receiver did not accept the message.
    pub error: Option<String>,
}
