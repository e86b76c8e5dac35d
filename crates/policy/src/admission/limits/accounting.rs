//! Counts requests against the limits, and records how they ended.

use std::time::Duration;

use super::Limits;
use crate::admission::baseline::{Baseline, Estimate};
use crate::admission::class_state::ClassState;
use crate::admission::permit::Permit;
use crate::admission::samples::SampleState;
use crate::admission::stream_timing::StreamTiming;
use crate::{Outcome, Time};

/// A class has stopped working after this many hold times with no success, and at least a second.
const MAX_IDLE_HOLD_TIMES: f64 = 4.0;

impl Limits {
    /// Counts the request of `permit` against the limits, and starts its latency sample.
    #[inline]
    pub(in crate::admission) fn start_request(&mut self, now: Time, permit: &mut Permit) {
        let started_at =
            self.update_count(permit.class_index, |class| class.in_flight.increment(now));
        let class = &mut self.table.classes[permit.class_index];
        class.record_admission(now);
        permit.started_at = Some(started_at);
        permit.sample_id = class.history.samples.start_sample(started_at, class.in_flight.get());
        permit.timing = StreamTiming::default();
        permit.position = class.has_backpressure.then(|| self.backpressure.record_admission());
        if let Some(isolation) = &mut class.isolation {
            isolation.record_admission(now);
        }
        if let Some(group) = class.group_id.and_then(|id| self.groups.get_mut(&id)) {
            group.record_admission();
        }
    }

    /// Ends the latency sample of a stream that has delivered enough chunks.
    pub(in crate::admission) fn sample_stream(&mut self, now: Time, permit: &mut Permit) {
        let class = self.get_class_mut(permit.class_index);
        class.is_stalled = false;
        if class.history.stream_profile.is_streaming() {
            self.record_success(now, permit);
        }
    }

    /// Stops counting the request of `permit` against the limits, and ends its latency sample.
    #[inline]
    pub(in crate::admission) fn finish_request(
        &mut self,
        now: Time,
        permit: &mut Permit,
        outcome: Outcome,
    ) {
        let Some(started_at) = permit.started_at else { return };
        let index = permit.class_index;
        self.update_count(index, |class| class.in_flight.decrement(started_at));
        let hold_time = now - started_at;
        let class = &mut self.table.classes[index];
        class.is_stalled &= !matches!(outcome, Outcome::Success | Outcome::Failure);
        if std::mem::take(&mut permit.has_bypassed) {
            let latency = hold_time.as_secs_f64() * class.history.stream_profile.get_age_scale();
            class.bypass.record_result(now, hold_time, class.history.is_late(latency));
        }
        let is_rejected = permit.backpressure.is_some();
        if outcome == Outcome::Success && !is_rejected {
            class.record_response(hold_time.as_secs_f64());
            if class.history.stream_profile.record_response(&permit.timing) {
                self.reset_baseline(now, index);
            }
            self.evaluate_overtaking_probe(now, index, started_at);
            self.record_success(now, permit);
        } else if let Some(sample_id) = permit.sample_id.take() {
            let state = match outcome {
                Outcome::Failure => SampleState::Failed,
                Outcome::Timeout => SampleState::TimedOut,
                Outcome::Abandoned => SampleState::Abandoned,
                Outcome::Success | Outcome::Ignored => SampleState::Ignored,
            };
            let latency = hold_time.as_secs_f64() * class.history.stream_profile.get_age_scale();
            class.history.samples.finish_sample(sample_id, state, latency);
        }
        if outcome == Outcome::Abandoned {
            self.get_class_mut(index).record_cancellation(hold_time.as_secs_f64());
        }
        if matches!(outcome, Outcome::Abandoned | Outcome::Timeout) {
            self.record_loss(index, hold_time);
            self.detect_collapse(now, index, started_at);
        }
        permit.started_at = None;
        if is_rejected {
            self.record_rejection(now, permit, hold_time);
        }
        if self.get_class(index).isolation.is_some() {
            self.update_isolation(now, index, outcome, hold_time);
        }
    }

