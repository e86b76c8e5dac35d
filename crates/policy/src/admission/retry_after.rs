//! The delay that a rejected caller is asked to wait, from the severity of the overload.

use std::time::Duration;

use crate::hash::derive_hash;

/// The delay before jitter is within these bounds, in seconds.
const MIN_SECONDS: f64 = 1.0;
const MAX_SECONDS: f64 = 30.0;
/// The ratio of admitted requests is taken over about this many decisions.
const MEMORY: f64 = 512.0;

#[derive(Default)]
pub(super) struct RetryAfter {
    /// The EWMA of the ratio of requests that were rejected.
    rejected_ratio: f64,
    rejection_count: u64,
}

impl RetryAfter {
    #[inline]
    pub(super) fn record_admission(&mut self) {
        // The constant keeps the ratio out of the subnormal range, where arithmetic is slow.
        self.rejected_ratio += (f64::EPSILON - self.rejected_ratio) / MEMORY;
    }

    /// Returns one second, or one hold time if that is longer, for each multiple of the capacity
    /// that is offered. Jitter adds up to as much again, so that the retries do not coincide.
    pub(super) fn record_rejection(&mut self, hold_seconds: f64) -> Duration {
        self.rejected_ratio += (1.0 - self.rejected_ratio) / MEMORY;
        self.rejection_count += 1;
        let overload = 1.0 / (1.0 - self.rejected_ratio).max(f64::EPSILON);
        let seconds = (overload * hold_seconds.max(MIN_SECONDS)).min(MAX_SECONDS);
        let jitter = derive_hash(self.rejection_count, 0) as f64 / u64::MAX as f64;
        Duration::from_secs((seconds * (1.0 + jitter)).round() as u64)
    }
}
