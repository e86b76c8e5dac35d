//! A bounded table of per-key rate limit state.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hasher, RandomState};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{KeyState, Quota};
use crate::Time;

/// A full table evicts its capacity divided by this, which amortizes the cost of ranking the keys.
const EVICTION_DIVISOR: usize = 4;

/// Keys are already digests, so a randomly seeded XXH3 is enough to prevent hash flooding.
#[derive(Clone, Copy, Debug)]
struct SeededHasher(u64);

impl BuildHasher for SeededHasher {
    type Hasher = Self;

    fn build_hasher(&self) -> Self {
        *self
    }
}

impl Hasher for SeededHasher {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0 = xxh3_64_with_seed(bytes, self.0);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// Ranks per-key state for eviction.
pub trait RetentionPriority {
    /// The cost of evicting this key, or `None` if it is idle. A key that has been rejected ranks
    /// above every key that has not.
    fn get_retention_priority(&self, now: Time) -> Option<f64>;
}

/// The state of a bounded number of keys.
///
/// Invariant: a key that exceeds its limit is evicted only when most other keys have been rejected
/// too, so a flood of new keys resets no limit.
#[derive(Debug)]
pub struct KeyTable<A = KeyState> {
    by_key: HashMap<u128, A, SeededHasher>,
    max_keys: usize,
}

impl KeyTable {
    /// Applies `quota` to the state of `key`, and then runs `operation` on it.
    pub fn with_key_state<T>(
        &mut self,
        now: Time,
        key: u128,
        quota: &Quota,
        operation: impl FnOnce(&mut KeyState) -> T,
    ) -> T {
        self.with_entry(
            now,
            key,
            || KeyState::new(*quota),
            |state| {
                state.set_quota(now, quota);
                operation(state)
            },
        )
    }
}

impl<A: RetentionPriority> KeyTable<A> {
    /// Creates a table for up to `max_keys` keys, without allocating.
    pub fn new(max_keys: usize) -> Self {
        let seed = RandomState::new().hash_one(());
        Self { by_key: HashMap::with_hasher(SeededHasher(seed)), max_keys: max_keys.max(1) }
    }

    /// Runs `operation` on the state of `key`. If there is none, `create_state` provides it.
    #[inline]
    pub fn with_entry<T>(
        &mut self,
        now: Time,
        key: u128,
        create_state: impl FnOnce() -> A,
        operation: impl FnOnce(&mut A) -> T,
    ) -> T {
        if let Some(state) = self.by_key.get_mut(&key) {
            return operation(state);
        }
        if self.by_key.len() >= self.max_keys {
            self.evict(now);
        }
        operation(self.by_key.entry(key).or_insert_with(create_state))
    }

    /// Removes idle keys and releases their memory.
    pub fn remove_idle(&mut self, now: Time) {
        self.by_key.retain(|_, state| state.get_retention_priority(now).is_some());
        self.by_key.shrink_to(2 * self.by_key.len());
    }

    /// Iterates over the keys and their state, in arbitrary order.
    pub fn iter(&self) -> impl Iterator<Item = (u128, &A)> {
        self.by_key.iter().map(|(key, state)| (*key, state))
    }

    /// The number of keys in the table.
    pub fn key_count(&self) -> usize {
        self.by_key.len()
    }

    /// Rebuilds the map, because removal in place leaves tombstones that would make it grow.
    fn evict(&mut self, now: Time) {
        let rank = |(key, state): (_, A)| Some((state.get_retention_priority(now)?, key, state));
        let mut ranked: Vec<_> = self.by_key.drain().filter_map(rank).collect();
        let retained_count = self.max_keys - self.max_keys.div_ceil(EVICTION_DIVISOR);
        if ranked.len() > retained_count {
            ranked.select_nth_unstable_by(retained_count, |(left, ..), (right, ..)| {
                right.total_cmp(left)
            });
            ranked.truncate(retained_count);
        }
        self.by_key.extend(ranked.into_iter().map(|(_, key, state)| (key, state)));
    }
}
