//! Runtime overrides set by an operator, as stored in the replicated map.

use std::collections::HashMap;

use seawall_policy::overrides::{DEFAULT_RATIO, DisabledRatios};
use seawall_policy::percent;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// An active override with action type `A` and timestamp type `T`. Its JSON is a stored format.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Override<A, T> {
    /// Human-readable description of the action.
    #[serde(rename = "text")]
    pub description: String,
    /// The operator who set the override.
    #[serde(rename = "who")]
    pub author: String,
    /// The reason that the operator gave.
    #[serde(rename = "why")]
    pub reason: String,
    /// When the override was set.
    #[serde(rename = "since")]
    pub created_at: T,
    /// When the override expires. `None` if it is active until it is unset.
    #[serde(rename = "until")]
    pub expires_at: Option<T>,
    /// The single action, or the actions that its plan had when the override was set.
    pub parts: Vec<OverridePart<A>>,
}

/// One action of an [`Override`].
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct OverridePart<A> {
    /// The action to apply.
    pub action: A,
    /// The only rollout to which a canary override applies. Otherwise the next rollout would start
    /// at the weight at which this one ended.
    #[serde(rename = "rollout")]
    pub rollout_id: Option<String>,
}

/// The fields of an action that determine what it disables.
#[derive(Deserialize)]
struct SwitchAction {
    action: String,
    target: String,
    #[serde(rename = "share")]
    ratio: Option<String>,
}

/// Maps each switch and route to the ratio of callers for which `overrides` disable it.
pub fn compute_disabled_ratios(overrides: impl IntoIterator<Item = Value>) -> HashMap<String, f64> {
    let parse_override =
        |json| serde_json::from_value::<Override<SwitchAction, IgnoredAny>>(json).ok();
    let mut disabled_ratios = DisabledRatios::default();
    for part in overrides.into_iter().filter_map(parse_override).flat_map(|parsed| parsed.parts) {
        let SwitchAction { action, target, ratio } = part.action;
        let ratio = ratio.as_deref().map_or(Some(DEFAULT_RATIO), percent::parse);
        if let ("switch" | "degrade", Some(ratio)) = (&*action, ratio) {
            disabled_ratios.insert(target, ratio);
        }
    }
    disabled_ratios.into_map()
}
