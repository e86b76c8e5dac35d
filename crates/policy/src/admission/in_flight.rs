//! Counts the requests that adaptive limits apply to, which excludes stragglers.
//!
//! A straggler is far older than its class's latency. If it counted, a few requests that never end
//! would exhaust a limit.

use std::time::Duration;

use crate::Time;

/// Requests are counted in two generations, so that aging them needs no record of each.
/// A timestamp that is out of order can miscount a generation until it expires.
#[derive(Default)]
pub(super) struct InFlightCount {
    current: Generation,
    previous: Generation,
}

#[derive(Clone, Copy, Default)]
struct Generation {
    count: u32,
    started_at: Time,
}

impl InFlightCount {
    pub(super) fn get(&self) -> u32 {
        self.current.count.saturating_add(self.previous.count)
    }

    /// Stops counting the requests that have outlived a whole generation of `max_age`.
    pub(super) fn expire_stragglers(&mut self, now: Time, max_age: Duration) {
        if now > self.current.started_at + max_age {
            self.previous = self.current;
            self.current = Generation { count: 0, started_at: now };
        }
    }

    /// Returns the timestamp to pass to [`Self::decrement`].
    pub(super) fn increment(&mut self, now: Time) -> Time {
        self.current.count = self.current.count.saturating_add(1);
        now.max(self.current.started_at)
    }

    pub(super) fn decrement(&mut self, counted_at: Time) {
        if counted_at >= self.current.started_at {
            self.current.count = self.current.count.saturating_sub(1);
        } else if counted_at >= self.previous.started_at {
            self.previous.count = self.previous.count.saturating_sub(1);
        }
    }
}
