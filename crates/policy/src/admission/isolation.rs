//! An automatic bulkhead for a request class that would take the workers of faster classes.
//!
//! Each hanging request may occupy a worker until its cause ends, even if its client disconnects.
//! Once the other classes are late, it is too late to protect them. So a class that hangs while
//! others are on time gets only recovery probes.
//!
//! A class that is merely slow tolerates a queue that is long for a fast class. So its limit follows
//! AIMD on the latency of the faster classes: it rises while they are on time, and falls when they
//! are late.

use std::time::Duration;

use super::limits::Congestion;
use super::subordinate_limit::SubordinateLimit;
use crate::{Outcome, Time};

/// The interval between recovery probes is at most this multiple of the hang's duration so far.
const MAX_PROBE_BACKOFF_FACTOR: f64 = 3.0;
/// The multiple is this divided by the number of requests that hung. Many of them show a pool so
/// large that it can spare workers for more probes.
const PROBE_BACKOFF_REQUEST_COUNT: f64 = 6.0;
const MIN_PROBE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// An increase raises the limit by one part in this many, and by at least 1.
const INCREASE_DIVISOR: u32 = 8;
/// A decrease lowers it by one part in this many.
const DECREASE_DIVISOR: u32 = 4;
/// After a repeated decrease, the limit rises only once per hold time, for this many hold times.
const SLOW_INCREASE_HOLD_TIMES: u32 = 8;
/// The bulkhead is removed when no request has waited for this many hold times.
const CALM_HOLD_TIMES: u32 = 2;

#[derive(Clone, Copy)]
pub(super) enum Isolation {
    Hanging { started_at: Time, next_probe_at: Time, backoff_factor: f64, congestion: Congestion },
    Throttled(Throttle),
    Subordinate(SubordinateLimit),
}

#[derive(Clone, Copy)]
pub(super) struct Throttle {
    limit: u32,
    changed_at: Time,
    decreased_at: Option<Time>,
    decrease_count: u32,
    /// When a request last waited, or a faster class was last late.
    needed_at: Time,
}

impl Throttle {
    pub(super) fn new(now: Time, limit: u32) -> Self {
        Self { limit, changed_at: now, decreased_at: None, decrease_count: 0, needed_at: now }
    }

    /// A decrease takes one `hold_time` to have an effect, so there is at most one in that time.
    pub(super) fn decrease(&mut self, now: Time, in_flight: u32, hold_time: Duration) {
        self.changed_at = now;
        self.needed_at = now;
        if self.decreased_at.is_none_or(|decreased_at| now - decreased_at > hold_time) {
            let limit = self.limit.min(in_flight);
            self.limit = (limit - limit / DECREASE_DIVISOR).max(1);
            self.decreased_at = Some(now);
            self.decrease_count = self.decrease_count.saturating_add(1);
        }
    }

    /// `on_time_started_at` is the admission time of the newest on-time request in any class.
    /// Returns whether the throttle is still needed.
    pub(super) fn review(
        &mut self,
        now: Time,
        in_flight: u32,
        hold_time: Duration,
        on_time_started_at: Time,
    ) -> bool {
        if in_flight >= self.limit {
            self.needed_at = now;
            let is_slow = self.decrease_count > 1
                && self.decreased_at.is_some_and(|decreased_at| {
                    now - decreased_at < hold_time.saturating_mul(SLOW_INCREASE_HOLD_TIMES)
                });
            let min_interval = if is_slow { hold_time } else { Duration::ZERO };
            if on_time_started_at > self.changed_at + min_interval {
                self.limit = self.limit.saturating_add((self.limit / INCREASE_DIVISOR).max(1));
                self.changed_at = now;
            }
        }
        let last_event_at = self.needed_at.min(self.changed_at + hold_time.saturating_mul(2));
        now - last_event_at < hold_time.saturating_mul(CALM_HOLD_TIMES)
    }
}

impl Isolation {
    pub(super) fn start_hanging(now: Time, in_flight: u32) -> Self {
        let backoff_factor = PROBE_BACKOFF_REQUEST_COUNT / f64::from(in_flight);
        Self::Hanging {
            started_at: now,
            next_probe_at: now + MIN_PROBE_INTERVAL,
            backoff_factor: backoff_factor.min(MAX_PROBE_BACKOFF_FACTOR),
            congestion: Congestion::Unproven,
        }
    }

    pub(super) fn can_admit(&self, now: Time, in_flight: u32) -> bool {
        match *self {
            Self::Hanging { next_probe_at, .. } => now >= next_probe_at,
            Self::Throttled(throttle) => in_flight < throttle.limit,
            Self::Subordinate(limit) => in_flight < limit.get(),
        }
    }

    pub(super) fn get_limit(&self) -> u32 {
        match self {
            Self::Hanging { .. } => 1,
            Self::Throttled(throttle) => throttle.limit,
            Self::Subordinate(limit) => limit.get(),
        }
    }

    pub(super) fn get_congestion(&self) -> Congestion {
        match *self {
            Self::Hanging { congestion, .. } => congestion,
            Self::Throttled(throttle) if throttle.decrease_count > 1 => Congestion::Saturated,
            Self::Throttled(_) => Congestion::Unproven,
            Self::Subordinate(_) => Congestion::Saturated,
        }
    }

    pub(super) fn record_admission(&mut self, now: Time) {
        if let Self::Hanging { started_at, next_probe_at, backoff_factor, .. } = self {
            let interval = (now - *started_at).mul_f64(*backoff_factor);
            *next_probe_at = now + interval.clamp(MIN_PROBE_INTERVAL, MAX_PROBE_INTERVAL);
        }
    }

    /// Records a finished request, with `in_flight` others remaining. Returns whether it ends a hang.
    pub(super) fn record_outcome(&mut self, now: Time, outcome: Outcome, in_flight: u32) -> bool {
        let Self::Hanging { congestion, .. } = self else { return false };
        match outcome {
            Outcome::Success | Outcome::Failure => {
                *self = Self::Throttled(Throttle::new(now, in_flight + 2));
                return true;
            }
            Outcome::Timeout => *congestion = Congestion::TimingOut,
            Outcome::Abandoned => *congestion = Congestion::Saturated.max(*congestion),
            Outcome::Ignored => {}
        }
        false
    }
}
