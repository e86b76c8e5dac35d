//! The admission controller: issues and releases permits.

mod activity;
mod dispatch;
mod exceptions;
mod gating;

use std::time::Duration;

use super::backlog::{Backlog, Entry, FIXED_TIMEOUT, QueueKey, SATURATED_TIMEOUT, Ticket};
use super::callers::{Callers, Placement};
use super::limits::{Congestion, Entitlement, Limits};
use super::permit::Permit;
use super::retry_after::RetryAfter;
use super::shedding_events::{SheddingEpisode, SheddingEvent};
use super::stream_timing::StreamTiming;
use super::{
    Caller, Concurrency, Options, Priority, Rejection, Request, ShedReason, Snapshot, Status,
};
use crate::utilization::AdmissionCounts;
use crate::{Outcome, Time};

/// The mean latency is taken over about this many responses.
const LATENCY_MEMORY: u64 = 32;
/// Timeouts are checked at this interval.
const SWEEP_INTERVAL: Duration = Duration::from_millis(2);
/// A waiter under a standby limit asks for a review at least this often.
const STANDBY_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The result of [`Controller::acquire`].
#[derive(Debug)]
#[must_use]
pub enum Decision {
    /// The request may proceed.
    Admitted(Permit),
    /// [`Controller::poll_waiter`] returns the waiter later, unless it is cancelled first.
    Queued(Ticket),
    /// The request is rejected without waiting.
    Shed(Rejection),
}

/// Admits requests to one upstream. `W` is the caller's handle of a request that waits.
///
/// The caller drains [`Self::poll_waiter`] after every other call that changes the controller, and
/// at [`Self::get_poll_time`] while a request waits.
pub struct Controller<W> {
    options: Options,
    limits: Limits,
    callers: Callers,
    backlog: Backlog<W>,
    /// The queues that may have a waiter to shed.
    unchecked_queues: Vec<QueueKey>,
    /// These two spare a scan of all queues for each request that is shed.
    may_have_free_permit: bool,
    next_sweep_at: Time,
    retry_after: RetryAfter,
    permit_count: u32,
    /// The permits of a fixed limit that another process holds.
    external_permit_count: u32,
    /// The EWMA over successes, in nanoseconds. Zero before the first.
    mean_latency: u64,
    episode: Option<SheddingEpisode>,
    totals: AdmissionCounts,
}

/// The hold time that costs a caller 1, in each contended class.
struct CostUnits<'a> {
    limits: &'a Limits,
    fixed_unit: Option<Duration>,
}

impl CostUnits<'_> {
    /// A shorter hold time is mostly scheduling noise, and counts as this.
    const MIN: Duration = Duration::from_millis(3);

    fn get(&self, now: Time, class_index: usize) -> Option<Duration> {
        let unit = self.fixed_unit.or_else(|| self.limits.get_cost_unit(now, class_index))?;
        (!unit.is_zero()).then(|| unit.max(Self::MIN))
    }
}

impl<W> Controller<W> {
    /// Creates a controller with no requests in flight and no latency samples.
    pub fn new(options: Options) -> Self {
        Self {
            options,
            limits: Limits::default(),
            callers: Callers::default(),
            backlog: Backlog::default(),
            unchecked_queues: Vec::new(),
            may_have_free_permit: false,
            next_sweep_at: Time::default(),
            retry_after: RetryAfter::default(),
            permit_count: 0,
            external_permit_count: 0,
            mean_latency: 0,
            episode: None,
            totals: AdmissionCounts::default(),
        }
    }

    /// Keeps the permits, the waiters and what was learned.
    pub fn reconfigure(&mut self, options: Options) {
        self.options = options;
        self.may_have_free_permit = true;
    }

    /// Exports what was learned.
    pub fn capture_snapshot(&self) -> Snapshot {
        Snapshot::capture(&self.limits)
    }

    /// Imports what another controller of the same upstream has learned.
    pub fn restore_snapshot(&mut self, now: Time, snapshot: &Snapshot) {
        snapshot.restore(now, &mut self.limits);
    }

    /// The permits of a fixed limit that are held or awaited here, or are held externally.
    pub fn count_claimed_permits(&self) -> u32 {
        if self.is_adaptive() {
            return 0;
        }
        (self.permit_count + self.get_waiter_count() as u32)
            .saturating_add(self.external_permit_count)
    }

    /// Counts another controller's [`Self::count_claimed_permits`] against a fixed limit.
    pub fn set_external_permit_count(&mut self, count: u32) {
        self.external_permit_count = count;
        self.may_have_free_permit = true;
    }

