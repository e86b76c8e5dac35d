//! Behavior when Redis is suspended, killed, demoted, resharded or misconfigured.

use std::slice::from_ref;
use std::sync::atomic::Ordering::SeqCst;

use seawall_store::dedupe::{ClaimResult, DEFAULT_LEASE_TTL};
use seawall_store::lease::Lease;
use seawall_store::rate_limit::AcquireResult;
use seawall_store::redis::Event;
use seawall_test_support::redis::{PASSWORD, RedisServer};

use super::*;
use crate::dedupe::{acquire_claim, try_claim, wait_until_claimable, wait_until_unknown};
use crate::fault_proxy::FaultProxy;

pub(crate) async fn wait_until_limiter_uses_redis(redis: &Redis, rate_limiter: &RateLimiter) {
    wait_until_async("the limiter stops falling back to local state", async || {
        let previous_fallback_count = redis.get_status().fallback_count;
        _ = acquire_tokens(rate_limiter, &format!("{:?}", now()), &build_hourly_quota(1), 1).await;
        redis.get_status().fallback_count == previous_fallback_count
    })
    .await;
}

async fn connect_through_proxy(proxy: &FaultProxy) -> Redis {
    let redis_options =
        Options { rate_limit_timeout: TEST_TIMEOUT, ..Options::new(proxy.url.parse().unwrap()) };
    let redis = Redis::start(redis_options).unwrap();
    wait_until_async("Redis is up", async || redis.get_status().is_up).await;
    redis
}

#[tokio::test]
async fn limiter_starts_while_redis_is_down_and_connects_later() {
    let mut deployment = Deployment::start_standalone();
    deployment.servers[0].kill();
    let redis = Redis::start(build_options(&deployment)).unwrap();
    let rate_limiter = create_limiter(&redis);
    assert!(acquire_tokens(&rate_limiter, "first", &build_hourly_quota(5), 1).await.is_ok());
    assert_eq!(count_allowed(from_ref(&rate_limiter), "key", &build_hourly_quota(5), 9).await, 5);
    assert!(
        try_claim(&IdempotencyStore::with_redis(&redis, DEFAULT_LEASE_TTL), "key").await.is_err()
    );
    deployment.servers[0].restart();
    wait_until_limiter_uses_redis(&redis, &rate_limiter).await;
    let allowed_count =
        count_allowed(from_ref(&rate_limiter), "key", &build_hourly_quota(5), 9).await;
    assert_eq!(allowed_count, 0, "reconnecting must not refill the bucket");
    let labels: Vec<_> = redis.drain_events().iter().map(Event::label).collect();
    assert_eq!(labels, ["redis_down", "redis_up"]);
}

#[tokio::test]
async fn suspended_redis_causes_a_fast_fallback_to_each_gateways_partition() {
    let deployment = Deployment::start_standalone();
    let timeout = SECOND / 20;
    let handles = [(); 2].map(|()| {
        connect_redis(Options { rate_limit_timeout: timeout, ..build_options(&deployment) })
    });
    let limiters = handles.each_ref().map(create_limiter);
    let server = &deployment.servers[0];
    let read_demand =
        || server.run_command(&format!("HVALS {}", server.run_command("KEYS *:fleet:*")));
    wait_until("both gateways are registered", || {
        server.run_command(&format!("HLEN {}", server.run_command("KEYS *:fleet:*"))) == "2"
    });
    // After two more reports from each gateway, both have read the gateway count.
    for _ in 0..4 {
        let previous_demand = read_demand();
        wait_until("a gateway reports its demand", || read_demand() != previous_demand);
    }
    server.suspend();
    for rate_limiter in &limiters {
        let started_at = Instant::now();
        assert!(acquire_tokens(rate_limiter, "first", &build_hourly_quota(100), 1).await.is_ok());
        assert!(started_at.elapsed() < 10 * timeout, "the request waited for the reply timeout");
    }
    let result = limiters[0].acquire(now(), b"second", &build_hourly_quota(100), 1, String::new);
    assert!(matches!(result, AcquireResult::Ready(Ok(_))));
    assert_eq!(count_allowed(&limiters, "key", &build_hourly_quota(100), 400).await, 100);
    wait_until("Redis is down", || !handles[0].get_status().is_up);
    server.resume();
    wait_until_limiter_uses_redis(&handles[0], &limiters[0]).await;
}

