//! Moves request classes into, between and out of congestion groups.

use std::time::Duration;

use super::{Congestion, Limits};
use crate::Time;
use crate::admission::adaptive_limit::{MAX_GROWTH, Resolution};
use crate::admission::baseline::{Baseline, Estimate};
use crate::admission::group::{CongestionGroup, Departures, get_weight};
use crate::admission::isolation::Isolation;
use crate::admission::latency_history::LATE_RUN_LENGTH;
use crate::admission::standby::MIN_STANDBY_LIMIT;

/// A shorter run of late requests is not pooled with those of other classes.
const MIN_POOLED_RUN_LENGTH: f64 = 2.0;
/// A short run causes a scan of all classes at most once in this interval.
const SCAN_INTERVAL: Duration = Duration::from_millis(5);
/// The lowest limit of a group that has not shown a queue yet.
const MIN_UNPROVEN_LIMIT: u32 = 5;
/// A backlogged class with this many requests in flight may be on time only because of its group's
/// limit. It gets a limit of its own, and is not released.
const MIN_BUSY_CONCURRENCY: u32 = 4;

impl Limits {
    /// Looks for other late classes, if `run_length` is long enough to pool with theirs.
    pub(super) fn pool_late_run(&mut self, now: Time, run_length: f64) {
        if run_length >= MIN_POOLED_RUN_LENGTH && now >= self.next_scan_at {
            self.group_late_classes(now);
        }
    }

    /// Pools the evidence of classes that have too few requests for a whole run. They join a group
    /// if their runs add up to one, or if a group already shows a long queue.
    pub(super) fn group_late_classes(&mut self, now: Time) {
        self.next_scan_at = now + SCAN_INTERVAL;
        let mut late_classes = Vec::new();
        let mut total_length = 0.0;
        for (index, class) in self.table.classes.iter().enumerate() {
            let is_hanging = matches!(
                class.isolation,
                Some(Isolation::Hanging { .. } | Isolation::Subordinate(_))
            );
            if class.group_id.is_some() || is_hanging {
                continue;
            }
            let run_length = class.history.measure_late_run(now);
            if run_length >= MIN_POOLED_RUN_LENGTH {
                late_classes.push(index);
                total_length += run_length.min(LATE_RUN_LENGTH / 2.0);
            }
        }
        for index in late_classes {
            let classes = &self.table.classes;
            let has_long_queue = |group: &CongestionGroup| {
                group.has_long_queue(now) && group.can_explain(now, classes, &classes[index])
            };
            if total_length >= LATE_RUN_LENGTH || self.groups.values().any(has_long_queue) {
                self.join_group(now, index);
            }
        }
    }

    /// Adds a late class to a group that explains its delay, or to a new one.
    pub(super) fn join_group(&mut self, now: Time, index: usize) {
        let classes = &self.table.classes;
        let mut groups = self.groups.iter().rev();
        let Some((&group_id, group)) =
            groups.find(|(_, group)| group.can_explain(now, classes, &classes[index]))
        else {
            let group_id = self.create_group(now, index);
            return self.add_member(now, group_id, index);
        };
        // A provisional baseline may include the queue, so the members' baseline replaces it.
        let group_latency = group.get_ungrouped_latency(classes);
        let history = &mut self.table.classes[index].history;
        let latency = history.get_typical_latency();
        if !history.is_established && latency > group_latency && group.covers_latency(latency) {
            history.scale_baseline((group_latency / latency).ln());
        }
        self.add_member(now, group_id, index);
    }

    pub(in crate::admission) fn create_group(&mut self, now: Time, index: usize) -> usize {
        let baseline = self.get_class(index).history.get_baseline();
        let baseline = baseline.unwrap_or_else(|| Baseline::new(Estimate::default()));
        self.next_group_id += 1;
        self.groups.insert(self.next_group_id, CongestionGroup::new(now, &baseline));
        self.next_group_id
    }

    /// Joining changes no class's concurrency: the group's limit rises by what the class had.
    pub(in crate::admission) fn add_member(&mut self, now: Time, group_id: usize, index: usize) {
        let Some(group) = self.groups.get_mut(&group_id) else { return };
        let class = &mut self.table.classes[index];
        let is_unproven = group.get_congestion() == Congestion::Unproven;
        let allowance = if is_unproven { 0.0 } else { get_weight(class) };
        class.group_id = Some(group_id);
        group.hold_seconds = group.hold_seconds.max(class.get_unqueued_hold_seconds(1.0));
        group.add_member(now, index, class, allowance.max(class.in_flight.get().into()));
        if class.waiter_count > 0 {
            group.record_saturation(now);
        }
        if is_unproven {
            // The minimum counts once, or many quiet classes would add up to a large limit.
            let get_excess = |&index: &usize| {
                self.table.classes[index].standby.get().saturating_sub(MIN_STANDBY_LIMIT)
            };
            let excess: u32 = group.members.iter().map(get_excess).sum();
            let floor = (excess + MIN_STANDBY_LIMIT).max(MIN_UNPROVEN_LIMIT);
            let limit = if group.limit.is_onset() { group.in_flight } else { group.limit.get() };
            group.limit.add_permits(f64::from(limit.max(floor)) - f64::from(group.limit.get()));
        }
    }

    /// The group's limit falls by the permits that the class holds.
    pub(super) fn leave_group(&mut self, now: Time, index: usize) {
        let class = &mut self.table.classes[index];
        let Some(group_id) = class.group_id.take() else { return };
        let Some(group) = self.groups.get_mut(&group_id) else { return };
        group.remove_member(now, index, class);
        if group.members.is_empty() {
            self.groups.remove(&group_id);
        } else {
            let surplus = group.limit.get().saturating_sub(group.in_flight);
            group.limit.add_permits(-f64::from(class.in_flight.get().min(surplus)));
            group.outdate_window();
        }
        class.history.discard_evidence();
        class.open_window(now);
    }

    /// `is_saturated` tells whether the group that the classes leave has shown a queue.
    pub(super) fn apply_departures(
        &mut self,
        now: Time,
        departures: Departures,
        is_saturated: bool,
    ) {
        let Departures { mut released, mut split, .. } = departures;
        split.extend(released.extract_if(.., |&mut index| {
            let class = self.get_class(index);
            is_saturated && class.waiter_count > 0 && class.in_flight.get() >= MIN_BUSY_CONCURRENCY
        }));
        for index in released {
            self.leave_group(now, index);
            let class = self.get_class_mut(index);
            class.history.set_baseline(class.ungrouped_baseline);
            if class.waiter_count > 0 {
                class.standby.raise_to(MAX_GROWTH * f64::from(class.in_flight.get()));
            }
        }
        for index in split {
            self.leave_group(now, index);
            let group_id = self.create_group(now, index);
            self.add_member(now, group_id, index);
            let class = self.get_class(index);
            let in_flight = class.in_flight.get();
            let has_high_demand = 2 * (in_flight + class.waiter_count) > class.standby.get();
            if is_saturated
                && has_high_demand
                && let Some(group) = self.groups.get_mut(&group_id)
            {
                group.start_limiting(now, &mut self.table.classes, in_flight);
            }
        }
    }

    pub(super) fn dissolve_group(&mut self, now: Time, group_id: usize, resolution: Resolution) {
        let Some(mut group) = self.groups.remove(&group_id) else { return };
        for index in group.members.clone() {
            let class = &mut self.table.classes[index];
            class.group_id = None;
            group.remove_member(now, index, class);
            group.apply_resolution(now, class, resolution);
            class.history.discard_evidence();
            class.open_window(now);
        }
    }
}
