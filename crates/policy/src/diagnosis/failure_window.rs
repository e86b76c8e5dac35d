//! Detects a high failure ratio, in a window that grows as the request rate falls.

use std::collections::VecDeque;
use std::time::Duration;

use super::text::{format_count, format_ratio};
use crate::Time;

const MIN_WINDOW: Duration = Duration::from_secs(3);
/// Recovery is noticed within this time, unless there are very few requests.
const MAX_WINDOW: Duration = Duration::from_secs(8);
/// The window of a sensitive detector extends this far to find `MIN_SPARSE_COUNT` requests.
const MAX_SPARSE_WINDOW: Duration = Duration::from_mins(1);
const MIN_SPARSE_COUNT: f64 = 5.0;
/// The baseline is taken over about this many requests.
const BASELINE_REQUEST_COUNT: f64 = 10_000.0;

/// Both thresholds are halved while the detector is active, which provides hysteresis.
#[derive(Clone, Copy)]
pub(super) struct FailureThreshold {
    pub min_count: f64,
    pub min_ratio: f64,
    /// Whether a few requests in a long time are enough evidence.
    pub is_sensitive: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct FailureCounts {
    pub total: f64,
    pub failed: f64,
}

impl FailureCounts {
    pub(super) fn add(&mut self, other: Self) {
        self.total += other.total;
        self.failed += other.failed;
    }

    pub(super) fn get_ratio(self) -> f64 {
        self.failed / self.total.max(1.0)
    }
}

/// The evidence of a detection.
#[derive(Clone, Copy, Default)]
pub(super) struct FailureReport {
    pub current: FailureCounts,
    pub baseline: FailureCounts,
}

impl FailureReport {
    pub(super) fn describe(self) -> String {
        let FailureCounts { total, failed } = self.current;
        let mut text =
            format!("{} of the last {} failed", format_count(failed), format_count(total));
        if self.baseline.total >= MIN_SPARSE_COUNT {
            text += &format!(", against {} before", format_ratio(self.baseline.get_ratio()));
        }
        text + "."
    }
}

#[derive(Default)]
pub(super) struct FailureWindow {
    /// The samples that had requests, newest first.
    samples: VecDeque<(Time, FailureCounts)>,
    baseline: FailureCounts,
    is_active: bool,
}

impl FailureWindow {
    pub(super) fn update(
        &mut self,
        now: Time,
        counts: FailureCounts,
        threshold: FailureThreshold,
    ) -> Option<FailureReport> {
        if counts.total > 0.0 {
            self.samples.push_front((now, counts));
        }
        let required_count = 3.0 * threshold.min_count / threshold.min_ratio;
        let mut current = FailureCounts::default();
        let mut sample_count = 0;
        for &(time, counts) in &self.samples {
            let age = now - time;
            let is_sparse = threshold.is_sensitive && current.total < MIN_SPARSE_COUNT;
            let is_in_window = age < MIN_WINDOW
                || age < MAX_WINDOW && current.total < required_count
                || age < MAX_SPARSE_WINDOW && is_sparse;
            if !is_in_window {
                break;
            }
            current.add(counts);
            sample_count += 1;
        }
        let scale = if self.is_active { 0.5 } else { 1.0 };
        let has_only_failures = current.failed > 0.0 && current.failed >= current.total;
        self.is_active = threshold.is_sensitive && has_only_failures
            || current.failed >= scale * threshold.min_count
                && current.get_ratio() >= scale * threshold.min_ratio;
        for (_, expired) in self.samples.split_off(sample_count) {
            if expired.failed == 0.0 || !self.is_active {
                self.baseline.add(expired);
            }
        }
        let excess = (self.baseline.total / BASELINE_REQUEST_COUNT).max(1.0);
        self.baseline.total /= excess;
        self.baseline.failed /= excess;
        self.is_active.then_some(FailureReport { current, baseline: self.baseline })
    }
}