#[tokio::test]
async fn redis_outage_does_not_refill_the_bucket() {
    let mut deployment = Deployment::start_standalone();
    let limiters = [create_limiter(&connect_redis(build_options(&deployment)))];
    assert_eq!(count_allowed(&limiters, "key", &build_hourly_quota(5), 3).await, 3);
    deployment.servers[0].kill();
    assert_eq!(count_allowed(&limiters, "key", &build_hourly_quota(5), 9).await, 2);
}

#[tokio::test]
async fn script_flush_causes_no_error_or_fallback() {
    let deployment = Deployment::start_standalone();
    let redis = connect_redis(build_options(&deployment));
    let limiters = [create_limiter(&redis)];
    assert_eq!(count_allowed(&limiters, "key", &build_hourly_quota(5), 2).await, 2);
    assert_eq!(deployment.servers[0].run_command("SCRIPT FLUSH"), "OK");
    assert_eq!(count_allowed(&limiters, "key", &build_hourly_quota(5), 4).await, 3);
    assert_eq!(redis.get_status().error_count, 0);
    assert_eq!(redis.get_status().fallback_count, 0);
}

#[tokio::test]
async fn lost_reply_charges_once_and_releases_the_claim() {
    let deployment = Deployment::start_standalone();
    let proxy = FaultProxy::start(deployment.servers[0].port).await;
    let proxied_redis = connect_through_proxy(&proxy).await;
    let direct_redis = connect_redis(build_options(&deployment));
    let proxied_limiter = create_limiter(&proxied_redis);
    let proxied_store = IdempotencyStore::with_redis(&proxied_redis, DEFAULT_LEASE_TTL);
    // These calls also load the scripts.
    wait_until_limiter_uses_redis(&proxied_redis, &proxied_limiter).await;
    acquire_claim(&proxied_store, "key").await.release().await.unwrap();

    proxy.drop_next_reply.store(true, SeqCst);
    assert!(try_claim(&proxied_store, "key").await.is_err());
    wait_until_claimable(&IdempotencyStore::with_redis(&direct_redis, DEFAULT_LEASE_TTL), "key")
        .await;

    proxy.drop_next_reply.store(true, SeqCst);
    assert!(acquire_tokens(&proxied_limiter, "key", &build_hourly_quota(5), 1).await.is_ok());
    assert_eq!(proxied_redis.get_status().fallback_count, 1);
    assert_eq!(
        count_allowed(&[create_limiter(&direct_redis)], "key", &build_hourly_quota(5), 9).await,
        4
    );
}

#[tokio::test]
async fn client_reconnects_after_its_primary_is_demoted() {
    let deployment = Deployment::start_replicated();
    let [old_primary, new_primary] = &deployment.servers[..] else { panic!("expected 2 servers") };
    let proxy = FaultProxy::start(old_primary.port).await;
    let redis = connect_through_proxy(&proxy).await;
    let rate_limiter = create_limiter(&redis);
    wait_until_limiter_uses_redis(&redis, &rate_limiter).await;
    new_primary.run_command("REPLICAOF NO ONE");
    old_primary.run_command(&format!("REPLICAOF 127.0.0.1 {}", new_primary.port));
    proxy.target_port.store(new_primary.port, SeqCst);
    wait_until_limiter_uses_redis(&redis, &rate_limiter).await;
}

