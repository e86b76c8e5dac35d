//! The L2 cache on a Redis whose `maxmemory` is below the cache's size limit.

use seawall_store::cache::{PurgeBucket, PurgeIndex, RedisCache};
use seawall_store::dedupe::DEFAULT_LEASE_TTL;
use seawall_test_support::redis::RedisServer;

use super::*;
use crate::cache::{is_cached, store_value};
use crate::dedupe::acquire_claim;

const MAX_CACHE_BYTES: u64 = 64 << 20;
const VALUE_BYTES: usize = 100_000;

fn count_entries(server: &RedisServer) -> usize {
    server.run_command("KEYS *:cache:*").lines().count()
}

async fn store_values(cache: &RedisCache, count: usize) {
    for index in 0..count {
        store_value(cache, &index.to_string(), VALUE_BYTES).await;
    }
}

#[tokio::test]
async fn caches_that_share_a_small_redis_leave_memory_for_claims() {
    let deployment = Deployment::start_standalone();
    let server = &deployment.servers[0];
    assert_eq!(server.run_command("CONFIG SET maxmemory 12mb"), "OK");
    for prefix in ["one", "two"] {
        let redis = connect_redis(Options { prefix: prefix.into(), ..build_options(&deployment) });
        store_values(&RedisCache::new(redis.clone(), MAX_CACHE_BYTES), 150).await;
        acquire_claim(&IdempotencyStore::with_redis(&redis, DEFAULT_LEASE_TTL), "key")
            .await
            .complete(b"response")
            .await
            .unwrap();
    }
    assert!(count_entries(server) > 30, "the caches still store values");
    assert!(!server.run_command("INFO errorstats").contains("OOM"));
}

#[tokio::test]
async fn cache_shrinks_when_maxmemory_is_lowered() {
    let deployment = Deployment::start_standalone();
    let server = &deployment.servers[0];
    let redis = connect_redis(build_options(&deployment));
    let cache = RedisCache::new(redis.clone(), MAX_CACHE_BYTES);
    store_values(&cache, 150).await;
    wait_until("all entries are stored without maxmemory", || count_entries(server) == 150);

    let purge_index = PurgeIndex::default();
    assert_eq!(server.run_command("CONFIG SET maxmemory 8mb"), "OK");
    tokio::select! {
        () = cache.sync_purges(&purge_index, now) => {}
        () = wait_until_async("the cache shrinks", async || count_entries(server) < 42) => {}
    }
    assert!(count_entries(server) > 0);
    acquire_claim(&IdempotencyStore::with_redis(&redis, DEFAULT_LEASE_TTL), "key").await;
}

#[tokio::test]
async fn redis_is_down_while_it_rejects_writes() {
    for deployment in [Deployment::start_standalone(), Deployment::start_cluster(2)] {
        let redis = connect_redis(build_options(&deployment));
        let server = deployment.servers.last().unwrap();
        for (setting, error_code) in [("maxmemory", "OOM"), ("min-replicas-to-write", "NOREPLICAS")]
        {
            assert_eq!(server.run_command(&format!("CONFIG SET {setting} 1")), "OK");
            wait_until("Redis is down", || !redis.get_status().is_up);
            assert!(
                redis.drain_events().iter().any(|event| event.to_string().contains(error_code))
            );
            assert_eq!(server.run_command(&format!("CONFIG SET {setting} 0")), "OK");
            wait_until("Redis is up", || redis.get_status().is_up);
        }
    }
}

#[tokio::test]
async fn purge_succeeds_while_redis_is_out_of_memory() {
    let deployment = Deployment::start_standalone();
    let server = &deployment.servers[0];
    let redis = connect_redis(build_options(&deployment));
    let cache = RedisCache::new(redis.clone(), MAX_CACHE_BYTES);
    store_values(&cache, 2).await;
    assert_eq!(server.run_command("CONFIG SET maxmemory 1"), "OK");
    wait_until_async("the purge is acknowledged", async || {
        cache.purge(&[PurgeBucket::from_item(b"0")]).await
    })
    .await;
    assert_eq!(server.run_command("CONFIG SET maxmemory 0"), "OK");

    let other_cache = RedisCache::new(connect_redis(build_options(&deployment)), MAX_CACHE_BYTES);
    assert!(!is_cached(&other_cache, "0").await);
    assert!(is_cached(&other_cache, "1").await);
}
