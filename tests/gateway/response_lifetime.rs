//! A request ends when its response ends: permits, endpoint load and failures after the head.

use std::time::Duration;

use crate::bodies::CHUNKED_RESPONSE_HEAD;
use crate::support::{
    ConfigBuilder, Gateway, Latch, MockUpstream, RawConnection, allocate_address, build_response,
    run_concurrently, wait_until,
};
use crate::{http2, tunnels};

pub(crate) const EVENT_STREAM_HEAD: &str =
    "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
pub(crate) const CHUNK: &str = "1\r\na\r\n";
const ACCESS_LOG: &str = "access_log.path = 'access.log'";

/// `/events` and `/partial` never end, `/cut` is truncated, and the body of `/held` ends
/// when the returned latch opens.
fn start_streaming_upstream() -> (MockUpstream, Latch) {
    let latch = Latch::default();
    let handler_latch = latch.clone();
    let upstream = MockUpstream::with_handler(move |connection, head, _| {
        let head = connection.read_body(head);
        let prefix = match head.get_target() {
            "/events" => format!("{EVENT_STREAM_HEAD}{CHUNK}"),
            "/partial" | "/cut" => format!("{CHUNKED_RESPONSE_HEAD}{CHUNK}"),
            "/held" => {
                connection.send_bytes(
                    "HTTP/1.1 200 OK\r\nCache-Control: max-age=60\r\nContent-Length: 2\r\n\r\na",
                );
                handler_latch.wait();
                return connection.send_bytes("b");
            }
            _ => return connection.send_bytes(build_response(200, &[], "done")),
        };
        connection.send_bytes(prefix) && head.get_target() != "/cut" && connection.wait_for_close()
    });
    (upstream, latch)
}

fn start_cutting_upstream() -> MockUpstream {
    MockUpstream::with_handler(|connection, _, _| {
        connection.send_bytes(format!("{CHUNKED_RESPONSE_HEAD}{CHUNK}"));
        false
    })
}

/// Sends a request, and reads only the response head.
fn open_stream(gateway: &Gateway, request_line: &str, headers: &[&str]) -> RawConnection {
    let mut client = gateway.connect();
    client.send_request_head(request_line, headers);
    assert_eq!(client.read_head().unwrap().get_status(), 200);
    client
}

