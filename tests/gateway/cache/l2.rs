//! The L2 cache in Redis.

use super::coalescing::start_get_request;
use super::{
    build_cache_config, is_hit, purge_cache, start_counting_upstream,
    start_counting_upstream_with_latch,
};
use crate::support::redis::Deployment;
use crate::support::{Gateway, Latch, MockUpstream, build_response, start_fleet, wait_until};

/// Starts gateways that are connected to L2, with a `redis_timeout` that suits a loaded machine.
fn start_fleet_with_l2<const N: usize>(redis: &Deployment, config: &str) -> [Gateway; N] {
    let gateways: [Gateway; N] =
        start_fleet(redis, &format!("cache.redis_timeout = '10s'\n{config}"));
    for gateway in &gateways {
        gateway.wait_for_metric("cache_redis_up", "", 1.0);
    }
    gateways
}

#[test]
fn concurrent_requests_to_three_gateways_coalesce_into_one_fetch() {
    let latch = Latch::default();
    let redis = Deployment::start_standalone();
    let upstream =
        start_counting_upstream_with_latch(&["Cache-Control: max-age=60"], latch.clone());
    let gateways = start_fleet_with_l2::<3>(&redis, &build_cache_config(&upstream, "", ""));
    let mut clients: Vec<_> =
        (0..900).map(|index| start_get_request(&gateways[index % 3], &[])).collect();
    for gateway in &gateways {
        gateway.wait_for_metric("cache_waiting_requests", "", 299.0);
    }
    latch.open();
    for client in &mut clients {
        assert_eq!(client.read_response().get_status(), 200);
    }
    assert_eq!(upstream.count_requests(), 1);
}

#[test]
fn the_cache_lock_is_renewed_during_a_fetch_and_is_reacquired_after_its_owner_crashes() {
    let latch = Latch::default();
    let redis = Deployment::start_standalone();
    let upstream =
        start_counting_upstream_with_latch(&["Cache-Control: max-age=60"], latch.clone());
    let [owner, other] = start_fleet_with_l2(&redis, &build_cache_config(&upstream, "", ""));
    let _first_client = start_get_request(&owner, &[]);
    wait_until("the upstream receives the request", || upstream.count_requests() == 1);
    let mut second_client = start_get_request(&other, &[]);

    let lock_key = redis.servers[0].run_command("KEYS *:fetching:*");
    let get_time = |command: &str| -> u64 {
        redis.servers[0].run_command(command).lines().next().unwrap().parse().unwrap()
    };
    let first_expiry_seconds = get_time(&format!("EXPIRETIME {}", lock_key.trim()));
    wait_until("the initial lease has expired", || get_time("TIME") > first_expiry_seconds);
    assert_eq!(upstream.count_requests(), 1);
    owner.crash();
    assert_eq!(second_client.read_response().get_body_text(), "2");
    latch.open();
}

#[test]
fn variants_are_shared_and_a_purge_or_a_write_invalidates_on_every_gateway() {
    for redis in [Deployment::start_standalone(), Deployment::start_cluster(1)] {
        let upstream = start_counting_upstream(&["Vary: Language", "Cache-Tag: home"]);
        let [local, remote] = start_fleet_with_l2(
            &redis,
            &build_cache_config(&upstream, "", "ttl = '1h', local = '1h'"),
        );
        let get_variants = |gateway: &Gateway| {
            ["de", "en"].map(|language| {
                gateway.send_request("GET /", &[&format!("Language: {language}")]).get_body_text()
            })
        };
        let purge_tag = || purge_cache(&local, "tag", "home");
        let purge_url = || purge_cache(&local, "url", "/");
        let send_write = || drop(local.send_request("PUT /", &[]));
        let invalidations: [&dyn Fn(); 3] = [&purge_tag, &purge_url, &send_write];
        for invalidate in invalidations {
            let old_bodies = get_variants(&remote);
            invalidate();
            let new_bodies = get_variants(&local);
            assert!(new_bodies.iter().all(|body| !old_bodies.contains(body)));
            wait_until("the remote gateway invalidates both variants", || {
                get_variants(&remote).iter().all(|body| !old_bodies.contains(body))
            });
        }
        assert!(remote.get_metric("cache_requests_total", "redis_hit") > 0.0);
    }
}

#[test]
fn l1_can_be_disabled_and_keeps_serving_when_redis_is_down() {
    let upstream = start_counting_upstream(&[]);
    let mut redis = Deployment::start_standalone();
    let route_without_l1 =
        "\n[[route]]\npath = '/stock'\nupstream = 'app'\ncache = { ttl = '1h', local = '0s' }";
    let [gateway] = start_fleet_with_l2(
        &redis,
        &(build_cache_config(&upstream, "", "ttl = '1h', local = '1ms'") + route_without_l1),
    );
    for path in ["/", "/stock"] {
        wait_until("the response is an L2 hit", || {
            gateway.get(path).get_header("cache-status") == Some("seawall; hit; detail=redis")
        });
    }
    redis.servers[0].kill();
    gateway.wait_for_metric("cache_redis_up", "", 0.0);
    assert_eq!(
        ["/", "/stock", "/new", "/new"].map(|path| is_hit(&gateway.get(path))),
        [true, false, false, true]
    );
}

#[test]
fn a_purge_during_a_redis_outage_propagates_after_recovery() {
    let upstream = start_counting_upstream(&[]);
    let redis = Deployment::start_standalone();
    let [local, remote] =
        start_fleet_with_l2(&redis, &build_cache_config(&upstream, "", "ttl = '1h', local = '1h'"));
    let old_body = remote.get("/").get_body_text();
    redis.servers[0].suspend();
    local.wait_for_metric("cache_redis_up", "", 0.0);
    assert!(
        local
            .call_api("POST /api/purge", &serde_json::json!({ "url": "/" }))
            .get_body_text()
            .contains("false")
    );
    redis.servers[0].resume();
    wait_until("the remote gateway applies the purge", || {
        remote.get("/").get_body_text() != old_body
    });
}

#[test]
fn l2_stays_within_redis_memory_and_every_key_has_a_ttl() {
    let upstream = MockUpstream::new(|_| build_response(200, &[], vec![b'x'; 20_000]));
    let redis = Deployment::start_standalone();
    let [gateway] = start_fleet_with_l2(
        &redis,
        &build_cache_config(&upstream, "cache.redis_memory = '1MiB'", "ttl = '1h'"),
    );
    let mut client = gateway.connect();
    for key in 0..300 {
        client.send_request(&format!("GET /{key}"), &[]);
    }
    let keys = redis.servers[0].run_command("KEYS *");
    assert!((30..52).contains(&keys.matches(":cache:").count()), "{keys}");
    for key in keys.lines().filter(|key| !key.contains(":secret:") && !key.contains(":steering:")) {
        assert_ne!(redis.servers[0].run_command(&format!("TTL {key}")).trim(), "-1", "{key}");
    }
}