    /// Admits, queues or sheds a request. `create_waiter` is called only if it is queued.
    #[inline]
    pub fn acquire(
        &mut self,
        now: Time,
        request: Request,
        create_waiter: impl FnOnce() -> W,
    ) -> Decision {
        let class_index = self.select_class(now, &request);
        match self.try_admit(now, class_index, request.caller) {
            Some(permit) => Decision::Admitted(permit),
            None => self.enqueue(now, class_index, request, create_waiter),
        }
    }

    /// Admits a request if it need not wait. Otherwise the request does not count as offered.
    #[inline]
    pub fn try_acquire(&mut self, now: Time, request: Request) -> Option<Permit> {
        let class_index = self.select_class(now, &request);
        self.try_admit(now, class_index, request.caller)
    }

    /// Records the latency of a stream, when [`Permit::record_chunk`] asks for it.
    pub fn sample_stream(&mut self, now: Time, permit: &mut Permit) {
        self.get_activity(permit.class_index).streamed += 1.0;
        self.limits.sample_stream(now, permit);
        self.review_class(now, permit.class_index);
    }

    /// Stops counting a request against adaptive limits, because it uses none of the upstream's
    /// capacity: it waits for its client, or is an idle stream. A fixed limit still counts it.
    pub fn pause(&mut self, now: Time, permit: &mut Permit) {
        if permit.started_at.is_some() {
            let class = self.limits.get_class_mut(permit.class_index);
            class.activity.streamed += 1.0;
            class.paused_count += 1;
        }
        self.stop_metering(now, permit);
        self.limits.finish_request(now, permit, Outcome::Ignored);
        self.may_have_free_permit = true;
    }

    /// Counts a paused request again, whatever the limits are. Its latency is measured from `now`.
    pub fn resume(&mut self, now: Time, permit: &mut Permit) {
        if permit.started_at.is_none() {
            // The pause was for an upload or a retry, and not for a stream.
            let class = self.limits.get_class_mut(permit.class_index);
            class.activity.streamed -= 1.0;
            class.paused_count -= 1;
            self.limits.start_request(now, permit);
        }
    }

    /// Releases a permit, at the end of the response.
    #[inline]
    pub fn release(&mut self, now: Time, mut permit: Permit, outcome: Outcome) {
        self.record_release(now, &permit, outcome);
        if outcome == Outcome::Success && permit.backpressure.is_none() {
            self.totals.succeeded += 1;
            if let Some(started_at) = permit.started_at {
                let latency = now.as_nanos().saturating_sub(started_at.as_nanos());
                let mean = if self.mean_latency == 0 { latency } else { self.mean_latency };
                self.mean_latency = mean - mean / LATENCY_MEMORY + latency / LATENCY_MEMORY;
            }
        }
        let outcome = match outcome {
            Outcome::Abandoned => self.attribute_cancellation(now, &permit),
            _ => outcome,
        };
        self.stop_metering(now, &mut permit);
        self.limits.finish_request(now, &mut permit, outcome);
        self.limits.get_class_mut(permit.class_index).permit_count -= 1;
        self.permit_count -= 1;
        self.may_have_free_permit = true;
        self.review_class(now, permit.class_index);
    }

    /// Removes a waiter from its queue. Does nothing if it has been admitted or shed.
    pub fn cancel(&mut self, now: Time, ticket: Ticket) {
        if let Some(entry) = self.backlog.cancel(now, &ticket) {
            self.limits.get_class_mut(ticket.key.class_index).waiter_count -= 1;
            self.get_activity(ticket.key.class_index).rejected += 1.0;
            self.callers.record_removal(entry.caller);
        }
    }

    /// Returns a waiter that is now admitted or shed.
    #[inline]
    pub fn poll_waiter(&mut self, now: Time) -> Option<(W, Result<Permit, Rejection>)> {
        if self.get_waiter_count() == 0 { None } else { self.dispatch(now) }
    }

    /// When a waiter must call [`Self::poll_waiter`] again. It is always after `now`.
    pub fn get_poll_time(&self, now: Time, ticket: &Ticket) -> Time {
        let Some((key, queue, enqueued_at)) = self.backlog.find_waiter(ticket) else {
            return now + FIXED_TIMEOUT;
        };
        let timeout = queue.get_timeout(now, &self.get_queue_limits(&key));
        let is_unproven = self.is_adaptive()
            && self.limits.get_congestion(key.class_index) == Congestion::Unproven;
        let is_new = now - enqueued_at < FIXED_TIMEOUT;
        let interval = if is_unproven && is_new { STANDBY_POLL_INTERVAL } else { FIXED_TIMEOUT };
        (enqueued_at + timeout).clamp(now + SWEEP_INTERVAL, now + interval)
    }

