//! Canary rollout: routes a growing ratio of callers to a new version, and rolls back if it is
//! significantly worse than the baseline.

use std::fmt;
use std::time::Duration;

use crate::event_queue::EventQueue;
use crate::failure_attribution::FailureAttribution;
use crate::failure_counts::FailureCounts;
use crate::{Outcome, Time, hash};

/// The G-test log-likelihood ratio required for a rollback. Chance reaches it in fewer than one in
/// ten million tests. Only the early tests of a step are at risk: later, noise cannot reach
/// [`MAX_FAILURE_FACTOR`].
const MIN_LOG_LIKELIHOOD_RATIO: f64 = 16.0;
/// Fewer failures than this may be one transient fault, whatever their significance.
const MIN_FAILURE_COUNT: u64 = 10;
/// The canary is worse above this multiple of the baseline's failure ratio, plus a margin.
const MAX_FAILURE_FACTOR: f64 = 2.0;
/// It is also worse if its success ratio is lower by this factor, which remains reachable when most
/// baseline requests fail.
const MAX_SUCCESS_DIVISOR: f64 = 2.0;
/// The margin on the error ratio, which matters when the baseline has no errors.
const ERROR_MARGIN: f64 = 0.01;
/// The margin on the ratio of slow requests, wider because a new version starts with cold caches.
const SLOW_MARGIN: f64 = 0.1;
/// Counts are halved at this many canary requests, so that early successes cannot hide a later
/// fault.
const DECAY_REQUEST_COUNT: u64 = 4000;
/// The slow threshold is based on this quantile of baseline latency, to detect a slower tail too.
const QUANTILE: f64 = 0.9;
/// The maximum relative change of the quantile estimate per request.
const QUANTILE_STEP: f64 = 0.1;
/// Lower bound on the estimate, because a multiplicative step cannot raise it from zero.
const MIN_QUANTILE_SECONDS: f64 = 0.0001;
/// A request is slow above this multiple of the quantile, plus [`SLOW_TOLERANCE_SECONDS`].
const SLOW_FACTOR: f64 = 1.5;
/// Latency that a longer network path may add, and that users do not notice.
const SLOW_TOLERANCE_SECONDS: f64 = 0.002;

/// The schedule of a rollout.
#[derive(Clone, Debug, PartialEq)]
pub struct CanaryOptions {
    /// Ascending ratios of callers, from 0 to 1. The last one applies indefinitely.
    pub steps: Vec<f64>,
    /// The duration of each step.
    pub step_interval: Duration,
}

impl Default for CanaryOptions {
    fn default() -> Self {
        Self { steps: vec![0.01, 0.1, 0.5, 1.0], step_interval: Duration::from_secs(300) }
    }
}

/// Which version serves a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CanaryGroup {
    /// The current version.
    Baseline,
    /// The new version.
    Canary,
}

/// A state change of a rollout. Ratios are from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CanaryEvent {
    /// The rollout advanced to a new step.
    Stepped {
        /// The ratio of callers on the canary.
        ratio: f64,
    },
    /// The canary had a significantly higher error ratio.
    RolledBackForErrors {
        /// The canary's ratio of failed requests.
        canary: f64,
        /// The baseline's ratio of failed requests.
        baseline: f64,
    },
    /// The canary had a significantly higher ratio of slow requests.
    RolledBackForLatency {
        /// The canary's ratio of slow requests.
        canary: f64,
        /// The baseline's ratio of slow requests.
        baseline: f64,
    },
}

impl CanaryEvent {
    /// The event name in metrics.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Stepped { .. } => "stepped",
            Self::RolledBackForErrors { .. } => "rolled_back_errors",
            Self::RolledBackForLatency { .. } => "rolled_back_latency",
        }
    }
}

