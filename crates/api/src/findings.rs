//! The diagnosis: what is wrong, and what to do about it.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::OverrideAction;

/// A current problem, as text for operators.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct Finding {
    /// The kind of problem, such as `upstream_slow`.
    pub cause: String,
    /// The route, upstream or other resource that has the problem.
    pub subject: String,
    /// Whether it requires immediate action.
    #[serde(rename = "urgent")]
    pub is_urgent: bool,
    /// A description of the problem.
    #[serde(rename = "what")]
    pub description: String,
    /// The measurements, with their baselines. It may be empty.
    pub evidence: String,
    /// When it was first detected, in RFC 3339 format.
    #[serde(rename = "since")]
    #[schemars(with = "Option<String>")]
    pub started_at: Option<Timestamp>,
    /// Seawall's mitigation. It may be empty.
    #[serde(rename = "doing")]
    pub mitigation: String,
    /// What the operator should do.
    #[serde(rename = "next")]
    pub next_step: NextStep,
}

/// The one action that a finding recommends.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct NextStep {
    /// The action.
    pub text: String,
    /// A command line for it.
    pub command: String,
    /// The value to send to `/api/set`, if the command sets an override.
    #[serde(rename = "set")]
    pub set_action: Option<OverrideAction>,
    /// The value to send to `/api/lift`, if the command unsets an override.
    #[serde(rename = "lift")]
    pub unset_action: Option<OverrideAction>,
}

/// Whether requests succeed. It is the first line of a status that has no findings.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct Summary {
    /// `healthy`, `idle`, or `unconfirmed` if none of the latest requests has succeeded.
    pub health: String,
    /// The state, as text.
    #[serde(rename = "what")]
    pub description: String,
    /// The request counts of the last minute. It may be empty.
    pub evidence: String,
}
