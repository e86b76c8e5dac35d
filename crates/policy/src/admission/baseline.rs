//! The latency without a queue, and the significance tests that compare windows with it.

use serde::{Deserialize, Serialize};

use super::latency_stats::LatencyStats;

/// Two estimates differ significantly if they are this many standard errors apart.
const SIGNIFICANT_Z: f64 = 2.3;
/// An estimate that is this many standard errors from the baseline replaces it.
const CHANGE_POINT_Z: f64 = 3.5;
/// The minimum standard error, because samples that are close in time are correlated.
const MIN_ERROR: f64 = 0.02;
/// The prior of the variance. It is wide, so that the first few samples prove nothing.
const PRIOR_VARIANCE: f64 = 0.8;
const PRIOR_DEGREES_OF_FREEDOM: f64 = 4.0;
/// The variance of a typical class.
const TYPICAL_VARIANCE: f64 = 0.25;
/// The variance is taken over about this many samples.
const VARIANCE_MEMORY: f64 = 256.0;
/// Above this load, a queue has a visible effect on the variance.
const QUEUED_LOAD: f64 = 1.25;
/// The load is computed from an upper bound on the baseline, this many standard errors above it.
const MARGIN_Z: f64 = 0.7;
/// Bounds the skew, so that requests that bypass the upstream's queue cannot hide that queue.
const MAX_SKEW: f64 = 4.0;

/// A geometric mean of latencies.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Estimate {
    /// The mean natural logarithm of the latency.
    pub(super) log_latency: f64,
    pub(super) sample_count: f64,
}

/// A class's baseline is in seconds. A group's is a factor on the baselines of its classes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Baseline {
    pub(super) estimate: Estimate,
    /// The variance of the logarithm of latency.
    pub(super) variance: f64,
    pub(super) degrees_of_freedom: f64,
}

impl Baseline {
    pub(super) fn new(estimate: Estimate) -> Self {
        Self { estimate, variance: PRIOR_VARIANCE, degrees_of_freedom: PRIOR_DEGREES_OF_FREEDOM }
    }

    /// The geometric mean.
    pub(super) fn get_typical_latency(&self) -> f64 {
        self.estimate.log_latency.exp()
    }

    /// The variance under a typical prior in place of the wide one, for decisions that only start
    /// a test. A quiet class would otherwise not be late until its clients time out.
    pub(super) fn get_likely_variance(&self) -> f64 {
        let prior_weight = PRIOR_DEGREES_OF_FREEDOM / self.degrees_of_freedom;
        (self.variance - prior_weight * (PRIOR_VARIANCE - TYPICAL_VARIANCE)).max(0.0)
    }

    /// The number of samples that gives an estimate with this relative error.
    pub(super) fn get_sample_count_for(&self, error: f64) -> f64 {
        self.variance / (error * error)
    }

    /// The mean latency in `stats` as a multiple of the baseline's: 1 without a queue, and 2 if
    /// requests wait for as long as they are processed. A queue adds the same delay to fast and slow
    /// requests, so it moves the geometric mean more than the arithmetic mean, by about the skew.
    pub(super) fn compute_load(&self, stats: &LatencyStats) -> f64 {
        let upper_bound = self.estimate.log_latency + MARGIN_Z * self.get_error(self.estimate);
        let log_normal_skew = (self.variance / 2.0).exp();
        1.0 + (stats.estimate.log_latency - upper_bound).exp_m1()
            / (log_normal_skew * stats.mix_skew).min(MAX_SKEW)
    }

    /// Whether `high` is significantly above `low`.
    pub(super) fn is_significant(&self, high: Estimate, low: Estimate) -> bool {
        self.compute_z_score(high, low) > SIGNIFICANT_Z
    }

    /// Whether `estimate` is significantly above `factor` times the baseline.
    pub(super) fn is_exceeded(&self, estimate: Estimate, factor: f64) -> bool {
        let log_latency = self.estimate.log_latency + factor.ln();
        self.is_significant(estimate, Estimate { log_latency, ..self.estimate })
    }

    /// The half-width of the confidence interval of `estimate` minus the baseline.
    pub(super) fn get_margin(&self, estimate: Estimate) -> f64 {
        SIGNIFICANT_Z * self.get_error(estimate).hypot(self.get_error(self.estimate))
    }

    /// Adds an estimate that has no queue delay. The past counts as at most `memory` samples.
    pub(super) fn update_estimate(&mut self, observed: Estimate, memory: f64) {
        if self.compute_z_score(observed, self.estimate).abs() > CHANGE_POINT_Z {
            self.estimate = observed;
            return;
        }
        let estimate = &mut self.estimate;
        estimate.sample_count = estimate.sample_count.min(memory) + observed.sample_count;
        let weight = observed.sample_count / estimate.sample_count;
        estimate.log_latency += (observed.log_latency - estimate.log_latency) * weight;
    }

    /// A queue makes latencies more alike, so a window with a queue can only raise the variance.
    pub(super) fn update_variance(&mut self, stats: &LatencyStats) {
        if stats.variance < self.variance && self.compute_load(stats) > QUEUED_LOAD {
            return;
        }
        self.degrees_of_freedom =
            self.degrees_of_freedom.min(VARIANCE_MEMORY) + stats.degrees_of_freedom;
        self.variance +=
            (stats.variance - self.variance) * stats.degrees_of_freedom / self.degrees_of_freedom;
    }

    pub(super) fn compute_z_score(&self, high: Estimate, low: Estimate) -> f64 {
        (high.log_latency - low.log_latency) / self.get_error(high).hypot(self.get_error(low))
    }

    fn get_error(&self, estimate: Estimate) -> f64 {
        (self.variance / estimate.sample_count + MIN_ERROR * MIN_ERROR).sqrt()
    }
}
