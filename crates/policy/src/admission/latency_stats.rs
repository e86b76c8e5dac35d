//! Statistics of a window of samples, for one request class or pooled over several.
//!
//! Latencies are averaged as logarithms. Those are nearly normal even if latency has a heavy tail,
//! so few samples suffice, and a request that never ends cannot dominate the others.

use super::baseline::{Baseline, Estimate};
use super::samples::{Sample, SampleState};
use crate::Time;

/// Lower latencies count as this many seconds. They are mostly scheduling noise.
pub(super) const MIN_LATENCY: f64 = 0.003;
/// A response is on time up to this multiple of the typical baseline latency.
pub(super) const ON_TIME_FACTOR: f64 = 1.1;
/// A window is complete with this ratio of unfinished requests, if all are older than the mean.
const MAX_UNFINISHED_RATIO: f64 = 0.1;
/// The queue delay, relative to the mean latency, for which `mix_skew` is exact.
const REFERENCE_DELAY: f64 = 0.25;

/// An unfinished request counts at its age. Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct LatencyStats {
    /// For pooled statistics, the latency is relative to each class's baseline.
    pub(super) estimate: Estimate,
    /// The variance of the logarithm of latency within a class.
    pub(super) variance: f64,
    pub(super) degrees_of_freedom: f64,
    /// How much more a queue delay moves the geometric mean than the arithmetic mean, because of
    /// the differences between classes. It is 1 for a single class.
    pub(super) mix_skew: f64,
    pub(super) mean_latency: f64,
    /// Of the fastest success. It is infinite if there is none, and for pooled statistics.
    pub(super) min_latency: f64,
    /// The mean number of requests in flight at admission, the admitted one included.
    pub(super) concurrency: f64,
    pub(super) peak_concurrency: f64,
    pub(super) success_ratio: f64,
    pub(super) on_time_ratio: f64,
    /// The ratio of requests that timed out, or were already late when they were cancelled.
    pub(super) lost_ratio: f64,
    pub(super) timeout_ratio: f64,
    unfinished_ratio: f64,
    has_young_unfinished: bool,
}

/// The statistics of one class, and the baseline to normalize them by.
#[derive(Clone, Copy)]
pub(super) struct ClassStats {
    pub(super) stats: LatencyStats,
    pub(super) baseline: Baseline,
}

