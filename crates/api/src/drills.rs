//! Fault injection and drill results.

use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Command, EmptyResponse, Resource};

/// The effect of a fault that a gateway injects.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FaultAction<Duration = String> {
    /// Refuse connections.
    Cut,
    /// Never respond.
    Blackhole,
    /// Add this latency.
    Delay(Duration),
    /// Respond with this status, from 400 to 599.
    #[serde(rename = "errors")]
    ErrorStatus(u16),
}

impl<Duration> FaultAction<Duration> {
    /// Converts the duration of a `Delay` to another representation.
    pub fn map_delay<T>(self, convert: impl FnOnce(Duration) -> T) -> FaultAction<T> {
        match self {
            Self::Cut => FaultAction::Cut,
            Self::Blackhole => FaultAction::Blackhole,
            Self::Delay(delay) => FaultAction::Delay(convert(delay)),
            Self::ErrorStatus(status) => FaultAction::ErrorStatus(status),
        }
    }
}

/// A request to inject a fault.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct InjectFaultRequest<Name = String, Duration = String, Ratio = String> {
    /// The id of the fault. A request with the id of an active fault renews its lease.
    pub id: Name,
    /// The effect of the fault.
    #[serde(rename = "harm")]
    pub action: FaultAction<Duration>,
    /// Addresses of endpoints and nodes, `zone:NAME`, upstreams, dependencies, or `redis`.
    pub targets: Vec<String>,
    /// The time after which the fault expires, at most one minute.
    #[serde(rename = "lease")]
    pub lease_ttl: Duration,
    /// The percentage of requests to endpoints that are affected. The default is 100%.
    #[serde(rename = "share")]
    pub request_ratio: Option<Ratio>,
    /// Affect only requests whose `Seawall-Drill` header has this value.
    #[serde(rename = "mark")]
    pub drill_header_value: Option<Name>,
    /// Only report the targets that the fault would affect.
    #[serde(default)]
    pub dry_run: bool,
}

impl<Name, Duration, Ratio> Command for InjectFaultRequest<Name, Duration, Ratio> {
    const PATH: &str = "/api/faults";
    type Response = InjectFaultResponse;
}

impl<Name, Duration: fmt::Display, Ratio: fmt::Display> fmt::Display
    for InjectFaultRequest<Name, Duration, Ratio>
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let targets = self.targets.join(", ");
        match &self.action {
            FaultAction::Cut => write!(f, "cut {targets}"),
            FaultAction::Blackhole => write!(f, "black-hole {targets}"),
            FaultAction::Delay(delay) => write!(f, "delay {targets} by {delay}"),
            FaultAction::ErrorStatus(status) => write!(f, "answer {status} for {targets}"),
        }?;
        if let Some(ratio) = &self.request_ratio {
            write!(f, ", {ratio} of requests")?;
        }
        if self.drill_header_value.is_some() {
            f.write_str(", only the drill's own")?;
        }
        Ok(())
    }
}

/// The result of injecting a fault.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct InjectFaultResponse {
    /// The affected addresses, and `redis` if Redis is affected.
    #[serde(rename = "reaches")]
    pub resolved_targets: Vec<String>,
    /// Whether a fault with this id was already active.
    #[serde(rename = "renewed")]
    pub is_renewal: bool,
}

/// A request to remove a fault.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveFaultRequest {
    /// The id of the fault.
    pub id: String,
}

impl Command for RemoveFaultRequest {
    const PATH: &str = "/api/faults/lift";
    type Response = RemoveFaultResponse;
}

/// The result of removing a fault.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct RemoveFaultResponse {
    /// Whether the fault was active.
    #[serde(rename = "lifted")]
    pub was_active: bool,
}

/// The result of a drill.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DrillResult {
    /// The name of the drill.
    pub name: String,
    /// Whether the drill passed.
    pub passed: bool,
    /// The time at which the drill finished, in RFC 3339 format.
    #[serde(rename = "finished")]
    #[schemars(with = "String")]
    pub finished_at: Timestamp,
    /// A description of the result.
    pub summary: String,
}

impl Command for DrillResult {
    const PATH: &str = "/api/drills/record";
    type Response = EmptyResponse;
}

/// The recent drill results and the active faults.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct DrillStatus {
    /// The results, newest first.
    #[serde(rename = "drills")]
    pub results: Vec<DrillResult>,
    /// The active faults.
    pub faults: Vec<FaultStatus>,
}

impl Resource for DrillStatus {
    const PATH: &str = "/api/drills";
}

/// An active fault.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct FaultStatus {
    /// A description of the fault.
    #[serde(rename = "text")]
    pub description: String,
    /// When its lease expires, in RFC 3339 format.
    #[serde(rename = "until")]
    #[schemars(with = "String")]
    pub expires_at: Timestamp,
}