#[tokio::test]
async fn client_follows_a_slot_migration() {
    let deployment = Deployment::start_cluster(2);
    let redis = connect_redis(build_options(&deployment));
    let store = IdempotencyStore::with_redis(&redis, DEFAULT_LEASE_TTL);
    acquire_claim(&store, "key").await.complete(b"response").await.unwrap();
    let mut nodes: Vec<_> = deployment.servers.iter().collect();
    nodes.sort_by_key(|node| node.run_command("DBSIZE"));
    let [target, source] = nodes[..] else { panic!("expected 2 nodes") };
    let key = source.run_command("KEYS *");
    let slot = source.run_command(&format!("CLUSTER KEYSLOT {key}"));
    let target_id = target.run_command("CLUSTER MYID");
    let source_id = source.run_command("CLUSTER MYID");
    for (node, command) in [
        (target, format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}")),
        (source, format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}")),
        (source, format!("MIGRATE 127.0.0.1 {} {key} 0 9000 AUTH {PASSWORD}", target.port)),
        (target, format!("CLUSTER SETSLOT {slot} NODE {target_id}")),
        (source, format!("CLUSTER SETSLOT {slot} NODE {target_id}")),
    ] {
        assert_eq!(node.run_command(&command), "OK", "{command}");
    }
    assert!(matches!(try_claim(&store, "key").await, Ok(ClaimResult::Completed(_))));
    assert_eq!(redis.get_status().error_count, 0);
}

#[tokio::test]
async fn claim_fails_without_a_replica_acknowledgement() {
    let deployment = Deployment::start_replicated();
    let store =
        IdempotencyStore::with_redis(&connect_redis(build_options(&deployment)), DEFAULT_LEASE_TTL);
    deployment.servers[1].suspend();
    assert!(try_claim(&store, "key").await.is_err());
    deployment.servers[1].resume();
    wait_until_claimable(&store, "key").await;
}

#[tokio::test]
async fn lagging_replica_blocks_claims_but_not_leases_until_redis_disconnects_it() {
    let deployment = Deployment::start_replicated();
    let primary = &deployment.servers[0];
    deployment.servers[1].suspend();
    wait_until("the replica lags by 4 s", || {
        let info = primary.run_command("INFO replication");
        let mut lags = info.split([',', '\r']).filter_map(|field| field.strip_prefix("lag="));
        lags.any(|lag| lag.parse::<u64>().unwrap() >= 4)
    });
    let redis = connect_redis(build_options(&deployment));
    let store = IdempotencyStore::with_redis(&redis, DEFAULT_LEASE_TTL);
    let error = try_claim(&store, "key").await.unwrap_err().to_string();
    assert!(error.contains("no replica confirmed"), "{error}");
    let lease = Lease::with_redis(&redis, "name", HOUR);
    assert!(lease.claim_tick(seawall_store::clock::read_wall_clock(), || false).await.is_ok());

    assert_eq!(primary.run_command("CLIENT KILL TYPE replica"), "1");
    wait_until_claimable(&store, "key").await;
}

#[tokio::test]
async fn denied_wait_command_is_reported_as_a_missing_permission() {
    let deployment = Deployment::start_replicated();
    let redis = connect_redis(build_options(&deployment));
    let store = IdempotencyStore::with_redis(&redis, DEFAULT_LEASE_TTL);
    let _allowed_claim = acquire_claim(&store, "allowed").await;

    assert_eq!(deployment.servers[0].run_command("ACL SETUSER default -wait"), "OK");
    let error = try_claim(&store, "denied").await.unwrap_err().to_string();
    assert!(error.contains("NOPERM") && error.contains("'wait'"), "{error}");
    assert!(redis.drain_events().iter().any(|event| event.to_string().contains("NOPERM")));
}

