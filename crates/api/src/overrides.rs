//! Runtime overrides and switches.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ChangeResponse, Command, Resource};

/// The action of an override, with its values in config syntax.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OverrideAction {
    /// The type of the override, such as `degrade` or `drain-zone`.
    #[serde(rename = "action")]
    pub kind: String,
    /// The route, switch, limit, upstream, address, endpoint, zone or plan that it applies to.
    pub target: String,
    /// The percentage of callers, for `degrade`, `switch` and `canary`.
    #[serde(rename = "share", skip_serializing_if = "Option::is_none")]
    pub ratio: Option<String>,
    /// The new rate, for `limit`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<String>,
    /// The new burst size, for `limit`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub burst: Option<u32>,
}

impl OverrideAction {
    /// Creates an action with no parameters.
    pub fn new(kind: &str, target: &str) -> Self {
        Self { kind: kind.into(), target: target.into(), ratio: None, rate: None, burst: None }
    }
}

/// A request to set an override.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetOverrideRequest<Action = OverrideAction, Duration = String> {
    /// The action to apply. It replaces a previous action of the same type on the same target.
    #[serde(rename = "set")]
    pub action: Action,
    /// The time after which the override expires.
    #[serde(rename = "for")]
    pub ttl: Option<Duration>,
}

impl<Action, Duration> Command for SetOverrideRequest<Action, Duration> {
    const PATH: &str = "/api/set";
    type Response = ChangeResponse;
}

/// A request to unset an override.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UnsetOverrideRequest<Action = OverrideAction> {
    /// The action and target of the override to unset.
    #[serde(rename = "lift")]
    pub action: Action,
}

impl<Action> Command for UnsetOverrideRequest<Action> {
    const PATH: &str = "/api/lift";
    type Response = ChangeResponse;
}

/// An active override.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct OverrideStatus {
    /// The value to send to `/api/lift` to unset this override.
    #[serde(rename = "lift")]
    pub unset_action: Option<OverrideAction>,
    /// A description of the action.
    #[serde(rename = "text")]
    pub description: String,
    /// The operator who set the override.
    #[serde(rename = "who")]
    pub author: String,
    /// The reason that the operator gave.
    #[serde(rename = "why")]
    pub reason: String,
    /// When the override was set, in RFC 3339 format.
    #[serde(rename = "since")]
    #[schemars(with = "String")]
    pub created_at: Timestamp,
    /// When the override expires. Null if it has no TTL.
    #[serde(rename = "until")]
    #[schemars(with = "Option<String>")]
    pub expires_at: Option<Timestamp>,
}

/// The switches and routes that are off for some callers.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Switches {
    /// A hash of `off`, to send as the `after` parameter of the next long poll.
    pub version: String,
    /// The ratio of callers for whom each is off, by name.
    #[serde(rename = "off")]
    pub off_ratios: BTreeMap<String, f64>,
}

impl Resource for Switches {
    const PATH: &str = "/api/switches";
}
