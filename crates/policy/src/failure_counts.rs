//! Request and failure counts, with a significance test for comparing two of them.

use std::ops::{Add, Sub};

/// A count of requests, and of the failures among them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FailureCounts {
    pub(crate) total: u64,
    pub(crate) failures: u64,
}

impl FailureCounts {
    pub(crate) fn record_result(&mut self, is_failure: bool) {
        self.total += 1;
        self.failures += u64::from(is_failure);
    }

    /// The ratio of failures, or zero if there were no requests.
    pub(crate) fn get_failure_ratio(self) -> f64 {
        self.failures as f64 / self.total.max(1) as f64
    }

    /// The G-test log-likelihood ratio for the hypothesis that the two failure ratios differ.
    ///
    /// If the true ratios are equal, chance reaches `x` in at most about one of `e^x` tests.
    pub(crate) fn get_log_likelihood_ratio(self, other: Self) -> f64 {
        self.get_log_likelihood() + other.get_log_likelihood() - (self + other).get_log_likelihood()
    }

    fn get_log_likelihood(self) -> f64 {
        let term =
            |count: u64| count as f64 * (count.max(1) as f64 / self.total.max(1) as f64).ln();
        term(self.failures) + term(self.total - self.failures)
    }
}

impl Add for FailureCounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { total: self.total + other.total, failures: self.failures + other.failures }
    }
}

impl Sub for FailureCounts {
    type Output = Self;

    /// The counts without `subset`.
    fn sub(self, subset: Self) -> Self {
        let total = self.total.saturating_sub(subset.total);
        Self { total, failures: self.failures.saturating_sub(subset.failures).min(total) }
    }
}