#[tokio::test]
async fn claim_of_a_disconnected_owner_becomes_unknown() {
    let deployment = Deployment::start_standalone();
    let server = &deployment.servers[0];
    server.run_command("ACL SETUSER temporary on >pw ~* +@all");
    let url = format!("redis://temporary:pw@127.0.0.1:{}", server.port).parse().unwrap();
    let _open_claim = acquire_claim(
        &IdempotencyStore::with_redis(&connect_redis(Options::new(url)), SECOND),
        "key",
    )
    .await;
    assert_eq!(server.run_command("ACL DELUSER temporary"), "1");
    wait_until_unknown(
        &IdempotencyStore::with_redis(
            &connect_redis(build_options(&deployment)),
            DEFAULT_LEASE_TTL,
        ),
        "key",
    )
    .await;
}

#[tokio::test]
async fn rejected_command_is_reported_once_without_its_arguments() {
    let server = RedisServer::start("rename-command EVALSHA ''");
    let url = format!("redis://:{PASSWORD}@127.0.0.1:{}", server.port).parse().unwrap();
    let redis = connect_redis(Options::new(url));
    for key in ["one", "two"] {
        assert!(
            try_claim(&IdempotencyStore::with_redis(&redis, DEFAULT_LEASE_TTL), key).await.is_err()
        );
    }
    let events = redis.drain_events();
    let [Event::Up, rejection] = &events[..] else { panic!("{events:?}") };
    let message = rejection.to_string();
    assert!(message.contains("unknown command") && !message.contains(":claim:"), "{message}");
}

#[test]
fn redis_is_down_while_loading_its_data() {
    let server = RedisServer::start(
        "enable-debug-command yes\nkey-load-delay 2000\nloading-process-events-interval-bytes 1024",
    );
    let url = format!("redis://:{PASSWORD}@127.0.0.1:{}", server.port).parse().unwrap();
    let redis = connect_redis(Options::new(url));
    server.run_command("DEBUG POPULATE 500");
    wait_until("the loading state is reported", || {
        server.run_command("DEBUG RELOAD");
        redis.drain_events().iter().any(|event| event.to_string().contains("loading"))
    });
}

#[test]
fn eviction_policy_is_reported_and_dropping_the_last_handle_disconnects() {
    let deployment = Deployment::start_standalone();
    let redis = connect_redis(build_options(&deployment));
    let server = &deployment.servers[0];
    let rate_limiter = create_limiter(&redis);
    server.run_command("CONFIG SET maxmemory 100mb maxmemory-policy volatile-lru");
    wait_until("the eviction policy is reported", || {
        redis.drain_events().contains(&Event::EvictionEnabled("volatile-lru".into()))
    });
    drop(redis);
    drop(rate_limiter);
    wait_until("the client disconnects", || server.run_command("CLIENT LIST").lines().count() == 1);
}

#[test]
fn a_ca_file_with_a_bom_and_crlf_is_accepted() {
    let deployment = Deployment::start_standalone_with_tls();
    let pem = std::fs::read_to_string(deployment.ca_file.as_ref().unwrap()).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("\u{feff}{}", pem.replace('\n', "\r\n"))).unwrap();
    let options = Options { ca_file: Some(file.path().into()), ..build_options(&deployment) };
    let redis = Redis::start(options).unwrap();
    wait_until("the client connects", || redis.get_status().is_up);
}

#[test]
fn wrong_password_or_ca_is_reported_without_the_password() {
    let deployment = Deployment::start_standalone_with_tls();
    let other_deployment = Deployment::start_standalone_with_tls();
    let url = deployment.url.replace("s3cret", "s3cret2").parse().unwrap();
    let wrong_password = Options { url, ..build_options(&deployment) };
    let wrong_ca =
        Options { ca_file: other_deployment.ca_file.clone(), ..build_options(&deployment) };
    for (redis_options, expected) in [(wrong_password, "WRONGPASS"), (wrong_ca, "certificate")] {
        let redis = Redis::start(redis_options).unwrap();
        wait_until("connecting has failed twice", || redis.get_status().error_count > 1);
        let message = redis.drain_events()[0].to_string();
        assert!(message.contains(expected) && !message.contains("s3cret"), "{message}");
    }
}
