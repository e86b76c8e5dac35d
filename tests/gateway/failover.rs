//! Outlier detection, health checks, and failover between endpoints and zones.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use crate::support::{ConfigBuilder, Gateway, MockUpstream, build_response, wait_until};

/// Starts an upstream that responds with the status stored in the returned atomic.
pub(crate) fn start_switchable_upstream(status: u16) -> (MockUpstream, Arc<AtomicU16>) {
    let status = Arc::new(AtomicU16::new(status));
    let current_status = status.clone();
    (MockUpstream::new(move |_| build_response(current_status.load(Relaxed), &[], "")), status)
}

fn assert_requests_succeed(gateway: &Gateway, request_line: &str, request_count: usize) {
    let mut client = gateway.connect();
    for _ in 0..request_count {
        assert_eq!(client.send_request(request_line, &[]).get_status(), 200);
    }
}

#[test]
fn unreachable_endpoint_fails_no_request_and_is_used_again_after_recovery() {
    let [a, b, c] = ["a", "b", "c"].map(MockUpstream::with_name);
    let gateway = ConfigBuilder::with_endpoints(&[&a, &b, &c]).start();
    let address = c.address;
    assert_requests_succeed(&gateway, "GET /", 50);
    drop(c);
    assert_requests_succeed(&gateway, "POST /", 100);
    assert_requests_succeed(&gateway, "GET /", 100);
    gateway.wait_for_log(&format!("{address} ejected: connections to it fail"));
    gateway.wait_for_metric("events_total", "unreachable", 1.0);
    let _restarted = MockUpstream::with_name_at(address, "c");
    wait_until("the restarted endpoint serves a request", || {
        gateway.get("/").get_body_text() == "c"
    });
    gateway.wait_for_log(&format!("{address} returned"));
}

#[test]
fn endpoint_that_returns_503_is_masked_by_retries_and_then_ejected() {
    let a = MockUpstream::with_name("a");
    let b = MockUpstream::with_name("b");
    let unhealthy = MockUpstream::with_status(503);
    let gateway = ConfigBuilder::with_endpoints(&[&a, &b, &unhealthy]).start();
    assert_requests_succeed(&gateway, "GET /", 600);
    assert!(unhealthy.count_requests() < 60, "{}", unhealthy.count_requests());
    gateway.wait_for_log("read failure ratio is far above");
}

#[test]
fn endpoint_that_fails_posts_receives_few_of_them() {
    let a = MockUpstream::with_name("a");
    let b = MockUpstream::with_name("b");
    let unhealthy = MockUpstream::with_status(500);
    let gateway = ConfigBuilder::with_endpoints(&[&a, &b, &unhealthy]).start();
    let mut client = gateway.connect();
    let failure_count =
        (0..1000).filter(|_| client.send_request("POST /", &[]).get_status() == 500).count();
    assert!(failure_count < 50 && failure_count == unhealthy.count_requests(), "{failure_count}");
    assert_eq!(a.count_requests() + b.count_requests() + unhealthy.count_requests(), 1000);
}

#[test]
fn unresponsive_endpoint_is_avoided_as_its_in_flight_count_grows() {
    let a = MockUpstream::with_name("a");
    let b = MockUpstream::with_name("b");
    let (unresponsive, latch) = MockUpstream::start_with_latch();
    let gateway = ConfigBuilder::with_endpoints(&[&a, &b, &unresponsive])
        .upstream("concurrency = 1000")
        .start();
    let mut pending_clients = Vec::new();
    for sent_count in 1..=300 {
        let mut client = gateway.connect();
        let previous_count = unresponsive.count_requests();
        client.send_request_head("GET /hold", &[]);
        wait_until("an endpoint receives the request", || {
            a.count_requests() + b.count_requests() + unresponsive.count_requests() == sent_count
        });
        if unresponsive.count_requests() > previous_count {
            pending_clients.push(client);
        } else {
            assert_eq!(client.read_response().get_status(), 200);
        }
    }
    assert!(pending_clients.len() < 15, "{}", pending_clients.len());
    latch.open();
}

#[test]
fn upstream_responses_are_forwarded_when_all_endpoints_fail() {
    let upstreams = [(); 3].map(|()| MockUpstream::with_status(500));
    let upstream_keys = "breaker.enabled = false\nmax_ejected = '67%'";
    let gateway = ConfigBuilder::with_endpoints(&[&upstreams[0], &upstreams[1], &upstreams[2]])
        .upstream(upstream_keys)
        .start();
    for _ in 0..100 {
        assert_eq!(gateway.get("/").start_line, "HTTP/1.1 500 X");
        assert!(gateway.get_metric("endpoint_up", "") >= 1.0);
    }
}

