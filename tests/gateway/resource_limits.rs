//! Limits on the memory, time and connections that clients and upstreams can consume.

use std::net::Shutdown;
use std::process::Command;

use rustix::process::Signal;

use crate::support::{
    ConfigBuilder, Gateway, GatewayFixture, MockUpstream, RawConnection, build_response,
    wait_until, wait_until_async,
};

pub(crate) fn start_large_header_upstream() -> MockUpstream {
    MockUpstream::new(|request| {
        let size = request.get_target()[1..].parse().unwrap_or(1);
        build_response(200, &[&format!("X-Large: {}", "a".repeat(size))], "")
    })
}

#[test]
fn heads_of_32_kib_are_accepted_and_heads_of_80_kib_are_rejected() {
    let upstream = start_large_header_upstream();
    let gateway = Gateway::start_with_upstream(&upstream);
    let format_cookie = |size| format!("Cookie: {}", "c".repeat(size));
    assert_eq!(
        gateway
            .send_request("GET /32768", &[&format_cookie(32_768)])
            .get_header("x-large")
            .unwrap()
            .len(),
        32_768
    );
    assert_eq!(upstream.get_last_request().get_header("cookie").unwrap().len(), 32_768);
    assert_eq!(
        (
            gateway.send_request("GET /", &[&format_cookie(81_920)]).get_status(),
            upstream.count_requests()
        ),
        (431, 1)
    );
    assert_eq!(gateway.get("/81920").get_refusal(), (502, "answer_too_large"));
    gateway.wait_for_log("limit of 64 KiB");
}

#[test]
fn slow_request_head_gets_408_and_idle_connections_close() {
    let upstream = MockUpstream::start_echo();
    let gateway = ConfigBuilder::new(&upstream)
        .global("clients = { head_timeout = '1s', idle_timeout = '1s' }")
        .start();
    let mut silent_client = gateway.connect();
    let mut idle_client = gateway.connect();
    let mut slow_client = gateway.connect();
    idle_client.send_request("GET /", &[]);
    slow_client.send_bytes("GET / HTTP/1.1\r\nX: ");
    wait_until("a connection times out", || {
        slow_client.send_bytes("a");
        gateway.get_metric("connections", "") < 3.0
    });
    assert_eq!(slow_client.read_response().get_refusal(), (408, "slow_client"));
    assert!(silent_client.wait_for_close() && idle_client.wait_for_close());
}

#[test]
fn long_idle_connection_serves_again_and_still_times_out_when_idle() {
    let upstream = MockUpstream::start_echo();
    let timeouts = "clients = { head_timeout = '300ms', idle_timeout = '4s' }";
    let gateway = ConfigBuilder::new(&upstream).global(timeouts).start();
    let mut client = gateway.connect();
    client.send_bytes("GET / HTTP/1.1\r\nHost: a\r\n\r\n\r\n");
    assert_eq!(client.read_response().get_status(), 200);
    for _ in 0..2 {
        // The incomplete pipelined head times out about when `client` has been idle as long.
        let mut pipelining_client = gateway.connect();
        pipelining_client.send_bytes("GET / HTTP/1.1\r\nHost: a\r\n\r\nGET /");
        assert_eq!(pipelining_client.read_response().get_status(), 200);
        assert_eq!(pipelining_client.read_response().get_refusal(), (408, "slow_client"));
        assert_eq!(client.send_request("GET /", &[]).get_status(), 200);
    }
    assert!(client.wait_for_close());
}

