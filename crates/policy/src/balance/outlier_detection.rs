//! Outlier detection: ejects endpoints based on the results of requests.
//!
//! There is no fixed error threshold. Each endpoint is compared with the others over the same
//! period by a G-test, so a fault that all endpoints share ejects none.

use std::hash::Hash;
use std::time::Duration;

use super::endpoint::{Endpoint, LocalityTier, OutlierSignal};
use super::endpoint_stats::LatencyEwma;
use super::{Balancer, EjectionReason, InFlightAttempt};
use crate::failure_counts::FailureCounts;
use crate::{Outcome, Time};

/// Consecutive connection failures that eject an endpoint. One may be a full accept backlog.
const MAX_CONNECT_FAILURES: u8 = 2;
/// The minimum age of a backlog for its endpoint to count as unresponsive. It exceeds most garbage
/// collection pauses.
const MIN_UNRESPONSIVE_SECONDS: f32 = 1.0;
/// A request that was cancelled sooner than this does not count as unanswered.
const MIN_CANCELLED_SECONDS: f32 = 0.25;
/// A response that takes less is never a long poll.
const MIN_LONG_POLL_SECONDS: f32 = 1.0;
/// The significance threshold is set for less than one false ejection in this interval.
const FALSE_POSITIVE_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);
/// The minimum number of results from which the request rate and failure ratio are computed.
const MIN_SAMPLE_COUNT: u64 = 20;
/// Above this failure ratio, no endpoint in use is healthy enough to compare with.
const MASS_FAILURE_RATIO: f64 = 0.9;
/// How long other tiers then receive traffic: enough for a comparison.
const MASS_FAILURE_DURATION: Duration = Duration::from_secs(3);

/// Statistics of the whole upstream, which each endpoint is compared with.
#[derive(Debug, Default)]
pub(super) struct UpstreamStats {
    /// Cumulative results, indexed by [`OutlierSignal`].
    counts: [FailureCounts; 3],
    /// The median endpoint latency per [`LocalityTier`], since a remote zone is expected to be
    /// slower.
    latency: [Option<LatencyEwma>; 3],
    requests_per_second: f64,
    /// The sum of reads and writes at `sampled_at`.
    sampled_counts: FailureCounts,
    sampled_at: Time,
    mass_failure_until: Time,
}

impl UpstreamStats {
    pub(super) fn update<E>(&mut self, now: Time, endpoints: &[Endpoint<E>]) {
        self.latency = LocalityTier::ALL.map(|tier| {
            let mut latencies: Vec<_> = endpoints
                .iter()
                .filter(|endpoint| endpoint.tier == tier && endpoint.health.is_healthy())
                .filter_map(|endpoint| endpoint.stats.latency)
                .collect();
            let median_index = latencies.len().checked_sub(1)? / 2;
            let (_, median, _) = latencies.select_nth_unstable(median_index);
            Some(*median)
        });

        let cumulative = self.counts[OutlierSignal::Reads as usize]
            + self.counts[OutlierSignal::Writes as usize];
        let recent = cumulative - self.sampled_counts;
        let elapsed = now - self.sampled_at;
        if recent.total >= MIN_SAMPLE_COUNT && !elapsed.is_zero() {
            self.sampled_counts = cumulative;
            self.sampled_at = now;
            self.requests_per_second = recent.total as f64 / elapsed.as_secs_f64();
            if recent.get_failure_ratio() > MASS_FAILURE_RATIO {
                self.mass_failure_until = now + MASS_FAILURE_DURATION;
            }
        }
    }

    /// Whether nearly all recent requests have failed.
    pub(super) fn is_mass_failure(&self, now: Time) -> bool {
        now < self.mass_failure_until
    }

    /// Corrects for multiple comparisons: each request is one more test, so a busy upstream needs a
    /// higher log-likelihood ratio.
    fn get_required_likelihood_ratio(&self) -> f64 {
        (self.requests_per_second.max(1.0) * FALSE_POSITIVE_INTERVAL.as_secs_f64()).ln()
    }

    fn get_slow_threshold_seconds(&self, tier: LocalityTier) -> Option<f32> {
        self.latency[tier as usize].map(LatencyEwma::get_slow_threshold_seconds)
    }
}