impl LatencyStats {
    /// Returns `None` if no sample is informative. A failure or a cancellation is only a lower
    /// bound on the latency, so it is omitted unless it came after `typical_latency`.
    pub(super) fn from_samples<'a>(
        samples: impl Iterator<Item = &'a Sample>,
        now: Time,
        age_scale: f64,
        typical_latency: Option<f64>,
    ) -> Option<Self> {
        let [mut count, mut latency_sum, mut log_sum, mut squared_log_sum] = [0.0; 4];
        let [mut succeeded, mut on_time, mut abandoned, mut timed_out, mut unfinished] = [0.0; 5];
        let mut concurrency_sum = 0.0;
        let mut peak_concurrency = 0;
        let mut min_latency = f64::INFINITY;
        let mut min_unfinished_age = f64::INFINITY;
        let on_time_limit =
            typical_latency.map_or(f64::INFINITY, |typical| ON_TIME_FACTOR * typical);
        for sample in samples {
            let latency = sample.get_latency(now, age_scale);
            match sample.state {
                SampleState::InFlight => {
                    unfinished += 1.0;
                    min_unfinished_age = min_unfinished_age.min(latency);
                }
                SampleState::Succeeded => {
                    succeeded += 1.0;
                    min_latency = min_latency.min(latency);
                    on_time += f64::from(latency <= on_time_limit);
                }
                SampleState::TimedOut => timed_out += 1.0,
                SampleState::Abandoned if latency > on_time_limit => abandoned += 1.0,
                SampleState::Failed if latency > on_time_limit => {}
                _ => continue,
            }
            let log_latency = latency.max(MIN_LATENCY).ln();
            count += 1.0;
            concurrency_sum += f64::from(sample.concurrency);
            peak_concurrency = peak_concurrency.max(sample.concurrency);
            latency_sum += latency;
            log_sum += log_latency;
            squared_log_sum += log_latency * log_latency;
        }
        (count > 0.0).then(|| Self {
            estimate: Estimate { log_latency: log_sum / count, sample_count: count },
            variance: (squared_log_sum - log_sum * log_sum / count).max(0.0)
                / (count - 1.0).max(1.0),
            degrees_of_freedom: count - 1.0,
            mix_skew: 1.0,
            mean_latency: latency_sum / count,
            min_latency,
            concurrency: concurrency_sum / count,
            peak_concurrency: peak_concurrency.into(),
            success_ratio: succeeded / count,
            on_time_ratio: on_time / count,
            lost_ratio: (abandoned + timed_out) / count,
            timeout_ratio: timed_out / count,
            unfinished_ratio: unfinished / count,
            has_young_unfinished: min_unfinished_age <= latency_sum / count,
        })
    }

    /// Pools several classes, each relative to its own baseline.
    pub(super) fn pool(classes: &[ClassStats]) -> Option<Self> {
        let sum =
            |get_value: &dyn Fn(&ClassStats) -> f64| classes.iter().map(get_value).sum::<f64>();
        let count = sum(&|class| class.stats.estimate.sample_count);
        let mean = |get_value: &dyn Fn(&ClassStats) -> f64| {
            sum(&|class| class.stats.estimate.sample_count * get_value(class)) / count
        };
        let degrees_of_freedom = count - 1.0;
        let get_log_ratio = |class: &ClassStats| {
            class.stats.estimate.log_latency - class.baseline.estimate.log_latency
        };
        let log_ratio = mean(&get_log_ratio);
        let mean_latency = mean(&|class| class.stats.mean_latency);
        let reference_delay = REFERENCE_DELAY * mean(&|class| class.baseline.get_typical_latency());
        let log_inflation =
            mean(&|class| (reference_delay / class.baseline.get_typical_latency()).ln_1p());
        (count > 0.0).then(|| Self {
            estimate: Estimate { log_latency: log_ratio, sample_count: count },
            variance: (sum(&|class| class.stats.variance * class.stats.degrees_of_freedom)
                + count * mean(&|class| (get_log_ratio(class) - log_ratio).powi(2)))
                / degrees_of_freedom.max(1.0),
            degrees_of_freedom,
            mix_skew: log_inflation.exp_m1() / REFERENCE_DELAY,
            mean_latency,
            min_latency: f64::INFINITY,
            concurrency: 1.0 + sum(&|class| class.stats.concurrency - 1.0),
            peak_concurrency: sum(&|class| class.stats.peak_concurrency),
            success_ratio: mean(&|class| class.stats.success_ratio),
            on_time_ratio: mean(&|class| class.stats.on_time_ratio),
            lost_ratio: mean(&|class| class.stats.lost_ratio),
            timeout_ratio: mean(&|class| class.stats.timeout_ratio),
            // Weighted by latency, or the fast classes alone would complete the window.
            unfinished_ratio: mean(&|class| {
                class.stats.unfinished_ratio * class.stats.mean_latency
            }) / mean_latency.max(f64::MIN_POSITIVE),
            has_young_unfinished: mean(&|class| class.stats.has_young_unfinished.into()) > 0.25,
        })
    }

    /// Whether waiting for the unfinished requests would change little.
    pub(super) fn is_complete(&self) -> bool {
        self.unfinished_ratio <= MAX_UNFINISHED_RATIO && !self.has_young_unfinished
    }

    /// Whether enough requests have finished to evaluate a window that will not become complete.
    pub(super) fn has_results(&self) -> bool {
        self.unfinished_ratio <= 1.0 - MAX_UNFINISHED_RATIO
    }

    /// The geometric mean latency divided by that of `other`.
    pub(super) fn get_ratio_to(&self, other: &Self) -> f64 {
        (self.estimate.log_latency - other.estimate.log_latency).exp()
    }
}