#[test]
fn failed_health_checks_exclude_an_endpoint_across_reloads() {
    let a = MockUpstream::with_name("a");
    let (b, status) = start_switchable_upstream(503);
    let format_config = |revision| {
        let upstream_keys =
            "health = { path = '/health?deep', every = '50ms' }\nretry.attempts = 1";
        ConfigBuilder::with_endpoints(&[&a, &b])
            .upstream(upstream_keys)
            .route(&format!("response_headers.set.round = '{revision}'"))
            .build()
    };
    let gateway = Gateway::start(&format_config(0));
    gateway.wait_for_log("fails its health checks");
    for revision in 1..=20 {
        gateway.reload_config(&format_config(revision));
        assert_requests_succeed(&gateway, "GET /", 5);
    }
    assert!(b.get_requests().iter().all(|request| request.get_target() == "/health?deep"));
    status.store(200, Relaxed);
    gateway.wait_for_metric("endpoint_up", "", 2.0);
}

fn start_with_endpoint_tables(
    global_keys: &str,
    endpoints: &[(&MockUpstream, &str)],
    upstream_keys: &str,
) -> Gateway {
    let tables: Vec<_> = endpoints
        .iter()
        .map(|(upstream, endpoint_keys)| format!("{{ address = '{upstream}', {endpoint_keys} }}"))
        .collect();
    Gateway::start(&format!(
        "{global_keys}\n[[route]]\nupstream = 'app'\n[upstream.app]\nendpoints = [{}]\n{upstream_keys}",
        tables.join(",")
    ))
}

#[test]
fn weights_apply_to_both_balancing_strategies() {
    for strategy in ["least-load", "round-robin"] {
        let light = MockUpstream::with_name("light");
        let heavy = MockUpstream::with_name("heavy");
        let upstream_keys = format!("balance = '{strategy}'\nmax_ejected = '0%'");
        let endpoints = [(&light, "weight = 1"), (&heavy, "weight = 3")];
        assert_requests_succeed(
            &start_with_endpoint_tables("", &endpoints, &upstream_keys),
            "GET /",
            1000,
        );
        assert!(
            (170..330).contains(&light.count_requests()),
            "{strategy}: {}",
            light.count_requests()
        );
    }
}

#[test]
fn zone_failover_duplicates_no_write_and_fails_back() {
    let [local_1, local_2] = ["near", "near"].map(MockUpstream::with_name);
    let remote = MockUpstream::with_name("far");
    let endpoints = [(&local_1, "zone = 'a'"), (&local_2, "zone = 'a'"), (&remote, "zone = 'b'")];
    let gateway = start_with_endpoint_tables(
        "zone = 'a'",
        &endpoints,
        "slow_start = '1s'\nmax_ejected = '0%'",
    );
    assert_requests_succeed(&gateway, "POST /", 100);
    assert_eq!(remote.count_requests(), 0);

    let addresses = [local_1, local_2].map(|upstream| upstream.address);
    assert_requests_succeed(&gateway, "POST /", 100);
    assert_eq!(remote.count_requests(), 100);
    gateway.wait_for_log("spilling to other zones");

    let _restarted = addresses.map(|address| MockUpstream::with_name_at(address, "near"));
    wait_until("traffic returns to the local zone", || {
        (0..50).filter(|_| gateway.get("/").get_body_text() == "near").count() == 50
    });
    gateway.wait_for_log("back on the preferred endpoints");
}

#[test]
fn standby_serves_only_when_the_active_endpoints_are_unavailable() {
    let active = MockUpstream::with_name("active");
    let standby = MockUpstream::with_name("standby");
    let gateway = start_with_endpoint_tables(
        "",
        &[(&active, "weight = 1"), (&standby, "standby = true")],
        "",
    );
    assert_requests_succeed(&gateway, "GET /", 100);
    assert_eq!(standby.count_requests(), 0);
    drop(active);
    assert_requests_succeed(&gateway, "POST /", 20);
    gateway.wait_for_log("using standby endpoints");
}

#[test]
fn slow_upload_does_not_count_as_endpoint_load() {
    let a = MockUpstream::start_echo();
    let b = MockUpstream::start_echo();
    let gateway = ConfigBuilder::with_endpoints(&[&a, &b]).route("buffering = 'off'").start();
    let mut upload = gateway.connect();
    upload.send_request_head("POST /", &["Content-Length: 1"]);
    wait_until("an endpoint receives the request head", || {
        a.count_requests() + b.count_requests() == 1
    });
    gateway.wait_for_metric("endpoint_in_flight", "", 0.0);
    upload.send_bytes("x");
    assert_eq!(upload.read_response().get_body_text(), "x");
}