impl<E: Clone + Eq + Hash> Balancer<E> {
    /// Records a successful response head whose body is still to come. That ends the attempt's
    /// latency sample, so the length of a stream does not affect it.
    pub fn record_response_head(&mut self, now: Time, attempt: &mut InFlightAttempt<E>) {
        if let Some(index) = self.find_endpoint_index(attempt)
            && !self.has_single_healthy_endpoint()
        {
            match self.endpoints[index].health.get_ejection_reason() {
                None => self.record_latency(now, index, attempt, Outcome::Success),
                // The body may still fail, so the probe lasts to its end, unless it has none.
                Some(EjectionReason::FailedReads | EjectionReason::FailedWrites)
                    if !attempt.is_long_lived => {}
                Some(_) => {
                    self.record_ejected_result(now, index, attempt, Outcome::Success);
                    attempt.is_probe = false;
                }
            }
        }
        attempt.has_head = true;
    }

    /// Ends `attempt` with `outcome`, at the end of its response.
    pub fn finish_attempt(&mut self, now: Time, mut attempt: InFlightAttempt<E>, outcome: Outcome) {
        let Some(index) = self.release_attempt(&attempt) else { return };
        let is_failure = matches!(outcome, Outcome::Failure | Outcome::Timeout);
        if !self.endpoints[index].health.is_healthy() {
            if !attempt.has_head || attempt.is_probe {
                self.record_ejected_result(now, index, &attempt, outcome);
            }
            return;
        }
        if !attempt.has_head {
            self.record_latency(now, index, &mut attempt, outcome);
        }
        self.endpoints[index].stats.last_attempt_failed |= is_failure;
        if outcome == Outcome::Success
            && !attempt.is_classified
            && (now - attempt.sent_at).as_secs_f32() < MIN_LONG_POLL_SECONDS
        {
            self.long_lived_classes.record_short(attempt.class);
        }
        if is_failure || outcome == Outcome::Success {
            let signal =
                if attempt.is_write { OutlierSignal::Writes } else { OutlierSignal::Reads };
            self.detect_outlier(now, index, &attempt, signal, is_failure);
        }
    }

    fn is_slow(&self, index: usize, latency_seconds: f32) -> bool {
        self.upstream_stats
            .get_slow_threshold_seconds(self.endpoints[index].tier)
            .is_some_and(|threshold| latency_seconds > threshold)
    }

    fn record_ejected_result(
        &mut self,
        now: Time,
        index: usize,
        attempt: &InFlightAttempt<E>,
        outcome: Outcome,
    ) {
        let succeeded = outcome == Outcome::Success;
        let is_slow =
            attempt.is_timed && self.is_slow(index, (now - attempt.sent_at).as_secs_f32());
        if attempt.is_probe && succeeded {
            self.probe_limiter.allow_next_probe();
        }
        let has_changed = self.update_health(now, index, |health, _| {
            health.record_ejected_result(now, attempt.is_probe, succeeded, is_slow);
        });
        if has_changed {
            self.update_distribution(now);
        }
    }

    /// Records the end of the wait for a response head from a healthy endpoint.
    fn record_latency(
        &mut self,
        now: Time,
        index: usize,
        attempt: &mut InFlightAttempt<E>,
        outcome: Outcome,
    ) {
        let latency_seconds = (now - attempt.sent_at).as_secs_f32();
        let is_slow = self.is_slow(index, latency_seconds);
        let succeeded = outcome == Outcome::Success;
        let stats = &mut self.endpoints[index].stats;
        if latency_seconds < MIN_LONG_POLL_SECONDS {
            if succeeded {
                stats.last_fast_sent_at = stats.last_fast_sent_at.max(attempt.sent_at);
            }
        } else if succeeded && is_slow && stats.last_fast_sent_at > attempt.sent_at {
            // The endpoint served a later request promptly, so the delay may be this request's own.
            attempt.is_classified = true;
            self.long_lived_classes.record_long(attempt.class);
        }
        self.update_stats(index, attempt, outcome, latency_seconds);
        if !attempt.is_timed || self.long_lived_classes.contains(attempt.class) {
            return;
        }
        // Errors are often fast, and must not lower the latency estimate.
        if succeeded {
            let Endpoint { stats, tier, .. } = &mut self.endpoints[index];
            let latency = LatencyEwma::with_sample(stats.latency, latency_seconds);
            stats.latency = Some(latency);
            self.upstream_stats.latency[*tier as usize].get_or_insert(latency);
        }
        if succeeded || is_slow && outcome != Outcome::Ignored {
            self.detect_outlier(now, index, attempt, OutlierSignal::Latency, is_slow);
        }
    }

