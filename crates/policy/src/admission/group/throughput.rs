//! The highest rate at which a group's requests have completed, like BBR's delivery rate.
//!
//! A latency sample takes as long as the upstream's queue is, but this rate is known after one
//! baseline latency. Weighted by that latency, it is the number of requests being processed.

use crate::Time;

pub(super) struct PeakThroughput {
    interval_started_at: Time,
    /// The sum of the baseline hold times of the requests that completed in the interval.
    work_seconds: f64,
    /// In seconds of work per second. `None` until an interval has ended.
    peak: Option<f64>,
}

impl PeakThroughput {
    pub(super) fn new(now: Time) -> Self {
        Self { interval_started_at: now, work_seconds: 0.0, peak: None }
    }

    pub(super) fn get(&self) -> Option<f64> {
        self.peak
    }

    pub(super) fn record_completion(&mut self, work_seconds: f64) {
        self.work_seconds += work_seconds;
    }

    /// Ends the current interval, if it has lasted `interval_seconds`.
    pub(super) fn update(&mut self, now: Time, interval_seconds: f64) {
        let elapsed = (now - self.interval_started_at).as_secs_f64();
        if elapsed > interval_seconds {
            let throughput = std::mem::take(&mut self.work_seconds) / elapsed;
            self.peak = Some(self.peak.unwrap_or_default().max(throughput));
            self.interval_started_at = now;
        }
    }
}
