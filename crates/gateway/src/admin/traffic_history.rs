//! Per-second traffic samples for the last hour, and the latest sample of each fleet member.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use seawall_api::{Heartbeat, TrafficSample};
use tokio::time::{Instant, MissedTickBehavior};

use super::AdminState;
use crate::runtime_config::{
    LATENCY_BOUNDS_MICROS, LatencyHistogram, LatencyKind, RequestOutcome, RuntimeConfig,
};
use crate::state::shared_state::LifecyclePhase;
use seawall_policy::refusal::Refusal;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_SAMPLES: usize = 3600;

/// Response counts per latency bucket. The last bucket has no upper bound.
type LatencyBuckets = [u64; LATENCY_BOUNDS_MICROS.len() + 1];

#[derive(Default)]
pub(super) struct TrafficHistory {
    /// Oldest first.
    samples: Mutex<VecDeque<TrafficSample>>,
    /// The latest heartbeat of each gateway that shares this gateway's Redis.
    pub(super) fleet_heartbeats: Mutex<Vec<Heartbeat>>,
}

impl TrafficHistory {
    /// Drops the samples that are not older than `sample`, as after a clock step.
    pub(super) fn push_sample(&self, sample: TrafficSample) {
        let mut samples = self.samples.lock();
        while samples.pop_back_if(|last| last.time >= sample.time).is_some() {}
        if samples.len() == MAX_SAMPLES {
            samples.pop_front();
        }
        samples.push_back(sample);
    }

    /// Returns the latest `max_count` samples after the Unix time `after_time`, oldest first.
    pub(super) fn list_samples(&self, after_time: i64, max_count: usize) -> Vec<TrafficSample> {
        let samples = self.samples.lock();
        let first_index = samples.partition_point(|sample| sample.time <= after_time);
        samples.range(first_index.max(samples.len().saturating_sub(max_count))..).cloned().collect()
    }
}

/// Cumulative counters, summed over all routes.
#[derive(Default)]
struct TrafficTotals {
    served: u64,
    shed: u64,
    degraded: u64,
    failed: u64,
    limited: u64,
    other: u64,
    latency_buckets: LatencyBuckets,
    latency_sum: Duration,
}

impl TrafficTotals {
    fn from_config(runtime_config: &RuntimeConfig) -> Self {
        let mut totals = Self::default();
        for (_, stats) in
            runtime_config.iter_route_stats().filter(|(_, stats)| stats.has_requests())
        {
            for (outcome, count) in stats.iter_outcome_counts() {
                let counter = match outcome {
                    RequestOutcome::Served => &mut totals.served,
                    RequestOutcome::Refused(refusal)
                        if refusal.status() == 503 || refusal == Refusal::UpstreamLimited =>
                    {
                        &mut totals.shed
                    }
                    RequestOutcome::Degraded => &mut totals.degraded,
                    RequestOutcome::UpstreamError => &mut totals.failed,
                    RequestOutcome::Refused(refusal) if refusal.falls_back() => &mut totals.failed,
                    RequestOutcome::Refused(refusal) if refusal.is_rejection() => {
                        &mut totals.limited
                    }
                    RequestOutcome::Refused(_) | RequestOutcome::Abandoned => &mut totals.other,
                };
                *counter += count;
            }
            let LatencyHistogram { buckets, latency_sum } = stats.get_histogram(LatencyKind::Total);
            for (total, count) in totals.latency_buckets.iter_mut().zip(buckets) {
                *total += count;
            }
            totals.latency_sum += latency_sum;
        }
        totals
    }

