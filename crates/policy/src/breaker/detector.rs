//! Decides whether the recent results of a class or a route are an outage.

use std::time::Duration;

use super::Options;
use super::window::Window;
use crate::Time;
use crate::failure_counts::FailureCounts;

/// The failure ratio that a total outage must reach in the window.
const OUTAGE_FAILURE_RATIO: f64 = 0.5;
/// The minimum duration of a streak that opens a circuit, so that a restart does not.
const MIN_STREAK_DURATION: Duration = Duration::from_secs(10);
/// A streak ends a partial failure if its probability at the previous failure ratio is below this.
const SIGNIFICANCE_LEVEL: f64 = 1e-9;
/// The level for `Options::streak`. At low traffic there are few streaks to test.
const LOW_TRAFFIC_SIGNIFICANCE_LEVEL: f64 = 1e-4;

/// A sliding window of results, and the current streak of consecutive failures.
#[derive(Debug, Default)]
pub(super) struct OutageDetector {
    window: Window,
    streak_length: u64,
    streak_started_at: Time,
}

impl OutageDetector {
    pub(super) fn record_successes(&mut self, now: Time, options: &Options, count: u64) {
        self.window.add_counts(now, options.window, FailureCounts { total: count, failures: 0 });
        self.streak_length = 0;
    }

    pub(super) fn record_failure(&mut self, now: Time, options: &Options) {
        self.window.add_counts(now, options.window, FailureCounts { total: 1, failures: 1 });
        if self.streak_length == 0 {
            self.streak_started_at = now;
        }
        self.streak_length += 1;
    }

    pub(super) fn get_streak(&self) -> FailureCounts {
        FailureCounts { total: self.streak_length, failures: self.streak_length }
    }

    /// Returns the results that show that requests have stopped succeeding, if they have.
    pub(super) fn detect_outage(&self, now: Time, options: &Options) -> Option<FailureCounts> {
        let ratio = options.failure_ratio.unwrap_or(OUTAGE_FAILURE_RATIO);
        if let Some(counts) = self.detect_failure_ratio(options, ratio)
            && self.is_streak_significant(SIGNIFICANCE_LEVEL)
        {
            return Some(counts);
        }
        let is_long_streak = options.streak.is_some_and(|min| self.streak_length >= min.into())
            && now - self.streak_started_at >= MIN_STREAK_DURATION
            && self.is_streak_significant(LOW_TRAFFIC_SIGNIFICANCE_LEVEL);
        is_long_streak.then(|| self.get_streak())
    }

    /// Returns the window's counts if there are enough, and their failure ratio exceeds `ratio`.
    /// The newest bucket must exceed it too, or an outage that has ended would be detected.
    pub(super) fn detect_failure_ratio(
        &self,
        options: &Options,
        ratio: f64,
    ) -> Option<FailureCounts> {
        let counts = self.window.sum_buckets();
        let is_exceeded = counts.total >= options.min_requests.into()
            && counts.get_failure_ratio() > ratio
            && self.window.get_newest_bucket().get_failure_ratio() > ratio;
        is_exceeded.then_some(counts)
    }

    /// Whether the window has no success, or the streak is too long for independent failures at
    /// the ratio that preceded it. That ratio is estimated with Laplace smoothing.
    fn is_streak_significant(&self, level: f64) -> bool {
        let previous = self.window.sum_buckets() - self.get_streak();
        let ratio = (previous.failures + 1) as f64 / (previous.total + 2) as f64;
        previous.failures == previous.total || ratio.powf(self.streak_length as f64) < level
    }
}
