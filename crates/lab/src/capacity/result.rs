//! Result of a capacity search, which is also the file format of `seawall capacity --save`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use seawall_policy::capacity_plan::SharedDependency;
use seawall_policy::capacity_search::{CapacityBounds, StepOutcome};
use serde::{Deserialize, Serialize};

use super::{CapacityTest, SearchState};
use crate::load::{LatencySummary, LoadSummary};
use crate::units::{MAX_NUMBER, to_millis};

/// Incremented when a field is removed or its meaning changes.
const FORMAT_VERSION: u64 = 1;
/// Above this connection utilization at a passing rate, the next step exhausts the connections.
const MAX_CONNECTION_UTILIZATION: f64 = 0.8;

/// Result of a capacity search. Rates are in requests per second.
#[derive(Serialize, Deserialize)]
pub struct CapacityResult {
    format: u64,
    /// Target URL, without its query.
    pub url: String,
    /// Target for the 99th percentile of latency.
    pub p99_target_ms: f64,
    /// Highest rate that met the target, or zero if none did.
    pub knee: f64,
    /// Upper bound of the knee: the lowest rate at which the service failed.
    pub knee_below: Option<f64>,
    /// The factor that limited `knee`.
    pub limit: LimitingFactor,
    /// Whether the search completed.
    pub confirmed: bool,
    /// Duration of the search.
    pub seconds: f64,
    /// First step that passed, or the first step if none did.
    pub at_idle: Option<StepResult>,
    /// Measurement at the scale-out threshold.
    pub at_target: Option<StepResult>,
    /// Last measurement at the rate `knee`.
    pub at_knee: Option<StepResult>,
    /// Load on each dependency, in ascending order of saturation rate.
    pub dependencies: Vec<DependencyLoad>,
    /// All search steps, in chronological order.
    pub steps: Vec<StepResult>,
}

/// The factor that limited the measured knee.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LimitingFactor {
    /// The service failed at a higher rate.
    Service,
    /// The load generator exhausted its CPU, sockets or connections.
    Generator,
    /// The search reached its maximum rate.
    MaxRate,
    /// The search ended before any rate failed.
    Time,
}

/// Measurements of one search step.
#[derive(Clone, Serialize, Deserialize)]
pub struct StepResult {
    /// Offered requests per second.
    pub rate: f64,
    /// Duration of the step.
    pub seconds: f64,
    /// Requests per second that succeeded within the latency target.
    pub goodput: f64,
    /// Latency of all finished requests.
    pub latency_ms: LatencySummary,
    /// Reason why the step failed, or `None` if it passed.
    #[serde(rename = "trouble")]
    pub failure_reason: Option<String>,
    /// Whether the generator exhausted its CPU or sockets.
    pub generator_limited: bool,
    /// Resource usage and selected metrics, by label.
    pub gauges: BTreeMap<String, f64>,
    /// Calls per request, by dependency name.
    pub calls: BTreeMap<String, f64>,
}

/// Load that requests put on one dependency.
#[derive(Serialize, Deserialize)]
pub struct DependencyLoad {
    /// Name of the dependency.
    pub name: String,
    /// Mean number of calls per request at the knee.
    pub calls_per_request: f64,
    /// Capacity in calls per second, if it was specified.
    pub capacity: Option<f64>,
    /// Request rate at which the dependency reaches its limit.
    #[serde(rename = "gives_out_at")]
    pub saturation_rate: Option<f64>,
}