fn wait_for_logged_outcome(gateway: &Gateway, path: &str, outcome: &str) {
    wait_until(&format!("{path} is logged as {outcome}"), || {
        gateway.read_file("access.log").lines().any(|line| {
            line.contains(&format!(r#""path":"{path}""#))
                && line.contains(&format!(r#""outcome":"{outcome}""#))
        })
    });
}

#[test]
fn permits_and_endpoint_load_last_until_the_body_ends() {
    let keyed_write = ["Idempotency-Key: 1", "Content-Length: 0"];
    for (upstream_keys, route_keys, request_line, headers, reason) in [
        ("concurrency = 1", "", "GET /held", &[][..], "overloaded"),
        ("", "concurrency = 1", "GET /held", &[], "route_full"),
        ("concurrency = 1", "cache = {}", "GET /held", &[], "overloaded"),
        ("concurrency = 1", "dedupe = {}", "POST /held", &keyed_write, "overloaded"),
    ] {
        let (upstream, latch) = start_streaming_upstream();
        let gateway =
            ConfigBuilder::new(&upstream).upstream(upstream_keys).route(route_keys).start();
        let mut client = gateway.connect();
        client.send_request_head(request_line, headers);
        wait_until("the upstream receives the request", || upstream.count_requests() == 1);
        assert_eq!(gateway.get("/").get_refusal(), (503, reason), "{route_keys}");
        assert_eq!(gateway.get_metric("endpoint_in_flight", ""), 1.0);
        latch.open();
        assert_eq!(client.read_response().get_body_text(), "ab");
        assert_eq!(gateway.get("/").get_status(), 200);
        gateway.wait_for_metric("requests_total", "served", 2.0);
    }
}

#[test]
fn tunnel_holds_a_fixed_permit_and_its_endpoint_until_it_closes() {
    let upstream = tunnels::start_tunnel_upstream();
    let gateway = ConfigBuilder::new(&upstream).upstream("concurrency = 1").start();
    let tunnel = tunnels::open_tunnel(gateway.connect(), "/");
    assert_eq!(gateway.get("/").get_refusal(), (503, "overloaded"));
    assert_eq!(gateway.get_metric("endpoint_in_flight", ""), 1.0);
    drop(tunnel);
    gateway.wait_for_metric("endpoint_in_flight", "", 0.0);
    assert_eq!(gateway.get("/").get_status(), 200);
}

/// A paused permit gives no latency sample, so the metric shows whether the stream was paused.
#[test]
fn silent_event_stream_pauses_its_permit_only_after_its_first_chunk() {
    let is_timed = run_concurrently(2, |chunk_count| {
        let upstream = MockUpstream::with_handler(move |connection, _, _| {
            connection.send_bytes(format!("{EVENT_STREAM_HEAD}{}", CHUNK.repeat(chunk_count)));
            // The silence must exceed the 2 s after which a stream is idle.
            std::thread::sleep(Duration::from_secs(3));
            connection.send_bytes("0\r\n\r\n")
        });
        let gateway = Gateway::start_with_upstream(&upstream);
        assert!(gateway.get("/").is_complete);
        gateway.find_metric("latency_seconds", "") > Some(2.0)
    });
    assert_eq!(is_timed, [true, false]);
}

#[test]
fn slow_client_pauses_its_permit_and_is_not_a_slow_call() {
    const BODY_BYTES: usize = 32 << 20;
    let upstream = MockUpstream::new(|_| build_response(200, &[], vec![0; BODY_BYTES]));
    let gateway = ConfigBuilder::new(&upstream)
        .upstream("concurrency = 1\nbreaker = { min_requests = 1, slow = '2s' }")
        .route("buffering = 'off'")
        .start();
    let mut client = open_stream(&gateway, "GET /", &[]);
    assert_eq!(gateway.get("/").get_refusal(), (503, "overloaded"));
    // The client's delay must exceed `slow`.
    std::thread::sleep(Duration::from_millis(2100));
    assert!(client.read_bytes(BODY_BYTES).is_some());
    gateway.wait_for_metric("endpoint_in_flight", "", 0.0);
    assert!(gateway.find_metric("latency_seconds", "") < Some(2.0));
    open_stream(&gateway, "GET /", &[]);
}

#[test]
fn the_end_of_the_body_decides_the_outcome_in_metrics_and_the_access_log() {
    let (upstream, _) = start_streaming_upstream();
    let gateway =
        ConfigBuilder::new(&upstream).global(ACCESS_LOG).upstream("idle_timeout = '1s'").start();
    for (path, outcome) in [("/partial", "abandoned"), ("/events", "served")] {
        open_stream(&gateway, &format!("GET {path}"), &[]).read_chunk().unwrap();
        gateway.wait_for_metric("requests_total", outcome, 1.0);
        wait_for_logged_outcome(&gateway, path, outcome);
    }
    for (path, error_count) in [("/cut", 1.0), ("/partial", 2.0)] {
        assert!(!gateway.get(path).is_complete);
        gateway.wait_for_metric("requests_total", "service_error", error_count);
        wait_for_logged_outcome(&gateway, path, "cut_short");
    }
    assert_eq!(gateway.get_metric("requests_total", ""), 4.0);
}

#[tokio::test]
async fn grpc_error_in_trailers_is_a_failure() {
    let (address, _heads) = http2::start_http2_upstream().await;
    let gateway = ConfigBuilder::new(&address).global(ACCESS_LOG).start();
    let client = http2::connect_http2(&gateway).await;
    for (path, outcome) in [("/ok", "served"), ("/internal", "service_error")] {
        let request = http2::build_request(path, &http2::GRPC_HEADERS);
        let mut body = http2::send_request(&client, request).await.unwrap().into_body();
        assert_eq!(http2::read_body(&mut body).await.unwrap(), b"message");
        gateway.wait_for_metric("requests_total", outcome, 1.0);
        wait_for_logged_outcome(&gateway, path, outcome);
    }
}

#[test]
fn truncated_bodies_open_the_breaker_and_streams_that_never_end_close_it() {
    let has_recovered = Latch::default();
    let handler_latch = has_recovered.clone();
    let upstream = MockUpstream::with_handler(move |connection, _, _| {
        let is_healthy = handler_latch.is_open();
        connection.send_bytes(format!("{EVENT_STREAM_HEAD}{CHUNK}"))
            && is_healthy
            && connection.wait_for_close()
    });
    let gateway = ConfigBuilder::new(&upstream)
        .upstream("breaker = { min_requests = 10, max_open = '200ms' }")
        .start();
    wait_until("the breaker opens", || gateway.get("/").get_status() == 503);
    has_recovered.open();
    let mut streams = Vec::new();
    wait_until("the breaker closes", || {
        let mut client = gateway.connect();
        client.send_request_head("GET /", &[]);
        streams.extend((client.read_head().unwrap().get_status() == 200).then_some(client));
        !streams.is_empty() && gateway.get_metric("breaker_share", "") == 1.0
    });
}

#[test]
fn truncated_bodies_eject_an_endpoint() {
    let healthy = MockUpstream::with_name("healthy");
    let cutting = start_cutting_upstream();
    let gateway = ConfigBuilder::with_endpoints(&[&healthy, &cutting]).start();
    wait_until("the endpoint is ejected", || {
        gateway.get("/");
        gateway.read_log().contains(&format!("{cutting} ejected: its read failure ratio"))
    });
}

#[test]
fn truncated_bodies_roll_a_canary_back() {
    let stable = MockUpstream::with_name("stable");
    let canary = start_cutting_upstream();
    let gateway = Gateway::start(&format!(
        "caller = 'header:user'
         upstream.stable.endpoints = '{stable}'\nupstream.canary.endpoints = '{canary}'
         [[route]]\nupstream = 'stable'\ncanary = {{ upstream = 'canary', steps = '50%' }}"
    ));
    for user in 0..200 {
        gateway.send_request("GET /", &[&format!("User: {user}")]);
    }
    gateway.wait_for_log("canary /: rolled back");
}

#[test]
fn new_streams_fill_an_added_endpoint() {
    let [(first, _), (second, _)] = [(); 2].map(|()| start_streaming_upstream());
    let gateway = Gateway::start_with_upstream(&first);
    let open_streams =
        || [(); 20].map(|()| open_stream(&gateway, "GET /events", &["Accept: text/event-stream"]));
    let _old_streams = open_streams();
    let config = ConfigBuilder::with_endpoints(&[&first, &second]).upstream("slow_start = '0s'");
    gateway.reload_config(&config.build());
    let _new_streams = open_streams();
    assert_eq!((first.count_requests(), second.count_requests()), (20, 20));
}

#[test]
fn only_endpoint_gets_traffic_as_soon_as_it_listens() {
    let address = allocate_address();
    let gateway = ConfigBuilder::new(&address).upstream("breaker.enabled = false").start();
    for _ in 0..20 {
        assert_eq!(gateway.get("/").get_status(), 502);
    }
    let _upstream = MockUpstream::with_name_at(address, "up");
    assert_eq!(gateway.get("/").get_body_text(), "up");
}
