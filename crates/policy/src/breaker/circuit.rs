//! The state machine of one request class.

use std::time::Duration;

use fastrand::Rng;

use super::call::{BreakerPermit, FailureCause};
use super::callers::FailingCallers;
use super::detector::OutageDetector;
use super::step::{RecoveryStep, StepDecision};
use super::{Options, State, Transition};
use crate::Time;
use crate::failure_counts::FailureCounts;

/// It doubles after each failed recovery, so a backoff is never much longer than the outage so far.
const INITIAL_BACKOFF: Duration = Duration::from_secs(1);
/// The interval between recovery probes while connections are refused.
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// Backpressure is not a failure for this long after a success.
const BACKPRESSURE_GRACE_PERIOD: Duration = Duration::from_secs(10);
/// The consecutive failures of its own that open a class during an outage of the route.
const ROUTE_OUTAGE_STREAK: u64 = 3;

/// The circuit of one request class.
///
/// Invariant: outside `Closed`, a request is admitted within a bounded time, even if previous
/// permits are never returned.
#[derive(Debug, Default)]
pub(super) struct Circuit {
    phase: Phase,
    /// The breaker's epoch when `phase` began. A permit from an earlier epoch is outdated.
    pub(super) epoch: u64,
    pub(super) last_used_at: Time,
    /// Whether it has been open during the current outage of the route.
    pub(super) is_in_route_outage: bool,
    backoff: Duration,
    /// Whether it has reopened with an unchanged backoff, and no probe has succeeded since.
    pub(super) is_repeating: bool,
    /// The failure cause that opened it.
    cause: Option<FailureCause>,
    ignores_backpressure_until: Time,
    detector: OutageDetector,
    callers: FailingCallers,
}

#[derive(Debug, Default)]
enum Phase {
    #[default]
    Closed,
    Open {
        until: Time,
    },
    /// Open because connections are refused. Probes cost the upstream nothing, so there is no
    /// backoff, and the first success closes the circuit.
    Unreachable {
        next_probe_at: Time,
    },
    HalfOpen(RecoveryStep),
}

impl Circuit {
    pub(super) fn get_state(&self) -> State {
        match &self.phase {
            Phase::Closed => State::Closed,
            Phase::Open { .. } | Phase::Unreachable { .. } => State::Open,
            Phase::HalfOpen(step) => State::HalfOpen(step.ratio),
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Closed)
    }

    /// Begins the first recovery step if the backoff has elapsed.
    pub(super) fn poll_backoff(&mut self, now: Time, options: &Options) -> Option<Transition> {
        matches!(self.phase, Phase::Open { until } if now >= until)
            .then(|| self.begin_step(now, options, 0))
    }

    /// Admits a request and returns whether it is in a step's sample, or returns the retry delay.
    pub(super) fn try_acquire(
        &mut self,
        now: Time,
        rng: &mut Rng,
        caller_hash: u64,
    ) -> Result<bool, Duration> {
        match &mut self.phase {
            Phase::Closed => Ok(false),
            _ if !self.callers.is_affected(caller_hash) => Ok(false),
            Phase::Open { until } => Err(*until - now),
            Phase::Unreachable { next_probe_at } if now < *next_probe_at => {
                Err(*next_probe_at - now)
            }
            Phase::Unreachable { next_probe_at } => {
                *next_probe_at = now + self.backoff;
                Ok(false)
            }
            Phase::HalfOpen(step) => step.try_acquire(now, rng),
        }
    }

    /// Records that the request of `permit` ended with neither a success nor a failure.
    pub(super) fn cancel_permit(&mut self, permit: &BreakerPermit) {
        if let Phase::HalfOpen(step) = &mut self.phase
            && permit.is_sample
            && permit.epoch >= self.epoch
        {
            step.cancel_sample();
        }
    }

    /// Whether a failure is backpressure from a class that also succeeds. Admission handles that.
    pub(super) fn is_load_shedding(&self, now: Time, cause: Option<FailureCause>) -> bool {
        cause == Some(FailureCause::Backpressure) && now < self.ignores_backpressure_until
    }

    /// Whether a failure of `caller_hash` says nothing about other callers' requests.
    pub(super) fn is_caller_fault(&self, now: Time, caller_hash: u64) -> bool {
        self.callers.is_caller_fault(now, caller_hash)
    }

    pub(super) fn record_successes(
        &mut self,
        now: Time,
        options: &Options,
        permit: &BreakerPermit,
        count: u64,
    ) -> Option<Transition> {
        let caller_hash = permit.request.caller_hash;
        self.ignores_backpressure_until = now + BACKPRESSURE_GRACE_PERIOD;
        match self.phase {
            Phase::Closed => {
                self.callers.record_success(now, caller_hash);
                self.detector.record_successes(now, options, count);
                None
            }
            // A slow upstream sheds excess requests before it completes the first that it accepted.
            Phase::Open { .. } if self.cause == Some(FailureCause::Backpressure) => {
                Some(self.close())
            }
            _ if permit.epoch < self.epoch => None,
            Phase::HalfOpen(_) if self.callers.is_affected(caller_hash) => {
                self.record_step_result(now, options, permit, false)
            }
            _ => {
                self.callers.record_success(now, caller_hash);
                Some(self.close())
            }
        }
    }