impl CapacityResult {
    pub(super) fn new(test: &CapacityTest, state: SearchState, elapsed: Duration) -> Self {
        let SearchState { search, steps, at_target } = state;
        let CapacityBounds { passed_rate: max_passed_rate, failed_rate: min_failed_rate } =
            search.get_bounds();
        let find_step = |rate| steps.iter().rfind(|step| step.rate == rate).cloned();
        let at_knee = find_step(max_passed_rate);
        // Little's law.
        let in_flight = at_knee.as_ref().map_or(0.0, |step| step.rate * step.latency_ms.p50 / 1e3);
        let max_connections = test.scenario.connections.map_or(f64::INFINITY, |count| count as f64);
        let is_connection_limited = in_flight > max_connections * MAX_CONNECTION_UTILIZATION;
        let limit = match min_failed_rate.and_then(find_step) {
            Some(step) if step.generator_limited || is_connection_limited => {
                LimitingFactor::Generator
            }
            Some(_) => LimitingFactor::Service,
            None if max_passed_rate >= test.max_rate => LimitingFactor::MaxRate,
            None => LimitingFactor::Time,
        };
        let compute_load = |(name, &calls_per_request): (&String, _)| {
            let capacity = test.dependency_capacities.get(name).copied();
            let saturation_rate = capacity.and_then(|capacity| {
                SharedDependency { capacity, calls_per_request }.get_request_limit()
            });
            DependencyLoad { name: name.clone(), calls_per_request, capacity, saturation_rate }
        };
        let mut dependencies: Vec<_> =
            at_knee.iter().flat_map(|step| &step.calls).map(compute_load).collect();
        let get_sort_key = |load: &DependencyLoad| load.saturation_rate.unwrap_or(f64::INFINITY);
        dependencies.sort_by(|left, right| get_sort_key(left).total_cmp(&get_sort_key(right)));
        Self {
            format: FORMAT_VERSION,
            url: test.target.url.to_string(),
            p99_target_ms: to_millis(test.p99_target),
            knee: max_passed_rate,
            knee_below: min_failed_rate.filter(|_| limit == LimitingFactor::Service),
            limit,
            confirmed: search.is_complete(),
            seconds: elapsed.as_secs_f64(),
            at_idle: steps
                .iter()
                .find(|step| step.failure_reason.is_none())
                .or(steps.first())
                .cloned(),
            at_target,
            at_knee,
            dependencies,
            steps,
        }
    }

    /// Reads a saved result. Fails if its format version differs or it has no knee.
    pub fn from_file(path: &Path) -> anyhow::Result<Self> {
        let file_name = path.display();
        let describe_invalid_file =
            || format!("{file_name} is not a run saved by `seawall capacity --save`");
        let text = seawall_text::read_file(path, seawall_text::MAX_DOCUMENT_BYTES)
            .with_context(|| format!("cannot read {file_name}"))?;
        let document: serde_json::Value =
            serde_json::from_str(&text).with_context(describe_invalid_file)?;
        let version = document["format"].as_u64().with_context(describe_invalid_file)?;
        ensure!(
            version == FORMAT_VERSION,
            "{file_name} has format {version}, expected {FORMAT_VERSION}: upgrade Seawall, or \
             measure again"
        );
        let result: Self = serde_json::from_value(document).with_context(describe_invalid_file)?;
        ensure!(result.knee > 0.0, "the run in {file_name} found no knee: measure again");
        ensure!((1e-9..=MAX_NUMBER).contains(&result.knee), describe_invalid_file());
        Ok(result)
    }

    /// Returns the lower and upper bounds of the knee.
    pub fn to_bounds(&self) -> CapacityBounds {
        CapacityBounds { passed_rate: self.knee, failed_rate: self.knee_below }
    }
}

/// Returns the most likely cause of a failed step, or `None` if it passed.
pub(super) fn describe_failure(
    outcome: StepOutcome,
    summary: &LoadSummary,
    target_ms: f64,
) -> Option<String> {
    let top_error_status = summary.status.range(400..).max_by_key(|(_, count)| **count);
    Some(match (outcome, top_error_status) {
        (StepOutcome::Passed, _) => return None,
        _ if summary.generator_limited => "the generator was the bottleneck".into(),
        (StepOutcome::QueueGrew, _) => "a queue was growing".into(),
        (_, Some((status, _))) => format!("status {status}"),
        _ if summary.timeouts > 0 => "timeouts".into(),
        _ if summary.errors > 0 => "connection errors".into(),
        _ if summary.latency_ms.p99 > target_ms => "p99 above the target".into(),
        _ => "requests did not finish".into(),
    })
}
