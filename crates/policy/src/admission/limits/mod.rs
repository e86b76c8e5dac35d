//! All adaptive limits of one upstream, and which of them applies to a class.

mod accounting;
mod burst;
mod collapse;
mod membership;
mod overtaking;
mod review;
mod subordinate;

use std::collections::BTreeMap;
use std::time::Duration;

use collapse::Collapse;
pub(super) use collapse::CollapseRecovery;
use overtaking::OvertakingProbe;

use super::backpressure::BackpressureLimit;
use super::class_state::ClassState;
use super::class_table::ClassTable;
use super::group::CongestionGroup;
use super::isolation::Isolation;
use crate::Time;
use crate::request_class::MIN_LONG_POLL_TIME;

/// Permits that all classes share above their standby limits. A fleet multiplies them.
const SPARE_PERMIT_COUNT: u32 = 12;
/// A class with a higher typical latency, in seconds, has no standby limit. It is most likely a
/// long poll, and its requests would wait that long for the evidence that raises the limit.
const MAX_STANDBY_LATENCY: f64 = MIN_LONG_POLL_TIME.as_secs_f64();
/// A class counts in the reported limit and baseline for this long after its last request.
const ACTIVE_TIME: Duration = Duration::from_secs(10);

/// What is known about the resource that a class waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Congestion {
    /// The backlog may be caused by the limit alone.
    Unproven,
    /// The upstream is at capacity, so the limit will not simply grow.
    Saturated,
    /// Most requests time out.
    TimingOut,
}

/// The claims that a request has beyond its limit.
#[derive(Clone, Copy, Default)]
pub(super) struct Entitlement {
    /// It may take a permit within its class's share, while other classes hold more than theirs.
    pub(super) may_borrow: bool,
    /// The permits by which it may exceed a group's limit.
    pub(super) reserve_count: u32,
}

#[derive(Default)]
pub(super) struct Limits {
    pub(super) table: ClassTable,
    pub(super) groups: BTreeMap<usize, CongestionGroup>,
    next_group_id: usize,
    pub(super) backpressure: BackpressureLimit,
    /// The admission time of the newest request that was on time.
    on_time_started_at: Time,
    collapse: Collapse,
    overtaking_probe: OvertakingProbe,
    next_scan_at: Time,
}

impl Limits {
    pub(super) fn get_class(&self, index: usize) -> &ClassState {
        &self.table.classes[index]
    }

    pub(super) fn get_class_mut(&mut self, index: usize) -> &mut ClassState {
        &mut self.table.classes[index]
    }

    #[inline]
    pub(super) fn can_admit(&self, now: Time, index: usize, entitlement: Entitlement) -> bool {
        let class = self.get_class(index);
        let in_flight = class.in_flight.get();
        if (class.has_backpressure && self.backpressure.is_reached())
            || class.isolation.is_some_and(|isolation| !isolation.can_admit(now, in_flight))
        {
            return false;
        }
        if matches!(class.isolation, Some(Isolation::Subordinate(_))) {
            return true;
        }
        let Some(group) = self.get_group(class) else { return self.is_within_standby(index) };
        let reserve_count = if group.limit.can_exceed() { entitlement.reserve_count } else { 0 };
        group.in_flight < group.limit.get().saturating_add(reserve_count) || entitlement.may_borrow
    }

    /// The requests that a class may have beside those of dominant callers. `None` if there is
    /// evidence against its requests as a whole, or if new callers are being held back.
    pub(super) fn get_bypass_allowance(&self, now: Time, index: usize) -> Option<u32> {
        let class = self.get_class(index);
        let is_allowed = class.history.is_established
            && class.isolation.is_none()
            && !class.has_backpressure
            && !class.bypass.is_suspended(now)
            && now >= class.gated_until
            && self.get_congestion(index) != Congestion::TimingOut;
        is_allowed.then(|| class.standby.get().max(SPARE_PERMIT_COUNT))
    }

    pub(super) fn is_within_share(&self, index: usize) -> bool {
        let class = self.get_class(index);
        self.get_group(class).is_some_and(|group| group.is_within_share(class))
    }

    /// The time for which the permits that a class waits for are held, in seconds.
    pub(super) fn get_hold_seconds(&self, index: usize) -> f64 {
        let class = self.get_class(index);
        self.get_group(class).map_or(class.hold_seconds, |group| group.hold_seconds)
    }

    #[inline]
    fn is_within_standby(&self, index: usize) -> bool {
        let class = self.get_class(index);
        class.in_flight.get() < class.standby.get()
            || !self.has_standby_limit(class)
            || (!class.is_stalled && self.has_spare_permit(index))
    }

    /// A class with no baseline may be a long poll, so it has no limit. The exception is a class
    /// that appears during a surge: its first latency would otherwise include a queue of its own.
    fn has_standby_limit(&self, class: &ClassState) -> bool {
        let is_new_in_surge = || {
            self.groups
                .values()
                .any(|group| group.is_draining_surge() && class.is_new(group.late_latency))
        };
        class.history.get_typical_latency() <= MAX_STANDBY_LATENCY
            && (class.history.is_established || is_new_in_surge())
    }

    /// Another class counts with at most half of the spare permits, so that it cannot take all.
    fn has_spare_permit(&self, index: usize) -> bool {
        let count_used = |(other_index, class): (usize, &ClassState)| {
            let used = class.in_flight.get().saturating_sub(class.standby.get());
            match class.history.is_established {
                _ if other_index == index => used,
                true => used.min(SPARE_PERMIT_COUNT / 2),
                false => 0,
            }
        };
        let classes = self.table.classes.iter().enumerate();
        self.get_class(index).in_flight.get() < SPARE_PERMIT_COUNT
            && classes.map(count_used).sum::<u32>() < SPARE_PERMIT_COUNT
    }

