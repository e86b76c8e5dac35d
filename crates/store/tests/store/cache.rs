//! L2 cache helpers, and the retry of failed purges.

use seawall_policy::drill::FaultEffect;
use seawall_store::cache::{CacheLock, L2Write, LockState, PurgeBucket, PurgeIndex, RedisCache};

use super::*;

/// Returns the L2 value of `key`, and the lock on a miss. A lookup that times out is retried.
async fn lookup_with_retry(cache: &RedisCache, key: &str) -> (Option<Vec<u8>>, Option<CacheLock>) {
    let buckets = [PurgeBucket::from_item(key.as_bytes())];
    let mut cached_value = None;
    let mut acquired_lock = None;
    wait_until_async("L2 responds", async || {
        let Some(lookup) = cache.lookup_entry(key.as_bytes(), &buckets, Duration::ZERO).await
        else {
            return false;
        };
        cached_value = lookup.value.map(|value| value.bytes);
        match lookup.lock_state {
            LockState::Acquired(lock) => acquired_lock = Some(lock),
            LockState::NotNeeded => {}
            LockState::HeldByOther => return false,
        }
        true
    })
    .await;
    (cached_value, acquired_lock)
}

pub(crate) async fn is_cached(cache: &RedisCache, key: &str) -> bool {
    let (value, _lock) = lookup_with_retry(cache, key).await;
    value.is_some()
}

pub(crate) async fn store_value(cache: &RedisCache, key: &str, length: usize) {
    let (_, lock) = lookup_with_retry(cache, key).await;
    let lock = lock.expect("the key is not cached yet");
    let buckets = &[PurgeBucket::from_item(key.as_bytes())];
    let entry = L2Write {
        value: vec![b'x'; length],
        purge_buckets: buckets,
        fresh_ttl: HOUR,
        storage_ttl: HOUR,
    };
    lock.store_entry(key.as_bytes(), entry).await;
}

#[tokio::test]
async fn purge_that_fails_after_its_caller_is_cancelled_is_retried() {
    let deployment = Deployment::start_standalone();
    let redis = connect_redis(build_options(&deployment));
    let local_cache = RedisCache::new(redis.clone(), 1);
    let remote_cache = RedisCache::new(connect_redis(build_options(&deployment)), 1);
    let buckets = [PurgeBucket::from_item(b"key")];
    let local_index = PurgeIndex::default();
    let remote_index = PurgeIndex::default();
    let scenario = async {
        let cached_at = now();
        let has_synced = async || !remote_index.is_valid(&buckets, cached_at);
        wait_until_async("the remote cache has read the purge log", has_synced).await;
        assert!(remote_index.is_possibly_valid(&buckets, cached_at));

        redis.set_fault(Some(FaultEffect::BlackHole));
        tokio::select! { biased; _ = local_cache.purge(&buckets) => {}, () = async {} => {} }
        wait_until_async("Redis is down", async || !redis.get_status().is_up).await;
        redis.set_fault(None);
        let is_purged = async || !remote_index.is_possibly_valid(&buckets, cached_at);
        wait_until_async("the purge has propagated", is_purged).await;
    };
    tokio::select! {
        () = scenario => {}
        () = local_cache.clone().sync_purges(&local_index, now) => {}
        () = remote_cache.sync_purges(&remote_index, now) => {}
    }
}