#[test]
fn requests_pipelined_behind_an_in_flight_request_get_responses_in_order() {
    let (upstream, latch) = MockUpstream::start_with_latch();
    let gateway = Gateway::start_with_upstream(&upstream);
    let mut client = gateway.connect();
    client.send_request_head("GET /hold", &[]);
    wait_until("the upstream receives the first request", || upstream.count_requests() == 1);
    let long_path = format!("/{}", "a".repeat(5000));
    for path in [long_path.as_str(), "/last"] {
        client.send_request_head(&format!("GET {path}"), &[]);
    }
    // Once this request completes, the gateway has received the pipelined requests.
    assert_eq!(gateway.get("/other").get_status(), 200);
    latch.open();
    assert_eq!([(); 3].map(|()| client.read_response().get_status()), [200; 3]);
    assert_eq!((upstream.count_requests(), upstream.get_last_request().get_target()), (4, "/last"));
}

#[test]
fn requests_of_clients_that_disconnected_in_the_backlog_are_not_forwarded() {
    let upstream = MockUpstream::start_echo();
    let gateway = Gateway::start_with_upstream(&upstream);
    gateway.send_signal(Signal::STOP);
    wait_until("all gateway threads are stopped", || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", gateway.pid)).unwrap();
        let mut states =
            threads.map(|thread| std::fs::read_to_string(thread.unwrap().path().join("stat")));
        states.all(|state| state.unwrap().contains(") T "))
    });
    for _ in 0..20 {
        gateway.connect().send_request_head("GET /", &[]);
    }
    gateway.send_signal(Signal::CONT);
    assert_eq!(gateway.get("/").get_status(), 200);
    gateway.wait_for_metric("connections", "", 0.0);
    assert_eq!((upstream.count_requests(), gateway.get_metric("requests_total", "")), (1, 1.0));
}

#[test]
fn input_far_above_each_limit_is_rejected_without_memory_growth() {
    const INPUT_BYTES: usize = 256 << 20;
    let upstream = MockUpstream::start_echo();
    let gateway = ConfigBuilder::new(&upstream).route("dedupe = {}").start();
    let head = "GET / HTTP/1.1\r\nHost: a\r\n";
    let keyed_head = "POST / HTTP/1.1\r\nHost: a\r\nIdempotency-Key: k\r\n";
    let chunked_head = format!("{keyed_head}Transfer-Encoding: chunked\r\n\r\n");
    let baseline_bytes = gateway.read_resident_bytes();
    for (prefix, filler, expected_status) in [
        ("GET /".into(), "a", 431),
        (format!("{head}X: "), "a", 431),
        (head.into(), "X: a\r\n", 431),
        (format!("{keyed_head}Content-Length: {INPUT_BYTES}\r\n\r\n"), "a", 413),
        (chunked_head.clone(), "10\r\naaaaaaaaaaaaaaaa\r\n", 413),
        (format!("{chunked_head}1;"), "a", 400),
        (format!("{chunked_head}0\r\n"), "X: a\r\n", 400),
    ] {
        let socket = RawConnection::connect_tcp(gateway.address);
        let mut sender = RawConnection::from_transport(socket.try_clone().unwrap());
        let block = filler.repeat(1 << 14);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                sender.send_bytes(&prefix)
                    && (0..INPUT_BYTES / block.len()).all(|_| sender.send_bytes(&block))
            });
            assert_eq!(
                RawConnection::from_transport(socket.try_clone().unwrap())
                    .read_response()
                    .get_status(),
                expected_status,
                "{prefix}"
            );
            let _ = socket.shutdown(Shutdown::Both);
        });
    }
    assert_eq!(upstream.count_requests(), 0);
    assert!(gateway.read_resident_bytes() < baseline_bytes + (24 << 20));
}

#[test]
fn client_that_stops_sending_or_reading_is_disconnected() {
    let upstream = MockUpstream::new(|_| build_response(200, &[], vec![0; 64 << 20]));
    let gateway = ConfigBuilder::new(&upstream).global("clients.stall_timeout = '300ms'").start();
    let mut sender = gateway.connect();
    sender.send_request_head("POST /", &["Content-Length: 10"]);
    assert_eq!(
        (sender.read_response().get_refusal(), sender.wait_for_close()),
        ((408, "slow_client"), true)
    );
    drop(sender);

    let mut reader = gateway.connect();
    reader.send_request_head("GET /", &[]);
    let head = reader.read_head().unwrap();
    gateway.wait_for_metric("connections", "", 0.0);
    assert!(!reader.read_body(head).is_complete);
}

