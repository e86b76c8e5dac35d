//! A congestion group: request classes that are delayed alike, under one adaptive limit.
//!
//! Classes that share a worker pool wait in the same queue. That is the only evidence of sharing,
//! as in shared bottleneck detection (RFC 8382). A class joins when it is late, leaves when it is
//! delayed much less than the others, and moves to a group of its own when it is delayed much more.
//!
//! While a class is a member, its baseline is relative to the group's, which is a common factor.

mod delay;
mod report;
mod throughput;

use std::time::Duration;

use throughput::PeakThroughput;

use super::adaptive_limit::{AdaptiveLimit, Resolution, WindowReport};
use super::baseline::{Baseline, Estimate};
use super::class_state::{
    BASELINE_WINDOWS, ClassState, UNQUEUED_ON_TIME_RATIO, get_review_interval,
};
use super::latency_history::WindowPart;
use super::latency_stats::ClassStats;
use super::limits::Congestion;
use super::window::{Window, get_required_sample_count};
use crate::Time;

/// A group is calm when no request has waited for this many hold times.
const CALM_HOLD_TIMES: f64 = 10.0;
/// A probe with this many samples can end early.
const AMPLE_PROBE_SAMPLE_COUNT: f64 = 32.0;
/// A member leaves a saturated group after it has been undelayed for this many hold times.
const RELEASE_HOLD_TIMES: f64 = 3.0;
/// A new member that raises the limit by this ratio makes earlier windows incomparable.
const LARGE_MEMBER_RATIO: f64 = 0.25;
/// A group that has adopted a baseline this many times its members' is slow by itself.
const MAX_EXPLAINED_SLOWDOWN: f64 = 7.4;
/// Once a surge is limited, it does not explain a latency of this many hold times.
const RELAPSE_HOLD_TIMES: f64 = 1.5;
/// After a slower class is throttled, the limit waits for the effect for this many of that class's
/// hold times, and at most for [`MAX_THROTTLE_WAIT`].
const THROTTLE_WAIT_HOLD_TIMES: u32 = 2;
const MAX_THROTTLE_WAIT: Duration = Duration::from_secs(4);
/// Classes whose baselines differ by more than this are not in one group.
pub(super) const TIME_SCALE_FACTOR: f64 = 4.0;

pub(super) struct CongestionGroup {
    /// Indexes into the class table.
    pub(super) members: Vec<usize>,
    pub(super) limit: AdaptiveLimit,
    /// The sum over the members.
    pub(super) in_flight: u32,
    /// The sum of the members' weights.
    total_weight: f64,
    /// The mean time for which a permit is held, as of the latest review.
    pub(super) hold_seconds: f64,
    pub(super) created_at: Time,
    /// When the group was created, or its load was last near the target.
    pub(super) stable_at: Time,
    /// Whether the membership has changed too much to evaluate the window.
    is_window_outdated: bool,
    window: Window,
    throughput: PeakThroughput,
    /// When a request last waited for a permit.
    saturated_at: Time,
    /// The admission time of the newest request of a member that succeeded.
    pub(super) success_started_at: Time,
    /// When a member last had a late success.
    pub(super) late_success_at: Time,
    /// The latency of that success, in seconds.
    pub(super) late_latency: f64,
    /// Whether the arrival rate has been high enough to explain a queue.
    is_surge: bool,
    pub(super) review_at: Time,
}

/// The changes of membership that a review asks for.
#[derive(Default)]
pub(super) struct Departures {
    pub(super) resolution: Option<Resolution>,
    /// Members that are on time.
    pub(super) released: Vec<usize>,
    /// Members that need a group of their own.
    pub(super) split: Vec<usize>,
}

/// A class's share of a group's limit is proportional to this.
pub(super) fn get_weight(class: &ClassState) -> f64 {
    class.standby.get_baseline_concurrency() + 1.0
}

impl CongestionGroup {
    /// Creates an empty group for classes like the one that has `baseline`.
    pub(super) fn new(now: Time, baseline: &Baseline) -> Self {
        let estimate = Estimate { log_latency: 0.0, sample_count: 0.0 };
        let mut window = Window::open(now);
        window.close();
        Self {
            members: Vec::new(),
            limit: AdaptiveLimit::new(1.0, Baseline { estimate, ..*baseline }),
            in_flight: 0,
            total_weight: 0.0,
            hold_seconds: 0.0,
            created_at: now,
            stable_at: now,
            is_window_outdated: false,
            window,
            throughput: PeakThroughput::new(now),
            saturated_at: Time::default(),
            success_started_at: Time::default(),
            late_success_at: Time::default(),
            late_latency: 0.0,
            is_surge: false,
            review_at: now,
        }
    }