    #[inline]
    fn record_success(&mut self, now: Time, permit: &mut Permit) {
        let Some(started_at) = permit.started_at else { return };
        let class = &mut self.table.classes[permit.class_index];
        class.last_success_at = now;
        self.collapse.record_success(now, class.history.get_typical_latency());
        let mut group = class.group_id.and_then(|id| self.groups.get_mut(&id));
        if let Some(group) = &mut group {
            group.limit.record_success();
            group.success_started_at = group.success_started_at.max(started_at);
            group.record_completion(class);
        }
        let Some(sample_id) = permit.sample_id.take() else { return };
        let history = &mut class.history;
        let Some(latency) = history.stream_profile.compute_latency(started_at, now, &permit.timing)
        else {
            return history.samples.finish_sample(sample_id, SampleState::Ignored, 0.0);
        };
        history.samples.finish_sample(sample_id, SampleState::Succeeded, latency);
        class.latest_latency = latency;
        if history.is_on_time(latency) {
            self.on_time_started_at = self.on_time_started_at.max(started_at);
        } else if let Some(group) = group.filter(|_| history.is_late(latency)) {
            group.late_success_at = now;
            group.late_latency = latency;
        }
    }

    fn record_loss(&mut self, index: usize, hold_time: Duration) {
        let class = &self.table.classes[index];
        let latency = hold_time.as_secs_f64() * class.history.stream_profile.get_age_scale();
        if let Some(group) = class.group_id.and_then(|id| self.groups.get_mut(&id))
            && class.history.is_late(latency)
        {
            group.withdraw_permit();
        }
    }

    fn record_rejection(&mut self, now: Time, permit: &Permit, hold_time: Duration) {
        let class = &mut self.table.classes[permit.class_index];
        let Some(backpressure) = permit.backpressure else { return };
        if class.history.is_late(hold_time.as_secs_f64()) {
            return;
        }
        if !std::mem::replace(&mut class.has_backpressure, true) {
            self.backpressure.in_flight += class.in_flight.get();
        }
        let idle_seconds = (now - class.last_success_at).as_secs_f64();
        let is_working = idle_seconds < (MAX_IDLE_HOLD_TIMES * class.hold_seconds).max(1.0);
        let hold_seconds = if is_working { class.hold_seconds } else { 0.0 };
        self.backpressure.record_rejection(now, permit.position, backpressure, hold_seconds);
    }

    fn update_isolation(&mut self, now: Time, index: usize, outcome: Outcome, hold_time: Duration) {
        let class = &mut self.table.classes[index];
        let Some(isolation) = &mut class.isolation else { return };
        if !isolation.record_outcome(now, outcome, class.in_flight.get()) {
            return;
        }
        class.hold_seconds = hold_time.as_secs_f64();
        let latency = class.hold_seconds * class.history.stream_profile.get_age_scale();
        if outcome == Outcome::Success
            && class.history.is_late(latency)
            && let Some(baseline) = class.history.get_baseline()
        {
            let estimate = Estimate { log_latency: latency.ln(), sample_count: 1.0 };
            class.history.set_baseline(Some(Baseline { estimate, ..baseline }));
            // The throttle now protects the other classes. It grows at their pace, and not at this one's.
            class.standby.allow_baseline_rate(class.hold_seconds);
        }
        class.history.discard_evidence();
        class.open_window(now);
    }

    #[cold]
    pub(super) fn reset_baseline(&mut self, now: Time, index: usize) {
        self.leave_group(now, index);
        let class = self.get_class_mut(index);
        class.history.set_baseline(None);
        class.history.is_established = false;
        class.open_window(now);
    }

    /// Applies `update` to a class, and the change of its count to the sums that include it.
    #[inline]
    pub(super) fn update_count<T>(
        &mut self,
        index: usize,
        update: impl FnOnce(&mut ClassState) -> T,
    ) -> T {
        let class = &mut self.table.classes[index];
        let previous_count = class.in_flight.get();
        let output = update(class);
        let adjust = |sum: &mut u32| *sum = *sum - previous_count + class.in_flight.get();
        if class.has_backpressure {
            adjust(&mut self.backpressure.in_flight);
        }
        if let Some(group) = class.group_id.and_then(|id| self.groups.get_mut(&id)) {
            adjust(&mut group.in_flight);
        }
        output
    }
}
