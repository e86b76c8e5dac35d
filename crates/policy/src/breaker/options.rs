//! The options of a circuit breaker.

use std::time::Duration;

/// When a circuit opens, and how it recovers.
#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    /// The failure ratio, from 0 to 1, above which a circuit opens even though some of its requests
    /// succeed. With `None`, it opens only when they have stopped succeeding.
    pub failure_ratio: Option<f64>,
    /// The minimum number of requests in `window` before the failure ratio is evaluated.
    pub min_requests: u32,
    /// The length of the sliding window.
    pub window: Duration,
    /// The number of consecutive failures, over 10 s or more, that opens a circuit with too little
    /// traffic for `min_requests`.
    pub streak: Option<u32>,
    /// The latency above which a request counts as a failure.
    pub slow_threshold: Option<Duration>,
    /// The maximum backoff, which bounds the time for which a recovered upstream is rejected.
    pub max_open: Duration,
    /// The increasing ratios of requests, from 0 to 1, that the recovery steps admit. The first
    /// step admits one request at a time.
    pub steps: Vec<f64>,
    /// The time after which a recovery step is evaluated with an incomplete sample.
    pub max_step: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            failure_ratio: None,
            min_requests: 200,
            window: Duration::from_secs(60),
            streak: Some(10),
            slow_threshold: None,
            max_open: Duration::from_secs(2),
            steps: vec![0.01, 0.1, 0.5, 1.0],
            max_step: Duration::from_secs(2),
        }
    }
}
