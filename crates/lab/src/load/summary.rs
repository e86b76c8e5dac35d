//! Summary of a load run, with warnings about the validity of the measurement.

use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::arrival_source::ArrivalSource;
use super::worker::LATE_WAKEUP_THRESHOLD;
use super::{FailureKind, LoadRun};
use crate::replay::ReplayStats;

/// At this CPU utilization, a thread cannot send more requests.
const SATURATED_CPU_UTILIZATION: f64 = 0.9;
/// A delay that affects this ratio of the requests changes the 99th percentile.
const SIGNIFICANT_REQUEST_RATIO: f64 = 0.01;

/// Latency distribution, in milliseconds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LatencySummary {
    /// Arithmetic mean.
    pub mean: f64,
    /// Median.
    pub p50: f64,
    /// 75th percentile.
    pub p75: f64,
    /// 90th percentile.
    pub p90: f64,
    /// 95th percentile.
    pub p95: f64,
    /// 99th percentile.
    pub p99: f64,
    /// 99.9th percentile.
    #[serde(rename = "p99.9")]
    pub p999: f64,
    /// Maximum.
    pub max: f64,
}

impl LatencySummary {
    pub(super) fn from_histogram(latencies_us: &Histogram<u64>) -> Self {
        let [p50, p75, p90, p95, p99, p999, max] = [0.5, 0.75, 0.9, 0.95, 0.99, 0.999, 1.0]
            .map(|quantile| latencies_us.value_at_quantile(quantile) as f64 / 1e3);
        Self { mean: latencies_us.mean().round() / 1e3, p50, p75, p90, p95, p99, p999, max }
    }
}

/// Result of a complete run. The field names are the keys of `seawall load --json`.
///
/// Invariant: `planned` = `requests` + `failed` + `never_sent`, and
/// `failed` = `timeouts` + `errors`.
#[derive(Serialize)]
pub struct LoadSummary {
    /// Duration of the send phase.
    pub seconds: f64,
    /// Number of scheduled requests.
    pub planned: u64,
    /// Number of requests that received a response, with any status.
    pub requests: u64,
    /// Number of started requests that received no response.
    pub failed: u64,
    /// Number of scheduled requests that were not started.
    pub never_sent: u64,
    /// Number of requests whose last attempt timed out.
    pub timeouts: u64,
    /// Number of requests that failed for another reason.
    pub errors: u64,
    /// Number of attempts, including retries and excluding those that could not connect.
    pub sent: u64,
    /// Number of attempts after the first of each request.
    pub retries: u64,
    /// Mean number of attempts per request.
    pub amplification: f64,
    /// Responses per second, over the run or the time to drain the backlog, whichever is longer.
    pub rate: f64,
    /// Number of responses per status code.
    pub status: BTreeMap<u16, u64>,
    /// Number of `errors` per failure kind.
    pub error_kinds: BTreeMap<&'static str, u64>,
    /// Message of the first connection or protocol error.
    pub first_error: Option<String>,
    /// Latency of all finished requests.
    pub latency_ms: LatencySummary,
    /// Whether the generator exhausted its CPU or sockets.
    pub generator_limited: bool,
    /// Whether the run was stopped early.
    pub interrupted: bool,
    /// Reasons why the measurement may be inaccurate.
    pub warnings: Vec<String>,
    /// Statistics of the replayed access log, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<ReplayStats>,
}

impl LoadSummary {
    pub(super) fn new(run: &LoadRun, send_duration: Duration, planned_count: u64) -> Self {
        let stats = &run.total_stats;
        let seconds = send_duration.as_secs_f64().max(f64::EPSILON);
        let response_count: u64 = stats.status_counts.values().sum();
        let mut failure_counts = stats.failure_counts.clone();
        if stats.started_count > stats.count_finished() {
            failure_counts
                .insert(FailureKind::Interrupted, stats.started_count - stats.count_finished());
        }
        let failed: u64 = failure_counts.values().sum();
        let timeouts = failure_counts.remove(&FailureKind::Timeout).unwrap_or(0);
        let planned = planned_count.max(stats.started_count);
        let attempt_count = stats.started_count + stats.retry_count;
        let mut summary = Self {
            seconds,
            planned,
            requests: response_count,
            failed,
            never_sent: planned - stats.started_count,
            timeouts,
            errors: failed - timeouts,
            sent: attempt_count - stats.unsent_count,
            retries: stats.retry_count,
            amplification: attempt_count as f64 / stats.started_count.max(1) as f64,
            rate: (response_count - stats.late_response_count) as f64
                / seconds.max(stats.compute_response_window().as_secs_f64()),
            status: stats.status_counts.clone(),
            generator_limited: run.max_cpu_utilization >= SATURATED_CPU_UTILIZATION
                || failure_counts.contains_key(&FailureKind::NoSocket),
            error_kinds: failure_counts
                .into_iter()
                .map(|(kind, count)| (kind.as_str(), count))
                .collect(),
            first_error: stats.first_error.clone(),
            latency_ms: stats.summarize_latency(),
            interrupted: run.state.stopped_at.get().is_some(),
            warnings: Vec::new(),
            log: run.state.arrival_source.as_ref().and_then(ArrivalSource::get_replay_stats),
        };
        summary.warnings = summary.collect_warnings(run);
        summary
    }

    fn collect_warnings(&self, run: &LoadRun) -> Vec<String> {
        let stats = &run.total_stats;
        let mut warnings = Vec::new();
        let is_significant =
            |count: u64| count as f64 > stats.started_count as f64 * SIGNIFICANT_REQUEST_RATIO;
        // One arrival may coincide with the interrupt.
        if self.never_sent > u64::from(self.interrupted) {
            warnings.push(format!(
                "{} of {} planned requests were never sent, so actual latency is higher than \
                 reported.",
                self.never_sent, self.planned
            ));
        }
        if run.max_cpu_utilization >= SATURATED_CPU_UTILIZATION {
            warnings.push(format!(
                "The generator was the bottleneck: a thread used {:.0}% of a core. Add threads \
                 (-t) or machines.",
                run.max_cpu_utilization * 100.0
            ));
        } else if is_significant(stats.queued_count) {
            warnings.push(format!(
                "{} requests waited for one of the {} connections, which counts as latency. Raise \
                 -c to send them on schedule.",
                stats.queued_count, run.state.max_connections
            ));
        }
        if stats.failure_counts.contains_key(&FailureKind::NoSocket) {
            warnings.push(
                "The generator was the bottleneck: it ran out of sockets. Lower -c or raise \
                 ulimit -n."
                    .into(),
            );
        }
        if is_significant(stats.late_wakeup_count) {
            warnings.push(format!(
                "The generator's timer fired over {:?} late {} times, which counts as latency. \
                 Its host is overloaded.",
                LATE_WAKEUP_THRESHOLD, stats.late_wakeup_count
            ));
        }
        if let Some(error) = self.log.as_ref().and_then(|log| log.read_error.as_ref()) {
            warnings.push(format!("The log could not be read to its end: {error}."));
        }
        warnings
    }
}