impl fmt::Display for CanaryEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (symptom, canary, baseline) = match *self {
            Self::Stepped { ratio } => {
                return write!(f, "receives {:.1}% of callers", ratio * 100.0);
            }
            Self::RolledBackForErrors { canary, baseline } => ("failed", canary, baseline),
            Self::RolledBackForLatency { canary, baseline } => ("were slow", canary, baseline),
        };
        write!(
            f,
            "rolled back: {:.1}% of canary requests {symptom}, versus {:.1}% of baseline requests",
            canary * 100.0,
            baseline * 100.0
        )
    }
}

/// The state of one rollout.
///
/// Invariants: a caller on the canary stays there as the ratio grows, and a rollback is final.
#[derive(Debug)]
pub struct Canary {
    options: CanaryOptions,
    started_at: Time,
    is_rolled_back: bool,
    pinned_ratio: Option<f64>,
    /// The step under analysis. Each step is analysed separately, because mixing periods with
    /// different ratios would attribute to the canary a fault that both groups had in one period.
    step_index: Option<usize>,
    error_analysis: CanaryAnalysis,
    latency_analysis: CanaryAnalysis,
    /// The estimate of the baseline's latency at [`QUANTILE`].
    baseline_quantile_seconds: Option<f64>,
    events: EventQueue<CanaryEvent>,
}

impl Canary {
    /// Starts a rollout, or resumes one from its stored `started_at` and `is_rolled_back`.
    pub fn new(options: CanaryOptions, started_at: Time, is_rolled_back: bool) -> Self {
        Self {
            options,
            started_at,
            is_rolled_back,
            pinned_ratio: None,
            step_index: None,
            error_analysis: CanaryAnalysis::default(),
            latency_analysis: CanaryAnalysis::default(),
            baseline_quantile_seconds: None,
            events: EventQueue::new(),
        }
    }

    /// Replaces the schedule. The start time and any rollback are preserved.
    pub fn reconfigure(&mut self, options: CanaryOptions) {
        self.options = options;
    }

    /// Overrides the scheduled ratio, or removes the override with `None`. Analysis continues, so a
    /// worse canary is still rolled back.
    pub fn set_pinned_ratio(&mut self, ratio: Option<f64>) {
        if std::mem::replace(&mut self.pinned_ratio, ratio) != ratio {
            self.error_analysis = CanaryAnalysis::default();
            self.latency_analysis = CanaryAnalysis::default();
        }
    }

    /// Whether the rollout was rolled back.
    pub fn is_rolled_back(&self) -> bool {
        self.is_rolled_back
    }

    /// The ratio of callers on the canary, from 0 to 1.
    pub fn get_ratio(&self, now: Time) -> f64 {
        let scheduled_ratio = self.options.steps.get(self.get_step_index(now)).copied();
        self.pinned_ratio.or(scheduled_ratio).filter(|_| !self.is_rolled_back).unwrap_or(0.0)
    }

    /// The group of `caller`. Gateways with the same start time agree on it.
    pub fn get_group(&self, now: Time, caller: u64) -> CanaryGroup {
        if hash::is_sampled(caller, "canary", self.get_ratio(now)) {
            CanaryGroup::Canary
        } else {
            CanaryGroup::Baseline
        }
    }

    /// Records the outcome of a request in either `group`, and rolls back if the canary is
    /// significantly worse.
    pub fn record_outcome(
        &mut self,
        now: Time,
        group: CanaryGroup,
        caller: u64,
        outcome: Outcome,
        latency: Duration,
    ) {
        if self.is_rolled_back || outcome == Outcome::Ignored {
            return;
        }
        self.advance_step(now);
        let latency_seconds = latency.as_secs_f64();
        let is_slow = self.baseline_quantile_seconds.is_some_and(|quantile| {
            latency_seconds > quantile * SLOW_FACTOR + SLOW_TOLERANCE_SECONDS
        });
        if group == CanaryGroup::Baseline && outcome == Outcome::Success {
            self.update_quantile(latency_seconds);
        }

        let is_failure = matches!(outcome, Outcome::Failure | Outcome::Timeout);
        if outcome != Outcome::Abandoned {
            self.error_analysis.record_result(now, group, caller, is_failure);
        }
        if is_slow || outcome == Outcome::Success {
            self.latency_analysis.record_result(now, group, caller, is_slow);
        }
        if is_failure
            && let Some(FailureRatios { canary, baseline }) =
                self.error_analysis.detect_regression(ERROR_MARGIN)
        {
            self.roll_back(CanaryEvent::RolledBackForErrors { canary, baseline });
        } else if is_slow
            && let Some(FailureRatios { canary, baseline }) =
                self.latency_analysis.detect_regression(SLOW_MARGIN)
        {
            self.roll_back(CanaryEvent::RolledBackForLatency { canary, baseline });
        }
    }

