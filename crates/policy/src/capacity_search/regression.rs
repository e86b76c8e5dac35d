//! Compares a capacity result with a baseline.

use super::CapacityBounds;

/// The relative difference between two runs on one service, beyond the width of their bounds.
const NOISE_RATIO: f64 = 0.05;

/// How a measured capacity compares with a baseline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BaselineComparison {
    /// This run failed clearly below a rate that the baseline passed.
    Worse,
    /// The difference is within run-to-run variation.
    WithinNoise,
    /// The baseline failed clearly below a rate that this run passed.
    Better,
    /// The search ended well below the baseline's capacity, without a failure there.
    Inconclusive,
}

impl CapacityBounds {
    /// Reports a change only if one run failed clearly below a rate that the other passed.
    pub fn compare_with(&self, baseline: &Self) -> BaselineComparison {
        let is_clearly_below =
            |rate: f64, other: &Self| rate < other.passed_rate * (1.0 - NOISE_RATIO);
        if self.failed_rate.is_some_and(|failed| is_clearly_below(failed, baseline)) {
            BaselineComparison::Worse
        } else if baseline.failed_rate.is_some_and(|failed| is_clearly_below(failed, self)) {
            BaselineComparison::Better
        } else if is_clearly_below(self.passed_rate * super::RESOLUTION, baseline) {
            BaselineComparison::Inconclusive
        } else {
            BaselineComparison::WithinNoise
        }
    }
}
