//! Pools the windows of a group's members into one report for its limit.

use std::time::Duration;

use super::CongestionGroup;
use crate::Time;
use crate::admission::adaptive_limit::WindowReport;
use crate::admission::class_state::{ClassState, to_duration};
use crate::admission::latency_history::WindowPart;
use crate::admission::latency_stats::LatencyStats;
use crate::admission::limits::Congestion;

/// Arrivals at this multiple of the baseline rate explain a queue by themselves.
const SURGE_FACTOR: f64 = 1.7;
/// The arrival rate is taken this many standard errors below its estimate.
const ARRIVAL_RATE_Z: f64 = 2.0;
/// This many arrivals can show that there is no surge.
const MIN_BASELINE_ARRIVAL_COUNT: f64 = 50.0;
/// A class with no baseline rate is new traffic from this many arrivals on. Before, it may be quiet.
const MIN_NEW_ARRIVAL_COUNT: f64 = 10.0;
/// A surge also has twice the baseline concurrency, plus this many requests.
const MIN_SURGE_CONCURRENCY: f64 = 6.0;
/// A surge that builds up gradually is recognized until its group is this many hold times old.
const SURGE_HOLD_TIMES: f64 = 30.0;
/// After a start, a ramp whose latency rose by this factor counts as a surge.
const COLD_START_RISE: f64 = 1.3;
/// A class whose arrival rate has risen by this factor is part of the surge.
const MAX_BYSTANDER_RISE: f64 = 2.5;
/// Latency that has been high for this long, with no request waiting, becomes the baseline.
const STALE_AFTER: Duration = Duration::from_secs(30);
/// Arrival rates are taken over this many hold times, and at least [`MIN_ARRIVAL_MEMORY`].
const ARRIVAL_HOLD_TIMES: f64 = 20.0;
const MIN_ARRIVAL_MEMORY: Duration = Duration::from_secs(5);
/// The early members represent the group if they hold this ratio of its permits.
const MIN_EARLY_RATIO: f64 = 0.3;

impl CongestionGroup {
    /// Returns `None` if no member has an informative sample in the closed window.
    pub(super) fn build_report(
        &mut self,
        now: Time,
        classes: &[ClassState],
    ) -> Option<WindowReport> {
        let is_onset = self.limit.is_onset();
        let is_unproven = self.get_congestion() == Congestion::Unproven;
        let pool = |part| self.pool_windows(now, classes, part);
        let mut stats = pool(if is_onset { WindowPart::RampEnd } else { WindowPart::All })?;
        stats.concurrency = self.window.get_mean_concurrency().unwrap_or(stats.concurrency);
        let ramp_start = is_onset.then(|| pool(WindowPart::RampStart)).flatten();
        let after = is_unproven.then(|| pool(WindowPart::After)).flatten();
        let has_risen =
            ramp_start.is_some_and(|start| stats.get_ratio_to(&start) > COLD_START_RISE);
        if !self.is_surge && self.detect_surge(now, classes, has_risen) {
            self.is_surge = true;
            self.limit.discard_slowdown();
        } else if self.is_surge && self.has_baseline_arrivals(now, classes) {
            self.is_surge = false;
        }
        let has_sessions = self.iter_members(classes).any(|class| now < class.has_sessions_until);
        Some(WindowReport {
            stats,
            ramp_start,
            after,
            is_surge: self.is_surge,
            has_expensive_caller: self
                .iter_members(classes)
                .any(|class| now < class.has_subordinate_until),
            was_saturated: self.was_saturated(),
            is_calm: self.is_calm(now) && !has_sessions,
            has_sessions,
            is_stale: now - self.saturated_at.max(self.created_at) > STALE_AFTER,
            baseline_concurrency: self.get_baseline_concurrency(classes),
            offered_concurrency: self.limit.baseline.get_typical_latency()
                * self.sum_members(classes, |class| {
                    class.arrivals.get_rate(now) * class.get_baseline_hold_seconds()
                }),
        })
    }

