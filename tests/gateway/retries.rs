//! Retry eligibility, retry budgets and deadline propagation.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::bodies::generate_body;
use crate::support::{
    ConfigBuilder, Gateway, MockUpstream, allocate_address, build_response, run_concurrently,
};

const ROUND_ROBIN_KEYS: &str =
    "balance = 'round-robin'\nbreaker.enabled = false\nmax_ejected = '0%'";

#[test]
fn idle_connection_closed_by_the_upstream_is_not_reused() {
    let upstream = MockUpstream::start_echo();
    let gateway = ConfigBuilder::new(&upstream).upstream("retry.attempts = 1").start();
    let mut client = gateway.connect();
    for _ in 0..20 {
        assert_eq!(client.send_request_with_body("POST /", &[], b"pay").get_body_text(), "pay");
        upstream.close_connections();
    }
    assert_eq!(upstream.count_requests(), 20);
}

#[test]
fn request_that_races_with_a_close_is_retried_only_if_idempotent() {
    for (request_line, expected_status, expected_count) in [("GET /", 200, 3), ("POST /", 502, 2)] {
        let upstream = MockUpstream::with_handler(|connection, _, request_index| {
            request_index == 0 && connection.send_bytes(build_response(200, &[], ""))
        });
        let gateway = ConfigBuilder::new(&upstream).upstream("retry.attempts = 1").start();
        let mut client = gateway.connect();
        client.send_request("GET /", &[]);
        assert_eq!(
            (client.send_request(request_line, &[]).get_status(), upstream.count_requests()),
            (expected_status, expected_count),
            "{request_line}"
        );
    }
}

#[test]
fn status_503_is_retried_on_another_endpoint_for_get_but_not_for_post() {
    let upstreams = [(); 3].map(|()| MockUpstream::with_status(503));
    let gateway =
        ConfigBuilder::with_endpoints(&[&upstreams[0], &upstreams[1], &upstreams[2]]).start();
    let get_request_counts = || upstreams.each_ref().map(MockUpstream::count_requests);
    assert_eq!(
        (gateway.get("/").start_line, get_request_counts()),
        ("HTTP/1.1 503 X".into(), [1, 1, 1])
    );
    assert_eq!(
        (gateway.send_request("POST /", &[]).start_line, get_request_counts().iter().sum()),
        ("HTTP/1.1 503 X".into(), 4)
    );
}

#[test]
fn response_from_the_only_endpoint_is_not_retried() {
    let upstream = MockUpstream::with_status(503);
    assert_eq!(
        (Gateway::start_with_upstream(&upstream).get("/").get_status(), upstream.count_requests()),
        (503, 1)
    );
}

#[test]
fn unsent_large_post_is_retried_intact_on_the_next_endpoint() {
    let upstream = MockUpstream::start_echo();
    let gateway = ConfigBuilder::with_endpoints(&[&allocate_address(), &upstream])
        .upstream(ROUND_ROBIN_KEYS)
        .start();
    for _ in 0..4 {
        assert!(
            gateway.connect().send_request_with_body("POST /", &[], &generate_body(1 << 20)).body
                == generate_body(1 << 20)
        );
    }
    assert!(gateway.get_metric("retries_total", "sent") >= 1.0);
}

#[test]
fn body_is_replayed_completely_or_not_at_all() {
    static FAIL_NEXT: AtomicBool = AtomicBool::new(false);
    let upstreams = [(); 2].map(|()| {
        MockUpstream::with_handler(|connection, head, _| {
            let request = connection.read_body(head);
            !FAIL_NEXT.swap(false, Relaxed)
                && connection.send_bytes(build_response(200, &["Connection: close"], request.body))
        })
    });
    let gateway = ConfigBuilder::with_endpoints(&[&upstreams[0], &upstreams[1]])
        .upstream(ROUND_ROBIN_KEYS)
        .route("buffering = 'off'")
        .start();
    let send_put = |length| {
        FAIL_NEXT.store(true, Relaxed);
        gateway.connect().send_request_with_body("PUT /", &[], &generate_body(length))
    };
    assert_eq!(
        (send_put(10 << 10).body, upstreams.each_ref().map(MockUpstream::count_requests)),
        (generate_body(10 << 10), [1, 1])
    );
    assert_eq!(send_put(1 << 20).get_refusal(), (502, "broken"));
    assert_eq!(upstreams[0].count_requests() + upstreams[1].count_requests(), 3);
}

#[test]
fn sequential_and_concurrent_retries_stay_within_the_budget() {
    for client_count in [1, 200] {
        let upstreams = [(); 3].map(|()| MockUpstream::with_status(503));
        let upstream_keys =
            "breaker.enabled = false\nconcurrency = 1000\nretry = { budget = '20%', reserve = 10 }";
        let gateway = ConfigBuilder::with_endpoints(&[&upstreams[0], &upstreams[1], &upstreams[2]])
            .upstream(upstream_keys)
            .start();
        run_concurrently(client_count, |_| {
            let mut client = gateway.connect();
            for _ in 0..1000 / client_count {
                assert_eq!(client.send_request("GET /", &[]).start_line, "HTTP/1.1 503 X");
            }
        });
        assert!(
            (1100..=1210)
                .contains(&upstreams.iter().map(MockUpstream::count_requests).sum::<usize>())
        );
        assert!(gateway.get_metric("retries_total", "budget") > 0.0);
    }
}

#[test]
fn one_deadline_covers_all_attempts_and_the_remaining_time_is_propagated() {
    let upstreams = [(); 3].map(|()| {
        MockUpstream::new(|_| {
            std::thread::sleep(std::time::Duration::from_millis(700));
            build_response(503, &[], "")
        })
    });
    let gateway = ConfigBuilder::with_endpoints(&[&upstreams[0], &upstreams[1], &upstreams[2]])
        .upstream("timeout = '2s'")
        .start();
    assert_eq!(gateway.get("/").get_refusal(), (504, "timeout"));
    let heads = upstreams.iter().flat_map(MockUpstream::get_requests);
    let mut remaining_ms: Vec<u32> = heads
        .map(|head| head.get_header("x-request-timeout-ms").unwrap().parse().unwrap())
        .collect();
    remaining_ms.sort_unstable();
    assert!(matches!(remaining_ms[..], [.., ..=1300, 1301..=2000]), "{remaining_ms:?}");
}

#[test]
fn client_can_shorten_but_not_extend_its_deadline() {
    let (upstream, latch) = MockUpstream::start_with_latch();
    let gateway = Gateway::start_with_upstream(&upstream);
    assert_eq!(
        gateway.send_request("GET /hold", &["X-Request-Timeout-Ms: 50"]).get_refusal(),
        (504, "timeout")
    );
    gateway.send_request("GET /", &["X-Request-Timeout-Ms: 18446744073709551615"]);
    let upstream_request =
        upstream.get_requests().into_iter().find(|request| request.get_target() == "/").unwrap();
    assert!(
        upstream_request.get_header("x-request-timeout-ms").unwrap().parse::<u32>().unwrap()
            <= 60_000
    );
    latch.open();
}
