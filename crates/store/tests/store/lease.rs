//! Leases in Redis and in the embedded store.

use seawall_store::lease::{AcquireError, DEFAULT_TTL, Lease, LeaseError, Lost};
use seawall_test_support::redis::Deployment;

use crate::{HOUR, SECOND, build_options, connect_redis, open_embedded_store};

async fn run_suite(lease: Lease) {
    let started_at = seawall_store::clock::read_wall_clock();
    let build_tick = |offset_ms| started_at + SECOND / 1000 * offset_ms;
    let expect_denial = async |tick| match lease.claim_tick(tick, || true).await {
        Err(LeaseError::Denied(denial)) => denial,
        other => panic!("{other:?}"),
    };
    let first_guard = lease.claim_tick(build_tick(1), || true).await.unwrap();
    assert_eq!(expect_denial(build_tick(1)).await, AcquireError::TickClaimed);
    assert_eq!(expect_denial(build_tick(2)).await, AcquireError::HeldByOther);
    assert_eq!(expect_denial(build_tick(u32::MAX)).await, AcquireError::ClockSkew);
    let first_token = first_guard.fencing_token();
    first_guard.release().await;
    assert_eq!(expect_denial(build_tick(2)).await, AcquireError::TickClaimed);

    // A caller that is cancelled after one poll must not keep the lease.
    tokio::select! { biased; _ = lease.acquire() => {}, () = async {} => {} }
    let second_guard = tokio::spawn(async move { lease.acquire().await }).await.unwrap();
    assert!(second_guard.fencing_token() > first_token);
    assert_eq!(second_guard.run_while_held(async { 7 }).await, Ok(7));
}

#[tokio::test]
async fn redis_and_embedded_backends_have_the_same_semantics() {
    let deployment = Deployment::start_standalone();
    let directory = tempfile::tempdir().unwrap();
    let scenario = async {
        run_suite(Lease::with_redis(&connect_redis(build_options(&deployment)), "name", HOUR))
            .await;
        run_suite(Lease::with_embedded_store(open_embedded_store(&directory), "name", HOUR)).await;
    };
    tokio::time::timeout(DEFAULT_TTL, scenario).await.unwrap();
}

#[tokio::test]
async fn guarded_future_is_cancelled_when_redis_is_suspended() {
    let deployment = Deployment::start_standalone();
    let guard = Lease::with_redis(&connect_redis(build_options(&deployment)), "name", SECOND)
        .acquire()
        .await;
    deployment.servers[0].suspend();
    assert_eq!(guard.run_while_held(tokio::time::sleep(DEFAULT_TTL)).await, Err(Lost));
    assert!(!guard.is_held());
}

#[tokio::test]
async fn tick_is_not_claimed_again_after_redis_restarts_empty() {
    let mut deployment = Deployment::start_standalone();
    let tick = seawall_store::clock::read_wall_clock() + SECOND / 1000;
    let claim_tick = async |deployment: &Deployment, tick| {
        Lease::with_redis(&connect_redis(build_options(deployment)), "name", HOUR)
            .claim_tick(tick, || true)
            .await
    };
    claim_tick(&deployment, tick).await.unwrap();
    // Redis reports its uptime in whole seconds.
    let next_second_nanos = (tick.as_nanos() / 1_000_000_000 + 1) * 1_000_000_000;
    let has_passed =
        async || seawall_store::clock::read_wall_clock().as_nanos() > next_second_nanos;
    crate::wait_until_async("the next second has begun", has_passed).await;
    deployment.servers[0].restart();
    assert!(matches!(
        claim_tick(&deployment, tick).await,
        Err(LeaseError::Denied(AcquireError::StateLost))
    ));
    claim_tick(&deployment, seawall_store::clock::read_wall_clock()).await.unwrap();
}
