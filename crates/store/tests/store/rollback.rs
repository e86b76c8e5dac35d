//! Redis loses recent writes: a restart from a snapshot, a failover, or an eviction.

use seawall_store::cache::{PurgeBucket, PurgeIndex, RedisCache};
use seawall_store::lease::{Lease, Lost};
use seawall_store::replicated_map::{MapUpdate, ReplicatedMap};
use seawall_test_support::redis::{PASSWORD, RedisServer};

use super::*;
use crate::cache::{is_cached, store_value};

fn connect_cache(deployment: &Deployment) -> RedisCache {
    RedisCache::new(connect_redis(build_options(deployment)), 1 << 20)
}

/// Stores the keys `purged` and `kept`, calls `checkpoint`, and then purges the first.
async fn store_and_purge(deployment: &Deployment, checkpoint: impl FnOnce()) {
    let cache = connect_cache(deployment);
    wait_until_async("the purge index exists", async || cache.purge(&[]).await).await;
    let cache = connect_cache(deployment);
    for key in ["purged", "kept"] {
        store_value(&cache, key, 10).await;
        assert!(is_cached(&cache, key).await);
    }
    checkpoint();
    wait_until_async("the purge is acknowledged", async || {
        cache.purge(&[PurgeBucket::from_item(b"purged")]).await
    })
    .await;
    let cache = connect_cache(deployment);
    assert!(!is_cached(&cache, "purged").await);
    assert!(is_cached(&cache, "kept").await);
}

/// Uses a new handle, which has no local state about the purge.
async fn assert_still_purged(deployment: &Deployment) {
    let cache = connect_cache(deployment);
    assert!(!is_cached(&cache, "purged").await);
    store_value(&cache, "new", 10).await;
    assert!(is_cached(&cache, "new").await);
}

fn save_snapshot(server: &RedisServer) {
    assert_eq!(server.run_command("SAVE"), "OK");
}

fn find_purge_index_key(server: &RedisServer) -> String {
    server.run_command("KEYS *:purged:*")
}

#[tokio::test]
async fn purge_survives_a_restart_from_a_snapshot() {
    for mut deployment in [Deployment::start_standalone(), Deployment::start_replicated()] {
        store_and_purge(&deployment, || save_snapshot(&deployment.servers[0])).await;
        deployment.servers[0].restart();
        assert_still_purged(&deployment).await;
    }
}

#[tokio::test]
async fn purge_survives_a_failover_to_a_replica_that_missed_it() {
    let mut deployment = Deployment::start_replicated();
    let replica = &deployment.servers[1];
    store_and_purge(&deployment, || {
        wait_until("both entries are replicated", || {
            replica.run_command("KEYS *:cache:*").lines().count() == 2
        });
        assert_eq!(replica.run_command("REPLICAOF NO ONE"), "OK");
    })
    .await;
    deployment.url = format!("redis://:{PASSWORD}@127.0.0.1:{}", replica.port);
    assert_still_purged(&deployment).await;
}

#[tokio::test]
async fn purge_survives_eviction_of_the_purge_index() {
    let deployment = Deployment::start_standalone();
    let server = &deployment.servers[0];
    store_and_purge(&deployment, || {}).await;
    assert_eq!(server.run_command(&format!("DEL {}", find_purge_index_key(server))), "1");
    assert_still_purged(&deployment).await;
}

#[tokio::test]
async fn purge_index_without_a_replication_id_keeps_its_entries() {
    let deployment = Deployment::start_standalone();
    let server = &deployment.servers[0];
    store_and_purge(&deployment, || {}).await;
    assert_eq!(
        server.run_command(&format!("HDEL {} replid clock", find_purge_index_key(server))),
        "2"
    );
    assert!(is_cached(&connect_cache(&deployment), "kept").await);
    assert_still_purged(&deployment).await;
}

#[tokio::test]
async fn purge_applies_after_a_backward_step_of_the_redis_clock() {
    let deployment = Deployment::start_standalone();
    let server = &deployment.servers[0];
    // Simulates a backward step by moving the stored timestamps one hour ahead of `TIME`.
    let advance_clock = |key: String, field| {
        let reply = server.run_command(&format!("HINCRBY {key} {field} {}", HOUR.as_micros()));
        assert!(reply.parse::<u64>().is_ok(), "{reply}");
    };
    store_and_purge(&deployment, || {
        advance_clock(find_purge_index_key(server), "clock");
        for key in server.run_command("KEYS *:cache:*").lines() {
            advance_clock(key.into(), "began");
        }
    })
    .await;
}

#[tokio::test]
async fn restart_from_a_snapshot_invalidates_l1_and_is_reported() {
    let mut deployment = Deployment::start_standalone();
    let redis = connect_redis(build_options(&deployment));
    let purge_index = PurgeIndex::default();
    let buckets = [PurgeBucket::from_item(b"key")];
    let scenario = async {
        let started_at = now();
        wait_until_async("the purge log has been read", async || {
            !purge_index.is_valid(&buckets, started_at)
        })
        .await;
        let cached_at = now();
        save_snapshot(&deployment.servers[0]);
        connect_cache(&deployment).purge(&[]).await;
        assert!(purge_index.is_valid(&buckets, cached_at));

        deployment.servers[0].restart();
        wait_until_async("L1 is invalidated", async || !purge_index.is_valid(&buckets, cached_at))
            .await;
        wait_until("the restart is reported", || {
            redis.drain_events().iter().any(|event| event.label() == "redis_replaced")
        });
    };
    tokio::select! {
        () = scenario => {}
        () = RedisCache::new(redis.clone(), 1).sync_purges(&purge_index, now) => {}
    }
}

#[tokio::test]
async fn overrides_are_restored_and_fencing_tokens_increase_after_a_restart_from_a_snapshot() {
    let mut deployment = Deployment::start_standalone();
    let redis = connect_redis(build_options(&deployment));
    let map = ReplicatedMap::new_in_memory(redis.clone());
    let publish_update = async |key: &str, value: Option<u8>| {
        let update =
            MapUpdate { key: key.into(), value: value.map(Into::into), expires_at: Time::NEVER };
        map.apply_update(now(), Some(update), key.into()).unwrap();
        wait_until_async("Redis has the update", async || map.sync_with_redis(now()).await).await;
    };
    let lease = Lease::with_redis(&redis, "name", 3 * SECOND);
    publish_update("unset", Some(1)).await;
    lease.acquire().await.release().await;
    save_snapshot(&deployment.servers[0]);
    publish_update("unset", None).await;
    publish_update("set", Some(1)).await;
    let guard = lease.acquire().await;

    deployment.servers[0].restart();
    wait_until_async("Redis has the overrides again", async || map.sync_with_redis(now()).await)
        .await;
    let other_map = ReplicatedMap::new_in_memory(connect_redis(build_options(&deployment)));
    wait_until_async("another replica has read them", async || {
        other_map.sync_with_redis(now()).await
    })
    .await;
    assert_eq!(other_map.get_entries(now()).into_keys().collect::<Vec<_>>(), ["set"]);
    assert!(lease.acquire().await.fencing_token() > guard.fencing_token());
    assert_eq!(guard.run_while_held(tokio::time::sleep(TEST_TIMEOUT)).await, Err(Lost));
}
