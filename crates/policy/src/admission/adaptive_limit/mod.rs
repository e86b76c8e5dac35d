//! The state machine of a congestion group's limit, which takes one window at a time.
//!
//! High latency is either a queue, which a lower limit removes, or slower work, which it does not.
//! Only a queue makes latency follow concurrency. So the limit rises until latency has followed it
//! up, and a decrease that latency does not follow down is reverted.
//!
//! ```text
//! Onset ──inconclusive──▶ Climbing
//!   │ a queue                │ a queue
//!   └──────▶ Limiting ◀──────┘        Each state but Probing can end the group.
//!              ▲ ▼
//!            Probing
//! ```

mod detection;
mod elasticity;
mod steering;

use elasticity::Elasticity;

use super::baseline::{Baseline, Estimate};
use super::latency_stats::LatencyStats;
use super::limits::Congestion;
use super::probe::Probe;
use super::window::MIN_SAMPLE_COUNT;
use crate::Time;

/// The load to steer to: enough of a queue that no worker is idle, too little to cause thrashing.
pub(super) const TARGET_LOAD: f64 = 1.25;
/// A limit's growth in one window, if latency shows no queue.
pub(super) const MAX_GROWTH: f64 = 2.5;
/// Its growth if latency is high and the cause is not known yet.
const CAUTIOUS_GROWTH: f64 = 1.6;
/// Its growth while it waits for the effect of throttling another class.
const DEFERRED_GROWTH: f64 = 1.3;
/// The largest decrease in one window, so that a wrong one is cheap to revert.
const MIN_FACTOR: f64 = 0.45;
/// Latency that rose by less than this factor is flat.
pub(super) const FLAT_RISE: f64 = 1.15;
/// At high latency, this ratio of lost requests is evidence of a queue.
const LOSSY_RATIO: f64 = 0.2;
/// With this ratio of lost requests, the limit decreases whatever the latency is.
const OVERWHELMED_RATIO: f64 = 0.5;
/// A load above this is more than the baselines of a fleet's gateways differ by.
const HIGH_LOAD: f64 = 1.8;
/// Above this load, the queue of a surge takes several round trips to drain.
const DRAINING_LOAD: f64 = 2.0;
/// A probe multiplies the limit by this, which puts it below the upstream's capacity.
const PROBE_FACTOR: f64 = 0.5;
/// An uncertain baseline gets this many extra probes. Part of a fleet may miss the first.
const EXTRA_PROBE_COUNT: u32 = 2;

#[derive(Clone, Copy, Debug)]
enum State {
    /// The window is the ramp that led to the late requests.
    Onset,
    /// Latency is high and has not followed concurrency yet. Windows are compared with `reference`.
    Climbing { reference: LatencyStats },
    /// There is a queue. `peak` is the window at which the latest decreases began.
    Limiting { peak: Option<LatencyStats> },
    /// The limit was decreased from `previous_limit` to measure the baseline.
    Probing { previous_limit: f64, peak: Option<LatencyStats> },
}

/// Decreases are suspended until the next probe, once, if they had no effect in a surge.
#[derive(Clone, Copy, PartialEq)]
enum Suspension {
    Unused,
    Active,
    Used,
}

/// A finished window of a congestion group.
#[derive(Clone, Copy)]
pub(super) struct WindowReport {
    /// The whole window or, for a ramp, its end.
    pub(super) stats: LatencyStats,
    pub(super) ramp_start: Option<LatencyStats>,
    /// The requests that were admitted since the window closed, while no queue is proven.
    pub(super) after: Option<LatencyStats>,
    /// Whether the arrival rate is high enough to explain a queue.
    pub(super) is_surge: bool,
    /// Whether a caller's expensive requests explain a high latency.
    pub(super) has_expensive_caller: bool,
    /// Whether the load consists of sessions that fit the capacity.
    pub(super) has_sessions: bool,
    /// Whether a request waited for a permit during the window.
    pub(super) was_saturated: bool,
    /// Whether no request has waited for many round trips.
    pub(super) is_calm: bool,
    /// Whether the group has been calm for so long that its latency is taken as normal.
    pub(super) is_stale: bool,
    /// The concurrency of the group's classes before the congestion.
    pub(super) baseline_concurrency: f64,
    /// The concurrency that the arriving requests would have at the baseline latency.
    pub(super) offered_concurrency: f64,
}

/// The reason why a group's limit is no longer needed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Resolution {
    /// The high latency was no queue. The classes' concurrency may grow by this factor.
    NoQueue { growth: f64 },
    /// The demand fits the upstream's capacity again.
    Recovered,
}

