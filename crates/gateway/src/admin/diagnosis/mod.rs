//! Runs the diagnosis, from which the status, the dashboard and the alerts take their findings.

mod conditions;
mod operator;
mod route_counts;
mod sampler;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use seawall_api::OverrideAction;
use seawall_policy::Time;
use seawall_policy::diagnosis::{
    Cause, Diagnoser, DiskSample, Finding, Health, NextStep, RecentRequests, SAMPLE_INTERVAL,
    sort_by_rank,
};
use tokio::time::sleep;

use super::AdminState;
use crate::runtime_config::{RequestOutcome, RouteStats};
use crate::util::clock;
use route_counts::RouteCounts;
use sampler::Sampler;

/// States are evaluated this many times for each sample of the measurements.
const EVALUATIONS_PER_SAMPLE: u32 = 2;
const DISK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Diagnosis {
    diagnoser: Mutex<Diagnoser>,
    route_counts: Mutex<RouteCounts>,
    disk: Mutex<Option<DiskSample>>,
    /// When each finding that raises no alert was first seen.
    start_times: Mutex<BTreeMap<(Cause, String), Time>>,
    /// Why the last reload was rejected, if it was.
    pub reload_error: Mutex<Option<String>>,
}

impl Diagnosis {
    /// Returns the number of the requests of `route_name` in the last minute, by outcome.
    pub(super) fn count_recent_outcomes(
        &self,
        route_name: &str,
        stats: &RouteStats,
    ) -> Vec<(RequestOutcome, u64)> {
        self.route_counts.lock().count_last_minute(route_name, stats)
    }
}

impl AdminState {
    pub(crate) async fn diagnose_periodically(self: Arc<Self>) {
        let mut sampler = Sampler::new(&self);
        let mut measured_findings = Vec::new();
        loop {
            for _ in 0..EVALUATIONS_PER_SAMPLE {
                let now = clock::now();
                let state_findings = conditions::evaluate_conditions(now, &self);
                self.alerts.update(now, measured_findings.iter().cloned().chain(state_findings));
                sleep(SAMPLE_INTERVAL / EVALUATIONS_PER_SAMPLE).await;
            }
            measured_findings = sampler.diagnose(&self);
            self.list_operator_findings();
        }
    }

    /// A separate task, because a hung disk blocks the measurement.
    pub(crate) async fn measure_disk_periodically(self: Arc<Self>, directory: std::path::PathBuf) {
        loop {
            let directory = directory.clone();
            let measure = move || {
                let statistics = rustix::fs::statvfs(directory)?;
                Ok(DiskSample {
                    available_bytes: statistics.f_bavail.saturating_mul(statistics.f_frsize),
                    total_bytes: statistics.f_blocks.saturating_mul(statistics.f_frsize),
                })
            };
            // Without a timeout, a hung disk holds only one thread.
            let result = tokio::task::spawn_blocking(measure).await;
            *self.diagnosis.disk.lock() = result.ok().and_then(rustix::io::Result::ok);
            sleep(DISK_INTERVAL).await;
        }
    }

    /// These findings need no confirmation, so they follow an operator's change at once.
    fn list_operator_findings(&self) -> Vec<(Finding, Time)> {
        let now = clock::now();
        let findings = operator::list_findings(self);
        let mut start_times = self.diagnosis.start_times.lock();
        let previous_times = std::mem::take(&mut *start_times);
        let add_start_time = |(finding, created_at): (Finding, Option<Time>)| {
            let key = (finding.cause, finding.subject.clone());
            let started_at = created_at.or(previous_times.get(&key).copied()).unwrap_or(now);
            start_times.insert(key, started_at);
            (finding, started_at)
        };
        findings.into_iter().map(add_start_time).collect()
    }

    /// Returns the current findings, each cause before its effects.
    pub(super) fn list_findings(&self) -> Vec<seawall_api::Finding> {
        let mut findings = self.alerts.list_findings();
        if self.diagnosis.reload_error.lock().is_none() {
            findings.retain(|(finding, _)| finding.cause != Cause::ReloadRejected);
        }
        findings.extend(self.list_operator_findings());
        sort_by_rank(&mut findings, |(finding, _)| finding);
        findings
            .into_iter()
            .map(|(finding, started_at)| convert_finding(finding, started_at))
            .collect()
    }

    pub(super) fn summarize_health(&self) -> seawall_api::Summary {
        let runtime_config = self.shared.get_runtime_config();
        let mut requests = RecentRequests::default();
        for (name, stats) in runtime_config.iter_route_stats() {
            for (outcome, count) in self.diagnosis.count_recent_outcomes(name, stats) {
                requests.ended_count += count;
                if outcome == RequestOutcome::Served {
                    requests.served_count += count;
                }
            }
        }
        for upstream in &runtime_config.upstreams {
            let status = upstream.state.admission.get_status();
            requests.pending_count += u64::from(status.in_flight) + u64::from(status.queued);
        }
        let summary = self.diagnosis.diagnoser.lock().summarize(clock::now(), requests);
        let health = match summary.health {
            Health::Healthy => "healthy",
            Health::Idle => "idle",
            Health::Unconfirmed => "unconfirmed",
        };
        seawall_api::Summary {
            health: health.into(),
            description: summary.description.into(),
            evidence: summary.evidence,
        }
    }
}

fn convert_finding(finding: Finding, started_at: Time) -> seawall_api::Finding {
    let NextStep { text, command, change } = finding.next_step;
    let get_action = |is_set| {
        let change = change.as_ref().filter(|change| change.is_set == is_set)?;
        Some(OverrideAction::new(&change.action, &change.target))
    };
    seawall_api::Finding {
        cause: finding.cause.label().into(),
        subject: finding.subject,
        is_urgent: finding.is_urgent,
        description: finding.description,
        evidence: finding.evidence,
        started_at: Some(clock::to_timestamp(clock::to_wall(started_at))),
        mitigation: finding.mitigation,
        next_step: seawall_api::NextStep {
            text,
            command,
            set_action: get_action(true),
            unset_action: get_action(false),
        },
    }
}
