//! Per-endpoint statistics: latency, unanswered requests and failure windows.

use crate::Time;
use crate::failure_counts::FailureCounts;

/// The EWMA covers about this many responses: enough to smooth a mix of routes.
const EWMA_SAMPLE_COUNT: i32 = 128;
/// Lower latencies are raised to this, because a zero from a coarse clock has no logarithm.
const MIN_LATENCY_SECONDS: f32 = 0.000_05;
/// A response is slow above this multiple of the mean latency.
const SLOW_FACTOR: f32 = 4.0;
/// The minimum slow threshold. Smaller differences are scheduling noise.
const MIN_SLOW_SECONDS: f32 = 0.003;
/// From this many consecutive unanswered requests, their age raises the endpoint's cost.
const MIN_PENALTY_COUNT: u32 = 3;
/// This many consecutive unanswered requests are a backlog, not just a few slow requests.
const BACKLOG_COUNT: u32 = 8;
/// A window stays open while its failure ratio exceeds that of the other endpoints by this much.
const MIN_RATIO_GAP: f64 = 0.2;
/// Fewer failures than this may be one transient fault, whatever their significance.
const MIN_FAILURE_COUNT: u64 = 5;

/// An exponentially weighted moving average (EWMA) of log latency. This geometric mean is robust
/// against a heavy tail.
///
/// It averages the bit patterns of the seconds as `f32`, which approximate a logarithm at no cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LatencyEwma {
    bits: i32,
    sample_count: i32,
}

impl LatencyEwma {
    /// The mean after adding one sample to `previous`.
    pub(super) fn with_sample(previous: Option<Self>, latency_seconds: f32) -> Self {
        let Self { bits, sample_count } = previous.unwrap_or(Self { bits: 0, sample_count: 0 });
        let sample_count = EWMA_SAMPLE_COUNT.min(sample_count + 1);
        let sample_bits = latency_seconds.max(MIN_LATENCY_SECONDS).to_bits().cast_signed();
        Self { bits: bits + (sample_bits - bits) / sample_count, sample_count }
    }

    /// An established mean of `latency_seconds`.
    pub(super) fn from_mean(latency_seconds: f32) -> Self {
        Self { sample_count: EWMA_SAMPLE_COUNT, ..Self::with_sample(None, latency_seconds) }
    }

    pub(super) fn as_seconds(self) -> f32 {
        f32::from_bits(self.bits.cast_unsigned())
    }

    /// The latency above which a request is slow.
    pub(super) fn get_slow_threshold_seconds(self) -> f32 {
        (self.as_seconds() * SLOW_FACTOR).max(MIN_SLOW_SECONDS)
    }
}

/// The requests sent to an endpoint or a zone since its last response.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct UnansweredRequests {
    count: u32,
    first_sent_at: Time,
    /// When `count` reached [`BACKLOG_COUNT`].
    backlog_started_at: Time,
}

impl UnansweredRequests {
    pub(super) fn record_sent(&mut self, now: Time) {
        self.count = self.count.saturating_add(1);
        match self.count {
            1 => self.first_sent_at = now,
            BACKLOG_COUNT => self.backlog_started_at = now,
            _ => {}
        }
    }

    /// Removes a request that ended before a response could be expected.
    pub(super) fn record_cancelled(&mut self) {
        self.count = self.count.saturating_sub(1);
    }

    pub(super) fn reset(&mut self) {
        self.count = 0;
    }

    /// The number of unanswered requests, if it is at least [`BACKLOG_COUNT`].
    pub(super) fn get_backlog(&self) -> Option<u32> {
        (self.count >= BACKLOG_COUNT).then_some(self.count)
    }

    /// When the oldest request was sent, unless it is the only one.
    pub(super) fn get_start_time(&self) -> Option<Time> {
        (self.count > 1).then_some(self.first_sent_at)
    }

    /// The age of the oldest request, if there are at least [`MIN_PENALTY_COUNT`].
    pub(super) fn get_age_seconds(&self, now: Time) -> Option<f32> {
        (self.count >= MIN_PENALTY_COUNT).then(|| (now - self.first_sent_at).as_secs_f32())
    }

    /// Whether a full backlog has existed for at least `seconds`.
    pub(super) fn is_backlog_older_than(&self, now: Time, seconds: f32) -> bool {
        self.count >= BACKLOG_COUNT && (now - self.backlog_started_at).as_secs_f32() >= seconds
    }
}

/// A window in which one endpoint's failure ratio exceeds that of the others in the same period.
///
/// A fault that all endpoints share raises both sides of the comparison, so it ejects none.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct OutlierWindow {
    endpoint_counts: FailureCounts,
    /// The counts of the whole upstream before the window's first failure.
    upstream_counts_at_start: FailureCounts,
    /// Failures of requests sent before this are excluded: slow requests finish last, and would
    /// look like consecutive failures.
    started_at: Time,
}

impl OutlierWindow {
    /// Records the result of a request sent at `sent_at`, in this window and in `upstream`.
    pub(super) fn record_result(
        &mut self,
        upstream: &mut FailureCounts,
        sent_at: Time,
        is_failure: bool,
    ) {
        if self.endpoint_counts.failures == 0 {
            self.upstream_counts_at_start = *upstream;
        }
        upstream.record_result(is_failure);
        if is_failure && sent_at < self.started_at {
            return;
        }
        self.endpoint_counts.record_result(is_failure);
        if !is_failure
            && (self.endpoint_counts.failures == 0
                || !self.exceeds_gap(self.get_peer_counts(*upstream)))
        {
            self.endpoint_counts = FailureCounts::default();
            self.started_at = sent_at.max(self.started_at);
        }
    }

    /// Whether the endpoint is worse than the others, with a G-test log-likelihood ratio of at
    /// least `threshold`.
    pub(super) fn is_outlier(&self, upstream: FailureCounts, threshold: f64) -> bool {
        let peer_counts = self.get_peer_counts(upstream);
        self.endpoint_counts.failures >= MIN_FAILURE_COUNT
            && self.exceeds_gap(peer_counts)
            && self.endpoint_counts.get_log_likelihood_ratio(peer_counts) >= threshold
    }

    fn get_peer_counts(&self, upstream: FailureCounts) -> FailureCounts {
        upstream - self.upstream_counts_at_start - self.endpoint_counts
    }

    fn exceeds_gap(&self, peer_counts: FailureCounts) -> bool {
        self.endpoint_counts.get_failure_ratio() > peer_counts.get_failure_ratio() + MIN_RATIO_GAP
    }
}