pub(super) struct AdaptiveLimit {
    state: State,
    /// At least 1. The fraction lets a small limit move in small steps.
    limit: f64,
    pub(super) baseline: Baseline,
    /// What the start of the ramp shows about the latency without a queue.
    slowdown: Option<Estimate>,
    /// The consecutive windows in which latency did not follow a decrease.
    unfollowed_count: u32,
    /// Whether the limit was raised after the previous window.
    was_raised: bool,
    /// How often it was raised with no verdict on a queue.
    raise_count: u32,
    /// The windows that were evaluated in the state `Limiting`.
    limiting_count: u32,
    extra_probe_count: u32,
    /// Whether the latest probe lowered the baseline so much that it may still include a queue.
    is_probe_urgent: bool,
    probe: Probe,
    /// The latest window that was not a probe, and its load.
    latest: Option<LatencyStats>,
    latest_load: f64,
    /// Whether most requests of the latest window timed out, and none has succeeded since.
    is_timing_out: bool,
    /// Whether the latest window had the long queue that a surge leaves in the upstream.
    is_draining: bool,
    /// Whether that queue's throughput has lowered the limit since it was last steered.
    was_bounded: bool,
    suspension: Suspension,
    /// The consecutive probes that did not lower the latency.
    flat_probe_count: u32,
    /// The latest consecutive windows with a high load and no lost request.
    elasticity: Elasticity,
    /// The concurrency that the upstream processed while the backlog of a surge drained.
    drain_concurrency: f64,
}

impl AdaptiveLimit {
    pub(super) fn new(limit: f64, baseline: Baseline) -> Self {
        Self {
            state: State::Onset,
            limit: limit.max(1.0),
            baseline,
            slowdown: None,
            unfollowed_count: 0,
            was_raised: false,
            raise_count: 0,
            limiting_count: 0,
            extra_probe_count: 0,
            is_probe_urgent: false,
            probe: Probe::NEVER,
            latest: None,
            latest_load: TARGET_LOAD,
            is_timing_out: false,
            is_draining: false,
            was_bounded: false,
            suspension: Suspension::Unused,
            flat_probe_count: 0,
            elasticity: Elasticity::default(),
            drain_concurrency: 0.0,
        }
    }

    pub(super) fn get(&self) -> u32 {
        (self.limit + 0.5) as u32
    }

    pub(super) fn get_outside_probe(&self) -> u32 {
        match self.state {
            State::Probing { previous_limit, .. } => previous_limit.round() as u32,
            _ => self.get(),
        }
    }

    pub(super) fn add_permits(&mut self, count: f64) {
        self.set_limit(self.limit + count);
        if let State::Probing { previous_limit, .. } = &mut self.state {
            *previous_limit = (*previous_limit + count).max(1.0);
        }
    }

    pub(super) fn is_onset(&self) -> bool {
        matches!(self.state, State::Onset)
    }

    pub(super) fn get_congestion(&self) -> Congestion {
        match self.state {
            _ if self.is_timing_out => Congestion::TimingOut,
            State::Onset | State::Climbing { .. } => Congestion::Unproven,
            State::Limiting { .. } | State::Probing { .. } => Congestion::Saturated,
        }
    }

    pub(super) fn get_latest_load(&self) -> f64 {
        self.latest_load
    }

    pub(super) fn is_load_high(&self) -> bool {
        self.latest.is_none_or(|latest| self.baseline.compute_load(&latest) > HIGH_LOAD)
    }

    /// Whether a window has been taken under a limit that was set for a queue.
    pub(super) fn has_been_steered(&self) -> bool {
        self.limiting_count > 0
    }

    /// Whether most requests of the latest window were lost.
    pub(super) fn is_overwhelmed(&self) -> bool {
        self.latest.is_some_and(|latest| latest.lost_ratio > OVERWHELMED_RATIO)
    }

    /// Whether a request over the limit would neither distort a probe nor be lost.
    pub(super) fn can_exceed(&self) -> bool {
        self.get_probe_end().is_none() && self.latest.is_some() && !self.is_overwhelmed()
    }

    pub(super) fn record_success(&mut self) {
        self.is_timing_out = false;
    }

    /// Starts a probe if one is due. Returns whether it did.
    pub(super) fn try_start_probe(&mut self, now: Time) -> bool {
        let State::Limiting { peak } = self.state else { return false };
        if !self.probe.is_active(now) || self.is_overwhelmed() || self.limiting_count == 0 {
            return false;
        }
        self.state = State::Probing { previous_limit: self.limit, peak };
        self.set_limit(PROBE_FACTOR * self.limit);
        true
    }

