//! Tests of the Redis-backed features. Each Redis handle represents one process.

use std::future::{pending, ready};

use seawall_test_support::redis::{Deployment, PASSWORD};
use seawall_test_support::{TEST_TIMEOUT, wait_until_async};
use seawall_tower::{Cache, Lease, Lost, Quota, RateLimit, Redis};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::cache::get_with_load_result;
use crate::{HOUR, SECOND};

async fn connect_two_processes(redis: &Deployment) -> [Redis; 2] {
    let connect = || Redis::builder(&redis.url).connect();
    let handles = [connect().await.unwrap(), connect().await.unwrap()];
    wait_until_async("Redis is up", async || handles.iter().all(Redis::is_up)).await;
    handles
}

/// Waits until `condition` is true for some key. A process falls back to local decisions when Redis
/// is slow, so a busy machine may need several keys.
async fn wait_until_any_key(description: &str, condition: impl AsyncFn(&str) -> bool) {
    let mut keys = 0..;
    wait_until_async(description, async || condition(&keys.next().unwrap().to_string()).await)
        .await;
}

#[tokio::test]
async fn l2_shares_values_loads_and_evictions_across_a_redis_outage() {
    let mut redis = Deployment::start_standalone();
    let handles = connect_two_processes(&redis).await;
    let [cache_a, cache_b] =
        handles.each_ref().map(|handle| Cache::builder("numbers", HOUR).shared(handle).build());
    wait_until_any_key("one process waits for the other's load", async |key| {
        let (started_sender, started_receiver) = oneshot::channel();
        let load = || {
            started_sender.send(()).unwrap();
            crate::return_after(SECOND / 5, Ok::<_, ()>(Some(1)))
        };
        let key = format!("slow {key}");
        let follower = async {
            started_receiver.await.is_ok()
                && get_with_load_result(&cache_b, &key, Ok(Some(2))).await == Ok(Some(1))
        };
        let (_, is_shared) = tokio::join!(cache_a.get_or_load(&key, load), follower);
        is_shared
    })
    .await;

    let string_cache = Cache::<String>::builder("numbers", HOUR).shared(&handles[1]).build();
    get_with_load_result(&cache_a, "typed", Ok(Some(1))).await.unwrap();
    let text = string_cache.get_or_load("typed", || ready(Ok::<_, ()>(Some("one".into())))).await;
    assert_eq!(text, Ok(Some("one".into())), "an undecodable value is a miss");

    get_with_load_result(&cache_b, "key", Ok(Some(1))).await.unwrap();
    cache_a.evict("key").await;
    wait_until_async("the eviction arrives", async || {
        get_with_load_result(&cache_b, "key", Ok(Some(2))).await == Ok(Some(2))
    })
    .await;

    get_with_load_result(&cache_b, "kept", Ok(Some(1))).await.unwrap();
    redis.servers[0].kill();
    assert!(!cache_a.evict("key").await);
    assert_eq!(get_with_load_result(&cache_a, "key", Ok(Some(3))).await, Ok(Some(3)));
    redis.servers[0].restart();
    wait_until_async("the retried eviction arrives", async || {
        get_with_load_result(&cache_b, "key", Ok(Some(3))).await == Ok(Some(3))
    })
    .await;
    assert_eq!(
        get_with_load_result(&cache_b, "kept", Err("down")).await,
        Ok(Some(1)),
        "the stale value is served"
    );
}

#[tokio::test]
async fn an_evicted_value_does_not_return_when_redis_restarts_from_a_snapshot() {
    let mut redis = Deployment::start_standalone();
    let build_cache = |process: Redis| Cache::builder("numbers", HOUR).shared(&process).build();
    let [writer, _] = connect_two_processes(&redis).await.map(build_cache);
    wait_until_async("L2 has the value", async || {
        writer.evict("key").await
            && get_with_load_result(&writer, "key", Ok(Some(1))).await == Ok(Some(1))
            && !redis.servers[0].run_command("KEYS *:cache:*").is_empty()
    })
    .await;
    assert_eq!(redis.servers[0].run_command("SAVE"), "OK");
    wait_until_async("the eviction is confirmed", async || writer.evict("key").await).await;

    redis.servers[0].restart();
    let [reader, _] = connect_two_processes(&redis).await.map(build_cache);
    assert_eq!(get_with_load_result(&reader, "key", Ok(Some(2))).await, Ok(Some(2)));
}

#[tokio::test]
async fn shared_rate_limit_counts_all_processes() {
    let redis = Deployment::start_standalone();
    let quota = Quota::token_bucket(1, HOUR, 2);
    let [limit_a, limit_b] = connect_two_processes(&redis)
        .await
        .map(|handle| RateLimit::shared(&handle, "logins", quota));
    wait_until_any_key("both processes consume one quota", async |key| {
        let results =
            [limit_a.acquire(key).await, limit_a.acquire(key).await, limit_b.acquire(key).await];
        results.map(|result| result.is_ok()) == [true, true, false]
    })
    .await;
}

#[tokio::test]
async fn lease_is_exclusive_increments_the_fencing_token_and_is_lost_without_redis() {
    let mut redis = Deployment::start_standalone();
    let [lease_a, lease_b] = connect_two_processes(&redis)
        .await
        .map(|handle| Lease::with_length(&handle, "job", 4 * SECOND));
    let spawn_leader = |lease: Lease| {
        let (token_sender, token_receiver) = oneshot::channel();
        let task = |fencing_token| async move {
            _ = token_sender.send(fencing_token);
            pending::<()>().await;
        };
        (tokio::spawn(async move { lease.lead(task).await }), token_receiver)
    };
    let (first, first_token) = spawn_leader(lease_a);
    let first_token = first_token.await.unwrap();
    let (second, mut second_token) = spawn_leader(lease_b);
    assert!(timeout(SECOND / 2, &mut second_token).await.is_err());
    first.abort();
    assert!(timeout(TEST_TIMEOUT, second_token).await.unwrap().unwrap() > first_token);
    redis.servers[0].kill();
    assert_eq!(timeout(TEST_TIMEOUT, second).await.unwrap().unwrap(), Err(Lost));
}

#[tokio::test]
async fn invalid_url_error_redacts_the_password() {
    let builder = Redis::builder(format!("http://:{PASSWORD}@127.0.0.1"));
    let debug_output = format!("{builder:?} {:?}", builder.clone().connect().await.unwrap_err());
    assert!(!debug_output.contains(PASSWORD), "{debug_output}");
}