    /// Records a failure of a current permit. `is_route_outage` lowers the threshold for opening.
    pub(super) fn record_failure(
        &mut self,
        now: Time,
        options: &Options,
        permit: &BreakerPermit,
        cause: Option<FailureCause>,
        is_route_outage: bool,
    ) -> Option<Transition> {
        let caller_hash = permit.request.caller_hash;
        let was_affected = self.callers.is_affected(caller_hash);
        let is_caller_fault = self.is_caller_fault(now, caller_hash);
        self.callers.record_failure(caller_hash);
        let is_refused = cause == Some(FailureCause::ConnectionRefused);
        let single_failure = FailureCounts { total: 1, failures: 1 };
        match self.phase {
            Phase::Closed if is_caller_fault => None,
            Phase::Closed => {
                self.detector.record_failure(now, options);
                let counts = self.detect_failure(now, options, is_route_outage)?;
                if !self.callers.is_affected(caller_hash) {
                    return None;
                }
                let backoff = self.open(now, options, cause, INITIAL_BACKOFF);
                let FailureCounts { failures: failure_count, total: request_count } = counts;
                Some(Transition::Opened { failure_count, request_count, backoff })
            }
            Phase::Unreachable { .. } if is_refused => None,
            _ if !was_affected => None,
            Phase::Unreachable { .. } => Some(self.reopen(now, options, cause, single_failure)),
            _ if is_refused => Some(self.reopen(now, options, cause, single_failure)),
            _ => {
                self.cause = cause;
                self.record_step_result(now, options, permit, true)
            }
        }
    }

    /// Shortens the recovery, because another class has ended the route's outage.
    pub(super) fn end_route_outage(&mut self, now: Time) -> Option<Transition> {
        if !std::mem::take(&mut self.is_in_route_outage) {
            return None;
        }
        match &mut self.phase {
            Phase::Unreachable { .. } => return Some(self.close()),
            Phase::Open { until } => *until = now,
            Phase::Closed | Phase::HalfOpen(_) => {}
        }
        None
    }

    fn detect_failure(
        &self,
        now: Time,
        options: &Options,
        is_route_outage: bool,
    ) -> Option<FailureCounts> {
        let streak = self.detector.get_streak();
        options
            .failure_ratio
            .and_then(|ratio| self.detector.detect_failure_ratio(options, ratio))
            .or_else(|| self.detector.detect_outage(now, options))
            .or((is_route_outage && streak.total >= ROUTE_OUTAGE_STREAK).then_some(streak))
    }

    fn record_step_result(
        &mut self,
        now: Time,
        options: &Options,
        permit: &BreakerPermit,
        is_failure: bool,
    ) -> Option<Transition> {
        let Phase::HalfOpen(step) = &mut self.phase else { return None };
        let decision = step.record_result(now, options, permit.is_sample, is_failure);
        let RecoveryStep { index, results, .. } = *step;
        match decision {
            StepDecision::Continue => None,
            StepDecision::Advance => Some(self.begin_step(now, options, index + 1)),
            StepDecision::Reopen => Some(self.reopen(now, options, self.cause, results)),
        }
    }

    /// Returns the delay before the first recovery probe.
    fn open(
        &mut self,
        now: Time,
        options: &Options,
        cause: Option<FailureCause>,
        backoff: Duration,
    ) -> Duration {
        self.cause = cause;
        if cause == Some(FailureCause::ConnectionRefused) {
            self.backoff = PROBE_INTERVAL.min(options.max_open);
            self.phase = Phase::Unreachable { next_probe_at: now + self.backoff };
        } else {
            self.backoff = backoff.min(options.max_open);
            self.phase = Phase::Open { until: now + self.backoff };
        }
        self.backoff
    }

    fn reopen(
        &mut self,
        now: Time,
        options: &Options,
        cause: Option<FailureCause>,
        counts: FailureCounts,
    ) -> Transition {
        let previous_backoff = self.backoff;
        let is_first_step = matches!(self.phase, Phase::HalfOpen(RecoveryStep { index: 0, .. }));
        let backoff = self.open(now, options, cause, previous_backoff.saturating_mul(2));
        self.is_repeating = is_first_step && backoff == previous_backoff;
        Transition::Reopened {
            failure_count: counts.failures,
            request_count: counts.total,
            backoff,
        }
    }

    fn begin_step(&mut self, now: Time, options: &Options, index: usize) -> Transition {
        self.is_repeating &= index == 0;
        let Some(step) = RecoveryStep::new(now, options, index) else { return self.close() };
        let transition = Transition::Stepped { ratio: step.ratio };
        self.phase = Phase::HalfOpen(step);
        transition
    }

    fn close(&mut self) -> Transition {
        self.phase = Phase::Closed;
        self.is_repeating = false;
        self.detector = OutageDetector::default();
        Transition::Closed
    }
}