    /// Removes and returns the pending events, oldest first.
    pub fn drain_events(&mut self) -> impl Iterator<Item = CanaryEvent> {
        self.events.drain()
    }

    fn get_step_index(&self, now: Time) -> usize {
        let last_index = self.options.steps.len().saturating_sub(1);
        let index =
            (now - self.started_at).as_nanos().checked_div(self.options.step_interval.as_nanos());
        index.map_or(last_index, |index| index.min(last_index as u128) as usize)
    }

    fn advance_step(&mut self, now: Time) {
        let step_index = Some(self.get_step_index(now));
        if step_index > self.step_index {
            self.step_index = step_index;
            self.error_analysis.counts = Default::default();
            self.latency_analysis.counts = Default::default();
            self.events.push(CanaryEvent::Stepped { ratio: self.get_ratio(now) });
        }
    }

    /// Stochastic approximation of a quantile, with multiplicative steps. Increases and decreases
    /// cancel when [`QUANTILE`] of the requests are faster than the estimate.
    fn update_quantile(&mut self, latency_seconds: f64) {
        let estimate =
            self.baseline_quantile_seconds.unwrap_or(latency_seconds).max(MIN_QUANTILE_SECONDS);
        let direction = if latency_seconds > estimate { QUANTILE } else { QUANTILE - 1.0 };
        self.baseline_quantile_seconds = Some(estimate * (1.0 + QUANTILE_STEP * direction));
    }

    fn roll_back(&mut self, event: CanaryEvent) {
        self.is_rolled_back = true;
        self.events.push(event);
    }
}

/// Counts one type of failure in both groups over the same period. Indexed by [`CanaryGroup`].
#[derive(Debug, Default)]
struct CanaryAnalysis {
    counts: [FailureCounts; 2],
    /// Group assignment is sticky, so one caller's invalid requests would all count against its
    /// group.
    attribution: [FailureAttribution; 2],
}

struct FailureRatios {
    canary: f64,
    baseline: f64,
}

impl CanaryAnalysis {
    fn record_result(&mut self, now: Time, group: CanaryGroup, caller: u64, is_failure: bool) {
        if self.attribution[group as usize].attribute_result(now, caller, is_failure) {
            self.counts[group as usize].record_result(is_failure);
        }
        if self.counts[CanaryGroup::Canary as usize].total >= DECAY_REQUEST_COUNT {
            self.counts = self.counts.map(|counts| FailureCounts {
                total: counts.total / 2,
                failures: counts.failures / 2,
            });
        }
    }

    /// Both failure ratios, if their difference is large and statistically significant.
    fn detect_regression(&self, margin: f64) -> Option<FailureRatios> {
        let [baseline, canary] = self.counts;
        let ratios = FailureRatios {
            canary: canary.get_failure_ratio(),
            baseline: baseline.get_failure_ratio(),
        };
        let failure_bound = ratios.baseline * MAX_FAILURE_FACTOR;
        let success_bound = 1.0 - (1.0 - ratios.baseline) / MAX_SUCCESS_DIVISOR;
        let is_regression = canary.failures >= MIN_FAILURE_COUNT
            && ratios.canary > failure_bound.min(success_bound) + margin
            && canary.get_log_likelihood_ratio(baseline) > MIN_LOG_LIKELIHOOD_RATIO;
        is_regression.then_some(ratios)
    }
}