    /// Adds a class, and raises the limit by `permit_count`.
    pub(super) fn add_member(
        &mut self,
        now: Time,
        index: usize,
        class: &mut ClassState,
        permit_count: f64,
    ) {
        let initial_limit = f64::from(self.members.is_empty());
        self.limit.add_permits(permit_count - initial_limit);
        self.members.push(index);
        if !self.limit.is_onset() && permit_count > LARGE_MEMBER_RATIO * f64::from(self.limit.get())
        {
            self.limit.forget_comparisons();
            self.is_window_outdated = true;
        }
        self.in_flight += class.in_flight.get();
        let estimate = &mut self.limit.baseline.estimate;
        class.ungrouped_baseline = class.history.get_baseline();
        if estimate.log_latency == 0.0
            && let Some(baseline) = class.ungrouped_baseline
        {
            estimate.sample_count += baseline.estimate.sample_count;
        }
        class.history.scale_baseline(-estimate.log_latency);
        class.close_window_on_ramp(now);
        class.delayed_at = now;
        class.count_arrivals_from_ramp();
        self.total_weight += get_weight(class);
        if !self.limit.is_onset() {
            class.open_window(now);
            if self.window.is_closed() {
                class.close_window();
            }
        }
    }

    pub(super) fn remove_member(&mut self, now: Time, index: usize, class: &mut ClassState) {
        self.members.retain(|&member| member != index);
        class.is_bystander = false;
        self.in_flight -= class.in_flight.get();
        self.total_weight -= get_weight(class);
        class.history.scale_baseline(self.limit.baseline.estimate.log_latency);
        // After a false alarm, a few fast samples are more likely noise than a lower baseline.
        if self.get_congestion() != Congestion::Unproven
            && let Some(stats) = class.history.get_recent_stats(now)
        {
            class.history.correct_baseline(&stats, 0.0);
        }
    }

    /// The geometric mean of the members' baselines when they joined, in seconds.
    pub(super) fn get_ungrouped_latency(&self, classes: &[ClassState]) -> f64 {
        let baselines = self.iter_members(classes).filter_map(|class| class.ungrouped_baseline);
        (baselines.map(|baseline| baseline.estimate.log_latency).sum::<f64>()
            / self.members.len() as f64)
            .exp()
    }

    /// Whether the members are late, and neither their arrivals nor their own work explain it.
    pub(super) fn may_be_delayed_by_others(&self) -> bool {
        let has_relapsed = self.limit.has_been_steered()
            && self.late_latency > RELAPSE_HOLD_TIMES * self.hold_seconds;
        (!self.is_surge || has_relapsed)
            && self.limit.baseline.get_typical_latency() < MAX_EXPLAINED_SLOWDOWN
            && self.late_latency > 0.0
            && self.limit.is_load_high()
    }

    /// Whether `latency`, in seconds, could consist mostly of this group's queue delay.
    pub(super) fn covers_latency(&self, latency: f64) -> bool {
        latency < 2.0 * self.late_latency
    }

    /// Whether the backlog of a surge is still in the upstream.
    pub(super) fn is_draining_surge(&self) -> bool {
        self.is_surge && self.limit.is_load_high() && self.get_congestion() == Congestion::Saturated
    }

    /// Whether the members' responses are arriving, and much later than the target.
    pub(super) fn has_long_queue(&self, now: Time) -> bool {
        (now - self.late_success_at).as_secs_f64() < self.hold_seconds && self.limit.is_load_high()
    }

    /// Skips the test for a queue, and limits the members to `limit`.
    pub(super) fn start_limiting(&mut self, now: Time, classes: &mut [ClassState], limit: u32) {
        self.limit.start_limiting(None);
        self.limit.add_permits(f64::from(limit) - f64::from(self.limit.get()));
        self.saturated_at = now;
        self.open_window(now, classes);
    }

    pub(super) fn outdate_window(&mut self) {
        if !self.limit.is_onset() {
            self.is_window_outdated = true;
        }
    }

    pub(super) fn record_admission(&mut self) {
        self.window.record_admission(self.in_flight);
    }

    pub(super) fn record_completion(&mut self, class: &ClassState) {
        self.throughput.record_completion(class.get_baseline_hold_seconds());
    }

    /// The upstream may still queue a request that timed out or was cancelled, so its permit is not
    /// reused, down to about the members' baseline concurrency, or to the concurrency that the
    /// upstream has been seen to process. A slow upstream would take long to regain a lower limit.
    pub(super) fn withdraw_permit(&mut self) {
        let processed_concurrency = self.get_processed_concurrency().unwrap_or_default();
        if f64::from(self.limit.get()) > self.total_weight.max(processed_concurrency) {
            self.limit.add_permits(-1.0);
        }
    }

