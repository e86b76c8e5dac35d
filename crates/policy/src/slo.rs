//! SLO classification: which requests a service level objective covers, and which of them are bad.

use crate::Outcome;
use crate::refusal::Refusal;

/// A disconnect after this time counts as a client timeout. An earlier one is an ordinary
/// cancellation, which browsers make routinely.
const CLIENT_TIMEOUT_THRESHOLD_MICROS: u64 = 1_000_000;

/// How a request ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RequestOutcome {
    /// The client received a regular response.
    #[default]
    Served,
    /// The upstream responded with an error status, or its response failed after the head.
    UpstreamError,
    /// A fallback produced the response.
    Degraded,
    /// The client disconnected before the response ended.
    Abandoned,
    /// Seawall rejected the request, or could not complete it.
    Refused(Refusal),
}

/// A request that is bad because of its latency, although its outcome is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LatencyViolation {
    /// A successful response exceeded the latency threshold.
    SlowResponse,
    /// The client disconnected so late that it counts as a timeout.
    ClientTimeout,
}

impl RequestOutcome {
    const NON_REFUSALS: [Self; 4] =
        [Self::Served, Self::UpstreamError, Self::Degraded, Self::Abandoned];

    /// The number of distinct outcomes.
    pub const COUNT: usize = Self::NON_REFUSALS.len() + Refusal::ALL.len();

    /// Iterates over all outcomes, in the order of [`Self::to_index`].
    pub fn iter_all() -> impl Iterator<Item = Self> {
        Self::NON_REFUSALS.into_iter().chain(Refusal::ALL.iter().copied().map(Self::Refused))
    }

    /// The outcome of a request that had a successful head, and whose body ended with `outcome`.
    pub fn from_body_outcome(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Success => Self::Served,
            Outcome::Failure | Outcome::Timeout => Self::UpstreamError,
            Outcome::Abandoned | Outcome::Ignored => Self::Abandoned,
        }
    }

    /// Returns a unique index below [`Self::COUNT`].
    #[inline]
    pub fn to_index(self) -> usize {
        match self {
            Self::Served => 0,
            Self::UpstreamError => 1,
            Self::Degraded => 2,
            Self::Abandoned => 3,
            Self::Refused(refusal) => Self::NON_REFUSALS.len() + refusal as usize,
        }
    }

    /// The name in metrics and logs.
    pub fn label(self) -> &'static str {
        match self {
            Self::Served => "served",
            Self::UpstreamError => "service_error",
            Self::Degraded => "degraded",
            Self::Abandoned => "abandoned",
            Self::Refused(refusal) => refusal.label(),
        }
    }

    /// Classifies the latency of a request with this outcome. `threshold_micros` is the latency
    /// threshold of the SLO, or `u64::MAX` if it has none.
    #[inline]
    pub fn classify_latency(
        self,
        latency_micros: u64,
        threshold_micros: u64,
    ) -> Option<LatencyViolation> {
        match self {
            Self::Served if latency_micros > threshold_micros => {
                Some(LatencyViolation::SlowResponse)
            }
            Self::Abandoned
                if latency_micros > threshold_micros.min(CLIENT_TIMEOUT_THRESHOLD_MICROS) =>
            {
                Some(LatencyViolation::ClientTimeout)
            }
            _ => None,
        }
    }
}

/// The cumulative request counts of a service level indicator (SLI).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SliCounts {
    /// The number of requests that the SLO covers.
    pub total: u64,
    /// The number of those that consume the error budget.
    pub bad: u64,
}

impl SliCounts {
    /// Adds `count` requests with `outcome`. Cancellations and rejections that the caller caused
    /// are excluded. Shed and degraded requests are bad.
    pub fn add_outcomes(&mut self, outcome: RequestOutcome, count: u64) {
        let is_bad = match outcome {
            RequestOutcome::Served => false,
            RequestOutcome::UpstreamError | RequestOutcome::Degraded => true,
            RequestOutcome::Refused(refusal) if refusal.falls_back() => true,
            RequestOutcome::Refused(_) | RequestOutcome::Abandoned => return,
        };
        self.total += count;
        if is_bad {
            self.bad += count;
        }
    }

    /// Marks `count` requests as bad. Their outcomes are added with [`Self::add_outcomes`].
    pub fn add_violations(&mut self, violation: LatencyViolation, count: u64) {
        self.bad += count;
        // `add_outcomes` includes a slow response in the total, but excludes a cancellation.
        if violation == LatencyViolation::ClientTimeout {
            self.total += count;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: SliCounts = SliCounts { total: 1, bad: 0 };
    const BAD: SliCounts = SliCounts { total: 1, bad: 1 };
    const EXCLUDED: SliCounts = SliCounts { total: 0, bad: 0 };

    fn count_request(
        outcome: RequestOutcome,
        latency_micros: u64,
        threshold_micros: u64,
    ) -> SliCounts {
        let mut counts = SliCounts::default();
        counts.add_outcomes(outcome, 1);
        if let Some(violation) = outcome.classify_latency(latency_micros, threshold_micros) {
            counts.add_violations(violation, 1);
        }
        counts
    }

    #[test]
    fn server_side_failures_are_bad_and_caller_errors_are_excluded() {
        for (outcome, expected) in [
            (RequestOutcome::Served, GOOD),
            (RequestOutcome::UpstreamError, BAD),
            (RequestOutcome::Degraded, BAD),
            (RequestOutcome::Refused(Refusal::Overloaded), BAD),
            (RequestOutcome::Refused(Refusal::UpstreamLimited), BAD),
            (RequestOutcome::Refused(Refusal::RateLimited), EXCLUDED),
            (RequestOutcome::Abandoned, EXCLUDED),
        ] {
            assert_eq!(count_request(outcome, 0, u64::MAX), expected, "{outcome:?}");
        }
    }

    #[test]
    fn slow_response_or_late_disconnect_is_bad_exactly_once() {
        for (outcome, latency_micros, threshold_micros, expected) in [
            (RequestOutcome::Served, 500, 500, GOOD),
            (RequestOutcome::Served, 501, 500, BAD),
            (RequestOutcome::UpstreamError, 501, 500, BAD),
            (RequestOutcome::Abandoned, 501, 500, BAD),
            (RequestOutcome::Abandoned, 1_000_000, u64::MAX, EXCLUDED),
            (RequestOutcome::Abandoned, 1_000_001, u64::MAX, BAD),
        ] {
            let counts = count_request(outcome, latency_micros, threshold_micros);
            assert_eq!(counts, expected, "{outcome:?} after {latency_micros} µs");
        }
    }

    #[test]
    fn indexes_are_consecutive() {
        let indexes = RequestOutcome::iter_all().map(RequestOutcome::to_index);
        assert!(indexes.eq(0..RequestOutcome::COUNT));
    }
}
