//! A limit just below the concurrency at which the upstream rejects requests itself.
//!
//! Such an upstream is never late, but it rejects at random. With the excess queued in the gateway
//! instead, priorities decide. A rejection is evidence of a capacity only if others occur at the
//! same concurrency, over several round trips and for several callers. The limit then follows
//! AIMD, and is dropped if decreases do not stop the rejections.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Time;

/// The number of rejections that the test for a capacity uses.
const EVIDENCE_COUNT: usize = 12;
/// Rejections are sampled at most this many times in one hold time.
const SAMPLES_PER_HOLD_TIME: f64 = 4.0;
/// The maximum variance of their concurrency over its mean. Independent failures give about 1.
const MAX_DISPERSION: f64 = 0.25;
/// The limit increases after this many hold times with no rejection.
const INCREASE_HOLD_TIMES: f64 = 6.0;
/// The limit is dropped if rejections continue below this ratio of the estimated capacity.
const MIN_CAPACITY_RATIO: f64 = 0.75;
/// After that, no limit is set for this long. It doubles with each repetition, up to the maximum.
const MIN_BACKOFF: Duration = Duration::from_secs(2);
const MAX_BACKOFF: Duration = Duration::from_mins(1);
/// The limit is removed when no request has waited for this many hold times.
const CALM_HOLD_TIMES: f64 = 20.0;
/// Rejections are forgotten after this long.
const EVIDENCE_TTL: Duration = Duration::from_secs(30);

/// A response by which an upstream may report that it is at capacity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backpressure {
    /// Status 503, or a connection that was reset when it was accepted.
    Unavailable,
    /// Status 429 or gRPC's `RESOURCE_EXHAUSTED`, which may also be one caller's quota.
    TooManyRequests {
        /// The hash of the caller key.
        caller_hash: u64,
    },
}

/// A request's position in the order of admission.
#[derive(Clone, Copy, Debug)]
pub(super) struct Position(u64);

#[derive(Clone, Copy)]
struct Rejection {
    at: Time,
    /// The requests that were admitted earlier, and were still in flight.
    concurrency: u32,
    backpressure: Backpressure,
}

#[derive(Clone, Copy)]
struct ActiveLimit {
    limit: u32,
    /// The highest limit that caused no rejection.
    capacity: u32,
    /// The next increase. It doubles while there are no rejections.
    increment: u32,
    changed_at: Time,
    /// Requests from this position on were admitted under the current limit.
    first_position: u64,
}

#[derive(Default)]
pub(super) struct BackpressureLimit {
    /// Over the classes that have received backpressure.
    pub(super) in_flight: u32,
    admitted_count: u64,
    rejections: VecDeque<Rejection>,
    last_rejection_at: Time,
    saturated_at: Time,
    active: Option<ActiveLimit>,
    backoff: Duration,
    disabled_until: Time,
}

impl BackpressureLimit {
    pub(super) fn get(&self) -> Option<u32> {
        self.active.map(|active| active.limit)
    }

    pub(super) fn is_reached(&self) -> bool {
        self.get().is_some_and(|limit| self.in_flight >= limit)
    }

    /// Whether the classes need no longer be tracked.
    pub(super) fn is_expired(&self, now: Time) -> bool {
        self.active.is_none() && now - self.last_rejection_at > EVIDENCE_TTL
    }

    pub(super) fn record_admission(&mut self) -> Position {
        self.admitted_count += 1;
        Position(self.admitted_count)
    }

    pub(super) fn record_saturation(&mut self, now: Time) {
        self.saturated_at = now;
    }

    pub(super) fn set_limit(&mut self, now: Time, limit: u32) {
        self.active = Some(ActiveLimit {
            limit,
            capacity: limit,
            increment: 1,
            changed_at: now,
            first_position: self.admitted_count + 1,
        });
        self.saturated_at = now;
        self.last_rejection_at = now;
        self.rejections.clear();
    }

    /// Records a rejection, once it no longer counts in `in_flight`. `hold_seconds` is zero if its
    /// class has had no recent success.
    pub(super) fn record_rejection(
        &mut self,
        now: Time,
        position: Option<Position>,
        backpressure: Backpressure,
        hold_seconds: f64,
    ) {
        self.last_rejection_at = now;
        let Some(Position(position)) = position.filter(|_| hold_seconds > 0.0) else { return };
        let later_count = u32::try_from(self.admitted_count - position).unwrap_or(u32::MAX);
        let concurrency = self.in_flight.saturating_sub(later_count);
        if let Some(active) = &mut self.active {
            if position >= active.first_position {
                active.limit = (active.limit - 1).min(concurrency.max(active.capacity)).max(1);
                active.increment = 1;
                active.changed_at = now;
                active.first_position = self.admitted_count + 1;
                let floor = MIN_CAPACITY_RATIO * f64::from(active.capacity);
                if f64::from(active.limit) < floor || concurrency == 0 {
                    self.active = None;
                    self.backoff = self.backoff.saturating_mul(2).clamp(MIN_BACKOFF, MAX_BACKOFF);
                    self.disabled_until = now + self.backoff;
                }
            }
            return;
        }
        let is_too_soon = |previous: &Rejection| {
            (now - previous.at).as_secs_f64() < hold_seconds / SAMPLES_PER_HOLD_TIME
        };
        if now < self.disabled_until || self.rejections.back().is_some_and(is_too_soon) {
            return;
        }
        if self.rejections.len() == EVIDENCE_COUNT {
            self.rejections.pop_front();
        }
        self.rejections.push_back(Rejection { at: now, concurrency, backpressure });
        if let Some(capacity) = self.estimate_capacity() {
            self.set_limit(now, capacity);
        }
    }

    /// Increases or removes the limit, if that is due.
    pub(super) fn review(&mut self, now: Time, hold_seconds: f64) {
        let Some(active) = &mut self.active else { return };
        let hold_times = |since: Time| (now - since).as_secs_f64() / hold_seconds.max(0.005);
        if hold_times(self.saturated_at) > CALM_HOLD_TIMES {
            self.active = None;
            return;
        }
        let interval = if active.increment == 1 { INCREASE_HOLD_TIMES } else { 1.0 };
        if hold_times(active.changed_at) > interval && self.saturated_at > active.changed_at {
            active.capacity = active.limit;
            active.limit = active.limit.saturating_add(active.increment);
            active.increment = active.increment.saturating_mul(2).min(active.limit);
            active.changed_at = now;
            self.backoff = Duration::ZERO;
        }
    }

    fn estimate_capacity(&self) -> Option<u32> {
        if self.rejections.len() < EVIDENCE_COUNT || self.is_from_few_callers() {
            return None;
        }
        let concurrencies = || self.rejections.iter().map(|rejection| rejection.concurrency);
        let count = EVIDENCE_COUNT as f64;
        let mean = concurrencies().map(f64::from).sum::<f64>() / count;
        let squared_deviation = |concurrency| (f64::from(concurrency) - mean).powi(2);
        let variance = concurrencies().map(squared_deviation).sum::<f64>() / count;
        concurrencies().max().filter(|_| mean >= 1.0 && variance < MAX_DISPERSION * mean)
    }

    /// Whether a third of the rejections are 429 responses to one caller.
    fn is_from_few_callers(&self) -> bool {
        let count_equal = |backpressure| {
            self.rejections.iter().filter(|other| other.backpressure == backpressure).count()
        };
        self.rejections.iter().any(|rejection| {
            rejection.backpressure != Backpressure::Unavailable
                && 3 * count_equal(rejection.backpressure) >= EVIDENCE_COUNT
        })
    }
}
