//! Per-key GCRA (generic cell rate algorithm): the fast path for one fixed quota in one process.

use std::hash::{BuildHasher, Hasher, RandomState};

use parking_lot::Mutex;
use seawall_policy::Time;
use seawall_policy::rate_limit::{Gcra, GcraKeyState, KeyTable, Quota, WaitNanos};

use super::local_state::{MAX_KEYS_PER_SHARD, SWEEP_STRIDE};

/// In-process token buckets that all have the same fixed quota.
///
/// It supports no costs, refunds or statistics, so a decision is cheaper than that of a
/// [`RateLimiter`](super::RateLimiter).
pub struct KeyedGcra {
    /// The parameters for all keys, and the lock-free state of the empty key.
    gcra: Gcra,
    shards: Box<[GcraShard]>,
    /// Randomly seeded, so that a client cannot construct collisions.
    hash_builder: RandomState,
}

/// Aligned to a cache line to prevent false sharing.
#[repr(align(64))]
struct GcraShard {
    key_table: Mutex<KeyTable<GcraKeyState>>,
}

#[inline]
fn hash_key(hash_builder: &RandomState, key: &[u8]) -> u64 {
    let mut hasher = hash_builder.build_hasher();
    hasher.write(key);
    hasher.finish()
}

impl KeyedGcra {
    /// Creates buckets for up to `max_keys` keys. Returns `None` if GCRA cannot represent `quota`.
    pub fn new(quota: &Quota, max_keys: usize) -> Option<Self> {
        let gcra = Gcra::new(quota)?;
        let shard_count = max_keys.div_ceil(MAX_KEYS_PER_SHARD).max(1);
        let shards = (0..shard_count)
            .map(|_| GcraShard { key_table: Mutex::new(KeyTable::new(max_keys / shard_count)) })
            .collect();
        Some(Self { gcra, shards, hash_builder: RandomState::new() })
    }

    /// Takes one token from the bucket of `key`, or returns the delay until one is available.
    #[inline]
    pub fn try_acquire(&self, now: Time, key: &[u8]) -> Result<(), WaitNanos> {
        if key.is_empty() { self.gcra.try_acquire(now) } else { self.try_acquire_keyed(now, key) }
    }

    /// Never inlined, so that the empty key's path stays small enough to be inlined.
    #[inline(never)]
    fn try_acquire_keyed(&self, now: Time, key: &[u8]) -> Result<(), WaitNanos> {
        let key_hash = u128::from(hash_key(&self.hash_builder, key));
        let shard_index = ((key_hash * self.shards.len() as u128) >> u64::BITS) as usize;
        let mut key_table = self.shards[shard_index].key_table.lock();
        key_table.with_entry(now, key_hash, GcraKeyState::default, |key_state| {
            self.gcra.try_acquire_for_key(key_state, now)
        })
    }

    /// Frees the memory of idle keys. Call it about once a second. `max_keys` applies regardless.
    pub fn evict_idle_keys(&self, now: Time) {
        let first_index = (now - Time::default()).as_secs() as usize % SWEEP_STRIDE;
        for shard in self.shards.iter().skip(first_index).step_by(SWEEP_STRIDE) {
            shard.key_table.lock().remove_idle(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn key_flood_respects_max_keys_and_does_not_reset_a_limited_key() {
        let quota = Quota::token_bucket(1, Duration::from_secs(60), 1);
        let buckets = KeyedGcra::new(&quota, 100).unwrap();
        let try_acquire = |key: u64| buckets.try_acquire(Time::from_nanos(key), &key.to_le_bytes());
        assert!(try_acquire(0).is_ok());
        assert!(try_acquire(0).is_err());
        assert!((1..10_000).all(|key| try_acquire(key).is_ok()));
        assert!(buckets.shards[0].key_table.lock().key_count() <= 100);
        assert!(try_acquire(0).is_err());
    }
}