    /// The concurrency that the measured throughput needs at the baseline latency.
    fn get_processed_concurrency(&self) -> Option<f64> {
        Some(self.throughput.get()? * self.limit.baseline.get_typical_latency())
    }

    pub(super) fn record_saturation(&mut self, now: Time) {
        self.saturated_at = now;
    }

    /// Whether one more request keeps `class` within its weighted share of the limit.
    pub(super) fn is_within_share(&self, class: &ClassState) -> bool {
        let share = f64::from(self.limit.get()) * get_weight(class) / self.total_weight;
        f64::from(class.in_flight.get()) + 1.0 <= share
    }

    /// Starts a probe, closes the window or evaluates it, whichever is due. `throttle_delay` is
    /// the hold time of a slower class that has just been throttled for this group.
    pub(super) fn review(
        &mut self,
        now: Time,
        classes: &mut [ClassState],
        throttle_delay: Option<Duration>,
    ) -> Departures {
        self.hold_seconds = self.compute_hold_seconds(classes);
        self.review_at = now + get_review_interval(self.hold_seconds);
        self.mark_bystanders(now, classes);
        self.throughput.update(now, self.hold_seconds / 2.0);
        self.bound_limit_by_throughput(classes);
        let released = self.find_released_members(now, classes);
        if !released.is_empty() {
            return Departures { released, ..Departures::default() };
        }
        if std::mem::take(&mut self.is_window_outdated)
            || (self.was_saturated() && self.limit.try_start_probe(now))
        {
            self.open_window(now, classes);
            return Departures::default();
        }
        if !self.window.is_closed() {
            if !self.can_close_window(now, classes) {
                let resolution = self.is_idle(now, classes).then_some(Resolution::Recovered);
                return Departures { resolution, ..Departures::default() };
            }
            self.window.close();
            self.members.iter().for_each(|&index| classes[index].close_window());
            self.limit.on_window_closed();
        }
        self.correct_member_baselines(now, classes);
        let split = self.find_outliers(now, classes);
        if !split.is_empty() {
            return Departures { split, ..Departures::default() };
        }
        let resolution = self.evaluate_window(now, classes, throttle_delay);
        Departures { resolution, ..Departures::default() }
    }

    /// Streams are left out, because they complete late even after a short congestion.
    fn bound_limit_by_throughput(&mut self, classes: &[ClassState]) {
        if let Some(concurrency) = self.get_processed_concurrency()
            && !self.iter_members(classes).any(|class| class.history.stream_profile.is_streaming())
        {
            self.limit.bound_while_draining(concurrency, self.get_baseline_concurrency(classes));
        }
    }

    /// The members that are undelayed. In a long overload chance alone makes one seem so at some
    /// review, so there it must stay so for several hold times.
    fn find_released_members(&self, now: Time, classes: &mut [ClassState]) -> Vec<usize> {
        let mut undelayed = self.find_undelayed_members(now, classes);
        for index in self.members.iter().filter(|index| !undelayed.contains(index)) {
            classes[*index].delayed_at = now;
        }
        if self.get_congestion() != Congestion::Unproven {
            undelayed.retain(|&index| {
                (now - classes[index].delayed_at).as_secs_f64()
                    > RELEASE_HOLD_TIMES * self.hold_seconds
            });
        }
        undelayed
    }

    /// Passes the closed window to the limit once it is complete, and then opens the next.
    fn evaluate_window(
        &mut self,
        now: Time,
        classes: &mut [ClassState],
        throttle_delay: Option<Duration>,
    ) -> Option<Resolution> {
        let is_waiting_for_throttle = throttle_delay.is_some_and(|delay| {
            now - self.created_at
                < delay.saturating_mul(THROTTLE_WAIT_HOLD_TIMES).min(MAX_THROTTLE_WAIT)
        });
        let resolution = match self.build_report(now, classes) {
            Some(report) if !self.can_evaluate(&report) => return None,
            Some(report)
                if is_waiting_for_throttle
                    && !report.is_surge
                    && report.stats.on_time_ratio < UNQUEUED_ON_TIME_RATIO =>
            {
                self.limit.defer_update(&report);
                None
            }
            Some(report) => self.limit.update(&report),
            None => self.limit.skip_window(self.is_calm(now)),
        };
        if self.limit.is_overwhelmed() && self.members.len() > 1 {
            // Requests that were lost together are no evidence that one member hangs.
            self.members.iter().for_each(|&index| classes[index].history.discard_evidence());
        }
        if !self.limit.is_load_high() {
            self.stable_at = now;
        }
        if resolution.is_none() {
            self.limit.schedule_probe(now, self.hold_seconds);
            self.open_window(now, classes);
        }
        resolution
    }

