//! Tests of the in-process cache.

use std::future::{pending, ready};
use std::sync::Arc;
use std::time::Duration;

use seawall_tower::Cache;
use tokio::time::sleep;

use crate::{SECOND, expect_ready, return_after, start_pending};

pub(crate) type LoadResult = Result<Option<u32>, &'static str>;

const TTL: Duration = Duration::from_secs(100);

fn build_cache() -> Cache<u32> {
    Cache::builder("numbers", TTL).build()
}

/// Looks up `key`, with a load function that returns `load_result`.
pub(crate) async fn get_with_load_result(
    cache: &Cache<u32>,
    key: &str,
    load_result: LoadResult,
) -> LoadResult {
    cache.get_or_load(key, || ready(load_result)).await.map_err(|error| *error)
}

#[tokio::test(start_paused = true)]
async fn concurrent_callers_share_one_load_and_its_error() {
    for load_result in [Ok(Some(1)), Err("down")] {
        let cache = build_cache();
        let leader = start_pending(cache.get_or_load("key", || return_after(SECOND, load_result)));
        let follower = start_pending(get_with_load_result(&cache, "key", Ok(Some(2))));
        assert_eq!(leader.await, load_result.map_err(Arc::new));
        assert_eq!(follower.await, load_result);
    }
}

#[tokio::test(start_paused = true)]
async fn follower_loads_after_the_leader_is_cancelled() {
    let cache = build_cache();
    let leader = start_pending(cache.get_or_load("key", pending::<LoadResult>));
    let follower = start_pending(get_with_load_result(&cache, "key", Ok(Some(2))));
    drop(leader);
    assert_eq!(follower.await, Ok(Some(2)));
}

#[tokio::test(start_paused = true)]
async fn follower_of_a_hung_load_loads_after_ten_seconds() {
    let cache = build_cache();
    let _leader = start_pending(cache.get_or_load("key", pending::<LoadResult>));
    let mut follower = start_pending(get_with_load_result(&cache, "key", Ok(Some(2))));
    sleep(9 * SECOND).await;
    assert!(crate::poll_once(follower.as_mut()).is_pending());
    sleep(2 * SECOND).await;
    assert_eq!(expect_ready(follower), Ok(Some(2)));
    assert_eq!(expect_ready(get_with_load_result(&cache, "key", Err("not called"))), Ok(Some(2)));
}

#[tokio::test(start_paused = true)]
async fn negative_entries_and_stale_if_error_expire() {
    let cache = build_cache();
    get_with_load_result(&cache, "key", Ok(None)).await.unwrap();
    for (seconds, load_result, expected) in [
        (20, Ok(Some(1)), Ok(None)),
        (11, Ok(Some(1)), Ok(Some(1))),
        (101, Err("down"), Ok(Some(1))),
        (60, Err("down"), Err("down")),
    ] {
        sleep(seconds * SECOND).await;
        assert_eq!(get_with_load_result(&cache, "key", load_result).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn ttl_jitter_spreads_expiry() {
    let cache = build_cache();
    let count_reloaded = |value| {
        let is_new = |key: &u32| {
            expect_ready(get_with_load_result(&cache, &key.to_string(), value)) == value
        };
        (0..1000).filter(is_new).count()
    };
    assert_eq!(count_reloaded(Ok(Some(1))), 1000);
    sleep(TTL * 9 / 10).await;
    assert!((350..650).contains(&count_reloaded(Ok(Some(2)))));
}

#[tokio::test(start_paused = true)]
async fn hot_key_is_refreshed_before_expiry() {
    let cache = build_cache();
    get_with_load_result(&cache, "key", Ok(Some(1))).await.unwrap();
    let refresh = loop {
        sleep(SECOND / 50).await;
        let mut lookup =
            Box::pin(cache.get_or_load("key", || return_after(SECOND, LoadResult::Ok(Some(2)))));
        if crate::poll_once(lookup.as_mut()).is_pending() {
            break lookup;
        }
    };
    assert_eq!(expect_ready(get_with_load_result(&cache, "key", Err("not called"))), Ok(Some(1)));
    assert_eq!(refresh.await, Ok(Some(2)));
}

#[tokio::test(start_paused = true)]
async fn eviction_invalidates_the_value_and_an_in_flight_load() {
    let cache = build_cache();
    get_with_load_result(&cache, "other", Ok(Some(7))).await.unwrap();
    let earlier_load =
        start_pending(cache.get_or_load("key", || return_after(SECOND, LoadResult::Ok(Some(1)))));
    assert!(cache.evict("key").await);
    sleep(SECOND / 2).await;
    assert_eq!(expect_ready(get_with_load_result(&cache, "key", Ok(Some(2)))), Ok(Some(2)));
    assert_eq!(earlier_load.await, Ok(Some(1)));
    assert_eq!(get_with_load_result(&cache, "key", Ok(Some(3))).await, Ok(Some(2)));
    assert_eq!(get_with_load_result(&cache, "other", Err("down")).await, Ok(Some(7)));
    cache.clear().await;
    assert_eq!(get_with_load_result(&cache, "other", Err("down")).await, Err("down"));
}
