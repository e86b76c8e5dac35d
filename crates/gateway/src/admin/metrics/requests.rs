//! The metrics of each route's requests.

use seawall_policy::refusal::Refusal;

use super::MetricsEncoder;
use crate::runtime_config::{
    LATENCY_BOUNDS_MICROS, LatencyHistogram, LatencyKind, RequestOutcome, RuntimeConfig,
};

/// An alert rule detects an increase only in a series that already exists.
const ALWAYS_EXPORTED: [RequestOutcome; 3] = [
    RequestOutcome::Served,
    RequestOutcome::UpstreamError,
    RequestOutcome::Refused(Refusal::Overloaded),
];

impl MetricsEncoder {
    pub(super) fn write_request_metrics(&mut self, runtime_config: &RuntimeConfig) {
        self.start_family("requests_total", "counter", "Requests, by route and outcome.");
        for (route, stats) in runtime_config.iter_route_stats() {
            for (outcome, count) in stats.iter_outcome_counts() {
                if count > 0 || ALWAYS_EXPORTED.contains(&outcome) && !route.is_empty() {
                    self.write_sample(&[("route", route), ("outcome", outcome.label())], count);
                }
            }
        }
        self.start_family("responses_total", "counter", "Responses, by route and status code.");
        for (route, stats) in runtime_config.iter_route_stats() {
            for (status, count) in stats.count_statuses() {
                self.write_sample(&[("route", route), ("status", &status.to_string())], count);
            }
        }

        let help = "Time from request headers to response headers, excluding refusals.";
        self.start_family("request_duration_seconds", "histogram", help);
        self.write_histograms(runtime_config, LatencyKind::Total);
        let help = "Time that a request waited for admission, whether or not it was admitted.";
        self.start_family("queue_duration_seconds", "histogram", help);
        self.write_histograms(runtime_config, LatencyKind::Queue);
        let help = "Time from admission to the upstream's response headers, including retries.";
        self.start_family("upstream_duration_seconds", "histogram", help);
        self.write_histograms(runtime_config, LatencyKind::Upstream);
    }

    fn write_histograms(&mut self, runtime_config: &RuntimeConfig, kind: LatencyKind) {
        let bound_labels = LATENCY_BOUNDS_MICROS.map(|micros| (micros as f64 / 1e6).to_string());
        for route in &runtime_config.routes {
            let LatencyHistogram { buckets, latency_sum } = route.stats.get_histogram(kind);
            if buckets.iter().all(|&count| count == 0) {
                continue;
            }
            let route_label = ("route", &*route.name);
            let bounds = bound_labels.iter().map(String::as_str).chain(["+Inf"]);
            let mut cumulative_count = 0;
            for (bound, bucket_count) in bounds.zip(buckets) {
                cumulative_count += bucket_count;
                self.write_suffixed_sample(
                    "_bucket",
                    &[route_label, ("le", bound)],
                    cumulative_count,
                );
            }
            self.write_suffixed_sample("_sum", &[route_label], latency_sum.as_secs_f64());
            self.write_suffixed_sample("_count", &[route_label], cumulative_count);
        }
    }
}
