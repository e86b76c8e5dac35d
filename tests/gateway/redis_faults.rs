//! What the gateway does and reports when Redis loses data or can lose it.

use serde_json::json;

use crate::degrade::run_ctl;
use crate::support::redis::Deployment;
use crate::support::{ConfigBuilder, Latch, MockUpstream, build_response, start_fleet, wait_until};

const VOLATILE_WARNING: &str = "neither an append-only file nor a replica";

#[test]
fn purged_response_is_not_restored_when_redis_restarts_from_a_snapshot() {
    let mut redis = Deployment::start_standalone();
    let is_updated = Latch::default();
    let upstream = MockUpstream::new({
        let is_updated = is_updated.clone();
        move |_| build_response(200, &[], if is_updated.is_open() { "new" } else { "old" })
    });
    let route_keys = "cache = { ttl = '1h', local = '0s' }";
    let [gateway] = start_fleet(&redis, &ConfigBuilder::new(&upstream).route(route_keys).build());
    wait_until("L2 has the response", || {
        let response = gateway.get("/");
        response.get_header("cache-status").unwrap().contains("detail=redis")
    });
    assert_eq!(redis.servers[0].run_command("SAVE"), "OK");
    is_updated.open();
    assert_eq!(gateway.call_api("POST /api/purge", &json!({ "url": "/" })).get_status(), 200);

    redis.servers[0].kill();
    gateway.wait_for_metric("cache_redis_up", "", 0.0);
    redis.servers[0].restart();
    gateway.wait_for_metric("cache_redis_up", "", 1.0);
    assert_eq!(gateway.get("/").get_body_text(), "new");
    gateway.wait_for_log("Redis has restarted or failed over");
}

#[test]
fn dedupe_on_a_redis_without_aof_or_a_replica_is_reported() {
    let upstream = MockUpstream::with_status(200);
    let with_aof = Deployment::start_standalone();
    assert_eq!(with_aof.servers[0].run_command("CONFIG SET appendonly yes"), "OK");
    for (mut redis, route_keys, is_reported) in [
        (Deployment::start_standalone(), "dedupe = {}", true),
        (Deployment::start_standalone(), "", false),
        (Deployment::start_replicated(), "dedupe = {}", false),
        (with_aof, "dedupe = {}", false),
    ] {
        let [gateway] =
            start_fleet(&redis, &ConfigBuilder::new(&upstream).route(route_keys).build());
        // A warning is logged no later than the next event after this one.
        gateway.wait_for_log("Redis is up");
        gateway.run_and_wait_for_log("Redis is down", || redis.servers[0].kill());
        assert_eq!(gateway.read_log().contains(VOLATILE_WARNING), is_reported, "{route_keys}");
    }
}

#[test]
fn a_separate_cache_redis_is_monitored() {
    let upstream = MockUpstream::with_status(200);
    let mut redis = Deployment::start_standalone();
    let global_keys = format!("cache.redis = '{}'", redis.url);
    let gateway = ConfigBuilder::new(&upstream).global(&global_keys).route("cache = {}").start();
    gateway.wait_for_log("store cache: Redis is up");
    assert_eq!(redis.servers[0].run_command("CONFIG SET maxmemory 1"), "OK");
    gateway.wait_for_log("refuses writes: OOM");
    assert_eq!(gateway.get_metric("cache_redis_up", ""), 0.0);
    assert!(run_ctl(&gateway, "status").contains("the cache's Redis is DOWN"));
    wait_until("the alert fires", || {
        gateway.call_api_json("GET /api/alerts")["firing"].to_string().contains("CacheRedisDown")
    });
    redis.servers[0].restart();
    gateway.wait_for_log("store cache: Redis has restarted");
}
