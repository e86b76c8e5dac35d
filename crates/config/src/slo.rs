//! Settings of service level objectives (SLOs), alerts and lint rules.

use std::collections::BTreeMap;
use std::num::NonZeroU8;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use seawall_policy::error_budget;
use serde::Deserialize;

use super::{
    ConfigDuration, Diagnostic, NonZeroDuration, OneOrMany, Ratio, ResourceName, SpannedValue,
};
use crate::HttpUrl;

/// The service level objective (SLO) of a route.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SloConfig {
    /// The percentage of requests that must get a successful, undegraded response within `latency`.
    pub availability: Option<Ratio>,
    /// The length of the window of `availability`, in days.
    pub days: NonZeroU8,
    /// The maximum total outage in a quarter, used instead of `availability`.
    pub outage: Option<NonZeroDuration>,
    /// The latency threshold. A slower response counts against the objective.
    pub latency: Option<NonZeroDuration>,
    /// The recovery time objective: the maximum duration of one outage.
    pub rto: Option<NonZeroDuration>,
    /// The recovery point objective: the maximum span of acknowledged writes that may be lost when
    /// a dependency in `needs` fails over.
    pub rpo: Option<ConfigDuration>,
}

impl Default for SloConfig {
    fn default() -> Self {
        Self {
            availability: None,
            days: NonZeroU8::new(30).expect("30 is not zero"),
            outage: None,
            latency: None,
            rto: None,
            rpo: None,
        }
    }
}

impl SpannedValue<SloConfig> {
    /// Converts to the policy's objective. Fails unless exactly one of `availability` and `outage`
    /// is set, and `availability` is below 100%.
    pub fn to_objective(&self) -> Result<error_budget::Objective, Diagnostic> {
        let window = Duration::from_hours(24 * u64::from(self.days.get()));
        match (self.availability, self.outage) {
            (Some(Ratio(1.0)), _) => Err(self
                .to_diagnostic("`availability` of 100% leaves no error budget", r#"try "99.99%""#)),
            (Some(Ratio(share)), None) => {
                Ok(error_budget::Objective::Requests { success_ratio: share, window })
            }
            (None, Some(NonZeroDuration(outage))) => Ok(error_budget::Objective::Outage(outage)),
            _ => {
                let help = r#"set either `availability = "99.9%"` or `outage = "30m"`"#;
                Err(self.to_diagnostic("an objective needs exactly one error budget", help))
            }
        }
    }
}

/// The receivers of alerts.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AlertsConfig {
    /// The URLs of Alertmanagers, such as "http://127.0.0.1:9093".
    pub alertmanager: OneOrMany<HttpUrl>,
    /// The URLs of chat webhooks that accept `{"text": "…"}`.
    pub chat: OneOrMany<HttpUrl>,
    /// Additional labels for every alert.
    pub labels: BTreeMap<ResourceName, String>,
}

/// Settings of the lint rules of `seawall check`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LintConfig {
    /// The directory that contains this config's drills.
    pub drills: PathBuf,
    /// Findings to suppress, as "ID" or "ID:SUBJECT", each with the reason.
    pub waive: BTreeMap<String, SpannedValue<String>>,
}

impl Default for LintConfig {
    fn default() -> Self {
        Self { drills: "drills".into(), waive: BTreeMap::new() }
    }
}

/// A known or possible failure mode of the service.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FailureModeConfig {
    /// The name of the failure mode.
    pub name: String,
    /// What causes the failure.
    pub trigger: String,
    /// How the failure is detected.
    pub detection: String,
    /// How the failure is mitigated.
    pub way_out: String,
    /// The name of the drill that tests the mitigation.
    pub drill: Option<String>,
    /// Values that this config must contain, such as `"route.checkout.priority" = "critical"`.
    /// `true` matches any value but `false`.
    #[serde(default)]
    pub asserts: BTreeMap<String, serde_json::Value>,
}
