//! The limit on expensive callers' requests: as many as leave the other callers on time.
//!
//! One more such request takes a worker at once, so the limit rises at the pace of the others'
//! latency. One fewer frees a worker only when a request ends, so it falls at the pace of their own.

use std::time::Duration;

use crate::Time;

/// A step changes the limit by one part in this many, and by at least 1.
const STEP_DIVISOR: u32 = 8;
/// The limit rises when the others have been on time for this many of their hold times.
const INCREASE_HOLD_TIMES: u32 = 6;
/// It is removed when it has not been needed for this many hold times.
const CALM_HOLD_TIMES: u32 = 2;

/// The state of the subordinate class and of its parent.
pub(super) struct Observation {
    pub(super) in_flight: u32,
    pub(super) has_waiter: bool,
    pub(super) hold_time: Duration,
    pub(super) parent_hold_time: Duration,
    pub(super) is_parent_late: bool,
}

#[derive(Clone, Copy)]
pub(super) struct SubordinateLimit {
    limit: u32,
    changed_at: Time,
    /// Whether the latest change was a decrease.
    has_decreased: bool,
    /// When the parent was last late.
    late_at: Time,
    /// When the parent was last late, or a request waited.
    needed_at: Time,
}

impl SubordinateLimit {
    pub(super) fn new(now: Time, limit: u32) -> Self {
        Self {
            limit: limit.max(1),
            changed_at: now,
            has_decreased: false,
            late_at: now,
            needed_at: now,
        }
    }

    pub(super) fn get(&self) -> u32 {
        self.limit
    }

    /// Returns whether the limit is still needed.
    pub(super) fn review(&mut self, now: Time, observation: &Observation) -> bool {
        let Observation { in_flight, has_waiter, hold_time, parent_hold_time, is_parent_late } =
            *observation;
        if has_waiter || is_parent_late {
            self.needed_at = now;
        }
        let increase_delay =
            parent_hold_time.saturating_mul(INCREASE_HOLD_TIMES).min(hold_time / 2);
        if is_parent_late {
            self.late_at = now;
            let is_due = !self.has_decreased || now - self.changed_at > hold_time / 2;
            if is_due && (2..=self.limit).contains(&in_flight) {
                self.set_limit(now, in_flight - get_step(in_flight));
                self.has_decreased = true;
            }
        } else if has_waiter && now - self.changed_at.max(self.late_at) > increase_delay {
            self.set_limit(now, self.limit.saturating_add(get_step(self.limit)));
            self.has_decreased = false;
        }
        now - self.needed_at < hold_time.saturating_mul(CALM_HOLD_TIMES)
    }

    fn set_limit(&mut self, now: Time, limit: u32) {
        self.limit = limit;
        self.changed_at = now;
    }
}

fn get_step(limit: u32) -> u32 {
    (limit / STEP_DIVISOR).max(1)
}