    /// Whether the arrival rate explains a queue. `has_risen` tells whether the latency rose along
    /// the ramp, which is the only evidence after a start, when no baseline rate is known.
    fn detect_surge(&self, now: Time, classes: &[ClassState], has_risen: bool) -> bool {
        let is_unproven = self.get_congestion() == Congestion::Unproven;
        let Some(work_ratio) = self.estimate_min_work_ratio(now, classes) else {
            return has_risen || !is_unproven;
        };
        let is_young = (now - self.created_at).as_secs_f64() < SURGE_HOLD_TIMES * self.hold_seconds;
        let min_concurrency = 2.0 * self.get_baseline_concurrency(classes) + MIN_SURGE_CONCURRENCY;
        (is_unproven || is_young)
            && work_ratio > SURGE_FACTOR
            && f64::from(self.in_flight) > min_concurrency
    }

    /// Whether the arrivals are no higher than those at which the members were on time.
    fn has_baseline_arrivals(&self, now: Time, classes: &[ClassState]) -> bool {
        let arrival_count = self.sum_members(classes, |class| class.arrivals.count);
        arrival_count >= MIN_BASELINE_ARRIVAL_COUNT
            && self.estimate_min_work_ratio(now, classes).is_some_and(|ratio| ratio < 1.0)
    }

    /// Leaves out the latest members, so that a series of them cannot keep the onset incomplete.
    fn pool_windows(
        &self,
        now: Time,
        classes: &[ClassState],
        part: WindowPart,
    ) -> Option<LatencyStats> {
        let is_early = |class: &&ClassState| {
            let get_ramp_stats = || class.history.get_window_stats(now, WindowPart::RampEnd);
            class.ramp.is_none_or(|ramp| {
                (ramp.closed_at - self.created_at).as_secs_f64() < self.hold_seconds / 2.0
            }) || get_ramp_stats().is_some_and(|stats| stats.is_complete())
        };
        let mut members: Vec<_> = self.iter_members(classes).filter(is_early).collect();
        let early_count: u32 = members.iter().map(|class| class.in_flight.get()).sum();
        let mut permit_ratio = f64::from(early_count.max(1)) / f64::from(self.in_flight.max(1));
        if permit_ratio < MIN_EARLY_RATIO {
            members = self.iter_members(classes).collect();
            permit_ratio = 1.0;
        }
        let windows: Vec<_> =
            members.iter().filter_map(|class| class.history.get_class_stats(now, part)).collect();
        let mut stats = LatencyStats::pool(&windows)?;
        stats.concurrency /= permit_ratio;
        Some(stats)
    }

    /// Marks the members whose arrival rate has risen less than half as much as the group's.
    pub(super) fn mark_bystanders(&self, now: Time, classes: &mut [ClassState]) {
        let rate = self.sum_members(classes, |class| class.arrivals.get_rate(now));
        let baseline_rate = self.sum_members(classes, |class| class.standby.get_baseline_rate());
        let memory = to_duration(ARRIVAL_HOLD_TIMES * self.hold_seconds).max(MIN_ARRIVAL_MEMORY);
        for &index in &self.members {
            let class = &mut classes[index];
            class.arrivals.limit_memory(now, memory);
            let max_rise = (rate / baseline_rate / 2.0).min(MAX_BYSTANDER_RISE);
            class.is_bystander =
                class.arrivals.get_rate(now) < max_rise * class.standby.get_baseline_rate();
        }
    }

    /// A lower bound on the arriving work over the baseline work, if the latter is known. It
    /// compares work and not request counts, so that a shift toward slow classes is a surge too.
    fn estimate_min_work_ratio(&self, now: Time, classes: &[ClassState]) -> Option<f64> {
        let iter_known = || {
            self.iter_members(classes).filter(|class| {
                class.standby.get_baseline_rate() > 0.0
                    || class.arrivals.count >= MIN_NEW_ARRIVAL_COUNT
            })
        };
        let sum_work = |get_rate: &dyn Fn(&ClassState) -> f64| -> f64 {
            iter_known().map(|class| get_rate(class) * class.history.get_typical_latency()).sum()
        };
        let arrival_count: f64 = iter_known().map(|class| class.arrivals.count).sum();
        let min_work = (1.0 - ARRIVAL_RATE_Z / arrival_count.sqrt())
            * sum_work(&|class| class.arrivals.get_rate(now));
        let baseline_work = sum_work(&|class| class.standby.get_baseline_rate());
        (baseline_work > 0.0).then(|| min_work / baseline_work)
    }
}
