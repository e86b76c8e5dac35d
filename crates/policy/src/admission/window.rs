//! A window of samples. It takes in requests, closes, and is evaluated once they have finished.
//!
//! The next window begins only then, so each one reflects the limit that the previous one set.

use super::baseline::Baseline;
use crate::Time;

/// A window takes enough samples for this relative error, within the following bounds.
const TARGET_ERROR: f64 = 0.1;
pub(super) const MIN_SAMPLE_COUNT: f64 = 4.0;
const MAX_SAMPLE_COUNT: f64 = 256.0;
/// A window is open for at least this many latencies.
const MIN_LATENCIES: f64 = 0.5;
/// It closes after this many latencies, even with few samples.
const MAX_LATENCIES: f64 = 3.0;
/// A closed window waits at most this many latencies for its requests, because some never end.
const OVERDUE_LATENCIES: f64 = 8.0;

#[derive(Clone, Copy, Default)]
pub(super) struct Window {
    pub(super) started_at: Time,
    admitted_count: u64,
    concurrency_sum: u64,
    /// `None` while the window is open.
    admitted_since_close: Option<u64>,
}

impl Window {
    pub(super) fn open(now: Time) -> Self {
        Self { started_at: now, ..Self::default() }
    }

    pub(super) fn record_admission(&mut self, concurrency: u32) {
        match &mut self.admitted_since_close {
            Some(count) => *count += 1,
            None => {
                self.admitted_count += 1;
                self.concurrency_sum += u64::from(concurrency);
            }
        }
    }

    pub(super) fn close(&mut self) {
        self.admitted_since_close = Some(0);
    }

    pub(super) fn is_closed(&self) -> bool {
        self.admitted_since_close.is_some()
    }

    /// By Little's law, one latency passes with every `concurrency` admissions.
    pub(super) fn is_overdue(&self, concurrency: u32) -> bool {
        let threshold = OVERDUE_LATENCIES * f64::from(concurrency.max(1));
        self.admitted_since_close.is_some_and(|count| count as f64 > threshold)
    }

    /// Whether the window can close, with `sample_count` samples of about `latency` seconds.
    pub(super) fn can_close(
        &self,
        now: Time,
        sample_count: f64,
        baseline: &Baseline,
        latency: f64,
    ) -> bool {
        let has_enough_samples = sample_count >= get_required_sample_count(baseline);
        let latencies = if has_enough_samples { MIN_LATENCIES } else { MAX_LATENCIES };
        sample_count >= MIN_SAMPLE_COUNT
            && (now - self.started_at).as_secs_f64() >= latencies * latency
    }

    /// The mean number of requests in flight at admission, while the window was open.
    pub(super) fn get_mean_concurrency(&self) -> Option<f64> {
        (self.admitted_count > 0).then(|| self.concurrency_sum as f64 / self.admitted_count as f64)
    }

    /// Admissions per second since the window opened.
    pub(super) fn get_rate(&self, now: Time) -> f64 {
        let count = self.admitted_count + self.admitted_since_close.unwrap_or(0);
        count as f64 / (now - self.started_at).as_secs_f64().max(f64::EPSILON)
    }
}

pub(super) fn get_required_sample_count(baseline: &Baseline) -> f64 {
    baseline.get_sample_count_for(TARGET_ERROR).clamp(MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT)
}
