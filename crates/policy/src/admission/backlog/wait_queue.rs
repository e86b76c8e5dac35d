//! The waiters of one class, priority and flow: adaptive LIFO with a CoDel-style timeout.
//!
//! A burst, many closed-loop clients and an overload all begin as a backlog, but only an overload's
//! keeps growing. So the timeout is long at first. Once it has expired, the queue is *shedding*: it
//! keeps just enough waiters to reuse the permits, and rejects the rest immediately.
//!
//! A queue that is not FIFO serves the highest *precedence* first. That is the arrival time minus a
//! penalty for the caller's rank, so it is LIFO among equals and never prefers a stale request.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::progress::Trend;
use crate::Time;
use crate::admission::{Caller, ShedReason};

/// A backlog of this length is an overload if it has cancellations. Closed-loop clients have none.
const MAX_LENGTH_WITH_CANCELLATIONS: usize = 4096;
/// This many cancellations show that the clients time out before the queue does.
const MIN_CANCELLATION_COUNT: usize = 8;

/// How much waiting is worthwhile in the upstream's current state.
#[derive(Clone, Copy)]
pub(in crate::admission) struct QueueLimits {
    /// The timeout while a backlog may still be a burst.
    pub(in crate::admission) burst_timeout: Duration,
    /// The time in which every permit is released.
    pub(in crate::admission) short_timeout: Duration,
    pub(in crate::admission) shedding_timeout: Duration,
    /// Whether cancellations are no sign of an overload, because they may be those of long polls.
    pub(in crate::admission) ignores_cancellations: bool,
    /// Many cancellations start the shedding once the oldest is this old.
    pub(in crate::admission) cancellation_timeout: Duration,
    /// The maximum number of waiters while shedding.
    pub(in crate::admission) shedding_length: usize,
    /// A growing queue is FIFO until its oldest waiter is this old.
    pub(in crate::admission) fifo_time: Duration,
    /// A younger waiter does not count as starved.
    pub(in crate::admission) min_starvation_time: Duration,
}

pub(in crate::admission) struct Entry<W> {
    /// Rises with each arrival.
    pub(in crate::admission) id: u64,
    pub(in crate::admission) waiter: W,
    pub(in crate::admission) caller: Caller,
    pub(in crate::admission) enqueued_at: Time,
    /// The number of waiters that had had their turn when it arrived.
    pub(in crate::admission) dequeue_count: u64,
    pub(in crate::admission) rank: f64,
    pub(in crate::admission) precedence: Time,
    /// See `Placement::fallback_rank`.
    pub(in crate::admission) fallback_rank: Option<f64>,
}

/// Invariant: `by_precedence` indexes exactly the `entries`.
pub(in crate::admission) struct WaitQueue<W> {
    /// By id.
    entries: BTreeMap<u64, Entry<W>>,
    by_precedence: BTreeSet<(Time, u64)>,
    /// Cancelled requests are demand that was not met. They count in the queue's length and age
    /// until it is empty, or has moved past them.
    cancelled_count: usize,
    oldest_cancelled_at: Option<Time>,
    trend: Trend,
    shedding_until: Time,
}

impl<W> Default for WaitQueue<W> {
    fn default() -> Self {
        Self {
            entries: BTreeMap::new(),
            by_precedence: BTreeSet::new(),
            cancelled_count: 0,
            oldest_cancelled_at: None,
            trend: Trend::default(),
            shedding_until: Time::default(),
        }
    }
}

