//! Steers the limit of a group that has a queue, and corrects its baseline.

use super::{
    AdaptiveLimit, CAUTIOUS_GROWTH, EXTRA_PROBE_COUNT, FLAT_RISE, HIGH_LOAD, LOSSY_RATIO,
    MIN_FACTOR, PROBE_FACTOR, Resolution, State, Suspension, TARGET_LOAD, WindowReport,
};
use crate::admission::baseline::Estimate;
use crate::admission::latency_stats::LatencyStats;

/// Below this load, the upstream has idle workers.
const IDLE_LOAD: f64 = 1.05;
/// The limit's growth if the upstream has had idle workers for two windows.
const IDLE_GROWTH: f64 = 2.0;
/// In a surge, one decrease may go down to this multiple of the baseline concurrency,
const SURGE_FLOOR_FACTOR: f64 = 1.5;
/// but multiplies the limit by no less than this.
const MIN_SURGE_FACTOR: f64 = 0.15;
/// Permits added per square root of the limit. It favors small limits, which equalizes a fleet's.
const FAIRNESS_INCREMENT: f64 = 0.3;
/// While there are sessions, the increase is this ratio of the offered concurrency,
const SESSION_QUEUE_RATIO: f64 = 0.6;
/// and at most this ratio of the limit, which keeps the load near 2 or below.
const MAX_INCREMENT_RATIO: f64 = 0.5;
/// A correction whose logarithm is below this is mostly sampling noise, so half of it is applied.
const NOISE_BAND: f64 = 0.3;

/// Above this load, decreases are expected to lower the latency.
const ELEVATED_LOAD: f64 = 1.35;
/// A window is no longer the peak once concurrency exceeds its own by this factor.
const PEAK_TOLERANCE: f64 = 1.0 / 0.9;
/// Latency that is still above this ratio of its previous value did not follow a decrease.
const FALLEN_RATIO: f64 = 0.75;
/// A decrease shows that only if it divided concurrency by this factor,
const DECISIVE_DECREASE: f64 = 1.8;
/// and removed this many more permits. A small part of a fleet has no effect on the upstream.
const DECISIVE_PERMIT_COUNT: f64 = 4.0;
/// After a mild slowdown, this load is assumed to remain in the window that shows it.
const RESIDUAL_LOAD: f64 = 1.1;

/// A limit below this is one permit, so a decrease has no further effect.
const FLOOR_LIMIT: f64 = 1.5;

/// Compared with a probe, the baseline has at least this relative error, because upstreams drift.
const PROBE_BASELINE_ERROR: f64 = 0.05;
/// A probe is valid if its concurrency was at most this multiple of its limit.
const PROBE_CONCURRENCY_TOLERANCE: f64 = 1.15;
/// A probe that leaves this ratio of the latency had no queue to remove.
const FLAT_PROBE_RATIO: f64 = 0.93;
/// A probe whose latency rose by this factor saw a disturbance, and not the baseline.
const DISTURBED_PROBE_RATIO: f64 = 1.5;
/// A probe that moves the baseline by this ratio makes it uncertain.
const UNCERTAIN_CHANGE: f64 = 0.15;
/// While there are sessions, this many flat probes in a row raise the baseline.
const MIN_FLAT_PROBE_COUNT: u32 = 3;
/// A load above this is not explained by gateways that skipped an extra probe.
const UNEXPLAINED_LOAD: f64 = 3.0;

impl AdaptiveLimit {
    /// Keeps the queue short, unless decreases have failed to shorten it.
    pub(super) fn hold_target_load(
        &mut self,
        peak: Option<LatencyStats>,
        report: &WindowReport,
    ) -> Option<Resolution> {
        let stats = report.stats;
        self.limiting_count += 1;
        let load = self.baseline.compute_load(&stats);
        if report.is_calm && load < HIGH_LOAD {
            return Some(Resolution::Recovered);
        }
        let is_elevated = load > ELEVATED_LOAD && stats.lost_ratio < LOSSY_RATIO;
        let peak = peak.filter(|peak| {
            is_elevated
                && stats.concurrency <= PEAK_TOLERANCE * peak.concurrency
                && !has_fallen(peak, &stats)
        });
        self.unfollowed_count = if peak.is_some() { self.unfollowed_count + 1 } else { 0 };
        if let Some(peak) = peak.filter(|peak| self.is_decrease_futile(peak, report)) {
            if report.is_surge && self.suspension == Suspension::Unused {
                self.suspend_decreases(&peak);
            } else {
                self.revert_decrease(&peak, &stats);
            }
            return None;
        }
        if self.baseline.is_significant(self.baseline.estimate, stats.estimate) {
            let memory = self.baseline.get_sample_count_for(PROBE_BASELINE_ERROR);
            self.baseline.update_estimate(stats.estimate, memory);
            self.extra_probe_count = EXTRA_PROBE_COUNT;
        }
        self.state = State::Limiting { peak: peak.or(Some(stats)) };
        self.steer(report);
        self.latest_load = self.baseline.compute_load(&stats);
        None
    }

