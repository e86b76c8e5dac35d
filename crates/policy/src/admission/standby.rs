//! The standby limit of a request class that is not congested.
//!
//! Evidence of congestion takes a round trip to arrive. Until then, this limit bounds the backlog
//! that a surge leaves in the upstream. It is generous, and rises while requests are on time.

use serde::{Deserialize, Serialize};

use crate::Time;

/// The limit is at least this multiple of the baseline concurrency.
const BASELINE_FACTOR: f64 = 3.0;
/// Plus this many standard deviations of that concurrency.
const BASELINE_DEVIATIONS: f64 = 2.0;
/// It is also at least this multiple of the highest concurrency that was on time.
const PEAK_FACTOR: f64 = 1.5;
/// The first limit is at most this many standard deviations above the concurrency at that time.
const FIRST_DEVIATIONS: f64 = 4.0;
pub(super) const MIN_STANDBY_LIMIT: u32 = 2;
/// Concurrency is far above the baseline at this multiple of it, plus [`ELEVATED_MARGIN`] requests.
const ELEVATED_FACTOR: f64 = 1.5;
const ELEVATED_MARGIN: f64 = 3.0;
/// The time constant with which a peak is forgotten, in seconds.
const PEAK_MEMORY_SECONDS: f64 = 600.0;
/// The baseline rate and concurrency are taken over this many windows.
const LOAD_WINDOWS: f64 = 8.0;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct StandbyLimit {
    /// Requests per second.
    baseline_rate: f64,
    /// The mean number of requests that the upstream is processing.
    baseline_concurrency: f64,
    window_count: f64,
    /// The part of the limit that peaks have justified.
    peak_limit: f64,
    limit: u32,
    #[serde(skip)]
    decayed_at: Option<Time>,
}

impl StandbyLimit {
    pub(super) fn get(&self) -> u32 {
        self.limit
    }

    pub(super) fn get_baseline_rate(&self) -> f64 {
        self.baseline_rate
    }

    pub(super) fn get_baseline_concurrency(&self) -> f64 {
        self.baseline_concurrency
    }

    /// False while too little is known about the baseline concurrency.
    pub(super) fn is_far_above_baseline(&self, concurrency: u32) -> bool {
        self.baseline_rate > 0.0
            && f64::from(concurrency)
                > ELEVATED_FACTOR * self.baseline_concurrency + ELEVATED_MARGIN
    }

    pub(super) fn record_window(&mut self, now: Time, rate: f64, concurrency: f64) {
        self.window_count = LOAD_WINDOWS.min(self.window_count + 1.0);
        self.baseline_rate += (rate - self.baseline_rate) / self.window_count;
        self.baseline_concurrency += (concurrency - self.baseline_concurrency) / self.window_count;
        let elapsed = now - self.decayed_at.replace(now).unwrap_or(now);
        self.set_peak_limit(self.peak_limit * (-elapsed.as_secs_f64() / PEAK_MEMORY_SECONDS).exp());
    }

    /// Sets the baseline values, unless they are known.
    pub(super) fn assume_baseline_load(&mut self, rate: f64, concurrency: f64) {
        if self.baseline_rate == 0.0 {
            self.baseline_rate = rate;
            self.baseline_concurrency = concurrency;
        }
    }

    /// The requests in flight at the first baseline may be a backlog, so the limit only allows for
    /// the random variation of their number.
    pub(super) fn record_first_concurrency(&mut self, concurrency: f64) {
        let margin = FIRST_DEVIATIONS * concurrency.sqrt();
        self.raise_to((concurrency + margin).min(PEAK_FACTOR * concurrency));
    }

    pub(super) fn record_harmless_peak(&mut self, concurrency: f64) {
        self.raise_to(PEAK_FACTOR * concurrency);
    }

    /// Allows the concurrency that the baseline rate has at a new `hold_seconds`.
    pub(super) fn allow_baseline_rate(&mut self, hold_seconds: f64) {
        self.raise_to(PEAK_FACTOR * self.baseline_rate * hold_seconds);
    }

    pub(super) fn raise_to(&mut self, limit: f64) {
        self.set_peak_limit(self.peak_limit.max(limit));
    }

    /// Forgets all peaks above `concurrency`, at which the upstream was saturated.
    pub(super) fn record_saturation(&mut self, concurrency: f64) {
        self.set_peak_limit(PEAK_FACTOR * concurrency);
    }

    fn set_peak_limit(&mut self, peak_limit: f64) {
        let baseline = self.baseline_concurrency;
        let baseline_limit = BASELINE_FACTOR * baseline + BASELINE_DEVIATIONS * baseline.sqrt();
        self.peak_limit = peak_limit;
        self.limit = (peak_limit.max(baseline_limit).round() as u32).max(MIN_STANDBY_LIMIT);
    }
}
