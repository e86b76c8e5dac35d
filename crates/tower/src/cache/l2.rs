//! The L2 cache: entries in Redis, with a distributed lock that coalesces loads across processes.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use seawall_policy::Time;
use seawall_policy::cache::Freshness;
use seawall_store::cache::{
    CacheLock, L2Value, L2Write, LockState, LockWait, LockWaitResult, PurgeIndex, RedisCache,
};
use seawall_store::clock;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{CacheEntry, CacheFill};
use crate::Redis;

/// How long to wait for another process's load before loading locally.
const LOCK_WAIT_TIMEOUT: Duration = Duration::from_secs(5);

/// A minimum TTL that no entry meets, so a lookup with it always tries to acquire the lock.
const UNREACHABLE_TTL: Duration = Duration::from_hours(24);

/// A decoded entry. It has a TTL and no timestamp, because the processes' clocks may differ.
struct L2Record<V> {
    ttl: Duration,
    value: Option<V>,
}

pub(super) struct L2Cache<V> {
    redis: Redis,
    encode: fn(&CacheEntry<V>) -> Option<Vec<u8>>,
    decode: fn(&[u8]) -> Option<L2Record<V>>,
}

impl<V> L2Cache<V> {
    pub(super) fn new(redis: &Redis) -> Self
    where
        V: Serialize + DeserializeOwned,
    {
        Self {
            redis: redis.clone(),
            // The value is wrapped in an array, to distinguish a `null` value from a missing one.
            encode: |entry| {
                serde_json::to_vec(&(entry.freshness.lifetime, entry.value.as_slice())).ok()
            },
            decode: |bytes| {
                let (ttl, mut values): (_, Vec<V>) = serde_json::from_slice(bytes).ok()?;
                Some(L2Record { ttl, value: values.pop() })
            },
        }
    }

    pub(super) fn store(&self) -> &RedisCache {
        self.redis.l2_store()
    }

    pub(super) fn purge_index(&self) -> Arc<PurgeIndex> {
        self.redis.purge_index().clone()
    }

    /// Looks up the key of `fill`, and polls while another process holds its lock. An expired entry
    /// is left in `fill`, to be served if the load fails.
    pub(super) async fn lookup_entry(
        &self,
        fill: &mut CacheFill<V>,
        stale_if_error: Duration,
    ) -> LockWaitResult<Arc<CacheEntry<V>>> {
        let unexpired_entry = fill
            .previous_entry
            .as_ref()
            .filter(|entry| fill.started_at < entry.freshness.get_expiry());
        let mut min_remaining_ttl =
            unexpired_entry.map_or(Duration::ZERO, |entry| entry.freshness.get_refresh_window());
        let wait = LockWait::new(fill.started_at + LOCK_WAIT_TIMEOUT);
        loop {
            let Some(lookup) =
                self.store().lookup_entry(&fill.full_key, &fill.buckets, min_remaining_ttl).await
            else {
                return LockWaitResult::Miss(None);
            };
            let now = clock::now();
            let entry = lookup.value.and_then(|L2Value { bytes, age }| {
                let L2Record { ttl, value } = (self.decode)(&bytes)?;
                let stored_at = Time::default() + (now - (Time::default() + age));
                Some(fill.create_entry(value, Freshness::new(stored_at, ttl, stale_if_error)))
            });
            let fresh_entry = entry.clone().filter(|entry| now < entry.freshness.get_expiry());
            let is_undecodable = entry.is_none();
            fill.previous_entry = entry.or(fill.previous_entry.take());
            let must_replace = is_undecodable && matches!(lookup.lock_state, LockState::NotNeeded);
            if must_replace && min_remaining_ttl != UNREACHABLE_TTL {
                min_remaining_ttl = UNREACHABLE_TTL;
            } else if let ControlFlow::Break(result) =
                wait.resolve_lookup(now, lookup.lock_state, fresh_entry, true).await
            {
                return result;
            }
        }
    }

    pub(super) async fn store_entry(&self, lock: &CacheLock, key: &[u8], entry: &CacheEntry<V>) {
        let Freshness { lifetime: ttl, stale_if_error, .. } = entry.freshness;
        if let Some(value) = (self.encode)(entry) {
            let keep_for = ttl + stale_if_error;
            lock.store_entry(
                key,
                L2Write {
                    value,
                    purge_buckets: &entry.buckets,
                    fresh_ttl: ttl,
                    storage_ttl: keep_for,
                },
            )
            .await;
        }
    }
}