    /// Takes a high latency as the baseline if several windows show that no limit lowers it: it
    /// was constant over a wide range of concurrency, or the limit is at its floor. With sessions,
    /// the other gateways of a fleet keep the latency constant, so only probes can tell.
    pub(super) fn adopt_slower_work(&mut self, report: &WindowReport) -> bool {
        let stats = &report.stats;
        if !matches!(self.state, State::Limiting { .. } | State::Probing { .. })
            || stats.lost_ratio > 0.0
            || report.has_expensive_caller
            || report.has_sessions
            || self.baseline.compute_load(stats) < HIGH_LOAD
        {
            self.elasticity.clear();
            return false;
        }
        self.elasticity.record_window(stats.concurrency, stats.estimate, self.limit < FLOOR_LIMIT);
        let Some(plateau) = self.elasticity.find_plateau(self.baseline.variance) else {
            return false;
        };
        self.elasticity.clear();
        self.baseline.estimate = plateau.estimate;
        self.suspension = Suspension::Used;
        self.latest = Some(*stats);
        self.start_limiting(None);
        self.set_limit(plateau.max_concurrency.max(report.baseline_concurrency));
        true
    }

    /// Whether concurrency has fallen far enough from `peak` that a queue would have shrunk.
    fn is_decrease_futile(&self, peak: &LatencyStats, report: &WindowReport) -> bool {
        if report.has_expensive_caller || report.has_sessions {
            return false;
        }
        let concurrency = report.stats.concurrency;
        let margin =
            if concurrency < report.baseline_concurrency { 0.5 } else { DECISIVE_PERMIT_COUNT };
        // The backlog of a surge can take one more window to drain.
        let min_window_count = if report.is_surge { 2 } else { 1 };
        peak.concurrency > DECISIVE_DECREASE * concurrency + margin
            && self.unfollowed_count >= min_window_count
    }

    /// In a surge, other gateways may have kept the queue. So the concurrency of `peak` is restored,
    /// and the next probe decides about the baseline.
    fn suspend_decreases(&mut self, peak: &LatencyStats) {
        self.suspension = Suspension::Active;
        self.extra_probe_count = EXTRA_PROBE_COUNT;
        self.state = State::Limiting { peak: None };
        self.set_limit(peak.concurrency);
    }

    /// Takes the latency of `stats` as slower work, and restores the concurrency of `peak`.
    fn revert_decrease(&mut self, peak: &LatencyStats, stats: &LatencyStats) {
        if self.baseline.compute_load(stats) > HIGH_LOAD {
            self.baseline.update_estimate(stats.estimate, 0.0);
            self.state = State::Climbing { reference: *stats };
        } else {
            let log_latency = stats.estimate.log_latency - RESIDUAL_LOAD.ln();
            self.baseline.estimate = Estimate { log_latency, ..stats.estimate };
            self.state = State::Limiting { peak: None };
            self.extra_probe_count = EXTRA_PROBE_COUNT;
        }
        self.set_limit(peak.concurrency);
    }

    /// By Little's law, `concurrency / load` requests are being processed and the rest are queued.
    pub(super) fn steer(&mut self, report: &WindowReport) {
        let load = self.baseline.compute_load(&report.stats);
        let concurrency = self.limit * (report.stats.concurrency / f64::from(self.get())).min(1.0);
        if load < TARGET_LOAD {
            let drain_concurrency = std::mem::take(&mut self.drain_concurrency);
            if drain_concurrency > IDLE_GROWTH * self.limit {
                // The backlog has drained, and only its lost requests took the limit this low.
                return self.set_limit(drain_concurrency);
            }
        }
        let limit = if load.max(self.latest_load) < IDLE_LOAD {
            (IDLE_GROWTH * concurrency).max(report.baseline_concurrency)
        } else {
            let baseline_factor =
                (SURGE_FLOOR_FACTOR * report.baseline_concurrency + 1.0) / concurrency;
            let min_factor = if report.is_surge {
                baseline_factor.clamp(MIN_SURGE_FACTOR, MIN_FACTOR)
            } else {
                MIN_FACTOR
            };
            let target_load = if report.has_sessions { 1.0 } else { TARGET_LOAD };
            let factor = (target_load / load).clamp(min_factor, IDLE_GROWTH);
            let target = factor * concurrency + compute_increment(factor, concurrency, report);
            if self.was_bounded {
                // The window's latency is that of the concurrency before the bound.
                target.max(self.limit.min(factor * report.stats.concurrency))
            } else if factor.ln().abs() < NOISE_BAND && !report.has_sessions {
                concurrency.midpoint(target)
            } else {
                target
            }
        };
        self.was_bounded = false;
        let may_decrease = self.suspension != Suspension::Active
            && load > if report.was_saturated { TARGET_LOAD } else { HIGH_LOAD };
        self.set_limit(if may_decrease { limit } else { limit.max(self.limit) });
    }

