//! Finds the heavy hitters among the values of one wildcard.

use std::collections::VecDeque;

/// The number of values in a full window. A value with 2% of the requests occurs 10 times in it.
const WINDOW_SIZE: usize = 512;
/// The probability per request that a value of typical frequency is reported as frequent.
const FALSE_POSITIVE_RATE: f64 = 1e-5;
/// Upper bound on the typical frequency, so that a few dozen equally likely values are all
/// frequent.
const MAX_TYPICAL_RATIO: f64 = 1.0 / 80.0;
/// The cardinality that is assumed until the window contains enough pairs to estimate it.
const PRIOR_CARDINALITY: f64 = 400.0;

/// A sliding window of the fingerprints of a wildcard's latest values.
///
/// The typical frequency of a value is estimated by the collision probability: the ratio of pairs
/// in the window that are equal. It is 1/400 for 400 equally likely slugs, and 0 for random paths.
#[derive(Debug, Default)]
pub(super) struct SegmentWindow {
    fingerprints: VecDeque<u32>,
    equal_pair_count: usize,
    /// The number of values that were recorded in the current period of `WINDOW_SIZE` values.
    period_length: usize,
}

impl SegmentWindow {
    /// Records a value. If it is significantly more frequent than a typical value, by a Poisson
    /// test, removes it from the window and returns its count.
    pub(super) fn record_value(&mut self, key: u64) -> Option<u64> {
        let fingerprint = key as u32;
        if self.fingerprints.len() == WINDOW_SIZE
            && let Some(oldest) = self.fingerprints.pop_front()
        {
            self.equal_pair_count -= self.count_matches(oldest);
        }
        self.period_length += 1;
        let match_count = self.count_matches(fingerprint);
        let other_pair_count =
            self.equal_pair_count - match_count * match_count.saturating_sub(1) / 2;
        let other_count = self.fingerprints.len() - match_count;
        let typical_ratio =
            (other_pair_count as f64 + 1.0) / (count_pairs(other_count) + PRIOR_CARDINALITY);
        let mean = typical_ratio.min(MAX_TYPICAL_RATIO) * self.fingerprints.len() as f64;
        let probability =
            (1..=match_count).fold((-mean).exp(), |product, index| product * mean / index as f64);
        if match_count >= 2 && match_count as f64 > mean && probability < FALSE_POSITIVE_RATE {
            self.fingerprints.retain(|&other| other != fingerprint);
            self.equal_pair_count = other_pair_count;
            return Some(match_count as u64 + 1);
        }
        self.fingerprints.push_back(fingerprint);
        self.equal_pair_count += match_count;
        None
    }

    /// Once in each period, returns the expected count of a typical value in that period.
    pub(super) fn finish_period(&mut self) -> Option<f64> {
        if self.period_length < WINDOW_SIZE {
            return None;
        }
        self.period_length = 0;
        let ratio = self.equal_pair_count as f64 / count_pairs(self.fingerprints.len()).max(1.0);
        Some(ratio.min(MAX_TYPICAL_RATIO) * WINDOW_SIZE as f64)
    }

    fn count_matches(&self, fingerprint: u32) -> usize {
        self.fingerprints.iter().filter(|&&other| other == fingerprint).count()
    }
}

fn count_pairs(value_count: usize) -> f64 {
    (value_count * value_count.saturating_sub(1) / 2) as f64
}