    /// A reload that removes a route decreases the totals, so that one sample is too low.
    fn compute_sample(
        &self,
        previous: &Self,
        elapsed: Duration,
        runtime_config: &RuntimeConfig,
    ) -> TrafficSample {
        let compute_rate = |count: u64, previous_count: u64| {
            (count.saturating_sub(previous_count) as f64 / elapsed.as_secs_f64()).round()
        };
        let served = compute_rate(self.served, previous.served);
        let shed = compute_rate(self.shed, previous.shed);
        let degraded = compute_rate(self.degraded, previous.degraded);
        let failed = compute_rate(self.failed, previous.failed);
        let limited = compute_rate(self.limited, previous.limited);
        let other = compute_rate(self.other, previous.other);
        let buckets: LatencyBuckets = std::array::from_fn(|index| {
            self.latency_buckets[index].saturating_sub(previous.latency_buckets[index])
        });
        let response_count: u64 = buckets.iter().sum();
        let latency_sum_us =
            self.latency_sum.saturating_sub(previous.latency_sum).as_micros() as u64;
        let iter_statuses = || {
            runtime_config.upstreams.iter().map(|upstream| upstream.state.admission.get_status())
        };
        TrafficSample {
            time: jiff::Timestamp::now().as_second(),
            offered: served + shed + degraded + failed + limited + other,
            served,
            shed,
            degraded,
            failed,
            limited,
            other,
            mean_ms: latency_sum_us.checked_div(response_count).map(|mean_us| mean_us as f64 / 1e3),
            p99_ms: estimate_p99_ms(buckets),
            limit: iter_statuses().filter_map(|status| status.limit).reduce(u32::saturating_add),
            in_flight: iter_statuses().map(|status| status.in_flight).sum(),
        }
    }
}

/// Interpolates linearly within the bucket, as Prometheus's `histogram_quantile` does.
fn estimate_p99_ms(buckets: LatencyBuckets) -> Option<f64> {
    let mut rank = 0.99 * buckets.iter().sum::<u64>() as f64;
    let mut lower_us = 0.0;
    for (index, count) in buckets.map(|count| count as f64).into_iter().enumerate() {
        let upper_us = LATENCY_BOUNDS_MICROS.get(index).map_or(lower_us, |&bound| bound as f64);
        if count > 0.0 && rank <= count {
            return Some((lower_us + (upper_us - lower_us) * rank / count).round() / 1e3);
        }
        rank -= count;
        lower_us = upper_us;
    }
    None
}

impl AdminState {
    /// Records a sample each second. With Redis, also exchanges heartbeats with the fleet.
    pub(crate) async fn sample_traffic(self: Arc<Self>) {
        let mut interval = tokio::time::interval(SAMPLE_INTERVAL);
        interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut previous_time = interval.tick().await;
        let mut previous_totals = TrafficTotals::from_config(&self.shared.get_runtime_config());
        loop {
            interval.tick().await;
            let now = Instant::now();
            let runtime_config = self.shared.get_runtime_config();
            let totals = TrafficTotals::from_config(&runtime_config);
            let sample =
                totals.compute_sample(&previous_totals, now - previous_time, &runtime_config);
            previous_time = now;
            previous_totals = totals;
            self.traffic_history.push_sample(sample);
            self.send_heartbeat().await;
        }
    }

    /// Publishes this gateway's latest sample, and receives those of its fleet.
    pub(crate) async fn send_heartbeat(&self) {
        let Some(redis) = &self.shared.stores.redis else { return };
        let name =
            format!("{}, process {}", crate::util::system::get_host_name(), std::process::id());
        let heartbeat = Heartbeat {
            name: name.clone(),
            zone: self.shared.get_runtime_config().config.zone.as_ref().map(ToString::to_string),
            latest_sample: self.traffic_history.list_samples(0, 1).pop().unwrap_or_default(),
            first_finding: self.list_findings().into_iter().next(),
            is_leaving: self.shared.has_reached_phase(LifecyclePhase::Draining),
        };
        let payload = serde_json::to_vec(&heartbeat).expect("a heartbeat is valid JSON");
        let heartbeats = seawall_store::membership::send_heartbeat(redis, &name, payload).await;
        let heartbeats = heartbeats.iter().flatten();
        *self.traffic_history.fleet_heartbeats.lock() =
            heartbeats.filter_map(|bytes| serde_json::from_slice(bytes).ok()).collect();
    }
}
