//! The usage counter of one key, for all four rate limit algorithms.

use std::time::Duration;

use super::{Algorithm, Quota};
use crate::Time;

/// Tolerance for floating-point error, so that a token is available when it is due.
const EPSILON: f64 = 1e-6;

/// The quota state that is reported for an admitted request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuotaStatus {
    /// The remaining tokens.
    pub remaining: u32,
    /// The time until the whole quota is available again.
    pub reset_after: Duration,
    /// How long to delay the request. Zero except in a leaky bucket.
    pub delay: Duration,
}

/// An admission, or the time until the same request would be admitted.
pub type RateDecision = Result<QuotaStatus, Duration>;

/// The usage of one key. It counts consumed tokens and not available ones, so a quota change
/// refills nothing.
///
/// The Redis script duplicates `advance` and `get_used_tokens`. Change them together.
#[derive(Clone, Copy, Debug, Default)]
pub struct UsageCounter {
    /// When a bucket was last drained, or when the current window opened. It never decreases.
    pub reference_time: Time,
    /// The tokens in the bucket, or consumed in the current window.
    pub level: f64,
    /// The tokens consumed in the previous window.
    pub previous: f64,
}

impl UsageCounter {
    /// Acquires `cost` tokens. A rejection charges nothing.
    pub(super) fn try_acquire(&mut self, now: Time, quota: &Quota, cost: f64) -> RateDecision {
        self.advance(now, quota);
        if let Some(wait) = self.get_retry_after(now, quota, cost) {
            return Err(wait);
        }
        let delay =
            if quota.is_paced() { to_duration(self.level / quota.rate()) } else { Duration::ZERO };
        self.level += cost;
        Ok(QuotaStatus { delay, ..self.get_status(now, quota, 0) })
    }

    /// Reverts a charge made at `charged_at`, unless its window has closed.
    pub(super) fn refund(&mut self, charged_at: Time, quota: &Quota, cost: f64) {
        if quota.is_bucket() || self.reference_time <= charged_at {
            self.level = (self.level - cost).max(0.0);
        }
    }

    pub(super) fn is_unused(&self) -> bool {
        self.level.max(self.previous) <= EPSILON
    }

    /// Drains the bucket or rolls the window up to `now`. The methods below require this first.
    pub(super) fn advance(&mut self, now: Time, quota: &Quota) {
        let age = self.get_age_secs(now);
        let period = quota.period_secs();
        if quota.is_bucket() {
            let level = (self.level - age * quota.rate()).max(0.0);
            *self = Self { reference_time: self.reference_time.max(now), level, previous: 0.0 };
        } else if age >= period {
            let is_sliding = quota.algorithm() == Algorithm::SlidingWindow && age < 2.0 * period;
            *self = if is_sliding {
                let since = self.reference_time + Duration::from_secs_f64(period);
                Self { reference_time: since, level: 0.0, previous: self.level }
            } else {
                Self { reference_time: now, ..Self::default() }
            };
        }
    }

    pub(super) fn get_used_tokens(&self, now: Time, quota: &Quota) -> f64 {
        if quota.algorithm() != Algorithm::SlidingWindow {
            return self.level;
        }
        let overlap = 1.0 - self.get_age_secs(now) / quota.period_secs();
        self.level + (self.previous * overlap).floor()
    }

    /// The time until `cost` fits, or `None` if it fits now. A cost that never fits gets one
    /// period.
    pub(super) fn get_retry_after(&self, now: Time, quota: &Quota, cost: f64) -> Option<Duration> {
        let max_used = quota.capacity(cost) - cost;
        let period = quota.period_secs();
        let excess = self.get_used_tokens(now, quota) - max_used;
        if excess <= EPSILON {
            return None;
        }
        // The offset into a window at which fewer than `max_used + 1` tokens of the previous window
        // still count.
        let get_decay_secs =
            |tokens: f64, max_used: f64| period * (1.0 - (max_used.floor() + 1.0) / tokens);
        Some(to_duration(match quota.algorithm() {
            _ if max_used < 0.0 => period,
            Algorithm::TokenBucket | Algorithm::LeakyBucket => excess / quota.rate(),
            Algorithm::FixedWindow => period - self.get_age_secs(now),
            Algorithm::SlidingWindow if self.level <= max_used => {
                get_decay_secs(self.previous, max_used - self.level) - self.get_age_secs(now)
                    + EPSILON
            }
            Algorithm::SlidingWindow => {
                period + get_decay_secs(self.level, max_used).max(0.0) - self.get_age_secs(now)
                    + EPSILON
            }
        }))
    }

    /// `leased_tokens` have been charged, but are still available to this gateway.
    pub(super) fn get_status(&self, now: Time, quota: &Quota, leased_tokens: u32) -> QuotaStatus {
        let used = (self.get_used_tokens(now, quota) - f64::from(leased_tokens)).max(0.0);
        let reset = match quota.algorithm() {
            Algorithm::TokenBucket | Algorithm::LeakyBucket => used / quota.rate(),
            Algorithm::FixedWindow => quota.period_secs() - self.get_age_secs(now),
            Algorithm::SlidingWindow => 2.0 * quota.period_secs() - self.get_age_secs(now),
        };
        let remaining = (quota.capacity(1.0) - used + EPSILON) as u32;
        QuotaStatus { remaining, reset_after: to_duration(reset), delay: Duration::ZERO }
    }

    fn get_age_secs(&self, now: Time) -> f64 {
        now.as_nanos().saturating_sub(self.reference_time.as_nanos()) as f64 / 1e9
    }
}

/// Rounds up, so that no client retries too early.
fn to_duration(secs: f64) -> Duration {
    Duration::from_nanos((secs * 1e9).ceil() as u64)
}