    pub(super) fn get_probe_end(&self) -> Option<Time> {
        matches!(self.state, State::Probing { .. }).then_some(self.probe.ends_at)
    }

    /// Restores the limit, while the requests of a probe finish.
    pub(super) fn on_window_closed(&mut self) {
        if let State::Probing { previous_limit, .. } = self.state {
            self.set_limit(previous_limit);
        }
    }

    pub(super) fn schedule_probe(&mut self, now: Time, hold_seconds: f64) {
        self.probe = if std::mem::take(&mut self.is_probe_urgent) {
            Probe::start_now(now, hold_seconds)
        } else {
            Probe::schedule_next(now, hold_seconds, self.extra_probe_count > 0)
        };
    }

    /// Skips the test for a queue, because there is other evidence of one.
    pub(super) fn start_limiting(&mut self, peak: Option<LatencyStats>) {
        self.state = State::Limiting { peak };
        self.extra_probe_count = EXTRA_PROBE_COUNT;
        self.latest_load = TARGET_LOAD;
    }

    /// Takes a window whose latency may be caused by another class, which has just been throttled.
    pub(super) fn defer_update(&mut self, report: &WindowReport) {
        self.latest = Some(report.stats);
        self.state = State::Climbing { reference: report.stats };
        if report.was_saturated {
            self.set_limit(self.limit.max(DEFERRED_GROWTH * report.stats.concurrency));
        }
    }

    /// Reverts a rise of the baseline, because something other than slower work explains it.
    pub(super) fn discard_slowdown(&mut self) {
        self.baseline.estimate.log_latency = self.baseline.estimate.log_latency.min(0.0);
    }

    /// Earlier windows are no longer comparable, because the membership has changed.
    pub(super) fn forget_comparisons(&mut self) {
        self.latest = None;
        self.elasticity.clear();
        if let State::Limiting { peak } | State::Probing { peak, .. } = &mut self.state {
            *peak = None;
        }
    }

    /// Moves on from a window with no informative sample.
    pub(super) fn skip_window(&mut self, is_calm: bool) -> Option<Resolution> {
        match self.state {
            State::Onset | State::Climbing { .. } => Some(Resolution::NoQueue { growth: 1.0 }),
            _ if is_calm => Some(Resolution::Recovered),
            State::Limiting { peak } | State::Probing { peak, .. } => {
                self.state = State::Limiting { peak };
                None
            }
        }
    }

    /// Takes a finished window. Returns the reason if the limit is no longer needed.
    pub(super) fn update(&mut self, report: &WindowReport) -> Option<Resolution> {
        let stats = report.stats;
        if report.has_expensive_caller {
            // That caller, and not slower work, explains any slowdown that was adopted.
            self.discard_slowdown();
        }
        self.is_draining = (report.is_surge || report.baseline_concurrency == 0.0)
            && !report.has_sessions
            && self.baseline.compute_load(&stats) > DRAINING_LOAD;
        self.is_timing_out = stats.timeout_ratio > OVERWHELMED_RATIO;
        if self.get_probe_end().is_none() {
            self.latest = Some(stats);
        }
        if self.adopt_slower_work(report) {
            return None;
        }
        if stats.lost_ratio > OVERWHELMED_RATIO {
            return self.handle_losses(report);
        }
        self.baseline.update_variance(&stats);
        if detection::is_mixed(report) && !report.has_expensive_caller {
            self.baseline.update_estimate(stats.estimate, 0.0);
            return Some(Resolution::NoQueue { growth: MAX_GROWTH });
        }
        match self.state {
            State::Onset => self.test_for_queue(report.ramp_start.unwrap_or(stats), report),
            State::Climbing { reference } => self.test_for_queue(reference, report),
            State::Limiting { peak } => self.hold_target_load(peak, report),
            State::Probing { previous_limit, peak } => {
                self.finish_probe(previous_limit, report);
                self.state = State::Limiting { peak };
                None
            }
        }
    }

    /// Takes a window in which most requests were lost, so that their latency is unknown.
    fn handle_losses(&mut self, report: &WindowReport) -> Option<Resolution> {
        if self.baseline.estimate.log_latency > 0.0 {
            // The slowdown that was adopted may have been a queue.
            self.baseline.estimate.log_latency /= 2.0;
        }
        if !report.was_saturated && report.stats.estimate.sample_count < MIN_SAMPLE_COUNT {
            return self.skip_window(false);
        }
        self.start_limiting(None);
        self.set_limit(MIN_FACTOR * self.limit.min(report.stats.concurrency));
        None
    }

    fn set_limit(&mut self, limit: f64) {
        self.limit = limit.max(1.0);
    }
}
