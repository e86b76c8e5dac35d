//! Override precedence: which value applies when several runtime overrides have the same target.

use std::collections::BTreeMap;

/// The ratio of an override that specifies none: all callers.
pub const DEFAULT_RATIO: f64 = 1.0;

/// Merges `degrade` or `switch` overrides.
///
/// The largest ratio applies regardless of age, so a partial override never re-enables a feature
/// that another one disables.
#[derive(Debug, Default)]
pub struct DisabledRatios {
    ratios: BTreeMap<String, f64>,
}

impl DisabledRatios {
    /// Adds an override that disables `target` for `ratio` of the callers, from 0 to 1.
    pub fn insert(&mut self, target: String, ratio: f64) {
        let max_ratio = self.ratios.entry(target).or_default();
        *max_ratio = max_ratio.max(ratio);
    }

    /// Returns the effective ratio of each target.
    pub fn into_map<M: FromIterator<(String, f64)>>(self) -> M {
        self.ratios.into_iter().collect()
    }
}

/// Merges `limit` or `canary` overrides, with target type `K` and timestamp type `T`.
///
/// The most recent value applies (last writer wins). At equal timestamps, the last insertion does.
#[derive(Debug)]
pub struct LatestValues<K, T, V> {
    entries: BTreeMap<K, TimestampedValue<T, V>>,
}

#[derive(Debug)]
struct TimestampedValue<T, V> {
    created_at: T,
    value: V,
}

impl<K, T, V> Default for LatestValues<K, T, V> {
    fn default() -> Self {
        Self { entries: BTreeMap::new() }
    }
}

impl<K: Ord, T: Ord, V> LatestValues<K, T, V> {
    /// Adds an override that sets `target` to `value`.
    pub fn insert(&mut self, target: K, created_at: T, value: V) {
        if self.entries.get(&target).is_none_or(|entry| entry.created_at <= created_at) {
            self.entries.insert(target, TimestampedValue { created_at, value });
        }
    }

    /// Returns the effective value of each target.
    pub fn into_map<M: FromIterator<(K, V)>>(self) -> M {
        self.entries.into_iter().map(|(target, entry)| (target, entry.value)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn largest_ratio_applies_in_any_order() {
        for search_ratios in [[0.25, 0.5], [0.5, 0.25]] {
            let mut ratios = DisabledRatios::default();
            ratios.insert("cart".into(), 0.1);
            for ratio in search_ratios {
                ratios.insert("search".into(), ratio);
            }
            assert_eq!(ratios.into_map::<Vec<_>>(), [("cart".into(), 0.1), ("search".into(), 0.5)]);
        }
    }

    #[test]
    fn most_recent_value_applies_and_the_last_insertion_breaks_ties() {
        let mut values = LatestValues::default();
        values.insert("api", 2, "newer");
        values.insert("api", 1, "older");
        values.insert("web", 1, "first");
        values.insert("web", 1, "second");
        assert_eq!(values.into_map::<Vec<_>>(), [("api", "newer"), ("web", "second")]);
    }
}
