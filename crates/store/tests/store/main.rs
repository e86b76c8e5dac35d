//! Integration tests of the store: in memory, on disk and against real Redis servers.

mod cache;
mod dedupe;
mod failover;
mod fault_proxy;
mod faults;
mod lease;
mod load;
mod maxmemory;
mod rate_limits;
mod request_class;
mod rollback;
mod url;
mod waiting_room;

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use seawall_policy::Time;
use seawall_policy::rate_limit::Quota;
use seawall_store::EmbeddedStore;
use seawall_store::dedupe::IdempotencyStore;
use seawall_store::rate_limit::{DEFAULT_MAX_KEYS, Decision, RateLimiter};
use seawall_store::redis::{Options, Redis};
use seawall_test_support::redis::Deployment;
use seawall_test_support::{TEST_TIMEOUT, wait_until, wait_until_async};
use tempfile::TempDir;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_hours(1);

fn now() -> Time {
    static STARTED_AT: LazyLock<Instant> = LazyLock::new(Instant::now);
    Time::from_nanos(1_800_000_000_000_000_000) + STARTED_AT.elapsed()
}

/// The timeout is long, so that a loaded machine does not trigger the local fallback.
fn build_options(deployment: &Deployment) -> Options {
    let defaults = Options::new(deployment.url.parse().unwrap());
    Options { ca_file: deployment.ca_file.clone(), rate_limit_timeout: TEST_TIMEOUT, ..defaults }
}

fn connect_redis(redis_options: Options) -> Redis {
    let redis = Redis::start(redis_options).unwrap();
    wait_until("Redis is up", || redis.get_status().is_up);
    redis
}

fn open_embedded_store(directory: &TempDir) -> Arc<EmbeddedStore> {
    Arc::new(EmbeddedStore::open(&directory.path().join("store")).unwrap())
}

fn create_limiter(redis: &Redis) -> RateLimiter {
    RateLimiter::new("limit", DEFAULT_MAX_KEYS, Some(redis))
}

fn build_hourly_quota(count: u32) -> Quota {
    Quota::token_bucket(count, HOUR, count)
}

async fn acquire_tokens(
    rate_limiter: &RateLimiter,
    key: &str,
    quota: &Quota,
    cost: u32,
) -> Decision {
    rate_limiter.acquire(now(), key.as_bytes(), quota, cost, || key.into()).into_decision().await
}

/// Sends `request_count` requests to `limiters` in round-robin order, and counts the allowed ones.
async fn count_allowed(
    limiters: &[RateLimiter],
    key: &str,
    quota: &Quota,
    request_count: usize,
) -> usize {
    let mut allowed_count = 0;
    for rate_limiter in limiters.iter().cycle().take(request_count) {
        allowed_count += usize::from(acquire_tokens(rate_limiter, key, quota, 1).await.is_ok());
    }
    allowed_count
}

async fn run_all_suites(deployment: Deployment) {
    let handles = [(); 3].map(|()| connect_redis(build_options(&deployment)));
    rate_limits::run_suite(&handles.each_ref().map(create_limiter)).await;
    waiting_room::run_suite(Some([&handles[0], &handles[1]])).await;
    dedupe::run_suite(|index, lease_ttl| IdempotencyStore::with_redis(&handles[index], lease_ttl))
        .await;
    for status in handles.iter().map(Redis::get_status) {
        assert_eq!(status.error_count, 0);
        assert_eq!(status.fallback_count, 0);
    }
    // Returns the first malformed key, or else the number of keys that lack a TTL.
    let script = "local count = 0 for _, key in ipairs(redis.call('KEYS', '*')) do \
        if not key:match('^seawall:v1:%l+:{%x%x}:%x+$') then return key end \
        if redis.call('PTTL', key) == -1 and not key:match('secret') then count = count + 1 end \
        end return count";
    let command = format!("EVAL {} 0", script.replace(' ', "\t"));
    assert_eq!(deployment.servers[0].run_command(&command), "0");
}

#[tokio::test]
async fn suites_pass_without_redis() {
    rate_limits::run_suite(&[RateLimiter::new("limit", DEFAULT_MAX_KEYS, None)]).await;
    waiting_room::run_suite(None).await;
    let directory = tempfile::tempdir().unwrap();
    dedupe::run_suite(|_, lease_ttl| {
        IdempotencyStore::with_embedded_store(open_embedded_store(&directory), 1 << 20, lease_ttl)
            .unwrap()
    })
    .await;
}

#[tokio::test]
async fn suites_pass_on_a_standalone_server() {
    run_all_suites(Deployment::start_standalone()).await;
}

#[tokio::test]
async fn suites_pass_with_the_documented_acl() {
    let mut deployment = Deployment::start_replicated();
    let documentation = include_str!("../../../../docs/redis.md");
    let acl_command = documentation.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap();
    assert_eq!(deployment.servers[0].run_command(acl_command), "OK");
    deployment.url = format!("redis://seawall:PASSWORD@127.0.0.1:{}/1", deployment.servers[0].port);
    run_all_suites(deployment).await;
}

#[tokio::test]
async fn suites_pass_over_tls() {
    run_all_suites(Deployment::start_standalone_with_tls()).await;
}

#[tokio::test]
async fn suites_pass_with_sentinel() {
    run_all_suites(Deployment::start_sentinel()).await;
}

#[tokio::test]
async fn suites_pass_on_a_cluster() {
    run_all_suites(Deployment::start_cluster(2)).await;
}