    /// Ends an `attempt` that could not connect. Unlike an error response, that cannot be caused by
    /// the request.
    pub fn record_connect_failure(&mut self, now: Time, attempt: InFlightAttempt<E>) {
        let Some(index) = self.release_attempt(&attempt) else { return };
        let stats = &mut self.endpoints[index].stats;
        stats.last_attempt_failed = true;
        stats.connect_failures = stats.connect_failures.saturating_add(1);
        if stats.connect_failures >= MAX_CONNECT_FAILURES && self.endpoints[index].is_responsive() {
            self.eject(now, index, EjectionReason::Unreachable);
            self.update_distribution(now);
        }
    }

    /// Ejects the endpoints that are unresponsive, individually or as a zone, unless that would
    /// leave no healthy endpoint.
    pub(super) fn eject_unresponsive(&mut self, now: Time) {
        let (unresponsive, responsive): (Vec<_>, Vec<_>) = (0..self.endpoints.len())
            .filter(|&index| self.endpoints[index].health.is_healthy())
            .partition(|&index| {
                let endpoint = &self.endpoints[index];
                let slow_seconds = self.upstream_stats.get_slow_threshold_seconds(endpoint.tier);
                let threshold = slow_seconds.unwrap_or(0.0).max(MIN_UNRESPONSIVE_SECONDS);
                endpoint.stats.unanswered.is_backlog_older_than(now, threshold)
                    || self.unanswered_by_zone[endpoint.zone_index]
                        .is_backlog_older_than(now, threshold)
            });
        if !responsive.is_empty() {
            for index in unresponsive {
                self.eject(now, index, EjectionReason::Unresponsive);
            }
        }
    }

    /// Decrements the in-flight count of the attempt's endpoint. Returns the endpoint's index,
    /// unless it was removed or there is nothing to compare it with.
    fn release_attempt(&mut self, attempt: &InFlightAttempt<E>) -> Option<usize> {
        let index = self.find_endpoint_index(attempt)?;
        let endpoint = &mut self.endpoints[index];
        endpoint.in_flight = endpoint.in_flight.saturating_sub(1);
        endpoint.long_lived_count =
            endpoint.long_lived_count.saturating_sub(attempt.is_long_lived.into());
        (!self.has_single_healthy_endpoint()).then_some(index)
    }

    fn update_stats(
        &mut self,
        index: usize,
        attempt: &InFlightAttempt<E>,
        outcome: Outcome,
        latency_seconds: f32,
    ) {
        let Endpoint { stats, zone_index, .. } = &mut self.endpoints[index];
        let zone = &mut self.unanswered_by_zone[*zone_index];
        match outcome {
            Outcome::Success | Outcome::Failure => {
                stats.unanswered.reset();
                zone.reset();
                stats.connect_failures = 0;
                stats.last_attempt_failed = outcome == Outcome::Failure;
            }
            Outcome::Timeout => stats.last_attempt_failed = true,
            Outcome::Abandoned if latency_seconds >= MIN_CANCELLED_SECONDS => {}
            Outcome::Abandoned | Outcome::Ignored if !attempt.is_timed => {}
            Outcome::Abandoned | Outcome::Ignored => {
                stats.unanswered.record_cancelled();
                zone.record_cancelled();
            }
        }
    }

    fn detect_outlier(
        &mut self,
        now: Time,
        index: usize,
        attempt: &InFlightAttempt<E>,
        signal: OutlierSignal,
        is_failure: bool,
    ) {
        // A request that has failed on another endpoint is a biased sample for this one.
        if attempt.is_retry || !self.endpoints[index].health.is_healthy() {
            return;
        }
        let stats = &mut self.endpoints[index].stats;
        if attempt.hash_key.is_some_and(|key| {
            !stats.attribution[signal as usize].attribute_result(now, key, is_failure)
        }) {
            return;
        }
        let window = &mut stats.outlier_windows[signal as usize];
        window.record_result(
            &mut self.upstream_stats.counts[signal as usize],
            attempt.sent_at,
            is_failure,
        );
        if is_failure
            && self.can_eject_outlier
            && window.is_outlier(
                self.upstream_stats.counts[signal as usize],
                self.upstream_stats.get_required_likelihood_ratio(),
            )
        {
            self.eject(now, index, signal.to_ejection_reason());
            self.update_distribution(now);
        }
    }

    fn eject(&mut self, now: Time, index: usize, reason: EjectionReason) {
        self.update_health(now, index, |health, options| health.eject(now, reason, options));
    }
}
