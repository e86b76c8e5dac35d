//! One step of a half-open circuit's recovery.

use std::time::Duration;

use fastrand::Rng;

use super::Options;
use crate::Time;
use crate::failure_counts::FailureCounts;

/// A step admits a request at this interval whatever its ratio. Rejecting more of a class with
/// little traffic would spare the upstream nothing.
const ADMISSION_INTERVAL: Duration = Duration::from_millis(50);
/// The time after which a probe of the first step that is still in flight no longer blocks the
/// next.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// The number of results on which a step after the first is evaluated.
const SAMPLE_SIZE: u64 = 10;
/// A step cannot fail on fewer results, so a partial failure rarely extends the backoff.
const MIN_FAILED_SAMPLE_SIZE: u64 = 3;

/// A step is evaluated on the first requests that it admits, not on the first that complete,
/// because successes complete before timeouts do.
#[derive(Debug)]
pub(super) struct RecoveryStep {
    pub(super) index: usize,
    pub(super) ratio: f64,
    pub(super) results: FailureCounts,
    /// The number of sampled requests that are in flight or in `results`.
    sample_count: u64,
    /// From this time, any result counts, and the step is evaluated on the results that it has.
    deadline: Time,
    next_probe_at: Time,
    /// Until this time, a probe of the first step is in flight, and no other is admitted.
    blocked_until: Time,
}

/// The result of a step's evaluation.
pub(super) enum StepDecision {
    Continue,
    Advance,
    Reopen,
}

impl RecoveryStep {
    /// Returns `None` if `index` is past the last step.
    pub(super) fn new(now: Time, options: &Options, index: usize) -> Option<Self> {
        Some(Self {
            index,
            ratio: *options.steps.get(index)?,
            results: FailureCounts::default(),
            sample_count: 0,
            deadline: now + options.max_step,
            next_probe_at: now,
            blocked_until: Time::default(),
        })
    }

    /// Admits a request and returns whether it is in the sample, or returns the retry delay.
    pub(super) fn try_acquire(&mut self, now: Time, rng: &mut Rng) -> Result<bool, Duration> {
        if now < self.blocked_until || now < self.next_probe_at && rng.f64() >= self.ratio {
            return Err(ADMISSION_INTERVAL);
        }
        if now >= self.next_probe_at {
            self.next_probe_at = now + ADMISSION_INTERVAL;
        }
        if self.index == 0 {
            self.blocked_until = now + PROBE_TIMEOUT;
        }
        let is_sample = self.index == 0 || self.sample_count < SAMPLE_SIZE;
        self.sample_count += u64::from(is_sample);
        Ok(is_sample)
    }

    /// Releases a sampled request that ended without a result, so that another replaces it.
    pub(super) fn cancel_sample(&mut self) {
        self.sample_count = self.sample_count.saturating_sub(1);
        self.blocked_until = Time::default();
    }

    pub(super) fn record_result(
        &mut self,
        now: Time,
        options: &Options,
        is_sample: bool,
        is_failure: bool,
    ) -> StepDecision {
        let is_overdue = now >= self.deadline;
        if !is_sample && !is_overdue {
            return StepDecision::Continue;
        }
        self.blocked_until = Time::default();
        self.results.record_result(is_failure);
        if self.index > 0 && self.results.total < SAMPLE_SIZE && !is_overdue {
            return StepDecision::Continue;
        }
        let are_all_failures = self.results.failures == self.results.total;
        let (is_failing, min_result_count) = match options.failure_ratio {
            _ if self.index == 0 => (are_all_failures, MIN_FAILED_SAMPLE_SIZE),
            Some(ratio) => (self.results.get_failure_ratio() > ratio, MIN_FAILED_SAMPLE_SIZE),
            None => (are_all_failures, SAMPLE_SIZE),
        };
        if !is_failing {
            StepDecision::Advance
        } else if self.results.total >= min_result_count {
            StepDecision::Reopen
        } else {
            StepDecision::Continue
        }
    }
}
