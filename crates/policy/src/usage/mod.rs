//! The callers and request classes that used the most in the last minute, in fixed memory.
//!
//! Each thread counts its requests in its own [`UsageRecorder`], with no lock and no allocation,
//! and periodically drains it into a shared [`UsageHistory`]. Both keep only heavy hitters, so the
//! usage of a caller or a class is a lower bound. The totals are exact.

mod history;
mod recorder;
mod summary;
#[cfg(test)]
mod tests;

use std::ops::AddAssign;

pub use history::UsageHistory;
pub use recorder::{UsageRecorder, UsageSample};
pub use summary::{UsageMap, UsageSummary};

/// Fewer requests are too small a sample to call a caller dominant.
const MIN_DOMINANT_REQUEST_COUNT: u64 = 100;

/// What one request, or a group of requests, has used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The number of requests, rejected ones included.
    pub request_count: u64,
    /// The time that the requests spent at an upstream, in microseconds.
    pub service_micros: u64,
    /// The number of rejected requests.
    pub rejection_count: u64,
}

impl Usage {
    /// Whether this is more than half of the requests or of the service time in `total`.
    pub fn is_dominant(&self, total: &Self) -> bool {
        total.request_count >= MIN_DOMINANT_REQUEST_COUNT
            && (self.request_count > total.request_count / 2
                || self.service_micros > total.service_micros / 2)
    }

    #[inline]
    fn to_measures(self) -> [u64; 3] {
        [self.request_count, self.service_micros, self.rejection_count]
    }

    /// Returns a function that sums the three ratios of a usage to `total`. Eviction by that sum
    /// keeps a key that is heavy by any one measure.
    #[inline]
    fn build_scorer(total: Self) -> impl Fn(Self) -> f64 {
        let weights = total.to_measures().map(|measure| 1.0 / measure.max(1) as f64);
        move |usage| {
            let terms = usage.to_measures().into_iter().zip(weights);
            terms.map(|(measure, weight)| measure as f64 * weight).sum()
        }
    }
}

impl AddAssign for Usage {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.request_count += other.request_count;
        self.service_micros += other.service_micros;
        self.rejection_count += other.rejection_count;
    }
}