    /// The lowest limit that applies to a class.
    pub(super) fn get_limit(&self, index: usize) -> u32 {
        let class = self.get_class(index);
        let limit = match self.get_group(class) {
            Some(group) => group.limit.get(),
            None => class.standby.get().max(SPARE_PERMIT_COUNT),
        };
        let backpressure_limit = self.backpressure.get().filter(|_| class.has_backpressure);
        let isolation_limit = class.isolation.map(|isolation| isolation.get_limit());
        backpressure_limit.into_iter().chain(isolation_limit).fold(limit, u32::min)
    }

    pub(super) fn get_congestion(&self, index: usize) -> Congestion {
        let class = self.get_class(index);
        let has_backpressure_limit = class.has_backpressure && self.backpressure.get().is_some();
        let congestion =
            if has_backpressure_limit { Congestion::Saturated } else { Congestion::Unproven };
        let of_group = self.get_group(class).map(CongestionGroup::get_congestion);
        let of_isolation = class.isolation.map(|isolation| isolation.get_congestion());
        of_group.into_iter().chain(of_isolation).fold(congestion, Congestion::max)
    }

    /// A class's latency as a multiple of its baseline. It is 1 outside a group.
    pub(super) fn get_load(&self, index: usize) -> f64 {
        self.get_group(self.get_class(index)).map_or(1.0, |group| group.limit.get_latest_load())
    }

    /// The ratio of a class's limit that is in use.
    pub(super) fn get_occupancy(&self, index: usize) -> f64 {
        let class = self.get_class(index);
        let in_flight =
            self.get_group(class).map_or(class.in_flight.get(), |group| group.in_flight);
        f64::from(in_flight) / f64::from(self.get_limit(index))
    }

    /// Whether two classes wait for the same permits.
    pub(super) fn are_competitors(&self, index: usize, other_index: usize) -> bool {
        let class = self.get_class(index);
        let other = self.get_class(other_index);
        index == other_index
            || (class.group_id.is_some() && class.group_id == other.group_id)
            || (class.has_backpressure && other.has_backpressure)
    }

    /// Whether a class holds most of its group's permits or, outside a group, of `total_count`.
    pub(super) fn is_dominant(&self, index: usize, total_count: u32) -> bool {
        let class = self.get_class(index);
        class.in_flight.get()
            > self.get_group(class).map_or(total_count, |group| group.in_flight) / 2
    }

    /// Records that a request of the class waits for a permit.
    pub(super) fn record_saturation(&mut self, now: Time, index: usize) {
        let parent_index = self.get_parent_index(index);
        self.get_class_mut(parent_index).contended_at = now;
        let class = self.get_class(index);
        let has_reached_standby =
            class.group_id.is_none() && class.ramp.is_none() && !self.is_within_standby(index);
        let class = &mut self.table.classes[index];
        if class.has_backpressure && self.backpressure.is_reached() {
            self.backpressure.record_saturation(now);
        } else if let Some(group) = class.group_id.and_then(|id| self.groups.get_mut(&id)) {
            if group.in_flight >= group.limit.get() {
                group.record_saturation(now);
            }
        } else if has_reached_standby {
            class.close_window_on_ramp(now);
        }
    }

    /// See [`Status::limit`](crate::admission::Status::limit).
    pub(super) fn get_total_limit(&self, now: Time) -> Option<u32> {
        let group_limits = self.groups.values().map(|group| group.limit.get());
        let is_hanging =
            |class: &&ClassState| matches!(class.isolation, Some(Isolation::Hanging { .. }));
        let probe_limits = self.iter_active_classes(now).filter(is_hanging).map(|_| 1);
        let congested_limits = group_limits.chain(self.backpressure.get()).chain(probe_limits);
        congested_limits.reduce(u32::saturating_add).or_else(|| {
            let standby_limits = self.iter_active_classes(now).map(|class| class.standby.get());
            Some(standby_limits.reduce(u32::saturating_add)?.max(SPARE_PERMIT_COUNT))
        })
    }

    /// The mean of the classes' baselines, weighted by their baseline request rates.
    pub(super) fn get_baseline_latency(&self, now: Time) -> Option<Duration> {
        let mut weighted_sum = 0.0;
        let mut total_weight = 0.0;
        for class in self.iter_active_classes(now) {
            let log_scale = self
                .get_group(class)
                .map_or(0.0, |group| group.limit.baseline.estimate.log_latency);
            let latency = class.get_baseline_hold_seconds() * log_scale.exp();
            let weight = class.standby.get_baseline_rate().max(f64::EPSILON);
            weighted_sum += weight * latency;
            total_weight += weight;
        }
        Duration::try_from_secs_f64(weighted_sum / total_weight).ok()
    }

    fn iter_active_classes(&self, now: Time) -> impl Iterator<Item = &ClassState> {
        self.table.classes.iter().filter(move |class| {
            class.history.has_baseline()
                && (class.waiter_count > 0 || now - class.last_admitted_at < ACTIVE_TIME)
        })
    }

    pub(super) fn get_group(&self, class: &ClassState) -> Option<&CongestionGroup> {
        self.groups.get(&class.group_id?)
    }
}
