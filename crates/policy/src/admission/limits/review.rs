//! The periodic evaluation of a class's evidence, and of its group's window.

use std::time::Duration;

use super::{Congestion, Limits, MAX_STANDBY_LATENCY};
use crate::Time;
use crate::admission::class_state::to_duration;
use crate::admission::group::TIME_SCALE_FACTOR;
use crate::admission::isolation::{Isolation, Throttle};
use crate::admission::latency_history::LATE_RUN_LENGTH;

/// A slow class can delay others by at most this ratio of its own hold time. A longer delay needs
/// a queue, which would make that class late as well.
const MAX_CAUSED_DELAY_RATIO: f64 = 0.7;
/// A slow class is a suspect for a second, plus this many of its hold times. If the late classes
/// have not recovered by then, it was not the cause.
const SUSPECT_HOLD_TIMES: f64 = 3.0;

impl Limits {
    /// Evaluates the evidence about a class, if its review is due.
    #[inline]
    pub(in crate::admission) fn review_if_due(&mut self, now: Time, index: usize) {
        if now >= self.get_class(index).review_at {
            self.review_class(now, index);
        }
    }

    fn review_class(&mut self, now: Time, index: usize) {
        self.update_count(index, |class| class.begin_review(now));
        let class = &mut self.table.classes[index];
        if class.has_backpressure {
            self.backpressure.review(now, class.hold_seconds);
            if self.backpressure.is_expired(now) {
                class.has_backpressure = false;
                self.backpressure.in_flight -= class.in_flight.get();
            }
        }
        if matches!(class.isolation, Some(Isolation::Subordinate(_))) {
            return self.review_subordinate(now, index);
        }
        if let Some(isolation) = &mut class.isolation {
            let Isolation::Throttled(throttle) = isolation else { return };
            let hold_time = to_duration(class.hold_seconds);
            if !throttle.review(now, class.in_flight.get(), hold_time, self.on_time_started_at) {
                class.isolation = None;
            }
        }
        if self.is_hanging_alone(now, index) {
            let class = self.get_class_mut(index);
            class.isolation = Some(Isolation::start_hanging(now, class.in_flight.get()));
            return self.leave_group(now, index);
        }
        let class = &mut self.table.classes[index];
        let stall_started_at = class.history.find_stall(now, class.last_success_at);
        class.is_stalled |= stall_started_at.is_some_and(|at| self.on_time_started_at > at);
        self.review_recovery(now, index);
        if self.get_class(index).group_id.is_none() {
            self.review_ungrouped_class(now, index);
        }
        if let Some(group_id) = self.get_class(index).group_id {
            self.review_group(now, group_id);
        }
    }

    fn review_ungrouped_class(&mut self, now: Time, index: usize) {
        let class = self.get_class(index);
        let history = &class.history;
        let run_length = history.measure_late_run(now);
        let is_late = if history.is_established {
            run_length >= LATE_RUN_LENGTH
        } else {
            // A class that began during a surge has never seen the upstream without a queue.
            history.has_baseline()
                && class.waiter_count > 0
                && self.groups.values().any(|group| {
                    group.is_draining_surge() && group.covers_latency(history.get_typical_latency())
                })
        };
        if is_late || self.get_class_mut(index).review_uncongested(now) {
            self.join_group(now, index);
            self.group_late_classes(now);
        } else {
            self.pool_late_run(now, run_length);
        }
    }

    /// Whether a later request has overtaken the class's hanging ones: one that was on time, or any
    /// in its group. A long queue also delays a class's responses, but keeps their order.
    fn is_hanging_alone(&self, now: Time, index: usize) -> bool {
        let class = self.get_class(index);
        let group_latency = self.get_group(class).map_or(0.0, |group| group.late_latency);
        let recent_latency = class.latest_latency.max(group_latency);
        let hang_started_at = class.history.find_hang(now, class.last_success_at, recent_latency);
        let group_success_at = self.get_group(class).map(|group| group.success_started_at);
        let overtaken_until = self.on_time_started_at.max(group_success_at.unwrap_or_default());
        hang_started_at.is_some_and(|started_at| overtaken_until > started_at)
    }

    fn review_group(&mut self, now: Time, group_id: usize) {
        if !self.groups.get(&group_id).is_some_and(|group| now >= group.review_at) {
            return;
        }
        let throttle_delay = self.throttle_slower_classes(now, group_id);
        let Some(group) = self.groups.get_mut(&group_id) else { return };
        let departures = group.review(now, &mut self.table.classes, throttle_delay);
        let is_saturated = group.get_congestion() != Congestion::Unproven;
        match departures.resolution {
            Some(resolution) => self.dissolve_group(now, group_id, resolution),
            None => self.apply_departures(now, departures, is_saturated),
        }
    }

    /// If a group is late without a surge of its own, throttles the much slower classes that are
    /// far above their baseline concurrency. Returns the longest hold time among those.
    fn throttle_slower_classes(&mut self, now: Time, group_id: usize) -> Option<Duration> {
        let group = self.groups.get(&group_id).filter(|group| group.may_be_delayed_by_others())?;
        let min_hold_seconds = TIME_SCALE_FACTOR * group.get_ungrouped_latency(&self.table.classes);
        let group_age = (now - group.stable_at).as_secs_f64();
        let mut longest_hold_time = None;
        for class in &mut self.table.classes {
            let in_flight = class.in_flight.get();
            let is_suspect = class.group_id != Some(group_id)
                && class.history.is_established
                && (min_hold_seconds..MAX_STANDBY_LATENCY).contains(&class.hold_seconds)
                && group.late_latency <= MAX_CAUSED_DELAY_RATIO * class.hold_seconds
                && class.has_excess_concurrency()
                && group_age <= 1.0 + SUSPECT_HOLD_TIMES * class.hold_seconds;
            if !is_suspect {
                continue;
            }
            let new_throttle = Isolation::Throttled(Throttle::new(now, in_flight));
            if let Isolation::Throttled(throttle) = class.isolation.get_or_insert(new_throttle) {
                let hold_time = to_duration(class.hold_seconds);
                throttle.decrease(now, in_flight, hold_time);
                longest_hold_time = longest_hold_time.max(Some(hold_time));
            }
        }
        longest_hold_time
    }
}
