//! Decides which tick of a schedule runs.
//!
//! Only the latest tick can run, and only within [`GRACE_PERIOD`] of its scheduled time. Missed
//! ticks are skipped, because a backlog would reach an upstream just as it recovers.

use std::time::Duration;

use crate::Time;

/// How late a tick may start. It covers a restart or a Redis failover.
pub const GRACE_PERIOD: Duration = Duration::from_mins(1);

/// The latest tick of a schedule, and the one after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tick {
    /// The time of the latest tick.
    pub scheduled_at: Time,
    /// The time of the following tick.
    pub next_at: Time,
}

impl Tick {
    /// The latest tick of a fixed `interval`. Ticks are aligned to the Unix epoch, so that gateways
    /// agree on them without coordination.
    pub fn from_interval(now: Time, interval: Duration) -> Self {
        let interval_nanos = u64::try_from(interval.as_nanos()).unwrap_or(u64::MAX).max(1);
        let scheduled_at = Time::from_nanos(now.as_nanos() - now.as_nanos() % interval_nanos);
        Self { scheduled_at, next_at: scheduled_at + interval }
    }

    /// Whether `now` is within the grace period and before the next tick.
    pub fn may_start(self, now: Time) -> bool {
        now < self.next_at.min(self.scheduled_at + GRACE_PERIOD)
    }
}
