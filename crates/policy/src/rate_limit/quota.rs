//! The definition of a rate limit.

use std::time::Duration;

/// The shared store counts time in microseconds and expiry in milliseconds.
const MIN_PERIOD: Duration = Duration::from_millis(1);

/// Ten years. Twice this, in microseconds since the epoch, is still exact in an `f64`.
const MAX_PERIOD: Duration = Duration::from_hours(10 * 365 * 24);

/// The rate limit algorithm. The discriminants are part of the interface with the Redis script.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// See [`Quota::token_bucket`].
    TokenBucket = 0,
    /// See [`Quota::leaky_bucket`].
    LeakyBucket = 1,
    /// See [`Quota::sliding_window`].
    SlidingWindow = 2,
    /// See [`Quota::fixed_window`].
    FixedWindow = 3,
}

/// The rate limit of one key: `count` tokens per `period`.
///
/// Invariant: `count`, `burst` and `period` are positive. The constructors raise lower values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quota {
    algorithm: Algorithm,
    count: u32,
    period_secs: f64,
    depth: f64,
}

impl Quota {
    /// A token bucket. Admits at most `burst + rate × t` in any interval `t`.
    pub fn token_bucket(count: u32, period: Duration, burst: u32) -> Self {
        Self { depth: burst.max(1).into(), ..Self::new(Algorithm::TokenBucket, count, period) }
    }

    /// A leaky bucket. Spaces requests evenly by delaying them, and rejects those whose delay would
    /// exceed `max_wait`.
    pub fn leaky_bucket(count: u32, period: Duration, max_wait: Duration) -> Self {
        let quota = Self::new(Algorithm::LeakyBucket, count, period);
        Self { depth: max_wait.min(MAX_PERIOD).as_secs_f64() * quota.rate(), ..quota }
    }

    /// A sliding window counter: a fixed window that also counts the overlapping part of the
    /// previous window, assumed to be evenly distributed. Admits at most `count + rate × t`,
    /// rounded up, in an interval `t` shorter than `period`.
    pub fn sliding_window(count: u32, period: Duration) -> Self {
        Self::new(Algorithm::SlidingWindow, count, period)
    }

    /// A fixed window, opened by the key's first request. Admits `count` per window, and therefore
    /// up to twice that around a window boundary.
    pub fn fixed_window(count: u32, period: Duration) -> Self {
        Self::new(Algorithm::FixedWindow, count, period)
    }

    fn new(algorithm: Algorithm, count: u32, period: Duration) -> Self {
        let period_secs = period.clamp(MIN_PERIOD, MAX_PERIOD).as_secs_f64();
        Self { algorithm, count: count.max(1), period_secs, depth: count.max(1).into() }
    }

    /// The algorithm's discriminant, the count, the period in seconds and the bucket depth.
    pub fn to_parts(&self) -> (u8, u32, f64, f64) {
        (self.algorithm as u8, self.count, self.period_secs, self.depth)
    }

    /// The inverse of [`to_parts`](Self::to_parts). `None` if a part is out of range.
    pub fn from_parts(
        (discriminant, count, period_secs, depth): (u8, u32, f64, f64),
    ) -> Option<Self> {
        use Algorithm::{FixedWindow, LeakyBucket, SlidingWindow, TokenBucket};
        let algorithm = *[TokenBucket, LeakyBucket, SlidingWindow, FixedWindow]
            .get(usize::from(discriminant))?;
        let valid_periods = MIN_PERIOD.as_secs_f64()..=MAX_PERIOD.as_secs_f64();
        (count > 0 && valid_periods.contains(&period_secs) && depth >= 0.0).then_some(Self {
            algorithm,
            count,
            period_secs,
            depth,
        })
    }

    /// The algorithm that enforces the quota.
    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// Tokens per second.
    pub fn rate(&self) -> f64 {
        f64::from(self.count) / self.period_secs
    }

    /// The period, in seconds.
    pub fn period_secs(&self) -> f64 {
        self.period_secs
    }

    /// The count and the window for a `RateLimit-Policy` header, whose window is in whole seconds.
    pub fn advertised(&self) -> (u32, u32) {
        let seconds = self.period_secs.floor().max(1.0);
        ((self.rate() * seconds).round() as u32, seconds as u32)
    }

    /// The maximum tokens in use after admitting a request of `cost`. A leaky bucket bounds only
    /// the tokens ahead of a request, so it accepts any cost.
    pub fn capacity(&self, cost: f64) -> f64 {
        if self.is_paced() { self.depth + cost } else { self.depth }
    }

    pub(super) fn is_paced(&self) -> bool {
        self.algorithm == Algorithm::LeakyBucket
    }

    pub(super) fn is_bucket(&self) -> bool {
        matches!(self.algorithm, Algorithm::TokenBucket | Algorithm::LeakyBucket)
    }
}
