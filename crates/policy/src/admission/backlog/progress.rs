//! Tells a burst from an overload by the progress of the whole backlog.
//!
//! A waiter's age alone does not: LIFO order and the callers' standings let later requests overtake
//! it, so it can grow old in a backlog that would be served within a moment.

use std::time::Duration;

use super::timeouts::{BURST_TIMEOUT, SATURATED_TIMEOUT};
use super::wait_queue::{Entry, QueueLimits};
use crate::Time;

/// A backlog whose drain time stays above [`SATURATED_TIMEOUT`] for longer is no burst, even if it
/// does not grow.
const MAX_LONG_BACKLOG_TIME: Duration = Duration::from_secs(5);
/// In a growing backlog, a waiter is starved once it is this many drain times old. If the backlog is
/// an overload after all, at most the inverse of this ratio of the capacity goes to stale requests.
const STARVATION_DRAIN_TIMES: u32 = 8;
/// No waiter is starved for at least this many short timeouts after a request was lost.
const LOSS_MEMORY_TIMEOUTS: u32 = 16;

/// Tells whether a backlog is still growing.
#[derive(Default)]
pub(super) struct Trend {
    /// The maximum length since the backlog was last empty.
    peak_length: usize,
    peaked_at: Time,
    /// When a request was last shed, or cancelled as the oldest. In FIFO order, the next ones would
    /// be served too late.
    lost_at: Option<Time>,
    /// When a client last gave up on a request that had spent most of its time waiting.
    pub(super) abandoned_at: Option<Time>,
}

impl Trend {
    /// Records the length after an arrival.
    pub(super) fn record_length(&mut self, now: Time, length: usize) {
        if length == 1 {
            self.peak_length = 0;
        }
        if length > self.peak_length {
            self.peak_length = length;
            self.peaked_at = now;
        }
    }

    pub(super) fn record_loss(&mut self, now: Time) {
        self.lost_at = Some(now);
    }

    pub(super) fn has_loss_within(&self, now: Time, period: Duration) -> bool {
        self.lost_at.is_some_and(|at| now - at < period)
    }

    /// Whether the latest peak is recent, compared with the age of the oldest waiter.
    pub(super) fn is_growing(&self, now: Time, oldest_age: Duration) -> bool {
        now - self.peaked_at < oldest_age / 2
    }
}

#[derive(Default)]
pub(super) struct Progress {
    pub(super) trend: Trend,
    /// The number of waiters that have had their turn.
    pub(super) dequeue_count: u64,
    /// How long serving all waiters would take, at the rate since the oldest one arrived.
    drain_time: Duration,
    /// Since when the drain time has been above [`SATURATED_TIMEOUT`].
    long_since: Option<Time>,
    pub(super) is_overload: bool,
}

impl Progress {
    pub(super) fn update<W>(&mut self, now: Time, oldest: &Entry<W>, length: usize) {
        let overtaking_count = (self.dequeue_count - oldest.dequeue_count).max(1);
        self.drain_time =
            (now - oldest.enqueued_at).mul_f64(length as f64 / overtaking_count as f64);
        let long_since = self.long_since.unwrap_or(now);
        self.long_since = (self.drain_time > SATURATED_TIMEOUT).then_some(long_since);
        self.is_overload = self.drain_time > BURST_TIMEOUT
            || self.long_since.is_some_and(|since| now - since > MAX_LONG_BACKLOG_TIME);
    }

    /// Whether a waiter of this age is served next, because the upstream can take the whole backlog.
    pub(super) fn is_starved(&self, now: Time, age: Duration, limits: &QueueLimits) -> bool {
        let loss_memory = age.max(limits.short_timeout.saturating_mul(LOSS_MEMORY_TIMEOUTS));
        age > limits.min_starvation_time
            && !self.trend.has_loss_within(now, loss_memory)
            && (!self.trend.is_growing(now, age) || age / STARVATION_DRAIN_TIMES > self.drain_time)
    }
}