#[test]
fn timeout_starts_at_the_last_byte_of_the_request() {
    let (upstream, latch) = MockUpstream::start_with_latch();
    let gateway =
        ConfigBuilder::new(&upstream).upstream("timeout = '1s'").route("buffering = 'off'").start();
    let mut client = gateway.connect();
    client.send_request_head("POST /", &["Content-Length: 2"]);
    wait_until("the upstream receives the request head", || upstream.count_requests() == 1);
    assert_eq!(gateway.get("/hold").get_refusal(), (504, "timeout"));
    client.send_bytes("ok");
    assert_eq!(client.read_response().get_status(), 200);
    latch.open();
}

#[test]
fn connections_are_balanced_across_workers_and_rejected_above_the_limit() {
    let upstream = MockUpstream::start_echo();
    let gateway = ConfigBuilder::new(&upstream).global("clients.max_connections = 4").start();
    let mut clients = [(); 4].map(|()| gateway.connect());
    for client in &mut clients {
        assert_eq!(client.send_request("GET /", &[]).get_status(), 200);
    }
    assert_eq!(gateway.get_metric("connections", "worker=\"1\""), 2.0);
    assert_eq!(gateway.connect().read_response().get_refusal(), (503, "too_many_connections"));
    drop(clients);
    gateway.wait_for_metric("connections", "", 0.0);
    assert_eq!(gateway.get("/").get_status(), 200);
}

fn start_with_descriptor_limit(upstream: &MockUpstream, limit: u32) -> Gateway {
    let fixture = GatewayFixture::new();
    fixture.write_config(&ConfigBuilder::new(upstream).upstream("concurrency = 1000").build());
    let script = format!(r#"ulimit -n {limit} && exec "$0" run -c seawall.toml"#);
    fixture.start_with_command(Command::new("sh").args([
        "-c",
        &script,
        env!("CARGO_BIN_EXE_seawall"),
    ]))
}

#[tokio::test]
async fn http2_streams_leave_descriptors_for_new_clients_and_the_admin_port() {
    let (upstream, _latch) = MockUpstream::start_with_latch();
    let gateway = start_with_descriptor_limit(&upstream, 128);
    let mut client = crate::http2::connect_http2(&gateway).await;
    let mut send_request = || client.send_request(crate::http2::build_request("/hold", &[]), true);
    let _streams: Vec<_> = (0..150).map(|_| send_request().unwrap()).collect();
    wait_until_async("every stream is either held or rejected", async || {
        upstream.count_requests() as f64 + gateway.get_metric("requests_total", "") == 150.0
    })
    .await;
    gateway.wait_for_log("no free file descriptor");
    assert_eq!(gateway.get("/").get_refusal(), (502, "unreachable"));
}

#[test]
fn descriptor_exhaustion_causes_no_busy_loop_or_exit() {
    let upstream = MockUpstream::start_echo();
    let gateway = start_with_descriptor_limit(&upstream, 64);
    let clients: Vec<_> =
        (0..100).map(|_| RawConnection::connect_tcp(gateway.admin_address)).collect();
    gateway.wait_for_log("cannot accept connections");
    // The next log line, one second later, reports the number of failed `accept` calls.
    gateway.wait_for_log("more since the last such line");
    let log = gateway.read_log();
    let count_suffix = log.split("(and ").nth(1).unwrap();
    let attempt_count: u32 = count_suffix.split(' ').next().unwrap().parse().unwrap();
    assert!(attempt_count < 100, "{attempt_count}");
    drop(clients);
    wait_until("the gateway serves requests again", || gateway.get("/").get_status() == 200);
}