    /// Returns the number of requests that wait for a permit.
    #[inline]
    pub fn get_waiter_count(&self) -> usize {
        self.backlog.get_waiter_count()
    }

    /// Returns the current limit, load and latency estimates.
    pub fn get_status(&self, now: Time) -> Status {
        Status {
            limit: match self.options.concurrency {
                Concurrency::Adaptive => self.limits.get_total_limit(now),
                Concurrency::Fixed(limit) => Some(limit.get()),
            },
            in_flight: self.permit_count,
            queued: self.get_waiter_count() as u32,
            baseline_latency: self.limits.get_baseline_latency(now).filter(|_| self.is_adaptive()),
            latency: (self.mean_latency > 0).then(|| Duration::from_nanos(self.mean_latency)),
        }
    }

    /// Returns the cumulative request counts.
    pub fn get_totals(&self) -> AdmissionCounts {
        self.totals
    }

    /// Reviews the classes that have no traffic, and reports that shedding has started or ended,
    /// once for each transition.
    pub fn tick(&mut self, now: Time) -> Option<SheddingEvent> {
        for class_index in 0..self.limits.table.classes.len() {
            self.review_class(now, class_index);
        }
        self.backlog.remove_idle_queues(now);
        let event = self.episode.as_mut()?.take_event(now)?;
        if matches!(event, SheddingEvent::Ended { .. }) {
            self.episode = None;
        }
        Some(event)
    }

    /// Returns the outcome for the limits. A client that gave up after a long wait in the queue
    /// is evidence about the queue's order, and not about the upstream.
    fn attribute_cancellation(&mut self, now: Time, permit: &Permit) -> Outcome {
        let Some(((standing, wait), started_at)) = permit.wait.zip(permit.started_at) else {
            return Outcome::Abandoned;
        };
        let hold_time = now - started_at;
        if wait > hold_time {
            self.backlog.record_late_admission(now, standing);
        }
        if wait > hold_time / 2 { Outcome::Ignored } else { Outcome::Abandoned }
    }

    fn is_adaptive(&self) -> bool {
        self.options.concurrency == Concurrency::Adaptive
    }

    #[inline]
    fn review_class(&mut self, now: Time, class_index: usize) {
        if self.is_adaptive() {
            self.limits.review_if_due(now, class_index);
        }
    }

    fn record_saturation(&mut self, now: Time, class_index: usize) {
        if self.is_adaptive() {
            self.limits.record_saturation(now, class_index);
        }
    }

    /// The requests of an expensive caller have a class of their own, so that they neither distort
    /// the latency of the others nor fill their workers.
    #[inline]
    fn select_class(&mut self, now: Time, request: &Request) -> usize {
        let index = self.limits.table.find_or_insert(now, request.class);
        if self.callers.is_expensive(now, request.caller) && self.is_adaptive() {
            return self.limits.find_subordinate_class(now, index);
        }
        index
    }

    #[inline]
    fn stop_metering(&mut self, now: Time, permit: &mut Permit) {
        let Some(id) = permit.meter_id.take() else { return };
        let is_contended = self.backlog.get_waiter_count() > 0;
        let units = CostUnits { limits: &self.limits, fixed_unit: self.get_fixed_cost_unit() };
        self.callers.stop_metering(now, id, |index| is_contended.then(|| units.get(now, index))?);
    }

    /// Under a fixed limit all classes share the permits, so their cost has one unit.
    #[inline]
    fn get_fixed_cost_unit(&self) -> Option<Duration> {
        (!self.is_adaptive()).then(|| Duration::from_nanos(self.mean_latency))
    }

    #[inline]
    fn has_free_permit(&self, now: Time, class_index: usize) -> bool {
        match self.options.concurrency {
            Concurrency::Fixed(limit) => {
                self.permit_count < limit.get().saturating_sub(self.external_permit_count)
            }
            Concurrency::Adaptive => {
                self.limits.can_admit(now, class_index, Entitlement::default())
            }
        }
    }