    /// A baseline that was learned in a queue would make its class look less delayed than the rest.
    fn correct_member_baselines(&self, now: Time, classes: &mut [ClassState]) {
        let log_scale = self.limit.baseline.estimate.log_latency.min(0.0);
        for &index in self.members.iter().filter(|_| self.members.len() > 1) {
            let history = &mut classes[index].history;
            if let Some(stats) = history.get_window_stats(now, WindowPart::All) {
                history.correct_baseline(&stats, log_scale);
            }
        }
    }

    /// Whether a request has waited for a permit since the window opened.
    fn was_saturated(&self) -> bool {
        self.saturated_at >= self.window.started_at
    }

    fn is_calm(&self, now: Time) -> bool {
        (now - self.saturated_at).as_secs_f64() > CALM_HOLD_TIMES * self.hold_seconds
    }

    /// Updates a former member after its group has ended.
    pub(super) fn apply_resolution(
        &self,
        now: Time,
        class: &mut ClassState,
        resolution: Resolution,
    ) {
        let part = if class.ramp.is_some() { WindowPart::RampEnd } else { WindowPart::All };
        let Some(ClassStats { stats, mut baseline }) = class.history.get_class_stats(now, part)
        else {
            return;
        };
        match resolution {
            Resolution::NoQueue { growth } => {
                if stats.is_complete() {
                    let memory = BASELINE_WINDOWS * stats.estimate.sample_count;
                    baseline.update_variance(&stats);
                    if self.limit.baseline.estimate.log_latency != 0.0 {
                        baseline.update_estimate(stats.estimate, memory);
                    }
                    class.history.set_baseline(Some(baseline));
                }
                class.standby.raise_to(growth * stats.peak_concurrency);
                if growth > 1.0 && stats.is_complete() {
                    class.standby.allow_baseline_rate(class.get_baseline_hold_seconds());
                }
            }
            Resolution::Recovered if self.saturated_at > Time::default() => {
                class.standby.record_saturation(stats.peak_concurrency);
            }
            Resolution::Recovered => {}
        }
    }

    fn open_window(&mut self, now: Time, classes: &mut [ClassState]) {
        self.window = Window::open(now);
        self.members.iter().for_each(|&index| classes[index].open_window(now));
    }

    fn can_close_window(&self, now: Time, classes: &[ClassState]) -> bool {
        let sample_count: f64 =
            self.iter_members(classes).map(|class| class.history.get_window_length()).sum();
        let baseline = &self.limit.baseline;
        match self.limit.get_probe_end() {
            Some(ends_at) => {
                let ample_count = get_required_sample_count(baseline).max(AMPLE_PROBE_SAMPLE_COUNT);
                (now >= ends_at && sample_count >= 2.0) || sample_count >= ample_count
            }
            None => self.window.can_close(now, sample_count, baseline, self.hold_seconds),
        }
    }

    /// Whether traffic has stopped, so that no window will close.
    fn is_idle(&self, now: Time, classes: &[ClassState]) -> bool {
        self.iter_members(classes).all(|class| {
            class.in_flight.get() + class.waiter_count == 0
                && (now - class.last_admitted_at).as_secs_f64()
                    > (CALM_HOLD_TIMES * class.hold_seconds).max(1.0)
        })
    }

    fn can_evaluate(&self, report: &WindowReport) -> bool {
        report.stats.is_complete()
            || (self.window.is_overdue(self.in_flight) && report.stats.has_results())
            || self.limit.is_decisive(report)
    }

    /// The mean time for which a permit is held, weighted by the permits held.
    fn compute_hold_seconds(&self, classes: &[ClassState]) -> f64 {
        let scale = self.limit.baseline.get_typical_latency();
        let get_weight = |class: &ClassState| f64::from(class.in_flight.get()) + 0.01;
        let total: f64 = self.iter_members(classes).map(get_weight).sum();
        self.iter_members(classes)
            .map(|class| get_weight(class) * class.get_unqueued_hold_seconds(scale))
            .sum::<f64>()
            / total
    }

    pub(super) fn get_congestion(&self) -> Congestion {
        self.limit.get_congestion()
    }

    fn get_baseline_concurrency(&self, classes: &[ClassState]) -> f64 {
        self.sum_members(classes, |class| class.standby.get_baseline_concurrency())
    }

    fn sum_members(&self, classes: &[ClassState], get_value: impl Fn(&ClassState) -> f64) -> f64 {
        self.iter_members(classes).map(get_value).sum()
    }

    fn iter_members<'a>(&self, classes: &'a [ClassState]) -> impl Iterator<Item = &'a ClassState> {
        self.members.iter().map(|&index| &classes[index])
    }
}
