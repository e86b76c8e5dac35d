//! A limiter's in-memory state: sharded per-key usage, and statistics.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use seawall_policy::Time;
use seawall_policy::rate_limit::{HeavyHitters, KeyState, KeyTable, Quota, QuotaPartition};

use super::LimiterStats;
use crate::hashing::generate_random_bytes;

/// The capacity of a hash table with 4096 buckets. Eviction at this size holds the lock briefly.
pub(super) const MAX_KEYS_PER_SHARD: usize = 3584;

/// Each shard is swept once in this many calls to `evict_idle_keys`.
pub(super) const SWEEP_STRIDE: usize = 8;

struct StateShard {
    key_table: KeyTable,
    /// Copied into each shard, so that a decision acquires only one lock.
    partition: QuotaPartition,
}

pub(super) struct LocalState {
    shards: Box<[Mutex<StateShard>]>,
    /// Random odd multiplier for multiplicative hashing, so that a client cannot target one shard.
    shard_multiplier: u64,
    sweep_count: AtomicUsize,
    allowed_count: AtomicU64,
    rejected_count: AtomicU64,
    /// Misra-Gries summary of the most frequently rejected keys.
    heavy_hitters: Mutex<HeavyHitters>,
}

impl LocalState {
    pub(super) fn new(max_keys: usize) -> Self {
        let shard_count = max_keys.div_ceil(MAX_KEYS_PER_SHARD).max(1);
        let create_shard = |_| StateShard {
            key_table: KeyTable::new(max_keys / shard_count),
            partition: QuotaPartition::WHOLE,
        };
        Self {
            shards: (0..shard_count).map(create_shard).map(Mutex::new).collect(),
            shard_multiplier: u64::from_le_bytes(generate_random_bytes()) | 1,
            sweep_count: AtomicUsize::new(0),
            allowed_count: AtomicU64::new(0),
            rejected_count: AtomicU64::new(0),
            heavy_hitters: Mutex::default(),
        }
    }

    /// Runs `operation` on the state of `key_hash` under its shard's lock.
    pub(super) fn with_key_state<T>(
        &self,
        now: Time,
        key_hash: u128,
        quota: &Quota,
        operation: impl FnOnce(&mut KeyState, &QuotaPartition) -> T,
    ) -> T {
        let fraction = u128::from((key_hash as u64).wrapping_mul(self.shard_multiplier));
        let index = (fraction * self.shards.len() as u128) >> u64::BITS;
        let StateShard { key_table, partition } = &mut *self.shards[index as usize].lock();
        key_table.with_key_state(now, key_hash, quota, |key_state| operation(key_state, partition))
    }

    #[cfg(feature = "redis")]
    pub(super) fn set_partition(&self, partition: QuotaPartition) {
        for shard in self.shards.iter() {
            shard.lock().partition = partition;
        }
    }

    #[cfg(feature = "redis")]
    pub(super) fn count_shards(&self) -> usize {
        self.shards.len()
    }

    #[cfg(feature = "redis")]
    pub(super) fn visit_shard(&self, index: usize, mut visit: impl FnMut(u128, &KeyState)) {
        if let Some(shard) = self.shards.get(index) {
            for (key_hash, key_state) in shard.lock().key_table.iter() {
                visit(key_hash, key_state);
            }
        }
    }

    pub(super) fn evict_idle_keys(&self, now: Time) {
        let first_index = self.sweep_count.fetch_add(1, Relaxed) % SWEEP_STRIDE;
        for shard in self.shards.iter().skip(first_index).step_by(SWEEP_STRIDE) {
            shard.lock().key_table.remove_idle(now);
        }
    }

    pub(super) fn record_allowed(&self) {
        self.allowed_count.fetch_add(1, Relaxed);
    }

    pub(super) fn record_rejected(&self, key_hash: u128, format_label: impl FnOnce() -> String) {
        self.rejected_count.fetch_add(1, Relaxed);
        // The summary is approximate, so a contended update is skipped instead of blocking.
        if let Some(mut heavy_hitters) = self.heavy_hitters.try_lock() {
            heavy_hitters.record_key(key_hash, format_label);
        }
    }

    pub(super) fn get_stats(&self) -> LimiterStats {
        LimiterStats {
            allowed_count: self.allowed_count.load(Relaxed),
            rejected_count: self.rejected_count.load(Relaxed),
            key_count: self.shards.iter().map(|shard| shard.lock().key_table.key_count()).sum(),
        }
    }

    pub(super) fn list_top_rejected_keys(&self) -> Vec<(String, u64)> {
        self.heavy_hitters.lock().list_counts()
    }
}