    #[inline]
    fn try_admit(&mut self, now: Time, class_index: usize, caller: Caller) -> Option<Permit> {
        self.review_class(now, class_index);
        let class = self.limits.get_class(class_index);
        if class.waiter_count > 0
            || now < class.gated_until
            || !self.has_free_permit(now, class_index)
        {
            return None;
        }
        self.record_arrival(class_index);
        self.limits.get_class_mut(class_index).last_unqueued_at = now;
        self.callers.record_immediate_admission(now, caller);
        Some(self.issue_permit(now, class_index, caller))
    }

    #[inline]
    fn record_arrival(&mut self, class_index: usize) {
        self.totals.offered += 1;
        let class = self.limits.get_class_mut(class_index);
        class.arrivals.count += 1.0;
        class.activity.arrived += 1.0;
    }

    /// Takes a request that found no permit.
    fn enqueue(
        &mut self,
        now: Time,
        class_index: usize,
        request: Request,
        create_waiter: impl FnOnce() -> W,
    ) -> Decision {
        let Request { priority, caller, .. } = request;
        self.record_arrival(class_index);
        self.record_saturation(now, class_index);
        self.limits.record_blocked_request(now, class_index);
        if let Some(permit) = self.try_admit_beyond_limit(now, class_index, caller) {
            return Decision::Admitted(permit);
        }
        let Placement { flow, rank, fallback_rank } =
            self.callers.place_request(now, caller, priority);
        let key = self.backlog.resolve_key(QueueKey { class_index, priority, flow });
        if self.options.observe {
            return Decision::Admitted(self.admit_observed(now, &key, caller));
        }
        let precedence =
            self.backlog.compute_precedence(now, rank, self.limits.get_hold_seconds(class_index));
        let create_entry = |id, dequeue_count| Entry {
            id,
            waiter: create_waiter(),
            caller,
            enqueued_at: now,
            dequeue_count,
            rank,
            precedence,
            fallback_rank,
        };
        match self.backlog.push(now, key, &self.get_queue_limits(&key), precedence, create_entry) {
            Ok(ticket) => {
                let class = self.limits.get_class_mut(class_index);
                self.may_have_free_permit |= class.waiter_count == 0;
                class.waiter_count += 1;
                self.callers.record_enqueue(now, caller);
                self.unchecked_queues.push(key);
                Decision::Queued(ticket)
            }
            Err(reason) => {
                self.callers.record_rejection(caller);
                Decision::Shed(self.reject(now, &key, reason))
            }
        }
    }

    /// Admits a request that found no permit. Nothing waits in observe mode, so a backlog that
    /// would outlast its timeout appears as a class that stays over its limit for as long.
    fn admit_observed(&mut self, now: Time, key: &QueueKey, caller: Caller) -> Permit {
        let is_overloaded = self.limits.get_congestion(key.class_index) != Congestion::Unproven
            && now - self.limits.get_class(key.class_index).last_unqueued_at >= SATURATED_TIMEOUT;
        let would_shed =
            !self.is_adaptive() || (is_overloaded && key.priority != Priority::Critical);
        if would_shed {
            self.reject(now, key, ShedReason::QueueFull);
        }
        self.callers.record_immediate_admission(now, caller);
        Permit { would_shed, ..self.issue_permit(now, key.class_index, caller) }
    }

    fn reject(&mut self, now: Time, key: &QueueKey, reason: ShedReason) -> Rejection {
        self.totals.rejected += 1;
        self.get_activity(key.class_index).rejected += 1.0;
        match &mut self.episode {
            Some(episode) => episode.record_rejection(now),
            None => self.episode = Some(SheddingEpisode::new(now, reason, self.get_status(now))),
        }
        let retry_after =
            self.retry_after.record_rejection(self.limits.get_hold_seconds(key.class_index));
        Rejection { reason, standing: key.flow.get_overall_standing(), retry_after }
    }

    #[inline]
    fn issue_permit(&mut self, now: Time, class_index: usize, caller: Caller) -> Permit {
        self.retry_after.record_admission();
        let mut permit = Permit {
            class_index,
            meter_id: Some(self.callers.start_metering(
                now,
                caller,
                class_index,
                self.limits.get_parent_index(class_index),
            )),
            started_at: None,
            sample_id: None,
            timing: StreamTiming::default(),
            position: None,
            backpressure: None,
            wait: None,
            has_bypassed: false,
            would_shed: false,
            is_body_pending: false,
        };
        self.permit_count += 1;
        self.limits.get_class_mut(class_index).permit_count += 1;
        self.limits.start_request(now, &mut permit);
        permit
    }
}
