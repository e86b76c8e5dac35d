//! End-to-end tests of the circuit breaker. Its timing is tested separately, on a fake clock.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::failover::start_switchable_upstream;
use crate::support::{
    ConfigBuilder, Gateway, MockUpstream, allocate_address, build_response, wait_until,
};

fn is_breaker_open(gateway: &Gateway, path: &str) -> bool {
    gateway.get(path).get_header("proxy-status").is_some_and(|value| value.contains("breaker_open"))
}

#[test]
fn breaker_is_enabled_by_default_and_closes_after_the_upstream_recovers() {
    let (upstream, status) = start_switchable_upstream(500);
    let gateway = Gateway::start_with_upstream(&upstream);
    wait_until("the breaker opens", || (0..50).any(|_| is_breaker_open(&gateway, "/")));
    assert_eq!(upstream.count_requests(), 200);
    status.store(200, Relaxed);
    wait_until("the breaker closes", || {
        !is_breaker_open(&gateway, "/") && gateway.get_metric("breaker_share", "") == 1.0
    });
    gateway.wait_for_log("breaker / to app: opened");
    gateway.wait_for_log("breaker / to app: lets 10% of requests through (GET /)");
}

#[test]
fn failing_route_path_or_caller_does_not_open_the_breaker_for_others() {
    let upstream = MockUpstream::new(|request| {
        let should_fail = request.get_target().ends_with("/broken")
            || request.get_header("x-api-key") == Some("bad");
        build_response(if should_fail { 500 } else { 200 }, &[], "")
    });
    let reports_route = "[[route]]\npath = '/reports'\nupstream = 'app'";
    let gateway = ConfigBuilder::new(&upstream)
        .upstream("breaker.min_requests = 20")
        .route(reports_route)
        .start();
    for path in ["/reports/broken", "/broken"] {
        assert_eq!(gateway.get("/").get_status(), 200);
        wait_until("the breaker opens", || is_breaker_open(&gateway, path));
        assert_eq!(gateway.get("/").get_status(), 200);
    }
    for _ in 0..30 {
        for _ in 0..5 {
            gateway.send_request("GET /reports", &["X-Api-Key: bad"]);
        }
        assert_eq!(gateway.send_request("GET /reports", &["X-Api-Key: good"]).get_status(), 200);
    }
}

#[test]
fn breaker_leaves_half_open_after_every_probe_outcome() {
    for outcome in ["dropped", "404", "timeout"] {
        let upstream = MockUpstream::with_handler(|connection, head, _| {
            match head.get_header("outcome").unwrap_or("200").parse() {
                Ok(status) => connection.send_bytes(build_response(status, &[], "")),
                Err(_) => connection.wait_for_close(),
            }
        });
        let upstream_keys = "timeout = '1s'\nbreaker = { min_requests = 10, max_open = '200ms' }";
        let gateway = ConfigBuilder::new(&upstream).upstream(upstream_keys).start();
        wait_until("the breaker opens", || {
            gateway.send_request("GET /", &["outcome: 500"]).get_header("retry-after").is_some()
        });
        wait_until("a recovery probe is admitted", || {
            let mut client = gateway.connect();
            let previous_count = upstream.count_requests();
            let count_rejections = || gateway.find_metric("requests_total", "breaker_open");
            let rejection_count = count_rejections();
            client.send_request_head("GET /", &[&format!("outcome: {outcome}")]);
            wait_until("the request is rejected or forwarded", || {
                count_rejections() > rejection_count || upstream.count_requests() > previous_count
            });
            if outcome != "dropped" {
                client.read_response();
            }
            upstream.count_requests() > previous_count
        });
        wait_until("the breaker closes", || {
            gateway.get("/").get_status() == 200 && gateway.get_metric("breaker_share", "") == 1.0
        });
    }
}

/// Sends `GET path` as the caller `caller_index`, and returns the status.
fn send_as_caller(gateway: &Gateway, path: &str, caller_index: u32) -> u16 {
    let header = format!("X-Api-Key: caller-{caller_index}");
    gateway.send_request(&format!("GET {path}"), &[&header]).get_status()
}

#[test]
fn several_classes_open_and_are_named_across_a_reload() {
    let upstream = MockUpstream::new(|request| {
        build_response(if request.get_target().ends_with("/items") { 200 } else { 500 }, &[], "")
    });
    let gateway = ConfigBuilder::new(&upstream).upstream("breaker.min_requests = 20").start();
    for index in 0..30 {
        send_as_caller(&gateway, "/api/v1/feed", index);
        send_as_caller(&gateway, &format!("/api/v1/users/{index}"), index);
        assert_eq!(send_as_caller(&gateway, "/api/v1/items", index), 200);
    }
    gateway.wait_for_log("20 of the last 20 requests failed (GET /api/v1/users/*)");
    gateway.reload_config(&ConfigBuilder::new(&upstream).build());
    let expected = serde_json::json!({ "app": ["GET /api/v1/feed", "GET /api/v1/users/*"] });
    assert_eq!(
        gateway.call_api_json("GET /api/status")["routes"][0]["open_breaker_classes"],
        expected
    );
}

#[test]
fn path_segment_of_one_caller_is_not_logged() {
    let (upstream, _) = start_switchable_upstream(500);
    let gateway = ConfigBuilder::new(&upstream).upstream("breaker.min_requests = 20").start();
    wait_until("the breaker opens", || is_breaker_open(&gateway, "/secret-token"));
    gateway.wait_for_log("requests failed (GET /{hidden})");
}

#[test]
fn partial_failure_does_not_open_the_breaker() {
    let request_count = AtomicU32::new(0);
    let upstream = MockUpstream::new(move |_| {
        build_response(if request_count.fetch_add(1, Relaxed) % 5 < 3 { 500 } else { 200 }, &[], "")
    });
    let gateway = ConfigBuilder::new(&upstream).upstream("breaker.min_requests = 20").start();
    for index in 0..300 {
        assert_ne!(send_as_caller(&gateway, "/", index), 503, "request {index}");
    }
}

#[test]
fn upstream_that_returns_only_503_opens_the_breaker() {
    let (upstream, _) = start_switchable_upstream(503);
    let gateway = ConfigBuilder::new(&upstream).upstream("breaker.min_requests = 20").start();
    wait_until("the breaker opens", || is_breaker_open(&gateway, "/"));
}

#[test]
fn refused_connections_are_probed_without_backoff_or_steps() {
    let address = allocate_address();
    let gateway = ConfigBuilder::new(&address).upstream("breaker.min_requests = 10").start();
    wait_until("the breaker opens", || is_breaker_open(&gateway, "/"));
    gateway.wait_for_log("breaker / to app: opened for 250ms");
    let _upstream = MockUpstream::with_name_at(address, "restarted");
    wait_until("a probe succeeds", || gateway.get("/").get_status() == 200);
    assert!((0..50).all(|_| gateway.get("/").get_status() == 200));
}
