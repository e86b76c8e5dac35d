//! The L1 cache: in-process storage with the scan-resistant eviction policy of `quick_cache`.

use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter};

/// Each shard has its own lock and an equal fraction of the capacity, so it must not be too small.
const MIN_SHARD_BYTES: u64 = 64 << 20;
const MIN_SHARD_ENTRIES: u64 = 16_384;
const MAX_SHARDS: u64 = 64;

/// Ratio of the capacity for entries that have been accessed more than once. With a higher ratio,
/// recency-biased workloads get a lower hit rate than under LRU.
const HOT_RATIO: f64 = 0.9;

/// Used to estimate the entry count, which sizes the history of evicted keys.
const ESTIMATED_ENTRY_BYTES: u64 = 4096;

/// The hash table's overhead for one entry, including the allocation of its key.
const ENTRY_OVERHEAD_BYTES: u64 = 160;

/// In-process cache, bounded by bytes and by entry count.
///
/// Entries that were accessed only once are evicted first, so a scan does not flush hot entries.
pub struct MemoryCache<V> {
    entries: Cache<Box<[u8]>, WeightedValue<V>, EntryWeighter>,
    /// Minimum weight of an entry. It lets the byte capacity also enforce the maximum entry count.
    min_weight: u64,
}

#[derive(Clone)]
struct WeightedValue<V> {
    value: V,
    weight: u64,
}

#[derive(Clone)]
struct EntryWeighter;

impl<K, V> Weighter<K, WeightedValue<V>> for EntryWeighter {
    fn weight(&self, _: &K, entry: &WeightedValue<V>) -> u64 {
        entry.weight
    }
}

impl<V: Clone> MemoryCache<V> {
    /// Creates a cache of `max_bytes`, and of `max_entries` if that is given.
    pub fn new(max_bytes: u64, max_entries: Option<u64>) -> Self {
        let max_entries = max_entries.unwrap_or(u64::MAX).max(1);
        let shard_count =
            (max_bytes / MIN_SHARD_BYTES).min(max_entries / MIN_SHARD_ENTRIES).clamp(1, MAX_SHARDS);
        let options = OptionsBuilder::new()
            .shards(1 << shard_count.ilog2())
            .weight_capacity(max_bytes)
            .hot_allocation(HOT_RATIO)
            .estimated_items_capacity(max_entries.min(max_bytes / ESTIMATED_ENTRY_BYTES) as usize)
            .build()
            .expect("both required capacities are set");
        let hasher = DefaultHashBuilder::default();
        let lifecycle = DefaultLifecycle::default();
        Self {
            entries: Cache::with_options(options, EntryWeighter, hasher, lifecycle),
            min_weight: max_bytes / max_entries.saturating_add(1) + 1,
        }
    }

    /// Returns a clone of the value of `key`, and records the access for the eviction policy.
    pub fn get(&self, key: &[u8]) -> Option<V> {
        self.entries.get(key).map(|entry| entry.value)
    }

    /// Like [`get`](Self::get), but does not record the access.
    pub fn peek(&self, key: &[u8]) -> Option<V> {
        self.entries.peek(key).map(|entry| entry.value)
    }

    /// Inserts or replaces the value of `key`. `value_bytes` is the heap size of `value`.
    pub fn insert(&self, key: &[u8], value: V, value_bytes: usize) {
        let entry_bytes = (key.len() + value_bytes) as u64 + ENTRY_OVERHEAD_BYTES;
        // An allocator rounds sizes up by about one eighth.
        let weight = (entry_bytes + entry_bytes / 8).max(self.min_weight);
        self.entries.insert(key.into(), WeightedValue { value, weight });
    }

    /// Removes the value of `key`, if there is one.
    pub fn remove(&self, key: &[u8]) {
        self.entries.remove(key);
    }

    /// Returns the current size of the cache.
    pub fn get_usage(&self) -> CacheUsage {
        CacheUsage { entry_count: self.entries.len(), used_bytes: self.entries.weight() }
    }
}

/// The size of a [`MemoryCache`].
#[derive(Clone, Copy, Debug)]
pub struct CacheUsage {
    /// The number of entries.
    pub entry_count: usize,
    /// The total weight of the entries, in bytes.
    pub used_bytes: u64,
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn entry_limit_and_byte_limit_are_enforced() {
        let entry_limited = MemoryCache::new(1 << 20, Some(100));
        let byte_limited = MemoryCache::new(1 << 20, None);
        for key in 0..10_000u32 {
            entry_limited.insert(&key.to_le_bytes(), (), 10);
            byte_limited.insert(&key.to_le_bytes(), (), 10_000);
        }
        let entry_count = entry_limited.get_usage().entry_count;
        assert!((90..=100).contains(&entry_count));
        let entry_count = byte_limited.get_usage().entry_count;
        assert!((80..105).contains(&entry_count));
    }

    #[test]
    fn hit_rate_exceeds_lru_on_skewed_and_scanning_workloads() {
        for (seed, has_scan) in [(1, false), (2, true)] {
            let cache = MemoryCache::new(1 << 30, Some(200));
            let mut lru = VecDeque::<[u8; 4]>::new();
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut cache_hits = 0;
            let mut lru_hits = 0;
            for request_index in 0..30_000u32 {
                let skewed_id = 20_000f64.powf(rng.f64()) as u32;
                let is_scan = has_scan && request_index % 3 == 0;
                let id = if is_scan { 20_000 + request_index } else { skewed_id };
                let key = id.to_le_bytes();
                match cache.get(&key) {
                    Some(()) => cache_hits += 1,
                    None => cache.insert(&key, (), 1),
                }
                if let Some(index) = lru.iter().position(|&cached_key| cached_key == key) {
                    lru.remove(index);
                    lru_hits += 1;
                }
                lru.push_front(key);
                lru.truncate(200);
            }
            assert!(cache_hits > lru_hits, "cache_hits={cache_hits} lru_hits={lru_hits}");
        }
    }
}