    /// While a long queue drains, no window ends. `concurrency` is what the upstream processes.
    pub(in crate::admission) fn bound_while_draining(
        &mut self,
        concurrency: f64,
        baseline_concurrency: f64,
    ) {
        if self.is_draining
            && self.suspension != Suspension::Active
            && matches!(self.state, State::Limiting { .. })
        {
            let bound = SURGE_FLOOR_FACTOR * concurrency.max(baseline_concurrency) + 1.0;
            self.drain_concurrency = concurrency;
            self.was_bounded |= bound < self.limit;
            self.set_limit(self.limit.min(bound));
        }
    }

    /// Updates the baseline from a probe, and scales the limit by the change.
    pub(super) fn finish_probe(&mut self, previous_limit: f64, report: &WindowReport) {
        let stats = &report.stats;
        if self.suspension == Suspension::Active {
            self.suspension = Suspension::Used;
        }
        let previous = self.baseline.estimate;
        let log_change = stats.estimate.log_latency - previous.log_latency;
        let is_flat = !report.has_expensive_caller && self.shows_slower_work(previous_limit, stats);
        self.flat_probe_count = if is_flat { self.flat_probe_count + 1 } else { 0 };
        // Sessions need equal limits across a fleet, so one gateway's probe must not change its own.
        let is_accepted = if report.has_sessions {
            self.flat_probe_count >= MIN_FLAT_PROBE_COUNT
                || (log_change < 0.0 && previous.log_latency > 0.0)
        } else {
            is_flat || log_change < 0.0
        };
        if is_accepted {
            let is_large_change = log_change.abs() > -FALLEN_RATIO.ln()
                && (self.baseline.is_significant(previous, stats.estimate)
                    || self.baseline.is_exceeded(stats.estimate, 1.0));
            let memory = if is_large_change {
                0.0
            } else if log_change < 0.0 && previous.log_latency > FLAT_RISE.ln() {
                // A slowdown that was adopted during the congestion may include a queue.
                stats.estimate.sample_count
            } else {
                self.baseline.get_sample_count_for(PROBE_BASELINE_ERROR)
            };
            self.baseline.update_estimate(stats.estimate, memory);
        }
        let change = (self.baseline.estimate.log_latency - previous.log_latency).exp();
        self.extra_probe_count = if (change - 1.0).abs() > UNCERTAIN_CHANGE {
            EXTRA_PROBE_COUNT
        } else {
            self.extra_probe_count.saturating_sub(1)
        };
        self.is_probe_urgent = change < FALLEN_RATIO;
        self.set_limit(previous_limit * change.clamp(MIN_FACTOR, CAUTIOUS_GROWTH));
    }

    /// A probe's latency may still include a queue. So it raises the baseline only if the baseline
    /// was causing decreases, this one changed nothing, and other gateways cannot be the cause.
    fn shows_slower_work(&self, previous_limit: f64, stats: &LatencyStats) -> bool {
        let Some(latest) = self.latest else { return false };
        let ratio = stats.get_ratio_to(&latest);
        let probe_limit = (PROBE_FACTOR * previous_limit).round().max(1.0);
        let is_unchanged = stats.concurrency <= PROBE_CONCURRENCY_TOLERANCE * probe_limit
            && stats.lost_ratio == 0.0
            && (FALLEN_RATIO..DISTURBED_PROBE_RATIO).contains(&ratio);
        let is_flat = previous_limit - stats.concurrency > DECISIVE_PERMIT_COUNT + 1.0
            && ratio > FLAT_PROBE_RATIO;
        let is_fleet_wide =
            self.probe.is_regular || self.baseline.compute_load(stats) > UNEXPLAINED_LOAD;
        is_unchanged && (is_flat || (self.latest_load > TARGET_LOAD && is_fleet_wide))
    }
}

/// The additive increase, which equalizes the limits of a fleet. A session needs every gateway, so
/// the lowest limit decides how many finish. Then, as in FAST TCP, the increase is the whole queue
/// that a gateway keeps in the upstream. It is in proportion to the arrivals, which all see alike.
fn compute_increment(factor: f64, concurrency: f64, report: &WindowReport) -> f64 {
    let increment = FAIRNESS_INCREMENT * factor.min(1.0) * concurrency.sqrt();
    if !report.has_sessions {
        return increment;
    }
    let queue_length = SESSION_QUEUE_RATIO * report.offered_concurrency;
    increment.max(queue_length.min(MAX_INCREMENT_RATIO * concurrency + 1.0))
}

fn has_fallen(before: &LatencyStats, after: &LatencyStats) -> bool {
    after.get_ratio_to(before) < FALLEN_RATIO
}
