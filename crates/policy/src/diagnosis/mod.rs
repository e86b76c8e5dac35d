//! Diagnosis: derives ranked findings from recent measurements.
//!
//! A finding needs evidence of impact: requests that fail, wait, are shed, or take far longer than
//! their baseline. The cause is then attributed by comparison with the time before the impact began.

mod activity;
mod callers;
mod class_history;
mod endpoints;
mod failure_window;
mod finding;
mod fleet;
mod hanging_endpoints;
mod host;
mod load;
mod measurements;
mod ranking;
mod routes;
mod summary;
mod text;
mod upstream_history;

use std::collections::BTreeMap;
use std::time::Duration;

pub use activity::{Activity, ClassSample};
pub use finding::{Cause, Finding, NextStep, OverrideStep};
pub use measurements::*;
pub use ranking::sort_by_rank;
pub use routes::is_failure;
pub use summary::{Health, RecentRequests, Summary};

use crate::request_class::RequestClass;
use crate::{Time, breaker};
use callers::CallerHistory;
use finding::LOAD_CAUSES;
use fleet::FleetHistory;
use host::HostHistory;
use routes::RouteHistory;
use upstream_history::UpstreamHistory;

/// The interval at which [`Diagnoser::update`] expects to be called. Windows are multiples of it.
pub const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);

/// A finding is reported once it has held for this many consecutive samples.
const CONFIRMATION_SAMPLE_COUNT: u32 = 3;

/// The history of one gateway's measurements. Its findings depend on nothing else.
#[derive(Default)]
pub struct Diagnoser {
    upstreams: BTreeMap<String, UpstreamHistory>,
    routes: BTreeMap<String, RouteHistory>,
    callers: CallerHistory,
    host: HostHistory,
    fleet: FleetHistory,
    /// For how many consecutive samples each finding has held.
    sample_counts: BTreeMap<(Cause, String), u32>,
    /// Whether the latest sample that had a success or a failure had only failures.
    has_only_failures: bool,
}

impl Diagnoser {
    /// Adds the `measurements` since the previous call, and returns the findings, causes first.
    pub fn update(&mut self, now: Time, measurements: &Measurements<'_>) -> Vec<Finding> {
        self.callers.update(now, &measurements.callers);
        let mut findings = self.host.diagnose(&measurements.host);
        findings.extend(self.fleet.diagnose(now, measurements.fleet.as_deref()));

        let mut previous_upstreams = std::mem::take(&mut self.upstreams);
        for sample in &measurements.upstreams {
            let mut history = previous_upstreams.remove(sample.name).unwrap_or_default();
            findings.extend(history.diagnose(now, sample, &self.callers, measurements));
            self.upstreams.insert(sample.name.into(), history);
        }

        let mut previous_routes = std::mem::take(&mut self.routes);
        for sample in &measurements.routes {
            let (name, mut history) = previous_routes
                .remove_entry(sample.name)
                .unwrap_or_else(|| (sample.name.into(), RouteHistory::default()));
            let mut upstreams =
                sample.upstream_names.iter().filter_map(|name| self.upstreams.get(*name));
            let is_explained = upstreams.clone().any(|upstream| upstream.is_impaired(now));
            let has_long_polls = upstreams.any(UpstreamHistory::has_long_polls);
            findings.extend(history.diagnose(now, sample, is_explained, has_long_polls));
            self.routes.insert(name, history);
        }
        self.record_outcomes(&measurements.routes);
        self.retain_confirmed(findings)
    }

    /// Whether `upstream_name` is limited by the amount of its traffic, so that its throughput is
    /// its capacity.
    pub fn is_traffic_bound(&self, upstream_name: &str) -> bool {
        self.upstreams.get(upstream_name).is_some_and(UpstreamHistory::is_traffic_bound)
    }

    /// Whether a circuit in `state` is a finding. One that only restores the traffic of a class that
    /// succeeds again is not, however long that takes at a low request rate.
    pub fn is_circuit_impaired(
        &self,
        upstream_name: &str,
        class: RequestClass,
        state: breaker::State,
    ) -> bool {
        let upstream = self.upstreams.get(upstream_name);
        match state {
            breaker::State::Closed => false,
            breaker::State::Open => true,
            breaker::State::HalfOpen(_) => {
                !upstream.is_some_and(|upstream| upstream.has_class_recovered(class))
            }
        }
    }

    fn retain_confirmed(&mut self, mut findings: Vec<Finding>) -> Vec<Finding> {
        let previous_counts = std::mem::take(&mut self.sample_counts);
        findings.retain(|finding| {
            let key = (finding.cause, finding.subject.clone());
            // A caller is found after its load, and that load needs no second confirmation.
            let find_load_count = || {
                let causes = LOAD_CAUSES.iter().filter(|_| finding.cause == Cause::HeavyCaller);
                causes.filter_map(|&cause| previous_counts.get(&(cause, key.1.clone()))).max()
            };
            let previous_count = previous_counts.get(&key).or_else(find_load_count);
            let count = previous_count.map_or(1, |count| count.saturating_add(1));
            self.sample_counts.insert(key, count);
            count >= CONFIRMATION_SAMPLE_COUNT || finding.cause.is_confirmed_by_policy()
        });
        sort_by_rank(&mut findings, |finding| finding);
        findings
    }
}