impl<W> WaitQueue<W> {
    pub(in crate::admission) fn get_waiter_count(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn get_oldest(&self) -> Option<&Entry<W>> {
        self.entries.values().next()
    }

    /// The age of the oldest request that still waits.
    pub(in crate::admission) fn get_oldest_age(&self, now: Time) -> Duration {
        self.get_oldest().map_or(Duration::ZERO, |entry| now - entry.enqueued_at)
    }

    pub(super) fn get_enqueue_time(&self, id: u64) -> Option<Time> {
        Some(self.entries.get(&id)?.enqueued_at)
    }

    pub(in crate::admission) fn get_timeout(&self, now: Time, limits: &QueueLimits) -> Duration {
        if self.is_shedding(now) { limits.shedding_timeout } else { limits.burst_timeout }
    }

    pub(in crate::admission) fn is_shedding(&self, now: Time) -> bool {
        now < self.shedding_until
    }

    /// Whether a request may join. If the queue is full, it must be well ahead of the last waiter,
    /// which it then displaces. `has_capacity` is false if all queues together are full.
    pub(super) fn check_capacity(
        &mut self,
        now: Time,
        limits: &QueueLimits,
        precedence: Time,
        has_capacity: bool,
    ) -> Result<(), ShedReason> {
        let length = self.entries.len() + self.cancelled_count;
        if (!has_capacity && self.entries.len() >= limits.shedding_length)
            || (self.cancelled_count > 0 && length >= MAX_LENGTH_WITH_CANCELLATIONS)
        {
            self.extend_shedding(now, limits);
        }
        if !self.is_shedding(now) || self.entries.len() < limits.shedding_length {
            return Ok(());
        }
        self.extend_shedding(now, limits);
        let is_ahead = |&(lowest, _): &(Time, u64)| precedence - lowest > limits.shedding_timeout;
        if self.by_precedence.first().is_some_and(is_ahead) {
            Ok(())
        } else {
            Err(ShedReason::QueueFull)
        }
    }

    pub(super) fn push(&mut self, entry: Entry<W>) {
        self.trend.record_length(entry.enqueued_at, self.entries.len() + self.cancelled_count + 1);
        self.by_precedence.insert((entry.precedence, entry.id));
        self.entries.insert(entry.id, entry);
    }

    /// Returns the waiter, and whether it was the oldest.
    pub(super) fn cancel(&mut self, now: Time, id: u64) -> Option<(Entry<W>, bool)> {
        let is_oldest = self.get_oldest()?.id == id;
        let entry = self.remove(id)?;
        if is_oldest {
            self.trend.record_loss(now);
        }
        if !self.entries.is_empty() {
            self.cancelled_count += 1;
            let oldest = self.oldest_cancelled_at.get_or_insert(entry.enqueued_at);
            *oldest = entry.enqueued_at.min(*oldest);
        }
        Some((entry, is_oldest))
    }

    /// Removes a waiter whose timeout has expired, or that has been displaced.
    pub(super) fn pop_rejected(
        &mut self,
        now: Time,
        limits: &QueueLimits,
    ) -> Option<(Entry<W>, ShedReason)> {
        if limits.ignores_cancellations {
            self.forget_cancellations();
        }
        let timeout = if self.cancelled_count >= MIN_CANCELLATION_COUNT {
            limits.cancellation_timeout
        } else {
            limits.burst_timeout
        };
        if self
            .oldest_cancelled_at
            .is_some_and(|at| now - at >= self.get_timeout(now, limits).min(timeout))
        {
            self.extend_shedding(now, limits);
        }
        let (&oldest_id, oldest) = self.entries.first_key_value()?;
        let (id, reason) = if now - oldest.enqueued_at >= self.get_timeout(now, limits) {
            (oldest_id, ShedReason::QueueTimeout)
        } else if self.is_shedding(now) && self.entries.len() > limits.shedding_length {
            (self.by_precedence.first()?.1, ShedReason::QueueFull)
        } else {
            return None;
        };
        self.extend_shedding(now, limits);
        Some((self.remove(id)?, reason))
    }

    /// Whether the oldest waiter is served first. While the backlog grows, every response would
    /// then be late. A short queue shows no trend, so it takes `total_trend`.
    pub(super) fn is_fifo(&self, now: Time, limits: &QueueLimits, total_trend: &Trend) -> bool {
        let is_short = self.entries.len() <= limits.shedding_length;
        let oldest_age = self.get_oldest_age(now);
        let trend = if is_short { total_trend } else { &self.trend };
        let is_growing = trend.is_growing(now, oldest_age);
        let period = limits.shedding_timeout.max(oldest_age);
        let is_too_late = trend.has_loss_within(now, period)
            || total_trend.abandoned_at.is_some_and(|at| now - at < period);
        let is_young = oldest_age <= limits.fifo_time;
        !self.is_shedding(now) && !is_too_late && (is_young || !is_growing)
    }

    /// The precedence of the waiter that is served next, if the queue is not FIFO.
    pub(in crate::admission) fn get_top_precedence(&self) -> Time {
        self.by_precedence.last().map_or(Time::default(), |&(precedence, _)| precedence)
    }

    /// The rank of that waiter.
    pub(in crate::admission) fn get_top_rank(&self) -> f64 {
        self.by_precedence
            .last()
            .and_then(|(_, id)| self.entries.get(id))
            .map_or(0.0, |entry| entry.rank)
    }

    pub(super) fn pop_next(&mut self, is_fifo: bool) -> Option<Entry<W>> {
        if !is_fifo {
            return self.remove(self.by_precedence.last()?.1);
        }
        let entry = self.remove(*self.entries.first_key_value()?.0)?;
        if self.oldest_cancelled_at.is_some_and(|at| at <= entry.enqueued_at) {
            self.forget_cancellations();
        }
        Some(entry)
    }

    fn remove(&mut self, id: u64) -> Option<Entry<W>> {
        let entry = self.entries.remove(&id)?;
        self.by_precedence.remove(&(entry.precedence, id));
        if self.entries.is_empty() {
            self.forget_cancellations();
        }
        Some(entry)
    }

    /// Shedding outlasts a waiter that is enqueued now, so it ends only after a period with no
    /// rejection.
    fn extend_shedding(&mut self, now: Time, limits: &QueueLimits) {
        self.shedding_until = now + limits.shedding_timeout.saturating_mul(2);
        self.forget_cancellations();
    }

    fn forget_cancellations(&mut self) {
        self.cancelled_count = 0;
        self.oldest_cancelled_at = None;
    }
}
