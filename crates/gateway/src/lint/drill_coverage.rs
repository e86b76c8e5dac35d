//! Lint rules for drill coverage and for the catalogue of failure modes.

use std::collections::{HashMap, HashSet};

use serde::Serialize;
use serde_json::Value;

use super::{Findings, LintRule};
use crate::config::{self, SpannedValue};
use crate::runtime_config::RuntimeConfig;

const UNDRILLED: LintRule = LintRule {
    id: "undrilled",
    rationale: "a protection that has never been exercised may not work",
    help: "add a drill with a fault on it",
};
const DRILL_OVERDUE: LintRule = LintRule {
    id: "drill-overdue",
    rationale: "its last result may no longer be valid",
    help: "run it with `seawall drill`",
};
const UNGUARDED_FAILURE: LintRule = LintRule {
    id: "unguarded-failure",
    rationale: "nothing prevents this failure from recurring",
    help: "give it a `drill` that exists, or `asserts` that hold",
};

pub(super) const RULES: &[LintRule] = &[UNDRILLED, DRILL_OVERDUE, UNGUARDED_FAILURE];

/// The properties of a drill that the lint rules need.
pub struct DrillCoverage {
    /// The name of the drill.
    pub name: String,
    /// The targets of its faults, by name or address.
    pub targets: Vec<String>,
    /// Whether the drill has not passed within its `due` interval.
    pub is_overdue: bool,
}

/// An entry of the config's catalogue of failure modes, with the result of its check.
#[derive(Serialize)]
pub struct FailureMode {
    /// The name of the failure mode.
    pub name: String,
    /// What causes the failure.
    pub trigger: String,
    /// How the failure is detected.
    pub detection: String,
    /// How the failure is mitigated.
    #[serde(rename = "way_out")]
    pub mitigation: String,
    /// Its drill and assertions, or `None` if it has neither or if one of them is invalid.
    pub guard: Option<String>,
}

/// Why a failure mode is unguarded. The message follows the failure mode's name.
#[derive(Debug, thiserror::Error)]
enum GuardError {
    #[error("names the drill \"{name}\", which does not exist")]
    UnknownDrill { name: String },
    #[error("asserts {path} = {expected}, which does not hold")]
    FailedAssertion { path: String, expected: Value },
    #[error("has no guard")]
    Missing,
}

/// Adds the findings about drills and failure modes, and returns the failure modes. `drills` is
/// `None` if the config has no drill directory.
pub(super) fn lint_coverage(
    runtime_config: &RuntimeConfig,
    drills: Option<&[DrillCoverage]>,
    findings: &mut Findings,
) -> Vec<FailureMode> {
    let config = &runtime_config.config;
    if let Some(drills) = drills {
        lint_drill_targets(config, drills, findings);
        for DrillCoverage { name, .. } in drills.iter().filter(|drill| drill.is_overdue) {
            let message = format!("drill \"{name}\" has not passed within its `due` interval");
            findings.add_finding(&DRILL_OVERDUE, &SpannedValue::without_span(()), name, message);
        }
    } else if config.review.drills != config::LintConfig::default().drills {
        let message =
            format!("`review.drills` is not a directory: {}", config.review.drills.display());
        findings.add_finding(&UNDRILLED, &SpannedValue::without_span(()), "review.drills", message);
    }
    let raw_config =
        if config.failure.is_empty() { Value::Null } else { runtime_config.source.to_raw_json() };
    let routes = raw_config["route"].as_array().into_iter().flatten();
    let routes_by_name: HashMap<_, _> =
        routes.filter_map(|route| Some((route["name"].as_str()?, route))).collect();
    let find_value = |path: &str| {
        path.split('.').try_fold(&raw_config, |value, key| match value {
            list if std::ptr::eq(list, &raw_config["route"]) => routes_by_name.get(key).copied(),
            Value::Array(items) => items.iter().find(|item| item["name"] == key),
            table => table.get(key),
        })
    };
    let mut failure_modes = Vec::new();
    for failure in &config.failure {
        let name = &failure.name;
        let guard = validate_guards(failure, drills.unwrap_or_default(), find_value);
        if let Err(error) = &guard {
            findings.add_finding(&UNGUARDED_FAILURE, failure, name, format!("\"{name}\" {error}"));
        }
        failure_modes.push(FailureMode {
            name: name.clone(),
            trigger: failure.trigger.clone(),
            detection: failure.detection.clone(),
            mitigation: failure.way_out.clone(),
            guard: guard.ok(),
        });
    }
    failure_modes
}

/// Adds a finding for each failover, fallback, dependency or Redis that no drill targets.
fn lint_drill_targets(config: &config::Config, drills: &[DrillCoverage], findings: &mut Findings) {
    let targets = drills.iter().flat_map(|drill| &drill.targets);
    let targets: HashSet<_> = targets.map(|target| target.to_ascii_lowercase()).collect();
    let is_targeted = |name: &str| targets.contains(&name.to_ascii_lowercase());
    let routes_with_fallback = config.route.iter().filter(|route| !route.fallback.is_empty());
    let upstreams_with_fallback: HashSet<_> =
        routes_with_fallback.filter_map(|route| route.upstream.as_deref()).collect();
    for (name, upstream) in &config.upstream {
        let has_fallback = upstreams_with_fallback.contains(name);
        let is_drilled = is_targeted(&name.0)
            || upstream.endpoints.iter().any(|endpoint| {
                is_targeted(&endpoint.address.host_address.to_string())
                    || endpoint.zone.as_ref().is_some_and(|zone| is_targeted(&zone.0))
            });
        if (upstream.endpoints.len() > 1 || has_fallback) && !is_drilled {
            let mechanism = if has_fallback { "fallbacks" } else { "failover" };
            let message = format!("no drill exercises the {mechanism} of upstream {name}");
            findings.add_finding(&UNDRILLED, upstream, name, message);
        }
    }
    for (name, dependency) in &config.dependency {
        let is_drilled = is_targeted(&name.0)
            || dependency.nodes.iter().any(|node| is_targeted(&node.to_string()));
        if !is_drilled {
            let message = format!("no drill targets a node of dependency {name}");
            findings.add_finding(&UNDRILLED, dependency, name, message);
        }
    }
    if let Some(redis) = &config.redis
        && !is_targeted("redis")
    {
        findings.add_finding(&UNDRILLED, redis, "redis", "no drill targets Redis".into());
    }
}

/// Checks the drill and the assertions of `failure`, and returns a description of them.
/// `find_value` looks up a dotted path in the config as it is written.
fn validate_guards<'a>(
    failure: &config::FailureModeConfig,
    drills: &[DrillCoverage],
    find_value: impl Fn(&str) -> Option<&'a Value>,
) -> Result<String, GuardError> {
    let mut guards = Vec::new();
    if let Some(name) = &failure.drill {
        if !drills.iter().any(|drill| drill.name == *name) {
            return Err(GuardError::UnknownDrill { name: name.clone() });
        }
        guards.push(format!("drill \"{name}\""));
    }
    for (path, expected) in &failure.asserts {
        let is_wildcard = *expected == true;
        let is_satisfied = find_value(path)
            .is_some_and(|actual| actual == expected || (is_wildcard && *actual != false));
        if !is_satisfied {
            let path = path.clone();
            return Err(GuardError::FailedAssertion { path, expected: expected.clone() });
        }
        guards.push(if is_wildcard { path.clone() } else { format!("{path} = {expected}") });
    }
    if guards.is_empty() { Err(GuardError::Missing) } else { Ok(guards.join(", ")) }
}
